//! Lists the versions of packages that sessions have fetched, and writes such a list as a bill of materials.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{Actor, OrgId, PackageKind, SessionId};
use lockkeeper_store::Result;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::{RecordSearch, Trail, now, stored_record::StoredRecord};

const MOST_ITEMS: usize = 20_000;
const MOST_BYTES: usize = 1 << 30;

#[derive(Debug, Serialize, ToSchema)]
pub struct FetchedPackages {
    /// By name and version.
    pub items: Vec<FetchedPackage>,
    /// False if there were too many items or records, so that only the newest are listed. Narrow the range of time.
    pub complete: bool,
}

/// A version of which one session has been sent a file, or part of one.
#[derive(Debug, Serialize, ToSchema)]
pub struct FetchedPackage {
    pub ecosystem: PackageKind,
    pub package: String,
    pub version: String,
    /// The package URL, such as `pkg:pypi/numpy@2.3.1`.
    pub purl: String,
    pub session: SessionId,
    pub actor: Option<Actor>,
    /// When the session first fetched it.
    #[schema(value_type = String, format = DateTime)]
    pub first_at: Timestamp,
}

impl Trail {
    pub async fn packages(&self, org: &OrgId, search: &RecordSearch) -> Result<FetchedPackages> {
        self.commit_for_reader().await;
        let mut scan = self.scan(org, search.clone()).await?;
        let mut found = BTreeMap::new();
        while found.len() < MOST_ITEMS
            && scan.bytes_read < MOST_BYTES
            && let Some(batches) = scan.next().await?
        {
            for batch in &batches {
                // The newest records come first, so the one that stays is the earliest.
                for fetched in scan.matches(batch)?.iter().filter_map(|(.., record)| record.fetched()) {
                    found.insert((fetched.purl.clone(), fetched.session.to_string()), fetched);
                }
            }
        }
        Ok(FetchedPackages { items: found.into_values().collect(), complete: scan.is_done() })
    }
}

impl StoredRecord<'_> {
    pub(crate) fn has_version(&self, wanted: &str) -> bool {
        let Some((version, kind)) = self.version.zip(self.package_kind()) else { return false };
        kind.ecosystem().canonical_version(version) == kind.ecosystem().canonical_version(wanted)
    }

    fn fetched(&self) -> Option<FetchedPackage> {
        let version = self.version.filter(|_| !self.is_refusal())?;
        let package = self.package.as_deref()?;
        let ecosystem = self.package_kind()?;
        Some(FetchedPackage {
            ecosystem,
            package: package.into(),
            version: version.into(),
            purl: ecosystem.ecosystem().purl(package, version),
            session: self.session?.to_owned().into(),
            actor: self.actor(),
            first_at: self.time,
        })
    }
}

impl FetchedPackages {
    /// Returns a CycloneDX 1.6 document for one session's packages.
    pub fn as_cyclonedx(&self, session: &str) -> Value {
        let components = self.items.iter().map(|item| {
            json!({"type": "library", "bom-ref": item.purl, "name": item.package, "version": item.version, "purl": item.purl})
        });
        let tool = json!({"type": "application", "name": "lockkeeper", "version": env!("CARGO_PKG_VERSION")});
        json!({
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {"timestamp": now(), "tools": {"components": [tool]}, "component": {"type": "application", "name": session}},
            "components": Vec::from_iter(components),
            // Packages that came from a cache or under another rule are never known.
            "compositions": [{"aggregate": if self.complete { "unknown" } else { "incomplete" }}],
        })
    }
}

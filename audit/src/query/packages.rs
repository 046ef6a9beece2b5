//! Lists the versions of packages that sessions have fetched.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{Actor, OrgId, PackageKind, SessionId};
use lockkeeper_store::Result;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{RecordSearch, Trail, stored_record::StoredRecord};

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

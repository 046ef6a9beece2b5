//! Reads the audit trail, and records that it was read.

use std::sync::Arc;

use jiff::Timestamp;
use lockkeeper_audit::{
    Export, FetchedPackages, Format, RecordSearch, SearchResults, Signature, Total, TotalsFound, Trail,
    TrailSigner,
};
use lockkeeper_policy::{Author, HumanDuration, Kind, OrgId};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Dimension, Store};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Auditor, Error, Page, Paging, Result, SessionReader};

/// Permission to read one organisation's trail. Reads are recorded under the holder's name.
pub struct TrailReader {
    trail: Arc<Trail>,
    org: OrgId,
    by: Author,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct TotalsPage {
    pub items: Vec<Total>,
    pub next: Option<String>,
    /// The range that was asked for, widened to whole hours.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// False if there were too many names or records to count them all, or refusals that are not counted by host.
    pub complete: bool,
}

/// Reads an organisation's trail, alerts and usage.
pub struct AuditQueries {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) retention: HumanDuration,
}

impl AuditQueries {
    pub(crate) fn retention_of(&self, org: &OrgId) -> lockkeeper_policy::HumanDuration {
        self.replica.org(org).and_then(|org| org.quotas().trail_retention).unwrap_or(self.retention)
    }

    /// Lists what one session has fetched. The platform that has opened a session may read this much of the trail.
    pub async fn packages_of(
        &self,
        SessionReader(tenant): SessionReader,
        session: &str,
    ) -> Result<FetchedPackages> {
        let reader = self.reader(Auditor(tenant));
        reader.packages_of(session).await
    }

    pub fn reader(&self, Auditor(tenant): Auditor) -> TrailReader {
        TrailReader { trail: self.trail.clone(), org: tenant.org, by: tenant.author }
    }
}

impl TrailReader {
    /// Returns a reader for a caller that has opened the store directly, and so counts as the operator.
    pub fn for_operator(trail: Arc<Trail>, org: OrgId) -> Self {
        Self { trail, org, by: Author::Operator }
    }

    pub async fn search(&self, search: &RecordSearch) -> Result<SearchResults> {
        let found = self.trail.search(&self.org, search).await?;
        self.note("records", search);
        Ok(found)
    }

    /// Whether refusals at the host that `search` asks for may be among those that are not counted by host.
    pub async fn may_miss_refusals(&self, search: &RecordSearch) -> Result<bool> {
        Ok(self.trail.may_miss_refusals(&self.org, search).await?)
    }

    pub async fn totals(&self, by: Dimension, search: &RecordSearch, paging: &Paging) -> Result<TotalsPage> {
        let skipped = paging.after_number()?.try_into().map_err(|_| Paging::bad_cursor())?;
        let TotalsFound { totals, since, until, is_complete } =
            self.trail.totals(&self.org, by, search).await?;
        self.note("totals", search);
        let Page { items, next } =
            paging.page((1..).zip(totals).skip(skipped), |(place, _)| format!("{place}"))?;
        Ok(TotalsPage {
            items: items.into_iter().map(|(_, total)| total).collect(),
            next,
            since,
            until,
            complete: is_complete,
        })
    }

    pub async fn packages(&self, search: &RecordSearch) -> Result<FetchedPackages> {
        if search.session.is_none() && search.package.is_none() {
            return Err(Error::in_field("package", "give a package or a session to search for"));
        }
        let found = self.trail.packages(&self.org, search).await?;
        self.note("packages", search);
        Ok(found)
    }

    pub async fn export(
        &self,
        signer: &Arc<TrailSigner>,
        search: RecordSearch,
        format: Format,
    ) -> Result<Export> {
        Ok(signer.export(&self.org, &self.by, search, format).await?)
    }

    pub async fn packages_of(&self, session: &str) -> Result<FetchedPackages> {
        let search = RecordSearch { session: Some(session.into()), ..RecordSearch::default() };
        // An empty list for a mistyped id would pass for a clean bill.
        let found = self.packages(&search).await?;
        let any = RecordSearch { limit: 1, ..search };
        if found.items.is_empty() && self.trail.search(&self.org, &any).await?.records.is_empty() {
            return Err(Error::NotFound("session"));
        }
        Ok(found)
    }

    pub async fn signature(&self, signer: &TrailSigner) -> Result<Signature> {
        self.note("signature", &RecordSearch::default());
        Ok(signer.signature(&self.org).await?)
    }

    fn note(&self, what: &str, search: &RecordSearch) {
        self.trail.note_read(&self.org, &self.by, Kind::TrailRead, what, search);
    }
}

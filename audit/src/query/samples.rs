//! Samples the requests that sandboxes have lately made to one host, so that a policy can be tried on them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{ContentFacts, Host, OrgId};
use lockkeeper_store::Result;

use crate::{RecordSearch, Trail};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SampledRequest {
    /// The port, or `None` for a name that the DNS stub refused.
    pub port: Option<u16>,
    /// The method, or `None` for a tunnel.
    pub method: Option<String>,
    /// The redacted path. Coalesced refusals have no path if their paths differed.
    pub path: Option<String>,
    /// What the request did, if a rule has read that.
    pub content: ContentFacts,
    pub was_refused: bool,
}

pub struct Sample {
    /// Each distinct request, with how often it was made.
    pub attempts: BTreeMap<SampledRequest, u64>,
    /// Whether the sample covers the whole period, with no older record left unread.
    pub is_whole: bool,
    pub bytes_read: usize,
}

impl Trail {
    /// Reads the host's records, newest first, until about `bytes` have been read. Requests that the address guard
    /// refused are left out, since no policy changes that outcome.
    pub async fn sample(&self, org: &OrgId, host: &Host, since: Timestamp, bytes: usize) -> Result<Sample> {
        // The search omits `since`, which would cost an extra query for each host.
        let mut scan =
            self.scan(org, RecordSearch { host: Some(host.clone()), ..RecordSearch::default() }).await?;
        let mut attempts = BTreeMap::new();
        let mut is_past = false;
        scan.at_once = 2;
        while scan.bytes_read < bytes
            && !is_past
            && let Some(batches) = scan.next().await?
        {
            for batch in &batches {
                for (_, text, record) in scan.matches(batch)? {
                    is_past = record.made_at() < since;
                    let count = record.totals().map_or(0, |totals| totals.requests + totals.refusals);
                    let is_a_call =
                        record.call.is_some() || record.connector.is_some() && record.is_refusal();
                    if is_past
                        || count == 0
                        || is_a_call
                        || record.has_uncounted_hosts()
                        || record.code == Some("private_address")
                    {
                        continue;
                    }
                    let attempt = SampledRequest {
                        port: record.port,
                        content: if record.was_read() {
                            serde_json::from_slice(text).unwrap_or_default()
                        } else {
                            ContentFacts::default()
                        },
                        was_refused: record.is_refusal(),
                        method: record.method.map(Into::into),
                        path: record.path.map(Into::into),
                    };
                    *attempts.entry(attempt).or_default() += count;
                }
            }
        }
        Ok(Sample { attempts, is_whole: is_past || scan.is_done(), bytes_read: scan.bytes_read })
    }
}

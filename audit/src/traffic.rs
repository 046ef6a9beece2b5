//! What sandboxes have lately asked of one host, for trying a policy on.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{Host, Kind, OrgId};
use lockkeeper_store::Result;

use crate::{Search, Trail};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attempt {
    /// `None` for a name that the DNS stub refused.
    pub port: Option<u16>,
    /// The method and the redacted path, where they were seen.
    pub request: Option<(String, String)>,
}

pub struct Sample {
    /// With how often each was made.
    pub attempts: BTreeMap<Attempt, u64>,
    /// No older record was left unread.
    pub is_whole: bool,
    pub bytes_read: usize,
}

impl Trail {
    /// The newest first, until about `bytes` have been read. What the address guard refused is left out, since no
    /// policy changes that.
    pub async fn sample(&self, org: &OrgId, host: &Host, since: Timestamp, bytes: usize) -> Result<Sample> {
        // Not `since`, which would cost a query for each host.
        let mut scan = self.scan(org, Search { host: Some(host.clone()), ..Search::default() }).await?;
        let (mut attempts, mut is_past) = (BTreeMap::new(), false);
        scan.at_once = 2;
        while scan.bytes_read < bytes
            && !is_past
            && let Some(batches) = scan.next().await?
        {
            for batch in &batches {
                for (.., line) in scan.matches(batch)? {
                    is_past = line.made_at() < since;
                    if !is_past
                        && (line.is_passage() || line.is(Kind::Lookup))
                        && line.code != Some("private_address")
                    {
                        let request =
                            line.method.zip(line.path).map(|(method, path)| (method.into(), path.into()));
                        *attempts.entry(Attempt { port: line.port, request }).or_default() += 1;
                    }
                }
            }
        }
        Ok(Sample { attempts, is_whole: is_past || scan.is_done(), bytes_read: scan.bytes_read })
    }
}

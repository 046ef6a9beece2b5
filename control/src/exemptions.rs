//! The hosts whose clients have lately failed because they were inspected.

use std::time::Duration;

use jiff::Timestamp;
use lockkeeper_audit::Search;
use lockkeeper_policy::{Ask, Denial, Host, Rule, Target, exemption_for};
use serde::Deserialize;

use crate::{Admin, Control, Result, judge::verdict, now};

const RECENT: Duration = Duration::from_secs(7 * 86_400);
const RECORDS_READ: usize = 300;

/// A rule with `inspect: false` that would end a failure, and would allow no host, method or path more.
pub struct Exemption {
    pub rule: Rule,
    /// One of [`Denial::MAY_COME_OF_INSPECTION`].
    pub code: &'static str,
    pub count: u64,
    pub last_at: Timestamp,
}

#[derive(Deserialize)]
struct Failure {
    host: String,
    port: u16,
    time: Timestamp,
    reason: Option<String>,
}

impl Control {
    /// By the policy in force, and the latest first. A host that a secret is bound to is left out, since a session
    /// that holds the secret is inspected there whatever its rule says.
    pub async fn wanted_exemptions(&self, admin: &Admin) -> Result<Vec<Exemption>> {
        let org = self.current_org(admin).await?;
        let mut wanted = Vec::<Exemption>::new();
        for code in Denial::MAY_COME_OF_INSPECTION {
            let search = Search {
                code: Some(code.into()),
                since: Some(now() - RECENT),
                limit: RECORDS_READ,
                ..Search::default()
            };
            let records = self.trail.search(&org.id, &search).await?.records;
            let failures = records.into_iter().filter_map(|record| Failure::deserialize(record).ok());
            for Failure { host, port, time, .. } in
                failures.filter(|failure| Denial::comes_of_inspection(code, failure.reason.as_deref()))
            {
                let target = Host::of_record(&host).map(|host| Target { host, port });
                let rule = target.filter(|target| !org.has_secret_at(target)).and_then(|target| {
                    org.with_egress(|current, lists| {
                        exemption_for(&target, |target| {
                            verdict(&org, current, lists, target, Ask::Tunnel).ok()
                        })
                    })
                });
                let Some(rule) = rule else { continue };
                match wanted.iter_mut().find(|known| known.rule == rule) {
                    Some(known) => known.count += 1,
                    None => wanted.push(Exemption { rule, code, count: 1, last_at: time }),
                }
            }
        }
        wanted.sort_by_key(|exemption| std::cmp::Reverse(exemption.last_at));
        Ok(wanted)
    }
}

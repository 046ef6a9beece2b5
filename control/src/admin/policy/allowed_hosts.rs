//! Lists the hosts that people have allowed for their own sessions, so that an admin can make rules of them.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use lockkeeper_audit::RecordSearch;
use lockkeeper_policy::{Host, HostAnswer, Kind, Rule, Target};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{Admin, PolicyAdmin, Result, now};

const RECENT: Duration = Duration::from_secs(30 * 86_400);
const MOST_RECORDS: usize = 1000;

#[derive(Debug, Serialize, ToSchema)]
pub struct AllowedHosts {
    /// Those of the last 30 days, with the latest first.
    pub items: Vec<AllowedHost>,
    /// False if there were more than the 1000 latest answers.
    pub complete: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct AllowedHost {
    /// The rule that would allow the same for every session.
    pub rule: Rule,
    pub people: BTreeSet<String>,
    /// How often it has been allowed.
    pub count: u64,
    #[schema(value_type = String, format = DateTime)]
    pub last_at: Timestamp,
}

impl PolicyAdmin {
    pub async fn allowed_hosts(&self, admin: &Admin) -> Result<AllowedHosts> {
        let org = self.current_org(admin).await?;
        let search =
            RecordSearch { kind: Some(Kind::HostAllowed), limit: MOST_RECORDS, ..RecordSearch::default() };
        let found =
            self.trail.search(&org.id, &RecordSearch { since: Some(now() - RECENT), ..search }).await?;
        let mut items = Vec::<AllowedHost>::new();
        for (rule, person, at) in found.records.iter().filter_map(answer_in) {
            match items.iter_mut().find(|known| known.rule == rule) {
                Some(known) => {
                    known.count += 1;
                    known.people.insert(person);
                }
                None => items.push(AllowedHost { rule, people: [person].into(), count: 1, last_at: at }),
            }
        }
        org.with_egress(|current, lists| {
            items.retain(|AllowedHost { rule, .. }| {
                let host_rules = current.host_rules(lists, rule.host.base());
                host_rules.allow_rules().chain(host_rules.deny_rules()).next().is_none()
            });
        });
        Ok(AllowedHosts { items, complete: found.next.is_none() })
    }
}

/// Returns the rule, the person and the time of a `host_allowed` record.
fn answer_in(record: &Map<String, Value>) -> Option<(Rule, String, Timestamp)> {
    let host = Host::of_record(record.get("host")?.as_str()?)?;
    let target = Target { host, port: record.get("port")?.as_u64()?.try_into().ok()? };
    let access = record.get("detail")?.get("access")?.as_str()?.parse().ok()?;
    let person = record.get("actor")?.get("id")?.as_str()?.to_owned();
    Some((
        HostAnswer::new(&target, Some(access)).rule()?,
        person,
        record.get("time")?.as_str()?.parse().ok()?,
    ))
}

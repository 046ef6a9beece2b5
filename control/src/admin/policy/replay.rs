//! Replays recent traffic against a draft of the policy.
//!
//! The hourly totals name every host that was asked for. Records are read only for the hosts on which the draft
//! differs, so the work follows the size of the change and not that of the trail.

use std::{cmp::Reverse, time::Duration};

use jiff::Timestamp;
use lockkeeper_audit::{RecordSearch, SampledRequest};
use lockkeeper_policy::{Allowed, Host, Kind, Lists, Policy, Request, Rulebook, Target, Traffic};
use lockkeeper_state::Org;
use lockkeeper_store::Dimension;
use serde::Serialize;
use utoipa::ToSchema;

use super::check::verdict;
use crate::{Admin, Outlook, PolicyAdmin, Result, now};

const RECENT: Duration = Duration::from_secs(7 * 86_400);
/// The most bytes of records that one replay reads. They are shared among the hosts whose records are needed.
const BYTES_READ: usize = 12 << 20;
const HOSTS_READ: usize = 200;

#[derive(Debug, Serialize, ToSchema)]
pub struct Replay {
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
    /// How many hosts were asked for since then.
    pub hosts: usize,
    /// What passed, and would not. Each list has the busiest first.
    pub newly_refused: Vec<Affected>,
    pub newly_allowed: Vec<Affected>,
    /// What would wait for the person, whether it passed or was refused.
    pub newly_asked: Vec<Affected>,
    /// Pushes and GraphQL requests that the draft judges by their bodies, which were not read at the time.
    pub newly_read: Vec<Affected>,
    /// Tunnels that the draft would look inside. Their clients must trust the organisation's CA, and what they
    /// asked for is not known.
    pub newly_inspected: Vec<Affected>,
    /// The hosts that the draft treats differently, but that were too many to read. They are the quietest, and each
    /// has the count of all that was asked of it.
    pub not_replayed: Vec<Affected>,
    /// How many those are.
    pub hosts_left_out: usize,
    /// False if any host was left out, or if only the newest records of one were read.
    pub complete: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Affected {
    pub host: String,
    /// Requests and tunnels.
    pub count: u64,
    /// The draft's code for refusing them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<&'static str>,
    /// The first few that differ. Empty if all that went to the host would be refused.
    pub examples: Vec<String>,
}

impl PolicyAdmin {
    /// Compares what `draft` and the policy in force decide on recent traffic. Sessions' own restrictions play no part.
    pub async fn replay(&self, admin: &Admin, draft: &Policy, since: Option<Timestamp>) -> Result<Replay> {
        self.lists.check_lists(&mut self.store.of(&admin.0.org).await?, draft).await?;
        self.replay_with_lists(admin, draft, &self.named_lists(admin).await?, since).await
    }

    /// The same for a draft whose lists are `draft_lists`.
    pub(crate) async fn replay_with_lists(
        &self,
        admin: &Admin,
        draft: &Policy,
        draft_lists: &Lists,
        since: Option<Timestamp>,
    ) -> Result<Replay> {
        let org = self.current_org(admin).await?;
        let draft = Rulebook::of_policy(&draft.egress);
        let range =
            RecordSearch { since: Some(since.unwrap_or_else(|| now() - RECENT)), ..RecordSearch::default() };
        let mut found = self.trail.totals(&org.id, Dimension::Host, &range).await?;
        self.trail.note_read(&org.id, &admin.0.author, Kind::TrailRead, "replay", &RecordSearch::default());
        found.totals.sort_by_key(|total| Reverse(total.totals.requests + total.totals.refusals));
        let asked = found
            .totals
            .iter()
            .filter_map(|total| Some((Host::of_record(total.name.as_ref()?)?, total.totals)));
        let mut replay = Replay::new(found.since.unwrap_or(Timestamp::UNIX_EPOCH), found.is_complete);

        let mut to_read = Vec::new();
        org.with_egress(|current, lists| {
            for (host, totals) in asked {
                replay.hosts += 1;
                let before = current.host_rules(lists, &host);
                let after = draft.host_rules(draft_lists, &host);
                if before != after && !after.refuses_all() {
                    to_read.push((host, totals.requests + totals.refusals));
                } else if before != after && !before.refuses_all() && totals.requests > 0 {
                    let target = Target { host, port: 443 };
                    let code = verdict(&org, &draft, draft_lists, &target, Traffic::Tunnel)
                        .err()
                        .map(|why| why.denial.code());
                    let host = target.host.to_string();
                    let count = totals.requests;
                    replay.newly_refused.push(Affected { host, count, code, examples: Vec::new() });
                }
            }
        });

        let mut bytes_left = BYTES_READ;
        let mut hosts_left = to_read.len().min(HOSTS_READ);
        for (host, count) in to_read {
            if hosts_left == 0 || bytes_left == 0 {
                replay.not_replayed.push(Affected {
                    host: host.to_string(),
                    count,
                    code: None,
                    examples: Vec::new(),
                });
                continue;
            }
            let sample =
                self.trail.sample(&org.id, &host, replay.since, bytes_left.div_ceil(hosts_left)).await?;
            bytes_left = bytes_left.saturating_sub(sample.bytes_read);
            hosts_left -= 1;
            replay.complete &= sample.is_whole;
            org.with_egress(|current, lists| {
                for (sampled, count) in &sample.attempts {
                    replay.add(&org, [(current, lists), (&draft, draft_lists)], &host, sampled, *count);
                }
            });
        }
        Ok(replay.finish())
    }
}

impl Replay {
    fn new(since: Timestamp, complete: bool) -> Self {
        Self {
            since,
            hosts: 0,
            newly_refused: Vec::new(),
            newly_allowed: Vec::new(),
            newly_asked: Vec::new(),
            newly_read: Vec::new(),
            newly_inspected: Vec::new(),
            not_replayed: Vec::new(),
            hosts_left_out: 0,
            complete,
        }
    }

    /// Adds a sampled request to the right list, if the two rulebooks decide differently on it. All the requests of one
    /// host must be added in a row, since only the last entry of a list is extended.
    fn add(
        &mut self,
        org: &Org,
        rulebooks: [(&Rulebook, &Lists); 2],
        host: &Host,
        sampled: &SampledRequest,
        count: u64,
    ) {
        let target = Target { host: host.clone(), port: sampled.port.unwrap_or(443) };
        let lacks_path = sampled.method.is_some() && sampled.path.is_none();
        if lacks_path
            && rulebooks.iter().any(|(rulebook, lists)| rulebook.host_rules(lists, host).depend_on_paths())
        {
            self.complete = false;
        }
        let path = sampled.path.as_deref().unwrap_or("/");
        let request = sampled.method.as_ref().and_then(|method| {
            let uri = path.replace(|c: char| !c.is_ascii_graphic() || "<>`".contains(c), "_").parse().ok()?;
            let request = Request::recorded(&method.parse().ok()?, &uri);
            if let Some(content) = sampled.content.content() {
                request.set_content(content);
            }
            Some(request)
        });
        let traffic = request.as_ref().map_or(Traffic::Tunnel, Traffic::Request);
        let [before, after] =
            rulebooks.map(|(rulebook, lists)| verdict(org, rulebook, lists, &target, traffic));
        let outlook_before = match Outlook::of(&before) {
            Outlook::Depends if sampled.was_refused => Outlook::Deny,
            Outlook::Depends => Outlook::Allow,
            outlook => outlook,
        };
        let is_inspected =
            |verdict: &std::result::Result<Allowed, _>| verdict.as_ref().is_ok_and(Allowed::must_inspect);
        let code = after
            .as_ref()
            .err()
            .filter(|refused| refused.need.is_none())
            .map(|refused| refused.denial.code());
        let list = match (outlook_before, Outlook::of(&after)) {
            (Outlook::Deny | Outlook::Ask, Outlook::Allow) => &mut self.newly_allowed,
            (Outlook::Allow | Outlook::Deny, Outlook::Ask) => &mut self.newly_asked,
            (_, Outlook::Depends) => &mut self.newly_read,
            // The other two lists hold what would stop working, and a request that was refused never worked.
            _ if sampled.was_refused => return,
            (Outlook::Allow | Outlook::Ask, Outlook::Deny) => &mut self.newly_refused,
            _ if request.is_none() && is_inspected(&after) && !is_inspected(&before) => {
                &mut self.newly_inspected
            }
            _ => return,
        };
        let example = match &sampled.method {
            Some(method) if lacks_path => format!("{method} {target}"),
            Some(method) => format!("{method} {target}{path}"),
            None => target.to_string(),
        };
        match list.last_mut().filter(|last| last.host == host.to_string()) {
            Some(known) => {
                known.count += count;
                if known.examples.len() < 3 && !known.examples.contains(&example) {
                    known.examples.push(example);
                }
            }
            None => list.push(Affected { host: host.to_string(), count, code, examples: vec![example] }),
        }
    }

    fn finish(mut self) -> Self {
        for list in [
            &mut self.newly_refused,
            &mut self.newly_allowed,
            &mut self.newly_asked,
            &mut self.newly_read,
            &mut self.newly_inspected,
        ] {
            list.sort_by(|one, other| other.count.cmp(&one.count).then_with(|| one.host.cmp(&other.host)));
        }
        self.hosts_left_out = self.not_replayed.len();
        self.complete &= self.hosts_left_out == 0;
        self
    }
}

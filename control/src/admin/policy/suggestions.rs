//! Suggests the rules that would end the last week's refusals and failures.

use std::collections::HashMap;

use lockkeeper_policy::{Denial, Host, Kind, Lists, Mode, Rule, Rulebook, Target, Traffic, exemption_for};
use lockkeeper_state::Org;
use lockkeeper_store::{RefusalCount, RefusedTarget};

use super::check::verdict;
use crate::{Admin, PolicyAdmin, Result};

/// The suggested rules. In each list, the rule for the latest refusal comes first.
pub struct Suggestions {
    /// Rules for the targets that the allowlist has refused, and still refuses. Each is the narrowest plain rule.
    pub allow: Vec<Suggestion>,
    /// Rules with `inspect: false`, which would allow no further host, method or path. A host that a secret is bound to
    /// is left out, since a session that holds the secret is inspected there whatever the rule says.
    pub exempt: Vec<Suggestion>,
    /// False if too many targets were refused to list them all.
    pub is_complete: bool,
}

pub struct Suggestion {
    pub rule: Rule,
    /// The target of the latest refusal.
    pub target: Target,
    pub code: String,
    pub refusals: RefusalCount,
}

impl PolicyAdmin {
    pub async fn suggestions(&self, admin: &Admin) -> Result<Suggestions> {
        let org = self.current_org(admin).await?;
        let refused = self.trail.refused_targets(&org.id).await?;
        self.trail.note_read(&org.id, &admin.0.author, Kind::TrailRead, "refused hosts", &Default::default());
        let policy = self.policy(admin).await?.policy;
        let can_allow = policy.egress.mode == Mode::Allowlist || policy.egress.can_turn_on();

        let mut allow = ByRule::default();
        let mut exempt = ByRule::default();
        org.with_egress(|current, lists| {
            for (RefusedTarget { host, port, code }, refusals) in refused.targets {
                let Some(host) = Host::of_record(&host) else { continue };
                let target = Target { host, port };
                let (list, rule) = if Denial::FOR_WANT_OF_A_RULE.contains(&code.as_str()) {
                    (&mut allow, rule_to_allow(&org, current, lists, &target).filter(|_| can_allow))
                } else {
                    let decide =
                        |target: &Target| verdict(&org, current, lists, target, Traffic::Tunnel).ok();
                    (&mut exempt, exemption_for(&target, decide).filter(|_| !org.has_secret_at(&target)))
                };
                if let Some(rule) = rule {
                    list.add(Suggestion { rule, target, code, refusals });
                }
            }
        });
        Ok(Suggestions { allow: allow.all, exempt: exempt.all, is_complete: refused.is_complete })
    }
}

/// Returns the rule that would allow `target`. Returns `None` if no rule is missing, or if no rule would help.
fn rule_to_allow(org: &Org, current: &Rulebook, lists: &Lists, target: &Target) -> Option<Rule> {
    let verdict = verdict(org, current, lists, target, Traffic::Tunnel);
    let refused = verdict.as_ref().map_or_else(Some, |allowed| allowed.waived())?;
    let host_rules = current.host_rules(lists, &target.host);
    let is_denied = host_rules.deny_rules().any(|rule| rule.port.is_none_or(|port| port == target.port));
    if !Denial::FOR_WANT_OF_A_RULE.contains(&refused.denial.code())
        || is_denied
        || org.dialer.check_unresolved(target).is_err()
    {
        return None;
    }
    // A rule without a port is for both web ports, and would widen a narrow rule for the other one.
    let is_for_both = matches!(target.port, 80 | 443)
        && !host_rules
            .allow_rules()
            .any(|rule| !rule.is_plain() && (rule.allows_port(80) || rule.allows_port(443)));
    Some(Rule::plain(target.host.clone().into(), Some(target.port).filter(|_| !is_for_both)))
}

/// Coalesces the suggestions that have the same rule, and keeps the rules in order of first appearance.
#[derive(Default)]
struct ByRule {
    all: Vec<Suggestion>,
    places: HashMap<String, usize>,
}

impl ByRule {
    fn add(&mut self, new: Suggestion) {
        let index = *self.places.entry(new.rule.to_string()).or_insert(self.all.len());
        match self.all.get_mut(index) {
            Some(known) => known.refusals.add(new.refusals),
            None => self.all.push(new),
        }
    }
}

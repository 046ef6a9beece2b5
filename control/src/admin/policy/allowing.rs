//! Adds one allow rule without a preview, and reports what requests to its host then get.

use lockkeeper_config::read_policy_value;
use lockkeeper_policy::{Denial, Mode, Rule, Target, Traffic};

use super::check::verdict;
use crate::{Admin, Error, Judgement, PolicyAdmin, Result, Versioned};

const TRIES: usize = 5;

/// The outcome of [`PolicyAdmin::allow`].
pub enum Addition {
    /// The rule is saved in `version`, which follows the version `replaced`.
    Saved { replaced: i64, version: i64 },
    /// Nothing is saved, since the rule is there already or would let nothing through.
    Needless,
    /// Nothing is saved, since the rule would change the mode or widen another rule. Such a change needs a preview.
    NeedsPreview,
}

/// What a request to a rule's host gets now.
pub struct HostVerdict {
    pub by_policy: Judgement,
    /// The reason why the session that was last refused at this host is still refused, although the policy allows the
    /// host.
    pub session_refusal: Option<Denial>,
}

impl PolicyAdmin {
    /// Adds an allow rule for one exact host. If the policy changes in the meantime, this tries again on the new
    /// version.
    pub async fn allow(&self, admin: &Admin, rule: &Rule) -> Result<Addition> {
        let target = target_of(rule)?;
        for _ in 0..TRIES {
            let Versioned { version, mut policy } = self.policy(admin).await?;
            let (is_denied, would_widen) = self.current_org(admin).await?.with_egress(|current, lists| {
                let host_rules = current.host_rules(lists, &target.host);
                let shares_a_port = |other: &Rule| {
                    [80, 443, target.port]
                        .into_iter()
                        .any(|port| rule.allows_port(port) && other.allows_port(port))
                };
                let is_narrow = |other: &Rule| other.is_restricted() || other.inspect == Some(true);
                let is_denied =
                    host_rules.deny_rules().any(|deny| deny.port.is_none_or(|port| port == target.port));
                (is_denied, host_rules.allow_rules().any(|other| is_narrow(other) && shares_a_port(other)))
            });
            if policy.egress.mode == Mode::Off && !policy.egress.can_turn_on() {
                let message = "internet access has been turned off, so no rule would help";
                return Err(Error::in_field("egress.mode", message));
            } else if is_denied || policy.egress.allow.contains(rule) {
                return Ok(Addition::Needless);
            } else if would_widen || policy.egress.mode == Mode::Off {
                return Ok(Addition::NeedsPreview);
            }
            policy.egress.allow.push(rule.clone());
            let policy = read_policy_value(serde_json::json!(policy))?.policy;
            match self.put_policy(admin, policy, |current| current == version).await {
                Err(Error::Stale) => {}
                saved => return Ok(Addition::Saved { replaced: version, version: saved?.version }),
            }
        }
        Err(Error::Stale)
    }

    /// Decides on a tunnel to the rule's host with the same code as the proxy. Only the DNS lookup is left out.
    pub async fn verdict_on(&self, admin: &Admin, rule: &Rule) -> Result<HostVerdict> {
        let target = target_of(rule)?;
        let org = self.current_org(admin).await?;
        let by_policy =
            org.with_egress(|current, lists| verdict(&org, current, lists, &target, Traffic::Tunnel));
        let refused = self.trail.refused_targets(&org.id).await?.targets;
        let at_host = refused.iter().filter(|(refused_at, _)| {
            refused_at.host == target.host.as_str() && rule.allows_port(refused_at.port)
        });
        let mut session_refusal = None;
        for (refused_at, refusals) in at_host.filter(|_| by_policy.is_ok()) {
            let row = self.store.of(&org.id).await?.session(refusals.session.as_str()).await?;
            session_refusal = row.and_then(|row| self.replica.detached_session(row)).and_then(|session| {
                let effective = session.effective_policy();
                effective.check_not_ended().ok()?;
                effective.decide(&Target { port: refused_at.port, ..target.clone() }, Traffic::Tunnel).err()
            });
            if session_refusal.is_some() {
                break;
            }
        }
        Ok(HostVerdict {
            by_policy: Judgement::from(&by_policy),
            session_refusal: session_refusal.map(|refused| refused.denial),
        })
    }
}

fn target_of(rule: &Rule) -> Result<Target> {
    if *rule.host.reach() != lockkeeper_policy::PatternScope::Exact {
        return Err(Error::in_field("host", "give one exact name"));
    }
    Ok(Target { host: rule.host.base().clone(), port: rule.port.unwrap_or(443) })
}

//! Makes the egress decision. The proxy and `policy check` both call [`decide`].

mod inspection;
mod packages;
mod requests;
mod rulebook;

use std::sync::Arc;

use self::{inspection::Inspection, packages::PackageVerdict};
pub use self::{
    inspection::RulesByHost,
    rulebook::{HostRules, Rulebook},
};
use crate::{Denial, Egress, HostAnswers, Lists, Mode, Need, PackageRequest, Request, Rule, Target};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// What a sandbox wants to send to a target.
#[derive(Debug, Clone, Copy)]
pub enum Traffic<'a> {
    /// A tunnel that has carried nothing yet, or whose requests are each decided on their own.
    Tunnel,
    /// TLS or HTTP that names the target, relayed without looking at its requests.
    Unseen,
    /// Bytes of a protocol that is neither TLS nor HTTP.
    Foreign,
    Request(&'a Request),
}

/// Proof that policy allowed this target. Only this module can make the proof, and no DNS look-up starts without it.
#[derive(Debug, Clone)]
pub struct Allowed {
    target: Target,
    verdict: Verdict,
}

impl Allowed {
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The deciding rule, as records name it.
    pub fn rule(&self) -> &str {
        &self.verdict.rule
    }

    /// Whether the proxy must inspect each request, either by default or because a rule needs that.
    pub fn must_inspect(&self) -> bool {
        self.verdict.inspection.is_on()
    }

    /// Whether a rule with `inspect: false` would stop the inspection without voiding any other rule.
    pub fn is_inspected_by_default(&self) -> bool {
        self.verdict.inspection == Inspection::ByDefault
    }

    /// The requests to package indexes that the proxy may make in place of this one. If there are any, the request must
    /// not be forwarded.
    pub fn package_requests(&self) -> &[PackageRequest] {
        self.verdict.packages.as_ref().map_or(&[], |verdict| &verdict.requests)
    }

    /// Why the traffic would be refused, if it passes only because a package index may keep its files at the target.
    /// The target must then be neither looked up nor dialled, except for a file that an index lists.
    pub fn refusal_but_for_files(&self) -> Option<&Refused> {
        self.verdict.packages.as_ref()?.but_for_files.as_ref()
    }

    /// The refusal that `report_only` waived, if any.
    pub fn waived(&self) -> Option<&Refused> {
        self.verdict.waived.as_deref()
    }
}

/// A refusal, with what an admin needs to understand it. A sandbox is told only the `denial`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refused {
    pub denial: Denial,
    pub rule: Option<Arc<str>>,
    /// A rule that almost matched.
    pub near_miss: Option<Arc<str>>,
    /// What could still let the traffic through.
    pub need: Option<Need>,
}

impl From<Denial> for Refused {
    fn from(denial: Denial) -> Self {
        Self { denial, rule: None, near_miss: None, need: None }
    }
}

/// Allows traffic only if the organisation's `policy` and every one of the session's `restrictions` allow it.
pub fn decide(
    policy: &Rulebook,
    restrictions: &[Rulebook],
    lists: &Lists,
    target: &Target,
    traffic: Traffic<'_>,
) -> Result<Allowed, Refused> {
    decide_in_session(policy, restrictions, Some(&HostAnswers::default()), lists, target, traffic)
}

/// Decides as an admin is told that the policy would. A request for a package's file counts as allowed, though only
/// its index can say whether it is listed and how old it is.
pub fn decide_without_session(
    policy: &Rulebook,
    lists: &Lists,
    target: &Target,
    traffic: Traffic<'_>,
) -> Result<Allowed, Refused> {
    decide(policy, &[], lists, target, traffic).or_else(|refused| match traffic {
        Traffic::Request(_) => decide_on_files(policy, &[], lists, target, traffic, refused),
        _ => Err(refused),
    })
}

/// Like [`decide`], with what the session's person has answered about hosts. If `answers` is `None`, a host that no
/// rule names is refused, and nobody is asked.
pub fn decide_in_session(
    policy: &Rulebook,
    restrictions: &[Rulebook],
    answers: Option<&HostAnswers>,
    lists: &Lists,
    target: &Target,
    traffic: Traffic<'_>,
) -> Result<Allowed, Refused> {
    let answers = answers.filter(|_| !restrictions.iter().any(Rulebook::forbids_asking));
    let mut outcome = policy.judge(lists, answers, target, traffic, false);
    // The clients of a host that the policy exempts cannot be inspected, whichever session they are in.
    let is_exempt = outcome.as_ref().is_ok_and(|verdict| verdict.inspection == Inspection::Exempt);
    for restriction in restrictions {
        if outcome.as_ref().is_err_and(|refused| refused.need.is_none()) {
            break;
        }
        outcome = stricter(outcome, restriction.judge(lists, answers, target, traffic, is_exempt));
    }
    outcome.map(|verdict| Allowed { target: target.clone(), verdict })
}

/// Decides once more on traffic that has been `refused`, as traffic for the files of a package index.
///
/// An index may keep its files on any host, and an installer with a lock file goes there first. So a tunnel to a host
/// that no rule names is opened in the proxy alone, and a request in it passes only if an index lists that file.
pub fn decide_on_files(
    policy: &Rulebook,
    restrictions: &[Rulebook],
    lists: &Lists,
    target: &Target,
    traffic: Traffic<'_>,
    refused: Refused,
) -> Result<Allowed, Refused> {
    let sections = || [policy].into_iter().chain(restrictions);
    let is_web = matches!(target.port, 80 | 443);
    let may_be_for_files = match traffic {
        _ if matches!(refused.denial, Denial::Rejected(_)) => false,
        _ if !is_web && target.port < FIRST_UNPRIVILEGED_PORT => false,
        Traffic::Request(_) => matches!(refused.need, None | Some(Need::HostAnswer)),
        // Elsewhere than on the web's ports, a question about the host cannot wait for an HTTP request.
        Traffic::Tunnel => is_web || refused.need.is_none(),
        Traffic::Unseen | Traffic::Foreign => false,
    };
    if !may_be_for_files || sections().all(|section| section.package_rules(lists).next().is_none()) {
        return Err(refused);
    }
    let outcomes = sections().map(|section| section.judge_files(lists, target, traffic));
    let verdict = match outcomes.reduce(stricter) {
        Some(Ok(verdict)) if verdict.packages.is_some() || matches!(traffic, Traffic::Tunnel) => verdict,
        Some(Err(of_name @ Refused { denial: Denial::PackageNotAllowed(_), .. }))
            if refused.need.is_none() =>
        {
            return Err(of_name);
        }
        _ => return Err(refused),
    };
    let requests = verdict.packages.as_ref().map(|verdict| verdict.requests.clone()).unwrap_or_default();
    let packages = Some(Arc::new(PackageVerdict { requests, but_for_files: Some(refused) }));
    Ok(Allowed {
        target: target.clone(),
        verdict: Verdict { packages, inspection: Inspection::Needed, ..verdict },
    })
}

/// Combines two sections' outcomes. The person is asked last, so that nobody approves what another section refuses.
fn stricter(wide: Result<Verdict, Refused>, narrow: Result<Verdict, Refused>) -> Result<Verdict, Refused> {
    match (wide, narrow) {
        (Ok(wide), Ok(narrow)) => Ok(Verdict {
            packages: packages::stricter(&wide, &narrow)?,
            rule: wide.rule,
            inspection: wide.inspection.max(narrow.inspection),
            waived: wide.waived.or(narrow.waived),
        }),
        (Err(wide), Err(narrow)) => {
            let order = |refused: &Refused| match refused.need {
                None => 0,
                Some(Need::HostAnswer) => 1,
                Some(Need::Content(_)) => 2,
                Some(Need::Approval) => 3,
            };
            Err(std::cmp::min_by_key(wide, narrow, order))
        }
        (Err(refused), Ok(_)) | (Ok(_), Err(refused)) => Err(refused),
    }
}

/// Returns a rule that would relay `target` without inspection and allow nothing more, if such a rule exists.
pub fn exemption_for(target: &Target, decide: impl Fn(&Target) -> Option<Allowed>) -> Option<Rule> {
    let is_by_default = |port| {
        let allowed = decide(&Target { host: target.host.clone(), port });
        allowed.is_some_and(|allowed| allowed.is_inspected_by_default())
    };
    is_by_default(target.port).then(|| Rule::uninspected(target, is_by_default(80) && is_by_default(443)))
}

/// Decides on a target that an admin or the operator has named, such as a webhook. This refuses only what open mode
/// refuses. The address guard still applies afterwards.
pub fn decide_on_named(target: &Target) -> Result<Allowed, Denial> {
    let open = Rulebook::of_policy(&Egress { mode: Mode::Open, ..Egress::default() });
    decide(&open, &[], &Lists::new(), target, Traffic::Tunnel).map_err(|refused| refused.denial)
}

/// Allows an SDK's request for a token, or a tunnel for such a request. The proxy answers the request itself.
pub fn decide_on_sign_in(target: &Target) -> Allowed {
    let verdict = Verdict::new("secret sign-in".into(), Inspection::Needed);
    Allowed { target: target.clone(), verdict }
}

/// Decides on traffic to the MCP endpoint, for a session whose sandbox may use it. `target` is that endpoint's host.
pub fn decide_on_tools(target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
    const ONLY_MCP: Denial =
        Denial::RequestNotAllowed("only /mcp is served under this name, on ports 80 and 443");
    let is_endpoint = match traffic {
        Traffic::Tunnel => true,
        Traffic::Request(request) => request.path() == "/mcp",
        Traffic::Unseen | Traffic::Foreign => false,
    };
    let rule = Arc::from("session mcp");
    if !is_endpoint || !matches!(target.port, 80 | 443) {
        return Err(refused(ONLY_MCP, &rule));
    }
    let verdict = Verdict::new(rule, Inspection::Needed);
    Ok(Allowed { target: target.clone(), verdict })
}

#[derive(Debug, Clone)]
struct Verdict {
    rule: Arc<str>,
    inspection: Inspection,
    waived: Option<Box<Refused>>,
    packages: Option<Arc<PackageVerdict>>,
}

impl Verdict {
    fn new(rule: Arc<str>, inspection: Inspection) -> Self {
        Self { rule, inspection, waived: None, packages: None }
    }
}

fn refused(denial: Denial, rule: &Arc<str>) -> Refused {
    Refused { denial, rule: Some(rule.clone()), near_miss: None, need: None }
}

#[cfg(test)]
mod tests;

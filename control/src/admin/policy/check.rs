//! Says what a policy would decide, without sending any traffic.

use std::sync::Arc;

use lockkeeper_config::{Diagnostic, TypedUrl};
use lockkeeper_policy::{
    Action, Allowed, Effect, EffectiveToolRules, Egress, Invalid, Lists, Need, PackagePart, Policy, Refused,
    Rulebook, Target, ToolRule, Traffic, decide_without_session, invalid,
};
use lockkeeper_state::Org;
use lockkeeper_store::PageWindow;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Admin, Error, PolicyAdmin, RequestInput, Result, audit::report::anybody};

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    /// Or `host:port`, for a tunnel.
    pub url: String,
    /// `GET` if omitted.
    pub method: Option<String>,
    /// Makes it a git push of these refs, such as `refs/heads/main`, to the repository at the URL.
    pub push: Option<Vec<String>>,
    /// Makes it a GraphQL request with this document.
    pub graphql: Option<String>,
}

impl Question {
    pub fn read(&self) -> std::result::Result<TypedUrl, Invalid> {
        match (&self.push, &self.graphql) {
            (Some(_), Some(_)) => {
                invalid!("a request is a push or a GraphQL request; leave out one of the two")
            }
            (Some(refs), None) => TypedUrl::of_push(&self.url, refs),
            (None, Some(document)) => TypedUrl::of_graphql(&self.url, document),
            (None, None) => TypedUrl::read(&self.url, self.method.as_deref().unwrap_or("GET")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    Allow,
    Deny,
    /// A person's session would wait for their answer, and an agent's would be refused.
    Ask,
    /// The rules go by the request's body, which has not been given.
    Depends,
}

impl Outlook {
    pub fn of(verdict: &std::result::Result<Allowed, Refused>) -> Self {
        match verdict.as_ref().map_err(|refused| refused.need) {
            Ok(_) => Self::Allow,
            Err(None) => Self::Deny,
            Err(Some(Need::Approval | Need::HostAnswer)) => Self::Ask,
            Err(Some(Need::Content(_))) => Self::Depends,
        }
    }
}

impl RequestInput for Question {}

/// As much of the proxy's decision as needs no look-up and no session.
#[derive(Debug, Serialize, ToSchema)]
pub struct Judgement {
    pub decision: Outlook,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Whether the proxy would look inside TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inspect: Option<bool>,
    /// Why it would be refused, or would be but for `report_only`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near_miss: Option<String>,
    /// What only a package index can tell, and must hold too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_if: Option<&'static str>,
}

/// The action that a call of a tool gets, if no rule names its actor or its recipients.
pub struct ToolDecision {
    pub tool: String,
    pub effect: Effect,
    pub action: Action,
}

impl PolicyAdmin {
    /// Decides on the question's URL by `draft`, or by the policy in force if there is no draft.
    pub async fn judge(
        &self,
        admin: &Admin,
        question: &Question,
        draft: Option<&Egress>,
    ) -> Result<Judgement> {
        let url = question.read().map_err(|why| Error::in_field("url", why))?;
        let org = self.current_org(admin).await?;
        let draft = draft.map(Rulebook::of_policy);
        let verdict = org.with_egress(|current, lists| {
            verdict(&org, draft.as_ref().unwrap_or(current), lists, &url.target, url.ask())
        });
        Ok(Judgement::from(&verdict))
    }

    pub async fn tool_decisions(&self, admin: &Admin, policy: &Policy) -> Result<Vec<ToolDecision>> {
        let org = self.current_org(admin).await?;
        let connectors = self.store.of(&admin.0.org).await?.connectors().await?;
        let effective =
            EffectiveToolRules { tools: &policy.tools, asks_when_private: false, session: &anybody() };
        let tools = self.broker.resolver.inventory(&org, &connectors).await?;
        let uses = tools.iter().flat_map(|tool| tool.effects.iter().map(move |effect| (&tool.name, *effect)));
        Ok(uses
            .map(|(tool, effect)| ToolDecision {
                tool: tool.clone(),
                effect,
                action: effective.outlook(tool, effect),
            })
            .collect())
    }

    /// Returns a warning for each tool rule that matches none of the organisation's tools, or whose actor looks
    /// mistyped.
    pub async fn idle_tool_rules(&self, admin: &Admin, policy: &Policy) -> Result<Vec<Diagnostic>> {
        if policy.tools.rules.is_empty() {
            return Ok(Vec::new());
        }
        let tools = self.tool_decisions(admin, policy).await?;
        let is_idle = |rule: &ToolRule| {
            rule.pattern != "*" && !tools.iter().any(|known| rule.matches_tool(&known.tool))
        };
        let warning = |(at, rule): (usize, &ToolRule)| {
            let pattern = &rule.pattern;
            let with_connector = ToolRule { pattern: format!("*_{pattern}"), ..rule.clone() };
            let advice = if !is_idle(&with_connector) {
                format!("a tool's name begins with its connector's, so write *_{pattern}")
            } else if pattern.contains('.') {
                "a tool rule names tools, and a host is refused among the blocked domains".to_owned()
            } else {
                "it applies once there is such a tool".to_owned()
            };
            Diagnostic::in_field(format!("tools.rules[{at}]"), format!("{pattern} matches no tool; {advice}"))
        };
        let idle = policy.tools.rules.iter().enumerate().filter(|(_, rule)| is_idle(rule)).map(warning);
        Ok(idle.chain(self.mistyped_actors(admin, &policy.tools.rules).await?).collect())
    }

    /// Returns a warning for each rule whose actor looks mistyped. A rule may name an actor who has had no session yet,
    /// so only a near miss of a recent actor gets a warning.
    async fn mistyped_actors(&self, admin: &Admin, rules: &[ToolRule]) -> Result<Vec<Diagnostic>> {
        if rules.iter().all(|rule| rule.actor.is_none()) {
            return Ok(Vec::new());
        }
        let latest = PageWindow { after: None, limit: 1000 };
        let sessions = self.store.of(&admin.0.org).await?.sessions(None, latest).await?;
        let mut actors = Vec::from_iter(sessions.iter().map(|session| &session.spec.actor));
        actors.dedup();
        let warning = |(at, rule): (usize, &ToolRule)| {
            let named =
                rule.actor.as_ref().filter(|_| !actors.iter().any(|actor| rule.covers_actor(actor)))?;
            let with_id = |word: &str| actors.iter().find(|actor| word.eq_ignore_ascii_case(&actor.id));
            let meant = named.split([' ', ':', ';']).find_map(with_id)?;
            let message = format!("no recent session has had the actor {named}; did you mean {meant}?");
            Some(Diagnostic::in_field(format!("tools.rules[{at}]"), message))
        };
        Ok(rules.iter().enumerate().filter_map(warning).collect())
    }

    /// Returns the admin's organisation, after applying every change that any replica has committed.
    pub(crate) async fn current_org(&self, admin: &Admin) -> Result<Arc<Org>> {
        self.replica.apply_changes().await?;
        self.changes.org_in_memory(&admin.0.org).await
    }
}

pub(crate) fn verdict(
    org: &Org,
    rulebook: &Rulebook,
    lists: &Lists,
    target: &Target,
    traffic: Traffic<'_>,
) -> std::result::Result<Allowed, Refused> {
    let verdict = decide_without_session(rulebook, lists, target, traffic);
    // Nobody is asked about an address that the guard refuses.
    if Outlook::of(&verdict) != Outlook::Deny {
        org.dialer.check_unresolved(target)?;
    }
    verdict
}

impl From<&std::result::Result<Allowed, Refused>> for Judgement {
    fn from(verdict: &std::result::Result<Allowed, Refused>) -> Self {
        let allowed = verdict.as_ref().ok();
        let refused = verdict.as_ref().map_or_else(Some, Allowed::waived);
        Self {
            decision: Outlook::of(verdict),
            rule: allowed
                .map(Allowed::rule)
                .or(refused.and_then(|refused| refused.rule.as_deref()))
                .map(Into::into),
            inspect: allowed.map(Allowed::must_inspect),
            code: refused.map(|refused| refused.denial.code()),
            reason: refused.map(|refused| refused.denial.to_string()),
            only_if: allowed
                .and_then(|allowed| allowed.package_requests().first())
                .filter(|wanted| wanted.part == PackagePart::File)
                .map(|_| "the index lists this very file, and it is old enough"),
            near_miss: refused.and_then(|refused| refused.near_miss.as_deref()).map(Into::into),
        }
    }
}

//! Reports which tools run without approval. The answers come from the same code that decides on real calls.

use std::collections::BTreeSet;

use lockkeeper_broker::KnownTool;
use lockkeeper_policy::{Action, Actor, ActorKind, Effect, EffectiveToolRules, Policy, SessionSpec};
use serde::Serialize;
use utoipa::ToSchema;

use super::Listed;

pub(super) struct Rules {
    policy: Policy,
    pub tools: Vec<KnownTool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct Unasked {
    pub tool: String,
    pub effect: Effect,
    /// As a rule names them. Null for every actor whom no rule treats otherwise.
    pub actor: Option<String>,
    /// An outward call's, if it is only to these.
    pub recipients: Option<Vec<String>>,
    /// It needs none either once the session holds private data.
    pub when_private: bool,
}

impl Rules {
    pub fn new(policy: Policy, mut tools: Vec<KnownTool>) -> Self {
        tools.retain(|tool| tool.is_reachable);
        Self { policy, tools }
    }

    /// Lists the tools that run without approval. Those with an outward effect come first.
    pub fn without_approval(&self) -> Listed<Unasked> {
        let usual = self.unasked(&nobody());
        let mut all = usual.clone();
        for named in
            BTreeSet::from_iter(self.policy.tools.rules.iter().filter_map(|rule| rule.actor.as_ref()))
        {
            let actor = named.parse().unwrap_or_else(|_| Actor { kind: ActorKind::Agent, id: named.clone() });
            let own = self.unasked(&actor).into_iter().filter(|unasked| !usual.contains(unasked));
            all.extend(own.map(|unasked| Unasked { actor: Some(named.clone()), ..unasked }));
        }
        all.sort_by_key(|unasked| std::cmp::Reverse(unasked.effect));
        all.into_iter().collect()
    }

    /// Returns `actor` if a rule may name it. Otherwise returns a stand-in for all actors of its kind, whom the rules
    /// treat alike.
    pub fn class_of(&self, actor: &Actor) -> Actor {
        let is_named = self
            .policy
            .tools
            .rules
            .iter()
            .filter_map(|rule| rule.actor.as_ref())
            .any(|named| named.ends_with(&actor.id));
        if is_named { actor.clone() } else { Actor { kind: actor.kind, ..nobody() } }
    }

    pub fn unasked(&self, actor: &Actor) -> Vec<Unasked> {
        let before = session(actor, false);
        let after = session(actor, true);
        let uses = self.tools.iter().flat_map(|tool| tool.effects.iter().map(move |effect| (tool, *effect)));
        let unasked = uses.filter(|(tool, effect)| self.best(&before, tool, *effect) == Action::Allow).map(
            |(tool, effect)| {
                let effective = self.effective_rules(&before);
                let is_for_some = !tool.is_remote && effective.outlook(&tool.name, effect) != Action::Allow;
                let rules = effective.allowing_recipients(&tool.name);
                let recipients =
                    is_for_some.then(|| rules.flat_map(|rule| rule.recipients.clone()).flatten().collect());
                let when_private = self.best(&after, tool, effect) == Action::Allow;
                Unasked { tool: tool.name.clone(), effect, actor: None, recipients, when_private }
            },
        );
        unasked.collect()
    }

    /// Whether the actor can get what `tool` returns, with approval if they can be asked.
    pub fn can_read(&self, actor: &Actor, tool: &KnownTool) -> bool {
        let spec = session(actor, false);
        let strictest = if actor.kind == ActorKind::Person { Action::Ask } else { Action::Allow };
        let mut returning = tool.effects.iter().filter(|effect| tool.is_remote || **effect == Effect::Read);
        returning.any(|effect| self.best(&spec, tool, *effect) <= strictest)
    }

    fn best(&self, session: &SessionSpec, tool: &KnownTool, effect: Effect) -> Action {
        if tool.is_remote {
            self.effective_rules(session).decide_remote(&tool.name, effect, false).action
        } else {
            self.effective_rules(session).at_best(&tool.name, &[effect]).action
        }
    }

    fn effective_rules<'a>(&'a self, session: &'a SessionSpec) -> EffectiveToolRules<'a> {
        EffectiveToolRules {
            tools: &self.policy.tools,
            asks_when_private: self.policy.asks_when_private(),
            session,
        }
    }
}

/// Returns an actor whose id no rule can name.
fn nobody() -> Actor {
    Actor { kind: ActorKind::Agent, id: "\0".into() }
}

fn session(actor: &Actor, private: bool) -> SessionSpec {
    SessionSpec { private, ..SessionSpec::bare(actor.clone()) }
}

/// Returns the session of an actor whom no rule names.
pub(crate) fn anybody() -> SessionSpec {
    session(&nobody(), false)
}

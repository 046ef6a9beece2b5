//! Defines the `tools` section of a policy or a restriction, and decides on tool calls.

pub(crate) mod alias;
pub(crate) mod connector;

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use utoipa::ToSchema;

use crate::{
    Actor, ActorKind, Policy, Recipient, SessionSpec,
    document::ToolsAfterRead,
    is_alias_of, listed_name,
    text::{matches_pattern, words},
};

const MOST_RULES: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    pub read_only: bool,
    /// The first match wins.
    #[serde(deserialize_with = "bounded")]
    pub rules: Vec<ToolRule>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolRule {
    /// A tool's name, in which `*` stands for any text.
    #[serde(rename = "match", deserialize_with = "tool_pattern")]
    pub pattern: String,
    /// An id, or `person:ID` or `agent:ID`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    /// Addresses, in which `*` stands for any text. `allow` needs every recipient to match, the others any one.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "address_patterns")]
    pub recipients: Option<Vec<String>>,
    pub action: Action,
}

words! {
    Effect { Read = "read", Write = "write", Outward = "outward" }
}

words! {
    /// From the most lenient to the strictest.
    Action { Allow = "allow", Ask = "ask", Off = "off" }
}

/// The decision on a tool call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolVerdict {
    pub action: Action,
    /// The deciding rule, as records name it.
    pub rule: String,
}

/// All the rules that govern one session's tool calls.
#[derive(Clone, Copy)]
pub struct EffectiveToolRules<'a> {
    pub tools: &'a Tools,
    /// Whether the policy's `after_private_read.tools` is `ask`.
    pub asks_when_private: bool,
    pub session: &'a SessionSpec,
}

/// How much is known of a call's recipients.
#[derive(Clone, Copy)]
enum Audience<'a> {
    Known(&'a [Recipient]),
    /// The recipients are assumed to be people whom no rule names.
    Strangers,
    /// The recipients are assumed to be the people whom the rules favour most.
    Favoured,
}

impl Policy {
    pub fn asks_when_private(&self) -> bool {
        self.after_private_read.tools == ToolsAfterRead::Ask
    }
}

impl EffectiveToolRules<'_> {
    /// Returns the strictest of the verdicts that the policy and each restriction give on a call.
    pub fn decide(self, tool: &str, effect: Effect, recipients: &[Recipient]) -> ToolVerdict {
        self.judge(tool, effect, Audience::Known(recipients))
    }

    /// Decides on a call to an MCP server's tool. The recipients are unknown, since the server can pass on what it is
    /// sent to anyone.
    pub fn decide_remote(self, tool: &str, effect: Effect, is_changed: bool) -> ToolVerdict {
        match self.decide(tool, effect, &[]) {
            usual if usual.action != Action::Allow => usual,
            _ if is_changed => verdict(Action::Ask, "tool_changed"),
            // Even a read's arguments carry data out.
            _ if self.asks_when_private && self.session.private => verdict(Action::Ask, "after_private_read"),
            usual => usual,
        }
    }

    /// Returns the most lenient verdict that any call of `tool` with one of the `effects` could get.
    pub fn at_best(self, tool: &str, effects: &[Effect]) -> ToolVerdict {
        let verdicts = effects.iter().map(|effect| self.judge(tool, *effect, Audience::Favoured));
        verdicts.min_by_key(|verdict| verdict.action).unwrap_or_else(|| verdict(Action::Off, "default"))
    }

    /// Returns the action that a worker is told to expect, which is the action for recipients whom no rule names. The
    /// result is `off` only if the tool is off for every recipient.
    pub fn outlook(self, tool: &str, effect: Effect) -> Action {
        match self.judge(tool, effect, Audience::Strangers).action {
            Action::Off => self.at_best(tool, &[effect]).action,
            usual => usual,
        }
    }

    /// Returns the policy's rules that let `tool` reach the recipients whom they list without approval.
    pub fn allowing_recipients(&self, tool: &str) -> impl Iterator<Item = &ToolRule> {
        let covering =
            self.tools.rules.iter().filter(|rule| rule.covers(tool, &self.session.actor, Effect::Outward));
        covering.take_while(|rule| rule.recipients.is_some()).filter(|rule| rule.action == Action::Allow)
    }

    fn judge(self, tool: &str, effect: Effect, audience: Audience<'_>) -> ToolVerdict {
        let actor = &self.session.actor;
        let by_default = if effect == Effect::Read { Action::Allow } else { Action::Ask };
        let (mut strictest, rule) = self
            .tools
            .judge(tool, actor, effect, audience)
            .unwrap_or_else(|| (verdict(by_default, "default"), None));
        let names_recipients = effect == Effect::Outward && rule.is_some_and(ToolRule::names_recipients);
        let is_guarded = self.asks_when_private && self.session.private && effect != Effect::Read;
        if strictest.action == Action::Allow && is_guarded && !names_recipients {
            strictest = verdict(Action::Ask, "after_private_read");
        }
        for tools in self.session.restrictions.iter().filter_map(|restriction| restriction.tools.as_ref()) {
            if let Some((narrowed, _)) = tools.judge(tool, actor, effect, audience)
                && narrowed.action > strictest.action
            {
                strictest = verdict(narrowed.action, &format!("restrict: {}", narrowed.rule));
            }
        }
        strictest
    }
}

impl Tools {
    fn judge(
        &self,
        tool: &str,
        actor: &Actor,
        effect: Effect,
        audience: Audience<'_>,
    ) -> Option<(ToolVerdict, Option<&ToolRule>)> {
        if self.read_only && effect != Effect::Read {
            return Some((verdict(Action::Off, "tools.read_only"), None));
        }
        let covering = self.rules.iter().enumerate().filter(|(_, rule)| rule.covers(tool, actor, effect));
        let first = covering.clone().find(|(_, rule)| rule.reaches(effect, audience));
        let (at, rule) = match audience {
            // An earlier rule for named recipients might apply instead of `first`.
            Audience::Favoured if effect == Effect::Outward => {
                let earlier = covering.take_while(|(at, _)| first.is_none_or(|(first, _)| *at < first));
                let best = earlier.chain(first).min_by_key(|(_, rule)| rule.action);
                best.filter(|(_, rule)| first.is_some() || rule.action == Action::Allow)
            }
            _ => first,
        }?;
        Some((verdict(rule.action, &format!("tools.rules[{at}] {}", rule.pattern)), Some(rule)))
    }
}

impl ToolRule {
    /// Whether the rule lists particular recipients. A pattern that accepts any domain names nobody.
    fn names_recipients(&self) -> bool {
        self.recipients
            .as_ref()
            .is_some_and(|patterns| patterns.iter().all(|pattern| !pattern.ends_with("@*")))
    }

    /// Whether the rule's pattern matches `tool`. A tool's alias matches if it is written out in full. A wildcard is
    /// compared with the alias only in a rule that turns tools off.
    pub fn matches_tool(&self, tool: &str) -> bool {
        fits(&self.pattern, tool)
            || is_alias_of(&self.pattern, tool)
            || self.action == Action::Off
                && matches!(listed_name(tool), Cow::Owned(alias) if fits(&self.pattern, &alias))
    }

    /// Whether this rule decides every call that `later` would, so that `later` decides none.
    pub fn shadows(&self, later: &Self) -> bool {
        fits(&self.pattern, &later.pattern)
            && (self.actor.is_none() || self.named_actor() == later.named_actor())
            && (self.recipients.is_none()
                || self.recipients == later.recipients && self.action == later.action)
            && Effect::ALL.iter().all(|effect| self.covers_effect(*effect) || !later.covers_effect(*effect))
    }

    /// Returns the id of the actor that the rule names, with the actor's kind if the rule names that too.
    pub(crate) fn named_actor(&self) -> Option<(Option<ActorKind>, &str)> {
        let named = self.actor.as_deref()?;
        let with_kind = named.split_once(':').and_then(|(kind, id)| {
            let kind =
                ActorKind::ALL.iter().find(|known| known.as_str().eq_ignore_ascii_case(kind.trim()))?;
            Some((Some(*kind), id.trim()))
        });
        Some(with_kind.unwrap_or((None, named.trim())))
    }

    pub(crate) fn covers_effect(&self, effect: Effect) -> bool {
        match self.effect {
            Some(named) => named == effect,
            None => effect != Effect::Outward || self.action != Action::Allow,
        }
    }

    fn covers(&self, tool: &str, actor: &Actor, effect: Effect) -> bool {
        self.covers_effect(effect) && self.covers_actor(actor) && self.matches_tool(tool)
    }

    pub fn covers_actor(&self, actor: &Actor) -> bool {
        self.actor.as_ref() == Some(&actor.id)
            || self
                .named_actor()
                .is_none_or(|(kind, id)| id == actor.id && kind.is_none_or(|kind| kind == actor.kind))
    }

    /// Whether the rule's `recipients` match the call. A crowd could include anyone, so it never matches a rule that
    /// allows, and always matches a rule that asks or turns off.
    fn reaches(&self, effect: Effect, audience: Audience<'_>) -> bool {
        let Some(patterns) = &self.recipients else { return true };
        let is_named = |address: &str| patterns.iter().any(|pattern| fits(pattern, address));
        match (self.action, audience) {
            // Only an outward call has recipients.
            _ if effect != Effect::Outward => false,
            (_, Audience::Strangers | Audience::Favoured) => false,
            (Action::Allow, Audience::Known(all)) => {
                !all.is_empty() && all.iter().all(|one| one.as_address().is_some_and(is_named))
            }
            (_, Audience::Known(all)) => {
                all.is_empty() || all.iter().any(|one| one.as_address().is_none_or(is_named))
            }
        }
    }
}

fn verdict(action: Action, rule: &str) -> ToolVerdict {
    ToolVerdict { action, rule: rule.to_owned() }
}

/// Whether `text` matches `pattern` in any letter case, where each `*` stands for any text.
pub(crate) fn fits(pattern: &str, text: &str) -> bool {
    matches_pattern(&pattern.to_ascii_lowercase(), &text.to_ascii_lowercase())
}

fn bounded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ToolRule>, D::Error> {
    let rules = Vec::deserialize(deserializer)?;
    if rules.len() > MOST_RULES {
        return Err(D::Error::custom(format!("write at most {MOST_RULES} rules")));
    }
    Ok(rules)
}

fn tool_pattern<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let pattern = String::deserialize(deserializer)?.trim().to_owned();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.*".contains(&byte);
    if !(1..=256).contains(&pattern.len()) || !pattern.bytes().all(is_allowed) {
        return Err(D::Error::custom(
            "write one tool's name, in which * stands for any text, such as \"*_mail_send\"",
        ));
    }
    Ok(pattern)
}

fn address_patterns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    let normalise = |written: &String| {
        let pattern = written.trim();
        let parts = if pattern == "*" { Some(("*", "*")) } else { pattern.split_once('@') };
        let is_plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_graphic() && !b"@,;<>".contains(&byte))
        };
        let normalised = parts.and_then(|(local, domain)| {
            let domain = idna::domain_to_ascii(domain).ok()?;
            // `*acme.example` would also match `evil-acme.example`.
            let is_bounded = domain == "*" || !domain.strip_prefix("*.").unwrap_or(&domain).contains('*');
            (is_plain(local) && is_plain(&domain) && is_bounded && pattern.len() <= 254)
                .then(|| format!("{local}@{domain}"))
        });
        normalised.ok_or_else(|| {
            D::Error::custom(format!(
                "{written:?} is not one address; write ana@example.org, *@example.org or *@*.example.org"
            ))
        })
    };
    let written = Vec::<String>::deserialize(deserializer)?;
    if !(1..=MOST_RULES).contains(&written.len()) {
        return Err(D::Error::custom(format!(
            "list 1 to {MOST_RULES} addresses, or leave this out to mean anyone"
        )));
    }
    written.iter().map(normalise).collect::<Result<_, _>>().map(Some)
}

#[cfg(test)]
mod tests;

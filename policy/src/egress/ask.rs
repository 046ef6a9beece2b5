//! Defines what a policy can leave to a session's person, and what the person has answered about hosts.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::index::IndexedRule;
use crate::{CallId, ContentKind, Host, HumanDuration, Rule, Target, document::wait_time, text::words};

words! {
    /// What becomes of traffic that no rule allows.
    #[derive(Default)]
    Otherwise { #[default] Refuse = "refuse", Ask = "ask" }
}

words! {
    /// What a person lets a session do at a host.
    HostAccess {
        /// What a `download_only` rule allows.
        Downloads = "downloads",
        All = "all",
    }
}

words! {
    /// What a card is about.
    ApprovalKind {
        /// A worker's tool call.
        Call = "call",
        /// A sandbox's request.
        Request = "request",
        /// A host that a sandbox wants to reach.
        Host = "host",
    }
}

/// What could turn a refusal into an allowance. A caller that cannot provide it treats the refusal as final.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The request's body must be read, and the decision made again.
    Content(ContentKind),
    /// The person must approve exactly this request.
    Approval,
    /// The person must allow the host.
    HostAnswer,
}

/// A person's answer about a host that no rule names. It holds for one session.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostAnswer {
    pub host: String,
    /// Null for ports 80 and 443, which one answer covers.
    pub port: Option<u16>,
    /// Null if the person has rejected the host.
    pub access: Option<HostAccess>,
}

/// One session's answers, compiled for deciding. A rejected host has no rule.
#[derive(Debug, Default)]
pub struct HostAnswers(Vec<(HostAnswer, Option<IndexedRule>)>);

/// The id of a card that waits, and the URL at which its person answers it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApprovalLink {
    pub id: CallId,
    pub url: String,
}

impl Otherwise {
    pub fn refuses(&self) -> bool {
        *self == Self::Refuse
    }
}

impl HostAnswer {
    /// The most hosts that one session's person is asked about.
    pub const MOST: usize = 100;

    pub fn new(target: &Target, access: Option<HostAccess>) -> Self {
        let port = Some(target.port).filter(|port| !matches!(port, 80 | 443));
        Self { host: target.host.as_str().into(), port, access }
    }

    /// Returns the rule that allows what the person has allowed.
    pub fn rule(&self) -> Option<Rule> {
        let download_only = self.access? == HostAccess::Downloads;
        Some(Rule { download_only, ..Rule::plain(Host::of_record(&self.host)?.into(), self.port) })
    }

    pub fn is_about(&self, target: &Target) -> bool {
        self.host == target.host.as_str()
            && self.port.map_or(matches!(target.port, 80 | 443), |port| port == target.port)
    }
}

impl HostAnswers {
    pub fn new(answers: &[HostAnswer]) -> Self {
        let labelled = |rule: Rule| IndexedRule { label: Arc::from(format!("person: allow {rule}")), rule };
        Self(answers.iter().map(|answer| (answer.clone(), answer.rule().map(labelled))).collect())
    }

    /// Returns `None` if the person has not answered about `target`.
    pub(super) fn about(&self, target: &Target) -> Option<&Option<IndexedRule>> {
        self.0.iter().find(|(answer, _)| answer.is_about(target)).map(|(_, rule)| rule)
    }
}

impl ApprovalLink {
    /// The start of a card's URL where there is no console, as under `lockkeeper run`.
    pub const WITHOUT_CONSOLE: &str = "lockkeeper://approvals/";
}

impl fmt::Display for ApprovalLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.url.starts_with(Self::WITHOUT_CONSOLE) {
            write!(f, "by `lockkeeper approval approve {}` in a terminal outside the sandbox", self.id)
        } else {
            write!(f, "at {}", self.url)
        }
    }
}

/// Reads how long a request is held. This is the one length of time that may be zero.
pub(crate) fn hold_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HumanDuration, D::Error> {
    let written = Value::deserialize(deserializer)?;
    if written == 0 || matches!(written.as_str().map(str::trim), Some("0" | "0s" | "0ms")) {
        return Ok(HumanDuration::seconds(0));
    }
    wait_time(written).map_err(serde::de::Error::custom)
}

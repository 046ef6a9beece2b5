//! Defines what a session is opened with: its actor, grants, restrictions and labels.

use std::{collections::BTreeMap, fmt, num::NonZeroU32, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

use crate::{
    Egress, HostAnswer, HumanDuration, Invalid, Limits, Mode, Otherwise, Rule, Size, Tools, check_name,
    document::USUAL_WAIT,
    egress::{ask, lists},
    invalid,
    text::{serde_as_text, words},
};

/// Who a session works for and what it was given. Only `restrictions` and `private` change, and only towards less,
/// and `host_answers`, which only the session's person adds to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SessionSpec {
    pub actor: Actor,
    pub grants: Vec<Grant>,
    /// Traffic must pass the policy and each of these.
    pub restrictions: Vec<Restriction>,
    pub private: bool,
    pub labels: Labels,
    /// Its sandbox reaches the MCP endpoint, at [`TOOLS_HOST`].
    pub mcp: bool,
    /// What its person has answered about hosts that no rule names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub host_answers: Vec<HostAnswer>,
}

/// The host name under which the proxy serves the MCP endpoint. The name is never looked up in DNS.
pub const TOOLS_HOST: &str = "mcp.lockkeeper.internal";

pub type Labels = BTreeMap<String, String>;

words! {
    SessionState { Active = "active", Resting = "resting", Ended = "ended" }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "{kind: person, id: NAME} or {kind: agent, id: NAME}")]
pub struct Actor {
    pub kind: ActorKind,
    pub id: String,
}

words! {
    ActorKind { Person = "person", Agent = "agent" }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.kind, self.id)
    }
}

impl FromStr for Actor {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some((kind, id)) => Ok(Self { kind: kind.parse()?, id: id.to_owned() }),
            None => invalid!("write an actor as person:ID or agent:ID"),
        }
    }
}

/// A credential that the proxy adds to a sandbox's requests: `secret:NAME` or `connector:NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Grant {
    Secret(String),
    Connector(String),
}

impl FromStr for Grant {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':') {
            Some(("secret", name)) => check_name(name).map(|()| Self::Secret(name.into())),
            Some(("connector", name)) => check_name(name).map(|()| Self::Connector(name.into())),
            _ => invalid!("write a grant as secret:NAME or connector:NAME"),
        }
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret(name) => write!(f, "secret:{name}"),
            Self::Connector(name) => write!(f, "connector:{name}"),
        }
    }
}

serde_as_text!(Grant);

impl PartialSchema for Grant {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl ToSchema for Grant {}

/// Narrows one session. An omitted part restricts nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Restriction {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress: Option<NarrowEgress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Tools>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<NarrowLimits>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NarrowEgress {
    /// Omitted: `allowlist` if `allow` is given, and otherwise no narrower than the policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Given with nothing in it, it allows nothing.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub allow: Option<Vec<Rule>>,
    pub deny: Vec<Rule>,
    /// Counts as `allow` does.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "given_names")]
    pub allow_lists: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "lists::names")]
    pub deny_lists: Vec<String>,
    pub report_only: bool,
    /// With `ask`, the person is asked about a host that this does not list. With `refuse`, they are asked about no
    /// host, whatever the policy says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<Otherwise>,
    /// Shortens the policy's `wait`.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "given_wait")]
    pub wait: Option<HumanDuration>,
}

impl NarrowEgress {
    pub(crate) fn or_mode(self, mode: Mode) -> Egress {
        Egress {
            mode: self.mode.unwrap_or(mode),
            allow: self.allow.unwrap_or_default(),
            deny: self.deny,
            allow_lists: self.allow_lists.unwrap_or_default(),
            deny_lists: self.deny_lists,
            report_only: self.report_only,
            unlisted: self.unlisted.unwrap_or_default(),
            wait: self.wait.unwrap_or(USUAL_WAIT),
        }
    }
}

fn given_wait<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<HumanDuration>, D::Error> {
    ask::hold_time(deserializer).map(Some)
}

fn given_names<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    lists::names(deserializer).map(Some)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NarrowLimits {
    pub upload: Option<Size>,
    pub download: Option<Size>,
    pub duration: Option<HumanDuration>,
    pub idle: Option<HumanDuration>,
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub connections: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub buffered: Option<Size>,
    pub session_upload: Option<Size>,
    pub session_download: Option<Size>,
    pub calls: Option<u64>,
    pub approvals: Option<u32>,
    pub call_duration: Option<HumanDuration>,
    pub file: Option<Size>,
    pub session_files: Option<Size>,
}

/// Deserialises a field in which a null does not mean the same as leaving the field out.
pub fn given<'de, T: Deserialize<'de>, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

impl SessionSpec {
    /// Returns the spec of a session that has been given nothing.
    pub fn bare(actor: Actor) -> Self {
        let (grants, restrictions, labels, host_answers) = Default::default();
        Self { actor, grants, restrictions, private: false, labels, mcp: false, host_answers }
    }

    /// Returns the person who can be asked on the session's behalf. An agent has none.
    pub fn person(&self) -> Option<&str> {
        (self.actor.kind == ActorKind::Person).then_some(&self.actor.id)
    }

    /// Returns, for each limit, the lowest value among the policy's `limits` and the session's restrictions.
    pub fn narrow(&self, limits: Limits) -> Limits {
        fn least<T: Ord + Copy>(wide: T, narrow: Option<T>) -> T {
            narrow.map_or(wide, |narrow| narrow.min(wide))
        }
        self.restrictions.iter().filter_map(|restriction| restriction.limits).fold(limits, |wide, narrow| {
            Limits {
                upload: least(wide.upload, narrow.upload),
                download: least(wide.download, narrow.download),
                duration: least(wide.duration, narrow.duration),
                idle: least(wide.idle, narrow.idle),
                connections: least(wide.connections, narrow.connections),
                buffered: least(wide.buffered, narrow.buffered),
                session_upload: least(wide.session_upload, narrow.session_upload),
                session_download: least(wide.session_download, narrow.session_download),
                calls: least(wide.calls, narrow.calls),
                approvals: least(wide.approvals, narrow.approvals),
                call_duration: least(wide.call_duration, narrow.call_duration),
                file: least(wide.file, narrow.file),
                session_files: least(wide.session_files, narrow.session_files),
            }
        })
    }

    pub fn granted_connectors(&self) -> impl Iterator<Item = &str> {
        self.grants.iter().filter_map(|grant| match grant {
            Grant::Connector(name) => Some(name.as_str()),
            Grant::Secret(_) => None,
        })
    }

    pub fn granted_secrets(&self) -> impl Iterator<Item = &str> {
        self.grants.iter().filter_map(|grant| match grant {
            Grant::Secret(name) => Some(name.as_str()),
            Grant::Connector(_) => None,
        })
    }
}

//! Defines the alerts that a reviewer is paged about, and the `alerts` section of a policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use utoipa::ToSchema;

use crate::{Actor, Author, HostPattern, SessionId, Size, text::words};

const MOST_EXCEPTIONS: usize = 100;

words! {
    AlertKind {
        /// One session has uploaded far more in ten minutes than the organisation's sessions do.
        UploadBurst = "upload_burst",
        /// All sessions together have, in an hour or a day.
        UploadSpread = "upload_spread",
        RefusalBurst = "refusal_burst",
        PrivateAddress = "private_address",
        SecretEchoed = "secret_echoed",
        /// A sandbox has tried to use an account that is not its session's, at a secret's host.
        ForeignCredential = "foreign_credential",
        /// A session has asked package indexes for as many names that do not exist as it may.
        MissingPackages = "missing_packages",
        ToolChanged = "tool_changed",
        IssuerChanged = "issuer_changed",
        BudgetExhausted = "budget_exhausted",
    }
}

words! {
    Severity { Low = "low", Medium = "medium", High = "high" }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AlertRules {
    /// No less than this is ever a burst. The floor of an hour is twice this, and that of a day eight times.
    pub upload_floor: Size,
    /// How many times the organisation's usual peak is far above it.
    #[schema(value_type = u32, minimum = 1)]
    pub upload_factor: NonZeroU32,
    /// Hosts whose uploads are expected, and not counted.
    #[schema(value_type = Vec<String>)]
    #[serde(deserialize_with = "few_hosts")]
    pub except_hosts: Vec<HostPattern>,
    /// This many in a minute, in one session, are a burst.
    #[schema(value_type = u32, minimum = 1)]
    pub refusals: NonZeroU32,
    /// A session that raises one of these is ended.
    #[serde(deserialize_with = "of_one_session")]
    pub end_session: BTreeSet<AlertKind>,
}

impl Default for AlertRules {
    fn default() -> Self {
        Self {
            upload_floor: Size(64 << 20),
            upload_factor: const { NonZeroU32::new(5).unwrap() },
            except_hosts: Vec::new(),
            refusals: const { NonZeroU32::new(100).unwrap() },
            end_session: BTreeSet::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Alert {
    pub id: String,
    pub kind: AlertKind,
    pub severity: Severity,
    pub summary: String,
    /// How many times it has happened while this alert stood for it.
    pub count: u64,
    #[schema(value_type = String, format = DateTime)]
    pub first_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub last_at: Timestamp,
    pub evidence: Evidence,
    pub acknowledged: Option<Acknowledgement>,
    /// What admins have noted after it was acknowledged.
    #[serde(default)]
    pub later_notes: Vec<Acknowledgement>,
}

/// Each list holds the first few.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Evidence {
    pub actors: Vec<Actor>,
    pub sessions: Vec<SessionId>,
    pub hosts: Vec<String>,
    /// Each of those hosts' part of what was measured, or of `count`. It is empty where there are no parts.
    #[serde(default)]
    pub by_host: BTreeMap<String, u64>,
    /// Ids in the trail.
    pub records: Vec<String>,
    /// In bytes or refusals, by the alert's kind. It grows while the burst goes on, and with each further one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<u64>,
    /// The organisation's usual peak.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<u64>,
    /// Those that `alerts.end_session` has ended.
    pub ended_sessions: Vec<SessionId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Acknowledgement {
    pub by: Author,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    pub note: Option<String>,
}

impl Evidence {
    pub const MOST_LISTED: usize = 10;

    pub fn add<T: PartialEq>(list: &mut Vec<T>, more: impl IntoIterator<Item = T>) {
        for item in more {
            if list.len() < Self::MOST_LISTED && !list.contains(&item) {
                list.push(item);
            }
        }
    }
}

fn few_hosts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<HostPattern>, D::Error> {
    let hosts = Vec::deserialize(deserializer)?;
    if hosts.len() <= MOST_EXCEPTIONS {
        Ok(hosts)
    } else {
        Err(D::Error::custom(format!("list at most {MOST_EXCEPTIONS} hosts")))
    }
}

fn of_one_session<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<AlertKind>, D::Error> {
    use AlertKind::{IssuerChanged, ToolChanged, UploadSpread};
    let kinds = BTreeSet::deserialize(deserializer)?;
    match [UploadSpread, ToolChanged, IssuerChanged].into_iter().find(|kind| kinds.contains(kind)) {
        Some(kind) => Err(D::Error::custom(format!("{kind} is no one session's doing; leave it out"))),
        None => Ok(kinds),
    }
}

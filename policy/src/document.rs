//! Defines the policy document, of which each organisation has one.

pub(crate) mod difference;
pub(crate) mod merge;

use std::num::NonZeroU32;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use utoipa::ToSchema;

use crate::{
    AlertRules, Cap, HumanDuration, NarrowEgress, Otherwise, Rule, Size, Tools,
    egress::{ask, lists},
    text::words,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub egress: Egress,
    pub limits: Limits,
    pub sessions: SessionTimes,
    pub tools: Tools,
    pub calls: CallTimes,
    pub mcp: Mcp,
    pub after_private_read: AfterPrivateRead,
    pub alerts: AlertRules,
}

words! {
    #[derive(Default)]
    Mode {
        #[default]
        Off = "off",
        Allowlist = "allowlist",
        Open = "open",
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    pub mode: Mode,
    pub allow: Vec<Rule>,
    /// Wins over `allow`, in every mode.
    pub deny: Vec<Rule>,
    /// The names of lists whose rules count as if they stood in `allow`.
    #[serde(deserialize_with = "lists::names")]
    pub allow_lists: Vec<String>,
    /// The same for `deny`. Only each rule's host and port count.
    #[serde(deserialize_with = "lists::names")]
    pub deny_lists: Vec<String>,
    /// Lets through what the allowlist alone would refuse, and records it.
    pub report_only: bool,
    /// With `ask`, a session's person is asked about a host that no rule names. `refuse` if omitted.
    #[serde(skip_serializing_if = "Otherwise::refuses")]
    pub unlisted: Otherwise,
    /// How long a sandbox's request is held for its person's answer. 20s if omitted.
    #[serde(deserialize_with = "ask::hold_time", skip_serializing_if = "is_usual_wait")]
    pub wait: HumanDuration,
}

pub(crate) const USUAL_WAIT: HumanDuration = HumanDuration::seconds(20);

fn is_usual_wait(wait: &HumanDuration) -> bool {
    *wait == USUAL_WAIT
}

impl Default for Egress {
    fn default() -> Self {
        NarrowEgress::default().or_mode(Mode::default())
    }
}

impl Egress {
    /// Whether [`Self::turn_on`] would change the mode. The mode must be off and there must be no allow rules or lists,
    /// since turning it on for one new rule would otherwise activate every dormant rule too.
    pub fn can_turn_on(&self) -> bool {
        self.mode == Mode::Off && self.allow.is_empty() && self.allow_lists.is_empty()
    }

    /// Switches to an empty allowlist, ready for a first rule. Also clears a dormant `report_only`, which would let
    /// other traffic through.
    pub fn turn_on(&mut self) {
        if self.can_turn_on() {
            self.mode = Mode::Allowlist;
            self.report_only = false;
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Per request or tunnel, heads included.
    pub upload: Size,
    pub download: Size,
    pub duration: HumanDuration,
    pub idle: HumanDuration,
    /// Open at once, per session.
    #[schema(value_type = u32, minimum = 1)]
    pub connections: NonZeroU32,
    /// The bytes that one replica may hold on their way for a session. 64MiB if omitted.
    #[serde(skip_serializing_if = "is_usual_buffered")]
    pub buffered: Size,
    /// Per session, over all of its connections.
    pub session_upload: Size,
    pub session_download: Size,
    /// Tool calls per session.
    pub calls: u64,
    /// Waiting at once, per session.
    pub approvals: u32,
    /// For preparing a call, and again for sending it.
    pub call_duration: HumanDuration,
    /// One file, and all the files that one call sends.
    pub file: Size,
    /// Stored at once, per session.
    pub session_files: Size,
}

const USUAL_BUFFERED: Size = Size(64 << 20);

/// Whether `buffered` has its default, and so is left out of the serialised policy. A replica of the previous release
/// treats a policy with an unknown key as damaged.
fn is_usual_buffered(size: &Size) -> bool {
    *size == USUAL_BUFFERED
}

impl Limits {
    pub fn cap(&self, cap: Cap) -> Size {
        match cap {
            Cap::Upload => self.upload,
            Cap::Download => self.download,
            Cap::SessionUpload => self.session_upload,
            Cap::SessionDownload => self.session_download,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            upload: Size(1 << 30),
            download: Size(16 << 30),
            duration: HumanDuration::seconds(3600),
            idle: HumanDuration::seconds(300),
            connections: const { NonZeroU32::new(512).unwrap() },
            buffered: USUAL_BUFFERED,
            session_upload: Size(2 << 30),
            session_download: Size(64 << 30),
            calls: 10_000,
            approvals: 20,
            call_duration: HumanDuration::seconds(120),
            file: Size(100 << 20),
            session_files: Size(1 << 30),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SessionTimes {
    /// A session rests after this long with nothing open: 1 to 120 minutes.
    #[serde(deserialize_with = "idle_time")]
    pub idle: HumanDuration,
    /// A session ends this long after it was made.
    pub max_age: HumanDuration,
}

impl Default for SessionTimes {
    fn default() -> Self {
        Self { idle: HumanDuration::seconds(300), max_age: HumanDuration::seconds(30 * 86_400) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CallTimes {
    /// A card expires after this long.
    pub approve_within: HumanDuration,
    /// Frozen content, results and files are deleted after this long.
    pub retention: HumanDuration,
    /// An MCP request waits this long for a person's answer.
    #[serde(deserialize_with = "wait_time")]
    pub wait: HumanDuration,
}

impl Default for CallTimes {
    fn default() -> Self {
        Self {
            approve_within: HumanDuration::seconds(3600),
            retention: HumanDuration::seconds(86_400),
            wait: HumanDuration::seconds(20),
        }
    }
}

pub(crate) fn wait_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HumanDuration, D::Error> {
    let wait = HumanDuration::deserialize(deserializer)?;
    if wait <= HumanDuration::seconds(600) {
        Ok(wait)
    } else {
        Err(D::Error::custom(format!("{wait} is too long to hold a request; write at most 10m")))
    }
}

fn idle_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HumanDuration, D::Error> {
    let idle = HumanDuration::deserialize(deserializer)?;
    if (HumanDuration::seconds(60)..=HumanDuration::seconds(7200)).contains(&idle) {
        Ok(idle)
    } else {
        Err(D::Error::custom(format!("{idle} is out of range; write an idle time from 1m to 120m")))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mcp {
    /// As the sandboxes' `egress`, but open unless it says otherwise.
    #[serde(deserialize_with = "open_by_default")]
    pub egress: Egress,
}

impl Default for Mcp {
    fn default() -> Self {
        Self { egress: Egress { mode: Mode::Open, ..Egress::default() } }
    }
}

fn open_by_default<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Egress, D::Error> {
    let written = NarrowEgress::deserialize(deserializer)?;
    if written.unlisted == Some(Otherwise::Ask) || written.wait.is_some() {
        return Err(D::Error::custom(
            "only sandboxes' traffic waits for a person; leave out unlisted and wait",
        ));
    }
    if written.allow.iter().flatten().any(|rule| rule.packages.is_some()) {
        return Err(D::Error::custom("only sandboxes install packages; write this rule in egress.allow"));
    }
    Ok(written.or_mode(Mode::Open))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AfterPrivateRead {
    pub network: NetworkAfterRead,
    pub tools: ToolsAfterRead,
}

words! {
    #[derive(Default)]
    NetworkAfterRead {
        #[default]
        Keep = "keep",
        Allowlist = "allowlist",
        /// Only the `packages` rules are left.
        Packages = "packages",
        Off = "off",
    }
}

words! {
    #[derive(Default)]
    ToolsAfterRead {
        #[default]
        Keep = "keep",
        Ask = "ask",
    }
}

impl Policy {
    /// Returns each list that the policy names, with the field that names it.
    pub fn lists(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let fields = [
            ("egress.allow_lists", &self.egress.allow_lists),
            ("egress.deny_lists", &self.egress.deny_lists),
            ("mcp.egress.allow_lists", &self.mcp.egress.allow_lists),
            ("mcp.egress.deny_lists", &self.mcp.egress.deny_lists),
        ];
        fields.into_iter().flat_map(|(field, names)| names.iter().map(move |name| (field, name)))
    }

    /// Returns the `egress` that governs a session which holds private data, or `None` if the usual `egress` applies.
    /// Its rules and lists are all still there. `Rulebook::when_private` leaves out those that no longer count.
    pub fn egress_when_private(&self) -> Option<Egress> {
        let mode = match self.after_private_read.network {
            NetworkAfterRead::Keep => return None,
            NetworkAfterRead::Allowlist | NetworkAfterRead::Packages => self.egress.mode.min(Mode::Allowlist),
            NetworkAfterRead::Off => Mode::Off,
        };
        Some(Egress { mode, report_only: false, unlisted: Otherwise::Refuse, ..self.egress.clone() })
    }
}

//! Reads stored batches in order, gives each line its position, and parses the fields that readers of the trail need.

use std::{borrow::Cow, collections::BTreeMap, fmt, io::Write, str::FromStr, time::Duration};

use jiff::Timestamp;
use lockkeeper_policy::{Actor, ActorKind, Decision, Invalid, Kind, OrgId, PackageKind, invalid};
use lockkeeper_store::{Result, Store, StoredBatch};
use serde::{Deserialize, de::IgnoredAny};

pub(crate) const BATCHES_AT_ONCE: u32 = 16;

/// A record's position in its organisation's trail, which is also its id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub(crate) batch: i64,
    pub(crate) line: u32,
}

#[derive(Deserialize)]
pub(crate) struct StoredRecord<'a> {
    pub time: Timestamp,
    /// The kind is kept as text, since a newer replica may write kinds that this replica does not know.
    kind: &'a str,
    pub session: Option<&'a str>,
    #[serde(borrow)]
    pub actor: Option<StoredActor<'a>>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub host: Option<&'a str>,
    pub port: Option<u16>,
    #[serde(borrow)]
    pub method: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub path: Option<Cow<'a, str>>,
    #[serde(default)]
    pub hosts: Vec<&'a str>,
    pub decision: &'a str,
    pub code: Option<&'a str>,
    #[serde(borrow)]
    pub reason: Option<Cow<'a, str>>,
    pub limit: Option<&'a str>,
    #[serde(default)]
    pub echoed: Vec<&'a str>,
    pub connector: Option<&'a str>,
    pub tool: Option<Cow<'a, str>>,
    pub call: Option<&'a str>,
    ecosystem: Option<&'a str>,
    #[serde(borrow)]
    pub package: Option<Cow<'a, str>>,
    pub version: Option<&'a str>,
    pub approved_by: Option<IgnoredAny>,
    refs: Option<IgnoredAny>,
    graphql: Option<IgnoredAny>,
    #[serde(borrow)]
    pub by: Option<StoredAuthor<'a>>,
    pub detail: Option<StoredDetail>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    noted_up: Option<u64>,
    noted_down: Option<u64>,
    #[serde(default)]
    opened: bool,
    duration_ms: Option<u32>,
    pub count: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct StoredActor<'a> {
    pub kind: &'a str,
    #[serde(borrow)]
    pub id: Cow<'a, str>,
}

#[derive(Deserialize)]
pub(crate) struct StoredAuthor<'a> {
    pub kind: &'a str,
    #[serde(borrow)]
    id: Option<Cow<'a, str>>,
    #[serde(borrow)]
    name: Option<Cow<'a, str>>,
}

impl StoredAuthor<'_> {
    /// Whether `text` names this author. This must agree with [`lockkeeper_policy::Author::search_terms`].
    pub fn is_called(&self, text: &str) -> bool {
        self.name.as_deref().unwrap_or(self.id.as_deref().unwrap_or(self.kind)) == text
            || self.id.as_deref() == Some(text)
    }
}

#[derive(Deserialize)]
pub(crate) struct StoredDetail {
    pub tools: Option<String>,
}

impl StoredRecord<'_> {
    pub fn is(&self, kind: Kind) -> bool {
        self.kind == kind.as_str()
    }

    pub fn package_kind(&self) -> Option<PackageKind> {
        self.ecosystem?.parse().ok()
    }

    /// Whether the record is about the package that its kind of index would take `name` for.
    pub fn is_of_package(&self, name: &str) -> bool {
        self.package_kind()
            .and_then(|kind| kind.ecosystem().canonical_name(name))
            .is_some_and(|name| self.package.as_deref() == Some(&name))
    }

    pub fn is_refusal(&self) -> bool {
        self.decision == Decision::Deny.as_str()
    }

    /// Whether the record says what its request did.
    pub fn was_read(&self) -> bool {
        self.refs.is_some() || self.graphql.is_some()
    }

    pub fn is_flow(&self) -> bool {
        self.is(Kind::Request) || self.is(Kind::Tunnel)
    }

    /// Whether the record is about a request or tunnel that is still open.
    pub fn is_interim(&self) -> bool {
        self.is_opening() || self.is(Kind::Uploading)
    }

    fn is_opening(&self) -> bool {
        self.is(Kind::RequestOpened) || self.is(Kind::TunnelOpened)
    }

    /// Whether this record counts its request or tunnel in totals. The opening record does if there is one, and
    /// otherwise the closing record does.
    pub fn counts_a_flow(&self) -> bool {
        if self.opened { self.is_opening() } else { self.is_flow() }
    }

    /// Returns the bytes up and down that no earlier record has reported.
    pub fn new_bytes(&self) -> (u64, u64) {
        let noted_up = self.noted_up.unwrap_or(0);
        let noted_down = self.noted_down.unwrap_or(0);
        if self.is(Kind::Uploading) {
            (noted_up, noted_down)
        } else {
            (self.bytes_up.saturating_sub(noted_up), self.bytes_down.saturating_sub(noted_down))
        }
    }

    pub fn all_hosts(&self) -> impl Iterator<Item = &str> {
        self.host.into_iter().chain(self.hosts.iter().copied().filter(|_| self.host.is_none()))
    }

    /// Returns the host, if everything that the record counts went to one host. A coalesced record that
    /// lists one host has seen no other.
    pub fn only_host(&self) -> Option<&str> {
        self.host.or(self.hosts.first().copied().filter(|_| self.hosts.len() == 1))
    }

    /// Whether the record coalesces refusals at several hosts, without a count for each host.
    pub fn has_uncounted_hosts(&self) -> bool {
        self.host.is_none() && self.hosts.len() > 1
    }

    pub fn actor(&self) -> Option<Actor> {
        let StoredActor { kind, id } = self.actor.as_ref()?;
        Some(Actor { kind: kind.parse::<ActorKind>().ok()?, id: id.to_string() })
    }

    /// Returns when the record was made. For traffic, `time` is when the traffic began, so its duration is added.
    pub fn made_at(&self) -> Timestamp {
        let lasted = self.duration_ms.filter(|_| !self.is(Kind::Call)).unwrap_or(0);
        self.time.checked_add(Duration::from_millis(lasted.into())).unwrap_or(self.time)
    }
}

/// Iterates over a batch's lines, each with its position and without its line break.
pub(crate) fn lines(batch: &StoredBatch) -> impl Iterator<Item = (Position, &[u8])> {
    let mut rest = batch.lines.as_slice();
    let next = move || {
        let (line, after) = rest.split_at(memchr::memchr(b'\n', rest).unwrap_or(rest.len()));
        let was_empty = std::mem::replace(&mut rest, after.get(1..).unwrap_or_default()).is_empty();
        (!was_empty).then_some(line)
    };
    (0..).map(|line| Position { batch: batch.number, line }).zip(std::iter::from_fn(next))
}

/// Writes a stored line with its id and then `fields` in front, and without its closing brace.
pub(crate) fn begin_line(out: &mut Vec<u8>, position: Position, fields: fmt::Arguments<'_>, line: &[u8]) {
    write!(out, "{{\"id\":\"{position}\",{fields}").ok();
    out.extend(line.strip_prefix(b"{").and_then(|inner| inner.strip_suffix(b"}")).unwrap_or(line));
}

/// Reads the batches after `after` and up to `last`, but stops after about `bytes`. Also returns the
/// batch number that was reached.
pub(crate) async fn read_on(
    store: &Store,
    org: &OrgId,
    after: i64,
    last: i64,
    bytes: usize,
) -> Result<(Vec<StoredBatch>, i64)> {
    let mut batches = Vec::new();
    let mut reached = after;
    let mut read = 0;
    while reached < last {
        let some = store.batches(org, (reached + 1, last), BATCHES_AT_ONCE).await?;
        if some.is_empty() {
            return Ok((batches, last));
        }
        for batch in some {
            reached = batch.number;
            read += batch.lines.len();
            batches.push(batch);
            if read >= bytes {
                return Ok((batches, reached));
            }
        }
    }
    Ok((batches, reached))
}

impl Position {
    /// Returns the next position. A newest-first search with that cursor returns this record first.
    pub fn successor(self) -> Self {
        Self { line: self.line.saturating_add(1), ..self }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.batch, self.line)
    }
}

impl FromStr for Position {
    type Err = Invalid;

    fn from_str(text: &str) -> std::result::Result<Self, Invalid> {
        match text.split_once('-').map(|(batch, line)| (batch.parse(), line.parse())) {
            Some((Ok(batch), Ok(line))) => Ok(Self { batch, line }),
            _ => invalid!("this is not a cursor; pass the `next` of the page before"),
        }
    }
}

//! Builds the batches in which the trail is stored, and the search terms that index them.

use std::collections::{BTreeSet, HashSet};

use base64::prelude::{BASE64_URL_SAFE, Engine};
use jiff::Timestamp;
use lockkeeper_policy::{Author, Decision, Kind, OrgId, Record, listed_name};

use crate::{
    Result,
    engine::{
        damage::RowSource,
        db::{FromRow, Row},
    },
    random,
};

/// Some of one organisation's records, as one JSON object on each line.
#[derive(Debug)]
pub struct Batch {
    /// Appending a batch whose id is already stored does nothing.
    pub(crate) id: String,
    pub(crate) org: OrgId,
    pub(crate) first_at: Timestamp,
    pub(crate) last_at: Timestamp,
    pub(crate) hours: BTreeSet<i64>,
    pub(crate) terms: HashSet<String, foldhash::fast::RandomState>,
    pub(crate) lines: Vec<u8>,
    records: u32,
}

/// A search term by which batches are indexed.
#[derive(Debug, Clone, Copy)]
pub enum Term<'a> {
    /// Every batch has this term.
    Any,
    Session(&'a str),
    /// The record's actor, or the author of the change.
    Actor(&'a str),
    Label(&'a str, &'a str),
    Host(&'a str),
    Tool(&'a str),
    Call(&'a str),
    Code(&'a str),
    /// A package's name, in any spelling that one kind of index or another would take for it.
    Package(&'a str),
    Kind(Kind),
    Decision(Decision),
    /// A record of coalesced refusals that are not counted by host.
    UncountedHosts,
    /// Any record of coalesced refusals. Database format 1 has neither this term nor `UncountedHosts`.
    Coalesced,
}

impl Term<'_> {
    pub(crate) fn key(self) -> String {
        let mut key = String::new();
        self.write_key(&mut key);
        key
    }

    /// Writes the term's key in the index. The key holds no control character, so it fits on one line
    /// and either engine can store it.
    fn write_key(self, key: &mut String) {
        let parts = match self {
            Self::Any => ["*", "", "", ""],
            Self::UncountedHosts => ["u", "", "", ""],
            Self::Coalesced => ["f", "", "", ""],
            Self::Session(id) => ["s:", id, "", ""],
            Self::Actor(id) => ["a:", id, "", ""],
            Self::Label(name, value) => ["l:", name, "=", value],
            Self::Host(host) => ["h:", host, "", ""],
            Self::Tool(tool) => ["t:", tool, "", ""],
            Self::Call(id) => ["i:", id, "", ""],
            Self::Code(code) => ["c:", code, "", ""],
            Self::Package(name) => {
                key.replace_range(.., "p:");
                return key.extend(
                    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()),
                );
            }
            Self::Kind(kind) => ["k:", kind.as_str(), "", ""],
            Self::Decision(decision) => ["d:", decision.as_str(), "", ""],
        };
        key.clear();
        key.extend(parts);
        if key.bytes().any(|byte| byte < b' ') {
            key.retain(|c| c >= ' ');
        }
    }
}

/// Returns the number of whole hours since 1970.
pub fn hour_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(3600)
}

impl Batch {
    pub fn new(org: OrgId) -> Self {
        // The id begins with the time only to keep the index of ids compact. Nothing is ordered by that time.
        let unique = BASE64_URL_SAFE.encode(random::<9>());
        Self::named(format!("{:011x}{unique}", Timestamp::now().as_millisecond()), org)
    }

    /// Makes a batch with a chosen `id`, for an event that several replicas may each try to record. Only one batch with
    /// this `id` is ever stored.
    pub fn named(id: String, org: OrgId) -> Self {
        Self {
            id,
            org,
            first_at: Timestamp::MAX,
            last_at: Timestamp::MIN,
            hours: BTreeSet::new(),
            terms: HashSet::default(),
            lines: Vec::new(),
            records: 0,
        }
    }

    pub fn with(mut self, record: &Record<'_>) -> Self {
        self.push(record);
        self
    }

    /// Redacts `record` and adds it to the batch. Every record reaches the store through this method.
    pub fn push(&mut self, record: &Record<'_>) {
        record.redacted(|record| {
            #[expect(
                clippy::expect_used,
                reason = "a record has text keys only, and a Vec takes every write"
            )]
            serde_json::to_writer(&mut self.lines, record).expect("a record can be written as JSON");
            self.lines.push(b'\n');
            self.count(record.time);
            self.index(record);
        });
    }

    pub fn org(&self) -> &OrgId {
        &self.org
    }

    pub fn records(&self) -> u32 {
        self.records
    }

    pub fn bytes(&self) -> usize {
        self.lines.len()
    }

    pub(crate) fn terms_as_text(&self) -> String {
        let mut terms = Vec::from_iter(self.terms.iter().map(String::as_str));
        terms.sort_unstable();
        terms.join("\n")
    }

    fn count(&mut self, time: Timestamp) {
        self.records += 1;
        self.first_at = self.first_at.min(time);
        self.last_at = self.last_at.max(time);
        self.hours.insert(hour_of(time));
    }

    fn index(&mut self, record: &Record<'_>) {
        let alias = record.call.as_ref().map(|facts| listed_name(&facts.tool));
        let terms = [Term::Any, Term::Kind(record.kind), Term::Decision(record.decision)]
            .into_iter()
            .chain(record.session.map(|id| Term::Session(id.as_str())))
            .chain(record.actor.map(|actor| Term::Actor(&actor.id)))
            .chain(record.by.into_iter().flat_map(Author::search_terms).map(Term::Actor))
            .chain((record.kind == Kind::Refusals).then_some(Term::Coalesced))
            .chain(record.has_uncounted_hosts().then_some(Term::UncountedHosts))
            .chain(record.labels.into_iter().flatten().map(|(name, value)| Term::Label(name, value)))
            .chain(record.host.iter().chain(record.hosts).map(|host| Term::Host(host)))
            .chain(
                record
                    .call
                    .iter()
                    .flat_map(|facts| [Term::Tool(&facts.tool), Term::Call(facts.call.as_str())]),
            )
            .chain(alias.as_deref().map(Term::Tool))
            .chain(record.package.map(|facts| Term::Package(&facts.package)))
            .chain(record.code.map(Term::Code));
        let mut key = String::with_capacity(64);
        for term in terms {
            term.write_key(&mut key);
            if !self.terms.contains(&key) {
                self.terms.insert(key.clone());
            }
        }
    }
}

/// Reads a row of the outbox as its number and a batch of one record.
impl FromRow for (i64, Batch) {
    const SOURCE: Option<RowSource> = Some(("outbox", "number"));

    fn from_row(row: &Row) -> Result<Self> {
        row.check_format()?;
        let mut batch = Batch {
            lines: row.get("line")?,
            terms: row.get::<String>("terms")?.lines().map(str::to_owned).collect(),
            ..Batch::named(row.get("id")?, row.id("org")?)
        };
        batch.count(row.time("at")?);
        Ok((row.get("number")?, batch))
    }
}

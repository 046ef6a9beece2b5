//! The unit in which the trail is stored: one organisation's records, one JSON object a line.

use std::collections::HashSet;

use jiff::Timestamp;
use lockkeeper_policy::{Decision, OrgId, Record, SessionId};

use crate::{
    Result,
    db::{FromRow, Row},
    random_id,
};

#[derive(Debug)]
pub struct Batch {
    /// Appending a batch whose id is already stored does nothing.
    pub(crate) id: String,
    pub(crate) org: OrgId,
    pub(crate) first_at: Timestamp,
    pub(crate) last_at: Timestamp,
    pub(crate) records: u32,
    pub(crate) lines: Vec<u8>,
    sessions: HashSet<SessionId, foldhash::fast::RandomState>,
    hosts: HashSet<Box<str>, foldhash::fast::RandomState>,
    has_refusal: bool,
}

/// Something that batches are indexed by.
#[derive(Debug, Clone, Copy)]
pub enum Term<'a> {
    Session(&'a str),
    Host(&'a str),
    Refusal,
}

impl Term<'_> {
    pub(crate) fn key(self) -> String {
        match self {
            Self::Session(id) => format!("s:{id}"),
            Self::Host(host) => format!("h:{host}"),
            Self::Refusal => "d:deny".into(),
        }
    }
}

impl Batch {
    pub fn new(org: OrgId) -> Self {
        // The time in front only keeps the index of ids compact. Nothing is ordered by it.
        Self::empty(random_id(&format!("{:011x}", Timestamp::now().as_millisecond())), org)
    }

    fn empty(id: String, org: OrgId) -> Self {
        Self {
            id,
            org,
            first_at: Timestamp::MAX,
            last_at: Timestamp::MIN,
            records: 0,
            lines: Vec::new(),
            sessions: HashSet::default(),
            hosts: HashSet::default(),
            has_refusal: false,
        }
    }

    pub fn push(&mut self, record: &Record<'_>) {
        #[expect(clippy::expect_used, reason = "a record has text keys only, and a Vec takes every write")]
        serde_json::to_writer(&mut self.lines, record).expect("a record can be written as JSON");
        self.lines.push(b'\n');
        self.records += 1;
        self.first_at = self.first_at.min(record.time);
        self.last_at = self.last_at.max(record.time);
        self.has_refusal |= record.decision == Decision::Deny;
        if let Some(session) = record.session.filter(|session| !self.sessions.contains(*session)) {
            self.sessions.insert(session.clone());
        }
        for host in record.host.iter().chain(record.hosts) {
            if !self.hosts.contains(*host) {
                self.hosts.insert((*host).into());
            }
        }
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

    pub(crate) fn terms(&self) -> impl Iterator<Item = Term<'_>> {
        (self.sessions.iter().map(|id| Term::Session(id.as_str())))
            .chain(self.hosts.iter().map(|host| Term::Host(host)))
            .chain(self.has_refusal.then_some(Term::Refusal))
    }
}

/// A row of the outbox, and its number there.
impl FromRow for (i64, Batch) {
    fn from_row(row: &Row) -> Result<Self> {
        row.check_format()?;
        let batch = Batch {
            first_at: row.time("at")?,
            last_at: row.time("at")?,
            records: 1,
            lines: row.get("line")?,
            sessions: row.get::<Option<String>>("session")?.into_iter().map(SessionId::from).collect(),
            ..Batch::empty(row.get("id")?, row.id("org")?)
        };
        Ok((row.get("number")?, batch))
    }
}

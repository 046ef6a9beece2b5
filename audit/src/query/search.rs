//! Searches the trail. An index narrows down the batches, and the whole filter is then applied to their lines.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_policy::{ActorKind, Decision, Host, Kind, OrgId, is_alias, is_alias_of};
use lockkeeper_store::{BatchQuery, Result, Store, StoredBatch, Term};
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    Position, Trail,
    stored_record::{BATCHES_AT_ONCE, StoredRecord, lines},
};

/// A page ends early, with a `next` cursor, once this many bytes have been read.
const BYTES_PER_PAGE: usize = 64 << 20;

/// A filter for records, with the order and size of a page. A record must match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct RecordSearch {
    pub session: Option<String>,
    pub host: Option<Host>,
    pub port: Option<u16>,
    /// Matches only the coalesced refusals that are not counted by host.
    pub has_uncounted_hosts: bool,
    pub decision: Option<Decision>,
    pub kind: Option<Kind>,
    pub except_kind: Option<Kind>,
    pub code: Option<String>,
    /// Matches only records that have a code, whichever code it is.
    pub has_code: bool,
    /// An actor's id, or the name of whoever made a change.
    pub actor: Option<String>,
    pub actor_kind: Option<ActorKind>,
    pub tool: Option<String>,
    pub call: Option<String>,
    pub package: Option<String>,
    /// A package's version.
    pub version: Option<String>,
    pub label: Option<(String, String)>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub order: Order,
    /// The search continues after this position, in the direction of `order`.
    pub after: Option<Position>,
    pub limit: usize,
}

/// By when records were written, whatever the clock said.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    #[default]
    Newest,
    Oldest,
}

pub struct SearchResults {
    pub records: Vec<Map<String, Value>>,
    /// The cursor of the next page, if there may be more records.
    pub next: Option<Position>,
    /// Every record that is yet to be written comes after this position.
    pub end: Position,
}

/// Iterates over the batches that may hold a match. Batches that are committed after the scan begins are left out.
pub(crate) struct Scan {
    store: Arc<Store>,
    org: OrgId,
    search: RecordSearch,
    /// The lowest and highest batch numbers that are still to be read.
    numbers: (i64, i64),
    /// Finds text that every match contains. Looking for that text is cheaper than parsing a line.
    sign: Finder<'static>,
    /// How many batches the next step reads. It doubles at each step, up to `BATCHES_AT_ONCE`.
    pub at_once: u32,
    pub last: i64,
    pub bytes_read: usize,
}

impl Trail {
    pub async fn search(&self, org: &OrgId, search: &RecordSearch) -> Result<SearchResults> {
        self.commit_for_reader().await;
        let mut scan = self.scan(org, search.clone()).await?;
        let mut found = SearchResults {
            records: Vec::new(),
            next: None,
            end: Position { batch: scan.last, line: u32::MAX },
        };
        let mut shown = search.after;
        while let Some(batches) = scan.next().await? {
            for batch in &batches {
                for (position, text, _) in scan.matches(batch)? {
                    if found.records.len() == search.limit {
                        return Ok(SearchResults { next: shown, ..found });
                    }
                    let mut record = Map::from_iter([("id".to_owned(), position.to_string().into())]);
                    record.append(&mut serde_json::from_slice(text)?);
                    found.records.push(record);
                    shown = Some(position);
                }
            }
            if scan.bytes_read > BYTES_PER_PAGE {
                let line = if search.order == Order::Newest { 0 } else { u32::MAX };
                return Ok(SearchResults {
                    next: batches.last().map(|batch| Position { batch: batch.number, line }),
                    ..found
                });
            }
        }
        Ok(found)
    }

    /// Whether refusals at the host that `search` asks for may be among those that are not counted by host.
    pub async fn may_miss_refusals(&self, org: &OrgId, search: &RecordSearch) -> Result<bool> {
        if search.host.is_none() {
            return Ok(false);
        }
        let uncounted =
            RecordSearch { host: None, port: None, has_uncounted_hosts: true, after: None, ..search.clone() };
        let mut scan = self.scan(org, uncounted).await?;
        scan.at_once = 1;
        while scan.bytes_read < BYTES_PER_PAGE
            && let Some(batches) = scan.next().await?
        {
            for batch in &batches {
                if !scan.matches(batch)?.is_empty() {
                    return Ok(true);
                }
            }
        }
        Ok(!scan.is_done())
    }

    /// Commits buffered records, so that a reader sees what has just happened. A failure is ignored, so that the trail
    /// can be read while it cannot be written.
    pub(crate) async fn commit_for_reader(&self) {
        if self.is_writing() {
            tokio::time::timeout(Duration::from_secs(3), self.commit(false)).await.ok();
        }
    }

    pub(crate) async fn scan(&self, org: &OrgId, search: RecordSearch) -> Result<Scan> {
        let last = self.store.chain(org).await?.last;
        let (lowest, highest) = match (search.since, search.until) {
            (None, None) => (0, last),
            _ => self.store.batches_between(org, search.since(), search.until()).await?.unwrap_or((1, 0)),
        };
        let numbers = match search.after {
            Some(after) if search.order == Order::Newest => (lowest, highest.min(last).min(after.batch)),
            after => (lowest.max(after.unwrap_or_default().batch), highest.min(last)),
        };
        let sign = match search.terms().next() {
            // Records hold a tool's own name, so an alias is not in their text.
            Some((Term::Tool(_), name)) if is_alias(name) => String::new(),
            Some((Term::Package(_), _)) => "\"package\":".into(),
            Some((_, value)) => Value::from(value).to_string(),
            None => String::new(),
        };
        let sign = Finder::new(&sign).into_owned();
        Ok(Scan {
            store: self.store.clone(),
            org: org.clone(),
            search,
            numbers,
            sign,
            at_once: BATCHES_AT_ONCE,
            last,
            bytes_read: 0,
        })
    }
}

impl Scan {
    pub async fn next(&mut self) -> Result<Option<Vec<StoredBatch>>> {
        let search = &self.search;
        let numbers = self.numbers;
        let term = search.terms().next().map_or(Term::Any, |(term, _)| term);
        let newest_first = search.order == Order::Newest;
        let query = BatchQuery {
            term,
            numbers,
            since: search.since(),
            until: search.until(),
            newest_first,
            limit: self.at_once,
        };
        let batches = if numbers.0 <= numbers.1 {
            self.store.find_batches(&self.org, query).await?
        } else {
            Vec::new()
        };
        self.numbers = match batches.get(self.at_once as usize - 1) {
            Some(batch) if newest_first => (numbers.0, batch.number - 1),
            Some(batch) => (batch.number + 1, numbers.1),
            None => (1, 0),
        };
        self.at_once = BATCHES_AT_ONCE.min(self.at_once * 2);
        self.bytes_read += batches.iter().map(|batch| batch.lines.len()).sum::<usize>();
        Ok(Some(batches).filter(|batches| !batches.is_empty()))
    }

    pub fn is_done(&self) -> bool {
        self.numbers.0 > self.numbers.1
    }

    /// Returns the batch's matching records, in the order of the search.
    pub fn matches<'a>(&self, batch: &'a StoredBatch) -> Result<Vec<(Position, &'a [u8], StoredRecord<'a>)>> {
        let mut matches = Vec::new();
        for (position, text) in lines(batch) {
            if self.search.is_ahead(position) && self.sign.find(text).is_some() {
                let record = serde_json::from_slice(text)?;
                matches.extend(self.search.matches(&record).then_some((position, text, record)));
            }
        }
        if self.search.order == Order::Newest {
            matches.reverse();
        }
        Ok(matches)
    }
}

impl RecordSearch {
    /// Whether the search filters by more than a range of time.
    pub fn is_narrowed(&self) -> bool {
        self.terms().next().is_some()
            || self.except_kind.is_some()
            || self.port.is_some()
            || self.version.is_some()
            || self.has_code
    }

    /// Lists the filter's fields, for the record that a read of the trail leaves.
    pub(crate) fn describe(&self) -> impl Iterator<Item = (&'static str, String)> {
        let parts = [
            ("session", self.session.clone()),
            ("host", self.host.as_ref().map(ToString::to_string)),
            ("port", self.port.map(|port| port.to_string())),
            ("except_kind", self.except_kind.map(|kind| kind.to_string())),
            ("decision", self.decision.map(|decision| decision.to_string())),
            ("kind", self.kind.map(|kind| kind.to_string())),
            ("code", self.code.clone()),
            ("actor", self.actor.clone()),
            ("tool", self.tool.clone()),
            ("call", self.call.clone()),
            ("package", self.package.clone()),
            ("version", self.version.clone()),
            ("label", self.label.as_ref().map(|(key, value)| format!("{key}={value}"))),
            ("since", self.since.map(|time| time.to_string())),
            ("until", self.until.map(|time| time.to_string())),
        ];
        parts.into_iter().filter_map(|(name, value)| Some((name, value?.chars().take(320).collect())))
    }

    pub(crate) fn since(&self) -> Timestamp {
        self.since.unwrap_or(Timestamp::MIN)
    }

    pub(crate) fn until(&self) -> Timestamp {
        self.until.unwrap_or(Timestamp::MAX)
    }

    /// Lists the search's index terms, each with its value. The terms that are likely to rule out the
    /// most batches come first.
    fn terms(&self) -> impl Iterator<Item = (Term<'_>, &str)> {
        let terms = [
            self.has_uncounted_hosts.then_some((Term::UncountedHosts, "hosts")),
            self.call.as_deref().map(|id| (Term::Call(id), id)),
            self.session.as_deref().map(|id| (Term::Session(id), id)),
            self.package.as_deref().map(|name| (Term::Package(name), name)),
            self.label.as_ref().map(|(key, value)| (Term::Label(key, value), value.as_str())),
            self.tool.as_deref().map(|tool| (Term::Tool(tool), tool)),
            self.code.as_deref().map(|code| (Term::Code(code), code)),
            self.host.as_ref().map(|host| (Term::Host(host.as_str()), host.as_str())),
            self.actor.as_deref().map(|id| (Term::Actor(id), id)),
            self.kind.map(|kind| (Term::Kind(kind), kind.as_str())),
            self.decision.map(|decision| (Term::Decision(decision), decision.as_str())),
        ];
        terms.into_iter().flatten()
    }

    fn is_ahead(&self, position: Position) -> bool {
        self.after
            .is_none_or(|after| if self.order == Order::Newest { position < after } else { position > after })
    }

    fn matches(&self, record: &StoredRecord<'_>) -> bool {
        let has = |(term, value): (Term<'_>, &str)| match term {
            Term::Any => true,
            Term::Call(_) => record.call == Some(value),
            Term::Session(_) => record.session == Some(value),
            Term::Label(key, _) => record.labels.get(key).is_some_and(|label| label == value),
            Term::Tool(_) => {
                record.tool.as_deref().is_some_and(|tool| tool == value || is_alias_of(value, tool))
            }
            Term::Package(_) => record.is_of_package(value),
            Term::Code(_) => record.code == Some(value),
            Term::Host(_) => record.all_hosts().any(|host| host == value),
            Term::UncountedHosts => record.has_uncounted_hosts(),
            Term::Coalesced => record.is(Kind::Refusals),
            Term::Actor(_) => {
                let is_of_kind = |kind: &str| self.actor_kind.is_none_or(|wanted| wanted.as_str() == kind);
                record.actor.as_ref().is_some_and(|actor| actor.id == value && is_of_kind(actor.kind))
                    || record.by.as_ref().is_some_and(|by| by.is_called(value) && is_of_kind(by.kind))
            }
            Term::Kind(kind) => record.is(kind),
            Term::Decision(_) => record.decision == value,
        };
        (self.since()..self.until()).contains(&record.time)
            && self.port.is_none_or(|port| record.port == Some(port))
            && self.version.as_deref().is_none_or(|version| record.has_version(version))
            && !self.except_kind.is_some_and(|kind| record.is(kind))
            && (!self.has_code || record.code.is_some())
            && self.terms().all(has)
    }
}

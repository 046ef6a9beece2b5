//! Follows the store's change log, and applies each change to memory.
//!
//! An entry only names what changed, and the rows are read in their current state. So applying an entry twice, or late,
//! does no harm.

mod gaps;
mod orgs;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use lockkeeper_policy::{Actor, OrgId, SessionId};
use lockkeeper_store::{AddressRow, ChangeEntry, ChangeKind, Result, SessionKey, SessionRow};
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep, timeout},
};

use self::{gaps::Gaps, orgs::ReloadMode};
use crate::{ReplicaState, Session};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// However many unknown tokens arrive, the store is asked no more often than this.
const POLL_AT_MOST_EVERY: Duration = Duration::from_millis(20);
/// How long after its last complete read of the change log a replica still serves the sessions that need no lease.
pub const TRUSTED_WITHOUT_LEASE: Duration = Duration::from_secs(60);
const PAGE: u32 = 1000;
/// How far back a replica that starts looks for changes that have a number and have not yet committed.
const MOST_OVERTAKING: i64 = 50_000;
const GAPS_TRUSTED_FOR: Duration = Duration::from_secs(600);
/// The number of organisations in one read, which is small enough that their policies take little memory meanwhile.
const ORGS_AT_ONCE: usize = 24;

pub(crate) struct Follower {
    position: Mutex<LogPosition>,
    origin: Instant,
    /// The start of the last read that reached the end of the log, in nanoseconds from `origin`.
    current_as_of: AtomicU64,
    finished: watch::Sender<()>,
    wanted: Notify,
    /// Whether the last read has found sessions that were wanted, and all of them.
    was_of_use: AtomicBool,
}

#[derive(Default)]
struct LogPosition {
    /// The highest entry that has been applied, or `None` before the first full read.
    last: Option<ChangeEntry>,
    gaps: Gaps,
    read_at: Option<Instant>,
}

impl Follower {
    pub fn new() -> Self {
        Self {
            position: Mutex::default(),
            origin: Instant::now(),
            current_as_of: AtomicU64::new(0),
            finished: watch::Sender::new(()),
            wanted: Notify::new(),
            was_of_use: false.into(),
        }
    }

    pub fn is_trusted(&self, now: Instant) -> bool {
        now < self.current_as_of() + TRUSTED_WITHOUT_LEASE
    }

    fn current_as_of(&self) -> Instant {
        self.origin + Duration::from_nanos(self.current_as_of.load(SeqCst))
    }
}

impl ReplicaState {
    /// Polls the change log until the future is dropped.
    pub async fn follow(&self) {
        let mut failing = false;
        loop {
            let outcome = self.apply_changes().await;
            match &outcome {
                Err(error) if !failing => tracing::error!(%error, "cannot read the change log"),
                Ok(()) if failing => tracing::info!("reading the change log again"),
                _ => {}
            }
            failing = outcome.is_err();
            if failing || !self.follower.was_of_use.load(SeqCst) {
                sleep(POLL_AT_MOST_EVERY).await;
            }
            timeout(POLL_EVERY, self.follower.wanted.notified()).await.ok();
        }
    }

    /// Waits, for at most a second, until all that was committed before this call has been applied. Concurrent callers
    /// share one read of the log.
    pub async fn catch_up(&self) {
        self.catch_up_within(Duration::from_secs(1)).await;
    }

    /// Returns false if the time has run out.
    pub(crate) async fn catch_up_within(&self, limit: Duration) -> bool {
        let asked = Instant::now();
        let mut finished = self.follower.finished.subscribe();
        self.follower.wanted.notify_one();
        let caught_up = finished.wait_for(|()| self.follower.current_as_of() > asked);
        timeout(limit, caught_up).await.is_ok()
    }

    /// Reads the log to its end and applies it, and then reads the sessions that are wanted. Concurrent callers share
    /// one read. A standalone replica follows no log.
    pub async fn apply_changes(&self) -> Result<()> {
        if self.only.is_some() {
            return Ok(());
        }
        let asked = Instant::now();
        let mut position = self.follower.position.lock().await;
        while self.follower.current_as_of() <= asked {
            let began = self.follower.origin.elapsed();
            let wanted = Vec::from_iter(self.sessions.wanted.lock().keys().cloned());
            if self.apply_page(&mut position).await? {
                self.read_wanted(&wanted).await?;
                self.follower.current_as_of.store(began.as_nanos() as u64, SeqCst);
                self.follower.finished.send_replace(());
                break;
            }
        }
        Ok(())
    }

    /// Returns true if the log's end has been reached.
    async fn apply_page(&self, position: &mut LogPosition) -> Result<bool> {
        let now = Instant::now();
        let mut highest = position.last.as_ref().map_or(0, |last| last.number);
        let page = self.store.changes_from(highest, PAGE).await?;
        // An entry that has filled a gap may have been pruned during a long outage.
        let is_stale =
            !position.gaps.is_empty() && position.read_at.is_some_and(|at| now > at + GAPS_TRUSTED_FOR);
        if page.first() != position.last.as_ref() || is_stale {
            if position.last.is_some() {
                tracing::warn!(
                    "the change log has been pruned, or has gone back in time; reading everything again"
                );
            }
            *position = self.read_everything().await?;
            return Ok(false);
        }
        // The gaps are read second, so that nothing is missed which was committed before an entry of the page.
        let gaps = position.gaps.ranges();
        let late = if gaps.is_empty() { Vec::new() } else { self.store.changes_within(&gaps).await? };
        let new = page.get(1..).unwrap_or_default();
        let entries = Vec::from_iter(late.iter().chain(new));
        self.apply_entries(&entries).await?;

        for entry in &late {
            position.gaps.fill(entry.number);
        }
        for entry in new {
            position.gaps.add(highest + 1..=entry.number - 1, now);
            highest = entry.number;
        }
        // While this replica cannot commit its lease, other commits may be stalled too.
        if self.membership.has_lease() {
            position.gaps.give_up_old(now);
        } else {
            position.gaps.wait_anew(now);
        }
        position.last = page.last().cloned();
        position.read_at = Some(now);
        self.membership.applied.store(highest, SeqCst);
        if entries.iter().any(|entry| entry.subject == ChangeKind::Barrier) {
            self.membership.hurry();
        }
        Ok(page.len() < PAGE as usize)
    }

    async fn apply_entries(&self, entries: &[&ChangeEntry]) -> Result<()> {
        let rebound = Vec::from_iter(entries.iter().filter_map(|entry| match &entry.subject {
            ChangeKind::Addresses(id) => Some(id),
            _ => None,
        }));
        // Addresses are read before sessions and applied after them, so that a session which is ending is not free of
        // its address for a moment.
        let addresses = by_session(if rebound.is_empty() {
            Vec::new()
        } else {
            self.store.addresses_of_all(&rebound).await?
        });
        let held = Vec::from_iter(entries.iter().filter_map(|entry| match &entry.subject {
            ChangeKind::Session(id) | ChangeKind::Addresses(id) => self.session(id.as_str()),
            _ => None,
        }));
        let rows = self.rows_of(&held).await?;
        let update = |id: &SessionId| {
            if let Some(session) = self.session(id.as_str()) {
                self.update_session(&session, rows.get(id));
            }
        };
        for entry in entries {
            match &entry.subject {
                ChangeKind::Org => {
                    self.read_orgs(std::slice::from_ref(&entry.org), ReloadMode::KeepUnchanged).await?
                }
                ChangeKind::Session(id) => update(id),
                ChangeKind::Addresses(id) => {
                    update(id);
                    self.rebind(id, addresses.get(id).map_or(&[], Vec::as_slice));
                }
                ChangeKind::Connections(actor) => self.read_connections(&entry.org, actor).await?,
                ChangeKind::Calls(id) => {
                    if let Some(session) = self.session(id.as_str()) {
                        session.wake();
                    }
                }
                ChangeKind::Key | ChangeKind::Barrier => {}
            }
        }
        Ok(())
    }

    async fn rows_of(&self, sessions: &[Arc<Session>]) -> Result<HashMap<SessionId, SessionRow>> {
        if sessions.is_empty() {
            return Ok(HashMap::new());
        }
        let keys = Vec::from_iter(sessions.iter().map(|session| SessionKey::Id(session.id.clone())));
        Ok(self.store.sessions_named(&keys).await?.into_iter().map(|row| (row.id.clone(), row)).collect())
    }

    async fn read_wanted(&self, wanted: &[SessionKey]) -> Result<()> {
        let rows = if wanted.is_empty() { Vec::new() } else { self.store.sessions_named(wanted).await? };
        let found = rows.into_iter().map(|row| usize::from(self.put_session(row))).sum::<usize>();
        self.follower.was_of_use.store(found > 0 && found == wanted.len(), SeqCst);
        let mut still_wanted = self.sessions.wanted.lock();
        for key in wanted {
            still_wanted.remove(key);
        }
        Ok(())
    }

    /// Reloads all state from the store. Returns a position whose changes the reloaded state is sure to include.
    async fn read_everything(&self) -> Result<LogPosition> {
        let mut position = LogPosition { last: self.store.last_entry().await?, ..LogPosition::default() };
        let highest = position.last.as_ref().map_or(0, |last| last.number);
        for gap in self.store.gaps_in_change_log((highest - MOST_OVERTAKING).max(1)..=highest).await? {
            position.gaps.add(gap, Instant::now());
        }

        let mut orgs: HashSet<OrgId> = self.orgs.pin().keys().cloned().collect();
        let mut after = 0;
        loop {
            let page = self.store.orgs(after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.0;
            orgs.extend(page.into_iter().map(|row| row.1.id));
        }
        for batch in Vec::from_iter(orgs).chunks(ORGS_AT_ONCE) {
            self.read_orgs(batch, ReloadMode::MayBeReused).await?;
        }

        self.read_all_connections().await?;

        let mut addresses = by_session(self.store.addresses().await?);
        for sessions in self.sessions.all().chunks(PAGE as usize) {
            let rows = self.rows_of(sessions).await?;
            for session in sessions {
                self.update_session(session, rows.get(&session.id));
            }
        }
        for id in self.addresses.by_session.pin().keys() {
            addresses.entry(id.clone()).or_default();
        }
        for (id, rows) in &addresses {
            self.rebind(id, rows);
        }
        Ok(position)
    }

    async fn read_connections(&self, org: &OrgId, actor: &Actor) -> Result<()> {
        let rows = self.store.of(org).await?.connections_of(actor).await?;
        if let Some(org) = self.org(org) {
            org.set_connections(actor.clone(), rows.into_iter().map(Arc::new).collect());
        }
        self.busy.wake(|session| session.org.id == *org && session.spec().actor == *actor);
        Ok(())
    }

    async fn read_all_connections(&self) -> Result<()> {
        let mut all: HashMap<(OrgId, Actor), Vec<_>> = HashMap::new();
        for org in self.orgs.pin().values() {
            all.extend(
                org.connections.pin().keys().map(|actor| ((org.id.clone(), actor.clone()), Vec::new())),
            );
        }
        let mut after = String::new();
        loop {
            let (page, Some(last)) = self.store.connections_after(&after, PAGE).await? else { break };
            after = last;
            for row in page {
                all.entry((row.org.clone(), row.actor.clone())).or_default().push(Arc::new(row));
            }
        }
        for ((org, actor), rows) in all {
            if let Some(org) = self.org(&org) {
                org.set_connections(actor, rows);
            }
        }
        self.busy.wake(|_| true);
        Ok(())
    }
}

fn by_session(rows: Vec<AddressRow>) -> HashMap<SessionId, Vec<AddressRow>> {
    let mut addresses = HashMap::<_, Vec<_>>::new();
    for row in rows {
        addresses.entry(row.session.clone()).or_default().push(row);
    }
    addresses
}

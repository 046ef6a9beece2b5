//! Follows the store's change log, and applies each change to memory.
//!
//! An entry only names what changed, and the rows are read in their current state. So applying an entry twice, or late,
//! does no harm.

mod orgs;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use jiff::Timestamp;
use lockkeeper_policy::{Actor, OrgId, SessionId, SessionState};
use lockkeeper_store::{AddressRow, ChangeEntry, ChangeKind, PageWindow, Result, SessionRow};
use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, sleep, timeout},
};

use self::orgs::ReloadMode;
use super::gc::ENDED_SESSIONS_KEPT;
use crate::{ReplicaState, Session, snapshot::session::SessionSnapshot};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// However many unknown tokens arrive, the store is asked no more often than this.
const POLL_AT_MOST_EVERY: Duration = Duration::from_millis(20);
/// How long after its last complete read of the change log a replica still serves the sessions that need no lease.
pub const TRUSTED_WITHOUT_LEASE: Duration = Duration::from_secs(60);
const PAGE: u32 = 1000;
/// The number of organisations in one read, which is small enough that their policies take little memory meanwhile.
const ORGS_AT_ONCE: usize = 24;

pub(crate) struct Follower {
    /// The last change that was applied, or `None` before the first full read.
    applied: Mutex<Option<ChangeEntry>>,
    origin: Instant,
    /// The start of the last read that reached the end of the log, in microseconds from `origin`.
    current_as_of: AtomicU64,
    finished: watch::Sender<()>,
    wanted: Notify,
}

impl Follower {
    pub fn new() -> Self {
        Self {
            applied: Mutex::new(None),
            origin: Instant::now(),
            current_as_of: AtomicU64::new(0),
            finished: watch::Sender::new(()),
            wanted: Notify::new(),
        }
    }

    pub fn is_trusted(&self, now: Instant) -> bool {
        now < self.current_as_of() + TRUSTED_WITHOUT_LEASE
    }

    fn current_as_of(&self) -> Instant {
        self.origin + Duration::from_micros(self.current_as_of.load(SeqCst))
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
            sleep(POLL_AT_MOST_EVERY).await;
            timeout(POLL_EVERY, self.follower.wanted.notified()).await.ok();
        }
    }

    /// Waits, for at most a second, until all that was committed before this call has been applied. Concurrent callers
    /// share one read of the log.
    pub async fn catch_up(&self) {
        let asked = Instant::now();
        let mut finished = self.follower.finished.subscribe();
        self.follower.wanted.notify_one();
        let caught_up = finished.wait_for(|()| self.follower.current_as_of() >= asked);
        timeout(Duration::from_secs(1), caught_up).await.ok();
    }

    /// Reads the log to its end, and applies it. A standalone replica follows no log.
    pub async fn apply_changes(&self) -> Result<()> {
        if self.only.is_some() {
            return Ok(());
        }
        let mut applied = self.follower.applied.lock().await;
        loop {
            let began = self.follower.origin.elapsed();
            let page = self.store.changes_from(applied.as_ref().map_or(0, |last| last.number), PAGE).await?;
            if page.first() != applied.as_ref() {
                if applied.is_some() {
                    tracing::warn!(
                        "the change log has been pruned, or has gone back in time; reading everything again"
                    );
                }
                *applied = self.read_everything().await?;
                continue;
            }
            let entries = page.get(1..).unwrap_or_default();
            for entry in entries {
                match &entry.subject {
                    ChangeKind::Org => {
                        self.read_orgs(std::slice::from_ref(&entry.org), ReloadMode::KeepUnchanged).await?
                    }
                    ChangeKind::Session(id) => self.read_session(&entry.org, id).await?,
                    ChangeKind::Connections(actor) => self.read_connections(&entry.org, actor).await?,
                    ChangeKind::Calls(id) => {
                        if let Some(session) = self.session(id.as_str()) {
                            session.wake();
                        }
                    }
                    ChangeKind::Key => {}
                }
            }
            *applied = page.last().cloned();
            self.membership.applied.store(page.last().map_or(0, |last| last.number), SeqCst);
            if entries.iter().any(|entry| matches!(entry.subject, ChangeKind::Session(_))) {
                self.membership.hurry();
            }
            if page.len() < PAGE as usize {
                self.follower.current_as_of.store(began.as_micros() as u64, SeqCst);
                self.follower.finished.send_replace(());
                return Ok(());
            }
        }
    }

    /// Reloads all state from the store. Returns a log entry that the reloaded state is sure to include.
    async fn read_everything(&self) -> Result<Option<ChangeEntry>> {
        let last = self.store.last_entry().await?;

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

        let mut addresses: HashMap<SessionId, Vec<AddressRow>> = HashMap::new();
        for row in self.store.addresses().await? {
            addresses.entry(row.session.clone()).or_default().push(row);
        }
        let mut unseen: HashMap<SessionId, OrgId> = self
            .sessions
            .pin()
            .values()
            .map(|session| (session.id.clone(), session.org.id.clone()))
            .collect();
        let ended_since = Timestamp::now() - ENDED_SESSIONS_KEPT;
        let mut after = None::<SessionId>;
        loop {
            let window = PageWindow { after: after.as_ref().map(SessionId::as_str), limit: PAGE };
            let page = self.store.current_sessions(ended_since, window).await?;
            let Some(last) = page.last() else { break };
            after = Some(last.id.clone());
            for row in page {
                unseen.remove(&row.id);
                let addresses = addresses.remove(&row.id).unwrap_or_default();
                self.put_session(row, &addresses);
            }
        }
        for (id, org) in &unseen {
            self.read_session(org, id).await?;
        }
        Ok(last)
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

    async fn read_session(&self, org: &OrgId, id: &SessionId) -> Result<()> {
        let mut rows = self.store.of(org).await?;
        match rows.session(id.as_str()).await? {
            Some(row) => self.put_session(row, &rows.addresses_of(id).await?),
            // Only a session that ended long ago, or whose organisation is gone, has no row.
            None => drop(self.sessions.pin().remove(id).map(|session| self.end_missing(session))),
        }
        Ok(())
    }

    fn end_missing(&self, session: &Arc<Session>) {
        let before = session.view.load_full();
        let ended = SessionSnapshot::of(SessionState::Ended, None, (*before.spec).clone(), Vec::new());
        session.view.store(Arc::new(ended));
        self.rebind(session, &before.addresses, &[]);
        session.wake();
    }

    fn put_session(&self, row: SessionRow, addresses: &[AddressRow]) {
        let Some(org) = self.orgs.pin().get(&row.org).cloned() else { return };
        let ips = addresses.iter().map(|address| address.ip).collect();
        let Some(session) = self.session(row.id.as_str()) else {
            let worker = row.worker_hash;
            let session = Arc::new(Session::new(org, row, ips));
            self.rebind(&session, &[], addresses);
            self.sessions.pin().insert(session.id.clone(), session.clone());
            self.workers.pin().insert(worker, session.id.clone());
            return;
        };
        if row.state == SessionState::Ended {
            session.cookies.clear();
        }
        if row.state != SessionState::Active {
            session.pool.clear();
            session.names.lock().clear();
        }
        session.note_activity(row.active_at);
        let before = session.view.swap(Arc::new(SessionSnapshot::new(row, ips)));
        self.rebind(&session, &before.addresses, addresses);
        session.wake();
    }
}

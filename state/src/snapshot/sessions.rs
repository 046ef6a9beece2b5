//! Holds the sessions that are in use on this replica, and reads any other when it is asked for.
//!
//! A session stays in the index for as long as anything refers to it. So no connection or call can hold a session that
//! a revocation does not reach, and there are never two of one session. Only the follower of the change log adds to the
//! index, between two reads of the log, so that no change is missed.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use jiff::Timestamp;
use lockkeeper_policy::{Denial, OrgId, SessionId, SessionState};
use lockkeeper_store::{SessionKey, SessionRow, StoreError, TokenHash};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::session::SessionSnapshot;
use crate::{Map, ReplicaState, Session, auth::UNTRUSTED};

/// How long a session stays in memory after it was read, and after its last use.
const KEPT_FOR: Duration = Duration::from_secs(300);
/// For this long after a session ends, its token is refused with `session_inactive`. After that the token is unknown.
const ENDED_ARE_KNOWN_FOR: Duration = Duration::from_secs(3600);
const LONGEST_READ: Duration = Duration::from_secs(3);
const LONGEST_ID: usize = 64;

#[derive(Default)]
pub(crate) struct SessionsInUse {
    by_id: Map<SessionId, Weak<Session>>,
    /// The sessions, by the hash of their worker token.
    by_worker: Map<TokenHash, Weak<Session>>,
    /// Keeps each session between its uses, with the time at which it was read.
    kept: Mutex<Vec<(Arc<Session>, Instant)>>,
    /// The sessions that the follower is to read, each with the time at which it was last asked for.
    pub wanted: Mutex<HashMap<SessionKey, Instant>>,
}

/// A session is not in memory, and the store has not answered in time.
#[derive(Debug)]
pub struct Unreachable;

impl From<Unreachable> for Denial {
    fn from(_: Unreachable) -> Self {
        UNTRUSTED
    }
}

impl From<Unreachable> for StoreError {
    fn from(_: Unreachable) -> Self {
        Self::timed_out()
    }
}

impl SessionsInUse {
    pub fn all(&self) -> Vec<Arc<Session>> {
        self.by_id.pin().values().filter_map(Weak::upgrade).collect()
    }

    pub fn remove_org(&self, org: &OrgId) {
        let is_kept =
            |session: &Weak<Session>| session.upgrade().is_some_and(|session| session.org.id != *org);
        self.by_id.pin().retain(|_, session| is_kept(session));
        self.by_worker.pin().retain(|_, session| is_kept(session));
        self.kept.lock().retain(|(session, _)| session.org.id != *org);
    }
}

impl ReplicaState {
    /// Returns the session if it is in memory.
    pub fn session(&self, id: &str) -> Option<Arc<Session>> {
        let only = || self.only.clone().filter(|only| only.id.as_str() == id);
        self.sessions.by_id.pin().get(id).and_then(Weak::upgrade).or_else(only)
    }

    /// Returns the session, after reading it from the store if it is not in memory.
    pub async fn find_session(&self, id: &str) -> Result<Option<Arc<Session>>, Unreachable> {
        match self.session(id) {
            None if id.len() <= LONGEST_ID => {
                Box::pin(self.read_in(SessionKey::Id(id.to_owned().into()))).await?;
                Ok(self.session(id))
            }
            found => Ok(found),
        }
    }

    /// Returns the session that a worker token belongs to, or `None` once that session has ended.
    pub async fn find_worker(&self, token: &TokenHash) -> Result<Option<Arc<Session>>, Unreachable> {
        let in_memory = || self.sessions.by_worker.pin().get(token).and_then(Weak::upgrade);
        if in_memory().is_none() {
            self.read_in(SessionKey::Worker(*token)).await?;
        }
        Ok(in_memory().filter(|session| session.view.load().state != SessionState::Ended))
    }

    /// Returns a session that no change will reach, for finding out what its policy is now.
    pub fn detached_session(&self, row: SessionRow) -> Option<Session> {
        Some(Session::new(self.org(&row.org)?, row))
    }

    pub fn active_sessions_in_memory(&self) -> Vec<Arc<Session>> {
        let mut sessions = self.sessions.all();
        sessions.retain(|session| session.effective_policy().check_active().is_ok());
        sessions
    }

    pub fn sessions_in_memory(&self) -> usize {
        self.sessions.by_id.len()
    }

    pub fn forget_unused_sessions(&self, now: Timestamp) {
        let is_needed = |(session, read_at): &(Arc<Session>, Instant)| {
            Arc::strong_count(session) > 1
                || read_at.elapsed() < KEPT_FOR
                || now < session.active_at() + KEPT_FOR
                || session.view.load().state != SessionState::Ended && session.has_what_the_store_lacks()
        };
        let unused = Vec::from_iter(self.sessions.kept.lock().extract_if(.., |kept| !is_needed(kept)));
        drop(unused);
        self.sessions.wanted.lock().retain(|_, asked| asked.elapsed() < LONGEST_READ * 2);
        self.sessions.by_id.pin().retain(|_, session| session.strong_count() > 0);
        self.sessions.by_worker.pin().retain(|_, session| session.strong_count() > 0);
    }

    async fn read_in(&self, key: SessionKey) -> Result<(), Unreachable> {
        if self.only.is_some() {
            return Ok(());
        }
        self.sessions.wanted.lock().insert(key, Instant::now());
        self.catch_up_within(LONGEST_READ).await.then_some(()).ok_or(Unreachable)
    }

    /// Brings a session up to date with its row. One that has no row is ended for good, and becomes unknown.
    pub(crate) fn update_session(&self, session: &Session, row: Option<&SessionRow>) {
        session.update(row);
        if row.is_none() {
            self.sessions.by_id.pin().remove(&session.id);
        }
    }

    /// Adds a session that has been asked for. Returns false if it is to stay unknown.
    pub(crate) fn put_session(&self, row: SessionRow) -> bool {
        let is_known = row.ended_at.is_none_or(|ended| Timestamp::now() < ended + ENDED_ARE_KNOWN_FOR);
        let Some(org) = self.org(&row.org).filter(|_| is_known) else { return false };
        if self.session(row.id.as_str()).is_none() {
            let worker = row.worker_hash;
            let session = Arc::new(Session::new(org, row));
            self.sessions.by_id.pin().insert(session.id.clone(), Arc::downgrade(&session));
            self.sessions.by_worker.pin().insert(worker, Arc::downgrade(&session));
            self.sessions.kept.lock().push((session, Instant::now()));
        }
        true
    }
}

impl Session {
    fn update(&self, row: Option<&SessionRow>) {
        let view = match row {
            Some(row) => SessionSnapshot::new(row.state, row.spec.clone()),
            None => SessionSnapshot::new(SessionState::Ended, (*self.spec()).clone()),
        };
        if view.state == SessionState::Ended {
            self.cookies.clear();
        }
        if view.state != SessionState::Active {
            self.pool.clear();
            self.names.lock().clear();
        }
        if let Some(row) = row {
            self.note_activity(row.active_at);
        }
        self.view.store(Arc::new(view));
        self.wake();
    }

    fn has_what_the_store_lacks(&self) -> bool {
        !self.names.lock().is_empty() || self.frozen_bytes.load(Relaxed) > 0
    }
}

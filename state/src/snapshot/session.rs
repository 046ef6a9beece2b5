//! One session in memory, and its counters.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use lockkeeper_dial::Pool;
use lockkeeper_policy::{
    Allowance, AuthorityId, BufferBudget, BufferOwner, Cap, Denial, Host, HostAnswers, Rulebook, SessionId,
    SessionSpec, SessionState, StubNames,
};
use lockkeeper_store::{SessionRow, TokenHash, Usage};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, futures::Notified},
    time::Instant,
};

use super::cookies::Cookies;
use crate::{
    Org,
    auth::UNTRUSTED,
    limits::{
        budget_sync::FlushGate, file_hosts::FileHosts, missing_packages::MissingPackages, permits::OpenCounts,
    },
    sync::usage::meter::UsageMeter,
};

/// A session's current state, its usage counters and its connections to origins.
pub struct Session {
    pub id: SessionId,
    pub org: Arc<Org>,
    pub pool: Arc<Pool>,
    pub names: Mutex<StubNames>,
    /// The budget for the bytes in transit that are buffered for this session.
    pub buffers: Arc<BufferBudget>,
    /// Locked while the session is being marked private. The value says whether every replica is known to have heard of
    /// the mark.
    pub marking: Arc<tokio::sync::Mutex<bool>>,
    /// Locked while a card is found or made for the sandbox, so that parallel connections queue here and not at the
    /// database.
    pub asking: tokio::sync::Mutex<()>,
    /// The bytes of the sandbox's requests that this replica has stored in order to ask about them.
    pub frozen_bytes: AtomicU64,
    pub(crate) token: TokenHash,
    pub(crate) authority: AuthorityId,
    pub(crate) created_at: Timestamp,
    pub(crate) flush_gate: FlushGate,
    pub(crate) cookies: Cookies,
    pub(crate) view: ArcSwap<SessionSnapshot>,
    pub(crate) open_counts: Mutex<OpenCounts>,
    /// Tracks how much of the counters below is in the store. The counters include the other replicas' usage, as far as
    /// it is known.
    pub(crate) meter: Mutex<UsageMeter>,
    /// Made when the sandbox first asks for a package.
    packages: OnceLock<Box<PackageState>>,
    requests: AtomicU64,
    calls: AtomicU64,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
    active_at: AtomicI64,
    changed: Notify,
}

#[derive(Default)]
struct PackageState {
    missing: MissingPackages,
    file_hosts: Mutex<FileHosts>,
    large_listing: Arc<tokio::sync::Mutex<()>>,
}

/// All that a change can alter about a session. It is replaced whole.
pub(crate) struct SessionSnapshot {
    pub state: SessionState,
    pub spec: Arc<SessionSpec>,
    pub restrictions: Vec<Rulebook>,
    pub host_answers: HostAnswers,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
}

impl Direction {
    pub fn allowance(self) -> Allowance {
        if self == Self::Up { Allowance::Upload } else { Allowance::Download }
    }

    /// The cap on one request or tunnel, and the cap on the session.
    pub fn caps(self) -> [Cap; 2] {
        match self {
            Self::Up => [Cap::Upload, Cap::SessionUpload],
            Self::Down => [Cap::Download, Cap::SessionDownload],
        }
    }
}

impl SessionSnapshot {
    pub fn new(state: SessionState, spec: SessionSpec) -> Self {
        let narrowing = spec.restrictions.iter().filter_map(|restriction| restriction.egress.as_ref());
        let restrictions = narrowing.map(Rulebook::of_restriction).collect();
        let host_answers = HostAnswers::new(&spec.host_answers);
        Self { state, spec: Arc::new(spec), restrictions, host_answers }
    }
}

impl Session {
    pub(crate) fn new(org: Arc<Org>, row: SessionRow) -> Self {
        Self {
            id: row.id.clone(),
            pool: Pool::new(org.dialer.clone()),
            names: Mutex::default(),
            buffers: org.buffers.part_for(BufferOwner::Session),
            cookies: Cookies::default(),
            packages: OnceLock::new(),
            marking: Arc::default(),
            asking: Default::default(),
            frozen_bytes: AtomicU64::new(0),
            org,
            token: row.sandbox_hash,
            authority: row.authority.clone(),
            created_at: row.created_at,
            flush_gate: FlushGate::default(),
            open_counts: Mutex::default(),
            meter: Mutex::new(UsageMeter::new(row.usage, row.active_at)),
            requests: row.usage.requests.into(),
            calls: row.usage.calls.into(),
            bytes_up: row.usage.bytes_up.into(),
            bytes_down: row.usage.bytes_down.into(),
            active_at: row.active_at.as_millisecond().into(),
            changed: Notify::new(),
            view: ArcSwap::from_pointee(SessionSnapshot::new(row.state, row.spec)),
        }
    }

    pub(crate) fn missing_packages(&self) -> &MissingPackages {
        &self.packages.get_or_init(Box::default).missing
    }

    /// Whether the sandbox may now try `host`, which no rule names, as a host of packages' files.
    pub fn may_try_for_files(&self, host: &Host, now: Instant) -> bool {
        self.packages.get_or_init(Box::default).file_hosts.lock().admit(host, now)
    }

    pub(crate) fn large_listing(&self) -> &Arc<tokio::sync::Mutex<()>> {
        &self.packages.get_or_init(Box::default).large_listing
    }

    pub fn spec(&self) -> Arc<SessionSpec> {
        self.view.load().spec.clone()
    }

    /// Completes when something may have changed for this session. Create the future before reading the session's
    /// state, so that no change falls between the read and the wait.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub fn wake(&self) {
        self.changed.notify_waiters();
    }

    pub fn used(&self, direction: Direction) -> u64 {
        self.counter(direction).load(Relaxed)
    }

    /// Takes up to `wanted` bytes from a budget of `cap` and from the day's allowance, and returns the number granted.
    /// Parallel connections together never exceed either limit.
    pub fn spend(&self, direction: Direction, wanted: u64, cap: u64) -> u64 {
        let of_day = self.org.allowances.take(direction.allowance(), wanted);
        let grant = |used: u64| of_day.min(cap.saturating_sub(used));
        let (Ok(before) | Err(before)) =
            self.counter(direction).fetch_update(Relaxed, Relaxed, |used| Some(used + grant(used)));
        if grant(before) < of_day {
            self.org.allowances.give_back(direction.allowance(), of_day - grant(before));
        }
        self.note_spending(direction.allowance(), cap);
        grant(before)
    }

    pub fn count_request(&self) -> Result<(), Denial> {
        self.take_one(Allowance::Requests)?;
        self.requests.fetch_add(1, Relaxed);
        self.note_spending(Allowance::Requests, u64::MAX);
        Ok(())
    }

    /// Counts one tool call. Returns false, and counts nothing, if the session has already made `limit` calls.
    pub fn count_call(&self, limit: u64) -> Result<bool, Denial> {
        self.take_one(Allowance::Calls)?;
        let is_counted =
            self.calls.fetch_update(Relaxed, Relaxed, |made| (made < limit).then_some(made + 1)).is_ok();
        self.org.allowances.give_back(Allowance::Calls, (!is_counted).into());
        self.note_spending(Allowance::Calls, limit);
        Ok(is_counted)
    }

    pub fn is_private(&self) -> bool {
        self.view.load().spec.private
    }

    /// Refuses if the organisation uses `after_private_read` and this replica has no lease. Another replica could then
    /// have marked the session private without waiting for this replica.
    pub fn check_guard(&self) -> Result<(), Denial> {
        (!self.org.is_guarded() || self.org.membership.is_held(tokio::time::Instant::now()))
            .then_some(())
            .ok_or(UNTRUSTED)
    }

    fn take_one(&self, of: Allowance) -> Result<(), Denial> {
        self.org.allowances.check(&[Allowance::Trail])?;
        (self.org.allowances.take(of, 1) == 1).then_some(()).ok_or(Denial::UsedUp(of))
    }

    pub(crate) fn counted(&self) -> Usage {
        let requests = self.requests.load(Relaxed);
        let calls = self.calls.load(Relaxed);
        Usage { requests, calls, bytes_up: self.used(Direction::Up), bytes_down: self.used(Direction::Down) }
    }

    /// Adds what other replicas have used, so that it counts against the budgets too.
    pub(crate) fn count_elsewhere(&self, elsewhere: Usage) {
        self.requests.fetch_add(elsewhere.requests, Relaxed);
        self.calls.fetch_add(elsewhere.calls, Relaxed);
        self.bytes_up.fetch_add(elsewhere.bytes_up, Relaxed);
        self.bytes_down.fetch_add(elsewhere.bytes_down, Relaxed);
    }

    pub fn note_activity(&self, at: Timestamp) {
        self.active_at.fetch_max(at.as_millisecond(), Relaxed);
    }

    pub fn active_at(&self) -> Timestamp {
        Timestamp::from_millisecond(self.active_at.load(Relaxed)).unwrap_or(self.created_at)
    }

    fn counter(&self, direction: Direction) -> &AtomicU64 {
        match direction {
            Direction::Up => &self.bytes_up,
            Direction::Down => &self.bytes_down,
        }
    }
}

//! Renews this replica's lease, which says how far it has followed the change log, and tracks the other replicas'
//! leases.
//!
//! A lease's time runs from just before a renewal, and the lease takes effect only once the log has been read after
//! that renewal. So [`LAPSES_AFTER`] after a change, every replica has either applied it or stopped trusting its
//! memory.
//!
//! Other replicas assume that a replica which renews its row is able to lead. So after a failure a replica does not
//! renew until it has read all that a lease needs. Its row lapses meanwhile, but never before the replica has stopped
//! trusting its memory.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use jiff::Timestamp;
use lockkeeper_policy::OrgId;
use lockkeeper_store::{Keyring, MasterKeys, ReplicaRow, Result, Store, random_id, sha256_hex};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::ReplicaState;

const RENEW_EVERY: Duration = Duration::from_secs(1);
const TRUSTED_FOR: Duration = Duration::from_millis(4500);
const LAPSES_AFTER: Duration = Duration::from_secs(5);

/// This replica's lease, and its view of the other replicas.
pub struct Membership {
    store: Arc<Store>,
    keyring: Arc<Keyring>,
    /// This replica's ID. The IDs of older replicas sort first.
    pub(crate) id: String,
    origin: Instant,
    /// When the lease expires, in microseconds from `origin`.
    until: AtomicU64,
    beat: AtomicI64,
    /// The highest number in the change log that this replica has applied.
    pub(crate) applied: AtomicI64,
    others: Mutex<HashMap<String, PeerReplica>>,
    is_shared: AtomicBool,
    is_rotating: AtomicBool,
    awaited: Notify,
    pub(crate) wants_saving: Notify,
}

#[derive(Clone)]
struct PeerReplica {
    row: ReplicaRow,
    /// When the row's current `beat` was first seen, and when it was last seen.
    seen: (Instant, Instant),
}

impl PeerReplica {
    fn has_lapsed(&self) -> bool {
        self.seen.0 + LAPSES_AFTER <= self.seen.1
    }
}

impl Membership {
    pub(crate) fn new(store: Arc<Store>, keyring: Arc<Keyring>) -> Self {
        Self {
            store,
            keyring,
            id: random_id(&format!("rep_{:011x}", Timestamp::now().as_millisecond())),
            origin: Instant::now(),
            until: AtomicU64::new(0),
            beat: AtomicI64::new(0),
            applied: AtomicI64::new(0),
            others: Mutex::default(),
            is_shared: AtomicBool::new(false),
            is_rotating: AtomicBool::new(false),
            awaited: Notify::new(),
            wants_saving: Notify::new(),
        }
    }

    pub(crate) fn is_held(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.origin).as_micros() < self.until.load(SeqCst).into()
    }

    /// Makes the lease permanent, for a standalone replica, which follows no store.
    pub(crate) fn hold_for_good(&self) {
        self.until.store(u64::MAX, SeqCst);
    }

    /// Whether there are other replicas.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(SeqCst)
    }

    /// Deletes this replica's lease, so that no gap is recorded for it. Call this only at an orderly shutdown, when
    /// nothing is missing from the trail.
    pub async fn give_up_lease(&self) -> Result<()> {
        self.until.store(0, SeqCst);
        self.store.delete_replica(&self.id, i64::MAX).await
    }

    pub fn has_lease(&self) -> bool {
        self.is_held(Instant::now())
    }

    /// Whether this replica is the leader, which delivers webhooks and deletes expired data.
    /// For a moment two replicas may both think so, and the store then accepts the work of only one.
    pub fn leads(&self) -> bool {
        let is_older = |other: &PeerReplica| other.row.id < self.id && !other.has_lapsed();
        self.has_lease() && !self.others.lock().values().any(is_older)
    }

    /// Whether this replica signs and watches the organisation's trail. When a replica comes or goes, only its own share
    /// of the organisations moves. As with the leader, the store accepts the work of only one.
    pub fn looks_after(&self, org: &OrgId) -> bool {
        let rank = |replica: &str| sha256_hex(format!("{replica} {org}"));
        let comes_first = |other: &PeerReplica| !other.has_lapsed() && rank(&other.row.id) < rank(&self.id);
        !self.others.lock().values().any(comes_first)
    }

    /// Returns the master key IDs of this replica, and of each other replica that has a lease. Each replica seals with
    /// the first key in its list.
    pub fn master_keys_held(&self) -> Vec<Vec<String>> {
        let others = self.others.lock();
        let running = others.values().filter(|other| !other.has_lapsed());
        running.map(|other| other.row.master_keys.clone()).chain([self.keyring.key_ids()]).collect()
    }

    /// Whether the master key was being rotated at the last renewal.
    pub fn is_rotating(&self) -> bool {
        self.is_rotating.load(SeqCst)
    }

    pub fn lapsed_replicas(&self) -> Vec<ReplicaRow> {
        self.others
            .lock()
            .values()
            .filter(|other| other.has_lapsed())
            .map(|other| other.row.clone())
            .collect()
    }

    pub fn forget_replica(&self, id: &str) {
        self.others.lock().remove(id);
    }

    pub(crate) async fn follow_master_key(&self) -> Result<()> {
        let MasterKeys { current, former, .. } = self.store.master_keys().await?;
        self.is_rotating.store(former.is_some(), SeqCst);
        Ok(self.keyring.seal_with(&current.unwrap_or_default())?)
    }

    async fn read_peers(&self) -> Result<Vec<PeerReplica>> {
        let asked = Instant::now();
        let rows = self.store.replicas().await?;
        let answered = Instant::now();
        let mut known = self.others.lock();
        let others = rows.into_iter().filter(|row| row.id != self.id).map(|row| {
            let same = known.get(&row.id).filter(|before| before.row.beat == row.beat);
            PeerReplica { seen: (same.map_or(answered, |before| before.seen.0), asked), row }
        });
        let others: Vec<_> = others.collect();
        *known = others.iter().map(|other| (other.row.id.clone(), other.clone())).collect();
        self.is_shared.store(!others.is_empty(), SeqCst);
        Ok(others)
    }

    /// Renews the lease at once if another replica could be waiting to hear what this replica has applied.
    pub(crate) fn hurry(&self) {
        if self.is_shared() {
            self.awaited.notify_one();
        }
    }
}

impl ReplicaState {
    /// Waits until every replica has applied all that was committed before this call, or has lost its lease.
    pub async fn wait_for_replicas(&self, org: &OrgId) {
        let mut barrier = None;
        let all_are_safe = async {
            while !self.are_all_past(&mut barrier, org).await.unwrap_or(false) {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(LAPSES_AFTER, all_are_safe).await.ok();
    }

    /// Logs the `barrier` when it is first needed.
    async fn are_all_past(&self, barrier: &mut Option<i64>, org: &OrgId) -> Result<bool> {
        if barrier.is_none() {
            self.apply_changes().await?;
        }
        let mut others = self.membership.read_peers().await?;
        others.retain(|other| !other.has_lapsed());
        if barrier.is_none() && !others.is_empty() {
            *barrier = Some(self.store.log_barrier(org).await?);
        }
        Ok(others.iter().all(|other| Some(other.row.applied) >= *barrier))
    }

    /// Renews the lease until the future is dropped. `written_at` returns a time before which every audit record has
    /// been committed.
    pub async fn run_heartbeat(&self, written_at: impl Fn() -> Timestamp) {
        let mut failing = false;
        loop {
            timeout(RENEW_EVERY, self.membership.awaited.notified()).await.ok();
            let outcome = if failing {
                self.regain_lease(&written_at).await
            } else {
                self.renew_lease(written_at()).await
            };
            match &outcome {
                Err(error) if !failing => tracing::error!(%error, "cannot renew this replica's lease"),
                Ok(()) if failing => tracing::info!("renewing this replica's lease again"),
                _ => {}
            }
            failing = outcome.is_err();
        }
    }

    pub(crate) async fn renew_lease(&self, written_at: Timestamp) -> Result<()> {
        let membership = &self.membership;
        let began = self.membership.origin.elapsed();
        let beat = membership.beat.fetch_add(1, SeqCst);
        let applied = membership.applied.load(SeqCst);
        let master_keys = self.keyring.key_ids();
        self.store
            .renew_replica(&ReplicaRow { id: membership.id.clone(), beat, applied, master_keys, written_at })
            .await?;
        self.read_all_that_a_lease_needs().await?;
        membership.until.store((began + TRUSTED_FOR).as_micros() as u64, SeqCst);
        Ok(())
    }

    async fn regain_lease(&self, written_at: impl Fn() -> Timestamp) -> Result<()> {
        self.read_all_that_a_lease_needs().await?;
        self.renew_lease(written_at()).await
    }

    async fn read_all_that_a_lease_needs(&self) -> Result<()> {
        self.membership.follow_master_key().await?;
        self.apply_changes().await?;
        if !self.membership.has_lease() {
            // Whatever kept this replica from renewing may have stopped the others too, so their leases are timed
            // afresh.
            self.membership.others.lock().clear();
        }
        self.membership.read_peers().await.map(drop)
    }
}

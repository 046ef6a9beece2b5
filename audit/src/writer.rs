//! Commits the lanes' batches.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use lockkeeper_policy::{OrgId, Stock};
use lockkeeper_store::{Batch, Result, Store};
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};
use tokio::{sync::Notify, time::sleep};

use crate::Lane;

/// Half of the 100 ms within which a record is committed. The other half is the commit's.
const GATHER_FOR: Duration = Duration::from_millis(50);
/// The most uncommitted bytes of all organisations together.
const ALL_LANES_BYTES: usize = 256 << 20;

pub struct Trail {
    pub(crate) store: Arc<Store>,
    lanes: papaya::HashMap<OrgId, Arc<Lane>, foldhash::fast::RandomState>,
    space: Arc<Stock>,
    pending: Arc<Pending>,
    /// Taken from the lanes, and kept until a commit of them succeeds.
    in_hand: tokio::sync::Mutex<Vec<Batch>>,
    failing: AtomicBool,
    committed: Counter,
    uncommitted_bytes: Gauge,
}

/// The lanes that have something for the writer.
#[derive(Default)]
pub(crate) struct Pending {
    lanes: Mutex<Vec<Arc<Lane>>>,
    any: Notify,
}

impl Pending {
    pub fn add(&self, lane: Arc<Lane>) {
        self.lanes.lock().push(lane);
        self.any.notify_one();
    }
}

impl Trail {
    pub fn new(store: Arc<Store>, registry: &mut Registry) -> Arc<Self> {
        let (committed, uncommitted_bytes) = (Counter::default(), Gauge::default());
        registry.register("audit_records", "Audit records committed", committed.clone());
        registry.register(
            "audit_uncommitted_bytes",
            "Audit records held in memory",
            uncommitted_bytes.clone(),
        );
        Arc::new(Self {
            store,
            lanes: papaya::HashMap::default(),
            space: Stock::new(ALL_LANES_BYTES),
            pending: Arc::default(),
            in_hand: tokio::sync::Mutex::default(),
            failing: AtomicBool::new(false),
            committed,
            uncommitted_bytes,
        })
    }

    pub fn lane(&self, org: &OrgId) -> Arc<Lane> {
        let new = || Lane::new(org.clone(), self.space.share(), self.pending.clone());
        let lanes = self.lanes.pin();
        lanes.get(org).unwrap_or_else(|| lanes.get_or_insert_with(org.clone(), new)).clone()
    }

    /// Puts the records of a committed change in their place among the traffic's.
    pub fn publish(&self, records: Vec<Batch>) {
        for batch in records {
            self.lane(batch.org()).add(batch);
        }
    }

    /// Commits what is written, for as long as it is awaited.
    pub async fn write(&self) {
        loop {
            if self.is_writing() {
                self.pending.any.notified().await;
            }
            sleep(GATHER_FOR).await;
            let outcome = self.commit(false).await;
            match (self.failing.swap(outcome.is_err(), Relaxed), outcome) {
                (false, Err(error)) => {
                    tracing::error!(%error, "cannot write the audit trail; holding its records")
                }
                (true, Ok(())) => tracing::info!("writing the audit trail again"),
                _ => {}
            }
        }
    }

    pub fn is_writing(&self) -> bool {
        !self.failing.load(Relaxed)
    }

    /// Commits all that has been written, unfinished folds included.
    pub async fn flush(&self) -> Result<()> {
        self.commit(true).await
    }

    /// Recovers the records of changes that a crash kept from the trail.
    pub async fn recover(&self) -> Result<()> {
        // First what is in memory, which has those records in their right order.
        self.commit(false).await?;
        self.store.empty_outbox().await
    }

    pub(crate) async fn commit(&self, every_fold: bool) -> Result<()> {
        let mut in_hand = self.in_hand.lock().await;
        // What failed last time goes first and alone, so that nothing piles up outside the lanes.
        self.append(&mut in_hand).await?;
        let lanes = std::mem::take(&mut *self.pending.lanes.lock());
        in_hand.extend(lanes.iter().flat_map(|lane| lane.take(every_fold)));
        self.append(&mut in_hand).await
    }

    async fn append(&self, batches: &mut Vec<Batch>) -> Result<()> {
        let outcome = if batches.is_empty() { Ok(()) } else { self.store.append(batches).await };
        if outcome.is_ok() {
            for batch in batches.drain(..) {
                self.lane(batch.org()).space.give_back(batch.bytes());
                self.committed.inc_by(batch.records().into());
            }
        }
        self.uncommitted_bytes.set(self.space.taken().try_into().unwrap_or(i64::MAX));
        outcome
    }
}

//! Maintains a running call's lease on its row. If the lease lapses, the leader ends the call.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use lockkeeper_store::{CallRow, Store};
use parking_lot::Mutex;

use super::FIRST_WAIT;
use crate::{
    failure::{CallFailure, Result},
    now,
};

pub(crate) const LEASE: Duration = Duration::from_secs(5);
pub(crate) const RENEW_EVERY: Duration = Duration::from_millis(1250);

pub(crate) struct CallLease {
    store: Arc<Store>,
    /// The call's row as it was when the job began.
    row: CallRow,
    /// Whether the call has a stored row. This is set once: to true when the call first needs a row, or to false if the
    /// call ends before that.
    is_stored: OnceLock<bool>,
    renewed: Mutex<Option<Instant>>,
    made: Instant,
}

impl CallLease {
    pub(crate) fn new(store: Arc<Store>, row: CallRow) -> Arc<Self> {
        Arc::new(Self {
            store,
            row,
            is_stored: OnceLock::new(),
            renewed: Mutex::default(),
            made: Instant::now(),
        })
    }

    /// Notes that a write of the row, begun at `began`, has taken or renewed the lease.
    pub(crate) fn taken(&self, began: Instant) {
        self.is_stored.get_or_init(|| true);
        *self.renewed.lock() = Some(began);
    }

    /// Returns whether the call has a stored row. Call this only when the call ends, because once it has returned
    /// false, the call is never given a row.
    pub(super) fn has_row(&self) -> bool {
        *self.is_stored.get_or_init(|| false)
    }

    /// Renews the lease for as long as this future is polled. A call that is about to outlast its request is given a
    /// row, so that any replica can report its status.
    pub(crate) async fn hold(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let began = Instant::now();
            let is_taken = self.renewed.lock().is_some();
            if is_taken {
                self.renew().await.ok();
            } else if self.made.elapsed() > FIRST_WAIT - LEASE && *self.is_stored.get_or_init(|| true) {
                let opened =
                    self.store.open_call(&CallRow { due_at: Some(now() + LEASE), ..self.row.clone() }).await;
                if opened.is_ok() {
                    self.taken(began);
                }
            }
        }
    }

    /// Checks that the lease is still held, and renews it unless more than half of it is left. A call that the reaper
    /// has reported as `unknown` must not be sent afterwards.
    pub async fn confirm(&self) -> Result<()> {
        let is_sure = self.renewed.lock().is_some_and(|renewed| renewed.elapsed() < LEASE / 2);
        if is_sure { Ok(()) } else { self.renew().await }
    }

    async fn renew(&self) -> Result<()> {
        let began = Instant::now();
        if !self.store.renew_call(&self.row.id, now() + LEASE).await? {
            return Err(CallFailure::interrupted());
        }
        self.taken(began);
        Ok(())
    }
}

//! One try at a call's work: its deadline, and whether it may have taken effect.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use crate::{calls::Lease, fault::Result};

pub(crate) struct Attempt {
    pub deadline: Instant,
    /// Of the call that is being sent.
    lease: Option<Arc<Lease>>,
    /// The step that commits has left, and has not been refused.
    in_doubt: AtomicBool,
}

impl Attempt {
    pub fn new(time: Duration, lease: Option<Arc<Lease>>) -> Self {
        Self { deadline: Instant::now() + time, lease, in_doubt: AtomicBool::new(false) }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt.load(SeqCst)
    }

    pub fn set_in_doubt(&self, in_doubt: bool) {
        self.in_doubt.store(in_doubt, SeqCst);
    }

    /// For just before the step that commits.
    pub async fn confirm(&self) -> Result<()> {
        if let Some(lease) = &self.lease {
            Box::pin(lease.confirm()).await?;
            // Gives the call's watch its turn, which it may have been kept from by an earlier try.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

//! Limits how many changes hold a connection at once.
//!
//! Changes that wait for a lock must leave connections free for the replica's other work, and those of one
//! organisation must leave some for the changes of the others.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use lockkeeper_policy::OrgId;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const OF_ALL: usize = 6;
const OF_ONE_ORG: usize = 4;

pub(crate) struct ChangePermits {
    all: Arc<Semaphore>,
    by_org: Mutex<HashMap<OrgId, Weak<Semaphore>>>,
}

pub(super) type ChangePermit = [OwnedSemaphorePermit; 2];

impl Default for ChangePermits {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(OF_ALL)), by_org: Mutex::default() }
    }
}

impl ChangePermits {
    /// A change that needs its organisation to itself takes half of the organisation's permits, since more such changes
    /// would only wait at the database.
    pub(super) async fn acquire(&self, org: &OrgId, is_exclusive: bool) -> Result<ChangePermit, sqlx::Error> {
        let count = if is_exclusive { OF_ONE_ORG as u32 / 2 } else { 1 };
        let own = self.of(org).acquire_many_owned(count).await.map_err(|_| sqlx::Error::PoolClosed)?;
        Ok([own, self.all.clone().acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?])
    }

    fn of(&self, org: &OrgId) -> Arc<Semaphore> {
        let mut by_org = self.by_org.lock();
        by_org.get(org).and_then(Weak::upgrade).unwrap_or_else(|| {
            let new = Arc::new(Semaphore::new(OF_ONE_ORG));
            by_org.retain(|_, permits| permits.strong_count() > 0);
            by_org.insert(org.clone(), Arc::downgrade(&new));
            new
        })
    }
}

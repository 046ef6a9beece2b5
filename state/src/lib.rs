//! Holds a replica's state in memory, and keeps it in step with the store's change log.
//!
//! The proxy decides each request from this memory. Policies are read without a lock, and counters take short locks of
//! their own session. A request waits for the database only where a method says so: to read a session that is not in
//! memory, in `catch_up` and `wait_for_flush`, and to look a cookie up.

pub mod approvals;
mod auth;
mod limits;
mod snapshot;
mod standalone;
mod sync;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use lockkeeper_dial::Dialer;
use lockkeeper_policy::{BufferBudget, FairPool, Lists, OrgId, Size};
use lockkeeper_store::{Keyring, Store, StoreError};

pub use auth::Identity;
pub use limits::calls::CallPermit;
pub use limits::listing_room::ListingRoom;
pub use limits::missing_packages::{NamePermit, TOO_MANY_MISSING};
pub use limits::permits::ConnectionPermit;
pub use limits::quota::Allowances;
pub use lockkeeper_store::{ConnectorRow, SecretRow};
pub use snapshot::cookies::CookieDigest;
pub use snapshot::effective_policy::EffectivePolicy;
pub use snapshot::org::Org;
pub use snapshot::session::{Direction, Session};
pub use snapshot::sessions::Unreachable;
pub use standalone::Standalone;
pub use sync::expiry::Expiry;
pub use sync::follow::TRUSTED_WITHOUT_LEASE;

pub use limits::permits::Capacity;
pub use snapshot::busy::BusySessions;
pub use sync::{heartbeat::Membership, usage::UsageSaver};

use self::{
    snapshot::{addresses::BoundAddresses, sessions::SessionsInUse},
    sync::follow::Follower,
};

type Map<K, V> = papaya::HashMap<K, V, foldhash::fast::RandomState>;

/// The organisations, sessions and bound addresses that this replica knows, and the parts that work on them.
pub struct ReplicaState {
    pub capacity: Capacity,
    pub busy: Arc<BusySessions>,
    pub membership: Arc<Membership>,
    pub usage: Arc<UsageSaver>,
    store: Arc<Store>,
    keyring: Arc<Keyring>,
    dialer: Arc<Dialer>,
    shared_lists: Lists,
    /// In a standalone replica, the session that every connection belongs to.
    only: Option<Arc<Session>>,
    orgs: Arc<Map<OrgId, Arc<Org>>>,
    sessions: SessionsInUse,
    addresses: BoundAddresses,
    follower: Follower,
}

/// The services and limits from which a [`ReplicaState`] is built.
pub struct StateDeps {
    pub store: Arc<Store>,
    pub keyring: Arc<Keyring>,
    pub dialer: Arc<Dialer>,
    /// The operator's named lists, which every organisation can use.
    pub shared_lists: Lists,
    /// The most connections from sandboxes that this replica holds at once.
    pub connections: usize,
    /// The most tool calls that this replica runs at once.
    pub calls: usize,
    /// The most bytes in transit that this replica buffers for sandboxes.
    pub buffered: Size,
}

impl ReplicaState {
    /// Reads the organisations and the bound addresses from the store, and takes a lease.
    pub async fn load(state_deps: StateDeps) -> Result<Arc<Self>, StoreError> {
        let replica = Self::empty(state_deps);
        replica.apply_changes().await?;
        replica.renew_lease(jiff::Timestamp::now()).await?;
        // The lease's row must reach the disk. Otherwise a power cut could erase the only sign that it happened.
        replica.store.sync_trail().await?;
        Ok(Arc::new(replica))
    }

    fn empty(
        StateDeps { store, keyring, dialer, shared_lists, connections, calls, buffered }: StateDeps,
    ) -> Self {
        let orgs = Arc::new(Map::default());
        let busy = Arc::new(BusySessions::default());
        let membership = Arc::new(Membership::new(store.clone(), keyring.clone()));
        let capacity = Capacity {
            orgs: orgs.clone(),
            busy: busy.clone(),
            sockets: FairPool::new(connections),
            running_calls: FairPool::new(calls),
            open_requests: FairPool::new(calls),
            buffers: BufferBudget::of_replica(buffered),
        };
        let usage = UsageSaver {
            store: store.clone(),
            orgs: orgs.clone(),
            busy: busy.clone(),
            membership: membership.clone(),
        };
        Self {
            capacity,
            busy,
            membership,
            usage: Arc::new(usage),
            store,
            keyring,
            dialer,
            shared_lists,
            only: None,
            orgs,
            sessions: SessionsInUse::default(),
            addresses: BoundAddresses::default(),
            follower: Follower::new(),
        }
    }

    pub fn org(&self, id: &OrgId) -> Option<Arc<Org>> {
        self.orgs
            .pin()
            .get(id)
            .or(self.only.as_ref().map(|only| &only.org).filter(|org| org.id == *id))
            .cloned()
    }

    pub fn org_ids(&self) -> Vec<OrgId> {
        self.orgs.pin().keys().cloned().collect()
    }
}

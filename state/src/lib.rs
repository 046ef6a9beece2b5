//! Holds a replica's state in memory, and keeps it in step with the store's change log.
//!
//! The proxy decides each request from this memory. Policies are read without a lock, and counters take short locks of
//! their own session. A request waits for the database only where a method says so: `catch_up`, `wait_for_flush` and
//! the look-up of a cookie.

pub mod approvals;
mod auth;
mod limits;
mod snapshot;
mod standalone;
mod sync;
#[cfg(test)]
mod tests;

use std::{net::IpAddr, sync::Arc};

use lockkeeper_dial::Dialer;
use lockkeeper_policy::{BufferBudget, FairPool, Lists, OrgId, SessionId, Size};
use lockkeeper_store::{Keyring, Store, StoreError, TokenHash};

pub use auth::{AuthError, Identity, SessionCredentials};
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
pub use standalone::Standalone;
pub use sync::follow::TRUSTED_WITHOUT_LEASE;

pub use limits::permits::Capacity;
pub use snapshot::busy::BusySessions;
pub use sync::{heartbeat::Membership, usage::UsageSaver};

use self::sync::follow::Follower;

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
    sessions: Map<SessionId, Arc<Session>>,
    /// The sessions, by the hash of their worker token.
    workers: Map<TokenHash, SessionId>,
    addresses: Map<IpAddr, auth::AddressBinding>,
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
    /// Reads everything from the store, and takes a lease.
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
            sessions: Map::default(),
            workers: Map::default(),
            addresses: Map::default(),
            follower: Follower::new(),
        }
    }

    pub fn session(&self, id: &str) -> Option<Arc<Session>> {
        self.sessions.pin().get(id).or(self.only.as_ref().filter(|only| only.id.as_str() == id)).cloned()
    }

    pub fn org(&self, id: &OrgId) -> Option<Arc<Org>> {
        self.orgs
            .pin()
            .get(id)
            .or(self.only.as_ref().map(|only| &only.org).filter(|org| org.id == *id))
            .cloned()
    }

    /// Returns the organisation's sessions that have not ended.
    pub fn sessions_of(&self, org: &OrgId) -> Vec<Arc<Session>> {
        let is_current = |session: &&Arc<Session>| {
            session.org.id == *org && session.effective_policy().check_not_ended().is_ok()
        };
        self.sessions.pin().values().filter(is_current).cloned().collect()
    }

    pub fn active_sessions(&self) -> Vec<Arc<Session>> {
        let is_active = |session: &&Arc<Session>| session.effective_policy().check_active().is_ok();
        self.sessions.pin().values().filter(is_active).cloned().collect()
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub fn org_ids(&self) -> Vec<OrgId> {
        self.orgs.pin().keys().cloned().collect()
    }
}

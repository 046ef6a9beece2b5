//! Replicas that share one SQLite store. Each test runs their background work by hand, a step at a time.

mod fixture;

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use futures_util::FutureExt;
use jiff::Timestamp;
use lockkeeper_dial::Peer;
use lockkeeper_policy::{Author, Denial, Kind, Record, SessionState};
use lockkeeper_store::{AddressRow, Change, ChangeKind, Keyring, Location, PolicyRow, SessionRow, Store};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{Direction, ReplicaState, Session, StateDeps};

const HOME: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const ELSEWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));

/// One organisation with one session.
struct Installation {
    store: Arc<Store>,
    keyring: Arc<Keyring>,
    session: SessionRow,
    _folder: tempfile::TempDir,
}

impl Installation {
    async fn with_policy(policy: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(Location::Sqlite(folder.path())).await.unwrap());
        let keyring = Arc::new(Keyring::new(&Keyring::generate_master_key()).unwrap());
        store.adopt(&keyring).await.unwrap();
        let org = fixture::org_row();
        let authority = fixture::authority_row(&keyring, &org.id);
        let session = fixture::session_row(&org.id, &authority);
        let policy = PolicyRow { version: 1, policy: serde_json::from_value(policy).unwrap() };

        let mut change = store.change(&org.id).await.unwrap();
        change.insert_org(&org).await.unwrap();
        change.insert_authority(&authority).await.unwrap();
        change.insert_policy(&policy, &Author::Operator, Timestamp::now()).await.unwrap();
        change.insert_session(&session).await.unwrap();
        change.commit(ChangeKind::Org, Record::new(Timestamp::now(), Kind::OrgCreated)).await.unwrap();
        Self { store, keyring, session, _folder: folder }
    }

    async fn replica(&self) -> (Arc<ReplicaState>, Arc<Session>) {
        let deps = fixture::state_deps(&self.store, &self.keyring, Default::default());
        let replica = ReplicaState::load(deps).await.unwrap();
        let (session, _) =
            tokio::join!(replica.find_session(self.session.id.as_str()), replica.apply_changes());
        (replica, session.unwrap().unwrap())
    }

    async fn change_session(&self, edit: impl AsyncFnOnce(&mut Change)) {
        let mut change = self.store.change(&self.session.org).await.unwrap();
        edit(&mut change).await;
        let record = Record::new(Timestamp::now(), Kind::SessionEnded);
        change.commit(ChangeKind::Addresses(self.session.id.clone()), record).await.unwrap();
    }
}

fn peer(ip: IpAddr) -> Peer {
    Peer { ip, accepted: Instant::now() }
}

/// Moves the clock forward. It runs again afterwards, so that no timer fires while a test waits for real I/O.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_replica_that_stops_renewing_loses_its_lease_first_and_all_trust_after_a_minute() {
    let installation = Installation::with_policy(json!({})).await;
    let (replica, _) = installation.replica().await;
    assert_eq!(replica.check_trusted(true), Ok(()));

    skip(Duration::from_secs(5)).await;
    assert!(replica.check_trusted(true).is_err() && !replica.membership.leads());
    assert_eq!(replica.check_trusted(false), Ok(()));

    skip(Duration::from_secs(56)).await;
    assert!(replica.check_trusted(false).is_err());

    replica.renew_lease(Timestamp::now()).await.unwrap();
    assert_eq!(replica.check_trusted(true), Ok(()));
}

#[tokio::test]
async fn the_next_replica_leads_only_after_the_leader_has_stopped_trusting_itself() {
    let installation = Installation::with_policy(json!({})).await;
    let mut replicas = [installation.replica().await.0, installation.replica().await.0];
    replicas.sort_by_key(|replica| replica.membership.id.clone());
    let [leader, next] = replicas;
    leader.renew_lease(Timestamp::now()).await.unwrap();

    for _ in 0..8 {
        next.renew_lease(Timestamp::now()).await.unwrap();
        assert!(!(next.membership.leads() && leader.membership.has_lease()));
        skip(Duration::from_secs(1)).await;
    }
    assert!(next.membership.leads());
    assert_eq!(next.membership.lapsed_replicas()[0].id, leader.membership.id);
}

#[tokio::test]
async fn ending_a_session_wakes_its_connections_and_stops_both_of_its_tokens() {
    let installation = Installation::with_policy(json!({})).await;
    let (replica, session) = installation.replica().await;
    let changed = session.changed();
    assert!(replica.find_worker(&installation.session.worker_hash).await.unwrap().is_some());

    let ended = SessionRow {
        state: SessionState::Ended,
        ended_at: Some(Timestamp::now()),
        ..installation.session.clone()
    };
    installation
        .change_session(async |change| change.update_session(&ended).await.map(|_| ()).unwrap())
        .await;
    replica.apply_changes().await.unwrap();

    assert!(changed.now_or_never().is_some());
    assert!(matches!(session.effective_policy().check_may_connect(), Err(Denial::SessionInactive(_))));
    assert!(replica.find_worker(&installation.session.worker_hash).await.unwrap().is_none());
}

#[tokio::test]
async fn a_bound_address_speaks_for_its_session_only_on_connections_made_since_it_was_bound() {
    let installation = Installation::with_policy(json!({})).await;
    let (replica, session) = installation.replica().await;
    let identify = |ip, token: &str| replica.identify_by_token(peer(ip), &session, token.as_bytes());
    assert!(identify(ELSEWHERE, "sandbox").is_some());
    assert!(identify(HOME, "worker").is_none());
    let earlier = peer(HOME);

    let SessionRow { id, org, .. } = installation.session.clone();
    let binding = AddressRow { ip: HOME, org, session: id, expires_at: None };
    installation.change_session(async |change| change.bind_address(&binding).await.unwrap()).await;
    replica.apply_changes().await.unwrap();

    assert!(replica.identify_by_address(peer(HOME)).await.unwrap().is_some());
    assert!(replica.identify_by_address(earlier).await.unwrap().is_none());
    assert!(identify(ELSEWHERE, "sandbox").is_none());
}

#[tokio::test]
async fn a_session_holds_no_more_connections_than_its_limit_and_gets_each_back() {
    let installation = Installation::with_policy(json!({"limits": {"connections": 2}})).await;
    let (replica, session) = installation.replica().await;
    let open = || replica.capacity.connection_permit(&session, HOME);

    let held = [open().unwrap(), open().unwrap()];
    assert!(matches!(open(), Err(Denial::RateLimited(_))));
    drop(held);
    assert_eq!(replica.capacity.open_connections(), 0);
    assert!(open().is_ok());
}

#[tokio::test]
async fn two_replicas_share_one_budget() {
    let installation = Installation::with_policy(json!({})).await;
    let (first, on_first) = installation.replica().await;
    let (second, on_second) = installation.replica().await;
    let _open = [
        first.capacity.connection_permit(&on_first, HOME).unwrap(),
        second.capacity.connection_permit(&on_second, HOME).unwrap(),
    ];
    let is_paused = || on_second.poll_flushed(&Context::from_waker(Waker::noop())).is_pending();
    assert_eq!(on_first.spend(Direction::Up, 3000, 3200), 3000);
    first.usage.save_usage().await.unwrap();

    // A slice is 1/32 of the budget.
    assert_eq!(on_second.spend(Direction::Up, 100, 3200), 100);
    assert!(!is_paused());
    assert_eq!(on_second.spend(Direction::Up, 1, 3200), 1);
    assert!(is_paused());

    tokio::select! {
        () = second.usage.run_saving() => panic!("the saver has stopped"),
        () = on_second.wait_for_flush() => {}
    }
    assert_eq!(on_second.spend(Direction::Up, 500, 3200), 99);
}

#[tokio::test]
async fn an_unused_session_leaves_memory_and_one_that_anything_holds_still_hears_of_its_end() {
    let installation = Installation::with_policy(json!({})).await;
    let (idle, _) = installation.replica().await;
    let (holding, held) = installation.replica().await;
    let (naming, named) = installation.replica().await;
    named
        .names
        .lock()
        .address_of(&lockkeeper_policy::Host::parse("example.org").unwrap(), Default::default());
    drop(named);
    let in_memory = async |minutes: u64| {
        skip(Duration::from_secs(60 * minutes)).await;
        [&idle, &holding, &naming].map(|replica| {
            replica.forget_unused_sessions(Timestamp::now() + Duration::from_secs(600));
            replica.sessions_in_memory()
        })
    };
    assert_eq!(in_memory(4).await, [1, 1, 1]);
    assert_eq!(in_memory(2).await, [0, 1, 1]);

    let resting = SessionRow { state: SessionState::Resting, ..installation.session.clone() };
    installation
        .change_session(async |change| change.update_session(&resting).await.map(|_| ()).unwrap())
        .await;
    for replica in [&idle, &holding, &naming] {
        replica.apply_changes().await.unwrap();
    }

    assert!(held.effective_policy().check_may_connect().is_err());
    assert_eq!(in_memory(0).await, [0, 1, 0]);
    let (again, _) = tokio::join!(idle.find_session(held.id.as_str()), idle.apply_changes());
    assert!(again.unwrap().unwrap().effective_policy().check_may_connect().is_err());
}

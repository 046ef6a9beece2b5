//! A proxy with one session, in this process.

#[path = "../../state/src/tests/fixture.rs"]
mod fixture;
mod time_limits;
mod traffic;

use std::{net::Ipv4Addr, sync::Arc};

use lockkeeper_audit::{Order, RecordSearch, Trail};
use lockkeeper_credentials::{CacheDeps, SecretCache, SecretSources, Taint};
use lockkeeper_dial::Peer;
use lockkeeper_policy::{Kind, OrgId, Record, address::AddressGuard};
use lockkeeper_state::{ReplicaState, Standalone, StateDeps};
use lockkeeper_store::{ChangeKind, Keyring, Location, Store};
use prometheus_client::registry::Registry;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use lockkeeper_policy::Target;
use lockkeeper_state::{
    Session,
    approvals::{Asker, Asking, BodyPieces, HeldRequest, Question, RequestApproval},
};

use crate::{
    LocalHandler, Proxy, ProxyCredentials, ProxyOptions, client_stream::Activity,
    connection::ClientConnection, flow::RequestSummary,
};

struct TestProxy {
    proxy: Arc<Proxy>,
    org: OrgId,
    _folder: tempfile::TempDir,
}

struct NobodyToAsk;

impl Asker for NobodyToAsk {
    fn ask_about_host<'a>(&'a self, _: &'a Arc<Session>, target: &'a Target) -> Asking<'a, Question> {
        panic!("asked about {target}")
    }

    fn ask_about_request<'a>(
        &'a self,
        _: &'a Arc<Session>,
        request: HeldRequest,
        _: &'a mut dyn BodyPieces,
    ) -> Asking<'a, (Question, Box<dyn RequestApproval>)> {
        panic!("asked about {}", request.uri)
    }
}

impl TestProxy {
    async fn new(policy: Value, handlers: Vec<Arc<dyn LocalHandler>>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(Location::Sqlite(folder.path())).await.unwrap());
        let keyring = Arc::new(Keyring::new(&Keyring::generate_master_key()).unwrap());
        store.adopt(&keyring).await.unwrap();
        let org = fixture::org_row();
        let id = org.id.clone();
        let mut change = store.change(&id).await.unwrap();
        change.insert_org(&org).await.unwrap();
        let record = Record::new(org.created_at, Kind::OrgCreated);
        change.commit(ChangeKind::Org, record).await.unwrap();

        let authority = fixture::authority_row(&keyring, &id);
        let session = fixture::session_row(&id, &authority);
        let policy = serde_json::from_value(policy).unwrap();
        let loopback = serde_json::from_value(json!({"host": "127.0.0.1", "ranges": ["127.0.0.1"]})).unwrap();
        let guard = AddressGuard { private_hosts: vec![loopback], ..AddressGuard::default() };
        let state_deps = fixture::state_deps(&store, &keyring, guard);
        let sources = SecretSources::new(Default::default(), &state_deps.dialer);
        let replica = ReplicaState::standalone(
            state_deps,
            Standalone { org, authority, policy, secrets: Vec::new(), session },
        );
        let options = ProxyOptions {
            balancers: Vec::new(),
            tls: None,
            head_timeout: "10s".parse().unwrap(),
            keep_alive: "60s".parse().unwrap(),
            pre_auth: 8,
            pipes: 0,
            stub_range: Default::default(),
        };
        let mut registry = Registry::default();
        let trail = Trail::new(store.clone(), &mut registry);
        let taint = Arc::new(Taint { store: store.clone(), replica: replica.clone(), trail: trail.clone() });
        let secrets = SecretCache::new(CacheDeps {
            store,
            keyring,
            replica: replica.clone(),
            trail: trail.clone(),
            sources,
        });
        let credentials = ProxyCredentials { secrets, connections: None, taint };
        let proxy =
            Proxy::new(replica, trail, credentials, handlers, Arc::new(NobodyToAsk), options, &mut registry);
        Self { proxy, org: id, _folder: folder }
    }

    /// An authenticated connection that has no socket.
    async fn connection(&self) -> Arc<ClientConnection> {
        let peer = Peer { ip: Ipv4Addr::LOCALHOST.into(), accepted: Instant::now() };
        self.proxy
            .authenticate(peer, None, Activity::new(), || RequestSummary::unreadable(None))
            .await
            .unwrap()
    }

    /// The records of traffic, oldest first.
    async fn records(&self) -> Vec<Map<String, Value>> {
        self.proxy.trail.flush().await.unwrap();
        let search = RecordSearch { order: Order::Oldest, limit: 100, ..RecordSearch::default() };
        let mut records = self.proxy.trail.search(&self.org, &search).await.unwrap().records;
        records.retain(|record| record.contains_key("session"));
        records
    }
}

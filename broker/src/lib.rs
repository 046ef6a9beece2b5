//! Calls tools with credentials that no worker, model or sandbox sees.
//!
//! `calls/job.rs` lists the phases of one call. `tools` checks the arguments, and `providers` turns them into a `plan`
//! of requests. If the call needs approval, `approvals` shows its card to the person. The plan is then sent with a
//! token from the actor's own connection (`connections`). A call to an organisation's MCP server takes the same path,
//! and `mcp` sends it.

mod approvals;
mod calls;
mod connections;
mod connector_test;
mod direct;
mod failure;
mod files;
mod held;
mod mcp;
mod org_cache;
mod plan;
mod providers;
mod send_state;
mod tools;

use std::sync::Arc;

use lockkeeper_audit::{Trail, now};
use lockkeeper_credentials::Taint;
use lockkeeper_policy::HumanDuration;
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Keyring, Store};
use prometheus_client::registry::Registry;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[cfg(feature = "fuzzing")]
pub use self::mcp::fuzzing;
pub use approvals::Approvals;
pub use approvals::card::{Card, FieldKind, visible};
pub use calls::{
    Approval, Approver, CallError, CallView, Check, Choice, DedupKey, KnownTool, NewCall, ToolView,
    WaitResult,
};
pub use calls::{Calls, reaper::CallReaper, resolve::ToolResolver, view::CallStore};
pub use connections::{AgentIdentity, AuthCompleted, Begun, Connectors, Headers, SandboxTokens};
pub use direct::{DirectBody, DirectRead, DirectReads};
pub use failure::CallFailure;
pub use files::{FileInfo, FileReader, FileWriter, Files};
pub use held::HeldTraffic;
#[cfg(feature = "fuzzing")]
pub use held::pack::leading_objects;
pub use mcp::{
    Catalogue, DefinitionView, NOTICE, Refreshed, ReviewError, ReviewState, ToolProgress, ToolReview,
    ToolReviews, wire,
};
pub use providers::Providers;
pub use providers::json::without_nulls;
pub use tools::untrusted;

use self::{calls::CallMetrics, org_cache::OrgCaches};

/// The broker's parts. Each part holds only what it needs, and none holds the `Broker`.
pub struct Broker {
    pub providers: Arc<Providers>,
    pub files: Arc<Files>,
    pub connectors: Arc<Connectors>,
    pub resolver: Arc<ToolResolver>,
    pub call_store: Arc<CallStore>,
    pub calls: Arc<Calls>,
    pub approvals: Arc<Approvals>,
    pub held: Arc<HeldTraffic>,
    pub reaper: Arc<CallReaper>,
    pub direct_reads: Arc<DirectReads>,
    pub taint: Arc<Taint>,
    org_caches: Arc<OrgCaches>,
    /// The tasks that must not stop when their caller disconnects, such as calls and token refreshes.
    tasks: TaskTracker,
    /// The tasks that maintain sessions with MCP servers, and end those sessions once `closing` is cancelled.
    mcp_tasks: TaskTracker,
    closing: CancellationToken,
}

impl Broker {
    pub fn new(
        store: Arc<Store>,
        keyring: Arc<Keyring>,
        replica: Arc<ReplicaState>,
        trail: Arc<Trail>,
        providers: Providers,
        registry: &mut Registry,
    ) -> Arc<Self> {
        let providers = Arc::new(providers);
        let org_caches = Arc::new(OrgCaches::new());
        let tasks = TaskTracker::new();
        let mcp_tasks = TaskTracker::new();
        let closing = CancellationToken::new();
        let metrics = Arc::new(CallMetrics::new(registry));

        let files = Arc::new(Files {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            tasks: tasks.clone(),
        });
        let taint = Arc::new(Taint { store: store.clone(), replica: replica.clone(), trail: trail.clone() });
        let connectors = Arc::new(Connectors {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            providers: providers.clone(),
            org_caches: org_caches.clone(),
            tasks: tasks.clone(),
            mcp_tasks: mcp_tasks.clone(),
            closing: closing.clone(),
            metrics: metrics.clone(),
            files: files.clone(),
        });
        let resolver = Arc::new(ToolResolver {
            replica: replica.clone(),
            providers: providers.clone(),
            connectors: connectors.clone(),
        });
        let call_store = Arc::new(CallStore {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            providers: providers.clone(),
            org_caches: org_caches.clone(),
            metrics: metrics.clone(),
        });
        let calls = Arc::new(Calls {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            org_caches: org_caches.clone(),
            tasks: tasks.clone(),
            metrics: metrics.clone(),
            taint: taint.clone(),
            connectors: connectors.clone(),
            resolver: resolver.clone(),
            call_store: call_store.clone(),
        });
        let held = Arc::new(HeldTraffic {
            call_store: call_store.clone(),
            files: files.clone(),
            tasks: tasks.clone(),
            runtime: tokio::runtime::Handle::current(),
        });
        let approvals = Arc::new(Approvals {
            held: held.clone(),
            store: store.clone(),
            replica: replica.clone(),
            tasks: tasks.clone(),
            files: files.clone(),
            call_store: call_store.clone(),
            calls: calls.clone(),
        });
        let reaper = Arc::new(CallReaper {
            store: store.clone(),
            replica: replica.clone(),
            metrics: metrics.clone(),
            call_store: call_store.clone(),
        });
        let direct_reads = Arc::new(DirectReads {
            providers: providers.clone(),
            taint: taint.clone(),
            connectors: connectors.clone(),
            resolver: resolver.clone(),
        });
        Arc::new(Self {
            providers,
            files,
            connectors,
            resolver,
            call_store,
            calls,
            approvals,
            held,
            reaper,
            direct_reads,
            taint,
            org_caches,
            tasks,
            mcp_tasks,
            closing,
        })
    }

    /// Drops the cached tokens, results and other state that organisations no longer use.
    pub fn tidy(&self) {
        self.org_caches.tidy();
    }

    /// Waits up to `grace` for running calls to finish, and then closes the sessions with MCP servers. The leader's
    /// reaper ends any stored call that did not finish.
    pub async fn drain(&self, grace: HumanDuration) {
        self.tasks.close();
        tokio::time::timeout(grace.duration(), self.tasks.wait()).await.ok();
        self.closing.cancel();
        self.mcp_tasks.close();
        self.mcp_tasks.wait().await;
    }
}

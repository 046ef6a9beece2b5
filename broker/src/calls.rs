//! Handles a worker's tool calls, from the request to the reply.
//!
//! A plain read (a read that needs no approval) gets no row in the database, unless it has an idempotency key or runs
//! for long. Its audit record is committed, and its reply is kept in memory for a while. Any other call gets a row, and
//! each change of that row's status is committed together with an audit record.

mod alias;
mod callback;
mod idempotency;
mod inventory;
pub(crate) mod job;
mod lease;
mod listing;
mod mcp_call;
mod outcome;
pub(crate) mod reaper;
pub(crate) mod record;
pub(crate) mod resolve;
mod stage;
pub(crate) mod view;

use std::{sync::Arc, time::Duration};

use lockkeeper_audit::Trail;
use lockkeeper_policy::{CallStatus, is_alias, listed_name};
use lockkeeper_state::{ReplicaState, Session};
use lockkeeper_store::{Keyring, Store, StoreError};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use utoipa::ToSchema;

pub use self::{
    inventory::KnownTool,
    listing::ToolView,
    mcp_call::{DedupKey, WaitResult},
    view::CallView,
};
pub use crate::{
    approvals::{Approval, Approver, Choice},
    connector_test::Check,
};
pub(crate) use job::Claim;
pub(crate) use lease::{CallLease, LEASE, RENEW_EVERY};
pub(crate) use record::CallMetrics;
pub(crate) use resolve::{ResolvedTool, own_connection};

use self::{idempotency::IdempotencyKey, job::Job, outcome::CallResult};
use crate::{CallFailure, CallStore, Connectors, Taint, ToolResolver, org_cache::OrgCaches};

/// How long a request waits for a running call before it replies that the call is still running.
pub(crate) const FIRST_WAIT: Duration = Duration::from_secs(15);

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCall {
    /// `CONNECTOR_TOOL`, as `/v1/tools` lists it.
    pub tool: String,
    #[serde(default)]
    #[schema(value_type = Object, required = false)]
    pub arguments: Value,
}

/// The reason why a request about a call was not carried out. Only `Refused` can occur after the call was sent, and it
/// then means that the outcome could not be read.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("there is no such call")]
    NotFound,
    #[error("this Idempotency-Key was used for a call with another tool or other arguments")]
    KeyReused,
    #[error("this requestState is not one that was given for this request")]
    BadState,
    #[error("this is not the digest of the card; read the card again")]
    StaleDigest,
    #[error("access is chosen only on a card about a host; leave it out")]
    NotAboutHost,
    #[error("the call is no longer waiting for approval: it is {0}")]
    NotPending(CallStatus),
    #[error(transparent)]
    Refused(#[from] CallFailure),
}

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        Self::Refused(error.into())
    }
}

/// Starts workers' calls. Each call runs as a `Job`.
pub struct Calls {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) org_caches: Arc<OrgCaches>,
    pub(crate) tasks: TaskTracker,
    pub(crate) metrics: Arc<CallMetrics>,
    pub(crate) taint: Arc<Taint>,
    pub(crate) connectors: Arc<Connectors>,
    pub(crate) resolver: Arc<ToolResolver>,
    pub(crate) call_store: Arc<CallStore>,
}

impl Calls {
    /// Starts a call, and waits up to `FIRST_WAIT` for it to end or to need approval. If the session has used `key`
    /// before, this returns the earlier call and starts nothing.
    pub async fn call(
        self: &Arc<Self>,
        session: &Arc<Session>,
        new: NewCall,
        key: Option<&[u8]>,
    ) -> Result<CallView, CallError> {
        let new = self.resolver.normalised(session, new).await;
        let key = key.map(|key| IdempotencyKey::new(key, &new));
        if let Some(earlier) = self.call_store.call_with_key(session, key).await? {
            return Ok(earlier);
        }
        let job = Job::new(self, session, &new.tool, key)?;
        let running = self.call_store.view_of(&job.row, None);
        // The job runs on its own task, so that a worker that disconnects cannot stop it halfway.
        match timeout(FIRST_WAIT, self.tasks.spawn(Box::pin(job.start(new.arguments)))).await {
            Ok(Ok(Some(view))) => Ok(view),
            Ok(Ok(None)) => self.call_store.rival_with_key(session, key).await,
            // If the job's task has died, the reaper ends the call when its lease lapses, as after a replica's death.
            Ok(Err(_)) | Err(_) => Ok(running),
        }
    }
}

impl NewCall {
    /// Returns a text that is equal for equal calls, whatever the order of the arguments' keys.
    fn canonical(&self) -> String {
        let mut sorted = self.arguments.clone();
        sorted.sort_all_objects();
        // Use the alias, which stays the same even when the connector is gone and the alias cannot be resolved.
        let tool = if is_alias(&self.tool) { self.tool.as_str().into() } else { listed_name(&self.tool) };
        format!("[{},{sorted}]", Value::from(tool))
    }
}

//! Runs the background jobs. The replicas share the signing and watching, and the leader does the rest.

mod audit;
mod expiry;

use std::sync::Arc;

use lockkeeper_audit::{Trail, TrailSigner};
use lockkeeper_credentials::SecretCache;
use lockkeeper_policy::HumanDuration;
use lockkeeper_state::ReplicaState;
use lockkeeper_store::Store;

use crate::{AuditQueries, Sessions};

/// Runs this replica's share of the background jobs.
pub struct Jobs {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) signer: Arc<TrailSigner>,
    pub(crate) retention: HumanDuration,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) secret_cache: Arc<SecretCache>,
    pub(crate) audit: Arc<AuditQueries>,
}

//! Seals a prepared call, so that what is sent is exactly what was decided on.

use lockkeeper_policy::{ApprovalKind, ConnectionId, HostAnswer, Recipient};
use lockkeeper_store::{CallRow, Keyring, SealContext, Sealed, random_id, sha256_hex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CallFailure, CallStore, Card, calls::CallError, held::FrozenRequest, plan::Plan};

/// Everything that a decision on a call covers. The call's digest is the SHA-256 of exactly the JSON that is sealed and
/// stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Frozen {
    /// A random value that keeps a reader of the trail from testing guesses at the content against the digest.
    salt: String,
    pub tool: String,
    pub connection: Option<ConnectionId>,
    pub recipients: Vec<Recipient>,
    pub card: Card,
    pub work: Work,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    /// The arguments of a tool that only reads.
    Read(Value),
    Plan(Box<Plan>),
    /// The arguments for an MCP server's tool, and the digest of the tool's definition when the call was prepared.
    Remote {
        arguments: Value,
        definition: String,
    },
    /// A callback's arguments.
    Callback(Value),
    /// A sandbox's request.
    Request(Box<FrozenRequest>),
    /// A host that a sandbox wants to reach, with no access chosen yet.
    Host(HostAnswer),
}

impl Work {
    pub fn kind(&self) -> ApprovalKind {
        match self {
            Self::Read(_) | Self::Plan(_) | Self::Remote { .. } | Self::Callback(_) => ApprovalKind::Call,
            Self::Request(_) => ApprovalKind::Request,
            Self::Host(_) => ApprovalKind::Host,
        }
    }
}

impl Frozen {
    pub fn new(row: &CallRow, card: Card, work: Work) -> Self {
        let facts = &row.progress.facts;
        Self {
            salt: random_id(row.id.as_str()),
            tool: facts.tool.clone(),
            connection: row.connection.clone(),
            recipients: facts.recipients.clone(),
            card,
            work,
        }
    }

    /// Returns the sealed call and its digest.
    pub fn seal(&self, keyring: &Keyring, row: &CallRow) -> Result<(Sealed, String), CallFailure> {
        let bytes = serde_json::to_vec(self).map_err(lockkeeper_store::StoreError::from)?;
        Ok((keyring.seal_bytes(&bytes, &row.org, seal_context(row))?, sha256_hex(&bytes)))
    }
}

impl CallStore {
    /// Opens the row's sealed call, and returns it with its digest.
    pub(crate) async fn thaw(&self, row: &CallRow) -> Result<(Frozen, String), CallError> {
        let sealed =
            self.store.of(&row.org).await?.call_content(&row.id).await?.frozen.ok_or(CallError::NotFound)?;
        let bytes =
            self.keyring.open_bytes(&sealed, &row.org, seal_context(row)).map_err(CallFailure::from)?;
        let frozen = serde_json::from_slice(&bytes)
            .map_err(|_| CallFailure::from(lockkeeper_store::KeyringError::Damaged))?;
        Ok((frozen, sha256_hex(&bytes)))
    }
}

fn seal_context(row: &CallRow) -> SealContext<'_> {
    SealContext::Frozen { call: row.id.as_str(), session: row.session.as_str() }
}

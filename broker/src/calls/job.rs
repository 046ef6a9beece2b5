//! Runs one call through its phases, in this order.
//!
//! | Phase | Where the work is done |
//! |---|---|
//! | 1. Accept: find the tool and the credential, check the arguments, count the call | `job/accept.rs` |
//! | 2. Prepare a plan and its card. A read that needs no approval runs here | `job/builtin.rs`, `job/mcp.rs` |
//! | 3. Decide by the tool rules | `job/authorize.rs` |
//! | 4. Ask the person, if the rules say so | `job/transitions.rs`, then `approvals.rs` |
//! | 5. Claim the sole right to send | `job/transitions.rs` |
//! | 6. Send | `plan/send.rs`, `mcp/call.rs`, `callback.rs` |
//! | 7. Record the outcome | `job/finish.rs` |
//!
//! A job that asks the person ends at phase 4. The approval starts another job at phase 5, on any replica.

mod accept;
mod authorize;
mod builtin;
mod finish;
mod mcp;
mod transitions;

use std::sync::{Arc, atomic::AtomicBool};

use lockkeeper_audit::RecordPermit;
use lockkeeper_credentials::PrivateSource;
use lockkeeper_policy::{Action, CallCode, CallFacts, CallId, CallStatus};
use lockkeeper_state::{CallPermit, Session};
use lockkeeper_store::{CallContent, CallProgress, CallRow, Change, random_id};
use parking_lot::Mutex;
use serde_json::{Value, value::RawValue};

pub(crate) use self::transitions::Claim;
use super::{
    CallLease, CallResult, CallView, IdempotencyKey, ResolvedTool, callback::CallbackTool, mcp_call::Waiter,
};
use crate::{
    Calls, Card,
    approvals::frozen::{Frozen, Work},
    connections::ProviderAccount,
    failure::{CallFailure, Result},
    mcp::{Server, ServerPermit},
    now,
    send_state::SendState,
    tools::{Op, Tool},
};

pub(crate) struct Job {
    calls: Arc<Calls>,
    session: Arc<Session>,
    pub row: CallRow,
    lease: Arc<CallLease>,
    /// The handles of the files that were made for this call alone. They are deleted when the call ends.
    own_files: Mutex<Vec<String>>,
    /// `None` until the call has been admitted, and again if the session's limits refuse it. A call that ends without
    /// an admission is recorded as refused.
    admission: Option<Admission>,
    /// The MCP client that waits for the call. A call that did not come over MCP keeps the default.
    pub waiter: Waiter,
    /// Whether the call was decided on before its session was marked private. If so, its arguments cannot hold private
    /// data.
    is_before_mark: bool,
    at_server: AtServer,
}

/// A call's permit to run, and the space reserved for its audit record.
struct Admission {
    _permit: CallPermit,
    record: RecordPermit,
}

/// The extra state of a call to an MCP server's tool.
#[derive(Default)]
struct AtServer {
    turn: Option<ServerPermit>,
    is_changed: bool,
    has_echoed: AtomicBool,
}

/// A call that has passed its first checks, with what is needed to run its tool.
#[expect(clippy::large_enum_variant, reason = "there is one, for a moment, in a future that is boxed")]
enum Accepted {
    Builtin(&'static Tool, ProviderAccount, Op),
    Mcp(Server),
    Callback(CallbackTool),
}

enum Prepared {
    /// The result of a read that needed no approval, and so has already run.
    Read(Box<RawValue>),
    Proposed(Box<(Card, Work)>),
}

enum JobOutcome {
    Done(Box<RawValue>),
    WaitsForPerson,
}

impl Job {
    pub fn new(
        calls: &Arc<Calls>,
        session: &Arc<Session>,
        tool: &str,
        key: Option<IdempotencyKey>,
    ) -> Result<Self> {
        let key = key.map(|key| key.seal(&calls.keyring, session)).transpose()?;
        let id: CallId = random_id(CallId::PREFIX);
        let tool = tool.chars().take(128).collect();
        let facts = CallFacts {
            call: id.clone(),
            tool,
            effect: None,
            outcome: CallStatus::Running,
            recipients: Vec::new(),
            attachments: Vec::new(),
            digest: None,
            approved_by: None,
        };
        let progress = CallProgress::new(facts);
        let org = session.org.id.clone();
        let owner = session.id.clone();
        let row = CallRow {
            id,
            org,
            session: owner,
            person: None,
            connection: None,
            key,
            progress,
            created_at: now(),
            due_at: None,
        };
        Ok(Self::of_row(calls.clone(), session.clone(), row))
    }

    pub fn of_row(calls: Arc<Calls>, session: Arc<Session>, row: CallRow) -> Self {
        let lease = CallLease::new(calls.store.clone(), row.clone());
        Self {
            calls,
            session,
            row,
            lease,
            own_files: Mutex::default(),
            admission: None,
            waiter: Waiter::default(),
            is_before_mark: false,
            at_server: AtServer::default(),
        }
    }

    /// Runs a new call until it ends or waits for approval. Returns `None` if another call has the same idempotency
    /// key, or if this call repeats an earlier call.
    pub async fn start(mut self, arguments: Value) -> Option<CallView> {
        let accepted = match self.accept(&arguments).await {
            Ok(Some(accepted)) => accepted,
            Ok(None) => return None,
            Err(failure) => return Some(self.finish(Err(failure)).await),
        };
        let lease = self.lease.clone();
        let work = async {
            let outcome = match self.prepare(accepted, arguments).await {
                Ok(Prepared::Read(result)) => Ok(JobOutcome::Done(result)),
                Ok(Prepared::Proposed(proposal)) => Box::pin(self.ask_or_send(*proposal)).await,
                Err(failure) => Err(failure),
            };
            let result = match outcome {
                Ok(JobOutcome::WaitsForPerson) => return self.calls.call_store.view_of(&self.row, None),
                Ok(JobOutcome::Done(result)) => Ok(result),
                Err(failure) => Err(failure),
            };
            self.finish(result).await
        };
        tokio::select! { view = work => Some(view), never = lease.hold() => match never {} }
    }

    /// Sends a call that its person has approved. `change` is the open transaction in which the call was found still
    /// waiting. If this returns an error, the call goes on waiting, so that the person can fix the cause and answer
    /// again.
    pub async fn send_approved(mut self, change: Change, work: Work) -> Result<CallView> {
        use CallCode::{AuditUnavailable, RateLimited, Reconnect, Unavailable};
        let resolved = match self.admit().and_then(|()| self.recheck()) {
            Ok(resolved) => resolved,
            Err(
                failure @ CallFailure {
                    code: Reconnect | RateLimited | AuditUnavailable | Unavailable, ..
                },
            ) => {
                return Err(failure);
            }
            Err(failure) => {
                let by = self.row.progress.facts.approved_by.clone();
                return self.calls.call_store.end_call(change, self.row, failure, by.as_ref()).await;
            }
        };
        let claim = self.claim(change).await?;
        let lease = self.lease.clone();
        let work = async {
            let result = self.perform(claim, resolved, work).await;
            self.finish(result).await
        };
        tokio::select! { view = work => Ok(view), never = lease.hold() => match never {} }
    }

    async fn prepare(&mut self, accepted: Accepted, arguments: Value) -> Result<Prepared> {
        match accepted {
            Accepted::Builtin(tool, account, op) => self.prepare_builtin(tool, account, op, arguments).await,
            Accepted::Mcp(server) => Box::pin(self.prepare_mcp(server, arguments)).await,
            Accepted::Callback(callback) => {
                self.row.progress.facts.recipients = vec![callback.recipient()];
                Ok(Prepared::Proposed(Box::new((callback.card(&arguments), Work::Callback(arguments)))))
            }
        }
    }

    async fn ask_or_send(&mut self, (card, work): (Card, Work)) -> Result<JobOutcome> {
        // The decision must reflect every change that any replica has committed so far.
        self.calls.replica.apply_changes().await?;
        let action = self.decide(card.effect)?;
        let expires_at = now() + self.session.org.call_times().approve_within.duration();
        let frozen = Frozen::new(&self.row, Card { expires_at, ..card }, work);
        let (sealed, digest) = frozen.seal(&self.calls.keyring, &self.row)?;
        self.row.progress.facts.digest = Some(digest);
        if action == Action::Ask {
            self.ask(&frozen, CallContent { frozen: Some(sealed), ending: None }).await?;
            return Ok(JobOutcome::WaitsForPerson);
        }
        let resolved = self.recheck()?;
        let change = self.begin_transition().await?;
        let claim = self.claim(change).await?;
        self.perform(claim, resolved, frozen.work).await.map(JobOutcome::Done)
    }

    async fn perform(&mut self, claim: Claim, resolved: ResolvedTool, work: Work) -> CallResult {
        let calls = self.calls.clone();
        let org = self.session.org.clone();
        let ctx = |connector| calls.connectors.ctx(&org, connector);
        match (resolved, work) {
            (ResolvedTool::Mcp(connector, connection), Work::Remote { arguments, definition }) => {
                Box::pin(self.perform_mcp(claim, ctx(connector).server(connection)?, &arguments, &definition))
                    .await
            }
            (ResolvedTool::Builtin(connector, tool, connection), Work::Read(arguments)) => {
                match tool.check(&arguments)? {
                    Op::Read(read) => {
                        self.read(tool, ctx(connector).app()?.for_connection(connection), &read).await
                    }
                    Op::Write(_) => Err(CallFailure::tool_changed()),
                }
            }
            (ResolvedTool::Builtin(connector, tool, connection), Work::Plan(plan)) => {
                self.send_plan(claim, tool, ctx(connector).app()?.for_connection(connection), &plan).await
            }
            (ResolvedTool::Callback(callback), Work::Callback(arguments)) => {
                self.send_state().confirm().await?;
                Box::pin(callback.send(
                    claim,
                    &calls.store,
                    &calls.keyring,
                    &self.session,
                    &self.row.id,
                    &arguments,
                ))
                .await
            }
            _ => Err(CallFailure::tool_changed()),
        }
    }

    async fn mark_private(&self) -> Result<()> {
        let connector = self.row.progress.connector.clone().unwrap_or_default();
        Ok(self.calls.taint.mark_private(&self.session, PrivateSource::Connector(connector)).await?)
    }

    fn send_state(&self) -> SendState {
        SendState::new(
            self.session.effective_policy().limits().call_duration.duration(),
            Some(self.lease.clone()),
        )
    }
}

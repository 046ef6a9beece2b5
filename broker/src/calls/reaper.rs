//! Ends overdue and withdrawn calls, and deletes expired call content and files. It is safe for several replicas to do
//! this at once.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_audit::SteadyClock;
use lockkeeper_policy::{Author, CallCode, Effect, Kind, Record};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{CallRow, Change, ChangeKind, PendingCalls, Store};

use super::{mcp_call::REPEATS_FOR, record::record};
use crate::{
    CallStore,
    calls::{CallMetrics, stage::CallStage},
    failure::{CallFailure, Result},
};

/// Ends the calls that have expired, were interrupted or have been withdrawn.
pub struct CallReaper {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) metrics: Arc<CallMetrics>,
    pub(crate) call_store: Arc<CallStore>,
}

impl CallReaper {
    /// Handles the calls and files that are due, twice a second while this replica is the leader. Never returns.
    pub async fn run_reaper(&self) {
        let mut clock = SteadyClock::default();
        loop {
            let now = clock.now();
            if self.replica.membership.leads() {
                // Any failure has already been logged where it arose.
                self.settle_due(now).await.ok();
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Denies the pending calls that `which` selects, inside the change that ends their session, removes their
    /// connection or changes their connector.
    pub async fn withdraw(&self, change: &mut Change, which: PendingCalls<'_>, by: &Author) -> Result<()> {
        let failure = match which {
            PendingCalls::InSession(_) => {
                CallFailure::new(CallCode::SessionInactive, "the session ended before this was approved")
            }
            PendingCalls::OnConnection(_) => CallFailure::new(
                CallCode::ConnectorChanged,
                "the account was disconnected before this was approved",
            ),
            PendingCalls::OnConnector(_) => CallFailure::new(
                CallCode::ConnectorChanged,
                "the connector was changed before this was approved",
            ),
        };
        for row in change.waiting_calls(which).await? {
            let Some(session) = change.session(row.session.as_str()).await? else { continue };
            let row = self.call_store.put_ending(change, row, &Err(failure.clone())).await?;
            let record = Record { by: Some(by), ..record(Kind::Call, &row, &session.spec, Some(&failure)) };
            change.also(&row.org, ChangeKind::Calls(row.session.clone()), record);
            self.metrics.count(&row);
        }
        Ok(())
    }

    async fn settle_due(&self, now: Timestamp) -> Result<()> {
        let due = self.store.due_calls(now).await?;
        let mut ended = HashMap::<_, Vec<_>>::new();
        let mut outcome = Ok(());
        for row in &due {
            if row.progress.facts.outcome.is_final() {
                ended.entry(&row.org).or_default().push(&row.id);
                continue;
            }
            // Go on after a failure, so that a call whose rows cannot be read does not hold up the others.
            outcome = outcome.and(self.end_overdue(row, now).await);
        }
        for (org, ids) in ended {
            self.store.erase_calls(org, &ids, now).await?;
        }
        for (org, handle) in self.store.expired_files(now).await? {
            self.store.delete_expired_file(&org, &handle, now).await?;
        }
        outcome
    }

    async fn end_overdue(&self, seen: &CallRow, now: Timestamp) -> Result<()> {
        let mut change = self.store.change(&seen.org).await?;
        let Some(row) = change.overdue_call(&seen.id, now).await? else { return Ok(()) };
        let failure = match CallStage::of(&row) {
            CallStage::AwaitingApproval => CallFailure::expired(),
            CallStage::Approved if row.progress.held.is_some() => CallFailure::new(
                CallCode::ApprovalExpired,
                "it was approved, but the sandbox did not send it again in time; nothing was sent",
            ),
            CallStage::Claimed { .. } if row.progress.facts.effect != Some(Effect::Read) => {
                change.attach_prepared_repeats(&row.id, now + REPEATS_FOR).await?;
                CallFailure::unknown("the replica that was sending this stopped")
            }
            CallStage::Preparing | CallStage::Approved | CallStage::Claimed { .. } => {
                CallFailure::interrupted()
            }
            CallStage::Ended { .. } => return Ok(()),
        };
        self.call_store.end_call(change, row, failure, Some(&Author::Janitor)).await.map(drop)
    }
}

//! Stores a call's transitions: to waiting for approval, and to being claimed for sending.

use std::time::Instant;

use jiff::Timestamp;
use lockkeeper_policy::{CallCode, CallStatus, Kind};
use lockkeeper_store::{CallContent, CallRow, Change, PendingCalls};

use super::Job;
use crate::{
    approvals::{frozen::Frozen, too_many_approvals},
    calls::{LEASE, record::record},
    failure::{CallFailure, Result},
    files, now,
};

/// Proof of the sole right to send a call. A `Claim` exists only after the call has been committed as `running` and
/// claimed, and it cannot be cloned.
#[must_use]
pub(crate) struct Claim(());

impl Job {
    /// Claims the call, which is the only way to get a [`Claim`]. The claim and its audit record are on disk before
    /// anything is sent.
    pub(super) async fn claim(&mut self, change: Change) -> Result<Claim> {
        let mut row = CallRow { due_at: Some(now() + LEASE), ..self.row.clone() };
        row.progress.is_claimed = true;
        row.progress.facts.outcome = CallStatus::Running;
        self.commit(change, row, Kind::CallSending, &CallContent::default(), None).await.map(|()| Claim(()))
    }

    pub(super) async fn ask(&mut self, frozen: &Frozen, content: CallContent) -> Result<()> {
        let mut row = CallRow {
            person: Some(self.person()?),
            due_at: Some(frozen.card.expires_at),
            ..self.row.clone()
        };
        row.progress.facts.outcome = CallStatus::PendingApproval;
        row.progress.own_files = self.own_files.lock().clone();
        let mut change = self.begin_transition().await?;
        let limit = self.session.effective_policy().limits().approvals;
        if change.waiting_calls(PendingCalls::InSession(&row.session)).await?.len() >= limit as usize {
            return Err(too_many_approvals(limit));
        }
        let sent_by =
            frozen.card.expires_at + self.session.effective_policy().limits().call_duration.duration();
        for file in &frozen.card.attachments {
            change.keep_file(&file.handle, sent_by).await?.then_some(()).ok_or_else(files::gone)?;
        }
        let repeats_until = sent_by + self.session.org.call_times().retention.duration();
        self.commit(change, row, Kind::CallAsked, &content, Some(repeats_until)).await
    }

    /// Begins a change, and checks in it that the call is still running, that its session has not ended, that it
    /// repeats no other call, and that its credential still exists.
    pub(super) async fn begin_transition(&self) -> Result<Change> {
        let mut change = self.calls.store.change(&self.row.org).await?;
        if change
            .call(self.row.id.as_str())
            .await?
            .is_some_and(|row| row.progress.facts.outcome != CallStatus::Running)
        {
            return Err(CallFailure::interrupted());
        }
        let session = change.session(self.row.session.as_str()).await?;
        if session.is_none_or(|session| session.ended_at.is_some()) {
            return Err(CallFailure::session_ended());
        }
        // Two identical requests that arrive together can both pass the check in `accept`.
        if let Some(fingerprint) = &self.waiter.fingerprint
            && change.repeated_call(&self.row.session, fingerprint, now()).await?.is_some()
        {
            return Err(CallFailure::new(
                CallCode::Repeated,
                "this repeats an earlier call, which stands for it",
            ));
        }
        if self.credential_exists(&mut change).await? {
            Ok(change)
        } else {
            Err(CallFailure::new(CallCode::NotConnected, "the connection has been removed"))
        }
    }

    /// Returns whether the call's credential still exists. The row's `connection` is the id of a connection, of a
    /// connector with a shared credential, or of a webhook.
    async fn credential_exists(&self, change: &mut Change) -> Result<bool> {
        let Some(own) = &self.row.connection else { return Ok(false) };
        Ok(change.connections_of(&self.session.spec().actor).await?.iter().any(|row| row.id == *own)
            || change.connector_by_id(&own.to_string().into()).await?.is_some()
            || change.webhooks().await?.iter().any(|webhook| webhook.id == own.as_str()))
    }

    /// Commits `row` with an audit record of `kind`, and then makes it this job's row.
    async fn commit(
        &mut self,
        mut change: Change,
        row: CallRow,
        kind: Kind,
        content: &CallContent,
        repeats_until: Option<Timestamp>,
    ) -> Result<()> {
        let quota = self.session.effective_policy().quotas().stored_data();
        let began = Instant::now();
        if change.put_call(&row, content).await? > quota.0 && content.frozen.is_some() {
            return Err(files::over_quota(quota));
        }
        // Store the fingerprint even if `repeats_until` is `None`. If this replica stops, the reaper sets the time, so
        // that a request which the client resends finds this call.
        if let Some(fingerprint) = &self.waiter.fingerprint {
            change.attach_repeats(&row.id, fingerprint, repeats_until).await?;
        }
        self.lease.taken(began);
        self.calls
            .call_store
            .commit_call(change, &row, record(kind, &row, &self.session.spec(), None))
            .await?;
        self.row = row;
        Ok(())
    }
}

//! Stores how a call ended.

use lockkeeper_policy::{Author, CallCode, CallStatus, CallTimes, Kind, Record};
use lockkeeper_store::{CallContent, CallRow, Change, ChangeKind, SealContext};
use serde_json::value::RawValue;

use super::{CallView, record::record};
use crate::{
    CallStore,
    failure::{CallFailure, Result},
    now,
};

/// A call's result or failure. It is stored sealed, and is deleted after the retention time.
pub(crate) type CallResult = Result<Box<RawValue>>;

pub(super) fn end(row: &mut CallRow, result: &CallResult) {
    row.progress.code = result.as_ref().err().map(|failure| failure.code);
    row.progress.facts.outcome = row.progress.code.map_or(CallStatus::Done, CallCode::status);
}

impl CallStore {
    /// Ends a call that no job is running, and commits `change` with the call's audit record.
    pub(crate) async fn end_call(
        &self,
        mut change: Change,
        row: CallRow,
        failure: CallFailure,
        by: Option<&Author>,
    ) -> Result<CallView> {
        let session = change.session(row.session.as_str()).await?;
        let session = session
            .ok_or_else(|| CallFailure::new(CallCode::SessionInactive, "the session has been deleted"))?;
        let row = self.put_ending(&mut change, row, &Err(failure.clone())).await?;
        self.commit_call(
            change,
            &row,
            Record { by, ..record(Kind::Call, &row, &session.spec, Some(&failure)) },
        )
        .await?;
        Ok(self.view_of(&row, Some(Err(failure))))
    }

    pub(crate) async fn put_ending(
        &self,
        change: &mut Change,
        mut row: CallRow,
        result: &CallResult,
    ) -> Result<CallRow> {
        let times = self.replica.org(&row.org).map_or_else(CallTimes::default, |org| org.call_times());
        end(&mut row, result);
        row.due_at = Some(now() + times.retention.duration());
        for handle in std::mem::take(&mut row.progress.own_files) {
            change.expire_file(&handle, now()).await?;
        }
        let ending = Some(self.keyring.seal_json(result, &row.org, ending_place(&row))?);
        change.put_call(&row, &CallContent { frozen: None, ending }).await?;
        Ok(row)
    }

    pub(crate) async fn commit_call(&self, change: Change, row: &CallRow, record: Record<'_>) -> Result<()> {
        self.trail.publish(change.commit(ChangeKind::Calls(row.session.clone()), record).await?);
        if let Some(session) = self.replica.session(row.session.as_str()) {
            session.wake();
        }
        if row.progress.facts.outcome.is_final() {
            self.metrics.count(row);
        }
        Ok(())
    }
}

pub(super) fn ending_place(row: &CallRow) -> SealContext<'_> {
    SealContext::Ending { call: row.id.as_str(), session: row.session.as_str() }
}

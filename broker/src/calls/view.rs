//! Reads calls, waits for them, and builds the view of a call that its worker is given.

use std::{sync::Arc, time::Duration};

use lockkeeper_audit::Trail;
use lockkeeper_policy::{CallCode, CallId, CallStatus};
use lockkeeper_state::{ReplicaState, Session};
use lockkeeper_store::{CallRow, Keyring, Store};
use serde::Serialize;
use serde_json::{Value, value::RawValue};
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::outcome::{CallResult, ending_place};
use crate::{
    CallError, CallFailure, Providers, calls::CallMetrics, org_cache::OrgCaches, tools::unmarked, visible,
};

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct CallView {
    pub id: CallId,
    pub status: CallStatus,
    /// Text from outside stands between `<untrusted>` and `</untrusted>`. From an MCP server the result is
    /// `{content, structuredContent, isError}`, and `structuredContent` is the server's word though it is not marked.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<CallCode>,
    /// What happened and what to do, for a model or a person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_url: Option<String>,
    /// The tool is an MCP server's.
    #[serde(skip)]
    pub is_remote: bool,
}

impl CallView {
    /// Returns the first 500 characters of an MCP server's text, if the server's result says that the call failed.
    pub(crate) fn servers_error(&self) -> Option<String> {
        let result: Value =
            serde_json::from_str(self.result.as_ref().filter(|_| self.is_remote)?.get()).ok()?;
        result.get("isError")?.as_bool().filter(|is_error| *is_error)?;
        let parts = result.get("content").and_then(Value::as_array).into_iter().flatten();
        let text =
            Vec::from_iter(parts.filter_map(|part| part.get("text")?.as_str()).map(unmarked)).join(" ");
        let shown: String = text.chars().take(500).collect();
        Some(visible(&shown) + if shown.len() < text.len() { "…" } else { "" })
    }

    /// Returns roughly how many bytes of memory the view takes.
    pub(crate) fn weight(&self) -> usize {
        256 + self.result.as_ref().map_or(0, |result| result.get().len())
            + self.message.as_ref().map_or(0, String::len)
    }
}

/// Reads stored calls, waits for them, and stores how they end.
pub struct CallStore {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) providers: Arc<Providers>,
    pub(crate) org_caches: Arc<OrgCaches>,
    pub(crate) metrics: Arc<CallMetrics>,
}

impl CallStore {
    /// Returns the call's view, after waiting up to `wait` for the call to end or to begin waiting for approval.
    pub async fn call_status(
        &self,
        session: &Session,
        id: &str,
        wait: Duration,
    ) -> Result<CallView, CallError> {
        match self.org_caches.of(&session.org).recall(&session.id, id) {
            Some(view) => Ok(view),
            None => self.watch_call(session, id, wait).await,
        }
    }

    pub(crate) async fn watch_call(
        &self,
        session: &Session,
        id: &str,
        wait: Duration,
    ) -> Result<CallView, CallError> {
        let deadline = Instant::now() + wait;
        let mut first = None;
        loop {
            let changed = session.changed();
            let row = self
                .store
                .of(&session.org.id)
                .await?
                .call(id)
                .await?
                .filter(|row| row.session == session.id)
                .ok_or(CallError::NotFound)?;
            let status = row.progress.facts.outcome;
            let now_waits =
                *first.get_or_insert(status) == CallStatus::Running && status == CallStatus::PendingApproval;
            if status.is_final() || now_waits || timeout_at(deadline, changed).await.is_err() {
                return Ok(self.read_view(&row).await?);
            }
        }
    }

    pub(crate) async fn read_view(&self, row: &CallRow) -> Result<CallView, CallFailure> {
        if !row.progress.facts.outcome.is_final() {
            return Ok(self.view_of(row, None));
        }
        let sealed = self.store.of(&row.org).await?.call_content(&row.id).await?.ending;
        let result =
            sealed.map(|sealed| self.keyring.open_json(&sealed, &row.org, ending_place(row))).transpose()?;
        Ok(self.view_of(row, result))
    }

    pub(crate) fn view_of(&self, row: &CallRow, result: Option<CallResult>) -> CallView {
        let id = row.id.clone();
        let status = row.progress.facts.outcome;
        let code = row.progress.code;
        let view = CallView {
            id,
            status,
            code,
            result: None,
            message: None,
            retry_after: None,
            approval_url: None,
            is_remote: row.progress.server.is_some(),
        };
        match result {
            Some(Ok(result)) => CallView { result: Some(result), ..view },
            Some(Err(failure)) => {
                CallView { message: Some(failure.in_full()), retry_after: failure.retry_after, ..view }
            }
            None if status == CallStatus::PendingApproval => CallView {
                approval_url: Some(self.providers.approval_url.replace("{id}", row.id.as_str())),
                ..view
            },
            None if status.is_final() => CallView {
                message: Some("its result has been deleted, as its retention time has passed".into()),
                ..view
            },
            None => view,
        }
    }
}

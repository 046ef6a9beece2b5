//! Builds a call's audit records, and counts ended calls in the metrics.

use lockkeeper_policy::{AlertKind, CallCode, CallStatus, Decision, Kind, Record, SessionSpec};
use lockkeeper_store::CallRow;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::{CallFailure, now};

pub(crate) struct CallMetrics {
    calls: Family<[(&'static str, &'static str); 3], Counter>,
    pub changed_tools: Counter,
}

impl CallMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let calls = Family::default();
        let changed_tools = Counter::default();
        registry.register("calls", "Tool calls that have ended", calls.clone());
        registry.register(
            "changed_tools",
            "Reviewed MCP tools that have shown a new definition",
            changed_tools.clone(),
        );
        Self { calls, changed_tools }
    }

    pub(super) fn count(&self, row: &CallRow) {
        if row.progress.held.is_some() {
            return;
        }
        let facts = &row.progress.facts;
        let code = row.progress.code.map_or("", CallCode::as_str);
        self.calls
            .get_or_create(&[
                ("effect", facts.effect.map_or("", |effect| effect.as_str())),
                ("status", facts.outcome.as_str()),
                ("code", code),
            ])
            .inc();
    }
}

/// Builds a record of `kind`. A card about a sandbox's traffic has kinds of its own, since it is no tool call.
pub(crate) fn record<'a>(
    kind: Kind,
    row: &'a CallRow,
    spec: &'a SessionSpec,
    failure: Option<&'a CallFailure>,
) -> Record<'a> {
    let progress = &row.progress;
    let server = row.progress.server.as_ref();
    let held = progress.held.as_ref();
    let kind = match kind {
        Kind::CallAsked if held.is_some() => Kind::ApprovalAsked,
        Kind::Call if held.is_some() => Kind::ApprovalEnded,
        kind => kind,
    };
    let time = now();
    Record {
        decision: if progress.facts.outcome == CallStatus::Denied { Decision::Deny } else { Decision::Allow },
        code: progress
            .code
            .map(CallCode::as_str)
            .or(server.filter(|server| server.has_echoed).map(|_| AlertKind::SecretEchoed.as_str())),
        host: server.map(|server| server.host.as_str()).or(held.map(|held| held.host.as_str())),
        port: server.map(|server| server.port).or(held.map(|held| held.port)),
        method: held.and_then(|held| held.method.as_deref()),
        path: held.and_then(|held| held.path.as_deref()),
        content: held.and_then(|held| held.content.as_ref()),
        report_only: server.is_some_and(|server| server.is_waived),
        reason: failure
            .filter(|failure| failure.code != CallCode::InvalidArguments)
            .map(|failure| failure.message.as_str()),
        limit: failure.and_then(|failure| failure.quota).map(|quota| quota.as_str()),
        rule: progress.rule.as_deref(),
        connector: progress.connector.as_deref(),
        call: Some(&progress.facts),
        by: progress.facts.approved_by.as_ref().filter(|_| kind == Kind::CallSending),
        duration_ms: time
            .duration_since(row.created_at)
            .as_millis()
            .try_into()
            .ok()
            .filter(|_| kind == Kind::Call),
        ..Record::new(time, kind).of_session(&row.session, spec)
    }
}

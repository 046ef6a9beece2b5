//! Follows each organisation's trail to add up totals, raise alerts and queue deliveries.
//!
//! A round commits its findings together with its position in the trail, so nothing is counted or sent twice.

mod detect;
mod save;
mod uploads;

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    pin::Pin,
    sync::Arc,
};

use lockkeeper_policy::{Alert, AlertKind, CallCode, Event, Evidence, Kind, OrgId, SessionId};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{
    ChainRow, Dimension, MoreTotals, RefusalCount, RefusedTarget, Result, Store, StoredBatch, WatchedStretch,
    hour_of,
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use serde_json::{Map, Value, json};

use self::{
    detect::{Detector, Finding},
    save::SavedAlert,
};
use crate::{
    Position, WebhookDispatcher, now,
    query::refused,
    stored_record::{StoredRecord, lines, read_on},
};

const BYTES_PER_ROUND: usize = 4 << 20;

/// Reads committed records in rounds. [`AlertEngine::look`] reads a round, and [`AlertEngine::commit`]
/// stores what it found.
pub struct AlertEngine {
    store: Arc<Store>,
    replica: Arc<ReplicaState>,
    webhooks: Arc<WebhookDispatcher>,
    /// Each organisation's detector, with the last batch that the detector has seen.
    detectors: HashMap<OrgId, (i64, Detector)>,
    raised: Family<[(&'static str, &'static str); 2], Counter>,
}

/// The findings of one round, which are yet to be committed.
pub struct AlertBatch {
    org: OrgId,
    /// The batches that were read: those after the first number, up to and including the second.
    batches: (i64, i64),
    has_more: bool,
    detector: Detector,
    totals: MoreTotals,
    refused: BTreeMap<(i64, RefusedTarget), RefusalCount>,
    /// The alerts, keyed by subject.
    alerts: BTreeMap<String, Alert>,
    approvals: Vec<(&'static str, Map<String, Value>)>,
    /// The sessions that the policy wants ended, each with its alert's kind and subject.
    offenders: BTreeMap<SessionId, (AlertKind, String)>,
}

/// What [`AlertEngine::watch_together`] has left to be done for one organisation at a time.
#[derive(Default)]
pub struct Remaining {
    pub rounds: Vec<(OrgId, AlertBatch)>,
    /// Each with the number of its last batch.
    pub unread: Vec<(OrgId, i64)>,
}

impl AlertEngine {
    pub fn new(
        store: Arc<Store>,
        replica: Arc<ReplicaState>,
        webhooks: Arc<WebhookDispatcher>,
        registry: &mut Registry,
    ) -> Self {
        let raised = Family::default();
        registry.register(
            "alerts",
            "Alerts that have been raised, or have become more severe",
            raised.clone(),
        );
        Self { store, replica, webhooks, detectors: HashMap::new(), raised }
    }

    /// Reads from where the last committed round ended, whichever replica ran it, up to the batch `last` at most.
    pub fn look<'a>(
        &'a mut self,
        org: &'a OrgId,
        last: i64,
    ) -> Pin<Box<dyn Future<Output = Result<AlertBatch>> + Send + 'a>> {
        Box::pin(async move {
            let row = self.store.chain(org).await?;
            let (batches, reached) = read_on(&self.store, org, row.watched, last, BYTES_PER_ROUND).await?;
            Ok(self.scan(org, &row, &batches, reached, reached < last))
        })
    }

    /// Reads the trails that have only a few short batches waiting, and commits together the rounds that have raised
    /// nothing. Returns the other rounds, and the trails that have not been read.
    pub fn watch_together<'a>(
        &'a mut self,
        due: &'a [(OrgId, ChainRow)],
    ) -> Pin<Box<dyn Future<Output = Result<Remaining>> + Send + 'a>> {
        Box::pin(async move {
            let wanted = Vec::from_iter(due.iter().map(|(org, row)| (org, row.watched, row.last)));
            let short = self.store.short_stretches(&wanted).await?;
            let mut remaining = Remaining::default();
            let mut quiet = Vec::new();
            for (org, row) in due {
                match short.get(org).map(|batches| self.scan(org, row, batches, row.last, false)) {
                    Some(round) if round.is_quiet() => quiet.push(round),
                    Some(round) => remaining.rounds.push((org.clone(), round)),
                    None => remaining.unread.push((org.clone(), row.last)),
                }
            }
            let stretches = quiet.iter().map(|AlertBatch { org, batches, detector, totals, .. }| {
                let endpoints = self.webhooks.endpoints(org).into_iter();
                let streams =
                    endpoints.filter(|(_, spec)| spec.takes(Event::Record)).map(|(id, _)| id).collect();
                WatchedStretch { org, batches: *batches, baseline: detector.baseline(), totals, streams }
            });
            let stored = self.store.advance_watching(stretches.collect()).await?;
            for round in quiet.into_iter().filter(|round| stored.contains(&round.org)) {
                self.detectors.insert(round.org, (round.batches.1, round.detector));
            }
            Ok(remaining)
        })
    }

    fn scan(
        &mut self,
        org: &OrgId,
        row: &ChainRow,
        batches: &[StoredBatch],
        reached: i64,
        has_more: bool,
    ) -> AlertBatch {
        let known = self.detectors.remove(org).filter(|(seen, _)| *seen == row.watched);
        let mut round = AlertBatch {
            org: org.clone(),
            batches: (row.watched, reached),
            has_more,
            detector: known.map_or_else(|| Detector::new(row.baseline.as_deref()), |(_, detector)| detector),
            totals: BTreeMap::new(),
            refused: BTreeMap::new(),
            alerts: BTreeMap::new(),
            approvals: Vec::new(),
            offenders: BTreeMap::new(),
        };
        let rules = self.replica.org(org).map(|org| org.alert_rules()).unwrap_or_default();
        for (position, text) in batches.iter().flat_map(lines) {
            // A line that does not parse has been tampered with. Showing that is the signatures' job.
            let Ok(Ok(record)) = str::from_utf8(text).map(serde_json::from_str::<StoredRecord<'_>>) else {
                continue;
            };
            round.add_up(&record);
            round.note_approval(position, &record, text);
            for finding in round.detector.see(&rules, position, &record) {
                round.note_finding(rules.end_session.contains(&finding.alert.kind), &record, finding);
            }
        }
        round
    }

    /// Commits a round, unless another replica has already committed its batches. Returns true if more
    /// batches are waiting.
    pub async fn commit(&mut self, round: AlertBatch) -> Result<bool> {
        let AlertBatch {
            org,
            batches: (from, to),
            has_more,
            mut detector,
            totals,
            refused,
            alerts,
            approvals,
            ..
        } = round;
        let endpoints = self.webhooks.endpoints(&org);
        let mut change = self.store.change_trail(&org).await?;
        if !change.move_watch(from, to, &detector.baseline()).await? {
            return Ok(false);
        }
        change.add_totals(&totals).await?;
        change.add_refused_targets(refused.iter(), refused::oldest_hour()).await?;
        let taking = |event| endpoints.iter().filter(move |(_, spec)| spec.takes(event));
        let mut raised = Vec::new();
        for (subject, alert) in alerts {
            let stored =
                save::store(&mut change, subject.clone(), alert, detector.last_alert(&subject)).await?;
            let Some(SavedAlert { alert, is_news }) = stored else { continue };
            detector.note_alert(subject, &alert);
            if !is_news {
                continue;
            }
            for (endpoint, _) in taking(Event::Alert).filter(|(_, spec)| alert.severity >= spec.min_severity)
            {
                self.webhooks.queue(&mut change, &org, endpoint, "alert.raised", &alert).await?;
            }
            raised.push(alert);
        }
        for (event, mut data) in approvals {
            let url = data.get("call").and_then(Value::as_str).map(|call| self.webhooks.approval_url(call));
            data.insert("approval_url".into(), url.into());
            for (endpoint, _) in taking(Event::Approval) {
                self.webhooks.queue(&mut change, &org, endpoint, event, &data).await?;
            }
        }
        for (endpoint, _) in taking(Event::Record) {
            change.open_stream(endpoint, from).await?;
        }
        change.commit().await?;

        for Alert { id, kind, severity, summary, .. } in raised {
            tracing::warn!(%org, alert = id, %kind, %severity, "{summary}");
            self.raised.get_or_create(&[("kind", kind.as_str()), ("severity", severity.as_str())]).inc();
        }
        self.detectors.insert(org, (to, detector));
        Ok(has_more)
    }

    /// Forgets the sessions that have gone quiet.
    pub fn tidy(&mut self) {
        self.detectors.retain(|_, (_, detector)| !detector.tidy(now()));
    }
}

impl AlertBatch {
    fn is_quiet(&self) -> bool {
        self.refused.is_empty() && self.alerts.is_empty() && self.approvals.is_empty()
    }

    pub fn offenders(&self) -> Vec<(SessionId, AlertKind)> {
        self.offenders.iter().map(|(session, (kind, _))| (session.clone(), *kind)).collect()
    }

    pub fn note_ended(&mut self, session: &SessionId) {
        if let Some(alert) = self.offenders.get(session).and_then(|(_, subject)| self.alerts.get_mut(subject))
        {
            Evidence::add(&mut alert.evidence.ended_sessions, [session.clone()]);
        }
    }

    fn add_up(&mut self, record: &StoredRecord<'_>) {
        if let Some((target, more)) = record.refused_target() {
            refused::add_up(&mut self.refused, (hour_of(record.time), target), more);
        }
        let Some(more) = record.totals() else { return };
        for by in [Dimension::Host, Dimension::Actor] {
            *self.totals.entry((by, hour_of(record.time), record.name(by))).or_default() += more;
        }
    }

    fn note_approval(&mut self, position: Position, record: &StoredRecord<'_>, text: &[u8]) {
        let has_ended = |code: CallCode| {
            (record.is(Kind::Call) || record.is(Kind::ApprovalEnded)) && record.code == Some(code.as_str())
        };
        let by = record.by.as_ref().map(|by| by.kind);
        // A change that somebody else makes ends a call only while the call is waiting for approval.
        let is_withdrawn =
            by.is_some() && (has_ended(CallCode::SessionInactive) || has_ended(CallCode::ConnectorChanged));
        let (event, answer) = match record.call {
            None => return,
            _ if record.is(Kind::CallAsked) || record.is(Kind::ApprovalAsked) => ("approval.asked", None),
            _ if by == Some("person") && record.approved_by.is_some() => {
                ("approval.decided", Some("approve"))
            }
            _ if has_ended(CallCode::Rejected) => ("approval.decided", Some("reject")),
            _ if has_ended(CallCode::ApprovalExpired) || is_withdrawn => ("approval.expired", None),
            _ => return,
        };
        let mut data =
            Map::from_iter([("id".into(), json!(position.to_string())), ("answer".into(), json!(answer))]);
        data.extend(serde_json::from_slice::<Map<_, _>>(text).unwrap_or_default());
        self.approvals.push((event, data));
    }

    fn note_finding(
        &mut self,
        ends_session: bool,
        record: &StoredRecord<'_>,
        Finding { subject, alert }: Finding,
    ) {
        if let Some(session) = record.session.filter(|_| ends_session && alert.count > 0) {
            self.offenders.entry(session.to_owned().into()).or_insert((alert.kind, subject.clone()));
        }
        match self.alerts.entry(subject) {
            Entry::Occupied(known) => drop(save::absorb(known.into_mut(), alert)),
            Entry::Vacant(entry) => drop(entry.insert(alert)),
        }
    }
}

//! One call at work: check, prepare, decide, claim, send, record.

mod accept;
mod finish;
mod own;
mod remote;

use std::{
    future::poll_fn,
    sync::{Arc, atomic::AtomicBool},
    task::Poll,
    time::Instant,
};

use jiff::Timestamp;
use lockkeeper_audit::Slot;
use lockkeeper_live::{CallSeat, Session};
use lockkeeper_policy::{
    Action, ActorKind, CallCode, CallFacts, CallId, CallStatus, Effect, Kind, ToolTerms, ToolVerdict,
};
use lockkeeper_store::{CallContent, CallRow, Change, Progress, Sealed, TokenHash, Waiting, random_id};
use parking_lot::Mutex;
use serde_json::{Value, value::RawValue};

use super::{
    CallView, Ending, LEASE, Lease, Offer,
    approval::{Frozen, Work},
    attend::{Attendance, REPEATS_FOR},
    callback::Callback,
    offer::refuse_off,
    record::record,
};
use crate::{
    Broker, Card,
    attempt::Attempt,
    connections::Line,
    fault::{Fault, Result},
    files,
    mcp::{Server, Turn},
    now,
    tools::{Op, Tool},
};

pub(super) struct Job {
    broker: Arc<Broker>,
    session: Arc<Session>,
    pub row: CallRow,
    lease: Arc<Lease>,
    own_files: Mutex<Vec<String>>,
    admitted: Option<(CallSeat, Slot)>,
    /// For a call that came over MCP.
    pub attendance: Attendance,
    /// It was decided on before its session held private data, so its arguments cannot hold any.
    is_before_mark: bool,
    /// These three are for a tool of an MCP server.
    turn: Option<Turn>,
    is_changed: bool,
    has_echoed: AtomicBool,
}

/// A call that has passed its first checks, and the way to its tool.
#[expect(clippy::large_enum_variant, reason = "there is one, for a moment, in a future that is boxed")]
enum Accepted {
    Own(&'static Tool, Line, Op),
    Remote(Server),
    Callback(Callback),
}

/// Made only by the committed move of a call to `running` and claimed. Not `Clone`.
#[must_use]
pub(crate) struct Claim(());

impl Job {
    pub fn new(
        broker: Arc<Broker>,
        session: Arc<Session>,
        tool: &str,
        key: Option<(TokenHash, Sealed)>,
    ) -> Self {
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
        let progress =
            Progress { facts, connector: None, rule: None, code: None, is_claimed: false, server: None };
        let (org, owner) = (session.org.id.clone(), session.id.clone());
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
        Self::of_row(broker, session, row)
    }

    pub fn of_row(broker: Arc<Broker>, session: Arc<Session>, row: CallRow) -> Self {
        let lease = Lease::new(broker.store.clone(), row.clone());
        Self {
            broker,
            session,
            row,
            lease,
            own_files: Mutex::default(),
            admitted: None,
            attendance: Attendance::default(),
            is_before_mark: false,
            turn: None,
            is_changed: false,
            has_echoed: AtomicBool::new(false),
        }
    }

    /// `None` if another call has its key, or is the one that it repeats.
    pub async fn start(mut self, arguments: Value) -> Option<CallView> {
        let accepted = match self.accept(&arguments).await {
            Ok(Some(accepted)) => accepted,
            Ok(None) => return None,
            Err(fault) => return Some(self.finish(Err(fault)).await),
        };
        let lease = self.lease.clone();
        let work = async {
            let outcome = match accepted {
                Accepted::Own(tool, line, op) => self.carry_out_own(tool, line, op, arguments).await,
                Accepted::Callback(callback) => {
                    self.row.progress.facts.recipients = vec![callback.recipient()];
                    Box::pin(self.decide_on(callback.card(&arguments), Work::Callback(arguments))).await
                }
                Accepted::Remote(server) => Box::pin(self.carry_out_remote(server, arguments)).await,
            };
            match outcome.transpose() {
                Some(ending) => self.finish(ending).await,
                None => self.broker.view_of(&self.row, None),
            }
        };
        tokio::select! { view = work => Some(view), never = lease.hold() => match never {} }
    }

    /// Sends what a person has approved.
    pub async fn resume(mut self, claim: Claim, offer: Offer, work: Work) -> CallView {
        let lease = self.lease.clone();
        let work = async {
            let ending = self.perform(claim, offer, work).await;
            self.finish(ending).await
        };
        tokio::select! { view = work => view, never = lease.hold() => match never {} }
    }

    /// Whether the call may go on, by the terms as they are now.
    pub fn recheck(&self) -> Result<Offer> {
        self.recheck_noting(&mut None)
    }

    fn recheck_noting(&self, rule: &mut Option<String>) -> Result<Offer> {
        let Progress { facts, is_claimed, .. } = &self.row.progress;
        // A resting session keeps its approvals.
        if facts.approved_by.is_none() {
            self.session.terms().check_active()?;
        }
        let offer = self.broker.offer(&self.session, &facts.tool, rule)?;
        self.row.connection.iter().try_for_each(|connection| offer.check_same(connection))?;
        if let Some(effect) = facts.effect {
            let verdict = self.verdict(effect);
            refuse_off(&verdict, &facts.tool)?;
            if verdict.action == Action::Ask
                && facts.approved_by.is_none()
                && (*is_claimed || effect == Effect::Read)
            {
                return Err(Fault::new(
                    CallCode::ApprovalRequired,
                    "the policy has changed, and this now needs approval; make the call again",
                ));
            }
        }
        Ok(offer)
    }

    /// The one way to a [`Claim`]. It is on disk, with its record, before anything is sent.
    pub async fn claim(&mut self, change: Change) -> Result<Claim> {
        let mut row = CallRow { due_at: Some(now() + LEASE), ..self.row.clone() };
        (row.progress.is_claimed, row.progress.facts.outcome) = (true, CallStatus::Running);
        self.commit(change, row, Kind::CallSending, &CallContent::default(), None).await.map(|()| Claim(()))
    }

    /// Has prepared work sent, or shown to its person. `None` if it now waits for them.
    async fn decide_on(&mut self, card: Card, work: Work) -> Result<Option<Box<RawValue>>> {
        // What was changed on any replica before now counts.
        self.broker.live.apply_changes().await?;
        let action = self.decide(card.effect)?;
        let expires_at = now() + self.session.org.call_times().approve_within.duration();
        let frozen = Frozen::new(&self.row, Card { expires_at, ..card }, work);
        let (sealed, digest) = frozen.seal(&self.broker, &self.row)?;
        self.row.progress.facts.digest = Some(digest);
        if action == Action::Ask {
            return self
                .ask(&frozen, CallContent { frozen: Some(sealed), ending: None })
                .await
                .map(|()| None);
        }
        let (offer, change) = (self.recheck()?, self.begin_move().await?);
        let claim = self.claim(change).await?;
        self.perform(claim, offer, frozen.work).await.map(Some)
    }

    fn decide(&mut self, effect: Effect) -> Result<Action> {
        self.session.check_guard()?;
        self.is_before_mark |= !self.session.is_private();
        let (verdict, progress) = (self.verdict(effect), &mut self.row.progress);
        (progress.facts.effect, progress.rule) = (Some(effect), Some(verdict.rule.clone()));
        refuse_off(&verdict, &progress.facts.tool).map(|()| verdict.action)
    }

    fn verdict(&self, effect: Effect) -> ToolVerdict {
        let (terms, Progress { facts, server, .. }) = (self.session.terms(), &self.row.progress);
        let tools = ToolTerms {
            asks_when_private: terms.tools().asks_when_private && !self.is_before_mark,
            ..terms.tools()
        };
        match server {
            Some(_) => tools.decide_remote(&facts.tool, effect, self.is_changed),
            None => tools.decide(&facts.tool, effect, &facts.recipients),
        }
    }

    async fn mark_private(&self) -> Result<()> {
        self.broker
            .mark_private(&self.session, self.row.progress.connector.as_deref().unwrap_or_default())
            .await
    }

    fn person(&self) -> Result<String> {
        let actor = self.session.spec().actor.clone();
        let advice = "this needs a person's approval, which an agent cannot ask for; an administrator can add a rule that allows it";
        (actor.kind == ActorKind::Person)
            .then_some(actor.id)
            .ok_or_else(|| Fault::new(CallCode::ApprovalRequired, advice))
    }

    async fn ask(&mut self, frozen: &Frozen, content: CallContent) -> Result<()> {
        let mut row = CallRow {
            person: Some(self.person()?),
            due_at: Some(frozen.card.expires_at),
            ..self.row.clone()
        };
        row.progress.facts.outcome = CallStatus::PendingApproval;
        let (mut change, limit) = (self.begin_move().await?, self.session.terms().limits().approvals);
        if change.waiting_calls(Waiting::InSession(&row.session)).await?.len() >= limit as usize {
            let advice = format!(
                "the session has {limit} calls waiting for approval, as many as limits.approvals allows; the person must answer some first"
            );
            return Err(Fault::new(CallCode::TooManyApprovals, advice));
        }
        let sent_by = frozen.card.expires_at + self.session.terms().limits().call_duration.duration();
        for file in &frozen.card.attachments {
            change.keep_file(&file.handle, sent_by).await?.then_some(()).ok_or_else(files::gone)?;
        }
        let repeats_until = sent_by + self.session.org.call_times().retention.duration();
        self.commit(change, row, Kind::CallAsked, &content, Some(repeats_until)).await
    }

    /// Begins a change in which the call is still this job's own, and its session and connection still stand.
    async fn begin_move(&self) -> Result<Change> {
        let mut change = self.broker.store.change(&self.row.org).await?;
        if change
            .call(self.row.id.as_str())
            .await?
            .is_some_and(|row| row.progress.facts.outcome != CallStatus::Running)
        {
            return Err(super::upkeep::interrupted());
        }
        let session = change.session(self.row.session.as_str()).await?;
        if session.is_none_or(|session| session.ended_at.is_some()) {
            return Err(Fault::new(CallCode::SessionInactive, "the session has ended; open a new one"));
        }
        // Two that came together have both passed the first look.
        if let Some(fingerprint) = &self.attendance.fingerprint
            && change.repeated_call(&self.row.session, fingerprint, now()).await?.is_some()
        {
            return Err(Fault::new(CallCode::Repeated, "this repeats an earlier call, which stands for it"));
        }
        let own = self.row.connection.clone().unwrap_or_else(|| String::new().into());
        let stands = change
            .connections_of(&self.session.spec().actor)
            .await?
            .iter()
            .any(|connection| connection.id == own)
            || change.connector_by_id(&own.to_string().into()).await?.is_some()
            || change.webhooks().await?.iter().any(|webhook| webhook.id == own.as_str());
        match stands {
            true => Ok(change),
            false => Err(Fault::new(CallCode::NotConnected, "the connection has been removed")),
        }
    }

    /// Makes `row` this job's, once it is stored.
    async fn commit(
        &mut self,
        mut change: Change,
        row: CallRow,
        kind: Kind,
        content: &CallContent,
        repeats_until: Option<Timestamp>,
    ) -> Result<()> {
        let (quota, began) = (self.session.terms().quotas().stored_data(), Instant::now());
        if change.put_call(&row, content).await? > quota.0 && content.frozen.is_some() {
            return Err(files::over_quota(quota));
        }
        // Even with no time, in case this replica stops and its client sends the request again.
        if let Some(fingerprint) = &self.attendance.fingerprint {
            change.attach_repeats(&row.id, fingerprint, repeats_until).await?;
        }
        self.lease.taken(began);
        self.broker.commit_call(change, &row, record(kind, &row, &self.session.spec(), None)).await?;
        self.row = row;
        Ok(())
    }

    async fn perform(&mut self, claim: Claim, offer: Offer, work: Work) -> Ending {
        let (broker, org) = (self.broker.clone(), self.session.org.clone());
        let site = |connector| broker.site(&org, connector);
        match (offer, work) {
            (Offer::Remote(connector, connection), Work::Remote { arguments, definition }) => {
                Box::pin(self.perform_remote(
                    claim,
                    site(connector).server(connection)?,
                    &arguments,
                    &definition,
                ))
                .await
            }
            (Offer::Own(connector, tool, connection), Work::Read(arguments)) => match tool
                .check(&arguments)?
            {
                Op::Read(read) => self.read(tool, site(connector).exchange()?.line(connection), &read).await,
                Op::Change(_) => Err(Fault::tool_changed()),
            },
            (Offer::Own(connector, _, connection), Work::Plan(plan)) => {
                self.send_plan(claim, site(connector).exchange()?.line(connection), &plan).await
            }
            (Offer::Callback(callback), Work::Callback(arguments)) => {
                self.attempt().confirm().await?;
                Box::pin(callback.send(claim, &broker, &self.session, &self.row.id, &arguments)).await
            }
            _ => Err(Fault::tool_changed()),
        }
    }

    fn attempt(&self) -> Attempt {
        Attempt::new(self.session.terms().limits().call_duration.duration(), Some(self.lease.clone()))
    }

    /// Stops `work` at its deadline, or as soon as the terms no longer allow it or its MCP client hangs up. Once the
    /// step that commits has left, only the deadline stops it: cutting it off would undo nothing, and lose its outcome.
    async fn watched<T>(&self, attempt: &Attempt, work: impl Future<Output = Result<T>>) -> Result<T> {
        let withdrawn = async {
            let fault = loop {
                let changed = self.session.changed();
                if let Err(fault) = self.recheck() {
                    break fault;
                }
                tokio::select! {
                    biased;
                    () = self.attendance.gone.cancelled() => break self.abandon(attempt),
                    () = changed => {}
                }
            };
            // It is polled before `work` each time that wakes, and so needs no waker of its own.
            poll_fn(|_| if attempt.is_in_doubt() { Poll::Pending } else { Poll::Ready(()) }).await;
            fault
        };
        tokio::select! {
            biased;
            fault = withdrawn => Err(fault),
            outcome = work => outcome,
            () = tokio::time::sleep_until(attempt.deadline.into()) => Err(match attempt.is_in_doubt() {
                true => Fault::unknown("the provider did not answer in time"),
                false => Fault::new(CallCode::TimeLimit, "the call took too long; an administrator can raise limits.call_duration"),
            }),
        }
    }

    /// A client sends a request again when its stream breaks, so what may have arrived is kept for that.
    fn abandon(&self, attempt: &Attempt) -> Fault {
        if let Some(fingerprint) = self.attendance.fingerprint.filter(|_| attempt.is_in_doubt()) {
            let (store, org, id) = (self.broker.store.clone(), self.row.org.clone(), self.row.id.clone());
            let until = now() + self.session.terms().limits().call_duration.duration() + REPEATS_FOR;
            // The work may end at any moment, and this watch with it.
            self.broker
                .tasks
                .spawn(async move { store.attach_repeats(&org, &id, &fingerprint, until).await.ok() });
        }
        Fault::new(CallCode::Interrupted, "the worker hung up before anything was changed")
    }
}

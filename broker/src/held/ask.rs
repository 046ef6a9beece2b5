//! Stores a card about a sandbox's traffic, unless the same question has a card already.

use lockkeeper_policy::{AttachmentFacts, CallCode, CallFacts, CallId, CallStatus, Effect, Kind};
use lockkeeper_state::{Session, approvals::Question};
use lockkeeper_store::{
    CallContent, CallProgress, CallRow, HeldFacts, OrgStore, PendingCalls, TokenHash, random_id,
};

use super::HeldTraffic;
use crate::{
    Card,
    approvals::{
        frozen::{Frozen, Work},
        too_many_approvals,
    },
    calls::record::record,
    failure::{CallFailure, Result},
    files, now,
};

/// A card that is ready to be stored.
pub(super) struct Draft {
    pub card: Card,
    pub work: Work,
    pub facts: HeldFacts,
    pub rule: Option<String>,
}

/// The latest card of a question.
pub(super) enum Earlier {
    /// The card waits, or its answer still holds.
    Standing(CallId),
    /// The card's request has been sent, or may have been.
    Used,
    None,
}

impl HeldTraffic {
    /// Finds the card of the question with this `fingerprint`. Fails if there is none, and no room for one.
    pub(super) async fn earlier(&self, session: &Session, fingerprint: &TokenHash) -> Result<Earlier> {
        earlier(&mut self.call_store.store.of(&session.org.id).await?, session, fingerprint).await
    }

    pub(super) fn standing(&self, id: &CallId) -> Question {
        Question { link: self.link(id), new_title: None }
    }

    /// Stores the card. If another replica has just stored one for the same question, returns that one instead.
    pub(super) async fn ask(
        &self,
        session: &Session,
        fingerprint: &TokenHash,
        draft: Draft,
    ) -> Result<Question> {
        let Draft { card, work, facts, rule } = draft;
        let approve_within = session.org.call_times().approve_within.duration();
        let card = Card { effect: Effect::Outward, expires_at: now() + approve_within, ..card };
        let mut row = new_row(session, &card, &work, facts, rule);
        let frozen = Frozen::new(&row, card, work);
        let (sealed, digest) = frozen.seal(&self.call_store.keyring, &row)?;
        row.progress.facts.digest = Some(digest);

        let mut change = self.call_store.store.change(&row.org).await?;
        if change.session(session.id.as_str()).await?.is_none_or(|session| session.ended_at.is_some()) {
            return Err(CallFailure::session_ended());
        } else if let Earlier::Standing(id) = earlier(&mut change, session, fingerprint).await? {
            return Ok(self.standing(&id));
        }
        for handle in &row.progress.own_files {
            change.keep_file(handle, frozen.card.expires_at).await?.then_some(()).ok_or_else(files::gone)?;
        }
        let quota = session.effective_policy().quotas().stored_data();
        if change.put_call(&row, &CallContent { frozen: Some(sealed), ending: None }).await? > quota.0 {
            return Err(files::over_quota(quota));
        }
        // An answer that comes at the last moment holds for as long again.
        change.attach_repeats(&row.id, fingerprint, Some(frozen.card.expires_at + approve_within)).await?;
        self.call_store
            .commit_call(change, &row, record(Kind::CallAsked, &row, &session.spec(), None))
            .await?;
        Ok(Question { link: self.link(&row.id), new_title: Some(frozen.card.title) })
    }
}

async fn earlier(rows: &mut OrgStore, session: &Session, fingerprint: &TokenHash) -> Result<Earlier> {
    let latest = match rows.repeated_call(&session.id, fingerprint, now()).await? {
        Some(id) => rows.call(id.as_str()).await?,
        None => None,
    };
    if let Some(row) = latest.as_ref().filter(|row| still_holds(row)) {
        return Ok(Earlier::Standing(row.id.clone()));
    }
    let limit = session.effective_policy().limits().approvals;
    if rows.waiting_calls(PendingCalls::InSession(&session.id)).await?.len() >= limit as usize {
        return Err(too_many_approvals(limit));
    }
    let was_sent = |row: CallRow| row.progress.is_claimed && row.progress.facts.outcome != CallStatus::Failed;
    Ok(if latest.is_some_and(was_sent) { Earlier::Used } else { Earlier::None })
}

fn still_holds(row: &CallRow) -> bool {
    match row.progress.facts.outcome {
        CallStatus::PendingApproval | CallStatus::Approved => row.due_at.is_some_and(|due| now() < due),
        // A host has been allowed, though this replica may not have heard of it yet.
        CallStatus::Done => !row.progress.is_claimed,
        _ => row.progress.code == Some(CallCode::Rejected),
    }
}

fn new_row(session: &Session, card: &Card, work: &Work, held: HeldFacts, rule: Option<String>) -> CallRow {
    let id: CallId = random_id(CallId::PREFIX);
    let body = if let Work::Request(request) = work { request.body.as_ref() } else { None };
    // With the body's hash, a reader of the trail could test guesses at a short body.
    let attachments =
        body.map(|body| AttachmentFacts { name: body.name.clone(), size: Some(body.size), sha256: None });
    let facts = CallFacts {
        call: id.clone(),
        tool: work.kind().to_string(),
        effect: Some(card.effect),
        outcome: CallStatus::PendingApproval,
        recipients: Vec::new(),
        attachments: Vec::from_iter(attachments),
        digest: None,
        approved_by: None,
    };
    let own_files = Vec::from_iter(body.map(|body| body.handle.clone()));
    CallRow {
        id,
        org: session.org.id.clone(),
        session: session.id.clone(),
        person: session.spec().person().map(str::to_owned),
        connection: None,
        key: None,
        progress: CallProgress { rule, own_files, held: Some(held), ..CallProgress::new(facts) },
        created_at: now(),
        due_at: Some(card.expires_at),
    }
}

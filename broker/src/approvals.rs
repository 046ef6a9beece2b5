//! Shows a person the cards that wait for them, and applies their answer. A card is about a tool call, or about a
//! sandbox's traffic (`held.rs`).

pub(crate) mod card;
pub(crate) mod frozen;

use std::sync::Arc;

use lockkeeper_policy::{
    ApprovalKind, Author, CallCode, CallId, CallStatus, HostAccess, HostAnswer, OrgId, SessionId,
};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{CallRow, Numbered, Store};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use utoipa::ToSchema;

use self::frozen::{Frozen, Work};
use crate::{
    CallFailure, CallStore, Calls, Card, FileInfo, FileReader, Files, HeldTraffic,
    calls::{CallError, CallView, FIRST_WAIT, job::Job},
    held::PRIVATE,
    now,
};

/// A person who has authenticated with their own token.
#[derive(Clone)]
pub struct Approver {
    pub org: OrgId,
    pub person: String,
    pub author: Author,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    Approve,
    Reject,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    /// The call's.
    pub id: CallId,
    pub session: SessionId,
    pub kind: ApprovalKind,
    /// The tool of a call. For another kind of card, that kind.
    pub tool: String,
    pub status: CallStatus,
    /// Why it was not done, once that is so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<CallCode>,
    /// The same in words. If `is_error`, it is the beginning of what the server said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// It was sent to an MCP server, which answered that it failed.
    pub is_error: bool,
    /// What the person has allowed at a host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<HostAccess>,
    /// The status with which the origin has answered a sandbox's request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin_status: Option<u16>,
    /// Send it back with the decision, to say that this is the card that was read.
    pub digest: String,
    pub card: Card,
}

/// Shows a person the calls that wait for them, and applies their answer.
pub struct Approvals {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) tasks: TaskTracker,
    pub(crate) files: Arc<Files>,
    pub(crate) call_store: Arc<CallStore>,
    pub(crate) calls: Arc<Calls>,
    pub(crate) held: Arc<HeldTraffic>,
}

impl Approvals {
    /// Returns the calls that wait for the person, oldest first. Each has a number that can be passed as `after`.
    pub async fn approvals(
        &self,
        approver: &Approver,
        after: i64,
        limit: u32,
    ) -> Result<Vec<Numbered<Approval>>, CallError> {
        let rows = self
            .store
            .of(&approver.org)
            .await?
            .calls_waiting_for(&approver.person, now(), after, limit)
            .await?;
        let mut approvals = Vec::new();
        for Numbered(number, row) in rows {
            approvals.push(Numbered(number, self.approval_of(row).await?));
        }
        Ok(approvals)
    }

    /// Returns one approval. It can still be read after the decision, until the retention time has passed.
    pub async fn approval(&self, approver: &Approver, id: &str) -> Result<Approval, CallError> {
        self.approval_of(self.call_of(approver, id).await?).await
    }

    /// Opens an attachment. Returns `None` if the card does not list the file, or if the file is no longer stored.
    pub async fn approval_attachment(
        self: &Arc<Self>,
        approver: &Approver,
        id: &str,
        handle: &str,
    ) -> Result<Option<FileReader>, CallError> {
        let row = self.call_of(approver, id).await?;
        let (Frozen { card, work, .. }, _) = self.call_store.thaw(&row).await?;
        let Some(listed) = card.attachments.into_iter().find(|file| file.handle == handle) else {
            return Ok(None);
        };
        // A request's attachments are stretches of the one file that holds its body.
        let (stored_as, range) = match work {
            Work::Request(request) => {
                let place = request.body.zip(request.attachments.get(handle));
                let Some((body, range)) = place else { return Ok(None) };
                (body.handle, range.clone())
            }
            _ => (listed.handle.clone(), 0..listed.size),
        };
        let is_kept = self.files.file(&approver.org, &row.session, &stored_as).await?.is_some();
        Ok(is_kept.then(|| {
            self.files.read_file(&approver.org, FileInfo { handle: stored_as, ..listed }).part(range)
        }))
    }

    /// Applies the person's answer. Approving a call sends it. `access` is for a card about a host, and
    /// means downloads if omitted. Repeating the same answer changes nothing, and returns
    /// the call's current state.
    pub async fn answer(
        self: &Arc<Self>,
        approver: &Approver,
        id: &str,
        choice: Choice,
        access: Option<HostAccess>,
        digest: &str,
    ) -> Result<CallView, CallError> {
        let row = self.call_of(approver, id).await?;
        let (frozen, own_digest) = self.call_store.thaw(&row).await?;
        if digest != own_digest {
            return Err(CallError::StaleDigest);
        } else if access.is_some() && frozen.work.kind() != ApprovalKind::Host {
            return Err(CallError::NotAboutHost);
        }
        let approvals = self.clone();
        let approver = approver.clone();
        let id = row.id.clone();
        // This runs on its own task, because a disconnect between the claim and the send would leave the call
        // `unknown`.
        let task = self
            .tasks
            .spawn(async move { approvals.apply_answer(&approver, &id, choice, access, frozen).await });
        match timeout(FIRST_WAIT, task).await {
            Ok(Ok(Ok(Some(view)))) => Ok(view),
            Ok(Ok(Err(error))) => Err(error),
            _ => {
                let row = self.store.of(&row.org).await?.call(row.id.as_str()).await?;
                Ok(self.call_store.read_view(&row.ok_or(CallError::NotFound)?).await?)
            }
        }
    }

    /// Returns `None` if the person had already given the same answer.
    async fn apply_answer(
        self: Arc<Self>,
        approver: &Approver,
        id: &CallId,
        choice: Choice,
        access: Option<HostAccess>,
        frozen: Frozen,
    ) -> Result<Option<CallView>, CallError> {
        // Every change that any replica committed before the answer must apply to the call.
        self.replica.apply_changes().await?;
        // The session must be in memory from here on, and is not waited for under the organisation's lock.
        let seen = self.call_of(approver, id.as_str()).await?;
        let _session = self
            .replica
            .find_session(seen.session.as_str())
            .await
            .map_err(lockkeeper_store::StoreError::from)?;
        let mut change = self.store.change(&approver.org).await?;
        let mut row = change.call(id.as_str()).await?.ok_or(CallError::NotFound)?;
        let status = row.progress.facts.outcome;
        let was_approved = row.progress.facts.approved_by.is_some();
        match choice {
            _ if status == CallStatus::PendingApproval => {}
            // The person may take back an approval that has not been used, and may allow more or nothing at a host.
            Choice::Reject if status == CallStatus::Approved => row.progress.facts.approved_by = None,
            Choice::Approve
                if let Work::Host(about) = &frozen.work
                    && was_approved
                    && access == Some(HostAccess::All) =>
            {
                let answer = HostAnswer { access, ..about.clone() };
                let session = change.session(row.session.as_str()).await?;
                if session.is_some_and(|session| session.spec.host_answers.contains(&answer)) {
                    return Ok(None);
                }
                return Ok(Some(self.held.answer_host(change, row, answer, &approver.author).await?));
            }
            Choice::Reject
                if let Work::Host(about) = &frozen.work
                    && was_approved =>
            {
                return Ok(Some(self.held.answer_host(change, row, about.clone(), &approver.author).await?));
            }
            Choice::Approve if was_approved => return Ok(None),
            Choice::Reject if row.progress.code == Some(CallCode::Rejected) => return Ok(None),
            _ => return Err(CallError::NotPending(status)),
        }
        // `due_at` is checked too, because restoring a backup moves it earlier than the card's expiry.
        let has_expired = status == CallStatus::PendingApproval && frozen.card.expires_at <= now();
        if has_expired || row.due_at.is_some_and(|due| due <= now()) {
            self.call_store.end_call(change, row, CallFailure::expired(), None).await?;
            return Err(CallError::NotPending(CallStatus::Denied));
        } else if let Work::Host(about) = frozen.work {
            let access = (choice == Choice::Approve).then_some(access.unwrap_or(HostAccess::Downloads));
            let answer = HostAnswer { access, ..about };
            return Ok(Some(self.held.answer_host(change, row, answer, &approver.author).await?));
        } else if choice == Choice::Reject {
            let by = Some(&approver.author);
            return Ok(Some(self.call_store.end_call(change, row, CallFailure::rejected(), by).await?));
        } else if let Work::Request(_) = frozen.work {
            return Ok(Some(self.held.approve_request(change, row, &approver.author).await?));
        }
        // The rules must judge the sealed values, and not the unsealed copies in the row.
        let facts = &mut row.progress.facts;
        facts.tool = frozen.tool;
        facts.recipients = frozen.recipients;
        facts.effect = Some(frozen.card.effect);
        row.connection = frozen.connection;
        facts.approved_by = Some(approver.author.clone());
        let Some(session) = self.replica.session(row.session.as_str()) else {
            return Ok(Some(
                self.call_store
                    .end_call(
                        change,
                        row,
                        CallFailure::new(CallCode::SessionInactive, "the session has ended"),
                        Some(&approver.author),
                    )
                    .await?,
            ));
        };
        Ok(Some(Job::of_row(self.calls.clone(), session, row).send_approved(change, frozen.work).await?))
    }

    /// Returns a call that was put to this person. Another person's call is reported as not found.
    async fn call_of(&self, approver: &Approver, id: &str) -> Result<CallRow, CallError> {
        let row = self.store.of(&approver.org).await?.call(id).await?;
        row.filter(|row| row.person.as_ref() == Some(&approver.person)).ok_or(CallError::NotFound)
    }

    async fn is_private(&self, row: &CallRow) -> Result<bool, CallError> {
        if let Some(session) = self.replica.session(row.session.as_str()) {
            return Ok(session.is_private());
        }
        let stored = self.store.of(&row.org).await?.session(row.session.as_str()).await?;
        Ok(stored.is_some_and(|session| session.spec.private))
    }

    async fn approval_of(&self, row: CallRow) -> Result<Approval, CallError> {
        let (Frozen { tool, card, work, .. }, digest) = self.call_store.thaw(&row).await?;
        let view = self.call_store.read_view(&row).await?;
        let error = view.servers_error();
        // Show an expired call as denied already, since the reaper will end it within moments.
        let has_expired = view.status == CallStatus::PendingApproval && card.expires_at <= now();
        let kind = work.kind();
        // A request is frozen with its card, but a host will be sent whatever the session has read since.
        let is_private = kind == ApprovalKind::Host && self.is_private(&row).await?;
        let card = card.warn_if(is_private, PRIVATE);
        let result = view.result.as_ref().filter(|_| kind != ApprovalKind::Call);
        let result: Value =
            result.and_then(|result| serde_json::from_str(result.get()).ok()).unwrap_or_default();
        Ok(Approval {
            kind,
            access: result.get("access").and_then(|access| access.as_str()?.parse().ok()),
            origin_status: result.get("status").and_then(|status| status.as_u64()?.try_into().ok()),
            id: row.id,
            session: row.session,
            tool,
            status: if has_expired { CallStatus::Denied } else { view.status },
            code: if has_expired { Some(CallCode::ApprovalExpired) } else { view.code },
            is_error: error.is_some(),
            message: error.or(view.message),
            digest,
            card,
        })
    }
}

pub(crate) fn too_many_approvals(limit: u32) -> CallFailure {
    let advice = format!(
        "the session has {limit} cards waiting for approval, as many as limits.approvals allows; the person must answer some first"
    );
    CallFailure::new(CallCode::TooManyApprovals, advice)
}

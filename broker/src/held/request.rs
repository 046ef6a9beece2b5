//! Takes a frozen request from its approval to its one sending.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use hyper::body::{Frame, SizeHint};
use lockkeeper_dial::{Body, BoxError};
use lockkeeper_policy::{ApprovalLink, Author, CallCode, CallStatus, Denial, Kind, Record};
use lockkeeper_state::{
    Session,
    approvals::{ApprovedRequest, Asking, RequestApproval, SendOutcome},
};
use lockkeeper_store::{CallContent, CallRow, Change, KeyringError, StoreError};
use serde_json::{json, value::to_raw_value};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{HeldTraffic, to_denial};
use crate::{
    CallView, FileReader,
    approvals::frozen::Work,
    calls::{CallLease, LEASE, record::record},
    failure::{CallFailure, Result},
    now,
};

/// The card of a frozen request, as one waiting client holds it.
#[derive(Clone)]
struct RequestCard {
    held: HeldTraffic,
    session: Arc<Session>,
    link: ApprovalLink,
    /// Tracks the frozen body while it is being read, since an origin may answer before it has all of it.
    uploads: TaskTracker,
}

struct FrozenBody {
    pieces: BoxStream<'static, Result<Bytes>>,
    left: u64,
    _reading: TaskTrackerToken,
}

impl HeldTraffic {
    pub(super) fn approval(&self, session: &Arc<Session>, link: &ApprovalLink) -> Box<dyn RequestApproval> {
        let uploads = TaskTracker::new();
        uploads.close();
        Box::new(RequestCard { held: self.clone(), session: session.clone(), link: link.clone(), uploads })
    }

    /// Lets the request pass once, when a client waits for it within `calls.approve_within`.
    pub(crate) async fn approve_request(
        &self,
        mut change: Change,
        mut row: CallRow,
        by: &Author,
    ) -> Result<CallView> {
        let session =
            self.call_store.replica.session(row.session.as_str()).ok_or_else(CallFailure::session_ended)?;
        let due_at = now() + session.org.call_times().approve_within.duration();
        row.due_at = Some(due_at);
        row.progress.facts.outcome = CallStatus::Approved;
        row.progress.facts.approved_by = Some(by.clone());
        let sent_by = due_at + session.effective_policy().limits().duration.duration();
        for handle in &row.progress.own_files {
            change.keep_file(handle, sent_by).await?;
        }
        change.put_call(&row, &CallContent::default()).await?;
        let spec = session.spec();
        let record = Record { by: Some(by), ..record(Kind::ApprovalGiven, &row, &spec, None) };
        self.call_store.commit_call(change, &row, record).await?;
        Ok(self.call_store.view_of(&row, None))
    }
}

impl RequestApproval for RequestCard {
    fn wait(&self, deadline: Instant) -> Asking<'_, ApprovedRequest> {
        Box::pin(async move {
            loop {
                let changed = self.session.changed();
                let row = self.read().await.map_err(to_denial)?;
                if row.progress.facts.outcome != CallStatus::PendingApproval {
                    return self.thaw(row).await.map_err(to_denial);
                } else if timeout_at(deadline, changed).await.is_err() {
                    return Err(Denial::ApprovalPending(Box::new(self.link.clone())));
                }
            }
        })
    }

    fn claim(&self) -> Asking<'_, oneshot::Sender<SendOutcome>> {
        Box::pin(self.held.detached(self.clone().claim_and_watch()))
    }
}

impl RequestCard {
    async fn read(&self) -> Result<CallRow> {
        let row =
            self.held.call_store.store.of(&self.session.org.id).await?.call(self.link.id.as_str()).await?;
        row.ok_or_else(CallFailure::session_ended)
    }

    async fn thaw(&self, row: CallRow) -> Result<ApprovedRequest> {
        check_usable(&row)?;
        let calls = &self.held.call_store;
        calls.replica.apply_changes().await?;
        let damaged = || CallFailure::from(KeyringError::Damaged);
        let Work::Request(frozen) = calls.thaw(&row).await.map_err(|_| damaged())?.0.work else {
            return Err(damaged());
        };
        let file = frozen.body.clone().map(|file| self.held.files.read_file(&row.org, file));
        Ok(ApprovedRequest {
            method: frozen.method.parse().map_err(|_| damaged())?,
            uri: frozen.uri.parse().map_err(|_| damaged())?,
            headers: frozen.headers().ok_or_else(damaged)?,
            body: file.map_or_else(|| Body::whole(Bytes::new()), |file| Body::stream(self.body_of(file))),
        })
    }

    fn body_of(&self, file: FileReader) -> FrozenBody {
        FrozenBody {
            left: file.info.size,
            pieces: file.into_stream().boxed(),
            _reading: self.uploads.token(),
        }
    }

    async fn claim_and_watch(self) -> Result<oneshot::Sender<SendOutcome>> {
        let calls = &self.held.call_store;
        let mut change = calls.store.change(&self.session.org.id).await?;
        let mut row = change.call(self.link.id.as_str()).await?.ok_or_else(CallFailure::session_ended)?;
        check_usable(&row)?;
        let began = std::time::Instant::now();
        row.due_at = Some(now() + LEASE);
        row.progress.is_claimed = true;
        row.progress.facts.outcome = CallStatus::Running;
        change.put_call(&row, &CallContent::default()).await?;
        calls.commit_call(change, &row, record(Kind::ApprovalUsed, &row, &self.session.spec(), None)).await?;

        let lease = CallLease::new(calls.store.clone(), row.clone());
        lease.taken(began);
        let (sender, outcome) = oneshot::channel();
        self.held.tasks.clone().spawn(async move {
            // If the outcome cannot be stored, the lease lapses, and the reaper records it as unknown.
            tokio::select! {
                _ = self.store_outcome(row, outcome) => {}
                never = lease.hold() => match never {},
            }
        });
        Ok(sender)
    }

    async fn store_outcome(&self, row: CallRow, outcome: oneshot::Receiver<SendOutcome>) -> Result<()> {
        let result = match outcome.await {
            Ok(SendOutcome::Answered(status)) => {
                Ok(to_raw_value(&json!({"status": status.as_u16()})).map_err(StoreError::from)?)
            }
            Ok(SendOutcome::NotSent(denial)) => Err(CallFailure::new(CallCode::ProviderUnavailable, denial)),
            Ok(SendOutcome::MaybeSent(denial)) => Err(CallFailure::unknown(denial)),
            Err(_) => Err(CallFailure::unknown("the sandbox hung up before the origin had answered")),
        };
        self.uploads.wait().await;
        let calls = &self.held.call_store;
        let mut change = calls.store.change(&row.org).await?;
        let row = calls.put_ending(&mut change, row, &result).await?;
        calls
            .commit_call(change, &row, record(Kind::Call, &row, &self.session.spec(), result.as_ref().err()))
            .await
    }
}

/// Fails unless the card is approved, unused and not overdue.
fn check_usable(row: &CallRow) -> Result<()> {
    match row.progress.code {
        _ if row.progress.is_claimed => Err(CallFailure::new(
            CallCode::ApprovalRequired,
            "the person approved this once, and another connection has sent it; sending it again asks them again",
        )),
        Some(CallCode::Rejected) => Err(CallFailure::rejected()),
        Some(CallCode::SessionInactive) => Err(CallFailure::session_ended()),
        _ if row.progress.facts.outcome == CallStatus::Approved
            && row.due_at.is_some_and(|due| now() < due) =>
        {
            Ok(())
        }
        _ => Err(CallFailure::expired()),
    }
}

impl hyper::body::Body for FrozenBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, BoxError>>> {
        let piece = ready!(self.pieces.poll_next_unpin(cx)).transpose()?;
        self.left = self.left.saturating_sub(piece.as_ref().map_or(0, |piece| piece.len() as u64));
        Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left)
    }
}

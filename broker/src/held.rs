//! Puts a sandbox's requests, and the hosts that it wants to reach, to its person.
//!
//! Such a card is stored as a call is, so it is listed, limited, expired and withdrawn with the calls' cards. But the
//! broker sends nothing. An approved request is sent by the proxy, on behalf of the client that waits for it.
//!
//! | Step | Where the work is done |
//! |---|---|
//! | Freeze a request, and find the card of one that is the same | `freeze.rs`, `fingerprint.rs`, `multipart.rs` |
//! | Make the card | `request_card.rs`, `body_card.rs`, `push_card.rs`, `host.rs` |
//! | Store it | `ask.rs` |
//! | Apply the answer | `request.rs`, `host.rs` |
//! | Wait for the answer, and claim the right to send | `request.rs` |

mod ask;
mod body_card;
mod fingerprint;
mod freeze;
mod host;
mod json_layout;
mod multipart;
pub(crate) mod pack;
mod push_card;
mod request;
mod request_card;

use std::sync::Arc;

use lockkeeper_policy::{ApprovalLink, CallCode, CallId, Denial, Target};
use lockkeeper_state::{
    Session,
    approvals::{Asker, Asking, BodyPieces, HeldRequest, Question, RequestApproval},
};
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

pub(crate) use self::{freeze::FrozenRequest, request_card::PRIVATE};
use crate::{CallFailure, CallStore, Files};

/// Makes the cards about sandboxes' traffic, and applies their answers.
#[derive(Clone)]
pub struct HeldTraffic {
    pub(crate) call_store: Arc<CallStore>,
    pub(crate) files: Arc<Files>,
    pub(crate) tasks: TaskTracker,
    /// The broker's own runtime, so that laying out a card does not hold up traffic.
    pub(crate) runtime: Handle,
}

impl Asker for HeldTraffic {
    fn ask_about_host<'a>(&'a self, session: &'a Arc<Session>, target: &'a Target) -> Asking<'a, Question> {
        Box::pin(self.detached(self.clone().ask_host(session.clone(), target.clone())))
    }

    fn ask_about_request<'a>(
        &'a self,
        session: &'a Arc<Session>,
        request: HeldRequest,
        body: &'a mut dyn BodyPieces,
    ) -> Asking<'a, (Question, Box<dyn RequestApproval>)> {
        Box::pin(async move {
            let body = self.freeze(session, &request, body).await?;
            let question = self.detached(self.clone().ask_request(session.clone(), request, body)).await?;
            let approval = self.approval(session, &question.link);
            Ok((question, approval))
        })
    }
}

impl HeldTraffic {
    /// Runs `work` on a task of its own, so that a client which hangs up cannot stop it halfway.
    async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, CallFailure>> + Send + 'static,
    ) -> Result<T, Denial> {
        let ended = self.tasks.spawn_on(work, &self.runtime).await;
        ended.map_err(|_| Denial::Unavailable("the proxy is shutting down"))?.map_err(to_denial)
    }

    fn link(&self, id: &CallId) -> ApprovalLink {
        ApprovalLink {
            id: id.clone(),
            url: self.call_store.providers.approval_url.replace("{id}", id.as_str()),
        }
    }
}

/// Returns what a sandbox is told of a failure.
fn to_denial(failure: impl Into<CallFailure>) -> Denial {
    let CallFailure { code, message, .. } = failure.into();
    match code {
        CallCode::Rejected => Denial::Rejected("this request"),
        CallCode::Unavailable => Denial::Unavailable("Lockkeeper cannot use its database"),
        code => Denial::NotApproved(code, message),
    }
}

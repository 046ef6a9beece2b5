//! The interface through which the proxy puts a question to a session's person. The broker implements it.

use std::{pin::Pin, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, Uri};
use lockkeeper_dial::Body;
use lockkeeper_policy::{ApprovalLink, Content, Denial, Refused, Target};
use tokio::{sync::oneshot, time::Instant};

use crate::Session;

pub type Asking<'a, T> = Pin<Box<dyn Future<Output = Result<T, Denial>> + Send + 'a>>;

/// Makes cards for a sandbox's traffic. Asking the same question again finds the same card.
pub trait Asker: Send + Sync {
    /// Asks whether the session may reach `target`. The answer arrives as a change to the session.
    fn ask_about_host<'a>(&'a self, session: &'a Arc<Session>, target: &'a Target) -> Asking<'a, Question>;

    /// Freezes a request with all of its `body`, and asks whether it may be sent.
    fn ask_about_request<'a>(
        &'a self,
        session: &'a Arc<Session>,
        request: HeldRequest,
        body: &'a mut dyn BodyPieces,
    ) -> Asking<'a, (Question, Box<dyn RequestApproval>)>;
}

pub struct Question {
    pub link: ApprovalLink,
    /// The card's title, if the card has only just been made.
    pub new_title: Option<String>,
}

/// A request that needs its person's approval, as the sandbox sent it but for the headers of its hop.
pub struct HeldRequest {
    pub target: Target,
    pub is_tls: bool,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub content: Option<Content>,
    /// The grants whose credentials the request will carry, such as `secret:github`.
    pub credentials: Vec<String>,
    /// Why the rules do not allow the request.
    pub refused: Refused,
    /// The path as a record may have it, with the session's secrets masked.
    pub recorded_path: String,
}

/// A body that is read a piece at a time.
pub trait BodyPieces: Send {
    fn next(&mut self) -> Asking<'_, Option<Bytes>>;
}

/// The card of one frozen request.
pub trait RequestApproval: Send + Sync {
    /// Waits for the answer until `deadline`, and returns the frozen request once it is approved. By then this replica
    /// has applied every change that was committed before the approval.
    fn wait(&self, deadline: Instant) -> Asking<'_, ApprovedRequest>;

    /// Takes the sole right to send the request. The claim is on disk when this returns, and no later call on any
    /// replica succeeds. If the sender is dropped unused, the outcome is recorded as unknown.
    fn claim(&self) -> Asking<'_, oneshot::Sender<SendOutcome>>;
}

/// A request exactly as its card has shown it.
pub struct ApprovedRequest {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Body,
}

/// What became of a claimed request.
pub enum SendOutcome {
    Answered(StatusCode),
    NotSent(Denial),
    MaybeSent(Denial),
}

//! Describes why a call failed.

use std::time::Duration;

use lockkeeper_policy::{Allowance, CallCode, Denial};
use lockkeeper_store::{KeyringError, StoreError};
use serde::{Deserialize, Serialize};

pub(crate) type Result<T> = std::result::Result<T, CallFailure>;

/// A call's failure, with a code and a message that the worker may be shown.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct CallFailure {
    pub code: CallCode,
    /// The cause, in Lockkeeper's own words. Only an `invalid_arguments` message may quote what a worker sent.
    pub message: String,
    /// The provider's words, marked as untrusted. They are never recorded.
    pub provider_said: Option<String>,
    /// More detail of the cause. Only an admin is shown it, because it may hold a key that is part of a server's URL.
    #[serde(skip)]
    pub for_admin: Option<Box<str>>,
    /// How many seconds to wait before trying again.
    pub retry_after: Option<u64>,
    /// The organisation's quota that is used up.
    pub quota: Option<Allowance>,
}

impl CallFailure {
    pub fn new(code: CallCode, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string(),
            provider_said: None,
            for_admin: None,
            retry_after: None,
            quota: None,
        }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(CallCode::InvalidArguments, message)
    }

    /// The provider's reply lacks `what`, or has it in a form that we do not know.
    pub(crate) fn odd_reply(what: &str) -> Self {
        Self::new(CallCode::ProviderUnavailable, format!("the provider's reply has no usable {what}"))
    }

    pub(crate) fn reconnect(connector: &str) -> Self {
        Self::new(
            CallCode::Reconnect,
            format!("the provider no longer accepts this grant; the person must reconnect {connector}"),
        )
    }

    pub(crate) fn tool_changed() -> Self {
        Self::new(
            CallCode::ConnectorChanged,
            "the tool has changed since this was decided on; make the call again",
        )
    }

    pub(crate) fn unknown_tool() -> Self {
        Self::new(
            CallCode::UnknownTool,
            "no connector offers this tool; the list of tools has those that can be used",
        )
    }

    pub(crate) fn expired() -> Self {
        Self::new(CallCode::ApprovalExpired, "the person did not answer in time; nothing was sent")
    }

    pub(crate) fn rejected() -> Self {
        Self::new(
            CallCode::Rejected,
            "the person rejected this; do not make the call again unless they ask for it",
        )
    }

    pub(crate) fn session_ended() -> Self {
        Self::new(CallCode::SessionInactive, "the session has ended; open a new one")
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(
            CallCode::Interrupted,
            "the replica that was running this stopped before anything was changed; make the call again",
        )
    }

    pub(crate) fn unknown(cause: impl std::fmt::Display) -> Self {
        let advice = "it may have taken effect and will not be sent again, so check before repeating it";
        Self::new(CallCode::OutcomeUnknown, format!("{cause}; {advice}"))
    }

    /// Returns the message, followed by what the provider said.
    pub fn in_full(&self) -> String {
        self.provider_said
            .as_ref()
            .map_or_else(|| self.message.clone(), |said| format!("{}: {said}", self.message))
    }

    pub(crate) fn told_to_admin(mut self) -> Self {
        self.message.extend(self.for_admin.take().map(|more| format!(": {more}")));
        self
    }

    pub(crate) fn after(self, wait: Option<Duration>) -> Self {
        Self { retry_after: wait.map(|wait| wait.as_secs_f64().ceil() as u64), ..self }
    }
}

impl From<Denial> for CallFailure {
    fn from(denial: Denial) -> Self {
        let code = match denial {
            Denial::SessionInactive(_) => CallCode::SessionInactive,
            Denial::NotEntitled(_) => CallCode::NotEntitled,
            Denial::RateLimited(_) => CallCode::RateLimited,
            Denial::UsedUp(quota) => {
                return Self { quota: Some(quota), ..Self::new(CallCode::BudgetExhausted, denial) };
            }
            Denial::AuditUnavailable => CallCode::AuditUnavailable,
            Denial::Unavailable(_) => CallCode::Unavailable,
            Denial::PrivateAddress(_) => CallCode::PrivateAddress,
            Denial::RequestNotAllowed(_) => CallCode::AppMisconfigured,
            Denial::UpstreamFailed(what) => {
                return Self::new(CallCode::ProviderUnavailable, format!("the provider {what}"));
            }
            _ => CallCode::ProviderUnavailable,
        };
        Self::new(code, denial)
    }
}

impl From<StoreError> for CallFailure {
    fn from(error: StoreError) -> Self {
        tracing::error!(%error, "the broker cannot use the store");
        Self::new(CallCode::Unavailable, "Lockkeeper cannot use its database; try again shortly")
    }
}

impl From<KeyringError> for CallFailure {
    fn from(error: KeyringError) -> Self {
        StoreError::from(error).into()
    }
}

//! Defines the facts about a tool call that are kept for as long as the audit trail is.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Author, CallId, Effect, text::words};

words! {
    CallStatus {
        PendingApproval = "pending_approval",
        /// Only of a sandbox's request: it is sent when the sandbox is waiting for it, or sends it again.
        Approved = "approved",
        Running = "running",
        Done = "done",
        /// A rule, a limit or the person refused it.
        Denied = "denied",
        /// It could not be carried out, and did not take effect.
        Failed = "failed",
        /// It may have taken effect. It is never sent again.
        Unknown = "unknown",
    }
}

impl CallStatus {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::PendingApproval | Self::Approved | Self::Running)
    }
}

words! {
    /// Why a call was not done. Shared by replies, records and metrics: renaming one breaks users' alerts.
    CallCode {
        ToolOff = "tool_off",
        ApprovalRequired = "approval_required",
        Rejected = "rejected",
        ApprovalExpired = "approval_expired",
        TooManyApprovals = "too_many_approvals",
        ConnectorChanged = "connector_changed",
        SessionInactive = "session_inactive",
        NotEntitled = "not_entitled",
        BudgetExhausted = "budget_exhausted",
        RateLimited = "rate_limited",
        QuotaReached = "quota_reached",
        AuditUnavailable = "audit_unavailable",
        PrivateAddress = "private_address",
        InternetOff = "internet_off",
        HostNotAllowed = "host_not_allowed",
        HostDenied = "host_denied",
        PortNotAllowed = "port_not_allowed",
        RequestNotAllowed = "request_not_allowed",
        UnknownTool = "unknown_tool",
        InvalidArguments = "invalid_arguments",
        NotConnected = "not_connected",
        Reconnect = "reconnect",
        ScopeMissing = "scope_missing",
        AccountBlocked = "account_blocked",
        AppMisconfigured = "app_misconfigured",
        IssuerChanged = "issuer_changed",
        Throttled = "throttled",
        NotFound = "not_found",
        ProviderRefused = "provider_refused",
        ProviderUnavailable = "provider_unavailable",
        ChangedSince = "changed_since",
        FileGone = "file_gone",
        SizeLimit = "size_limit",
        TimeLimit = "time_limit",
        Repeated = "repeated",
        Interrupted = "interrupted",
        Unavailable = "unavailable",
        OutcomeUnknown = "outcome_unknown",
    }
}

impl CallCode {
    pub fn status(self) -> CallStatus {
        match self {
            Self::ToolOff
            | Self::ApprovalRequired
            | Self::Rejected
            | Self::ApprovalExpired
            | Self::TooManyApprovals
            | Self::ConnectorChanged
            | Self::SessionInactive
            | Self::NotEntitled
            | Self::BudgetExhausted
            | Self::RateLimited
            | Self::QuotaReached
            | Self::AuditUnavailable
            | Self::PrivateAddress
            | Self::InternetOff
            | Self::HostNotAllowed
            | Self::HostDenied
            | Self::PortNotAllowed
            | Self::RequestNotAllowed => CallStatus::Denied,
            Self::OutcomeUnknown => CallStatus::Unknown,
            _ => CallStatus::Failed,
        }
    }
}

/// Holds no argument, subject or body.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CallFacts {
    pub call: CallId,
    pub tool: String,
    /// What this call would do, once that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    pub outcome: CallStatus,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub recipients: Vec<Recipient>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub attachments: Vec<AttachmentFacts>,
    /// Covers the card, every step of the plan and every file's bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approved_by: Option<Author>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AttachmentFacts {
    pub name: String,
    pub size: Option<u64>,
    /// Null for a file that is shared where it lies, whose bytes never pass through Lockkeeper, and for
    /// the body of a sandbox's request.
    pub sha256: Option<String>,
}

/// Whom an outward call reaches: a mail address, or in brackets a crowd whose members cannot be listed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Recipient(String);

impl Recipient {
    /// `address` must have been checked already, so that it cannot begin with a bracket.
    pub fn address(address: &str) -> Self {
        Self(address.to_owned())
    }

    pub fn crowd(description: &str) -> Self {
        Self(format!("({description})"))
    }

    pub fn as_address(&self) -> Option<&str> {
        Some(self.0.as_str()).filter(|text| !text.starts_with('('))
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

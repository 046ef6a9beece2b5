//! Defines every reason for which the proxy refuses or cuts traffic.

use http::StatusCode;
use jiff::Timestamp;

use crate::{
    AlertKind, Allowance, ApprovalLink, BufferOwner, CallCode, Host, HumanDuration, Size, Target,
    address::Reserved, text::words,
};

/// A reason for refusing or cutting traffic. The sandbox sees the message, so no message holds a resolved address, a
/// rule or text from an origin.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("the request is malformed: {0}")]
    BadRequest(String),
    #[error("the request's body ended early")]
    BodyEndedEarly,
    #[error("the request head is larger than {0}; send fewer or shorter headers")]
    HeadTooLarge(Size),
    #[error("the request has more than {0} headers; send fewer")]
    TooManyHeaders(usize),
    #[error("sign in with the session id as the user and the sandbox token as the password")]
    SignInRequired,
    #[error("internet access is turned off; an administrator can turn it on")]
    InternetOff,
    #[error("{0} is not on the allowlist; an administrator can add it")]
    HostNotAllowed(Host),
    #[error("{0} is on the deny list; an administrator can remove it")]
    HostDenied(Host),
    #[error("port {port} is not allowed for {host}; an administrator can allow {0}", port = .0.port, host = .0.host)]
    PortNotAllowed(Target),
    #[error("{0}")]
    RequestNotAllowed(&'static str),
    #[error("no rule allows a push to {0:.200} here; an administrator can add it to the rule's `push`")]
    RefNotAllowed(String),
    #[error(
        "the package {0} is not allowed from this index; an administrator can change the rule's allow and deny"
    )]
    PackageNotAllowed(String),
    /// Its status is 404, so that an installer goes on to the next index.
    #[error("the package {0} comes from another of the session's indexes")]
    PackageElsewhere(String),
    #[error("the index lists no such file of the package {0}")]
    FileNotListed(String),
    /// Holds the package and its version, and the time at which that was published.
    #[error("{0} was published at {1}, and min_age is {2}; choose an older version, or wait")]
    PackageTooNew(String, Timestamp, HumanDuration),
    #[error(
        "the index gives no date for {0}, so min_age cannot be checked; an administrator can leave min_age out"
    )]
    PackageUndated(String),
    #[error(
        "this session has asked for {0} packages that do not exist, and may ask for no more; a new session can"
    )]
    TooManyMissingPackages(usize),
    #[error("the index's list of the package's files cannot be read: it {0}")]
    IndexUnreadable(&'static str),
    #[error("this waits for the person's approval {0} and can be sent again once they have agreed")]
    ApprovalPending(Box<ApprovalLink>),
    #[error("{0}")]
    ApprovalRequired(&'static str),
    #[error("the person has rejected {0}; do not try again unless they ask for it")]
    Rejected(&'static str),
    /// A card could not be made, or has ended unused. The code is the one that a tool call would have.
    #[error("{1}")]
    NotApproved(CallCode, String),
    #[error("a body of more than {0} cannot be shown for approval; an administrator can raise limits.file")]
    TooLargeToAsk(Size),
    #[error("the destination is {0}; only the operator can make an exception, in network.private_hosts")]
    PrivateAddress(Reserved),
    #[error("the TLS server name and the Host header must name {0}, where this connection goes")]
    NameMismatch(Host),
    /// Holds the place where the credential was found, such as `the header x-api-key`.
    #[error(
        "{0} holds a credential that is not this session's; send the placeholder, or an administrator can set \
         other_credentials: allow on the secret"
    )]
    ForeignCredential(String),
    /// This denial appears only in records, since the client has already gone.
    #[error(
        "the client {0}; it must trust its session's ca_bundle, or the host needs a rule with `inspect: false`"
    )]
    CertificateRefused(&'static str),
    #[error(
        "the origin asks for the client's own certificate, which cannot pass where the proxy looks inside TLS; the \
         host needs a rule with `inspect: false`"
    )]
    ClientCertificateRequired,
    #[error("{0}; the operator can change that")]
    NotEntitled(&'static str),
    #[error("{0}")]
    SessionInactive(&'static str),
    #[error("this passes the {0} limit of {1}; an administrator can raise limits.{0}")]
    TooLarge(Cap, Size),
    #[error(
        "a body of more than {0} can be signed only if x-amz-content-sha256 states its hash; send less at once"
    )]
    TooLargeToSign(Size),
    #[error("the organisation has used up its quota {0}; {advice}", advice = .0.advice())]
    UsedUp(Allowance),
    /// Holds the code of the underlying refusal, which the policy would not make for a session without private data.
    #[error(
        "this session holds private data, so after_private_read closes this route; a new session can use it"
    )]
    AfterPrivateRead(&'static str),
    #[error("{0}; try again shortly")]
    RateLimited(&'static str),
    #[error("{}; read or close some replies, and try again", .0.in_words())]
    BuffersFull(BufferOwner),
    #[error("the name {0} could not be resolved; check its spelling")]
    DnsFailed(Host),
    #[error("the origin {0}")]
    UpstreamFailed(&'static str),
    #[error("the parent proxy {0}")]
    ParentFailed(&'static str),
    #[error("the {0} time limit of {1} has passed")]
    TimeLimit(Timer, HumanDuration),
    #[error("the audit trail cannot take more records, and nothing passes unrecorded; try again shortly")]
    AuditUnavailable,
    #[error("the secret {0} cannot be loaded; an administrator can supply it again")]
    CredentialUnavailable(String),
    /// A request to the host of an `aws` secret is not one that the secret may sign.
    #[error("{0}")]
    NotSigned(String),
    /// A request under a connector's grant is not one of the connector's listed reads.
    #[error("{0}")]
    UseTool(String),
    /// A secret's credential, or the actor's token for a connector, cannot be obtained.
    #[error("{0}")]
    NoToken(String),
    #[error("{0}; try again shortly")]
    Unavailable(&'static str),
}

words! {
    /// A limit on bytes, by its key in the policy.
    Cap {
        Upload = "upload",
        Download = "download",
        SessionUpload = "session_upload",
        SessionDownload = "session_download",
    }
}

words! {
    /// A limit on time, by its key in the policy or the settings.
    Timer {
        Head = "head",
        Lookup = "lookup",
        Connect = "connect",
        Idle = "idle",
        Duration = "duration",
        CallDuration = "call_duration",
    }
}

impl Denial {
    pub const AMBIGUOUS: Self = Self::RequestNotAllowed(
        "the origin could take this for another method or path; send it with no `..`, encoded separator, \
         upgrade or override",
    );

    pub const HOST_REJECTED: Self = Self::Rejected("this host for the session");

    /// The codes of the failures that a rule with `inspect: false` may fix.
    pub const MAY_COME_OF_INSPECTION: [&str; 3] =
        ["certificate_refused", "client_certificate_required", "upstream_failed"];
    /// The codes of the refusals that one more allow rule could fix.
    pub const FOR_WANT_OF_A_RULE: [&str; 4] =
        ["host_not_allowed", "port_not_allowed", "internet_off", "approval_required"];
    pub const UNKNOWN_ISSUER: Self = Self::UpstreamFailed(
        "has a certificate from an unknown issuer; the operator can trust one in network.extra_ca_files",
    );
    pub const NO_HANDSHAKE: Self = Self::UpstreamFailed("did not complete a TLS handshake");

    /// Whether a record with this code and reason describes a failure that might not have happened without inspection.
    /// The client may trust a root that the proxy does not, or support older ciphers.
    pub fn comes_of_inspection(code: &str, reason: Option<&str>) -> bool {
        let is_of_tls = |reason| {
            [Self::UNKNOWN_ISSUER, Self::NO_HANDSHAKE].iter().any(|denial| denial.to_string() == reason)
        };
        Self::MAY_COME_OF_INSPECTION.contains(&code)
            && (code != "upstream_failed" || reason.is_some_and(is_of_tls))
    }

    /// The code that replies, audit records and metrics share. Renaming a code breaks users' alerts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::BadRequest(_) | Self::BodyEndedEarly => "bad_request",
            Self::SignInRequired => "sign_in_required",
            Self::InternetOff => "internet_off",
            Self::HostNotAllowed(_) => "host_not_allowed",
            Self::HostDenied(_) => "host_denied",
            Self::PortNotAllowed(_) => "port_not_allowed",
            Self::ApprovalPending(_) => "approval_pending",
            Self::ApprovalRequired(_) => "approval_required",
            Self::Rejected(_) => "rejected",
            Self::NotApproved(code, _) => code.as_str(),
            Self::RequestNotAllowed(_)
            | Self::RefNotAllowed(_)
            | Self::FileNotListed(_)
            | Self::NotSigned(_)
            | Self::UseTool(_) => "request_not_allowed",
            Self::PackageNotAllowed(_) => "package_not_allowed",
            Self::PackageElsewhere(_) => "package_elsewhere",
            Self::PackageTooNew(..) => "package_too_new",
            Self::PackageUndated(_) => "package_undated",
            Self::TooManyMissingPackages(_) => AlertKind::MissingPackages.as_str(),
            Self::IndexUnreadable(_) => "index_unreadable",
            Self::PrivateAddress(_) => "private_address",
            Self::NameMismatch(_) => "name_mismatch",
            Self::ForeignCredential(_) => "foreign_credential",
            Self::CertificateRefused(_) => "certificate_refused",
            Self::ClientCertificateRequired => "client_certificate_required",
            Self::NotEntitled(_) => "not_entitled",
            Self::SessionInactive(_) => "session_inactive",
            Self::AfterPrivateRead(code) => code,
            Self::TooLarge(Cap::SessionUpload | Cap::SessionDownload, _) | Self::UsedUp(_) => {
                "budget_exhausted"
            }
            Self::TooLarge(..)
            | Self::TooLargeToSign(_)
            | Self::TooLargeToAsk(_)
            | Self::HeadTooLarge(_)
            | Self::TooManyHeaders(_) => "size_limit",
            Self::RateLimited(_) | Self::BuffersFull(_) => "rate_limited",
            Self::DnsFailed(_) | Self::TimeLimit(Timer::Lookup, _) => "dns_failed",
            Self::UpstreamFailed(_) => "upstream_failed",
            Self::ParentFailed(_) => "parent_proxy_failed",
            Self::TimeLimit(..) => "time_limit",
            Self::AuditUnavailable => "audit_unavailable",
            Self::CredentialUnavailable(_) | Self::NoToken(_) => "credential_unavailable",
            Self::Unavailable(_) => "unavailable",
        }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadRequest(_) | Self::BodyEndedEarly => StatusCode::BAD_REQUEST,
            Self::HeadTooLarge(_) | Self::TooManyHeaders(_) => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::SignInRequired => StatusCode::PROXY_AUTHENTICATION_REQUIRED,
            Self::TooLarge(Cap::Upload, _) | Self::TooLargeToSign(_) | Self::TooLargeToAsk(_) => {
                StatusCode::PAYLOAD_TOO_LARGE
            }
            Self::RateLimited(_) | Self::BuffersFull(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::TooLarge(Cap::Download, _)
            | Self::DnsFailed(_)
            | Self::UpstreamFailed(_)
            | Self::ParentFailed(_)
            | Self::IndexUnreadable(_)
            | Self::ClientCertificateRequired => StatusCode::BAD_GATEWAY,
            Self::PackageElsewhere(_) => StatusCode::NOT_FOUND,
            Self::TimeLimit(Timer::Head, _) => StatusCode::REQUEST_TIMEOUT,
            Self::TimeLimit(..) => StatusCode::GATEWAY_TIMEOUT,
            Self::AuditUnavailable
            | Self::CredentialUnavailable(_)
            | Self::NoToken(_)
            | Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::FORBIDDEN,
        }
    }

    /// The error type for `Proxy-Status` (RFC 9209, section 2.3).
    pub fn proxy_error(&self) -> &'static str {
        match self {
            Self::BadRequest(_)
            | Self::BodyEndedEarly
            | Self::HeadTooLarge(_)
            | Self::TooManyHeaders(_)
            | Self::TimeLimit(Timer::Head, _) => "http_request_error",
            Self::PrivateAddress(_) => "destination_ip_prohibited",
            Self::TooLarge(Cap::Download, _) => "http_response_body_size",
            Self::DnsFailed(_) => "dns_error",
            Self::IndexUnreadable(_) => "http_protocol_error",
            Self::UpstreamFailed(_) | Self::ParentFailed(_) => "destination_unavailable",
            Self::ClientCertificateRequired => "tls_alert_received",
            Self::TimeLimit(Timer::Lookup, _) => "dns_timeout",
            Self::TimeLimit(Timer::Connect, _) => "connection_timeout",
            Self::TimeLimit(..) => "http_response_timeout",
            Self::AuditUnavailable
            | Self::CredentialUnavailable(_)
            | Self::NoToken(_)
            | Self::Unavailable(_) => "proxy_internal_error",
            _ => "http_request_denied",
        }
    }

    /// The name of the limit that was reached, if any.
    pub fn limit(&self) -> Option<&'static str> {
        match self {
            Self::TooLarge(cap, _) => Some(cap.as_str()),
            Self::TimeLimit(timer, _) => Some(timer.as_str()),
            Self::UsedUp(allowance) => Some(allowance.as_str()),
            Self::TooLargeToAsk(_) => Some("file"),
            Self::HeadTooLarge(_) => Some("head"),
            Self::TooManyHeaders(_) => Some("headers"),
            Self::BuffersFull(_) => Some("buffered"),
            _ => None,
        }
    }
}

//! Defines the records of the audit trail.

pub(crate) mod alert;
pub(crate) mod author;
pub(crate) mod call;
pub(crate) mod package;
pub(crate) mod redact;
pub(crate) mod trace;

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use self::redact::redact;
use crate::{
    Actor, Author, CallFacts, CallId, ContentFacts, Labels, PackageFacts, SessionId, SessionSpec,
    TraceParent, address::ConnectBy, text::words,
};

const LONGEST_PATH: usize = 512;
/// A download also sends requests and acknowledgements. One byte sent for this many bytes received is put down to that.
const DOWNLOAD_CREDIT: u64 = 16;

/// Returns the bytes sent, less those that downloading explains.
pub fn net_upload(up: u64, down: u64) -> u64 {
    up.saturating_sub(down / DOWNLOAD_CREDIT)
}

/// Borrows what it names, since one is written for every request. It has no field for a query
/// string, a body, or any header but `traceparent`.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Record<'a> {
    /// When it began.
    #[schema(value_type = String, format = DateTime)]
    #[serde(serialize_with = "in_milliseconds")]
    pub time: Timestamp,
    pub kind: Kind,
    pub session: Option<&'a SessionId>,
    pub actor: Option<&'a Actor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub labels: Option<&'a Labels>,
    pub host: Option<&'a str>,
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<&'a str>,
    /// `deny` when the proxy answered in the origin's place and sent it nothing.
    pub decision: Decision,
    /// Why it was refused or cut, or would have been but for `report_only`.
    pub code: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub near_miss: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub report_only: bool,
    /// The client did not use the proxy, and came in by transparent mode.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub transparent: bool,
    /// The sandbox's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub source: Option<IpAddr>,
    /// The address that was dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    /// The connection went through the parent proxy. With `name`, the address guard never saw the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_proxy: Option<ConnectBy>,
    /// The request's `traceparent` header, if it was well formed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub traceparent: Option<&'a TraceParent>,
    /// The origin's status code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The names of the secrets that were set on the request.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(required = false)]
    pub secrets: &'a [&'a str],
    /// The names of the secrets that the origin sent back, and that were masked.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(required = false)]
    pub echoed: &'a [&'a str],
    /// The names of the secrets whose placeholders went to the origin as they were.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(required = false)]
    pub unreplaced: &'a [&'a str],
    /// The origin asked for the client's own certificate, and got none.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub client_certificate_asked: bool,
    /// A reply paused inside a secret's beginning, and the rest never came.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub guessed_at: bool,
    /// The connector whose token was used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connector: Option<&'a str>,
    #[serde(flatten)]
    pub call: Option<&'a CallFacts>,
    /// The card that a sandbox's request waits for, or with which it was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<&'a CallId>,
    #[serde(flatten)]
    pub content: Option<&'a ContentFacts>,
    #[serde(flatten)]
    pub package: Option<&'a PackageFacts>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Of an `uploading` record, what has been sent since the last one. Of a closing record, the sum of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noted_up: Option<u64>,
    /// The same for what has been received.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noted_down: Option<u64>,
    /// It is an opening record, or the closing record of one. Totals count the pair once, at the opening.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub opened: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// How many refusals or tools this record stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// Up to five of the hosts that those refusals named. If `host` is set, they all named that one.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    #[schema(required = false)]
    pub hosts: &'a [&'a str],
    /// Who made the change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<&'a Author>,
    /// What was changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<BTreeMap<&'a str, String>>,
}

impl<'a> Record<'a> {
    pub fn new(time: Timestamp, kind: Kind) -> Self {
        Self {
            time,
            kind,
            session: None,
            actor: None,
            labels: None,
            host: None,
            port: None,
            method: None,
            path: None,
            decision: Decision::Allow,
            code: None,
            reason: None,
            rule: None,
            near_miss: None,
            limit: None,
            report_only: false,
            transparent: false,
            source: None,
            address: None,
            parent_proxy: None,
            traceparent: None,
            status: None,
            secrets: &[],
            echoed: &[],
            unreplaced: &[],
            client_certificate_asked: false,
            guessed_at: false,
            connector: None,
            call: None,
            approval: None,
            content: None,
            package: None,
            bytes_up: 0,
            bytes_down: 0,
            noted_up: None,
            noted_down: None,
            opened: false,
            duration_ms: None,
            end: None,
            count: None,
            hosts: &[],
            by: None,
            detail: None,
        }
    }

    pub fn of_session(self, id: &'a SessionId, spec: &'a SessionSpec) -> Self {
        let labels = Some(&spec.labels).filter(|labels| !labels.is_empty());
        Self { session: Some(id), actor: Some(&spec.actor), labels, ..self }
    }

    /// Calls `keep` with a redacted copy of the record, which is safe to store. The actor and a call's recipients are
    /// not redacted.
    pub fn redacted<T>(&self, keep: impl FnOnce(&Record<'_>) -> T) -> T {
        fn first(text: &str, bytes: usize) -> &str {
            text.split_at(text.floor_char_boundary(bytes)).0
        }
        // The path is cut to its final length only after redaction, since half a key would not be recognised.
        let path = self.path.map(|path| redact(first(path, 8 * LONGEST_PATH)));
        let reason = self.reason.map(redact);
        let call = self.call.map(|facts| {
            let mut facts = facts.clone();
            for text in facts.attachments.iter_mut().map(|file| &mut file.name).chain([&mut facts.tool]) {
                *text = redact(text).into_owned();
            }
            facts
        });
        let package = self
            .package
            .map(|facts| PackageFacts { package: redact(&facts.package).into_owned(), ..facts.clone() });
        let path = path.as_deref().map(|path| first(path, LONGEST_PATH));
        keep(&Record {
            path,
            reason: reason.as_deref(),
            call: call.as_ref(),
            package: package.as_ref(),
            ..self.clone()
        })
    }

    /// Whether the record coalesces refusals at several hosts, and so has no count for any single host.
    pub fn has_uncounted_hosts(&self) -> bool {
        self.host.is_none() && self.hosts.len() > 1
    }

    pub fn with_detail(self, detail: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        Self {
            detail: Some(detail.into_iter().collect::<BTreeMap<_, _>>()).filter(|detail| !detail.is_empty()),
            ..self
        }
    }
}

/// Writes a time with exactly three decimals, so that times sort as text.
fn in_milliseconds<S: serde::Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

words! {
    Kind {
        Request = "request",
        Tunnel = "tunnel",
        /// A tunnel that is still open after a second. Its closing record follows.
        TunnelOpened = "tunnel_opened",
        /// The same for a request, or a WebSocket.
        RequestOpened = "request_opened",
        /// A request or tunnel that is still open has sent more since its last record.
        Uploading = "uploading",
        /// A name that the DNS stub refused.
        Lookup = "lookup",
        /// Stands for `count` refusals with one code, at one destination if it has a `host`.
        Refusals = "refusals",
        /// A call has ended, however it did.
        Call = "call",
        CallAsked = "call_asked",
        /// A call that changes something has been allowed or approved, and is about to be sent.
        CallSending = "call_sending",
        /// A person has been asked about a sandbox's request, or about a host.
        ApprovalAsked = "approval_asked",
        /// The person has approved a sandbox's request.
        ApprovalGiven = "approval_given",
        /// An approved request is about to be sent.
        ApprovalUsed = "approval_used",
        /// Such a card has been rejected, has expired or has been withdrawn, or its request has been sent.
        ApprovalEnded = "approval_ended",
        /// The person has allowed a host for their session.
        HostAllowed = "host_allowed",
        OrgCreated = "org_created",
        OrgChanged = "org_changed",
        OrgDeleted = "org_deleted",
        KeyCreated = "key_created",
        KeyRevoked = "key_revoked",
        PolicyChanged = "policy_changed",
        ListSet = "list_set",
        ListDeleted = "list_deleted",
        SecretSet = "secret_set",
        SecretDeleted = "secret_deleted",
        SecretTested = "secret_tested",
        /// A token or role credentials have been obtained for a secret, or a person's token has been refreshed.
        TokenMinted = "token_minted",
        /// No session needs a GitHub App's token, so it is no longer sent. Its revocation follows.
        TokenRetired = "token_retired",
        /// A GitHub App's token has been revoked. If the record has a `code`, GitHub could not be told.
        TokenRevoked = "token_revoked",
        ConnectorSet = "connector_set",
        ConnectorDeleted = "connector_deleted",
        ConnectorConsented = "connector_consented",
        ConnectorTested = "connector_tested",
        /// An admin has had an MCP server's tools read again.
        ConnectorRefreshed = "connector_refreshed",
        /// An MCP server has shown tools that have never been reviewed.
        ToolSeen = "tool_seen",
        /// An alert: it has shown reviewed tools with other definitions.
        ToolChanged = "tool_changed",
        ToolReviewed = "tool_reviewed",
        ToolForgotten = "tool_forgotten",
        /// An MCP server's authorization server has been pinned, or registered with.
        IssuerSet = "issuer_set",
        /// An alert: it has named another.
        IssuerChanged = "issuer_changed",
        /// It wants wider scopes, which the person's next sign-in will ask for.
        ScopesWanted = "scopes_wanted",
        ConnectionMade = "connection_made",
        /// The provider no longer honours its grant.
        ConnectionLost = "connection_lost",
        ConnectionRemoved = "connection_removed",
        PersonTokenCreated = "person_token_created",
        AuthorityAdded = "authority_added",
        AuthorityRemoved = "authority_removed",
        SignInLinkCreated = "sign_in_link_created",
        /// To the console.
        SignedIn = "signed_in",
        SignedOut = "signed_out",
        SessionCreated = "session_created",
        SessionRestricted = "session_restricted",
        /// It is about to be handed private data for the first time, by a connector or with a `private` secret.
        SessionMarkedPrivate = "session_marked_private",
        SessionRested = "session_rested",
        SessionResumed = "session_resumed",
        SessionEnded = "session_ended",
        AddressBound = "address_bound",
        AddressReleased = "address_released",
        AlertRaised = "alert_raised",
        AlertAcknowledged = "alert_acknowledged",
        WebhookSet = "webhook_set",
        WebhookDeleted = "webhook_deleted",
        WebhookTested = "webhook_tested",
        /// A delivery has been given up.
        DeliveryFailed = "delivery_failed",
        TrailRead = "trail_read",
        TrailExported = "trail_exported",
        TrailPruned = "trail_pruned",
        /// A replica stopped without warning, and the interval that this names may be incomplete.
        TrailGap = "trail_gap",
        ReportRead = "report_read",
        /// The operator has looked at the organisation's keys.
        OperatorAccess = "operator_access",
    }
}

impl Kind {
    /// The kinds of change that people make. Such records are few, compared with those that programs make for each
    /// session.
    pub const ADMINISTRATIVE: &[Self] = &[
        Self::OrgCreated,
        Self::OrgChanged,
        Self::KeyCreated,
        Self::KeyRevoked,
        Self::PolicyChanged,
        Self::ListSet,
        Self::ListDeleted,
        Self::SecretSet,
        Self::SecretDeleted,
        Self::ConnectorSet,
        Self::ConnectorDeleted,
        Self::ConnectorConsented,
        Self::ToolReviewed,
        Self::ToolForgotten,
        Self::ConnectionRemoved,
        Self::AuthorityAdded,
        Self::AuthorityRemoved,
        Self::AlertAcknowledged,
        Self::WebhookSet,
        Self::WebhookDeleted,
    ];
}

words! {
    Decision { Allow = "allow", Deny = "deny" }
}

words! {
    /// How a request or tunnel ended.
    End {
        Complete = "complete",
        Refused = "refused",
        /// The proxy stopped it after it had begun.
        Cut = "cut",
        ClientClosed = "client_closed",
        OriginFailed = "origin_failed",
    }
}

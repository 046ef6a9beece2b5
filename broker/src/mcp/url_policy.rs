//! Checks every URL of an MCP server against the policy, whether an admin wrote the URL or the server named
//! it, and sends the requests that are allowed.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header, response};
use lockkeeper_audit::Trail;
use lockkeeper_dial::{CappedBody, Client, Coding, Decoder, Retry, SendError};
use lockkeeper_policy::{
    Allowed, CallCode, Decision, Denial, Kind, Lists, Record, Refused, Rulebook, Target, Traffic, decide,
};
use lockkeeper_state::Org;
use serde_json::Value;
use url::Url;

use super::misbehaved;
use crate::{
    Connectors,
    connections::ConnectorCtx,
    failure::{CallFailure, Result},
    now,
    providers::client::unreadable,
};

const LONGEST_URL: usize = 2048;
/// The time limit for one OAuth request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_DOCUMENT: u64 = 256 << 10;
const MOST_REDIRECTS: usize = 3;

/// A URL that `mcp.egress` allows for one method. Its address is checked when it is connected to.
pub(crate) struct AllowedUrl {
    method: Method,
    uri: Uri,
    pub allowed: Allowed,
}

impl Connectors {
    /// Parses a server's URL into the form in which it will be sent. The error says what is wrong without
    /// quoting the URL.
    pub fn check_server_url(text: &str) -> std::result::Result<Url, &'static str> {
        let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "https" | "http"));
        let url = url.ok_or("write a whole https:// URL")?;
        if url.as_str().len() > LONGEST_URL {
            Err("a URL has at most 2048 characters")
        } else if !url.username().is_empty() || url.password().is_some() {
            Err("a URL cannot hold a user or a password; supply credentials as headers")
        } else if url.fragment().is_some() {
            Err("a URL cannot have a #fragment")
        } else {
            Ok(url)
        }
    }
}

/// Sends one connector's requests, each only to a URL that the policy's `mcp.egress` allows.
#[derive(Clone, Copy)]
pub(crate) struct McpEgress<'a> {
    org: &'a Org,
    client: &'a Client,
    trail: &'a Trail,
    connector_name: &'a str,
    /// An `mcp.egress` that is not saved yet, with its lists. It decides in place of the organisation's.
    pub draft: Option<(&'a Rulebook, &'a Lists)>,
}

impl ConnectorCtx {
    pub(crate) fn egress(&self) -> McpEgress<'_> {
        McpEgress {
            org: &self.org,
            client: &self.org_cache.client,
            trail: &self.connectors.trail,
            connector_name: &self.connector.name,
            draft: None,
        }
    }
}

impl McpEgress<'_> {
    pub(crate) fn allow(self, method: Method, url: &str) -> Result<AllowedUrl> {
        let (uri, target) = parse(url)?;
        let request = lockkeeper_policy::Request::new(&method, &uri, &HeaderMap::new());
        let traffic = Traffic::Request(&request);
        let allowed = match self.draft {
            Some((rulebook, lists)) => decide(rulebook, &[], lists, &target, traffic),
            None => self.org.decide_mcp(&target, traffic),
        };
        Ok(AllowedUrl { method, uri, allowed: allowed.map_err(by_policy)? })
    }

    /// Checks that both the policy and the host's address currently allow a request to `url`. It does not connect.
    pub(crate) async fn check(self, method: Method, url: &str) -> Result<()> {
        let checked = async {
            let AllowedUrl { uri, allowed, .. } = self.allow(method, url)?;
            Ok(self.client.check(&allowed, uri.scheme_str() == Some("https")).await?)
        };
        let outcome = checked.await;
        if let Err(failure) = &outcome
            && self.draft.is_none()
        {
            self.record_refusal(url, failure);
        }
        outcome
    }

    /// Sends a request to an allowed URL. The response's body is decompressed as it is read.
    pub(super) async fn send(
        self,
        to: &AllowedUrl,
        mut headers: HeaderMap,
        body: Bytes,
        retry: Retry,
    ) -> std::result::Result<Response<CappedBody>, SendError> {
        headers.insert(header::USER_AGENT, HeaderValue::from_static("Lockkeeper"));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut request = Request::new(body);
        *request.method_mut() = to.method.clone();
        *request.uri_mut() = to.uri.clone();
        *request.headers_mut() = headers;
        let mut response = self.client.send(&to.allowed, request, retry).await?;
        if let Some(coding) =
            response.headers().get(header::CONTENT_ENCODING).filter(|coding| *coding != "identity")
        {
            let denial = Denial::UpstreamFailed("packed its reply in a way that we do not read");
            // The other codings need windows of several megabytes, which a server could force every call to hold.
            let coding = Coding::named(coding.as_bytes())
                .filter(|coding| matches!(coding, Coding::Gzip | Coding::Deflate));
            response
                .body_mut()
                .decode_with(Decoder::new(coding.ok_or(SendError { denial, maybe_sent: true })?));
        }
        Ok(response)
    }

    /// Sends an OAuth request, without following redirects. The returned body is null if it is not JSON.
    pub(crate) async fn fetch(
        self,
        method: Method,
        url: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<(response::Parts, Value)> {
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json"));
        let retry = if method == Method::GET { Retry::Idempotent } else { Retry::Never };
        let exchange = async {
            let sent = self.send(&self.allow(method, url)?, headers, body, retry).await;
            let (head, mut body) = sent.map_err(|error| error.denial)?.into_parts();
            let body =
                body.whole(LARGEST_DOCUMENT).await.map_err(|error| unreadable(error, LARGEST_DOCUMENT))?;
            Ok((head, serde_json::from_slice(&body).unwrap_or_default()))
        };
        let late = |_| Err(misbehaved("or its sign-in service did not answer in time; try again shortly"));
        let fetched = tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or_else(late);
        fetched.inspect_err(|failure| self.record_refusal(url, failure))
    }

    /// Fetches a JSON object with no credential, following redirects. Returns `None` if there is no object at `url`.
    pub(super) async fn document(self, url: &str) -> Result<Option<Value>> {
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let (head, document) = self.fetch(Method::GET, &url, HeaderMap::new(), Bytes::new()).await?;
            let location = head.headers.get(header::LOCATION).filter(|_| head.status.is_redirection());
            match location.and_then(|location| Url::parse(&url).ok()?.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next.into(),
                None if head.status.is_server_error() => {
                    return Err(misbehaved(format_args!(
                        "answered {} for its OAuth metadata",
                        head.status.as_u16()
                    )));
                }
                None => {
                    return Ok(
                        Some(document).filter(|document| head.status.is_success() && document.is_object())
                    );
                }
            }
        }
        Err(misbehaved("redirects too often for its OAuth metadata"))
    }

    /// Records a denied request in the trail. Such a request is not part of a call, so it has no other record.
    fn record_refusal(self, url: &str, failure: &CallFailure) {
        if failure.code.status() == lockkeeper_policy::CallStatus::Denied
            && let Ok((_, target)) = parse(url)
        {
            self.record(Record {
                host: Some(target.host.as_str()),
                port: Some(target.port),
                decision: Decision::Deny,
                code: Some(failure.code.as_str()),
                reason: Some(&failure.message),
                ..Record::new(now(), Kind::Request)
            });
        }
    }

    pub(super) fn record(self, record: Record<'_>) {
        if let Ok(permit) = self.trail.buffer(&self.org.id).reserve() {
            permit.write(&Record { connector: Some(self.connector_name), ..record });
        }
    }
}

fn parse(url: &str) -> Result<(Uri, Target)> {
    let unusable = |advice| {
        CallFailure::new(
            CallCode::ProviderRefused,
            format!("the server named a URL that cannot be used: {advice}"),
        )
    };
    let url = Connectors::check_server_url(url).map_err(unusable)?;
    let uri: Option<Uri> = url.as_str().parse().ok();
    uri.and_then(|uri| Target::of_url(&uri).ok().map(|(target, _)| (uri, target)))
        .ok_or_else(|| unusable("its host is malformed"))
}

fn by_policy(Refused { denial, .. }: Refused) -> CallFailure {
    let code = match denial {
        Denial::InternetOff => CallCode::InternetOff,
        Denial::HostNotAllowed(_) => CallCode::HostNotAllowed,
        Denial::HostDenied(_) => CallCode::HostDenied,
        Denial::PortNotAllowed(_) => CallCode::PortNotAllowed,
        Denial::RequestNotAllowed(_) => CallCode::RequestNotAllowed,
        _ => return denial.into(),
    };
    CallFailure::new(code, format!("under the policy's mcp.egress, {denial}"))
}

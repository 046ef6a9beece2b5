//! Builds the responses with which the proxy refuses, and closes a connection so that the last response arrives.

use std::time::Duration;

use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE},
};
use hyper::ext::ReasonPhrase;
use lockkeeper_dial::Peer;
use lockkeeper_policy::{Denial, Reservation};
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{outbox::Outbox, response_body::ResponseBody};
use crate::{
    Proxy,
    client_stream::{Io, read_more},
};

const LINGER: Duration = Duration::from_secs(2);

pub(crate) const DENIAL: HeaderName = HeaderName::from_static("lockkeeper-denial");

pub(crate) const APPROVAL: HeaderName = HeaderName::from_static("lockkeeper-approval");
/// A TLS `access_denied` alert, which is all that can be said to a client in mid-handshake.
pub(crate) const TLS_ALERT: &[u8] = b"\x15\x03\x03\x00\x02\x02\x31";

/// The form of a refusal's body. AWS's SDKs show the cause of an error only if it comes in their service's own form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BodyFormat {
    Text,
    S3,
    AwsQuery,
}

impl BodyFormat {
    pub fn for_request(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let signature = text(AUTHORIZATION);
        if !signature.starts_with("AWS4-") {
            Self::Text
        } else if signature.contains("/s3/aws4_request") {
            Self::S3
        } else if text(CONTENT_TYPE).starts_with("application/x-www-form-urlencoded") {
            Self::AwsQuery
        } else {
            Self::Text
        }
    }

    fn content_type(self) -> &'static str {
        if self == Self::Text { "text/plain; charset=utf-8" } else { "application/xml" }
    }

    fn body(self, denial: &Denial) -> String {
        let code = denial.code();
        let sentence = format!("Lockkeeper did not pass this on ({code}): {denial}.");
        let error = || {
            let message = sentence.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>")
        };
        match self {
            Self::Text => format!("{sentence}\n"),
            Self::S3 => format!("{}\n", error()),
            Self::AwsQuery => format!("<ErrorResponse>{}</ErrorResponse>\n", error()),
        }
    }
}

/// Builds the response for a refusal. `reservation` is held until the body has been written.
pub(crate) fn response(
    denial: &Denial,
    format: BodyFormat,
    closes: bool,
    reservation: Option<Reservation>,
) -> Response<ResponseBody> {
    let body = format.body(denial);
    let fields = fields(denial, format, body.len(), closes);
    let mut response = Response::new(ResponseBody::Own(Some(Outbox::new(reservation).piece(body.into()))));
    *response.status_mut() = denial.status();
    let field = |(name, value): (&str, String)| {
        Some((name.parse::<HeaderName>().ok()?, HeaderValue::try_from(value).ok()?))
    };
    response.headers_mut().extend(fields.filter_map(field));
    if let Ok(phrase) = ReasonPhrase::try_from(reason_phrase(denial)) {
        response.extensions_mut().insert(phrase);
    }
    response
}

/// Builds a refusal for a client that reads only a 200 with a `body` in its own protocol. The headers still say that
/// the request was refused.
pub(crate) fn in_protocol(
    denial: &Denial,
    content_type: HeaderValue,
    body: Vec<u8>,
) -> Response<ResponseBody> {
    let mut headers = std::mem::take(response(denial, BodyFormat::Text, false, None).headers_mut());
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(CONTENT_LENGTH, body.len().into());
    let mut response = Response::new(ResponseBody::Own(Some(Outbox::new(None).piece(body.into()))));
    *response.headers_mut() = headers;
    response
}

/// Builds the response for a refusal as bytes, for a socket that no HTTP server is serving.
pub(crate) fn raw(denial: &Denial, to_head: bool, closes: bool) -> Vec<u8> {
    let body = BodyFormat::Text.body(denial);
    let fields: String = fields(denial, BodyFormat::Text, body.len(), closes)
        .map(|(name, value)| format!("{name}: {value}\r\n"))
        .collect();
    let body = if to_head { "" } else { &body };
    format!("HTTP/1.1 {} {}\r\n{fields}\r\n{body}", denial.status().as_str(), reason_phrase(denial)).into()
}

/// Writes `final_bytes` and closes. Closing with bytes unread sends a reset that can overtake the final bytes, so this
/// reads on for a moment (RFC 9112, section 9.6). Meanwhile the socket holds a `PreAuthPermit`, and counts against no
/// session.
pub(crate) async fn lingering_close(proxy: &Proxy, peer: Peer, mut io: impl Io, final_bytes: &[u8]) {
    let mut pre_auth_permit = proxy.pre_auth.enter(peer.ip);
    let linger = async {
        io.write_all(final_bytes).await?;
        io.shutdown().await?;
        let mut unread = Vec::new();
        while read_more(&mut io, &mut unread).await? > 0 {
            unread.clear();
        }
        std::io::Result::Ok(())
    };
    tokio::select! {
        biased;
        _ = timeout(LINGER, linger) => {}
        () = pre_auth_permit.evicted() => {}
    }
}

fn fields(
    denial: &Denial,
    format: BodyFormat,
    length: usize,
    closes: bool,
) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let when = |applies: bool, name, value: &str| applies.then(|| (name, value.to_owned()));
    let status = format!("lockkeeper; error={}; details=\"{}\"", denial.proxy_error(), denial.code());
    [
        when(true, "Lockkeeper-Denial", denial.code()),
        if let Denial::ApprovalPending(link) = denial {
            when(true, "Lockkeeper-Approval", &link.url)
        } else {
            None
        },
        when(true, "Proxy-Status", &status),
        when(*denial == Denial::SignInRequired, "Proxy-Authenticate", "Basic realm=\"lockkeeper\""),
        when(denial.status() == StatusCode::TOO_MANY_REQUESTS, "Retry-After", "1"),
        when(true, "Cache-Control", "no-store"),
        when(true, "Content-Type", format.content_type()),
        when(true, "Content-Length", &length.to_string()),
        when(closes, "Connection", "close"),
    ]
    .into_iter()
    .flatten()
}

/// Puts the cause in the reason phrase, since many clients show nothing else of a refused CONNECT.
fn reason_phrase(denial: &Denial) -> String {
    let sentence = denial.to_string();
    let cause =
        sentence.split(';').next().unwrap_or_default().replace(|c: char| !matches!(c, ' '..='~'), "?");
    format!("{} ({}: {cause})", denial.status().canonical_reason().unwrap_or_default(), denial.code())
}

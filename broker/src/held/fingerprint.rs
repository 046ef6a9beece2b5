//! Recognises a request that repeats one which has a card.
//!
//! A client that tries again signs and dates its request anew. Those parts are left out of the fingerprint. They
//! cannot carry anything out, since what is sent is always the request that was frozen first.

use http::{
    HeaderName,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use lockkeeper_policy::{Content, Push};
use lockkeeper_state::{Session, approvals::HeldRequest};
use lockkeeper_store::{Keyring, TokenHash, hex};
use serde_json::{Value, json};

use super::multipart;
use crate::failure::Result;

/// The headers that differ from one attempt to the next. A name that ends in a hyphen stands for all that begin so.
const OF_ONE_ATTEMPT: [&str; 30] = [
    // Framing.
    "content-length",
    "expect",
    // Dates and signatures.
    "date",
    "dpop",
    "signature",
    "signature-input",
    "x-amz-date",
    "x-goog-date",
    "x-ms-date",
    // Ids of a trace, an attempt or a process.
    "amz-sdk-",
    "b3",
    "baggage",
    "idempotency-key",
    "newrelic",
    "npm-session",
    "request-id",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "uber-trace-id",
    // botocore lists its features there in another order in each process.
    "user-agent",
    "x-amzn-trace-id",
    "x-b3-",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-datadog-",
    "x-goog-api-client",
    "x-ms-client-request-id",
    "x-request-id",
    "x-stainless-retry-count",
];

/// Returns the fingerprint of a request whose body has the digest `body`.
pub(super) fn of_request(
    keyring: &Keyring,
    session: &Session,
    request: &HeldRequest,
    body: Value,
) -> Result<TokenHash> {
    let HeldRequest { target, is_tls, method, uri, headers, credentials, .. } = request;
    let is_multipart = multipart::boundary(headers).is_some();
    let mut lasting = Vec::new();
    for (name, value) in headers.iter().filter(|(name, _)| !is_of_one_attempt(name)) {
        let text = value.to_str().unwrap_or_default();
        let value = match *name {
            CONTENT_TYPE if is_multipart => {
                Vec::from_iter(text.split(';').filter(|parameter| !multipart::is_boundary(parameter)))
                    .join(";")
            }
            // The sandbox's signature is made with a placeholder, and is replaced.
            AUTHORIZATION if text.starts_with("AWS4-") => "AWS4".to_owned(),
            _ => hex(value.as_bytes()),
        };
        lasting.push((name.as_str(), value));
    }
    lasting.sort_by_key(|(name, _)| *name);
    let head = json!([target.to_string(), is_tls, method.as_str(), uri.to_string(), lasting]);
    of(keyring, session, &json!(["request", head, credentials, body]))
}

/// Returns what stands for the body of a push. git may pack the same commits differently each time, and their ids
/// already fix all that they hold.
pub(super) fn of_push(request: &HeldRequest) -> Option<Value> {
    let Some(Content::Push(Push { updates, capabilities, options, shallow, .. })) = &request.content else {
        return None;
    };
    let lasting = capabilities.iter().filter(|capability| !capability.starts_with("session-id="));
    Some(json!([updates, Vec::from_iter(lasting), options, shallow]))
}

pub(super) fn of(keyring: &Keyring, session: &Session, question: &Value) -> Result<TokenHash> {
    Ok(keyring.fingerprint(json!(["held", session.id, question]).to_string().as_bytes())?)
}

fn is_of_one_attempt(name: &HeaderName) -> bool {
    let name = name.as_str();
    OF_ONE_ATTEMPT.iter().any(|known| name == *known || known.ends_with('-') && name.starts_with(known))
}

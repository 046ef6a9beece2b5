//! Sets granted secrets on a request, and closes the ways by which one could come back unseen.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{
        ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, IF_RANGE, RANGE,
        SEC_WEBSOCKET_EXTENSIONS,
    },
    request, response,
};
use hyper::ext::ReasonPhrase;
use lockkeeper_broker::{Broker, Credential, Scrubber};
use lockkeeper_dial::Decoder;
use lockkeeper_policy::{Denial, Fit};

use crate::{headers::tokens, passage::Flow};

/// gRPC and Connect compress each message inside the body: what the client accepts, and what the server used.
const MESSAGE_ENCODINGS: [(HeaderName, HeaderName); 2] = [
    (HeaderName::from_static("grpc-accept-encoding"), HeaderName::from_static("grpc-encoding")),
    (HeaderName::from_static("connect-accept-encoding"), HeaderName::from_static("connect-content-encoding")),
];
const IDENTITY: HeaderValue = HeaderValue::from_static("identity");
const UNDECODABLE: Denial =
    Denial::UpstreamFailed("sent a reply in an encoding that cannot be checked for secrets");

/// What stands between a reply and the sandbox, at a host that knows one of its secrets.
pub(crate) struct Guard {
    pub scrubber: Scrubber,
    pub decoder: Option<Decoder>,
}

/// A reply is guarded for every secret bound to its host, whether or not this request carries it:
/// an origin may show what an earlier request sent.
pub(crate) fn inject(
    broker: &Broker,
    flow: &Flow,
    tls: bool,
    head: &mut request::Parts,
) -> Result<Option<Guard>, Denial> {
    let Some(request) = flow.request.as_ref().filter(|_| !flow.secrets.is_empty()) else { return Ok(None) };
    if request.reflects() {
        return Err(Denial::RequestNotAllowed(
            "TRACE would send a credential back, so it cannot go to this host",
        ));
    }
    let mut to_scrub = Vec::with_capacity(flow.secrets.len());
    let mut to_set: Vec<Arc<Credential>> = Vec::new();
    for secret in &flow.secrets {
        let fit = if tls { secret.binding.fit(&flow.target, request) } else { Fit::No };
        if fit == Fit::Ambiguous {
            return Err(Denial::AMBIGUOUS);
        } else if fit == Fit::No && secret.value.is_none() {
            continue;
        }
        let credential = broker.credential(secret)?;
        if fit == Fit::Yes && !to_set.iter().any(|earlier| earlier.shares_place_with(&credential)) {
            to_set.push(credential.clone());
        }
        to_scrub.push(credential);
    }

    // Ranges would fetch a secret a few bytes at a time. Without them the origin sends the whole.
    for name in [RANGE, IF_RANGE, SEC_WEBSOCKET_EXTENSIONS] {
        head.headers.remove(name);
    }
    head.headers.insert(ACCEPT_ENCODING, IDENTITY);
    for (accepted, _) in &MESSAGE_ENCODINGS {
        head.headers.get_mut(accepted).into_iter().for_each(|value| *value = IDENTITY);
    }
    let mut injected = Vec::new();
    for credential in &to_set {
        injected.extend(credential.set_on(head)?.then(|| credential.name().to_owned()));
    }
    flow.notes().injected = injected;
    Ok(Some(Guard { scrubber: Scrubber::new(to_scrub), decoder: None }))
}

impl Guard {
    /// Scrubs the head, and refuses a reply whose body could not be scrubbed.
    pub fn check_head(&mut self, head: &mut response::Parts, has_body: bool) -> Result<(), Denial> {
        self.scrub_fields(&mut head.headers);
        if head
            .extensions
            .get::<ReasonPhrase>()
            .is_some_and(|phrase| self.scrubber.scrub_whole(phrase.as_bytes()).is_some())
        {
            head.extensions.remove::<ReasonPhrase>();
        }
        head.headers.remove(ACCEPT_RANGES);
        if head.status == StatusCode::PARTIAL_CONTENT {
            return Err(Denial::UpstreamFailed("sent part of a body, which cannot be checked for secrets"));
        }
        let codings = |name: &HeaderName| {
            tokens(&head.headers, name).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"))
        };
        if codings(&SEC_WEBSOCKET_EXTENSIONS).next().is_some()
            || MESSAGE_ENCODINGS.iter().any(|(_, used)| has_body && codings(used).next().is_some())
        {
            return Err(UNDECODABLE);
        }
        match codings(&CONTENT_ENCODING).collect::<Vec<_>>().as_slice() {
            [coding] if has_body => self.decoder = Some(Decoder::for_coding(coding).ok_or(UNDECODABLE)?),
            [_, _, ..] if has_body => return Err(UNDECODABLE),
            _ => return Ok(()),
        }
        head.headers.remove(CONTENT_ENCODING);
        head.headers.remove(CONTENT_LENGTH);
        Ok(())
    }

    /// Masks values, and drops a field whose very name holds a secret.
    pub fn scrub_fields(&mut self, fields: &mut HeaderMap) {
        let mut doomed = Vec::new();
        for (name, value) in fields.iter_mut() {
            if self.scrubber.scrub_whole(name.as_str().as_bytes()).is_some() {
                doomed.push(name.clone());
            } else if let Some(masked) = self.scrubber.scrub_whole(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
            }
        }
        doomed.iter().for_each(|name| drop(fields.remove(name)));
    }
}

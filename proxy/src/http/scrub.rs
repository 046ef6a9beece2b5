//! Keeps secrets out of the replies from a host that knows one of the session's secrets.

pub(crate) mod cpu_budget;
mod filter;
mod ranges;
mod stored;
pub(crate) mod websocket;

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, SEC_WEBSOCKET_EXTENSIONS},
    request, response,
};
use hyper::ext::ReasonPhrase;
use lockkeeper_credentials::Scrubber;
use lockkeeper_dial::Coding;
use lockkeeper_policy::Denial;

use self::ranges::{RangeRequest, Trim};
pub(crate) use self::{
    filter::{BodyFilter, FilterStep},
    stored::holds_secret,
};
use super::headers::tokens;

/// gRPC and Connect compress each message inside the body. Each pair is the header that says what the client accepts,
/// and the header that says what the server used.
const MESSAGE_ENCODINGS: [(HeaderName, HeaderName); 2] = [
    (HeaderName::from_static("grpc-accept-encoding"), HeaderName::from_static("grpc-encoding")),
    (HeaderName::from_static("connect-accept-encoding"), HeaderName::from_static("connect-content-encoding")),
];
const IDENTITY: HeaderValue = HeaderValue::from_static("identity");
const UNDECODABLE: Denial =
    Denial::UpstreamFailed("sent a reply in an encoding that cannot be checked for secrets");
const PACKED_PART: Denial = Denial::UpstreamFailed(
    "sent part of a compressed body, which cannot be checked for secrets; ask for the whole file",
);

pub(crate) struct ResponseScrubber {
    pub scrubber: Scrubber,
    ranges: Option<RangeRequest>,
    may_get_part: bool,
}

/// What a reply's head says of its body.
pub(crate) enum BodyShape {
    Plain,
    /// A wider range than the sandbox asked for, so that a secret which crosses an edge of the range is still found.
    Part(Box<Trim>),
    Packed(Coding),
}

impl ResponseScrubber {
    /// Makes the scrubber for a request that was made in this process and asks for no range.
    pub fn new(scrubber: Scrubber) -> Self {
        Self { scrubber, ranges: None, may_get_part: true }
    }

    /// Changes the request so that its reply can be searched.
    pub fn for_request(scrubber: Scrubber, head: &mut request::Parts) -> Self {
        head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        head.headers.insert(ACCEPT_ENCODING, IDENTITY);
        for (accepted, _) in &MESSAGE_ENCODINGS {
            if let Some(value) = head.headers.get_mut(accepted) {
                *value = IDENTITY;
            }
        }
        let ranges = RangeRequest::widen(head, || scrubber.longest_match() as u64);
        Self { scrubber, ranges, may_get_part: ranges::may_get_part(head) }
    }

    /// Arranges for the ranges that a sandbox has `asked` for to be cut out of a `reply` that holds the whole file.
    pub fn cutting_ranges(
        scrubbing: Option<Self>,
        asked: &HeaderMap,
        reply: &mut response::Parts,
    ) -> Option<Self> {
        let Some(ranges) = RangeRequest::of_whole(asked, reply) else { return scrubbing };
        let scrubber = scrubbing.map_or_else(|| Scrubber::new([]), |scrubbing| scrubbing.scrubber);
        Some(Self { scrubber, ranges: Some(ranges), may_get_part: true })
    }

    /// Scrubs the head, and refuses a reply whose body could not be scrubbed.
    pub fn check_head(&mut self, head: &mut response::Parts, has_body: bool) -> Result<BodyShape, Denial> {
        scrub_fields(&mut self.scrubber, &mut head.headers);
        let phrase = head.extensions.get::<ReasonPhrase>();
        if phrase.is_some_and(|phrase| self.scrubber.scrub_whole(phrase.as_bytes()).is_some()) {
            head.extensions.remove::<ReasonPhrase>();
        }
        let codings = |name: &HeaderName| {
            tokens(&head.headers, name).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"))
        };
        if codings(&SEC_WEBSOCKET_EXTENSIONS).next().is_some() {
            return Err(UNDECODABLE);
        } else if !has_body {
            return Ok(BodyShape::Plain);
        } else if MESSAGE_ENCODINGS.iter().any(|(_, used)| codings(used).next().is_some()) {
            return Err(UNDECODABLE);
        }
        let coding = match codings(&CONTENT_ENCODING).collect::<Vec<_>>().as_slice() {
            [] => None,
            [coding] => Some(Coding::named(coding).ok_or(UNDECODABLE)?),
            _ => return Err(UNDECODABLE),
        };
        let trim = match head.status {
            // The reply to an upload may say which part has arrived.
            StatusCode::OK if !self.may_get_part => None,
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => ranges::narrow(self.ranges.as_ref(), head)?,
            _ => None,
        };
        match (trim, coding) {
            (None, None) => Ok(BodyShape::Plain),
            (Some(trim), None) => Ok(BodyShape::Part(Box::new(trim))),
            (None, Some(coding)) => Ok(BodyShape::Packed(coding)),
            (Some(_), Some(_)) => Err(PACKED_PART),
        }
    }
}

/// Masks secrets in the fields' values, and drops a field whose name holds a secret.
pub(crate) fn scrub_fields(scrubber: &mut Scrubber, fields: &mut HeaderMap) {
    let mut to_remove = Vec::new();
    for (name, value) in fields.iter_mut() {
        if scrubber.scrub_whole(name.as_str().as_bytes()).is_some() {
            to_remove.push(name.clone());
        } else if let Some(masked) = scrubber.scrub_whole(value.as_bytes()) {
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }
    for name in to_remove {
        fields.remove(name);
    }
}

//! Serves byte ranges (RFC 9110, section 14) that cannot spell out a secret.
//!
//! The origin is asked for a margin on each side that is wider than any encoding of a secret. The wider range is
//! scrubbed, and the margins are trimmed off. So each byte is masked exactly when it would be in the whole file.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode,
    header::{
        CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE,
    },
    request, response,
};
use hyper::ext::ReasonPhrase;
use lockkeeper_policy::Denial;

/// Azure Storage obeys `x-ms-range` in preference to `Range`.
const RANGE_HEADERS: [HeaderName; 2] = [HeaderName::from_static("x-ms-range"), RANGE];
/// These digests cover the bytes that the origin sent, margins included, so they are wrong for a trimmed body.
const DIGEST_HEADERS: [&str; 8] = [
    "content-digest",
    "content-md5",
    "x-amz-checksum-crc32",
    "x-amz-checksum-crc32c",
    "x-amz-checksum-crc64nvme",
    "x-amz-checksum-sha1",
    "x-amz-checksum-sha256",
    "x-ms-content-crc64",
];
const MOST_RANGES: usize = 200;
const BOUNDARY: &str = "lockkeeper-byteranges-5b0f6c1e9a7d4e38";
const UNASKED: Denial = Denial::UpstreamFailed(
    "sent part of a body that cannot be checked for secrets; ask with a Range header such as bytes=0-99",
);
const TOO_SHORT: Denial =
    Denial::UpstreamFailed("sent too little around the range for it to be checked for secrets");

/// The ranges that the sandbox asked for.
pub(super) struct RangeRequest {
    specs: Vec<RangeSpec>,
    margin: u64,
}

#[derive(Clone, Copy)]
enum RangeSpec {
    /// The first byte, and the last if there is one.
    From(u64, Option<u64>),
    /// This many bytes at the end of the file.
    Suffix(u64),
}

/// Cuts the ranges out of the bytes that the origin sends.
pub(crate) struct Trim {
    /// The offsets in the file that are still to come from the origin.
    coming: Range<u64>,
    /// What is left of each range, with the multipart heading that goes before it.
    parts: VecDeque<(Range<u64>, Vec<u8>)>,
    /// The last bytes of the output. They are held until the margin after them has come, since hyper drops a body once
    /// it has the announced length.
    end: Vec<u8>,
    closing: Vec<u8>,
    length: u64,
}

impl RangeRequest {
    /// Makes the request ask for one range that covers all the ranges it asked for, and their margins.
    pub fn widen(head: &mut request::Parts, margin: impl FnOnce() -> u64) -> Option<Self> {
        let name = RANGE_HEADERS.into_iter().find(|name| head.headers.contains_key(name))?;
        let specs =
            read_specs(head.headers.get(name).filter(|_| head.method == Method::GET)?.to_str().ok()?)?;
        let margin = margin();
        let wide = match specs.as_slice() {
            [RangeSpec::Suffix(length)] => format!("bytes=-{}", length.saturating_add(margin)),
            _ => {
                let bounds = specs.iter().map(|spec| match *spec {
                    RangeSpec::From(first, last) => (first, last),
                    RangeSpec::Suffix(_) => (0, None),
                });
                let (first, last) =
                    bounds.reduce(|a, b| (a.0.min(b.0), a.1.zip(b.1).map(|(a, b)| a.max(b))))?;
                // Many servers read offsets as signed numbers.
                let last =
                    last.map(|last| last.saturating_add(margin)).filter(|last| i64::try_from(*last).is_ok());
                format!(
                    "bytes={}-{}",
                    first.saturating_sub(margin),
                    last.map(|last| last.to_string()).unwrap_or_default()
                )
            }
        };
        let wide = HeaderValue::try_from(wide).ok()?;
        for name in RANGE_HEADERS {
            if head.headers.contains_key(&name) {
                head.headers.insert(name, wide.clone());
            }
        }
        Some(Self { specs, margin })
    }

    /// Reads the ranges that were `asked` for, and makes `reply`, a 200, state the whole file as its range. Returns
    /// `None` if the sandbox is to get the 200, as it may for any request (RFC 9110, section 14.2).
    pub fn of_whole(asked: &HeaderMap, reply: &mut response::Parts) -> Option<Self> {
        let specs = read_specs(asked.get(RANGE)?.to_str().ok()?)?;
        let length = reply.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse::<u64>().ok()?;
        let is_current =
            |known| [ETAG, LAST_MODIFIED].iter().any(|name| reply.headers.get(name) == Some(known));
        if reply.headers.contains_key(CONTENT_ENCODING) || !asked.get(IF_RANGE).is_none_or(is_current) {
            return None;
        }
        reply
            .headers
            .insert(CONTENT_RANGE, format!("bytes 0-{}/{length}", length.checked_sub(1)?).try_into().ok()?);
        reply.status = StatusCode::PARTIAL_CONTENT;
        Some(Self { specs, margin: 0 })
    }

    /// Returns the ranges that lie in a file of `total` bytes, in order, and joined where they overlap.
    fn resolve(&self, total: Option<u64>) -> Option<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        for spec in &self.specs {
            let size = total.unwrap_or(u64::MAX);
            ranges.push(match *spec {
                RangeSpec::From(first, last) => {
                    first..last.map_or(size, |last| last.saturating_add(1).min(size))
                }
                RangeSpec::Suffix(length) => total?.saturating_sub(length)..size,
            });
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end;
            kept.end = if overlaps { kept.end.max(next.end) } else { kept.end };
            overlaps
        });
        Some(ranges)
    }
}

/// Whether the reply to this request could be part of a file.
pub(super) fn may_get_part(head: &request::Parts) -> bool {
    head.method == Method::GET || RANGE_HEADERS.iter().any(|name| head.headers.contains_key(name))
}

/// Rewrites the head of a 200 or 206 to describe the ranges that were `asked` for. Returns `None` if the body needs no
/// trimming.
pub(super) fn narrow(
    asked: Option<&RangeRequest>,
    head: &mut response::Parts,
) -> Result<Option<Trim>, Denial> {
    let Some(stated) = head.headers.get(CONTENT_RANGE) else {
        return if head.status == StatusCode::OK { Ok(None) } else { Err(UNASKED) };
    };
    let stated = stated.to_str().map_err(|_| UNASKED)?;
    let in_bytes = strip_unit(stated);
    let read = read_content_range(in_bytes.unwrap_or(stated.trim()));
    if asked.is_none() && in_bytes.is_none() {
        // APIs page through their items with units of their own, or with none. A page has more bytes than items.
        let length = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        if read.as_ref().is_none_or(|(sent, _)| Some(sent.end - sent.start) != length) {
            return Ok(None);
        }
    }
    let (sent, total) = read.ok_or(UNASKED)?;
    let is_whole = sent.start == 0 && Some(sent.end) == total;
    let asked = match asked {
        Some(asked) if !is_whole || head.status == StatusCode::PARTIAL_CONTENT => asked,
        _ if is_whole => return Ok(None),
        _ => return Err(UNASKED),
    };

    let safe_start = if sent.start == 0 { 0 } else { sent.start.saturating_add(asked.margin) };
    let safe_end = if Some(sent.end) == total { sent.end } else { sent.end.saturating_sub(asked.margin) };
    let mut ranges = asked.resolve(total).ok_or(TOO_SHORT)?;
    if ranges.first().is_some_and(|first| !(safe_start..safe_end).contains(&first.start)) {
        return Err(TOO_SHORT);
    }
    // An origin may send less than was asked for, and the client then asks for the rest.
    ranges.retain_mut(|range| {
        range.end = range.end.min(safe_end);
        range.start < range.end
    });
    if ranges.is_empty() {
        head.status = StatusCode::RANGE_NOT_SATISFIABLE;
        head.extensions.remove::<ReasonPhrase>();
    } else if *ranges == [sent.clone()] && is_whole {
        return Ok(None);
    }
    Trim::new(sent, ranges, total, &mut head.headers).map(Some).ok_or(UNASKED)
}

impl Trim {
    fn new(
        sent: Range<u64>,
        ranges: Vec<Range<u64>>,
        total: Option<u64>,
        fields: &mut HeaderMap,
    ) -> Option<Self> {
        let total = total.map_or("*".to_owned(), |total| total.to_string());
        let stated = |range: &Range<u64>| format!("bytes {}-{}/{total}", range.start, range.end - 1);
        let mut parts: VecDeque<_> = ranges.iter().map(|range| (range.clone(), Vec::new())).collect();
        let mut closing = Vec::new();
        match ranges.as_slice() {
            [] => drop(fields.insert(CONTENT_RANGE, format!("bytes */{total}").try_into().ok()?)),
            [only] => drop(fields.insert(CONTENT_RANGE, stated(only).try_into().ok()?)),
            _ => {
                fields.remove(CONTENT_RANGE);
                let multipart = format!("multipart/byteranges; boundary={BOUNDARY}").try_into().ok()?;
                let kind = fields.insert(CONTENT_TYPE, multipart);
                let kind = kind.as_ref().and_then(|kind| kind.to_str().ok()).filter(|kind| kind.len() < 200);
                let kind = kind.unwrap_or("application/octet-stream");
                for (range, heading) in &mut parts {
                    let stated = stated(range);
                    *heading = format!(
                        "\r\n--{BOUNDARY}\r\nContent-Type: {kind}\r\nContent-Range: {stated}\r\n\r\n"
                    )
                    .into();
                }
                closing = format!("\r\n--{BOUNDARY}--\r\n").into();
            }
        }
        let lengths = parts
            .iter()
            .map(|(range, heading)| (range.end - range.start).saturating_add(heading.len() as u64));
        let length = lengths.fold(closing.len() as u64, u64::saturating_add);
        fields.insert(CONTENT_LENGTH, length.into());
        for name in DIGEST_HEADERS {
            fields.remove(name);
        }
        Some(Self { coming: sent, parts, end: Vec::new(), closing, length })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// Takes the next scrubbed bytes, and returns the output that can be passed on.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Bytes {
        let here = self.coming.start..self.coming.start.saturating_add(bytes.len() as u64);
        self.coming.start = here.end;
        let mut out = std::mem::take(&mut self.end);
        while let Some((range, heading)) = self.parts.front_mut().filter(|(range, _)| range.start < here.end)
        {
            let until = range.end.min(here.end);
            out.append(heading);
            out.extend_from_slice(
                bytes
                    .get((range.start - here.start) as usize..(until - here.start) as usize)
                    .unwrap_or_default(),
            );
            range.start = until;
            if range.is_empty() {
                self.parts.pop_front();
            }
        }
        if self.parts.is_empty() {
            self.end = std::mem::take(&mut out);
        }
        out.into()
    }

    /// Takes the last scrubbed bytes. Fails if the body's length is not the stated one, since a body that lacks its
    /// last margin may end in the first half of a secret.
    pub(super) fn feed_last(&mut self, bytes: &[u8]) -> Result<Bytes, Denial> {
        let out = self.feed(bytes);
        if self.coming.start != self.coming.end {
            return Err(Denial::UpstreamFailed("sent another number of bytes than its Content-Range says"));
        }
        Ok([&*out, &self.end, &self.closing].concat().into())
    }
}

fn strip_unit(text: &str) -> Option<&str> {
    let (unit, rest) = text.trim().split_at_checked(5)?;
    unit.eq_ignore_ascii_case("bytes").then(|| rest.trim_start_matches([' ', '=']))
}

/// Returns `None` if `text` is not a valid list of ranges. The origin then gets the header unchanged.
fn read_specs(text: &str) -> Option<Vec<RangeSpec>> {
    let read = |spec: &str| match spec.split_once('-')? {
        ("", length) => Some(RangeSpec::Suffix(length.parse().ok()?)),
        (first, "") => Some(RangeSpec::From(first.parse().ok()?, None)),
        (first, last) => {
            let first = first.parse().ok()?;
            let last = last.parse().ok()?;
            (first <= last).then_some(RangeSpec::From(first, Some(last)))
        }
    };
    let specs = strip_unit(text)?.split(',').map(str::trim).filter(|spec| !spec.is_empty());
    specs.map(read).collect::<Option<Vec<_>>>().filter(|specs| (1..=MOST_RANGES).contains(&specs.len()))
}

/// Returns the offsets that were sent, and the file's size if the origin knows it.
fn read_content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = text.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let sent = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let total = if total == "*" { None } else { Some(total.parse().ok()?) };
    (!sent.is_empty() && total.is_none_or(|total| sent.end <= total)).then_some((sent, total))
}

//! Finds the parts of a multipart body as it streams by, and hashes it without its boundary (RFC 2046, section 5.1.1).

use std::ops::Range;

use http::{HeaderMap, header::CONTENT_TYPE};
use memchr::memmem::Finder;
use ring::digest::{Context, Digest, SHA256};

/// The most parts that a card lays out.
const MOST_PARTS: usize = 100;
const LINE_END: &[u8] = b"\r\n";

/// Returns the boundary, if the headers announce a multipart body in only one way.
pub(super) fn boundary(headers: &HeaderMap) -> Option<String> {
    let [kind] = Vec::from_iter(headers.get_all(CONTENT_TYPE))[..] else { return None };
    let mut parameters = kind.to_str().ok()?.split(';').map(str::trim);
    parameters.next().filter(|kind| kind.to_ascii_lowercase().starts_with("multipart/"))?;
    let [parameter] = Vec::from_iter(parameters.filter(|parameter| is_boundary(parameter)))[..] else {
        return None;
    };
    let (_, boundary) = parameter.split_once('=')?;
    Some(boundary.trim_matches('"').to_owned()).filter(|boundary| (1..=70).contains(&boundary.len()))
}

/// Whether a parameter of `Content-Type` gives the boundary, in any of its spellings (RFC 2231).
pub(super) fn is_boundary(parameter: &str) -> bool {
    parameter.trim().to_ascii_lowercase().starts_with("boundary")
}

/// Splits a body at each delimiter. A body with no boundary is one segment.
pub(super) struct Splitter {
    delimiter: Option<Finder<'static>>,
    /// The last bytes, in which a delimiter may have begun. The body is taken to follow a line break.
    tail: Vec<u8>,
    /// The offset of `tail`, and the offset at which the present segment begins. Both count that line break.
    tail_at: u64,
    segment_at: u64,
    segment: Context,
    /// A hash of the hashes of the segments.
    all: Context,
    segments: Vec<Range<u64>>,
}

impl Splitter {
    pub fn new(boundary: Option<&str>) -> Self {
        Self {
            delimiter: boundary.map(|boundary| Finder::new(&format!("\r\n--{boundary}")).into_owned()),
            tail: LINE_END.to_vec(),
            tail_at: 0,
            segment_at: 0,
            segment: Context::new(&SHA256),
            all: Context::new(&SHA256),
            segments: Vec::new(),
        }
    }

    pub fn feed(&mut self, piece: &[u8]) {
        let Some(delimiter) = self.delimiter.take() else { return self.segment.update(piece) };
        let text = [&self.tail, piece].concat();
        let length = delimiter.needle().len();
        let mut from = 0;
        for at in delimiter.find_iter(&text) {
            self.segment.update(text.get(from..at).unwrap_or_default());
            self.end_segment(self.tail_at + at as u64);
            from = at + length;
            self.segment_at = self.tail_at + from as u64;
        }
        let kept_from = from.max(text.len().saturating_sub(length - 1));
        self.segment.update(text.get(from..kept_from).unwrap_or_default());
        self.tail = text.get(kept_from..).unwrap_or_default().to_vec();
        self.tail_at += kept_from as u64;
        self.delimiter = Some(delimiter);
    }

    /// Returns the body's digest, and where its segments lie: the preamble, each part, and the end. There are no
    /// segments if the body is not multipart, or has too many parts.
    pub fn finish(mut self) -> (Digest, Vec<Range<u64>>) {
        self.segment.update(&self.tail);
        self.end_segment(self.tail_at + self.tail.len() as u64);
        let is_laid_out = (3..=MOST_PARTS + 2).contains(&self.segments.len());
        (self.all.finish(), if is_laid_out { self.segments } else { Vec::new() })
    }

    fn end_segment(&mut self, end: u64) {
        self.all.update(std::mem::replace(&mut self.segment, Context::new(&SHA256)).finish().as_ref());
        if self.segments.len() <= MOST_PARTS + 2 {
            let in_body = |offset: u64| offset.saturating_sub(LINE_END.len() as u64);
            self.segments.push(in_body(self.segment_at)..in_body(end));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(boundary: &str, body: &str, piece: usize) -> (Vec<u8>, Vec<String>) {
        let body = body.replace('B', boundary);
        let mut splitter = Splitter::new(Some(boundary));
        for piece in body.as_bytes().chunks(piece) {
            splitter.feed(piece);
        }
        let (digest, segments) = splitter.finish();
        let text = |range: Range<u64>| body.get(range.start as usize..range.end as usize).unwrap().to_owned();
        (digest.as_ref().to_vec(), segments.into_iter().map(text).collect())
    }

    #[test]
    fn only_the_parts_count_whatever_the_boundary_and_the_pieces() {
        let body = "--B\r\nh\r\n\r\none\r\n--B\r\nh\r\n\r\ntwo --\r\n-\r\n--B--\r\n";
        let first = split("xyz", body, 1000);
        assert_eq!(first.1, ["", "\r\nh\r\n\r\none", "\r\nh\r\n\r\ntwo --\r\n-", "--\r\n"]);
        for piece in 1..20 {
            assert_eq!(split("another", body, piece), first);
        }
        for other in
            [body.replace("one\r\n--B", "on\r\n--Be"), body.replace("two", "tw0"), format!("{body}.")]
        {
            assert_ne!(split("xyz", &other, 7).0, first.0);
        }
    }
}

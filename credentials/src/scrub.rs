//! Masks secrets in what an origin sends back.
//!
//! A mask is as long as what it covers, so `Content-Length` and framed protocols stay valid.
//!
//! When a piece of a stream ends in the beginning of a secret, that beginning must wait for the next
//! piece. But a sandbox that has an origin echo its guesses could see which of them wait, and learn
//! the secret a character at a time. So there are two ways of holding back:
//!
//! - *Blindly*: all the text at the end of a piece waits, whatever it says. That reveals nothing, but would stall a
//!   peer that is waiting for the text. So it is used only where more of the stream is sure to come.
//! - *Sparingly*: text waits from the position of the secret's first four characters, if the piece ends before the
//!   secret would. The text after those four is not compared with the secret, so no number of guesses reveals a
//!   fifth. Fewer than four characters are passed on but remembered, so that the rest of the secret is still masked.

pub(crate) mod matcher;
mod prefilter;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use self::prefilter::Prefilter;
use crate::Credential;

pub(crate) const MASK: u8 = b'*';
/// A shorter text is searched faster with each credential's own prefilter than the prefilters can be combined.
const COMBINED_FROM: usize = 4 << 10;

/// Scrubs one stream for the credentials that it could hold.
pub struct Scrubber {
    watched: Vec<Watched>,
    /// The prefilter for all of several credentials. It is made for the first long text.
    combined: Option<Prefilter>,
    /// More of the stream is sure to come, so the client is not waiting for the bytes that are held back.
    is_patient: bool,
    /// The number of bytes fed so far. Positions in the stream are counted from its start.
    fed: u64,
    /// The last bytes of the stream so far, from the earliest position at which a secret may have begun.
    tail: Vec<u8>,
    /// The last bytes of the stream that have not been passed on yet, with the masks found so far applied.
    held: Vec<u8>,
    is_overwhelmed: bool,
}

struct Watched {
    credential: Arc<Credential>,
    was_echoed: bool,
    /// The position at which text was last held back sparingly.
    waited_at: Option<u64>,
    /// The number of times that text was held back sparingly and has not proved to be the secret.
    guesses: u32,
}

impl Scrubber {
    pub fn new(credentials: impl IntoIterator<Item = Arc<Credential>>) -> Self {
        let watched = credentials.into_iter().map(Watched::new).collect();
        Self {
            watched,
            combined: None,
            is_patient: false,
            fed: 0,
            tail: Vec::new(),
            held: Vec::new(),
            is_overwhelmed: false,
        }
    }

    /// Looks for `credential` too, in what is fed from now on.
    pub fn watch(&mut self, credential: Arc<Credential>) {
        self.watched.push(Watched::new(credential));
        self.combined = None;
    }

    /// Makes a scrubber for the same credentials that has been fed nothing.
    pub fn afresh(&self) -> Self {
        Self::new(self.watched.iter().map(|watched| watched.credential.clone()))
    }

    /// The most bytes that one match can span. A secret that overlaps part of a text lies within this
    /// many bytes of that part.
    pub fn longest_match(&self) -> usize {
        self.watched.iter().map(|watched| watched.credential.matcher.longest_match()).max().unwrap_or(0)
    }

    /// Sets whether more is sure to follow the pieces that are fed next. If so, text is held back blindly.
    pub fn set_patient(&mut self, is_patient: bool) {
        self.is_patient = is_patient;
    }

    /// Returns a masked copy of a complete text, such as a header's value, or `None` if nothing needs masking.
    pub fn scrub_whole(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        let mut masked: Option<Vec<u8>> = None;
        for range in self.find_in_whole(text) {
            mask(masked.get_or_insert_with(|| text.to_vec()), text.len(), &range);
        }
        masked
    }

    /// Masks a complete text that is too large to copy.
    pub fn scrub_in_place(&mut self, text: &mut [u8]) {
        for range in self.find_in_whole(text) {
            mask(text, text.len(), &range);
        }
    }

    fn candidates(&mut self, text: &[u8]) -> Vec<usize> {
        let prefilters = self.watched.iter().map(|watched| &watched.credential.matcher.prefilter);
        if self.watched.len() > 1 && text.len() >= COMBINED_FROM {
            let combined = self.combined.get_or_insert_with(|| {
                let mut combined = Prefilter::default();
                for prefilter in prefilters {
                    combined.add_all_of(prefilter);
                }
                combined
            });
            return combined.candidates(text);
        }
        let mut candidates = Vec::from_iter(prefilters.flat_map(|prefilter| prefilter.candidates(text)));
        candidates.sort();
        candidates.dedup();
        candidates
    }

    fn find_in_whole(&mut self, text: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        if self
            .watched
            .iter()
            .all(|watched| text.len() < watched.credential.matcher.prefilter.shortest_form())
        {
            return ranges;
        }
        let candidates = self.candidates(text);
        for watched in &mut self.watched {
            let found = watched.credential.matcher.search(text, &candidates);
            watched.was_echoed |= !found.whole.is_empty();
            ranges.extend(found.whole.into_iter().chain(found.unsearched.map(|from| from..text.len())));
        }
        ranges
    }

    /// Takes the next piece of the stream, and returns the bytes that can be passed on now.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        self.take(piece, false)
    }

    /// Takes the last piece of the stream or of one of its messages, and holds nothing back.
    pub fn feed_last(&mut self, piece: Bytes) -> Bytes {
        self.take(piece, true)
    }

    /// Whether the stream resembled a secret so closely that the search ran out of steps. If so, the
    /// scrubber passes nothing more on.
    pub fn is_overwhelmed(&self) -> bool {
        self.is_overwhelmed
    }

    /// The names of the credentials that the origin has echoed.
    pub fn echoed(&self) -> impl Iterator<Item = &str> {
        self.watched.iter().filter(|watched| watched.was_echoed).map(|watched| watched.credential.name())
    }

    /// Whether a piece ended soon after a secret's first characters, and the rest of it never came.
    pub fn was_guessed_at(&self) -> bool {
        self.watched.iter().any(|watched| watched.guesses > 0)
    }

    fn take(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        let joined = (!self.tail.is_empty()).then(|| [&self.tail, &*piece].concat());
        let text = joined.as_deref().unwrap_or(&piece);
        let start = self.fed - self.tail.len() as u64;
        let mut masks = Vec::new();
        let mut remember = 0;
        let mut hold = 0;
        let mut blind_limit = 0;
        let candidates = self.candidates(text);
        for watched in &mut self.watched {
            let found = watched.credential.matcher.search(text, &candidates);
            self.is_overwhelmed |= found.unsearched.is_some();
            let from_end = |place: Option<usize>| place.map_or(0, |at| text.len() - at);
            remember = remember.max(from_end(found.unfinished)).max(from_end(found.telling));
            watched.note_echoes(&found.whole, start);
            if self.is_patient {
                blind_limit = blind_limit.max(watched.credential.matcher.longest_spelling());
            }
            if let Some(at) = found.telling.filter(|_| !is_last) {
                hold = hold.max(text.len() - at);
                let is_whole = found.whole.iter().any(|range| range.start == at);
                if !self.is_patient && !is_whole {
                    watched.note_wait(start + at as u64);
                }
            }
            masks.extend(found.whole);
        }
        let length = text.len();
        self.tail = text.get(length - remember..).unwrap_or_default().to_vec();
        self.fed += piece.len() as u64;
        if self.is_overwhelmed {
            return Bytes::new();
        }

        let mut out = if self.held.is_empty() { piece } else { [&self.held, &*piece].concat().into() };
        if !masks.is_empty() {
            let mut masked = Vec::from(out);
            for range in &masks {
                mask(&mut masked, length, range);
            }
            out = masked.into();
        }
        let hold = if is_last { 0 } else { hold.max(trailing_text(&out, blind_limit)) };
        self.held = out.split_off(out.len().saturating_sub(hold)).into();
        out
    }
}

impl Watched {
    fn new(credential: Arc<Credential>) -> Self {
        Self { credential, was_echoed: false, waited_at: None, guesses: 0 }
    }

    fn note_echoes(&mut self, found: &[Range<usize>], start: u64) {
        self.was_echoed |= !found.is_empty();
        let is_found = |place: &mut u64| found.iter().any(|range| start + range.start as u64 == *place);
        if self.waited_at.take_if(is_found).is_some() {
            self.guesses -= 1;
        }
    }

    /// Counts a wait as a guess at once, since a sandbox that has observed the wait need not send any more.
    fn note_wait(&mut self, place: u64) {
        if self.waited_at.replace(place) != Some(place) {
            self.guesses += 1;
        }
    }
}

/// Counts the bytes at the end of `bytes`, up to about `limit`, that could be part of any secret: printable text, and
/// the line breaks of wrapped base64.
fn trailing_text(bytes: &[u8], limit: usize) -> usize {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    let mut rest = bytes;
    while bytes.len() - rest.len() < limit {
        let line = rest.strip_suffix(b"\n").map(|line| line.strip_suffix(b"\r").unwrap_or(line));
        rest = match (rest, line) {
            ([before @ .., b' '..=b'~'], _) => before,
            (_, Some(line)) if line.last_chunk::<16>().is_some_and(|end| end.iter().all(is_base64)) => line,
            _ => break,
        };
    }
    bytes.len() - rest.len()
}

/// Masks `range` in `bytes`. The range was measured on a text of `length` bytes that ends where `bytes` ends.
fn mask(bytes: &mut [u8], length: usize, range: &Range<usize>) {
    let place = |at: usize| (bytes.len() + at).saturating_sub(length);
    let range = place(range.start)..place(range.end);
    if let Some(covered) = bytes.get_mut(range) {
        covered.fill(MASK);
    }
}

#[cfg(test)]
mod tests;

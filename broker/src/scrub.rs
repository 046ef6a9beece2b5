//! Masks secrets in what an origin sends back.
//!
//! A mask is as long as what it covers, so `Content-Length` and framed protocols stay whole.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::Credential;

const MASK: u8 = b'*';

/// Scrubs one stream for the credentials that it could hold.
///
/// When a piece ends in the beginning of a secret, that beginning waits for the next piece. Up to
/// three characters do not wait, since any message may end in those by chance and a peer may be
/// waiting for it. They are remembered, so the rest is still masked.
pub struct Scrubber {
    credentials: Vec<(Arc<Credential>, bool)>,
    /// The end of the stream so far, from where a secret may have begun.
    tail: Vec<u8>,
    /// The last of `tail`, which has not been given out, with the masks that it has so far.
    held: Vec<u8>,
}

#[derive(Default)]
struct Scan {
    masks: Vec<Range<usize>>,
    remember_from: Option<usize>,
    hold_from: Option<usize>,
}

impl Scrubber {
    pub fn new(credentials: impl IntoIterator<Item = Arc<Credential>>) -> Self {
        let credentials = credentials.into_iter().map(|credential| (credential, false)).collect();
        Self { credentials, tail: Vec::new(), held: Vec::new() }
    }

    /// The masked copy of a text that stands alone, such as a header's value. `None` if it is clean.
    pub fn scrub_whole(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        let masks = self.scan(text).masks;
        (!masks.is_empty()).then(|| {
            let mut masked = text.to_vec();
            mask(&mut masked, &masks, 0);
            masked
        })
    }

    /// Takes the next piece of the stream, and gives what can be passed on now.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        let given = self.tail.len() - self.held.len();
        let joined = (!self.tail.is_empty()).then(|| [&self.tail, &*piece].concat());
        let text = joined.as_deref().unwrap_or(&piece);
        let Scan { masks, remember_from, hold_from } = self.scan(text);
        self.tail = remember_from.and_then(|at| text.get(at..)).unwrap_or_default().to_vec();
        if masks.is_empty() && hold_from.is_none() && self.held.is_empty() {
            return piece;
        }
        let mut out = [&self.held, &*piece].concat();
        mask(&mut out, &masks, given);
        self.held = out.split_off(hold_from.map_or(out.len(), |at| at.saturating_sub(given)));
        out.into()
    }

    /// Gives what was waiting, at the end of the stream or of one of its messages.
    pub fn release(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }

    /// The names of the credentials that have been seen.
    pub fn echoed(&self) -> impl Iterator<Item = &str> {
        self.credentials.iter().filter(|(_, seen)| *seen).map(|(credential, _)| credential.name())
    }

    fn scan(&mut self, text: &[u8]) -> Scan {
        let mut scan = Scan::default();
        let earliest = |known: Option<usize>, at: usize| Some(known.map_or(at, |known| known.min(at)));
        for (credential, seen) in &mut self.credentials {
            for (at, sighting) in credential.needles.sightings(text) {
                if sighting.whole > 0 {
                    *seen = true;
                    scan.masks.push(at..at + sighting.whole);
                }
                if sighting.unfinished {
                    scan.remember_from = earliest(scan.remember_from, at);
                }
                if sighting.telling {
                    scan.hold_from = earliest(scan.hold_from, at);
                }
            }
        }
        scan
    }
}

/// `text` lacks the first `gone` bytes of what the masks were measured on.
fn mask(text: &mut [u8], masks: &[Range<usize>], gone: usize) {
    for range in masks {
        let covered = text.get_mut(range.start.saturating_sub(gone)..range.end.saturating_sub(gone));
        covered.into_iter().for_each(|bytes| bytes.fill(MASK));
    }
}

#[cfg(test)]
mod tests;

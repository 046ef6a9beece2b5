//! Changes a document without copying it.

use std::ops::Range;

use bytes::Bytes;

use crate::Document;

const LARGEST_PIECE: usize = 64 << 10;

/// Parts of a document, each with the text that takes its place. No two overlap.
#[derive(Default)]
pub(crate) struct Edits(Vec<(Range<usize>, Box<str>)>);

impl Edits {
    pub fn replace(&mut self, part: Range<usize>, text: String) {
        self.0.push((part, text.into()));
    }

    pub fn remove(&mut self, part: Range<usize>) {
        match self.0.last_mut() {
            Some((last, _)) if last.end == part.start => last.end = part.end,
            _ => self.replace(part, String::new()),
        }
    }

    /// Returns `part` of `document`, as it is.
    pub fn only(document: &Bytes, part: Range<usize>, media_type: &'static str) -> Document {
        Self::default().apply(&document.slice(part), media_type)
    }

    pub fn apply(mut self, document: &Bytes, media_type: &'static str) -> Document {
        self.0.sort_by_key(|(part, _)| part.start);
        let length =
            self.0.iter().fold(document.len(), |length, (part, text)| length + text.len() - part.len());
        self.replace(document.len()..document.len(), String::new());
        let document = document.clone();
        let mut reached = 0;
        let pieces = self.0.into_iter().flat_map(move |(part, text)| {
            let kept = document.slice(reached..part.start);
            reached = part.end;
            in_pieces(kept).chain(in_pieces(text.into_boxed_bytes().into()))
        });
        Document { lacks: None, media_type, length: Some(length as u64), pieces: Box::new(pieces) }
    }
}

fn in_pieces(mut bytes: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| bytes.split_to(bytes.len().min(LARGEST_PIECE))))
}

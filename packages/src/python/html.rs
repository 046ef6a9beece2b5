//! Reads a Python listing in HTML, where each anchor is a file.

use std::ops::Range;

use bytes::Bytes;
use html5gum::{
    Span, Tokenizer,
    emitters::callback::{CallbackEmitter, CallbackEvent},
};
use jiff::Timestamp;

use super::{HTML, version_of};
use crate::{
    Document, ListedFile, Listing, Reading, Unreadable, as_text,
    edits::Edits,
    is_old_enough,
    listing::{LONGEST_BASE, MOST_ENTRIES, TOO_MANY},
};

/// The tokenizer copies each tag and each text, so neither may be long.
const LONGEST_WITHOUT_TAG: usize = 1 << 20;

#[derive(Default)]
struct Tag {
    is_base: bool,
    href: String,
    published: Option<Timestamp>,
    has_metadata: bool,
    /// Where it stands in the document. For an anchor, that includes its text and its end tag.
    part: Range<usize>,
}

pub(super) fn read(document: &Bytes, reading: &Reading<'_>) -> Result<(Listing, Document), Unreadable> {
    let text = as_text(document)?;
    if document.chunks_exact(LONGEST_WITHOUT_TAG).any(|stretch| !stretch.contains(&b'>')) {
        return Err(Unreadable("has more than 1MiB of text without a tag"));
    }
    let mut listing = Listing::for_document_of(text.len());
    let mut edits = Edits::default();
    let mut count = 0;
    for_each_tag(text, |Tag { is_base, href, published, has_metadata, part }| {
        count += 1;
        if count > MOST_ENTRIES {
            return Err(TOO_MANY);
        } else if is_base && href.len() > LONGEST_BASE {
            return Err(Unreadable("has a base URL of more than 1KiB"));
        } else if is_base {
            listing.base.get_or_insert(href);
            return Ok(());
        }
        if !is_old_enough(published, reading.cutoff) {
            edits.remove(part);
        }
        listing.add(ListedFile {
            link: &href,
            version: &version_of(&href, reading.name),
            published,
            has_metadata,
        })
    })?;
    Ok((listing, edits.apply(document, HTML)))
}

/// Shows `see` each `a` and `base` element.
fn for_each_tag(text: &str, mut see: impl FnMut(Tag) -> Result<(), Unreadable>) -> Result<(), Unreadable> {
    let mut open: Option<Tag> = None;
    let mut is_in_start_tag = false;
    let mut attribute = Vec::new();
    let on_event = |event: CallbackEvent<'_>, span: Span<usize>| {
        match (event, &mut open) {
            (CallbackEvent::OpenStartTag { name: name @ (b"a" | b"base") }, _) => {
                is_in_start_tag = true;
                return open.replace(Tag {
                    is_base: name == b"base",
                    part: span.start..span.end,
                    ..Tag::default()
                });
            }
            (CallbackEvent::AttributeName { name }, Some(tag)) if is_in_start_tag => {
                tag.has_metadata |= matches!(name, b"data-core-metadata" | b"data-dist-info-metadata");
                name.clone_into(&mut attribute);
            }
            (CallbackEvent::AttributeValue { value }, Some(tag)) if is_in_start_tag => {
                let value = String::from_utf8_lossy(value);
                match attribute.as_slice() {
                    b"href" if tag.href.is_empty() => tag.href = value.trim().into(),
                    b"data-upload-time" => tag.published = value.parse().ok(),
                    _ => {}
                }
            }
            (CallbackEvent::CloseStartTag { .. }, Some(tag)) if is_in_start_tag => {
                is_in_start_tag = false;
                tag.part.end = span.end;
            }
            (CallbackEvent::EndTag { name: b"a" }, Some(tag)) => {
                tag.part.end = span.end;
                return open.take();
            }
            _ => {}
        }
        None
    };
    Tokenizer::new_with_emitter(text, CallbackEmitter::new(on_event)).flatten().try_for_each(&mut see)?;
    open.map_or(Ok(()), see)
}

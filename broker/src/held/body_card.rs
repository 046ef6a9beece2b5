//! Lays a request's body out on its card. Whatever cannot be laid out whole is offered as a file, and the card says so.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use lockkeeper_policy::OrgId;
use lockkeeper_store::hex;
use percent_encoding::percent_decode_str;
use ring::digest::{Context, SHA256};

use super::{json_layout, request_card::as_text};
use crate::{
    Card, FileInfo, FileReader, Files,
    failure::Result,
    files::{BYTES, plain_name},
};

/// The most bytes of a body that a card shows as text.
const MOST_SHOWN: u64 = 256 << 10;
const MOST_FORM_FIELDS: usize = 100;
const LONGEST_PART_HEAD: u64 = 8 << 10;

const TOO_LONG: &str = "The body is longer than 256 KiB, so it is not shown here. Download it to read it.";
const NOT_TEXT: &str =
    "The body is compressed or is not text, so it is not shown here. Download it to read it.";
const HAS_FILES: &str = "The content of the attached parts is not shown here. Download them to read them.";

/// A frozen body, and the stretches of it that its card offers as files.
pub(super) struct StoredBody {
    files: Arc<Files>,
    org: OrgId,
    pub file: FileInfo,
    /// The segments of a multipart body.
    segments: Vec<Range<u64>>,
    pub attachments: BTreeMap<String, Range<u64>>,
    listed: Vec<FileInfo>,
}

struct Part {
    headers: String,
    content: Range<u64>,
}

impl StoredBody {
    pub fn new(files: &Arc<Files>, org: &OrgId, file: FileInfo, segments: Vec<Range<u64>>) -> Self {
        let attachments = [(file.handle.clone(), 0..file.size)].into();
        Self { files: files.clone(), org: org.clone(), file, segments, attachments, listed: Vec::new() }
    }

    /// Reads `range`, or its first `most` bytes.
    pub async fn read(&self, range: &Range<u64>, most: u64) -> Result<Vec<u8>> {
        let mut reader = self.reader(range.start..range.end.min(range.start + most));
        let mut bytes = Vec::new();
        while let Some(piece) = reader.next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    /// Offers `range` as a file of its own.
    pub async fn attach(&mut self, name: &str, range: Range<u64>) -> Result<()> {
        let mut hash = Context::new(&SHA256);
        let mut reader = self.reader(range.clone());
        while let Some(piece) = reader.next().await? {
            hash.update(&piece);
        }
        let handle = format!("{}-{}", self.file.handle, self.listed.len() + 1);
        self.listed.push(FileInfo {
            handle: handle.clone(),
            name: plain_name(name),
            content_type: BYTES.into(),
            size: range.end - range.start,
            sha256: hex(hash.finish()),
        });
        self.attachments.insert(handle, range);
        Ok(())
    }

    /// Lists the files on the card. The last is the whole body.
    pub fn list_on(&self, card: Card) -> Card {
        card.attaching(&[&self.listed[..], std::slice::from_ref(&self.file)].concat())
    }

    fn reader(&self, range: Range<u64>) -> FileReader {
        self.files.read_file(&self.org, self.file.clone()).part(range)
    }

    /// Returns the parts of a multipart body, unless it has bytes that belong to no part.
    async fn parts(&self) -> Result<Option<Vec<Part>>> {
        let [preamble, segments @ .., end] = &self.segments[..] else { return Ok(None) };
        if !preamble.is_empty() || !matches!(&self.read(end, 5).await?[..], b"--" | b"--\r\n") {
            return Ok(None);
        }
        let mut parts = Vec::new();
        for segment in segments {
            let start = self.read(segment, LONGEST_PART_HEAD).await?;
            let blank_line = memchr::memmem::find(&start, b"\r\n\r\n").filter(|_| start.starts_with(b"\r\n"));
            let Some(at) = blank_line else { return Ok(None) };
            let headers = as_text(start.get(2..at).unwrap_or_default()).replace("\r\n", "\n");
            parts.push(Part { headers, content: segment.start + at as u64 + 4..segment.end });
        }
        Ok(Some(parts))
    }
}

pub(super) async fn add(card: Card, headers: &HeaderMap, body: &mut StoredBody) -> Result<Card> {
    let is_form = |kind: &http::HeaderValue| {
        kind.as_bytes().to_ascii_lowercase().starts_with(b"application/x-www-form-urlencoded")
    };
    let card = if headers.contains_key(CONTENT_ENCODING) {
        card.warn_if(true, NOT_TEXT)
    } else if let Some(parts) = body.parts().await? {
        add_parts(card, parts, body).await?
    } else if body.file.size > MOST_SHOWN {
        card.warn_if(true, TOO_LONG)
    } else {
        match plain_text(body.read(&(0..body.file.size), MOST_SHOWN).await?) {
            None => card.warn_if(true, NOT_TEXT),
            // curl calls any body a form, and many servers still read it as JSON.
            Some(text) if let Some(json) = json_layout::laid_out(&text) => {
                card.long_text("Body, as JSON", &json)
            }
            Some(text) if headers.get(CONTENT_TYPE).is_some_and(is_form) => add_form(card, &text),
            Some(text) => card.long_text("Body", &text),
        }
    };
    Ok(body.list_on(card))
}

fn add_form(card: Card, text: &str) -> Card {
    let pairs: Option<Vec<_>> = text.split('&').map(|pair| pair.split_once('=')).collect();
    let is_short = |pairs: &Vec<(&str, &str)>| {
        pairs.len() <= MOST_FORM_FIELDS && pairs.iter().all(|(name, _)| name.len() <= 100)
    };
    let Some(pairs) = pairs.filter(is_short) else { return card.long_text("Body", text) };
    let decoded = |text: &str| as_text(&Vec::from_iter(percent_decode_str(&text.replace('+', " "))));
    pairs.into_iter().fold(card, |card, (name, value)| form_field(card, &decoded(name), &decoded(value)))
}

async fn add_parts(mut card: Card, parts: Vec<Part>, body: &mut StoredBody) -> Result<Card> {
    let mut room = MOST_SHOWN;
    for (number, Part { headers, content }) in (1..).zip(parts) {
        let quoted = |key: &str| Some(headers.split_once(key)?.1.split_once('"')?.0);
        let name = quoted("; name=\"").filter(|name| name.len() <= 100);
        let file_name = quoted("; filename=\"");
        let only_name = name.map(|name| format!("content-disposition: form-data; name=\"{name}\""));
        if !only_name.is_some_and(|usual| usual.eq_ignore_ascii_case(&headers)) {
            card = card.long_text(&format!("Headers of part {number}"), &headers);
        }
        let size = content.end - content.start;
        let is_shown = file_name.is_none() && size <= room;
        let text = if is_shown { plain_text(body.read(&content, size).await?) } else { None };
        let unnamed = format!("part {number}");
        if let Some(text) = text {
            room -= size;
            card = form_field(card, name.unwrap_or(&unnamed), &text);
        } else {
            body.attach(file_name.or(name).unwrap_or(&unnamed), content).await?;
            card = card.warn_if(true, HAS_FILES);
        }
    }
    Ok(card)
}

/// The label has words of our own, so that a form's field cannot pass for one of the card's.
fn form_field(card: Card, name: &str, value: &str) -> Card {
    card.argument(&format!("Form field “{name}”"), if value.is_empty() { "(empty)" } else { value })
}

fn plain_text(bytes: Vec<u8>) -> Option<String> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    Some(text.replace("\r\n", "\n"))
}

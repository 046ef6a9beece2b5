//! Reads a Python listing in JSON, and writes it as HTML for an installer that takes nothing else.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use bytes::Bytes;
use maud::html;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{HTML, version_of};
use crate::{
    Document, ListedFile, Listing, Reading, Unreadable, as_text,
    edits::Edits,
    is_old_enough,
    json::{self, Text},
};

const JSON: &str = "application/vnd.pypi.simple.v1+json";
const LONGEST_FILE: usize = 64 << 10;
const ANCHORS_IN_A_PIECE: usize = 32;

#[derive(Deserialize)]
struct Project<'a> {
    #[serde(borrow)]
    files: &'a RawValue,
    versions: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File<'a> {
    #[serde(borrow)]
    url: Text<'a>,
    filename: Option<Text<'a>>,
    hashes: Option<&'a RawValue>,
    upload_time: Option<Text<'a>>,
    requires_python: Option<Text<'a>>,
    /// A boolean, or the reason.
    yanked: Option<&'a RawValue>,
    /// A boolean, or the metadata's hashes. The next field is its older name (PEP 714).
    core_metadata: Option<&'a RawValue>,
    dist_info_metadata: Option<&'a RawValue>,
}

pub(super) fn read(document: &Bytes, reading: &Reading<'_>) -> Result<(Listing, Document), Unreadable> {
    let text = as_text(document)?;
    let project: Project<'_> = json::read_document(text)?;
    let takes_json = reading.accept.contains("json");
    let mut listing = Listing::for_document_of(text.len());
    let mut edits = Edits::default();
    let mut shown = Vec::new();
    json::retain(text, project.files, &mut edits, |entry| {
        if entry.part.len() > LONGEST_FILE {
            return Err(Unreadable("says more than 64KiB of one file"));
        }
        let file: File<'_> = json::read(entry.value)?;
        let published = file.upload_time.as_ref().and_then(|Text(time)| time.parse().ok());
        let link = &file.url.0;
        let version = &version_of(link, reading.name);
        listing.add(ListedFile { link, version, published, has_metadata: file.metadata().is_some() })?;
        let is_shown = is_old_enough(published, reading.cutoff);
        if is_shown && !takes_json {
            shown.push(entry.part.clone());
        }
        Ok(is_shown)
    })?;
    if !takes_json {
        return Ok((listing, as_html(document.clone(), shown)));
    }
    if let Some(versions) = project.versions.filter(|_| reading.cutoff.is_some()) {
        let mut is_shown = HashMap::<_, bool>::new();
        for file in listing.files() {
            *is_shown.entry(file.version).or_default() |= is_old_enough(file.published, reading.cutoff);
        }
        json::retain(text, versions, &mut edits, |entry| {
            let Text(version) = json::read(entry.value)?;
            Ok(is_shown.get(&*version) != Some(&false))
        })?;
    }
    Ok((listing, edits.apply(document, JSON)))
}

/// Makes the page only as it is sent. `files` are the parts of `document` to show.
fn as_html(document: Bytes, files: Vec<Range<usize>>) -> Document {
    let anchor = move |part: Range<usize>| {
        Some(serde_json::from_slice::<File<'_>>(document.get(part)?).ok()?.anchor())
    };
    let mut anchors = files.into_iter().filter_map(anchor);
    let pieces = std::iter::from_fn(move || {
        Some(String::from_iter(anchors.by_ref().take(ANCHORS_IN_A_PIECE))).filter(|piece| !piece.is_empty())
    });
    let page = ["<!DOCTYPE html>\n<html><body>\n".into()]
        .into_iter()
        .chain(pieces)
        .chain(["</body></html>\n".into()]);
    Document { lacks: None, media_type: HTML, length: None, pieces: Box::new(page.map(Bytes::from)) }
}

impl File<'_> {
    fn metadata(&self) -> Option<&RawValue> {
        self.core_metadata.or(self.dist_info_metadata).filter(|value| value.get() != "false")
    }

    fn anchor(&self) -> String {
        let Text(url) = &self.url;
        let href = match self.hashes.and_then(one_hash) {
            Some(hash) => format!("{}#{hash}", url.split('#').next().unwrap_or_default()),
            None => url.to_string(),
        };
        let metadata = self.metadata().map(|hashes| one_hash(hashes).unwrap_or_else(|| "true".into()));
        let yanked = self.yanked.filter(|value| value.get() != "false");
        let reason = yanked.map(|reason| json::read::<String>(reason).unwrap_or_default());
        let [name, python, time] = [&self.filename, &self.requires_python, &self.upload_time]
            .map(|text| text.as_ref().map(|Text(text)| text));
        let anchor = html! {
            a href=(href) data-requires-python=[python] data-yanked=[reason] data-upload-time=[time]
                data-core-metadata=[&metadata] data-dist-info-metadata=[&metadata] { (name.unwrap_or(url)) }
            br; "\n"
        };
        anchor.into()
    }
}

/// Returns `NAME=VALUE` for one of `hashes`, since HTML has room for only one.
fn one_hash(hashes: &RawValue) -> Option<String> {
    let hashes: BTreeMap<String, String> = json::read(hashes).ok()?;
    let (name, value) = hashes.get_key_value("sha256").or(hashes.last_key_value())?;
    Some(format!("{name}={value}"))
}

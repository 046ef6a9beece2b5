//! Reads a packument, and hides its young versions.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use jiff::Timestamp;
use semver::Version;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    Document, ListedFile, Listing, Reading, Unreadable, as_text,
    edits::Edits,
    is_old_enough,
    json::{self, Text},
};

const JSON: &str = "application/json";

#[derive(Deserialize)]
struct Packument<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    #[serde(borrow)]
    versions: Option<&'a RawValue>,
    /// Each version's date, beside some other keys. An unpublished package has this and no `versions`.
    time: Option<&'a RawValue>,
    #[serde(rename = "dist-tags")]
    tags: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Manifest<'a> {
    #[serde(borrow)]
    dist: Option<Dist<'a>>,
}

#[derive(Deserialize)]
struct Dist<'a> {
    #[serde(borrow)]
    tarball: Option<Text<'a>>,
}

/// With `only`, a version or a tag, the document is that version's manifest.
pub(super) fn read(
    document: &Bytes,
    reading: &Reading<'_>,
    only: Option<&str>,
) -> Result<(Listing, Document), Unreadable> {
    let text = as_text(document)?;
    let Packument { name, versions, time, tags } = json::read_document(text)?;
    if versions.is_none() && time.is_none() {
        return Err(Unreadable("has no `versions`"));
    }
    let mut dates = HashMap::new();
    if let Some(time) = time {
        json::for_each(text, time, |entry| {
            let date = json::read(entry.value).ok().and_then(|Text(date)| date.parse::<Timestamp>().ok());
            dates.extend(date.map(|date| (entry.key, date)));
            Ok(())
        })?;
    }

    let mut listing = Listing::for_document_of(text.len());
    // npm and pnpm make a tarball's URL from the registry's, if a lock file leaves it out or has the default one.
    listing.is_also_at_index = true;
    listing.is_misnamed =
        name.is_some_and(|name| !json::read(name).is_ok_and(|Text(name)| name == reading.name));
    let mut edits = Edits::default();
    let mut hidden = HashSet::new();
    if let Some(versions) = versions {
        json::retain(text, versions, &mut edits, |entry| {
            let published = dates.get(&entry.key).copied();
            // One damaged version leaves the others usable.
            let tarball =
                json::read::<Manifest<'_>>(entry.value).ok().and_then(|manifest| manifest.dist?.tarball);
            if let Some(Text(link)) = &tarball {
                listing.add(ListedFile { link, version: &entry.key, published, has_metadata: false })?;
            }
            let is_shown = is_old_enough(published, reading.cutoff);
            hidden.extend((!is_shown).then(|| entry.key.clone()));
            Ok(is_shown)
        })?;
    }

    if let Some(time) = time.filter(|_| !hidden.is_empty()) {
        json::retain(text, time, &mut edits, |entry| Ok(!hidden.contains(&entry.key)))?;
    }
    let mut version = only.map(str::to_owned);
    if let Some(tags) = tags {
        let mut moved = None;
        json::retain(text, tags, &mut edits, |entry| {
            let Ok(Text(tagged)) = json::read(entry.value) else { return Ok(true) };
            let mut stands_for = Some(&*tagged).filter(|tagged| !hidden.contains(*tagged));
            if stands_for.is_none() && entry.key == "latest" && moved.is_none() {
                let shown =
                    listing.files().map(|file| file.version).filter(|version| !hidden.contains(*version));
                stands_for = latest_before(&tagged, shown);
                moved = Some(
                    stands_for.map(|earlier| (json::part_of(text, entry.value), format!("\"{earlier}\""))),
                );
            }
            if only == Some(&entry.key) {
                version = Some(stands_for.unwrap_or(&tagged).to_owned());
            }
            Ok(stands_for.is_some())
        })?;
        if let Some((part, earlier)) = moved.flatten() {
            edits.replace(part, earlier);
        }
    }

    let Some(version) = version else { return Ok((listing, edits.apply(document, JSON))) };
    let mut manifest = None;
    if let Some(versions) = versions.filter(|_| !hidden.contains(&*version)) {
        json::for_each(text, versions, |entry| {
            manifest = manifest.take().or((entry.key == version).then(|| json::part_of(text, entry.value)));
            Ok(())
        })?;
    }
    let lacks = manifest.is_none().then_some(version);
    Ok((listing, Document { lacks, ..Edits::only(document, manifest.unwrap_or_default(), JSON) }))
}

/// Chooses among `shown` what `latest` stands for while its own version is hidden: the highest below it, and a release
/// rather than a prerelease.
fn latest_before<'a>(latest: &str, shown: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let latest = latest.parse::<Version>().ok()?;
    let parsed = shown.filter_map(|text| Some((text.parse::<Version>().ok()?, text)));
    let ranked = parsed
        .filter(|(version, _)| *version < latest)
        .map(|(version, text)| (version.pre.is_empty(), version, text));
    ranked.max().map(|(.., text)| text)
}

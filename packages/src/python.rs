//! Python's simple repository API: HTML (PEP 503) and JSON (PEP 691), with upload times (PEP 700).

mod html;
mod json;
mod pip;

use bytes::Bytes;

use crate::{
    Caller, ConfiguredIndex, Document, Ecosystem, InstallerSettings, Listing, Reading, SandboxIndex,
    Unreadable, in_purl, listing::file_name,
};

/// JSON comes first, since most indexes give dates only there.
const ACCEPT: &str =
    "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.01";
const HTML: &str = "text/html; charset=utf-8";
const LONGEST_NAME: usize = 200;
const SOURCE_ARCHIVES: [&str; 5] = [".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tgz"];

pub struct Python;

impl Ecosystem for Python {
    /// Lower case, with one hyphen for each run of hyphens, underscores and dots (PEP 503).
    fn canonical_name(&self, name: &str) -> Option<String> {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        let is_name = name.len() <= LONGEST_NAME
            && name.starts_with(is_edge)
            && name.ends_with(is_edge)
            && name.chars().all(|c| is_edge(c) || "-_.".contains(c));
        let words = || Vec::from_iter(name.split(['-', '_', '.']).filter(|word| !word.is_empty()));
        is_name.then(|| words().join("-").to_ascii_lowercase())
    }

    /// Letter case, a `v`, zeros at the end of the release and the separators before a suffix play no part (PEP 440).
    fn canonical_version(&self, version: &str) -> String {
        let version = version.to_ascii_lowercase();
        let version = version.trim_start_matches('v');
        let (release, suffix) = version
            .split_at(version.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(version.len()));
        format!(
            "{} {}",
            release.trim_end_matches('.').trim_end_matches(".0"),
            suffix.replace(['-', '_', '.'], "")
        )
    }

    fn package_of_listing(&self, path: &str) -> Option<String> {
        match path.strip_suffix('/') {
            Some(name) => self.canonical_name(name),
            None => self.canonical_name(path).filter(|_| self.package_of_file(path).is_none()),
        }
    }

    fn package_of_file(&self, path: &str) -> Option<String> {
        // A `.tgz` is far more likely to be npm's, whose names a Python index must not be asked for.
        let file = path.rsplit('/').next().filter(|file| !file.ends_with(".tgz"))?;
        // An old source archive's name has hyphens of its own, so the last reading is the likeliest.
        readings(file.strip_suffix(".metadata").unwrap_or(file))
            .last()
            .and_then(|(name, _)| self.canonical_name(name))
    }

    fn listing_request(&self, name: &str) -> (String, &'static str) {
        (format!("{name}/"), ACCEPT)
    }

    fn read(&self, document: &Bytes, reading: &Reading<'_>) -> Result<(Listing, Document), Unreadable> {
        if reading.media_type.contains("json") {
            json::read(document, reading)
        } else if reading.media_type.contains("html") {
            html::read(document, reading)
        } else {
            Err(Unreadable("has a Content-Type that is neither JSON nor HTML"))
        }
    }

    fn purl(&self, name: &str, version: &str) -> String {
        format!("pkg:pypi/{name}@{}", in_purl(version))
    }

    fn installers(&self) -> &'static [&'static str] {
        &["pip", "pip3", "uv", "uvx"]
    }

    fn point_installers(&self, main: &SandboxIndex<'_>, others: &[SandboxIndex<'_>]) -> InstallerSettings {
        pip::point_at(main, others)
    }

    fn configured_indexes(&self, caller: &dyn Caller) -> Vec<ConfiguredIndex> {
        pip::configured(caller)
    }
}

/// Returns each way to read a file's name as a package and a version.
fn readings(file: &str) -> impl Iterator<Item = (&str, &str)> {
    let of_wheel = file.strip_suffix(".whl").and_then(|stem| {
        let (name, rest) = stem.split_once('-')?;
        Some((name, rest.split_once('-')?.0))
    });
    let stem = SOURCE_ARCHIVES.iter().find_map(|ending| file.strip_suffix(ending)).unwrap_or_default();
    let hyphens = stem.match_indices('-').take_while(|(at, _)| *at <= LONGEST_NAME);
    let of_source = hyphens.filter_map(move |(at, _)| stem.get(..at).zip(stem.get(at + 1..)));
    let is_version = |text: &str| text.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit());
    of_wheel.into_iter().chain(of_source).filter(move |(_, version)| is_version(version))
}

/// Returns the version of the file at `link`, or an empty text if that is no file of the package `name`.
fn version_of(link: &str, name: &str) -> String {
    let file = file_name(link);
    // Only the reading with as many words as the name can be the right one.
    let mut words = file.split(['-', '_', '.']).filter(|word| !word.is_empty());
    let last_word = words.nth(name.matches('-').count()).unwrap_or_default();
    let ends_there =
        |package: &str| package.as_bytes().as_ptr_range().end == last_word.as_bytes().as_ptr_range().end;
    readings(&file)
        .find(|(package, _)| ends_there(package))
        .filter(|(package, _)| Python.canonical_name(package).as_deref() == Some(name))
        .map(|(_, version)| version.to_owned())
        .unwrap_or_default()
}

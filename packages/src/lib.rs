//! Knows each kind of package index: its URLs, its documents and its installers' settings.
//!
//! A *listing* is the document in which an index names one package's versions and files. An index is not trusted, so
//! each reader bounds what it keeps. Nothing here opens a socket, reads a file or looks at a clock.
//!
//! To add a kind of index, implement [`Ecosystem`] in a module, and give it a word in the policy's `PackageKind`.

mod edits;
mod installers;
mod json;
mod listing;
mod npm;
mod python;

use bytes::Bytes;
use jiff::Timestamp;

pub use self::{
    installers::{Caller, ConfiguredIndex, IndexLogin, InstallerSettings, SandboxIndex},
    listing::{ListedFile, Listing, decoded_path},
    npm::Npm,
    python::Python,
};

/// The most bytes in a listing, once it is decompressed.
pub const LARGEST_LISTING: usize = 128 << 20;

/// One kind of package index. Paths are given percent-decoded.
pub trait Ecosystem: Sync {
    /// Returns the one spelling under which the package is asked for and recorded, or `None` if `name` is no name.
    fn canonical_name(&self, name: &str) -> Option<String>;

    /// Returns a text that is equal for the usual spellings of one version.
    fn canonical_version(&self, version: &str) -> String;

    /// Returns the package whose listing, or a part of it, is at `path`, which is relative to the index's URL.
    fn package_of_listing(&self, path: &str) -> Option<String>;

    /// Returns the package that a file at `path` would belong to, on whichever host.
    fn package_of_file(&self, path: &str) -> Option<String>;

    /// Returns the path of a package's listing relative to the index's URL, and the `Accept` to ask for it with.
    fn listing_request(&self, name: &str) -> (String, &'static str);

    /// Reads a listing. Returns all the files that it names, and the document for the sandbox.
    fn read(&self, document: &Bytes, reading: &Reading<'_>) -> Result<(Listing, Document), Unreadable>;

    /// Returns the package URL (purl) of a version, as a bill of materials names it.
    fn purl(&self, name: &str, version: &str) -> String;

    /// Returns the names of the programs that install from such an index.
    fn installers(&self) -> &'static [&'static str];

    /// Points a sandbox's installers at `main`, and at the `others`.
    fn point_installers(&self, main: &SandboxIndex<'_>, others: &[SandboxIndex<'_>]) -> InstallerSettings;

    /// Returns the indexes that the caller's own installer would use.
    fn configured_indexes(&self, caller: &dyn Caller) -> Vec<ConfiguredIndex>;
}

/// What a listing is read for.
pub struct Reading<'a> {
    /// The package's canonical name.
    pub name: &'a str,
    /// The `Content-Type` that the index has sent, in lower case.
    pub media_type: &'a str,
    /// The sandbox's `Accept`, and its path relative to the index's URL. They decide only what the sandbox gets.
    pub accept: &'a str,
    pub path: &'a str,
    /// What was published later than this is hidden, and so is what has no date.
    pub cutoff: Option<Timestamp>,
}

/// A listing as the sandbox gets it.
pub struct Document {
    /// The version or tag that the sandbox has asked for, if the listing shows no such thing.
    pub lacks: Option<String>,
    pub media_type: &'static str,
    pub length: Option<u64>,
    /// Pieces of a moderate size. Most are views of the index's own bytes, so the document is not held twice.
    pub pieces: Box<dyn Iterator<Item = Bytes> + Send + Sync>,
}

/// Why a listing cannot be read, as words that can follow "it". They never quote the index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unreadable(pub &'static str);

/// Whether something that was `published` then is old enough for `cutoff`.
pub fn is_old_enough(published: Option<Timestamp>, cutoff: Option<Timestamp>) -> bool {
    cutoff.is_none_or(|cutoff| published.is_some_and(|published| published <= cutoff))
}

fn as_text(document: &[u8]) -> Result<&str, Unreadable> {
    str::from_utf8(document).map_err(|_| Unreadable("is not UTF-8"))
}

/// Percent-encodes a part of a package URL.
fn in_purl(part: &str) -> impl std::fmt::Display {
    const RESERVED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~').remove(b'/');
    percent_encoding::utf8_percent_encode(part, RESERVED)
}

#[cfg(test)]
mod tests;

//! Keeps what a listing says of its files, in far less room than the document takes.

use std::{
    borrow::Cow,
    hash::{DefaultHasher, Hasher},
};

use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::Unreadable;

pub(crate) const MOST_ENTRIES: usize = 500_000;
pub(crate) const TOO_MANY: Unreadable = Unreadable("has more than 500,000 files or versions");
const LONGEST_LINK: usize = 8 << 10;
pub(crate) const LONGEST_BASE: usize = 1 << 10;
const LONGEST_VERSION: usize = 128;
/// The most links with one file name that a search resolves.
const MOST_NAMESAKES: usize = 2000;

/// The files that an index lists for one package, whatever their age.
#[derive(Default)]
pub struct Listing {
    /// Each entry's link, followed by its version.
    texts: String,
    entries: Vec<Entry>,
    /// What relative links start from, if the document says so itself.
    pub(crate) base: Option<String>,
    /// Whether an installer may ask the index itself for a file that is listed elsewhere under the same name.
    pub(crate) is_also_at_index: bool,
    /// Whether the document says that it is about a package of another name or spelling.
    pub(crate) is_misnamed: bool,
}

struct Entry {
    start: u32,
    link_length: u16,
    version_length: u8,
    has_metadata: bool,
    name_hash: u32,
    /// In seconds since 1970, rounded up. 0 stands for no date.
    published: u32,
}

/// One file of a package.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ListedFile<'a> {
    /// As the index has written it, so it may be relative.
    pub link: &'a str,
    pub version: &'a str,
    pub published: Option<Timestamp>,
    /// Whether the index serves the file's metadata, at its URL with `.metadata` added (PEP 658).
    pub has_metadata: bool,
}

impl Listing {
    /// Adds a file. One whose link or version could not be real is left out, and so can never be fetched.
    pub(crate) fn add(&mut self, file: ListedFile<'_>) -> Result<(), Unreadable> {
        let link = file.link.split('#').next().unwrap_or_default();
        let is_in_version = |byte: u8| byte.is_ascii_alphanumeric() || b".+-_!".contains(&byte);
        if self.entries.len() == MOST_ENTRIES {
            return Err(TOO_MANY);
        } else if link.len() > LONGEST_LINK
            || !(1..=LONGEST_VERSION).contains(&file.version.len())
            || !file.version.bytes().all(is_in_version)
        {
            return Ok(());
        }
        let seconds = |time: Timestamp| time.as_second() + i64::from(time.subsec_nanosecond() > 0);
        self.entries.push(Entry {
            start: self.texts.len().try_into().map_err(|_| TOO_MANY)?,
            link_length: link.len() as u16,
            version_length: file.version.len() as u8,
            has_metadata: file.has_metadata,
            name_hash: hash(&file_name(link)),
            published: file.published.map_or(0, |time| seconds(time).clamp(1, u32::MAX.into()) as u32),
        });
        self.texts.extend([link, file.version]);
        Ok(())
    }

    /// Sets room aside for the links of a document of this size. A buffer that grew would be held twice for a moment,
    /// while room that is never written to takes no memory.
    pub(crate) fn for_document_of(bytes: usize) -> Self {
        Self { texts: String::with_capacity(bytes), ..Self::default() }
    }

    /// Gives back the room that is not in use. That takes a copy, so it is done only where the copy is small.
    pub fn shrink(&mut self) {
        if self.texts.len() <= (self.texts.capacity() / 4).max(1 << 20) {
            self.texts.shrink_to_fit();
        }
    }

    /// Returns the bytes of memory in use.
    pub fn footprint(&self) -> usize {
        self.texts.len() + self.entries.len() * size_of::<Entry>() + self.base.as_ref().map_or(0, String::len)
    }

    pub fn files(&self) -> impl DoubleEndedIterator<Item = ListedFile<'_>> {
        self.entries.iter().map(|entry| self.file(entry))
    }

    /// Returns the files whose links end in the file name `name`.
    pub fn files_named(&self, name: &str) -> impl Iterator<Item = ListedFile<'_>> {
        let wanted = hash(name);
        let alike = self.entries.iter().filter(move |entry| entry.name_hash == wanted).take(MOST_NAMESAKES);
        alike.map(|entry| self.file(entry)).filter(move |file| file_name(file.link) == name)
    }

    /// Returns the URL of `file`, for a reader who has got the listing from `listing_url`.
    pub fn resolve(&self, file: ListedFile<'_>, listing_url: &Url) -> Option<Url> {
        let base = self.base.as_ref().map(|base| listing_url.join(base)).transpose().ok()?;
        base.as_ref().unwrap_or(listing_url).join(file.link).ok()
    }

    /// Whether the package exists. Some servers answer any name with an empty list or with a page of their own.
    pub fn shows_package(&self) -> bool {
        !self.entries.is_empty() && !self.is_misnamed
    }

    pub fn is_also_at_index(&self) -> bool {
        self.is_also_at_index
    }

    fn file(&self, entry: &Entry) -> ListedFile<'_> {
        let start = entry.start as usize;
        let middle = start + usize::from(entry.link_length);
        let published = Some(entry.published).filter(|seconds| *seconds > 0);
        ListedFile {
            link: self.texts.get(start..middle).unwrap_or_default(),
            version: self.texts.get(middle..middle + usize::from(entry.version_length)).unwrap_or_default(),
            published: published.and_then(|seconds| Timestamp::from_second(seconds.into()).ok()),
            has_metadata: entry.has_metadata,
        }
    }
}

/// Returns a link or a path without its query and fragment, and percent-decoded.
pub fn decoded_path(link: &str) -> Cow<'_, str> {
    percent_decode_str(link.split(['?', '#']).next().unwrap_or_default()).decode_utf8_lossy()
}

pub(crate) fn file_name(link: &str) -> String {
    decoded_path(link).rsplit('/').next().unwrap_or_default().to_owned()
}

fn hash(name: &str) -> u32 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish() as u32
}

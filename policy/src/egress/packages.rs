//! Defines the rule for a package index, and recognises the requests that it is about.

use std::{fmt, str::FromStr, sync::Arc};

use lockkeeper_packages::{Ecosystem, InstallerSettings, Npm, Python, SandboxIndex, decoded_path};
use url::Url;

use crate::{
    HumanDuration, Invalid, Request, Target, invalid,
    text::{matches_pattern, words},
};

const MOST_NAMES: usize = 5000;
const LONGEST_URL: usize = 1000;

words! {
    /// A kind of package index.
    PackageKind { Python = "python", Npm = "npm" }
}

/// One index. Its URL ends in a slash, and has no user name, password, query or fragment.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackageIndex {
    pub kind: PackageKind,
    url: Arc<Url>,
}

/// What a `packages` rule says.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackageRule {
    pub index: PackageIndex,
    pub min_age: Option<HumanDuration>,
    /// Patterns of canonical names, sorted. An empty list allows any name.
    pub allow: Vec<String>,
    /// The same, in lower case.
    pub deny: Vec<String>,
}

/// One of the two things that can be asked of an index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackagePart {
    /// The document that names the package's versions and files.
    Listing,
    File,
}

/// All that is kept of a sandbox's request to an index, but for the path of a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PackageRequest {
    pub index: PackageIndex,
    /// The canonical name.
    pub name: String,
    pub part: PackagePart,
    pub min_age: Option<HumanDuration>,
}

impl PackageKind {
    pub fn ecosystem(self) -> &'static dyn Ecosystem {
        match self {
            Self::Python => &Python,
            Self::Npm => &Npm,
        }
    }
}

impl PackageIndex {
    /// No message quotes the text, which may hold a password.
    pub fn new(kind: PackageKind, text: &str) -> Result<Self, Invalid> {
        let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let Some(mut url) = url.filter(|url| url.as_str().len() <= LONGEST_URL) else {
            invalid!("write the index as a whole URL, such as https://index.example.org/simple/");
        };
        if !url.username().is_empty() || url.password().is_some() {
            invalid!("an index's URL takes no user name or password; store them in a secret for its host");
        } else if url.query().is_some() || url.fragment().is_some() {
            invalid!("an index's URL takes no query or fragment");
        }
        url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
        Target::of_parsed(&url)?;
        Ok(Self { kind, url: url.into() })
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Returns what follows the index's own path in `path`, percent-decoded.
    pub fn below(&self, path: &str) -> Option<String> {
        decoded_path(path).strip_prefix(&*decoded_path(self.url.path())).map(Into::into)
    }

    /// Returns the URL of the listing of the package `name`, and the `Accept` to ask for it with.
    pub fn listing_request(&self, name: &str) -> (Url, &'static str) {
        let (path, accept) = self.kind.ecosystem().listing_request(name);
        let mut url = Url::clone(&self.url);
        url.set_path(&format!("{}{path}", self.url.path()));
        (url, accept)
    }
}

impl PackageRule {
    pub fn new(
        index: PackageIndex,
        min_age: Option<HumanDuration>,
        allow: Option<Vec<String>>,
        deny: Option<Vec<String>>,
    ) -> Result<Self, Invalid> {
        if allow.as_ref().is_some_and(Vec::is_empty) {
            invalid!("list at least one name in `allow`, or leave it out to allow every package");
        }
        let allow = name_patterns(index.kind, allow.unwrap_or_default())?;
        let deny =
            name_patterns(index.kind, deny.iter().flatten().map(|name| name.to_ascii_lowercase()).collect())?;
        Ok(Self { index, min_age, allow, deny })
    }

    /// Says what `request` asks of this rule's index, if anything. Only the index's own host has listings.
    pub(crate) fn recognise(&self, request: &Request, is_at_index: bool) -> Option<PackageRequest> {
        let ecosystem = self.index.kind.ecosystem();
        let (name, part) = match request.known_package() {
            _ if !request.is_bodiless_read() => return None,
            Some(known) => Some((known.name.clone(), known.part)).filter(|_| known.index == self.index)?,
            None => {
                let below = self.index.below(request.path()).filter(|_| is_at_index);
                match below.and_then(|below| ecosystem.package_of_listing(&below)) {
                    Some(name) => (name, PackagePart::Listing),
                    None => (ecosystem.package_of_file(&decoded_path(request.path()))?, PackagePart::File),
                }
            }
        };
        Some(PackageRequest { index: self.index.clone(), name, part, min_age: self.min_age })
    }

    /// Whether this rule's lists let the package `name` through.
    pub fn takes(&self, name: &str) -> bool {
        (self.allow.is_empty() || self.allow.iter().any(|pattern| matches_pattern(pattern, name)))
            && !self.denies(name)
    }

    /// Whether the rule says more than which index it is for.
    pub fn has_terms(&self) -> bool {
        self.min_age.is_some() || !self.allow.is_empty() || !self.deny.is_empty()
    }

    /// Says how closely `allow` names the package: by the most characters of any pattern that matches, stars aside.
    pub(crate) fn specificity_for(&self, name: &str) -> usize {
        let matching = self.allow.iter().filter(|pattern| matches_pattern(pattern, name));
        matching.map(|pattern| pattern.chars().filter(|c| *c != '*').count()).max().unwrap_or(0)
    }

    /// Letter case plays no part, since an index may overlook it.
    pub(crate) fn denies(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        self.deny.iter().any(|pattern| matches_pattern(pattern, &name))
    }

    /// Points the installers of each kind at the indexes of `rules`. The main index is one that takes any name.
    pub fn point_installers<'a>(
        rules: impl IntoIterator<Item = &'a Self>,
    ) -> impl Iterator<Item = InstallerSettings> {
        let mut rules = Vec::from_iter(rules);
        rules.sort_by_key(|rule| !rule.allow.is_empty());
        PackageKind::ALL.iter().filter_map(move |kind| {
            let of_kind = rules.iter().filter(|rule| rule.index.kind == *kind);
            let mut indexes = of_kind.map(|rule| SandboxIndex { url: rule.index.url(), allow: &rule.allow });
            let main = indexes.next()?;
            let others = Vec::from_iter(indexes.filter(|other| other.url != main.url));
            Some(kind.ecosystem().point_installers(&main, &others))
        })
    }

    /// Prints the rule without its lists of names, which may be too long for a record.
    pub(crate) fn in_brief(&self) -> String {
        Self { index: self.index.clone(), min_age: self.min_age, allow: Vec::new(), deny: Vec::new() }
            .to_string()
    }
}

impl fmt::Display for PackageRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{packages: {}, index: {:?}", self.index.kind, self.index.url.as_str())?;
        if let Some(min_age) = self.min_age {
            write!(f, ", min_age: {min_age}")?;
        }
        for (key, names) in [("allow", &self.allow), ("deny", &self.deny)] {
            if !names.is_empty() {
                write!(f, ", {key}: {names:?}")?;
            }
        }
        f.write_str("}")
    }
}

/// Reads a `min_age`. A bare number would be seconds here, but it is days or minutes to the installers.
pub fn read_min_age(text: &str) -> Result<HumanDuration, Invalid> {
    if let Ok(number) = f64::from_str(text.trim()) {
        invalid!("min_age needs a unit; write {number}d for days or {number}h for hours");
    }
    HumanDuration::parse_lifetime(text)
}

/// Returns the patterns in canonical spelling. In each, `*` stands for any text.
fn name_patterns(kind: PackageKind, written: Vec<String>) -> Result<Vec<String>, Invalid> {
    /// Stands in for a star while the rest is checked as a name.
    const STAR: &str = "0star0";
    if written.len() > MOST_NAMES {
        invalid!("list at most {MOST_NAMES} names of packages; use * for a family of them");
    }
    let mut patterns = Vec::new();
    for text in written {
        let Some(name) = kind.ecosystem().canonical_name(&text.trim().replace('*', STAR)) else {
            invalid!(
                "{text:.80?} is no name that {kind} packages have; write a name with no version, and * for any text"
            );
        };
        patterns.push(name.replace(STAR, "*"));
    }
    patterns.sort();
    patterns.dedup();
    Ok(patterns)
}

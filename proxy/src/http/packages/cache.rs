//! Remembers which files the listings have named, so that a request for a file need not fetch its listing again.
//!
//! Each session has entries of its own, since an index may show it what it shows no other. An entry that is lost only
//! costs a request.

use std::{sync::Arc, time::Duration};

use lockkeeper_packages::{ListedFile, Listing, decoded_path};
use lockkeeper_policy::{PackageIndex, PackagePart, PackageRequest, SessionId, Target};
use quick_cache::{
    DefaultHashBuilder, OptionsBuilder, Weighter,
    sync::{Cache, DefaultLifecycle},
};
use tokio::time::Instant;
use url::Url;

const CAPACITY: u64 = 64 << 20;
/// About what an entry takes beside its listing.
const ENTRY: usize = 1 << 10;
const KEPT_FOR: Duration = Duration::from_secs(600);
const MOST_ODD_FILES: usize = 50_000;
const MOST_ODD_FILES_OF_ONE: usize = 2_000;
const LONGEST_ODD_PATH: usize = 512;

type Key = (SessionId, PackageIndex, String);

pub(crate) struct Listings {
    by_name: Cache<Key, Arc<KnownListing>, ByFootprint>,
    /// The package of each listed file whose path does not tell it.
    by_path: Cache<(SessionId, Target, String), PackageRequest>,
}

pub(super) struct KnownListing {
    pub listing: Listing,
    pub read_at: Instant,
    /// Where the sandbox takes the listing to be, and where redirects have led. Relative links start from there.
    asked_at: Url,
    found_at: Url,
    odd_files: Vec<(Target, String)>,
}

/// A listed file, and the URL that the index has given for it.
pub(super) struct FoundFile<'a> {
    pub file: ListedFile<'a>,
    pub url: Url,
    pub is_metadata: bool,
}

#[derive(Clone)]
struct ByFootprint;

impl Weighter<Key, Arc<KnownListing>> for ByFootprint {
    fn weight(&self, _: &Key, known: &Arc<KnownListing>) -> u64 {
        (known.listing.footprint() + ENTRY) as u64
    }
}

impl Listings {
    pub fn new() -> Self {
        // A listing must fit into one shard.
        let options =
            OptionsBuilder::new().shards(2).estimated_items_capacity(4096).weight_capacity(CAPACITY).build();
        #[expect(clippy::expect_used, reason = "both of the required options are given")]
        let options = options.expect("the options are complete");
        Self {
            by_name: Cache::with_options(
                options,
                ByFootprint,
                DefaultHashBuilder::default(),
                DefaultLifecycle::default(),
            ),
            by_path: Cache::new(MOST_ODD_FILES),
        }
    }

    pub(super) fn get(&self, session: &SessionId, wanted: &PackageRequest) -> Option<Arc<KnownListing>> {
        self.by_name.get(&key(session, wanted)).filter(|known| known.read_at.elapsed() < KEPT_FOR)
    }

    pub(super) fn keep(
        &self,
        session: &SessionId,
        wanted: &PackageRequest,
        mut known: KnownListing,
    ) -> Arc<KnownListing> {
        for (target, path) in std::mem::take(&mut known.odd_files) {
            self.by_path.insert(
                (session.clone(), target, path),
                PackageRequest { part: PackagePart::File, ..wanted.clone() },
            );
        }
        let known = Arc::new(known);
        self.by_name.insert(key(session, wanted), known.clone());
        known
    }

    /// Returns the package of a file that has been listed under a path which does not tell it.
    pub fn package_at(&self, session: &SessionId, target: &Target, path: &str) -> Option<PackageRequest> {
        self.by_path.get(&(session.clone(), target.clone(), decoded_path(path).into_owned()))
    }
}

fn key(session: &SessionId, wanted: &PackageRequest) -> Key {
    (session.clone(), wanted.index.clone(), wanted.name.clone())
}

impl KnownListing {
    pub fn new(wanted: &PackageRequest, mut listing: Listing, found_at: Url) -> Self {
        listing.shrink();
        let (asked_at, _) = wanted.index.listing_request(&wanted.name);
        let ecosystem = wanted.index.kind.ecosystem();
        let is_odd = |file: &ListedFile<'_>| {
            ecosystem.package_of_file(&decoded_path(file.link)).as_ref() != Some(&wanted.name)
        };
        // An index lists its newest files last.
        let odd = listing.files().rev().filter(is_odd).take(MOST_ODD_FILES_OF_ONE);
        let places = odd.filter_map(|file| place_of(&listing.resolve(file, &asked_at)?));
        let odd_files = places.filter(|(_, path)| path.len() <= LONGEST_ODD_PATH).collect();
        Self { listing, read_at: Instant::now(), asked_at, found_at, odd_files }
    }

    /// Whether the newest file is at `target`.
    pub fn has_files_at(&self, target: &Target) -> bool {
        let newest =
            self.listing.files().next_back().and_then(|file| self.listing.resolve(file, &self.asked_at));
        newest.is_some_and(|url| Target::of_parsed(&url).is_ok_and(|listed| listed == *target))
    }

    /// Finds the file that a sandbox means by `target` and `path`. Its own spelling of the path is used no further.
    pub fn find(&self, index: &PackageIndex, target: &Target, path: &str) -> Option<FoundFile<'_>> {
        let is_within_index =
            index.below(path).is_some() && Target::of_parsed(index.url()).is_ok_and(|own| own == *target);
        let path = decoded_path(path);
        let (path, is_metadata) = path.strip_suffix(".metadata").map_or((&*path, false), |path| (path, true));
        let is_meant = |file: &ListedFile<'_>| {
            let place = self.listing.resolve(*file, &self.asked_at).and_then(|url| place_of(&url));
            place.is_some_and(|(listed, listed_path)| listed == *target && listed_path == path)
        };
        let named = || self.listing.files_named(path.rsplit('/').next().unwrap_or_default());
        let file = named()
            .find(is_meant)
            .or_else(|| named().find(|_| is_within_index && self.listing.is_also_at_index()))?;
        let mut url = self.listing.resolve(file, &self.found_at)?;
        if is_metadata {
            url.set_path(&format!("{}.metadata", url.path()));
        }
        (!is_metadata || file.has_metadata).then_some(FoundFile { file, url, is_metadata })
    }
}

fn place_of(url: &Url) -> Option<(Target, String)> {
    Some((Target::of_parsed(url).ok()?, decoded_path(url.path()).into_owned()))
}

//! Fetches and reads a package's listing, within limits on its size and time and on the names that do not exist.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, StatusCode,
    header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE},
};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use jiff::Timestamp;
use lockkeeper_credentials::Scrubber;
use lockkeeper_dial::{Coding, Decoder};
use lockkeeper_packages::{
    Document, LARGEST_LISTING, ListedFile, Listing, Reading, Unreadable, is_old_enough,
};
use lockkeeper_policy::{Denial, End, PackageFacts, PackagePart, PackageRequest};
use lockkeeper_state::{Direction, ListingRoom, NamePermit, TOO_MANY_MISSING};
use tokio::{
    task::{coop::consume_budget, spawn_blocking},
    time::{Instant, timeout_at},
};

use super::{
    Failure,
    cache::KnownListing,
    cutoff,
    fetch::{self, Fetched},
    too_new,
};
use crate::{flow::FlowGuard, http::scrub::scrub_fields};

/// A longer document is read on a thread that carries no traffic.
const READ_IN_PLACE: usize = 128 << 10;
/// A document of unknown length that passes this gets room for the largest at once. A buffer that grew would be held
/// twice for a moment, while room that is never written to takes no memory.
const GROWS_UNTIL: usize = 4 << 20;
const NAMED_AS_TOO_NEW: usize = 5;
const TOO_LARGE: Denial = Denial::IndexUnreadable("is larger than 128MiB");
const TOO_SLOW: Denial = Denial::IndexUnreadable("did not arrive within limits.idle");

/// How the sandbox wants to see a listing. None of it is sent on.
#[derive(Default)]
pub(super) struct View {
    pub accept: String,
    /// Relative to the index's URL.
    pub path: String,
}

pub(super) enum IndexReply {
    Listing(Box<ReadListing>),
    /// The index has answered with a status of 400 or more.
    Error(Box<Fetched>),
}

pub(super) struct ReadListing {
    /// The flow that has fetched the listing. All of the document has been charged to it.
    pub guard: FlowGuard,
    pub known: Arc<KnownListing>,
    /// Those of the index's headers that the sandbox gets.
    pub headers: HeaderMap,
    pub document: Document,
    cutoff: Option<Timestamp>,
}

/// A document's bytes, which keep their room for as long as a piece of them is on its way.
struct HeldDocument {
    bytes: Vec<u8>,
    room: ListingRoom,
}

/// Counts a name as missing when it is dropped, which it is too if the sandbox hangs up.
struct AskedName<'a> {
    permit: Option<NamePermit>,
    asked: &'a FlowGuard,
}

impl Drop for AskedName<'_> {
    fn drop(&mut self) {
        if self.permit.take().is_some_and(NamePermit::missing) {
            self.asked.flow.log().reached = Some(TOO_MANY_MISSING.into());
        }
    }
}

/// Asks `wanted`'s index for the package's listing.
pub(super) async fn fetch(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    view: View,
) -> Result<IndexReply, Failure> {
    let session = &asked.flow.session;
    let permit = asked.conn.proxy.replica.name_permit(session, wanted).await.map_err(Failure::Refused)?;
    let mut name = AskedName { permit, asked };
    let reply = fetch_uncounted(asked, wanted, view).await?;
    if name.permit.is_some()
        && (reply.shows_package() || exists_elsewhere(asked, wanted).await)
        && let Some(permit) = name.permit.take()
    {
        permit.found();
    }
    Ok(reply)
}

impl IndexReply {
    fn shows_package(&self) -> bool {
        matches!(self, Self::Listing(read) if read.known.listing.shows_package())
    }
}

/// pip and uv ask each of their indexes for each name, so a name counts as missing only if all of them lack it.
async fn exists_elsewhere(asked: &FlowGuard, wanted: &PackageRequest) -> bool {
    let others = asked.flow.session.effective_policy().other_indexes_for(wanted);
    for other in others {
        if let Ok(reply) = fetch_uncounted(asked, &other, View::default()).await {
            let exists = reply.shows_package();
            let mut guard = match reply {
                IndexReply::Listing(read) => read.guard,
                IndexReply::Error(fetched) => fetched.guard,
            };
            guard.end(End::Complete);
            if exists {
                return true;
            }
        }
    }
    false
}

async fn fetch_uncounted(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    view: View,
) -> Result<IndexReply, Failure> {
    let wanted = &PackageRequest { part: PackagePart::Listing, ..wanted.clone() };
    let session = &asked.flow.session;
    let deadline =
        Instant::now() + session.effective_policy().limits().idle.duration().min(Duration::from_secs(86_400));
    let (url, own_accept) = wanted.index.listing_request(&wanted.name);
    let getting = timeout_at(deadline, fetch::get(asked, wanted, PackageFacts::of(wanted), url, own_accept));
    let mut fetched = getting.await.unwrap_or(Err(Failure::Refused(TOO_SLOW)))?;
    if fetched.response.status() != StatusCode::OK {
        return Ok(IndexReply::Error(fetched.into()));
    }

    let flow = fetched.guard.flow.clone();
    let received = tokio::select! {
        biased;
        denial = flow.until_cut() => Err(denial),
        received = timeout_at(deadline, receive(&mut fetched)) => received.unwrap_or(Err(TOO_SLOW)),
    };
    let held = received.map_err(|denial| fetched.fail(denial))?;

    let Fetched { mut guard, url, response, scrubbing, .. } = fetched;
    let mut scrubber = scrubbing.map_or_else(|| Scrubber::new([]), |scrubbing| scrubbing.scrubber);
    flow.secrets.update(&mut scrubber);
    let mut headers = HeaderMap::from_iter(
        response.headers().get(CACHE_CONTROL).map(|value| (CACHE_CONTROL, value.clone())),
    );
    scrub_fields(&mut scrubber, &mut headers);
    let media_type =
        response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let cutoff = cutoff(wanted);
    let is_short = held.bytes.len() <= READ_IN_PLACE;
    let reader =
        Reader { wanted: wanted.clone(), url, media_type: media_type.to_ascii_lowercase(), view, cutoff };
    let read = move || (reader.read(held, &mut scrubber), scrubber);
    let (outcome, scrubber) = if is_short {
        read()
    } else {
        spawn_blocking(read)
            .await
            .map_err(|_| Failure::Recorded(guard.fail(Denial::Unavailable("the proxy is shutting down"))))?
    };
    flow.note_scrubbing(&scrubber);
    let (known, document) =
        outcome.map_err(|Unreadable(why)| Failure::Recorded(guard.fail(Denial::IndexUnreadable(why))))?;

    flow.log().package = Some(
        PackageFacts { too_new: newest_hidden(&known.listing, cutoff), ..PackageFacts::of(wanted) }.into(),
    );
    let known = asked.conn.proxy.listings.keep(&session.id, wanted, known);
    Ok(IndexReply::Listing(Box::new(ReadListing { guard, known, headers, document, cutoff })))
}

/// Reads the whole body, and undoes its compression.
async fn receive(fetched: &mut Fetched) -> Result<HeldDocument, Denial> {
    let Fetched { guard, response, pooled, .. } = fetched;
    let coding = response.headers().get(CONTENT_ENCODING).filter(|coding| *coding != "identity");
    let coding = coding.map(|name| {
        Coding::named(name.as_bytes()).ok_or(Denial::IndexUnreadable("has an unknown Content-Encoding"))
    });
    let mut decoder = coding.transpose()?.map(Decoder::new);
    let announced = response.body().size_hint().lower();
    if announced > LARGEST_LISTING as u64 {
        return Err(TOO_LARGE);
    }
    let mut held = HeldDocument { bytes: Vec::new(), room: ListingRoom::new(&guard.flow.session) };
    held.make_room(announced as usize).await?;
    pooled.iter().for_each(|pooled| pooled.allow_large_reads());
    while let Some(frame) = response.body_mut().frame().await {
        let frame = frame.map_err(|_| Denial::IndexUnreadable("ends early"))?;
        let Ok(piece) = frame.into_data() else { continue };
        let Some(decoder) = &mut decoder else {
            held.add(&piece, guard).await?;
            continue;
        };
        decoder.feed(piece);
        while let Some(piece) = decoder.next_piece()? {
            held.add(&piece, guard).await?;
            consume_budget().await;
        }
    }
    decoder.as_ref().map_or(Ok(()), Decoder::finish)?;
    if let Some(pooled) = pooled.take() {
        pooled.finish();
    }
    Ok(held)
}

impl HeldDocument {
    /// The room is twice the document's length, since what is kept of the files can take as much again.
    async fn make_room(&mut self, length: usize) -> Result<(), Denial> {
        self.room.grow_to(2 * length as u64).await?;
        if self.bytes.is_empty() {
            self.bytes.reserve_exact(length);
        } else if length > self.bytes.capacity().max(GROWS_UNTIL) {
            self.bytes.reserve_exact(LARGEST_LISTING - self.bytes.len());
        }
        Ok(())
    }

    async fn add(&mut self, piece: &[u8], guard: &FlowGuard) -> Result<(), Denial> {
        let length = self.bytes.len() + piece.len();
        if length > LARGEST_LISTING {
            return Err(TOO_LARGE);
        }
        guard.flow.session.wait_for_flush().await;
        guard.flow.charge_whole(Direction::Down, piece.len())?;
        self.make_room(length).await?;
        self.bytes.extend_from_slice(piece);
        Ok(())
    }
}

impl AsRef<[u8]> for HeldDocument {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// All that is needed to read a document on another thread.
struct Reader {
    wanted: PackageRequest,
    url: url::Url,
    media_type: String,
    view: View,
    cutoff: Option<Timestamp>,
}

impl Reader {
    fn read(
        self,
        mut held: HeldDocument,
        scrubber: &mut Scrubber,
    ) -> Result<(KnownListing, Document), Unreadable> {
        let Self { wanted, url, media_type, view, cutoff } = self;
        scrubber.scrub_in_place(&mut held.bytes);
        let reading = Reading {
            name: &wanted.name,
            media_type: &media_type,
            accept: &view.accept,
            path: &view.path,
            cutoff,
        };
        let (listing, document) = wanted.index.kind.ecosystem().read(&Bytes::from_owner(held), &reading)?;
        Ok((KnownListing::new(&wanted, listing, url), document))
    }
}

impl ReadListing {
    /// Returns why `min_age` leaves nothing of what was asked for. An installer that got an empty list would only say
    /// that there is no such package.
    pub fn why_nothing_is_shown(&self, wanted: &PackageRequest) -> Option<Denial> {
        let is_wanted = |file: &ListedFile<'_>| {
            self.document.lacks.as_ref().is_none_or(|version| file.version == version)
        };
        let files = self.known.listing.files().filter(is_wanted);
        let oldest = files.min_by_key(|file| (file.published.is_none(), file.published))?;
        (!is_old_enough(oldest.published, self.cutoff))
            .then(|| too_new(wanted, oldest.version, oldest.published))
    }
}

fn newest_hidden(listing: &Listing, cutoff: Option<Timestamp>) -> Vec<String> {
    let mut newest = Vec::<ListedFile<'_>>::new();
    for file in
        listing.files().filter(|file| file.published.is_some() && !is_old_enough(file.published, cutoff))
    {
        if newest.iter().all(|known| known.version != file.version) {
            newest.push(file);
            newest.sort_by_key(|file| std::cmp::Reverse(file.published));
            newest.truncate(NAMED_AS_TOO_NEW);
        }
    }
    newest.into_iter().map(|file| file.version.into()).collect()
}

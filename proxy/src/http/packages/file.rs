//! Serves a file that an index lists, byte for byte.
//!
//! The origin is always asked for the whole file. A range is cut out here, and a HEAD gets the head of that GET.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderName, Method, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG, LAST_MODIFIED},
    request,
};
use lockkeeper_packages::is_old_enough;
use lockkeeper_policy::{Denial, End, Need, PackageFacts, PackageRequest, Refused};

use super::{
    Failure,
    cache::{FoundFile, KnownListing},
    cutoff,
    fetch::{self, Fetched},
    listing::{self, IndexReply, View},
    pass_on_error, too_new,
};
use crate::{
    flow::FlowGuard,
    http::{
        response::{self, Forwarded},
        response_body::ResponseBody,
        scrub::ResponseScrubber,
        server::streams,
    },
};

/// A listing that lacks the file is fetched again if it is older than this, since the file may be new.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// `Accept-Ranges` is left out, so that uv reads a wheel once, and not once for each of its ranges.
const PASSED: [HeaderName; 6] =
    [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING, CACHE_CONTROL, ETAG, LAST_MODIFIED];

/// `requests` has one request for each index that might list the file.
pub(super) async fn serve(
    asked: &FlowGuard,
    requests: &[PackageRequest],
    head: &request::Parts,
) -> Result<Forwarded, Failure> {
    let lists_it = |wanted: &PackageRequest, known: &KnownListing| {
        known.find(&wanted.index, &asked.flow.target, head.uri.path()).is_some()
    };
    let cached = |wanted| asked.conn.proxy.listings.get(&asked.flow.session.id, wanted);
    let mut found = requests
        .iter()
        .find_map(|wanted| Some((wanted, cached(wanted).filter(|known| lists_it(wanted, known))?)));
    let mut declined = None;
    for wanted in requests {
        if found.is_some() || cached(wanted).is_some_and(|known| known.read_at.elapsed() < FRESH_FOR) {
            continue;
        }
        match listing::fetch(asked, wanted, View::default()).await {
            Ok(IndexReply::Listing(mut read)) => {
                read.guard.end(End::Complete);
                found = lists_it(wanted, &read.known).then_some((wanted, read.known));
            }
            Ok(IndexReply::Error(mut fetched)) => {
                fetched.guard.end(End::Complete);
                declined = declined.or((!is_missing(&fetched)).then_some(Ok(fetched)));
            }
            Err(failure) => declined = declined.or(Some(Err(failure))),
        }
    }
    let is_question = |refused: &Refused| refused.need == Some(Need::HostAnswer);
    match (found, declined.filter(|_| !asked.allowed.refusal_but_for_files().is_some_and(is_question))) {
        (Some((wanted, known)), _) => serve_listed(asked, wanted, &known, head).await,
        (None, Some(declined)) => pass_on_error(*declined?),
        (None, None) => {
            let keeps_files =
                requests.iter().filter_map(cached).any(|known| known.has_files_at(&asked.flow.target));
            match asked.allowed.refusal_but_for_files() {
                Some(refused) if !keeps_files => Err(Failure::NoPackage(refused.clone().into())),
                _ => Err(not_listed(requests.first())),
            }
        }
    }
}

fn is_missing(fetched: &Fetched) -> bool {
    matches!(fetched.response.status(), StatusCode::NOT_FOUND | StatusCode::GONE)
}

fn not_listed(wanted: Option<&PackageRequest>) -> Failure {
    Failure::Refused(Denial::FileNotListed(wanted.map(|wanted| wanted.name.clone()).unwrap_or_default()))
}

async fn serve_listed(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    known: &Arc<KnownListing>,
    head: &request::Parts,
) -> Result<Forwarded, Failure> {
    let found = known.find(&wanted.index, &asked.flow.target, head.uri.path());
    let FoundFile { file, url, is_metadata } = found.ok_or_else(|| not_listed(Some(wanted)))?;
    asked.flow.log().is_listed = true;
    let mut facts = PackageFacts { version: Some(file.version.into()), ..PackageFacts::of(wanted) };
    if !is_old_enough(file.published, cutoff(wanted)) {
        asked.flow.log().package = Some(facts.into());
        return Err(Failure::Refused(too_new(wanted, file.version, file.published)));
    }
    let is_head = head.method == Method::HEAD;
    facts.version.take_if(|_| is_head || is_metadata);

    let fetched = fetch::get(asked, wanted, facts, url, "*/*").await?;
    let Fetched { mut guard, response, mut scrubbing, pooled: Some(pooled), .. } = fetched else {
        return pass_on_error(fetched);
    };
    let (origins, body) = response.into_parts();
    let (mut reply, ()) = Response::new(()).into_parts();
    reply.headers = HeaderMap::from_iter(
        PASSED.into_iter().filter_map(|name| Some((name.clone(), origins.headers.get(name)?.clone()))),
    );
    streams::end_with(&guard.flow);
    if is_head {
        let charged = response::scrub_head(&guard, &mut reply, false, scrubbing.as_mut())
            .and_then(|_| response::charge_head(&guard, &mut reply, 0));
        charged.map_err(|denial| Failure::Recorded(guard.fail(denial)))?;
        guard.end(End::Complete);
        return Ok(Response::from_parts(reply, ResponseBody::Own(None)).into());
    }
    let scrubbing = ResponseScrubber::cutting_ranges(scrubbing, &head.headers, &mut reply);
    response::forward(guard, Response::from_parts(reply, body), false, scrubbing, pooled)
        .await
        .map_err(Failure::Recorded)
}

//! Answers a request to a package index with requests of the proxy's own.
//!
//! The policy has recognised the sandbox's request as one for a package's listing or for one of its files. Nothing else
//! of that request leaves. Each request that does leave is a flow of its own, which `fetch.rs` takes through the phases
//! of any other. So the trail shows what was really sent, and the sandbox's request has a record only if it is refused
//! here.

pub(crate) mod cache;
mod fetch;
mod file;
mod listing;

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::stream;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, VARY},
    request,
};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use jiff::Timestamp;
use lockkeeper_packages::Document;
use lockkeeper_policy::{Denial, End, Need, PackageFacts, PackagePart, PackageRequest, Refused};
use serde_json::json;

use self::{
    fetch::Fetched,
    listing::{IndexReply, View},
};
use super::{local::body::LocalStream, response::Forwarded, server::streams};
use crate::flow::FlowGuard;

/// Why a request has no response.
enum Failure {
    /// The sandbox's request is to be recorded as refused.
    Refused(Denial),
    /// One of the proxy's own requests has failed, and its record says so.
    Recorded(Denial),
    /// The request only looked like one for a package's file, and the rules for hosts refuse it so.
    NoPackage(Box<Refused>),
}

/// Returns `None` if the request is for no package after all, and its host is one to ask the person about.
pub(super) async fn answer(mut asked: FlowGuard, head: &request::Parts) -> Result<Option<Forwarded>, Denial> {
    let requests = asked.allowed.package_requests().to_vec();
    let Some(first) = requests.first() else { return Err(asked.refuse(Denial::AMBIGUOUS)) };
    asked.flow.log().package = Some(PackageFacts::of(first).into());
    let answering = async {
        match first.part {
            PackagePart::Listing => serve_listing(&asked, first, head).await,
            PackagePart::File => file::serve(&asked, &requests, head).await,
        }
    };
    let answered = tokio::select! {
        biased;
        answered = answering => answered,
        denial = asked.flow.until_cut() => Err(Failure::Refused(denial)),
    };
    match answered {
        Ok(response) => {
            close(asked);
            Ok(Some(response))
        }
        Err(Failure::NoPackage(refused)) if refused.need == Some(Need::HostAnswer) => {
            if asked.flow.log().reached.is_none() {
                asked.leave_no_record();
            }
            Ok(None)
        }
        Err(Failure::NoPackage(refused)) => {
            asked.flow.log().package = None;
            Err(asked.refuse(*refused))
        }
        Err(Failure::Recorded(denial)) => {
            close(asked);
            Err(denial)
        }
        Err(Failure::Refused(denial)) => Err(asked.refuse(denial)),
    }
}

/// The records of the proxy's own requests say all that has happened, unless the sandbox's request has tried a host
/// that is not allowed, or has reached a limit.
fn close(mut asked: FlowGuard) {
    asked.end(End::Complete);
    if asked.refusal_of_host().is_none() && asked.flow.log().reached.is_none() {
        asked.leave_no_record();
    }
}

async fn serve_listing(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    head: &request::Parts,
) -> Result<Forwarded, Failure> {
    let accept = head.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    let view = View { accept: accept.into(), path: wanted.index.below(head.uri.path()).unwrap_or_default() };
    let mut read = match listing::fetch(asked, wanted, view).await? {
        IndexReply::Listing(read) => read,
        IndexReply::Error(fetched) => return pass_on_error(*fetched),
    };
    if let Some(denial) = read.why_nothing_is_shown(wanted) {
        read.guard.end(End::Complete);
        return Err(Failure::Refused(denial));
    } else if read.document.lacks.is_some() {
        return respond(
            read.guard,
            StatusCode::NOT_FOUND,
            HeaderMap::new(),
            error("there is no such version or tag"),
        );
    }
    read.headers.insert(VARY, HeaderValue::from_static("accept"));
    respond(read.guard, StatusCode::OK, read.headers, read.document)
}

/// Passes on the status with which an index or a file's host has declined, in words of our own.
fn pass_on_error(Fetched { guard, response, .. }: Fetched) -> Result<Forwarded, Failure> {
    let status = response.status();
    let advice = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "; a private index needs a secret for its host, granted to the session"
        }
        _ => "",
    };
    let document = error(&format!("the index answered {}{advice}", status.as_u16()));
    let seconds =
        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
    respond(
        guard,
        status,
        seconds.map(|seconds| (RETRY_AFTER, seconds.into())).into_iter().collect(),
        document,
    )
}

/// npm prints the field `error`.
fn error(message: &str) -> Document {
    let body = Bytes::from(format!("{}\n", json!({"error": message})));
    Document {
        lacks: None,
        media_type: "application/json",
        length: Some(body.len() as u64),
        pieces: Box::new([body].into_iter()),
    }
}

/// Sends a document that was made in this process. Its bytes are not charged, since those that it was made of have been.
fn respond(
    guard: FlowGuard,
    status: StatusCode,
    headers: HeaderMap,
    document: Document,
) -> Result<Forwarded, Failure> {
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = status;
    head.headers = headers;
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(document.media_type));
    head.headers.extend(document.length.map(|length| (CONTENT_LENGTH, length.into())));
    let frames = stream::iter(document.pieces.map(|piece| Ok::<_, Infallible>(Frame::data(piece))));
    let body = StreamBody::new(frames).map_err(Into::into).boxed_unsync();
    streams::end_with(&guard.flow);
    LocalStream::respond_prepaid(guard, head, body, document.length).map_err(Failure::Recorded)
}

/// Returns the latest time at which something may have been published and still pass.
fn cutoff(wanted: &PackageRequest) -> Option<Timestamp> {
    wanted.min_age.map(|age| Timestamp::now().checked_sub(age.duration()).unwrap_or(Timestamp::MIN))
}

/// Explains why `min_age` keeps a version back.
fn too_new(wanted: &PackageRequest, version: &str, published: Option<Timestamp>) -> Denial {
    let what = format!("{} {version}", wanted.name);
    match published.zip(wanted.min_age) {
        Some((published, min_age)) => Denial::PackageTooNew(what, published, min_age),
        None => Denial::PackageUndated(what),
    }
}

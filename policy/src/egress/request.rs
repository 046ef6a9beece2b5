//! Extracts what rules need to know about one HTTP request.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::{
    HeaderMap, Method, Uri,
    header::{CONTENT_TYPE, UPGRADE},
};

use super::path;
use crate::{Content, Operations, PackageIndex, PackageRequest, PathPattern, TraceParent};

/// Headers with which frameworks let a client say "treat this as another method".
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
const GIT_FETCH: &str = "application/x-git-upload-pack-request";
const GIT_PUSH: &str = "application/x-git-receive-pack-request";
const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

/// A request's method and path, and whether it asks the origin to take them for something else.
#[derive(Debug)]
pub struct Request {
    method: Method,
    uri: Uri,
    overrides_method: bool,
    overrides_path: bool,
    reflects: bool,
    leaves_http: bool,
    has_body: bool,
    /// Whether the request is a POST whose only `Content-Type` is that of a git fetch.
    is_typed_as_fetch: bool,
    /// The same for a git push.
    is_typed_as_push: bool,
    readings: OnceLock<Option<Vec<String>>>,
    content: OnceLock<Box<Content>>,
    is_approved: AtomicBool,
    trace: Option<Box<TraceParent>>,
    known_package: Option<Box<PackageRequest>>,
    is_own: bool,
}

impl Request {
    /// `headers` must be the headers that the origin will get, so that the request is checked as it is sent.
    pub fn new(method: &Method, uri: &Uri, headers: &HeaderMap) -> Self {
        let mut request = Self {
            method: method.clone(),
            uri: uri.clone(),
            overrides_method: false,
            overrides_path: false,
            reflects: is_reflecting(method.as_str().as_bytes()),
            leaves_http: false,
            has_body: false,
            is_typed_as_fetch: method == Method::POST && headers.get_all(CONTENT_TYPE).iter().eq([GIT_FETCH]),
            is_typed_as_push: method == Method::POST && headers.get_all(CONTENT_TYPE).iter().eq([GIT_PUSH]),
            readings: OnceLock::new(),
            content: OnceLock::new(),
            is_approved: false.into(),
            trace: None,
            known_package: None,
            is_own: false,
        };
        for (name, value) in headers {
            if is_one_of(name.as_str(), &METHOD_OVERRIDES) {
                request.overrides_method = true;
                request.reflects |= is_reflecting(value.as_bytes().trim_ascii());
            }
            request.overrides_path |= is_one_of(name.as_str(), &PATH_OVERRIDES);
            if name.as_str() == "traceparent" {
                request.trace = value.to_str().ok().and_then(TraceParent::read).map(Box::new);
            }
            if name == UPGRADE {
                request.overrides_method = true;
                request.leaves_http |= !value.as_bytes().eq_ignore_ascii_case(b"websocket");
            }
        }
        request
    }

    /// Rebuilds a request of which only the method and path were recorded. A POST to one of git's paths is taken for
    /// git's own.
    pub fn recorded(method: &Method, uri: &Uri) -> Self {
        let is_post = method == Method::POST;
        Self {
            is_typed_as_fetch: is_post,
            is_typed_as_push: is_post,
            ..Self::new(method, uri, &HeaderMap::new())
        }
    }

    /// Sets whether the request has a body. The caller must say, since HTTP/2 can send a body that no header announces.
    pub fn with_body(self, has_body: bool) -> Self {
        Self { has_body, ..self }
    }

    /// Says which package the request is for, where a listing has shown that and the path need not.
    pub fn for_package(self, package: Option<PackageRequest>) -> Self {
        Self { known_package: package.map(Box::new), ..self }
    }

    /// Returns the GET that the proxy makes for `package`, in place of the sandbox's request `asked`.
    pub fn own(uri: &Uri, package: PackageRequest, asked: &Self) -> Self {
        let request = Self::new(&Method::GET, uri, &HeaderMap::new()).for_package(Some(package));
        Self { is_own: true, trace: asked.trace.clone(), ..request }
    }

    /// Whether the proxy has made the request itself.
    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// The index on whose behalf the proxy has made the request, if it has.
    pub(crate) fn own_index(&self) -> Option<&PackageIndex> {
        self.known_package().filter(|_| self.is_own).map(|package| &package.index)
    }

    pub(crate) fn known_package(&self) -> Option<&PackageRequest> {
        self.known_package.as_deref()
    }

    pub(crate) fn is_bodiless_read(&self) -> bool {
        matches!(self.method, Method::GET | Method::HEAD) && !self.has_body
    }

    /// Notes what the body has turned out to do. Only the first call counts.
    pub fn set_content(&self, content: Content) {
        self.content.get_or_init(|| content.into());
    }

    pub fn content(&self) -> Option<&Content> {
        self.content.get().map(Box::as_ref)
    }

    /// Has the request judged as one that its person has approved.
    pub fn set_approved(&self) {
        self.is_approved.store(true, Relaxed);
    }

    pub fn is_approved(&self) -> bool {
        self.is_approved.load(Relaxed)
    }

    pub fn method(&self) -> &Method {
        &self.method
    }

    pub fn trace(&self) -> Option<&TraceParent> {
        self.trace.as_deref()
    }

    pub fn path(&self) -> &str {
        self.uri.path()
    }

    /// Whether the request asks the origin to echo it back, headers included.
    pub fn reflects(&self) -> bool {
        self.reflects
    }

    /// Whether the request offers an upgrade to a protocol other than WebSocket, in which requests could pass
    /// uninspected.
    pub fn leaves_http(&self) -> bool {
        self.leaves_http
    }

    /// Whether the origin may do something other than what the method says, because of an override or an upgrade.
    pub fn overrides_method(&self) -> bool {
        let is_override = |pair: &str| percent_encoding::percent_decode_str(pair).take(8).eq(*b"_method=");
        self.overrides_method
            || self.uri.query().is_some_and(|query| query.split(['&', ';']).any(is_override))
    }

    /// Whether the request is a download, and does not ask the origin to take it for anything else.
    pub fn is_read(&self) -> bool {
        self.is_download() && !self.overrides_method()
    }

    /// Whether the request is a GET or HEAD without a body, or the POST with which git fetches.
    pub(crate) fn is_download(&self) -> bool {
        let all_fetch = |readings: &[String]| readings.iter().all(|path| path.ends_with("/git-upload-pack"));
        match self.method {
            Method::GET | Method::HEAD => !self.has_body,
            _ => {
                self.is_typed_as_fetch && self.uri.query().is_none() && self.readings().is_some_and(all_fetch)
            }
        }
    }

    /// Whether every origin takes the request for a git push.
    pub(crate) fn is_push(&self) -> bool {
        let all_push = |readings: &[String]| readings.iter().all(|path| path.ends_with("/git-receive-pack"));
        self.is_typed_as_push
            && !self.overrides_method()
            && self.uri.query().is_none()
            && self.readings().is_some_and(all_push)
    }

    /// Whether some origin may take the request for a git push.
    pub(crate) fn may_be_push(&self) -> bool {
        let names_push = |text: &str| text.to_ascii_lowercase().contains("git-receive-pack");
        let query = percent_encoding::percent_decode_str(self.uri.query().unwrap_or_default());
        !self.is_read() && (self.may_have_path(names_push) || names_push(&query.decode_utf8_lossy()))
    }

    /// Whether the request could carry a GraphQL document to the endpoint at `path`. Routers often overlook letter
    /// case, spare slashes, and whatever follows the endpoint's path, such as `/x` or `.json`.
    pub(crate) fn may_be_graphql_at(&self, path: &PathPattern) -> bool {
        let bare = |text: &str| Vec::from_iter(text.split('/').filter(|part| !part.is_empty())).join("/");
        let endpoint = bare(&path.to_string()).to_ascii_lowercase();
        let is_empty =
            self.is_read() && !self.has_body && self.uri.query().is_none() && self.method != Method::POST;
        !is_empty
            && self.may_have_path(|reading| {
                let is_end = |rest: &str| rest.is_empty() || rest.starts_with(['/', '.', ';']);
                path.matches(reading)
                    || bare(reading).to_ascii_lowercase().strip_prefix(&endpoint).is_some_and(is_end)
            })
    }

    pub fn is_graphql_query(&self) -> bool {
        matches!(self.content(), Some(Content::Graphql(Operations::Queries)))
    }

    /// Whether a card can show all that the request will do: it asks for no upgrade, and its method and path mean
    /// what they say.
    pub(crate) fn can_be_shown(&self) -> bool {
        !self.overrides_method()
            && !self.reflects
            && (self.is_push() || !self.may_be_push())
            && self.readings().is_some()
            && !matches!(self.content(), Some(Content::UnreadablePush(_)))
    }

    /// Whether the origin may take the request's path for one that passes `test`.
    pub fn may_have_path(&self, test: impl Fn(&str) -> bool) -> bool {
        self.readings().is_none_or(|readings| readings.iter().any(|path| test(path)))
    }

    /// Returns every path that the origin may take the request's path for, or `None` if those cannot be determined.
    pub(crate) fn readings(&self) -> Option<&[String]> {
        self.readings.get_or_init(|| path::readings(self.path()).filter(|_| !self.overrides_path)).as_deref()
    }
}

/// Whether the header `name` is one of `names`. CGI-style servers read `_` and `-` in a header's name alike.
fn is_one_of(name: &str, names: &[&str]) -> bool {
    let with_hyphens = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
    name.starts_with('x') && names.iter().any(|known| with_hyphens().eq(known.bytes()))
}

fn is_reflecting(method: &[u8]) -> bool {
    method.eq_ignore_ascii_case(b"TRACE") || method.eq_ignore_ascii_case(b"TRACK")
}

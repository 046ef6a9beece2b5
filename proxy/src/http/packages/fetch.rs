//! Sends one of the proxy's own requests for a package, and follows its redirects.
//!
//! The request is made of a URL that the rule or the index has given, and of constants. Each hop is admitted as a flow,
//! so the deny list, the address guard, the caps and the session's secrets apply as they do to any request.

use bytes::Bytes;
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, HOST, LOCATION, USER_AGENT},
    request,
};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use lockkeeper_dial::{Body, PooledConn, Protocol};
use lockkeeper_policy::{Binding, Denial, End, PackageFacts, PackagePart, PackageRequest, RuleMatch, Target};
use lockkeeper_state::Direction;
use url::{Position, Url};

use super::Failure;
use crate::{
    flow::{FlowGuard, costs},
    http::{
        credentials::{self, Injected},
        headers,
        scrub::ResponseScrubber,
        send,
    },
};

const MOST_REDIRECTS: usize = 5;
/// A body that nobody wants is read if it is this short, so that its connection can be used again.
const SHORT_BODY: u64 = 16 << 10;
const BAD_URL: Denial = Denial::UpstreamFailed("named a URL that cannot be fetched");
const BAD_REDIRECT: Denial = Denial::UpstreamFailed("redirects more than 5 times, or from https to http");

/// The head of the last hop's response, with the flow that it belongs to.
pub(super) struct Fetched {
    pub guard: FlowGuard,
    pub url: Url,
    pub response: Response<Incoming>,
    pub scrubbing: Option<ResponseScrubber>,
    /// `None` once the body has been read.
    pub pooled: Option<PooledConn>,
}

/// Gets `url` for `wanted`. `asked` is the sandbox's own request, and `facts` is what the last hop's record says.
pub(super) async fn get(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    facts: PackageFacts,
    mut url: Url,
    accept: &'static str,
) -> Result<Fetched, Failure> {
    let mut redirects = 0;
    loop {
        let mut fetched = get_once(asked, wanted, url, accept).await?;
        let status = fetched.response.status();
        if status == StatusCode::OK {
            fetched.guard.flow.log().package = Some(facts.into());
            return Ok(fetched);
        }
        fetched.pass_over_body().await;
        if status.is_client_error() || status.is_server_error() {
            return Ok(fetched);
        }
        url = match fetched.location() {
            Some(next)
                if redirects < MOST_REDIRECTS
                    && (next.scheme() == "https" || fetched.url.scheme() == "http") =>
            {
                next
            }
            Some(_) => return Err(fetched.fail(BAD_REDIRECT)),
            None => {
                return Err(
                    fetched.fail(Denial::UpstreamFailed("answered with neither a document nor a redirect"))
                );
            }
        };
        redirects += 1;
        fetched.guard.end(End::Complete);
    }
}

async fn get_once(
    asked: &FlowGuard,
    wanted: &PackageRequest,
    url: Url,
    accept: &'static str,
) -> Result<Fetched, Failure> {
    let target = Target::of_parsed(&url).map_err(|_| Failure::Refused(BAD_URL))?;
    let head = head_for(&url, accept, wanted.part).ok_or(Failure::Refused(BAD_URL))?;
    let sandboxes = asked.flow.request.as_deref().ok_or(Failure::Refused(Denial::AMBIGUOUS))?;
    let request = lockkeeper_policy::Request::own(&head.uri, wanted.clone(), sandboxes);
    asked.flow.session.wait_for_flush().await;
    let mut guard =
        asked.conn.admit(target, Some((request, costs::REQUEST)), false).map_err(Failure::Recorded)?;
    guard.flow.log().package = Some(PackageFacts::of(wanted).into());

    let protocol = Protocol { tls: url.scheme() == "https", http2: false };
    let (request, scrubbing) = match with_credentials(&guard, protocol, head).await {
        Ok(ready) => ready,
        Err(denial) => return Err(Failure::Recorded(guard.refuse(denial))),
    };
    let (response, pooled) =
        send::to_origin(&mut guard, request, protocol, None, None).await.map_err(Failure::Recorded)?;
    if response.status() == StatusCode::UNAUTHORIZED {
        credentials::reject(&guard.conn, &guard.flow);
    }
    Ok(Fetched { guard, url, response, scrubbing, pooled: Some(pooled) })
}

fn head_for(url: &Url, accept: &'static str, part: PackagePart) -> Option<request::Parts> {
    let request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
        .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
        .header(USER_AGENT, "lockkeeper")
        .header(ACCEPT, accept)
        .header(ACCEPT_ENCODING, if part == PackagePart::Listing { "gzip" } else { "identity" });
    Some(request.body(()).ok()?.into_parts().0)
}

async fn with_credentials(
    guard: &FlowGuard,
    protocol: Protocol,
    mut head: request::Parts,
) -> Result<(Request<Body>, Option<ResponseScrubber>), Denial> {
    let FlowGuard { conn, flow, .. } = guard;
    // A connector's API and the MCP endpoint take only requests that their handlers have recognised.
    if flow.is_local() {
        return Err(BAD_URL);
    } else if flow.is_held() {
        return Err(Denial::ApprovalRequired(
            "the index leads to a request that needs approval, which nobody is asked for",
        ));
    }
    let head_bytes = headers::request_size(&head);
    // A secret that goes where its placeholder stands has no place of its own, so it goes as a bearer token.
    let fits = |binding: &Binding| {
        let fit = flow.request.as_ref().map(|request| binding.fit(&flow.target, request));
        protocol.tls && fit == Some(RuleMatch::Yes)
    };
    let placeless =
        flow.secrets.secrets.iter().find(|secret| secret.binding.goes_anywhere() && fits(&secret.binding));
    if let Some(secret) = placeless {
        let value = HeaderValue::try_from(format!("Bearer {}", secret.binding.placeholder(&secret.name)));
        head.headers.extend(value.ok().map(|value| (AUTHORIZATION, value)));
    }
    let Injected { signing, scrubbing } = credentials::inject(conn, flow, protocol.tls, &mut head).await?;
    if signing.is_some() {
        return Err(Denial::RequestNotAllowed(
            "a request to a package index cannot be signed with an aws secret",
        ));
    }
    flow.charge_whole(Direction::Up, head_bytes)?;
    Ok((Request::from_parts(head, Body::whole(Bytes::new())), scrubbing))
}

impl Fetched {
    pub fn fail(&mut self, denial: Denial) -> Failure {
        Failure::Recorded(self.guard.fail(denial))
    }

    fn location(&self) -> Option<Url> {
        let is_redirect = matches!(self.response.status().as_u16(), 301..=303 | 307 | 308);
        self.url.join(self.response.headers().get(LOCATION).filter(|_| is_redirect)?.to_str().ok()?).ok()
    }

    async fn pass_over_body(&mut self) {
        let body = self.response.body_mut();
        let pooled =
            self.pooled.take().filter(|_| body.size_hint().upper().is_some_and(|size| size <= SHORT_BODY));
        if let Some(pooled) = pooled
            && let Ok(Ok(_)) =
                tokio::time::timeout(std::time::Duration::from_millis(200), body.collect()).await
        {
            pooled.finish();
        }
    }
}

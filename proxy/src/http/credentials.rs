//! Sets granted credentials on a request, and refuses one that carries somebody else's credential.

mod choose;
pub(crate) mod cookies;
pub(crate) mod unreplaced;

use http::request;
use lockkeeper_credentials::{OwnCredentials, Scrubber, restore_masks};
use lockkeeper_policy::{Denial, Request, Traffic};

use self::choose::Chosen;
use super::{scrub::ResponseScrubber, sign::Signing};
use crate::{connection::ClientConnection, flow::Flow};

const REFLECTS: Denial =
    Denial::RequestNotAllowed("TRACE would send a credential back, so it cannot go to this host");
const LEAVES_HTTP: Denial = Denial::RequestNotAllowed(
    "replies from this host are searched for a secret, so the only upgrade that can pass is to WebSocket",
);

/// What is left to do for a request whose credentials have been set.
#[derive(Default)]
pub(crate) struct Injected {
    pub signing: Option<Box<Signing>>,
    pub scrubbing: Option<ResponseScrubber>,
}

/// Sets the credentials on a request. The reply is scrubbed for every secret that is bound to the host, whether or not
/// this request carries it: an origin may show what an earlier request sent.
pub(crate) async fn inject(
    conn: &ClientConnection,
    flow: &Flow,
    tls: bool,
    head: &mut request::Parts,
) -> Result<Injected, Denial> {
    let Some(request) = flow.request.as_ref().filter(|_| !flow.secrets.is_empty()) else {
        return Ok(Injected::default());
    };
    let (chosen, injected) = set_on(conn, flow, request, tls, head).await?;
    let scrubbing = flow
        .secrets
        .may_be_echoed()
        .then(|| ResponseScrubber::for_request(Scrubber::new(chosen.at_host), head));
    let private = chosen.private.into_iter().find(|(name, _)| injected.contains(name));
    // Outside S3, AWS takes any operation as a GET.
    let may_be_private_read =
        private.is_some() && chosen.signing.as_ref().is_none_or(|signing| signing.request.is_for_s3());
    if let Some((_, source)) = private {
        conn.proxy.credentials.taint.mark_private(&flow.session, source).await?;
        // The mark may have closed the way for this very request, unless it only reads.
        flow.check_guard().map_err(|refused| flow.cut(refused))?;
    }
    if !may_be_private_read && flow.session.is_private() {
        let policy = flow.session.effective_policy();
        let decision = policy.decide_without_private_read(&flow.target, Traffic::Request(request));
        decision.map_err(|refused| flow.cut(refused))?;
    }
    let mut log = flow.log();
    log.injected = injected;
    log.connector = chosen.connector;
    Ok(Injected { signing: chosen.signing, scrubbing })
}

/// Returns the grants whose credentials a held request would carry, for its card. Fails as [`inject`] would, so that
/// nobody is asked about a request that cannot be sent.
pub(crate) async fn preview(
    conn: &ClientConnection,
    flow: &Flow,
    tls: bool,
    mut head: request::Parts,
) -> Result<Vec<String>, Denial> {
    let Some(request) = flow.request.as_ref().filter(|_| !flow.secrets.is_empty()) else {
        return Ok(Vec::new());
    };
    let (_, names) = set_on(conn, flow, request, tls, &mut head).await?;
    Ok(names
        .into_iter()
        .map(|name| if name.contains(':') { name } else { format!("secret:{name}") })
        .collect())
}

/// Also returns the names of the credentials that have been set.
async fn set_on(
    conn: &ClientConnection,
    flow: &Flow,
    request: &Request,
    tls: bool,
    head: &mut request::Parts,
) -> Result<(Chosen, Vec<String>), Denial> {
    if request.reflects() {
        return Err(REFLECTS);
    } else if request.leaves_http() {
        return Err(LEAVES_HTTP);
    }
    let chosen = choose::credentials(&conn.proxy.credentials, flow, request, tls, head).await?;
    restore_masks(&mut head.headers, &chosen.to_set);
    if flow.secrets.refuse_others() {
        let is_placeholder = |text: &[u8]| flow.session.effective_policy().is_placeholder(text);
        let own = OwnCredentials {
            to_set: &chosen.to_set,
            at_host: &chosen.at_host,
            is_placeholder: &is_placeholder,
        };
        let cookies = own.check(head)?;
        if !cookies.is_empty() {
            Box::pin(cookies::check(conn, &flow.target.host, &cookies)).await?;
        }
    }
    let mut names = Vec::new();
    for credential in &chosen.to_set {
        names.extend(credential.set_on(head)?.then(|| credential.name().to_owned()));
    }
    Ok((chosen, names))
}

/// Gives up the renewed credentials that a request has carried, because the origin has answered 401. The request is not
/// sent again, since it may have had an effect.
pub(crate) fn reject(conn: &ClientConnection, flow: &Flow) {
    let sources = &conn.proxy.credentials;
    let sent = |name: &str| {
        flow.secrets.at_start(name).filter(|_| flow.log().injected.iter().any(|set| set == name))
    };
    for secret in &flow.secrets.secrets {
        if let Some(credential) = sent(&secret.name) {
            sources.secrets.reject(&flow.session, secret, &credential);
        }
    }
    for connector in &flow.secrets.connectors {
        if let Some((connections, credential)) =
            sources.connections.as_ref().zip(sent(&format!("connector:{}", connector.row.name)))
        {
            connections.reject(&flow.session, &connector.row, &credential);
        }
    }
}

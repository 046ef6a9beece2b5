//! Makes the changes that a proxy must make to a head, and no others.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, COOKIE, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
        TRANSFER_ENCODING, UPGRADE,
    },
    request, response,
};
use lockkeeper_policy::{Denial, Target};

use super::{deny_response, upgrade::UpgradeOffer};
use crate::listener::first_request::{MOST_HEADERS, TOO_MANY_HEADERS};

/// Checks that the request names `target`. Leaves the request with a `Host`, a bare path, and no hop-by-hop headers
/// except for `TE: trailers` and the upgrades that it offers.
pub(crate) fn prepare_request(
    head: &mut request::Parts,
    target: &Target,
) -> Result<Option<UpgradeOffer>, Denial> {
    if head.method == Method::CONNECT {
        return Err(Denial::RequestNotAllowed("a tunnel cannot hold another tunnel"));
    }
    if head.version < Version::HTTP_2 && head.headers.len() > MOST_HEADERS {
        return Err(TOO_MANY_HEADERS);
    }
    let host = host_naming(head, target)?;
    let offer = UpgradeOffer::of(&head.headers).filter(|_| head.version == Version::HTTP_11);
    let takes_trailers = tokens(&head.headers, &TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));
    if !remove_hop_by_hop(&mut head.headers) {
        return Err(Denial::BadRequest("the only Transfer-Encoding that can pass is chunked".into()));
    }

    head.headers.insert(HOST, host);
    if takes_trailers {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if let Some(offer) = &offer {
        offer.set_on(&mut head.headers);
    }
    // HTTP/2 may split cookies, and HTTP/1.1 may not (RFC 9113, section 8.2.3).
    if head.version == Version::HTTP_2 && head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(cookie) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            head.headers.insert(COOKIE, cookie);
        }
    }
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    Ok(offer)
}

pub(crate) fn prepare_response(head: &mut response::Parts) -> Result<(), Denial> {
    head.version = Version::HTTP_11;
    if remove_hop_by_hop(&mut head.headers) {
        Ok(())
    } else {
        Err(Denial::UpstreamFailed("used a Transfer-Encoding other than chunked"))
    }
}

/// Returns the value for `Host`. The request must name a host, and every host that it names must be the target.
fn host_naming(head: &request::Parts, target: &Target) -> Result<HeaderValue, Denial> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let host = hosts.next();
    let authority = head.uri.authority().map(|authority| authority.as_str());
    if hosts.next().is_some() {
        return Err(Denial::BadRequest("it has two Host headers".into()));
    }
    let all_name_target = host.is_none_or(|host| host.to_str().is_ok_and(|host| target.is_named_by(host)))
        && authority.is_none_or(|authority| target.is_named_by(authority));
    (host.cloned().or_else(|| authority?.try_into().ok()))
        .filter(|_| all_name_target)
        .ok_or_else(|| Denial::NameMismatch(target.host.clone()))
}

/// Removes the hop-by-hop headers. Returns false if the body has a transfer coding that hyper has not undone.
fn remove_hop_by_hop(headers: &mut HeaderMap) -> bool {
    const FIXED: [HeaderName; 6] =
        [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE, PROXY_AUTHORIZATION, PROXY_AUTHENTICATE];
    let is_hop = |name: &&HeaderName| {
        FIXED.contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection" | "http2-settings")
            || *name == deny_response::DENIAL
            || *name == deny_response::APPROVAL
    };
    let mut to_remove: Vec<HeaderName> = headers.keys().filter(is_hop).cloned().collect();
    if to_remove.contains(&CONNECTION) {
        let listed = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
        to_remove.extend(listed.filter_map(|token| HeaderName::from_bytes(token).ok()));
    }
    if to_remove.contains(&TRANSFER_ENCODING) && headers.contains_key(TRANSFER_ENCODING) {
        let mut codings = tokens(headers, &TRANSFER_ENCODING);
        if !codings.next().is_some_and(|coding| coding.eq_ignore_ascii_case(b"chunked"))
            || codings.next().is_some()
        {
            return false;
        }
        // A length beside chunks is how requests are smuggled (RFC 9112, section 6.3).
        to_remove.push(CONTENT_LENGTH);
    }
    for name in &to_remove {
        headers.remove(name);
    }
    true
}

/// The items of a comma-separated header, over all of its lines.
pub(crate) fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|token| !token.is_empty())
}

/// Returns the size that the head has in HTTP/1.1, whichever version is spoken.
pub(crate) fn request_size(head: &request::Parts) -> usize {
    head.method.as_str().len() + target_size(head) + "  HTTP/1.1\r\n".len() + fields_size(&head.headers)
}

pub(crate) fn target_size(head: &request::Parts) -> usize {
    head.uri.path_and_query().map_or(0, |target| target.as_str().len())
}

pub(crate) fn response_size(head: &response::Parts) -> usize {
    let reason = head.extensions.get::<hyper::ext::ReasonPhrase>().map(|phrase| phrase.as_bytes().len());
    let reason = reason.or(head.status.canonical_reason().map(str::len)).unwrap_or(0);
    "HTTP/1.1 200 \r\n".len() + reason + fields_size(&head.headers)
}

pub(crate) fn fields_size(fields: &HeaderMap) -> usize {
    fields.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum::<usize>() + 2
}

//! Authenticates a client by its `Proxy-Authorization` or its source address, and makes its [`ClientConnection`].

use std::{net::IpAddr, num::NonZeroU32, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use lockkeeper_dial::Peer;
use lockkeeper_policy::Denial;
use lockkeeper_state::Identity;
use quick_cache::sync::Cache;

use crate::{Proxy, client_stream::Activity, connection::ClientConnection, flow::RequestSummary};

const FAILURES: Quota =
    Quota::per_second(NonZeroU32::new(10).unwrap()).allow_burst(NonZeroU32::new(50).unwrap());

/// Counts failed authentications by source address. Correct credentials are never rate-limited, since many sandboxes
/// may share an address.
pub(crate) struct AuthFailures(Cache<IpAddr, Arc<DefaultDirectRateLimiter>>);

impl AuthFailures {
    pub fn new() -> Self {
        Self(Cache::new(4096))
    }

    fn count(&self, source: IpAddr) -> Denial {
        let limiter =
            self.0.get_or_insert_with(&source, || Ok::<_, ()>(Arc::new(RateLimiter::direct(FAILURES))));
        if limiter.is_ok_and(|limiter| limiter.check().is_ok()) {
            Denial::SignInRequired
        } else {
            Denial::RateLimited("too many sign-ins from this address have failed")
        }
    }
}

impl Proxy {
    /// `summary` describes the request, for the record of a refusal.
    pub(crate) async fn authenticate(
        self: &Arc<Self>,
        peer: Peer,
        authorization: Option<&[u8]>,
        activity: Arc<Activity>,
        summary: impl Fn() -> RequestSummary,
    ) -> Result<Arc<ClientConnection>, Denial> {
        let identity = self.identify(peer, authorization, &summary).await;
        let identity = identity.inspect_err(|denial| self.metrics.count_unauthenticated(denial))?;
        let session = identity.session.clone();
        ClientConnection::begin(self.clone(), peer, identity, activity)
            .map_err(|denial| self.record_refusal(&session, peer, &summary(), denial.into()))
    }

    async fn identify(
        &self,
        peer: Peer,
        authorization: Option<&[u8]>,
        summary: &impl Fn() -> RequestSummary,
    ) -> Result<Identity, Denial> {
        let Some(authorization) = authorization.filter(|_| self.replica.standalone_session().is_none())
        else {
            return self.replica.identify_by_address(peer).await?.ok_or(Denial::SignInRequired);
        };
        let pair = basic_pair(authorization).unwrap_or_default();
        let Some((id, token)) = pair.split_once(':') else {
            return Err(self.auth_failures.count(peer.ip));
        };
        let Some(session) = self.replica.find_session(id).await? else {
            return Err(self.auth_failures.count(peer.ip));
        };
        self.replica.identify_by_token(peer, &session, token.as_bytes()).ok_or_else(|| {
            self.record_refusal(&session, peer, &summary(), self.auth_failures.count(peer.ip).into())
        })
    }
}

fn basic_pair(authorization: &[u8]) -> Option<String> {
    let (scheme, encoded) = authorization.split_at_checked(6)?;
    let decoded = BASE64_STANDARD.decode(encoded.trim_ascii()).ok();
    String::from_utf8(decoded.filter(|_| scheme.eq_ignore_ascii_case(b"basic "))?).ok()
}

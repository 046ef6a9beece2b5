//! Identifies the session that a connection belongs to.

use std::sync::Arc;

use jiff::Timestamp;
use lockkeeper_dial::Peer;
use lockkeeper_policy::Denial;
use lockkeeper_store::TokenHash;
use tokio::time::Instant;

use crate::{ReplicaState, Session, Unreachable};

pub(crate) const UNTRUSTED: Denial =
    Denial::Unavailable("Lockkeeper cannot use its database, so it cannot know the policy");

/// A session that a connection has proved to belong to.
#[derive(Clone)]
pub struct Identity {
    pub session: Arc<Session>,
    by_address: bool,
}

impl ReplicaState {
    /// Returns the identity of a client that has given no credentials, if its address is bound. In a standalone
    /// replica, every client is the one session's.
    pub async fn identify_by_address(&self, peer: Peer) -> Result<Option<Identity>, Unreachable> {
        if let Some(session) = &self.only {
            return Ok(Some(Identity { session: session.clone(), by_address: false }));
        }
        let bound = self.addresses.by_address.pin().get(&peer.ip).map(|binding| binding.session.clone());
        let Some(id) = bound else { return Ok(None) };
        let identity =
            self.find_session(id.as_str()).await?.map(|session| Identity { session, by_address: true });
        Ok(identity.filter(|identity| self.source_matches(peer, identity)))
    }

    /// Returns `None` if the token is wrong, or comes from a wrong address.
    pub fn identify_by_token(&self, peer: Peer, session: &Arc<Session>, token: &[u8]) -> Option<Identity> {
        let identity = Identity { session: session.clone(), by_address: false };
        (TokenHash::of(token) == session.token && self.source_matches(peer, &identity)).then_some(identity)
    }

    /// Checks that a connection which has authenticated may continue.
    pub fn check_identity(&self, peer: Peer, identity: &Identity, now: Instant) -> Result<(), Denial> {
        if !self.source_matches(peer, identity) {
            return Err(Denial::SessionInactive("this address no longer belongs to the session"));
        }
        // An identity by address needs the lease, since the address may have moved to another session.
        self.check_trusted_at(now, identity.by_address || identity.session.org.is_guarded())
    }

    /// Refuses if this replica's memory may be too stale to decide from. Set `needs_lease` for a right that another
    /// replica could have revoked a moment ago.
    pub fn check_trusted(&self, needs_lease: bool) -> Result<(), Denial> {
        self.check_trusted_at(Instant::now(), needs_lease)
    }

    fn check_trusted_at(&self, now: Instant, needs_lease: bool) -> Result<(), Denial> {
        let is_trusted = self.membership.is_held(now) || !needs_lease && self.follower.is_trusted(now);
        is_trusted.then_some(()).ok_or(UNTRUSTED)
    }

    /// A bound address may act only for its session, and a bound session may be used only from its addresses.
    fn source_matches(&self, peer: Peer, identity: &Identity) -> bool {
        match self.addresses.by_address.pin().get(&peer.ip) {
            Some(binding) if binding.session == identity.session.id => {
                let is_current = || binding.expires_at.is_none_or(|expiry| Timestamp::now() < expiry);
                !identity.by_address || binding.since <= peer.accepted && is_current()
            }
            Some(_) => false,
            None => {
                !identity.by_address && !self.addresses.by_session.pin().contains_key(&identity.session.id)
            }
        }
    }
}

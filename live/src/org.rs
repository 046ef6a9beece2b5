//! One organisation in memory.

use std::{
    num::NonZeroU32,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use lockkeeper_certs::Authority;
use lockkeeper_dial::OrgDialer;
use lockkeeper_policy::{
    Denial, Limits, OrgId, Rulebook, SessionTimes, Share,
    address::{Requester, Use},
};
use lockkeeper_store::{OrgRow, Place, PolicyRow, Sealed, SecretRow, Standing, Vault};

use crate::Live;

pub struct Org {
    pub id: OrgId,
    pub dialer: Arc<OrgDialer>,
    pub(crate) seats: Arc<Share>,
    pub(crate) view: ArcSwap<OrgView>,
    vault: Arc<Vault>,
    authority_key: Sealed,
    authority: OnceLock<Option<Box<Authority>>>,
}

/// All that can change about an organisation. It is replaced whole.
#[derive(Clone)]
pub(crate) struct OrgView {
    pub deleted: bool,
    pub standing: Standing,
    pub policy: Arc<CompiledPolicy>,
    pub secrets: HashMap<String, Arc<SecretRow>>,
    pub rate: Option<Arc<DefaultDirectRateLimiter>>,
}

pub(crate) struct CompiledPolicy {
    pub version: i64,
    pub egress: Rulebook,
    /// For sessions that hold private data, where it differs.
    pub private_egress: Option<Rulebook>,
    pub limits: Limits,
    pub sessions: SessionTimes,
}

impl CompiledPolicy {
    pub fn new(PolicyRow { version, policy }: &PolicyRow) -> Arc<Self> {
        Arc::new(Self {
            version: *version,
            egress: Rulebook::of_policy(&policy.egress),
            private_egress: policy.egress_when_private().as_ref().map(Rulebook::of_policy),
            limits: policy.limits,
            sessions: policy.sessions,
        })
    }
}

impl OrgView {
    /// Keeps from `before` what has not changed, so that no counter starts afresh and no secret is opened twice.
    pub fn new(
        standing: Standing,
        policy: Arc<CompiledPolicy>,
        secrets: Vec<SecretRow>,
        before: Option<&Self>,
    ) -> Self {
        let per_second = standing.quotas.requests_per_second;
        let rate = match before.filter(|before| before.standing.quotas.requests_per_second == per_second) {
            Some(before) => before.rate.clone(),
            None => per_second
                .and_then(NonZeroU32::new)
                .map(|n| Arc::new(RateLimiter::direct(Quota::per_second(n)))),
        };
        let secret = |row: SecretRow| {
            let known = before.and_then(|before| before.secrets.get(&row.name));
            (
                row.name.clone(),
                known.filter(|known| known.number == row.number).cloned().unwrap_or_else(|| row.into()),
            )
        };
        Self { deleted: false, standing, policy, secrets: secrets.into_iter().map(secret).collect(), rate }
    }
}

impl Org {
    pub(crate) fn new(live: &Live, row: OrgRow, view: OrgView) -> Self {
        let requester = Requester { org: row.id.clone(), org_name: row.name, purpose: Use::Egress };
        Self {
            id: row.id,
            dialer: Arc::new(live.dialer.for_org(requester)),
            seats: live.seats.share(),
            view: ArcSwap::from_pointee(view),
            vault: live.vault.clone(),
            authority_key: row.ca_key,
            authority: OnceLock::new(),
        }
    }

    /// Its key is unsealed when the first connection is intercepted.
    pub fn authority(&self) -> Result<&Authority, Denial> {
        let open = || -> Result<_, Box<dyn std::error::Error>> {
            let key = self.vault.open(&self.authority_key, &self.id, Place::AuthorityKey)?;
            Ok(Box::new(Authority::open(&self.id, &key)?))
        };
        let log = |error| tracing::error!(org = %self.id, %error, "cannot open the certificate authority");
        let authority = self.authority.get_or_init(|| open().map_err(log).ok());
        authority
            .as_deref()
            .ok_or(Denial::Unavailable("the organisation's certificate authority cannot be loaded"))
    }
}

//! What a session may do at this moment: its organisation's policy, narrowed by its own restrictions.

use std::sync::Arc;

use arc_swap::Guard;
use lockkeeper_policy::{
    Allowed, Ask, Denial, Entitlement, Limits, Quotas, Refused, SessionSpec, SessionState, Target, decide,
};
use lockkeeper_store::SecretRow;

use crate::{Session, org::OrgView, session::SessionView};

/// A snapshot, taken without a lock. Take a new one for each decision.
pub struct Terms {
    org: Guard<Arc<OrgView>>,
    session: Guard<Arc<SessionView>>,
}

impl Session {
    pub fn terms(&self) -> Terms {
        Terms { org: self.org.view.load(), session: self.view.load() }
    }
}

impl Terms {
    /// Whether the session may use the proxy at all.
    pub fn check_standing(&self) -> Result<(), Denial> {
        match self.session.state {
            _ if self.org.deleted => {
                Err(Denial::SessionInactive("the session's organisation has been deleted"))
            }
            SessionState::Ended => Err(Denial::SessionInactive("the session has ended; open a new one")),
            SessionState::Resting => {
                Err(Denial::SessionInactive("the session is resting; the platform can resume it"))
            }
            _ if self.org.standing.suspended => Err(Denial::NotEntitled("the organisation is suspended")),
            _ if !self.org.standing.entitlements.contains(&Entitlement::Sandbox) => {
                Err(Denial::NotEntitled("the organisation is not entitled to sandbox networking"))
            }
            SessionState::Active => Ok(()),
        }
    }

    pub fn decide(&self, target: &Target, ask: Ask<'_>) -> Result<Allowed, Refused> {
        let policy = &self.org.policy;
        let egress =
            policy.private_egress.as_ref().filter(|_| self.session.spec.private).unwrap_or(&policy.egress);
        decide(egress, &self.session.restrictions, target, ask)
    }

    pub fn limits(&self) -> Limits {
        self.session.spec.narrow(self.org.policy.limits)
    }

    /// Counts one request against the organisation's rate.
    pub fn take_turn(&self) -> Result<(), Denial> {
        let within = match &self.org.rate {
            Some(rate) => rate.check().is_ok(),
            None => self.quotas().requests_per_second.is_none(),
        };
        within
            .then_some(())
            .ok_or(Denial::RateLimited("the organisation is past its quota of requests a second"))
    }

    /// The granted secrets that are bound to `target`, in the order of the grants.
    pub fn secrets_for(&self, target: &Target) -> impl Iterator<Item = &Arc<SecretRow>> {
        let granted = self.session.spec.granted_secrets().filter_map(|name| self.org.secrets.get(name));
        granted.filter(move |secret| secret.binding.concerns(target))
    }

    pub fn spec(&self) -> &Arc<SessionSpec> {
        &self.session.spec
    }

    pub(crate) fn quotas(&self) -> Quotas {
        self.org.standing.quotas
    }
}

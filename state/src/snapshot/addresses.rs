//! Knows which session each bound address belongs to.
//!
//! Every replica holds all bindings, since it must also know that an address is bound to no session.

use std::net::IpAddr;

use jiff::Timestamp;
use lockkeeper_policy::{OrgId, SessionId};
use lockkeeper_store::AddressRow;
use tokio::time::Instant;

use crate::{Map, ReplicaState};

#[derive(Default)]
pub(crate) struct BoundAddresses {
    pub by_address: Map<IpAddr, AddressBinding>,
    pub by_session: Map<SessionId, Box<[IpAddr]>>,
}

pub(crate) struct AddressBinding {
    pub session: SessionId,
    org: OrgId,
    pub expires_at: Option<Timestamp>,
    /// When the binding took effect here. A connection accepted earlier came from the address's previous owner.
    pub since: Instant,
}

impl BoundAddresses {
    pub fn remove_org(&self, org: &OrgId) {
        let by_session = self.by_session.pin();
        self.by_address.pin().retain(|_, binding| {
            if binding.org == *org {
                by_session.remove(&binding.session);
            }
            binding.org != *org
        });
    }
}

impl ReplicaState {
    pub fn expired_addresses(&self, now: Timestamp) -> Vec<IpAddr> {
        let addresses = self.addresses.by_address.pin();
        let expired =
            addresses.iter().filter(|(_, binding)| binding.expires_at.is_some_and(|expiry| expiry <= now));
        expired.map(|(ip, _)| *ip).collect()
    }

    /// Binds the addresses in `rows` to the session `id`, and unbinds the others that it had.
    pub(crate) fn rebind(&self, id: &SessionId, rows: &[AddressRow]) {
        let addresses = self.addresses.by_address.pin();
        let by_session = self.addresses.by_session.pin();
        let before = if rows.is_empty() {
            by_session.remove(id)
        } else {
            by_session.insert(id.clone(), rows.iter().map(|row| row.ip).collect())
        };
        let is_ours = |binding: &AddressBinding| binding.session == *id;
        for ip in before.into_iter().flatten().filter(|ip| rows.iter().all(|row| row.ip != **ip)) {
            // A change to another session may have taken the address already.
            if addresses.get(ip).is_some_and(is_ours) {
                addresses.remove(ip);
            }
        }
        for AddressRow { ip, org, expires_at, .. } in rows {
            let kept = addresses.get(ip).filter(|binding| is_ours(binding)).map(|binding| binding.since);
            let since = kept.unwrap_or_else(Instant::now);
            addresses.insert(
                *ip,
                AddressBinding { session: id.clone(), org: org.clone(), expires_at: *expires_at, since },
            );
            if kept.is_none() {
                self.busy.wake(|other| other.open_counts.lock().by_source.contains_key(ip));
            }
        }
        if let Some(session) = self.session(id.as_str()) {
            session.wake();
        }
    }
}

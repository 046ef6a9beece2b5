//! Resolves targets to cleared addresses, with one dialer for the replica and others for each organisation.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwap;
use lockkeeper_policy::{
    Allowed, Denial, FairPool, HumanDuration, Target, TenantShare, Timer,
    address::{AddressGuard, ConnectBy, ParentProxy, Requester, Reserved, Use},
};
use rustls::ClientConfig;

use crate::{
    Route,
    parent::Parent,
    resolver::{NameServers, Resolver},
    route::{ParentRoute, Way},
    socket::ClearedAddrs,
    transport::OriginTls,
};

pub struct DialerOptions {
    pub guard: AddressGuard,
    /// The name servers to ask. If the list is empty, the system's are used.
    pub name_servers: Vec<SocketAddr>,
    pub parent: Option<ParentProxy>,
    pub tls: ClientConfig,
    pub lookup_timeout: HumanDuration,
    pub connect_timeout: HumanDuration,
    /// How many idle connections to origins the replica may keep.
    pub idle_connections: usize,
}

/// The address guard, name servers, TLS settings and idle-connection limit that all organisations share.
pub struct Dialer {
    guard: ArcSwap<AddressGuard>,
    name_servers: NameServers,
    parent: Option<Arc<Parent>>,
    pub(crate) tls: OriginTls,
    lookup_timeout: HumanDuration,
    pub(crate) connect_timeout: HumanDuration,
    idle: Arc<FairPool>,
}

impl Dialer {
    pub fn new(options: DialerOptions) -> io::Result<Arc<Self>> {
        // A network with no outside DNS may have no name server at all.
        let is_by_name = options.parent.as_ref().is_some_and(|parent| parent.connect_by == ConnectBy::Name);
        let name_servers = NameServers::new(&options.name_servers)
            .or_else(|error| if is_by_name { Ok(NameServers::default()) } else { Err(error) })?;
        let parent = |settings| {
            let resolver = (!options.name_servers.is_empty()).then(|| Resolver::new(&name_servers));
            Parent::new(settings, resolver, options.connect_timeout).map(Arc::new)
        };
        let dialer = Self {
            parent: options.parent.map(parent).transpose()?,
            guard: ArcSwap::from_pointee(options.guard),
            name_servers,
            tls: OriginTls::new(options.tls),
            lookup_timeout: options.lookup_timeout,
            connect_timeout: options.connect_timeout,
            idle: FairPool::new(options.idle_connections),
        };
        dialer.read_own_addresses()?;
        Ok(Arc::new(dialer))
    }

    /// Tells the address guard this machine's addresses. Interfaces come and go, so this is called periodically.
    pub fn read_own_addresses(&self) -> io::Result<()> {
        let own_addresses = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
        self.guard.store(Arc::new(AddressGuard { own_addresses, ..AddressGuard::clone(&self.guard.load()) }));
        Ok(())
    }

    pub fn for_org(self: &Arc<Self>, requester: Requester) -> OrgDialer {
        OrgDialer { shared: self.clone(), requester, resolver: OnceLock::new(), idle: self.idle.share() }
    }
}

/// One organisation's dialer. It has its own resolver, so that one organisation's slow names delay no other's.
pub struct OrgDialer {
    pub(crate) shared: Arc<Dialer>,
    requester: Requester,
    resolver: OnceLock<Box<Resolver>>,
    pub(crate) idle: Arc<TenantShare>,
}

impl OrgDialer {
    /// How the parent proxy is asked to connect, if there is one.
    pub fn parent_proxy(&self) -> Option<ConnectBy> {
        self.shared.parent.as_ref().map(|parent| parent.settings.connect_by)
    }

    /// Refuses a target that the address guard can judge by its name, without a look-up.
    pub fn check_name(&self, target: &Target) -> Result<(), Denial> {
        if self.shared.parent.as_ref().is_some_and(|parent| parent.settings.target == *target) {
            return Err(Denial::PrivateAddress(Reserved::Parent));
        }
        self.shared.guard.load().check_name(&self.requester, target).map_err(Denial::PrivateAddress)
    }

    /// Like [`Self::check_name`], but also checks a target that is written as an IP address. It serves to tell an
    /// administrator what would happen.
    pub fn check_unresolved(&self, target: &Target) -> Result<(), Denial> {
        self.shared.guard.load().check_unresolved(&self.requester, target).map_err(Denial::PrivateAddress)
    }

    /// Decides how the target is reached. Unless that is by name, looks the name up and keeps the addresses that the guard
    /// clears.
    pub async fn route(&self, allowed: &Allowed) -> Result<Route, Denial> {
        self.route_for(allowed, true).await
    }

    pub(crate) async fn route_for(&self, allowed: &Allowed, tls: bool) -> Result<Route, Denial> {
        self.check_name(allowed.target())?;
        Ok(Route(match &self.shared.parent {
            None => Way::Direct(self.addresses(allowed, tls).await?),
            Some(parent) => Box::pin(self.way_beside(parent, allowed, tls)).await?,
        }))
    }

    async fn way_beside(&self, parent: &Arc<Parent>, allowed: &Allowed, tls: bool) -> Result<Way, Denial> {
        let target = allowed.target();
        let settings = &parent.settings;
        let via_parent = |addresses| {
            Way::ViaParent(Box::new(ParentRoute {
                parent: parent.clone(),
                target: target.clone(),
                addresses,
            }))
        };
        // Only its address tells whether a target may be sent a credential with no TLS, or is on this machine.
        let needs_address = target.host.ip().is_some()
            || !tls && self.requester.purpose != Use::Egress
            || settings.is_direct_address([127, 0, 0, 1].into())
                && self.shared.guard.load().may_be_on_loopback(&self.requester, target);
        if settings.connect_by == ConnectBy::Name && !settings.is_direct(target) && !needs_address {
            return Ok(via_parent(None));
        }
        let addresses = self.addresses(allowed, tls).await?;
        for address in addresses.all() {
            if parent.is_at(address).await {
                return Err(Denial::PrivateAddress(Reserved::Parent));
            }
        }
        let is_direct = |address: SocketAddr| settings.is_direct_address(address.ip());
        if settings.is_direct(target) || addresses.all().all(is_direct) {
            Ok(Way::Direct(addresses))
        } else if addresses.all().any(|address| is_direct(address) && address.ip().is_loopback()) {
            Err(Denial::PrivateAddress(Reserved::Loopback))
        } else {
            Ok(via_parent(Some(addresses)))
        }
    }

    async fn addresses(&self, allowed: &Allowed, tls: bool) -> Result<ClearedAddrs, Denial> {
        let target = allowed.target();
        let resolver = || self.resolver.get_or_init(|| Box::new(Resolver::new(&self.shared.name_servers)));
        let answers = match target.host.ip().map(|ip| [ip].into()).or_else(|| resolver().cached(&target.host))
        {
            Some(answers) => answers,
            None => {
                let limit = self.shared.lookup_timeout;
                Box::pin(tokio::time::timeout(limit.duration(), resolver().look_up(&target.host)))
                    .await
                    .map_err(|_| Denial::TimeLimit(Timer::Lookup, limit))?
                    .ok_or_else(|| Denial::DnsFailed(target.host.clone()))?
            }
        };
        let guard = self.shared.guard.load();
        let may_carry = |answer: &_| tls || guard.allows_plain_http(&self.requester, target, *answer);
        if !answers.iter().any(may_carry) {
            return Err(Denial::RequestNotAllowed(
                "only https can carry a credential; the operator can allow plain_http on loopback",
            ));
        }
        let answers = answers.iter().copied().filter(may_carry);
        ClearedAddrs::clear(&guard, &self.requester, allowed, answers, self.shared.connect_timeout)
    }
}

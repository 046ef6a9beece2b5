//! Reaches a target through the parent proxy, by a CONNECT or by requests in absolute form (RFC 9112, section 3.2.2).
//!
//! Nothing here connects to a target itself, so a parent that fails never leads to a direct connection.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::PROXY_AUTHORIZATION,
    uri::{Authority, PathAndQuery},
};
use lockkeeper_policy::{Denial, HumanDuration, Target, address::ParentProxy};
use parking_lot::Mutex;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, timeout},
};

use crate::{
    Connected, Dialled, SendError, read_through,
    resolver::Resolver,
    route::ParentRoute,
    socket::{self, ClearedAddrs},
};

const LARGEST_HEAD: usize = 32 << 10;
/// How long the parent's own addresses are kept.
const REMEMBERED: Duration = Duration::from_secs(60);

const NOT_FOUND: Denial =
    Denial::ParentFailed("has a name that cannot be resolved; the operator can check its URL");
const DOWN: Denial = Denial::ParentFailed("cannot be reached; the operator can check that it is running");
const SILENT: Denial = Denial::ParentFailed("did not connect in time");
const NOT_A_PROXY: Denial =
    Denial::ParentFailed("did not answer as an HTTP proxy does; the operator can check its port");
const WANTS_PASSWORD: Denial =
    Denial::ParentFailed("wants a password, by Basic authentication; the operator can give Lockkeeper one");
const WRONG_PASSWORD: Denial = Denial::ParentFailed(
    "does not accept Lockkeeper's password by Basic authentication; the operator can check it",
);
const REFUSES_NAME: Denial = Denial::ParentFailed("refuses this host or port");
const REFUSES_ADDRESS: Denial = Denial::ParentFailed(
    "refuses this address or port; if it takes only names, the operator can choose connect_by: name",
);
const CANNOT_REACH: Denial = Denial::ParentFailed("cannot reach this host");
const WOULD_ECHO: Denial =
    Denial::RequestNotAllowed("TRACE cannot pass a parent proxy, which would echo Lockkeeper's password");

pub(crate) struct Parent {
    pub settings: ParentProxy,
    authorization: Option<HeaderValue>,
    /// For the parent's own name. With none, the system looks the name up, with its hosts file and search domains.
    resolver: Option<Resolver>,
    addresses: Mutex<Option<(Instant, Arc<[IpAddr]>)>>,
    limit: HumanDuration,
}

/// Addresses each request on a connection to the parent, which sends it on.
pub(crate) struct Forwarding {
    parent: Arc<Parent>,
    authority: Authority,
    is_by_address: bool,
}

impl Parent {
    pub fn new(settings: ParentProxy, resolver: Option<Resolver>, limit: HumanDuration) -> io::Result<Self> {
        let header = |pair: &String| HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)));
        let mut authorization =
            settings.credentials.as_ref().map(header).transpose().map_err(io::Error::other)?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }
        Ok(Self { settings, authorization, resolver, addresses: None.into(), limit })
    }

    /// Whether `address` is the parent's own. A sandbox that reached it could go anywhere from there.
    pub async fn is_at(&self, address: SocketAddr) -> bool {
        address.port() == self.settings.target.port
            && self.addresses().await.is_some_and(|own| own.contains(&address.ip()))
    }

    async fn addresses(&self) -> Option<Arc<[IpAddr]>> {
        let host = &self.settings.target.host;
        let known = self.addresses.lock().clone();
        if let Some((_, addresses)) = known.as_ref().filter(|(since, _)| since.elapsed() < REMEMBERED) {
            return Some(addresses.clone());
        }
        let look_up = async {
            match (host.ip(), &self.resolver) {
                (Some(ip), _) => Some([ip].into()),
                (None, Some(resolver)) if host.as_str() != "localhost" => resolver.look_up(host).await,
                _ => socket::look_up_parent(host).await,
            }
        };
        let found = timeout(self.limit.duration(), look_up).await.ok().flatten();
        // While the name server is away, the last answer is better than none.
        let addresses = found.or(known.map(|(_, addresses)| addresses))?;
        *self.addresses.lock() = Some((Instant::now(), addresses.clone()));
        Some(addresses)
    }

    async fn connect(&self) -> Result<TcpStream, Denial> {
        let addresses = self.addresses().await.ok_or(NOT_FOUND)?;
        let addresses =
            ClearedAddrs::of_parent(&addresses, self.settings.target.port, self.limit).ok_or(NOT_FOUND)?;
        addresses.connect().await.map(|connected| connected.stream).map_err(|_| DOWN)
    }

    async fn tunnel_to(&self, authority: &str, is_by_address: bool) -> Result<TcpStream, Denial> {
        let mut stream = self.connect().await?;
        let mut request = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n").into_bytes();
        if let Some(value) = &self.authorization {
            request.extend([b"Proxy-Authorization: ", value.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        let mut head = Vec::new();
        let exchange = async {
            stream.write_all(&request).await?;
            // An origin that speaks first may have its bytes right behind the head.
            read_through(&mut stream, &mut head, b"\r\n\r\n", LARGEST_HEAD).await
        };
        timeout(self.limit.duration(), exchange).await.map_err(|_| SILENT)?.map_err(|_| NOT_A_PROXY)?;
        let status = head
            .strip_prefix(b"HTTP/1.")
            .and_then(|rest| StatusCode::from_bytes(rest.get(2..5)?).ok())
            .ok_or(NOT_A_PROXY)?;
        if status.is_success() { Ok(stream) } else { Err(self.failure(authority, status, is_by_address)) }
    }

    fn failure(&self, authority: &str, status: StatusCode, is_by_address: bool) -> Denial {
        tracing::debug!(authority, status = status.as_u16(), "the parent proxy did not pass a request on");
        match status {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED if self.authorization.is_some() => WRONG_PASSWORD,
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => WANTS_PASSWORD,
            _ if status.is_server_error() => CANNOT_REACH,
            _ if is_by_address => REFUSES_ADDRESS,
            _ => REFUSES_NAME,
        }
    }
}

impl ParentRoute {
    pub async fn open_tunnel(&self) -> Result<Connected, Denial> {
        let Some(addresses) = &self.addresses else {
            let stream = self.parent.tunnel_to(&self.target.to_string(), false).await?;
            return Ok(Connected { stream, dialled: Dialled::through_parent(None) });
        };
        // Many parents have no route to IPv6, and say so only after a wait.
        let mut addresses = Vec::from_iter(addresses.all());
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let mut failure = CANNOT_REACH;
        for address in addresses.iter().take(3) {
            match self.parent.tunnel_to(&address.to_string(), true).await {
                Ok(stream) => {
                    return Ok(Connected { stream, dialled: Dialled::through_parent(Some(address.ip())) });
                }
                Err(denial) if denial == CANNOT_REACH || denial == SILENT => failure = denial,
                Err(denial) => return Err(denial),
            }
        }
        Err(failure)
    }

    /// A tunnel is tried first where the absolute form loses something. A parent drops an `Upgrade`, and replaces
    /// `Host` with the address in the URL. A refusal is not remembered, or one sandbox could cause that for the others.
    pub async fn open_for_plain_http(
        &self,
        is_upgrade: bool,
    ) -> Result<(Connected, Option<Arc<Forwarding>>), Denial> {
        if is_upgrade || self.addresses.is_some() {
            match self.open_tunnel().await {
                Err(denial) if denial == REFUSES_ADDRESS || denial == REFUSES_NAME => {}
                connected => return Ok((connected?, None)),
            }
        }
        let address =
            self.addresses.as_ref().and_then(|addresses| addresses.all().min_by_key(SocketAddr::is_ipv6));
        let target = address.map_or_else(
            || self.target.clone(),
            |address| Target { host: address.ip().into(), port: address.port() },
        );
        let authority = if target.port == 80 { target.host.to_string() } else { target.to_string() };
        let authority = authority.parse().map_err(|_| REFUSES_NAME)?;
        let forwarding =
            Forwarding { parent: self.parent.clone(), authority, is_by_address: address.is_some() };
        let dialled = Dialled::through_parent(address.map(|address| address.ip()));
        Ok((Connected { stream: self.parent.connect().await?, dialled }, Some(Arc::new(forwarding))))
    }
}

impl Forwarding {
    pub fn check<B>(request: &Request<B>) -> Result<(), Denial> {
        if request.method() == Method::TRACE { Err(WOULD_ECHO) } else { Ok(()) }
    }

    /// Turns a request for the origin into one for the parent. Its URL names the target that was allowed, whatever the
    /// request said.
    pub fn address<B>(&self, request: &mut Request<B>) {
        let path = request.uri().path_and_query().filter(|path| path.as_str().starts_with('/')).cloned();
        let url = Uri::builder().scheme("http").authority(self.authority.clone());
        // Without an authority the parent refuses the request, which is right.
        *request.uri_mut() =
            url.path_and_query(path.unwrap_or(PathAndQuery::from_static("/"))).build().unwrap_or_default();
        if let Some(value) = &self.parent.authorization {
            request.headers_mut().insert(PROXY_AUTHORIZATION, value.clone());
        }
    }

    /// Fails if the parent has answered in the origin's place. Its page of errors can quote the request, with the password.
    pub fn check_reply<B>(&self, response: &Response<B>) -> Result<(), SendError> {
        let status = response.status();
        let has_error = |value: &HeaderValue| value.to_str().is_ok_and(|text| text.contains("error="));
        let is_marked = response.headers().contains_key("x-squid-error")
            || response.headers().get_all("proxy-status").iter().any(has_error);
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED || is_marked && !status.is_success() {
            // An origin could have written such a reply itself.
            let denial = self.parent.failure(self.authority.as_str(), status, self.is_by_address);
            return Err(SendError { denial, maybe_sent: true });
        }
        Ok(())
    }
}

//! Serves a tunnel as HTTP, under a certificate of the organisation's, so that each request is decided and recorded.

use std::{io, sync::Arc};

use lockkeeper_certs::CertError;
use lockkeeper_dial::{Preconnected, Protocol, Transport};
use lockkeeper_policy::{Denial, Timer};
use rustls::ServerConfig;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::{ServerFirst, Tunnel, TunnelMode, sniff::TunnelProtocol};
use crate::{
    client_stream::{ClientStream, Io},
    flow::{Flow, FlowGuard},
    http::{server, service::ProxyService},
};

impl Tunnel {
    /// `replay` holds the bytes that were sniffed, which the TLS or HTTP server reads again.
    pub(super) async fn intercept(
        self: Box<Self>,
        client: Transport,
        protocol: TunnelProtocol,
        replay: Vec<u8>,
    ) {
        let is_tls = protocol == TunnelProtocol::Tls;
        let leaf = match is_tls.then(|| mint_leaf(&self.guard.flow)).transpose() {
            Ok(leaf) => leaf,
            Err(denial) => return Box::pin(self.refuse(client, denial.into(), true)).await,
        };

        let Self { mut guard, mode, server_first, .. } = *self;
        guard.flow.log().awaits_opening_record = false;
        guard.flow.log().is_unseen = false;
        let stream = ClientStream::new(client, replay, guard.conn.activity.clone());
        let (io, http2): (Box<dyn Io>, _) = match leaf {
            None => (Box::new(stream.clone()), protocol == TunnelProtocol::Http2),
            // The box keeps the handshake's state out of the memory of an idle connection.
            Some(leaf) => match Box::pin(accept_tls(&guard, leaf, stream.clone())).await {
                Ok(tls) => {
                    let http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
                    (tls, http2)
                }
                Err(denial) => {
                    guard.refuse(denial);
                    return;
                }
            },
        };
        let preconnected = match mode {
            // The origin's greeting has been read from this connection, so no request can use the connection.
            TunnelMode::Passthrough(origin) if server_first == ServerFirst::Greeting => {
                drop(origin);
                None
            }
            TunnelMode::Passthrough(origin) => Some(Preconnected::Connected(origin)),
            TunnelMode::Intercept(route) => Some(Preconnected::Routed(route)),
            TunnelMode::Local => None,
        };
        let service = ProxyService::in_tunnel(guard, Protocol { tls: is_tls, http2 }, preconnected);
        server::serve(service, io, stream).await;
    }
}

fn mint_leaf(flow: &Flow) -> Result<Arc<ServerConfig>, Denial> {
    match flow.session.authority()?.server_config(&flow.target.host) {
        Ok(config) => Ok(config),
        Err(CertError::TooMany) => {
            Err(Denial::RateLimited("the organisation is asking for new certificates too fast"))
        }
        Err(error) => {
            tracing::debug!(host = flow.target.host.as_str(), %error, "cannot make a certificate");
            Err(Denial::Unavailable("no certificate could be made for this name"))
        }
    }
}

async fn accept_tls(
    guard: &FlowGuard,
    leaf: Arc<ServerConfig>,
    stream: ClientStream,
) -> Result<Box<TlsStream<ClientStream>>, Denial> {
    let limit = guard.conn.proxy.options.head_timeout;
    let handshake = tokio::select! {
        biased;
        handshake = timeout(limit.duration(), TlsAcceptor::from(leaf).accept(stream)) => handshake,
        denial = guard.conn.watch() => return Err(denial),
    };
    match handshake {
        Ok(Ok(tls)) => Ok(Box::new(tls)),
        Ok(Err(error)) => {
            tracing::debug!(
                session = guard.flow.session.id.as_str(),
                host = guard.flow.target.host.as_str(),
                %error,
                "the TLS handshake with a sandbox failed"
            );
            Err(handshake_error(&error))
        }
        Err(_) => Err(Denial::TimeLimit(Timer::Head, limit)),
    }
}

/// Explains a failed handshake. A client that distrusts the leaf certificate may send any alert, or only hang up, so
/// distrust is the default explanation.
fn handshake_error(error: &io::Error) -> Denial {
    let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::NoApplicationProtocol) => {
            "the proxy looks inside this TLS, where it speaks only HTTP; another protocol needs a rule with `inspect: false`"
        }
        Some(rustls::Error::PeerIncompatible(_)) => {
            "the client offers no TLS version, cipher or curve that the proxy has"
        }
        _ => {
            return Denial::CertificateRefused(
                "broke off the TLS handshake when it had seen the proxy's certificate",
            );
        }
    };
    Denial::BadRequest(cause.into())
}

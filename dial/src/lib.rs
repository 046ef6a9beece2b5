//! Makes every outbound connection. A name is resolved once, the address guard checks each address, and only a cleared
//! address is connected to, directly or through the `parent` proxy.

pub mod batching;
mod body;
mod client;
mod conn;
mod decode;
mod dialer;
mod early_response;
mod frames;
mod head;
mod parent;
mod pool;
mod pre_auth;
mod resolver;
mod route;
mod socket;
#[cfg(test)]
mod tests;
mod transport;

pub use body::{Body, BoxError};
pub use client::{BodyError, CappedBody, Client, Retry};
pub use conn::{Protocol, StreamWindow, request_own_api};
pub use decode::{Coding, Decoder};
pub use dialer::{Dialer, DialerOptions, OrgDialer};
pub use frames::{CountedBody, FrameCounting, SmallFrames};
pub use head::read_through;
pub use pool::{Pool, PooledConn, Preconnected, REFUSED_STREAM, SendError, Upstream};
pub use pre_auth::{Peer, PreAuthLimiter, PreAuthPermit};
pub use route::{Connected, Dialled, Route};
pub use socket::open_own_server;
pub use transport::{Transport, WANTS_CERTIFICATE};

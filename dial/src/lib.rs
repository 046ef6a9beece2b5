//! The one way out: resolve once, clear each address, and connect only to a cleared one.

mod body;
mod client;
mod decode;
mod dialer;
mod frames;
mod hearing;
mod link;
mod pool;
mod resolver;
mod socket;
mod transport;

pub use body::{Body, BoxError};
pub use client::{BodyFault, Client, Repeat, Unread};
pub use decode::{Coding, Decoder};
pub use dialer::{Dialer, Options, OrgDialer};
pub use frames::{CountedBody, FrameCounting, SmallFrames};
pub use link::{Protocol, Window, request_own_api};
pub use pool::{Failure, HeadStart, Lease, Pool, TURNED_AWAY, Upstream};
pub use socket::{Connected, Route, open_own_server};
pub use transport::{Transport, WANTS_CERTIFICATE};

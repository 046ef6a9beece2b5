//! Serves the HTTP requests on an authenticated connection. `pipeline` lists the phases of one request.

mod credentials;
pub(crate) mod deny_response;
pub(crate) mod headers;
mod hold;
pub(crate) mod local;
mod outbox;
pub(crate) mod packages;
mod pipeline;
mod request_body;
mod response;
mod response_body;
pub(crate) mod scrub;
mod send;
pub(crate) mod server;
pub(crate) mod service;
mod sign;
mod sign_in;
mod upgrade;

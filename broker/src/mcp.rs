//! Calls the tools of organisations' own MCP servers, which may lie, stall and change.
//!
//! Every request is built here and must pass `url_policy`. An `exchange` is one request and its reply, in the
//! protocol `version` that the server has been found to speak. The server's `listing` of tools is compared
//! with the `catalogue` of what an admin has reviewed, and only a reviewed tool gets a `call`.

mod call;
mod catalogue;
mod definition;
mod discovery;
mod exchange;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listing;
mod messages;
mod notifications;
mod portable;
mod review;
mod schema;
mod server_state;
mod transport;
mod url_policy;
mod version;
pub mod wire;

use std::sync::Arc;

use lockkeeper_credentials::Credential;
use lockkeeper_policy::{ActorKind, CallCode, ServerSpec};
use lockkeeper_store::ConnectionRow;

pub use call::ToolProgress;
pub(crate) use call::{CallContext, card};
pub(crate) use catalogue::ReviewedTool;
pub use catalogue::{Catalogue, ReviewError};
pub(crate) use discovery::AuthorizationServer;
pub use listing::Refreshed;
pub(crate) use portable::ListedSchemas;
pub use portable::NOTICE;
pub use review::{DefinitionView, ReviewState, ToolReview, ToolReviews};
pub(crate) use server_state::{ServerPermit, ServerState};

use self::server_state::ClientSession;
use crate::{
    connections::{ConnectorCtx, TokenSource},
    failure::{CallFailure, Result},
};

/// An MCP server, together with the one credential that requests to it are sent with.
#[derive(Clone)]
pub(crate) struct Server {
    pub ctx: ConnectorCtx,
    /// The actor's own credential. Without one, only the organisation's headers are sent.
    token_source: Option<TokenSource>,
    server_state: Arc<ServerState>,
    peer: Arc<ClientSession>,
}

impl ConnectorCtx {
    pub fn server(self, connection: Option<Arc<ConnectionRow>>) -> Result<Server> {
        let server_state = self.server_state();
        let peer = server_state.peer(&self.connector, connection.as_deref(), || self.shared_credential())?;
        Ok(Server {
            token_source: connection.map(|connection| self.token_source(connection)),
            ctx: self,
            server_state,
            peer,
        })
    }

    /// Returns a `Server` for trying out `credential`, which must hold all the secret headers that would be sent.
    pub fn trial_server(self, credential: Arc<Credential>) -> Server {
        Server {
            token_source: None,
            server_state: self.server_state(),
            peer: Arc::new(ClientSession::new(Some(credential), true)),
            ctx: self,
        }
    }

    pub fn server_spec(&self) -> Result<&ServerSpec> {
        self.connector
            .spec
            .server
            .as_ref()
            .ok_or_else(|| CallFailure::invalid("this is not an MCP connector"))
    }

    fn server_state(&self) -> Arc<ServerState> {
        self.org_cache.server_state(&self.connector.id, self.connectors.replica.capacity.call_capacity())
    }
}

impl Server {
    /// Returns the name by which the catalogue knows this credential.
    fn viewer(&self) -> String {
        self.token_source
            .as_ref()
            .map_or_else(|| "organisation".into(), |token_source| token_source.connection.actor.to_string())
    }

    /// Returns the failure for a 401 that a new token would not fix.
    fn unauthorized(&self) -> CallFailure {
        let name = &self.ctx.connector.name;
        let has_headers = self.ctx.server_spec().is_ok_and(|spec| !spec.header_names.is_empty());
        match self.token_source.as_ref().map(|token_source| token_source.connection.actor.kind) {
            _ if self.peer.is_trial => CallFailure::new(
                CallCode::ProviderRefused,
                "the server does not accept this credential (401)",
            ),
            Some(ActorKind::Person) => CallFailure::reconnect(name),
            Some(ActorKind::Agent) => CallFailure::new(
                CallCode::AppMisconfigured,
                "the server does not accept the agent's headers; an admin must supply them again",
            ),
            None if has_headers => CallFailure::new(
                CallCode::AppMisconfigured,
                "the server does not accept the organisation's headers; an admin must supply them again, each with its whole value, such as `Bearer KEY`",
            ),
            None => CallFailure::new(
                CallCode::NotConnected,
                format!(
                    "the server wants a credential; a person can connect {name}, and an admin can give it headers"
                ),
            ),
        }
    }
}

/// Returns the failure for a server that misbehaves. `what` completes a sentence that begins "the server".
fn misbehaved(what: impl std::fmt::Display) -> CallFailure {
    CallFailure::new(CallCode::ProviderUnavailable, format!("the server {what}"))
}

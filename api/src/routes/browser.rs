//! What takes no key: where a browser lands, and what authorization servers read of us. No page acts,
//! or repeats anything from its address: only a person's token can act.

use std::sync::Arc;

use axum::{Json, extract::State, routing::get};

use super::Routes;
use crate::Api;

const SIGNED_IN: &str = "One step is left. Copy this page's whole address, and give it to the application that sent you to sign in.\n\
    Give it to nobody else, and to no application unless you began this sign-in there yourself.\n";
const APPROVAL: &str = "A call is waiting for approval. Open the application in which you asked for the work, to read its card and answer.\n";

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/oauth/callback", get(async || SIGNED_IN))
        .route(
            "/client-metadata.json",
            get(async |State(api): State<Arc<Api>>| Json(api.control.broker.providers.client_metadata())),
        )
        .route("/approvals/{id}", get(async || APPROVAL))
}

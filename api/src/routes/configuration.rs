use std::sync::Arc;

use axum::{Json, body::Body, extract::State};
use lockkeeper_config::{Document, MAX_DOCUMENT_BYTES};
use lockkeeper_control::{Admin, Applied, ApplyOptions, Configuration, Wanted};
use utoipa_axum::routes;

use super::ApiRoutes;
use crate::{
    Api,
    extract::{Authorized, Query, read_body},
    problem::Result,
};

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new().routes(routes!(export_configuration, apply_configuration))
}

/// Read the policy, lists, secrets, connectors and webhooks as one document, which holds nothing confidential
#[utoipa::path(get, path = "/v1/configuration", tag = "admin", responses((status = 200, body = Configuration)))]
async fn export_configuration(Authorized(admin, control): Authorized<Admin>) -> Result<Json<Configuration>> {
    Ok(Json(control.configuration.export(&admin).await?))
}

/// Make the organisation match a document, whole or not at all. What matches already is not written or recorded
#[utoipa::path(
    post, path = "/v1/configuration", tag = "admin", params(ApplyOptions), request_body = Configuration,
    responses((status = 200, body = Applied)),
)]
async fn apply_configuration(
    Authorized(admin, control): Authorized<Admin>,
    State(api): State<Arc<Api>>,
    Query(options): Query<ApplyOptions>,
    body: Body,
) -> Result<Json<Applied>> {
    let permit = api.parse_limiter.before_reading(admin.org(), &body).await;
    let body = read_body(body, MAX_DOCUMENT_BYTES).await?;
    let wanted = permit.work(body.len(), move || Wanted::read(&Document::from_json(&body)?)).await??;
    Ok(Json(control.configuration.apply(&admin, wanted, options).await?))
}

use axum::Json;
use lockkeeper_control::{Admin, AlertState, Auditor, NewAcknowledgement, Page, Paging};
use lockkeeper_policy::Alert;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Body, Path, Query},
    problem::Result,
};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(list_alerts)).routes(routes!(get_alert)).routes(routes!(acknowledge_alert))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    state: Option<AlertState>,
    limit: Option<u32>,
    cursor: Option<String>,
}

/// List the alerts, newest first
#[utoipa::path(get, path = "/v1/alerts", tags = ["auditor", "admin"], params(Filter), responses((status = 200, body = Page<Alert>)))]
async fn list_alerts(
    As(auditor, control): As<Auditor>,
    Query(Filter { state, limit, cursor }): Query<Filter>,
) -> Result<Json<Page<Alert>>> {
    Ok(Json(control.alerts(&auditor, state, &Paging { limit, cursor }).await?))
}

/// Read an alert, with its evidence
#[utoipa::path(get, path = "/v1/alerts/{id}", tags = ["auditor", "admin"], responses((status = 200, body = Alert)))]
async fn get_alert(As(auditor, control): As<Auditor>, Path(id): Path<String>) -> Result<Json<Alert>> {
    Ok(Json(control.alert(&auditor, &id).await?))
}

/// Acknowledge an alert. If the same happens again, that is a new one
#[utoipa::path(
    post, path = "/v1/alerts/{id}/acknowledge", tag = "admin", request_body = NewAcknowledgement,
    responses((status = 200, body = Alert)),
)]
async fn acknowledge_alert(
    As(admin, control): As<Admin>,
    Path(id): Path<String>,
    Body(new): Body<NewAcknowledgement>,
) -> Result<Json<Alert>> {
    Ok(Json(control.acknowledge(&admin, &id, new).await?))
}

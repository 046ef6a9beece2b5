use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::header;
use lockkeeper_audit::{Bom, FetchedPackages};
use lockkeeper_control::{Auditor, SessionReader};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    ApiRoutes,
    audit::{Filtered, OfflineAudit, RecordFilter},
};
use crate::{
    extract::{Authorized, Path},
    problem::Result,
};

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new()
        .routes(routes!(search_packages))
        .routes(routes!(session_packages))
        .routes(routes!(session_bom))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct NoParams {}

/// Find the sessions that have fetched a package, or one version of it
#[utoipa::path(get, path = "/v1/packages", tags = ["auditor", "admin"], params(RecordFilter), responses((status = 200, body = FetchedPackages)))]
async fn search_packages(
    Authorized(auditor, control): Authorized<Auditor>,
    Filtered(search, NoParams {}): Filtered<NoParams>,
) -> Result<Json<FetchedPackages>> {
    Ok(Json(control.audit.reader(auditor).packages(&search).await?))
}

/// List the packages that a session has fetched
#[utoipa::path(
    get, path = "/v1/sessions/{id}/packages", tags = ["service", "auditor", "admin"],
    responses((status = 200, body = FetchedPackages)),
)]
async fn session_packages(
    Authorized(reader, control): Authorized<SessionReader>,
    Path(id): Path<String>,
) -> Result<Json<FetchedPackages>> {
    Ok(Json(control.audit.packages_of(reader, &id).await?))
}

/// Export the packages that a session has fetched, as a CycloneDX bill of materials
#[utoipa::path(
    get, path = "/v1/sessions/{id}/packages/cyclonedx", tags = ["service", "auditor", "admin"],
    responses((status = 200, content((Bom = "application/vnd.cyclonedx+json")))),
)]
async fn session_bom(
    Authorized(reader, control): Authorized<SessionReader>,
    Path(id): Path<String>,
) -> Result<Response> {
    Ok(bill_of_materials(&control.audit.packages_of(reader, &id).await?, &id))
}

pub fn bill_of_materials(fetched: &FetchedPackages, session: &str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/vnd.cyclonedx+json"),
        (header::CONTENT_DISPOSITION, "attachment; filename=packages.cdx.json"),
    ];
    (headers, format!("{:#}\n", json!(Bom::of_session(session, fetched)))).into_response()
}

impl OfflineAudit {
    pub async fn packages(&self, query: &str) -> std::result::Result<Value, String> {
        let Filtered(search, NoParams {}) = Filtered::read(query)?;
        Ok(json!(self.0.packages(&search).await.map_err(|error| error.to_string())?))
    }
}

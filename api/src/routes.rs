//! Builds the router and the OpenAPI document from one table of routes.

mod addresses;
mod alerts;
mod approvals;
pub mod audit;
mod calls;
mod configuration;
mod connections;
mod connectors;
pub mod files;
mod health;
mod keys;
mod lists;
mod openapi;
mod orgs;
pub mod packages;
mod policy;
mod report;
mod reviews;
mod rotation;
mod secrets;
mod sessions;
mod sign_ins;
mod webhooks;

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    middleware::{from_fn_with_state, map_response},
    response::Response,
    routing::{any, get},
};
use http::{HeaderValue, StatusCode, header};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::{Api, Pages, cors, mcp, problem::Problem};

type ApiRoutes = OpenApiRouter<Arc<Api>>;
type CreatedJson<T> = (StatusCode, Json<T>);

#[derive(OpenApi)]
#[openapi(
    info(title = "Lockkeeper", description = "Each route's tag names the key that it takes.", license(name = "Apache-2.0")),
    security(("key" = [])),
    components(schemas(Problem, lockkeeper_audit::Order, lockkeeper_audit::Format, lockkeeper_store::Dimension, lockkeeper_control::AlertState, lockkeeper_control::UsageGroup)),
)]
struct ApiDocument;

pub(crate) fn router(api: Arc<Api>, pages: Pages) -> Router {
    if api.only_health {
        let elsewhere = "this replica runs the proxy alone; ask one that serves the API";
        let health = Router::from(health::routes()).layer(map_response(keep_private));
        return health
            .fallback(async move || Problem::new(StatusCode::NOT_FOUND, "not_found", elsewhere))
            .with_state(api);
    }
    let groups = [
        orgs::routes,
        keys::routes,
        rotation::routes,
        addresses::routes,
        policy::routes,
        lists::routes,
        configuration::routes,
        secrets::routes,
        sessions::routes,
        connectors::routes,
        reviews::routes,
        connections::routes,
        calls::routes,
        files::routes,
        approvals::routes,
        sign_ins::routes,
        audit::routes,
        packages::routes,
        alerts::routes,
        webhooks::routes,
        report::routes,
        health::routes,
    ];
    let routes = groups
        .into_iter()
        .fold(ApiRoutes::with_openapi(ApiDocument::openapi()), |all, group| all.merge(group()));
    let (router, document) = routes.split_for_parts();
    let document = Bytes::from(openapi::finished(&document).to_string());
    let no_route = "there is no such route; /v1/openapi.json lists them";
    let client_metadata = api.control.deps.broker.providers.client_metadata();
    router
        .route(
            "/v1/openapi.json",
            get(async move || ([(header::CONTENT_TYPE, "application/json")], document)),
        )
        .route("/client-metadata.json", get(async move || Json(client_metadata)))
        .route("/mcp", any(mcp::route))
        .with_state(api.clone())
        .merge(pages.router)
        .fallback(async move |headers| {
            (pages.not_found)(&headers, Problem::new(StatusCode::NOT_FOUND, "not_found", no_route))
        })
        .method_not_allowed_fallback(async move |headers, address| {
            let problem = Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", no_route);
            (pages.method_not_allowed)(&headers, &address, problem)
        })
        .layer(from_fn_with_state(api, cors::for_platform))
        .layer(map_response(keep_private))
}

/// Forbids MIME sniffing, and forbids caching unless the response sets its own `Cache-Control`.
/// Responses hold keys and users' text.
async fn keep_private(mut response: Response) -> Response {
    response.headers_mut().entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn created<T>(body: T) -> CreatedJson<T> {
    (StatusCode::CREATED, Json(body))
}

fn done((): ()) -> StatusCode {
    StatusCode::NO_CONTENT
}

use axum::{Json, body::Body};
use http::{
    HeaderMap, HeaderName,
    header::{ETAG, IF_MATCH},
};
use lockkeeper_config::{MAX_DOCUMENT_BYTES, read_policy_document, read_text};
use lockkeeper_control::{Admin, Versioned};
use lockkeeper_policy::Policy;
use tokio::sync::Semaphore;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, invalid, read_body},
    problem::Result,
};

/// A long policy takes much memory and time to read.
static READERS: Semaphore = Semaphore::const_new(2);

type Tagged = ([(HeaderName, String); 1], Json<Policy>);

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_policy, put_policy))
}

/// Read the policy, with every default filled in
#[utoipa::path(get, path = "/v1/policy", tag = "admin", responses((status = 200, body = Policy, headers(("ETag" = String)))))]
async fn get_policy(As(admin, control): As<Admin>) -> Result<Tagged> {
    Ok(tagged(control.policy(&admin).await?))
}

/// Replace the policy. The reply is the policy as it was understood
#[utoipa::path(
    put, path = "/v1/policy", tag = "admin",
    params(("If-Match" = Option<String>, Header, description = "The ETag of the version that this replaces")),
    request_body(content((Policy = "application/json"), (Policy = "application/yaml"))),
    responses((status = 200, body = Policy, headers(("ETag" = String)))),
)]
async fn put_policy(As(admin, control): As<Admin>, headers: HeaderMap, body: Body) -> Result<Tagged> {
    let body = read_body(body, MAX_DOCUMENT_BYTES).await?;
    if body.trim_ascii().is_empty() {
        return Err(invalid("the body is empty; send the policy as JSON or YAML, or {} for the default"));
    }
    let turn = READERS.acquire().await;
    let read = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        read_policy_document(&read_text(body.as_ref())?)
    });
    let policy = read.await.map_err(|_| invalid("the policy cannot be read"))??.policy;

    let may_replace = |version| {
        let tags =
            headers.get_all(IF_MATCH).iter().flat_map(|line| line.to_str().unwrap_or_default().split(','));
        !headers.contains_key(IF_MATCH) || tags.map(str::trim).any(|tag| tag == "*" || tag == etag(version))
    };
    Ok(tagged(control.put_policy(&admin, policy, may_replace).await?))
}

fn tagged(Versioned { version, policy }: Versioned) -> Tagged {
    ([(ETAG, etag(version))], Json(policy))
}

fn etag(version: i64) -> String {
    format!("\"{version}\"")
}

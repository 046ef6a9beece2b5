use std::sync::Arc;

use axum::{Json, body::Body, extract::State};
use http::{
    HeaderMap, HeaderName,
    header::{ETAG, IF_MATCH},
};
use lockkeeper_config::{Diagnostic, MAX_DOCUMENT_BYTES, ReadPolicy, read_policy_document, read_text};
use lockkeeper_control::{
    Admin, AllowedHosts, Judgement, Page, Paging, Question, Replay, VersionView, Versioned,
};
use lockkeeper_policy::Policy;
use lockkeeper_store::PolicyHead;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{ApiRoutes, audit::read_time};
use crate::{
    Api,
    extract::{self, Authorized, Path, Query, invalid, read_body},
    parse_limiter::ParsePermit,
    problem::Result,
};

const WARNING: HeaderName = HeaderName::from_static("lockkeeper-warning");
const MOST_WARNINGS: usize = 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct CompareParams {
    /// The version before it, if omitted.
    against: Option<i64>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ReplayParams {
    /// RFC 3339. Seven days ago, if omitted.
    since: Option<String>,
}

type PolicyWithEtag = ([(HeaderName, String); 1], Json<Policy>);

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new()
        .routes(routes!(get_policy, put_policy))
        .routes(routes!(list_policy_versions))
        .routes(routes!(get_policy_version))
        .routes(routes!(restore_policy))
        .routes(routes!(replay_policy))
        .routes(routes!(check_url))
        .routes(routes!(list_allowed_hosts))
}

/// Read the policy, with every default filled in
#[utoipa::path(get, path = "/v1/policy", tag = "admin", responses((status = 200, body = Policy, headers(("ETag" = String)))))]
async fn get_policy(Authorized(admin, control): Authorized<Admin>) -> Result<PolicyWithEtag> {
    Ok(tagged(control.policies.policy(&admin).await?))
}

/// Replace the policy. The reply is the policy as it was understood
#[utoipa::path(
    put, path = "/v1/policy", tag = "admin",
    params(("If-Match" = Option<String>, Header, description = "The ETag of the version that this replaces")),
    request_body(content((Policy = "application/json"), (Policy = "application/yaml"))),
    responses((status = 200, body = Policy, headers(("ETag" = String), ("Lockkeeper-Warning" = String)))),
)]
async fn put_policy(
    Authorized(admin, control): Authorized<Admin>,
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    body: Body,
) -> Result<(HeaderMap, PolicyWithEtag)> {
    let (ReadPolicy { policy, mut warnings, .. }, _permit) = read_policy(&api, &admin, body).await?;
    // A connector that cannot be read must not keep a policy from being saved.
    warnings.extend(control.policies.idle_tool_rules(&admin, &policy).await.unwrap_or_default());
    let warning = |warning: &Diagnostic| {
        Some((WARNING, warning.to_string().chars().take(500).collect::<String>().try_into().ok()?))
    };
    let warnings = warnings.iter().take(MOST_WARNINGS).filter_map(warning).collect();
    Ok((warnings, tagged(control.policies.put_policy(&admin, policy, may_replace(&headers)).await?)))
}

/// List the policy's versions with their authors, newest first
#[utoipa::path(get, path = "/v1/policy/versions", tag = "admin", params(Paging), responses((status = 200, body = Page<PolicyHead>)))]
async fn list_policy_versions(
    Authorized(admin, control): Authorized<Admin>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<PolicyHead>>> {
    Ok(Json(control.policies.policy_versions(&admin, &paging).await?))
}

/// Read a version, and how it differs from another
#[utoipa::path(get, path = "/v1/policy/versions/{version}", tag = "admin", params(CompareParams), responses((status = 200, body = VersionView)))]
async fn get_policy_version(
    Authorized(admin, control): Authorized<Admin>,
    Path(version): Path<u32>,
    Query(CompareParams { against }): Query<CompareParams>,
) -> Result<Json<VersionView>> {
    Ok(Json(control.policies.policy_version(&admin, version.into(), against).await?))
}

/// Roll back: save an earlier version as the newest
#[utoipa::path(
    post, path = "/v1/policy/versions/{version}/restore", tag = "admin",
    params(("If-Match" = Option<String>, Header, description = "The ETag of the version that this replaces")),
    responses((status = 200, body = Policy, headers(("ETag" = String)))),
)]
async fn restore_policy(
    Authorized(admin, control): Authorized<Admin>,
    Path(version): Path<u32>,
    headers: HeaderMap,
) -> Result<PolicyWithEtag> {
    Ok(tagged(control.policies.restore_policy(&admin, version.into(), may_replace(&headers)).await?))
}

/// Say what a draft would newly refuse and allow of recent traffic. Nothing is saved
#[utoipa::path(
    post, path = "/v1/policy/replay", tag = "admin", params(ReplayParams),
    request_body(content((Policy = "application/json"), (Policy = "application/yaml"))),
    responses((status = 200, body = Replay)),
)]
async fn replay_policy(
    Authorized(admin, control): Authorized<Admin>,
    State(api): State<Arc<Api>>,
    Query(ReplayParams { since }): Query<ReplayParams>,
    body: Body,
) -> Result<Json<Replay>> {
    let (read, _permit) = read_policy(&api, &admin, body).await?;
    Ok(Json(control.policies.replay(&admin, &read.policy, read_time("since", since)?).await?))
}

/// Say what the policy would do with a URL. Nothing is looked up
#[utoipa::path(post, path = "/v1/policy/check", tag = "admin", request_body = Question, responses((status = 200, body = Judgement)))]
async fn check_url(
    Authorized(admin, control): Authorized<Admin>,
    extract::JsonBody(question): extract::JsonBody<Question>,
) -> Result<Json<Judgement>> {
    Ok(Json(control.policies.judge(&admin, &question, None).await?))
}

/// List the hosts that people have lately allowed for their sessions, and that no rule names yet
#[utoipa::path(get, path = "/v1/policy/allowed-hosts", tag = "admin", responses((status = 200, body = AllowedHosts)))]
async fn list_allowed_hosts(Authorized(admin, control): Authorized<Admin>) -> Result<Json<AllowedHosts>> {
    Ok(Json(control.policies.allowed_hosts(&admin).await?))
}

async fn read_policy(api: &Api, admin: &Admin, body: Body) -> Result<(ReadPolicy, ParsePermit)> {
    let permit = api.parse_limiter.before_reading(admin.org(), &body).await;
    let body = read_body(body, MAX_DOCUMENT_BYTES).await?;
    if body.trim_ascii().is_empty() {
        return Err(invalid("the body is empty; send the policy as JSON or YAML, or {} for the default"));
    }
    let size = body.len();
    let read = permit
        .work(size, move || read_text(body.as_ref()).and_then(|text| read_policy_document(&text)))
        .await?;
    Ok((read?, permit))
}

fn may_replace(headers: &HeaderMap) -> impl Fn(i64) -> bool {
    |version| {
        let tags =
            headers.get_all(IF_MATCH).iter().flat_map(|line| line.to_str().unwrap_or_default().split(','));
        !headers.contains_key(IF_MATCH) || tags.map(str::trim).any(|tag| tag == "*" || tag == etag(version))
    }
}

fn tagged(Versioned { version, policy }: Versioned) -> PolicyWithEtag {
    ([(ETAG, etag(version))], Json(policy))
}

fn etag(version: i64) -> String {
    format!("\"{version}\"")
}

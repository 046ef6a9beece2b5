use axum::{Json, response::Response};
use lockkeeper_broker::{Approval, CallView};
use lockkeeper_control::{Answer, Error, Page, Paging, Person};
use utoipa_axum::routes;

use super::{ApiRoutes, files};
use crate::{
    extract::{Authorized, JsonBody, Path, Query},
    problem::Result,
};

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new()
        .routes(routes!(list_approvals))
        .routes(routes!(get_approval, answer_approval))
        .routes(routes!(get_approval_attachment))
}

/// List the cards that wait for the person, oldest first
#[utoipa::path(
    get, path = "/v1/approvals", tag = "person", params(Paging),
    responses((status = 200, body = Page<Approval>)),
)]
async fn list_approvals(
    Authorized(person, control): Authorized<Person>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Approval>>> {
    Ok(Json(control.people.approvals(&person, &paging).await?))
}

/// Read a card
#[utoipa::path(get, path = "/v1/approvals/{id}", tag = "person", responses((status = 200, body = Approval)))]
async fn get_approval(
    Authorized(person, control): Authorized<Person>,
    Path(id): Path<String>,
) -> Result<Json<Approval>> {
    Ok(Json(control.deps.broker.approvals.approval(person.approver(), &id).await?))
}

/// Approve or reject. Approving a call sends it, and waits up to 15 s for the outcome
#[utoipa::path(
    post, path = "/v1/approvals/{id}", tag = "person", request_body = Answer,
    responses((status = 200, body = CallView)),
)]
async fn answer_approval(
    Authorized(person, control): Authorized<Person>,
    Path(id): Path<String>,
    JsonBody(answer): JsonBody<Answer>,
) -> Result<Json<CallView>> {
    Ok(Json(control.people.answer(&person, &id, &answer).await?))
}

/// Open one of a card's attachments
#[utoipa::path(
    get, path = "/v1/approvals/{id}/attachments/{handle}", tag = "person",
    responses((status = 200, body = String, content_type = "application/octet-stream")),
)]
async fn get_approval_attachment(
    Authorized(person, control): Authorized<Person>,
    Path((id, handle)): Path<(String, String)>,
) -> Result<Response> {
    let file = control.deps.broker.approvals.approval_attachment(person.approver(), &id, &handle).await?;
    Ok(files::stream(file.ok_or(Error::NotFound("attachment"))?))
}

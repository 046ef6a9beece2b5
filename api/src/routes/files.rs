use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use lockkeeper_broker::{CallFailure, FileInfo, FileReader};
use lockkeeper_control::{Error, Worker};
use lockkeeper_policy::CallCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tokio::time::timeout;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{ApiRoutes, CreatedJson, created, done};
use crate::{
    extract::{Authorized, BODY_TIMEOUT, Path, Query, invalid},
    problem::{Problem, Result},
};

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new().routes(routes!(upload_file)).routes(routes!(download_file, delete_file))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct FileNameParam {
    /// What it is called in a mail or a drive.
    name: String,
}

/// Store a file for this session's calls. Its type is the `Content-Type`, or else is told from its name
#[utoipa::path(
    post, path = "/v1/files", tag = "worker", params(FileNameParam),
    request_body(content_type = "application/octet-stream", content = String),
    responses((status = 201, body = FileInfo)),
)]
async fn upload_file(
    Authorized(Worker(session), control): Authorized<Worker>,
    Query(named): Query<FileNameParam>,
    headers: HeaderMap,
    mut body: Body,
) -> Result<CreatedJson<FileInfo>> {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let mut file = control.deps.broker.files.upload(&session, named.name.trim(), content_type)?;
    let too_large = |failure: CallFailure| match failure.code {
        CallCode::SizeLimit => Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", failure),
        _ => failure.into(),
    };
    file.expect(body.size_hint().lower()).map_err(too_large)?;
    let too_slow = |_| {
        Problem::new(
            StatusCode::REQUEST_TIMEOUT,
            "body_too_slow",
            "the body paused for 30s, or took longer than limits.duration",
        )
    };
    let longest = session.effective_policy().limits().duration.duration();
    let read = async {
        while let Some(frame) = timeout(BODY_TIMEOUT, body.frame()).await.map_err(too_slow)? {
            file.write(&frame.map_err(|_| invalid("the body ended early"))?.into_data().unwrap_or_default())
                .await
                .map_err(too_large)?;
        }
        Result::Ok(())
    };
    timeout(longest, read).await.map_err(too_slow)??;
    Ok(created(file.finish().await.map_err(too_large)?))
}

/// Read a file, byte for byte
#[utoipa::path(
    get, path = "/v1/files/{handle}", tag = "worker",
    responses((status = 200, body = String, content_type = "application/octet-stream")),
)]
async fn download_file(
    Authorized(Worker(session), control): Authorized<Worker>,
    Path(handle): Path<String>,
) -> Result<Response> {
    let file = control
        .deps
        .broker
        .files
        .file(&session.org.id, &session.id, &handle)
        .await?
        .ok_or(Error::NotFound("file"))?;
    Ok(stream(control.deps.broker.files.read_file(&session.org.id, file)))
}

/// Delete a file before it expires, which frees its part of the quota
#[utoipa::path(delete, path = "/v1/files/{handle}", tag = "worker", responses((status = 204)))]
async fn delete_file(
    Authorized(Worker(session), control): Authorized<Worker>,
    Path(handle): Path<String>,
) -> Result<StatusCode> {
    control
        .deps
        .broker
        .files
        .file(&session.org.id, &session.id, &handle)
        .await?
        .ok_or(Error::NotFound("file"))?;
    Ok(done(control.deps.store.delete_file(&session.org.id, &handle).await.map_err(Error::from)?))
}

/// Streams a file as a download that can run nothing in a browser, whatever the file holds. If reading fails midway,
/// the body is shorter than its `Content-Length`.
pub fn stream(file: FileReader) -> Response {
    let headers = [
        (header::CONTENT_TYPE, file.info.content_type.clone()),
        (header::CONTENT_LENGTH, file.info.size.to_string()),
        (
            header::CONTENT_DISPOSITION,
            format!(
                "attachment; filename*=UTF-8''{}",
                utf8_percent_encode(&file.info.name, NON_ALPHANUMERIC)
            ),
        ),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'".to_owned()),
    ];
    (headers, Body::from_stream(file.into_stream())).into_response()
}

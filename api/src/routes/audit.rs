mod filter;

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use http::header;
use lockkeeper_audit::{Export, Format, Order, RecordSearch, SearchResults, Signature, TrailSigner};
use lockkeeper_control::{Auditor, Control, Paging, TotalsPage, TrailReader};
use lockkeeper_policy::Record;
use lockkeeper_store::Dimension;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub(super) use self::filter::RecordFilter;
use self::filter::read;
pub use self::filter::{Filtered, read_time};
use super::ApiRoutes;
use crate::{
    extract::Authorized,
    problem::{Problem, Result},
};

pub(super) fn routes() -> ApiRoutes {
    ApiRoutes::new()
        .routes(routes!(search_audit))
        .routes(routes!(total_audit))
        .routes(routes!(export_audit))
        .routes(routes!(sign_audit))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListParams {
    /// Which records come first; `newest` if omitted.
    order: Option<Order>,
    limit: Option<u32>,
    /// The `next` or `end` of an earlier page, or a record's `id`.
    cursor: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TotalsParams {
    /// `host` if omitted.
    by: Option<Dimension>,
    limit: Option<u32>,
    cursor: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportParams {
    /// `jsonl` if omitted. `unsigned` is JSON Lines too, and its range of time is not widened to the signatures.
    format: Option<Format>,
}

#[derive(Serialize, ToSchema)]
pub struct RecordPage {
    /// Each also has an `id`.
    #[schema(value_type = Vec<Record>)]
    pub items: Vec<Map<String, Value>>,
    /// The `cursor` of the next page, or null after the last. A page may be short and still have one.
    pub next: Option<String>,
    /// With `order=oldest`, this cursor gives only what is written from now on.
    end: String,
    /// False if a `host` was asked for, and a flood has left refusals that are not counted by host.
    pub complete: bool,
}

/// Search the audit trail
#[utoipa::path(get, path = "/v1/audit", tags = ["auditor", "admin"], params(RecordFilter, ListParams), responses((status = 200, body = RecordPage)))]
async fn search_audit(
    Authorized(auditor, control): Authorized<Auditor>,
    query: Filtered<ListParams>,
) -> Result<Json<RecordPage>> {
    search(&control.audit.reader(auditor), query).await.map(Json)
}

/// Add up requests, calls, refusals and bytes by host, actor or hour
#[utoipa::path(get, path = "/v1/audit/totals", tags = ["auditor", "admin"], params(RecordFilter, TotalsParams), responses((status = 200, body = TotalsPage)))]
async fn total_audit(
    Authorized(auditor, control): Authorized<Auditor>,
    query: Filtered<TotalsParams>,
) -> Result<Json<TotalsPage>> {
    totals(&control.audit.reader(auditor), query).await.map(Json)
}

/// Export the trail, oldest first. JSON Lines are signed, unless there is a filter beside `since` and `until`
#[utoipa::path(
    get, path = "/v1/audit/export", tags = ["auditor", "admin"], params(RecordFilter, ExportParams),
    responses((status = 200, content((String = "application/x-ndjson"), (String = "text/csv")))),
)]
async fn export_audit(
    Authorized(auditor, control): Authorized<Auditor>,
    query: Filtered<ExportParams>,
) -> Result<Response> {
    export(&control, auditor, query).await
}

pub async fn export(
    control: &Control,
    auditor: Auditor,
    Filtered(search, ExportParams { format }): Filtered<ExportParams>,
) -> Result<Response> {
    let export = control
        .audit
        .reader(auditor)
        .export(&control.deps.signer, search, format.unwrap_or_default())
        .await?;
    let (kind, disposition) = match format {
        Some(Format::Csv) => ("text/csv; charset=utf-8", "attachment; filename=audit.csv"),
        _ => ("application/x-ndjson", "attachment; filename=audit.jsonl"),
    };
    // An export that fails midway ends without the last HTTP chunk, so no client mistakes it for complete.
    let pieces = futures_util::stream::try_unfold(export, async |mut export| {
        let piece =
            export.next().await.inspect_err(|error| tracing::error!(%error, "an export was cut short"));
        piece.map(|piece| piece.map(|piece| (piece, export)))
    });
    Ok((
        [(header::CONTENT_TYPE, kind), (header::CONTENT_DISPOSITION, disposition)],
        Body::from_stream(pieces),
    )
        .into_response())
}

/// Sign the trail up to now. Keep the reply: it has the key to pin, and a later export must extend it
#[utoipa::path(get, path = "/v1/audit/signature", tags = ["auditor", "admin"], responses((status = 200, body = Signature)))]
async fn sign_audit(Authorized(auditor, control): Authorized<Auditor>) -> Result<Json<Signature>> {
    Ok(Json(control.audit.reader(auditor).signature(&control.deps.signer).await?))
}

/// Answers the same queries as the audit routes, for a caller that has opened the store directly.
pub struct OfflineAudit(pub TrailReader);

impl OfflineAudit {
    pub async fn search(&self, query: &str) -> std::result::Result<Value, String> {
        Ok(json!(search(&self.0, Filtered::read(query)?).await?))
    }

    pub async fn totals(&self, query: &str) -> std::result::Result<Value, String> {
        Ok(json!(totals(&self.0, Filtered::read(query)?).await?))
    }

    pub async fn export(
        &self,
        signer: &Arc<TrailSigner>,
        query: &str,
    ) -> std::result::Result<Export, String> {
        let Filtered(search, ExportParams { format }) = Filtered::read(query)?;
        self.0.export(signer, search, format.unwrap_or_default()).await.map_err(|error| error.to_string())
    }
}

impl From<Problem> for String {
    fn from(problem: Problem) -> Self {
        problem.detail
    }
}

pub async fn search(
    reader: &TrailReader,
    Filtered(filter, ListParams { order, limit, cursor }): Filtered<ListParams>,
) -> Result<RecordPage> {
    let after = read("cursor", cursor, str::parse)?;
    let limit = Paging { limit, cursor: None }.limit()?;
    let search = RecordSearch { order: order.unwrap_or_default(), after, limit, ..filter };
    let SearchResults { records, next, end } = reader.search(&search).await?;
    let complete = !reader.may_miss_refusals(&search).await?;
    Ok(RecordPage { items: records, next: next.map(|next| next.to_string()), end: end.to_string(), complete })
}

pub async fn totals(
    reader: &TrailReader,
    Filtered(filter, TotalsParams { by, limit, cursor }): Filtered<TotalsParams>,
) -> Result<TotalsPage> {
    Ok(reader.totals(by.unwrap_or(Dimension::Host), &filter, &Paging { limit, cursor }).await?)
}

use std::fmt::Display;

use axum::Json;
use lockkeeper_audit::{Found, Order, Search, Trail};
use lockkeeper_control::{Auditor, Error, Paging};
use lockkeeper_policy::{Decision, Host, Kind, OrgId, Record};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Query},
    problem::{Problem, Result},
};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(search_audit))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    session: Option<String>,
    host: Option<String>,
    decision: Option<Decision>,
    kind: Option<Kind>,
    code: Option<String>,
    /// An actor's id.
    actor: Option<String>,
    tool: Option<String>,
    /// A call's id.
    call: Option<String>,
    /// `KEY=VALUE`.
    label: Option<String>,
    /// RFC 3339; that moment is included.
    since: Option<String>,
    /// RFC 3339; that moment is not included.
    until: Option<String>,
    /// Which records come first; `newest` if omitted.
    order: Option<Order>,
    limit: Option<u32>,
    /// The `next` or `end` of an earlier page, or a record's `id`.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct RecordPage {
    /// Each also has an `id`.
    #[schema(value_type = Vec<Record>)]
    items: Vec<Map<String, Value>>,
    /// The `cursor` of the next page, or null after the last. A page may be short and still have one.
    next: Option<String>,
    /// With `order=oldest`, this cursor gives only what is written from now on.
    end: String,
}

/// Search the audit trail
#[utoipa::path(get, path = "/v1/audit", tags = ["auditor", "admin"], params(Filter), responses((status = 200, body = RecordPage)))]
async fn search_audit(
    As(auditor, control): As<Auditor>,
    Query(filter): Query<Filter>,
) -> Result<Json<RecordPage>> {
    Ok(Json(control.search_trail(&auditor, &filter.try_into()?).await?.into()))
}

/// What `GET /v1/audit?QUERY` answers, for whoever has opened the store themselves.
pub async fn search_trail(trail: &Trail, org: &OrgId, query: &str) -> std::result::Result<Value, String> {
    let search = async {
        let Query::<Filter>(filter) = Query::read(query)?;
        Ok(RecordPage::from(trail.search(org, &filter.try_into()?).await.map_err(Error::from)?))
    };
    search.await.map(|page| serde_json::json!(page)).map_err(|problem: Problem| problem.detail)
}

impl TryFrom<Filter> for Search {
    type Error = Problem;

    fn try_from(filter: Filter) -> Result<Self> {
        let time = |text: &str| text.parse().map_err(|_| "write a time such as 2030-01-31T09:00:00Z");
        let label = |text: &str| {
            text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
        };
        let host = |text: &str| {
            text.parse::<std::net::IpAddr>().map(Host::from).or_else(|_| Host::parse_typed(text))
        };
        Ok(Self {
            session: filter.session,
            host: read("host", filter.host, host)?,
            decision: filter.decision,
            kind: filter.kind,
            code: filter.code,
            actor: filter.actor,
            tool: filter.tool,
            call: filter.call,
            label: read("label", filter.label, label)?,
            since: read("since", filter.since, time)?,
            until: read("until", filter.until, time)?,
            order: filter.order.unwrap_or_default(),
            after: read("cursor", filter.cursor, str::parse)?,
            limit: Paging { limit: filter.limit, cursor: None }.limit()?,
        })
    }
}

impl From<Found> for RecordPage {
    fn from(Found { records, next, end }: Found) -> Self {
        Self { items: records, next: next.map(|next| next.to_string()), end: end.to_string() }
    }
}

fn read<T, E: Display>(
    field: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> std::result::Result<T, E>,
) -> Result<Option<T>> {
    Ok(text.as_deref().map(parse).transpose().map_err(|advice| Error::in_field(field, advice))?)
}

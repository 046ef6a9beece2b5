//! Parses the query of the audit routes into the filter that they share and each route's own parameters.

use std::fmt::Display;

use axum::extract::FromRequestParts;
use http::request::Parts;
use jiff::Timestamp;
use lockkeeper_audit::RecordSearch;
use lockkeeper_control::Error;
use lockkeeper_policy::{Actor, Decision, Host, Invalid, Kind, PackageKind, Target};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::IntoParams;

use crate::{
    extract::Query,
    problem::{Problem, Result},
};

const NAMES: [&str; 14] = [
    "session",
    "host",
    "decision",
    "kind",
    "except_kind",
    "code",
    "actor",
    "tool",
    "call",
    "package",
    "version",
    "label",
    "since",
    "until",
];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RecordFilter {
    session: Option<String>,
    /// A host, or `host:port`. Of a URL, these two count.
    host: Option<String>,
    decision: Option<Decision>,
    kind: Option<Kind>,
    /// A kind to leave out, such as `trail_read`.
    except_kind: Option<Kind>,
    code: Option<String>,
    /// An id, or `person:ID` or `agent:ID`. It also finds the changes that a user or a key of that name has made.
    actor: Option<String>,
    tool: Option<String>,
    /// A call's id.
    call: Option<String>,
    /// A package's name, or `NAME@VERSION` or `NAME==VERSION`.
    package: Option<String>,
    /// A package's version.
    version: Option<String>,
    /// `KEY=VALUE`.
    label: Option<String>,
    /// RFC 3339; that moment is included.
    since: Option<String>,
    /// RFC 3339; that moment is not included.
    until: Option<String>,
}

/// A query, split into the shared filter and the route's own parameters `T`. `T` rejects unknown parameters.
pub struct Filtered<T>(pub RecordSearch, pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Filtered<T> {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self> {
        Self::read(request.uri.query().unwrap_or_default())
    }
}

impl<T: DeserializeOwned> Filtered<T> {
    pub fn read(query: &str) -> Result<Self> {
        let rest = query
            .split('&')
            .filter(|pair| pair.split_once('=').is_none_or(|(name, _)| !NAMES.contains(&name)));
        let Query::<RecordFilter>(filter) = Query::read(query)?;
        let rest = match Query::<T>::read(&Vec::from_iter(rest).join("&")) {
            Ok(Query(rest)) => rest,
            Err(mut problem) => {
                problem.detail += &format!("; the filters are {}", NAMES.join(", "));
                return Err(problem);
            }
        };
        let label = |text: &str| {
            text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
        };
        let (host, port) = read("host", filter.host, read_host_and_port)?.unzip();
        let named = filter.actor.as_ref().and_then(|text| text.parse::<Actor>().ok());
        let (package, version) = read("package", filter.package, read_package)?.unzip();
        let search = RecordSearch {
            package,
            version: filter.version.map(|version| version.trim().to_owned()).or(version.flatten()),
            session: filter.session,
            host,
            port: port.flatten(),
            except_kind: filter.except_kind,
            decision: filter.decision,
            kind: filter.kind,
            code: filter.code,
            actor_kind: named.as_ref().map(|actor| actor.kind),
            actor: named.map(|actor| actor.id).or(filter.actor),
            tool: filter.tool,
            call: filter.call,
            label: read("label", filter.label, label)?,
            since: read_time("since", filter.since)?,
            until: read_time("until", filter.until)?,
            ..RecordSearch::default()
        };
        if search.since.zip(search.until).is_some_and(|(since, until)| until < since) {
            Err(Error::in_field("until", "this is before the start of the range").into())
        } else {
            Ok(Self(search, rest))
        }
    }
}

/// Parses a host as audit rows print it. The port is optional, and a scheme or a path is ignored.
fn read_host_and_port(text: &str) -> std::result::Result<(Host, Option<u16>), Invalid> {
    let text = text.trim();
    let authority =
        text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default();
    if let Ok(ip) = authority.parse::<std::net::IpAddr>() {
        return Ok((ip.into(), None));
    }
    match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((host, port)) => {
            let Target { host, port } = Target::parse(&format!("{}:{port}", Host::parse_typed(host)?), None)?;
            Ok((host, Some(port)))
        }
        None => Ok((Host::parse_typed(authority)?, None)),
    }
}

/// Parses a package as installers take it, with or without a version.
fn read_package(text: &str) -> std::result::Result<(String, Option<String>), &'static str> {
    let pinned =
        text.split_once("==").or_else(|| text.rsplit_once('@').filter(|(name, _)| !name.trim().is_empty()));
    let (name, version) =
        pinned.map_or((text, None), |(name, version)| (name, Some(version.trim().to_owned())));
    if PackageKind::ALL.iter().any(|kind| kind.ecosystem().canonical_name(name.trim()).is_some()) {
        Ok((name.trim().to_owned(), version))
    } else {
        Err("write a package's name, and at most one exact version, such as numpy==2.3.1")
    }
}

pub fn read_time(field: &str, text: Option<String>) -> Result<Option<Timestamp>> {
    read(field, text, |text| text.parse().map_err(|_| "write a time such as 2030-01-31T09:00:00Z"))
}

pub(super) fn read<T, E: Display>(
    field: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> std::result::Result<T, E>,
) -> Result<Option<T>> {
    Ok(text.as_deref().map(parse).transpose().map_err(|advice| Error::in_field(field, advice))?)
}

//! Prints the packages that sessions have fetched.

use anyhow::Result;
use lockkeeper_policy::Role;
use serde_json::Value;

use super::source::TrailSource;
use crate::cli::{
    Context,
    output::{Column, say_json},
};

const COLUMNS: [Column; 4] =
    [("ecosystem", "/ecosystem"), ("package", "/package"), ("version", "/version"), ("fetched", "/first_at")];
const WHO: [Column; 2] = [("session", "/session"), ("actor", "/actor/id")];

pub fn of_session(context: &Context, id: &str, as_cyclonedx: bool) -> Result<()> {
    let found = TrailSource::open_as(context, Role::Service)?.packages_of(id, as_cyclonedx)?;
    if as_cyclonedx {
        return say_json(&found);
    }
    print(context, &found, &COLUMNS, "The session has fetched no package under a `packages` rule.")
}

pub(super) fn search(context: &Context, source: &TrailSource, filter: &[(&str, String)]) -> Result<()> {
    let columns = [&COLUMNS[..], &WHO].concat();
    print(
        context,
        &source.packages(filter)?,
        &columns,
        "No session has fetched that under a `packages` rule.",
    )
}

fn print(context: &Context, found: &Value, columns: &[Column], when_empty: &str) -> Result<()> {
    if found.get("complete") == Some(&false.into()) {
        eprintln!("warning: there were too many to list them all, and these are the newest");
    }
    context.print_list(
        found.get("items").and_then(Value::as_array).map_or(&[], Vec::as_slice),
        columns,
        when_empty,
    )
}

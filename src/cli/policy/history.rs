//! Shows and restores the policy's past versions, and tries a draft policy on past traffic.

use anyhow::Result;
use http::Method;
use jiff::Timestamp;
use lockkeeper_config::ReadPolicy;
use lockkeeper_policy::{Difference, HumanDuration, Policy, Role, Rule};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::{
    Context,
    client::ApiRequest,
    output::{Column, cell, printable, say, say_json},
};

const VERSIONS: [Column; 4] =
    [("version", "/version"), ("saved", "/created_at"), ("by", "/by/name"), ("with", "/by/kind")];
const AFFECTED: [Column; 4] =
    [("host", "/host"), ("count", "/count"), ("code", "/code"), ("such as", "/examples")];

pub fn list(context: &Context) -> Result<()> {
    let versions = context.as_member(Role::Admin)?.list(&["policy", "versions"], &[])?;
    context.print_list(
        &versions,
        &VERSIONS,
        "The policy is the default, version 0, and has never been changed.",
    )
}

pub fn diff(context: &Context, version: u32, against: Option<u32>) -> Result<()> {
    let query = Vec::from_iter(against.map(|against| ("against", against.to_string())));
    let view = context.as_member(Role::Admin)?.page(&["policy", "versions", &version.to_string()], &query)?;
    if context.json {
        return say_json(&view);
    }
    let differences = Vec::<Difference>::deserialize(view.get("differences").unwrap_or(&view))?;
    if differences.is_empty() {
        return say(format_args!("Version {version} is the same as version {}.", cell(&view, "/against")));
    }
    differences.into_iter().try_for_each(print_difference)
}

/// Prints the differences between two policies, other than in the fields that `except` matches. Such changes would
/// otherwise go unnoticed, as when an omitted key returns to its default.
pub fn print_other_changes(
    heading: &str,
    (before, after): (&Policy, &Policy),
    except: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut others = after.differences_from(before);
    others.retain(|difference| !except(&difference.field));
    if !others.is_empty() {
        say(format_args!("\n{heading}"))?;
    }
    others.into_iter().try_for_each(print_difference)
}

fn print_difference(Difference { field, removed, added }: Difference) -> Result<()> {
    say(field)?;
    for (sign, value) in
        removed.iter().map(|value| ('-', value)).chain(added.iter().map(|value| ('+', value)))
    {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        say(format_args!("  {sign} {}", printable(&text)))?;
    }
    Ok(())
}

pub fn allowed_hosts(context: &Context) -> Result<()> {
    const COLUMNS: [Column; 4] =
        [("rule", "/rule"), ("times", "/count"), ("last", "/last_at"), ("people", "/people")];
    let mut items = context.as_member(Role::Admin)?.page(&["policy", "allowed-hosts"], &[])?;
    let items = items.get_mut("items").and_then(Value::as_array_mut).map_or(&mut [][..], Vec::as_mut_slice);
    for rule in items.iter_mut().filter_map(|item| item.get_mut("rule")).filter(|_| !context.json) {
        *rule = serde_json::from_value::<Rule>(rule.take())?.to_string().into();
    }
    context.print_list(items, &COLUMNS, "In the last 30 days nobody has allowed a host that no rule names.")
}

pub fn roll_back(context: &Context, version: u32) -> Result<()> {
    let path = ["policy", "versions", &version.to_string(), "restore"];
    let reply = context.as_member(Role::Admin)?.call(&ApiRequest::new(Method::POST, &path))?;
    let newest = reply.etag.unwrap_or_default().replace('"', "");
    if context.json {
        say_json(&reply.body)
    } else {
        say(format_args!("Saved version {version} again, as version {newest}."))
    }
}

pub fn replay(context: &Context, read: ReadPolicy, last: HumanDuration) -> Result<()> {
    let client = context.as_member(Role::Admin)?;
    let current: Policy = serde_json::from_value(client.page(&["policy"], &[])?)?;
    let mut draft = current.clone();
    super::set(&mut draft, read);
    let body = json!(draft);
    let query = [("since", (Timestamp::now() - last.duration()).to_string())];
    let call = ApiRequest {
        body: Some(&body),
        query: &query,
        ..ApiRequest::new(Method::POST, &["policy", "replay"])
    };
    let replay = client.call(&call)?.body;
    if context.json {
        return say_json(&replay);
    }
    print_replay(context, &replay)?;
    print_other_changes("Also changed, and not replayed:", (&current, &draft), |field| {
        field.starts_with("egress.")
    })
}

pub fn print_replay(context: &Context, replay: &Value) -> Result<()> {
    say(format_args!("Hosts asked for since {}: {}.", cell(replay, "/since"), cell(replay, "/hosts")))?;
    for what in ["refused", "allowed", "inspected", "asked", "read"] {
        let affected = replay.get(format!("newly_{what}")).and_then(Value::as_array);
        match what {
            "asked" | "read" if affected.is_none_or(Vec::is_empty) => continue,
            "asked" => say("\nNewly put to the person:")?,
            "read" => say("\nNewly judged by their bodies, which were not recorded:")?,
            _ => say(format_args!("\nNewly {what}:"))?,
        }
        context.print_list(affected.map_or(&[], Vec::as_slice), &AFFECTED, "Nothing.")?;
    }
    if cell(replay, "/complete") != "true" {
        let left_out = cell(replay, "/hosts_left_out");
        say(format_args!(
            "\nThere was too much to read it all, so counts may be low. Quiet hosts left out: {left_out}."
        ))?;
    }
    Ok(())
}

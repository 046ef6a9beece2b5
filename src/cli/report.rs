//! Prints the posture report, as questions and answers.

use std::process::ExitCode;

use anyhow::Result;
use lockkeeper_policy::Role;
use serde_json::Value;

use super::{
    Context,
    output::{Column, cell, say, say_json},
};

const RULES: [Column; 2] = [("rule", "/rule"), ("list", "/list")];
const SECRETS: [Column; 6] = [
    ("secret", "/name"),
    ("kind", "/kind"),
    ("goes to", "/hosts"),
    ("actors", "/actors"),
    ("private", "/private"),
    ("other credentials", "/other_credentials"),
];
const CONNECTORS: [Column; 6] = [
    ("connector", "/name"),
    ("kind", "/kind"),
    ("goes to", "/hosts"),
    ("people", "/people"),
    ("agents", "/agents"),
    ("shared", "/shared"),
];
const WEBHOOKS: [Column; 3] = [("webhook", "/name"), ("host", "/host"), ("events", "/events")];
const UNASKED: [Column; 5] = [
    ("tool", "/tool"),
    ("effect", "/effect"),
    ("only for", "/actor"),
    ("only to", "/recipients"),
    ("with private data too", "/when_private"),
];
const HOLDERS: [Column; 5] = [
    ("actor", "/actor/id"),
    ("no way out left", "/guarded"),
    ("private data", "/private_data"),
    ("untrusted text", "/untrusted_text"),
    ("ways out once it holds private data", "/ways_out_when_private"),
];
const KEYS: [Column; 4] = [("key", "/id"), ("name", "/name"), ("role", "/role"), ("expires", "/expires_at")];

/// Exits with 1 if the trail does not verify.
pub fn run(context: &Context) -> Result<ExitCode> {
    let report = context.as_member(Role::Admin)?.page(&["report"], &[])?;
    if context.json { say_json(&report) } else { print(context, &report) }?;
    Ok(ExitCode::from(u8::from(cell(&report, "/trail/verifies") != "true")))
}

fn print(context: &Context, report: &Value) -> Result<()> {
    let at = |pointer: &str| cell(report, pointer);
    let is = |pointer| cell(report, pointer) == "true";
    let ask = |question: &str| say(format_args!("\n{question}"));
    let list = |pointer: &str, columns: &[Column], when_empty: &str| {
        let listed = report.pointer(pointer).unwrap_or(&Value::Null);
        let items = listed.get("items").unwrap_or(listed).as_array().map_or(&[][..], Vec::as_slice);
        context.print_list(items, columns, when_empty)?;
        match listed.get("count").and_then(Value::as_u64).filter(|count| *count > items.len() as u64) {
            Some(count) => say(format_args!("These are the first of {count}.")),
            None => Ok(()),
        }
    };
    say(format_args!(
        "Posture of {} ({}) at {}, by version {} of its policy",
        at("/name"),
        at("/org"),
        at("/made_at"),
        at("/policy_version")
    ))?;

    ask("1. What can sandboxes reach?")?;
    let waived = if is("/network/report_only") { ", with report_only, so it refuses nothing" } else { "" };
    say(format_args!(
        "The mode is {}{waived}. Deny rules: {}.",
        at("/network/mode"),
        at("/network/deny_rules")
    ))?;
    say(format_args!(
        "For a session that holds private data the mode is {}.",
        if is("/network/only_packages_when_private") {
            "packages".into()
        } else {
            at("/network/mode_when_private")
        }
    ))?;
    say("Private and cluster addresses are refused, but for the operator's exceptions.")?;
    if is("/network/uploads_anywhere") {
        say("TLS to a host that no rule names is not inspected.")?;
    }
    if at("/network/unopened/count") != "0" {
        say("These rules are not inspected, so another site behind the same name can be reached:")?;
        list("/network/unopened", &RULES, "None.")?;
    }
    ask("2. Which hosts can take uploads?")?;
    match (is("/network/uploads_anywhere"), at("/after_private_read/network") == "allowlist") {
        (true, false) => say("Any public host that is not denied.")?,
        (true, true) => say("Any public host that is not denied. From a session that holds private data:")
            .and_then(|()| list("/network/takes_uploads", &RULES, "None."))?,
        (false, _) => list("/network/takes_uploads", &RULES, "None.")?,
    }
    if at("/network/download_only/count") != "0" {
        say(format_args!(
            "Rules that are download_only: {}. Their URLs and headers can still carry a little.",
            at("/network/download_only/count")
        ))?;
    }
    if at("/network/packages/count") != "0" {
        say("Requests to these package indexes are rebuilt, so only the choice and timing of names leave:")?;
        list("/network/packages", &RULES, "None.")?;
    }
    if at("/network/asking/count") != "0" {
        say("At these hosts a person can approve any other request, one at a time:")?;
        list("/network/asking", &RULES, "None.")?;
    }
    if is("/network/asks_about_hosts") {
        say("A person can allow any other public host that is not denied, for their own session.")?;
    }
    match cell(report, "/network/parent_proxy").as_str() {
        "address" => {
            say("Traffic leaves through a parent proxy, to addresses that the address guard has cleared.")?
        }
        "name" => say(
            "Traffic leaves through a parent proxy that looks names up itself. Only that proxy can refuse a name that leads to a private address.",
        )?,
        _ => {}
    }

    ask("3. Which credentials can go where?")?;
    list("/secrets", &SECRETS, "There are no secrets.")?;
    list("/connectors", &CONNECTORS, "There are no connectors.")?;
    ask("4. What runs without approval?")?;
    list("/without_approval", &UNASKED, "No tool.")?;
    ask("5. Who holds private data, untrusted text and a way out?")?;
    say(format_args!("after_private_read: {}", at("/after_private_read")))?;
    list("/trifecta", &HOLDERS, "Nobody.")?;
    ask("6. Who has access?")?;
    list("/access/keys", &KEYS, "No key.")?;
    say("The operator can make a key at any time, which the trail records.")?;
    ask("7. Who is told when something looks wrong?")?;
    list("/webhooks", &WEBHOOKS, "The organisation has no webhook.")?;
    say(format_args!(
        "Open alerts: {}. Alerts that end a session: {}.",
        at("/open_alerts"),
        at("/alerts/end_session").replace('-', "none")
    ))?;
    ask("8. Does the trail verify?")?;
    if !is("/trail/verifies") {
        return say(format_args!("No: {}.", at("/trail/problem")));
    }
    let which = if at("/trail/verified/starts_at") == "range" { "its newest" } else { "all" };
    say(format_args!(
        "Yes, {which} {} records, with the key {}.",
        at("/trail/verified/records"),
        at("/trail/verified/key")
    ))?;
    say(format_args!(
        "Records are kept for {}. Intervals that may be incomplete: {}.",
        at("/trail/retention"),
        at("/trail/verified/gaps")
    ))
}

//! Renders the posture report as the answers to a questionnaire.

use axum::{response::Response, routing::get};
use lockkeeper_api::problem::Result;
use lockkeeper_control::{Allowing, Auditor, Depth, Listed, Report};
use lockkeeper_policy::{Mode, ToolsAfterRead};
use maud::{Markup, html};

use super::{evidence::verdict, keys::expiry, secrets::placed};
use crate::{
    PageRoutes,
    context::SignedInAs,
    format::{
        Tone, badge, code, codes, count, effect, facts, joined, mode_in_words, moment, number, section,
        table, text, untrusted,
    },
};

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new().route("/report", get(show))
}

async fn show(SignedInAs(auditor, cx): SignedInAs<Auditor>) -> Result<Response> {
    let report = cx.control().reporter.report(&auditor, Depth::Glance).await?;
    let body = html! {
        p.lead { (untrusted(&report.name)) ", at " (moment(report.made_at)) " UTC, under version " (report.policy_version) " of its policy." }
        div.actions { button type="button" data-print hidden { "Print" } }
        (section("Where can a sandbox send data?", network(&report)))
        (section("Where can credentials go?", credentials(&report)))
        (section("What can tools do without approval?", unasked(&report)))
        (section("Who holds private data, untrusted text and a way out?", exfiltration_risk(&report)))
        (section("Who has a key?", access(&report)))
        (section("Is the log sound, and watched?", html! {
            (verdict(&report.trail))
            (facts([("Open alerts", text(report.open_alerts)), ("Alerts that end a session", codes(&report.alerts.end_session))]))
        }))
    };
    Ok(cx.screen("Posture report", body))
}

fn network(Report { network, after_private_read, .. }: &Report) -> Markup {
    let mode = |mode: Mode| text(mode_in_words(mode).0);
    let rules = |rules: &Listed<Allowing>| {
        html! {
            @if rules.count == 0 { "None" }
            @for Allowing { rule, list } in &rules.items { (code(rule)) @if let Some(list) = list { span.hint { " (" (list) ")" } } " " }
            (rest(rules))
        }
    };
    facts([
        (
            "Internet access",
            html! { (mode(network.mode)) @if network.report_only { ", but refusals are only reported" } },
        ),
        (
            "Uploads",
            if network.uploads_anywhere {
                badge(Tone::Bad, "To anywhere")
            } else if network.asks_about_hosts {
                badge(Tone::Wary, "As listed, and to any host that a person allows for their session")
            } else {
                badge(Tone::Good, "Only as listed")
            },
        ),
        (
            "Way out",
            match network.parent_proxy {
                None => html! { "Directly, behind the address guard" },
                Some(lockkeeper_policy::address::ConnectBy::Address) => {
                    html! { "Through a parent proxy, behind the address guard" }
                }
                Some(lockkeeper_policy::address::ConnectBy::Name) => badge(
                    Tone::Wary,
                    "Through a parent proxy that looks names up, so the address guard sees no address",
                ),
            },
        ),
        ("Can take uploads", rules(&network.takes_uploads)),
        ("Downloads only", rules(&network.download_only)),
        ("Package indexes", rules(&network.packages)),
        ("A person can approve other requests", rules(&network.asking)),
        (
            "Not inspected",
            html! {
                @if network.uploads_anywhere { "Every host that no rule names. " }
                @if !network.uploads_anywhere || network.unopened.count > 0 { (rules(&network.unopened)) }
            },
        ),
        ("Blocked", text(count(network.deny_rules, "rules"))),
        (
            "After a private read",
            html! {
                @if network.only_packages_when_private { "Only package indexes" } @else { (mode(network.mode_when_private)) }
                @if after_private_read.tools == ToolsAfterRead::Ask { "; tools ask wherever data could leave" }
            },
        ),
        ("MCP servers may be on", mode(network.mcp_mode)),
    ])
}

fn credentials(Report { secrets, connectors, webhooks, .. }: &Report) -> Markup {
    let secrets = secrets.iter().map(|secret| {
        [untrusted(&secret.name), codes(&secret.binding.hosts), html! { "Secret. " (placed(secret)) }]
    });
    let connectors = connectors.iter().map(|used| {
        let users = format!("People: {}. Agents: {}.", used.people, used.agents);
        [
            untrusted(&used.name),
            codes(&used.hosts),
            html! { "Connector. " @if used.shared { "Every actor can use it." } @else { (users) } },
        ]
    });
    let webhooks = webhooks.iter().map(|hook| {
        [
            untrusted(&hook.name),
            code(&hook.host),
            html! { "Webhook, for " @if hook.events.is_empty() { "no events" } (joined(&hook.events)) "." },
        ]
    });
    match Vec::from_iter(secrets.chain(connectors).chain(webhooks)) {
        rows if rows.is_empty() => html! { p { "There are no secrets, connectors or webhooks." } },
        rows => table(["Name", "Only to", "What it is"], rows),
    }
}

fn unasked(Report { without_approval: all, .. }: &Report) -> Markup {
    let rows = all.items.iter().map(|unasked| {
        [
            code(&unasked.tool),
            effect(unasked.effect),
            html! {
                (untrusted(unasked.actor.as_deref().unwrap_or("Anyone")))
                @if let Some(recipients) = &unasked.recipients { ", to " (codes(recipients)) }
            },
            text(if unasked.when_private { "Still unasked" } else { "Asks" }),
        ]
    });
    html! { @if all.count == 0 { p { "Nothing." } } @else { (table(["Tool", "Effect", "For", "After a private read"], rows)) (rest(all)) } }
}

fn exfiltration_risk(Report { trifecta: all, .. }: &Report) -> Markup {
    let rows = all.items.iter().map(|holder| {
        [
            untrusted(&holder.actor.to_string()),
            untrusted(&joined(&holder.private_data)),
            untrusted(&joined(&holder.untrusted_text)),
            untrusted(&joined(&holder.ways_out)),
            if holder.guarded { badge(Tone::Good, "Closed") } else { badge(Tone::Bad, "Open") },
        ]
    });
    html! {
        @if all.count == 0 { p { "Nobody." } } @else {
            p.hint { "With all three, text that an agent reads could lead it to send private data out." }
            (table(["Actor", "Private data", "Untrusted text", "Ways out", "After a private read"], rows))
            (rest(all))
        }
    }
}

fn access(Report { access, .. }: &Report) -> Markup {
    let rows = access.keys.items.iter().map(|key| {
        [untrusted(&key.name), text(key.role), moment(key.created_at), expiry(key.expires_at, moment)]
    });
    html! {
        (table(["Key", "Role", "Made (UTC)", "Expires"], rows))
        (rest(&access.keys))
        p.hint { "The operator can make a key or a sign-in link at any time, which the log records." }
    }
}

fn rest<T>(all: &Listed<T>) -> Markup {
    html! { @if all.count > all.items.len() { span.hint { "And " (number((all.count - all.items.len()) as u64)) " more." } } }
}

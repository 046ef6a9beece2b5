//! An MCP server's tools: what it says of each, beside what it said when that was reviewed.

use std::{collections::BTreeMap, time::Duration};

use axum::{response::Response, routing::get};
use lockkeeper_broker::{DefinitionView, Refreshed, ReviewState, ToolReview, visible};
use lockkeeper_control::{Admin, Error, NewRefresh, NewReview, NewServerReview, ToolsView};
use lockkeeper_policy::Effect;
use maud::{Markup, html};
use similar::{ChangeTag, TextDiff};

use super::first;
use crate::{
    console::{
        Routes,
        form::Form,
        show::{
            Tone, badge, below, code, count, effect, empty, joined, notice, relative, section, sentence,
            table, untrusted,
        },
        visit::{By, Visit},
    },
    extract::Path,
    problem::Result,
};

const MOST_SHOWN: usize = 50;
const EFFECTS: [(&str, &str); 4] = [
    ("", "Choose…"),
    ("read", "Only reads"),
    ("write", "Changes the actor's own data"),
    ("outward", "Reaches others"),
];

pub(super) fn routes() -> Routes {
    Routes::new().route("/connectors/{name}/review", get(show).post(submit))
}

async fn show(By(admin, visit): By<Admin>, Path(name): Path<String>) -> Result<Response> {
    page(&admin, visit, &name, None).await
}

/// It answers with the page, which so keeps what has been chosen for the other tools.
async fn submit(By(admin, mut visit): By<Admin>, Path(name): Path<String>) -> Result<Response> {
    if visit.form.given("refresh").is_some() {
        let outcome = visit.control().refresh_tools(&admin, &name, NewRefresh { actor: None }).await;
        let refreshed = visit.form.unless_refused(outcome).and_then(|view| view.refreshed);
        return page(&admin, visit, &name, refreshed.as_ref().map(read_again)).await;
    }
    let outcome = decide(&admin, &visit, &name).await;
    let saved = |()| notice(Tone::Good, html! { p role="status" { "Your review is saved." } });
    let news = visit.form.unless_refused(outcome).map(saved);
    page(&admin, visit, &name, news).await
}

/// Each definition's fields are named by its digest, so a decision covers only the one that was shown.
async fn decide(admin: &Admin, visit: &Visit, name: &str) -> Result<()> {
    let (control, form) = (visit.control(), &visit.form);
    let tool_of = |digest| form.text(&format!("tool.{digest}"));
    let effect_of = |digest| {
        let missing =
            |_| Error::in_field(format!("effect.{digest}"), format!("say what {} can do", tool_of(digest)));
        form.text(&format!("effect.{digest}")).parse::<Effect>().map_err(missing)
    };
    if let Some(digest) = form.given("approve") {
        control
            .review_tool(
                admin,
                name,
                tool_of(digest),
                NewReview { digest: digest.into(), effect: effect_of(digest)? },
            )
            .await?;
    } else if let Some(digest) = form.given("forget") {
        control.forget_definition(admin, name, tool_of(digest), digest).await?;
    } else {
        let mut effects = BTreeMap::new();
        for digest in form.all("waiting") {
            let widest = effects.entry(tool_of(digest).to_owned()).or_insert(Effect::Read);
            *widest = effect_of(digest)?.max(*widest);
        }
        let all = NewServerReview { digest: form.text("all").into(), effects: Some(effects), effect: None };
        control.review_server(admin, name, all).await?;
    }
    Ok(())
}

async fn page(admin: &Admin, mut visit: Visit, name: &str, news: Option<Markup>) -> Result<Response> {
    let ToolsView { page, digest, .. } = visit.control().server_tools(admin, name, &first(1000)).await?;
    let mut waiting: Vec<_> = (page.items.iter())
        .flat_map(|tool| {
            definitions(tool).filter(|new| new.reviewed_at.is_none()).map(move |new| (tool, new))
        })
        .collect();
    waiting.sort_by_key(|(tool, _)| !matches!(tool.state, ReviewState::Changed));
    for (tool, new) in waiting.iter().take(MOST_SHOWN) {
        let field = format!("effect.{}", new.digest);
        if visit.form.given(&field).is_none() {
            visit.form.set(&field, last_reviewed(tool).and_then(|old| old.effect));
        }
    }
    let (form, path) = (&visit.form, below("/connectors", name) + "/review");
    let approved: Vec<_> = page.items.iter().filter_map(|tool| Some((tool, last_reviewed(tool)?))).collect();
    let to_review = html! {
        @for (tool, new) in waiting.iter().take(MOST_SHOWN) { (compared(form, tool, new)) }
        @if waiting.len() > MOST_SHOWN {
            p { (waiting.len() - MOST_SHOWN) " more appear as you review these." }
        } @else if let Some(digest) = digest.filter(|_| waiting.len() > 1) {
            div.actions { button.primary name="all" value=(digest) { "Approve all " (waiting.len()) ", as chosen above" } }
        }
    };
    let body = html! {
        p.lead { "A server writes its own descriptions, and a model will follow them. A new tool is hidden until you approve it, and a changed one asks." }
        (news.unwrap_or_default())
        div.actions { (form.post(&path, html! { button name="refresh" value="now" { "Read the server's tools again" } })) }
        @if page.items.is_empty() {
            (empty("No tools are known yet", html! { "Read them with the button above. If the server needs a sign-in, somebody must connect first." }))
        } @else if waiting.is_empty() {
            (empty("Nothing waits for review", html! { "An alert tells you when the server changes a tool." }))
        }
        (form.post(&path, to_review))
        @if !approved.is_empty() {
            (section(&format!("Approved: {}", count(approved.len(), "tools")), table(["Tool", "Effect", "Reviewed"], approved.iter().map(|(tool, old)| [
                html! { details { summary { (code(&tool.name)) } pre { (written_out(old)) } (withdraw(form, &path, tool, old)) } },
                old.effect.map(effect).unwrap_or_default(),
                old.reviewed_at.map(relative).unwrap_or_default(),
            ]))))
        }
    };
    Ok(visit.screen(&format!("Review of {name}"), body))
}

fn definitions(tool: &ToolReview) -> impl Iterator<Item = &DefinitionView> {
    [&tool.foremost].into_iter().chain(&tool.others)
}

fn last_reviewed(tool: &ToolReview) -> Option<&DefinitionView> {
    definitions(tool).filter(|old| old.reviewed_at.is_some()).max_by_key(|old| old.reviewed_at)
}

fn compared(form: &Form, tool: &ToolReview, new: &DefinitionView) -> Markup {
    let (old, digest) = (last_reviewed(tool), &new.digest);
    let claim = format!("The server's own hints suggest \"{}\", which proves nothing.", new.suggested_effect);
    html! {
        section {
            h2 { (code(&tool.name)) " " (if old.is_some() { badge(Tone::Bad, "Changed") } else { badge(Tone::Wary, "New") }) }
            p.hint { "Seen " (relative(new.seen_at)) @if !new.shown_to.is_empty() { ". Shown to: " (untrusted(&joined(&new.shown_to))) } "." }
            @for warning in &new.warnings { (notice(Tone::Wary, html! { p { (sentence(warning)) } })) }
            @match old {
                Some(old) => (side_by_side(&written_out(old), &written_out(new))),
                None => pre { (written_out(new)) },
            }
            input type="hidden" name="waiting" value=(digest);
            input type="hidden" name={ "tool." (digest) } value=(tool.name);
            (form.select(&format!("effect.{digest}"), "What can it do?", &claim, &EFFECTS))
            button.primary name="approve" value=(digest) { "Approve " (untrusted(&tool.name)) }
        }
    }
}

fn withdraw(
    form: &Form,
    path: &str,
    tool: &ToolReview,
    DefinitionView { digest, .. }: &DefinitionView,
) -> Markup {
    form.post(
        path,
        html! {
            input type="hidden" name={ "tool." (digest) } value=(tool.name);
            button.danger name="forget" value=(digest) { "Withdraw the approval" }
        },
    )
}

/// All of it, with whatever would not be seen spelt out.
fn written_out(DefinitionView { definition, .. }: &DefinitionView) -> String {
    let line = |line: &str| {
        format!(
            "{}{}\n",
            " ".repeat(line.len() - line.trim_ascii_start().len()),
            visible(line.trim_ascii_start())
        )
    };
    format!("{definition:#}").lines().map(line).collect()
}

fn side_by_side(old: &str, new: &str) -> Markup {
    // Out of time, the marks get coarser. Both texts stay whole.
    let diff = TextDiff::configure().timeout(Duration::from_millis(20)).diff_words(old, new);
    let mut runs = Vec::<(ChangeTag, String)>::new();
    for change in diff.iter_all_changes() {
        match runs.last_mut().filter(|(tag, _)| *tag == change.tag()) {
            Some((_, run)) => run.push_str(change.value()),
            None => runs.push((change.tag(), change.value().to_owned())),
        }
    }
    let without = |other: ChangeTag| {
        html! {
            pre { @for (tag, run) in runs.iter().filter(|(tag, _)| *tag != other) {
                @match tag { ChangeTag::Equal => (run), ChangeTag::Delete => del { (run) }, ChangeTag::Insert => ins { (run) } }
            } }
        }
    };
    html! { div.columns.sides { div { h3 { "As approved" } (without(ChangeTag::Insert)) } div { h3 { "Now" } (without(ChangeTag::Delete)) } } }
}

fn read_again(Refreshed { skipped, failures }: &Refreshed) -> Markup {
    let content = html! {
        @if failures.is_empty() { p role="status" { "The server's tools have been read." } }
        @for (whose, why) in failures { p { "Not read for " (untrusted(whose)) ": " (untrusted(why)) } }
        @for tool in skipped.iter().take(MOST_SHOWN) { p { (code(&tool.name)) " is left out: " (tool.reason) } }
    };
    notice(if failures.is_empty() && skipped.is_empty() { Tone::Good } else { Tone::Wary }, content)
}

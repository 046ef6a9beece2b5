//! What sandboxes may reach.

use axum::{
    response::Response,
    routing::{get, post},
};
use lockkeeper_config::{ListKind, Problems, read_pasted, read_policy_value, read_rules, write_rules};
use lockkeeper_control::{
    Admin, Error, Exemption, Judgement, ListOwner, ListView, Question, Versioned, Wanted,
};
use lockkeeper_policy::{Decision, Mode, Policy, Rule};
use maud::{Markup, html};
use serde_json::json;

use super::{first, pasted};
use crate::{
    console::{
        Routes,
        draft::{self, BASE, Draft, Outcome},
        form::Form,
        show::{
            Tone, address, code, count, link, mode_in_words, notice, number, relative, section, sentence,
            table, text, untrusted,
        },
        visit::{By, Visit, onward},
    },
    problem::Result,
};

const BOXES: [(&str, ListKind); 2] = [("allow", ListKind::Allow), ("deny", ListKind::Deny)];
const CHOICES: [&str; 4] = ["egress.mode", "egress.report_only", "egress.allow_lists", "egress.deny_lists"];
const LIMITS: [(&str, &str, &str); 9] = [
    ("sessions.idle", "Rest an idle session after", "From 1m to 120m"),
    ("sessions.max_age", "End a session after", "Such as 12h or 30d"),
    ("limits.connections", "Open connections", "Per session, at once"),
    ("limits.upload", "Largest upload", "Per request or tunnel"),
    ("limits.download", "Largest download", "Per request or tunnel"),
    ("limits.duration", "Longest connection", "Such as 1h"),
    ("limits.idle", "Close a silent connection after", "Such as 5m"),
    ("limits.session_upload", "Uploads in all", "Per session"),
    ("limits.session_download", "Downloads in all", "Per session"),
];

/// What the last button that was pressed has to show.
#[derive(Default)]
struct Findings {
    preview: Option<Markup>,
    judgement: Option<Judgement>,
    /// Of each box.
    entries: [Markup; 2],
}

pub(super) fn routes() -> Routes {
    Routes::new().route("/internet", get(show).post(submit)).route("/internet/allow", post(allow))
}

async fn show(By(admin, mut visit): By<Admin>) -> Result<Response> {
    let Versioned { version, policy } = visit.control().policy(&admin).await?;
    let mut without_rules = policy.clone();
    for (name, rules) in
        [("allow", &mut without_rules.egress.allow), ("deny", &mut without_rules.egress.deny)]
    {
        visit.form.set(name, [write_rules(&std::mem::take(rules))]);
    }
    visit.form.set(BASE, [version]);
    visit.form.fill(&json!(without_rules), &fields());
    page(&admin, &visit, &policy, Findings::default()).await
}

async fn submit(By(admin, mut visit): By<Admin>) -> Result<Response> {
    let (draft, entries) = read(&admin, &visit).await?;
    let mut findings = Findings { entries, ..Findings::default() };
    if let Some(draft) = visit.form.unless_refused(draft) {
        if visit.form.given("check").is_some() {
            let method = visit.form.given("method").map(Into::into);
            let question = Question { url: visit.form.text("url").trim().into(), method };
            let judgement = visit.control().judge(&admin, &question, Some(&draft.policy.egress)).await;
            findings.judgement = visit.form.unless_refused(judgement);
        } else {
            let outcome = draft.save_or_show(&admin, &visit).await;
            match visit.form.unless_refused(outcome) {
                Some(Outcome::Saved(onward)) => return Ok(onward),
                Some(Outcome::Shown(preview)) => findings.preview = Some(preview),
                None => {}
            }
        }
    }
    page(&admin, &visit, &visit.control().policy(&admin).await?.policy, findings).await
}

/// One offered rule is added at once. What else has been typed stays in the form, unsaved.
async fn allow(By(admin, mut visit): By<Admin>) -> Result<Response> {
    let rules = read_rules(visit.form.text("host"), ListKind::Allow)
        .map_err(|problems| Error::in_field("host", problems))?;
    let [rule] = <[Rule; 1]>::try_from(rules).map_err(|_| Error::in_field("host", "give one rule"))?;
    let ((draft, entries), base) = (read(&admin, &visit).await?, draft::base(&admin, &visit).await?);
    let outcome = visit.control().allow(&admin, &rule).await;
    if let Some(saved) = visit.form.unless_refused(outcome) {
        if draft.is_ok_and(|draft| draft.changes_nothing()) {
            return Ok(onward("/internet", "allowed"));
        }
        let typed = visit.form.text("allow").trim_end().to_owned();
        let longer = format!("{typed}\n{}", write_rules(std::slice::from_ref(&rule)));
        let fits = draft::in_turn(&visit, {
            let (longer, rule) = (longer.clone(), rule.clone());
            move |_| read_pasted(&longer, ListKind::Allow).entries.iter().any(|(_, read)| *read == rule)
        })
        .await?;
        // Otherwise the form stays on its old version, and the preview shows this as another's change.
        if saved.version == base.version + 1 && fits {
            visit.form.set("allow", [longer]);
            visit.form.set(BASE, [saved.version]);
        }
        if visit.form.text("egress.mode") == base.policy.egress.mode.as_str() {
            visit.form.set("egress.mode", [saved.policy.egress.mode]);
        }
    }
    let preview = visit.form.status().is_success().then(|| {
        notice(Tone::Good, html! { p { (code(&rule)) " is allowed. Your other changes are still here, and are not saved yet." } })
    });
    let findings = Findings { preview, entries, judgement: None };
    page(&admin, &visit, &visit.control().policy(&admin).await?.policy, findings).await
}

fn fields() -> Vec<&'static str> {
    CHOICES.into_iter().chain(LIMITS.map(|(name, ..)| name)).collect()
}

/// The draft or what is wrong with it, and either way the entries of each box as they were understood.
async fn read(admin: &Admin, visit: &Visit) -> Result<(Result<Draft>, [Markup; 2])> {
    let mut base = draft::base(admin, visit).await?;
    let (read, entries, base) = draft::in_turn(visit, move |form| {
        let (mut egress, mut mistakes, mut entries) =
            (base.policy.egress.clone(), Vec::new(), <[Markup; 2]>::default());
        for (((name, kind), rules), shown) in
            BOXES.into_iter().zip([&mut egress.allow, &mut egress.deny]).zip(&mut entries)
        {
            let list = read_pasted(form.text(name), kind);
            *shown = pasted::understood(name, form.text(name), &list, rules);
            mistakes.extend(pasted::mistakes(name, &list));
            *rules = list.rules;
        }
        // The boxes' rules have been checked, and there may be many. So they take no part in reading the rest.
        let held =
            (std::mem::take(&mut base.policy.egress.allow), std::mem::take(&mut base.policy.egress.deny));
        let mut rest = json!(base.policy);
        (base.policy.egress.allow, base.policy.egress.deny) = held;
        draft::write_fields(&mut rest, form, &fields());
        let read = match read_policy_value(rest) {
            Ok(read) if mistakes.is_empty() => Ok(read.with_rules(egress.allow, egress.deny)),
            read => {
                Err(Problems([mistakes, read.err().map(|problems| problems.0).unwrap_or_default()].concat()))
            }
        };
        (read, entries, base)
    })
    .await?;
    Ok((Draft::read(admin, visit, base, |_, _| read).await, entries))
}

async fn page(admin: &Admin, visit: &Visit, in_force: &Policy, findings: Findings) -> Result<Response> {
    let (form, Findings { preview, judgement, entries: [allowed, denied] }) = (&visit.form, findings);
    let lists = visit.control().lists(admin, &first(1000)).await?.items;
    let wanted = visit.control().wanted_hosts(admin, in_force).await?;
    let exemptions = visit.control().wanted_exemptions(admin).await?;
    let has_denials = form.given("deny").or(form.given("egress.deny_lists")).is_some();
    let fields = html! {
        (draft::enter_reviews())
        (form.hidden(BASE))
        (preview.unwrap_or_default())
        section {
            fieldset.choices {
                legend { "What may sandboxes reach?" }
                div.columns.small { @for mode in Mode::ALL {
                    @let (name, meaning) = mode_in_words(*mode);
                    (form.tick("radio", "egress.mode", mode.as_str(), name, meaning))
                } }
            }
            p.hint { "Private and cluster addresses are always refused. Tools that workers call have " (link("/tools", "their own rules")) "." }
        }
        @if !wanted.is_empty() { (section("Recently refused", refused(&wanted))) }
        @if !exemptions.is_empty() { (section("Recently failed because they were inspected", failed(&exemptions))) }
        section {
            (pasted::list_box(form, "allow", "Allowed domains", 10))
            (allowed)
            (named_lists(form, "egress.allow_lists", "Also allow these lists", &lists))
            (form.tick("checkbox", "egress.report_only", "true", "Only report", "Let everything through, and record what this list would have refused."))
        }
        section {
            details open[has_denials] {
                summary { "Blocked domains, which win over every choice above" }
                (pasted::list_box(form, "deny", "Blocked domains", 4))
                (denied)
                (named_lists(form, "egress.deny_lists", "Also block these lists", &lists))
            }
        }
        section #check data-enter-presses="check-it" {
            h2 { "Would this URL be allowed?" }
            div.columns {
                (form.input("url", "URL", "It is tried against this form, saved or not. Nothing is sent to it."))
                (form.input("method", "Method", "GET, if left empty"))
            }
            @if let Some(judgement) = &judgement { (judged(judgement)) }
            button #check-it name="check" value="url" formaction="/internet#check" { "Check" }
        }
        (section("Idle time and limits", html! {
            div.columns.small { @for (name, label, hint) in LIMITS { (form.input(name, label, hint)) } }
        }))
        div.actions { button.primary { "Review the change" } span.hint { "Nothing is saved until you have seen what it would do." } }
    };
    Ok(visit.screen("Internet access", form.post("/internet", fields)))
}

fn refused(wanted: &[Wanted]) -> Markup {
    let row = |wanted: &Wanted| {
        let (rule, host) = (wanted.rule(), wanted.target.host.to_string());
        [
            link(&address("/audit", [("host", host.as_str())]), &rule),
            text(number(wanted.count)),
            html! { (relative(wanted.last_at)) span.hint { " by " (untrusted(&wanted.actor)) } },
            html! { button name="host" value=(rule) formaction="/internet/allow" aria-label={ "Allow " (rule) } { "Allow" } },
        ]
    };
    html! {
        (table(["Host", "Times#", "Last", ""], wanted.iter().take(10).map(row)))
        p.hint { "A sandbox chose these names. Allow only those that you know: it takes effect at once." }
    }
}

fn failed(exemptions: &[Exemption]) -> Markup {
    let row = |Exemption { rule, code: cause, count, last_at }: &Exemption| {
        let host = rule.host.to_string();
        let why = match *cause {
            "certificate_refused" => "The client did not trust Lockkeeper's certificate",
            "client_certificate_required" => "The host asks for the client's own certificate",
            _ => "Lockkeeper could not set up TLS with the host",
        };
        [
            link(&address("/audit", [("host", host.as_str()), ("code", cause)]), &host),
            text(why),
            text(number(*count)),
            relative(*last_at),
            code(rule),
            html! { button name="host" value=(rule) formaction="/internet/allow" aria-label={ "Do not inspect " (host) } { "Do not inspect" } },
        ]
    };
    html! {
        (table(["Host", "Why", "Times#", "Last", "The rule that mends it", ""], exemptions.iter().take(10).map(row)))
        p.hint {
            "It is safer to give the client its session's trust bundle. Behind a name that is not inspected, a sandbox can "
            "reach other sites, and a sandbox can cause these failures on purpose. The rule takes effect at once."
        }
    }
}

fn named_lists(form: &Form, field: &str, legend: &str, lists: &[ListView]) -> Markup {
    html! {
        @if !lists.is_empty() {
            fieldset {
                legend { (legend) }
                div.columns.small { @for list in lists {
                    @let whose = if matches!(list.owner, ListOwner::Operator) { "the operator's" } else { "yours" };
                    (form.tick("checkbox", field, &list.name, &list.name, &format!("{}, {whose}", count(list.size, "rules"))))
                } }
            }
        }
    }
}

fn judged(Judgement { decision, rule, inspect, reason, near_miss, .. }: &Judgement) -> Markup {
    let (tone, answer) = match (decision, reason) {
        (Decision::Deny, _) => (Tone::Bad, "No."),
        (Decision::Allow, Some(_)) => (Tone::Wary, "Yes, but only because refusals are just reported."),
        (Decision::Allow, None) => (Tone::Good, "Yes."),
    };
    let words = html! {
        p role="status" {
            strong { (answer) }
            @if let Some(reason) = reason { " " (untrusted(&sentence(reason))) }
            @if let Some(rule) = rule { " The rule is " (code(rule)) "." }
            @if let Some(near_miss) = near_miss { " The nearest rule is " (code(near_miss)) "." }
            @if *inspect == Some(true) { " Lockkeeper would look inside TLS." }
        }
    };
    notice(tone, words)
}

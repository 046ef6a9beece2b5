//! Lets an admin edit which hosts sandboxes may reach, and the limits on their traffic.

use axum::{
    response::Response,
    routing::{get, post},
};
use lockkeeper_api::problem::Result;
use lockkeeper_config::{Diagnostics, ListKind, read_pasted, read_policy_value, write_rules};
use lockkeeper_control::{Admin, Judgement, ListOwner, ListView, Outlook, Question};
use lockkeeper_policy::Mode;
use maud::{Markup, html};

use super::{allowing, first, packages, pasted};
use crate::{
    PageRoutes,
    context::{PageContext, SignedInAs},
    draft::{self, DraftOutcome, PolicyDraft},
    form::PageForm,
    format::{Tone, code, count, link, mode_in_words, notice, section, sentence, untrusted},
    policy_words,
};

pub(super) const PATH: &str = "/internet";
const BOXES: [(&str, ListKind); 2] = [("allow", ListKind::Allow), ("deny", ListKind::Deny)];
const CHOICES: [&str; 5] =
    ["egress.mode", "egress.unlisted", "egress.report_only", "egress.allow_lists", "egress.deny_lists"];
const LIMITS: [(&str, &str); 10] = [
    ("sessions.idle", "From 1 to 120 minutes"),
    ("sessions.max_age", "From when it was made"),
    ("limits.connections", "Per session, at once"),
    ("limits.upload", "Per request or tunnel"),
    ("limits.download", "Per request or tunnel"),
    ("limits.duration", "Per request or tunnel"),
    ("limits.idle", "Per request or tunnel"),
    ("limits.session_upload", "Per session"),
    ("limits.session_download", "Per session"),
    ("egress.wait", "Then the sandbox must try again"),
];

/// The results that the page shows for the button that was just pressed.
#[derive(Default)]
pub(super) struct ButtonResults {
    /// The notices or the preview for the top of the page.
    pub news: Markup,
    pub judgement: Option<Judgement>,
    /// How the lines of the allow box and the deny box were understood, in that order.
    pub entries: [Markup; 2],
    pub has_saved: bool,
}

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new().route(PATH, get(show).post(submit)).route("/internet/allow", post(allowing::allow))
}

async fn show(SignedInAs(admin, mut cx): SignedInAs<Admin>) -> Result<Response> {
    let (mut policy, age) = draft::open(&admin, &mut cx).await?;
    for (name, rules) in [("allow", &mut policy.egress.allow), ("deny", &mut policy.egress.deny)] {
        cx.form.set(name, [write_rules(&std::mem::take(rules))]);
    }
    cx.form.fill(&policy.in_full(), &fields());
    let news = html! { (age) (allowing::verdict_in_address(&admin, &cx).await?) };
    page(&admin, &cx, ButtonResults { news, ..ButtonResults::default() }).await
}

pub(super) async fn submit(SignedInAs(admin, mut cx): SignedInAs<Admin>) -> Result<Response> {
    let added = packages::add_rule(&mut cx.form, "allow");
    if cx.form.unless_refused(added).is_none() {
        return page(&admin, &cx, ButtonResults::default()).await;
    }
    let (draft, entries) = read(&admin, &cx).await?;
    let mut results = ButtonResults { entries, ..ButtonResults::default() };
    if let Some(draft) = cx.form.unless_refused(draft) {
        let warnings = draft.warnings_for_fields().into_iter().map(pasted::in_its_box);
        cx.form.mistakes.warn(warnings.collect());
        if cx.form.given("check").is_some() {
            let method = cx.form.given("method").map(Into::into);
            let question =
                Question { url: cx.form.text("url").trim().into(), method, push: None, graphql: None };
            let judgement = cx.control().policies.judge(&admin, &question, Some(&draft.policy.egress)).await;
            results.judgement = cx.form.unless_refused(judgement);
        } else {
            let outcome = draft.save_or_show(&admin, &cx, PATH).await;
            match cx.form.unless_refused(outcome) {
                Some(DraftOutcome::Saved(onward)) => return Ok(onward),
                Some(DraftOutcome::Shown(preview)) => results.news = preview,
                None => {}
            }
        }
    }
    page(&admin, &cx, results).await
}

fn fields() -> Vec<&'static str> {
    CHOICES.into_iter().chain(LIMITS.map(|(name, ..)| name)).collect()
}

/// Reads the form into a draft, or into its errors. In both cases, also renders how the lines of each text box were
/// understood.
pub(super) async fn read(admin: &Admin, cx: &PageContext) -> Result<(Result<PolicyDraft>, [Markup; 2])> {
    let mut base = draft::base(admin, cx).await?;
    let (read, entries, base) = draft::with_parse_permit(cx, move |form| {
        let [allow, deny] = BOXES.map(|(name, kind)| read_pasted(form.text(name), kind));
        let mut mistakes = [pasted::mistakes("allow", &allow), pasted::mistakes("deny", &deny)].concat();
        // The boxes' rules are already checked, and there may be many. So the rest of the policy is read without rules.
        let saved_allow = std::mem::take(&mut base.policy.egress.allow);
        let saved_deny = std::mem::take(&mut base.policy.egress.deny);
        let entries = [
            pasted::understood(form, "allow", &allow, &saved_allow),
            pasted::understood(form, "deny", &deny, &saved_deny),
        ];
        let mut rest = base.policy.in_full();
        base.policy.egress.allow = saved_allow;
        base.policy.egress.deny = saved_deny;
        draft::write_fields(&mut rest, form, &fields());
        let read = match read_policy_value(rest) {
            Ok(read) if mistakes.is_empty() => Ok(read.with_rules(allow, deny)),
            read => {
                mistakes.extend(read.err().into_iter().flat_map(|problems| problems.0));
                Err(Diagnostics(mistakes))
            }
        };
        (read, entries, base)
    })
    .await?;
    Ok((PolicyDraft::read(admin, cx, base, |_, _| read).await, entries))
}

pub(super) async fn page(admin: &Admin, cx: &PageContext, results: ButtonResults) -> Result<Response> {
    let form = &cx.form;
    let ButtonResults { news, judgement, entries: [allowed, denied], has_saved } = results;
    let lists = cx.control().lists.lists(admin, &first(1000)).await?.items;
    let suggestions = allowing::suggestions(admin, cx).await?;
    let modes = html! {
        div.choices.columns.small { @for mode in Mode::ALL {
            @let (name, meaning) = mode_in_words(*mode);
            (form.tick("radio", "egress.mode", mode.as_str(), name, meaning))
        } }
    };
    let fields = html! {
        (news)
        section {
            (form.fieldset("egress.mode", "What may sandboxes reach?", modes))
            p.hint { "Private and cluster addresses are always refused. Tools that workers call have " (link("/tools", "their own rules")) "." }
        }
        (suggestions)
        section {
            (pasted::list_box(form, "allow", "Allowed domains", 10))
            (allowed)
            (packages::rule_fields(form))
            (named_lists(form, "egress.allow_lists", &lists))
            (form.setting("egress.unlisted", "A person can then allow the host for their own session. An agent is refused."))
            (form.setting("egress.report_only", "Let everything through, and record what this list would have refused."))
        }
        section {
            details open[form.uses(&["deny", "egress.deny_lists"])] {
                summary { "Blocked domains, which win over every choice above" }
                (pasted::list_box(form, "deny", "Blocked domains", 4))
                (denied)
                (named_lists(form, "egress.deny_lists", &lists))
            }
        }
        // Without a verdict this section is not the URL fragment's target, so the field with the error gets the focus.
        section id=[judgement.is_some().then_some("check")] data-enter-presses="check-it" {
            h2 { "Would this URL be allowed?" }
            div.columns {
                (form.input("url", "URL", "It is tried against this form, saved or not. Nothing is sent to it."))
                (form.input("method", "Method", "GET, if left empty"))
            }
            @if let Some(judgement) = &judgement { (judged(judgement)) }
            button #check-it name="check" value="url" formaction="/internet#check" { "Check" }
        }
        (section("Idle time and limits", html! {
            div.columns.small.filters { @for (name, hint) in LIMITS { (form.setting(name, hint)) } }
        }))
        div.actions { button.primary { "Review the change" } span.hint { "Nothing is saved until you have seen what it would do." } }
    };
    let body = draft::editor(form, PATH, fields);
    Ok(if has_saved { cx.screen("Internet access", body) } else { cx.unchanged("Internet access", body) })
}

fn named_lists(form: &PageForm, field: &str, lists: &[ListView]) -> Markup {
    let ticks = html! {
        div.columns.small { @for list in lists {
            @let whose = if matches!(list.owner, ListOwner::Operator) { "the operator's" } else { "yours" };
            (form.tick("checkbox", field, &list.name, &list.name, &format!("{}, {whose}", count(list.size, "rules"))))
        } }
    };
    html! { @if !lists.is_empty() { (form.fieldset(field, policy_words::label(field).unwrap_or(field), ticks)) } }
}

fn judged(Judgement { decision, rule, inspect, reason, near_miss, .. }: &Judgement) -> Markup {
    let (tone, answer) = match (decision, reason) {
        (Outlook::Deny, _) => (Tone::Bad, "No."),
        (Outlook::Ask, _) => (Tone::Wary, "Only if the session's person agrees."),
        (Outlook::Depends, _) => (Tone::Wary, "That depends on the request's body."),
        (Outlook::Allow, Some(_)) => (Tone::Wary, "Yes, but only because refusals are just reported."),
        (Outlook::Allow, None) => (Tone::Good, "Yes."),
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

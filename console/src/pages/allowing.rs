//! Suggests rules that would end recent refusals, adds a suggested rule on request, and shows the result.

use axum::response::{IntoResponse, Redirect, Response};
use lockkeeper_api::problem::Result;
use lockkeeper_config::{ListKind, read_pasted, read_rules, write_rules};
use lockkeeper_control::{
    Addition, Admin, AllowedHost, AllowedHosts, Error, HostVerdict, Outlook, Suggestion, Suggestions,
};
use lockkeeper_policy::{Mode, Rule};
use maud::{Markup, html};

use super::internet::{self, ButtonResults};
use crate::{
    context::{PageContext, SignedInAs},
    draft,
    form::BASE,
    format::{
        Tone, address, code, joined, link, long_table, notice, number, relative, section, sentence,
        shortened, text, untrusted,
    },
};

/// The most rows that a table of suggestions shows at first. The rest are collapsed.
const ROWS_SHOWN: usize = 10;
/// The most rows that a table of suggestions holds. Further hosts can be found among the totals by host.
const MOST_ROWS: usize = 500;

/// Adds one suggested rule to the policy at once, unless the rule needs a preview. Any other edits stay in the form,
/// unsaved.
pub(super) async fn allow(SignedInAs(admin, mut cx): SignedInAs<Admin>) -> Result<Response> {
    let rule = one_rule(cx.form.text("host"))?;
    let (draft, entries) = internet::read(&admin, &cx).await?;
    let mut results = ButtonResults { entries, ..ButtonResults::default() };
    let outcome = cx.control().policies.allow(&admin, &rule).await;
    match cx.form.unless_refused(outcome) {
        None => return internet::page(&admin, &cx, results).await,
        Some(Addition::NeedsPreview) => return preview(admin, cx, &rule, results).await,
        Some(_) if draft.is_ok_and(|draft| draft.changes_nothing()) => {
            return Ok(
                Redirect::to(&address(internet::PATH, [("allowed", &*rule.to_string())])).into_response()
            );
        }
        // The form moves to the new version only if that directly follows the form's base. With another version between
        // the two, the form keeps its base, and all newer versions are merged.
        Some(Addition::Saved { replaced, version }) if cx.form.text(BASE) == replaced.to_string() => {
            if add_to_box(&mut cx, &rule).await? {
                cx.form.set(BASE, [version]);
            }
        }
        Some(_) => {}
    }
    results.has_saved = true;
    results.news = html! {
        (verdict(&admin, &cx, &rule).await?)
        (notice(Tone::Plain, html! { p { "Your other changes are still here, and are not saved yet." } }))
    };
    internet::page(&admin, &cx, results).await
}

/// Adds the rule to the draft and previews the draft. This is for a rule that would do more than allow its host.
async fn preview(admin: Admin, mut cx: PageContext, rule: &Rule, results: ButtonResults) -> Result<Response> {
    if !add_to_box(&mut cx, rule).await? {
        cx.form.refuse(Error::in_field("allow", format!("add {rule} here, and review the change")));
        return internet::page(&admin, &cx, results).await;
    }
    if cx.form.text("egress.mode") == Mode::Off.as_str() {
        cx.form.set("egress.mode", [Mode::Allowlist]);
        cx.form.set("egress.report_only", None::<&str>);
    }
    internet::submit(SignedInAs(admin, cx)).await
}

/// Appends `rule` to the text box of allowed domains. Returns false if the box holds something, such as JSON, that a
/// line cannot be added to.
async fn add_to_box(cx: &mut PageContext, rule: &Rule) -> Result<bool> {
    let line = write_rules(std::slice::from_ref(rule));
    let longer = match cx.form.text("allow").trim_end() {
        "" => line,
        typed => format!("{typed}\n{line}"),
    };
    let rule = rule.clone();
    let read = move |_: &_| {
        let has_rule = read_pasted(&longer, ListKind::Allow).entries.iter().any(|(_, read)| *read == rule);
        has_rule.then_some(longer)
    };
    let Some(longer) = draft::with_parse_permit(cx, read).await? else { return Ok(false) };
    cx.form.set("allow", [longer]);
    Ok(true)
}

fn one_rule(text: &str) -> Result<Rule> {
    let rules = read_rules(text, ListKind::Allow).map_err(|problems| Error::in_field("host", problems))?;
    let [rule] = <[Rule; 1]>::try_from(rules).map_err(|_| Error::in_field("host", "give one rule"))?;
    Ok(rule)
}

/// Renders the verdict on the rule that the "Allow" button has left in the URL, if there is one.
pub(super) async fn verdict_in_address(admin: &Admin, cx: &PageContext) -> Result<Markup> {
    match cx.form.given("allowed") {
        Some(rule) => verdict(admin, cx, &one_rule(rule)?).await,
        None => Ok(Markup::default()),
    }
}

async fn verdict(admin: &Admin, cx: &PageContext, rule: &Rule) -> Result<Markup> {
    let HostVerdict { by_policy, session_refusal } = cx.control().policies.verdict_on(admin, rule).await?;
    let place = code(rule.port.map_or_else(|| rule.host.to_string(), |port| format!("{}:{port}", rule.host)));
    let reason = by_policy.reason.as_deref().map(|reason| untrusted(&sentence(reason)));
    let (tone, words) = match (by_policy.decision, reason, session_refusal) {
        (Outlook::Deny | Outlook::Ask | Outlook::Depends, reason, _) => {
            (Tone::Bad, html! { (place) " is still refused. " (reason.unwrap_or_default()) })
        }
        (Outlook::Allow, _, Some(denial)) => (
            Tone::Wary,
            html! {
                "The policy allows " (place) ", but the session that asked for it is still refused. "
                (untrusted(&sentence(&denial.to_string())))
            },
        ),
        (Outlook::Allow, Some(reason), None) => {
            (Tone::Wary, html! { (place) " passes only because refusals are just reported. " (reason) })
        }
        (Outlook::Allow, None, None) if rule.inspect == Some(false) && by_policy.inspect == Some(true) => {
            (Tone::Wary, html! { (place) " is allowed, and is still inspected." })
        }
        (Outlook::Allow, None, None) => (
            Tone::Good,
            html! {
                "The host is allowed: " (place) "."
                @if rule.inspect == Some(false) { " It is no longer inspected." }
                @if let Some(deciding) = by_policy.rule.filter(|deciding| *deciding != rule.to_string()) {
                    " The rule that decides is " (code(deciding)) "."
                }
            },
        ),
    };
    Ok(notice(tone, html! { p role="status" { (words) } }))
}

/// Renders the sections of the page that suggest rules.
pub(super) async fn suggestions(admin: &Admin, cx: &PageContext) -> Result<Markup> {
    let Suggestions { allow, exempt, is_complete } = cx.control().policies.suggestions(admin).await?;
    let by_people = cx.control().policies.allowed_hosts(admin).await?;
    Ok(html! {
        @if !by_people.items.is_empty() { (section("Allowed by people, for their own sessions", allowed(&by_people))) }
        @if !allow.is_empty() { (section("Recently refused", refused(&allow, is_complete))) }
        @if !exempt.is_empty() { (section("Recently failed because they were inspected", failed(&exempt))) }
    })
}

fn allowed(AllowedHosts { items, complete }: &AllowedHosts) -> Markup {
    let row = |AllowedHost { rule, people, count, last_at }: &AllowedHost| {
        let place = Rule::plain(rule.host.clone(), rule.port).to_string();
        let access = if rule.download_only { "Downloads only" } else { "Everything" };
        [
            link(&address("/audit", [("host", rule.host.base().as_str())]), &place),
            text(access),
            text(number(*count)),
            html! { (relative(*last_at)) span.hint { " by " (untrusted(&shortened(&joined(people), 60))) } },
            html! {
                button name="host" value=(rule) formaction="/internet/allow" aria-label={ "Make a rule for " (place) ": " (access) } {
                    "Make it a rule"
                }
            },
        ]
    };
    html! {
        (long_table(["Host", "Allowed", "Times#", "Last", ""], ROWS_SHOWN, items.iter().take(MOST_ROWS).map(row)))
        @if !complete || items.len() > MOST_ROWS {
            p.doubt { "There are more. " (link("/audit?kind=host_allowed", "See every answer")) "." }
        }
        p.hint { "A rule holds for every session, an agent's too, and takes effect at once." }
    }
}

fn refused(all: &[Suggestion], is_complete: bool) -> Markup {
    let row = |Suggestion { rule, target, refusals, .. }: &Suggestion| {
        [
            link(&address("/audit", [("host", target.host.as_str())]), &rule.to_string()),
            text(number(refusals.count)),
            html! { (relative(refusals.last_at)) span.hint { " by " (untrusted(&shortened(&refusals.actor, 40))) } },
            html! { button name="host" value=(rule) formaction="/internet/allow" aria-label={ "Allow " (rule) } { "Allow" } },
        ]
    };
    html! {
        (long_table(["Host", "Times#", "Last", ""], ROWS_SHOWN, all.iter().take(MOST_ROWS).map(row)))
        @if !is_complete || all.len() > MOST_ROWS {
            p.doubt { "More hosts were refused than are listed here. " (link("/audit/totals?decision=deny", "See the refusals by host")) "." }
        }
        p.hint { "A sandbox chose these names. Allow only those that you know: it takes effect at once." }
    }
}

fn failed(all: &[Suggestion]) -> Markup {
    let row = |Suggestion { rule, code: cause, refusals, .. }: &Suggestion| {
        let host = rule.host.to_string();
        let why = match cause.as_str() {
            "certificate_refused" => "The client did not trust Lockkeeper's certificate",
            "client_certificate_required" => "The host asks for the client's own certificate",
            _ => "Lockkeeper could not set up TLS with the host",
        };
        [
            link(&address("/audit", [("host", host.as_str()), ("code", cause)]), &host),
            text(why),
            text(number(refusals.count)),
            relative(refusals.last_at),
            code(rule),
            html! { button name="host" value=(rule) formaction="/internet/allow" aria-label={ "Do not inspect " (host) } { "Do not inspect" } },
        ]
    };
    html! {
        (long_table(["Host", "Why", "Times#", "Last", "The rule that mends it", ""], ROWS_SHOWN, all.iter().take(MOST_ROWS).map(row)))
        p.hint {
            "It is safer to give the client its session's trust bundle. Behind a name that is not inspected, a sandbox can "
            "reach other sites, and a sandbox can cause these failures on purpose. The rule takes effect at once."
        }
    }
}

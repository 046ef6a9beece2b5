//! Renders the layout around every page: the HTML head, the menu, and the notice of what was just done.

use axum::response::{IntoResponse, Response};
use http::{StatusCode, header::REFRESH};
use lockkeeper_api::{
    extract::invalid,
    problem::{Problem, Result},
};
use lockkeeper_control::{Admin, Auditor, Person};
use maud::{DOCTYPE, Markup, html};
use url::Url;

use crate::{
    assets,
    context::PageContext,
    format::{sentence, untrusted},
};

/// The notices that a URL's `done` parameter can select. A URL cannot put a notice of its own wording on a page.
const NOTICES: &[(&str, &str)] = &[
    ("acknowledged", "The alert is acknowledged."),
    (
        "acknowledged-before",
        "Somebody had acknowledged this alert already. Any note of yours is kept beside theirs.",
    ),
    ("connected", "Your account is connected."),
    ("deleted", "It has been removed."),
    ("disconnected", "Your account is disconnected."),
    ("ended", "The session has ended, and its connections are closed."),
    (
        "falls-back",
        "The connection is removed. That actor's calls now go with the organisation's key. An Off rule stops them.",
    ),
    (
        "goes-on",
        "The connection is removed. That actor's calls now go with no key, which the server may accept. An Off rule stops them.",
    ),
    ("in-force", "Saved, and in force for open connections too."),
    ("revoked", "That access has ended."),
    ("saved", "Saved."),
    ("signed-out", "You are signed out."),
    (
        UNKNOWN_ROLE,
        "Your account is in too many groups for the sign-on service to list them, so you are signed in with no admin's or auditor's role. If you need one, ask the operator to grant it through an app role.",
    ),
];

pub(crate) const UNKNOWN_ROLE: &str = "unknown-role";

type MenuEntries = &'static [(&'static str, &'static str)];

const WATCH: MenuEntries = &[("/", "Overview"), ("/alerts", "Alerts"), ("/audit", "Audit log")];
const EVIDENCE: MenuEntries =
    &[("/packages", "Packages"), ("/evidence", "Verify and export"), ("/report", "Posture report")];
const POLICY: MenuEntries =
    &[("/internet", "Internet access"), ("/tools", "Tool rules"), ("/history", "History")];
const MANAGE: MenuEntries = &[
    ("/sessions", "Sessions"),
    ("/connectors", "Connectors"),
    ("/secrets", "Secrets"),
    ("/webhooks", "Webhooks"),
    ("/keys", "Keys and people"),
];
const OWN: MenuEntries = &[("/approvals", "Approvals"), ("/connections", "Connections")];

/// A page without its layout, which `middleware::finish` adds.
#[derive(Clone)]
pub(crate) struct PageContent {
    pub title: String,
    pub body: Markup,
    pub status: StatusCode,
}

impl PageContent {
    pub fn new(title: &str, body: Markup) -> Self {
        Self { title: title.to_owned(), body, status: StatusCode::OK }
    }
}

impl IntoResponse for PageContent {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

impl From<Problem> for PageContent {
    fn from(problem: Problem) -> Self {
        let title = if problem.status() == StatusCode::NOT_FOUND { "Not found" } else { "That did not work" };
        let body = html! {
            @for line in problem.detail.lines() { p { (untrusted(&sentence(line))) } }
            p { a.button href="/" { "Go to the start" } }
        };
        Self { status: problem.status(), ..Self::new(title, body) }
    }
}

/// Returns the menu page that `path` belongs to.
pub(crate) fn page_above(path: &str) -> Option<&'static str> {
    let pages = [WATCH, EVIDENCE, POLICY, MANAGE, OWN].into_iter().flatten().map(|(page, _)| (*page, *page));
    let others = [("/sign-in", "/sign-in"), ("/sign-out", "/"), ("/oauth", "/")];
    let is_below =
        |start: &str| path.strip_prefix(start).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    pages.chain(others).find(|(start, _)| is_below(start)).map(|(_, page)| page)
}

/// Sends the browser to another site with a `Refresh` header. The Content Security Policy's `form-action` forbids a
/// plain redirect there.
pub(crate) fn leave_for(url: &str) -> Result<Response> {
    let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| invalid("the sign-in address is not a web address"))?;
    let body =
        html! { p { a.button.primary href=(url) { "Continue to " (url.host_str().unwrap_or_default()) } } };
    Ok(([(REFRESH, format!("0; url={url}"))], PageContent::new("Taking you to sign in", body))
        .into_response())
}

pub(crate) fn around(PageContent { title, body, .. }: PageContent, cx: Option<&PageContext>) -> Markup {
    let done = cx.and_then(|cx| NOTICES.iter().find(|(key, _)| *key == cx.form.text("done")));
    let signed_in = cx.and_then(|cx| Some((cx, cx.user.as_ref()?)));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (title) " · Lockkeeper" }
                link rel="icon" href=(assets::ICON.address());
                link rel="stylesheet" href=(assets::STYLE.address());
                script defer src=(assets::SCRIPT.address()) {}
            }
            body.alone[signed_in.is_none()] {
                header {
                    @if signed_in.is_some() { a.skip href="#main" { "Skip to the page" } }
                    a.brand href="/" { img src=(assets::ICON.address()) alt="" width="24" height="24"; "Lockkeeper" }
                    @if let Some((cx, user)) = signed_in {
                        button.menu type="button" popovertarget="menu" { "Menu" }
                        nav #menu popover aria-label="Console" {
                            (menu(cx))
                            div.who {
                                strong { (untrusted(user.author().name())) }
                                span.hint {
                                    @if let Some(role) = user.author().role() { (role) " at " }
                                    (untrusted(&user.org_name))
                                }
                                (cx.form.button("/sign-out", "Sign out"))
                            }
                        }
                    }
                }
                main #main {
                    h1 { (untrusted(&title)) }
                    @if let Some((key, words)) = done { p.notice.(if *key == UNKNOWN_ROLE { "wary" } else { "good" }) role="status" { (words) } }
                    (body)
                }
            }
        }
    }
}

fn menu(cx: &PageContext) -> Markup {
    let is_admin = cx.acting_as::<Admin>().is_some();
    let is_auditor = cx.acting_as::<Auditor>().is_some();
    let groups = [
        (is_auditor, "Watch", WATCH),
        (is_admin, "Policy", POLICY),
        (is_admin, "Manage", MANAGE),
        (is_auditor, "Evidence", EVIDENCE),
        (cx.acting_as::<Person>().is_some(), "Yours", OWN),
    ];
    let here = cx.path().split('/').nth(1);
    html! {
        @for (_, name, entries) in groups.iter().filter(|(is_shown, ..)| *is_shown) {
            p.group { (name) }
            ul { @for (path, words) in *entries {
                li { a href=(path) aria-current=[(path.strip_prefix('/') == here).then_some("page")] { (words) } }
            } }
        }
    }
}

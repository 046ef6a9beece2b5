//! Signs users in to the console and out of it.

use std::time::Duration;

use axum::{
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::{get, post},
};
use http::HeaderMap;
use lockkeeper_api::problem::Result;
use lockkeeper_control::{NewLogin, SIGN_IN_LASTS, SignOn};
use maud::html;

use crate::{
    PageRoutes,
    context::{PageContext, onward},
    format::untrusted,
    layout::{UNKNOWN_ROLE, leave_for},
    origin::ConsoleCookie,
};

/// The parameters that an issuer sends back: RFC 6749, section 4.1.2, and RFC 9207.
const CALLBACK: [&str; 5] = ["code", "state", "iss", "error", "error_description"];

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new()
        .route("/sign-in", get(show).post(sign_in))
        .route("/sign-in/issuer", post(begin_sign_on))
        .route("/sign-in/callback", get(returned).post(finish_sign_on))
        .route("/sign-out", post(sign_out))
}

/// Shows the sign-in page. Mail scanners open links, so opening a sign-in link does not use the link up.
async fn show(mut cx: PageContext) -> Response {
    let Some(link) = cx.form.given("link") else { return choices(&cx) };
    let holder = cx.control().logins.link_holder(link).await;
    let Some(holder) = cx.form.unless_refused(holder) else { return choices(&cx) };
    let fields = html! {
        p {
            "This link signs you in to " strong { (untrusted(&holder.org_name)) }
            " as " strong { (untrusted(holder.author().name())) }
            @if let Some(role) = holder.author().role().filter(|role| role.as_str() != holder.author().name()) {
                ", an " (role)
            }
            ". It works once."
        }
        (cx.form.hidden("link"))
        button.primary autofocus { "Sign in" }
    };
    cx.screen("Welcome", html! { section { (cx.form.post("/sign-in", fields)) } })
}

fn choices(cx: &PageContext) -> Response {
    let form = &cx.form;
    let by_key = html! {
        (form.hidden("page"))
        (form.input("secret.key", "Admin or auditor key", ""))
        button { "Sign in with the key" }
    };
    let body = html! {
        @if cx.control().deps.issuer.is_some() {
            section { (form.post("/sign-in/issuer", html! { (form.hidden("page")) button.primary { "Use single sign-on" } })) }
        } @else {
            p { "To answer an approval or connect an account, ask for a sign-in link in the application where you work." }
        }
        section { (form.post("/sign-in", by_key)) }
        p.hint { "On the server, " code { "lockkeeper console" } " prints a link for an admin, and " code { "lockkeeper console --person ID" } " one for a person." }
    };
    cx.screen("Sign in", body)
}

async fn sign_in(mut cx: PageContext) -> Response {
    let control = cx.control();
    let form = &cx.form;
    let outcome = match form.given("link") {
        Some(link) => control.logins.sign_in_by_link(link).await,
        None => control.logins.sign_in_by_key(form.text("secret.key"), form.text("page")).await,
    };
    cx.form.unless_refused(outcome).map_or_else(|| choices(&cx), |login| enter(&cx, login))
}

async fn begin_sign_on(cx: PageContext) -> Result<Response> {
    let SignOn { url, cookie } = cx.control().logins.begin_sign_on(cx.form.text("page")).await?;
    Ok(([cx.console.origin.set_cookie(ConsoleCookie::SigningOn, &cookie, SignOn::LASTS)], leave_for(&url)?)
        .into_response())
}

async fn returned(cx: PageContext) -> Response {
    let fields = html! {
        @for name in CALLBACK { (cx.form.hidden(name)) }
        button.primary data-press { "Continue" }
    };
    cx.screen("Signing you in", cx.form.post(cx.path(), fields))
}

async fn finish_sign_on(headers: HeaderMap, mut cx: PageContext) -> Response {
    let cookie = cx.console.origin.cookie(&headers, ConsoleCookie::SigningOn).unwrap_or_default();
    let outcome = cx.control().logins.finish_sign_on(cookie, |name| cx.form.text(name)).await;
    cx.form.unless_refused(outcome).map_or_else(|| choices(&cx), |login| enter(&cx, login))
}

fn enter(cx: &PageContext, NewLogin { cookie, mut page, has_unknown_role }: NewLogin) -> Response {
    if has_unknown_role {
        // Any page but the approvals would redirect or refuse a user with no role, who would then miss the notice.
        let own =
            Some(page.as_str()).filter(|page| page.starts_with("/approvals") && !page.contains(['?', '#']));
        page = format!("{}?done={UNKNOWN_ROLE}", own.unwrap_or("/approvals"));
    }
    let cookies = [
        (ConsoleCookie::SignedIn, cookie.as_str(), SIGN_IN_LASTS),
        (ConsoleCookie::SigningOn, "", Duration::ZERO),
    ];
    let cookies = cookies.map(|(which, value, life)| cx.console.origin.set_cookie(which, value, life));
    (AppendHeaders(cookies), Redirect::to(&page)).into_response()
}

async fn sign_out(cx: PageContext) -> Result<Response> {
    if let Some(user) = &cx.user {
        cx.control().logins.sign_out(user).await?;
    }
    let forget = cx.console.origin.set_cookie(ConsoleCookie::SignedIn, "", Duration::ZERO);
    Ok(([forget], onward("/sign-in", "signed-out")).into_response())
}

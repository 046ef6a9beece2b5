//! A connector's settings, as a form.

use lockkeeper_control::{Admin, ConnectorView};
use lockkeeper_policy::{ConnectorKind, Group, Override};
use maud::{Markup, html};
use serde_json::json;

use super::records::kind_in_words;
use crate::{
    console::{
        form::{Form, decode, words},
        show::{code, joined},
        visit::Visit,
    },
    problem::Result,
};

const TEXTS: [&str; 6] = ["kind", "client_id", "tenant", "cloud", "url", "issuer"];

pub(super) fn fill_new(form: &mut Form) {
    form.set("groups", Group::ALL);
    form.set("cloud", ["global"]);
}

pub(super) fn fill(form: &mut Form, ConnectorView { spec, .. }: &ConnectorView) {
    form.fill(&json!(spec), &[&TEXTS[..], &["groups", "overrides"]].concat());
    if let Some(server) = &spec.server {
        form.set("scopes", [joined(server.scopes.iter().flatten())]);
        form.set("actor_headers", [joined(&server.actor_headers)]);
        form.set(
            "plain_headers",
            [String::from_iter(
                server.plain_headers.iter().map(|(name, value)| format!("{name}: {value}\n")),
            )],
        );
    }
}

pub(super) async fn put(admin: &Admin, visit: &Visit, name: &str) -> Result<ConnectorView> {
    let form = &visit.form;
    let mut new = form.object(&[&TEXTS[..], &["secret.client_secret"]].concat());
    let lists = match form.text("kind").parse() {
        Ok(ConnectorKind::Mcp) => vec![
            ("headers", form.headers("secret.headers")?),
            ("plain_headers", form.headers("plain_headers")?),
            ("actor_headers", form.given("actor_headers").map(|text| json!(words(text)))),
            ("scopes", form.given("scopes").map(|text| json!(words(text)))),
            ("overrides", Some(form.all("overrides").collect())),
        ],
        _ => vec![("groups", Some(form.all("groups").collect()))],
    };
    new.extend(lists.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    Ok(visit.control().put_connector(admin, name, decode(new)?).await?)
}

pub(super) fn fields(visit: &Visit, kind: ConnectorKind) -> Markup {
    let (form, providers) = (&visit.form, &visit.control().broker.providers);
    let client = |if_empty| {
        html! {
            div.columns {
                (form.input("client_id", "Client id", if_empty))
                (form.input("secret.client_secret", "Client secret", "Never shown again. Left empty, a saved one stays."))
            }
        }
    };
    if kind == ConnectorKind::Mcp {
        let rare = ["actor_headers", "plain_headers", "client_id", "issuer", "scopes", "overrides"];
        return html! {
            (form.input("url", "Address", "Its streamable HTTP endpoint, such as https://mcp.example.org/mcp"))
            (form.textarea("secret.headers", "Secret headers", "Optional: Name: value, one to a line, for the whole organisation. Left empty, saved ones stay.", 2))
            details open[rare.iter().any(|name| form.given(name).is_some())] {
                summary { "People's own keys, and OAuth" }
                (form.input("actor_headers", "Headers that each person supplies", "Such as X-Api-Key"))
                (form.textarea("plain_headers", "Headers that are no secret", "Name: value, one to a line", 2))
                (client("Left empty, Lockkeeper registers itself."))
                div.columns {
                    (form.input("issuer", "Authorization server", "Left empty, the first that the server names."))
                    (form.input("scopes", "Scopes", "Left empty, those that the server names."))
                }
                fieldset {
                    legend { "Excuse it from rules of OAuth" }
                    div.columns.small { @for excuse in Override::ALL { (form.tick("checkbox", "overrides", excuse.as_str(), excuse.as_str(), "")) } }
                }
            }
        };
    }
    html! {
        p { "Register a web app with the provider, with the redirect address " (code(&providers.redirect_url)) "." }
        (client("Left empty, the operator's app is used."))
        @if kind == ConnectorKind::Microsoft {
            div.columns {
                (form.input("tenant", "Tenant", "Its id or domain. Left empty, any work account."))
                (form.select("cloud", "Cloud", "", &Vec::from_iter(providers.cloud_names().into_iter().map(|name| (name, name)))))
            }
        }
        fieldset {
            legend { "Tools. People are asked only for what these need" }
            div.columns.small { @for group in Group::ALL { (form.tick("checkbox", "groups", group.as_str(), &kind_in_words(group.as_str()), "")) } }
        }
    }
}

//! Makes one attempt at one delivery.

use std::{io::Write, sync::Arc, time::Duration};

use http::{Request, header};
use lockkeeper_dial::{Client, OrgDialer, Retry};
use lockkeeper_policy::{Denial, Event, OrgId, WebhookSpec};
use lockkeeper_state::Org;
use lockkeeper_store::{Result, WebhookRow, random_id};
use tokio::{task::spawn_blocking, time::timeout};

use super::{OtlpExporter, SigningSecret, WebhookDispatcher, queue::body, worker::FINISHED_KEPT};
use crate::now;

pub(super) const ANSWER_WITHIN: Duration = Duration::from_secs(15);

pub(super) struct Endpoint {
    pub takes_records: bool,
    pub way: Sink,
}

pub(super) enum Sink {
    Web(Box<(WebhookSpec, SigningSecret, Client)>),
    Collector(Arc<OtlpExporter>, Client),
    Stdout,
}

impl Endpoint {
    pub fn web(spec: &WebhookSpec, secret: SigningSecret, dialer: &Arc<OrgDialer>) -> Self {
        Self {
            takes_records: spec.takes(Event::Record),
            way: Sink::Web(Box::new((spec.clone(), secret, Client::new(dialer.clone())))),
        }
    }

    /// Sends the body once. The error is in Lockkeeper's own words, and holds nothing from the
    /// endpoint's response but its status.
    pub async fn send(&self, id: &str, body: Vec<u8>) -> std::result::Result<(), String> {
        let (spec, client, request) = match &self.way {
            Sink::Stdout => {
                let printed = spawn_blocking(move || std::io::stdout().write_all(&body)).await;
                return printed.map_err(|error| error.to_string())?.map_err(|error| error.to_string());
            }
            Sink::Collector(collector, client) => (&collector.spec, client, collector.request()),
            Sink::Web(web) => {
                let (spec, secret, client) = &**web;
                let second = now().as_second();
                let request = Request::post(&spec.url)
                    .header(header::CONTENT_TYPE, "application/json")
                    .header("webhook-id", id)
                    .header("webhook-timestamp", second)
                    .header("webhook-signature", secret.sign(id, second, &body));
                (spec, client, request)
            }
        };
        let request = request
            .header(header::USER_AGENT, concat!("lockkeeper/", env!("CARGO_PKG_VERSION")))
            .body(body.into())
            .map_err(|error| error.to_string())?;
        let (allowed, _) = spec.allow().map_err(explain)?;
        let sent = timeout(ANSWER_WITHIN, client.send(&allowed, request, Retry::Idempotent)).await;
        let mut response =
            sent.map_err(|_| "it did not answer within 15s")?.map_err(|failure| explain(failure.denial))?;
        // The body is read only so that the connection can be reused.
        timeout(Duration::from_secs(1), response.body_mut().whole(16 << 10)).await.ok();
        match response.status() {
            status if status.is_success() => Ok(()),
            status if status.is_redirection() => {
                Err(format!("it answered {}, and no redirect is followed", status.as_u16()))
            }
            status => Err(format!("it answered {}", status.as_u16())),
        }
    }
}

impl WebhookDispatcher {
    /// Refuses a URL whose address the address guard would refuse now. An HTTPS name that does not resolve yet may
    /// still be registered.
    pub async fn check(&self, org: &Org, spec: &WebhookSpec) -> std::result::Result<(), String> {
        let (allowed, tls) = spec.allow().map_err(explain)?;
        match Client::new(org.webhook_dialer.clone()).check(&allowed, tls).await {
            Err(denial) if denial.code() == "dns_failed" && tls => Ok(()),
            Err(denial) if denial.code() == "dns_failed" => Err(ONLY_HTTPS.into()),
            outcome => outcome.map_err(explain),
        }
    }

    /// Sends `webhook.test` at once, with no retry. Returns the reason if the delivery failed.
    pub async fn test(&self, org: &OrgId, webhook: &WebhookRow) -> Result<Option<String>> {
        let Some(endpoint) = self.endpoint(org, &webhook.id)? else {
            return Ok(Some("it has been changed meanwhile".into()));
        };
        const EVENT: &str = "webhook.test";
        let body = body(org, EVENT, &serde_json::json!({"webhook": webhook.name}))?;
        let id: String = random_id("msg_");
        let began = now();
        let failure = endpoint.send(&id, body).await.err();
        let mut change = self.store.change_trail(org).await?;
        change.add_settled_delivery(&id, &webhook.id, EVENT, failure.as_deref(), began).await?;
        change.trim_deliveries(&webhook.id, FINISHED_KEPT).await?;
        change.commit().await?;
        Ok(failure)
    }
}

const ONLY_HTTPS: &str = "a webhook needs https; the operator can allow plain_http on loopback";

fn explain(denial: Denial) -> String {
    match denial {
        Denial::RequestNotAllowed(_) => ONLY_HTTPS.into(),
        Denial::UpstreamFailed(what) => format!("it {what}"),
        _ => format!("{denial} ({})", denial.code()),
    }
}

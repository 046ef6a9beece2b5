//! Delivers signed webhooks: decides which endpoints take which events, and sends the events from a durable queue.

mod otlp;
mod queue;
mod secret;
mod send;
mod stream;
mod worker;

use std::sync::Arc;

use lockkeeper_dial::{Dialer, OrgDialer};
use lockkeeper_policy::{
    Event, OrgId, Severity, WebhookSpec,
    address::{Requester, Use},
};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Keyring, Result, Store, StoreError, WebhookRow};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

pub use self::{
    otlp::OtlpExporter,
    queue::{QueueError, queue_callback},
    secret::SigningSecret,
};

use self::send::{Endpoint, Sink};

/// The ids of the endpoints that belong to no organisation. No webhook's id can be mistaken for them.
const OPERATOR: &str = "operator";
const STDOUT: &str = "stdout";
const COLLECTOR: &str = "otlp";

/// Queues and sends events to organisations' webhooks, the operator's webhook, a collector and standard output.
pub struct WebhookDispatcher {
    store: Arc<Store>,
    keyring: Arc<Keyring>,
    replica: Arc<ReplicaState>,
    /// The template of an approval page's URL, in which `{id}` stands for the call's id.
    approval_url: String,
    operators: Option<(WebhookSpec, SigningSecret, Arc<OrgDialer>)>,
    collector: Option<Arc<OtlpExporter>>,
    prints: bool,
    attempts: Family<[(&'static str, &'static str); 1], Counter>,
}

impl WebhookDispatcher {
    pub fn new(
        store: Arc<Store>,
        keyring: Arc<Keyring>,
        replica: Arc<ReplicaState>,
        approval_url: String,
        registry: &mut Registry,
    ) -> Self {
        let attempts = Family::default();
        registry.register("delivery_attempts", "Attempts at signed deliveries", attempts.clone());
        Self {
            store,
            keyring,
            replica,
            approval_url,
            operators: None,
            collector: None,
            prints: false,
            attempts,
        }
    }

    /// Also sends every organisation's events to the operator's webhook.
    pub fn with_operators_webhook(
        self,
        spec: WebhookSpec,
        secret: SigningSecret,
        dialer: &Arc<Dialer>,
    ) -> Self {
        let requester = Requester::operator(Use::Webhook);
        Self { operators: Some((spec, secret, Arc::new(dialer.for_org(requester)))), ..self }
    }

    /// Also sends every organisation's records to an OpenTelemetry collector.
    pub fn with_collector(self, collector: OtlpExporter) -> Self {
        Self { collector: Some(Arc::new(collector)), ..self }
    }

    pub fn printing_records(self, prints: bool) -> Self {
        Self { prints, ..self }
    }

    /// Lists the endpoints that may take an event of `org`, each with its id.
    pub(crate) fn endpoints(&self, org: &OrgId) -> Vec<(String, WebhookSpec)> {
        let stdout = || WebhookSpec {
            url: String::new(),
            events: [Event::Record].into(),
            min_severity: Severity::High,
        };
        (self
            .replica
            .org(org)
            .iter()
            .flat_map(|org| org.webhooks())
            .map(|row| (row.id.clone(), row.spec.clone())))
        .chain(self.operators.iter().map(|(spec, ..)| (OPERATOR.into(), spec.clone())))
        .chain(self.collector.iter().map(|collector| (COLLECTOR.into(), collector.spec.clone())))
        .chain(self.prints.then(|| (STDOUT.into(), stdout())))
        .collect()
    }

    pub(crate) fn approval_url(&self, call: &str) -> String {
        self.approval_url.replace("{id}", call)
    }

    /// Returns a value that changes whenever the webhook is changed or deleted.
    fn version_of(&self, org: &OrgId, id: &str) -> Option<jiff::Timestamp> {
        self.replica.org(org)?.webhooks().iter().find(|row| row.id == id).map(|row| row.updated_at)
    }

    /// Returns the endpoint with this id, or `None` if it no longer exists.
    fn endpoint(&self, org: &OrgId, id: &str) -> Result<Option<Endpoint>> {
        Ok(match id {
            STDOUT => self.prints.then_some(Endpoint { takes_records: true, way: Sink::Stdout }),
            COLLECTOR => self.collector.as_ref().map(|collector| Endpoint {
                takes_records: true,
                way: Sink::Collector(collector.clone(), collector.client()),
            }),
            OPERATOR => self
                .operators
                .as_ref()
                .map(|(spec, secret, dialer)| Endpoint::web(spec, secret.clone(), dialer)),
            _ => {
                let Some(org) = self.replica.org(org) else { return Ok(None) };
                let Some(row) = org.webhooks().into_iter().find(|row| row.id == id) else {
                    // This webhook may be the one whose row cannot be read. An error keeps its deliveries in the queue.
                    return org
                        .damaged_webhook()
                        .map_or(Ok(None), |damage| Err(StoreError::Damaged(damage.into())));
                };
                let secret = SigningSecret::open(
                    &self.keyring,
                    &row.secret,
                    &org.id,
                    WebhookRow::place(&row.id, &row.spec),
                )?;
                Some(Endpoint::web(&row.spec, secret, &org.webhook_dialer))
            }
        })
    }
}

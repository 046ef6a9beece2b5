//! The operator's settings for every organisation's audit trail.

use std::{collections::BTreeSet, path::PathBuf};

use lockkeeper_policy::{
    Event, HumanDuration, Invalid, Severity, Target, WebhookSpec,
    address::{PrivateHost, Use},
    invalid,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::schema::Described;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    /// How long records are kept for an organisation that has no `trail_retention` of its own.
    #[schemars(with = "Described<HumanDuration>")]
    pub retention: HumanDuration,
    /// Whether every record is also printed to standard output.
    pub stdout: bool,
    pub webhook: Option<OperatorsWebhook>,
    pub otlp: Option<Collector>,
}

impl Default for Audit {
    fn default() -> Self {
        Self { retention: HumanDuration::seconds(400 * 86_400), stdout: false, webhook: None, otlp: None }
    }
}

/// The operator's webhook, which receives every organisation's events.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "WebhookSettings")]
#[schemars(with = "WebhookSettings")]
pub struct OperatorsWebhook {
    pub spec: WebhookSpec,
    pub secret_file: PathBuf,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WebhookSettings {
    url: String,
    secret_file: PathBuf,
    #[schemars(with = "Option<BTreeSet<Described<Event>>>")]
    events: Option<BTreeSet<Event>>,
    #[schemars(with = "Option<Described<Severity>>")]
    min_severity: Option<Severity>,
}

impl TryFrom<WebhookSettings> for OperatorsWebhook {
    type Error = Invalid;

    fn try_from(
        WebhookSettings { url, secret_file, events, min_severity }: WebhookSettings,
    ) -> Result<Self, Invalid> {
        let spec = WebhookSpec::new(&url, events, min_severity)
            .or_else(|why| -> Result<_, Invalid> { invalid!("for its url, {why}") })?;
        if spec.takes(Event::Callback) {
            invalid!(
                "a callback goes only to a webhook that an admin has registered; leave it out of events"
            );
        }
        Ok(Self { spec, secret_file })
    }
}

/// Where a collector usually is. The operator has named it, so it needs no entry in `private_hosts` there.
const COLLECTORS_RANGES: [&str; 7] =
    ["10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7"];
const LOGS_PATH: &str = "/v1/logs";

/// The OpenTelemetry collector that receives every organisation's records.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "CollectorSettings")]
#[schemars(with = "CollectorSettings")]
pub struct Collector {
    /// The whole URL for logs, as an endpoint that takes records.
    pub spec: WebhookSpec,
    target: Target,
    pub headers_file: Option<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CollectorSettings {
    url: String,
    headers_file: Option<PathBuf>,
}

impl TryFrom<CollectorSettings> for Collector {
    type Error = Invalid;

    fn try_from(CollectorSettings { url, headers_file }: CollectorSettings) -> Result<Self, Invalid> {
        let base = url.trim().trim_end_matches('/').trim_end_matches(LOGS_PATH);
        let spec = WebhookSpec::new(&format!("{base}{LOGS_PATH}"), Some([Event::Record].into()), None);
        let Some(spec) = spec.ok().filter(|_| !base.contains('?')) else {
            invalid!(
                "write the URL of OTLP over HTTP, such as https://collector.example.org:4318, with no user name or query"
            );
        };
        let (target, _) = spec.target()?;
        if target.port == 4317 {
            invalid!(
                "port 4317 is for OTLP over gRPC; write the collector's port for HTTP, which is usually 4318"
            );
        }
        Ok(Self { spec, target, headers_file })
    }
}

impl Collector {
    /// The exception to the address guard that lets the records, and nothing else, reach the collector.
    pub(super) fn private_host(&self) -> PrivateHost {
        PrivateHost {
            host: self.target.host.clone().into(),
            ranges: COLLECTORS_RANGES.iter().filter_map(|range| range.parse().ok()).collect(),
            ports: Some(vec![self.target.port]),
            orgs: None,
            uses: vec![Use::Collector],
            plain_http: true,
        }
    }
}

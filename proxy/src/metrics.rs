//! The proxy's metrics. No label holds a host, a session or an organisation.

use std::{fmt, sync::Arc};

use lockkeeper_live::Live;
use lockkeeper_policy::{Decision, Denial, Kind, Record};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric},
    metrics::{MetricType, counter::Counter, family::Family, gauge::ConstGauge},
    registry::Registry,
};

#[derive(Default)]
pub(crate) struct Metrics {
    requests: Family<Outcome, Counter>,
    bytes_up: Counter,
    bytes_down: Counter,
    turned_away: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Outcome {
    kind: &'static str,
    decision: &'static str,
    code: &'static str,
}

impl Metrics {
    pub fn new(registry: &mut Registry, live: Arc<Live>) -> Self {
        let metrics = Self::default();
        registry.register("requests", "Requests and tunnels that have ended", metrics.requests.clone());
        registry.register("uploaded_bytes", "Bytes from sandboxes to origins", metrics.bytes_up.clone());
        registry.register("downloaded_bytes", "Bytes from origins to sandboxes", metrics.bytes_down.clone());
        registry.register(
            "turned_away",
            "Requests refused before they had signed in",
            metrics.turned_away.clone(),
        );
        registry.register_collector(Box::new(OpenConnections(live)));
        metrics
    }

    pub fn count(&self, kind: Kind, decision: Decision, code: Option<&'static str>) {
        let outcome =
            Outcome { kind: kind.as_str(), decision: decision.as_str(), code: code.unwrap_or_default() };
        self.requests.get_or_create(&outcome).inc();
    }

    pub fn count_bytes(&self, record: &Record<'_>) {
        self.bytes_up.inc_by(record.bytes_up);
        self.bytes_down.inc_by(record.bytes_down);
    }

    pub fn count_stranger(&self, denial: &Denial) {
        self.turned_away.get_or_create(&[("code", denial.code())]).inc();
    }
}

struct OpenConnections(Arc<Live>);

impl Collector for OpenConnections {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "Connections that sandboxes have open";
        let gauge = encoder.encode_descriptor("open_connections", help, None, MetricType::Gauge)?;
        ConstGauge::new(self.0.open_connections() as i64).encode(gauge)
    }
}

impl fmt::Debug for OpenConnections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OpenConnections")
    }
}

//! Keeps the proxy's metrics and writes its debug log. No label holds a host, a session or an organisation.

use std::{fmt, sync::Arc};

use lockkeeper_policy::{Denial, Record, SessionId};
use lockkeeper_state::ReplicaState;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric},
    metrics::{MetricType, counter::Counter, family::Family, gauge::ConstGauge},
    registry::Registry,
};

#[derive(Default)]
pub(crate) struct ProxyMetrics {
    requests: Family<OutcomeLabels, Counter>,
    bytes_up: Counter,
    bytes_down: Counter,
    turned_away: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct OutcomeLabels {
    kind: &'static str,
    decision: &'static str,
    code: &'static str,
}

impl ProxyMetrics {
    pub fn new(registry: &mut Registry, replica: Arc<ReplicaState>) -> Self {
        let metrics = Self::default();
        registry.register("requests", "Requests and tunnels that have ended", metrics.requests.clone());
        registry.register("uploaded_bytes", "Bytes from sandboxes to origins", metrics.bytes_up.clone());
        registry.register("downloaded_bytes", "Bytes from origins to sandboxes", metrics.bytes_down.clone());
        registry.register(
            "turned_away",
            "Requests refused before they had signed in",
            metrics.turned_away.clone(),
        );
        registry.register_collector(Box::new(Gauges(replica)));
        metrics
    }

    /// Counts a request or tunnel that has ended. `code` is the code in its record.
    pub fn count(&self, record: &Record<'_>, code: Option<&'static str>) {
        let kind = record.kind.as_str();
        let decision = record.decision.as_str();
        tracing::debug!(
            session = record.session.map(SessionId::as_str),
            host = record.host,
            port = record.port,
            decision,
            code,
            reason = record.reason,
            "{kind}"
        );
        self.requests.get_or_create(&OutcomeLabels { kind, decision, code: code.unwrap_or_default() }).inc();
        self.bytes_up.inc_by(record.bytes_up);
        self.bytes_down.inc_by(record.bytes_down);
    }

    pub fn count_unauthenticated(&self, denial: &Denial) {
        tracing::debug!(code = denial.code(), "turned away before signing in");
        self.turned_away.get_or_create(&[("code", denial.code())]).inc();
    }
}

struct Gauges(Arc<ReplicaState>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, help, value) in [
            ("open_connections", "Connections that sandboxes have open", self.0.capacity.open_connections()),
            ("sessions_in_memory", "Sessions that this replica holds", self.0.sessions_in_memory()),
            (
                "connection_capacity",
                "How many the descriptor limit allows",
                self.0.capacity.connection_capacity(),
            ),
            (
                "buffered_bytes",
                "Bytes set aside for requests on their way",
                self.0.capacity.buffered_bytes() as usize,
            ),
            ("has_lease", "Whether the database is in reach", self.0.membership.has_lease().into()),
        ] {
            ConstGauge::new(value as i64).encode(encoder.encode_descriptor(
                name,
                help,
                None,
                MetricType::Gauge,
            )?)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}

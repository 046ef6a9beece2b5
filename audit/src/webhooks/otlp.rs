//! Turns records into OpenTelemetry logs, for a collector that takes OTLP over HTTP.
//!
//! The field numbers are those of `logs_service.proto`, `logs.proto` and `common.proto` in opentelemetry-proto.

mod protobuf;

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue, Request, header::CONTENT_TYPE, request};
use jiff::Timestamp;
use lockkeeper_dial::{Client, Dialer, OrgDialer};
use lockkeeper_policy::{
    Invalid, TraceParent, WebhookSpec,
    address::{Requester, Use},
    invalid,
};
use lockkeeper_store::Result;
use serde_json::{Map, Value, value::RawValue};

use self::protobuf::Message;

/// The fields of a record that OpenTelemetry's semantic conventions have a name for. Any other is `lockkeeper.FIELD`.
const STANDARD_NAMES: [(&str, &str); 10] = [
    ("actor.id", "user.id"),
    ("address", "network.peer.address"),
    ("code", "error.type"),
    ("host", "server.address"),
    ("method", "http.request.method"),
    ("path", "url.path"),
    ("port", "server.port"),
    ("session", "session.id"),
    ("source", "client.address"),
    ("status", "http.response.status_code"),
];
const INFO: (u64, &str) = (9, "INFO");
const WARN: (u64, &str) = (13, "WARN");

/// Where logs go, and with which headers.
pub struct OtlpExporter {
    pub(super) spec: WebhookSpec,
    headers: HeaderMap,
    dialer: Arc<OrgDialer>,
}

impl OtlpExporter {
    /// `headers` has a `Name: value` or a `Name=value` on each line. No message quotes it, since it holds a key.
    pub fn new(spec: WebhookSpec, headers: &str, dialer: &Arc<Dialer>) -> std::result::Result<Self, Invalid> {
        let mut map = HeaderMap::new();
        let lines = (1..).zip(headers.trim_start_matches('\u{feff}').lines().map(str::trim));
        for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
            let read = |(name, value): (&str, &str)| {
                name.trim().parse::<HeaderName>().ok().zip(value.trim().parse::<HeaderValue>().ok())
            };
            let Some((name, mut value)) = line.split_once([':', '=']).and_then(read) else {
                invalid!("line {number} is not a header; write one such as `Authorization: Bearer KEY`");
            };
            value.set_sensitive(true);
            map.append(name, value);
        }
        map.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        Ok(Self { spec, headers: map, dialer: Arc::new(dialer.for_org(Requester::operator(Use::Collector))) })
    }

    pub(super) fn client(&self) -> Client {
        Client::new(self.dialer.clone())
    }

    pub(super) fn request(&self) -> request::Builder {
        self.headers
            .iter()
            .fold(Request::post(&self.spec.url), |request, (name, value)| request.header(name, value))
    }
}

/// Returns an `ExportLogsServiceRequest` with one log for each record.
pub(super) fn encode(records: impl Iterator<Item = Box<RawValue>>) -> Result<Vec<u8>> {
    let version = env!("CARGO_PKG_VERSION");
    let mut scope_logs =
        Message::default().bytes(1, Message::default().bytes(1, "lockkeeper").bytes(2, version));
    for record in records {
        scope_logs = scope_logs.bytes(2, log(&serde_json::from_str(record.get())?));
    }
    let resource = Message::default()
        .bytes(1, attribute("service.name", &"lockkeeper".into()))
        .bytes(1, attribute("service.version", &version.into()));
    Ok(Message::default().bytes(1, Message::default().bytes(1, resource).bytes(2, scope_logs)).into())
}

fn log(record: &Map<String, Value>) -> Message {
    let text = |field| record.get(field).and_then(Value::as_str).unwrap_or_default();
    let nanoseconds = |time: Timestamp| time.as_nanosecond().try_into().unwrap_or(0);
    let is_notable = text("decision") == "deny" || text("kind") == "alert_raised" || !text("code").is_empty();
    let (severity, severity_name) = if is_notable { WARN } else { INFO };
    let words = ["kind", "tool", "method", "host", "path", "code"].map(text);
    let summary = Vec::from_iter(words.into_iter().filter(|word| !word.is_empty())).join(" ");
    let mut log = Message::default()
        .fixed64(1, text("time").parse().map_or(0, nanoseconds))
        .number(2, severity)
        .bytes(3, severity_name)
        .bytes(5, any_value(&summary.into()))
        .fixed64(11, nanoseconds(crate::now()))
        .bytes(12, format!("lockkeeper.{}", text("kind")));
    if let Some(TraceParent { trace, span, flags }) = TraceParent::read(text("traceparent")) {
        log = log.fixed32(8, flags.into()).bytes(9, trace.to_be_bytes()).bytes(10, span.to_be_bytes());
    }
    // A record may be delivered twice. Its id is unique within its organisation.
    let id = record
        .get("id")
        .map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned))
        .unwrap_or_default();
    log = log.bytes(6, attribute("log.record.uid", &format!("{}/{id}", text("org")).into()));
    record
        .iter()
        .filter(|(field, _)| *field != "time")
        .fold(log, |log, (field, value)| add_attributes(log, field, value))
}

/// Adds a field, or each field within it under a dotted name, since few back ends can search a nested attribute.
fn add_attributes(log: Message, field: &str, value: &Value) -> Message {
    match value {
        Value::Null => log,
        Value::Object(inner) => {
            inner.iter().fold(log, |log, (key, value)| add_attributes(log, &format!("{field}.{key}"), value))
        }
        _ => {
            let standard = STANDARD_NAMES.iter().find(|(own, _)| *own == field);
            let name = standard.map_or_else(|| format!("lockkeeper.{field}"), |(_, name)| (*name).into());
            log.bytes(6, attribute(&name, value))
        }
    }
}

fn attribute(name: &str, value: &Value) -> Message {
    Message::default().bytes(1, name).bytes(2, any_value(value))
}

fn any_value(value: &Value) -> Message {
    let any = Message::default();
    match value {
        Value::Null => any,
        Value::String(text) => any.bytes(1, text),
        Value::Bool(holds) => any.number(2, (*holds).into()),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => any.number(3, whole.cast_unsigned()),
            None => any.fixed64(4, number.as_f64().unwrap_or_default().to_bits()),
        },
        Value::Array(items) => {
            any.bytes(5, items.iter().fold(Message::default(), |list, item| list.bytes(1, any_value(item))))
        }
        Value::Object(fields) => any.bytes(
            6,
            fields
                .iter()
                .fold(Message::default(), |list, (name, value)| list.bytes(1, attribute(name, value))),
        ),
    }
}

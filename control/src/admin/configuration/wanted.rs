//! Reads a configuration, and finds the mistakes in it that need no look at the organisation.

use std::collections::{BTreeMap, BTreeSet};

use lockkeeper_broker::ToolReviews;
use lockkeeper_config::{Diagnostic, Document, read_policy_value};
use lockkeeper_policy::{ConnectorKind, Effect, Event, Policy, Severity, check_text};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{Configuration, Mistakes, within};
use crate::{Error, NewConnector, NewList, NewSecret, RequestInput, Result};

/// The most reviews of one server.
const MOST_REVIEWS: usize = 4000;
/// The most items in a section, which is more than an organisation can have of anything.
const MOST_ITEMS: usize = 2000;

/// A configuration that has been read without mistakes.
pub struct Wanted {
    pub(super) policy: Option<Policy>,
    pub(super) lists: BTreeMap<String, NewList>,
    pub(super) secrets: BTreeMap<String, NewSecret>,
    pub(super) connectors: BTreeMap<String, WantedConnector>,
    pub(super) webhooks: BTreeMap<String, WantedWebhook>,
    pub(super) warnings: Vec<Diagnostic>,
}

pub(super) struct WantedConnector {
    pub settings: NewConnector,
    /// The headers whose stored values are to stay.
    pub stored_headers: BTreeSet<String>,
    pub has_stored_client_secret: bool,
    pub reviews: BTreeMap<String, ToolReviews>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WantedWebhook {
    /// Public, and https.
    pub url: Option<String>,
    /// `alert` and `approval` if omitted.
    pub events: Option<BTreeSet<Event>>,
    /// Alerts below this are not sent. `high` if omitted.
    pub min_severity: Option<Severity>,
}

impl RequestInput for WantedWebhook {}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WrittenReview {
    /// Of the tool's definition, as `lockkeeper connector tools` prints it.
    pub digest: String,
    pub effect: Effect,
}

impl Wanted {
    pub fn read(document: &Document) -> Result<Self> {
        let Configuration { policy, lists, secrets, connectors, webhooks } = document.decode()?;
        if policy.is_none() && [&lists, &secrets, &connectors, &webhooks].into_iter().all(Map::is_empty) {
            let advice = "this names nothing; write policy, lists, secrets, connectors or webhooks";
            return Err(Error::Invalid(Diagnostic::new(advice).into()));
        }
        let mut reader = Reader::default();
        let policy = policy.map(read_policy_value).transpose().map_err(Error::from);
        let policy = reader.mistakes.of("policy", policy)?.flatten().map(|read| {
            reader.warn("policy", read.warnings);
            read.policy
        });
        let lists = reader.section("lists", lists, Reader::list)?;
        let secrets = reader.section("secrets", secrets, Reader::item)?;
        let connectors = reader.section("connectors", connectors, Reader::connector)?;
        let webhooks = reader.section("webhooks", webhooks, Reader::item)?;
        reader.mistakes.finish()?;
        Ok(Self { policy, lists, secrets, connectors, webhooks, warnings: reader.warnings })
    }
}

#[derive(Default)]
struct Reader {
    mistakes: Mistakes,
    warnings: Vec<Diagnostic>,
}

impl Reader {
    fn warn(&mut self, item: &str, warnings: Vec<Diagnostic>) {
        self.warnings.extend(warnings.into_iter().map(|warning| within(item, warning)));
    }

    fn section<T>(
        &mut self,
        section: &str,
        written: Map<String, Value>,
        read: fn(&mut Self, &str, Value) -> Result<T>,
    ) -> Result<BTreeMap<String, T>> {
        if written.len() > MOST_ITEMS {
            return Err(Error::in_field(section, "this names more than an organisation can have"));
        }
        let mut items = BTreeMap::new();
        for (name, fields) in written {
            let item = format!("{section}.{name}");
            let outcome = read(self, &item, fields);
            items.extend(self.mistakes.of(&item, outcome)?.map(|value| (name, value)));
        }
        Ok(items)
    }

    /// Reads an item as its own route would. A field that is marked as stored counts as omitted.
    fn item<T: RequestInput>(&mut self, item: &str, fields: Value) -> Result<T> {
        // serde's own message would quote the value, which may be a misplaced key.
        let Value::Object(mut fields) = fields else {
            return Err(Error::in_field("name", "write its fields below its name, each as `key: value`"));
        };
        let marker = Configuration::stored();
        fields.retain(|field, value| {
            !(Configuration::CONFIDENTIAL.contains(&field.as_str()) || field == "url") || *value != marker
        });
        let mut document = Document::from(Value::Object(fields));
        let warnings = document.normalise_rules(T::rules_in(document.value()))?;
        self.warn(item, warnings);
        Ok(document.decode()?)
    }

    fn list(&mut self, item: &str, fields: Value) -> Result<NewList> {
        if !fields.is_array() && !fields.is_object() {
            return Err(Error::in_field("name", "write its rules as [RULE, …], or [] for none"));
        }
        self.item(item, if fields.is_array() { json!({"rules": fields}) } else { fields })
    }

    fn connector(&mut self, item: &str, mut fields: Value) -> Result<WantedConnector> {
        let has_stored_client_secret = fields.get("client_secret") == Some(&Configuration::stored());
        let mut reviews = None;
        let mut stored_headers = BTreeSet::new();
        if let Some(fields) = fields.as_object_mut() {
            reviews = fields.shift_remove("reviews").filter(|reviews| !reviews.is_null());
            stored_headers = take_stored_headers(fields)?;
        }
        let settings: NewConnector = self.item(item, fields)?;
        if reviews.is_some() && settings.kind != ConnectorKind::Mcp {
            return Err(Error::in_field("reviews", "only an MCP server's tools are reviewed"));
        }
        let reviews = reviews.map(read_reviews).transpose()?.unwrap_or_default();
        Ok(WantedConnector { settings, stored_headers, has_stored_client_secret, reviews })
    }
}

impl Configuration {
    /// Returns what stands in a document for a value that is stored and not shown.
    pub fn stored() -> Value {
        json!({"stored": true})
    }

    /// The fields of secrets and connectors whose values are never read back. A connector's `headers` are so too.
    pub const CONFIDENTIAL: [&str; 5] =
        ["client_secret", "private_key", "secret_access_key", "service_account", "value"];
}

/// Takes `headers` out of a connector's fields if they are marked as stored, and returns their names.
fn take_stored_headers(fields: &mut Map<String, Value>) -> Result<BTreeSet<String>> {
    let Some(Value::Object(headers)) = fields.get("headers") else { return Ok(BTreeSet::new()) };
    let marked = headers.iter().filter(|(_, value)| **value == Configuration::stored());
    let names = BTreeSet::from_iter(marked.map(|(name, _)| name.trim().to_ascii_lowercase()));
    if names.is_empty() {
        return Ok(names);
    } else if names.len() < headers.len() {
        return Err(Error::in_field(
            "headers",
            "the headers are stored together; give the values of all, or of none",
        ));
    }
    fields.shift_remove("headers");
    Ok(names)
}

fn read_reviews(written: Value) -> Result<BTreeMap<String, ToolReviews>> {
    let Value::Object(written) = written else {
        return Err(Error::in_field("reviews", "write each tool's name, with {digest: …, effect: …}"));
    };
    let mut mistakes = Mistakes::default();
    let mut reviews = BTreeMap::new();
    for (tool, written) in written {
        let outcome = read_tool_reviews(&tool, written);
        reviews.extend(mistakes.of(&format!("reviews.{tool}"), outcome)?.map(|read| (tool, read)));
    }
    mistakes.finish()?;
    if reviews.values().map(|of_tool| of_tool.len().max(1)).sum::<usize>() > MOST_REVIEWS {
        return Err(Error::in_field("reviews", format!("a server has at most {MOST_REVIEWS} reviews")));
    }
    Ok(reviews)
}

fn read_tool_reviews(tool: &str, written: Value) -> Result<ToolReviews> {
    check_text(tool, 128).map_err(|why| Error::in_field("name", why))?;
    let written = if let Value::Array(several) = written { several } else { vec![written] };
    let mut reviews = ToolReviews::new();
    for review in written {
        let WrittenReview { digest, effect } = Document::from(review).decode()?;
        let digest = digest.trim().to_ascii_lowercase();
        if digest.len() != 64 || !digest.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::in_field("digest", "write all 64 digits of the definition's digest"));
        } else if reviews.insert(digest, effect).is_some() {
            return Err(Error::in_field("digest", "this tool has the same digest twice"));
        }
    }
    Ok(reviews)
}

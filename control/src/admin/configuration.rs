//! Makes an organisation match a document that holds its whole configuration, and writes such a document.

mod apply;
mod connectors;
mod export;
mod schema;
mod wanted;

use std::sync::Arc;

use lockkeeper_config::{Diagnostic, Diagnostics};
use lockkeeper_policy::Difference;
use lockkeeper_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

pub use self::{schema::configuration_schema, wanted::Wanted};
use crate::{
    Changes, ConnectorAdmin, Error, ListAdmin, PolicyAdmin, Replay, Result, SecretAdmin, WebhookAdmin,
};

/// Each section but the policy has its items by name, each as its own route takes it. `{"stored": true}` stands for a
/// confidential value that stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Configuration {
    /// If omitted, the policy stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub policy: Option<Value>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub lists: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub secrets: Map<String, Value>,
    /// An MCP server's `reviews` give the `digest` and the `effect` of each tool, by its name.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub connectors: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub webhooks: Map<String, Value>,
}

#[derive(Debug, Clone, Copy, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ApplyOptions {
    /// Say what would change, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Delete what the document does not name.
    #[serde(default)]
    pub prune: bool,
}

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Applied {
    pub changes: Vec<ItemChange>,
    /// What the organisation has and the document does not name. Only `prune` deletes it.
    pub unnamed: Vec<String>,
    /// Each has a `field` and a `message`.
    #[schema(value_type = Vec<Object>)]
    pub warnings: Vec<Diagnostic>,
    /// Only from a dry run that changes the policy or a list: what that would do to the last seven days' traffic.
    pub replay: Option<Replay>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ItemChange {
    /// Such as `policy`, `secrets.api` or `connectors.wiki.reviews.search`.
    pub item: String,
    pub action: ItemAction,
    pub differences: Vec<Difference>,
    /// The signing secret of a webhook that is new or has a new URL. It is shown only now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

impl ItemChange {
    /// What a difference has in place of a confidential value.
    pub const HIDDEN: &str = "(not shown)";
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ItemAction {
    Add,
    Change,
    Delete,
}

/// Applies and exports an organisation's whole configuration.
pub struct ConfigurationAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) policies: Arc<PolicyAdmin>,
    pub(crate) lists: Arc<ListAdmin>,
    pub(crate) secrets: Arc<SecretAdmin>,
    pub(crate) connectors: Arc<ConnectorAdmin>,
    pub(crate) webhooks: Arc<WebhookAdmin>,
}

/// The mistakes that have been found in a document so far.
#[derive(Default)]
struct Mistakes(Vec<Diagnostic>);

impl Mistakes {
    /// Notes a failure as a mistake in `item`. A failure that is not the document's fault is returned.
    fn of<T>(&mut self, item: &str, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(Error::Invalid(problems)) => {
                self.0.extend(problems.0.into_iter().map(|problem| within(item, problem)));
            }
            Err(error @ Error::Store(_)) => return Err(error),
            Err(error) => self.0.push(Diagnostic::in_field(item, error)),
        }
        Ok(None)
    }

    fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(Diagnostics(self.0).into()) }
    }
}

/// Turns a problem in an item into a problem in the whole document.
fn within(item: &str, problem: Diagnostic) -> Diagnostic {
    let field = match problem.field.as_deref() {
        None | Some("name") => item.to_owned(),
        Some(field) => format!("{item}.{field}"),
    };
    Diagnostic::in_field(field, problem.message)
}

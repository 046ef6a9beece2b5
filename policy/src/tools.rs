//! The `tools` section of a policy or a restriction.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::text::words;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    pub read_only: bool,
    /// The first match wins.
    pub rules: Vec<ToolRule>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ToolRule {
    /// A tool's name, in which `*` stands for any text.
    #[serde(rename = "match")]
    pub pattern: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<Effect>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recipients: Option<Vec<String>>,
    pub action: Action,
}

words! {
    Effect { Read = "read", Write = "write", Outward = "outward" }
}

words! {
    Action { Allow = "allow", Ask = "ask", Off = "off" }
}

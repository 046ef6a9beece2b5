//! Where a secret may go. Its value is never here.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Fit, Request, Rule, Target};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Binding {
    pub hosts: Vec<Rule>,
    #[serde(flatten)]
    pub placement: Placement,
    /// The variable that holds a placeholder in the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
}

/// Where in a request the secret is put.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Placement {
    /// As the password of Basic authentication.
    Basic {
        header: String,
        username: String,
    },
    /// In place of the `{}` in `format`.
    Header {
        header: String,
        format: String,
    },
    Query {
        query: String,
    },
    /// In place of this text, in whichever header the sandbox has put it, and inside Basic authentication.
    Placeholder {
        placeholder: String,
    },
}

impl Binding {
    /// Whether any request to `target` could carry the secret, so that its replies could hold it.
    pub fn concerns(&self, target: &Target) -> bool {
        self.hosts.iter().any(|rule| rule.allows_target(target))
    }

    pub fn fit(&self, target: &Target, request: &Request) -> Fit {
        let rules = self.hosts.iter().filter(|rule| rule.allows_target(target));
        rules.map(|rule| rule.fit(request)).max().unwrap_or(Fit::No)
    }
}

/// What a sandbox holds in place of the secret called `name`.
pub fn placeholder_for(name: &str) -> String {
    format!("lockkeeper-placeholder-{name}")
}

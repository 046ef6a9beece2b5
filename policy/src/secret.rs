//! Defines where a secret may be sent, and by whom. These types never hold the secret's value.

pub(crate) mod endpoint;
pub(crate) mod spec;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::spec::{Placement, SecretSpec, StaticSpec};
use crate::{Actor, PackageIndex, Request, Rule, RuleMatch, Target, text::words};

/// The text with which a placeholder begins, unless an admin has chosen another placeholder.
pub const PLACEHOLDER_PREFIX: &str = "lockkeeper-placeholder-";

/// All that is known of a secret, apart from its confidential part.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Binding {
    pub hosts: Vec<Rule>,
    #[serde(flatten)]
    pub spec: SecretSpec,
    /// What the sandbox holds in place of the secret. If omitted, `lockkeeper-placeholder-NAME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
    /// The variable that holds a placeholder in the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    /// `refuse` if omitted.
    #[serde(default, skip_serializing_if = "OtherCredentials::is_default")]
    #[schema(required = false)]
    pub other_credentials: OtherCredentials,
    /// The only actors whose sessions may use the secret, such as `person:ana`. If omitted, any actor may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actors: Option<Vec<String>>,
    /// Whether using the secret marks a session private.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub private: bool,
}

words! {
    /// What becomes of a request to a secret's host that carries a credential which is not the session's.
    #[derive(Default)]
    OtherCredentials {
        #[default]
        Refuse = "refuse",
        Allow = "allow",
    }
}

impl OtherCredentials {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Binding {
    pub fn concerns(&self, target: &Target) -> bool {
        hosts_concern(&self.hosts, target)
    }

    pub fn fit(&self, target: &Target, request: &Request) -> RuleMatch {
        hosts_fit(&self.hosts, target, request)
    }

    pub fn is_for(&self, actor: &Actor) -> bool {
        let names_actor = |named: &String| named.split_once(':') == Some((actor.kind.as_str(), &actor.id));
        self.actors.as_ref().is_none_or(|actors| actors.iter().any(names_actor))
    }

    /// Returns what a sandbox holds in place of this secret, which is called `name`.
    pub fn placeholder(&self, name: &str) -> Cow<'_, str> {
        self.placeholder.as_deref().map_or_else(|| placeholder_for(name).into(), Cow::from)
    }

    /// Whether the secret goes only where the sandbox puts its placeholder.
    pub fn goes_anywhere(&self) -> bool {
        matches!(self.spec, SecretSpec::Static(StaticSpec { placement: Placement::Anywhere { .. }, .. }))
    }
}

/// Whether any request to `target` could carry a credential that is bound to `hosts`, so that replies from `target`
/// could hold it. Port 80 counts as the same site as port 443.
pub fn hosts_concern(hosts: &[Rule], target: &Target) -> bool {
    let is_its_port =
        |rule: &Rule| rule.allows_port(target.port) || target.port == 80 && rule.allows_port(443);
    hosts.iter().any(|rule| is_its_port(rule) && rule.host.matches(&target.host))
}

/// Whether a credential that is bound to `hosts` is to be set on `request`.
///
/// A package index chooses the URLs of the proxy's own requests, so those carry only what is bound to that index too.
pub fn hosts_fit(hosts: &[Rule], target: &Target, request: &Request) -> RuleMatch {
    let index = request.own_index();
    let is_bound_to = |index: &PackageIndex| {
        Target::of_parsed(index.url()).is_ok_and(|at| hosts.iter().any(|rule| rule.allows_target(&at)))
    };
    if index.is_some_and(|index| !is_bound_to(index)) {
        return RuleMatch::No;
    }
    let is_for_index = |rule: &Rule| rule.packages.as_ref().is_none_or(|rule| Some(&rule.index) == index);
    let rules = hosts.iter().filter(|rule| rule.allows_target(target) && is_for_index(rule));
    rules.map(|rule| rule.fit(request)).max().unwrap_or(RuleMatch::No)
}

/// Returns the usual placeholder for the secret or connector called `name`.
pub fn placeholder_for(name: &str) -> String {
    format!("{PLACEHOLDER_PREFIX}{name}")
}

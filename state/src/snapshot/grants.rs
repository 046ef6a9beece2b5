//! Finds the secrets and connectors that a session's grants name, and what each of them means for a target.

use std::sync::Arc;

use lockkeeper_policy::{
    Endpoint, OAuthProviderSpec, PLACEHOLDER_PREFIX, Request, Rule, RuleMatch, Target, Traffic,
    hosts_concern, hosts_fit,
};
use lockkeeper_store::{ConnectorRow, SecretRow};

use crate::EffectivePolicy;

impl EffectivePolicy {
    /// The secrets that the session has been granted, in the order of the grants.
    pub fn secrets(&self) -> impl Iterator<Item = &Arc<SecretRow>> {
        self.session.spec.granted_secrets().filter_map(|name| self.org.secrets.get(name))
    }

    /// The granted secrets that are bound to `target`.
    pub fn secrets_for(&self, target: &Target) -> impl Iterator<Item = &Arc<SecretRow>> {
        self.secrets().filter(move |secret| secret.binding.concerns(target))
    }

    /// The granted connectors of the kind `oauth` that are bound to `target`.
    pub fn oauth_connectors_for(&self, target: &Target) -> impl Iterator<Item = &Arc<ConnectorRow>> {
        let bound =
            self.oauth_connectors().filter(move |(_, provider)| hosts_concern(&provider.hosts, target));
        bound.map(|(connector, _)| connector)
    }

    /// Whether `text` is the placeholder of one of the session's secrets or connectors.
    pub fn is_placeholder(&self, text: &[u8]) -> bool {
        let spec = &self.session.spec;
        let mut names = spec.granted_secrets().chain(spec.granted_connectors());
        let is_usual = text
            .strip_prefix(PLACEHOLDER_PREFIX.as_bytes())
            .is_some_and(|name| names.any(|granted| granted.as_bytes() == name));
        is_usual
            || self
                .secrets()
                .any(|secret| secret.binding.placeholder.as_ref().is_some_and(|own| own.as_bytes() == text))
    }

    /// Returns the granted secret whose token endpoint `traffic` is for. The proxy answers such a request itself.
    pub fn sign_in_at(&self, target: &Target, traffic: Traffic<'_>) -> Option<&Arc<SecretRow>> {
        let is_for = |endpoint: &Endpoint| match traffic {
            _ if endpoint.target() != target => false,
            Traffic::Tunnel => true,
            Traffic::Request(request) => {
                request.method() == "POST" && request.path() == endpoint.uri().path()
            }
            Traffic::Unseen | Traffic::Foreign => false,
        };
        self.secrets().find(|secret| secret.binding.spec.sign_in_endpoints().any(is_for))
    }

    /// Whether an allow rule of the organisation's policy allows `request` by its method, or by what it does.
    pub fn names_method_of(&self, target: &Target, request: &Request) -> bool {
        self.org.policy.egress.names_method_of(&self.org.lists, target, request)
    }

    /// Whether the organisation's policy leaves requests to `target` to the person. A restriction can ask too, but must
    /// not widen anything by it.
    pub fn asks_about_requests(&self, target: &Target) -> bool {
        self.org.policy.egress.asks_about_requests(&self.org.lists, target)
    }

    /// Whether `traffic` only reads, with a credential that marks the session private. `after_private_read` leaves such
    /// reads open, or else the first of them would cut itself off.
    pub(super) fn reads_private_data(&self, target: &Target, traffic: Traffic<'_>) -> bool {
        let is_usable = |secret: &&Arc<SecretRow>| {
            secret.binding.private
                && secret.value.is_some()
                && secret.binding.is_for(&self.session.spec.actor)
        };
        let of_secrets = self.secrets().filter(is_usable).map(|secret| secret.binding.hosts.as_slice());
        let of_connectors = self.oauth_connectors().map(|(_, provider)| provider.hosts.as_slice());
        let covers = |hosts: &[Rule]| match traffic {
            Traffic::Tunnel => hosts_concern(hosts, target),
            Traffic::Request(request) => {
                let is_read =
                    request.is_read() || request.is_graphql_query() && self.names_method_of(target, request);
                is_read && hosts_fit(hosts, target, request) == RuleMatch::Yes
            }
            Traffic::Unseen | Traffic::Foreign => false,
        };
        // No credential is set on port 80.
        target.port != 80 && of_secrets.chain(of_connectors).any(covers)
    }

    fn oauth_connectors(&self) -> impl Iterator<Item = (&Arc<ConnectorRow>, &OAuthProviderSpec)> {
        let granted = self.session.spec.granted_connectors().filter_map(|name| self.org.connectors.get(name));
        granted.filter_map(|connector| Some((connector, connector.spec.oauth.as_ref()?)))
    }
}

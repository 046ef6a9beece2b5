//! Chooses the credentials that a request is to carry, and waits for those that must first be obtained.

use std::sync::Arc;

use http::request;
use lockkeeper_credentials::{BoxFuture, Credential, PrivateSource, aws::SigningRequest};
use lockkeeper_policy::{Denial, Request, RuleMatch, SecretSpec, hosts_fit};
use lockkeeper_state::SecretRow;

use crate::{
    ProxyCredentials,
    flow::{BoundConnector, Flow, not_for_actor},
    http::sign::Signing,
};

const ONLY_READS: Denial = Denial::RequestNotAllowed(
    "with a person's token only reads pass; an administrator can write a rule that names this method and path, or one that asks",
);

const REVOKES_TOKEN: Denial = Denial::RequestNotAllowed(
    "this would revoke a token that other sessions use too; Lockkeeper revokes it by itself",
);

#[derive(Default)]
pub(super) struct Chosen {
    /// The credentials to set on the request. No two share a place.
    pub to_set: Vec<Arc<Credential>>,
    /// All the credentials that the host may know, including those for its other paths.
    pub at_host: Vec<Arc<Credential>>,
    /// The names of those in `to_set` that mark the session private.
    pub private: Vec<(String, PrivateSource)>,
    pub signing: Option<Box<Signing>>,
    pub connector: Option<String>,
}

/// If two credentials share a place, secrets come before connectors, and otherwise the earlier grant wins.
pub(super) async fn credentials(
    sources: &ProxyCredentials,
    flow: &Flow,
    request: &Request,
    tls: bool,
    head: &request::Parts,
) -> Result<Chosen, Denial> {
    let fits = |hosts| match hosts_fit(hosts, &flow.target, request) {
        _ if !tls => Ok(false),
        RuleMatch::Ambiguous => Err(Denial::AMBIGUOUS),
        fit => Ok(fit == RuleMatch::Yes),
    };
    let mut chosen = Chosen::default();
    for secret in &flow.secrets.secrets {
        let spec = &secret.binding.spec;
        let is_for_request = fits(&secret.binding.hosts)?;
        if is_for_request
            && secret.binding.actors.is_some()
            && !secret.binding.is_for(&flow.session.spec().actor)
        {
            return Err(not_for_actor(secret));
        } else if !is_for_request && secret.value.is_none() {
            continue;
        }
        let is_overruled = || !matches!(spec, SecretSpec::Static(_)) && chosen.has_authorization();
        let is_wanted = is_for_request && !is_overruled();
        let to_sign = match spec {
            SecretSpec::GithubApp(_) if is_wanted && revokes_github_token(request) => {
                return Err(REVOKES_TOKEN);
            }
            SecretSpec::Aws(aws) if is_wanted => Some(SigningRequest::read(&secret.name, aws, head)?),
            _ => None,
        };
        // A source's value is needed to search the reply. A token that was never minted cannot be in the reply.
        let credential = if is_wanted || spec.value_from().is_some() {
            match sources.secrets.ready(&flow.session, secret)? {
                Some(credential) => Some(credential),
                None => Some(unless_cut(flow, sources.secrets.obtain(&flow.session, secret)).await?),
            }
        } else {
            sources.secrets.held(&flow.session, secret)?
        };
        if let Some(credential) = credential {
            chosen.add_secret(flow, secret, credential, is_wanted, to_sign);
        }
    }
    for connector in &flow.secrets.connectors {
        let hosts = connector.row.spec.oauth.as_ref().map_or(&[][..], |provider| &provider.hosts);
        let is_wanted = fits(hosts)? && !chosen.has_authorization();
        let is_named = || {
            hosts.iter().any(|rule| rule.allows_target(&flow.target) && rule.names_method_of(request))
                || flow.session.effective_policy().names_method_of(&flow.target, request)
        };
        let is_left_to_person = || {
            (request.is_approved() || flow.is_held())
                && flow.session.effective_policy().asks_about_requests(&flow.target)
        };
        if is_wanted && !request.is_read() && !is_named() && !is_left_to_person() {
            return Err(ONLY_READS);
        }
        let Some(connections) = &sources.connections else { continue };
        let credential = if is_wanted {
            Some(unless_cut(flow, connections.credential(&flow.session, &connector.row)).await?)
        } else {
            unless_cut(flow, connections.held(&flow.session, &connector.row)).await?
        };
        if let Some(credential) = credential {
            chosen.add_connector(flow, connector, credential, is_wanted);
        }
    }
    Ok(chosen)
}

fn revokes_github_token(request: &Request) -> bool {
    let is_revocation = |path: &str| {
        path.to_ascii_lowercase().trim_start_matches("/api/v3").starts_with("/installation/token")
    };
    !request.is_read() && request.may_have_path(is_revocation)
}

impl Chosen {
    fn has_authorization(&self) -> bool {
        self.to_set.iter().any(|credential| credential.goes_in_authorization())
    }

    fn add_secret(
        &mut self,
        flow: &Flow,
        secret: &SecretRow,
        credential: Arc<Credential>,
        is_wanted: bool,
        to_sign: Option<SigningRequest>,
    ) {
        if secret.binding.spec.is_renewed() {
            flow.secrets.note_at_start(&credential);
        }
        if is_wanted && !self.to_set.iter().any(|earlier| earlier.shares_place_with(&credential)) {
            if secret.binding.private {
                self.private.push((secret.name.clone(), PrivateSource::Secret(secret.name.clone())));
            }
            if let Some(request) = to_sign {
                self.signing = Some(Box::new(Signing { request, credential: credential.clone() }));
            }
            self.to_set.push(credential.clone());
        }
        self.at_host.push(credential);
    }

    fn add_connector(
        &mut self,
        flow: &Flow,
        connector: &BoundConnector,
        credential: Arc<Credential>,
        is_wanted: bool,
    ) {
        flow.secrets.note_at_start(&credential);
        if is_wanted {
            let name = &connector.row.name;
            self.private.push((credential.name().to_owned(), PrivateSource::Connector(name.clone())));
            self.connector = Some(name.clone());
            self.to_set.push(credential.clone());
        }
        self.at_host.push(credential);
    }
}

async fn unless_cut<T>(flow: &Flow, obtain: BoxFuture<'_, Result<T, Denial>>) -> Result<T, Denial> {
    tokio::select! {
        biased;
        denial = flow.until_cut() => Err(denial),
        obtained = obtain => obtained,
    }
}

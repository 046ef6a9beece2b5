//! Builds the parts of administration, and gives each one only what it needs.

use std::sync::Arc;

use lockkeeper_audit::{Trail, TrailSigner, WebhookDispatcher};
use lockkeeper_broker::Broker;
use lockkeeper_config::NamedLists;
use lockkeeper_credentials::SecretCache;
use lockkeeper_policy::{Endpoint, HumanDuration};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Keyring, Store, TokenHash};

use crate::{
    ApiKeys, AuditQueries, Authenticator, Changes, ConfigurationAdmin, ConnectionAdmin, ConnectorAdmin,
    ConsoleLogins, Issuer, Jobs, KeyRotation, ListAdmin, Orgs, People, PolicyAdmin, Reporter, ReviewAdmin,
    SandboxSetup, SecretAdmin, Sessions, Submissions, WebhookAdmin,
};

/// The dependencies that [`Control`] is built from.
pub struct ControlDeps {
    pub store: Arc<Store>,
    pub keyring: Arc<Keyring>,
    pub replica: Arc<ReplicaState>,
    pub trail: Arc<Trail>,
    pub signer: Arc<TrailSigner>,
    pub dispatcher: Arc<WebhookDispatcher>,
    pub broker: Arc<Broker>,
    pub secret_cache: Arc<SecretCache>,
    /// Where a service account's tokens are minted.
    pub google_token_url: Endpoint,
    /// How long a trail is kept, unless its organisation has a retention of its own.
    pub retention: HumanDuration,
    pub operator_key: TokenHash,
    /// The OpenID Connect issuer, if the operator has configured single sign-on.
    pub issuer: Option<Arc<Issuer>>,
    pub sandbox: Arc<SandboxSetup>,
    /// The operator's named lists.
    pub shared_lists: Arc<NamedLists>,
}

/// The parts of administration, for the API and the console to call. No part holds the `Control`.
pub struct Control {
    pub authenticator: Arc<Authenticator>,
    pub keys: Arc<ApiKeys>,
    pub logins: Arc<ConsoleLogins>,
    pub people: Arc<People>,
    pub submissions: Arc<Submissions>,
    pub orgs: Arc<Orgs>,
    pub key_rotation: Arc<KeyRotation>,
    pub sessions: Arc<Sessions>,
    pub lists: Arc<ListAdmin>,
    pub policies: Arc<PolicyAdmin>,
    pub secrets: Arc<SecretAdmin>,
    pub connectors: Arc<ConnectorAdmin>,
    pub connections: Arc<ConnectionAdmin>,
    pub reviews: Arc<ReviewAdmin>,
    pub webhooks: Arc<WebhookAdmin>,
    pub configuration: Arc<ConfigurationAdmin>,
    pub audit: Arc<AuditQueries>,
    pub reporter: Arc<Reporter>,
    pub jobs: Arc<Jobs>,
    /// The other crates' parts, for the routes and jobs that use them directly.
    pub deps: ControlDeps,
}

impl Control {
    pub fn new(deps: ControlDeps) -> Arc<Self> {
        let ControlDeps {
            store,
            keyring,
            replica,
            trail,
            signer,
            dispatcher,
            broker,
            secret_cache,
            google_token_url,
            retention,
            operator_key,
            issuer,
            sandbox,
            shared_lists,
        } = &deps;
        let changes =
            Arc::new(Changes { store: store.clone(), replica: replica.clone(), trail: trail.clone() });
        let authenticator = Arc::new(Authenticator {
            store: store.clone(),
            replica: replica.clone(),
            operator_key: *operator_key,
            issuer: issuer.clone(),
        });
        let keys = Arc::new(ApiKeys { store: store.clone(), trail: trail.clone(), changes: changes.clone() });
        let logins = Arc::new(ConsoleLogins {
            store: store.clone(),
            keyring: keyring.clone(),
            broker: broker.clone(),
            issuer: issuer.clone(),
            changes: changes.clone(),
            authenticator: authenticator.clone(),
        });
        let people = Arc::new(People {
            store: store.clone(),
            broker: broker.clone(),
            issuer: issuer.clone(),
            changes: changes.clone(),
        });
        let submissions = Arc::new(Submissions { store: store.clone(), keyring: keyring.clone() });
        let orgs = Arc::new(Orgs {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            changes: changes.clone(),
        });
        let key_rotation = Arc::new(KeyRotation {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
        });
        let sessions = Arc::new(Sessions {
            store: store.clone(),
            replica: replica.clone(),
            broker: broker.clone(),
            sandbox: sandbox.clone(),
            changes: changes.clone(),
        });
        let lists = Arc::new(ListAdmin {
            store: store.clone(),
            shared_lists: shared_lists.clone(),
            changes: changes.clone(),
        });
        let policies = Arc::new(PolicyAdmin {
            store: store.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            broker: broker.clone(),
            changes: changes.clone(),
            lists: lists.clone(),
        });
        let secrets = Arc::new(SecretAdmin {
            cache: secret_cache.clone(),
            google_token_url: google_token_url.clone(),
            store: store.clone(),
            keyring: keyring.clone(),
            changes: changes.clone(),
        });
        let connectors = Arc::new(ConnectorAdmin {
            store: store.clone(),
            keyring: keyring.clone(),
            broker: broker.clone(),
            changes: changes.clone(),
        });
        let connections = Arc::new(ConnectionAdmin {
            store: store.clone(),
            keyring: keyring.clone(),
            replica: replica.clone(),
            broker: broker.clone(),
            changes: changes.clone(),
            connectors: connectors.clone(),
        });
        let reviews =
            Arc::new(ReviewAdmin { store: store.clone(), broker: broker.clone(), changes: changes.clone() });
        let webhooks = Arc::new(WebhookAdmin {
            store: store.clone(),
            keyring: keyring.clone(),
            dispatcher: dispatcher.clone(),
            broker: broker.clone(),
            changes: changes.clone(),
        });
        let configuration = Arc::new(ConfigurationAdmin {
            store: store.clone(),
            changes: changes.clone(),
            policies: policies.clone(),
            lists: lists.clone(),
            secrets: secrets.clone(),
            connectors: connectors.clone(),
            webhooks: webhooks.clone(),
        });
        let audit = Arc::new(AuditQueries {
            store: store.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            retention: *retention,
        });
        let reporter = Arc::new(Reporter {
            store: store.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            signer: signer.clone(),
            broker: broker.clone(),
            shared_lists: shared_lists.clone(),
            changes: changes.clone(),
            audit: audit.clone(),
        });
        let jobs = Arc::new(Jobs {
            store: store.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            signer: signer.clone(),
            retention: *retention,
            sessions: sessions.clone(),
            secret_cache: secret_cache.clone(),
            audit: audit.clone(),
        });
        Arc::new(Self {
            authenticator,
            keys,
            logins,
            people,
            submissions,
            orgs,
            key_rotation,
            sessions,
            lists,
            policies,
            secrets,
            connectors,
            connections,
            reviews,
            webhooks,
            configuration,
            audit,
            reporter,
            jobs,
            deps,
        })
    }
}

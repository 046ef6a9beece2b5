//! Carries out administration for the API and the console. A function takes proof of the caller's role, and reads the
//! caller's organisation from that proof.

mod admin;
mod audit;
mod auth;
mod changes;
mod error;
mod jobs;
mod operator;
mod page;
mod sessions;
mod wiring;

use lockkeeper_audit::now;
use lockkeeper_broker::{AgentIdentity, NewCall};
use lockkeeper_config::ListKind;
use lockkeeper_policy::{Author, Kind, Record};

pub use admin::configuration::{
    Applied, ApplyOptions, Configuration, ConfigurationAdmin, ItemAction, ItemChange, Wanted,
    configuration_schema,
};
pub use admin::connections::ConnectionAdmin;
pub use admin::connections::{Callback, CallbackKind, ConnectionView, NewConnection, OwnHeaders};
pub use admin::connectors::ConnectorAdmin;
pub use admin::connectors::{
    ConnectorLosses, ConnectorOption, ConnectorView, Needs, NewConnector, NewConsent, NewTrial, TrialView,
};
pub use admin::lists::ListAdmin;
pub use admin::lists::{ListOwner, ListView, NewList};
pub use admin::policy::PolicyAdmin;
pub use admin::policy::allowed_hosts::{AllowedHost, AllowedHosts};
pub use admin::policy::allowing::{Addition, HostVerdict};
pub use admin::policy::check::{Judgement, Outlook, Question, ToolDecision};
pub use admin::policy::replay::{Affected, Replay};
pub use admin::policy::suggestions::{Suggestion, Suggestions};
pub use admin::policy::{VersionView, Versioned};
pub use admin::reviews::ReviewAdmin;
pub use admin::reviews::{NewRefresh, NewReview, NewServerReview, ToolsView};
pub use admin::secrets::SecretAdmin;
pub use admin::secrets::{CheckedSecret, NewSecret, SecretView};
pub use admin::webhooks::WebhookAdmin;
pub use admin::webhooks::{DeliveryState, DeliveryView, NewWebhook, WebhookState, WebhookTrial, WebhookView};
pub use audit::alerts::{AlertState, NewAcknowledgement};
pub use audit::report::Reporter;
pub use audit::report::{Allowing, Depth, Listed, Report, TrailState, Unasked};
pub use audit::trail::AuditQueries;
pub use audit::trail::{TotalsPage, TrailReader};
pub use audit::usage::{UsageFilter, UsageGroup, UsagePage};
pub use auth::caller::Authenticator;
pub use auth::caller::{
    Admin, Auditor, Caller, ConsoleUser, Operator, Person, Service, SessionManager, SessionReader,
    UsageReader, Worker,
};
pub use auth::console_login::ConsoleLogins;
pub use auth::console_login::{CreatedLink, NewLink, NewLogin, SIGN_IN_LASTS, SignInView};
pub use auth::keys::ApiKeys;
pub use auth::keys::{CreatedKey, KeyView, NewKey};
pub use auth::oidc::Issuer;
pub use auth::oidc_flow::SignOn;
pub use auth::person_tokens::People;
pub use auth::person_tokens::{Answer, CreatedPersonToken, NewPersonToken};
pub use auth::submissions::Submissions;
pub use auth::submissions::{Earlier, Submission};
pub use error::{Error, Result};
pub use jobs::Jobs;
pub use operator::addresses::{AddressView, NewAddress};
pub use operator::authorities::{AuthorityView, NewAuthority};
pub use operator::master_key::KeyRotation;
pub use operator::master_key::MasterKeyStatus;
pub use operator::orgs::Orgs;
pub use operator::orgs::{CreatedOrg, NewOrg, OrgChange, OrgView, create_first_org};
pub use page::{Page, Paging};
pub use sessions::Sessions;
pub use sessions::ephemeral::{EphemeralSession, NewEphemeralSession};
pub use sessions::placeholders::Placeholders;
pub use sessions::sandbox::{SandboxSetup, check_variable, network_variables, trust_variables};
pub use sessions::{CreatedSession, NewSession, SessionChange, SessionView};
pub use wiring::{Control, ControlDeps};

use self::changes::Changes;

/// The body of a request.
pub trait RequestInput: serde::de::DeserializeOwned {
    /// The paths of the fields that hold lists of rules. These rules are parsed in the same way as a policy's.
    const RULES: &[(&str, ListKind)] = &[];

    /// Returns [`Self::RULES`]. A type overrides this if the body itself says which kind its rules are.
    fn rules_in(_body: &serde_json::Value) -> &'static [(&'static str, ListKind)] {
        Self::RULES
    }
}

impl RequestInput for AgentIdentity {}
impl RequestInput for NewCall {}

fn record(kind: Kind, by: &Author) -> Record<'_> {
    Record { by: Some(by), ..Record::new(now(), kind) }
}

/// Returns `value` as compact JSON, cut to a length that a record can carry.
fn summary(value: &impl serde::Serialize) -> String {
    let mut text = serde_json::to_string(value).unwrap_or_default();
    if text.len() > 2000 {
        text.truncate(text.floor_char_boundary(2000));
        text.push('…');
    }
    text
}

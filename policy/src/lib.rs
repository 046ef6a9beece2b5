//! Defines the types that every other crate shares, and makes policy decisions as pure functions.
//!
//! Nothing here opens a socket, reads a file or looks at a clock.

pub mod address;
mod document;
mod egress;
mod host;
mod ids;
mod limits;
mod org;
mod record;
mod secret;
mod session;
mod text;
mod tools;
mod units;
mod webhook;

pub use address::stub::{StubNames, StubRange};
pub use document::difference::Difference;
pub use document::merge::Merge;
pub use document::{
    AfterPrivateRead, CallTimes, Egress, Limits, Mcp, Mode, NetworkAfterRead, Policy, SessionTimes,
    ToolsAfterRead,
};
pub use egress::ask::{ApprovalKind, ApprovalLink, HostAccess, HostAnswer, HostAnswers, Need, Otherwise};
pub use egress::content::graphql::{LONGEST_GRAPHQL, Operations};
pub use egress::content::push::{LONGEST_PUSH_HEAD, Push, PushReader, RefUpdate};
pub use egress::content::refs::{RefPattern, is_ref_name};
pub use egress::content::{Content, ContentFacts, ContentKind, GraphqlKind};
pub use egress::decide::{
    Allowed, HostRules, Refused, Rulebook, RulesByHost, Traffic, decide, decide_in_session, decide_on_files,
    decide_on_named, decide_on_sign_in, decide_on_tools, decide_without_session, exemption_for,
};
pub use egress::denial::{Cap, Denial, Timer};
pub use egress::lists::{Lists, NamedList};
pub use egress::packages::{
    PackageIndex, PackageKind, PackagePart, PackageRequest, PackageRule, read_min_age,
};
pub use egress::path::PathPattern;
pub use egress::pattern::{HostPattern, PatternScope};
pub use egress::request::Request;
pub use egress::rule::{Rule, RuleMatch};
pub use host::{Host, Target};
pub use ids::{AuthorityId, CallId, ConnectionId, ConnectorId, KeyId, OrgId, SessionId};
pub use limits::buffers::{BufferBudget, BufferOwner, BufferUse, Reservation};
pub use limits::fair_pool::{FairPool, SharePermit, TenantShare};
pub use org::{Allowance, Entitlement, Quotas, Role};
pub use record::alert::{Acknowledgement, Alert, AlertKind, AlertRules, Evidence, Severity};
pub use record::author::{Author, Voucher};
pub use record::call::{AttachmentFacts, CallCode, CallFacts, CallStatus, Recipient};
pub use record::package::PackageFacts;
pub use record::redact::holds_known_key;
pub use record::trace::TraceParent;
pub use record::{Decision, End, Kind, Record, net_upload};
pub use secret::endpoint::Endpoint;
pub use secret::spec::{
    AwsSpec, ClientAuth, ClientCredentialsSpec, GitHubAppSpec, GoogleSpec, Placement, SecretKind, SecretSpec,
    StaticSpec, ValueFrom,
};
pub use secret::{Binding, OtherCredentials, PLACEHOLDER_PREFIX, hosts_concern, hosts_fit, placeholder_for};
pub use session::{
    Actor, ActorKind, Grant, Labels, NarrowEgress, NarrowLimits, Restriction, SessionSpec, SessionState,
    TOOLS_HOST, given,
};
pub use text::{Invalid, check_name, check_text};
pub use tools::alias::{is_alias, is_alias_of, listed_name};
pub use tools::connector::{ConnectorKind, ConnectorSpec, Group, OAuthProviderSpec, Override, ServerSpec};
pub use tools::{Action, Effect, EffectiveToolRules, ToolRule, ToolVerdict, Tools};
pub use units::{HumanDuration, Size};
pub use webhook::{CALLBACK_CONNECTOR, Event, WebhookSpec};

/// Gives every property test the same fixed seed, so that a failure comes back on the next run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x10c4);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

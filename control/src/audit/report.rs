//! Builds the posture report, which answers a security questionnaire from the live configuration.

mod exfiltration_risk;
mod network;
mod tools;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use lockkeeper_audit::{Expected, Intact, Trail, TrailSigner, Verifier};
use lockkeeper_broker::Broker;
use lockkeeper_config::NamedLists;
use lockkeeper_policy::{
    Actor, ActorKind, AfterPrivateRead, AlertRules, ConnectorKind, Event, Group, HumanDuration, Kind, OrgId,
    Role,
};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{ConnectorRow, OrgStore, Store, StoreError};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) use self::tools::anybody;
use self::{
    exfiltration_risk::{ActorsAccess, Holder},
    network::Network,
    tools::Rules,
};
pub use self::{network::Allowing, tools::Unasked};
use crate::{AuditQueries, Auditor, Changes, Error, KeyView, Result, SecretView, now};

const PAGE: u32 = 1000;
/// The most rules, tools, actors or keys that one list of the report shows.
const MOST_LISTED: usize = 1000;

#[derive(Debug, Serialize, ToSchema)]
pub struct Report {
    pub org: OrgId,
    pub name: String,
    #[schema(value_type = String, format = DateTime)]
    pub made_at: Timestamp,
    pub policy_version: i64,
    pub network: Network,
    /// Where each can go.
    pub secrets: Vec<SecretView>,
    pub connectors: Vec<ConnectorUse>,
    pub webhooks: Vec<WebhookUse>,
    pub without_approval: Listed<Unasked>,
    pub after_private_read: AfterPrivateRead,
    /// The actors who hold private data, untrusted text and a way out.
    pub trifecta: Listed<Holder>,
    pub access: Access,
    pub alerts: AlertRules,
    pub open_alerts: i64,
    pub trail: TrailState,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Listed<T> {
    /// How many there are. At most 1000 are listed.
    pub count: usize,
    pub items: Vec<T>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ConnectorUse {
    pub name: String,
    pub kind: ConnectorKind,
    /// The hosts that its tokens or headers are sent to, beside where it signs in.
    pub hosts: Vec<String>,
    pub groups: BTreeSet<Group>,
    /// Every actor can use it, with the organisation's credential or none.
    pub shared: bool,
    pub people: usize,
    pub agents: usize,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct WebhookUse {
    pub name: String,
    pub host: String,
    pub events: BTreeSet<Event>,
}

/// The operator can make a key at any time, which the trail records.
#[derive(Debug, Serialize, ToSchema)]
pub struct Access {
    /// Those that have not expired.
    pub keys: Listed<KeyView>,
    pub by_role: BTreeMap<Role, usize>,
    pub never_expiring: usize,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct TrailState {
    pub verifies: bool,
    /// Why not.
    pub problem: Option<String>,
    pub verified: Option<Intact>,
    pub retention: HumanDuration,
}

/// How many bytes of a large trail are verified, counted from its newest end.
#[derive(Debug, Clone, Copy)]
pub enum Depth {
    /// As much as can be verified while a console page loads.
    Glance = 8 << 20,
    Thorough = 1 << 30,
}

impl<T> FromIterator<T> for Listed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut all = all.into_iter();
        let items: Vec<_> = all.by_ref().take(MOST_LISTED).collect();
        Self { count: items.len() + all.count(), items }
    }
}

/// Makes the posture report.
pub struct Reporter {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) signer: Arc<TrailSigner>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) shared_lists: Arc<NamedLists>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) audit: Arc<AuditQueries>,
}

impl Reporter {
    pub async fn report(&self, auditor: &Auditor, depth: Depth) -> Result<Report> {
        let Auditor(tenant) = auditor;
        self.trail.note_read(&tenant.org, &tenant.author, Kind::ReportRead, "report", &Default::default());
        self.replica.apply_changes().await?;
        let org = self.changes.org_in_memory(&tenant.org).await?;
        let mut rows = self.store.of(&tenant.org).await?;
        let name = rows.org().await?.ok_or(Error::Unauthenticated)?.name;
        let policy = rows.policy().await?;
        let network = self.network(&mut rows, &policy.policy, org.dialer.parent_proxy()).await?;
        let secrets = rows
            .secrets()
            .await?
            .into_iter()
            .filter(|row| row.value.is_some())
            .map(SecretView::from)
            .collect();
        let connectors = rows.connectors().await?;
        let access = access(&mut rows).await?;
        let mut actors_access = ActorsAccess::of_sessions(&mut rows).await?;
        let mut uses = Vec::new();
        for connector in &connectors {
            uses.push(self.connector_use(&mut rows, connector, &mut actors_access).await?);
        }
        drop(rows);

        let after_private_read = policy.policy.after_private_read;
        let alerts = policy.policy.alerts.clone();
        let rules = Rules::new(policy.policy, self.broker.resolver.inventory(&org, &connectors).await?);
        let ways = network.ways_out();
        // The work grows with rules times tools times actors, so it would block an async worker thread for too long.
        let judged = tokio::task::spawn_blocking(move || {
            (rules.without_approval(), actors_access.holders(&rules, &ways))
        });
        let (without_approval, trifecta) =
            judged.await.map_err(|error| StoreError::Unreadable(error.to_string()))?;
        let webhooks = org.webhooks().into_iter();
        Ok(Report {
            org: org.id.clone(),
            name,
            made_at: now(),
            policy_version: policy.version,
            network,
            secrets,
            connectors: uses,
            webhooks: webhooks
                .map(|row| WebhookUse {
                    name: row.name.clone(),
                    host: row.spec.host(),
                    events: row.spec.events.clone(),
                })
                .collect(),
            without_approval,
            after_private_read,
            trifecta,
            access,
            alerts,
            open_alerts: self.store.count_open_alerts(&org.id).await?,
            trail: self.trail_state(auditor, depth).await?,
        })
    }

    async fn connector_use(
        &self,
        rows: &mut OrgStore,
        row: &ConnectorRow,
        actors_access: &mut ActorsAccess,
    ) -> Result<ConnectorUse> {
        let mut actors = Vec::<Actor>::new();
        let mut after = String::new();
        loop {
            let page = rows.connections_to(&row.id, &after, PAGE).await?;
            let Some(last) = page.last() else { break };
            after = last.id.to_string();
            actors.extend(
                page.into_iter()
                    .filter(|connection| connection.lost_at.is_none())
                    .map(|connection| connection.actor),
            );
        }
        let people = actors.iter().filter(|actor| actor.kind == ActorKind::Person).count();
        let shared = row.spec.server.as_ref().is_some_and(|server| server.actor_headers.is_empty());
        let hosts = self.broker.providers.hosts(&row.spec);
        let agents = actors.len() - people;
        actors_access.add(row, shared, actors);
        Ok(ConnectorUse {
            name: row.name.clone(),
            kind: row.spec.kind,
            hosts,
            groups: row.spec.groups.clone(),
            shared,
            people,
            agents,
        })
    }

    /// Exports the newest part of the trail and verifies the export, as a reviewer would.
    pub async fn trail_state(&self, auditor: &Auditor, depth: Depth) -> Result<TrailState> {
        let org = &auditor.0.org;
        let verify = async || {
            let mut export = self.signer.export_latest(org, depth as u64).await?;
            let mut verifier = Verifier::new(Expected::default());
            while let Some(lines) = export.next().await?
                && lines.split_inclusive(|byte| *byte == b'\n').all(|line| verifier.feed(line))
            {}
            Ok(verifier.finish().map_err(|broken| format!("in an export, {broken}")))
        };
        let outcome = match verify().await {
            Err(StoreError::Pruned) => verify().await,
            outcome => outcome,
        };
        let outcome = match outcome {
            Err(damage @ (StoreError::Unreadable(_) | StoreError::Keyring(_))) => Err(damage.to_string()),
            outcome => outcome?,
        };
        let problem = outcome.as_ref().err().cloned();
        let retention = self.audit.retention_of(org);
        Ok(TrailState { verifies: problem.is_none(), problem, verified: outcome.ok(), retention })
    }
}

async fn access(rows: &mut OrgStore) -> Result<Access> {
    let mut keys = Vec::<KeyView>::new();
    let mut after = 0;
    loop {
        let page = rows.keys(after, PAGE).await?;
        let Some(last) = page.last() else { break };
        after = last.0;
        keys.extend(
            page.into_iter()
                .filter(|key| key.1.expires_at.is_none_or(|expiry| now() < expiry))
                .map(|key| key.1.into()),
        );
    }
    let by_role =
        Role::ALL.iter().map(|role| (*role, keys.iter().filter(|key| key.role == *role).count())).collect();
    let never_expiring = keys.iter().filter(|key| key.expires_at.is_none()).count();
    Ok(Access { keys: keys.into_iter().collect(), by_role, never_expiring })
}

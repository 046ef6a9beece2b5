//! One organisation in memory.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use lockkeeper_dial::OrgDialer;
use lockkeeper_policy::{
    Actor, AfterPrivateRead, AlertRules, Allowed, BufferBudget, BufferOwner, CallTimes, Denial, Entitlement,
    HumanDuration, Limits, Lists, OrgId, Quotas, Refused, Rulebook, SessionTimes, Target, TenantShare, Tools,
    Traffic,
    address::{Requester, Use},
    decide,
};
use lockkeeper_store::{
    ConnectionRow, ConnectorRow, Damage, Keyring, OrgRow, OrgSettings, PolicyRow, SecretRow, WebhookRow,
};

use super::authority::LazyAuthority;
use crate::{
    Allowances, ReplicaState,
    sync::{heartbeat::Membership, usage::ledger::Ledger},
};

/// An organisation's current settings, and its share of this replica's resources.
pub struct Org {
    pub id: OrgId,
    pub name: String,
    pub dialer: Arc<OrgDialer>,
    /// The dialer for connectors. It has the address guard's exceptions for that use, and a resolver that sandboxes
    /// cannot crowd out.
    pub connector_dialer: Arc<OrgDialer>,
    pub webhook_dialer: Arc<OrgDialer>,
    pub allowances: Allowances,
    /// The organisation's share of the API requests from workers and people that are sure to be answered.
    pub open_requests: Arc<TenantShare>,
    pub(crate) running_calls: Arc<TenantShare>,
    pub(crate) connections: crate::Map<Actor, Vec<Arc<ConnectionRow>>>,
    pub(crate) sockets: Arc<TenantShare>,
    pub(crate) ledger: Ledger,
    pub(crate) buffers: Arc<BufferBudget>,
    /// One lock is held while a session's cookies are read from the store, and the other while they are written. So one
    /// organisation's sandboxes never have more than two statements running.
    pub(crate) reading_cookies: tokio::sync::Mutex<()>,
    pub(crate) saving_cookies: tokio::sync::Mutex<()>,
    /// Held for the one package listing that may take more than a quarter of `buffers`.
    pub(crate) large_listing: Arc<tokio::sync::Mutex<()>>,
    pub(crate) view: ArcSwap<OrgState>,
    pub(crate) membership: Arc<Membership>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) epoch: AtomicU64,
}

/// All that can change about an organisation. It is replaced whole.
#[derive(Clone)]
pub(crate) struct OrgState {
    pub deleted: bool,
    /// Whether the first start created this organisation, without an operator asking for it.
    pub is_default: bool,
    pub settings: OrgSettings,
    pub policy: Arc<CompiledPolicy>,
    /// When this replica learnt of the policy's present `sessions.idle`.
    pub idle_since: Instant,
    pub lists: Lists,
    pub secrets: HashMap<String, Arc<SecretRow>>,
    pub connectors: BTreeMap<String, Arc<ConnectorRow>>,
    pub webhooks: Vec<Arc<WebhookRow>>,
    pub authorities: Vec<Arc<LazyAuthority>>,
    pub rate: Option<Arc<DefaultDirectRateLimiter>>,
    /// The rows that are missing from the above, because they cannot be read.
    pub damaged: Vec<Damage>,
}

pub(crate) struct CompiledPolicy {
    pub version: i64,
    pub egress: Rulebook,
    /// The egress rules for sessions that hold private data, if they differ from `egress`.
    pub private_egress: Option<Rulebook>,
    pub wait: HumanDuration,
    pub mcp_egress: Rulebook,
    pub limits: Limits,
    pub sessions: SessionTimes,
    pub tools: Tools,
    pub asks_when_private: bool,
    /// Whether `after_private_read` differs from its default, and so changes what a private session may do.
    pub is_guarded: bool,
    pub calls: CallTimes,
    pub alerts: Arc<AlertRules>,
}

impl CompiledPolicy {
    pub fn new(PolicyRow { version, policy }: &PolicyRow) -> Arc<Self> {
        Arc::new(Self {
            version: *version,
            egress: Rulebook::of_policy(&policy.egress),
            private_egress: Rulebook::when_private(policy),
            mcp_egress: Rulebook::of_policy(&policy.mcp.egress),
            wait: policy.egress.wait,
            limits: policy.limits,
            sessions: policy.sessions,
            tools: policy.tools.clone(),
            asks_when_private: policy.asks_when_private(),
            is_guarded: policy.after_private_read != AfterPrivateRead::default(),
            calls: policy.calls,
            alerts: Arc::new(policy.alerts.clone()),
        })
    }
}

impl OrgState {
    pub fn check_entitled(&self, to: Entitlement) -> Result<(), Denial> {
        Err(Denial::NotEntitled(match to {
            _ if self.settings.suspended => "the organisation is suspended",
            _ if self.settings.entitlements.contains(&to) => return Ok(()),
            Entitlement::Sandbox => "the organisation is not entitled to sandbox networking",
            Entitlement::Connectors => "the organisation is not entitled to connectors",
        }))
    }

    /// Reuses the parts of `before` that have not changed, so that no counter restarts and no secret is unsealed twice.
    pub fn new(
        settings: OrgSettings,
        policy: Arc<CompiledPolicy>,
        lists: Lists,
        secrets: Vec<SecretRow>,
        connectors: Vec<ConnectorRow>,
        before: Option<&Self>,
    ) -> Self {
        let per_second = settings.quotas.requests_per_second;
        let rate = match before.filter(|before| before.settings.quotas.requests_per_second == per_second) {
            Some(before) => before.rate.clone(),
            None => per_second
                .and_then(NonZeroU32::new)
                .map(|n| Arc::new(RateLimiter::direct(Quota::per_second(n)))),
        };
        let secret = |row: SecretRow| {
            let known = before.and_then(|before| before.secrets.get(&row.name));
            let is_same = |known: &&Arc<SecretRow>| {
                known.number == row.number && known.minted_number == row.minted_number
            };
            (row.name.clone(), known.filter(is_same).cloned().unwrap_or_else(|| row.into()))
        };
        let connectors = connectors.into_iter().map(|row| (row.name.clone(), Arc::new(row))).collect();
        let same_idle = before.filter(|before| before.policy.sessions.idle == policy.sessions.idle);
        Self {
            idle_since: same_idle.map_or_else(Instant::now, |before| before.idle_since),
            deleted: false,
            is_default: false,
            settings,
            policy,
            lists,
            secrets: secrets.into_iter().map(secret).collect(),
            connectors,
            webhooks: Vec::new(),
            authorities: Vec::new(),
            rate,
            damaged: Vec::new(),
        }
    }
}

impl Org {
    pub(crate) fn new(replica: &ReplicaState, row: OrgRow, view: OrgState) -> Self {
        let requester = Requester { org: row.id.clone(), org_name: row.name.clone(), purpose: Use::Egress };
        let allowances = Allowances::default();
        allowances.set_limits(&view.settings.quotas);
        let buffers = replica.capacity.buffers.part_for(BufferOwner::Org);
        buffers.set_limit(view.settings.quotas.buffered_or_default());
        Self {
            buffers,
            reading_cookies: Default::default(),
            saving_cookies: Default::default(),
            large_listing: Arc::default(),
            id: row.id,
            name: row.name,
            allowances,
            membership: replica.membership.clone(),
            webhook_dialer: Arc::new(
                replica.dialer.for_org(Requester { purpose: Use::Webhook, ..requester.clone() }),
            ),
            connector_dialer: Arc::new(
                replica.dialer.for_org(Requester { purpose: Use::Connector, ..requester.clone() }),
            ),
            dialer: Arc::new(replica.dialer.for_org(requester)),
            open_requests: replica.capacity.open_requests.share(),
            running_calls: replica.capacity.running_calls.share(),
            connections: crate::Map::default(),
            sockets: replica.capacity.sockets.share(),
            ledger: Ledger::default(),
            view: ArcSwap::from_pointee(view),
            keyring: replica.keyring.clone(),
            epoch: AtomicU64::new(0),
        }
    }

    /// Replaces the organisation's state, applies its quotas, and drops the connections of any deleted connector.
    pub(crate) fn replace_view(&self, view: OrgState) {
        self.allowances.set_limits(&view.settings.quotas);
        self.buffers.set_limit(view.settings.quotas.buffered_or_default());
        let ids: HashSet<_> = view.connectors.values().map(|row| row.id.clone()).collect();
        if self.view.swap(Arc::new(view)).connectors.values().any(|row| !ids.contains(&row.id)) {
            for (actor, rows) in &self.connections.pin() {
                self.set_connections(
                    actor.clone(),
                    rows.iter().filter(|row| ids.contains(&row.connector)).cloned().collect(),
                );
            }
        }
    }

    pub(crate) fn set_connections(&self, actor: Actor, rows: Vec<Arc<ConnectionRow>>) {
        let connections = self.connections.pin();
        if rows.is_empty() {
            connections.remove(&actor)
        } else {
            connections.insert(actor, rows)
        };
    }

    /// Whether the first start created this organisation, and nobody has given it a policy.
    pub(crate) fn is_unused_default(&self) -> bool {
        let view = self.view.load();
        view.is_default && view.policy.version == 0
    }

    /// A counter that grows whenever change numbers may have been reused, as after a restore.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Returns the actor's own connection to `connector`, and never another actor's.
    pub fn connection(&self, actor: &Actor, connector: &ConnectorRow) -> Option<Arc<ConnectionRow>> {
        self.connections.pin().get(actor)?.iter().find(|row| row.connector == connector.id).cloned()
    }

    pub fn connector(&self, name: &str) -> Option<Arc<ConnectorRow>> {
        self.view.load().connectors.get(name).cloned()
    }

    /// Calls `work` with the sandboxes' rulebook, and the lists that any rulebook can name.
    pub fn with_egress<T>(&self, work: impl FnOnce(&Rulebook, &Lists) -> T) -> T {
        let view = self.view.load_full();
        work(&view.policy.egress, &view.lists)
    }

    /// Decides on a request to an MCP server, or to a host that an MCP server has named.
    pub fn decide_mcp(&self, target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
        let view = self.view.load();
        view.check_entitled(Entitlement::Connectors)?;
        decide(&view.policy.mcp_egress, &[], &view.lists, target, traffic)
    }

    /// Whether the policy treats a session differently once it has read private data.
    pub fn is_guarded(&self) -> bool {
        self.view.load().policy.is_guarded
    }

    /// Returns the secret called `name`, which may have been deleted.
    pub fn secret(&self, name: &str) -> Option<Arc<SecretRow>> {
        self.view.load().secrets.get(name).cloned()
    }

    /// Returns the secrets for which a token has been minted and stored.
    pub fn secrets_with_tokens(&self) -> Vec<Arc<SecretRow>> {
        self.view.load().secrets.values().filter(|secret| secret.minted_number > 0).cloned().collect()
    }

    /// Whether any secret that has not been deleted is bound to `target`.
    pub fn has_secret_at(&self, target: &Target) -> bool {
        self.view
            .load()
            .secrets
            .values()
            .any(|secret| secret.value.is_some() && secret.binding.concerns(target))
    }

    /// A webhook that is missing from [`Org::webhooks`] only because its row cannot be read.
    pub fn damaged_webhook(&self) -> Option<Damage> {
        self.view.load().damaged.iter().find(|damage| damage.table == "webhooks").cloned()
    }

    /// Returns the webhooks, in order of name.
    pub fn webhooks(&self) -> Vec<Arc<WebhookRow>> {
        self.view.load().webhooks.clone()
    }

    pub fn alert_rules(&self) -> Arc<AlertRules> {
        self.view.load().policy.alerts.clone()
    }

    pub fn quotas(&self) -> Quotas {
        self.view.load().settings.quotas
    }

    pub fn call_times(&self) -> CallTimes {
        self.view.load().policy.calls
    }
}

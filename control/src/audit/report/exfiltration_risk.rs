//! Finds the actors that can read private data, read untrusted text and send data out.

use std::collections::{BTreeSet, HashMap};

use lockkeeper_policy::{Actor, CALLBACK_CONNECTOR, Effect, SessionId, SessionState};
use lockkeeper_store::{ConnectorRow, OrgStore, PageWindow, Result, SessionRow};
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Listed,
    network::WaysOut,
    tools::{Rules, Unasked},
};

#[derive(Debug, Serialize, ToSchema)]
pub struct Holder {
    pub actor: Actor,
    /// The connectors that they can read, the `private` secrets that their sessions hold, and `session` if one of their
    /// sessions holds private data.
    pub private_data: Vec<String>,
    /// Those connectors, since anyone can write to a mailbox, and `network`.
    pub untrusted_text: Vec<String>,
    /// Those that need no approval.
    pub ways_out: Vec<String>,
    /// Those of them that `after_private_read` leaves open.
    pub ways_out_when_private: Vec<String>,
    /// It leaves none.
    pub guarded: bool,
}

/// What each actor has access to. This covers the actors who have a connection, or a session that has not ended.
pub(super) struct ActorsAccess {
    actors: HashMap<Actor, ActorAccess>,
    shared: BTreeSet<String>,
}

#[derive(Default)]
struct ActorAccess {
    connectors: BTreeSet<String>,
    /// The `private` secrets and the `oauth` connectors with which the actor's sandboxes can read.
    read_in_sandbox: BTreeSet<String>,
    has_private_session: bool,
}

/// What the rules let one class of actors do, by connector.
struct ConnectorPowers {
    readable: BTreeSet<String>,
    sending: Vec<(String, Unasked)>,
}

impl ActorsAccess {
    /// Begins with what the sessions that have not ended can read.
    pub async fn of_sessions(rows: &mut OrgStore) -> Result<Self> {
        let mut private = rows.secrets().await?;
        private.retain(|secret| secret.binding.private && secret.value.is_some());
        let mut actors = HashMap::<_, ActorAccess>::new();
        for state in [SessionState::Active, SessionState::Resting] {
            let mut after = None::<SessionId>;
            loop {
                let window = PageWindow { after: after.as_ref().map(SessionId::as_str), limit: 1000 };
                let page = rows.sessions(Some(state), window).await?;
                let Some(last) = page.last() else { break };
                after = Some(last.id.clone());
                for SessionRow { spec, .. } in page.into_iter().filter(|row| !row.is_damaged) {
                    let access = actors.entry(spec.actor.clone()).or_default();
                    access.has_private_session |= spec.private;
                    let granted = spec
                        .granted_secrets()
                        .filter(|name| private.iter().any(|secret| secret.name == *name));
                    access.read_in_sandbox.extend(granted.map(|name| format!("secret:{name}")));
                }
            }
        }
        Ok(Self { actors, shared: [CALLBACK_CONNECTOR.to_owned()].into() })
    }

    pub fn add(&mut self, connector: &ConnectorRow, is_shared: bool, connected: Vec<Actor>) {
        self.shared.extend(is_shared.then(|| connector.name.clone()));
        for actor in connected {
            let access = self.actors.entry(actor).or_default();
            access.connectors.insert(connector.name.clone());
            access.read_in_sandbox.extend(connector.spec.oauth.as_ref().map(|_| connector.name.clone()));
        }
    }

    /// Lists the actors that can read private data, read untrusted text and send data out. Those that can still send
    /// once their session is private come first.
    pub fn holders(self, rules: &Rules, WaysOut(by_network, when_private): &WaysOut) -> Listed<Holder> {
        let mut powers_by_class = HashMap::new();
        let mut holders = Vec::new();
        for (actor, access) in self.actors {
            let powers = powers_by_class
                .entry(rules.class_of(&actor))
                .or_insert_with_key(|class| ConnectorPowers::of(class, rules));
            let has =
                |connector: &String| access.connectors.contains(connector) || self.shared.contains(connector);
            let in_sandbox = || access.read_in_sandbox.iter().filter(|_| by_network.is_some());
            let readable =
                || powers.readable.iter().filter(|connector| has(connector)).chain(in_sandbox()).cloned();
            let ways = |network: &Option<String>, is_private: bool| -> Vec<_> {
                let open = powers
                    .sending
                    .iter()
                    .filter(|(connector, unasked)| has(connector) && (unasked.when_private || !is_private));
                let tools = open.map(|(_, Unasked { tool, recipients, .. })| match recipients {
                    Some(recipients) => format!("{tool} to {}", recipients.join(" ")),
                    None => tool.clone(),
                });
                network.iter().cloned().chain(BTreeSet::from_iter(tools)).collect()
            };
            let mut ways_out_when_private = ways(when_private, true);
            // These reads stay open in a private session, and each can carry a little out.
            ways_out_when_private.extend(
                in_sandbox().map(|name| format!("the network: the URLs and headers of reads with {name}")),
            );
            let holder = Holder {
                private_data: readable()
                    .chain(access.has_private_session.then(|| "session".into()))
                    .collect(),
                untrusted_text: readable().chain(by_network.as_ref().map(|_| "network".into())).collect(),
                ways_out: ways(by_network, false),
                guarded: ways_out_when_private.is_empty(),
                ways_out_when_private,
                actor,
            };
            if [&holder.private_data, &holder.untrusted_text, &holder.ways_out]
                .iter()
                .all(|leg| !leg.is_empty())
            {
                holders.push(holder);
            }
        }
        holders.sort_by_cached_key(|holder| (holder.guarded, holder.actor.to_string()));
        holders.into_iter().collect()
    }
}

impl ConnectorPowers {
    fn of(actor: &Actor, rules: &Rules) -> Self {
        let by_name: HashMap<_, _> = rules.tools.iter().map(|tool| (&tool.name, tool)).collect();
        // Even a read on an MCP server carries data out, in its arguments.
        let sends = |unasked: Unasked| {
            let tool = by_name
                .get(&unasked.tool)
                .filter(|tool| tool.is_remote || unasked.effect == Effect::Outward)?;
            Some((tool.connector.clone(), unasked))
        };
        Self {
            readable: rules
                .tools
                .iter()
                .filter(|tool| rules.can_read(actor, tool))
                .map(|tool| tool.connector.clone())
                .collect(),
            sending: rules.unasked(actor).into_iter().filter_map(sends).collect(),
        }
    }
}

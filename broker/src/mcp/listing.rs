//! Reads the tool definitions that a server shows to one credential, and puts new ones in the review queue.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lockkeeper_policy::{CallCode, Kind, Record};
use lockkeeper_store::ChangeKind;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::{
    Catalogue, ReviewedTool, Server,
    catalogue::QueuedTools,
    definition::{Definition, name_of},
    exchange::RpcCall,
    messages, misbehaved,
};
use crate::{
    approvals::card::visible,
    failure::{CallFailure, Result},
    now,
    providers::json::Json,
};

const FRESH_FOR: Duration = Duration::from_secs(60);
/// The time limit for version negotiation and all the pages of a listing together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_BYTES: u64 = 4 << 20;
const MOST_PAGES: usize = 100;
const MOST_TOOLS: usize = 1000;
/// How long a failed listing is remembered. Callers that were queuing behind the listing, or that arrive
/// within this time, get the same failure.
const FAILURE_STANDS_FOR: Duration = Duration::from_secs(1);
/// How long a server can hold up a worker's list of tools. The first listing of a server with reviewed tools
/// gets `REQUEST_TIMEOUT` instead.
const LIST_WAITS: Duration = Duration::from_secs(2);

const MASKED: &str =
    "its name holds a header's value, which is masked; one that is no secret belongs in plain_headers";

pub(super) struct ToolListing {
    /// When the reading of this listing began.
    as_of: Instant,
    digests: BTreeMap<String, String>,
    skipped: Vec<Skipped>,
}

/// A tool that cannot be offered, whatever an admin says.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
pub struct Skipped {
    pub name: String,
    pub reason: &'static str,
}

/// What an admin's refresh has come to.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Refreshed {
    pub skipped: Vec<Skipped>,
    /// Why the server could not be read, for each credential with which it could not.
    pub failures: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct ToolsPage<'a> {
    #[serde(borrow)]
    tools: Vec<&'a RawValue>,
    #[serde(rename = "nextCursor")]
    next_cursor: Option<String>,
}

impl Server {
    /// Returns `tool` as it applies to this credential, according to a fresh listing.
    pub async fn reviewed_tool(&self, tool: &str) -> Result<ReviewedTool> {
        let listing = self.listing().await?;
        let catalogue = self.ctx.catalogue().await?;
        let reviewed_tool =
            listing.digests.get(tool).and_then(|shown| catalogue.reviewed_tool(tool, &self.viewer(), shown));
        reviewed_tool.ok_or_else(CallFailure::unknown_tool)
    }

    /// Returns the reviewed tools that this credential is shown. An old listing is used if the server is slow or fails.
    pub async fn reviewed_tools(&self) -> Vec<ReviewedTool> {
        if self.fresh(None).is_none() {
            // Most clients list tools only once, so if any tool is reviewed, the first listing gets its full time.
            let is_awaited =
                !self.peer.has_been_read.load(Relaxed)
                    && self.ctx.catalogue().await.is_ok_and(|catalogue| {
                        catalogue.versions().any(|(_, version)| version.review.is_some())
                    });
            timeout(if is_awaited { REQUEST_TIMEOUT } else { LIST_WAITS }, self.listing()).await.ok();
        }
        let listing = self.peer.listing.lock().clone();
        let viewer = self.viewer();
        let Some((listing, catalogue)) = listing.zip(self.ctx.catalogue().await.ok()) else {
            return Vec::new();
        };
        listing
            .digests
            .iter()
            .filter_map(|(tool, shown)| catalogue.reviewed_tool(tool, &viewer, shown))
            .collect()
    }

    /// Reads the tools for an admin, ignoring any cached listing, and adds the result to `outcome`.
    pub async fn refresh(&self, outcome: &parking_lot::Mutex<Refreshed>) -> Result<()> {
        let listing = self.listing_since(Some(Instant::now())).await.map_err(CallFailure::told_to_admin);
        let mut outcome = outcome.lock();
        match &listing {
            Ok(listing) => outcome.skipped.extend(listing.skipped.iter().cloned()),
            Err(failure) => drop(outcome.failures.insert(self.viewer(), failure.in_full())),
        }
        listing.map(drop)
    }

    /// Returns the failure if the server refuses to list its tools to this credential. A server that cannot
    /// be reached does not count as refusing.
    pub async fn refusal(&self) -> Option<CallFailure> {
        let read = async {
            let _permit = self.server_state.readings.acquire().await;
            self.read_tools().await
        };
        let outcome = timeout(REQUEST_TIMEOUT, read).await;
        let negotiated = self.peer.negotiated.lock().take();
        if let Some(negotiated) = negotiated {
            self.end_session(&negotiated).await;
        }
        outcome.ok()?.err().filter(|failure| failure.code == CallCode::ProviderRefused)
    }

    pub(super) async fn listing(&self) -> Result<Arc<ToolListing>> {
        self.listing_since(None).await
    }

    fn fresh(&self, since: Option<Instant>) -> Option<Arc<ToolListing>> {
        let since = since.max(*self.peer.noticed_at.lock());
        self.peer
            .listing
            .lock()
            .clone()
            .filter(|listing| listing.as_of.elapsed() < FRESH_FOR && Some(listing.as_of) >= since)
    }

    async fn listing_since(&self, since: Option<Instant>) -> Result<Arc<ToolListing>> {
        if let Some(listing) = self.fresh(since) {
            return Ok(listing);
        }
        // The listing is read on its own task, so that it is still cached if the caller gives up.
        let server = self.clone();
        let asked = Instant::now();
        let task = tokio::spawn(async move {
            let mut last_failure = server.peer.reading.lock().await;
            // A listing that began after we asked is accepted, even if the server has announced another change since.
            let ours = server.peer.listing.lock().clone().filter(|listing| listing.as_of >= asked);
            match (ours.or_else(|| server.fresh(since)), &*last_failure) {
                (Some(listing), _) => Ok(listing),
                (_, Some((failure, at)))
                    if *at >= asked || since.is_none() && at.elapsed() < FAILURE_STANDS_FOR =>
                {
                    Err(failure.clone())
                }
                _ => {
                    let read = server.read_and_note().await;
                    server.peer.has_been_read.store(true, Relaxed);
                    *last_failure = read.as_ref().err().map(|failure| (failure.clone(), Instant::now()));
                    read
                }
            }
        });
        task.await.unwrap_or_else(|_| {
            Err(CallFailure::new(CallCode::Unavailable, "the tools could not be read; try again shortly"))
        })
    }

    async fn read_and_note(&self) -> Result<Arc<ToolListing>> {
        let as_of = Instant::now();
        let read = async {
            let _permit = self.server_state.readings.acquire().await;
            self.read_tools().await
        };
        let late = || CallFailure::new(CallCode::TimeLimit, "the server did not list its tools within 10s");
        let (shown, skipped) = timeout(REQUEST_TIMEOUT, read).await.map_err(|_| late())??;
        self.note(&shown).await?;
        let digests = shown.into_iter().map(|(name, definition)| (name, definition.digest)).collect();
        Ok(self.peer.listing.lock().insert(Arc::new(ToolListing { as_of, digests, skipped })).clone())
    }

    async fn read_tools(&self) -> Result<(BTreeMap<String, Definition>, Vec<Skipped>)> {
        let too_many = |what| {
            CallFailure::new(CallCode::SizeLimit, format!("the server's list of tools has more than {what}"))
        };
        let mut shown = BTreeMap::new();
        let mut skipped = Vec::new();
        let mut names = HashSet::new();
        let mut rpc = RpcCall { cap: MOST_BYTES, ..RpcCall::new("tools/list", json!({})) };
        let mut count = 0;
        for _ in 0..MOST_PAGES {
            let mut reply = self.ask(&rpc).await.map_err(|failure| match failure.code {
                CallCode::SizeLimit => too_many("4MiB"),
                _ => failure,
            })?;
            let Some(result) = reply.result.take() else { return Err(reply.refusal()) };
            let page: ToolsPage<'_> = serde_json::from_str(result.get())
                .map_err(|_| misbehaved("sent a malformed list of tools"))?;
            // An empty cursor is a valid cursor. A server that meant it as the end sends the first page again.
            let first = page.tools.first().and_then(|tool| messages::read(tool, &mut reply.scrubber));
            if rpc.params.at("/cursor") == "" && first.is_some_and(|tool| names.contains(name_of(&tool))) {
                return Ok((shown, skipped));
            }
            count += page.tools.len();
            if count > MOST_TOOLS {
                return Err(too_many("1000 tools"));
            }
            for tool in page.tools {
                let value = messages::read(tool, &mut reply.scrubber);
                let name = value.as_ref().map_or("", name_of).to_owned();
                let usable = if names.insert(name.clone()) || name.is_empty() {
                    Definition::of_server(value.unwrap_or(Value::Null), &self.ctx.connector.name)
                } else {
                    shown.remove(&name);
                    Err("the server lists two tools with this name")
                };
                let usable = usable.map_err(|reason| if name.contains("******") { MASKED } else { reason });
                match usable {
                    Ok(definition) => drop(shown.insert(name, definition)),
                    Err(reason) => skipped
                        .push(Skipped { name: visible(&name.chars().take(128).collect::<String>()), reason }),
                }
                tokio::task::consume_budget().await;
            }
            let is_modern = self.negotiated().await?.is_modern();
            let Some(cursor) = page.next_cursor.filter(|cursor| is_modern || !cursor.is_empty()) else {
                return Ok((shown, skipped));
            };
            (rpc.params, rpc.cap) = (json!({"cursor": cursor}), rpc.cap.saturating_sub(reply.bytes));
        }
        Err(too_many("100 pages"))
    }

    /// Puts new definitions in the review queue. Usually there are none, and nothing is written.
    async fn note(&self, shown: &BTreeMap<String, Definition>) -> Result<()> {
        let connectors = &self.ctx.connectors;
        let connector = &self.ctx.connector;
        let viewer = self.viewer();
        if Catalogue::clone(&*self.ctx.catalogue().await?).note(&viewer, shown, usize::MAX).is_none() {
            return Ok(());
        }
        timeout(REQUEST_TIMEOUT, self.server_state.writes.until_ready())
            .await
            .map_err(|_| misbehaved("changes its tools too often"))?;
        let mut change = connectors.store.change(&self.ctx.org.id).await?;
        let mut catalogue = Catalogue::read(&mut change, &connector.id).await?;
        let room = Catalogue::room_in(&mut change, &connector.id).await?;
        let Some(QueuedTools { new, changed }) = catalogue.note(&viewer, shown, room) else { return Ok(()) };
        catalogue.write(&mut change, &connector.id).await?;

        let record = |kind, names: &[String]| {
            let some = names.iter().take(50).map(String::as_str).collect::<Vec<_>>().join(" ");
            Record {
                actor: self.token_source.as_ref().map(|token_source| &token_source.connection.actor),
                connector: Some(&connector.name),
                count: Some(names.len() as u64),
                ..Record::new(now(), kind).with_detail([("tools", some)])
            }
        };
        let alert = Record { code: Some("tool_changed"), ..record(Kind::ToolChanged, &changed) };
        if !new.is_empty() && !changed.is_empty() {
            change.also(&self.ctx.org.id, ChangeKind::Key, record(Kind::ToolSeen, &new));
        }
        let last = if changed.is_empty() { record(Kind::ToolSeen, &new) } else { alert };
        connectors.trail.publish(change.commit(ChangeKind::Org, last).await?);
        if !changed.is_empty() {
            connectors.metrics.changed_tools.inc_by(changed.len() as u64);
            tracing::warn!(org = %self.ctx.org.id, connector = connector.name, count = changed.len(), "reviewed tools have changed");
        }
        Ok(connectors.replica.apply_changes().await?)
    }
}

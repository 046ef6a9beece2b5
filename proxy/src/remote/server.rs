//! Serves a connection that a [`Forwarder`](crate::Forwarder) has accepted for its sandbox and passed on whole.
//!
//! The forwarder authenticates with a CONNECT whose `Lockkeeper-Handover` header says what follows. A handover lets the
//! session's token do only what an address bound to the session could do, and also read the session's refusals.

use std::{fmt, net::SocketAddrV4, sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_audit::{RecordSearch, Trail};
use lockkeeper_dial::Transport;
use lockkeeper_policy::{Decision, Denial, OrgId, SessionId, StubRange};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{
    client_stream::ClientStream,
    connection::ClientConnection,
    flow::RequestSummary,
    http::{
        deny_response, server,
        service::{Auth, ProxyService},
    },
    listener::{dns, transparent},
    tunnel::{OpenTunnel, connect::ESTABLISHED},
};

pub(crate) const HEADER: &str = "Lockkeeper-Handover";
const MOST_REFUSALS: usize = 1000;
const SEARCH_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Handover {
    Proxy,
    Dns,
    /// A transparent connection, with the address that the client dialled.
    Transparent(Option<SocketAddrV4>),
    /// Nothing follows. The reply is the server's time, as JSON.
    Time,
    /// Nothing follows. The reply is the session's refusals since this time, as JSON.
    Refusals(Timestamp),
}

/// A request that was refused or cut, or did not go as its client intended. It reveals no rule and no address.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecentRefusal {
    pub code: String,
    pub host: Option<String>,
    pub port: Option<u16>,
    pub method: Option<String>,
    /// The path, if the rules of its host did not allow the request.
    pub path: Option<String>,
    pub reason: Option<String>,
    /// The number of refusals, if several were coalesced into one record. `hosts` then lists some of their hosts.
    pub count: Option<u64>,
    #[serde(default)]
    pub hosts: Vec<String>,
    /// Whether the request was allowed, and then went wrong.
    #[serde(default)]
    pub was_allowed: bool,
    /// The secrets whose placeholders were sent without being replaced.
    #[serde(default)]
    pub unreplaced: Vec<String>,
}

impl RecentRefusal {
    /// Returns a session's latest refusals, or `None` if the trail cannot be read.
    pub async fn latest(
        trail: &Trail,
        org: &OrgId,
        session: &SessionId,
        since: Timestamp,
    ) -> Option<Vec<Self>> {
        trail.flush_org(org).await.ok()?;
        let mut found = Vec::new();
        for decision in [Decision::Deny, Decision::Allow] {
            let search = RecordSearch {
                session: Some(session.to_string()),
                decision: Some(decision),
                has_code: true,
                since: Some(since),
                limit: MOST_REFUSALS,
                ..RecordSearch::default()
            };
            let was_allowed = decision == Decision::Allow;
            for mut record in trail.search(org, &search).await.ok()?.records {
                if !record.contains_key("tool") && (!was_allowed || went_wrong(&record)) {
                    if record.get("code").is_none_or(|code| code != "request_not_allowed") {
                        record.remove("path");
                    }
                    record.insert("was_allowed".into(), was_allowed.into());
                    found.extend(serde_json::from_value(record.into()).ok());
                }
            }
        }
        Some(found)
    }
}

/// Whether this is the last record of an allowed request, and reports a problem that the client would want to know of.
fn went_wrong(record: &Map<String, Value>) -> bool {
    let text = |key| record.get(key).and_then(Value::as_str).unwrap_or_default();
    // The client has itself given up whatever was open when the proxy stopped.
    let is_cut = matches!(text("end"), "cut" | "origin_failed") && text("code") != "unavailable";
    let has_hint = record.contains_key("unreplaced") || Denial::comes_of_inspection(text("code"), None);
    is_cut || has_hint && record.contains_key("end")
}

impl Handover {
    fn read(text: &str) -> Option<Self> {
        Some(match text.split_once(' ').unwrap_or((text, "")) {
            ("proxy", "") => Self::Proxy,
            ("dns", "") => Self::Dns,
            ("transparent", "") => Self::Transparent(None),
            ("transparent", dialled) => Self::Transparent(Some(dialled.parse().ok()?)),
            ("time", "") => Self::Time,
            ("refusals", since) => Self::Refusals(since.parse().ok()?),
            _ => return None,
        })
    }
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxy => f.write_str("proxy"),
            Self::Dns => f.write_str("dns"),
            Self::Transparent(None) => f.write_str("transparent"),
            Self::Transparent(Some(dialled)) => write!(f, "transparent {dialled}"),
            Self::Time => f.write_str("time"),
            Self::Refusals(since) => write!(f, "refusals {since}"),
        }
    }
}

/// Serves the handover that `what` names. `early` holds the bytes that came after the forwarder's head.
pub(crate) async fn take(
    conn: Arc<ClientConnection>,
    what: &str,
    mut stream: Transport,
    early: Vec<u8>,
) -> Option<OpenTunnel> {
    let proxy = conn.proxy.clone();
    let peer = conn.peer;
    let Some(handover) = Handover::read(what) else {
        let denial = Denial::BadRequest(format!("this release does not know that {HEADER}"));
        let denial = conn.refuse(&RequestSummary::unreadable(None), denial.into());
        deny_response::lingering_close(&proxy, peer, stream, &deny_response::raw(&denial, false, true)).await;
        return None;
    };
    stream.write_all(ESTABLISHED).await.ok()?;
    let answer = match handover {
        Handover::Proxy => {
            let client_stream = ClientStream::new(stream, early, conn.activity.clone());
            return server::serve(
                ProxyService::at_proxy_port(conn, Auth::PerConnection),
                Box::new(client_stream.clone()),
                client_stream,
            )
            .await;
        }
        // The server's own stub range is not routed in a forwarder's sandbox.
        Handover::Dns => return dns::converse(conn, stream, early, StubRange::default()).await.and(None),
        Handover::Transparent(dialled) => return transparent::open(conn, stream, dialled, early).await,
        Handover::Time => serde_json::to_vec(&Timestamp::now()),
        Handover::Refusals(since) => {
            // This is the only database search that a sandbox's token can ask for, so searches run one at a time and
            // are spaced out.
            let search = async {
                let mut interval = proxy.searching.lock().await;
                interval.tick().await;
                RecentRefusal::latest(&proxy.trail, &conn.session().org.id, &conn.session().id, since).await
            };
            serde_json::to_vec(&timeout(SEARCH_TIME, search).await.ok()??)
        }
    };
    drop(conn);
    deny_response::lingering_close(&proxy, peer, stream, &answer.ok()?).await;
    None
}

//! Decides on a tunnel and reaches its origin. This happens before the 200, while a refusal can still have a status.

use std::sync::Arc;

use lockkeeper_dial::{Connected, Route};
use lockkeeper_policy::{Denial, Target, Traffic};
use tokio::net::TcpStream;

use super::{ServerFirst, Tunnel, TunnelMode, relay::Relay};
use crate::{
    client_stream::has_hung_up,
    connection::ClientConnection,
    flow::{FlowGuard, RequestSummary},
};

/// Admits a tunnel to `target` and chooses its mode. An error has already been recorded.
pub(crate) async fn open(
    conn: &Arc<ClientConnection>,
    target: Target,
    client: &TcpStream,
) -> Result<Box<Tunnel>, Denial> {
    let summary = || RequestSummary::tunnel(target.clone());
    conn.settle_host(&target, Traffic::Tunnel, summary, || has_hung_up(client)).await?;
    conn.session().wait_for_flush().await;
    let mut guard = conn.admit(target, None, true)?;
    let mode = tokio::select! {
        biased;
        mode = choose_mode(&guard) => mode,
        denial = conn.watch() => Err(denial),
    };
    let mode = mode.map_err(|denial| guard.refuse(denial))?;
    conn.activity.touch();
    Ok(Box::new(Tunnel { guard, mode, relay: Relay::new(None), server_first: ServerFirst::Silent }))
}

pub(super) fn must_intercept(guard: &FlowGuard) -> bool {
    guard.allowed.must_inspect() || !guard.flow.secrets.is_empty() || guard.flow.is_for_connector()
}

/// Connects to the origin of a tunnel that is to be relayed unseen.
pub(super) async fn connect_origin(guard: &FlowGuard, route: &Route) -> Result<Connected, Denial> {
    guard.flow.log().dialled = route.first();
    let connected = route.connect().await?;
    let mut log = guard.flow.log();
    log.dialled = connected.dialled;
    log.awaits_opening_record = true;
    log.is_unseen = true;
    Ok(connected)
}

async fn choose_mode(guard: &FlowGuard) -> Result<TunnelMode, Denial> {
    if guard.flow.is_for_tools()
        || guard.flow.sign_in.is_some()
        || guard.allowed.refusal_but_for_files().is_some()
    {
        return Ok(TunnelMode::Local);
    }
    let route = guard.flow.session.org.dialer.route(&guard.allowed).await?;
    // HTTP on port 80 is always read. A parent proxy may refuse a tunnel to that port, and still pass the requests.
    if must_intercept(guard) || route.first().parent_proxy.is_some() && guard.flow.target.port == 80 {
        return Ok(TunnelMode::Intercept(route));
    }
    Ok(TunnelMode::Passthrough(connect_origin(guard, &route).await?))
}

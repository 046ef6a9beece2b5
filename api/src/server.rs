//! The API's listener.

use std::{io, pin::pin, sync::Arc, time::Duration};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use lockkeeper_live::Lobby;
use lockkeeper_policy::Span;
use tokio::{net::TcpListener, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{Api, routes};

/// For a connection that is told to close to finish its request.
const GRACE: Duration = Duration::from_secs(2);

/// Serves at most `connections` at once until `stop`, and then lets open requests finish.
pub async fn serve(
    api: Api,
    listener: std::net::TcpListener,
    connections: usize,
    head_timeout: Span,
    stop: CancellationToken,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let (router, lobby, tasks) = (routes::router(Arc::new(api)), Lobby::new(connections), TaskTracker::new());
    while let Some((stream, _, mut waiting)) = stop.run_until_cancelled(lobby.accept(&listener)).await {
        let (service, stop) = (TowerToHyperService::new(router.clone()), stop.clone());
        tasks.spawn(async move {
            stream.set_nodelay(true).ok();
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(head_timeout.duration())
                .max_header_size(64 << 10);
            let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
            tokio::select! {
                _ = &mut connection => return,
                () = waiting.shown_out() => {}
                () = stop.cancelled() => {}
            }
            connection.as_mut().graceful_shutdown();
            timeout(GRACE, connection).await.ok();
        });
    }
    tasks.close();
    tasks.wait().await;
    Ok(())
}

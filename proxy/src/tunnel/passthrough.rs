//! Waits for a tunnel's first bytes, and relays the tunnel unseen unless those bytes call for interception.

use std::{
    future::poll_fn,
    task::{Context, Poll, ready},
};

use lockkeeper_dial::Transport;
use lockkeeper_policy::{BufferUse, Denial, Refused, Timer, Traffic};
use tokio::io::ReadBuf;

use super::{
    ServerFirst, Tunnel, TunnelMode, TunnelOutcome,
    open::{connect_origin, must_intercept},
    relay::RelayError,
    sniff::{self, Sniffer, TunnelProtocol},
};
use crate::{
    client_stream::{SCRATCH_BYTES, poll_scratch},
    flow::costs,
};

const ONLY_HTTP: Denial =
    Denial::RequestNotAllowed("requests to this host are inspected, so only HTTP can pass");

/// Why a tunnel's protocol was never found.
enum SniffError {
    Refused(Denial),
    Stopped(RelayError),
}

impl Tunnel {
    pub(super) async fn passthrough(&mut self, client: &mut Transport, early: Vec<u8>) -> TunnelOutcome {
        let mut sniffer = Box::new(Sniffer::new(early));
        let protocol = match Box::pin(self.sniff(client, &mut sniffer)).await {
            Ok(protocol) => protocol,
            Err(SniffError::Refused(denial)) => return TunnelOutcome::Refused(denial.into(), sniffer),
            Err(SniffError::Stopped(error)) => return TunnelOutcome::Closed(Err(error)),
        };
        let Some(traffic) = self.unseen_traffic(protocol) else {
            return TunnelOutcome::Intercept(protocol, sniffer.bytes);
        };
        let has_client_spoken = !sniffer.bytes.is_empty();
        if has_client_spoken && let Err(refused) = self.allow_unseen(traffic).await {
            return TunnelOutcome::Refused(refused, sniffer);
        }
        match &mut self.mode {
            TunnelMode::Passthrough(origin) => {
                self.relay.send_first(&self.guard, std::mem::take(&mut sniffer.bytes).into());
                drop(sniffer);
                let relayed =
                    poll_fn(|cx| self.relay.poll(cx, &self.guard, client, &mut origin.stream)).await;
                TunnelOutcome::Closed(relayed)
            }
            _ if has_client_spoken => TunnelOutcome::Refused(ONLY_HTTP.into(), sniffer),
            _ => TunnelOutcome::Closed(Ok(())),
        }
    }

    /// Returns the traffic that the policy must allow for `protocol` to be relayed unseen, or `None` if the tunnel must
    /// be intercepted.
    fn unseen_traffic(&self, protocol: TunnelProtocol) -> Option<Traffic<'static>> {
        let is_passthrough = matches!(self.mode, TunnelMode::Passthrough(_));
        match protocol {
            TunnelProtocol::Http2 => None,
            TunnelProtocol::Http1 if self.guard.flow.target.port == 80 => None,
            TunnelProtocol::Tls | TunnelProtocol::Http1 => is_passthrough.then_some(Traffic::Unseen),
            TunnelProtocol::Foreign => Some(Traffic::Foreign),
        }
    }

    /// Decides on the tunnel again, now that its protocol is known.
    async fn allow_unseen(&mut self, traffic: Traffic<'static>) -> Result<(), Refused> {
        self.guard.carry(traffic)?;
        // Under `report_only`, other protocols are relayed even where HTTP would have been inspected.
        if let TunnelMode::Intercept(route) = &self.mode
            && !must_intercept(&self.guard)
        {
            let origin = Box::pin(connect_origin(&self.guard, route)).await?;
            self.mode = TunnelMode::Passthrough(origin);
            self.guard.conn.session().wake();
        }
        Ok(())
    }

    /// Reads until the tunnel's protocol is known. The sandbox may stay silent for as long as the tunnel may idle. Once
    /// the sandbox begins to send, it must finish its TLS hello or its request's head within the head timeout.
    async fn sniff(
        &mut self,
        client: &mut Transport,
        sniffer: &mut Sniffer,
    ) -> Result<TunnelProtocol, SniffError> {
        let limit = self.guard.conn.proxy.options.head_timeout;
        let mut deadline = None;
        let mut ended = false;
        let mut reservation = self.guard.flow.session.buffers.count(0);
        loop {
            if let Some(protocol) =
                sniffer.judge(&self.guard.flow.target, ended).map_err(SniffError::Refused)?
            {
                return Ok(protocol);
            }
            reservation
                .resize(costs::of_unfinished(sniffer.bytes.len()), BufferUse::Request)
                .map_err(SniffError::Refused)?;
            if deadline.is_none() && !sniffer.bytes.is_empty() {
                deadline = Some(Box::pin(tokio::time::sleep(limit.duration())));
            }
            let read = poll_fn(|cx| {
                if let Poll::Ready(read) = self.poll_client(cx, client, sniffer) {
                    return Poll::Ready(read.map_err(SniffError::Stopped));
                }
                let Some(deadline) = &mut deadline else { return Poll::Pending };
                ready!(deadline.as_mut().poll(cx));
                Poll::Ready(Err(SniffError::Refused(Denial::TimeLimit(Timer::Head, limit))))
            });
            ended = read.await? == 0;
            self.guard.conn.activity.touch();
        }
    }

    /// Reads more from the sandbox, and relays the origin's greeting while it waits.
    fn poll_client(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Transport,
        sniffer: &mut Sniffer,
    ) -> Poll<Result<usize, RelayError>> {
        let read = poll_scratch(client, cx, SCRATCH_BYTES, |_, fresh| {
            sniffer.bytes.extend_from_slice(fresh);
            fresh.len()
        });
        if let Poll::Ready(read) = read {
            return Poll::Ready(read.map_err(|error| RelayError::Client.caused_by(&self.guard, &error)));
        }
        ready!(self.poll_greeting(cx, client))?;
        // The origin has nothing more to relay. The read above has registered the waker for the sandbox's bytes.
        Poll::Pending
    }

    fn poll_greeting(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Transport,
    ) -> Poll<Result<(), RelayError>> {
        let TunnelMode::Passthrough(origin) = &mut self.mode else { return Poll::Ready(Ok(())) };
        if self.server_first == ServerFirst::Silent {
            let mut first = [0; 9];
            let mut first = ReadBuf::new(&mut first);
            ready!(origin.stream.poll_peek(cx, &mut first))
                .map_err(|error| RelayError::Origin.caused_by(&self.guard, &error))?;
            let is_settings = sniff::is_http2_settings(first.filled());
            self.server_first = if is_settings { ServerFirst::Settings } else { ServerFirst::Greeting };
        }
        if self.server_first == ServerFirst::Greeting {
            self.relay.poll_down(cx, &self.guard, client, &mut origin.stream)
        } else {
            Poll::Ready(Ok(()))
        }
    }
}

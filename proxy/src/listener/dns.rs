//! Answers DNS queries in transparent mode. This stub answers from the policy alone, and never asks another server.

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hickory_proto::{
    op::{Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, RData, Record, RecordType},
};
use lockkeeper_dial::{Peer, Transport};
use lockkeeper_policy::{Denial, Host, Need, Refused, StubRange, TOOLS_HOST, Target, Traffic};
use lockkeeper_state::Identity;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UdpSocket,
    time::{Instant, timeout},
};

use crate::{Proxy, connection::ClientConnection, flow::RequestSummary};

/// The lifetime of an answer, in seconds. Policy is checked again at each connection, so a cached answer allows
/// nothing.
const TTL: u32 = 30;
const MOST_WAITING: usize = 4096;
pub(crate) const LARGEST_QUERY: usize = 1232;
/// A client asks for several DNS record types of one name within this time. A refusal is recorded only once for them.
pub(crate) const SAME_LOOKUP: Duration = Duration::from_secs(1);

impl Proxy {
    /// Answers datagrams for as long as the future is polled.
    pub(crate) async fn answer_datagrams(&self, socket: UdpSocket) {
        let mut buffer = vec![0; LARGEST_QUERY];
        // The queries whose session is being read from the store, which must hold up no other.
        let mut waiting = FuturesUnordered::new();
        loop {
            let received = tokio::select! {
                received = socket.recv_from(&mut buffer) => received,
                Some(()) = waiting.next() => continue,
            };
            let Ok((length, from)) = received else { continue };
            let query = buffer.get(..length).unwrap_or_default().to_vec();
            let mut answering = Box::pin(self.answer_datagram(&socket, from, query));
            if answering.as_mut().now_or_never().is_none() && waiting.len() < MOST_WAITING {
                waiting.push(answering);
            }
        }
    }

    async fn answer_datagram(&self, socket: &UdpSocket, from: SocketAddr, query: Vec<u8>) {
        let peer = Peer { ip: from.ip().to_canonical(), accepted: Instant::now() };
        // A client that gets no reply asks again. So there is none if the store cannot be read or the socket is full.
        let Ok(identity) = self.replica.identify_by_address(peer).await else { return };
        if let Some(reply) = self.answer(peer, identity.as_ref(), &query, self.options.stub_range) {
            socket.try_send_to(&reply, from).ok();
        }
    }

    /// Returns the reply to `query`, or `None` if the bytes are not a DNS query.
    fn answer(
        &self,
        peer: Peer,
        identity: Option<&Identity>,
        query: &[u8],
        range: StubRange,
    ) -> Option<Vec<u8>> {
        let asked = Message::from_vec(query)
            .ok()
            .filter(|asked| asked.metadata.message_type == MessageType::Query)?;
        let mut reply = Message::response(asked.metadata.id, asked.metadata.op_code);
        reply.metadata.recursion_desired = asked.metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        reply.add_queries(asked.queries.first().cloned());
        let outcome = match (identity, asked.queries.as_slice()) {
            (None, _) => {
                self.metrics.count_unauthenticated(&Denial::SignInRequired);
                Err(ResponseCode::Refused)
            }
            (Some(identity), [query])
                if asked.metadata.op_code == OpCode::Query && query.query_class == DNSClass::IN =>
            {
                self.look_up(peer, identity, query, range)
            }
            _ => Err(ResponseCode::NotImp),
        };
        match outcome {
            Ok(address) => drop(reply.add_answers(address)),
            Err(code) => reply.metadata.response_code = code,
        }
        reply.to_vec().ok()
    }

    /// An allowed name has one IPv4 address, and no record of any other type.
    fn look_up(
        &self,
        peer: Peer,
        identity: &Identity,
        query: &Query,
        range: StubRange,
    ) -> Result<Option<Record>, ResponseCode> {
        let session = &identity.session;
        let wants_address = query.query_type == RecordType::A;
        // `_http._tcp.example.org`, which apt asks for, is about example.org.
        let is_service = matches!(
            query.query_type,
            RecordType::SRV | RecordType::TXT | RecordType::HTTPS | RecordType::SVCB
        );
        let labels: Vec<_> =
            query.name.iter().skip_while(|label| is_service && label.starts_with(b"_")).collect();
        if query.query_type == RecordType::PTR
            && labels.last().is_some_and(|last| last.eq_ignore_ascii_case(b"arpa"))
        {
            return Err(ResponseCode::NXDomain);
        }
        let name = String::from_utf8(labels.join(&b'.'))
            .ok()
            .filter(|_| labels.iter().all(|label| !label.contains(&b'.')));
        let Some(host) = name.and_then(|name| Host::parse(&name).ok()).filter(|host| host.ip().is_none())
        else {
            let denial = Denial::BadRequest("the name that was looked up is no host's".into());
            self.record_refusal(session, peer, &RequestSummary::lookup(None), denial.into());
            return Err(ResponseCode::NXDomain);
        };
        if let Err(refused) = self.decide_on_name(peer, identity, &host) {
            let is_lasting = !refused.denial.status().is_server_error();
            if self.recent_refusals.is_news((session.id.clone(), host.clone()), Instant::now().into_std()) {
                self.record_refusal(session, peer, &RequestSummary::lookup(Some(host)), refused);
            }
            return Err(if is_lasting { ResponseCode::NXDomain } else { ResponseCode::ServFail });
        }
        // A client such as MongoDB's cannot go on without the record, and says little of why. apt does go on.
        let is_for_the_web = query.name.iter().next().is_some_and(|service| service.starts_with(b"_http"));
        if query.query_type == RecordType::SRV
            && !is_for_the_web
            && self.recent_refusals.is_news((session.id.clone(), host.clone()), Instant::now().into_std())
        {
            let denial = Denial::BadRequest(
                "SRV records are not answered; give the client its servers' own names and ports".into(),
            );
            self.record_refusal(session, peer, &RequestSummary::lookup(Some(host.clone())), denial.into());
        }
        Ok(wants_address.then(|| {
            let address = session.names.lock().address_of(&host, range);
            Record::from_rdata(query.name.clone(), TTL, RData::A(address.into()))
        }))
    }

    /// Allows a name if the policy allows any of its ports, or would ask. Otherwise returns the refusal for port 443.
    fn decide_on_name(&self, peer: Peer, identity: &Identity, host: &Host) -> Result<(), Refused> {
        let policy = identity.session.effective_policy();
        policy.check_may_connect()?;
        self.replica.check_identity(peer, identity, Instant::now())?;
        let decide = |port| -> Result<(), Refused> {
            let target = Target { host: host.clone(), port };
            let decision = if host.as_str() != TOOLS_HOST && self.local_handler(&policy, &target).is_some() {
                policy.decide_on_provider(&target, Traffic::Tunnel)
            } else {
                policy.decide(&target, Traffic::Tunnel)
            };
            match decision {
                // The person is asked when the client connects, since only then is the port known.
                Err(Refused { need: Some(Need::HostAnswer), .. }) if policy.spec().person().is_some() => {}
                decision => drop(decision?),
            }
            match host.as_str() {
                TOOLS_HOST => Ok(()),
                _ => Ok(identity.session.org.dialer.check_name(&target)?),
            }
        };
        if policy.ports_to_try(host).into_iter().any(|port| decide(port).is_ok()) {
            Ok(())
        } else {
            decide(443)
        }
    }
}

/// Serves DNS over TCP until the client closes or falls silent. `early` holds the bytes that have already been read.
pub(crate) async fn converse(
    conn: Arc<ClientConnection>,
    stream: Transport,
    early: Vec<u8>,
    range: StubRange,
) -> Option<()> {
    let (from, mut to) = tokio::io::split(stream);
    let mut from = early.as_slice().chain(from);
    loop {
        let exchange = async {
            let query = read_message(&mut from).await.ok()?;
            let reply = conn.proxy.answer(conn.peer, Some(&conn.identity), &query, range)?;
            write_message(&mut to, &reply).await.ok()
        };
        tokio::select! {
            done = timeout(conn.proxy.options.head_timeout.duration(), exchange) => done.ok()??,
            _ = conn.watch() => return None,
        }
        conn.activity.touch();
    }
}

/// Reads one message, which is preceded by its length (RFC 1035, section 4.2.2).
pub(crate) async fn read_message(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = usize::from(from.read_u16().await?);
    if length > LARGEST_QUERY {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    from.read_exact(&mut message).await.map(|_| message)
}

pub(crate) async fn write_message(to: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    to.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await?;
    to.flush().await
}

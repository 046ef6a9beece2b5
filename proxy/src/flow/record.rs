//! Writes the audit records of flows and of refusals.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use http::{Method, Uri};
use jiff::Timestamp;
use lockkeeper_audit::RecordPermit;
use lockkeeper_credentials::Scrubber;
use lockkeeper_dial::Peer;
use lockkeeper_policy::{
    AlertKind, Content, Decision, Denial, End, Host, Kind, PackageFacts, Record, Refused, Target, TraceParent,
};
use lockkeeper_state::{Direction, Session};

use super::Flow;
use crate::{Proxy, connection::ClientConnection, listener::first_request::target_of};

/// The statuses with which an origin answers a client that has shown no certificate. The last two are nginx's.
const WANTING_CERTIFICATE: [u16; 5] = [400, 401, 403, 495, 496];

/// What a client asked for, as far as the proxy could read it.
#[derive(Clone)]
pub(crate) struct RequestSummary {
    kind: Kind,
    host: Option<Host>,
    port: Option<u16>,
    /// The method and path.
    request: Option<(Method, String)>,
    trace: Option<Box<TraceParent>>,
    is_transparent: bool,
}

impl RequestSummary {
    /// A request whose head could not be read.
    pub fn unreadable(target: Option<Target>) -> Self {
        Self::to(target, None)
    }

    pub fn of(method: &Method, uri: &Uri, target: Option<Target>) -> Self {
        Self::to(target, (method != Method::CONNECT).then(|| (method.clone(), uri.path().to_owned())))
    }

    /// A request at the proxy's own port, which names its target itself.
    pub fn at_proxy_port(method: &Method, uri: &Uri) -> Self {
        Self::of(method, uri, target_of(method, uri).ok())
    }

    pub fn tunnel(target: Target) -> Self {
        Self::to(Some(target), None)
    }

    /// A transparent connection whose host is not known.
    pub fn nameless(port: Option<u16>) -> Self {
        Self { port, is_transparent: true, ..Self::to(None, None) }
    }

    pub fn lookup(host: Option<Host>) -> Self {
        Self { kind: Kind::Lookup, host, ..Self::to(None, None) }
    }

    fn to(target: Option<Target>, request: Option<(Method, String)>) -> Self {
        let (host, port) = target.map(|target| (target.host, target.port)).unzip();
        Self {
            kind: if request.is_some() { Kind::Request } else { Kind::Tunnel },
            host,
            port,
            request,
            trace: None,
            is_transparent: false,
        }
    }

    pub fn transparent(self, is_transparent: bool) -> Self {
        Self { is_transparent, ..self }
    }
}

impl Proxy {
    /// Records the refusal of something that was never admitted.
    pub(crate) fn record_refusal(
        &self,
        session: &Arc<Session>,
        peer: Peer,
        summary: &RequestSummary,
        refused: Refused,
    ) -> Denial {
        let spec = session.spec();
        let reason = refused.denial.to_string();
        let masked = summary.request.as_ref().and_then(|(_, path)| self.without_secrets(session, path));
        let request =
            summary.request.as_ref().map(|(method, path)| (method, masked.as_ref().unwrap_or(path).as_str()));
        let record = about(Timestamp::now(), peer, None, request).of_session(&session.id, &spec);
        let record = Record {
            kind: summary.kind,
            host: summary.host.as_ref().map(Host::as_str),
            port: summary.port,
            transparent: summary.is_transparent,
            traceparent: summary.trace.as_deref(),
            decision: Decision::Deny,
            end: Some(End::Refused),
            ..because(record, &refused, &reason)
        };
        self.metrics.count(&record, Some(refused.denial.code()));
        self.trail.buffer(&session.org.id).refuse(&record);
        refused.denial
    }

    /// Returns `path` with the session's secrets masked, or `None` if it holds none. A sandbox may have learnt a secret
    /// elsewhere and put it in a path.
    pub(crate) fn without_secrets(&self, session: &Arc<Session>, path: &str) -> Option<String> {
        let policy = session.effective_policy();
        let mut granted = Scrubber::new(
            policy
                .secrets()
                .filter(|secret| secret.value.is_some())
                .filter_map(|secret| self.credentials.secrets.held(session, secret).ok().flatten()),
        );
        granted.scrub_whole(path.as_bytes()).map(|masked| String::from_utf8_lossy(&masked).into_owned())
    }
}

impl Flow {
    pub fn summary(&self) -> RequestSummary {
        let request =
            self.request.as_ref().map(|request| (request.method().clone(), request.path().to_owned()));
        let trace = self.request.as_ref().and_then(|request| request.trace().copied().map(Box::new));
        RequestSummary { trace, ..RequestSummary::to(Some(self.target.clone()), request) }
    }

    /// Writes the flow's opening record. If the trail has no room, the next review tries again.
    pub fn record_opening(&self, conn: &ClientConnection) {
        if let Ok(record_permit) = conn.audit_buffer.reserve() {
            self.log().has_opening_record = true;
            let kind = if self.is_request() { Kind::RequestOpened } else { Kind::TunnelOpened };
            self.describe(conn, None, |record, _| record_permit.write(&Record { kind, ..record }));
        }
    }

    /// Writes an `uploading` record if one is due, so that an upload counts, and can raise an alert, before it is over.
    pub fn record_progress(&self, conn: &ClientConnection) {
        let Ok(record_permit) = conn.audit_buffer.reserve() else { return };
        let age = self.started.elapsed();
        let due = self.log().noted.take_due(self.moved(Direction::Up), self.moved(Direction::Down), age);
        let Some((up, down)) = due else { return };
        self.describe(conn, None, |record, _| {
            record_permit.write(&Record {
                kind: Kind::Uploading,
                noted_up: Some(up),
                noted_down: Some(down).filter(|down| *down > 0),
                opened: false,
                duration_ms: age.as_millis().try_into().ok(),
                code: None,
                ..record
            })
        });
    }

    /// With `refused`, the flow is recorded as refused for that reason, however it has ended.
    pub(super) fn record_end(
        &self,
        conn: &ClientConnection,
        record_permit: &RecordPermit,
        end: End,
        refused: Option<&Refused>,
    ) {
        let cut = refused.or(self.cut_for().filter(|_| end != End::Complete));
        let end = match (end, cut.map(|cut| &cut.denial)) {
            _ if refused.is_some() => End::Refused,
            (End::Cut | End::ClientClosed, Some(Denial::BodyEndedEarly)) => End::ClientClosed,
            (End::ClientClosed, Some(_)) => End::Cut,
            _ => end,
        };
        self.describe(conn, cut, |record, code| {
            let is_refused = end == End::Refused;
            let record = Record {
                decision: if is_refused { Decision::Deny } else { Decision::Allow },
                // A head is charged before it is sent. A refused head is never sent, so it is left out.
                bytes_up: if is_refused { record.noted_up.unwrap_or(0) } else { self.moved(Direction::Up) },
                bytes_down: self.moved(Direction::Down),
                duration_ms: self.started.elapsed().as_millis().try_into().ok(),
                end: Some(end),
                ..record
            };
            conn.proxy.metrics.count(&record, code);
            // Refusals may be coalesced, which loses their byte counts. So a refusal with bytes gets its own record.
            if is_refused && !record.opened && record.bytes_down == 0 {
                conn.audit_buffer.refuse(&record);
            } else {
                record_permit.write(&record);
            }
        });
    }

    fn describe(
        &self,
        conn: &ClientConnection,
        cut: Option<&Refused>,
        write: impl FnOnce(Record<'_>, Option<&'static str>),
    ) {
        let log = self.log();
        let spec = self.session.spec();
        let waived = log.allowed.as_ref().and_then(|allowed| allowed.waived());
        let lacks_certificate = Refused::from(Denial::ClientCertificateRequired);
        let was_refused_for_certificate = log.was_asked_for_certificate
            && log.status.is_some_and(|status| WANTING_CERTIFICATE.contains(&status));
        let reached = log.reached.as_deref().cloned().map(Refused::from);
        let refused =
            cut.or(waived).or(reached.as_ref()).or(was_refused_for_certificate.then_some(&lacks_certificate));
        let reason = refused.map(|refused| refused.denial.to_string()).unwrap_or_default();
        let code = (cut.map(|cut| cut.denial.code()))
            .or((!log.echoed.is_empty()).then_some(AlertKind::SecretEchoed.as_str()))
            .or(log.was_guessed_at.then_some("secret_guessed_at"))
            .or(refused.map(|refused| refused.denial.code()))
            .or((!log.unreplaced.is_empty()).then_some("placeholder_not_replaced"));
        let [secrets, echoed, unreplaced] = [&log.injected, &log.echoed, &log.unreplaced]
            .map(|names| Vec::from_iter(names.iter().map(String::as_str)));

        let masked = self
            .request
            .as_ref()
            .and_then(|request| conn.proxy.without_secrets(&self.session, request.path()));
        let request = self
            .request
            .as_ref()
            .map(|request| (request.method(), masked.as_deref().unwrap_or(request.path())));
        let package = log.package.as_deref().map(|facts| PackageFacts {
            package: conn
                .proxy
                .without_secrets(&self.session, &facts.package)
                .unwrap_or_else(|| facts.package.clone()),
            ..facts.clone()
        });
        let content = self.request.as_ref().and_then(|request| request.content()).map(Content::facts);
        let record = Record {
            approval: log.approval.as_ref(),
            content: content.as_ref(),
            package: package.as_ref(),
            rule: log.allowed.as_ref().map(|allowed| allowed.rule()),
            report_only: waived.is_some(),
            transparent: conn.is_transparent.load(SeqCst),
            address: log.dialled.address,
            parent_proxy: log.dialled.parent_proxy,
            traceparent: self.request.as_ref().and_then(|request| request.trace()),
            status: log.status,
            secrets: &secrets,
            connector: log
                .local_request
                .as_deref()
                .and_then(|request| request.connector())
                .or(log.connector.as_deref()),
            echoed: &echoed,
            unreplaced: &unreplaced,
            client_certificate_asked: log.was_asked_for_certificate,
            guessed_at: log.was_guessed_at,
            noted_up: Some(log.noted.up).filter(|noted| *noted > 0),
            noted_down: Some(log.noted.down).filter(|noted| *noted > 0),
            opened: log.has_opening_record,
            ..about(self.time, conn.peer, Some(&self.target), request).of_session(&self.session.id, &spec)
        };
        let record = match refused {
            Some(refused) => because(record, refused, &reason),
            None => record,
        };
        write(Record { code, ..record }, code);
    }
}

fn about<'a>(
    time: Timestamp,
    peer: Peer,
    target: Option<&'a Target>,
    request: Option<(&'a Method, &'a str)>,
) -> Record<'a> {
    let first = |text: &'a str, bytes| text.get(..text.floor_char_boundary(bytes));
    Record {
        source: Some(peer.ip),
        host: target.map(|target| target.host.as_str()),
        port: target.map(|target| target.port),
        method: request.and_then(|(method, _)| first(method.as_str(), 32)),
        path: request.map(|(_, path)| path),
        ..Record::new(time, if request.is_some() { Kind::Request } else { Kind::Tunnel })
    }
}

fn because<'a>(record: Record<'a>, refused: &'a Refused, reason: &'a str) -> Record<'a> {
    Record {
        code: Some(refused.denial.code()),
        reason: Some(reason),
        limit: refused.denial.limit(),
        rule: refused.rule.as_deref().or(record.rule),
        approval: if let Denial::ApprovalPending(link) = &refused.denial {
            Some(&link.id)
        } else {
            record.approval
        },
        near_miss: refused.near_miss.as_deref(),
        ..record
    }
}

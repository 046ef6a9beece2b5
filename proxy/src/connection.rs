//! Admits the flows of one authenticated connection, and watches the connection until it must close.
//!
//! "The watch" is the future of [`ClientConnection::watch`], which runs beside whatever serves the connection.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use http::request;
use lockkeeper_audit::OrgBuffer;
use lockkeeper_dial::Peer;
use lockkeeper_policy::{BufferUse, Denial, Refused, Request, Reservation, Target, Timer};
use lockkeeper_state::{ConnectionPermit, EffectivePolicy, Identity, Session};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Proxy,
    client_stream::Activity,
    flow::{Flow, FlowGuard, RequestSummary, costs},
};

/// A flow that is still open after this long gets an opening record.
pub(crate) const LONG_FLOW: Duration = Duration::from_secs(1);

/// A connection that has authenticated as a session, and holds one of that session's connection permits.
pub(crate) struct ClientConnection {
    pub proxy: Arc<Proxy>,
    pub peer: Peer,
    pub activity: Arc<Activity>,
    pub audit_buffer: Arc<OrgBuffer>,
    pub identity: Identity,
    pub is_transparent: AtomicBool,
    /// Whether the connection's requests are HTTP/2 streams, so that one can be cut while the others go on.
    pub is_multiplexed: AtomicBool,
    /// The memory of the heads and trailers that hyper has been given since the connection last had nothing to write.
    unwritten_heads: Mutex<Reservation>,
    /// The open flows. The lock is held while a new flow is decided and while all flows are reviewed, so that no change
    /// of policy falls between the two.
    pub flows: Mutex<Vec<Arc<Flow>>>,
    _permit: ConnectionPermit,
}

impl ClientConnection {
    pub fn begin(
        proxy: Arc<Proxy>,
        peer: Peer,
        identity: Identity,
        activity: Arc<Activity>,
    ) -> Result<Arc<Self>, Denial> {
        let policy = identity.session.effective_policy();
        policy.check_may_connect()?;
        identity.session.buffers.set_limit(policy.limits().buffered);
        let unwritten_heads = Mutex::new(identity.session.buffers.count(0));
        let permit = proxy.replica.capacity.connection_permit(&identity.session, peer.ip)?;
        let audit_buffer = proxy.trail.buffer(&identity.session.org.id);
        Ok(Arc::new(Self {
            proxy,
            peer,
            activity,
            audit_buffer,
            identity,
            is_transparent: false.into(),
            is_multiplexed: false.into(),
            unwritten_heads,
            flows: Mutex::default(),
            _permit: permit,
        }))
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.identity.session
    }

    /// Returns what the rules need to know of a request to `target`.
    pub fn as_judged(&self, target: &Target, head: &request::Parts, has_body: bool) -> Request {
        let has_indexes = self.session().effective_policy().has_package_rules();
        let listed =
            has_indexes.then(|| self.proxy.listings.package_at(&self.session().id, target, head.uri.path()));
        Request::new(&head.method, &head.uri, &head.headers).with_body(has_body).for_package(listed.flatten())
    }

    /// Decides on a tunnel, or on a `request` with its cost in memory, and takes budget and audit space for it. A
    /// refusal is recorded.
    pub fn admit(
        self: &Arc<Self>,
        target: Target,
        request: Option<(Request, u64)>,
        counts_as_request: bool,
    ) -> Result<FlowGuard, Denial> {
        let (request, cost) = request.unzip();
        let mut flows = self.flows.lock();
        let policy = self.session().effective_policy();
        let now = Instant::now();
        let session = self.session().clone();
        let activity = self.activity.clone();
        let handler = self.proxy.local_handler(&policy, &target).cloned();
        let flow = Arc::new(Flow::new(session, &policy, handler, target, request, activity, now));
        let admit = || -> Result<FlowGuard, Refused> {
            self.check_may_connect(&policy, now)?;
            let allowed = flow.decide(&policy)?;
            if let Some(refused) = allowed.refusal_but_for_files().filter(|_| !flow.is_own()) {
                self.session().org.dialer.check_unresolved(&flow.target).map_err(|_| refused.clone())?;
                if !flow.is_request() && !self.session().may_try_for_files(&flow.target.host, now) {
                    return Err(refused.clone());
                }
            }
            flow.check_budget()?;
            let buffers = &self.session().buffers;
            let reservation =
                cost.map_or_else(|| Ok(buffers.count(0)), |cost| buffers.reserve(cost, BufferUse::Request))?;
            // An HTTP/2 stream that runs beside another may need an origin connection of its own.
            let is_beside_another = !flow.is_own() && flows.iter().any(|other| other.is_request());
            let permit = is_beside_another
                .then(|| self.proxy.replica.capacity.connection_permit(self.session(), self.peer.ip))
                .transpose()?;
            if counts_as_request {
                policy.check_rate()?;
            }
            let record_permit = self.audit_buffer.reserve()?;
            if counts_as_request {
                self.session().count_request()?;
            }
            Ok(FlowGuard::new(self.clone(), flow.clone(), allowed, record_permit, permit, reservation))
        };
        let guard = admit().map_err(|refused| self.refuse(&flow.summary(), refused))?;
        flows.reserve_exact(1);
        flows.push(flow);
        Ok(guard)
    }

    pub fn refuse(&self, summary: &RequestSummary, refused: Refused) -> Denial {
        let summary = summary.clone().transparent(self.is_transparent.load(SeqCst));
        self.proxy.record_refusal(self.session(), self.peer, &summary, refused)
    }

    /// Counts a response's head or trailers against the session's memory until they are written. Flow control does not
    /// apply to heads, so they could pile up for a sandbox that reads nothing.
    pub fn hold_until_written(&self, bytes: u64) {
        if self.is_multiplexed.load(SeqCst) || bytes > costs::USUAL_HEAD as u64 {
            self.unwritten_heads.lock().add(bytes + costs::REFUSAL);
        }
    }

    /// Releases the memory of the heads that have been written. Call this after the connection has been polled.
    pub fn release_written(&self, is_blocked: impl FnOnce() -> bool) {
        let mut heads = self.unwritten_heads.lock();
        if heads.bytes() > 0 && !is_blocked() {
            heads.shrink_to(0);
        }
    }

    /// Completes when the connection must close, and says why.
    pub async fn watch(&self) -> Denial {
        loop {
            if let Err(denial) = self.watch_for(Duration::MAX).await {
                return denial;
            }
        }
    }

    /// Reviews the connection, then waits until the verdict may have changed or `longest` has passed. On an error, the
    /// connection's flows have been cut.
    pub async fn watch_for(&self, longest: Duration) -> Result<(), Denial> {
        let changed = self.session().changed();
        let wait = self.review_or_cut()?.min(longest);
        tokio::select! {
            () = changed => {}
            () = self.activity.uploaded.notified() => {}
            () = tokio::time::sleep(wait) => {}
        }
        Ok(())
    }

    fn review_or_cut(&self) -> Result<Duration, Denial> {
        let flows = self.flows.lock();
        let refused = match self.review(&flows, Instant::now()) {
            Ok(wait) => return Ok(wait),
            Err(refused) => refused,
        };
        // If a tunnel has open requests, they are cut in its place, and their records give the reason.
        let has_requests = flows.iter().any(|flow| flow.is_request());
        for flow in flows.iter().filter(|flow| flow.is_request() == has_requests) {
            flow.cut(refused.clone());
        }
        Err(refused.denial)
    }

    /// Checks the connection and its flows against the present policy, and writes the records that are due. Returns the
    /// time until the next deadline.
    fn review(&self, flows: &[Arc<Flow>], now: Instant) -> Result<Duration, Refused> {
        let policy = self.session().effective_policy();
        self.check_may_connect(&policy, now)?;
        let limits = policy.limits();
        let left = |timer, limit: lockkeeper_policy::HumanDuration, since| {
            let left = limit.duration().saturating_sub(now.saturating_duration_since(since));
            Some(left).filter(|left| !left.is_zero()).ok_or(Denial::TimeLimit(timer, limit))
        };
        let oldest = flows.first().map_or(now, |flow| flow.started);
        // A language model may think for longer than `idle` before it sends its first byte.
        let quiet_since =
            if flows.iter().any(|flow| flow.awaits_reply()) { now } else { self.activity.last() };
        let mut wait =
            left(Timer::Duration, limits.duration, oldest)?.min(left(Timer::Idle, limits.idle, quiet_since)?);
        for flow in flows {
            match flow.review(&policy, &limits, &self.proxy.credentials.secrets) {
                Err(refused) if flow.is_request() && self.is_multiplexed.load(SeqCst) => {
                    drop(flow.cut(refused))
                }
                reviewed => reviewed?,
            }
            match (flow.started + LONG_FLOW).checked_duration_since(now) {
                Some(until_long) if flow.awaits_opening_record() => wait = wait.min(until_long),
                None if flow.awaits_opening_record() => flow.record_opening(self),
                _ => {}
            }
            if flow.is_recorded_as_open() && flow.has_unnoted_upload() {
                flow.record_progress(self);
                wait = wait.min(LONG_FLOW);
            }
        }
        Ok(wait)
    }

    fn check_may_connect(&self, policy: &EffectivePolicy, now: Instant) -> Result<(), Denial> {
        policy.check_may_connect()?;
        self.proxy.replica.check_identity(self.peer, &self.identity, now)?;
        if self.proxy.stopping.load(SeqCst) {
            Err(Denial::Unavailable("the proxy is shutting down"))
        } else {
            Ok(())
        }
    }
}

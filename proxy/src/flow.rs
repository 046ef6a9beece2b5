//! Holds the state of one admitted request or tunnel: the decision on it, and whether it has been cut.

pub(crate) mod costs;
mod guard;
mod meter;
mod progress;
mod record;
mod secrets;

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use jiff::Timestamp;
use lockkeeper_credentials::{Scrubber, SecretCache};
use lockkeeper_policy::{
    Allowed, CallId, Denial, Limits, Need, PackageFacts, Refused, Request, TOOLS_HOST, Target, Traffic,
};
use lockkeeper_state::{Direction, EffectivePolicy, SecretRow, Session};
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};

pub(crate) use self::{
    guard::FlowGuard,
    record::RequestSummary,
    secrets::{BoundConnector, not_for_actor},
};
use self::{meter::ByteMeter, progress::RecordedProgress, secrets::BoundSecrets};
use crate::{LocalHandler, LocalRequest, client_stream::Activity};

pub(crate) const NOW_REBUILT: Denial =
    Denial::RequestNotAllowed("a rule for packages covers this request now; send it again");

/// The state of a request or tunnel that its guard, its bodies and the connection's watch all share.
pub(crate) struct Flow {
    pub session: Arc<Session>,
    pub target: Target,
    /// `None` for a tunnel.
    pub request: Option<Box<Request>>,
    pub secrets: BoundSecrets,
    /// The handler that answers requests to the target, if they are not forwarded.
    pub handler: Option<Arc<dyn LocalHandler>>,
    /// The secret whose token endpoint the flow is for. The proxy answers an SDK's sign-in there itself.
    pub sign_in: Option<Arc<SecretRow>>,
    pub started: Instant,
    time: Timestamp,
    up: ByteMeter,
    down: ByteMeter,
    /// Whether the flow has been decided under the policy for a session that holds private data.
    is_private: AtomicBool,
    /// Whether the flow is a request for which no byte of the reply's body has come yet.
    is_unanswered: AtomicBool,
    is_uploading: AtomicBool,
    /// Whether the trail covers every byte that the flow has uploaded. If so, the next uploaded byte wakes the watch.
    is_all_noted: AtomicBool,
    activity: Arc<Activity>,
    cut: OnceLock<Box<Refused>>,
    on_cut: Notify,
    log: Mutex<FlowLog>,
}

/// The facts that are gathered while a flow runs, for its record.
#[derive(Default)]
pub(crate) struct FlowLog {
    pub dialled: lockkeeper_dial::Dialled,
    pub status: Option<u16>,
    pub injected: Vec<String>,
    /// The connector whose token has been set on a forwarded request.
    pub connector: Option<String>,
    pub unreplaced: Vec<String>,
    pub was_asked_for_certificate: bool,
    /// Whether the flow is a tunnel whose bytes are relayed unseen, or are about to be.
    pub is_unseen: bool,
    pub local_request: Option<Arc<dyn LocalRequest>>,
    echoed: Vec<String>,
    was_guessed_at: bool,
    /// Whether the flow is to get an opening record if it lasts long enough.
    pub awaits_opening_record: bool,
    pub has_opening_record: bool,
    /// The card that the request has been held for.
    pub approval: Option<CallId>,
    pub package: Option<Box<PackageFacts>>,
    /// Whether the request has turned out to be for a file that an index lists.
    pub is_listed: bool,
    /// A limit that this flow has reached, and that will refuse the next.
    pub reached: Option<Box<Denial>>,
    is_held: bool,
    noted: RecordedProgress,
    allowed: Option<Allowed>,
    carried: Option<Traffic<'static>>,
}

impl Flow {
    pub fn new(
        session: Arc<Session>,
        policy: &EffectivePolicy,
        handler: Option<Arc<dyn LocalHandler>>,
        target: Target,
        request: Option<Request>,
        activity: Arc<Activity>,
        now: Instant,
    ) -> Self {
        let traffic = request.as_ref().map_or(Traffic::Tunnel, Traffic::Request);
        let flow = Self {
            secrets: BoundSecrets::new(&session, policy, &target),
            sign_in: policy.sign_in_at(&target, traffic).cloned(),
            session,
            handler,
            target,
            is_unanswered: request.is_some().into(),
            is_uploading: false.into(),
            is_all_noted: false.into(),
            activity,
            request: request.map(Box::new),
            started: now,
            time: Timestamp::now(),
            up: ByteMeter::default(),
            down: ByteMeter::default(),
            is_private: policy.spec().private.into(),
            cut: OnceLock::new(),
            on_cut: Notify::new(),
            log: Mutex::default(),
        };
        flow.set_caps(&policy.limits());
        flow
    }

    pub fn is_request(&self) -> bool {
        self.request.is_some()
    }

    /// Whether the flow is a request that the proxy has made in place of the sandbox's.
    pub fn is_own(&self) -> bool {
        self.request.as_ref().is_some_and(|request| request.is_own())
    }

    pub fn is_for_tools(&self) -> bool {
        self.target.host.as_str() == TOOLS_HOST
    }

    /// Whether the target is the API of a connector that the session has been granted.
    pub fn is_for_connector(&self) -> bool {
        self.handler.is_some() && !self.is_for_tools()
    }

    /// Whether requests to the target are answered in this process. The MCP endpoint's name is never dialled.
    pub fn is_local(&self) -> bool {
        self.handler.is_some() || self.is_for_tools()
    }

    /// Whether the sandbox has sent all of its request and is waiting for the origin.
    pub fn awaits_reply(&self) -> bool {
        self.is_unanswered() && !self.is_uploading.load(Relaxed)
    }

    fn is_unanswered(&self) -> bool {
        self.is_unanswered.load(Relaxed)
    }

    fn set_answered(&self) {
        self.is_unanswered.store(false, Relaxed);
    }

    pub fn set_uploading(&self, is_uploading: bool) {
        self.is_uploading.store(is_uploading, Relaxed);
    }

    pub fn log(&self) -> MutexGuard<'_, FlowLog> {
        self.log.lock()
    }

    fn carry(&self, traffic: Traffic<'static>) {
        self.log().carried = Some(traffic);
    }

    /// Whether the rules cannot allow the request until its body has been read, or its person has approved it. Such a
    /// flow has been admitted only as far as its host goes, and must not be sent before [`FlowGuard::release_hold`].
    pub fn is_held(&self) -> bool {
        self.log().is_held
    }

    pub fn decide(&self, policy: &EffectivePolicy) -> Result<Allowed, Refused> {
        let mut log = self.log();
        let traffic =
            self.request.as_deref().map(Traffic::Request).or(log.carried).unwrap_or(Traffic::Tunnel);
        let allowed = if self.is_for_connector() && self.sign_in.is_none() {
            policy.decide_on_provider(&self.target, traffic)?
        } else {
            match policy.decide(&self.target, traffic) {
                // Only a new flow can be held. A request that is on its way is cut, if a new rule would have held it.
                Err(Refused { need: Some(Need::Content(_) | Need::Approval), .. })
                    if log.is_held || log.allowed.is_none() =>
                {
                    log.is_held = true;
                    return policy.decide(&self.target, Traffic::Tunnel);
                }
                decision => decision?,
            }
        };
        // A request that has been admitted for forwarding cannot be rebuilt any more.
        let is_forwarded =
            log.is_held || log.allowed.as_ref().is_some_and(|first| first.package_requests().is_empty());
        if is_forwarded && !self.is_own() && !allowed.package_requests().is_empty() {
            return Err(NOW_REBUILT.into());
        }
        // Nor can a tunnel that may have reached its origin go on as one that is for packages' files alone.
        if let Some(refused) = allowed.refusal_but_for_files().filter(|_| !self.is_request())
            && log.allowed.as_ref().is_some_and(|first| first.refusal_but_for_files().is_none())
        {
            return Err(refused.clone());
        }
        // The record keeps the rule that first allowed the flow, unless there is a waived refusal to report.
        if log.allowed.as_ref().is_none_or(|first| first.waived().is_none() && allowed.waived().is_some()) {
            log.allowed = Some(allowed.clone());
        }
        Ok(allowed)
    }

    /// Judges an open flow by the present policy and limits.
    pub fn review(
        &self,
        policy: &EffectivePolicy,
        limits: &Limits,
        cache: &SecretCache,
    ) -> Result<(), Refused> {
        self.decide(policy)?;
        if let Some(request) = &self.log().local_request {
            request.check()?;
        }
        self.set_caps(limits);
        for direction in [Direction::Up, Direction::Down] {
            self.check_room(direction, 0)?;
        }
        if self.sign_in.is_none() && self.is_request() || self.log().is_unseen {
            self.secrets.review(&self.session, policy, &self.target, cache)?;
        }
        Ok(())
    }

    /// Stops the flow. Returns the first reason for which the flow was cut.
    pub fn cut(&self, refused: Refused) -> Denial {
        let first = self.cut.get_or_init(|| Box::new(refused));
        self.on_cut.notify_waiters();
        first.denial.clone()
    }

    fn cut_for(&self) -> Option<&Refused> {
        self.cut.get().map(Box::as_ref)
    }

    pub fn check_cut(&self) -> Result<(), Denial> {
        self.cut_for().map_or(Ok(()), |refused| Err(refused.denial.clone()))
    }

    pub async fn until_cut(&self) -> Denial {
        loop {
            let notified = self.on_cut.notified();
            match self.check_cut() {
                Ok(()) => notified.await,
                Err(denial) => return denial,
            }
        }
    }

    pub fn awaits_opening_record(&self) -> bool {
        let log = self.log();
        log.awaits_opening_record && !log.has_opening_record
    }

    /// Notes the echoes and guesses that a scrubber has seen. Cuts the flow if the scrubber is overwhelmed.
    pub fn note_scrubbing(&self, scrubber: &Scrubber) {
        let mut log = self.log();
        log.was_guessed_at = scrubber.was_guessed_at();
        for name in scrubber.echoed() {
            if !log.echoed.iter().any(|known| known == name) {
                log.echoed.push(name.to_owned());
            }
        }
        if scrubber.is_overwhelmed() {
            self.cut(
                Denial::UpstreamFailed("sent a reply that is too like a secret to be checked in time").into(),
            );
        }
    }

    /// Whether the flow has an opening record and still counts its own bytes. An intercepted tunnel does not, since its
    /// requests have records of their own.
    pub fn is_recorded_as_open(&self) -> bool {
        let log = self.log();
        log.awaits_opening_record && log.has_opening_record
    }

    /// Decides on the flow again if its session has become private. The watch would cut the flow too, but private data
    /// could be on its way before the watch has run.
    pub fn check_guard(&self) -> Result<(), Refused> {
        self.session.check_guard()?;
        if !self.is_private.load(Relaxed) && self.session.is_private() {
            self.decide(&self.session.effective_policy())?;
            self.is_private.store(true, Relaxed);
        }
        Ok(())
    }
}

//! Owns a flow, and writes the flow's record when it ends.

use std::sync::Arc;

use lockkeeper_audit::RecordPermit;
use lockkeeper_policy::{Allowed, BufferUse, Denial, End, Refused, Request, Reservation, Traffic};
use lockkeeper_state::ConnectionPermit;

use super::{Flow, NOW_REBUILT, costs};
use crate::connection::ClientConnection;

/// Holding a guard means that the policy has allowed the flow, and that the trail has room for the flow's record. The
/// record is written when the guard is closed or dropped, however that comes about.
pub(crate) struct FlowGuard {
    pub conn: Arc<ClientConnection>,
    pub flow: Arc<Flow>,
    pub allowed: Allowed,
    /// Whether `reservation` covers all that an HTTP/2 origin can send ahead with a wide window.
    pub has_wide_window: bool,
    reservation: Reservation,
    /// `None` once the record has been written, or once the flow is known to need no record.
    record_permit: Option<RecordPermit>,
    /// How the flow ended. This starts as `ClientClosed`, and every orderly exit overwrites it.
    end: End,
    _extra_permit: Option<ConnectionPermit>,
}

impl FlowGuard {
    pub fn new(
        conn: Arc<ClientConnection>,
        flow: Arc<Flow>,
        allowed: Allowed,
        record_permit: RecordPermit,
        extra_permit: Option<ConnectionPermit>,
        reservation: Reservation,
    ) -> Self {
        Self {
            conn,
            flow,
            allowed,
            has_wide_window: false,
            reservation,
            record_permit: Some(record_permit),
            end: End::ClientClosed,
            _extra_permit: extra_permit,
        }
    }

    /// Decides on a tunnel again, now that its kind of traffic is known.
    pub fn carry(&mut self, traffic: Traffic<'static>) -> Result<(), Refused> {
        self.flow.carry(traffic);
        self.allowed = self.flow.decide(&self.conn.session().effective_policy())?;
        Ok(())
    }

    /// Decides on a held request by the present policy, and ends the hold if the request is allowed.
    pub fn release_hold(&mut self, request: &Request) -> Result<(), Refused> {
        let policy = self.conn.session().effective_policy();
        policy.check_may_connect()?;
        self.allowed = policy.decide(&self.flow.target, Traffic::Request(request))?;
        if !self.allowed.package_requests().is_empty() {
            return Err(NOW_REBUILT.into());
        }
        let mut log = self.flow.log();
        log.is_held = false;
        log.allowed = Some(self.allowed.clone());
        drop(log);
        self.flow.review(&policy, &policy.limits(), &self.conn.proxy.credentials.secrets)
    }

    /// Sets more of the session's memory aside, until the guard is dropped.
    pub fn reserve_more(&mut self, bytes: u64, wanted_for: BufferUse) -> Result<(), Denial> {
        self.reservation.resize(self.reservation.bytes().saturating_add(bytes), wanted_for)
    }

    pub fn release(&mut self, bytes: u64) {
        self.reservation.shrink_to(self.reservation.bytes().saturating_sub(bytes));
    }

    /// Gives back the part of a wide window that a body of `length` bytes cannot fill.
    pub fn narrow_window_to(&mut self, length: Option<u64>) {
        if let Some(unused) =
            length.and_then(|length| costs::WIDE_WINDOW.checked_sub(length)).filter(|_| self.has_wide_window)
        {
            self.release(unused);
            self.has_wide_window = length != Some(0);
        }
    }

    /// Notes that the wait for the reply is over, so that the connection's idle timer runs again.
    pub fn note_answered(&self) {
        if self.flow.is_unanswered() {
            self.conn.activity.touch();
            self.flow.set_answered();
        }
    }

    pub fn end(&mut self, end: End) {
        self.end = end;
    }

    /// Ends the flow before the origin was sent anything. If the flow had already been cut, the earlier reason stands.
    pub fn refuse(&mut self, refused: impl Into<Refused>) -> Denial {
        self.end = End::Refused;
        self.flow.cut(refused.into())
    }

    /// Ends the flow after the origin may have been sent something.
    pub fn fail(&mut self, denial: Denial) -> Denial {
        let denial = self.flow.cut(denial.into());
        self.end = if matches!(
            denial,
            Denial::UpstreamFailed(_)
                | Denial::ParentFailed(_)
                | Denial::IndexUnreadable(_)
                | Denial::ClientCertificateRequired
        ) {
            End::OriginFailed
        } else {
            End::Cut
        };
        denial
    }

    /// Writes the record, if it is still due. The connection permit and the memory are held until the guard is dropped.
    pub fn close(&mut self) {
        self.note_answered();
        self.conn.flows.lock().retain(|flow| !Arc::ptr_eq(flow, &self.flow));
        if let Some(record_permit) = self.record_permit.take() {
            let has_own_refusal = self.flow.is_request() && self.end == End::Refused;
            let refused = self.refusal_of_host().filter(|_| !has_own_refusal);
            self.flow.record_end(&self.conn, &record_permit, self.end, refused);
        }
    }

    /// Returns how the host is refused, if the flow was admitted only because it might be for a package's file, and has
    /// not turned out to be.
    pub fn refusal_of_host(&self) -> Option<&Refused> {
        self.allowed.refusal_but_for_files().filter(|_| !self.flow.is_own() && !self.flow.log().is_listed)
    }

    /// Omits the record of a flow that has sent nothing itself, such as a tunnel whose requests have their own.
    pub fn leave_no_record(&mut self) {
        self.record_permit = None;
    }
}

impl Drop for FlowGuard {
    fn drop(&mut self) {
        self.close();
        // An upload may still hold the flow, and nothing may pass once the record is written.
        if Arc::strong_count(&self.flow) > 1 {
            self.flow.cut(Denial::RequestNotAllowed("the request is over").into());
        }
    }
}

//! Says when a session is due to rest or end.

use std::time::Duration;

use jiff::Timestamp;
use lockkeeper_policy::{SessionState, SessionTimes};
use lockkeeper_store::SessionRow;

use super::usage::SAVE_EVERY;
use crate::ReplicaState;

/// When to look again at a session whose row, or whose organisation, cannot be read.
const UNREADABLE_WAITS: Duration = Duration::from_secs(60);

pub enum Expiry {
    /// The session should move to this state.
    Due(SessionState),
    NotBefore(Timestamp),
}

impl ReplicaState {
    /// Judges a session by its row, and by the activity that this replica has seen and not yet stored.
    pub fn expiry_of(&self, row: &SessionRow, now: Timestamp) -> Expiry {
        let Some(org) = self.org(&row.org).filter(|_| row.state != SessionState::Ended) else {
            return Expiry::NotBefore(now + UNREADABLE_WAITS);
        };
        let view = org.view.load();
        let SessionTimes { idle, max_age } = view.policy.sessions;
        let ends_at = row.created_at + max_age.duration();
        let active_at = match self.session(row.id.as_str()) {
            Some(session) if !session.open_counts.lock().are_empty() => now,
            Some(session) => session.active_at().max(row.active_at),
            None => row.active_at,
        };
        let mut rests_at = active_at + idle.duration();
        // Just after `sessions.idle` changes, other replicas have saved activity only as often as its previous value
        // required.
        if self.membership.is_shared() {
            rests_at = rests_at.max(now - view.idle_since.elapsed() + SAVE_EVERY * 2);
        }
        match row.state {
            _ if ends_at <= now => Expiry::Due(SessionState::Ended),
            SessionState::Active if rests_at <= now => Expiry::Due(SessionState::Resting),
            SessionState::Active => Expiry::NotBefore(rests_at.min(ends_at)),
            _ => Expiry::NotBefore(ends_at),
        }
    }
}

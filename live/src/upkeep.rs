//! What a replica does to its own memory every second, and what it tells the janitor.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_policy::{SessionState, SessionTimes};
use lockkeeper_store::{Result, Usage, Used, day_of};

use crate::{Live, Org, Session};

/// For this long an ended session's token is told `session_inactive`. After that it is just unknown.
pub(crate) const ENDED_SESSIONS_KEPT: Duration = Duration::from_secs(3600);

impl Live {
    /// Closes old idle connections, and lets go of sessions that hold nothing.
    pub fn tidy(&self) {
        for session in self.busy_sessions() {
            let pool_is_empty = session.pool.expire();
            let mut seats = session.seats.lock();
            if pool_is_empty && seats.are_empty() && session.unsaved().is_none() {
                seats.listed = false;
                self.busy.lock().remove(&session.id);
            }
        }
        if !self.has_lease() {
            self.busy_sessions().iter().for_each(|session| session.go_on());
            self.wake(|_| true);
        }
    }

    /// Writes the counters and times of activity to the store, and learns what the other replicas have used.
    pub async fn save_usage(&self) -> Result<()> {
        let _alone = self.saving_usage.lock().await;
        let (now, busy) = (Timestamp::now(), self.busy_sessions());
        for session in busy.iter().filter(|session| !session.seats.lock().are_empty()) {
            session.note_activity(now);
        }
        let unsaved = |session: &Arc<Session>| {
            let ((usage, active_at), actor) = (session.unsaved()?, session.spec().actor.clone());
            Some((
                session.clone(),
                Used { org: session.org.id.clone(), session: session.id.clone(), actor, usage, active_at },
            ))
        };
        let (sessions, used): (Vec<_>, Vec<_>) = busy.iter().filter_map(unsaved).unzip();
        let totals = if used.is_empty() {
            Default::default()
        } else {
            self.store.add_usage(&used, day_of(now)).await?
        };
        for (session, used) in sessions.into_iter().zip(used) {
            session.note_saved(&used, totals.get(&session.id).copied().unwrap_or_default());
            let mut of_org = session.org.allowances.saved.lock();
            *of_org = of_org.plus(used.usage);
        }

        let busy: HashSet<_> = busy.iter().map(|session| &session.org.id).collect();
        let is_due = |org: &&Arc<Org>| busy.contains(&org.id) || org.allowances.may_be_stale(day_of(now));
        let due: Vec<_> = self.orgs.pin().values().filter(is_due).cloned().collect();
        for org in due {
            self.read_allowances(&org, &org.quotas()).await?;
        }
        Ok(())
    }

    /// Keeps [`Live::save_usage`] from running, so that stored and unsaved usage add up.
    pub async fn hold_usage(&self) -> impl Send + use<'_> {
        self.saving_usage.lock().await
    }

    /// The sessions that look due to rest or end.
    pub fn overdue_sessions(&self, now: Timestamp) -> Vec<Arc<Session>> {
        self.sessions.pin().values().filter(|session| session.due(now).is_some()).cloned().collect()
    }

    pub fn forget_ended_sessions(&self, now: Timestamp) {
        let sessions = self.sessions.pin();
        sessions.retain(|_, session| {
            session.view.load().ended_at.is_none_or(|ended| now < ended + ENDED_SESSIONS_KEPT)
        });
        if self.workers.len() > sessions.len() {
            self.workers.pin().retain(|_, id| sessions.contains_key(id));
        }
    }

    pub fn expired_addresses(&self, now: Timestamp) -> Vec<IpAddr> {
        let addresses = self.addresses.pin();
        let expired =
            addresses.iter().filter(|(_, holder)| holder.expires_at.is_some_and(|expiry| expiry <= now));
        expired.map(|(ip, _)| *ip).collect()
    }
}

impl Session {
    /// The state that this session should move to at `now`, if any.
    pub fn due(&self, now: Timestamp) -> Option<SessionState> {
        let SessionTimes { idle, max_age } = self.org.view.load().policy.sessions;
        match self.view.load().state {
            SessionState::Ended => None,
            _ if self.created_at + max_age.duration() <= now => Some(SessionState::Ended),
            SessionState::Active
                if self.active_at() + idle.duration() <= now && self.seats.lock().are_empty() =>
            {
                Some(SessionState::Resting)
            }
            _ => None,
        }
    }

    fn unsaved(&self) -> Option<(Usage, Timestamp)> {
        let (usage, active_at) = (self.unsaved_usage(), self.active_at());
        (usage != Usage::default() || self.saved.lock().1 < active_at).then_some((usage, active_at))
    }
}

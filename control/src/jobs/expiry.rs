//! Expires sessions and address bindings, revokes tokens that no session needs, and deletes old rows.
//!
//! The leading replica makes these changes. Each expiry is checked again inside its transaction, so no harm is done if
//! two replicas lead at once.

use std::time::Duration;

use jiff::Timestamp;
use lockkeeper_audit::SteadyClock;
use lockkeeper_policy::{Author, SessionState};
use lockkeeper_state::Session;
use lockkeeper_store::StoreError;
use tokio::time::sleep;

use crate::{Error, Jobs, Result, SIGN_IN_LASTS, auth::submissions::ANSWER_KEPT};

/// The most sessions that are checked each second, on average. With more sessions, each is checked less often.
const SESSIONS_A_SECOND: usize = 20_000;
const DAY: Duration = Duration::from_secs(86_400);
/// How long the change log is kept. A replica that is further behind than this reloads everything.
const CHANGES_KEPT: Duration = DAY;
const EXPIRED_KEYS_KEPT: Duration = DAY;
const ENDED_SESSIONS_KEPT: Duration = DAY.saturating_mul(30);
const USAGE_KEPT: Duration = DAY.saturating_mul(400);

impl Jobs {
    /// Runs one round of expiry each second, for as long as the future is polled.
    pub async fn run_expiry(&self) {
        let mut clock = SteadyClock::default();
        let mut seconds = (0..3600).cycle();
        for round in 0_usize.. {
            let looks_at_sessions =
                round.is_multiple_of(1 + self.replica.session_count() / SESSIONS_A_SECOND);
            let now = clock.now();
            let report = |job, outcome: Result<()>| {
                outcome.unwrap_or_else(|error| tracing::warn!(%error, "the janitor could not {job}"))
            };
            if looks_at_sessions {
                self.replica.forget_ended_sessions(now);
            }
            report("erase what was deleted", self.store.finish_erasing().await.map_err(Error::from));
            if let Some(second) = self.replica.membership.leads().then(|| seconds.next()).flatten() {
                if second % 5 == 0 {
                    report("empty the outbox", self.trail.recover().await.map_err(Error::from));
                }
                report("release addresses", self.release_expired(now).await);
                if looks_at_sessions {
                    report("expire sessions", self.expire_sessions(now).await);
                    self.secret_cache.revoke_unneeded();
                }
                if second % 300 == 30 {
                    let pruned = self.store.prune_submissions(now - ANSWER_KEPT, now - SIGN_IN_LASTS).await;
                    report("erase old answers to forms", pruned.map_err(Error::from));
                }
                if second == 60 {
                    report("prune", self.prune(now).await);
                }
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Releases the addresses whose bindings have expired. A failure on one address does not hold up the others.
    async fn release_expired(&self, now: Timestamp) -> Result<()> {
        let mut outcome = Ok(());
        for ip in self.replica.expired_addresses(now) {
            let has_expired =
                |row: &lockkeeper_store::AddressRow| row.expires_at.is_some_and(|expiry| expiry <= now);
            outcome = outcome.and(split_error(
                self.sessions.release_if(ip, &Author::Janitor, "expired", has_expired).await,
            )?);
        }
        outcome
    }

    /// Rests idle sessions, and ends old ones. A failure on one session does not hold up the others.
    async fn expire_sessions(&self, now: Timestamp) -> Result<()> {
        let mut outcome = Ok(());
        for session in self.replica.overdue_sessions(now) {
            outcome = outcome.and(split_error(self.expire_session(&session, now).await)?);
        }
        outcome
    }

    /// Deletes the rows that nothing needs any more at `now`.
    pub async fn prune(&self, now: Timestamp) -> Result<()> {
        self.store.prune_changes(now - CHANGES_KEPT).await?;
        self.store.prune_keys(now - EXPIRED_KEYS_KEPT).await?;
        self.store.prune_person_tokens(now).await?;
        self.store.prune_console_sessions(now).await?;
        self.store.prune_sign_ins(now).await?;
        self.store.prune_cookies().await?;
        self.store.prune_missing_packages().await?;
        self.store.prune_usage(now - USAGE_KEPT).await?;
        self.store.prune_sessions(now - ENDED_SESSIONS_KEPT).await?;
        Ok(self.store.prune_secrets().await?)
    }

    async fn expire_session(&self, session: &Session, now: Timestamp) -> Result<()> {
        let (mut change, row) = self.sessions.begin_on_session(&session.org.id, session.id.as_str()).await?;
        // The session may be active on another replica, or have a call that is waiting for its person's approval.
        session.note_activity(if change.has_unfinished_calls(&row.id).await? { now } else { row.active_at });
        match session.due(now).filter(|_| row.state != SessionState::Ended) {
            Some(state) => {
                let cause = if state == SessionState::Ended { "max_age" } else { "idle" };
                self.sessions.move_session(change, row, state, &Author::Janitor, Some(cause)).await
            }
            None => Ok(()),
        }
    }
}

/// Sorts an error by its extent. The outer error is the database's, and would fail the rest of the round too. The inner
/// error concerns only this row.
fn split_error(outcome: Result<()>) -> Result<Result<()>> {
    match outcome {
        // Another change has dealt with the row in the meantime.
        Err(Error::NotFound(_)) => Ok(Ok(())),
        Err(error @ Error::Store(StoreError::Sql(_))) => Err(error),
        outcome => Ok(outcome),
    }
}

//! Expires sessions and address bindings, revokes tokens that no session needs, and deletes old rows.
//!
//! The leading replica makes these changes. Each expiry is checked again inside its transaction, so no harm is done if
//! two replicas lead at once.

use std::time::Duration;

use jiff::Timestamp;
use lockkeeper_audit::SteadyClock;
use lockkeeper_policy::{Author, SessionState};
use lockkeeper_state::Expiry;
use lockkeeper_store::{SessionRow, StoreError};
use tokio::time::sleep;

use crate::{Error, Jobs, Result, SIGN_IN_LASTS, auth::submissions::ANSWER_KEPT};

const SESSIONS_AT_ONCE: u32 = 2000;
/// How long a session whose expiry has failed is left alone, so that it holds up no other.
const RETRY_AFTER: Duration = Duration::from_secs(10);
const DAY: Duration = Duration::from_secs(86_400);
/// How long the change log is kept. A replica that is further behind than this reloads everything.
const CHANGES_KEPT: Duration = Duration::from_secs(3600);
const EXPIRED_KEYS_KEPT: Duration = DAY;
const ENDED_SESSIONS_KEPT: Duration = DAY.saturating_mul(30);
const USAGE_KEPT: Duration = DAY.saturating_mul(400);

impl Jobs {
    /// Runs one round of expiry each second, for as long as the future is polled.
    pub async fn run_expiry(&self) {
        let mut clock = SteadyClock::default();
        let mut seconds = (0..3600).cycle();
        loop {
            let now = clock.now();
            let report = |job, outcome: Result<()>| {
                outcome.unwrap_or_else(|error| tracing::warn!(%error, "the janitor could not {job}"))
            };
            self.replica.forget_unused_sessions(now);
            report("erase what was deleted", self.store.finish_erasing().await.map_err(Error::from));
            if let Some(second) = self.replica.membership.leads().then(|| seconds.next()).flatten() {
                if second % 5 == 0 {
                    report("empty the outbox", self.trail.recover().await.map_err(Error::from));
                }
                report("release addresses", self.release_expired(now).await);
                report("expire sessions", self.expire_sessions(now).await);
                self.secret_cache.revoke_unneeded();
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
        let due = self.store.due_sessions(now, SESSIONS_AT_ONCE).await?;
        if due.is_empty() {
            return Ok(());
        }
        // The policy that has made a session due must be the one that it is judged by.
        self.replica.apply_changes().await?;
        let mut outcome = Ok(());
        let mut postponed = Vec::new();
        for session in due {
            let next = match self.replica.expiry_of(&session.row, now) {
                Expiry::NotBefore(time) => Some(time),
                Expiry::Due(_) => match self.expire_session(&session.row, now).await {
                    Ok(next) => next,
                    Err(Error::NotFound(_)) => None,
                    Err(error) => {
                        outcome = Err(error);
                        Some(now + RETRY_AFTER)
                    }
                },
            };
            postponed.extend(next.map(|time| (session, time)));
            // The database would fail the rest of the round too.
            if matches!(outcome, Err(Error::Store(StoreError::Sql(_)))) {
                break;
            }
        }
        self.store.postpone_sessions(&postponed).await?;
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

    /// Returns when to look at the session again, if it is not due after all.
    async fn expire_session(&self, seen: &SessionRow, now: Timestamp) -> Result<Option<Timestamp>> {
        let (mut change, mut row) = self.sessions.begin_on_session(&seen.org, seen.id.as_str()).await?;
        // A call that is waiting for its person's approval keeps the session active.
        if change.has_unfinished_calls(&row.id).await? {
            row.active_at = now;
        }
        match self.replica.expiry_of(&row, now) {
            Expiry::Due(state) => {
                let cause = if state == SessionState::Ended { "max_age" } else { "idle" };
                self.sessions.move_session(change, row, state, &Author::Janitor, Some(cause)).await?;
                Ok(None)
            }
            Expiry::NotBefore(time) => Ok(Some(time)),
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

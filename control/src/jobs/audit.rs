//! Runs the jobs on the audit trail. The replicas divide the organisations among them to sign their trails, raise alerts
//! and act on them. The leader prunes old records, and records the gaps that stopped replicas leave.
//!
//! Each job loops for as long as its future is polled.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use lockkeeper_audit::{AlertBatch, AlertEngine, Remaining, SteadyClock};
use lockkeeper_policy::{AlertKind, Author, OrgId, SessionId, SessionState};
use lockkeeper_store::{ChainRow, ORGS_IN_A_ROUND};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Error, Jobs, Result};

const SIGN_EVERY: Duration = Duration::from_secs(2);
const WATCH_EVERY: Duration = Duration::from_millis(500);
/// A record may wait one round for its checkpoint and another for its deletion, and is due to go within an hour.
const PRUNE_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(1800));

/// With fewer trails waiting than this, each has a commit and a checkpoint of its own.
const TOGETHER_FROM: usize = 8;

/// Returns the pause after watching `orgs` organisations. A round rewrites each one's totals, so rounds are less
/// frequent when many organisations are busy.
fn pause_after(orgs: usize) -> Duration {
    (Duration::from_millis(25) * orgs.min(200) as u32).max(WATCH_EVERY)
}

/// Tracks the organisations for which a job is failing, so that only the first failure in a row is logged. A failure in
/// one organisation does not hold up the others.
struct Failures(&'static str, HashSet<OrgId>);

impl Failures {
    fn note<T: Default>(&mut self, org: &OrgId, outcome: Result<T>) -> T {
        match &outcome {
            Ok(_) => drop(self.1.remove(org)),
            Err(error) if self.1.insert(org.clone()) => {
                tracing::error!(%org, %error, "cannot {} the audit trail", self.0)
            }
            Err(_) => {}
        }
        outcome.unwrap_or_default()
    }
}

impl Jobs {
    /// Signs the unsigned batches of every trail.
    pub async fn run_signing(&self) {
        let mut failures = Failures("sign", HashSet::new());
        loop {
            let began = Instant::now();
            let due = self.own_share(self.store.unsigned_chains()).await;
            let mut has_more = false;
            for some in due.chunks(ORGS_IN_A_ROUND) {
                let left =
                    if due.len() < TOGETHER_FROM { None } else { self.signer.sign_together(some).await.ok() };
                // After a failure each trail is tried alone, so that one cannot hold up the others.
                for org in left.unwrap_or_else(|| some.iter().map(|(org, _)| org).collect()) {
                    has_more |= failures.note(org, self.signer.sign_some(org).await.map_err(Error::from));
                }
            }
            if !has_more {
                sleep_until(began + SIGN_EVERY).await;
            }
        }
    }

    pub async fn run_alerts(&self, mut alert_engine: AlertEngine) {
        let mut failures = Failures("watch", HashSet::new());
        for round in (0..120).cycle() {
            for lapsed in
                self.replica.membership.lapsed_replicas().iter().filter(|_| self.replica.membership.leads())
            {
                match self.trail.record_gap(lapsed, &self.replica.org_ids()).await {
                    Ok(()) => self.replica.membership.forget_replica(&lapsed.id),
                    Err(error) => tracing::error!(%error, "cannot record that a replica has stopped"),
                }
            }
            let due = self.own_share(self.store.unwatched_chains()).await;
            // The scan must use the rules and webhooks that were set, on any replica, before the records were written.
            let is_current = !due.is_empty() && self.replica.apply_changes().await.is_ok();
            let mut has_more = false;
            for some in due.chunks(ORGS_IN_A_ROUND).filter(|_| is_current) {
                let left = if due.len() < TOGETHER_FROM {
                    None
                } else {
                    alert_engine.watch_together(some).await.ok()
                };
                let Remaining { rounds, unread } = left.unwrap_or_else(|| Remaining {
                    unread: some.iter().map(|(org, row)| (org.clone(), row.last)).collect(),
                    ..Remaining::default()
                });
                for (org, round) in rounds {
                    failures.note(&org, self.act_on(&mut alert_engine, &org, round).await);
                }
                for (org, last) in unread {
                    has_more |= failures.note(&org, self.watch(&mut alert_engine, &org, last).await);
                }
            }
            if round == 0 {
                alert_engine.tidy();
            }
            sleep(if has_more { Duration::ZERO } else { pause_after(due.len()) }).await;
        }
    }

    pub async fn run_pruning(&self) {
        let mut failures = Failures("prune", HashSet::new());
        let usual = self.retention.duration();
        // The first round comes soon after the start. Otherwise a replica that is often restarted would never prune.
        let mut pause = (usual / 4).clamp(PRUNE_EVERY.0, Duration::from_secs(60));
        let mut clock = SteadyClock::default();
        loop {
            sleep(pause).await;
            let now = clock.now();
            let mut shortest = usual;
            for org in self.if_leading(self.store.chains()).await {
                shortest = shortest.min(self.audit.retention_of(&org).duration());
                failures.note(&org, self.prune_trail(&org, now).await);
            }
            pause = (shortest / 4).clamp(PRUNE_EVERY.0, PRUNE_EVERY.1);
        }
    }

    /// Returns the work that is `due` if this replica leads, and otherwise nothing. An error is ignored, because the
    /// heartbeat already logs that the database is unreachable.
    async fn if_leading<T>(&self, due: impl Future<Output = lockkeeper_store::Result<Vec<T>>>) -> Vec<T> {
        if self.replica.membership.leads() { due.await.unwrap_or_default() } else { Vec::new() }
    }

    /// Returns those of the `due` trails that fall to this replica. Errors are ignored here too.
    async fn own_share(
        &self,
        due: impl Future<Output = lockkeeper_store::Result<Vec<(OrgId, ChainRow)>>>,
    ) -> Vec<(OrgId, ChainRow)> {
        let mut due =
            if self.replica.membership.has_lease() { due.await.unwrap_or_default() } else { Vec::new() };
        due.retain(|(org, _)| self.replica.membership.looks_after(org));
        due
    }

    /// Scans one round of a trail for alerts, and returns true if more batches are waiting.
    async fn watch(&self, alert_engine: &mut AlertEngine, org: &OrgId, last: i64) -> Result<bool> {
        let round = alert_engine.look(org, last).await?;
        self.act_on(alert_engine, org, round).await
    }

    /// Offending sessions are ended before the round is committed, so that a crash between the two steps cannot spare a
    /// session.
    async fn act_on(
        &self,
        alert_engine: &mut AlertEngine,
        org: &OrgId,
        mut round: AlertBatch,
    ) -> Result<bool> {
        for (session, kind) in round.offenders() {
            match self.end_for_alert(org, &session, kind).await {
                Ok(true) => round.note_ended(&session),
                // The ephemeral session of `lockkeeper run` has no row, so it is not found.
                Ok(false) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(alert_engine.commit(round).await?)
    }

    /// Ends a session because of an alert. Returns false if the session had already ended.
    async fn end_for_alert(&self, org: &OrgId, id: &SessionId, kind: AlertKind) -> Result<bool> {
        let (change, row) = self.sessions.begin_on_session(org, id.as_str()).await?;
        let was_open = row.state != SessionState::Ended;
        self.sessions
            .move_session(change, row, SessionState::Ended, &Author::Janitor, Some(kind.as_str()))
            .await
            .map(|()| was_open)
    }

    async fn prune_trail(&self, org: &OrgId, now: Timestamp) -> Result<()> {
        let before = now - self.audit.retention_of(org).duration();
        let mut has_pruned = false;
        while self.signer.prune_some(org, before).await? {
            has_pruned = true;
        }
        if has_pruned {
            // Pruning is not recorded for a deleted organisation, so that its trail can become empty.
            self.signer.finish_pruning(org, before, self.replica.org(org).is_some()).await?;
        }
        Ok(())
    }
}

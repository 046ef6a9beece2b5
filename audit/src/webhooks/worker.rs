//! Sends queued deliveries. Each pair of endpoint and organisation has its own queue, so a slow
//! endpoint delays no other.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use lockkeeper_policy::OrgId;
use lockkeeper_store::{DeliveryRow, Result, SealContext};
use tokio::{task::JoinSet, time::sleep};

use super::{
    COLLECTOR, STDOUT, WebhookDispatcher,
    send::{ANSWER_WITHIN, Endpoint},
    stream::RECORDS,
};
use crate::now;

const LOOK_EVERY: Duration = Duration::from_millis(300);
/// After this long, a queue's task ends, so that other queues can be served.
const TIME_SLICE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(3 * 3600);
/// Pages of records are never given up, so they are retried more often.
const LONGEST_PAUSE_OF_RECORDS: Duration = Duration::from_secs(300);
const GIVE_UP_AFTER: Duration = Duration::from_secs(3 * 86_400);
pub(super) const FINISHED_KEPT: i64 = 200;

impl WebhookDispatcher {
    /// Sends deliveries whenever this replica is the leader, until the future is dropped. At most `at_once` queues are
    /// served at a time, and one endpoint or one organisation has at most a quarter of that number.
    pub async fn deliver(self: Arc<Self>, at_once: usize) {
        let mut tasks = JoinSet::new();
        let mut working = HashMap::<_, (String, OrgId)>::new();
        loop {
            sleep(LOOK_EVERY).await;
            while let Some(ended) = tasks.try_join_next_with_id() {
                working.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            // An error is ignored, since the task that renews the lease logs that the database is unavailable.
            let mut due = if self.replica.membership.leads() {
                self.store.endpoints_due(now(), RECORDS).await.unwrap_or_default()
            } else {
                continue;
            };
            fastrand::shuffle(&mut due);
            for queue in due {
                let related = working
                    .values()
                    .filter(|(endpoint, org)| {
                        *endpoint == queue.0
                            || *org == queue.1 && ![STDOUT, COLLECTOR].contains(&endpoint.as_str())
                    })
                    .count();
                if working.len() < at_once
                    && related < at_once.div_ceil(4)
                    && working.values().all(|other| *other != queue)
                {
                    let task = tasks.spawn(self.clone().work(queue.0.clone(), queue.1.clone()));
                    working.insert(task.id(), queue);
                }
            }
        }
    }

    async fn work(self: Arc<Self>, endpoint: String, org: OrgId) {
        if let Err(error) = self.work_through(&endpoint, &org).await {
            tracing::warn!(%error, %org, endpoint, "cannot work through the queue of deliveries");
            sleep(Duration::from_secs(10)).await;
        }
    }

    async fn work_through(&self, id: &str, org: &OrgId) -> Result<()> {
        // The webhook may have been registered or deleted a moment ago, on another replica.
        self.replica.apply_changes().await?;
        let known = self.version_of(org, id);
        let began = Instant::now();
        let Some(endpoint) = self.endpoint(org, id)? else {
            let mut change = self.store.change_trail(org).await?;
            change.forget_endpoint(id).await?;
            return change.commit().await;
        };
        while began.elapsed() < TIME_SLICE && self.version_of(org, id) == known {
            let has_more = self.queue_records(org, id, &endpoint).await?;
            let Some(delivery) = self.store.due_delivery(org, id, now()).await? else { break };
            let is_last_page = delivery.event == RECORDS && !has_more;
            if !self.attempt(&endpoint, &delivery).await? || is_last_page {
                break;
            }
        }
        Ok(())
    }

    /// Claims a delivery and attempts it once. Returns false if the attempt failed, or if another
    /// replica has claimed it.
    async fn attempt(&self, endpoint: &Endpoint, delivery: &DeliveryRow) -> Result<bool> {
        let DeliveryRow { id, org, event, .. } = delivery;
        let mut change = self.store.change_trail(org).await?;
        let Some(sealed) = change.claim_delivery(delivery, now() + ANSWER_WITHIN + FIRST_PAUSE * 2).await?
        else {
            return Ok(false);
        };
        change.commit().await?;

        let failure = match self.keyring.open_bytes(
            &sealed,
            org,
            SealContext::Delivery { id, endpoint: &delivery.endpoint },
        ) {
            Ok(body) => endpoint.send(id, body).await.err(),
            Err(error) => Some(error.to_string()),
        };
        self.attempts
            .get_or_create(&[("outcome", if failure.is_some() { "failed" } else { "delivered" })])
            .inc();
        let is_stream = event == RECORDS && endpoint.takes_records;
        let pause =
            pause(delivery.attempts).min(if is_stream { LONGEST_PAUSE_OF_RECORDS } else { LONGEST_PAUSE });
        let next = Some(now() + pause)
            .filter(|next| failure.is_some() && (is_stream || *next < delivery.created_at + GIVE_UP_AFTER));

        let mut change = self.store.change_trail(org).await?;
        change.settle_delivery(id, failure.as_deref(), next).await?;
        change.trim_deliveries(&delivery.endpoint, FINISHED_KEPT).await?;
        match (&failure, next) {
            (Some(why), None) => {
                self.record_failure(&mut change, org, &delivery.endpoint, event, why).await?
            }
            (Some(why), _) if delivery.attempts == 0 => {
                tracing::warn!(%org, endpoint = delivery.endpoint, event, why, "a delivery failed, and will be tried again");
            }
            _ => {}
        }
        change.commit().await.map(|()| failure.is_none())
    }
}

/// Returns the pause before the next attempt. It triples after each failure, with a jitter of a tenth either way.
fn pause(failures_before: u64) -> Duration {
    (FIRST_PAUSE * 3_u32.pow(failures_before.min(10) as u32)).mul_f64(0.9 + fastrand::f64() / 5.0)
}

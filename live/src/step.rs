//! Holds budgets across replicas.
//!
//! A replica spends one slice of a budget on its own knowledge. Then the session waits until that is stored, which
//! also tells what the others have spent. So each replica can overshoot by about one slice.

use std::{
    future::poll_fn,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::{Context, Poll, Waker},
    time::Duration,
};

use lockkeeper_policy::Allowance;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{Live, Session};

const SLICES: u64 = 32;
const SAVE_EVERY: Duration = Duration::from_secs(5);
const SAVE_AT_MOST_EVERY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Step {
    is_ahead: AtomicBool,
    waiting: Mutex<Vec<Waker>>,
}

impl Session {
    /// Ask before spending. Pending while a slice is being stored.
    pub fn poll_in_step(&self, cx: &Context<'_>) -> Poll<()> {
        if !self.step.is_ahead.load(SeqCst) {
            return Poll::Ready(());
        }
        let mut waiting = self.step.waiting.lock();
        if !waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
            waiting.push(cx.waker().clone());
        }
        if self.step.is_ahead.load(SeqCst) { Poll::Pending } else { Poll::Ready(()) }
    }

    pub async fn in_step(&self) {
        poll_fn(|cx| self.poll_in_step(cx)).await;
    }

    /// After spending some of a `budget` of its own, which is of the same kind as that allowance.
    pub(crate) fn note_spending(&self, of: Allowance, budget: u64) {
        let lease = &self.org.lease;
        let is_slice = |(unsaved, whole): (u64, u64)| unsaved > whole / SLICES;
        if lease.is_shared()
            && (is_slice((self.unsaved_usage().of(of), budget))
                || self.org.allowances.unsaved(of).is_some_and(is_slice))
            && lease.is_held(std::time::Instant::now())
        {
            self.step.is_ahead.store(true, SeqCst);
            lease.wants_saving.notify_one();
        }
    }

    pub(crate) fn go_on(&self) {
        if self.step.is_ahead.swap(false, SeqCst) {
            std::mem::take(&mut *self.step.waiting.lock()).into_iter().for_each(Waker::wake);
        }
    }
}

impl Live {
    /// Saves usage for as long as it is awaited. No session waits for a database that is away.
    pub async fn keep_saving(&self) {
        let mut was_failing = false;
        loop {
            let outcome = self.save_usage().await;
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::warn!(%error, "cannot save usage; holding it");
            }
            was_failing = outcome.is_err();
            self.busy_sessions().iter().for_each(|session| session.go_on());
            sleep(SAVE_AT_MOST_EVERY).await;
            timeout(SAVE_EVERY, self.lease.wants_saving.notified()).await.ok();
        }
    }
}

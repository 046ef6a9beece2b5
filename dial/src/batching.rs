//! Makes a busy thread do the same step for many requests in a row.
//!
//! Tokio runs a task straight after the task that woke it, so it takes each request through all its steps. Their code
//! does not fit a core's caches, and fetching it again is up to a third of a request's cost. A task that goes to the back
//! of the queue instead runs among others that are at the same step. On a quiet thread there are no others, and going to
//! the back would only wake another thread.

use std::{cell::Cell, future::poll_fn, mem, pin::Pin, task::Poll};

/// A thread is busy once it has begun this many steps without sleeping. A lone request has fewer.
const BUSY_AFTER: u32 = 8;

thread_local! {
    /// The steps since the thread last slept, on the threads of a runtime that batches.
    static STEPS: Cell<Option<u32>> = const { Cell::new(None) };
}

/// A runtime batches if it calls this whenever one of its threads wakes.
pub fn note_thread_woke() {
    STEPS.set(Some(0));
}

/// Counts a step, and returns whether the thread is busy.
fn begin_step() -> bool {
    STEPS.set(STEPS.get().map(|steps| steps.saturating_add(1)));
    STEPS.get().is_some_and(|steps| steps > BUSY_AFTER)
}

/// On a busy thread, lets the tasks that are already waiting run first.
pub async fn next_step() {
    batched(std::future::ready(())).await;
}

/// Runs `task` with each of its polls as a step.
pub(crate) fn batched<F: Future + Unpin>(mut task: F) -> impl Future<Output = F::Output> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        if mem::take(&mut has_waited) || !begin_step() {
            return Pin::new(&mut task).poll(cx);
        }
        has_waited = true;
        // `yield_now` would also wait for the runtime to poll its sockets.
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn steps_taken_at_once() -> usize {
        (0..100).take_while(|_| next_step().now_or_never().is_some()).count()
    }

    #[test]
    fn a_step_waits_only_on_a_batching_thread_that_has_not_slept_for_a_while() {
        assert_eq!(steps_taken_at_once(), 100);
        for _ in 0..2 {
            note_thread_woke();
            assert_eq!(steps_taken_at_once(), BUSY_AFTER as usize);
        }
    }

    #[tokio::test]
    async fn a_busy_thread_takes_every_task_through_one_step_before_the_next() {
        note_thread_woke();
        steps_taken_at_once();
        let (taken, mut order) = tokio::sync::mpsc::unbounded_channel();
        for _ in 0..3 {
            let taken = taken.clone();
            tokio::spawn(async move {
                for step in 0..3 {
                    next_step().await;
                    taken.send(step).unwrap();
                }
            });
        }
        for step in [0, 0, 0, 1, 1, 1, 2, 2, 2] {
            assert_eq!(order.recv().await, Some(step));
        }
    }
}

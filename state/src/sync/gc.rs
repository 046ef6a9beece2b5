//! Frees what a replica no longer needs in memory.

use crate::ReplicaState;

impl ReplicaState {
    /// Closes old idle connections, and takes sessions that hold nothing off the busy list. If the lease has lapsed,
    /// this also resumes paused sessions and makes each connection and call check its policy again.
    pub fn tidy(&self) {
        for session in self.busy.all() {
            let pool_is_empty = session.pool.expire();
            let mut open_counts = session.open_counts.lock();
            if pool_is_empty && open_counts.are_empty() && session.is_all_saved() {
                self.busy.remove(&session, &mut open_counts);
            }
        }
        if !self.membership.has_lease() {
            for session in self.busy.all() {
                session.release();
            }
            self.busy.wake(|_| true);
        }
    }
}

//! The tasks that keep memory in step with the store, in both directions.

pub(crate) mod expiry;
pub(crate) mod follow;
mod gc;
pub(crate) mod heartbeat;
pub(crate) mod usage;

//! The counters that enforce limits on connections, calls, bytes and daily quotas.

pub(crate) mod budget_sync;
pub(crate) mod calls;
pub(crate) mod file_hosts;
pub(crate) mod listing_room;
pub(crate) mod missing_packages;
pub(crate) mod permits;
pub(crate) mod quota;

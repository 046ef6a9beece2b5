//! The organisations and sessions that this replica holds in memory.

pub(crate) mod addresses;
pub(crate) mod authority;
pub(crate) mod busy;
pub(crate) mod cookies;
pub(crate) mod effective_policy;
mod grants;
pub(crate) mod org;
pub(crate) mod session;
pub(crate) mod sessions;

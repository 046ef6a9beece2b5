//! The queries for configuration and state, with one module for each table or group of tables.

pub(crate) mod addresses;
mod alerts;
pub(crate) mod authorities;
mod call_dedup;
pub(crate) mod calls;
pub(crate) mod catalogues;
pub(crate) mod connections;
pub(crate) mod connectors;
pub(crate) mod console_sessions;
mod cookies;
pub(crate) mod deliveries;
pub(crate) mod files;
pub(crate) mod keys;
pub(crate) mod lists;
pub(crate) mod master_keys;
mod minted_tokens;
mod missing_packages;
pub(crate) mod oauth_states;
pub(crate) mod orgs;
pub(crate) mod policies;
pub(crate) mod replicas;
pub(crate) mod secrets;
pub(crate) mod sessions;
mod storage_usage;
pub(crate) mod submissions;
pub(crate) mod usage;
pub(crate) mod webhooks;

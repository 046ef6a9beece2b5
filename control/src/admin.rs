//! Manages an organisation's configuration: its policy, lists, secrets, connectors, connections, webhooks and
//! certificate authorities.

pub(crate) mod configuration;
pub(crate) mod connections;
pub(crate) mod connectors;
pub(crate) mod lists;
pub(crate) mod policy;
pub(crate) mod reviews;
pub(crate) mod secrets;
pub(crate) mod webhooks;

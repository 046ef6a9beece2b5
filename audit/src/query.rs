//! Reads the trail for searches, totals and samples, and records who has read it.

pub(crate) mod access_log;
pub(crate) mod bom;
pub(crate) mod packages;
pub(crate) mod refused;
pub(crate) mod samples;
pub(crate) mod search;
pub(crate) mod totals;

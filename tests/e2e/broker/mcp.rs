//! The MCP gateway: its endpoint, and the servers behind it.

#[macro_use]
pub mod gateway;

mod approvals;
mod commands;
mod conformance;
mod endpoint;
mod guard;
mod limits;
mod oauth;
mod peers;
mod report;
mod review;
mod sandbox;
mod servers;
mod trifecta;

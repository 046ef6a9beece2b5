//! The REST API and the MCP endpoint. Each route authenticates, calls one function of `control`, and renders the result.

mod extract;
mod mcp;
mod problem;
mod routes;
mod server;

use std::sync::Arc;

use lockkeeper_control::Control;
use prometheus_client::registry::Registry;

pub use mcp::answer as answer_mcp;
pub use routes::audit::Unserved;
pub use server::serve;

pub struct Api {
    pub control: Arc<Control>,
    pub metrics: Registry,
    /// What keeps this replica from taking traffic. Empty when it is ready.
    pub unready: Box<dyn Fn() -> Vec<&'static str> + Send + Sync>,
}

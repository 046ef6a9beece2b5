//! What an operator relies on: replicas, faults, rotation, backups and stated limits.

mod backup;
mod crashes;
mod damage;
mod database_tls;
mod faults;
mod formats;
pub mod furnished;
mod limits;
mod load;
mod memory;
mod neighbours;
mod outage;
mod pooler;
mod replicas;
mod rotation;
mod scale;
mod tenancy;
mod tls;

use std::fs;

use tokio::time::sleep;

use self::{furnished::Furnished, load::Load};
use crate::{broker::mcp::gateway::*, cli::lockkeeper, evidence::with_webhooks};

impl World {
    /// Another process on the same database.
    async fn replica_with(&self, settings: Value) -> Server {
        let mut launch = self.server.launch.clone();
        launch.settings.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        launch.start().await
    }

    /// One that reaches PostgreSQL by a cable.
    async fn far_replica(&self) -> (Server, Cable) {
        let cable = Cable::to(text(&self.server.launch.settings["database_url"])).await;
        (self.replica_with(json!({"database_url": cable.url})).await, cable)
    }

    async fn stop(&mut self) {
        self.server.terminate();
        assert!(self.server.wait().await.success());
    }
}

async fn until_readiness_is(server: &Server, wanted: bool) {
    eventually("readiness to change", async || (server.is_ready().await == wanted).then_some(())).await;
}

/// Lets every replica see the others' leases.
async fn settle() {
    sleep(Duration::from_millis(1500)).await;
}

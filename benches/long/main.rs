//! Long measurements that have a pass mark.
//!
//! `cargo bench --bench long -- neighbours|growth|memory|soak|sessions|installation`. See docs/performance.md for the methods.

#![expect(clippy::indexing_slicing, clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod growth;
mod installation;
mod memory;
mod neighbours;
mod sessions;
mod soak;

use std::{env, fs, process::ExitCode};

use lockkeeper_testkit::{
    Answer, Api, Dns, Launch, Sandbox, Server, enter_namespace, flood, is_in_namespace, process,
};
use serde_json::{Value, json};

fn main() -> ExitCode {
    let wanted: Vec<String> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    // These need PostgreSQL, which is outside the namespace, and they use only loopback.
    let is_met = if wanted == ["sessions"] {
        process::raise_descriptor_limit();
        runtime().block_on(sessions::measure())
    } else if wanted.first().is_some_and(|first| first == "installation") {
        process::raise_descriptor_limit();
        runtime().block_on(installation::measure(wanted.get(1).map(String::as_str)))
    } else if is_in_namespace() {
        process::raise_descriptor_limit();
        // The namespace's own. Closed connections must not use up its ports.
        fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "1000").unwrap();
        process::pin_to_load_core();
        let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|one| one == name);
        runtime().block_on(async {
            (!is_wanted("neighbours") || neighbours::measure().await)
                & (!is_wanted("growth") || growth::measure().await)
                & (!is_wanted("memory") || memory::measure().await)
                & (!is_wanted("soak") || soak::measure().await)
        })
    } else {
        enter_namespace().args(&wanted).status().unwrap().success()
    };
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// A server with one core.
async fn start() -> (Server, Dns) {
    let dns = Dns::start().await;
    dns.answer(flood::DEAD, Answer::Silence);
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    launch.through = ["taskset", "-c", process::PROXY_CORE].map(String::from).into();
    launch.settings["log"] = json!({});
    launch.settings["network"]["private_hosts"][0]["uses"] = json!(["egress", "connector"]);
    (launch.start().await, dns)
}

struct Org {
    admin: Api,
    service: Api,
    proxy: std::net::SocketAddr,
}

impl Org {
    /// In open mode, and set up for any flood towards `port`.
    async fn new(server: &Server, name: &str, port: u16) -> Self {
        let made = server.operator().post("/v1/orgs", json!({"name": name})).await.ok();
        let [admin, service] =
            ["admin_key", "service_key"].map(|key| server.with_key(made[key].as_str().unwrap()));
        let egress = json!({"mode": "open", "deny": [format!(".{}", flood::DENIED)]});
        admin.put("/v1/policy", json!({"egress": egress, "limits": {"connections": 9000}})).await.ok();
        let hosts = [format!("*.{}:{port}", flood::OPENED)];
        admin
            .put("/v1/secrets/api", json!({"value": "sk-bench-4f9d2c7a1b8e6035", "hosts": hosts}))
            .await
            .ok();
        Self { admin, service, proxy: server.proxy }
    }

    fn at(&self, server: &Server) -> Self {
        Self {
            admin: server.with_key(&self.admin.key),
            service: server.with_key(&self.service.key),
            proxy: server.proxy,
        }
    }

    async fn sandbox(&self) -> Sandbox {
        let wanted: Value = json!({"actor": {"kind": "agent", "id": "a"}, "grants": ["secret:api"]});
        Sandbox::new(self.proxy, self.service.post("/v1/sessions", wanted).await.ok())
    }

    async fn end(&self, sandbox: &Sandbox) {
        self.service.delete(&format!("/v1/sessions/{}", sandbox.id())).await.ok();
    }
}

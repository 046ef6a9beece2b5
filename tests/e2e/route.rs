//! Lockkeeper as the only route: `run`, transparent mode and walls.

mod accounts;
mod asking;
mod clients;
mod confinement;
mod deploy;
mod escapes;
mod hosts;
mod joining;
mod planting;
mod repositories;
mod running;
mod summary;
mod transparent;
mod verdicts;
mod walls;

use std::{fs, path::PathBuf, process::Command};

use crate::{
    cli::{Ran, lockkeeper, run},
    world::*,
};

/// In a namespace it looks public, so the address guard passes it with no exception.
const PUBLIC: &str = "93.184.215.1";
/// Every name below `example.org` resolves to [`PUBLIC`].
const ORIGIN: &str = "origin.example.org";
/// A line of shell, after which no client knows of the proxy.
const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY NODE_USE_ENV_PROXY";

/// Someone with settings and a folder to work in. Their home is `launch`'s folder.
struct Caller {
    launch: Launch,
}

impl Caller {
    /// With no server. It must be in a namespace.
    async fn alone() -> (Self, Dns) {
        let dns = Dns::start().await;
        dns.answer("example.org", Answer::of(&[PUBLIC]));
        (Self::of(&Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address)), dns)
    }

    fn of(launch: &Launch) -> Self {
        fs::create_dir_all(launch.path("work")).unwrap();
        Self { launch: launch.clone() }
    }

    /// In the working directory.
    fn path(&self, name: &str) -> PathBuf {
        self.launch.path("work").join(name)
    }

    fn command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.launch.command();
        command.current_dir(self.path("")).arg("run").args(flags).args(["--", "sh", "-c", script]);
        command
    }

    async fn run(&self, flags: &[&str], script: &str) -> Ran {
        run(self.command(flags, script), "").await
    }

    /// Oldest first.
    async fn records(&self, filter: &str) -> Vec<Value> {
        let line = format!("audit list --json -n 1000 {filter}");
        serde_json::from_value(lockkeeper(&self.launch, line.trim()).await.json()).unwrap()
    }
}

/// An origin on a port of [`PUBLIC`] that answers `ok`, and a line break.
async fn public_origin(port: u16) -> Origin {
    Origin::answering_at(&format!("{PUBLIC}:{port}"), |_| http::Response::new(full("ok\n"))).await
}

/// The text of a script in `tests/peers`.
fn peer(name: &str) -> String {
    fs::read_to_string(project_file("tests/peers").join(name)).unwrap()
}

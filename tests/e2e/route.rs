//! Lockkeeper as the only route: `run`, transparent mode and walls.

mod accounts;
mod agents;
mod asking;
mod balancers;
mod checkouts;
mod clients;
mod confinement;
mod deploy;
mod doctor;
mod escapes;
mod homes;
mod hosts;
mod inner_sandboxes;
mod joining;
mod limits;
mod parents;
mod planting;
mod ports;
mod profiles;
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

impl Caller {
    /// Runs a script outside the sandbox, in the home, and returns what it prints.
    async fn in_home(&self, script: &str) -> String {
        let mut shell = crate::outside::bare("sh");
        shell.args(["-ec", script]).env("HOME", self.launch.path("")).current_dir(self.launch.path(""));
        run(shell, "").await.ok()
    }

    /// Runs the command in `folder`, which is below the home.
    async fn run_in(&self, folder: &str, flags: &[&str], script: &str) -> Ran {
        let mut command = self.command(flags, script);
        command.current_dir(self.launch.path(folder));
        run(command, "").await
    }

    /// Puts the coding agents on `PATH`.
    fn install_agents(&mut self) {
        let programs = reference("agents/node_modules/.bin");
        self.launch.env.push(("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap())));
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

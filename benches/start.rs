//! How long `lockkeeper run` takes to start a command, and to end after it, beside sandbox-runtime.
//!
//! `cargo bench --bench start`. See docs/performance.md for the method.

#![expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")]

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Instant,
};

use lockkeeper_testkit::{Launch, figures::spread};

const RUNS: usize = 50;
const ONE_SECRET: &str = "--allow a.test --secret GH_TOKEN=b.test";
const PROFILES: &str = "--profile claude --profile github";
/// The same hosts and the same writable folder, as sandbox-runtime is told of them.
const PEERS_SETTINGS: &str = r#"{
    "network": {"allowedDomains": ["api.anthropic.com", "github.com", "api.github.com"], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
}"#;

fn main() {
    let used = new_launch();
    measure(lockkeeper(&used, "plain", PROFILES));
    let rows: [(&str, &dyn Fn() -> _); 6] = [
        ("One rule and one secret", &|| measure(lockkeeper(&used, "plain", ONE_SECRET))),
        ("Two profiles", &|| measure(lockkeeper(&used, "plain", PROFILES))),
        ("Two profiles, in a checkout", &|| measure(lockkeeper(&used, "app", PROFILES))),
        ("Two profiles, in a worktree", &|| measure(lockkeeper(&used, "linked", PROFILES))),
        ("Two profiles, with a new data folder", &|| measure(lockkeeper(&new_launch(), "plain", PROFILES))),
        ("sandbox-runtime, in a checkout", &|| measure(sandbox_runtime(&used))),
    ];
    // The rows take turns, so that the machine's noise falls on all alike.
    let rounds = Vec::from_iter((0..RUNS).map(|_| rows.map(|(_, row)| row())));
    println!("| Run | Until the command speaks (ms) | Until the run has ended (ms) |\n|---|--:|--:|");
    for (number, (title, _)) in rows.iter().enumerate() {
        let (started, ended): (Vec<_>, Vec<_>) =
            rounds.iter().map(|round| *round.get(number).unwrap()).unzip();
        println!("| {title} | {} | {} |", spread(started.into_iter(), 0), spread(ended.into_iter(), 0));
    }
}

fn new_launch() -> Launch {
    // The command uses no network, so nothing asks this name server.
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), ([127, 0, 0, 1], 53).into());
    let set_up = "mkdir plain; git config --global user.name Ana; git config --global user.email ana@example.org
        git init -q app; cd app; seq 200 | xargs touch; git add -A; git commit -qm First; git worktree add -q ../linked";
    let mut shell = Command::new("sh");
    shell.args(["-ec", set_up]).env("HOME", launch.path("")).current_dir(launch.path(""));
    assert!(shell.status().unwrap().success());
    fs::write(launch.path("srt.json"), PEERS_SETTINGS).unwrap();
    launch
}

fn lockkeeper(launch: &Launch, folder: &str, flags: &str) -> Command {
    let mut command = launch.command();
    command
        .envs(["ANTHROPIC_API_KEY", "GH_TOKEN"].map(|name| (name, "a-key-of-the-usual-length-0123456789")));
    command.current_dir(launch.path(folder)).arg("run").args(flags.split(' ')).arg("--");
    command
}

fn sandbox_runtime(launch: &Launch) -> Command {
    let mut command = Command::new("srt");
    command.current_dir(launch.path("app")).env("HOME", launch.path("")).args(["--settings", "../srt.json"]);
    command
}

fn measure(mut command: Command) -> (f64, f64) {
    let began = Instant::now();
    let mut said = String::new();
    let mut child =
        command.args(["echo", "ready"]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut said).unwrap();
    let started = began.elapsed();
    assert!(child.wait().unwrap().success() && said == "ready\n");
    (started.as_secs_f64() * 1e3, began.elapsed().as_secs_f64() * 1e3)
}

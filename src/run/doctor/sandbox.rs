//! Checks that this machine can confine a command, by running one.

use std::{
    env, fs,
    process::{Command, Stdio},
};

use anyhow::Result;
use lockkeeper_jail::{NAMESPACE_ADVICE, cgroup_controllers};
use rustix::process::geteuid;

use super::Check;

const OLDEST_KERNEL: [u32; 2] = [5, 12];

pub(super) fn checks() -> Result<Vec<Check>> {
    let mut checks = vec![kernel()];
    let (has_run, said) = trial()?;
    if !has_run {
        let cause =
            said.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or("a command did not run");
        checks.push(Check::failed("namespaces", cause, NAMESPACE_ADVICE));
        return Ok(checks);
    }
    checks.push(Check::ok("namespaces", "a command ran in a sandbox"));
    checks.push(if said.contains("transparent mode is off") {
        let mend = "As root: modprobe -a nft_nat nft_chain_nat";
        Check::warning("transparent mode", "only tools that use the proxy variables have a way out", mend)
    } else {
        Check::ok("transparent mode", "tools that ignore the proxy variables work too")
    });
    checks.push(if said.contains("no named Unix sockets") {
        let mend = "Run outside any container that watches system calls, or give such a command --unix-sockets shown.";
        Check::warning("Unix sockets", "a command cannot use named sockets of its own", mend)
    } else {
        Check::ok("Unix sockets", "a command can use its own, and none of the machine's")
    });
    checks.push(if geteuid().is_root() {
        let mend = "Run as an ordinary user, or switch the tool's own sandbox off.";
        Check::warning(
            "inner sandboxes",
            "as root, a tool cannot start a sandbox of its own, as Codex does",
            mend,
        )
    } else {
        Check::ok("inner sandboxes", "a tool can start a sandbox of its own")
    });
    checks.push(limits());
    Ok(checks)
}

fn kernel() -> Check {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let release = release.trim();
    let numbers = release
        .split(|letter: char| !letter.is_ascii_digit())
        .take(2)
        .filter_map(|number| number.parse::<u32>().ok());
    if numbers.ge(OLDEST_KERNEL) {
        Check::ok("kernel", format!("Linux {release}"))
    } else {
        Check::failed("kernel", format!("Linux {release} is too old"), "Upgrade to Linux 5.12 or later.")
    }
}

/// Runs a command that does nothing, with a data folder of its own. Returns whether it ran, and what `run` said.
fn trial() -> Result<(bool, String)> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("work"))?;
    let output = Command::new(env::current_exe()?)
        .args(["run", "--hide-checkout", "--", "/bin/sh", "-c", ":"])
        .current_dir(folder.path().join("work"))
        .env_clear()
        .env("LOCKKEEPER_DATA_DIR", folder.path().join("data"))
        .stdin(Stdio::null())
        .output()?;
    Ok((output.status.success(), String::from_utf8_lossy(&output.stderr).into()))
}

fn limits() -> Check {
    let held = cgroup_controllers();
    let lacking: Vec<_> =
        ["--memory", "--cpus", "--pids"].into_iter().filter(|flag| !held.contains(flag)).collect();
    if lacking.is_empty() {
        return Check::ok("limits", "a cgroup holds --memory, --cpus and --pids");
    }
    let found =
        format!("no cgroup holds {}, so the weaker means in docs/run.md are used", lacking.join(", "));
    Check::warning("limits", found, "Start the run with `systemd-run --user --scope lockkeeper run …`.")
}

//! Pinning processes to cores, and reading what they have used.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const PROXY_CORE: &str = "0";
const LOAD_CORE: &str = "1";

/// What this process starts later, the origin included, stays on the same core.
pub fn pin_to_load_core() {
    let pinned = Command::new("taskset")
        .args(["-acp", LOAD_CORE, &std::process::id().to_string()])
        .stdout(Stdio::null())
        .status();
    assert!(pinned.unwrap().success(), "this needs two cores");
}

pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// A program that is ended when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Time on a CPU, in the kernel or not, over all of its threads.
pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let nanoseconds =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    nanoseconds.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}

pub fn resident_kib(pid: u32) -> f64 {
    status_kib(pid, "VmRSS:")
}

/// The most that has been resident since the last call.
pub fn take_peak_kib(pid: u32) -> f64 {
    let peak = status_kib(pid, "VmHWM:");
    fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
    peak
}

/// The resident memory once the server has given back what it no longer uses. Growth from an earlier reading would
/// come out too small.
pub async fn settled_kib(pid: u32) -> f64 {
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    resident_kib(pid)
}

fn status_kib(pid: u32, label: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

//! Adds up what the jail's processes use, for the limits that no cgroup holds.
//!
//! A resource limit on memory would hold for each process alone. It would also count the address space that Node, Go
//! and Java reserve and never use.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::{
    fs::statvfs,
    process::{Pid, Signal, kill_process},
};

use super::{HeldLimits, cgroup::Controller, say_reached};
use crate::{
    files::{children, name_of},
    layout::{Layout, LayoutNode},
    sys,
};

const EVERY: Duration = Duration::from_millis(20);
/// The fields of `status` that count a process's own memory, and its shared memory. They count a page once for each
/// process that maps it.
const QUICK_FIELDS: [&[&str]; 2] = [&["RssAnon", "VmSwap"], &["RssShmem"]];
/// The same in `smaps_rollup`, which divides a page among its processes, and takes far longer to read.
const EXACT_FIELDS: [&[&str]; 2] = [&["Pss_Anon", "SwapPss"], &["Pss_Shmem"]];

/// The state of a thread of init, which runs until init ends.
pub(crate) struct UsageWatch {
    memory_bytes: Option<u64>,
    pids: Option<u32>,
    /// The jail's folders whose files are kept in memory.
    in_memory: Vec<PathBuf>,
    has_killed: AtomicBool,
    was_full: AtomicBool,
}

struct JailedProcess {
    id: Pid,
    folder: PathBuf,
    threads: u64,
    /// The bytes of its own memory, and of its shared memory.
    bytes: [u64; 2],
}

impl UsageWatch {
    pub fn start(limits: &HeldLimits, layout: &Layout) -> Result<Arc<Self>> {
        let scratch =
            layout.nodes.iter().filter(|(_, node)| **node == LayoutNode::Empty { is_writable: true });
        let watch = Arc::new(Self {
            memory_bytes: limits.memory_bytes,
            pids: limits.pids,
            in_memory: scratch.map(|(path, _)| path.clone()).chain(["/dev/shm".into()]).collect(),
            has_killed: false.into(),
            was_full: false.into(),
        });
        if watch.memory_bytes.is_some() || watch.pids.is_some() {
            let watch = watch.clone();
            let keep_watching = move || {
                loop {
                    watch.check();
                    thread::sleep(EVERY);
                }
            };
            thread::Builder::new().spawn(keep_watching).context("cannot start a thread")?;
        }
        Ok(watch)
    }

    /// Names the limits that were reached. Call this when the command has just ended.
    pub fn finish(&self) {
        if self.has_killed.load(Relaxed) {
            say_reached(Controller::Memory);
        }
        // A command that cannot start a process often ends at once, and leaves the others behind.
        let was_full =
            |most: u32| self.was_full.load(Relaxed) || threads_of(&processes()) + 1 >= most.max(2).into();
        if self.pids.is_some_and(was_full) {
            say_reached(Controller::Pids);
        }
    }

    fn check(&self) {
        let mut processes = processes();
        if self.pids.is_some_and(|most| threads_of(&processes) >= most.into()) {
            self.was_full.store(true, Relaxed);
        }
        let Some(most) = self.memory_bytes else { return };
        let folders = self.in_memory.iter().filter_map(|folder| statvfs(folder).ok());
        let in_files: u64 = folders.map(|space| (space.f_blocks - space.f_bfree) * space.f_frsize).sum();
        let is_over = |processes: &[JailedProcess]| {
            let own: u64 = processes.iter().map(|process| process.bytes[0]).sum();
            // A file in memory that a process maps counts as its shared memory too.
            own + in_files.max(processes.iter().map(|process| process.bytes[1]).sum()) > most
        };
        if !is_over(&processes) {
            return;
        }
        for process in &mut processes {
            let parent = sum_of(&process.folder.join("status"), &["PPid"]).unwrap_or(0);
            process.bytes = if sys::share_memory(process.id.as_raw_pid().unsigned_abs().into(), parent) {
                [0; 2]
            } else {
                let exact = bytes_in(&process.folder.join("smaps_rollup"), EXACT_FIELDS);
                exact.or_else(|| bytes_in(&process.folder.join("status"), QUICK_FIELDS)).unwrap_or_default()
            };
        }
        // The kernel too kills the largest process of a cgroup that is full.
        while is_over(&processes) {
            processes.sort_by_key(|process| process.bytes[0] + process.bytes[1]);
            let Some(largest) = processes.pop() else { break };
            self.has_killed.store(true, Relaxed);
            kill_process(largest.id, Signal::KILL).ok();
        }
    }
}

/// Returns the jail's processes, without init.
fn processes() -> Vec<JailedProcess> {
    let read = |folder: PathBuf| {
        let id = Pid::from_raw(name_of(&folder).parse().ok()?).filter(|id| !id.is_init())?;
        let threads = sum_of(&folder.join("status"), &["Threads"])?;
        // If the first thread has ended, only the others tell of the memory.
        let of_thread = |folder: PathBuf| Some((bytes_in(&folder.join("status"), QUICK_FIELDS)?, folder));
        let with_memory = of_thread(folder.clone())
            .or_else(|| children(&folder.join("task")).into_iter().find_map(of_thread));
        let (bytes, folder) = with_memory.unwrap_or(([0; 2], folder));
        Some(JailedProcess { id, folder, threads, bytes })
    };
    children("/proc".as_ref()).into_iter().filter_map(read).collect()
}

fn bytes_in(file: &Path, [own, shared]: [&[&str]; 2]) -> Option<[u64; 2]> {
    Some([sum_of(file, own)? << 10, sum_of(file, shared)? << 10])
}

fn threads_of(processes: &[JailedProcess]) -> u64 {
    processes.iter().map(|process| process.threads).sum()
}

/// Adds up some `NAME: NUMBER` lines of a file in `/proc`. Returns `None` if the file has none of them.
fn sum_of(file: &Path, names: &[&str]) -> Option<u64> {
    let bytes = fs::read(file).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let fields =
        text.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| names.contains(name));
    fields
        .filter_map(|(_, value)| value.split_whitespace().next()?.parse::<u64>().ok())
        .reduce(|sum, value| sum + value)
}

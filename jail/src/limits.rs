//! Holds the command, and all that it starts, to its limits on memory, CPU and processes.
//!
//! A `cgroup` holds each limit if the caller may make one. Otherwise the command is kept to some of the CPUs, gets a
//! resource limit on processes, and has its memory added up by a `watch`.

mod cgroup;
mod watch;

use std::{process::Command, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use self::cgroup::{Cgroups, Controller};
pub(crate) use self::watch::UsageWatch;
use crate::{Limits, report::say, sys};

const HOW_TO_GET_A_CGROUP: &str = "start it with `systemd-run --user --scope lockkeeper run …`";
/// The most processes that the caller is taken to have already, on a kernel that counts those outside the jail too.
const MOST_EARLIER_TASKS: u64 = 20_000;

/// Holding a `HeldLimits` means that each limit has a cgroup, or is left to one of the fields beside them.
pub(crate) struct HeldLimits {
    cgroups: Cgroups,
    memory_bytes: Option<u64>,
    cpus: Option<CpuSet>,
    pids: Option<u32>,
}

/// Names the limits that a cgroup can hold for this process, by their flags.
pub fn cgroup_controllers() -> Vec<&'static str> {
    let mut cgroups = Cgroups::default();
    let trials = [(Controller::Memory, 1 << 30), (Controller::Cpu, 100), (Controller::Pids, 100)];
    let held = trials.into_iter().filter(|(controller, most)| cgroups.hold(*controller, *most).is_ok());
    held.map(|(controller, _)| controller.flag()).collect()
}

impl HeldLimits {
    pub fn prepare(limits: Limits) -> Result<Self> {
        let mut cgroups = Cgroups::default();
        let memory_bytes =
            limits.memory_bytes.filter(|most| cgroups.hold(Controller::Memory, *most).is_err());
        let millicpus =
            limits.millicpus.filter(|most| cgroups.hold(Controller::Cpu, (*most).into()).is_err());
        let pids = limits.pids.filter(|most| cgroups.hold(Controller::Pids, (*most).into()).is_err());
        Ok(Self { cgroups, memory_bytes, cpus: millicpus.map(choose_cpus).transpose()?, pids })
    }

    pub fn has_own_cpus(&self) -> bool {
        self.cpus.is_some()
    }

    /// Keeps this thread, and so the command that it starts, to the chosen CPUs.
    pub fn move_to_cpus(&self) -> Result<()> {
        self.cpus.iter().try_for_each(|cpus| sched_setaffinity(None, cpus)).context("--cpus cannot be held")
    }

    /// Call this in init, once its other threads have started.
    pub fn apply_to(&self, command: &mut Command) -> Result<()> {
        let tasks = match self.pids {
            Some(most) => Some(tasks_so_far()? + u64::from(most)),
            None => None,
        };
        let cgroups = self.cgroups.entrances()?;
        if tasks.is_some() || !cgroups.is_empty() {
            sys::limit_at_start(command, cgroups, tasks);
        }
        Ok(())
    }

    /// Names the cgroups' limits that were reached, and removes the cgroups. Call this once nothing runs in the jail.
    pub fn finish(self) {
        self.cgroups.reached().for_each(say_reached);
    }
}

fn say_reached(controller: Controller) {
    let (what, effect) = match controller {
        Controller::Memory => ("memory", "a process was killed"),
        Controller::Cpu => ("CPU", "was slowed"),
        Controller::Pids => ("processes", "could start no more"),
    };
    say(&format!("The command reached its limit on {what} ({}), and {effect}.", controller.flag()));
}

/// Chooses that many of the caller's CPUs. Runs begin at different CPUs, so that they do not all share the first.
fn choose_cpus(millicpus: u32) -> Result<CpuSet> {
    ensure!(
        millicpus.is_multiple_of(1000),
        "--cpus: a part of a CPU needs a cgroup, and you have none here. Write a whole number, or {HOW_TO_GET_A_CGROUP}"
    );
    let callers = sched_getaffinity(None)?;
    let all: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| callers.is_set(*cpu)).collect();
    let first = std::process::id() as usize % all.len().max(1);
    let mut chosen = CpuSet::new();
    for cpu in all.iter().cycle().skip(first).take(all.len().min(millicpus as usize / 1000)) {
        chosen.set(*cpu);
    }
    Ok(chosen)
}

/// Returns how many of Lockkeeper's own threads count towards a resource limit on processes. The kernel does not tell,
/// so this looks for the lowest limit under which one more can start.
fn tasks_so_far() -> Result<u64> {
    let usual = getrlimit(Resource::Nproc);
    let starts_under = |most: &u64| {
        setrlimit(Resource::Nproc, Rlimit { current: Some(*most), ..usual }).is_ok()
            && thread::Builder::new().spawn(|| {}).is_ok_and(|thread| thread.join().is_ok())
    };
    let lowest = (0..MOST_EARLIER_TASKS).find(starts_under);
    setrlimit(Resource::Nproc, usual)?;
    match lowest {
        Some(lowest @ 1..) => Ok(lowest - 1),
        _ => bail!(
            "--pids cannot be held: you have no cgroup here, and a resource limit does not bind root. Leave the limit out, or {HOW_TO_GET_A_CGROUP}"
        ),
    }
}

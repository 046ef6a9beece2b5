//! Makes cgroups for one run, in version 2 or version 1 of the kernel's interface.
//!
//! The limits are set on a folder `lockkeeper-ID`, and the command goes in its subfolder `command`. A command that
//! mounts the cgroup file system for itself sees only that subfolder, and so cannot raise its limits.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};

use crate::files::{children, unique_id};

const MOUNT: &str = "/sys/fs/cgroup";
const COMMAND: &str = "command";
/// The time over which the use of CPU is measured, in microseconds. It is the kernel's default.
const PERIOD: u64 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Controller {
    Memory,
    Cpu,
    Pids,
}

/// The cgroups of one run. Dropping this removes them.
#[derive(Default)]
pub(super) struct Cgroups {
    /// Each folder that was made, with its open `cgroup.procs` for the command.
    made: Vec<(PathBuf, File)>,
    held: Vec<(Controller, PathBuf)>,
}

impl Controller {
    pub fn flag(self) -> &'static str {
        match self {
            Self::Memory => "--memory",
            Self::Cpu => "--cpus",
            Self::Pids => "--pids",
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
        }
    }

    /// Sets the limit in `folder`. `most` is in bytes, thousandths of a CPU, or processes.
    fn limit(self, folder: &Path, most: u64) -> io::Result<()> {
        let set = |file: &str, value: String| {
            io::Write::write_all(&mut File::options().write(true).open(folder.join(file))?, value.as_bytes())
        };
        let is_version_2 = folder.join("cgroup.controllers").exists();
        let quota = most.saturating_mul(PERIOD) / 1000;
        let (file, value, swap) = match self {
            Self::Memory if is_version_2 => ("memory.max", most.to_string(), Some(("memory.swap.max", 0))),
            Self::Memory => {
                ("memory.limit_in_bytes", most.to_string(), Some(("memory.memsw.limit_in_bytes", most)))
            }
            Self::Cpu if is_version_2 => ("cpu.max", format!("{quota} {PERIOD}"), None),
            Self::Cpu => ("cpu.cfs_quota_us", quota.to_string(), None),
            Self::Pids => ("pids.max", most.to_string(), None),
        };
        set(file, value)?;
        // A kernel that does not count swap has no such file.
        swap.filter(|(file, _)| folder.join(file).exists())
            .map_or(Ok(()), |(file, most)| set(file, most.to_string()))
    }

    /// Whether the kernel has counted, in `folder`, that the limit was reached.
    fn was_reached(self, folder: &Path) -> bool {
        let (files, key): (&[&str], _) = match self {
            Self::Memory => (&["memory.events", "memory.oom_control"], "oom_kill"),
            Self::Cpu => (&["cpu.stat"], "nr_throttled"),
            Self::Pids => (&["pids.events"], "max"),
        };
        let has_count =
            |line: &str| line.split_once(' ').is_some_and(|(name, count)| name == key && count != "0");
        files
            .iter()
            .any(|file| fs::read_to_string(folder.join(file)).is_ok_and(|text| text.lines().any(has_count)))
    }
}

impl Cgroups {
    pub fn hold(&mut self, controller: Controller, most: u64) -> io::Result<()> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let parent = parent_for(controller, &membership, MOUNT.as_ref()).ok_or(io::ErrorKind::NotFound)?;
        let folder = match self.made.iter().find(|(folder, _)| folder.parent() == Some(&parent)) {
            Some((folder, _)) => folder.clone(),
            None => self.make_in(&parent)?,
        };
        controller.limit(&folder, most)?;
        self.held.push((controller, folder));
        Ok(())
    }

    /// Returns the files to which a process writes `0` in order to join the cgroups.
    pub fn entrances(&self) -> io::Result<Vec<OwnedFd>> {
        self.made.iter().map(|(_, entrance)| entrance.try_clone().map(Into::into)).collect()
    }

    pub fn reached(&self) -> impl Iterator<Item = Controller> {
        let is_reached = |(controller, folder): &&(Controller, PathBuf)| {
            controller.was_reached(folder) || controller.was_reached(&folder.join(COMMAND))
        };
        self.held.iter().filter(is_reached).map(|(controller, _)| *controller)
    }

    fn make_in(&mut self, parent: &Path) -> io::Result<PathBuf> {
        let folder = parent.join(format!("lockkeeper-{}", unique_id()));
        fs::create_dir(&folder)?;
        let inner = folder.join(COMMAND);
        let entrance = fs::create_dir(&inner)
            .and_then(|()| File::options().write(true).open(inner.join("cgroup.procs")));
        if entrance.is_err() {
            remove(&folder);
        }
        self.made.push((folder.clone(), entrance?));
        Ok(folder)
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        self.made.iter().for_each(|(folder, _)| remove(folder));
    }
}

fn remove(folder: &Path) {
    children(folder).iter().filter(|inner| inner.is_dir()).for_each(|inner| remove(inner));
    fs::remove_dir(folder).ok();
}

/// Returns the cgroup below which a new one has `controller`. `membership` is the text of `/proc/self/cgroup`.
fn parent_for(controller: Controller, membership: &str, mount: &Path) -> Option<PathBuf> {
    let own_in = |hierarchy: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == hierarchy).then(|| mount.join(hierarchy).join(path))
        })
    };
    if let Some(version_1) = own_in(controller.name()) {
        return Some(version_1);
    }
    // In version 2, a cgroup that has processes gives its children no controllers. So the new cgroup goes beside the
    // caller's, unless the command would then escape a limit that the caller is under.
    for folder in own_in("")?.ancestors().take_while(|folder| folder.starts_with(mount)) {
        let read = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let offered = read("cgroup.subtree_control");
        if !offered.trim().is_empty() {
            let may_move_there = access(folder.join("cgroup.procs"), Access::WRITE_OK).is_ok();
            let has_controller = offered.split_whitespace().any(|name| name == controller.name());
            return (may_move_there && has_controller).then(|| folder.into());
        }
        if ["memory.max", "cpu.max"]
            .into_iter()
            .any(|file| read(file).starts_with(|first: char| first.is_ascii_digit()))
        {
            break;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_cgroup_goes_beside_the_callers_and_never_past_the_callers_own_limit() {
        let mount = tempfile::tempdir().unwrap();
        let slice = mount.path().join("app.slice");
        fs::create_dir_all(slice.join("terminal.scope")).unwrap();
        fs::write(slice.join("cgroup.procs"), "").unwrap();
        fs::write(slice.join("cgroup.subtree_control"), "memory pids\n").unwrap();
        fs::write(slice.join("terminal.scope/memory.max"), "max\n").unwrap();
        let parent = |controller| parent_for(controller, "0::/app.slice/terminal.scope\n", mount.path());
        assert_eq!([parent(Controller::Memory), parent(Controller::Cpu)], [Some(slice.clone()), None]);

        fs::write(slice.join("terminal.scope/memory.max"), "1073741824\n").unwrap();
        assert_eq!(parent(Controller::Pids), None);
        let version_1 = parent_for(Controller::Cpu, "2:cpuset:/a\n1:cpu,cpuacct:/b\n0::/\n", mount.path());
        assert_eq!(version_1, Some(mount.path().join("cpu/b")));
    }
}

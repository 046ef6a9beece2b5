//! Keeps the command from undoing its namespaces, and closes the ways out that namespaces leave open.

mod filters;

use std::{fs::File, io::Write};

use anyhow::{Context, Result, bail};
use landlock::{Ruleset, RulesetAttr, Scope};
use rustix::{
    process::{DumpableBehavior, geteuid, set_dumpable_behavior},
    thread::{
        CapabilitiesSecureBits, CapabilitySet, CapabilitySets, set_capabilities,
        set_capabilities_secure_bits, set_no_new_privs,
    },
};

use crate::{UnixSockets, own_sockets::SocketSupervisor, report::say};

/// Builds the jail's mounts with `mount`, and then forbids further mount namespaces if the caller is root. Root owns the
/// kernel's files, and needs no privilege to change the settings in a cgroup file system that it has mounted.
pub(crate) fn mounting_once(mount: impl FnOnce() -> Result<()>) -> Result<()> {
    // The file is opened first, since the mounts make `/proc/sys` read-only.
    let open = || File::options().write(true).open("/proc/sys/user/max_mnt_namespaces");
    let limit = geteuid().is_root().then(open).transpose().context("cannot open max_mnt_namespaces")?;
    mount()?;
    limit
        .into_iter()
        .try_for_each(|mut limit| limit.write_all(b"0"))
        .context("cannot forbid mount namespaces")
}

/// Applies the restrictions to this thread and to every process that it starts. With `keeps_cpus`, those processes
/// cannot move to other CPUs.
pub(crate) fn apply(
    unix_sockets: Option<UnixSockets>,
    supervisor: SocketSupervisor,
    keeps_cpus: bool,
) -> Result<()> {
    drop_privileges().context("cannot drop privileges")?;
    keep_signals_inside().context("cannot apply Landlock")?;
    let allows_unix = match unix_sockets {
        Some(UnixSockets::None) => false,
        Some(UnixSockets::Shown) => true,
        None | Some(UnixSockets::Own) => match filters::hand_over_socket_calls() {
            Ok(listener) => supervisor.serve(listener).map(|()| true)?,
            Err(error) if unix_sockets.is_some() => {
                bail!("--unix-sockets own cannot be held here ({error}); choose none or shown")
            }
            Err(error) => {
                say(&format!(
                    "warning: the command gets no named Unix sockets, since its own cannot be told from the machine's here ({error}). If it needs some, add --unix-sockets shown"
                ));
                false
            }
        },
    };
    filters::refuse_calls(allows_unix, keeps_cpus).context("cannot filter system calls")
}

/// Leaves this thread only the capabilities in `kept`.
pub(crate) fn keep_capabilities(kept: CapabilitySet) -> rustix::io::Result<()> {
    set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
}

fn drop_privileges() -> rustix::io::Result<()> {
    // This keeps the command from reading this process's memory or using its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_no_new_privs(true)?;
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED)?;
    keep_capabilities(CapabilitySet::empty())
}

/// Does so if the kernel supports it, since the command may share a job with its caller. Landlock gets no rule about
/// files, because any such rule would forbid the mounts of a sandbox that the command brings.
fn keep_signals_inside() -> Result<()> {
    Ok(Ruleset::default().scope(Scope::Signal)?.create()?.restrict_self().map(drop)?)
}

//! Makes the files that the jail has in place of the machine's settings.

use std::{fs, path::PathBuf};

use rustix::process::{getegid, geteuid};

use crate::{File, HOME, JailSpec, files::children, layout::Layout, network::GATEWAY};

const MOST_SSH_FILES: usize = 100;

/// Returns the files that tell the C library about host names and users. The machine's own files would send the library
/// to services that the jail does not have.
pub(crate) fn for_c_library(spec: &JailSpec) -> [File; 4] {
    let machine = nix::unistd::gethostname().unwrap_or_default();
    let is_name = |name: &&str| !name.is_empty() && !name.contains([':', '\n']);
    let name = spec.variable("USER").and_then(|name| name.to_str()).filter(is_name).unwrap_or("sandbox");
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    [
        File::at("/etc/resolv.conf", format!("nameserver {GATEWAY}\nsearch .\n")),
        File::at("/etc/hosts", format!("127.0.0.1 localhost {0}\n::1 localhost {0}\n", machine.display())),
        File::at("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
        File::at(
            "/etc/passwd",
            format!(
                "{name}:x:{user}:{group}::{HOME}:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n"
            ),
        ),
    ]
}

/// Returns copies of the files that ssh's settings include. ssh refuses such a file unless root or the user owns it, and
/// in the jail root's files belong to nobody.
pub(crate) fn for_ssh(layout: &Layout) -> Vec<File> {
    let mut copies = Vec::new();
    let mut waiting = children("/etc/ssh/ssh_config.d".as_ref());
    for _ in 0..MOST_SSH_FILES {
        let Some(path) = waiting.pop() else { break };
        let Some(real) =
            fs::canonicalize(path).ok().filter(|real| layout.is_shown(real) && !layout.is_writable(real))
        else {
            continue;
        };
        let Ok(text) = fs::read_to_string(&real) else { continue };
        let mut lines: Vec<_> = text.lines().map(str::split_whitespace).collect();
        lines.retain_mut(|words| words.next().is_some_and(|first| first.eq_ignore_ascii_case("include")));
        waiting.extend(lines.into_iter().flatten().map(|name| PathBuf::from("/etc/ssh").join(name)));
        copies.push(File { paths: vec![real.into()], bytes: text.into() });
    }
    copies
}

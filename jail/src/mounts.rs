//! Builds a layout as a new root file system, and detaches the machine's root.

use std::{
    fs,
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, openat, openat2},
    io::Errno,
    mount::{
        MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
        mount, mount_change, move_mount, open_tree, unmount,
    },
    process::{chdir, chroot, fchdir, geteuid, pivot_root},
};

use crate::{
    files::exists,
    layout::{Layout, LayoutNode},
    sys::restrict_mount,
};

/// While the new root is built, the machine's root is at `OLD` and the new root is at `NEW`. Both are in a tmpfs that
/// also holds the jail's own files.
const OLD: &str = "/old";
const NEW: &str = "/new";
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const WRITABLE: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

const WHOLE_TREE: OpenTreeFlags =
    OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC).union(OpenTreeFlags::AT_RECURSIVE);

pub(crate) fn enter(layout: &Layout) -> Result<()> {
    let terminal =
        rustix::termios::ttyname(io::stdin(), Vec::new()).ok().and_then(|name| name.into_string().ok());
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("cannot mount")?;
    // Any folder would do as the mount point. `pivot_root` moves the tmpfs away, which uncovers the
    // machine's `/dev` again.
    tmpfs("/dev".as_ref()).context("cannot mount")?;
    fs::create_dir(within("/dev", OLD.as_ref()))?;
    pivot_root("/dev", within("/dev", OLD.as_ref())).context("cannot change the root")?;
    tmpfs(NEW.as_ref())?;

    for (number, folder) in layout.pinned.iter().enumerate() {
        pin(folder, number).with_context(|| format!("cannot pin {}", folder.display()))?;
    }
    processes().context("cannot mount /proc")?;
    devices(terminal.as_deref()).context("cannot make /dev")?;
    // A failure to mount `/sys` is ignored: few programs need it, and a container may forbid the mount.
    fs::create_dir("/new/sys")?;
    mount("sysfs", "/new/sys", "sysfs", PLAIN | MountFlags::RDONLY, None).ok();

    let mut to_seal = vec![PathBuf::from("/"), "/dev".into()];
    for (number, (path, node)) in layout.nodes.iter().enumerate() {
        // A build may delete its files at any time. Where the command cannot write, it cannot take their place.
        let may_vanish = || !layout.is_writable(path.parent().unwrap_or(path)) && !exists(&within(OLD, path));
        match make(path, node, format!("/{number}").as_ref()) {
            Err(_) if is_of_checkout(path, layout) && may_vanish() => continue,
            made => made.with_context(|| format!("cannot show {}", path.display()))?,
        }
        to_seal.extend((*node == LayoutNode::Empty { is_writable: false }).then(|| path.clone()));
    }
    for folder in to_seal {
        restrict_mount(open(&within(NEW, &folder))?, READ_ONLY, false)?;
    }
    for (place, real) in &layout.in_home {
        show_in_home(real, place).with_context(|| {
            format!("cannot show {} in the command's home; if a kept home has a link or a file in the way, remove that", real.display())
        })?;
    }

    chdir(NEW)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    cover_root().context("cannot cover the root")
}

/// Makes a copy of the whole tree the root, and leaves the original below it.
///
/// A mount keeps its mount point from being renamed only in a namespace that holds the mount. A sandbox that the
/// command brings has a namespace of its own, in which it replaces the root and detaches all that was mounted there.
/// That namespace still holds the original, which no path leads to and so nothing can unmount.
fn cover_root() -> io::Result<()> {
    let copy = open_tree(CWD, "/", WHOLE_TREE)?;
    move_mount(&copy, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    fchdir(copy)?;
    Ok(chroot(".")?)
}

/// Changes to the folder of `path` in the new root, which is made if it is missing, and returns the last part of `path`.
/// This follows no link, since one that a command has left in a kept home could lead to the machine's files.
fn enter_folder_of(path: &Path) -> io::Result<&Path> {
    let mut folder = open(NEW.as_ref())?;
    for name in path.parent().into_iter().flatten().skip(1) {
        let enter = || {
            openat(
                &folder,
                name,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        folder = match enter() {
            Err(Errno::NOENT) => mkdirat(&folder, name, Mode::from_raw_mode(0o777)).and_then(|()| enter())?,
            inner => inner?,
        };
    }
    fchdir(folder)?;
    Ok(path.file_name().unwrap_or_default().as_ref())
}

fn is_of_checkout(path: &Path, layout: &Layout) -> bool {
    layout.checkout.as_ref().is_some_and(|checkout| path.starts_with(&checkout.root))
}

/// Shows the mount at `real`, with all that covers parts of it, at `place` too.
fn show_in_home(real: &Path, place: &Path) -> io::Result<()> {
    let source = within(NEW, real);
    let name = enter_folder_of(place)?;
    // The mount point stays in a kept home. A later command reads a dangling link as no file, and can write through it.
    if !source.is_dir() && !exists(name) {
        symlink(name.with_added_extension("kept"), name)?;
    }
    attach(open(&source)?, name, WRITABLE)
}

/// Makes a file in the home, unless the home has something of the command's there or in the way.
fn make_own_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    match enter_folder_of(path).and_then(fs::File::create_new) {
        Err(error)
            if [io::ErrorKind::AlreadyExists, io::ErrorKind::NotADirectory].contains(&error.kind()) =>
        {
            Ok(())
        }
        file => file?.write_all(bytes),
    }
}

/// Creates `node` at `path` in the new root. `spare` is an unused path at which a file of the jail's own can be made.
fn make(path: &Path, node: &LayoutNode, spare: &Path) -> io::Result<()> {
    let place = || enter_folder_of(path);
    match node {
        LayoutNode::Shown { is_writable } => {
            bind(&within(OLD, path), place()?, if *is_writable { WRITABLE } else { READ_ONLY })
        }
        LayoutNode::Replaced { by, is_writable } => {
            bind(&within(OLD, by), place()?, if *is_writable { WRITABLE } else { READ_ONLY })
        }
        LayoutNode::Empty { .. } => tmpfs(place()?),
        LayoutNode::Link(target) if place()?.is_symlink() => {
            symlink(target, spare)?;
            attach(
                rustix::fs::open(spare, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?,
                place()?,
                READ_ONLY,
            )
        }
        LayoutNode::Link(target) => symlink(target, place()?),
        LayoutNode::File(bytes) => {
            // ssh refuses settings that the group may write to.
            fs::File::options().write(true).create_new(true).mode(0o644).open(spare)?.write_all(bytes)?;
            bind(spare, place()?, READ_ONLY)
        }
        LayoutNode::OwnFile(bytes) => make_own_file(path, bytes),
        LayoutNode::Unreadable => {
            fs::File::options().write(true).create_new(true).mode(0o0).open(spare)?;
            bind(spare, place()?, READ_ONLY)
        }
    }
}

/// Keeps `folder` from being renamed or removed. The kernel refuses both for a folder that has a mount on it anywhere
/// in the namespace. This mount is out of sight, below what `/dev` will cover, since a mount on the folder's own path
/// would make `git mv` fail with `EXDEV`.
fn pin(folder: &Path, number: usize) -> io::Result<()> {
    let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) else { return Ok(()) };
    let place = PathBuf::from(format!("/new/dev/{number}"));
    fs::create_dir_all(&place)?;
    bind(&within(OLD, parent), &place, READ_ONLY)?;
    bind(&within(OLD, folder), &place.join(name), READ_ONLY)
}

fn processes() -> io::Result<()> {
    fs::create_dir("/new/proc")?;
    mount("proc", "/new/proc", "proc", PLAIN | MountFlags::NOEXEC, None)?;
    // Root could change the kernel's settings in `/proc` with no privilege, since it owns the files.
    let entries = fs::read_dir("/new/proc")?.flatten().filter(|_| geteuid().is_root());
    let mut kernels = entries.filter(|entry| entry.file_name() != "1" && !entry.path().is_symlink());
    kernels.try_for_each(|entry| bind(&entry.path(), &entry.path(), READ_ONLY))
}

fn devices(terminal: Option<&str>) -> io::Result<()> {
    let dev = Path::new("/new/dev");
    tmpfs(dev)?;
    tmpfs(&dev.join("shm"))?;
    let machines = DEVICES.iter().map(|name| (Path::new("/old/dev").join(name), *name));
    // The caller's terminal appears as `console`, a name that the jail's own terminals never take.
    for (device, name) in machines
        .chain(terminal.map(|path| (within(OLD, path.as_ref()), "console")))
        .filter(|(device, _)| device.exists())
    {
        bind(&device, &dev.join(name), READ_ONLY)?;
    }
    fs::create_dir(dev.join("pts"))?;
    mount(
        "devpts",
        dev.join("pts"),
        "devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        c"newinstance,ptmxmode=0666,mode=0620",
    )?;
    let links = [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ];
    links.iter().try_for_each(|(name, target)| symlink(target, dev.join(name)))
}

fn tmpfs(place: &Path) -> io::Result<()> {
    fs::create_dir_all(place)?;
    Ok(mount("tmpfs", place, "tmpfs", PLAIN, c"mode=0755")?)
}

fn bind(source: &Path, place: &Path, attributes: MountAttrFlags) -> io::Result<()> {
    attach(open(source)?, place, attributes)
}

/// Mounts `source` at `place`. A link at `place` is covered, not followed.
fn attach(source: OwnedFd, place: &Path, attributes: MountAttrFlags) -> io::Result<()> {
    let tree = open_tree(source, "", WHOLE_TREE | OpenTreeFlags::AT_EMPTY_PATH)?;
    restrict_mount(&tree, attributes, true)?;
    match (place.symlink_metadata(), FileType::from_raw_mode(fstat(&tree)?.st_mode)) {
        (Ok(_), _) => {}
        (_, FileType::Directory) => fs::create_dir(place)?,
        _ => drop(fs::File::create_new(place)?),
    }
    Ok(move_mount(tree, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Opens `path`, and fails at any link. The layout found no link on this path, so a link that is there
/// now was put there to mislead.
fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

fn within(root: &str, path: &Path) -> PathBuf {
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}

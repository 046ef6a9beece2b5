//! Decides which of the machine's files the command is shown. Each file has the same path inside the jail as outside.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::geteuid;

use crate::{HOME, JailSpec, checkout::Checkout, files, own_files, path_mounts};

const SYSTEM: [&str; 12] = [
    "/bin",
    "/etc",
    "/gnu",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/opt",
    "/sbin",
    "/snap",
    "/usr",
];
const SCRATCH: [&str; 3] = ["/tmp", "/var/tmp", HOME];
/// The kernel's file systems. The jail mounts its own.
const KERNELS: [&str; 2] = ["/proc", "/sys"];
const MOST_LINKS: usize = 40;

/// What the jail has at one path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum LayoutNode {
    /// The machine's own file or folder.
    Shown {
        is_writable: bool,
    },
    /// Another of the machine's files or folders, shown in place of the one at this path.
    Replaced {
        by: PathBuf,
        is_writable: bool,
    },
    Link(PathBuf),
    File(Rc<[u8]>),
    /// A file in the home, which is made only if it is missing, and which the command may change.
    OwnFile(Vec<u8>),
    Unreadable,
    /// A folder that holds only the nodes below it.
    Empty {
        is_writable: bool,
    },
}

/// The plan of the jail's file system. No path in a `Layout` passes through a link.
pub(crate) struct Layout {
    /// The nodes, in the order of mounting, since a folder sorts before its contents.
    pub nodes: BTreeMap<PathBuf, LayoutNode>,
    /// Writable folders that cannot be renamed or removed.
    pub pinned: BTreeSet<PathBuf>,
    /// The places in the command's home at which a mount from the caller's home appears too, each with that mount's path.
    pub in_home: BTreeMap<PathBuf, PathBuf>,
    /// The checkout that the working directory is a part of.
    pub checkout: Option<Checkout>,
}

/// The result of resolving a path: the real path, and the links that led to it.
pub(crate) struct Trace {
    pub real: PathBuf,
    /// Each link that was followed, with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
}

impl Layout {
    pub fn of(spec: &JailSpec) -> Result<Self> {
        let mut layout = Self {
            nodes: SCRATCH.map(|path| (path.into(), LayoutNode::Empty { is_writable: true })).into(),
            pinned: BTreeSet::new(),
            in_home: BTreeMap::new(),
            checkout: None,
        };
        SYSTEM
            .iter()
            .filter_map(|path| Trace::of(path.as_ref()).ok())
            .for_each(|system| layout.show(&system));

        let hidden: Vec<_> = spec.hidden.iter().filter_map(|path| fs::canonicalize(path).ok()).collect();
        let asked = spec.mounts.iter().map(|mount| (&mount.path, mount.is_writable));
        let mut traces = Vec::new();
        for (path, is_writable) in [(&spec.working_dir, true)].into_iter().chain(asked) {
            let trace =
                Trace::of(path.as_ref()).with_context(|| format!("cannot show {}", path.display()))?;
            let real = &trace.real;
            let name = path.display();
            if real.parent().is_none()
                || real == Path::new("/dev")
                || KERNELS.iter().any(|own| real.starts_with(own))
            {
                bail!(
                    "{name} would show the command the whole machine; work in, or mount, a folder that holds only what it needs"
                );
            }
            ensure!(
                !hidden.iter().any(|hidden| real.starts_with(hidden)),
                "{name} is Lockkeeper's own, and is never shown to the command"
            );
            layout.lead_to(&trace);
            layout.nodes.insert(trace.real.clone(), LayoutNode::Shown { is_writable });
            traces.push((name, trace));
        }
        for (name, Trace { real, links }) in &traces {
            if let Some((link, _)) = links.iter().find(|(link, _)| layout.is_writable(link)) {
                let link = link.display();
                let real = real.display();
                bail!(
                    "{name} leads through {link}, a link that an earlier command could have left; if you mean {real}, name that"
                );
            }
            layout.pin_above(real);
        }

        let named: Vec<_> = traces.into_iter().map(|(_, trace)| trace.real).collect();
        let home = spec.callers_home.as_ref().and_then(|home| fs::canonicalize(home).ok());
        if spec.shows_checkout {
            layout.checkout = Checkout::show(&mut layout, spec, home.as_deref(), &hidden)?;
        }
        if let Some(home) = &home {
            // Existing files in the home folder can be hidden, but files that do not exist yet cannot.
            ensure!(
                !layout.is_writable(home),
                "the command could write to your home, {}, and leave a file such as .bash_profile that runs outside; \
                 work in a folder of its own, and add what else it needs with --mount",
                home.display()
            );
            layout.hide_settings_in(home, &named);
        }
        // Root owns the machine's keys, and needs no privilege to read them.
        if geteuid().is_root() {
            layout.hide_private_in(Path::new("/etc"));
        }
        path_mounts::show(&mut layout, spec, home.as_deref());
        for path in spec.guarded.iter().filter_map(|path| fs::canonicalize(path).ok()) {
            if layout.is_writable(&path) {
                layout.cover(&path, LayoutNode::Shown { is_writable: false });
            }
        }
        for trace in spec.guarded.iter().chain(&spec.hidden).filter_map(|path| Trace::of(path.as_ref()).ok())
        {
            layout.pin_links(&trace);
        }
        for path in &hidden {
            layout.nodes.retain(|known, _| known == path || !known.starts_with(path));
            layout.hide(path);
        }

        layout.furnish_home(spec, home.as_deref())?;
        for file in
            own_files::for_c_library(spec).iter().chain(&own_files::for_ssh(&layout)).chain(&spec.files)
        {
            let bytes: Rc<[u8]> = file.bytes.as_slice().into();
            for path in &file.paths {
                layout
                    .put(path.as_ref(), LayoutNode::File(bytes.clone()))
                    .with_context(|| format!("cannot supply {}", path.display()))?;
            }
        }
        Ok(layout)
    }

    fn furnish_home(&mut self, spec: &JailSpec, callers_home: Option<&Path>) -> Result<()> {
        let home = Path::new(HOME);
        if let Some(kept) = &spec.kept_home {
            let by =
                fs::canonicalize(kept).with_context(|| format!("cannot open the home {}", kept.display()))?;
            self.nodes.insert(home.into(), LayoutNode::Replaced { by, is_writable: true });
        }
        for (path, text) in &spec.home_files {
            self.nodes.insert(home.join(path), LayoutNode::OwnFile(text.clone().into()));
        }
        for mount in &spec.mounts {
            let typed = files::normalised(mount.path.as_ref());
            let homes = spec.callers_home.as_deref().map(Path::new).into_iter().chain(callers_home);
            let mut below = homes.filter_map(|callers| typed.strip_prefix(callers).ok());
            if let Some(below) = below.next().filter(|below| !below.as_os_str().is_empty()) {
                self.in_home.insert(home.join(below), fs::canonicalize(&mount.path)?);
            }
        }
        Ok(())
    }

    /// Whether `folder` is one of the machine's system folders, or one that the jail has its own of.
    pub fn is_the_systems(folder: &Path) -> bool {
        SYSTEM.iter().chain(&SCRATCH).any(|known| Path::new(known).starts_with(folder))
    }

    /// Whether the command was given the checkout at `root` to work in.
    pub fn is_given(&self, root: &Path) -> bool {
        // A worktree that is kept inside the git folder is not given with that folder.
        let is_in_repository = self.around(root).is_some_and(|(path, _)| self.is_added_repository(path));
        self.checkout.as_ref().is_some_and(|checkout| checkout.root == root)
            || self.is_writable(root) && !is_in_repository
    }

    /// Whether `folder` is a git folder that is shown for the working directory's sake, and was not asked for by name.
    pub fn is_added_repository(&self, folder: &Path) -> bool {
        self.checkout.as_ref().is_some_and(|checkout| checkout.added_repository.as_deref() == Some(folder))
    }

    /// Shows the traced path read-only, unless it is shown already.
    pub fn show(&mut self, trace: &Trace) {
        self.lead_to(trace);
        if !self.is_shown(&trace.real) {
            self.nodes.insert(trace.real.clone(), LayoutNode::Shown { is_writable: false });
        }
    }

    pub fn lead_to(&mut self, trace: &Trace) {
        for (link, target) in &trace.links {
            if !self.is_shown(link) {
                self.nodes.insert(link.clone(), LayoutNode::Link(target.clone()));
            }
        }
    }

    pub fn is_shown(&self, path: &Path) -> bool {
        matches!(self.around(path), Some((_, LayoutNode::Shown { .. })))
    }

    /// Whether the command, or an earlier one that ran here, can change what the machine has at `path`.
    pub fn is_writable(&self, path: &Path) -> bool {
        matches!(self.around(path), Some((_, LayoutNode::Shown { is_writable: true })))
    }

    /// The node at `path`, or the nearest above it.
    fn around(&self, path: &Path) -> Option<(&PathBuf, &LayoutNode)> {
        path.ancestors().find_map(|path| self.nodes.get_key_value(path))
    }

    /// Hides the entries of `home` whose names begin with a dot, since tools keep their tokens there. An entry that the
    /// caller asked for by name stays visible.
    fn hide_settings_in(&mut self, home: &Path, named: &[PathBuf]) {
        let entries = fs::read_dir(home).into_iter().flatten().flatten();
        let dotted = entries.filter(|entry| entry.file_name().as_bytes().starts_with(b"."));
        // Many people keep their dotfiles elsewhere, and have only links in the home folder.
        let traces: Vec<_> = dotted.filter_map(|entry| Trace::of(&entry.path()).ok()).collect();
        traces.iter().for_each(|trace| self.pin_links(trace));
        for Trace { real, links } in &traces {
            let is_the_systems =
                !real.starts_with(home) && SYSTEM.iter().any(|folder| real.starts_with(folder));
            let is_needed = !links.is_empty() && (is_the_systems || home.starts_with(real));
            if !is_needed && !named.contains(real) {
                self.hide(real);
            }
        }
    }

    fn hide_private_in(&mut self, folder: &Path) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
            match entry.metadata() {
                Ok(_) if self.nodes.contains_key(&entry.path()) => {}
                Ok(facts) if facts.mode() & 0o004 == 0 => self.hide(&entry.path()),
                Ok(facts) if facts.is_dir() => self.hide_private_in(&entry.path()),
                _ => {}
            }
        }
    }

    pub fn hide(&mut self, path: &Path) {
        if self.is_shown(path) {
            self.cover(
                path,
                if path.is_dir() { LayoutNode::Empty { is_writable: false } } else { LayoutNode::Unreadable },
            );
        }
    }

    pub fn cover(&mut self, path: &Path, node: LayoutNode) {
        self.pin_above(path);
        self.nodes.insert(path.into(), node);
    }

    /// Keeps each writable folder on the way from being renamed. Otherwise the command
    /// could move what is at `path`, and put something else where the next run will look for it.
    fn pin_above(&mut self, path: &Path) {
        for folder in path.ancestors().skip(1) {
            if self.is_writable(folder) && !self.nodes.contains_key(folder) {
                self.pinned.insert(folder.into());
            }
        }
    }

    /// Keeps each writable link in `trace` from being replaced or moved, for the same reason as in `pin_above`.
    pub fn pin_links(&mut self, trace: &Trace) {
        for (link, target) in &trace.links {
            if self.is_writable(link) {
                self.cover(link, LayoutNode::Link(target.clone()));
            }
        }
    }

    /// Puts `node` at `path`. Nothing can be added to one of the machine's folders, so if `path` does not exist there,
    /// the folder is rebuilt in the jail from its entries.
    fn put(&mut self, path: &Path, node: LayoutNode) -> io::Result<()> {
        let folder = path.ancestors().skip(1).find(|folder| folder.is_dir()).unwrap_or(path);
        let real = fs::canonicalize(folder)?;
        if !self.is_shown(&real) {
            self.nodes.insert(path.into(), node);
            return Ok(());
        }
        let path = real.join(path.strip_prefix(folder).unwrap_or(path));
        if path.symlink_metadata().is_err() {
            let is_writable = self.is_writable(&real);
            for entry in fs::read_dir(&real)? {
                let entry = entry?.path();
                let node = fs::read_link(&entry).map_or(LayoutNode::Shown { is_writable }, LayoutNode::Link);
                self.nodes.entry(entry).or_insert(node);
            }
            self.nodes.insert(real, LayoutNode::Empty { is_writable: false });
        }
        self.nodes.insert(path, node);
        Ok(())
    }
}

impl Trace {
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut trace = Self { real: "/".into(), links: Vec::new() };
        trace.follow(path).map(|()| trace)
    }

    /// Resolves `path` as far as it exists, and says whether all of it does. If not, `real` ends at the
    /// first name that is missing.
    pub fn so_far(path: &Path) -> (Self, bool) {
        let mut trace = Self { real: "/".into(), links: Vec::new() };
        let exists = trace.follow(path).is_ok();
        (trace, exists)
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(self.real.pop()),
                part => self.real.push(part),
            }
            if self.real.symlink_metadata()?.is_symlink() {
                let target = fs::read_link(&self.real)?;
                self.links.push((self.real.clone(), target.clone()));
                if self.links.len() > MOST_LINKS {
                    return Err(rustix::io::Errno::LOOP.into());
                }
                self.real.pop();
                self.follow(&target)?;
            }
        }
        Ok(())
    }
}

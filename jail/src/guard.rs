//! Keeps the command from leaving anything that git, a shell, an editor or an agent runs outside.
//!
//! What exists at the start is covered by mounts, which stay in force while the command runs and however it ends. No
//! mount can forbid a new name, so the guard searches for new files at the end.

mod ending;
mod placeholder;
mod search;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};

use self::{
    placeholder::{HeldFolder, Placeholder},
    search::{FoundRepositories, SETTINGS},
};
use crate::{
    JailSpec,
    files::{self, exists, is_folder},
    git::{
        Git, carry,
        copy::RepositoryCopy,
        disarm::{Disarmer, Known},
        folder::{OWN_FOLDERS, common_of, is_gits, modules_of, named_by},
        index,
        programs::{self, ProgramKind},
        user,
    },
    layout::{Layout, LayoutNode, Trace},
    report::{Heading, WorkspaceReport, printable, say},
};

/// The most repositories that get a copy. Each copy costs time at the start, and a descriptor. Any
/// further repositories are read-only.
const MOST_COPIES: usize = 200;
const READ_ONLY: LayoutNode = LayoutNode::Shown { is_writable: false };

/// A file's inode number and creation time. The time is needed because inode numbers are reused.
type FileIdentity = (u64, Option<SystemTime>);

/// Holding a `WorkspaceGuard` means that the layout covers all the repositories and settings that were found.
/// [`WorkspaceGuard::finish`] must be called after the command has ended.
pub(crate) struct WorkspaceGuard {
    git: Option<Git>,
    /// The paths that the caller has mounted `:rw` by name.
    opened: BTreeSet<PathBuf>,
    known: Known,
    copies: Vec<RepositoryCopy>,
    held: Vec<HeldFolder>,
    placeholders: Vec<Placeholder>,
    /// The empty files that stand in for files which git's settings include.
    blanks: BTreeSet<PathBuf>,
    /// The files and folders that are read-only because a program outside runs them, each with its
    /// identity at the start.
    guarded: BTreeMap<PathBuf, Option<FileIdentity>>,
    /// Other paths whose versions in the index and in commits matter as much as those of the `guarded`. The command
    /// cannot write to them anyway, but it can stage them.
    unwritable: BTreeSet<PathBuf>,
    /// The settings files and folders that were there at the start, guarded or not. The value is false
    /// for a dangling link.
    settings: BTreeMap<PathBuf, bool>,
    unreadable: BTreeSet<PathBuf>,
    report: WorkspaceReport,
}

impl WorkspaceGuard {
    pub fn begin(spec: &JailSpec, layout: &mut Layout) -> Result<Self> {
        let opened = spec.mounts.iter().filter(|mount| mount.is_writable);
        let mut guard = Self {
            git: Git::find(spec, layout),
            opened: opened.filter_map(|mount| fs::canonicalize(&mount.path).ok()).collect(),
            known: Known { roots: writable_roots(layout), ..Known::default() },
            copies: Vec::new(),
            held: Vec::new(),
            placeholders: Vec::new(),
            blanks: BTreeSet::new(),
            guarded: BTreeMap::new(),
            unwritable: spec.guarded.iter().filter_map(|path| fs::canonicalize(path).ok()).collect(),
            settings: BTreeMap::new(),
            unreadable: BTreeSet::new(),
            report: WorkspaceReport::new(spec.working_dir.as_ref()),
        };
        let covered = guard.cover_all(spec, layout);
        guard.report.print();
        if let Err(error) = covered {
            guard.discard();
            return Err(error);
        }
        Ok(guard)
    }

    fn cover_all(&mut self, spec: &JailSpec, layout: &mut Layout) -> Result<()> {
        for root in self.known.roots.clone() {
            refuse_inside_of_git(&root)?;
            for above in root.ancestors().skip(1).filter(|above| exists(&above.join(".git"))) {
                self.checkout(above, layout)?;
            }
        }
        let mut found = FoundRepositories::default();
        for root in self.known.roots.clone() {
            if root.ends_with(".git") && is_gits(&root) || layout.is_added_repository(&root) {
                self.repository(&root, layout)?;
            } else {
                found.search(&root, layout);
            }
        }
        self.cover(found, layout)?;
        if let Some(git) = &self.git {
            user::supply(git, spec, layout);
            for copy in &self.copies {
                copy.withhold_credentials(git, &spec.env)?;
            }
            for (path, kind) in programs::named_by_settings(git, None) {
                self.protect(&path, Some(kind), layout)?;
            }
        }
        // A hidden file that the command had staged would count as tracked, and be shown to the next command.
        self.unwritable.extend(layout.checkout.iter().flat_map(|checkout| checkout.hidden.clone()));
        self.ignore_stand_ins(layout)
    }

    /// Keeps `git add -A` from committing a placeholder, and from failing on a file that is hidden.
    fn ignore_stand_ins(&self, layout: &Layout) -> Result<()> {
        let mut by_repository = BTreeMap::<_, Vec<_>>::new();
        let hidden = layout.checkout.iter().flat_map(|checkout| &checkout.hidden);
        for path in self
            .blanks
            .iter()
            .chain(hidden.filter(|path| layout.nodes.get(*path) == Some(&LayoutNode::Unreadable)))
        {
            if let Some((root, folder)) =
                self.known.checkouts.iter().rfind(|(root, _)| path.starts_with(root))
            {
                by_repository.entry(folder).or_default().push(path.strip_prefix(root)?);
            }
        }
        for (folder, shorts) in by_repository {
            let common = fs::canonicalize(common_of(folder)).unwrap_or_default();
            if let Some(copy) = self.copies.iter().find(|copy| copy.real == common) {
                copy.ignore(&shorts)?;
            }
        }
        Ok(())
    }

    fn cover(&mut self, found: FoundRepositories, layout: &mut Layout) -> Result<()> {
        for root in &found.checkouts {
            self.checkout(root, layout)?;
        }
        for folder in &found.bare {
            self.bare(folder, layout)?;
        }
        for path in found.settings {
            let worktrees = worktrees_in(&path)
                .filter(|folder| layout.is_writable(folder) && !layout.nodes.contains_key(folder));
            self.protect(&path, None, layout)?;
            if let Some(folder) = worktrees
                && let Ok(placeholder) = Placeholder::hold(&folder, ProgramKind::Folder)
            {
                self.placeholders.push(placeholder);
                layout.nodes.insert(folder, LayoutNode::Shown { is_writable: true });
            }
            self.settings.insert(path.clone(), path.exists());
        }
        self.unreadable = found.unreadable;
        Ok(())
    }

    /// Guards a git folder that is not called `.git`.
    fn bare(&mut self, folder: &Path, layout: &mut Layout) -> Result<()> {
        let checkouts = &self.known.checkouts;
        if checkouts.iter().any(|(root, known)| root == folder || known == folder) {
            return Ok(());
        }
        // A git folder in a checkout may be tracked, as a test fixture is. Git would show the differences between that
        // folder and its copy as changes.
        let is_in_checkout = checkouts.keys().any(|root| folder.starts_with(root));
        if is_in_checkout && !self.known.roots.iter().any(|root| root == folder) {
            self.make_read_only(folder, None, layout)?;
        }
        self.repository(folder, layout)?;
        if self.known.folders.contains(folder) {
            self.protect_programs(folder, folder, layout)?;
        }
        Ok(())
    }

    /// Guards what git obeys when it is run in `root`, which holds a `.git`.
    fn checkout(&mut self, root: &Path, layout: &mut Layout) -> Result<()> {
        if self.known.checkouts.contains_key(root) {
            return Ok(());
        }
        let dot_git = root.join(".git");
        let named = named_by(&dot_git, root);
        let (trace, is_there) = Trace::so_far(named.as_ref().unwrap_or(&dot_git));
        self.known.checkouts.insert(root.into(), trace.real.clone());
        if is_there && is_gits(&trace.real) {
            layout.pin_links(&trace);
            self.repository(&trace.real, layout)?;
        }
        // This covers a `.git` file, and any other path at which git would look for a repository and find none.
        for path in named.iter().chain([&dot_git]) {
            self.make_read_only(path, Some(ProgramKind::Folder), layout)?;
        }
        let Some(git) = self.git.as_ref().filter(|_| is_there && is_gits(&trace.real)) else { return Ok(()) };
        // If git cannot read the index, neither can `git status`.
        let submodules = index::submodules(git, &trace.real).unwrap_or_default();
        self.protect_programs(&trace.real, root, layout)?;
        if !layout.is_writable(root) {
            self.unwritable.extend(SETTINGS.map(|name| root.join(name)));
        }
        for path in submodules.iter().map(|path| root.join(path)) {
            let (trace, _) = Trace::so_far(&path);
            if !trace.links.is_empty() {
                // Git follows no link to a submodule, so it is enough that the link stays a link.
                layout.pin_links(&trace);
            } else if exists(&path.join(".git")) {
                self.checkout(&path, layout)?;
            } else if !self.known.roots.contains(&path) {
                self.withhold(&path, layout)?;
            }
        }
        Ok(())
    }

    /// Puts a copy in place of a git folder or, failing that, makes the folder read-only.
    fn repository(&mut self, folder: &Path, layout: &mut Layout) -> Result<()> {
        if self.known.folders.contains(folder) {
            return Ok(());
        }
        if exists(&folder.join("commondir")) {
            let common = common_of(folder);
            if let Ok(real) = fs::canonicalize(&common)
                && is_gits(&real)
                && !exists(&real.join("commondir"))
            {
                self.repository(&real, layout)?;
            }
            self.make_read_only(&common, Some(ProgramKind::Folder), layout)?;
            return self.make_read_only(folder, None, layout).map(drop);
        }
        // A submodule's folder is guarded with its parent's, whichever was found first.
        if let Some(parent) =
            folder.ancestors().skip(1).find(|above| is_gits(above) && layout.is_writable(above))
        {
            self.repository(parent, layout)?;
        }
        if layout.is_writable(folder) {
            self.copy(folder, layout)?;
        }
        Ok(())
    }

    fn copy(&mut self, folder: &Path, layout: &mut Layout) -> Result<()> {
        self.recover(folder, layout);
        self.known.folders.insert(folder.into());
        let copy = match &self.git {
            None => Err(io::Error::other("git is not installed")),
            Some(_) if self.copies.len() >= MOST_COPIES => {
                Err(io::Error::other(format!("there are more than {MOST_COPIES} repositories")))
            }
            Some(git) => git
                .check(folder)
                .map_err(io::Error::other)
                .and_then(|()| RepositoryCopy::make(folder, layout)),
        };
        match copy {
            Ok(copy) => self.copies.push(copy),
            Err(error) => {
                if self.git.is_some() && !is_forbidden(&error) {
                    let name = folder.display();
                    say(&printable(&format!("warning: the repository {name} is read-only inside: {error}")));
                }
                layout.cover(folder, READ_ONLY);
                // Git follows links, to a folder of hooks that several repositories share for example.
                for link in files::children(folder).iter().filter(|path| path.is_symlink()) {
                    self.make_read_only(link, None, layout)?;
                }
                return Ok(());
            }
        }
        for module in modules_of(folder) {
            if layout.nodes.get(&module).is_none_or(|_| layout.is_writable(&module)) {
                self.copy(&module, layout)?;
            }
        }
        Ok(())
    }

    /// Carries out the work of an earlier run that could not do so itself, because of a power cut or a full disk.
    fn recover(&mut self, folder: &Path, layout: &Layout) {
        let Some(git) = &self.git else { return };
        for copy in RepositoryCopy::abandoned_in(folder) {
            let known = Known {
                roots: self.known.roots.clone(),
                folders: [folder.into()].into(),
                ..Known::default()
            };
            let mut disarmer = Disarmer::new(Some(git), layout, &known);
            self.report.add(
                Heading::Kept,
                folder,
                "from an earlier run that was cut short. Look for repositories and settings that it made",
            );
            if let Some(unloaded) = carry::unload(copy, git, &mut disarmer, &mut self.report) {
                let root = folder.parent().filter(|_| folder.ends_with(".git")).unwrap_or(folder);
                let named = programs::named_by_settings(git, Some((folder, root)));
                let guarded = named.iter().map(|(path, _)| files::normalised(path)).collect();
                unloaded.publish(git, &mut disarmer, &guarded, &mut self.report);
            }
        }
    }

    fn protect_programs(&mut self, folder: &Path, root: &Path, layout: &mut Layout) -> Result<()> {
        let Some(git) = &self.git else { return Ok(()) };
        let mut named = Vec::from_iter(programs::named_by_settings(git, Some((folder, root))));
        // A folder sorts before its contents, which then need no mounts of their own.
        named.sort();
        named.into_iter().try_for_each(|(path, kind)| self.protect(&path, Some(kind), layout))
    }

    /// Makes a path that a program outside runs read-only, along with the targets of the links in it. A path that was
    /// mounted `:rw` stays writable.
    fn protect(&mut self, path: &Path, if_missing: Option<ProgramKind>, layout: &mut Layout) -> Result<()> {
        if fs::canonicalize(path).is_ok_and(|real| self.opened.contains(&real)) {
            return Ok(());
        }
        let Some(real) = self.make_read_only(path, if_missing, layout)? else {
            self.unwritable.insert(files::normalised(path));
            return Ok(());
        };
        self.guarded.insert(real.clone(), identity_of(&real));
        if if_missing == Some(ProgramKind::File)
            && real.metadata().is_ok_and(|facts| facts.is_file() && facts.len() == 0)
        {
            self.blanks.insert(real.clone());
        }
        let inner = files::children(&real)
            .into_iter()
            .flat_map(|path| files::children(&path).into_iter().chain([path]));
        for link in inner.filter(|path| path.is_symlink()) {
            // A link to a folder that holds these settings leads to the project itself.
            if fs::canonicalize(&link).is_ok_and(|target| !real.starts_with(target)) {
                self.protect(&link, None, layout)?;
            }
        }
        Ok(())
    }

    /// Makes `path` read-only if the command could otherwise write there, and returns the real path that was covered.
    /// If `path` is missing, `if_missing` says which kind of placeholder to make, if any.
    fn make_read_only(
        &mut self,
        path: &Path,
        if_missing: Option<ProgramKind>,
        layout: &mut Layout,
    ) -> Result<Option<PathBuf>> {
        let (trace, is_there) = Trace::so_far(path);
        layout.pin_links(&trace);
        let mut real = trace.real;
        if !layout.is_writable(&real) {
            return Ok(None);
        }
        ensure!(
            !self.known.roots.contains(&real) || self.opened.contains(&real),
            "git runs what is in {0}, which is the working directory; to let the command change it, add --mount {0}:rw",
            real.display()
        );
        if !is_there {
            let Some(kind) = if_missing else { return Ok(None) };
            let plain = files::normalised(path);
            if exists(&real) || real.parent().is_some_and(|parent| !is_folder(parent)) {
                // A file stands where a folder is needed, and keeps the rest of the path from being made.
                while !exists(&real) && real.pop() {}
            } else if trace.links.is_empty() && plain.starts_with(&real) {
                real = plain;
            } else if real.file_name() != plain.file_name() && trace.links.is_empty() {
                return self.hold(&real, ProgramKind::Folder, layout);
            }
            return self.hold(&real, kind, layout);
        }
        let is_empty =
            real.metadata().is_ok_and(|facts| facts.is_file() && facts.len() == 0) || HeldFolder::fits(&real);
        if is_empty {
            // The empty file or folder may be another run's placeholder.
            return self.hold(&real, ProgramKind::Folder, layout);
        }
        layout.cover(&real, READ_ONLY);
        Ok(Some(real))
    }

    fn hold(&mut self, path: &Path, kind: ProgramKind, layout: &mut Layout) -> Result<Option<PathBuf>> {
        if path.is_file() || is_folder(path) || !exists(path) {
            match Placeholder::hold(path, kind) {
                Ok(placeholder) => self.placeholders.push(placeholder),
                // If the helper may not create the path, the command may not either.
                Err(error) if is_forbidden(&error) && !exists(path) => return Ok(None),
                Err(error) if is_forbidden(&error) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot guard {}", path.display())),
            }
        }
        layout.cover(path, READ_ONLY);
        Ok(Some(path.into()))
    }

    /// Keeps a repository from appearing in a submodule's folder, where the user's `git status` would obey it at once.
    fn withhold(&mut self, place: &Path, layout: &mut Layout) -> Result<()> {
        if self.make_read_only(place, Some(ProgramKind::Folder), layout)?.is_some()
            && HeldFolder::fits(place)
            && let Ok(held) = HeldFolder::make(place)
        {
            layout.cover(place, LayoutNode::Replaced { by: held.store.clone(), is_writable: true });
            self.held.push(held);
        }
        Ok(())
    }

    /// Removes what was made for a command that will not run.
    fn discard(self) {
        for copy in self.copies {
            copy.discard().ok();
        }
        for held in &self.held {
            fs::remove_dir(&held.store).ok();
        }
    }
}

/// Returns the folder in which Claude Code keeps worktrees, if `settings` is its folder. Those are checkouts like any
/// other, and are guarded as such.
fn worktrees_in(settings: &Path) -> Option<PathBuf> {
    let folder = settings.join("worktrees");
    (settings.ends_with(".claude") && is_folder(settings) && (is_folder(&folder) || !exists(&folder)))
        .then_some(folder)
}

fn identity_of(path: &Path) -> Option<FileIdentity> {
    path.metadata().ok().map(|facts| (facts.ino(), facts.created().ok()))
}

fn writable_roots(layout: &Layout) -> Vec<PathBuf> {
    let writable = layout.nodes.iter().filter(|(_, node)| **node == LayoutNode::Shown { is_writable: true });
    writable.map(|(path, _)| path.clone()).collect()
}

fn is_forbidden(error: &io::Error) -> bool {
    [io::ErrorKind::PermissionDenied, io::ErrorKind::ReadOnlyFilesystem].contains(&error.kind())
}

/// Fails if `root` is a part of a git folder, which cannot be guarded without the rest. A worktree that is kept inside
/// a git folder does not count as a part of it.
fn refuse_inside_of_git(root: &Path) -> Result<()> {
    for (inner, folder) in root.ancestors().zip(root.ancestors().skip(1)) {
        let is_gits_own = !inner.is_dir() || OWN_FOLDERS.contains(&files::name_of(inner));
        if is_gits_own && is_gits(folder) && !(is_gits(root) && inner.ends_with("modules")) {
            bail!(
                "{} is part of git's folder, and what the command wrote there could run outside; \
                 give it the whole checkout, or all of {}",
                root.display(),
                folder.display()
            );
        }
    }
    Ok(())
}

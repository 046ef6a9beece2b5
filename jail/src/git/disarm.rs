//! Makes the repositories that the command has created safe for git to use outside the jail. Unsafe
//! files are set aside, not deleted.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{
    Git,
    config::{self, Surroundings},
    copy::RepositoryCopy,
    folder::{OWN_FOLDERS, checkout_of_linked, common_of, is_gits, modules_of, named_by},
    index::IndexEntries,
    objects, programs, state,
};
use crate::{
    files::{self, children, exists, is_folder, name_of},
    layout::{Layout, Trace},
    report::{Heading, WorkspaceReport},
};

/// The name prefix of the folder, inside a git folder, that receives the files that are set aside.
const ASIDE: &str = "lockkeeper-set-aside";

/// The folders and repositories that existed before the command ran, and were guarded.
#[derive(Default)]
pub(crate) struct Known {
    /// The folders that the command was given to write to.
    pub roots: Vec<PathBuf>,
    /// The git folders.
    pub folders: BTreeSet<PathBuf>,
    /// The root of each checkout, with its git folder.
    pub checkouts: BTreeMap<PathBuf, PathBuf>,
}

/// Finds what git would run or obey in a new repository, and sets it aside.
pub(crate) struct Disarmer<'a> {
    git: Option<&'a Git>,
    layout: &'a Layout,
    known: &'a Known,
    /// The checkouts and git folders that have been disarmed already.
    seen_checkouts: BTreeSet<PathBuf>,
    seen_folders: BTreeSet<PathBuf>,
}

impl<'a> Disarmer<'a> {
    pub fn new(git: Option<&'a Git>, layout: &'a Layout, known: &'a Known) -> Self {
        Self { git, layout, known, seen_checkouts: BTreeSet::new(), seen_folders: BTreeSet::new() }
    }

    /// Disarms the repository that `root/.git` leads to, and its submodules. Returns false if git must
    /// not be led to `root`.
    pub fn checkout(&mut self, root: &Path, report: &mut WorkspaceReport) -> bool {
        self.checkout_by(&root.join(".git"), root, report)
    }

    /// Does the same as [`Self::checkout`], for a `dot_git` that has yet to be moved to `root`.
    pub fn checkout_by(&mut self, dot_git: &Path, root: &Path, report: &mut WorkspaceReport) -> bool {
        if let Err(error) = dot_git.symlink_metadata() {
            // Any other error counts as unsafe: by relative paths, git reaches files whose full paths are too long.
            return matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        }
        // Git follows no link on the way to a submodule.
        let is_direct = fs::canonicalize(root).is_ok_and(|real| real == root);
        let is_new = !self.known.checkouts.contains_key(root) && self.is_in_roots(root);
        if !is_new || !is_direct || self.seen_checkouts.contains(root) {
            return true;
        }
        if let Err(error) = self.try_checkout(dot_git, root, report) {
            return set_aside_whole(dot_git, &root.join(".git"), &error, report);
        }
        self.seen_checkouts.insert(root.into());
        true
    }

    /// Disarms a git folder that is not called `.git`.
    pub fn folder(&mut self, folder: &Path, report: &mut WorkspaceReport) {
        let disarmed = self.try_folder(folder, folder, report).and_then(|()| match self.git {
            Some(git) if !self.known.folders.contains(folder) => self.check_programs(git, folder, folder),
            _ => Ok(()),
        });
        if let Err(error) = disarmed {
            let head = folder.join("HEAD");
            set_aside_whole(&head, &head, &error, report);
        }
    }

    /// Disarms a new submodule's or worktree's git folder, and moves it from a copy to the path `short`
    /// in `repository`.
    pub(super) fn adopt(
        &mut self,
        folder: &Path,
        repository: &Path,
        short: &Path,
        report: &mut WorkspaceReport,
    ) -> Result<()> {
        let place = repository.join(short);
        let between = place.ancestors().take_while(|path| *path != repository);
        if exists(&place) || between.into_iter().any(|path| path.is_symlink() || is_gits(path)) {
            report.add(Heading::LeftOut, &place, "it was made outside too");
            return Ok(());
        }
        self.try_folder(folder, &place, report)?;
        files::move_new(folder, &place)?;
        // A worktree in the jail's own `/tmp` is gone, and would keep its branch from being checked out.
        if short.starts_with("worktrees")
            && !checkout_of_linked(&place).is_some_and(|root| self.is_in_roots(&root))
        {
            report.add(Heading::LeftOut, &place, "its checkout was only in the sandbox");
            fs::remove_dir_all(&place)?;
        }
        Ok(())
    }

    pub(super) fn checkout_of(&self, folder: &Path) -> Option<PathBuf> {
        self.known.checkouts.iter().find(|(_, known)| *known == folder).map(|(root, _)| root.clone())
    }

    pub(super) fn judging<T>(
        &self,
        folder: &Path,
        checkout: &Path,
        judge: impl FnOnce(&Surroundings) -> T,
    ) -> T {
        // A new repository is a safe remote only once it has been disarmed, and repositories are found
        // in no fixed order.
        let is_safe_remote = |path: &Path| {
            let Ok(Trace { real, links }) = Trace::of(path) else { return false };
            if self.passes_planted_link(&links) {
                return false;
            }
            let path = real.as_path();
            let folders = [path.join(".git"), path.into()];
            let first = folders.iter().find(|folder| exists(folder));
            !self.is_in_roots(path)
                || self.known.checkouts.contains_key(path)
                || first.is_some_and(|folder| {
                    self.known.folders.contains(folder) || self.seen_folders.contains(folder)
                })
        };
        let is_safe_checkout = |root: &Path| {
            self.is_in_roots(root)
                && fs::canonicalize(root).is_ok_and(|real| real == root)
                && !root.ancestors().any(is_gits)
        };
        judge(&Surroundings {
            folder,
            checkout,
            is_safe_remote: &is_safe_remote,
            is_safe_checkout: &is_safe_checkout,
        })
    }

    pub(super) fn is_in_roots(&self, path: &Path) -> bool {
        self.known.roots.iter().any(|root| path.starts_with(root))
    }

    /// Whether the command could have made one of `links`. A link in `/proc` counts too, since it leads to a different
    /// place for each process.
    fn passes_planted_link(&self, links: &[(PathBuf, PathBuf)]) -> bool {
        links.iter().any(|(link, _)| self.is_in_roots(link) || link.starts_with("/proc"))
    }

    fn try_checkout(&mut self, dot_git: &Path, root: &Path, report: &mut WorkspaceReport) -> Result<()> {
        ensure!(!dot_git.is_symlink(), "it is a link");
        let folder = if is_folder(dot_git) {
            self.try_folder(dot_git, &root.join(".git"), report)?;
            dot_git.into()
        } else {
            // Some tools leave an empty `.git`, to stop git from looking further up.
            if dot_git.metadata()?.len() == 0 {
                return Ok(());
            }
            files::part_from_links(dot_git)?;
            let named = named_by(dot_git, root).and_then(|named| Trace::of(&named).ok());
            let Some(Trace { real, links }) = named else { anyhow::bail!("it names no folder") };
            ensure!(!self.passes_planted_link(&links), "it leads through a link");
            if self.layout.is_writable(&real) && !self.is_repositorys(&real) {
                self.try_folder(&real, &real, report)?;
            } else {
                self.check_claim(&real, root)?;
            }
            real
        };
        let Some(git) = self.git.filter(|_| is_gits(&folder)) else { return Ok(()) };
        let entries = IndexEntries::read(git.at(&folder))?;
        ensure!(!entries.is_forged(), "git did not write its index");
        for path in entries.submodules() {
            ensure!(self.checkout(&root.join(path), report), "one of its submodules cannot be checked");
        }
        self.check_programs(git, &folder, root)
    }

    /// Whether `folder` is the git folder of a guarded repository, or of one of its worktrees or submodules.
    fn is_repositorys(&self, folder: &Path) -> bool {
        let mut waiting: Vec<_> =
            self.known.folders.iter().filter(|known| folder.starts_with(known)).cloned().collect();
        while let Some(known) = waiting.pop() {
            if known == folder || folder.parent() == Some(&known.join("worktrees")) {
                return true;
            }
            waiting.extend(modules_of(&known).into_iter().filter(|module| folder.starts_with(module)));
        }
        false
    }

    /// A new checkout may use a folder that the command could not write to only if that folder names the checkout.
    fn check_claim(&self, folder: &Path, root: &Path) -> Result<()> {
        let named = checkout_of_linked(folder).or_else(|| config::checkout_of(self.git?, folder));
        let is_trusted = !self.is_in_roots(folder) || self.is_repositorys(folder);
        ensure!(
            is_trusted && named.as_deref() == Some(root),
            "it names a folder that is not this checkout's"
        );
        Ok(())
    }

    /// Fails if git's settings name a program in this checkout that the command wrote. The user's own relative
    /// `core.hooksPath` means a different folder in each checkout, and in a new checkout the command wrote that folder.
    fn check_programs(&self, git: &Git, folder: &Path, root: &Path) -> Result<()> {
        let common = fs::canonicalize(common_of(folder))?;
        let originals = self
            .known
            .checkouts
            .iter()
            .filter(|(_, known)| fs::canonicalize(common_of(known)).is_ok_and(|known| known == common));
        for (path, _) in programs::named_by_settings(git, Some((folder, root))) {
            let Ok(short) = path.strip_prefix(root) else { continue };
            let plain = files::normalised(&path);
            if !exists(&path) || plain.starts_with(folder) || plain.starts_with(&common) {
                continue;
            }
            let mut written: Vec<_> =
                files::below(&path)?.into_keys().map(|below| short.join(below)).collect();
            written.extend((!is_folder(&path)).then(|| short.into()));
            let is_users = written.iter().all(|short| {
                let file = root.join(short);
                let mut originals = originals.clone().peekable();
                originals.peek().is_some()
                    && (originals.any(|(original, _)| files::is_same(&file, &original.join(short)))
                        || was_committed(git, &common, &file, short))
            });
            ensure!(is_users, "git would run the command's own {}", short.display());
        }
        Ok(())
    }

    fn try_folder(&mut self, folder: &Path, place: &Path, report: &mut WorkspaceReport) -> Result<()> {
        if self.known.folders.contains(folder) || self.seen_folders.contains(place) {
            return Ok(());
        }
        let aside = folder.join(format!("{ASIDE}-{}", files::unique_id()));
        let mut set_aside = |short: &Path, detail: &str| {
            let said = format!("{detail}now in {}", name_of(&aside));
            // The `.txt` extension keeps git from ever taking the files that are set aside for a repository.
            files::move_new(&folder.join(short), &aside.join(short).with_added_extension("txt"))?;
            report.add(Heading::SetAside, &place.join(short), &said);
            Ok::<_, std::io::Error>(())
        };
        // The next run would take a forged copy for the work of a run that was cut short, and let git read it.
        for forged in RepositoryCopy::abandoned_in(folder) {
            forged.keep()?;
        }
        let is_linked = place.parent().is_some_and(|parent| parent.ends_with("worktrees"))
            && place
                .ancestors()
                .nth(2)
                .is_some_and(|common| self.seen_folders.contains(common) || is_gits(common));
        objects::remove_lent_links(folder)?;
        for short in armed_files(folder, is_linked)? {
            set_aside(&short, "")?;
        }
        let progress = state::FOLDERS.iter().flat_map(|name| children(&folder.join(name)));
        for file in children(folder).into_iter().chain(children(&folder.join("info"))).chain(progress) {
            files::part_from_links(&file)?;
        }
        for name in state::FOLDERS {
            for file in children(&folder.join(name)) {
                let bytes = files::read(&file);
                let harmless = bytes.as_ref().and_then(|bytes| state::harmless(name_of(&file), bytes, b""));
                if harmless != bytes {
                    set_aside(file.strip_prefix(folder)?, "")?;
                    harmless.map(|bytes| fs::write(&file, bytes)).transpose()?;
                }
            }
        }
        let checkout = place.parent().filter(|_| place.ends_with(".git")).unwrap_or(place);
        for name in ["config", "config.worktree"] {
            let file = folder.join(name);
            if !file.is_file() {
                continue;
            }
            let Some((git, settings)) = self.git.and_then(|git| Some((git, config::read(git, &file).ok()?)))
            else {
                set_aside(name.as_ref(), "git cannot read it; ")?;
                continue;
            };
            let (kept, dropped) = self.judging(place, checkout, |around| config::sift(settings, around));
            if !dropped.is_empty() {
                set_aside(name.as_ref(), &format!("{}; ", dropped.join(", ")))?;
                kept.iter().try_for_each(|(key, values)| config::set(git, &file, key, values))?;
            }
        }
        // During a push, git resolves a relative `core.hooksPath` against the git folder.
        let named = self.git.map(|git| programs::named_by_settings(git, Some((folder, folder))));
        for (path, _) in named.unwrap_or_default() {
            let path = files::normalised(&path);
            let Some(top) = path.ancestors().find(|above| above.parent() == Some(folder)) else { continue };
            if path.exists() && is_folder(top) && !OWN_FOLDERS.contains(&name_of(top)) {
                set_aside(top.strip_prefix(folder)?, "")?;
            }
        }
        objects::make_independent(folder, &self.known.folders)?;
        self.seen_folders.insert(place.into());
        let linked = children(&folder.join("worktrees")).into_iter().filter(|linked| is_folder(linked));
        for inner in modules_of(folder).into_iter().chain(linked) {
            self.try_folder(&inner, &place.join(inner.strip_prefix(folder)?), report)?;
        }
        Ok(())
    }
}

/// Lists the unsafe files in a git folder: hooks, old-style remotes, a `commondir` with an unexpected target, and
/// links, through which git would write elsewhere.
fn armed_files(folder: &Path, is_linked: bool) -> Result<Vec<PathBuf>> {
    let mut armed = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let short = PathBuf::from(path.file_name().unwrap_or_default());
        // A file system may ignore case.
        let name = name_of(&path).to_ascii_lowercase();
        let facts = path.symlink_metadata()?;
        let leads_astray =
            name == "commondir" && !(is_linked && files::read(&path).is_some_and(|line| line == b"../..\n"));
        if !facts.is_file() && !facts.is_dir() || leads_astray {
            armed.push(short);
        } else if facts.is_dir() && OWN_FOLDERS.contains(&name.as_str()) {
            let holds_programs = ["hooks", "remotes", "branches"].contains(&name.as_str());
            let is_sample =
                |path: &Path| name == "hooks" && path.extension().is_some_and(|ending| ending == "sample");
            let found = files::below(&path)?.into_iter();
            let found = found.filter(|(path, facts)| !facts.is_file() || holds_programs && !is_sample(path));
            armed.extend(found.map(|(path, _)| short.join(path)));
        }
    }
    Ok(armed)
}

/// Whether the history of `repository` has `file`'s contents at the path `short`. The command's refs have not been
/// carried out yet, so its commits do not count.
fn was_committed(git: &Git, repository: &Path, file: &Path, short: &Path) -> bool {
    let Some(object) = git.object_of(repository, file) else { return false };
    let flags = ["rev-list", "--objects", "--full-history", "--branches", "--tags", "--remotes", "--"];
    let listed = git.at(repository).args(flags).args([short]).run().unwrap_or_default();
    files::lines(&listed).any(|line| line.starts_with(&object))
}

/// Renames a `.git` or a `HEAD`, without which git does not take a folder for a repository. Returns
/// false if the rename fails.
fn set_aside_whole(path: &Path, place: &Path, why: &anyhow::Error, report: &mut WorkspaceReport) -> bool {
    let aside = path.with_added_extension(format!("set-aside-{}", files::unique_id()));
    let moved = fs::rename(path, &aside).and_then(|()| {
        let head = aside.join("HEAD");
        if is_folder(&aside) && exists(&head) {
            fs::rename(&head, aside.join("HEAD.set-aside"))
        } else {
            Ok(())
        }
    });
    match &moved {
        Ok(()) => report.add(Heading::SetAside, place, &format!("{why:#}; now {}", name_of(&aside))),
        Err(error) => {
            report.add(Heading::Failed, place, &format!("{why:#}, and it cannot be moved: {error}"))
        }
    }
    moved.is_ok()
}

//! Carries the command's work out of a copy and into the real repository, once nothing runs in the jail any more.
//!
//! There are two steps. `unload` moves what git does not act on by itself, such as objects. `publish` applies the
//! settings, the refs and the index. `publish` runs after the guard has disarmed the new repositories, since a remote
//! or an index can lead git to them.

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{
    Git, GitCommand, config,
    copy::{MAIN_NOT_GIVEN, NOT_GIVEN, RepositoryCopy},
    disarm::Disarmer,
    folder::{OWN_FOLDERS, checkout_of_linked, is_gits, modules_of},
    index::{self, IndexEntries},
    objects, records, refs, state,
};
use crate::{
    files::{self, children, exists, is_folder, name_of, path_of},
    report::{Heading, WorkspaceReport},
};

/// Git obeys these files when it reads the copy, so they are first restored from the base.
const OBEYED: [&str; 3] = ["commondir", "config", "config.worktree"];
/// Changes to these files reach the repository as ref updates.
const REFS: [&str; 4] = ["HEAD", "packed-refs", "refs", "reftable"];
/// The most staged files that are compared with what is on disk. Each takes a run of git.
const MOST_COMPARED: usize = 20;
/// Caches and scraps, which git makes again when it needs them.
const SCRAPS: [&str; 12] = [
    "BRANCH_DESCRIPTION",
    "EDIT_DESCRIPTION",
    "MERGE_RR",
    "NOTES_EDITMSG",
    "TAG_EDITMSG",
    "gc.log",
    "gc.pid",
    "index",
    "info/refs",
    "lfs",
    "logs",
    "objects",
];

/// A copy whose objects have been carried out.
pub(crate) struct Unloaded {
    copy: RepositoryCopy,
    changed: BTreeSet<PathBuf>,
}

/// One worktree's part of the git folder, in three versions: as the run found it (`base`), as the command left it
/// (`inside`), and as it is outside the jail (`real`).
pub(super) struct Worktree<'a> {
    pub git: &'a Git,
    pub copy: &'a RepositoryCopy,
    base: PathBuf,
    pub inside: PathBuf,
    pub real: PathBuf,
    /// The files that the command changed, by path relative to those three folders.
    pub changed: BTreeSet<PathBuf>,
}

/// Moves the copy's objects, and the git folders of new submodules and worktrees, to the real repository. Returns
/// `None` if the copy cannot be published, and adds the reason to `report`.
pub(crate) fn unload(
    copy: RepositoryCopy,
    git: &Git,
    disarmer: &mut Disarmer,
    report: &mut WorkspaceReport,
) -> Option<Unloaded> {
    // Without these files the copy is another repository, and all of the user's refs would look deleted.
    if !["HEAD", objects::ALTERNATES].iter().all(|name| exists(&copy.inside().join(name))) {
        leave_out_whole(copy, disarmer, report);
        return None;
    }
    match try_unload(&copy, git, disarmer, report) {
        Ok(changed) => Some(Unloaded { copy, changed }),
        Err(error) => {
            leave_for_next_run(&copy, &error, report);
            None
        }
    }
}

impl Unloaded {
    /// Applies the command's settings, refs and index to the real repository, and then removes or keeps the copy.
    /// `guarded` lists the paths in checkouts that the command could not write to.
    pub fn publish(
        self,
        git: &Git,
        disarmer: &mut Disarmer,
        guarded: &BTreeSet<PathBuf>,
        report: &mut WorkspaceReport,
    ) {
        let Self { copy, changed } = self;
        let worktrees = worktrees(git, &copy, &changed);
        let published =
            worktrees.iter().try_for_each(|worktree| worktree.carry_settings(disarmer, report)).and_then(
                |()| worktrees.iter().try_for_each(|worktree| worktree.publish(disarmer, guarded, report)),
            );
        if let Err(error) = published {
            return leave_for_next_run(&copy, &error, report);
        }
        // A folder that git does not own may be a worktree that was made in a bare repository, with work in it.
        let is_strange = |path: &PathBuf| {
            path.parent() != Some("".as_ref()) && !OWN_FOLDERS.iter().any(|own| path.starts_with(own))
        };
        let real = copy.real.clone();
        let has_more = changed.iter().any(is_strange) || !modules_of(&copy.inside()).is_empty();
        match if has_more { copy.keep().map(Some) } else { copy.discard().map(|()| None) } {
            Ok(Some(kept)) => report.add(Heading::Kept, &kept.join("inside"), "what was not carried out"),
            Ok(None) => {}
            Err(error) => report.add(Heading::Failed, &real, &format!("its copy cannot be removed: {error}")),
        }
    }
}

/// Leaves the real repository unchanged. Whatever the command made in its place is disarmed and kept for the user.
fn leave_out_whole(copy: RepositoryCopy, disarmer: &mut Disarmer, report: &mut WorkspaceReport) {
    let real = copy.real.clone();
    if files::below(&copy.inside()).is_ok_and(|left| left.is_empty()) {
        report.add(Heading::LeftOut, &real, "the command removed it");
        copy.discard().ok();
        return;
    }
    report.add(Heading::Failed, &real, "the command removed or replaced it, and yours stays as it was");
    if let Ok(kept) = copy.keep() {
        disarmer.folder(&kept.join("inside"), report);
        report.add(Heading::Kept, &kept.join("inside"), "the command's repository");
    }
}

fn leave_for_next_run(copy: &RepositoryCopy, error: &anyhow::Error, report: &mut WorkspaceReport) {
    report.add(Heading::Failed, &copy.real, &format!("{error:#}"));
    report.add(Heading::Kept, &copy.store, "each run here tries again to carry it out, until you remove it");
}

fn try_unload(
    copy: &RepositoryCopy,
    git: &Git,
    disarmer: &mut Disarmer,
    report: &mut WorkspaceReport,
) -> Result<BTreeSet<PathBuf>> {
    let base = copy.base();
    let inside = copy.inside();
    objects::carry(copy, git)?;
    let is_new = |linked: &PathBuf| {
        is_folder(linked) && is_gits(linked) && !exists(&base.join("worktrees").join(name_of(linked)))
    };
    for folder in
        modules_of(&inside).into_iter().chain(children(&inside.join("worktrees")).into_iter().filter(is_new))
    {
        disarmer.adopt(&folder, &copy.real, folder.strip_prefix(&inside)?, report)?;
    }

    let mut changed = files::differences(&base, &inside)?;
    // Git is about to read the copy. A link could lead git anywhere, and a pipe would hang it.
    for (path, facts) in files::below(&inside)? {
        if facts.is_file() {
            fs::set_permissions(inside.join(&path), Permissions::from_mode(0o600))?;
            continue;
        }
        fs::remove_file(inside.join(&path))?;
        if changed.remove(&path) {
            report.add(Heading::LeftOut, &copy.real.join(&path), "it is no plain file");
        }
        if base.join(&path).is_file() {
            files::copy(&base.join(&path), &inside.join(&path))?;
        }
    }
    Ok(changed)
}

/// Returns the worktrees that the command was given and has changed: the main worktree first, then the linked ones.
fn worktrees<'a>(git: &'a Git, copy: &'a RepositoryCopy, changed: &BTreeSet<PathBuf>) -> Vec<Worktree<'a>> {
    let linked = children(&copy.base().join("worktrees"));
    let linked: Vec<_> =
        linked.iter().filter_map(|path| Some(Path::new("worktrees").join(path.file_name()?))).collect();
    let worktree_at = |part: Option<&PathBuf>| {
        let within = |folder: PathBuf| part.map(|part| folder.join(part)).unwrap_or(folder);
        let is_own = |path: &&PathBuf| linked.iter().find(|linked| path.starts_with(linked)) == part;
        let short =
            |path: &PathBuf| part.and_then(|part| path.strip_prefix(part).ok()).unwrap_or(path).into();
        Worktree {
            git,
            copy,
            base: within(copy.base()),
            inside: within(copy.inside()),
            real: within(copy.real.clone()),
            changed: changed.iter().filter(is_own).map(short).collect(),
        }
    };
    let all = [None].into_iter().chain(linked.iter().map(Some)).map(worktree_at);
    all.filter(|worktree| !worktree.changed.is_empty() && !exists(&worktree.base.join(NOT_GIVEN))).collect()
}

impl Worktree<'_> {
    pub fn is_linked(&self) -> bool {
        self.real != self.copy.real
    }

    /// Whether the command was given this worktree itself, and not only the refs and settings that all worktrees share.
    pub fn is_given(&self) -> bool {
        self.is_linked() || !exists(&self.copy.store.join(MAIN_NOT_GIVEN))
    }

    pub fn at_real(&self) -> GitCommand {
        self.git.at(&self.real)
    }

    pub fn at_base(&self) -> GitCommand {
        self.git.at(&self.base).env("GIT_OBJECT_DIRECTORY", &self.copy.real.join("objects"))
    }

    pub fn at_inside(&self) -> GitCommand {
        self.git.at(&self.inside).env("GIT_OBJECT_DIRECTORY", &self.copy.real.join("objects"))
    }

    /// Returns a file's bytes in `base`, `inside` and `real`, in that order.
    pub fn versions(&self, path: &Path) -> [Option<Vec<u8>>; 3] {
        [&self.base, &self.inside, &self.real].map(|folder| files::read(&folder.join(path)))
    }

    fn checkout(&self, disarmer: &Disarmer) -> Option<PathBuf> {
        if self.is_linked() {
            return checkout_of_linked(&self.real);
        }
        let parent = self.real.parent().filter(|_| self.real.ends_with(".git")).map(PathBuf::from);
        config::checkout_of(self.git, &self.real).or(parent).or_else(|| disarmer.checkout_of(&self.real))
    }

    fn is_removed(&self) -> bool {
        !exists(&self.inside.join("HEAD")) || !exists(&self.real.join("HEAD"))
    }

    fn carry_settings(&self, disarmer: &Disarmer, report: &mut WorkspaceReport) -> Result<()> {
        for name in OBEYED {
            let [base, inside, real] = [&self.base, &self.inside, &self.real].map(|folder| folder.join(name));
            if !self.changed.iter().any(|path| path.starts_with(name)) || self.is_removed() {
                continue;
            }
            if name == "commondir" || !inside.is_file() || name == "config" && self.is_linked() {
                report.add(Heading::LeftOut, &real, "");
            } else {
                let checkout = self.checkout(disarmer).unwrap_or_else(|| self.real.clone());
                disarmer.judging(&self.real, &checkout, |around| {
                    config::carry(self.git, [&base, &inside, &real], around, report)
                })?;
            }
            if is_folder(&inside) {
                fs::remove_dir_all(&inside)?;
            } else if exists(&inside) {
                fs::remove_file(&inside)?;
            }
            if exists(&base) {
                files::copy(&base, &inside)?;
            }
        }
        Ok(())
    }

    fn publish(
        &self,
        disarmer: &mut Disarmer,
        guarded: &BTreeSet<PathBuf>,
        report: &mut WorkspaceReport,
    ) -> Result<()> {
        if self.is_removed() {
            report.add(Heading::LeftOut, &self.real, "the worktree was removed");
            return Ok(());
        }
        let checkout = self.checkout(disarmer);
        let is_among = |path: &Path, names: &[&str]| names.iter().any(|name| path.starts_with(name));
        let mut has_head = true;
        let mut written = Vec::new();
        let guarded: Vec<_> =
            guarded.iter().filter_map(|path| path.strip_prefix(checkout.as_ref()?).ok()).collect();
        if self.changed.iter().any(|path| is_among(path, &REFS) || path.starts_with("logs")) {
            let carried = refs::carry(self, report)?;
            has_head = carried.has_head;
            written = self.committed(&carried.range, &guarded);
        }
        if self.changed.contains(Path::new("index")) && !self.is_given() {
            report.add(Heading::LeftOut, &self.real.join("index"), "it is another checkout's");
        } else if self.changed.contains(Path::new("index")) {
            written.extend(self.carry_index(checkout.as_deref(), &guarded, disarmer, report)?);
        }
        for path in written {
            let path = checkout.clone().unwrap_or_default().join(path);
            report.add(Heading::ToRead, &path, "a commit or the index has another version");
        }
        for path in &self.changed {
            let is_scrap = is_among(path, &SCRAPS)
                || name_of(path).starts_with("sharedindex.")
                || path.extension().is_some_and(|ending| ending == "lock");
            if !is_scrap && !is_among(path, &REFS) && !is_among(path, &OBEYED) {
                state::carry(self, path, has_head && self.is_given(), report)?;
            }
        }
        Ok(())
    }

    /// Carries out the command's changes to the index. Returns the guarded files whose entries have changed.
    fn carry_index(
        &self,
        checkout: Option<&Path>,
        guarded: &[&Path],
        disarmer: &mut Disarmer,
        report: &mut WorkspaceReport,
    ) -> Result<Vec<PathBuf>> {
        let base = IndexEntries::read(self.at_base())?;
        let inside = IndexEntries::read(self.at_inside()).ok().filter(|inside| !inside.is_forged());
        let Some(inside) = inside.filter(|_| self.inside.join("index").is_file()) else {
            report.add(
                Heading::LeftOut,
                &self.real.join("index"),
                "git did not write it; `git reset` makes a new one",
            );
            return Ok(Vec::new());
        };
        let inside = index::hold_back(self, &base, inside, checkout.unwrap_or(&self.real), guarded, report)?;
        let changes = base.changes(&inside);
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        for path in inside.submodules().filter(|path| changes.contains(path.as_os_str().as_bytes())) {
            ensure!(checkout.is_some(), "{} is a new submodule, and its checkout is unknown", path.display());
            let is_safe = disarmer.checkout(&checkout.unwrap_or(&self.real).join(path), report);
            ensure!(is_safe, "the index has a new submodule that cannot be checked");
        }
        // A failed check is ignored, since an index may name an object that never existed, with or without a jail.
        objects::check(self, &inside.objects_at(&changes)).ok();
        index::carry(self, &base, &inside, report)?;
        if let Some(root) = checkout {
            let unwritable = changes.iter().filter(|path| !disarmer.is_in_roots(&root.join(path_of(path))));
            if unwritable.take(MOST_COMPARED).any(|path| index::differs(self, &inside, root, path)) {
                let detail = "git could not write the files outside the working directory, so they look edited; start at this folder next time";
                report.add(Heading::LeftOut, root, detail);
            }
        }
        let staged = changes.into_iter().map(path_of);
        Ok(staged
            .filter(|path| guarded.iter().any(|guarded| path.starts_with(guarded)))
            .map(Into::into)
            .collect())
    }

    /// Returns the guarded files that the commits in `range` change.
    fn committed(&self, range: &str, guarded: &[&Path]) -> Vec<PathBuf> {
        if range.is_empty() || guarded.is_empty() {
            return Vec::new();
        }
        let flags = [
            "--no-show-signature",
            "--no-ext-diff",
            "--no-renames",
            "--full-history",
            "--root",
            "-c",
            "--format=",
            "--name-only",
        ];
        let call = self
            .at_real()
            .args(["log", "--ignore-missing", "--stdin", "-z"])
            .args(flags)
            .args(["--"])
            .args(guarded);
        let listed = call.run_with(range.as_bytes()).unwrap_or_default();
        records(&listed).map(|path| path_of(path).into()).collect()
    }
}

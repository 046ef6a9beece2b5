//! Reads a git index, and carries the command's changes to the index out to the real repository.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{
    Git, GitCommand,
    carry::Worktree,
    folder::{is_gits, named_by},
    records, split_once,
};
use crate::{
    files::{self, Lock, children, name_of, path_of},
    report::{Heading, WorkspaceReport},
};

/// The `TAG MODE OBJECT STAGE` entries of each path in an index. A path has one entry, or up to three in a conflict.
#[derive(PartialEq)]
pub(super) struct IndexEntries(BTreeMap<Vec<u8>, Vec<Vec<u8>>>);

/// Returns the index's submodule paths. `git status` runs git again in each of them, if it finds a repository there.
pub(crate) fn submodules(git: &Git, folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = list(git.at(folder))?;
    let entries =
        records(&listed).filter(|record| is_submodule(record)).filter_map(|record| split_once(record, b'\t'));
    Ok(entries.filter(|(_, path)| is_in_checkout(path)).map(|(_, path)| path_of(path).into()).collect())
}

/// Returns the files in the checkout `root` that the index of `folder` does not list, ignored or not, and those of its submodules. A folder with no
/// tracked file stands for all that is in it.
pub(crate) fn untracked(git: &Git, folder: &Path, root: &Path) -> Result<Vec<PathBuf>> {
    let call = git.at(folder).env("GIT_WORK_TREE", root).args([Path::new("-C"), root]);
    let listed = call.args(["ls-files", "--others", "--killed", "--directory", "-z"]).run()?;
    let mut paths: Vec<PathBuf> =
        records(&listed).map(|path| root.join(path_of(path)).components().collect()).collect();
    for inner in submodules(git, folder)?
        .into_iter()
        .map(|path| root.join(path))
        .filter(|inner| files::is_folder(inner))
    {
        let dot_git = inner.join(".git");
        match untracked_in_submodule(git, &named_by(&dot_git, &inner).unwrap_or(dot_git), &inner) {
            Some(more) => paths.extend(more),
            None => paths.extend(children(&inner)),
        }
    }
    Ok(paths)
}

fn untracked_in_submodule(git: &Git, folder: &Path, root: &Path) -> Option<Vec<PathBuf>> {
    let is_direct = std::fs::canonicalize(root).is_ok_and(|real| real == root);
    (is_direct && is_gits(folder)).then(|| untracked(git, folder, root).ok())?
}

impl IndexEntries {
    pub fn read(call: GitCommand) -> Result<Self> {
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        for (facts, path) in records(&list(call)?).filter_map(|record| split_once(record, b'\t')) {
            entries.entry(path.to_vec()).or_default().push(facts.to_vec());
        }
        Ok(Self(entries))
    }

    /// Whether the index has a path that git would not have added. Git checks a path only when the path enters the
    /// index, so a forged path is checked out as it is, even into `.git/hooks`.
    pub fn is_forged(&self) -> bool {
        !self.0.keys().all(|path| is_in_checkout(path))
    }

    pub fn submodules(&self) -> impl Iterator<Item = &Path> {
        let listed = self.0.iter().filter(|(_, stages)| stages.iter().any(|facts| is_submodule(facts)));
        listed.map(|(path, _)| path_of(path))
    }

    /// Returns the object ids of the files at `paths`, one per line.
    pub fn objects_at(&self, paths: &BTreeSet<&[u8]>) -> Vec<u8> {
        let staged = paths.iter().filter_map(|path| self.0.get(*path)).flatten();
        let objects = staged.filter(|facts| !is_submodule(facts)).filter_map(|facts| object_in(facts));
        objects.flat_map(|object| [object, b"\n"].concat()).collect()
    }

    /// Returns the paths at which the two indexes differ.
    pub fn changes<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a [u8]> {
        let paths = self.0.keys().chain(other.0.keys());
        paths.filter(|path| self.0.get(*path) != other.0.get(*path)).map(Vec::as_slice).collect()
    }
}

/// Restores the base's entry for each guarded file of which the command has staged its own version. Returns the
/// resulting entries of `inside`.
///
/// The command can stage a version without writing the file, and `git checkout .` outside would then write it. A
/// version that the checkout or `HEAD` already has stays staged, or the user's next commit would undo that change.
pub(super) fn hold_back(
    worktree: &Worktree,
    base: &IndexEntries,
    inside: IndexEntries,
    checkout: &Path,
    guarded: &[&Path],
    report: &mut WorkspaceReport,
) -> Result<IndexEntries> {
    let mut script = Vec::new();
    for path in base.changes(&inside) {
        let short = path_of(path);
        let Some(stages) = inside.0.get(path) else { continue };
        // A link that is staged in place of a folder decides what the paths below it lead to.
        let is_above =
            |guarded: &Path| guarded.starts_with(short) && !stages.iter().all(|facts| is_submodule(facts));
        if !guarded.iter().any(|guarded| short.starts_with(guarded) || is_above(guarded)) {
            continue;
        }
        let known = [committed_version(worktree, short), present_version(worktree, &checkout.join(short))];
        let is_known = |facts: &Vec<u8>| {
            known
                .iter()
                .flatten()
                .any(|version| facts.get(2..).is_some_and(|facts| facts.starts_with(version)))
        };
        let Some(object) = stages.iter().find(|facts| !is_known(facts)).and_then(|facts| object_in(facts))
        else {
            continue;
        };
        script.extend([b"0 ", object, b"\t", path, b"\0"].concat());
        for (_, facts) in base.0.get(path).into_iter().flatten().filter_map(|facts| split_once(facts, b' ')) {
            script.extend([facts, b"\t", path, b"\0"].concat());
        }
        report.add(Heading::LeftOut, &checkout.join(short), "the version that the command staged");
    }
    if script.is_empty() {
        return Ok(inside);
    }
    worktree.at_inside().args(["update-index", "-z", "--index-info"]).run_with(&script)?;
    IndexEntries::read(worktree.at_inside())
}

/// Whether the file at `path` in the checkout `root` is not as `entries` has it.
pub(super) fn differs(worktree: &Worktree, entries: &IndexEntries, root: &Path, path: &[u8]) -> bool {
    let staged = entries.0.get(path).and_then(|stages| stages.first()?.get(2..));
    match (staged, present_version(worktree, &root.join(path_of(path)))) {
        (Some(staged), Some(present)) => !staged.starts_with(&present),
        (staged, present) => staged.is_some() != present.is_some(),
    }
}

/// The `MODE OBJECT` that the command's `HEAD` has at `short`.
fn committed_version(worktree: &Worktree, short: &Path) -> Option<Vec<u8>> {
    let listed =
        worktree.at_inside().args(["ls-tree", "--full-tree", "-z", "HEAD", "--"]).args([short]).run().ok()?;
    let (facts, _) = split_once(&listed, b'\t')?;
    Some([split_once(facts, b' ')?.0, b" ", object_in(facts)?].concat())
}

/// The `MODE OBJECT` of a regular file as it is on disk.
fn present_version(worktree: &Worktree, file: &Path) -> Option<Vec<u8>> {
    let mode = if file.metadata().ok()?.mode() & 0o100 == 0 { b"100644 " } else { b"100755 " };
    Some([mode.as_slice(), &worktree.git.object_of(&worktree.real, file)?].concat())
}

/// Applies the command's changes to the real index. If the user has staged nothing meanwhile, the whole file is copied,
/// since that keeps git's record of which files are unchanged.
pub(super) fn carry(
    worktree: &Worktree,
    base: &IndexEntries,
    inside: &IndexEntries,
    report: &mut WorkspaceReport,
) -> Result<()> {
    let target = worktree.real.join("index");
    let mut lock = Lock::take(&target)?;
    let now = IndexEntries::read(worktree.at_real())?;
    if now == *base {
        for shared in
            children(&worktree.inside).iter().filter(|path| name_of(path).starts_with("sharedindex."))
        {
            let place = worktree.real.join(name_of(shared));
            if !files::exists(&place) {
                files::copy(shared, &place)?;
            }
        }
        let mut source = File::open(worktree.inside.join("index"))?;
        io::copy(&mut source, &mut lock.file)?;
        lock.file.set_modified(source.metadata()?.modified()?)?;
        // The shared half of a split index that git finds outside may differ from the half that was checked inside.
        let staged = IndexEntries::read(
            worktree.at_real().env("GIT_INDEX_FILE", &target.with_added_extension("lock")),
        );
        if staged.is_ok_and(|staged| staged == *inside) {
            return Ok(lock.commit()?);
        }
    }
    drop(lock);

    let mut removals = Vec::new();
    let mut additions = Vec::new();
    let mut sparse = Vec::new();
    for path in base.changes(inside).into_iter().filter(|path| now.0.get(*path) != inside.0.get(*path)) {
        if now.0.get(path) != base.0.get(path) {
            let detail = format!("{}, which was staged outside too", path_of(path).display());
            report.add(Heading::LeftOut, &target, &detail);
            continue;
        }
        let staged = now.0.get(path).and_then(|stages| stages.first());
        if let Some(object) = staged.and_then(|facts| object_in(facts)) {
            removals.extend([b"0 ", object, b"\t", path, b"\0"].concat());
        }
        for (tag, facts) in
            inside.0.get(path).into_iter().flatten().filter_map(|facts| split_once(facts, b' '))
        {
            additions.extend([facts, b"\t", path, b"\0"].concat());
            if tag == b"S" {
                sparse.extend([path, b"\0"].concat());
            }
        }
    }
    worktree
        .at_real()
        .args(["update-index", "-z", "--index-info"])
        .run_with(&[removals, additions].concat())?;
    if !sparse.is_empty() {
        worktree.at_real().args(["update-index", "--skip-worktree", "-z", "--stdin"]).run_with(&sparse)?;
    }
    Ok(())
}

fn list(call: GitCommand) -> Result<Vec<u8>> {
    call.args(["-c", "sparse.expectFilesOutsideOfPatterns=true", "ls-files", "--stage", "-t", "-z"]).run()
}

fn object_in(facts: &[u8]) -> Option<&[u8]> {
    facts.split(|byte| *byte == b' ').nth(2)
}

/// Git looks only at a mode's type, so `160644` is a submodule too.
fn is_submodule(facts: &[u8]) -> bool {
    facts.get(2..4) == Some(b"16")
}

fn is_in_checkout(path: &[u8]) -> bool {
    let is_plain = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.eq_ignore_ascii_case(b".git");
    path.split(|byte| *byte == b'/').all(is_plain)
}

//! Shows what git needs when the working directory is a subfolder of a checkout, a linked worktree or a submodule.
//!
//! That is the repository, and the tracked files outside the working directory, which git would otherwise take for
//! deleted. Untracked files stay hidden, since a file such as `.env` is where a project keeps its keys.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::process::geteuid;

use crate::{
    JailSpec,
    files::{children, exists, is_folder},
    git::{
        Git, config,
        folder::{checkout_of_linked, common_of, is_gits, named_by},
        index,
    },
    layout::{Layout, LayoutNode, Trace},
};

pub(crate) struct Checkout {
    pub root: PathBuf,
    /// The checkout's git folder.
    pub folder: PathBuf,
    /// The repository, if it is shown only because of this checkout.
    pub added_repository: Option<PathBuf>,
    /// The untracked files and folders that are hidden.
    pub hidden: Vec<PathBuf>,
}

impl Checkout {
    /// Returns `None` if the working directory is in no checkout that is the caller's own. A checkout that holds the
    /// caller's `home` is never shown, nor one whose repository is `hidden`.
    pub fn show(
        layout: &mut Layout,
        spec: &JailSpec,
        home: Option<&Path>,
        hidden: &[PathBuf],
    ) -> Result<Option<Self>> {
        let here = fs::canonicalize(&spec.working_dir)?;
        let Some(root) = here.ancestors().find(|folder| exists(&folder.join(".git"))) else {
            return Ok(None);
        };
        let dot_git = root.join(".git");
        let mut checkout =
            Self { root: root.into(), folder: dot_git.clone(), added_repository: None, hidden: Vec::new() };
        if is_folder(&dot_git) && layout.is_writable(root) {
            return Ok(Some(checkout));
        }
        let is_too_wide = |folder: &Path| {
            Layout::is_the_systems(folder) || home.is_some_and(|home| home.starts_with(folder))
        };
        if is_too_wide(root) || here.starts_with(&dot_git) {
            return Ok(None);
        }
        let Some(git) = Git::find(spec, layout) else { return Ok(None) };
        let Some((trace, repository)) = repository_of(root, &git, layout) else { return Ok(None) };
        if is_too_wide(&repository) || hidden.iter().any(|hidden| repository.starts_with(hidden)) {
            return Ok(None);
        }
        checkout.folder = trace.real.clone();

        if !layout.is_shown(root) {
            let untracked = index::untracked(&git, &trace.real, root).with_context(|| {
                format!("cannot list the checkout {}; to run without it, add --hide-checkout", root.display())
            })?;
            checkout.hidden = show_all_but(untracked, root, &here, layout);
        }
        layout.lead_to(&trace);
        let is_named = spec
            .mounts
            .iter()
            .any(|mount| fs::canonicalize(&mount.path).is_ok_and(|real| real == repository));
        if !layout.is_writable(&repository) && !is_named {
            layout.nodes.insert(repository.clone(), LayoutNode::Shown { is_writable: true });
            checkout.added_repository = Some(repository);
        }
        Ok(Some(checkout))
    }
}

/// Shows `root` read-only without the `untracked` paths, and returns those that it has hidden.
///
/// The folders above `here` are rebuilt from their tracked entries, so that a file which is saved there later does not
/// appear either. Doing so for every folder would take a mount for each file.
fn show_all_but(untracked: Vec<PathBuf>, root: &Path, here: &Path, layout: &mut Layout) -> Vec<PathBuf> {
    // A path that is shown already was asked for by name.
    let untracked: BTreeSet<_> = untracked.into_iter().filter(|path| !layout.is_shown(path)).collect();
    let is_tracked = |path: &Path| !path.ancestors().any(|above| untracked.contains(above));
    let above = here
        .ancestors()
        .filter(|folder| folder.starts_with(root) && !layout.is_shown(folder) && is_tracked(folder));
    for folder in Vec::from_iter(above) {
        for entry in
            children(folder).into_iter().filter(|entry| is_tracked(entry) && !here.starts_with(entry))
        {
            let node =
                fs::read_link(&entry).map_or(LayoutNode::Shown { is_writable: false }, LayoutNode::Link);
            layout.nodes.entry(entry).or_insert(node);
        }
    }
    layout.nodes.insert(root.into(), LayoutNode::Empty { is_writable: false });
    // A link reveals nothing but its target's name.
    untracked.iter().filter(|path| !path.is_symlink()).for_each(|path| layout.hide(path));
    untracked.into_iter().filter(|path| !here.starts_with(path)).collect()
}

/// Returns the way to the checkout's git folder, and the repository that has its objects and refs.
///
/// A command could have written a `.git` file, to be shown another repository by the next run. So such a file counts
/// only if the folder that it names also names the checkout.
fn repository_of(root: &Path, git: &Git, layout: &Layout) -> Option<(Trace, PathBuf)> {
    let dot_git = root.join(".git");
    let trace = Trace::of(&named_by(&dot_git, root).unwrap_or_else(|| dot_git.clone())).ok()?;
    let folder = &trace.real;
    let repository = fs::canonicalize(common_of(folder)).ok()?;
    let is_this_checkouts = if repository != *folder {
        folder.parent() == Some(&repository.join("worktrees"))
            && checkout_of_linked(folder).as_deref() == Some(root)
    } else {
        *folder == dot_git || config::checkout_of(git, folder).as_deref() == Some(root)
    };
    let is_callers = repository.metadata().ok()?.uid() == geteuid().as_raw();
    let may_be_planted = trace.links.iter().any(|(link, _)| layout.is_writable(link));
    (is_this_checkouts && is_callers && is_gits(&repository) && !may_be_planted)
        .then_some((trace, repository))
}

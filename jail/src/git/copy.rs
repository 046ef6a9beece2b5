//! Makes the copy of the git folder that the command works in.
//!
//! The copy is stored inside the git folder, so that objects can leave it by a rename and so that it outlasts a crash:
//!
//! ```text
//! .git/lockkeeper-run-ID/base/      as the run found it
//! .git/lockkeeper-run-ID/spares/    hard links to the objects that it had
//! .git/lockkeeper-run-ID/inside/    what the command sees at .git
//! ```

use std::{
    fs::{self, File},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    folder::{OWN_FOLDERS, checkout_of_linked},
    objects,
};
use crate::{
    files::{self, children, exists, is_folder, name_of},
    layout::{Layout, LayoutNode},
};

const OURS: &str = "lockkeeper-";
const IN_USE: &str = "lockkeeper-run-";
/// The file that marks, in the base, a worktree that the command was not given. `git gc` must be able to write to that
/// worktree's folder, but no change to the folder is carried out.
pub(super) const NOT_GIVEN: &str = "lockkeeper-not-given";
/// The file that marks, beside the base, a copy that the command was given only for a linked worktree. No change to
/// the main checkout's `HEAD`, index or state is then carried out.
pub(super) const MAIN_NOT_GIVEN: &str = "main-not-given";
/// Loose refs are copied before `packed-refs`, so a ref that is being packed is found in one of the two.
const COPIED: [&str; 8] =
    ["refs", "reftable", "logs", "info", "hooks", "rebase-apply", "rebase-merge", "sequencer"];

/// A locked copy of a git folder. Holding a `RepositoryCopy` keeps other runs from treating the copy as abandoned.
pub(crate) struct RepositoryCopy {
    /// The real git folder.
    pub real: PathBuf,
    pub(super) id: String,
    pub(super) store: PathBuf,
    _lock: File,
}

impl RepositoryCopy {
    /// Makes the copy, and changes `layout` so that the command sees the copy in place of `real`.
    pub fn make(real: &Path, layout: &mut Layout) -> io::Result<Self> {
        let parts = ["HEAD", "config", "index", "logs", "objects", "packed-refs", "refs", "reftable"];
        if let Some(link) = parts.iter().find(|part| real.join(part).is_symlink()) {
            return Err(io::Error::other(format!("its {link} is a link")));
        }
        let id = files::unique_id();
        // The copy gets its final name only when it is complete. In half a copy, the missing files would look like the
        // command's deletions.
        let draft = real.join(format!("{OURS}new-{id}"));
        let store = real.join(format!("{IN_USE}{id}"));
        fs::create_dir(&draft)?;
        let filled = File::open(&draft).and_then(|lock| {
            lock.lock()?;
            fill(real, &draft, layout)?;
            fs::rename(&draft, &store)?;
            Ok(lock)
        });
        if filled.is_err() {
            fs::remove_dir_all(&draft).ok();
        }
        let copy = Self { real: real.into(), id, store, _lock: filled? };
        copy.show(layout);
        Ok(copy)
    }

    /// Finds and locks the copies in `real` whose runs ended before they could carry their work out.
    pub fn abandoned_in(real: &Path) -> Vec<Self> {
        let claim = |store: PathBuf| {
            let id = name_of(&store).strip_prefix(IN_USE)?.into();
            let lock = File::open(&store).ok()?;
            lock.try_lock().ok()?;
            is_folder(&store).then(|| Self { real: real.into(), id, store, _lock: lock })
        };
        children(real).into_iter().filter(|path| is_folder(path)).filter_map(claim).collect()
    }

    /// Makes git in the jail ignore the paths `shorts` in each checkout. The base gets the same lines in
    /// `info/exclude`, so that they are never carried out.
    pub fn ignore(&self, shorts: &[&Path]) -> io::Result<()> {
        let mut lines = Vec::new();
        for short in shorts {
            lines.extend(b"\n/");
            for byte in short.as_os_str().as_bytes() {
                match byte {
                    b'\n' => lines.push(b'?'),
                    b'\\' | b'*' | b'?' | b'[' | b' ' => lines.extend([b'\\', *byte]),
                    _ => lines.push(*byte),
                }
            }
        }
        lines.push(b'\n');
        for file in [self.base(), self.inside()].map(|folder| folder.join("info/exclude")) {
            let text = [fs::read(&file).unwrap_or_default(), lines.clone()].concat();
            files::Lock::take(&file)?.write(&text)?;
        }
        Ok(())
    }

    pub(super) fn base(&self) -> PathBuf {
        self.store.join("base")
    }

    pub(super) fn inside(&self) -> PathBuf {
        self.store.join("inside")
    }

    /// Leaves the copy for the user, under a name that no later run recovers. Returns the new path.
    pub(super) fn keep(self) -> io::Result<PathBuf> {
        let kept = self.real.join(format!("{OURS}kept-{}", self.id));
        fs::rename(&self.store, &kept)?;
        fs::remove_dir_all(kept.join(objects::SPARES)).ok();
        Ok(kept)
    }

    pub fn discard(self) -> io::Result<()> {
        fs::remove_dir_all(self.keep()?)
    }

    fn show(&self, layout: &mut Layout) {
        let real = &self.real;
        layout.cover(real, LayoutNode::Replaced { by: self.inside(), is_writable: true });
        for (store, borrowed) in objects::STORES {
            if objects::has_store(real, store) {
                let node = LayoutNode::Replaced { by: real.join(store), is_writable: false };
                layout.nodes.insert(real.join(borrowed), node);
            }
        }
        for path in children(real).into_iter().filter(|path| is_folder(path)) {
            let name = name_of(&path);
            if !OWN_FOLDERS.contains(&name) && !name.starts_with(OURS) {
                // Some people keep a bare repository's worktrees in it.
                let is_checkout = exists(&path.join(".git"));
                let holds_checkout = || {
                    let mut roots = children(&real.join("worktrees"))
                        .into_iter()
                        .filter_map(|linked| checkout_of_linked(&linked));
                    is_checkout || roots.any(|root| root.starts_with(&path))
                };
                if !layout.is_added_repository(real) || !holds_checkout() {
                    layout.nodes.entry(path).or_insert(LayoutNode::Shown { is_writable: is_checkout });
                }
            }
        }
    }
}

fn fill(real: &Path, store: &Path, layout: &Layout) -> io::Result<()> {
    let mut worktrees = children(&real.join("worktrees"));
    worktrees.retain(|linked| is_folder(linked));
    let base = store.join("base");
    let inside = store.join("inside");
    for folder in worktrees.iter().map(PathBuf::as_path).chain([real]) {
        let mut paths = Vec::new();
        for name in COPIED {
            let below = files::below(&folder.join(name))?;
            paths.extend(below.into_keys().map(|path| folder.join(name).join(path)));
        }
        paths.extend(children(folder).into_iter().filter(|path| !is_folder(path)));
        for path in paths {
            let short = path.strip_prefix(real).map_err(io::Error::other)?;
            let is_needless = short.starts_with("logs/refs/remotes")
                || short.extension().is_some_and(|ending| ending == "lock")
                || short.starts_with("hooks") && short.extension().is_some_and(|ending| ending == "sample");
            if is_needless {
                continue;
            }
            match snapshot(&path, &base.join(short), short) {
                // Git has removed it since it was listed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                taken => taken.and_then(|()| files::copy(&base.join(short), &inside.join(short)))?,
            }
        }
    }
    for name in ["refs/heads", "refs/tags", "objects/info", "objects/pack", "hooks", "info"] {
        if !exists(&inside.join(name)) {
            fs::create_dir_all(inside.join(name))?;
        }
    }
    fs::create_dir_all(base.join("refs"))?;
    if layout.is_added_repository(real)
        && layout.checkout.as_ref().is_some_and(|checkout| checkout.folder != real)
    {
        fs::write(store.join(MAIN_NOT_GIVEN), "")?;
    }
    for linked in &worktrees {
        if !checkout_of_linked(linked).is_some_and(|root| layout.is_given(&root)) {
            let short = linked.strip_prefix(real).map_err(io::Error::other)?;
            // `locked` keeps git from pruning a worktree whose checkout it cannot see.
            for marker in [base.join(short).join(NOT_GIVEN), inside.join(short).join("locked")] {
                files::make_parent(&marker)?;
                if !exists(&marker) {
                    fs::write(marker, "")?;
                }
            }
        }
    }
    objects::lend(real, &inside, &store.join(objects::SPARES))
}

/// Copies a file into the base. Git never changes a ref or the index in place, so for those a hard link
/// is as good as a copy.
fn snapshot(from: &Path, to: &Path, short: &Path) -> io::Result<()> {
    files::make_parent(to)?;
    let is_replaced_whole = ["refs", "packed-refs", "index"].iter().any(|name| short.starts_with(name));
    if is_replaced_whole && fs::hard_link(from, to).is_ok() {
        return Ok(());
    }
    files::copy(from, to)
}

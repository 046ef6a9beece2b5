//! What the guard does when the command has ended: it carries out git's data, and disarms or names what is new.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use super::{
    Guard,
    search::{Found, Moment},
    writable_roots,
};
use crate::{
    files::{self, children},
    git::{carry, disarm::Disarmer},
    layout::Layout,
    report::Heading,
};

/// The kernel stamps files by a clock that lags by up to a tick.
const CLOCK_LAG: Duration = Duration::from_millis(20);

impl Guard {
    /// Call it once nothing runs in the jail. It is false if some of the command's work could not be carried out.
    pub fn finish(mut self, layout: &Layout) -> bool {
        let settings = self.carry_out(layout, || {
            let mut found = Found::default();
            for root in writable_roots(layout).iter().filter(|root| !root.ends_with("lfs/objects")) {
                found.search(root, layout, Moment::End);
            }
            found
        });
        for path in settings {
            let is_opened = self.opened.iter().any(|opened| *opened == path);
            let is_old =
                self.settings.contains(&path) || self.was_unsearched(&path) && !self.has_changed(&path);
            // A link that led nowhere could not be guarded.
            let is_filled = path.is_symlink()
                && fs::canonicalize(&path).is_ok_and(|real| {
                    layout.is_writable(&real) && !self.opened.contains(&real) && self.has_changed(&real)
                });
            if (!is_old || is_filled) && !is_opened {
                self.name_settings(&path);
            }
        }
        // Replacing a file outside, as most editors do, takes its mount away inside.
        for (path, file) in &self.guarded {
            if path.metadata().is_ok_and(|facts| Some(facts.ino()) != *file) {
                self.report.add(
                    Heading::ToRead,
                    path,
                    "it was replaced outside, and was writable from then on",
                );
            }
        }
        self.path_folders.name_changes(layout, &mut self.report);
        let is_complete = !self.report.has_failures();
        self.report.print();
        is_complete
    }

    /// Each step comes before any that would lead git to its result. Gives the settings that `search` found.
    pub(super) fn carry_out(
        &mut self,
        layout: &Layout,
        search: impl FnOnce() -> Found,
    ) -> Vec<std::path::PathBuf> {
        let known = std::mem::take(&mut self.known);
        let git = self.git.take();
        let mut disarmer = Disarmer::new(git.as_ref(), layout, &known);
        let mut unloaded = Vec::new();
        if let Some(git) = &git {
            let copies = self.copies.drain(..);
            unloaded
                .extend(copies.filter_map(|copy| carry::unload(copy, git, &mut disarmer, &mut self.report)));
        }
        for held in &self.held {
            if held.is_dot_git() {
                disarmer.folder(&held.store, &held.place, &mut self.report);
            }
            held.release_files(&mut self.report);
        }

        let mut found = search();
        for held in self.held.iter().filter(|held| !held.is_dot_git()) {
            found.search(&held.place, layout, Moment::End);
        }
        let is_held = |path: &Path| {
            self.held
                .iter()
                .any(|held| path == held.store || held.is_dot_git() && path.join(".git") == held.place)
        };
        found.bare.retain(|folder| !is_held(folder) && self.may_be_commands(folder));
        found.checkouts.retain(|root| !is_held(root) && self.may_be_commands(&root.join(".git")));
        for folder in &found.bare {
            disarmer.folder(folder, folder, &mut self.report);
        }
        for root in &found.checkouts {
            disarmer.checkout(root, &mut self.report);
        }
        for root in &found.too_large {
            self.report.add(
                Heading::Unsearched,
                root,
                "it is too large, so new ones that lie deepest were not seen",
            );
        }
        for held in self.held.drain(..) {
            let root = held.place.parent().filter(|_| held.is_dot_git()).map(Path::to_owned);
            held.release(&mut disarmer, &mut self.report);
            if let Some(root) = root {
                disarmer.checkout(&root, &mut self.report);
            }
        }

        if let Some(git) = &git {
            let guarded = self.guarded.keys().cloned().collect();
            for copy in unloaded {
                copy.publish(git, &mut disarmer, &guarded, &mut self.report);
            }
        }
        found.settings
    }

    /// Where the first search did not reach, a repository is the user's own unless what git obeys in it has changed.
    fn may_be_commands(&self, folder: &Path) -> bool {
        let is_young = folder
            .symlink_metadata()
            .and_then(|facts| facts.created())
            .is_ok_and(|made| self.is_since_start(made));
        let names =
            ["commondir", "config", "config.worktree", "hooks", "modules", "rebase-merge", "sequencer"];
        let mut obeyed = names.iter().map(|name| folder.join(name)).chain(children(&folder.join("hooks")));
        !self.was_unsearched(folder)
            || is_young
            || !files::is_folder(folder) && self.has_changed(folder)
            || obeyed.any(|path| self.has_changed(&path))
    }

    fn was_unsearched(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| self.unsearched.contains(folder))
    }

    /// By the time of its last change, which no program can set.
    fn has_changed(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|facts| {
            let since_epoch = Duration::new(facts.ctime().unsigned_abs(), facts.ctime_nsec() as u32);
            self.is_since_start(SystemTime::UNIX_EPOCH + since_epoch)
        })
    }

    fn is_since_start(&self, time: SystemTime) -> bool {
        time + CLOCK_LAG >= self.started
    }

    /// A few files are named one by one, and many by their folder.
    fn name_settings(&mut self, path: &Path) {
        let inner = files::below(path).ok().filter(|inner| (1..=5).contains(&inner.len()));
        match inner {
            Some(inner) => {
                for short in inner.keys() {
                    self.report.add(Heading::ToRead, &path.join(short), "");
                }
            }
            None if files::is_folder(path) && children(path).is_empty() => {}
            None => self.report.add(Heading::ToRead, path, ""),
        }
    }
}

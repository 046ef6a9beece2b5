//! Finishes the guard's work once the command has ended: carries out git's data, and disarms or reports what is new.

use std::path::Path;

use super::{WorkspaceGuard, identity_of, search::FoundRepositories, worktrees_in, writable_roots};
use crate::{
    files::{self, children},
    git::{carry, disarm::Disarmer},
    layout::Layout,
    report::Heading,
};

impl WorkspaceGuard {
    /// Carries out the command's work and prints the report. Call this once nothing runs in the jail. Returns false if
    /// some of the work could not be carried out.
    pub fn finish(mut self, layout: &Layout) -> bool {
        let found = self.carry_out(layout);
        for path in found.settings {
            let is_new = match self.settings.get(&path) {
                // A dangling link could not be guarded.
                Some(existed) => !existed && path.exists(),
                None => true,
            };
            if is_new {
                self.name_settings(&path);
            }
        }
        for folder in found.unreadable.difference(&self.unreadable) {
            self.report.add(Heading::ToRead, folder, "it could not be searched for repositories");
        }
        // Replacing a file outside the jail, as most editors do, removes the mount that covered it inside.
        for (path, before) in &self.guarded {
            if identity_of(path).is_some_and(|now| Some(now) != *before) {
                self.report.add(
                    Heading::ToRead,
                    path,
                    "it was replaced outside, and was writable from then on",
                );
            }
        }
        let is_complete = !self.report.has_failures();
        self.report.print();
        is_complete
    }

    /// Unloads the copies, disarms the new repositories, and then publishes the copies. In this order, no step leads
    /// git to a repository that has yet to be disarmed.
    fn carry_out(&mut self, layout: &Layout) -> FoundRepositories {
        let report = &mut self.report;
        let mut disarmer = Disarmer::new(self.git.as_ref(), layout, &self.known);
        let mut unloaded = Vec::new();
        if let Some(git) = &self.git {
            for copy in self.copies.drain(..) {
                unloaded.extend(carry::unload(copy, git, &mut disarmer, report));
            }
        }

        let mut found = FoundRepositories::default();
        for root in writable_roots(layout) {
            found.search(&root, layout);
        }
        for held in &self.held {
            held.release_files(report);
            found.search(&held.place, layout);
        }
        found.checkouts.retain(|root| self.held.iter().all(|held| held.store != *root));
        for folder in &found.bare {
            disarmer.folder(folder, report);
        }
        for root in &found.checkouts {
            disarmer.checkout(root, report);
        }
        for held in self.held.drain(..) {
            held.release(&mut disarmer, report);
        }

        if let Some(git) = &self.git {
            let guarded = self.guarded.keys().chain(&self.unwritable).cloned().collect();
            for copy in unloaded {
                copy.publish(git, &mut disarmer, &guarded, report);
            }
        }
        found
    }

    /// Reports the new settings at `path`. Up to five files are listed one by one, and more than that by their folder.
    fn name_settings(&mut self, path: &Path) {
        let worktrees = worktrees_in(path);
        if files::is_folder(path) && children(path).iter().all(|child| Some(child) == worktrees.as_ref()) {
            return;
        }
        let mut inner = files::below(path).unwrap_or_default();
        inner
            .retain(|short, _| worktrees.as_ref().is_none_or(|folder| !path.join(short).starts_with(folder)));
        for file in inner.keys().map(|short| path.join(short)).chain([path.into()]) {
            if let Err(error) = files::part_from_links(&file) {
                self.report.add(Heading::Failed, &file, &error.to_string());
            }
        }
        if (1..=5).contains(&inner.len()) {
            for short in inner.keys() {
                self.report.add(Heading::ToRead, &path.join(short), "");
            }
        } else {
            self.report.add(Heading::ToRead, path, "");
        }
    }
}

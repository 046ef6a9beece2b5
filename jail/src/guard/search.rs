//! Looks through a writable folder for repositories, and for the settings that other programs run.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    path::{Path, PathBuf},
};

use crate::{files::name_of, git::folder::is_gits, layout::Layout};

/// Files and folders from which a shell, an editor, an agent or a hook manager takes commands to run.
const SETTINGS: [&str; 37] = [
    ".aider.conf.yml",
    ".amazonq",
    ".claude",
    ".cline",
    ".codex",
    ".continue",
    ".crush.json",
    ".cursor",
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".direnv",
    ".envrc",
    ".exrc",
    ".gemini",
    ".githooks",
    ".husky",
    ".idea",
    ".kiro",
    ".lefthook",
    ".lefthook.yml",
    ".mcp.json",
    ".mise.toml",
    ".nvim.lua",
    ".opencode",
    ".pre-commit-config.yaml",
    ".qwen",
    ".roo",
    ".vscode",
    ".windsurf",
    ".zed",
    "lefthook-local.yml",
    "lefthook.yaml",
    "lefthook.yml",
    "mise.toml",
    "opencode.json",
    "opencode.jsonc",
];
/// Package managers replace these whole, which a guarded file in one would prevent. Nobody opens them as a project.
const PACKAGES: [&str; 2] = ["node_modules", "site-packages"];
/// A folder counts as this many names, which is about what opening it costs.
const FOLDER: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Moment {
    Start,
    End,
}

#[derive(Default)]
pub(super) struct Found {
    /// The folders that hold a `.git`.
    pub checkouts: Vec<PathBuf>,
    /// Git's folders that are not called `.git`.
    pub bare: Vec<PathBuf>,
    pub settings: Vec<PathBuf>,
    /// The folders that were not opened.
    pub unsearched: BTreeSet<PathBuf>,
    /// The roots in which the search reached its bound.
    pub too_large: Vec<PathBuf>,
}

impl Found {
    /// Level by level, so that what is nearest to `root` is always found.
    pub fn search(&mut self, root: &Path, layout: &Layout, moment: Moment) {
        let mut allowance: usize = if moment == Moment::Start { 500_000 } else { 2_000_000 };
        let mut waiting = VecDeque::from([PathBuf::from(root)]);
        let mut packages = VecDeque::new();
        loop {
            let is_package = waiting.is_empty();
            let next = waiting.pop_front().or_else(|| packages.pop_front_if(|_| moment == Moment::End));
            let Some(folder) = next else { break };
            if allowance == 0 {
                self.too_large.push(root.into());
                waiting.push_back(folder);
                break;
            }
            allowance = allowance.saturating_sub(FOLDER);
            let mut inner = Vec::new();
            for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                allowance = allowance.saturating_sub(1);
                let name = entry.file_name();
                if name.eq_ignore_ascii_case(".git") {
                    self.checkouts.push(folder.clone());
                    continue;
                }
                if name.eq_ignore_ascii_case("HEAD") && is_gits(&folder) {
                    self.bare.push(folder.clone());
                }
                if !is_package && SETTINGS.iter().any(|known| name.eq_ignore_ascii_case(known)) {
                    self.settings.push(entry.path());
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    inner.push(entry.path());
                }
            }
            // The worktrees in a bare repository are searched once it is guarded.
            if moment == Moment::Start && self.bare.last() == Some(&folder) {
                continue;
            }
            // What has a node of its own is not writable, or is a root itself.
            for path in inner.into_iter().filter(|path| !layout.nodes.contains_key(path)) {
                let queue = if is_package || PACKAGES.contains(&name_of(&path)) {
                    &mut packages
                } else {
                    &mut waiting
                };
                queue.push_back(path);
            }
        }
        self.unsearched.extend(waiting.into_iter().chain(packages));
    }
}

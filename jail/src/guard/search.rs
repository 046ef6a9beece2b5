//! Looks through a writable folder for repositories, and for the settings that other programs run.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use crate::{git::folder::is_gits, layout::Layout};

/// Files and folders from which a shell, an editor, an agent or a hook manager takes commands to run.
pub(super) const SETTINGS: [&str; 37] = [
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
/// Settings inside these folders are not guarded. Package managers replace the folders whole, which a guarded file
/// would prevent, and nobody opens them as a project.
const PACKAGES: [&str; 2] = ["node_modules", "site-packages"];

#[derive(Default)]
pub(super) struct FoundRepositories {
    /// The folders that hold a `.git`.
    pub checkouts: Vec<PathBuf>,
    /// The git folders that are not called `.git`.
    pub bare: Vec<PathBuf>,
    pub settings: Vec<PathBuf>,
    /// The folders that could not be listed, or whose paths are too long to open.
    pub unreadable: BTreeSet<PathBuf>,
}

impl FoundRepositories {
    /// Searches everything below `root`, and records a folder before the folders in it. The search has no limit, since
    /// a command could hide a repository beyond any limit.
    pub fn search(&mut self, root: &Path, layout: &Layout) {
        let mut waiting = Vec::from_iter(root.is_dir().then(|| PathBuf::from(root)));
        while let Some(folder) = waiting.pop() {
            match self.look_in(&folder) {
                // A path that has its own layout node is either not writable, or a root that is searched separately.
                Ok(inner) => {
                    waiting.extend(inner.into_iter().filter(|path| !layout.nodes.contains_key(path)))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(_) => drop(self.unreadable.insert(folder)),
            }
        }
    }

    /// Records what `folder` contains, and returns its subfolders. Names are compared ignoring case, as
    /// some file systems do.
    fn look_in(&mut self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let is_package = || folder.iter().any(|name| PACKAGES.iter().any(|known| name == *known));
        let mut inner = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if name.eq_ignore_ascii_case(".git") {
                self.checkouts.push(folder.into());
                continue;
            }
            if name.eq_ignore_ascii_case("HEAD") && is_gits(folder) {
                self.bare.push(folder.into());
            }
            if SETTINGS.iter().any(|known| name.eq_ignore_ascii_case(known)) && !is_package() {
                self.settings.push(entry.path());
            }
            if entry.file_type()?.is_dir() {
                inner.push(entry.path());
            }
        }
        Ok(inner)
    }
}

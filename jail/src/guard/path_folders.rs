//! Watches the writable folders on `PATH`, such as `.venv/bin`, for what would mislead a later command.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use crate::{
    Cell,
    files::children,
    layout::Layout,
    report::{Heading, Report, printable, say},
    tools::is_managed_python,
};

pub(super) struct PathFolders {
    home: Option<PathBuf>,
    writable: Vec<PathBuf>,
    others: Vec<PathBuf>,
    /// Each entry of the writable ones at the start, and where it led.
    entries: BTreeMap<PathBuf, PathBuf>,
}

impl PathFolders {
    pub fn of(cell: &Cell, layout: &Layout) -> Self {
        for (link, target) in layout.unfollowed.iter().filter(|(_, target)| !layout.is_shown(target)) {
            say(&printable(&format!(
                "warning: {} leads to {}, which is not shown, since a command could have left that link; \
                 if it is yours, add that installation with --mount",
                link.display(),
                target.display()
            )));
        }
        let listed = cell.variable("PATH").into_iter().flat_map(env::split_paths);
        let whole = listed.map(|folder| Path::new(&cell.working_dir).join(folder));
        let real = whole.map(|folder| fs::canonicalize(&folder).unwrap_or(folder));
        let (writable, others): (Vec<_>, _) = real.partition(|folder| layout.is_writable(folder));
        let home = cell.callers_home.as_ref().and_then(|home| fs::canonicalize(home).ok());
        Self { home, entries: entries_of(&writable), writable, others }
    }

    pub fn name_changes(&self, layout: &Layout, report: &mut Report) {
        for (path, real) in entries_of(&self.writable) {
            if self.entries.get(&path) == Some(&real) {
                continue;
            }
            if !layout.is_shown(&real) && !is_managed_python(&real, self.home.as_deref()) {
                report.add(Heading::ToRead, &path, &format!("a link on your PATH to {}", real.display()));
            } else if path.ends_with("git") && self.others.iter().any(|folder| folder.join("git").is_file()) {
                report.add(Heading::ToRead, &path, "it is on your PATH, and can take git's place");
            }
        }
    }
}

fn entries_of(folders: &[PathBuf]) -> BTreeMap<PathBuf, PathBuf> {
    let entries = folders
        .iter()
        .filter_map(|folder| fs::canonicalize(folder).ok())
        .flat_map(|folder| children(&folder));
    entries.filter_map(|path| Some((path.clone(), fs::canonicalize(path).ok()?))).collect()
}

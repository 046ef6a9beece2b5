//! Finds the files outside git's folder that its settings make it run or obey, such as husky's hooks.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use super::{Git, config, folder::common_of};
use crate::files;

const MOST_INCLUDES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    File,
    Folder,
}

/// Paths that need not exist. `repository` is git's folder and its checkout; with none, only the user's settings count.
pub(crate) fn named_by_settings(git: &Git, repository: Option<(&Path, &Path)>) -> BTreeSet<(PathBuf, Kind)> {
    let mut waiting = users_settings(git);
    let mut named = BTreeSet::new();
    let mut hook_folders = Vec::new();
    let root = repository.map_or(Path::new("/"), |(_, root)| root);
    if let Some((folder, _)) = repository {
        let common = common_of(folder);
        waiting.extend([common.join("config"), folder.join("config.worktree")]);
        hook_folders.push(common.join("hooks"));
    }
    waiting.retain(|file| files::exists(file));
    for _ in 0..MOST_INCLUDES {
        let Some(file) = waiting.pop() else { break };
        if !named.insert((file.clone(), Kind::File)) {
            continue;
        }
        for (key, values) in config::read(git, &file).unwrap_or_default() {
            for value in values.iter().filter(|value| !value.is_empty()) {
                // Whatever its condition: the command chooses the branch that `onbranch` asks about.
                if key == "include.path" || key.starts_with("includeif.") && key.ends_with(".path") {
                    waiting.push(resolve(git, file.parent().unwrap_or(root), value));
                } else if key == "core.hookspath" {
                    hook_folders.push(resolve(git, root, value));
                } else if key == "init.templatedir" {
                    named.insert((resolve(git, root, value), Kind::Folder));
                } else if !config::names_no_program(&key)
                    && (!key.starts_with("alias.") || value.starts_with('!'))
                {
                    let existing =
                        words(value).map(|word| resolve(git, root, word)).filter(|path| path.is_file());
                    named.extend(existing.map(|path| (path, Kind::File)));
                }
            }
        }
    }
    for folder in hook_folders {
        // A hook may be a link to one of the checkout's files.
        let hooks = files::children(&fs::canonicalize(&folder).unwrap_or_default());
        named.extend(hooks.into_iter().filter(|hook| hook.is_symlink()).map(|hook| (hook, Kind::File)));
        // Husky's hooks in `.husky/_` run the files of the same names above them.
        let outermost = folder.parent().filter(|_| folder.ends_with("_")).unwrap_or(&folder);
        named.insert((outermost.into(), Kind::Folder));
    }
    named
}

fn users_settings(git: &Git) -> Vec<PathBuf> {
    let in_home = |path| git.home().map(|home| home.join(path));
    let settings = git.variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| in_home(".config"));
    let files = [
        Some(git.variable("GIT_CONFIG_SYSTEM").unwrap_or("/etc/gitconfig".as_ref()).into()),
        git.variable("GIT_CONFIG_GLOBAL").map(PathBuf::from),
        in_home(".gitconfig"),
        settings.map(|folder| folder.join("git/config")),
    ];
    files.into_iter().flatten().filter(|file| file.is_absolute()).collect()
}

fn words(command: &str) -> impl Iterator<Item = &str> {
    command
        .split(|letter: char| letter.is_whitespace() || "!\"'`;&|()<>=".contains(letter))
        .filter(|word| !word.is_empty())
}

fn resolve(git: &Git, from: &Path, value: &str) -> PathBuf {
    match value.strip_prefix("~/").zip(git.home()) {
        Some((rest, home)) => home.join(rest),
        None => from.join(value),
    }
}

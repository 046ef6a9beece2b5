//! Separates the git settings that are only data from all others, and carries out only the data.
//!
//! The keys are checked against an allowlist, since git and its add-ons keep gaining keys that name a program.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{Git, records, refs::REPLACEMENTS, split_once};
use crate::{
    files::{self, is_folder},
    report::{Heading, WorkspaceReport},
};

/// The keys whose values are only data. `*` stands for a subsection.
const DATA: [&str; 43] = [
    "branch.*.description",
    "branch.*.gh-merge-base",
    "branch.*.merge",
    "branch.*.rebase",
    "branch.*.vscode-merge-base",
    "branch.autosetupmerge",
    "branch.autosetuprebase",
    "color.ui",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.ignorecase",
    "core.logallrefupdates",
    "core.precomposeunicode",
    "core.quotepath",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "extensions.worktreeconfig",
    "fetch.prune",
    "gc.auto",
    "index.sparse",
    "init.defaultbranch",
    "lfs.*.access",
    "lfs.repositoryformatversion",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.autosetupremote",
    "push.default",
    "rebase.autosquash",
    "rebase.autostash",
    "remote.*.fetch",
    "remote.*.gh-resolved",
    "remote.*.partialclonefilter",
    "remote.*.promisor",
    "remote.*.prune",
    "remote.*.tagopt",
    "submodule.*.active",
    "submodule.active",
    "user.email",
    "user.name",
];
/// The keys that say how a repository is stored. A new repository needs them, and changing them would
/// break an existing repository.
const FORMAT: [&str; 6] = [
    "core.bare",
    "core.repositoryformatversion",
    "extensions.objectformat",
    "extensions.partialclone",
    "extensions.refstorage",
    "extensions.relativeworktrees",
];
const URLS: [&str; 3] = ["remote.*.url", "remote.*.pushurl", "submodule.*.url"];
const REMOTES: [&str; 3] = ["branch.*.remote", "branch.*.pushremote", "remote.pushdefault"];

/// Each key's values, in order.
pub(super) type GitConfig = BTreeMap<String, Vec<String>>;

/// What is needed to judge a setting that holds a path.
pub(super) struct Surroundings<'a> {
    /// The path that the git folder will have outside the jail.
    pub folder: &'a Path,
    /// The folder against which a relative URL is resolved.
    pub checkout: &'a Path,
    pub is_safe_remote: &'a dyn Fn(&Path) -> bool,
    pub is_safe_checkout: &'a dyn Fn(&Path) -> bool,
}

/// Reads the settings of one file, without following its includes. A missing file has no settings.
pub(super) fn read(git: &Git, file: &Path) -> Result<GitConfig> {
    let mut settings = GitConfig::new();
    if !file.is_file() {
        return Ok(settings);
    }
    let listed =
        git.alone().args(["config", "--no-includes", "--list", "-z", "--file"]).args([file]).run()?;
    for record in records(&listed) {
        let (key, value) = split_once(record, b'\n').unwrap_or((record, b"true"));
        let values = settings.entry(String::from_utf8_lossy(key).into()).or_default();
        values.push(String::from_utf8_lossy(value).into());
    }
    Ok(settings)
}

/// Replaces all the values of `key` in `file` with `values`.
pub(super) fn set(git: &Git, file: &Path, key: &str, values: &[String]) -> Result<()> {
    let call = || git.alone().args(["config", "--file"]).args([file]);
    let Some((first, rest)) = values.split_first() else {
        return call().args(["--unset-all", "--", key]).run().map(drop);
    };
    call().args(["--replace-all", "--", key, first]).run()?;
    rest.iter().try_for_each(|value| call().args(["--add", "--", key, value]).run().map(drop))
}

/// Applies to `real` the changes from `base` to `inside` that are only data. A key that the user has changed meanwhile
/// keeps the user's value.
pub(super) fn carry(
    git: &Git,
    [base, inside, real]: [&Path; 3],
    around: &Surroundings,
    report: &mut WorkspaceReport,
) -> Result<()> {
    let Ok(written) = read(git, inside) else {
        report.add(Heading::LeftOut, real, "git cannot read what the command wrote");
        return Ok(());
    };
    let before = read(git, base)?;
    let mut now = read(git, real)?;
    let mut keys: Vec<_> = before.keys().chain(written.keys()).collect::<BTreeSet<_>>().into_iter().collect();
    // URLs go first, since a branch may name a remote only once that remote has a URL.
    keys.sort_by_key(|key| !URLS.contains(&pattern_of(key).as_str()));
    for key in keys {
        if written.get(key) == before.get(key) || written.get(key) == now.get(key) {
            continue;
        }
        let values = written.get(key).map(Vec::as_slice).unwrap_or_default();
        // A changed URL would send the user's next push, with their credentials, to a host of the command's choosing.
        let url = key.strip_suffix("pushurl").map_or_else(|| key.clone(), |stem| format!("{stem}url"));
        let is_url = URLS.contains(&pattern_of(key).as_str());
        let redirects = is_url && !values.is_empty() && before.contains_key(&url);
        let is_replacing =
            pattern_of(key) == "remote.*.fetch" && values.iter().any(|spec| fetches_replacements(spec));
        if redirects
            || is_replacing
            || redirects_pushes(git, key, &before, &written, around)
            || !is_data(key, values, &now, around)
        {
            report.add(Heading::LeftOut, real, key);
        } else if now.get(key) != before.get(key) {
            report.add(Heading::LeftOut, real, &format!("{key}, which was changed outside too"));
        } else {
            set(git, real, key, values)?;
            now.insert(key.clone(), values.to_vec());
            if is_url && !values.is_empty() && key.starts_with("remote.") {
                report.add(Heading::Kept, real, &format!("a new remote, {key} = {}", values.join(", ")));
            }
        }
    }
    Ok(())
}

/// Whether the change to `key` would send the user's next push from one of their branches to another remote.
fn redirects_pushes(
    git: &Git,
    key: &str,
    before: &GitConfig,
    written: &GitConfig,
    around: &Surroundings,
) -> bool {
    // A branch's upstream is two settings, which go together.
    let upstream = key.strip_suffix(".merge").map(|stem| format!("{stem}.remote"));
    let key = upstream.as_deref().unwrap_or(key);
    let pattern = pattern_of(key);
    let Some(remote) = written.get(key).and_then(|values| values.last()) else { return false };
    if !REMOTES.contains(&pattern.as_str()) || written.get(key) == before.get(key) {
        return false;
    }
    if let Some((branch, _)) = key.strip_prefix("branch.").and_then(|rest| rest.rsplit_once('.'))
        && git
            .at(around.folder)
            .args(["show-ref", "--verify", &format!("refs/heads/{branch}")])
            .run()
            .is_err()
    {
        return false;
    }
    let urls = |settings: &GitConfig, name: &str| {
        ["url", "pushurl"].map(|ending| settings.get(&format!("remote.{name}.{ending}")).cloned())
    };
    let is_first_remote = !before.keys().any(|key| pattern_of(key) == "remote.*.url");
    match before.get(key).and_then(|values| values.last()) {
        // A remote that was only renamed keeps its URLs, so pushes go where they went before.
        Some(old) => urls(before, old) != urls(written, remote),
        None if pattern == "branch.*.remote" => {
            !is_first_remote && remote != "." && !before.contains_key(&format!("remote.{remote}.url"))
        }
        None => true,
    }
}

fn fetches_replacements(refspec: &str) -> bool {
    let Some((_, target)) = refspec.rsplit_once(':') else { return false };
    target.starts_with(REPLACEMENTS)
        || target.split_once('*').is_some_and(|(start, _)| REPLACEMENTS.starts_with(start))
}

/// Splits a new repository's settings into those that it may keep, and the keys of those that it may not.
pub(super) fn sift(settings: GitConfig, around: &Surroundings) -> (GitConfig, Vec<String>) {
    let (urls, others): (Vec<_>, Vec<_>) =
        settings.into_iter().partition(|(key, _)| URLS.contains(&pattern_of(key).as_str()));
    let mut kept = GitConfig::new();
    let mut dropped = Vec::new();
    for (key, values) in urls.into_iter().chain(others) {
        let is_format = FORMAT.contains(&key.as_str()) && values.iter().all(|value| is_plain_name(value));
        let is_checkout =
            key == "core.worktree" && values.iter().all(|value| is_safe_checkout(value, around));
        if is_format || is_checkout || is_data(&key, &values, &kept, around) {
            kept.insert(key, values);
        } else {
            dropped.push(key);
        }
    }
    (kept, dropped)
}

/// Returns the checkout that a submodule's git folder names in `core.worktree`.
pub(crate) fn checkout_of(git: &Git, folder: &Path) -> Option<PathBuf> {
    let named = ["config.worktree", "config"]
        .into_iter()
        .find_map(|name| read(git, &folder.join(name)).ok()?.remove("core.worktree")?.pop());
    fs::canonicalize(folder.join(named?)).ok()
}

/// Whether a key is only data, and holds for a whole repository rather than for one branch or remote.
pub(super) fn is_preference(key: &str) -> bool {
    DATA.contains(&key)
}

/// Whether a key's value is never a program or a file to run.
pub(super) fn names_no_program(key: &str) -> bool {
    let pattern = pattern_of(key);
    DATA.iter().chain(&FORMAT).chain(&REMOTES).any(|known| *known == pattern)
}

fn is_data(key: &str, values: &[String], others: &GitConfig, around: &Surroundings) -> bool {
    let pattern = pattern_of(key);
    let is_fine = |value: &String| {
        if URLS.contains(&pattern.as_str()) {
            is_safe_url(value, around)
        } else if REMOTES.contains(&pattern.as_str()) {
            // Git treats a name that matches no remote as a URL.
            value == "." || others.get(&format!("remote.{value}.url")).is_some_and(|urls| !urls.is_empty())
        } else {
            true
        }
    };
    let is_known = DATA.iter().chain(&URLS).chain(&REMOTES).any(|known| *known == pattern);
    // Bytes that are not UTF-8 have been replaced, so what would be judged is not what git reads.
    let is_exact = !key.contains(char::REPLACEMENT_CHARACTER)
        && (DATA.contains(&pattern.as_str())
            || !values.iter().any(|value| value.contains(char::REPLACEMENT_CHARACTER)));
    let remote = key.strip_prefix("remote.").and_then(|rest| rest.rsplit_once('.'));
    is_known && is_exact && remote.is_none_or(|(name, _)| is_plain_name(name)) && values.iter().all(is_fine)
}

/// Whether `path` is a safe value for `core.worktree`. Only a new repository may set that key. In an existing
/// repository, it would change what a relative `core.hooksPath` means.
fn is_safe_checkout(path: &str, around: &Surroundings) -> bool {
    let root = files::normalised(&around.folder.join(path));
    // After a link, `..` would lead somewhere else than the text says.
    let is_ascent_first = !path.trim_start_matches("../").contains("../") && !path.ends_with("/..");
    let is_exact =
        !path.contains(|letter: char| letter.is_control() || letter == char::REPLACEMENT_CHARACTER);
    is_ascent_first && is_exact && is_folder(&root) && (around.is_safe_checkout)(&root)
}

/// Git passes a remote's name to `git fetch`, which could take a name that is not plain for a flag or a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric)
        && name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter))
}

/// Whether git can use `url` without running a program of the command's choosing. `ext::` and unknown schemes run a
/// helper, and a push to a path runs the hooks at that path.
fn is_safe_url(url: &str, around: &Surroundings) -> bool {
    let is_host = |text: &str| text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[');
    let is_safe_path = |path: &str| {
        !path.starts_with('~') && !path.contains('%') && (around.is_safe_remote)(&around.checkout.join(path))
    };
    match url.split_once(':') {
        _ if url.contains(char::is_control) => false,
        Some((head, _)) if head.contains('/') => is_safe_path(url),
        Some(("file", rest)) => {
            rest.strip_prefix("//").is_some_and(|path| path.starts_with('/') && is_safe_path(path))
        }
        Some((scheme, rest)) if rest.starts_with("//") => {
            ["https", "http", "ssh", "git"].contains(&scheme) && is_host(rest.trim_start_matches('/'))
        }
        Some((host, path)) => is_host(host) && !path.starts_with([':', '-']),
        None => is_safe_path(url),
    }
}

fn pattern_of(key: &str) -> String {
    match (key.split_once('.'), key.rsplit_once('.')) {
        (Some((section, rest)), Some((_, name))) if rest != name => format!("{section}.*.{name}"),
        _ => key.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_urls_that_start_no_helper_and_no_hook_are_data() {
        let around = Surroundings {
            folder: "/".as_ref(),
            checkout: "/".as_ref(),
            is_safe_remote: &|path| path == "/usr",
            is_safe_checkout: &|_| false,
        };
        for url in
            ["https://example.org/a.git", "git@example.org:a.git", "ssh://[::1]/a", "usr", "file:///usr"]
        {
            assert!(is_safe_url(url, &around), "{url}");
        }
        for url in [
            "ext::sh -c x",
            "x://a",
            "fd::3",
            "ssh://-oProxyCommand=x/a",
            "-x:a",
            "/etc",
            "file:///etc",
            "~/a",
            "",
        ] {
            assert!(!is_safe_url(url, &around), "{url}");
        }
    }
}

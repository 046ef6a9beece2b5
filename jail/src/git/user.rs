//! Reads the settings that the caller's git has in every repository, and gives git in the jail the harmless ones.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{Git, GitCommand, config, folder::common_of, records, split_once};
use crate::{
    HOME, JailSpec,
    files::{self, path_of},
    layout::{Layout, LayoutNode, Trace},
};

/// The command's `~/.gitconfig` includes this file, so that a kept home gets the settings of each new run.
const SETTINGS_FILE: &str = "/run/lockkeeper/gitconfig";
/// The path that the command's `GIT_CONFIG_SYSTEM` is to hold.
pub const GIT_SYSTEM_FILE: &str = "/run/lockkeeper/gitconfig-system";
const IGNORE_FILE: &str = "/run/lockkeeper/gitignore";
/// The settings that are passed on beside the preferences. Without Git LFS's filter, git commits a large file itself
/// instead of a pointer to the file.
const ALSO_PASSED: [&str; 8] = [
    "author.email",
    "author.name",
    "committer.email",
    "committer.name",
    "filter.lfs.clean",
    "filter.lfs.process",
    "filter.lfs.required",
    "filter.lfs.smudge",
];

#[derive(Default)]
pub(crate) struct UserSettings {
    /// The files that hold the settings. Some of the files may not exist.
    pub(super) files: BTreeSet<PathBuf>,
    listed: Vec<Setting>,
}

#[derive(Clone)]
struct Setting {
    file: PathBuf,
    key: String,
    value: String,
}

impl UserSettings {
    /// Reads the settings by asking git, since the path of the system's file depends on how git was built.
    pub(super) fn read(git: &Git) -> Self {
        // Git's listing leaves out an empty file, so the usual files are always added.
        let usual = [
            git.variable("GIT_CONFIG_SYSTEM").map(PathBuf::from),
            git.variable("GIT_CONFIG_GLOBAL").map(PathBuf::from),
            git.home().map(|home| home.join(".gitconfig")),
            in_settings_folder(git, "config"),
        ];
        let listed = list(git.alone());
        let files = usual.into_iter().flatten().chain(listed.iter().map(|setting| setting.file.clone()));
        Self { files: files.filter(|file| file.is_absolute()).collect(), listed }
    }
}

/// Gives git in the jail the caller's name, preferences and ignore file, and the settings that `spec` adds. All other
/// settings stay outside, since they may hold tokens.
pub(crate) fn supply(git: &Git, spec: &JailSpec, layout: &mut Layout) {
    // People choose their name and address by the folder or the remote of a repository.
    let is_conditional = git.user.listed.iter().any(|setting| setting.key.starts_with("includeif."));
    let listed = match &layout.checkout {
        Some(checkout) if is_conditional => list(git.at(&checkout.folder)),
        _ => git.user.listed.clone(),
    };
    // Git in the jail reads `/etc/gitconfig` and the repository's own settings itself.
    let repository = layout.checkout.as_ref().map(|checkout| files::normalised(&common_of(&checkout.folder)));
    let is_read_inside = |file: &Path| {
        file == Path::new("/etc/gitconfig")
            || file.is_relative()
            || repository.as_ref().is_some_and(|folder| file.starts_with(folder))
    };
    let is_passed = |Setting { file, key, .. }: &&Setting| {
        (config::is_preference(key) || ALSO_PASSED.contains(&key.as_str())) && !is_read_inside(file)
    };
    let mut text: String =
        listed.iter().filter(is_passed).map(|setting| written(&setting.key, &setting.value)).collect();
    if let Some(patterns) = ignore_file(git, &listed, layout) {
        layout.nodes.insert(IGNORE_FILE.into(), LayoutNode::File(patterns.into()));
        text += &written("core.excludesFile", IGNORE_FILE);
    }
    text.extend(spec.git_settings.iter().map(|(key, value)| written(key, value)));
    // Some agents have git skip the system's file, and a mount or a kept home can replace the one in the home.
    if !text.is_empty() || spec.kept_home.is_some() {
        let including = LayoutNode::OwnFile(written("include.path", SETTINGS_FILE).into());
        layout.nodes.entry(Path::new(HOME).join(".gitconfig")).or_insert(including);
    }
    let system = ["/etc/gitconfig", SETTINGS_FILE].map(|file| written("include.path", file)).concat();
    layout.nodes.insert(GIT_SYSTEM_FILE.into(), LayoutNode::File(system.as_bytes().into()));
    layout.nodes.insert(SETTINGS_FILE.into(), LayoutNode::File(text.as_bytes().into()));
}

fn list(call: GitCommand) -> Vec<Setting> {
    let output = call.args(["config", "--list", "--show-origin", "-z"]).run().unwrap_or_default();
    let records: Vec<_> = records(&output).collect();
    let read = |[origin, record]: &[&[u8]; 2]| {
        let (key, value) = split_once(record, b'\n').unwrap_or((record, b"true"));
        let [key, value] = [key, value].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        Some(Setting { file: path_of(origin.strip_prefix(b"file:")?).into(), key, value })
    };
    records.as_chunks().0.iter().filter_map(read).collect()
}

/// Returns the patterns that the caller ignores in every checkout. Without them, `git add -A` could commit a `.env`.
fn ignore_file(git: &Git, listed: &[Setting], layout: &Layout) -> Option<Vec<u8>> {
    let path = match listed.iter().rfind(|setting| setting.key == "core.excludesfile") {
        Some(setting) => setting
            .value
            .strip_prefix("~/")
            .zip(git.home())
            .map_or_else(|| setting.value.clone().into(), |(rest, home)| home.join(rest)),
        None => in_settings_folder(git, "ignore")?,
    };
    // A link that a command could have left might lead to any of the caller's files.
    let trace = Trace::of(&path)
        .ok()
        .filter(|trace| !trace.links.iter().any(|(link, _)| layout.is_writable(link)))?;
    files::read(&trace.real)
}

fn in_settings_folder(git: &Git, name: &str) -> Option<PathBuf> {
    let folder =
        git.variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(git.home()?.join(".config")))?;
    Some(folder.join("git").join(name))
}

/// Writes one setting, with its section, in the syntax of git-config(1).
fn written(key: &str, value: &str) -> String {
    let quoted =
        |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"));
    let (section, name) = key.rsplit_once('.').unwrap_or_default();
    let section =
        section.split_once('.').map_or(section.into(), |(section, sub)| format!("{section} {}", quoted(sub)));
    format!("[{section}]\n\t{name} = {}\n", quoted(value))
}

//! Lets the command work in a repository without writing to the folder that git trusts.
//!
//! Making the hooks and config read-only would not be enough. Git also obeys files that do not exist yet, such as
//! `commondir`, and an index that lists a new folder as a submodule makes `git status` obey that folder's config.
//!
//! So the command gets a `copy` of the git folder. When the command has ended, only what is known to be data is carried
//! out of the copy, back to the real repository: `objects`, `refs`, the `index`, the `state` of a merge or rebase, and
//! some `config`. The `disarm` module makes safe any repository that the command has created.

pub(crate) mod carry;
pub(crate) mod config;
pub(crate) mod copy;
mod credentials;
pub(crate) mod disarm;
pub(crate) mod folder;
pub(crate) mod index;
mod objects;
pub(crate) mod programs;
mod refs;
mod state;
pub(crate) mod user;

use std::{
    env,
    ffi::{OsStr, OsString},
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};

use self::user::UserSettings;
use crate::{
    JailSpec, files,
    layout::{Layout, Trace},
};

/// The machine's own git, which is run only as plumbing: with no hooks, no monitor and no transport.
pub(crate) struct Git {
    program: PathBuf,
    env: Vec<(OsString, OsString)>,
    pub user: UserSettings,
}

impl Git {
    /// Finds a git program that no command could have written. The system's git is tried first, since a wrapper on
    /// `PATH` may need more environment variables.
    pub fn find(spec: &JailSpec, layout: &Layout) -> Option<Self> {
        let path = spec.git_env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value);
        let listed = path.into_iter().flat_map(env::split_paths).filter(|folder| folder.is_absolute());
        let is_trusted = |program: &PathBuf| {
            Trace::of(program).is_ok_and(|Trace { real, links }| {
                real.metadata().is_ok_and(|facts| facts.is_file() && facts.mode() & 0o111 != 0)
                    && !layout.is_writable(&real)
                    && !links.iter().any(|(link, _)| layout.is_writable(link))
            })
        };
        let folders = ["/usr/local/bin", "/usr/bin"].map(PathBuf::from).into_iter().chain(listed);
        let program = folders.map(|folder| folder.join("git")).find(is_trusted)?;
        let env = spec.git_env.iter().filter(|(name, _)| name != "PATH").cloned().collect();
        let git = Self { program, env, user: UserSettings::default() };
        Some(Self { user: UserSettings::read(&git), ..git })
    }

    /// Fails if this git cannot read the repository, in which case no work could be carried out to that repository.
    pub fn check(&self, folder: &Path) -> Result<()> {
        self.at(folder).args(["rev-parse", "--git-dir"]).run().map(drop)
    }

    /// Returns the object id that a regular file's bytes have in the repository `folder`.
    fn object_of(&self, folder: &Path, file: &Path) -> Option<Vec<u8>> {
        let call = self.at(folder).args(["hash-object", "--no-filters", "--stdin"]);
        Some(call.run_with(&files::read(file)?).ok()?.trim_ascii_end().into())
    }

    /// The caller's home folder, which git's settings write as `~`.
    fn home(&self) -> Option<&Path> {
        self.variable("HOME")
    }

    fn variable(&self, name: &str) -> Option<&Path> {
        self.env.iter().find(|(known, _)| known == name).map(|(_, value)| Path::new(value))
    }

    /// Prepares a git command that runs outside any repository.
    fn alone(&self) -> GitCommand {
        let mut command = Command::new(&self.program);
        command.env_clear().envs(self.env.iter().cloned()).current_dir("/");
        command.env("GIT_DIR", "/dev/null").env("GIT_ALLOW_PROTOCOL", "").env("GIT_NO_LAZY_FETCH", "1");
        command.env("GIT_NO_REPLACE_OBJECTS", "1").env("GIT_LITERAL_PATHSPECS", "1");
        command.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
        GitCommand(command)
    }

    /// Prepares a git command that runs in the git folder `folder`, and sees no checkout.
    fn at(&self, folder: &Path) -> GitCommand {
        let GitCommand(mut command) = self.alone();
        command.env("GIT_DIR", folder).env("GIT_WORK_TREE", folder).current_dir(folder);
        GitCommand(command)
    }
}

struct GitCommand(Command);

impl GitCommand {
    fn env(mut self, name: &str, value: &Path) -> Self {
        self.0.env(name, value);
        self
    }

    fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(arguments);
        self
    }

    fn run(self) -> Result<Vec<u8>> {
        self.run_with(b"")
    }

    fn run_with(mut self, input: &[u8]) -> Result<Vec<u8>> {
        self.0.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.0.spawn().context("cannot start git")?;
        let mut feed = child.stdin.take().context("git has no input")?;
        // With no input, no thread is started. The helper makes such calls before it forks, and must
        // have only one thread at the fork.
        let output = if input.is_empty() {
            drop(feed);
            child.wait_with_output()
        } else {
            thread::scope(|scope| {
                scope.spawn(move || feed.write_all(input));
                child.wait_with_output()
            })
        }?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "git says: {}", complaint.lines().next().unwrap_or("nothing"));
        Ok(output.stdout)
    }
}

/// Splits the output of a git command that was given `-z` into its records.
fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}

fn split_once(bytes: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = bytes.splitn(2, |byte| *byte == at);
    parts.next().zip(parts.next())
}

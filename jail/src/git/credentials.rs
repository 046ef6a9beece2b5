//! Takes the caller's credentials out of a copy's settings. A clone by a URL with a token in it leaves the token there,
//! and so do the checkouts of CI systems.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;

use super::{Git, config, copy::RepositoryCopy};
use crate::files::{self, children};

/// A user name of this length is taken for a token, as GitHub and GitLab take it.
const SHORTEST_TOKEN: usize = 20;
const LARGEST_SETTINGS: u64 = 1 << 20;

impl RepositoryCopy {
    /// The base is changed too, so that the real settings stay as they are. A credential that is the value of one of
    /// the command's variables, `env`, stays. It is a placeholder, or the command has it anyway.
    pub fn withhold_credentials(&self, git: &Git, env: &[(OsString, OsString)]) -> Result<()> {
        // Any small file at the top may be one that the settings include.
        let base = self.base();
        let of_worktrees =
            children(&base.join("worktrees")).into_iter().map(|linked| linked.join("config.worktree"));
        let is_small = |file: &PathBuf| {
            file.symlink_metadata().is_ok_and(|facts| facts.is_file() && facts.len() <= LARGEST_SETTINGS)
        };
        for file in children(&base).into_iter().chain(of_worktrees).filter(is_small) {
            self.withhold_in(file, git, env)?;
        }
        Ok(())
    }

    fn withhold_in(&self, file: PathBuf, git: &Git, env: &[(OsString, OsString)]) -> Result<()> {
        let text = String::from_utf8_lossy(&files::read(&file).unwrap_or_default()).to_lowercase();
        // Most settings hold none, and asking git takes time.
        if !text
            .lines()
            .any(|line| line.contains("extraheader") || line.contains("://") && line.contains('@'))
        {
            return Ok(());
        }
        let is_given = |secret: &str| env.iter().any(|(_, value)| value == secret);
        for (key, values) in config::read(git, &file).unwrap_or_default() {
            let section = key.rsplit_once('.').map_or("", |(section, _)| section);
            if without_credential(section, &is_given).is_some() {
                // An earlier key of the same section may have removed it.
                git.alone()
                    .args(["config", "--file"])
                    .args([&file])
                    .args(["--remove-section", "--", section])
                    .run()
                    .ok();
            } else if key.starts_with("http.") && key.ends_with(".extraheader") {
                config::set(git, &file, &key, &[])?;
            } else {
                let cleaned =
                    |value: &String| without_credential(value, &is_given).unwrap_or_else(|| value.clone());
                let cleaned: Vec<_> = values.iter().map(cleaned).collect();
                if cleaned != values {
                    config::set(git, &file, &key, &cleaned)?;
                }
            }
        }
        Ok(files::copy(&file, &self.inside().join(file.strip_prefix(self.base())?))?)
    }
}

/// Returns `text` without the user and password of its URL, or `None` if it has no credential to take out.
fn without_credential(text: &str, is_given: &dyn Fn(&str) -> bool) -> Option<String> {
    let (scheme, rest) = text.split_once("://").filter(|(scheme, _)| !scheme.ends_with("ssh"))?;
    let (user, _) = rest.split('/').next()?.rsplit_once('@')?;
    let is_secret = match user.split_once(':') {
        Some((token, "" | "x-oauth-basic")) => !is_given(token),
        Some((_, password)) => !is_given(password),
        None => user.len() >= SHORTEST_TOKEN && !is_given(user),
    };
    is_secret.then_some(format!("{scheme}://{}", rest.get(user.len() + 1..)?))
}

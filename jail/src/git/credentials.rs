//! Takes the caller's credentials out of a copy's settings. A clone by a URL with a token in it leaves the token there,
//! and so do the checkouts of CI systems.

use std::ffi::OsString;

use anyhow::Result;

use super::{Git, config, copy::RepositoryCopy};
use crate::files;

/// A user name of this length is taken for a token, as GitHub and GitLab take it.
const SHORTEST_TOKEN: usize = 20;

impl RepositoryCopy {
    /// The base is changed too, so that the real settings stay as they are. A credential that is the value of one of
    /// the command's variables, `env`, stays. It is a placeholder, or the command has it anyway.
    pub fn withhold_credentials(&self, git: &Git, env: &[(OsString, OsString)]) -> Result<()> {
        let file = self.base().join("config");
        let text = String::from_utf8_lossy(&files::read(&file).unwrap_or_default()).to_lowercase();
        // Most settings hold none, and asking git takes time.
        if !text
            .lines()
            .any(|line| line.contains("extraheader") || line.contains("://") && line.contains('@'))
        {
            return Ok(());
        }
        let is_given = |secret: &str| env.iter().any(|(_, value)| value == secret);
        for (key, values) in config::read(git, &file)? {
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
        Ok(files::copy(&file, &self.inside().join("config"))?)
    }
}

/// Returns `text` without the user and password of its URL, or `None` if it has no credential to take out.
fn without_credential(text: &str, is_given: &dyn Fn(&str) -> bool) -> Option<String> {
    let (scheme, rest) = text.split_once("://").filter(|(scheme, _)| !scheme.ends_with("ssh"))?;
    let (user, _) = rest.split('/').next()?.rsplit_once('@')?;
    let is_secret = match user.split_once(':') {
        Some((name, password)) => !is_given(name) && !is_given(password),
        None => user.len() >= SHORTEST_TOKEN && !is_given(user),
    };
    is_secret.then_some(format!("{scheme}://{}", rest.get(user.len() + 1..)?))
}

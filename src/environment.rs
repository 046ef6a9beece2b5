//! Reads values that are too secret for the settings file, from a variable `NAME` or from the file that
//! `NAME_FILE` names.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, bail};

pub const DATABASE_URL: &str = "LOCKKEEPER_DATABASE_URL";

pub fn read(name: &str) -> Result<Option<String>> {
    let text = match (env::var_os(name), file_of(name)) {
        (Some(_), Some(_)) => bail!("set {name} or {name}_FILE, not both"),
        (Some(text), None) => text.to_string_lossy().into_owned(),
        (None, Some(path)) => lockkeeper_config::read_key_file(&path)
            .with_context(|| format!("{name}_FILE: cannot read {}", path.display()))?,
        (None, None) => return Ok(None),
    };
    Ok(Some(text.trim().to_owned()))
}

pub fn file_of(name: &str) -> Option<PathBuf> {
    env::var_os(format!("{name}_FILE")).map(PathBuf::from)
}

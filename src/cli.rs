//! Implements the commands that work through the API, and the helpers that they share.

pub mod address;
pub mod alert;
pub mod approval;
pub mod audit;
pub mod authority;
mod client;
pub mod configuration;
pub mod connector;
pub mod console;
pub mod examples;
pub mod key;
pub mod list;
pub mod master_key;
pub mod org;
pub mod output;
pub mod policy;
mod prompt;
pub mod reference;
pub mod report;
pub mod secret;
pub mod session;
pub mod usage;
pub mod webhook;

use std::{
    env, fmt, fs, io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Args, Subcommand};
use lockkeeper_broker::without_nulls as given;
use lockkeeper_config::{Diagnostic, Diagnostics, Settings};
use url::Url;

use crate::{
    data_dir::DataDir,
    environment::{self, DATABASE_URL},
};

#[derive(Args)]
pub struct With<C: Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub context: Context,
}

/// Which server to talk to, and as whom. A key is never an argument, where other users could read it.
#[derive(Args)]
#[command(
    next_help_heading = "Server",
    after_help = "The key is LOCKKEEPER_KEY. Without it, the operator's key makes a short-lived one for --org."
)]
pub struct Context {
    /// The API's URL [default: that of the server in the data folder]
    #[arg(long, global = true, value_name = "URL", env = "LOCKKEEPER_API", hide_env_values = true, value_parser = client::api_url)]
    api: Option<Url>,
    /// The organisation, by name or id, when working with the operator's key [default: default]
    #[arg(long, global = true, env = "LOCKKEEPER_ORG", hide_env_values = true)]
    org: Option<String>,
    /// The server's settings file, which names its data folder
    #[arg(long, global = true, value_name = "FILE", env = "LOCKKEEPER_CONFIG", hide_env_values = true)]
    config: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

/// A mistake in what the user gave us. The program exits with 2.
#[derive(Debug)]
pub struct BadInput {
    message: String,
    /// The mistakes one by one, if the API has listed them.
    problems: Vec<Diagnostic>,
}

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for BadInput {}

pub fn bad_input(message: impl ToString) -> anyhow::Error {
    BadInput { message: message.to_string(), problems: Vec::new() }.into()
}

/// Reads a file, or standard input for `-`, and parses it with `read`. Each problem is reported with the file's name.
pub fn read_file<T>(path: &Path, read: impl FnOnce(&str) -> Result<T, Diagnostics>) -> Result<T> {
    let text = match path.to_str() {
        Some("-") => lockkeeper_config::read_text(io::stdin()),
        _ => lockkeeper_config::read_text(
            fs::File::open(path).map_err(|error| bad_input(format!("{}: {error}", path.display())))?,
        ),
    };
    text.and_then(|text| read(&text)).map_err(|problems| {
        bad_input(
            problems.0.iter().map(|problem| format!("{}: {problem}\n", path.display())).collect::<String>(),
        )
    })
}

pub fn read_settings(path: Option<&Path>) -> Result<Settings> {
    let read = |path: &Path| read_file(path, |text| Settings::read(text, path.parent().unwrap_or(path)));
    let mut settings = path.map(read).transpose()?.unwrap_or_default();
    if let Some(url) = environment::read(DATABASE_URL)? {
        if !Settings::is_database_url(&url) || settings.database_url.is_some() {
            return Err(bad_input(format!(
                "{DATABASE_URL}: write postgres://USER@HOST/DATABASE, and leave database_url out of the settings"
            )));
        }
        settings.database_url = Some(url);
    }
    Ok(settings)
}

/// Quotes `text` as one word of a POSIX shell.
pub fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:@,".contains(&byte))
    {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Returns a shell command that starts this program from any folder, with these settings and this data folder.
pub fn own_command(config: Option<&Path>, folder: &DataDir) -> String {
    let absolute = |path: &Path| {
        shell_word(&std::path::absolute(path).unwrap_or_else(|_| path.into()).to_string_lossy())
    };
    let program = env::args().next().unwrap_or_else(|| "lockkeeper".into());
    let program = if program.contains('/') { absolute(program.as_ref()) } else { shell_word(&program) };
    let data = env::var_os("LOCKKEEPER_DATA_DIR")
        .map(|_| format!("LOCKKEEPER_DATA_DIR={} ", absolute(folder.path())));
    let config = config.map(|file| format!("LOCKKEEPER_CONFIG={} ", absolute(file)));
    data.into_iter().chain(config).chain([program]).collect()
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE")
}

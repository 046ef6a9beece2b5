//! Implements `lockkeeper profile`, which prints profiles.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use super::{BUILT_IN, Profile, Source};
use crate::cli::{
    output::{say, say_json, table},
    read_file,
};

#[derive(Subcommand)]
pub enum ProfileCommand {
    /// Name the built-in profiles, and the variables that each needs
    List {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Print a profile, to copy and change. A file of your own is checked first
    Show {
        /// A built-in profile's name, or a file
        #[arg(value_name = "NAME|FILE")]
        profile: PathBuf,
        /// Print only its rules, as `lockkeeper list set` takes them
        #[arg(long)]
        rules: bool,
    },
}

pub fn run(command: ProfileCommand) -> Result<()> {
    match command {
        ProfileCommand::List { json } => list(json),
        ProfileCommand::Show { profile, rules } => {
            let source = Source::of(&profile, "".as_ref())?;
            let profile = source.read()?;
            match source {
                _ if rules => profile.rules().try_for_each(say),
                Source::BuiltIn(text) => say(text.trim_end()),
                Source::File(path) => say(read_file(&path, |text| Ok(text.trim_end().to_owned()))?),
            }
        }
    }
}

fn list(as_json: bool) -> Result<()> {
    let mut items = Vec::new();
    let mut rows = vec![["NAME", "NEEDS", "FOR"].map(String::from).to_vec()];
    for (name, text) in BUILT_IN {
        let Profile { description, secrets, .. } = Profile::read(text)?;
        let variables = Vec::from_iter(secrets.into_keys());
        items.push(json!({"name": name, "variables": variables, "description": description}));
        rows.push(vec![name.into(), variables.join(", "), description]);
    }
    if as_json { say_json(&items.into()) } else { say(table(rows.into_iter())) }
}

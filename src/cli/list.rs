use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use lockkeeper_config::read_list;
use lockkeeper_policy::{Role, Rule};
use serde::Deserialize;
use serde_json::json;

use super::{
    Context,
    output::{Column, say, say_json},
    read_file,
};

const COLUMNS: [Column; 3] = [("name", "/name"), ("owner", "/owner"), ("rules", "/size")];

#[derive(Subcommand)]
pub enum Command {
    /// Define or replace a list, from a file with one rule a line
    Set { name: String, file: PathBuf },
    /// Name the lists that the policy can use
    #[command(alias = "list")]
    All,
    /// Print a list's rules
    Show { name: String },
    /// Delete a list that the policy does not use
    Delete { name: String },
}

pub fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.as_member(Role::Admin)?;
    match command {
        Command::Set { name, file } => {
            let body = json!({"rules": read_file(&file, read_list)?});
            context.print_one(&client.send(Method::PUT, &["lists", &name], Some(&body))?, &COLUMNS)
        }
        Command::All => {
            let when_empty = "No lists. `lockkeeper list set NAME FILE` defines one.";
            context.print_list(&client.list(&["lists"], &[])?, &COLUMNS, when_empty)
        }
        Command::Show { name } => match client.send(Method::GET, &["lists", &name], None)? {
            list if context.json => say_json(&list),
            list => Vec::<Rule>::deserialize(list.get("rules").unwrap_or(&list))?.iter().try_for_each(say),
        },
        Command::Delete { name } => {
            client.send(Method::DELETE, &["lists", &name], None)?;
            context.print_done(format!("Deleted {name}."))
        }
    }
}

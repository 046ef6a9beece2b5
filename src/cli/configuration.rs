//! Implements `lockkeeper apply`, `export` and `schema`, which keep an organisation's configuration in files.

mod files;

use std::{
    fs,
    io::{IsTerminal, stdout},
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use clap::{Args, ValueEnum};
use http::Method;
use lockkeeper_config::{Diagnostic, Settings};
use lockkeeper_control::{ItemAction, ItemChange, configuration_schema};
use lockkeeper_policy::{Difference, Role};
use serde::Deserialize;
use serde_json::Value;

use self::files::Files;
use super::{
    BadInput, Context, bad_input,
    client::ApiRequest,
    output::{cell, printable, say, say_json},
    policy::print_replay,
};

/// The most values that are printed of each side of a difference.
const MOST_VALUES: usize = 50;
const EXPORT_HEADING: &str = "\
# For `lockkeeper apply`. A value that reads `stored: true` is confidential, and stays as it is. To change it, or to
# apply this file elsewhere, write {env: NAME} or {file: PATH} in its place.
";

#[derive(Args)]
pub struct ApplyArgs {
    /// YAML files, folders of them, or - for standard input
    #[arg(required = true, value_name = "FILE|FOLDER")]
    paths: Vec<PathBuf>,
    /// Show what would change, and what that would do to the last week's traffic
    #[arg(long)]
    dry_run: bool,
    /// Delete the lists, secrets, connectors, reviews and webhooks that the files do not name
    #[arg(long)]
    prune: bool,
    /// Print a new webhook's signing secret even if the output is no terminal, and so may be a log
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    context: Context,
}

#[derive(Args)]
pub struct ExportArgs {
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    context: Context,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FileKind {
    /// The files of `apply`
    Apply,
    /// The operator's settings
    Settings,
}

#[derive(Deserialize)]
struct Reply {
    changes: Vec<ItemChange>,
    unnamed: Vec<String>,
    warnings: Vec<Diagnostic>,
    replay: Option<Value>,
}

pub fn apply(ApplyArgs { paths, dry_run, prune, show_secrets, context }: ApplyArgs) -> Result<()> {
    let files = Files::read(&paths)?;
    let query = [("dry_run", dry_run.to_string()), ("prune", prune.to_string())];
    let body = files.merged();
    let call =
        ApiRequest { body: Some(&body), query: &query, ..ApiRequest::new(Method::POST, &["configuration"]) };
    let mut reply = context.as_member(Role::Admin)?.call(&call).map_err(|error| located(error, &files))?.body;
    withhold_urls(&mut reply, &files);
    if !show_secrets && !stdout().is_terminal() {
        withhold_secrets(&mut reply);
    }
    let Reply { changes, unnamed, warnings, replay } = Reply::deserialize(&reply)?;
    for warning in &warnings {
        eprintln!("warning: {}", printable(&files.locate(warning)));
    }
    if context.json {
        return say_json(&reply);
    }
    changes.iter().try_for_each(print_change)?;
    if let Some(replay) = replay.as_ref().filter(|replay| cell(replay, "/hosts") != "0") {
        say("")?;
        print_replay(&context, replay)?;
        say("")?;
    }
    if !unnamed.is_empty() {
        say(format_args!(
            "Kept, though no file names them (--prune deletes them): {}",
            printable(&unnamed.join(", "))
        ))?;
    }
    match changes.len() {
        0 => say("No changes: the organisation matches the files."),
        count if dry_run => {
            say(format_args!("This was a dry run, and nothing was applied. Changes: {count}."))
        }
        count => say(format_args!("Applied. Changes: {count}.")),
    }
}

pub fn export(ExportArgs { output, context }: ExportArgs) -> Result<()> {
    let all = context.as_member(Role::Admin)?.page(&["configuration"], &[])?;
    let text = if context.json {
        format!("{all:#}\n")
    } else {
        format!("{EXPORT_HEADING}{}", serde_saphyr::to_string(&all)?)
    };
    match output {
        Some(path) => fs::write(&path, text).with_context(|| format!("cannot write {}", path.display())),
        None => say(text.trim_end()),
    }
}

pub fn print_schema(kind: FileKind) -> Result<()> {
    say_json(&match kind {
        FileKind::Apply => configuration_schema(),
        FileKind::Settings => Settings::schema(),
    })
}

/// Gives each mistake that the API has found its file and line.
fn located(error: anyhow::Error, files: &Files) -> anyhow::Error {
    match error.downcast_ref::<BadInput>().filter(|bad| !bad.problems.is_empty()) {
        Some(bad) => {
            let lines = bad.problems.iter().map(|problem| printable(&files.locate(problem)) + "\n");
            bad_input(lines.collect::<String>() + "nothing was applied")
        }
        None => error,
    }
}

fn withhold_urls(reply: &mut Value, files: &Files) {
    for change in reply.get_mut("changes").and_then(Value::as_array_mut).into_iter().flatten() {
        if !change.get("item").and_then(Value::as_str).is_some_and(|item| files.hides_url_of(item)) {
            continue;
        }
        let differences = change.get_mut("differences").and_then(Value::as_array_mut).into_iter().flatten();
        for difference in differences.filter(|found| found.get("field").is_some_and(|field| field == "url")) {
            for side in ["/removed/0", "/added/0"] {
                if let Some(url) = difference.pointer_mut(side) {
                    *url = ItemChange::HIDDEN.into();
                }
            }
        }
    }
}

fn withhold_secrets(reply: &mut Value) {
    let changes = reply.get_mut("changes").and_then(Value::as_array_mut).into_iter().flatten();
    for change in changes.filter_map(Value::as_object_mut) {
        if change.shift_remove("secret").is_some() {
            let item = change.get("item").and_then(Value::as_str).unwrap_or_default();
            eprintln!(
                "note: the signing secret of {} is printed only on a terminal, or with --show-secrets; `lockkeeper webhook set --new-secret` makes another",
                printable(item)
            );
        }
    }
}

fn print_change(ItemChange { item, action, differences, secret }: &ItemChange) -> Result<()> {
    let verb = match action {
        ItemAction::Add => "add",
        ItemAction::Change => "change",
        ItemAction::Delete => "delete",
    };
    say(format_args!("{verb} {}", printable(item)))?;
    for Difference { field, removed, added } in differences {
        let field = printable(field);
        for (sign, values) in [('-', removed), ('+', added)] {
            for value in values.iter().take(MOST_VALUES) {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                say(format_args!("  {sign} {field}: {}", printable(&text)))?;
            }
            if values.len() > MOST_VALUES {
                say(format_args!(
                    "  {sign} {field}: {} more, which --json lists",
                    values.len() - MOST_VALUES
                ))?;
            }
        }
    }
    match secret {
        Some(secret) => say(format_args!("  signing secret, shown only now: {}", printable(secret))),
        None => Ok(()),
    }
}

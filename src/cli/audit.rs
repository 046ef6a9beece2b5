mod filter;
pub(super) mod packages;
mod rows;
mod source;
mod verify;

use std::{
    io::{BufWriter, Write, stdout},
    path::{Path, PathBuf},
    process::ExitCode,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context as _, Result};
use clap::Subcommand;
use serde_json::Value;

use self::{
    filter::FilterArgs,
    rows::{HEADINGS, line, row},
    source::TrailSource,
};
use super::{
    Context,
    client::read_pages,
    output::{Column, cell, say, say_json, table},
};
use crate::progress;

const TOTALS: [Column; 5] = [
    ("requests", "/requests"),
    ("calls", "/calls"),
    ("refusals", "/refusals"),
    ("up", "/bytes_up"),
    ("down", "/bytes_down"),
];

#[derive(Subcommand)]
pub enum AuditCommand {
    /// Print the latest records, oldest first
    List {
        #[command(flatten)]
        filter: FilterArgs,
        /// How many
        #[arg(long, short = 'n', default_value_t = 50)]
        limit: usize,
    },
    /// Print the latest records, and then each new one. With --json, one object a line
    Tail {
        #[command(flatten)]
        filter: FilterArgs,
        /// How many to begin with
        #[arg(long, short = 'n', default_value_t = 10)]
        limit: usize,
    },
    /// Add up requests, calls, refusals and bytes, over whole hours
    Totals {
        /// What each row stands for
        #[arg(long, default_value = "host", value_parser = ["host", "actor", "hour"])]
        by: String,
        #[command(flatten)]
        filter: FilterArgs,
        /// How many rows
        #[arg(long, short = 'n', default_value_t = 100)]
        limit: usize,
    },
    /// List the sessions that have fetched a package, or one version of it
    Packages {
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Write out the trail, oldest first. JSON Lines are signed, unless there is a filter beside --since and --until
    Export {
        /// unsigned is JSON Lines of exactly what matches [default: csv for a FILE that ends so, and otherwise jsonl]
        #[arg(long, value_parser = ["jsonl", "csv", "unsigned"])]
        format: Option<String>,
        /// The file to write [default: standard output]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        filter: FilterArgs,
    },
    /// Print a signature of the trail up to now, to keep for `verify --extends`
    Signature,
    /// Verify an export offline. Exit 0 if it is intact, and 1 with the first bad place if not
    Verify(verify::VerifyArgs),
}

pub fn run(context: &Context, command: AuditCommand) -> Result<ExitCode> {
    let source = || TrailSource::open(context);
    match command {
        AuditCommand::Verify(options) => return verify::run(options, context.json),
        AuditCommand::List { filter, limit } => list(context, &source()?, &filter.query(), limit)?,
        AuditCommand::Tail { filter, limit } => tail(context, &source()?, &filter.query(), limit)?,
        AuditCommand::Totals { by, filter, limit } => totals(context, &source()?, by, filter.query(), limit)?,
        AuditCommand::Export { format, output, filter } => {
            export(&source()?, format, output.as_deref(), filter.query())?
        }
        AuditCommand::Packages { filter } => packages::search(context, &source()?, &filter.query())?,
        AuditCommand::Signature => say(source()?.signature()?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(context: &Context, source: &TrailSource, filter: &[(&str, String)], limit: usize) -> Result<()> {
    let (mut records, page) = read_pages(limit, filter, |query| source.records(query))?;
    if page.get("complete") == Some(&false.into()) {
        eprintln!(
            "warning: a flood has left refusals that are not counted by host, and some may be this host's"
        );
    }
    records.reverse();
    match context.json {
        true => say_json(&records.into()),
        false if records.is_empty() => say("No records match."),
        false => say(table([HEADINGS.map(String::from).to_vec()].into_iter().chain(records.iter().map(row)))),
    }
}

fn tail(context: &Context, source: &TrailSource, filter: &[(&str, String)], limit: usize) -> Result<()> {
    let (mut records, mut page) = read_pages(limit, filter, |query| source.records(query))?;
    records.reverse();
    let mut cursor = cell(&page, "/end");
    loop {
        records.iter().try_for_each(|record| if context.json { say(record) } else { say(line(record)) })?;
        page = source.records(
            &[filter, &[("order", "oldest".into()), ("limit", "1000".into()), ("cursor", cursor)]].concat(),
        )?;
        records = page.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        cursor = cell(&page, if page.get("next").is_some_and(Value::is_string) { "/next" } else { "/end" });
        if records.is_empty() {
            sleep(Duration::from_millis(300));
        }
    }
}

fn totals(
    context: &Context,
    source: &TrailSource,
    by: String,
    mut query: Vec<(&str, String)>,
    limit: usize,
) -> Result<()> {
    let heading = ["host", "actor"].into_iter().find(|known| *known == by).unwrap_or("hour");
    query.push(("by", by));
    let (totals, page) = read_pages(limit, &query, |query| source.totals(query))?;
    if page.get("complete") == Some(&false.into()) {
        eprintln!(
            "warning: not all is counted: there were too many names or records, or a flood of refusals (the host *); try a shorter range"
        );
    }
    for (end, word) in [("since", "from"), ("until", "until")] {
        if let Some(hour) = page.get(end).and_then(Value::as_str) {
            eprintln!("Totals go by whole hours, so these are counted {word} {hour}.");
        }
    }
    context.print_list(&totals, &[&[(heading, "/name")], &TOTALS[..]].concat(), "No records match.")
}

fn export(
    source: &TrailSource,
    format: Option<String>,
    output: Option<&Path>,
    mut query: Vec<(&str, String)>,
) -> Result<()> {
    let is_csv = output.and_then(Path::extension).is_some_and(|ending| ending.eq_ignore_ascii_case("csv"));
    let format = format.unwrap_or_else(|| if is_csv { "csv" } else { "jsonl" }.into());
    if format == "jsonl" && query.iter().any(|(name, _)| !matches!(*name, "since" | "until")) {
        eprintln!("note: a filtered export is not signed, since it has gaps");
    } else if format == "jsonl" && !query.is_empty() {
        eprintln!(
            "note: a signed export is widened to the nearest signatures; --format unsigned gives just the range"
        );
    }
    query.push(("format", format));
    let meter = progress::writing("Exporting", output);
    let Some(path) = output else {
        let mut out = BufWriter::new(meter.wrap_write(stdout().lock()));
        return source.export(&query, &mut out).and_then(|()| Ok(out.flush()?));
    };
    let unwritable = || format!("cannot write {}", path.display());
    // A pipe or a device must not be replaced by a file.
    if path.exists() && !path.is_file() {
        return source
            .export(&query, &mut meter.wrap_write(std::fs::File::create(path).with_context(unwritable)?));
    }
    // The export goes to a temporary file that is then renamed, so that a failed export leaves no file
    // that looks complete. A link is followed, and stays.
    let file = path.canonicalize().or_else(|_| std::path::absolute(path)).with_context(unwritable)?;
    let mut new = tempfile::NamedTempFile::new_in(file.with_file_name("")).with_context(unwritable)?;
    source.export(&query, &mut meter.wrap_write(&mut new))?;
    new.persist(file).map(drop).with_context(unwritable)
}

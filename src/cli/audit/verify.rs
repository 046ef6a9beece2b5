//! Implements `lockkeeper audit verify`, which needs no server, key or settings.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use lockkeeper_audit::{Cause, Expected, Intact, Signature, Verifier};
use serde_json::json;

use crate::cli::{
    bad_input,
    output::{printable, say, say_json},
};
use crate::progress;

/// The most bytes of one line that are held in memory. No record is nearly this long.
const LONGEST_LINE: u64 = 16 << 20;

#[derive(Args)]
pub struct VerifyArgs {
    /// The export, or - for standard input
    file: PathBuf,
    /// The public key that must have signed it, as `audit signature` prints it
    #[arg(long, value_name = "KEY", value_parser = key)]
    key: Option<String>,
    /// An earlier signature or export, which the trail must still extend. It pins the key too
    #[arg(long, value_name = "FILE")]
    extends: Option<PathBuf>,
}

pub fn run(VerifyArgs { file, key, extends }: VerifyArgs, as_json: bool) -> Result<ExitCode> {
    let earlier = extends.as_deref().map(read_earlier).transpose()?;
    let is_pinned = key.is_some() || earlier.is_some();
    let extended = earlier.as_ref().map(|earlier| earlier.at.clone());
    let mut verifier = Verifier::new(Expected { key, earlier });
    read_lines(&file, |line| verifier.feed(line))?;
    let verdict = verifier.finish();
    match (&verdict, as_json) {
        (Ok(intact), true) => say_json(&json!({"intact": true, "pinned": is_pinned, "verified": intact}))?,
        (Err(broken), true) => say_json(
            &json!({"intact": false, "line": broken.line, "fault": broken.fault, "message": broken.message}),
        )?,
        (Ok(intact), false) => {
            describe(intact, is_pinned, extended).iter().try_for_each(|line| say(printable(line)))?
        }
        (Err(broken), false) => say(printable(&format!("Not intact. At {broken}.")))?,
    }
    Ok(ExitCode::from(u8::from(verdict.is_err())))
}

fn describe(intact: &Intact, is_pinned: bool, extended: Option<String>) -> Vec<String> {
    let Intact { org, key, records, after_seq, starts_at, ends_at, signed_at, gaps } = intact;
    let lines = [
        Some(format!("Intact: {records} records of {org}, signed at {signed_at}.")),
        (*starts_at == Some(Cause::Retention))
            .then(|| format!("The {after_seq} records before these have been pruned.")),
        [starts_at, ends_at]
            .contains(&&Some(Cause::Range))
            .then(|| format!("It is of a range of time, and starts after record {after_seq}.")),
        (*gaps > 0).then(|| {
            format!("A replica stopped without warning {gaps} time(s); the trail_gap records say when.")
        }),
        extended.map(|at| format!("It extends the signature of {at}.")),
        (!is_pinned).then(|| {
            format!("Anyone can sign with a key of their own. To be sure whose this is, add: --key {key}")
        }),
    ];
    lines.into_iter().flatten().collect()
}

fn key(text: &str) -> Result<String, &'static str> {
    let key = text.trim().trim_start_matches("ed25519:");
    (key.len() == 44)
        .then(|| format!("ed25519:{key}"))
        .ok_or("write the `key` that `lockkeeper audit signature` prints")
}

/// Reads a file that holds one signature, in any JSON layout, or else the last signature in an export.
fn read_earlier(path: &Path) -> Result<Signature> {
    let mut last = Vec::new();
    let mut whole = Vec::new();
    read_lines(path, |line| {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if line.starts_with(b"{\"signed\"") {
            line.clone_into(&mut last);
        }
        whole.extend(line.iter().take(4096_usize.saturating_sub(whole.len())));
        true
    })?;
    let signature = serde_json::from_slice(&whole).or_else(|_| serde_json::from_slice(&last));
    signature.ok().filter(Signature::holds).ok_or_else(|| {
        bad_input(format!(
            "{}: this holds no valid signature; keep what `lockkeeper audit signature` prints, or an export",
            path.display()
        ))
    })
}

/// Passes each line of the file to `take`, until the file ends or `take` returns false.
fn read_lines(path: &Path, mut take: impl FnMut(&[u8]) -> bool) -> Result<()> {
    let unreadable = |error| bad_input(format!("{}: {error}", path.display()));
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(unreadable)?)
    };
    let mut source = BufReader::with_capacity(1 << 16, progress::reading("Reading", path).wrap_read(source));
    let mut line = Vec::new();
    // The file may be compressed, or saved by a shell as UTF-16. Neither should be reported as tampering.
    if str::from_utf8(source.fill_buf().map_err(unreadable)?).is_err_and(|error| error.valid_up_to() < 2) {
        return Err(bad_input(format!(
            "{}: this is not UTF-8 text; unpack it, or export it again with -o",
            path.display()
        )));
    }
    while source.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(unreadable)? > 0
        && take(&line)
    {
        line.clear();
    }
    Ok(())
}

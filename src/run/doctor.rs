//! Implements `lockkeeper doctor`, which checks what `run` needs of this machine and says how to mend it.

mod sandbox;
mod way_out;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use lockkeeper_policy::address::ConnectBy;
use rustix::fs::{Access, access, statvfs};
use serde::Serialize;
use serde_json::json;

use crate::{
    cli::{
        output::{say, say_json},
        read_settings, shell_word,
    },
    data_dir::DataDir,
};

const LEAST_FREE_BYTES: u64 = 50 << 20;

#[derive(Args)]
pub struct DoctorArgs {
    /// The host that is sent one HTTPS request, to check the way out
    #[arg(default_value = "example.org")]
    host: String,
    /// The settings file, for its data folder and network
    #[arg(long, value_name = "FILE", env = "LOCKKEEPER_CONFIG", hide_env_values = true)]
    config: Option<PathBuf>,
    /// How a parent proxy is asked to connect, as for `run`: address or name
    #[arg(long, value_name = "HOW")]
    connect_by: Option<ConnectBy>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    found: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    mend: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// `run` works, but lacks something.
    Warning,
    Failed,
}

impl Check {
    fn ok(name: &'static str, found: impl ToString) -> Self {
        Self { name, status: Status::Ok, found: found.to_string(), mend: None }
    }

    fn warning(name: &'static str, found: impl ToString, mend: impl ToString) -> Self {
        Self { status: Status::Warning, mend: Some(mend.to_string()), ..Self::ok(name, found) }
    }

    fn failed(name: &'static str, found: impl ToString, mend: impl ToString) -> Self {
        Self { status: Status::Failed, ..Self::warning(name, found, mend) }
    }
}

pub fn run(options: &DoctorArgs) -> Result<ExitCode> {
    let settings = read_settings(options.config.as_deref())?;
    let target = way_out::target_of(&options.host)?;
    let mut checks = sandbox::checks()?;
    checks.push(data_folder(&std::path::absolute(DataDir::of(&settings)?.path())?));
    checks.push(way_out::check(&settings, options.connect_by, &target)?);
    let is_well = checks.iter().all(|check| check.status != Status::Failed);
    if options.json {
        say_json(&json!({"ok": is_well, "checks": checks}))?;
    } else {
        checks.iter().try_for_each(print)?;
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(Check { name, status, found, mend }: &Check) -> Result<()> {
    let status = match status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
    };
    say(format_args!("{status:8} {name:17} {found}"))?;
    mend.iter().flat_map(|mend| mend.lines()).try_for_each(|line| say(format_args!("{:27}{line}", "")))
}

/// Changes nothing, so a folder that is yet to be made is judged by the nearest one above it.
fn data_folder(path: &Path) -> Check {
    const NAME: &str = "data folder";
    let word = |path: &Path| shell_word(&path.to_string_lossy());
    let elsewhere = "set LOCKKEEPER_DATA_DIR to another folder";
    let nearest = path.ancestors().find(|above| above.exists()).unwrap_or(path);
    if !nearest.is_dir() {
        return Check::failed(
            NAME,
            format!("{} is not a folder", word(nearest)),
            format!("Remove it, or {elsewhere}."),
        );
    }
    let files = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    // A key may well be read-only.
    let mut written =
        files.filter(|file| file.extension().is_none_or(|ending| ending != "key")).chain([nearest.into()]);
    if let Some(closed) = written.find(|file| access(file, Access::READ_OK | Access::WRITE_OK).is_err()) {
        let mend = format!("Make it yours, as with `sudo chown -R $USER {}`, or {elsewhere}.", word(&closed));
        let mend = if nearest == path { mend } else { format!("Make {}, or {elsewhere}.", word(path)) };
        return Check::failed(NAME, format!("you cannot write to {}", word(&closed)), mend);
    }
    if statvfs(nearest).is_ok_and(|space| space.f_bavail.saturating_mul(space.f_frsize) < LEAST_FREE_BYTES) {
        return Check::failed(
            NAME,
            format!("the disk of {} is full", word(path)),
            format!("Free 50 MiB or more, or {elsewhere}."),
        );
    }
    match path.metadata() {
        Ok(facts) if facts.mode() & 0o077 != 0 => Check::warning(
            NAME,
            format!("other users can look into {}", word(path)),
            format!("chmod 700 {}", word(path)),
        ),
        Ok(_) => Check::ok(NAME, word(path)),
        Err(_) => Check::ok(NAME, format!("{} will be made at the first run", word(path))),
    }
}

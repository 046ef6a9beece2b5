//! Turns `--packages` into rules and secrets, from the caller's own pip and npm settings.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{Write, stderr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    str::FromStr,
};

use anyhow::Result;
use lockkeeper_audit::{RecordSearch, Trail};
use lockkeeper_control::{EphemeralSession, NewSecret};
use lockkeeper_credentials::SecretValue;
use lockkeeper_packages::{Caller, ConfiguredIndex, IndexLogin, decoded_path};
use lockkeeper_policy::{HumanDuration, Invalid, PackageIndex, PackageKind, PackageRule, Rule};
use serde_json::Value;

use super::RunArgs;
use crate::cli::{
    bad_input,
    output::{cell, table},
};

const LATEST_RECORDS: usize = 5000;
const MOST_HIDDEN: usize = 20;

/// One `--packages`: a kind of index, and perhaps its URL.
#[derive(Clone)]
pub struct PackagesArg(PackageKind, Option<String>);

#[derive(Default)]
pub struct FromInstallers {
    pub rules: Vec<Rule>,
    pub secrets: Vec<(String, NewSecret)>,
}

/// The caller, with a `PATH` that leaves out every folder which a sandbox could have written to.
struct OwnSettings {
    path: Vec<PathBuf>,
}

impl FromStr for PackagesArg {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (kind, url) =
            text.split_once('=').map_or((text, None), |(kind, url)| (kind, Some(url.to_owned())));
        Ok(Self(kind.parse()?, url))
    }
}

pub fn read(options: &RunArgs) -> Result<FromInstallers> {
    let mut found = FromInstallers::default();
    for PackagesArg(kind, url) in &options.packages {
        let indexes = match url {
            Some(url) => vec![ConfiguredIndex { url: url.clone(), ..ConfiguredIndex::default() }],
            None => kind.ecosystem().configured_indexes(&OwnSettings::new(options)?),
        };
        if indexes.is_empty() {
            return Err(bad_input(format!(
                "--packages {kind}: your settings name no index; write --packages {kind}=URL"
            )));
        }
        for index in indexes {
            found
                .add(*kind, index, options.min_age)
                .map_err(|why| bad_input(format!("--packages {kind}: {why}")))?;
        }
    }
    Ok(found)
}

impl FromInstallers {
    fn add(
        &mut self,
        kind: PackageKind,
        configured: ConfiguredIndex,
        min_age: Option<HumanDuration>,
    ) -> Result<(), Invalid> {
        let ConfiguredIndex { url, allow, deny, login } = configured;
        let (url, in_url) = without_login(&url);
        let allow = Some(allow).filter(|names| !names.is_empty());
        let index = PackageIndex::new(kind, &url)?;
        let rule = Rule::of_packages(PackageRule::new(index.clone(), min_age, allow, Some(deny))?)?;
        if let Some(IndexLogin { username, secret }) = in_url.or(login) {
            if !url.starts_with("https:") {
                return Err(Invalid(format!("a password or token goes only under TLS, and {url} has none")));
            }
            let secret = |paths| {
                let value = SecretValue::read(&secret)
                    .map_err(|why| Invalid(format!("the login for {url}: {why}")))?;
                let hosts = vec![Rule { paths, ..Rule::plain(rule.host.clone(), rule.port) }];
                Ok(NewSecret {
                    value: Some(value),
                    hosts,
                    username: username.clone(),
                    ..NewSecret::default()
                })
            };
            // A login goes to all of its host, since the files are often beside the index. The earlier secret wins, so
            // an index that shares its host with another gets one for its own path too.
            let is_shared =
                self.secrets.iter().flat_map(|(_, new)| &new.hosts).any(|earlier| earlier.host == rule.host);
            let name = format!("{kind}-index-{}", self.secrets.len() + 1);
            if is_shared {
                self.secrets.insert(0, (name, secret(vec![format!("{}**", index.url().path()).parse()?])?));
            } else {
                self.secrets.push((name, secret(Vec::new())?));
            }
        }
        self.rules.push(rule);
        Ok(())
    }
}

/// Takes a user name and a password out of a URL. pip takes a name alone for a token, with an empty password.
fn without_login(text: &str) -> (String, Option<IndexLogin>) {
    let Ok(mut url) = url::Url::parse(text.trim()) else { return (text.into(), None) };
    let username = decoded_path(url.username()).into_owned();
    let login = match url.password() {
        Some(password) => {
            Some(IndexLogin { username: Some(username), secret: decoded_path(password).into() })
        }
        None => (!username.is_empty()).then_some(IndexLogin { username: None, secret: username }),
    };
    url.set_username("").and_then(|()| url.set_password(None)).ok();
    (url.into(), login)
}

impl OwnSettings {
    fn new(options: &RunArgs) -> Result<Self> {
        let mounted = options.mounts.iter().filter_map(|mount| mount.as_bytes().strip_suffix(b":rw"));
        let writable =
            mounted.map(|path| PathBuf::from(std::ffi::OsStr::from_bytes(path))).chain([env::current_dir()?]);
        let writable = Vec::from_iter(writable.filter_map(|path| path.canonicalize().ok()));
        let is_safe = |folder: &Path| {
            folder.is_absolute() && !writable.iter().any(|written| folder.starts_with(written))
        };
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::split_paths(&path)
            .filter(|folder| is_safe(folder) && folder.canonicalize().is_ok_and(|real| is_safe(&real)));
        Ok(Self { path: path.collect() })
    }
}

impl Caller for OwnSettings {
    fn variable(&self, name: &str) -> Option<String> {
        env::var(name).ok().filter(|value| !value.trim().is_empty())
    }

    fn read(&self, path: PathBuf) -> String {
        fs::read_to_string(path).unwrap_or_default()
    }

    fn output_of(&self, command: &[&str]) -> Option<String> {
        let (program, arguments) = command.split_first()?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir("/")
            .env("PATH", env::join_paths(&self.path).ok()?)
            .env("COLUMNS", "1000");
        // npm would otherwise ask its registry for a newer npm.
        command.env("npm_config_update_notifier", "false");
        let output = command.stdin(Stdio::null()).output().ok().filter(|output| output.status.success())?;
        String::from_utf8(output.stdout).ok()
    }
}

/// Prints the versions that `min_age` has hidden from a command that has failed. An installer that needed one says
/// only that there is no such version.
pub async fn print_hidden(trail: &Trail, session: &EphemeralSession) {
    let search = RecordSearch {
        session: Some(session.id.to_string()),
        limit: LATEST_RECORDS,
        ..RecordSearch::default()
    };
    let records = trail.search(&session.org, &search).await.map(|found| found.records).unwrap_or_default();
    let hiding = records.into_iter().map(Value::from).filter(|record| record.get("too_new").is_some());
    let rows = BTreeSet::from_iter(
        hiding.map(|record| vec![format!("  {}", cell(&record, "/package")), cell(&record, "/too_new")]),
    );
    if !rows.is_empty() {
        let more = rows
            .len()
            .checked_sub(MOST_HIDDEN + 1)
            .map(|more| format!("\n  and of {} more packages", more + 1));
        let shown = table(rows.into_iter().take(MOST_HIDDEN));
        writeln!(
            stderr(),
            "min_age hid these versions, which may be the cause:\n{shown}{}",
            more.unwrap_or_default()
        )
        .ok();
    }
}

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
use base64::{Engine, prelude::BASE64_STANDARD};
use lockkeeper_audit::{RecordSearch, Trail};
use lockkeeper_control::{EphemeralSession, NewSecret};
use lockkeeper_credentials::SecretValue;
use lockkeeper_packages::{Caller, ConfiguredIndex, IndexLogin, decoded_path};
use lockkeeper_policy::{
    HumanDuration, Invalid, OtherCredentials, PackageIndex, PackageKind, PackageRule, Rule,
};
use serde_json::Value;

use super::RunArgs;
use crate::cli::{
    bad_input,
    output::{cell, table},
};

const LATEST_RECORDS: usize = 5000;
const MOST_ROWS: usize = 20;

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

/// Returns the kind of index that `program` installs from, if it is an installer.
pub fn installed_by(program: &str) -> Option<PackageKind> {
    let name = Path::new(program).file_name()?.to_str()?;
    PackageKind::ALL.iter().copied().find(|kind| kind.ecosystem().installers().contains(&name))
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
        let of_index = Rule::of_packages(PackageRule::new(index.clone(), None, None, None)?)?;
        let rule = Rule::of_packages(PackageRule::new(index, min_age, allow, Some(deny))?)?;
        if let Some(login) = in_url.or(login) {
            if !url.starts_with("https:") {
                return Err(Invalid(format!("a password or token goes only under TLS, and {url} has none")));
            }
            let secret =
                secret_for(of_index, login).map_err(|why| Invalid(format!("the login for {url}: {why}")))?;
            self.secrets.push((format!("{kind}-index-{}", self.secrets.len() + 1), secret));
        }
        self.rules.push(rule);
        Ok(())
    }
}

/// Binds a login to the index's rule, so that it goes on no request of the command's own to the same host.
fn secret_for(rule: Rule, IndexLogin { username, secret }: IndexLogin) -> Result<NewSecret, String> {
    let bound =
        NewSecret { hosts: vec![rule], other_credentials: OtherCredentials::Allow, ..NewSecret::default() };
    Ok(match username {
        // The user name is itself a token.
        Some(token) if secret.is_empty() => NewSecret {
            value: Some(SecretValue::read(&BASE64_STANDARD.encode(format!("{token}:")))?),
            format: Some("Basic {}".into()),
            ..bound
        },
        username => NewSecret { value: Some(SecretValue::read(&secret)?), username, ..bound },
    })
}

/// Takes a user name and a password out of a URL. As in pip, a name alone has an empty password.
fn without_login(text: &str) -> (String, Option<IndexLogin>) {
    let Ok(mut url) = url::Url::parse(text.trim()) else { return (text.into(), None) };
    let username = decoded_path(url.username()).into_owned();
    let secret = decoded_path(url.password().unwrap_or_default()).into_owned();
    let has_login = !username.is_empty() || !secret.is_empty();
    let login = has_login.then_some(IndexLogin { username: Some(username), secret });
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

/// Prints what may have made an installer fail: the versions that `min_age` has hidden, and the requests that an index has
/// declined. The installer says only that there is no such version.
pub async fn print_causes(trail: &Trail, session: &EphemeralSession) {
    let search = RecordSearch {
        session: Some(session.id.to_string()),
        limit: LATEST_RECORDS,
        ..RecordSearch::default()
    };
    let records = trail.search(&session.org, &search).await.map(|found| found.records).unwrap_or_default();
    let records =
        Vec::from_iter(records.into_iter().map(Value::from).filter(|record| record.get("package").is_some()));
    let status = |record: &Value| record.get("status").and_then(Value::as_u64).unwrap_or_default();
    let served = records.iter().filter(|record| status(record) == 200);
    let served = BTreeSet::from_iter(served.map(|record| cell(record, "/package")));

    let hiding = records.iter().filter(|record| record.get("too_new").is_some());
    print_rows(
        "min_age hid these versions, which may be the cause",
        hiding.map(|record| [cell(record, "/package"), cell(record, "/too_new")]),
    );
    let declined =
        records.iter().filter(|record| status(record) >= 400 && !served.contains(&cell(record, "/package")));
    print_rows(
        "The index declined these requests; check the names, the index's URL and its login",
        declined.map(|record| [cell(record, "/status"), cell(record, "/host") + &cell(record, "/path")]),
    );
}

fn print_rows(title: &str, rows: impl Iterator<Item = [String; 2]>) {
    let rows = BTreeSet::from_iter(rows.map(|[first, second]| vec![format!("  {first}"), second]));
    if !rows.is_empty() {
        let more = rows.len().checked_sub(MOST_ROWS + 1).map(|more| format!("\n  and {} more", more + 1));
        let shown = table(rows.into_iter().take(MOST_ROWS));
        writeln!(stderr(), "{title}:\n{shown}{}", more.unwrap_or_default()).ok();
    }
}

//! Defines a profile, which holds the flags of `lockkeeper run` as data, and reads one.

pub mod command;
mod merge;

use std::{
    collections::BTreeMap,
    env, fmt,
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use anyhow::Result;
use lockkeeper_config::{Diagnostic, Diagnostics, Document, ListKind};
use lockkeeper_control::check_variable;
use lockkeeper_policy::{Egress, HumanDuration, Rule, address::ConnectBy};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::{Value, json};

pub use self::merge::{FromProfiles, merge};
use super::{
    limits::{Cpus, Memory, Pids},
    options::{HomeName, SocketChoice},
    ports::PortPair,
};
use crate::cli::{bad_input, read_file};

const BUILT_IN: [(&str, &str); 4] = [
    ("claude", include_str!("profiles/claude.yaml")),
    ("codex", include_str!("profiles/codex.yaml")),
    ("gemini", include_str!("profiles/gemini.yaml")),
    ("github", include_str!("profiles/github.yaml")),
];

/// Each key is the flag of the same name, unless it says otherwise.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Profile {
    description: String,
    profiles: Vec<PathBuf>,
    allow: Vec<Rule>,
    /// A policy's section of that name. With this key, the file that `--learn` writes is a profile.
    egress: Option<Egress>,
    policy: Option<PathBuf>,
    ask: bool,
    secrets: BTreeMap<String, VariableSecret>,
    secret_files: Vec<PathBuf>,
    session: Option<PathBuf>,
    connect_by: Option<ConnectBy>,
    env: Vec<String>,
    mounts: Vec<PathBuf>,
    hide_checkout: bool,
    home: Option<Typed<HomeName>>,
    /// Files to make in the home if it lacks them, each by its path below the home.
    files: BTreeMap<String, String>,
    /// Settings for git in the sandbox.
    git: BTreeMap<String, Value>,
    publish: Vec<Typed<PortPair>>,
    host_ports: Vec<Typed<PortPair>>,
    unix_sockets: Option<SocketChoice>,
    memory: Option<Typed<Memory>>,
    cpus: Option<Typed<Cpus>>,
    pids: Option<Typed<Pids>>,
    timeout: Option<Typed<HumanDuration>>,
    org: Option<String>,
    config: Option<PathBuf>,
}

/// A secret whose value is in the caller's variable of the same name. A profile never holds a value itself.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VariableSecret {
    /// Where the value takes the placeholder's place.
    pub hosts: Vec<Rule>,
    /// Where the value is set as git's password on every request.
    pub git: Vec<Rule>,
    /// The variables to try if the caller lacks this one.
    pub or: Vec<String>,
    pub header: Option<String>,
    pub other_credentials: lockkeeper_policy::OtherCredentials,
}

/// A value that is read as the flag reads it, whether YAML takes it for a number or for text.
struct Typed<T>(T);

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Typed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text_of(&Value::deserialize(deserializer)?).parse().map(Self).map_err(D::Error::custom)
    }
}

/// Where a profile comes from.
enum Source {
    BuiltIn(&'static str),
    File(PathBuf),
}

impl Source {
    /// A file's relative path starts at `folder`. A bare word is never taken for a file, since a command could have left
    /// one under the name that the caller mistypes.
    fn of(named: &Path, folder: &Path) -> Result<Self> {
        let text = named.to_string_lossy();
        let word = text.trim().to_lowercase();
        if let Some((_, text)) = BUILT_IN.iter().find(|(name, _)| *name == word) {
            return Ok(Self::BuiltIn(text));
        }
        if is_file_name(&word) {
            return Ok(Self::File(resolved(named, folder)));
        }
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        let advice = if word.contains([',', ' ']) {
            "repeat --profile for each".into()
        } else {
            format!("for a file, write ./{text}")
        };
        Err(bad_input(format!(
            "there is no profile called {text:?}; the built-in ones are {names}; {advice}"
        )))
    }

    fn read(&self) -> Result<Profile> {
        match self {
            Self::BuiltIn(text) => Ok(Profile::read(text)?),
            Self::File(path) => read_file(path, Profile::read),
        }
    }
}

impl Profile {
    fn read(text: &str) -> Result<Self, Diagnostics> {
        let mut document = Document::from_yaml(text)?;
        let Some(keys) = document.value_mut().as_object_mut() else {
            return Err(Diagnostic::new("a profile is keys and values, as `lockkeeper profile show claude` prints; give a list of rules to --policy").into());
        };
        spell_out(keys);
        let mut lists = vec![
            ("allow".to_owned(), ListKind::Allow),
            ("egress.allow".into(), ListKind::Allow),
            ("egress.deny".into(), ListKind::Deny),
        ];
        let secrets = document.value().get("secrets").and_then(Value::as_object);
        for (name, secret) in secrets.into_iter().flatten() {
            // These messages quote neither the name nor what follows it, in case a key was written there.
            let has_value = !secret.is_object() || secret.get("value").is_some();
            if check_variable(name).is_err() || has_value {
                return Err(document
                    .problem("secrets", "write VARIABLE: [HOST, …], and keep the value in that variable")
                    .into());
            }
            lists.extend(["hosts", "git"].map(|key| (format!("secrets.{name}.{key}"), ListKind::Secret)));
        }
        document
            .normalise_rules(&Vec::from_iter(lists.iter().map(|(field, kind)| (field.as_str(), *kind))))?;
        let profile: Self = document.decode()?;
        profile.check(&document).map(|()| profile)
    }

    fn check(&self, document: &Document) -> Result<(), Diagnostics> {
        let problem = |field: &str, message: &str| Err(document.problem(field, message).into());
        let mode = document.value().pointer("/egress/mode");
        if mode.is_some_and(|mode| mode != "allowlist")
            || self.egress.as_ref().is_some_and(|egress| egress.report_only)
        {
            return problem(
                "egress",
                "a profile adds to an allowlist; for another mode, write a policy and name its file under `policy`",
            );
        }
        if let Some((name, _)) =
            self.secrets.iter().find(|(_, secret)| secret.hosts.is_empty() && secret.git.is_empty())
        {
            return problem(&format!("secrets.{name}"), "list the hosts that it may be sent to");
        }
        let is_below_home = |path: &&String| {
            let mut parts = below_home(path).components().peekable();
            parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)))
        };
        if let Some(path) = self.files.keys().find(|path| !is_below_home(path)) {
            return problem(
                &format!("files.{path}"),
                "write a path below the home, such as .config/tool/settings.json",
            );
        }
        let is_word = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let is_gits = |key: &&String| {
            key.contains('.')
                && [key.split('.').next(), key.rsplit('.').next()].into_iter().flatten().all(is_word)
        };
        if let Some(key) = self.git.keys().find(|key| !is_gits(key)) {
            return problem(&format!("git.{key}"), "write a setting's whole name, such as pull.rebase");
        }
        Ok(())
    }

    /// The rules, as a named list on a server would hold them.
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().chain(self.egress.iter().flat_map(|egress| &egress.allow))
    }
}

/// Rewrites the short forms: one value for a list of one, `NAME: VALUE` under `env`, and a secret that is only its hosts.
fn spell_out(keys: &mut serde_json::Map<String, Value>) {
    if let Some(env) = keys.get_mut("env")
        && let Some(variables) = env.as_object()
    {
        let flag = |(name, value): (&String, &Value)| {
            if value.is_null() { name.clone() } else { format!("{name}={}", text_of(value)) }
        };
        *env = variables.iter().map(flag).collect();
    }
    for key in ["allow", "env", "host_ports", "mounts", "profiles", "publish", "secret_files"] {
        if let Some(one) = keys.get_mut(key).filter(|value| value.is_string() || value.is_number()) {
            *one = json!([one.take()]);
        }
    }
    let secrets = keys.get_mut("secrets").and_then(Value::as_object_mut);
    for hosts in
        secrets.into_iter().flat_map(|secrets| secrets.values_mut()).filter(|secret| secret.is_array())
    {
        *hosts = json!({"hosts": hosts.take()});
    }
}

/// Whether `--profile` takes `text` for the name of a file.
pub fn is_file_name(text: &str) -> bool {
    text.contains('/') || [".json", ".yaml", ".yml"].iter().any(|ending| text.ends_with(ending))
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn below_home(path: &str) -> &Path {
    path.strip_prefix("~/").unwrap_or(path).as_ref()
}

/// Resolves a path that a profile in `folder` names. `~` stands for the caller's home.
fn resolved(path: &Path, folder: &Path) -> PathBuf {
    match path.strip_prefix("~").ok().zip(env::home_dir()) {
        Some((below, home)) => home.join(below),
        None => folder.join(path),
    }
}

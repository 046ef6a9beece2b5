//! Reads the secrets that the command line and the profiles name.
//!
//! Each secret has the name of its variable. Messages avoid quoting more than that name, in case a
//! value was typed by mistake.

use std::{collections::BTreeMap, env, path::PathBuf};

use anyhow::Result;
use lockkeeper_config::{ListKind, read_rules};
use lockkeeper_control::{CheckedSecret, NewSecret, check_variable};
use lockkeeper_credentials::SecretValue;
use lockkeeper_policy::{Endpoint, Host, OtherCredentials, Rule, holds_known_key, placeholder_for};

use super::{
    RunArgs,
    profile::{FromProfiles, VariableSecret},
    secret_file,
};
use crate::cli::bad_input;

const ADVICE: &str =
    "write ENV=HOST,…, such as API_TOKEN=api.example.org, and keep the value in that variable";
/// The beginnings by which clients tell a key's kind. A client may refuse a placeholder that lacks them.
const KNOWN_PREFIXES: [&str; 14] = [
    "AIza",
    "gho_",
    "ghp_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "sk-ant-oat01-",
    "sk-ant-",
    "sk-proj-",
    "xapp-",
    "xoxb-",
    "xoxp-",
];
/// The user name that goes with a token as git's password. GitHub asks for it, and other forges take any.
const GIT_USER: &str = "x-access-token";

/// Returns the secrets of the profiles, `--secret`, `--packages` and `--secret-file`. Adds to `key_files` each file that a key is read from.
pub fn read(
    options: &RunArgs,
    profiles: &FromProfiles,
    of_installers: Vec<(String, NewSecret)>,
    google_token_url: &Endpoint,
    key_files: &mut Vec<PathBuf>,
) -> Result<Vec<CheckedSecret>> {
    let mut secrets = Vec::<CheckedSecret>::new();
    for (name, new) in of_variables(options, profiles)?.into_iter().chain(of_installers) {
        secrets.push(
            new.check(&name, google_token_url)
                .map_err(|error| bad_input(format!("--secret {name}: {error}")))?,
        );
    }
    for file in &options.secret_files {
        for secret in secret_file::read(file, google_token_url, key_files)? {
            if secrets.iter().any(|earlier| earlier.name == secret.name) {
                return Err(bad_input(format!(
                    "{}: there is a secret called {} already",
                    file.display(),
                    secret.name
                )));
            }
            secrets.push(secret);
        }
    }
    Ok(secrets)
}

fn of_variables(options: &RunArgs, profiles: &FromProfiles) -> Result<BTreeMap<String, NewSecret>> {
    let mut all = Vec::new();
    let mut missing = String::new();
    for (name, wanted) in &profiles.secrets {
        let variables: Vec<_> = [name].into_iter().chain(&wanted.or).map(String::as_str).collect();
        match variables
            .iter()
            .find_map(|variable| env::var(variable).ok().filter(|value| !value.trim().is_empty()))
        {
            Some(value) => all.extend(of_profile(name, wanted, &value)?),
            None => {
                let hosts = wanted.hosts.iter().chain(&wanted.git).map(|rule| rule.host.to_string());
                let hosts = Vec::from_iter(hosts).join(", ");
                missing += &format!(
                    "a profile needs your key for {hosts}; set {}, as in `export {name}=…`\n",
                    variables.join(" or ")
                );
            }
        }
    }
    if !missing.is_empty() {
        return Err(bad_input(missing));
    }
    for text in &options.secrets {
        all.push(read_one(text)?);
    }
    let mut secrets = BTreeMap::<String, NewSecret>::new();
    for (name, new) in all {
        match secrets.get_mut(&name) {
            Some(known) => known.hosts.extend(new.hosts),
            None => drop(secrets.insert(name, new)),
        }
    }
    let unknown = |flag| bad_input(format!("{flag} takes the variable of a --secret, such as API_TOKEN"));
    for name in &options.other_credentials {
        let secret = secrets.get_mut(name.trim()).ok_or_else(|| unknown("--other-credentials"))?;
        secret.other_credentials = OtherCredentials::Allow;
    }
    for text in &options.secret_headers {
        let advice = || {
            bad_input(
                "--secret-header: write ENV=HEADER, such as API_TOKEN=X-Team, with a header that the proxy does not set itself",
            )
        };
        let (name, header) = text.split_once('=').ok_or_else(advice)?;
        let secret = secrets.get_mut(name.trim()).ok_or_else(|| unknown("--secret-header"))?;
        secret.header = Some(header.trim().to_owned());
        secret.anywhere = false;
        if could_be_value(header, name.trim()) || secret.placement().is_err() {
            return Err(advice());
        }
    }
    Ok(secrets)
}

/// Fails if a written rule has `inspect: false` for exactly a secret's host, since a secret's host is always inspected.
pub fn check_inspected(secrets: &[CheckedSecret], written: &[&Rule]) -> Result<()> {
    for CheckedSecret { name, binding, .. } in secrets {
        let is_its_own = |rule: &Rule| {
            binding.hosts.iter().any(|own| own.host == rule.host && rule.allows_port(own.port.unwrap_or(443)))
        };
        if let Some(rule) = written.iter().find(|rule| rule.inspect == Some(false) && is_its_own(rule)) {
            return Err(bad_input(format!(
                "--secret {name}: a secret can only be set on a request that is inspected; leave out it or {rule}"
            )));
        }
    }
    Ok(())
}

/// Returns the rules to add so that the secrets' hosts can be reached, without changing the effect of
/// the `written` rules.
///
/// A host that a written rule covers gets no new rule. The new rule would add up with a written rule for the same host,
/// and would take the place of a written wildcard. In open mode no host needs a rule.
pub fn rules_for(secrets: &[CheckedSecret], written: &[&Rule], is_open: bool) -> Vec<Rule> {
    let is_covered = |wanted: &Rule, port| {
        written.iter().any(|rule| rule.host.covers(&wanted.host) && rule.allows_port(port))
    };
    let mut rules = Vec::new();
    for wanted in secrets.iter().flat_map(|secret| &secret.binding.hosts).filter(|_| !is_open) {
        let port = wanted.port.unwrap_or(443);
        if !is_covered(wanted, port) {
            let leaves_port_80 = wanted.port.is_none() && is_covered(wanted, 80);
            rules.push(Rule { port: if leaves_port_80 { Some(443) } else { wanted.port }, ..wanted.clone() });
        }
    }
    rules
}

fn read_one(text: &str) -> Result<(String, NewSecret)> {
    let (name, hosts) = text.split_once('=').ok_or_else(|| bad_input(format!("--secret: {ADVICE}")))?;
    let name = name.trim();
    // A key that ends in `=` reads as a name, and so does `--secret "$TOKEN"=HOST`. Variables are written in capitals.
    let is_set = env::var_os(name).is_some();
    let is_name =
        is_set || !name.contains(char::is_lowercase) && !holds_known_key(name.as_bytes()) && name.len() <= 32;
    let problem = |why: &dyn std::fmt::Display| {
        bad_input(if is_name { format!("--secret {name}: {why}") } else { format!("--secret: {why}") })
    };
    check_variable(name).map_err(|why| bad_input(format!("--secret: {why}")))?;
    if hosts.trim().is_empty() {
        return Err(problem(&ADVICE));
    }
    let value = env::var(name).map_err(|_| problem(&format_args!("you have no such variable; {ADVICE}")))?;

    // Rules are printed and recorded, so a key must not be mistaken for a rule.
    let not_hosts = || problem(&format_args!("what follows the = is not a list of hosts; {ADVICE}"));
    let is_value = could_be_value(hosts, name);
    let rules = read_rules(hosts, ListKind::Secret).map_err(|problems| match problems.0.first() {
        Some(first) if !is_value && hosts.contains(['*', '{']) => problem(&first.message),
        _ => not_hosts(),
    })?;
    if is_value || rules.is_empty() || rules.iter().any(|rule| is_like_a_key(rule.host.base())) {
        return Err(not_hosts());
    }

    Ok((name.into(), in_variable(name, &value, rules).map_err(|why| problem(&why))?))
}

/// Returns the secret that a placeholder in the variable `name` stands for.
fn in_variable(name: &str, value: &str, hosts: Vec<Rule>) -> Result<NewSecret, String> {
    let prefix = KNOWN_PREFIXES.iter().find(|prefix| value.trim_start().starts_with(**prefix));
    Ok(NewSecret {
        value: Some(SecretValue::read(value).map_err(|why| why.to_string())?),
        hosts,
        anywhere: true,
        env: Some(name.into()),
        placeholder: prefix.map(|prefix| format!("{prefix}{}", placeholder_for(name))),
        ..NewSecret::default()
    })
}

fn of_profile(name: &str, wanted: &VariableSecret, value: &str) -> Result<Vec<(String, NewSecret)>> {
    let at = |hosts: &Vec<Rule>| {
        let new = in_variable(name, value, hosts.clone()).map_err(|why| bad_input(format!("{name}: {why}")));
        new.map(|new| NewSecret { other_credentials: wanted.other_credentials, ..new })
    };
    let mut secrets = Vec::new();
    if !wanted.hosts.is_empty() {
        let header = wanted.header.clone();
        secrets.push((name.into(), NewSecret { anywhere: header.is_none(), header, ..at(&wanted.hosts)? }));
    }
    if !wanted.git.is_empty() {
        // Git then needs no credential helper, which some agents switch off.
        let username = Some(GIT_USER.into());
        let for_git =
            NewSecret { username, anywhere: false, env: None, placeholder: None, ..at(&wanted.git)? };
        secrets.push((format!("{name}-git"), for_git));
    }
    Ok(secrets)
}

/// Whether `text` holds the value of the variable `name`, or a key in a well-known form.
fn could_be_value(text: &str, name: &str) -> bool {
    let value = env::var(name).unwrap_or_default();
    value.trim().len() >= 8 && text.contains(value.trim()) || holds_known_key(text.as_bytes())
}

/// Whether the host's last label is so long that it is probably a key. No machine on a local network has so long a
/// name, and no public name ends in so long a label.
fn is_like_a_key(host: &Host) -> bool {
    let last = host.as_str().rsplit('.').next().unwrap_or_default();
    host.ip().is_none() && last.len() >= 20
}

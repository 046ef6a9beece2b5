//! Writes the settings of npm and pnpm, and reads npm's.

use std::{collections::BTreeMap, path::PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Caller, ConfiguredIndex, IndexLogin, InstallerSettings, SandboxIndex};

type Npmrc = BTreeMap<String, String>;

pub(super) fn point_at(main: &SandboxIndex<'_>, others: &[SandboxIndex<'_>]) -> InstallerSettings {
    let env = vec![
        ("npm_config_registry", main.url.to_string()),
        ("pnpm_config_registry", main.url.to_string()),
        // An audit would send the whole tree, so it is refused.
        ("npm_config_audit", "false".into()),
        ("npm_config_update_notifier", "false".into()),
        ("pnpm_config_update_notifier", "false".into()),
    ];
    // A scope's setting needs a file, since shells drop a variable with such a name.
    let mut scopes = String::new();
    for index in others {
        let named = index.allow.iter().filter_map(|pattern| pattern.strip_suffix("/*"));
        scopes.extend(
            named
                .filter(|scope| !scope.contains('*'))
                .map(|scope| format!("{scope}:registry={}\n", index.url)),
        );
    }
    InstallerSettings {
        env,
        files: Vec::from_iter((!scopes.is_empty()).then_some(("npm_config_userconfig", scopes))),
    }
}

pub(super) fn configured(caller: &dyn Caller) -> Vec<ConfiguredIndex> {
    let variable = |name: &str| caller.variable(name).or_else(|| caller.variable(&name.to_uppercase()));
    let file = variable("npm_config_userconfig").or_else(|| Some(caller.variable("HOME")? + "/.npmrc"));
    let npmrc = read_file(&file.map(|file| caller.read(PathBuf::from(file))).unwrap_or_default(), caller);
    let main = variable("npm_config_registry")
        .or_else(|| npmrc.get("registry").cloned())
        .or_else(|| caller.output_of(&["npm", "config", "get", "registry"]));
    let Some(main) = main.as_deref().map(str::trim) else { return Vec::new() };

    let index = |url: &str| ConfiguredIndex {
        url: url.into(),
        login: login_for(url, &npmrc),
        ..ConfiguredIndex::default()
    };
    let mut all = Vec::new();
    let mut main_index = index(main);
    for (key, url) in &npmrc {
        let Some(scope) = key.strip_suffix(":registry").filter(|scope| scope.starts_with('@')) else {
            continue;
        };
        if url.trim_end_matches('/') != main.trim_end_matches('/') {
            // A stranger could publish under this scope's name in the main registry.
            main_index.deny.push(format!("{scope}/*"));
            all.push(ConfiguredIndex { allow: vec![format!("{scope}/*")], ..index(url) });
        }
    }
    all.insert(0, main_index);
    all
}

fn read_file(text: &str, caller: &dyn Caller) -> Npmrc {
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with(['#', ';']));
    let setting = |(key, value): (&str, &str)| {
        let value = value.trim();
        let value = match value.strip_prefix(['"', '\'']) {
            Some(quoted) => quoted.split(['"', '\'']).next(),
            None => value.split(['#', ';']).next(),
        };
        Some((key.trim().to_owned(), expand(value?.trim(), caller)?))
    };
    lines.filter_map(|line| line.split_once('=')).filter_map(setting).collect()
}

/// Replaces each `${NAME}`. Returns `None` if a variable is missing.
fn expand(value: &str, caller: &dyn Caller) -> Option<String> {
    let mut parts = value.split("${");
    let mut expanded = parts.next()?.to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}')?;
        expanded.extend([&caller.variable(name.trim_end_matches('?'))?, rest]);
    }
    Some(expanded)
}

/// Finds the credentials for `url`, which npm keeps under the URL or a parent of it, without the scheme.
fn login_for(url: &str, npmrc: &Npmrc) -> Option<IndexLogin> {
    let place = url.split_once("://")?.1.trim_end_matches('/');
    std::iter::successors(Some(place), |place| Some(place.rsplit_once('/')?.0)).find_map(|place| {
        let value =
            |key| npmrc.get(&format!("//{place}/:{key}")).or_else(|| npmrc.get(&format!("//{place}:{key}")));
        let decoded = |key| String::from_utf8(BASE64_STANDARD.decode(value(key)?).ok()?).ok();
        if let Some(token) = value("_authToken") {
            return Some(IndexLogin { username: None, secret: token.clone() });
        }
        let pair =
            decoded("_auth").or_else(|| Some(format!("{}:{}", value("username")?, decoded("_password")?)))?;
        let (username, password) = pair.split_once(':')?;
        Some(IndexLogin { username: Some(username.into()), secret: password.into() })
    })
}

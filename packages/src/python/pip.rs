//! Writes the settings of pip and uv, and reads pip's.

use std::{collections::HashMap, path::PathBuf};

use crate::{Caller, ConfiguredIndex, InstallerSettings, SandboxIndex};

pub(super) fn point_at(main: &SandboxIndex<'_>, others: &[SandboxIndex<'_>]) -> InstallerSettings {
    let extra = Vec::from_iter(others.iter().map(|index| index.url.as_str())).join(" ");
    // pip ignores an index with no TLS, unless it is told to trust the host.
    let plain = [main].into_iter().chain(others).filter(|index| index.url.scheme() == "http");
    let trusted = Vec::from_iter(plain.map(|index| {
        format!("{}:{}", index.url.host_str().unwrap_or_default(), index.url.port().unwrap_or(80))
    }));
    let trusted = Vec::from_iter(trusted.iter().map(|host| host.trim_end_matches(":80"))).join(" ");
    let mut env = vec![
        ("PIP_INDEX_URL", main.url.to_string()),
        ("UV_DEFAULT_INDEX", main.url.to_string()),
        ("PIP_EXTRA_INDEX_URL", extra.clone()),
        ("UV_INDEX", extra),
        ("PIP_TRUSTED_HOST", trusted),
        ("PIP_DISABLE_PIP_VERSION_CHECK", "1".into()),
    ];
    env.retain(|(_, value)| !value.is_empty());
    InstallerSettings { env, files: Vec::new() }
}

pub(super) fn configured(caller: &dyn Caller) -> Vec<ConfiguredIndex> {
    let mut settings = HashMap::new();
    for path in files(caller) {
        read_file(&caller.read(path), &mut settings);
    }
    let setting = |variable, key: &str| {
        let in_section = |section: &str| settings.get(&(section.to_owned(), key.to_owned())).cloned();
        caller.variable(variable).or_else(|| in_section("install")).or_else(|| in_section("global"))
    };
    let main = setting("PIP_INDEX_URL", "index-url").or_else(|| default_index(caller));
    let extra = setting("PIP_EXTRA_INDEX_URL", "extra-index-url");
    let urls = main.iter().chain(&extra).flat_map(|urls| urls.split_whitespace());
    urls.map(|url| ConfiguredIndex { url: url.into(), ..ConfiguredIndex::default() }).collect()
}

/// Returns pip's files, each of which overrides the earlier ones. A virtual environment's file is left out.
fn files(caller: &dyn Caller) -> Vec<PathBuf> {
    let path = |variable| caller.variable(variable).map(PathBuf::from);
    let named = path("PIP_CONFIG_FILE");
    if named.as_deref() == Some("/dev/null".as_ref()) {
        return Vec::new();
    }
    let shared = caller.variable("XDG_CONFIG_DIRS").unwrap_or_else(|| "/etc/xdg".into());
    let shared = shared.split(':').map(|folder| PathBuf::from(folder).join("pip/pip.conf"));
    let own_folder = path("XDG_CONFIG_HOME").or_else(|| Some(path("HOME")?.join(".config")));
    let own = [
        path("HOME").map(|home| home.join(".pip/pip.conf")),
        own_folder.map(|folder| folder.join("pip/pip.conf")),
    ];
    let own = own.into_iter().flatten().filter(|_| named.is_none());
    shared.chain(["/etc/pip.conf".into()]).chain(own).chain(named.clone()).collect()
}

/// Adds a file's values by section and key, as Python's `configparser` reads them.
fn read_file(text: &str, settings: &mut HashMap<(String, String), String>) {
    let mut section = "";
    let mut last = None;
    for line in text.trim_start_matches('\u{feff}').lines() {
        let content = line.trim();
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        }
        let indent = line.len() - line.trim_start().len();
        if let Some(value) =
            last.as_ref().filter(|(_, own)| indent > *own).and_then(|(key, _)| settings.get_mut(key))
        {
            value.extend([" ", content]);
        } else if let Some(name) = content.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            section = name;
            last = None;
        } else if let Some((key, value)) = content.split_once(['=', ':']) {
            let key = (section.to_owned(), key.trim().to_lowercase().replace('_', "-"));
            settings.insert(key.clone(), value.trim().into());
            last = Some((key, indent));
        }
    }
}

/// pip states its default only in its help.
fn default_index(caller: &dyn Caller) -> Option<String> {
    let help = caller.output_of(&["python3", "-I", "-m", "pip", "install", "--help"])?;
    let url = help.split_once("--index-url")?.1.split_whitespace().find(|word| word.starts_with("http"))?;
    Some(url.trim_end_matches([')', '.']).into())
}

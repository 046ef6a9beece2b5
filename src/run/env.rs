//! Builds the environment variables and the files that the jailed command gets.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    net::SocketAddr,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context, Result};
use lockkeeper_certs::{chromium_policy, java_keystore};
use lockkeeper_config::Settings;
use lockkeeper_control::network_variables;
use lockkeeper_jail::{File, GIT_SYSTEM_FILE, HOME, JailSpec, Mount, tool_variables};
use rustix::process::geteuid;

use super::{RunArgs, options::HomeName, profile::FromProfiles};
use crate::{
    cli::bad_input,
    data_dir::{DataDir, MASTER_KEY, OPERATOR_KEY},
    environment,
};

/// The caller's variables that the command always gets. It also gets the locale's `LC_` variables.
const PASSED: [&str; 14] = [
    "PATH",
    "TERM",
    "COLORTERM",
    "NO_COLOR",
    "LANG",
    "LANGUAGE",
    "TZ",
    "USER",
    "LOGNAME",
    "EMAIL",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];
/// The caller's variables that say which git they use, and where its settings are.
const GITS: [&str; 6] =
    ["PATH", "HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];
const BUNDLE: &str = "/run/lockkeeper/ca.pem";
const KEYSTORE: &str = "/run/lockkeeper/ca.jks";
/// Where systems keep their root certificates, for tools such as apt and wget that no variable points elsewhere.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The settings folders of Chromium, Chrome and Chrome for Testing, each with a folder that must exist already.
const BROWSERS: [(&str, &str); 3] = [
    ("/etc/chromium", "/etc/chromium"),
    ("/etc/opt/chrome", "/etc/opt"),
    ("/etc/opt/chrome_for_testing", "/etc/opt"),
];

/// The part of a [`JailSpec`] that is known before there is a session.
pub struct JailDraft {
    spec: JailSpec,
    /// The variables from `--env`, which override all others.
    asked: Vec<(OsString, OsString)>,
    /// The operator's extra root certificates, as PEM. A browser has the public roots built in.
    extra_roots: String,
}

/// The variables and certificates that the session adds to a [`JailDraft`].
pub struct SessionEnv {
    /// The session's variables, with its placeholders. Any proxy and trust variables among them are replaced.
    pub env: BTreeMap<String, String>,
    /// The contents of files of placeholders, each by the variable that is to hold the file's path.
    pub files: BTreeMap<String, String>,
    pub ca_pem: String,
    /// The root certificates, followed by `ca_pem`.
    pub ca_bundle: String,
}

impl JailDraft {
    /// `key_files` are hidden from the command, like the files and folders that the settings keep secrets in.
    pub fn of(
        options: &RunArgs,
        profiles: FromProfiles,
        settings: &mut Settings,
        folder: &DataDir,
        key_files: Vec<PathBuf>,
    ) -> Result<Self> {
        let whole = |paths: Vec<PathBuf>| {
            paths.iter().filter_map(|path| absolute(path).ok()).map(OsString::from).collect()
        };
        let of_variables =
            [MASTER_KEY.variable, OPERATOR_KEY.variable, environment::DATABASE_URL].map(environment::file_of);
        let named = [options.config.clone(), options.session.clone()].into_iter().chain(of_variables);
        let hidden = named.flatten().chain([folder.path().into()]);
        // A secret source's folder is hidden from the part on which stands for an organisation.
        let for_all_orgs = |path: &mut PathBuf| {
            path.iter().take_while(|part| !part.to_string_lossy().contains("{org")).collect::<PathBuf>()
        };
        let hidden = hidden.chain(key_files).chain(settings.secret_files().map(for_all_orgs)).collect();
        let guarded = options
            .policy
            .iter()
            .chain(&profiles.files)
            .chain(&settings.lists.files)
            .chain(&settings.network.extra_ca_files);

        let home = env::home_dir();
        let is_passed =
            |name: &OsStr| PASSED.iter().any(|known| name == *known) || name.as_bytes().starts_with(b"LC_");
        let passed = env::vars_os().filter(|(name, _)| is_passed(name));
        let spec = JailSpec {
            command: options.command.clone(),
            env: passed
                .chain(tool_variables(home.as_deref()))
                .chain([("HOME".into(), HOME.into()), ("GIT_CONFIG_SYSTEM".into(), GIT_SYSTEM_FILE.into())])
                // Each folder that is shown is a mount, at whose edge git would stop looking for `.git`.
                .chain([("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into())])
                // Root's tar would fail to give files to users that the sandbox does not have.
                .chain(geteuid().is_root().then(|| ("TAR_OPTIONS".into(), "--no-same-owner".into())))
                .collect(),
            working_dir: env::current_dir().context("cannot find the working directory")?.into(),
            callers_home: home.map(Into::into),
            kept_home: options.home.as_ref().map(|name| kept_home(name, folder)).transpose()?,
            home_files: profiles.home_files.into_iter().collect(),
            git_settings: profiles.git_settings,
            shows_checkout: !options.hide_checkout,
            git_env: env::vars_os().filter(|(name, _)| GITS.iter().any(|known| name == known)).collect(),
            mounts: options.mounts.iter().map(|typed| mount(typed)).collect::<Result<_>>()?,
            hidden: whole(hidden),
            guarded: whole(guarded.cloned().collect()),
            files: Vec::new(),
            unix_sockets: options.unix_sockets.map(Into::into),
            limits: options.limits.for_jail(),
        };
        let of_flags = options.secrets.iter().filter_map(|secret| secret.split('=').next()).map(str::trim);
        let secrets: Vec<_> =
            of_flags.chain(profiles.secrets.iter().map(|(name, _)| name.as_str())).collect();
        let asked = options.env.iter().filter_map(|typed| variable(typed, &secrets).transpose());
        let extra_roots = settings.network.extra_ca_files.iter().map(fs::read_to_string);
        let extra_roots =
            extra_roots.collect::<Result<Vec<_>, _>>().context("network.extra_ca_files")?.join("\n");
        Ok(Self { spec, asked: asked.collect::<Result<_>>()?, extra_roots })
    }

    pub fn complete(
        self,
        SessionEnv { mut env, files, ca_pem, ca_bundle }: SessionEnv,
        proxy: SocketAddr,
    ) -> JailSpec {
        let url = format!("http://{proxy}");
        let host = proxy.ip();
        let port = proxy.port();
        let java = format!(
            "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
             -Djavax.net.ssl.trustStore={KEYSTORE}"
        );
        let mut placeholder_files = Vec::new();
        for (number, (variable, content)) in files.into_iter().enumerate() {
            let ending = if content.starts_with('{') { ".json" } else { "" };
            let path = format!("/run/lockkeeper/file-{number}{ending}");
            placeholder_files.push(File { paths: vec![path.as_str().into()], bytes: content.into() });
            env.insert(variable, path);
        }
        let sessions = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let ours =
            sessions.chain(network_variables(&url, BUNDLE)).chain([("JAVA_TOOL_OPTIONS", java.as_str())]);
        // Only the last value of each name is kept, so that a session's token in a proxy variable never
        // enters the jail.
        let all: BTreeMap<_, _> = self
            .spec
            .env
            .into_iter()
            .chain(ours.map(|(name, value)| (name.into(), value.into())))
            .chain(self.asked)
            .collect();

        let exists = |path: &str| Path::new(path).exists();
        let bundles = SYSTEM_BUNDLES.into_iter().filter(|path| exists(path)).chain([BUNDLE]);
        let browsers = BROWSERS.into_iter().filter(|(_, needed)| exists(needed));
        let mut files = vec![
            File::at(KEYSTORE, java_keystore(&ca_bundle)),
            File { paths: bundles.map(Into::into).collect(), bytes: ca_bundle.into() },
            File {
                paths: browsers
                    .map(|(folder, _)| format!("{folder}/policies/managed/lockkeeper.json").into())
                    .collect(),
                bytes: chromium_policy(&(ca_pem + &self.extra_roots)).into(),
            },
        ];
        files.extend(placeholder_files);
        JailSpec { env: all.into_iter().collect(), files, ..self.spec }
    }
}

/// Returns the folder of a kept home, which is made if it is new.
fn kept_home(HomeName(name): &HomeName, folder: &DataDir) -> Result<OsString> {
    let path = absolute(folder.path())?.join("homes").join(name);
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&path);
    made.with_context(|| format!("cannot make the home {}", path.display()))?;
    Ok(path.into())
}

fn mount(typed: &OsStr) -> Result<Mount> {
    let bytes = typed.as_bytes();
    let path = bytes.strip_suffix(b":rw").or(bytes.strip_suffix(b":ro")).unwrap_or(bytes);
    let path = Path::new(OsStr::from_bytes(path));
    match path.metadata().and_then(|_| absolute(path)) {
        Ok(path) => Ok(Mount { path: path.into(), is_writable: bytes.ends_with(b":rw") }),
        Err(error) => Err(bad_input(format!(
            "--mount {}: {error}; write one path, and :rw if it is to be writable",
            path.display()
        ))),
    }
}

/// Parses one `--env` argument. Returns `None` if it names a variable that the caller does not have. `secrets` are the
/// variables that hold placeholders.
fn variable(typed: &OsStr, secrets: &[&str]) -> Result<Option<(OsString, OsString)>> {
    let mut parts = typed.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts
        .next()
        .filter(|name| !name.is_empty())
        .ok_or_else(|| bad_input("--env: write NAME or NAME=VALUE"))?;
    if secrets.iter().any(|secret| name == *secret) {
        return Err(bad_input(format!(
            "--env {} would take the place of that secret's placeholder; leave it out",
            name.display()
        )));
    }
    let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
    if value.is_none() {
        eprintln!("warning: --env {}: you have no such variable", name.display());
    }
    Ok(value.map(|value| (name.into(), value)))
}

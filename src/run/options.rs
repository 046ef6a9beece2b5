//! Defines the flags of `lockkeeper run`.

use std::{ffi::OsString, path::PathBuf, str::FromStr};

use clap::{Args, ValueEnum};
use lockkeeper_jail::UnixSockets;
use lockkeeper_policy::{HumanDuration, Invalid, address::ConnectBy, check_name, invalid, read_min_age};
use serde::Deserialize;

use super::{limits::LimitArgs, packages::PackagesArg, ports::PortPair};

#[derive(Args)]
#[command(
    override_usage = "lockkeeper run [OPTIONS] -- <CMD>...",
    after_help = "\
The command can write to the working directory, and has a home of its own. Its commits appear outside when it ends; its git hooks never do.
This is a network wall, not a virtual machine.

Examples:
  lockkeeper run --profile claude --profile github -- claude
  lockkeeper run --publish 3000 --memory 2GiB -- npm run dev
  lockkeeper run --allow example.org -- curl -sS https://example.org
  lockkeeper run --packages python --min-age 3d -- uv sync
  lockkeeper run --ask -- ./agent
  lockkeeper run --secret API_TOKEN=git.example.org,api.example.org -- ./agent
  lockkeeper run --learn policy.yaml -- make && lockkeeper run --policy policy.yaml -- make"
)]
pub struct RunArgs {
    /// Take rules, secrets, a home and the rest from a built-in profile (claude, codex, gemini, github) or a file. Repeat it for more
    #[arg(long = "profile", value_name = "NAME|FILE")]
    pub profiles: Vec<PathBuf>,
    /// Let it reach this, such as example.org, '*.example.org' or git.example.org:22. Repeat it for more
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// Let it install python or npm packages, from the index in your own pip or npm settings or from URL. Nothing but the packages' names leaves. Repeat it for more
    #[arg(long, value_name = "KIND[=URL]", value_delimiter = ',', conflicts_with = "learn")]
    pub packages: Vec<PackagesArg>,
    /// With --packages: hide the versions that are younger than this, such as 3d
    #[arg(long, value_name = "TIME", requires = "packages", value_parser = read_min_age)]
    pub min_age: Option<HumanDuration>,
    /// A policy, or a list with one rule a line
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Allow these hosts, and give the command a placeholder in ENV. In a header that carries credentials, the hosts get your own ENV in its place
    #[arg(long = "secret", value_name = "ENV=HOST,…")]
    pub secrets: Vec<String>,
    /// Send the secret ENV in this header on every request, for an API whose header does not look like a credential's
    #[arg(long = "secret-header", value_name = "ENV=HEADER")]
    pub secret_headers: Vec<String>,
    /// Let other credentials pass at the hosts of the secret ENV, for an origin that issues tokens of its own
    #[arg(long, value_name = "ENV")]
    pub other_credentials: Vec<String>,
    /// Secrets of any kind, such as aws or github_app, by name and with the fields that the API takes. Repeat it for more
    #[arg(long = "secret-file", value_name = "FILE")]
    pub secret_files: Vec<PathBuf>,
    /// For a command that you trust: let public traffic pass, and write the smallest policy that allows it. The file is a profile too
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "lockkeeper-policy.yaml")]
    pub learn: Option<PathBuf>,
    /// Ask you about a host that no rule names. Answer in another terminal, with `lockkeeper approval watch`
    #[arg(long, conflicts_with = "learn")]
    pub ask: bool,
    /// Join a session on a running server. The file holds what `session create --json` printed
    #[arg(long, value_name = "FILE", conflicts_with_all = ["allow", "packages", "policy", "secrets", "secret_headers", "other_credentials", "secret_files", "learn", "ask"])]
    pub session: Option<PathBuf>,
    /// Behind the proxy in HTTPS_PROXY: address, or name to leave look-ups, and so the check for private addresses, to that proxy [default: address]
    #[arg(long, value_name = "HOW", conflicts_with = "session")]
    pub connect_by: Option<ConnectBy>,
    /// Give it a variable of yours, or set one. Repeat it for more
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    /// Show it a file or folder at the same path, read-only unless :rw follows. Repeat it for more
    #[arg(long = "mount", value_name = "PATH[:rw]")]
    pub mounts: Vec<OsString>,
    /// Show it nothing of the git checkout around the working directory, or of a worktree's repository
    #[arg(long)]
    pub hide_checkout: bool,
    /// Keep its home between runs, under this name [default: the profile's, or an empty home that is lost]
    #[arg(long, value_name = "NAME")]
    pub home: Option<HomeName>,
    /// Make a port of the sandbox reachable on this machine's loopback. Repeat it for more
    #[arg(long, value_name = "[OUTSIDE:]PORT")]
    pub publish: Vec<PortPair>,
    /// Let it reach a port of this machine's loopback, such as a local model's, at its own localhost. Repeat it for more
    #[arg(long = "host-port", value_name = "[INSIDE:]PORT")]
    pub host_ports: Vec<PortPair>,
    /// Which Unix sockets it can connect to: its own, none, or also any in the folders that it is shown [default: own]
    #[arg(long, value_name = "WHICH")]
    pub unix_sockets: Option<SocketChoice>,
    /// The organisation whose trail takes the records [default: default]
    #[arg(long, env = "LOCKKEEPER_ORG", hide_env_values = true)]
    pub org: Option<String>,
    /// The settings file, for its data folder, network and lists
    #[arg(long, value_name = "FILE", env = "LOCKKEEPER_CONFIG", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub limits: LimitArgs,
}

/// The name of a kept home, which is also its folder's name.
#[derive(Clone)]
pub struct HomeName(pub String);

#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SocketChoice {
    Own,
    None,
    Shown,
}

impl FromStr for HomeName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains('/') {
            invalid!("write a name, not a path; Lockkeeper keeps the home in its data folder");
        }
        check_name(text.trim()).map(|()| Self(text.trim().into()))
    }
}

impl From<SocketChoice> for UnixSockets {
    fn from(choice: SocketChoice) -> Self {
        match choice {
            SocketChoice::Own => Self::Own,
            SocketChoice::None => Self::None,
            SocketChoice::Shown => Self::Shown,
        }
    }
}

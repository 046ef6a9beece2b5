//! Defines the flags of `lockkeeper run`.

use std::{ffi::OsString, path::PathBuf};

use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use lockkeeper_jail::UnixSockets;

#[derive(Args)]
#[command(
    override_usage = "lockkeeper run [OPTIONS] -- <CMD>...",
    after_help = "\
The command can write to the working directory, and has an empty home. Its commits appear outside when it ends; its git hooks never do.
This is a network wall, not a virtual machine.

Examples:
  lockkeeper run --allow example.org -- curl -sS https://example.org
  lockkeeper run --ask -- ./agent
  lockkeeper run --secret API_TOKEN=git.example.org,api.example.org -- ./agent
  lockkeeper run --learn policy.yaml -- make && lockkeeper run --policy policy.yaml -- make"
)]
pub struct RunArgs {
    /// Let it reach this, such as example.org, '*.example.org' or git.example.org:22. Repeat it for more
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// A policy, or a list with one rule a line
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Allow these hosts, and give the command a placeholder in ENV. In a header that carries credentials, the hosts get your own ENV in its place
    #[arg(long = "secret", value_name = "ENV=HOST,…")]
    pub secrets: Vec<String>,
    /// Send the secret ENV in this header on every request, for an API whose header does not look like a credential's
    #[arg(long = "secret-header", value_name = "ENV=HEADER", requires = "secrets")]
    pub secret_headers: Vec<String>,
    /// Let other credentials pass at the hosts of the secret ENV, for an origin that issues tokens of its own
    #[arg(long, value_name = "ENV", requires = "secrets")]
    pub other_credentials: Vec<String>,
    /// Secrets of any kind, such as aws or github_app, by name and with the fields that the API takes. Repeat it for more
    #[arg(long = "secret-file", value_name = "FILE")]
    pub secret_files: Vec<PathBuf>,
    /// For a command that you trust: let public traffic pass, and write the smallest policy that allows it
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "lockkeeper-policy.yaml")]
    pub learn: Option<PathBuf>,
    /// Ask you about a host that no rule names. Answer in another terminal, with `lockkeeper approval watch`
    #[arg(long, conflicts_with = "learn")]
    pub ask: bool,
    /// Join a session on a running server. The file holds what `session create --json` printed
    #[arg(long, value_name = "FILE", conflicts_with_all = ["allow", "policy", "secrets", "secret_files", "learn", "ask"])]
    pub session: Option<PathBuf>,
    /// Give it a variable of yours, or set one. Repeat it for more
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub env: Vec<OsString>,
    /// Show it a file or folder at the same path, read-only unless :rw follows. Repeat it for more
    #[arg(long = "mount", value_name = "PATH[:rw]")]
    pub mounts: Vec<OsString>,
    /// Which Unix sockets it can connect to: its own, none, or also any in the folders that it is shown [default: own, or none on a kernel that cannot tell]
    #[arg(long, value_name = "WHICH", value_parser = unix_sockets())]
    pub unix_sockets: Option<UnixSockets>,
    /// The organisation whose trail takes the records
    #[arg(long, env = "LOCKKEEPER_ORG", hide_env_values = true, default_value = crate::data_dir::FIRST_ORG)]
    pub org: String,
    /// The settings file, for its data folder, network and lists
    #[arg(long, value_name = "FILE", env = "LOCKKEEPER_CONFIG", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

fn unix_sockets() -> impl TypedValueParser<Value = UnixSockets> {
    PossibleValuesParser::new(["own", "none", "shown"]).map(|word| match word.as_str() {
        "own" => UnixSockets::Own,
        "shown" => UnixSockets::Shown,
        _ => UnixSockets::None,
    })
}

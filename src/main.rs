//! Parses the command line, and runs the chosen command.

mod backup;
mod cli;
mod data_dir;
mod descriptors;
mod environment;
mod firewall;
mod keys;
mod progress;
#[cfg(target_os = "linux")]
mod run;
mod run_socket;
mod serve;
mod wiring;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

/// A TLS handshake makes many allocations, and mimalloc serves them more cheaply than the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The only network route of AI-agent sandboxes, and the broker that holds their credentials
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy, the API and the console. With no settings it sets itself up in a data folder
    Serve {
        /// The settings file
        #[arg(long, value_name = "FILE", env = "LOCKKEEPER_CONFIG")]
        config: Option<PathBuf>,
    },
    /// Run one command whose only way to the network is Lockkeeper, and exit with its status
    #[cfg(target_os = "linux")]
    Run(Box<run::RunArgs>),
    /// Print the profiles that `run` has built in
    #[cfg(target_os = "linux")]
    #[command(subcommand, alias = "profiles")]
    Profile(run::profile::command::ProfileCommand),
    /// Check what `run` needs of this machine, and say how to mend it
    #[cfg(target_os = "linux")]
    Doctor(run::doctor::DoctorArgs),
    /// Print the nftables rules that leave a sandbox's network device no way out but Lockkeeper
    Wall(firewall::WallArgs),
    /// Print a one-time link that signs a browser in to the console
    Console(cli::console::ConsoleArgs),
    /// Check policy files, and read and change the policy
    Policy(cli::With<cli::policy::PolicyCommand>),
    /// Make the organisation match YAML files, such as those kept in git
    Apply(cli::configuration::ApplyArgs),
    /// Print the organisation's configuration as a file for `apply`, with no secret in it
    Export(cli::configuration::ExportArgs),
    /// Print a JSON Schema, with which an editor checks and completes a file
    Schema {
        /// The kind of file
        kind: cli::configuration::FileKind,
    },
    /// Define lists of rules that policies use by name
    List(cli::With<cli::list::ListCommand>),
    /// Open, narrow and end sessions
    Session(cli::With<cli::session::SessionCommand>),
    /// Keep credentials that sandboxes use and never see
    Secret(cli::With<cli::secret::SecretCommand>),
    /// Set up Microsoft 365, Google and MCP servers, and the accounts that workers use there
    Connector(cli::With<cli::connector::ConnectorCommand>),
    /// Read and answer the cards that wait for you, from a server or from `lockkeeper run`
    #[command(alias = "approvals")]
    Approval(cli::approval::ApprovalArgs),
    /// Search, export and verify the audit trail
    Audit(cli::With<cli::audit::AuditCommand>),
    /// Read and acknowledge alerts
    Alert(cli::With<cli::alert::AlertCommand>),
    /// Register endpoints for alerts, approvals, records and callbacks
    Webhook(cli::With<cli::webhook::WebhookCommand>),
    /// Show what the organisation has used, beside its quotas
    Usage(cli::usage::UsageArgs),
    /// Answer a security questionnaire from the live configuration
    Report(cli::Context),
    /// Make and revoke API keys
    Key(cli::With<cli::key::KeyCommand>),
    /// Manage organisations, as the operator
    Org(Box<cli::With<cli::org::OrgCommand>>),
    /// Bind source addresses to sessions, as the operator
    Address(cli::With<cli::address::AddressCommand>),
    /// Rotate an organisation's certificate authority, as the operator
    Ca(cli::With<cli::authority::AuthorityCommand>),
    /// Rotate the key that seals what is stored, as the operator
    MasterKey(cli::With<cli::master_key::MasterKeyCommand>),
    /// Write the whole database to a file, while servers go on using it
    Backup(backup::BackupArgs),
    /// Load a backup into an empty database, of either engine
    Restore(backup::BackupArgs),
    /// Print a shell's completions
    Completions {
        /// The shell to print them for
        shell: clap_complete::Shell,
    },
}

/// The commands whose exit status is their answer.
const VERDICT_COMMANDS: [&str; 8] = ["check", "doctor", "exec", "lint", "report", "run", "test", "verify"];

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(code) = lockkeeper_jail::run_if_helper() {
        return code;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
    lockkeeper_jail::use_built_in_name_services();
    let matches = cli::examples::with_examples(Arguments::command()).get_matches();
    let Arguments { command } = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let failure = match command {
        // The jailed command may exit with 1 itself, so a failure of Lockkeeper's needs another status.
        #[cfg(target_os = "linux")]
        Command::Run(_) => lockkeeper_jail::FAILED,
        _ => 1,
    };
    let status_is_verdict = VERDICT_COMMANDS.contains(&last_subcommand(&matches));
    match run(command) {
        Ok(code) => code,
        // The reader of the output, such as `head`, has stopped reading.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            // A verdict that was cut short must not read as a pass.
            if status_is_verdict { ExitCode::from(failure) } else { ExitCode::SUCCESS }
        }
        Err(error) => {
            format!("{error:#}").lines().for_each(|line| eprintln!("error: {line}"));
            ExitCode::from(if error.is::<cli::BadInput>() { 2 } else { failure })
        }
    }
}

fn last_subcommand(matches: &ArgMatches) -> &str {
    match matches.subcommand() {
        Some((_, inner)) if inner.subcommand().is_some() => last_subcommand(inner),
        Some((name, _)) => name,
        None => "",
    }
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve { config } => serve::serve(config.as_deref())?,
        #[cfg(target_os = "linux")]
        Command::Run(options) => return run::run(*options).map(ExitCode::from),
        #[cfg(target_os = "linux")]
        Command::Profile(command) => run::profile::command::run(command)?,
        #[cfg(target_os = "linux")]
        Command::Doctor(options) => return run::doctor::run(&options),
        Command::Wall(options) => firewall::print(&options)?,
        Command::Console(options) => cli::console::run(options)?,
        Command::Policy(with) => return cli::policy::run(&with.context, with.command),
        Command::Apply(options) => cli::configuration::apply(options)?,
        Command::Export(options) => cli::configuration::export(options)?,
        Command::Schema { kind } => cli::configuration::print_schema(kind)?,
        Command::List(with) => cli::list::run(&with.context, with.command)?,
        Command::Session(with) => return cli::session::run(&with.context, with.command),
        Command::Secret(with) => return cli::secret::run(&with.context, with.command),
        Command::Connector(with) => return cli::connector::run(&with.context, with.command),
        Command::Approval(options) => cli::approval::run(options)?,
        Command::Audit(with) => return cli::audit::run(&with.context, with.command),
        Command::Alert(with) => cli::alert::run(&with.context, with.command)?,
        Command::Webhook(with) => return cli::webhook::run(&with.context, with.command),
        Command::Usage(options) => cli::usage::run(options)?,
        Command::Report(context) => return cli::report::run(&context),
        Command::Key(with) => cli::key::run(&with.context, with.command)?,
        Command::Org(with) => cli::org::run(&with.context, with.command)?,
        Command::Address(with) => cli::address::run(&with.context, with.command)?,
        Command::Ca(with) => cli::authority::run(&with.context, with.command)?,
        Command::MasterKey(with) => cli::master_key::run(&with.context, with.command)?,
        Command::Backup(options) => backup::back_up(options)?,
        Command::Restore(options) => backup::restore(options)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lockkeeper", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

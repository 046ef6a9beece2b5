mod exec;

use std::{env, ffi::OsString, fs, path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use http::Method;
use lockkeeper_config::{Document, ListKind};
use lockkeeper_policy::{Grant, Role, SessionState};
use serde_json::{Value, json};

use super::{
    Context, given,
    output::{Column, say},
    policy::typed_rules,
    read_file, shell_word,
};

const COLUMNS: [Column; 10] = [
    ("id", "/id"),
    ("state", "/state"),
    ("actor", "/actor/id"),
    ("private", "/private"),
    ("grants", "/grants"),
    ("requests", "/usage/requests"),
    ("calls", "/usage/calls"),
    ("up", "/usage/bytes_up"),
    ("down", "/usage/bytes_down"),
    ("active", "/active_at"),
];
const DETAILS: [Column; 4] = [
    ("connections", "/usage/connections"),
    ("labels", "/labels"),
    ("addresses", "/addresses"),
    ("restrictions", "/restrictions"),
];
const CREATED: [Column; 4] = [
    ("id", "/id"),
    ("sandbox token", "/sandbox_token"),
    ("worker token", "/worker_token"),
    ("proxy", "/env/https_proxy"),
];

#[derive(Subcommand)]
pub enum SessionCommand {
    /// Open a session, and print its tokens this once
    Create {
        #[command(flatten)]
        new: NewSessionArgs,
        /// Write the trust bundle to this file, and have the session's variables name it
        #[arg(long, value_name = "FILE")]
        ca_bundle: Option<PathBuf>,
        /// Print the session's variables as `export` lines
        #[arg(long, requires = "ca_bundle")]
        shell: bool,
    },
    /// Run a command with a new session's variables, then end the session. It does not confine the command
    Exec {
        #[command(flatten)]
        new: NewSessionArgs,
        /// The program to run, and its arguments
        #[arg(required = true, last = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// List the sessions, newest first
    List {
        /// active, resting or ended
        #[arg(long)]
        state: Option<SessionState>,
        /// The most to list
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Show a session's state and usage
    Show {
        /// The session's id
        id: String,
    },
    /// List the packages that a session has fetched
    Packages {
        /// The session's id
        id: String,
        /// Print a CycloneDX bill of materials
        #[arg(long)]
        cyclonedx: bool,
    },
    /// Narrow a session for good
    Restrict {
        /// The session's id
        id: String,
        #[command(flatten)]
        narrowing: Narrowing,
    },
    /// Close a session's connections until it is resumed
    Rest {
        /// The session's id
        id: String,
    },
    /// Resume a resting session
    Resume {
        /// The session's id
        id: String,
    },
    /// End a session for good
    End {
        /// The session's id
        id: String,
    },
}

#[derive(Args)]
pub struct NewSessionArgs {
    /// The person whose session it is [default: $USER]
    #[arg(long, value_name = "ID")]
    person: Option<String>,
    /// The agent whose session it is
    #[arg(long, value_name = "ID", conflicts_with = "person")]
    agent: Option<String>,
    /// A credential to inject, as secret:NAME. Repeat it for more
    #[arg(long = "grant", value_name = "GRANT")]
    grants: Vec<Grant>,
    /// Let its sandbox call its tools, at the MCP endpoint that LOCKKEEPER_MCP_URL names
    #[arg(long)]
    mcp: bool,
    /// Copied into each of its records. Repeat it for more
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = super::pair)]
    labels: Vec<(String, String)>,
    #[command(flatten)]
    narrowing: Narrowing,
}

#[derive(Args)]
pub struct Narrowing {
    /// Let it reach only these, of what the policy allows. Repeat it for more
    #[arg(long, value_name = "RULE")]
    only: Vec<String>,
    /// Cut its network
    #[arg(long, conflicts_with = "only")]
    offline: bool,
    /// A YAML or JSON file with any of egress, limits and tools
    #[arg(long, value_name = "FILE", conflicts_with_all = ["only", "offline"])]
    restrict: Option<PathBuf>,
    /// Mark it as holding private data
    #[arg(long)]
    private: bool,
}

impl Narrowing {
    fn restriction(&self) -> Result<Option<Value>> {
        if let Some(file) = &self.restrict {
            let restriction: lockkeeper_policy::Restriction = read_file(file, |text| {
                let mut document = Document::from_yaml(text)?;
                document
                    .normalise_rules(&[("egress.allow", ListKind::Allow), ("egress.deny", ListKind::Deny)])?;
                document.decode()
            })?;
            return Ok(Some(serde_json::to_value(restriction)?));
        }
        let only = typed_rules(&self.only, ListKind::Allow)?;
        let offline = self.offline.then(|| json!({"egress": {"mode": "off"}}));
        Ok(offline.or((!only.is_empty()).then(|| json!({"egress": {"allow": only}}))))
    }
}

impl NewSessionArgs {
    fn body(self) -> Result<Value> {
        let actor = match self.agent {
            Some(id) => json!({"kind": "agent", "id": id}),
            None => {
                json!({"kind": "person", "id": self.person.or(env::var("USER").ok()).unwrap_or_else(|| "local".into())})
            }
        };
        let restrict = self.narrowing.restriction()?;
        let private = self.narrowing.private;
        let labels: Value = self.labels.into_iter().collect();
        Ok(
            json!({"actor": actor, "grants": self.grants, "labels": labels, "restrict": restrict, "private": private, "mcp": self.mcp}),
        )
    }
}

pub fn run(context: &Context, command: SessionCommand) -> Result<ExitCode> {
    let client = context.as_member(Role::Service)?;
    let show = |method, path: &[&str], body: Option<Value>| {
        context.print_one(&client.send(method, path, body.as_ref())?, &[&COLUMNS[..], &DETAILS].concat())
    };
    match command {
        SessionCommand::Exec { new, command } => return exec::exec(&client, &new.body()?, &command),
        SessionCommand::Create { new, ca_bundle, shell } => {
            let body = new.body()?;
            // The file is created first, so that a path which cannot be written leaves no session behind.
            let create = |path| fs::File::options().append(true).create(true).open(&path).map(|_| path);
            let ca_bundle = ca_bundle.map(|path| {
                std::path::absolute(&path)
                    .and_then(create)
                    .with_context(|| format!("cannot write {}", path.display()))
            });
            let ca_bundle = ca_bundle.transpose()?;
            let mut session = client.send(Method::POST, &["sessions"], Some(&body))?;
            ca_bundle.map(|path| exec::install_bundle(&mut session, &path)).transpose()?;
            if shell {
                exec::variables(&session)
                    .try_for_each(|(name, value)| say(format_args!("export {name}={}", shell_word(value))))
            } else {
                context.print_one(&session, &CREATED)
            }
        }
        SessionCommand::List { state, limit } => {
            let filter: Vec<_> = state.map(|state| ("state", state.to_string())).into_iter().collect();
            let (sessions, _) = client.list_up_to(limit, &["sessions"], &filter)?;
            context.print_list(&sessions, &COLUMNS, "No sessions. `lockkeeper session create` opens one.")
        }
        SessionCommand::Packages { id, cyclonedx } => {
            super::audit::packages::of_session(context, &id, cyclonedx)
        }
        SessionCommand::Show { id } => show(Method::GET, &["sessions", &id], None),
        SessionCommand::Restrict { id, narrowing } => {
            let body = given(
                json!({"restrict": narrowing.restriction()?, "private": narrowing.private.then_some(true)}),
            );
            if body == json!({}) {
                return Err(super::bad_input(
                    "say how to narrow it: --only, --offline, --restrict or --private",
                ));
            }
            show(Method::PATCH, &["sessions", &id], Some(body))
        }
        SessionCommand::Rest { id } => show(Method::POST, &["sessions", &id, "rest"], None),
        SessionCommand::Resume { id } => show(Method::POST, &["sessions", &id, "resume"], None),
        SessionCommand::End { id } => {
            client.send(Method::DELETE, &["sessions", &id], None)?;
            context.print_done(format!("Ended {id}."))
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

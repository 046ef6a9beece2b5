mod check;
mod history;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Subcommand;
use http::Method;
use lockkeeper_config::{
    Diagnostic, Diagnostics, ListKind, PolicyFormat, ReadPolicy, Settings, is_block_list,
    is_named_block_list, read_policy, read_policy_document, read_rules,
};
use lockkeeper_control::Question;
use lockkeeper_policy::{Egress, HumanDuration, Lists, Mode, Policy, Role, Rule, RulesByHost};

pub use self::{check::Offline, history::print_replay};
use super::{
    Context, bad_input,
    client::ApiRequest,
    output::{printable, say, say_json},
    read_file,
};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Read a policy or a plain list, print it as understood, and list what is not inspected. Exits with 2 and names each bad line
    Lint {
        /// A policy in YAML or JSON, a plain list, or - for standard input
        file: PathBuf,
    },
    /// Say what would happen to a URL, without sending anything there. Exits with 0 if allowed, and otherwise with 1
    #[command(allow_missing_positional = true)]
    Check {
        /// A policy or a plain list to ask [default: the organisation's policy, at the server]
        file: Option<PathBuf>,
        /// A URL, or host:port for a tunnel
        url: String,
        /// The request's method
        #[arg(long, default_value = "GET", value_name = "M")]
        method: String,
        /// Check a git push of this ref, such as refs/heads/main, to the repository at URL. Repeat it for more
        #[arg(long, value_name = "REF", conflicts_with = "graphql")]
        push: Vec<String>,
        /// Check a GraphQL request with this document
        #[arg(long, value_name = "DOCUMENT")]
        graphql: Option<String>,
    },
    /// Print the organisation's policy
    Show,
    /// Replace the policy with a file's. A plain list replaces only the mode and the allowlist
    Set {
        /// A policy in YAML or JSON, a plain list, or - for standard input
        file: PathBuf,
    },
    /// Add to the allowlist. The first rule also turns the mode from off to allowlist
    Allow {
        /// Such as example.org, '*.example.org' or git.example.org:22
        #[arg(required = true, value_name = "RULE")]
        rules: Vec<String>,
    },
    /// Add to the deny list
    Deny {
        /// Such as example.org, '*.example.org' or git.example.org:22
        #[arg(required = true, value_name = "RULE")]
        rules: Vec<String>,
    },
    /// Take rules out of the allowlist or, with --deny, the deny list
    Remove {
        /// Such as example.org, '*.example.org' or git.example.org:22
        #[arg(required = true, value_name = "RULE")]
        rules: Vec<String>,
        /// Change the deny list, and not the allowlist
        #[arg(long)]
        deny: bool,
    },
    /// Use named lists in the allowlist or, with --deny, the deny list
    Use {
        /// As `list all` names them
        #[arg(required = true, value_name = "LIST")]
        lists: Vec<String>,
        /// Change the deny list, and not the allowlist
        #[arg(long)]
        deny: bool,
        /// Stop using them
        #[arg(long)]
        remove: bool,
    },
    /// Set the mode: off, allowlist or open
    Mode {
        /// off, allowlist or open
        mode: Mode,
    },
    /// Say what a file would newly refuse and allow of recent traffic, if it were set. Nothing is saved
    Replay {
        /// A policy in YAML or JSON, a plain list, or - for standard input
        file: PathBuf,
        /// How far back, such as 24h
        #[arg(long, value_name = "TIME", default_value = "7d")]
        last: HumanDuration,
    },
    /// List the hosts that people have allowed for their own sessions, each with the rule for `policy allow`
    AllowedHosts,
    /// List the policy's versions, newest first
    History,
    /// Show what a version changed
    Diff {
        /// Its number, as `policy history` shows it
        version: u32,
        /// Compare it with this version [default: the one before it]
        #[arg(long, value_name = "VERSION")]
        against: Option<u32>,
    },
    /// Save an earlier version as the newest
    Rollback {
        /// Its number, as `policy history` shows it
        version: u32,
    },
}

pub fn run(context: &Context, command: PolicyCommand) -> Result<ExitCode> {
    match command {
        PolicyCommand::Check { file, url, method, push, graphql } => {
            let push = Some(push).filter(|refs| !refs.is_empty());
            return check::check(
                context,
                file.as_deref(),
                &Question { url, method: Some(method), push, graphql },
            );
        }
        PolicyCommand::Lint { file } => lint(context, &file),
        PolicyCommand::Show => {
            let policy = context.as_member(Role::Admin)?.send(Method::GET, &["policy"], None)?;
            print(context, &serde_json::from_value(policy)?)
        }
        PolicyCommand::Set { file } => {
            let read = read_unless_block_list(&file)?;
            // Only warnings about titles are printed here. `change` warns of the rest, from the policy as it is saved.
            warn_of(&file, read.warnings.iter().filter(|warning| warning.message.contains("title")));
            change(context, |policy| {
                set(policy, read);
                Ok(())
            })
        }
        PolicyCommand::Replay { file, last } => history::replay(context, read(&file)?, last),
        PolicyCommand::AllowedHosts => history::allowed_hosts(context),
        PolicyCommand::History => history::list(context),
        PolicyCommand::Diff { version, against } => history::diff(context, version, against),
        PolicyCommand::Rollback { version } => history::roll_back(context, version),
        PolicyCommand::Allow { rules } => {
            let rules = typed_rules(&rules, ListKind::Allow)?;
            change(context, |Policy { egress, .. }| {
                egress.turn_on();
                egress.allow.extend(rules);
                Ok(())
            })
        }
        PolicyCommand::Deny { rules } => {
            let rules = typed_rules(&rules, ListKind::Deny)?;
            change(context, |policy| {
                policy.egress.deny.extend(rules);
                Ok(())
            })
        }
        PolicyCommand::Remove { rules, deny } => {
            let rules = typed_rules(&rules, if deny { ListKind::Deny } else { ListKind::Allow })?;
            change(context, |Policy { egress, .. }| {
                let list = if deny { &mut egress.deny } else { &mut egress.allow };
                if let Some(rule) = rules.iter().find(|rule| !list.contains(rule)) {
                    return Err(bad_input(format!(
                        "{rule} is not in that list; `lockkeeper policy show` prints it"
                    )));
                }
                list.retain(|rule| !rules.contains(rule));
                Ok(())
            })
        }
        PolicyCommand::Use { lists, deny, remove } => change(context, |Policy { egress, .. }| {
            if !deny && !remove {
                egress.turn_on();
            }
            let used = if deny { &mut egress.deny_lists } else { &mut egress.allow_lists };
            if let Some(name) = lists.iter().find(|name| remove && !used.contains(name)) {
                return Err(bad_input(format!(
                    "{name} is not in use there; `lockkeeper policy show` prints what is"
                )));
            }
            used.retain(|name| !lists.contains(name));
            used.extend(lists.into_iter().filter(|_| !remove));
            Ok(())
        }),
        PolicyCommand::Mode { mode } => change(context, |policy| {
            policy.egress.mode = mode;
            Ok(())
        }),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn lint(context: &Context, file: &Path) -> Result<()> {
    let ReadPolicy { policy, form, .. } = read(file)?;
    note_unopened(&policy.egress);
    if form == PolicyFormat::List && !context.json {
        lockkeeper_config::write_rules(&policy.egress.allow).lines().try_for_each(say)
    } else {
        print(context, &policy)
    }
}

/// Prints the rules whose TLS is not inspected. Through such a rule, a sandbox can ask for any other site that is
/// served behind the same name.
fn note_unopened(Egress { mode, allow, report_only, .. }: &Egress) {
    if *mode == Mode::Off {
        return;
    }
    if *mode == Mode::Open || *report_only {
        eprintln!("not inspected: every host that no rule names");
    }
    let by_host = RulesByHost::new(allow);
    for rule in allow.iter().filter(|rule| by_host.is_unopened(*mode, rule)) {
        eprintln!("not inspected: {rule}");
    }
}

/// Replaces `policy` with the policy that was read. A plain list replaces only the mode and the allowlist.
fn set(policy: &mut Policy, read: ReadPolicy) {
    match read.form {
        PolicyFormat::Document => *policy = read.policy,
        PolicyFormat::List => {
            (policy.egress.mode, policy.egress.allow) = (Mode::Allowlist, read.policy.egress.allow);
            policy.egress.allow_lists.clear();
        }
    }
}

/// Returns the operator's lists, which are the only lists that a policy file can use without a server. Fails if
/// `egress` names any other list.
pub fn lists_for(egress: &Egress, settings: &Settings) -> Result<Lists> {
    let mut named = egress.allow_lists.iter().chain(&egress.deny_lists);
    match named.find(|name| !settings.lists.rules.contains_key(*name)) {
        Some(name) => Err(bad_input(format!(
            "there is no list called {name} here; pass --config with settings whose `lists` define it"
        ))),
        None => Ok(settings.lists.indexed()),
    }
}

/// Parses rules from the command line, each in the same way as a line of a list.
pub fn typed_rules(typed: &[String], kind: ListKind) -> Result<Vec<Rule>> {
    let mut all = Vec::new();
    for text in typed {
        let is_list_file = [".txt", ".csv", ".list", ".conf", ".json", ".yaml", ".yml"]
            .iter()
            .any(|end| text.ends_with(end));
        if is_list_file && Path::new(text).is_file() {
            let advice = "give rules here, and a file of rules to `lockkeeper list set NAME FILE` or `lockkeeper policy set FILE`";
            return Err(bad_input(format!("{text} is a file; {advice}")));
        }
        let messages = |problems: Diagnostics| {
            problems.0.iter().map(|problem| format!("{}\n", problem.message)).collect::<String>()
        };
        let rules = read_rules(text, kind).map_err(|problems| bad_input(messages(problems)))?;
        if rules.is_empty() {
            return Err(bad_input(format!("{text:?} holds no rule")));
        }
        all.extend(rules);
    }
    Ok(all)
}

pub fn read(file: &Path) -> Result<ReadPolicy> {
    let read = read_unless_block_list(file)?;
    warn_of(file, read.warnings.iter());
    Ok(read)
}

fn read_unless_block_list(file: &Path) -> Result<ReadPolicy> {
    let as_deny_list = || {
        Diagnostic::new(
            "to block what it lists, run `lockkeeper list set --deny NAME FILE` and `lockkeeper policy use --deny NAME`",
        )
    };
    read_file(file, |text| match read_policy(text) {
        Ok(read) if read.form == PolicyFormat::List && is_named_block_list(file) => {
            let advice = "the file is named as a block list, but a plain list is an allowlist; if it is one, rename the file";
            Err(Diagnostics(vec![Diagnostic::new(advice), as_deny_list()]))
        }
        Err(Diagnostics(problems)) if is_block_list(text) => {
            Err(Diagnostics([problems, vec![as_deny_list()]].concat()))
        }
        outcome => outcome,
    })
}

pub fn warn_of<'a>(file: &Path, warnings: impl Iterator<Item = &'a Diagnostic>) {
    warnings.for_each(|warning| eprintln!("warning: {}: {warning}", file.display()));
}

fn print(context: &Context, policy: &Policy) -> Result<()> {
    if context.json {
        say_json(&serde_json::to_value(policy)?)
    } else {
        say(serde_saphyr::to_string(policy)?.trim_end())
    }
}

/// Fetches the policy, applies `edit`, saves the result and prints what changed. Fails, and changes nothing, if someone
/// else changes the policy meanwhile.
fn change(context: &Context, edit: impl FnOnce(&mut Policy) -> Result<()>) -> Result<()> {
    let client = context.as_member(Role::Admin)?;
    let before = client.call(&ApiRequest::new(Method::GET, &["policy"]))?;
    let known = warnings(&before.body);
    let old: Policy = serde_json::from_value(before.body)?;
    let mut policy = old.clone();
    edit(&mut policy)?;
    let body = serde_json::to_value(&policy)?;
    let if_match = before.etag.as_deref();
    let reply = client.call(&ApiRequest {
        body: Some(&body),
        if_match,
        ..ApiRequest::new(Method::PUT, &["policy"])
    })?;
    let after = reply.body;
    let own = warnings(&after);
    // Only the server knows which tools there are.
    let has_new_tool_rules = policy.tools != old.tools;
    let from_server = reply
        .warnings
        .iter()
        .filter(|warning| has_new_tool_rules && !own.iter().any(|own| warning.ends_with(own)));
    for warning in own.difference(&known).chain(from_server.filter(|warning| warning.contains("tools.rules")))
    {
        eprintln!("warning: {}", printable(warning));
    }
    if context.json {
        return say_json(&after);
    }
    let saved: Policy = serde_json::from_value(after)?;
    let egress = &saved.egress;
    let listed = |rules: &[Rule], lists: &[String]| {
        let rules = match rules.len() {
            ..=10 => rules.iter().map(Rule::to_string).collect(),
            many => vec![format!("{many} rules")],
        };
        let all: Vec<_> =
            rules.into_iter().chain(lists.iter().map(|name| format!("the list {name}"))).collect();
        if all.is_empty() { "nothing".to_owned() } else { all.join(", ") }
    };
    let mode = match egress.mode {
        Mode::Off => "off, so nothing passes (`lockkeeper policy mode allowlist` turns it on)",
        Mode::Allowlist if egress.report_only => "allowlist, but report_only lets the rest through",
        mode => mode.as_str(),
    };
    say(format_args!(
        "Saved.\n  mode   {mode}\n  allow  {}\n  deny   {}",
        listed(&egress.allow, &egress.allow_lists),
        listed(&egress.deny, &egress.deny_lists)
    ))?;
    let is_said = |field: &str| {
        ["egress.mode", "egress.allow", "egress.deny"].iter().any(|said| field.starts_with(said))
    };
    history::print_other_changes("Also changed:", (&old, &saved), is_said)
}

fn warnings(policy: &serde_json::Value) -> BTreeSet<String> {
    let warnings = read_policy_document(&policy.to_string()).map(|read| read.warnings);
    warnings.into_iter().flatten().map(|warning| warning.message).collect()
}

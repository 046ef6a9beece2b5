//! Adds the examples at the end of `--help`. A test checks that each example parses.

use clap::Command;

/// Each example is shown in the help of its command, and of that command's parents.
const EXAMPLES: &[&str] = &[
    "serve --config settings.yaml",
    "profile show github",
    "profile show claude --rules",
    "doctor api.example.org",
    "console --person ana",
    "policy allow example.org '*.cdn.example.org'",
    "policy deny paste.example.org",
    "policy set policy.yaml",
    "policy check https://example.org/a --method POST",
    "policy check policy.yaml https://example.org/a",
    "policy check https://git.example.org/acme/app.git --push refs/heads/main",
    "policy lint allowlist.csv",
    "policy replay policy.yaml --last 24h",
    "policy use --deny ads",
    "apply lockkeeper/ --dry-run",
    "export -o lockkeeper.yaml",
    "schema apply",
    "list set ads hosts.txt",
    "session create --person ana --grant secret:api --json",
    "session exec --agent nightly -- curl -sS https://example.org",
    "session restrict ses_ID --only example.org",
    "secret set api --host api.example.org --env API_KEY",
    "secret set git --host git.example.org --username robot",
    "connector set m365 --kind microsoft --tenant TENANT_ID --client-id CLIENT_ID",
    "connector set wiki --kind mcp --url https://mcp.example.org/mcp --header Authorization",
    "connector review wiki --digest DIGEST --read search --outward publish",
    "connector connect m365 --person ana",
    "connector agent m365 --agent nightly --mailbox reports@example.org",
    "connector test m365 --agent nightly",
    "approval watch",
    "approval list --person ana",
    "approval approve call_ID --access all",
    "audit list --decision deny --since 2h",
    "audit tail --session ses_ID",
    "audit totals --by host --since 24h",
    "audit packages --package left-pad@1.3.0",
    "session packages ses_ID --cyclonedx",
    "audit export --since 2030-01-01 -o trail.jsonl",
    "audit verify trail.jsonl",
    "alert ack alr_ID --note 'A drill'",
    "webhook set chat https://hooks.example.org/lockkeeper --events alert",
    "usage --by actor --from 2030-01-01",
    "key create --role auditor --expires-in 90d",
    "org create acme --sessions 100",
    "address bind 172.16.0.2 ses_ID",
    "backup lockkeeper.backup",
    "restore lockkeeper.backup",
];

pub fn with_examples(program: Command) -> Command {
    program.mut_subcommands(|command| add(command, ""))
}

/// Adds the examples to `command` and its subcommands. `above` holds the names of the parent commands,
/// each followed by a space.
fn add(command: Command, above: &str) -> Command {
    let start = format!("{above}{} ", command.get_name());
    let own = EXAMPLES.iter().filter(|example| example.starts_with(&start));
    let lines = String::from_iter(own.map(|example| format!("\n  lockkeeper {example}")));
    if lines.is_empty() {
        return command;
    }
    let before = command.get_after_help().map(|text| format!("{text}\n\n")).unwrap_or_default();
    command.after_help(format!("{before}Examples:{lines}")).mut_subcommands(|below| add(below, &start))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Arguments;

    #[test]
    fn every_example_is_a_command_line_that_parses() {
        for example in EXAMPLES {
            let words = ["lockkeeper".to_owned()]
                .into_iter()
                .chain(example.replace("A drill", "drill").split(' ').map(String::from).collect::<Vec<_>>());
            Arguments::command()
                .try_get_matches_from(words)
                .unwrap_or_else(|error| panic!("{example}: {error}"));
        }
        let mut program = with_examples(Arguments::command());
        let check = program.find_subcommand_mut("policy").unwrap().find_subcommand_mut("check").unwrap();
        assert!(check.render_help().to_string().contains("\n  lockkeeper policy check https://"));
    }

    #[test]
    fn every_command_and_argument_is_described() {
        let mut commands = vec![Arguments::command()];
        while let Some(command) = commands.pop() {
            assert!(command.get_about().is_some(), "{}", command.get_name());
            for argument in command.get_arguments() {
                let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
                assert!(
                    help.starts_with(char::is_alphabetic),
                    "{} {}",
                    command.get_name(),
                    argument.get_id()
                );
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}

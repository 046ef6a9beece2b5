use std::{thread::sleep, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use jiff::Timestamp;
use lockkeeper_policy::{Decision, Kind, Role, Span};
use serde_json::Value;

use super::{
    Context, bad_input,
    client::read_pages,
    output::{cell, say, say_json, table},
};

const HEADINGS: [&str; 8] = ["TIME", "KIND", "DECISION", "WHO", "SESSION", "UP", "DOWN", "WHAT"];

#[derive(Subcommand)]
pub enum Command {
    /// Print the latest records, oldest first
    List {
        #[command(flatten)]
        filter: Filter,
        /// How many
        #[arg(long, short = 'n', default_value_t = 50)]
        limit: usize,
    },
    /// Print the latest records, and then each new one. With --json, one object a line
    Tail {
        #[command(flatten)]
        filter: Filter,
        /// How many to begin with
        #[arg(long, short = 'n', default_value_t = 10)]
        limit: usize,
    },
}

#[derive(Args)]
pub struct Filter {
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    #[arg(long)]
    host: Option<String>,
    /// allow or deny
    #[arg(long)]
    decision: Option<Decision>,
    /// Such as request, tunnel or policy_changed
    #[arg(long)]
    kind: Option<Kind>,
    /// Such as host_not_allowed
    #[arg(long)]
    code: Option<String>,
    #[arg(long, value_name = "ID")]
    actor: Option<String>,
    /// Such as m365_mail_send
    #[arg(long)]
    tool: Option<String>,
    #[arg(long, value_name = "ID")]
    call: Option<String>,
    #[arg(long, value_name = "KEY=VALUE")]
    label: Option<String>,
    /// A time such as 2030-01-31T09:00:00Z, a date in UTC, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<String>,
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<String>,
}

fn moment(text: &str) -> Result<String, &'static str> {
    let time =
        (text.parse::<Timestamp>().or_else(|_| format!("{text}T00:00:00Z").parse()).ok()).or_else(|| {
            text.parse::<Span>()
                .ok()
                .filter(|_| text.ends_with(char::is_alphabetic))
                .map(|ago| Timestamp::now() - ago.duration())
        });
    time.map(|time| time.to_string())
        .ok_or("write a time such as 2030-01-31T09:00:00Z, a date, or a length such as 2h")
}

impl Filter {
    fn query(self) -> Vec<(&'static str, String)> {
        let parts = [
            ("session", self.session),
            ("host", self.host),
            ("decision", self.decision.map(|decision| decision.to_string())),
            ("kind", self.kind.map(|kind| kind.to_string())),
            ("code", self.code),
            ("actor", self.actor),
            ("tool", self.tool),
            ("call", self.call),
            ("label", self.label),
            ("since", self.since),
            ("until", self.until),
        ];
        parts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

pub fn run(context: &Context, command: Command) -> Result<()> {
    let client = context.as_member(Role::Admin)?;
    let follows = matches!(command, Command::Tail { .. });
    let (Command::List { filter, limit } | Command::Tail { filter, limit }) = command;
    let filter = filter.query();
    let _inside = client.runtime().enter();
    let unserved = client.unserved_trail(context)?;
    let read = |query: &[(&str, String)]| match &unserved {
        None => client.page(&["audit"], query),
        Some((trail, org)) => {
            let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
            client.runtime().block_on(lockkeeper_api::search_trail(trail, org, &query)).map_err(bad_input)
        }
    };
    let (mut records, mut page) = read_pages(limit, &filter, read)?;
    records.reverse();
    match (follows, context.json) {
        (false, true) => return say_json(&records.into()),
        (false, false) if records.is_empty() => return say("No records match."),
        (false, false) => {
            return say(table(
                [HEADINGS.map(String::from).to_vec()].into_iter().chain(records.iter().map(row)),
            ));
        }
        (true, _) => {}
    }

    let mut cursor = cell(&page, "/end");
    loop {
        records.iter().try_for_each(|record| if context.json { say(record) } else { say(line(record)) })?;
        let query =
            [filter.clone(), vec![("order", "oldest".into()), ("limit", "1000".into()), ("cursor", cursor)]]
                .concat();
        page = read(&query)?;
        records = page.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        cursor = cell(&page, if page.get("next").is_some_and(Value::is_string) { "/next" } else { "/end" });
        if records.is_empty() {
            sleep(Duration::from_millis(300));
        }
    }
}

fn row(record: &Value) -> Vec<String> {
    let given =
        |pointer| record.pointer(pointer).filter(|value| !value.is_null()).map(|_| cell(record, pointer));
    let is_traffic = given("/by").is_none();
    let of_traffic = |pointer| if is_traffic { cell(record, pointer) } else { "-".into() };
    let place = given("/host").map(|host| {
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = given("/port").map(|port| format!(":{port}"));
        format!("{host}{}{}", port.unwrap_or_default(), given("/path").unwrap_or_default())
    });
    let what = [
        given("/tool").map(|tool| format!("{tool} {}", cell(record, "/outcome"))).or(given("/connector")),
        given("/recipients").map(|all| format!("to {all}")),
        given("/method"),
        place,
        given("/status").map(|status| format!("-> {status}")),
        given("/count").map(|count| format!("{count} more to {}", cell(record, "/hosts"))),
        given("/code").map(|code| format!("({code})")),
        given("/near_miss").map(|rule| format!("near miss: {rule}")),
        given("/secrets").map(|names| format!("with {names}")),
        given("/detail"),
    ];
    vec![
        cell(record, "/time"),
        cell(record, "/kind"),
        if is_traffic || given("/tool").is_some() { cell(record, "/decision") } else { "-".into() },
        given("/by/name")
            .or(given("/by/id"))
            .or(given("/by/kind"))
            .unwrap_or_else(|| cell(record, "/actor/id")),
        cell(record, "/session"),
        of_traffic("/bytes_up"),
        of_traffic("/bytes_down"),
        what.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ]
}

/// A row at fixed widths, since the rows after it are not known yet.
fn line(record: &Value) -> String {
    let cells = row(record).into_iter().zip([24, 18, 5, 12, 24, 8, 8, 0]);
    cells.map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  ")
}

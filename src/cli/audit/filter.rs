//! Defines the flags that filter audit records.

use clap::Args;
use jiff::Timestamp;
use lockkeeper_policy::{Decision, HumanDuration, Kind};

#[derive(Args)]
pub struct FilterArgs {
    /// The session's id
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// A host, or HOST:PORT
    #[arg(long)]
    host: Option<String>,
    /// allow or deny
    #[arg(long)]
    decision: Option<Decision>,
    /// Such as request, tunnel or policy_changed
    #[arg(long)]
    kind: Option<Kind>,
    /// A kind to leave out, such as trail_read
    #[arg(long, value_name = "KIND")]
    except_kind: Option<Kind>,
    /// Such as host_not_allowed
    #[arg(long)]
    code: Option<String>,
    /// An actor, or whoever made a change
    #[arg(long, value_name = "ID")]
    actor: Option<String>,
    /// Such as m365_mail_send
    #[arg(long)]
    tool: Option<String>,
    /// A tool call's id
    #[arg(long, value_name = "ID")]
    call: Option<String>,
    /// A package's name, or NAME@VERSION or NAME==VERSION
    #[arg(long, value_name = "NAME")]
    package: Option<String>,
    /// A session's label
    #[arg(long, value_name = "KEY=VALUE")]
    label: Option<String>,
    /// A time such as 2030-01-31T09:00:00Z, a date in UTC, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<String>,
    /// The end of the range, written as for --since
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<String>,
}

fn moment(text: &str) -> Result<String, &'static str> {
    let time =
        (text.parse::<Timestamp>().or_else(|_| format!("{text}T00:00:00Z").parse()).ok()).or_else(|| {
            text.parse::<HumanDuration>()
                .ok()
                .filter(|_| text.ends_with(char::is_alphabetic))
                .map(|ago| Timestamp::now() - ago.duration())
        });
    time.map(|time| time.to_string())
        .ok_or("write a time such as 2030-01-31T09:00:00Z, a date, or a length such as 2h")
}

impl FilterArgs {
    pub fn query(self) -> Vec<(&'static str, String)> {
        let parts = [
            ("session", self.session),
            ("host", self.host),
            ("decision", self.decision.map(|decision| decision.to_string())),
            ("kind", self.kind.map(|kind| kind.to_string())),
            ("except_kind", self.except_kind.map(|kind| kind.to_string())),
            ("code", self.code),
            ("actor", self.actor),
            ("tool", self.tool),
            ("call", self.call),
            ("package", self.package),
            ("label", self.label),
            ("since", self.since),
            ("until", self.until),
        ];
        parts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

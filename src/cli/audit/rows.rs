//! A record as a row of a table.

use serde_json::Value;

use crate::cli::output::cell;

pub const HEADINGS: [&str; 8] = ["TIME", "KIND", "DECISION", "WHO", "SESSION", "UP", "DOWN", "WHAT"];

pub fn row(record: &Value) -> Vec<String> {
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
        given("/count")
            .zip(given("/hosts"))
            .map(|(count, hosts)| format!("{count} more to {hosts}"))
            .or(given("/count").map(|count| format!("×{count}"))),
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
pub fn line(record: &Value) -> String {
    let cells = row(record).into_iter().zip([24, 18, 5, 12, 24, 8, 8, 0]);
    cells.map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  ")
}

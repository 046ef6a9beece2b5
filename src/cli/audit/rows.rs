//! Formats an audit record as a row of a table.

use serde_json::Value;

use crate::cli::output::cell;

pub const HEADINGS: [&str; 8] = ["TIME", "KIND", "DECISION", "WHO", "SESSION", "UP", "DOWN", "WHAT"];

pub fn row(record: &Value) -> Vec<String> {
    let given = |pointer: &str| {
        record.pointer(pointer).filter(|value| !value.is_null()).map(|_| cell(record, pointer))
    };
    let is_traffic = given("/by").is_none();
    let is_progress = record.get("kind").is_some_and(|kind| kind == "uploading");
    let bytes = |direction| match given(&format!("/noted_{direction}")) {
        Some(noted) if is_progress => format!("+{noted}"),
        _ if is_traffic => cell(record, &format!("/bytes_{direction}")),
        _ => "-".into(),
    };
    let place = given("/host").map(|host| {
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = given("/port").map(|port| format!(":{port}"));
        format!("{host}{}{}", port.unwrap_or_default(), given("/path").unwrap_or_default())
    });
    // A card about a sandbox's traffic has a host. The record's kind already says what has become of it.
    let call = given("/tool").map(|tool| {
        if place.is_some() && ["request", "host"].contains(&tool.as_str()) {
            cell(record, "/call")
        } else {
            format!("{tool} {}", cell(record, "/outcome"))
        }
    });
    let refs = record
        .get("refs")
        .and_then(Value::as_array)
        .map(|refs| Vec::from_iter(refs.iter().map(|update| cell(update, "/ref"))).join(" "));
    let what = [
        call.or(given("/connector")),
        given("/recipients").map(|all| format!("to {all}")),
        given("/method"),
        place,
        refs,
        given("/graphql"),
        given("/package").map(|name| {
            format!("[{name}{}]", given("/version").map(|version| format!(" {version}")).unwrap_or_default())
        }),
        given("/too_new").map(|versions| format!("too new: {versions}")),
        given("/mutations"),
        given("/status").map(|status| format!("-> {status}")),
        given("/count")
            .zip(given("/hosts").filter(|_| given("/host").is_none()))
            .map(|(count, hosts)| format!("{count} more to {hosts} and perhaps others"))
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
        bytes("up"),
        bytes("down"),
        what.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ]
}

/// Formats a row at fixed column widths, since the rows after it are not known yet.
pub fn line(record: &Value) -> String {
    let cells = row(record).into_iter().zip([24, 18, 5, 12, 24, 8, 8, 0]);
    cells.map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  ")
}

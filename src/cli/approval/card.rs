//! Prints a card in a terminal.

use anyhow::Result;
use lockkeeper_broker::{Approval, FieldKind};
use lockkeeper_policy::{CallCode, CallStatus, HostAccess, Size};

use crate::cli::output::{printable, say};

/// The warnings come last, so that a long body cannot scroll them away.
pub fn print(approval: &Approval) -> Result<()> {
    let Approval { id, session, card, .. } = approval;
    say(format_args!("{}\n{id}, of the session {session}\n", printable(&card.title)))?;
    for field in &card.fields {
        let label = printable(&field.label);
        if field.kind != FieldKind::LongText {
            say(format_args!("{label}: {}", printable(&field.value)))?;
            continue;
        }
        say(format_args!("{label}:"))?;
        // The bar keeps a line of the text from passing for a field.
        for line in field.value.lines() {
            say(format_args!("  | {}", printable(&line.replace('\t', "    "))))?;
        }
    }
    for file in &card.attachments {
        say(format_args!("Attachment: {}, {}", printable(&file.name), Size(file.size)))?;
    }
    if !card.attachments.is_empty() {
        say(format_args!("To read the attachments: lockkeeper approval show {id} --save FOLDER"))?;
    }
    for warning in &card.warnings {
        say(format_args!("Warning: {}", printable(warning)))?;
    }
    say(format_args!("\n{}", standing(approval)))
}

/// Says what has become of a card.
pub fn standing(approval: &Approval) -> String {
    let Approval { status, code, message, access, origin_status, card, .. } = approval;
    let why = message.as_deref().map(|message| format!(": {}", printable(message))).unwrap_or_default();
    match (status, access, origin_status) {
        (CallStatus::PendingApproval, ..) => format!("It waits for your answer until {:.0}.", card.expires_at),
        (CallStatus::Approved, ..) => {
            "Approved. It is sent once: now if the sandbox is still waiting, and otherwise when it tries again.".into()
        }
        (CallStatus::Running, ..) => "Approved, and under way.".into(),
        (CallStatus::Done, Some(HostAccess::Downloads), _) => {
            "This session may download from the host. To allow everything, approve again with --access all.".into()
        }
        (CallStatus::Done, Some(HostAccess::All), _) => "This session may send anything to the host.".into(),
        (CallStatus::Done, _, Some(status)) => format!("Approved and sent. The server's status was {status}."),
        (CallStatus::Done, ..) => format!("Approved, and done{why}."),
        (CallStatus::Denied, ..) if *code == Some(CallCode::Rejected) => "Rejected.".into(),
        (CallStatus::Denied | CallStatus::Failed, ..) => format!("This was not done{why}."),
        (CallStatus::Unknown, ..) => format!("This may or may not have taken effect{why}."),
    }
}

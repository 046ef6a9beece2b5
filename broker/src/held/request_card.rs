//! Makes the card of a sandbox's request.

use std::fmt::Write;

use lockkeeper_policy::{Content, Operations, Target};
use lockkeeper_state::{Session, approvals::HeldRequest};
use percent_encoding::percent_decode_str;

use super::{
    body_card::{self, StoredBody},
    push_card,
};
use crate::{Card, failure::Result};

pub(crate) const PRIVATE: &str = "This session has read private data, and could be sending some of it.";
const SENT_BEFORE: &str =
    "The same request has been approved and sent before. Approving sends it a second time.";
const UNENCRYPTED: &str = "It goes without TLS, so others on the way can read it.";
const NOT_ASCII: &str = "The host's name has letters from outside ASCII, and may imitate another name.";

pub(super) async fn card(
    session: &Session,
    request: &HeldRequest,
    body: Option<&mut StoredBody>,
    was_sent_before: bool,
) -> Result<Card> {
    let HeldRequest { target, is_tls, method, uri, headers, content, credentials, .. } = request;
    let (scheme, usual_port) = if *is_tls { ("https", 443) } else { ("http", 80) };
    let place = if target.port == usual_port { target.host.to_string() } else { target.to_string() };
    let title = match content {
        Some(Content::Push(_)) => format!("Push to {place}"),
        _ => format!("Send {:.32} to {place}", method.as_str()),
    };
    let url = format!("{scheme}://{place}{uri}");
    let decoded = as_text(&Vec::from_iter(percent_decode_str(&url)));
    let mut card = Card::new(&title)
        .text("Method", method.as_str())
        .text("URL", &url)
        .text("URL, decoded", if decoded == url { "" } else { &decoded })
        .text("Credential to be added", &credentials_in_words(credentials))
        .warn_if(was_sent_before, SENT_BEFORE)
        .warn_if(!is_tls, UNENCRYPTED);
    card = warn_of_place(card, session, target);

    if let Some(Content::Graphql(Operations::Mutations(names))) = content {
        card = card.text("GraphQL mutations", &names.join(", "));
    } else if let Some(Content::Graphql(Operations::Unknown(why))) = content {
        card = card.warn_if(true, &format!("Lockkeeper cannot tell what this does: {why}."));
    }
    card = match (body, content) {
        (None, _) => card.text("Body", "None"),
        (Some(body), Some(Content::Push(push))) => push_card::add(card, push, body).await?,
        (Some(body), _) => body_card::add(card, headers, body).await?,
    };
    let lines = headers.iter().map(|(name, value)| format!("{name}: {}", as_text(value.as_bytes())));
    Ok(card.long_text("Headers", &Vec::from_iter(lines).join("\n")))
}

/// Adds the warnings that hold for anything that `session` sends to `target`.
pub(super) fn warn_of_place(card: Card, session: &Session, target: &Target) -> Card {
    let is_international = target.host.as_str().split('.').any(|label| label.starts_with("xn--"));
    card.warn_if(session.is_private(), PRIVATE).warn_if(is_international, NOT_ASCII)
}

pub(super) fn credentials_in_words(grants: &[String]) -> String {
    let in_words = |grant: &String| match grant.split_once(':') {
        Some(("connector", name)) => format!("Your own account at {name}"),
        _ => format!("The secret {}", grant.trim_start_matches("secret:")),
    };
    if grants.is_empty() { "None".into() } else { Vec::from_iter(grants.iter().map(in_words)).join("; ") }
}

/// Returns `bytes` as text, with each byte that is not UTF-8 spelt out.
pub(super) fn as_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            write!(text, "⟦0x{byte:02X}⟧").ok();
        }
    }
    text
}

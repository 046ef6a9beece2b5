//! Shows a git push on its card: the refs, and the commits that they would then lead to.

use std::collections::{HashMap, HashSet, VecDeque};

use jiff::Timestamp;
use lockkeeper_policy::{Push, RefUpdate};

use super::{
    body_card::StoredBody,
    pack::{GitObject, leading_objects},
    request_card::as_text,
};
use crate::{Card, failure::Result};

/// How much of the pack's beginning is searched for commits.
const PACK_READ: u64 = 2 << 20;
/// A header that counts no objects, and a checksum.
const LONGEST_EMPTY_PACK: u64 = 12 + 32;
const MOST_COMMITS: usize = 100;
const MOST_TEXT: usize = 256 << 10;
/// The most refs for which the card works out whether history is kept, and warns by name.
const MOST_CHECKED: usize = 20;

const WHERE_IT_MAY_BE: &str = "The server may have it already, or it may lie deeper in the pack.";
const NO_FILES: &str = "The card cannot show the files in these commits, or anything else in the pack. Names and \
    dates are as the sandbox wrote them.";

/// A commit or a tag, with the ids of the commits that it leads to.
struct Entry {
    kind: &'static str,
    text: String,
    leads_to: Vec<String>,
}

type History = HashMap<String, Entry>;

pub(super) async fn add(mut card: Card, push: &Push, body: &mut StoredBody) -> Result<Card> {
    let pack = push.pack_at as u64..body.file.size;
    let is_sha256 = push.updates.iter().any(|update| update.new.len() == 64);
    let beginning = body.read(&pack, PACK_READ).await?;
    let has_objects = beginning.get(8..12) != Some(&[0; 4]) || pack.end - pack.start > LONGEST_EMPTY_PACK;
    let objects = leading_objects(&beginning, is_sha256);
    let history: History = objects.into_iter().map(|(id, object)| (id, Entry::of(&object))).collect();

    card = match push.updates.as_slice() {
        [only] => card.text("Refs", &in_words(only)),
        all => card.long_text("Refs", &Vec::from_iter(all.iter().map(in_words)).join("\n")),
    };
    for update in push.updates.iter().take(MOST_CHECKED) {
        card = warn_of(card, update, &history);
    }
    card = card.warn_if(
        push.updates.len() > MOST_CHECKED,
        &format!("Only the first {MOST_CHECKED} refs have been checked for deletions and force pushes."),
    );
    for option in &push.options {
        card = card.text("Push option", if option.is_empty() { "(empty)" } else { option });
    }
    card = add_commits(card, push, &history)
        .long_text("git's capabilities", &push.capabilities.join(" "))
        .text("History cut off at", &push.shallow.join(" "));
    if !pack.is_empty() {
        body.attach("push.pack", pack).await?;
        card = card.warn_if(has_objects, NO_FILES);
    }
    Ok(body.list_on(card))
}

fn in_words(update: &RefUpdate) -> String {
    let RefUpdate { name, old, new } = update;
    if update.deletes() {
        format!("Delete {name}, which is at {old}")
    } else if update.creates() {
        format!("Create {name} at {new}")
    } else {
        format!("Move {name} from {old} to {new}")
    }
}

fn warn_of(card: Card, update: &RefUpdate, history: &History) -> Card {
    let name = &update.name;
    if update.deletes() {
        return card.warn_if(true, &format!("This deletes {name}."));
    }
    let keeps_history = update.creates() || reached([&update.new], history).contains(&&update.old);
    if !history.contains_key(&update.new) {
        let unseen = format!("The card cannot show the commit that {name} would be at. {WHERE_IT_MAY_BE}");
        let unknown = format!("Lockkeeper cannot tell whether this is a force push to {name}.");
        return card.warn_if(true, &unseen).warn_if(!keeps_history, &unknown);
    }
    let forced = format!("This may be a force push: the commits here do not build on where {name} is now.");
    card.warn_if(!keeps_history, &forced)
}

fn add_commits(mut card: Card, push: &Push, history: &History) -> Card {
    let ids = reached(push.updates.iter().map(|update| &update.new), history);
    let is_named = |id: &String| push.updates.iter().any(|update| [&update.old, &update.new].contains(&id));
    let unseen = Vec::from_iter(
        ids.iter().filter(|id| !history.contains_key(**id) && !is_named(id)).map(|id| format!("{id:.12}")),
    );
    if let Some((first, more)) = unseen.split_first() {
        let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        card = card.warn_if(
            true,
            &format!("These commits build on {first}{more}, which the card cannot show. {WHERE_IT_MAY_BE}"),
        );
    }
    let entries = Vec::from_iter(ids.into_iter().filter_map(|id| history.get_key_value(id)));
    let mut room = MOST_TEXT;
    let mut shown = 0;
    for (id, Entry { kind, text, .. }) in entries.iter().take(MOST_COMMITS) {
        let Some(left) = room.checked_sub(text.len()) else { break };
        room = left;
        shown += 1;
        card = card.long_text(&format!("{} {id:.12}", if *kind == "tag" { "Tag" } else { "Commit" }), text);
    }
    let more = entries.len() - shown;
    card.warn_if(more > 0, &format!("At least {more} more of its commits are not shown."))
}

/// Returns the ids that `tips` lead to, nearest first. They include the first ids that `history` lacks.
fn reached<'a>(tips: impl IntoIterator<Item = &'a String>, history: &'a History) -> Vec<&'a String> {
    let mut waiting = VecDeque::from_iter(tips);
    let mut seen = HashSet::new();
    let mut ids = Vec::new();
    while let Some(id) = waiting.pop_front() {
        if seen.insert(id) {
            ids.push(id);
            waiting.extend(history.get(id).iter().flat_map(|entry| &entry.leads_to));
        }
    }
    ids
}

impl Entry {
    fn of(object: &GitObject) -> Self {
        let whole = as_text(&object.bytes);
        let (head, message) = whole.split_once("\n\n").unwrap_or((&whole, ""));
        let values = |key: &'static str| head.lines().filter_map(move |line| line.strip_prefix(key));
        // git takes as parents only the lines that directly follow the tree, so no other line counts here.
        let leads_to = match object.kind {
            "tag" => Vec::from_iter(head.split('\n').take(1).map_while(|line| line.strip_prefix("object "))),
            _ => Vec::from_iter(head.split('\n').skip(1).map_while(|line| line.strip_prefix("parent "))),
        };
        let people =
            [("Author", "author "), ("Committer", "committer "), ("Tagger", "tagger ")].into_iter().flat_map(
                |(label, key)| values(key).map(move |value| format!("{label}: {}\n", signature(value))),
            );
        Self {
            kind: object.kind,
            text: format!("{}\n{}", String::from_iter(people), message.trim_end()),
            leads_to: leads_to.into_iter().map(str::to_owned).collect(),
        }
    }
}

/// Writes the date of `Name <address> SECONDS ZONE` for a reader.
fn signature(value: &str) -> String {
    let dated = || {
        let (who, seconds) = value.rsplit_once(' ')?.0.rsplit_once(' ')?;
        Some(format!("{who}, {}", Timestamp::from_second(seconds.parse().ok()?).ok()?))
    };
    dated().unwrap_or_else(|| value.to_owned())
}

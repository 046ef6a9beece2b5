//! Judges one request by the rules of its host, and says what is missing if none of them allows it.

use super::{Refused, refused};
use crate::{Content, ContentKind, Denial, Need, Operations, Request, RuleMatch, egress::index::IndexedRule};

const NO_RULE: Denial = Denial::RequestNotAllowed(
    "no rule for this host allows this method and path; an administrator can add one",
);
const TOO_DEEP: Denial = Denial::RequestNotAllowed(
    "no rule for this host allows this path, since * stands for one segment; an administrator can write ** for any number",
);
const NO_UPLOAD: Denial = Denial::RequestNotAllowed(
    "the rule for this host is download_only, and does not cover this request; an administrator can add one",
);
const ONLY_PACKAGES: Denial = Denial::RequestNotAllowed(
    "at a package index only a package's versions and its files can be read; publishing, audits and searches do not pass",
);
const UNREAD_PUSH: Denial = Denial::RequestNotAllowed("the rule goes by the refs that a push moves");
const UNREAD_GRAPHQL: Denial = Denial::RequestNotAllowed("the rule goes by what a GraphQL request holds");
const PUSH_OPTIONS: Denial = Denial::RequestNotAllowed(
    "no rule allows push options, which can do more than move a ref; push without them",
);
const MIXED_PUSH: Denial =
    Denial::RequestNotAllowed("no one rule allows all of these refs; push them one at a time");
const MUTATION: Denial = Denial::RequestNotAllowed(
    "this is a GraphQL mutation, and the rule allows only queries; an administrator can let it ask",
);

/// Returns the first of the `entries` that allows `request`. `first` is the first of them all.
pub(super) fn fitting<'a>(
    first: &'a IndexedRule,
    entries: &[&'a IndexedRule],
    request: &Request,
) -> Result<&'a IndexedRule, Refused> {
    let mut ambiguous = None;
    for entry in entries {
        match entry.rule.fit(request) {
            RuleMatch::Yes => return Ok(entry),
            RuleMatch::Ambiguous => ambiguous = ambiguous.or(Some(entry)),
            RuleMatch::No => {}
        }
    }
    if let Some(entry) = ambiguous {
        return Err(refused(Denial::AMBIGUOUS, &entry.label));
    }
    let asking =
        entries.iter().copied().find(|entry| !entry.rule.otherwise.refuses() && request.can_be_shown());
    let reading = entries.iter().find_map(|entry| Some((*entry, entry.rule.reads(request)?)));
    // A card shows a push's refs, so they are read even if no rule goes by them.
    let reading = reading.or(asking.filter(|_| request.is_push()).map(|entry| (entry, ContentKind::Push)));
    let refusal = match (reading, request.content()) {
        (Some((entry, kind)), None) => {
            let denial = if kind == ContentKind::Push { UNREAD_PUSH } else { UNREAD_GRAPHQL };
            return Err(Refused { need: Some(Need::Content(kind)), ..refused(denial, &entry.label) });
        }
        (Some((entry, _)), Some(content)) => refused(why_not(content, entries, request), &entry.label),
        (None, _) => match entries.iter().find(|entry| entry.rule.allows_parent_of(request)) {
            Some(entry) => refused(TOO_DEEP, &entry.label),
            None if first.rule.packages.is_some() => refused(ONLY_PACKAGES, &first.label),
            None => refused(if first.rule.download_only { NO_UPLOAD } else { NO_RULE }, &first.label),
        },
    };
    match asking {
        Some(entry) if request.is_approved() => Ok(entry),
        Some(entry) => Err(Refused { need: Some(Need::Approval), ..refused(refusal.denial, &entry.label) }),
        None => Err(refusal),
    }
}

fn why_not(content: &Content, entries: &[&IndexedRule], request: &Request) -> Denial {
    let push = match content {
        Content::Push(push) => push,
        Content::UnreadablePush(why) | Content::Graphql(Operations::Unknown(why)) => {
            return Denial::RequestNotAllowed(why);
        }
        Content::Graphql(Operations::Mutations(_)) => return MUTATION,
        Content::Graphql(Operations::Queries) => return NO_RULE,
    };
    let for_repository = || entries.iter().filter(|entry| entry.rule.path_fit(request) == RuleMatch::Yes);
    let is_allowed = |name: &str| for_repository().any(|entry| entry.rule.allows_ref(name));
    match push.updates.iter().find(|update| !is_allowed(&update.name)) {
        Some(update) => Denial::RefNotAllowed(update.name.clone()),
        None if !push.options.is_empty() => PUSH_OPTIONS,
        None if push.updates.is_empty() => NO_RULE,
        None => MIXED_PUSH,
    }
}

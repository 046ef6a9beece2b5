//! Renders the preview of a policy change: what differs, and what the change would do to the last week's traffic.

use lockkeeper_control::{Affected, Replay};
use lockkeeper_policy::Difference;
use maud::{Markup, html};
use serde_json::Value;

use crate::{
    format::{Tone, code, codes, count, long_table, notice, number, text},
    policy_words,
};

/// The most entries that a list shows at first. The rest are collapsed.
const ENTRIES_SHOWN: usize = 200;
const HOSTS_SHOWN: usize = 50;

pub(crate) fn differences(all: &[Difference]) -> Markup {
    html! {
        dl.diff { @for Difference { field, removed, added } in all {
            dt { (policy_words::label(field).unwrap_or(field)) }
            dd { (entries(field, removed, false)) (entries(field, added, true)) }
        } }
    }
}

fn entries(field: &str, values: &[Value], is_added: bool) -> Markup {
    let list = |values: &[Value]| {
        html! { ul { @for value in values {
            @let words = policy_words::value(field, value);
            li { @if is_added { ins { (words) } } @else { del { (words) } } }
        } } }
    };
    let (first, rest) = values.split_at(values.len().min(ENTRIES_SHOWN));
    html! {
        @if !first.is_empty() { (list(first)) }
        @if !rest.is_empty() {
            details { summary { (number(rest.len() as u64)) " more " @if is_added { "added" } @else { "removed" } } (list(rest)) }
        }
    }
}

pub(crate) fn replayed(replay: &Replay) -> Markup {
    html! {
        h3 { "The last 7 days of traffic, replayed" }
        @if replay.hosts == 0 {
            p { "There has been no traffic to try it on." }
        } @else if replay.newly_refused.is_empty() && replay.newly_inspected.is_empty() && replay.newly_asked.is_empty() && replay.newly_read.is_empty() && replay.complete {
            p { "Nothing that passed would be refused. Sandboxes asked for " (count(replay.hosts, "hosts")) "." }
        }
        (affected("Would now be refused", Tone::Bad, &replay.newly_refused))
        (affected("Would now be allowed", Tone::Good, &replay.newly_allowed))
        (affected("Would now wait for the person", Tone::Wary, &replay.newly_asked))
        (affected("Would now be judged by their bodies, which were not recorded", Tone::Wary, &replay.newly_read))
        (affected("Would now be inspected, so clients must trust your CA", Tone::Wary, &replay.newly_inspected))
        @if !replay.newly_inspected.is_empty() {
            p.hint { "What they asked those hosts for was not seen, so the new rules may refuse it." }
        }
        (affected("Treated differently, but too many to replay", Tone::Wary, &replay.not_replayed))
        @if !replay.complete {
            p.hint { "Not all of the traffic could be replayed, so the true counts may be higher." }
        }
    }
}

fn affected(title: &str, tone: Tone, hosts: &[Affected]) -> Markup {
    if hosts.is_empty() {
        return Markup::default();
    }
    let row = |affected: &Affected| {
        let examples = match affected.examples.as_slice() {
            [] if affected.code.is_some() => text("Everything"),
            examples => codes(examples),
        };
        [code(&affected.host), text(number(affected.count)), examples]
    };
    let words = html! {
        p { strong { (title) ": " (count(hosts.len(), "hosts")) } }
        (long_table(["Host", "Requests#", "Such as"], HOSTS_SHOWN, hosts.iter().map(row)))
    };
    notice(tone, words)
}

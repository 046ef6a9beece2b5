//! Splits a pasted list into its entries.

use lockkeeper_policy::Rule;
use serde_json::Value;

use crate::{
    Document, ListKind, Problem, Problems,
    rules::{Findings, Written},
};

/// The rules of a pasted list.
pub fn read_rules(text: &str, kind: ListKind) -> Result<Vec<Rule>, Problems> {
    let mut findings = Findings::default();
    let entries = entries(text, &mut findings);
    let rules = findings.read(entries, kind);
    findings.finish().map(|_| rules)
}

/// Entries may be parted by lines, spaces, commas or semicolons, and may be quoted or bulleted.
pub(crate) fn entries(text: &str, findings: &mut Findings) -> Vec<Written> {
    let mut entries = Vec::new();
    let lines: Vec<_> = (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(|(number, line)| (number, content(line)))
        .filter(|(_, line)| words(line).next().is_some())
        .collect();
    for (at, &(number, line)) in lines.iter().enumerate() {
        let written = |value| Written { place: Problem::on_line(number, ""), value };
        if line.starts_with('{') {
            match Document::from_yaml(line) {
                Ok(document) => entries.push(written(document.value)),
                Err(problems) => (findings.errors)
                    .extend(problems.0.into_iter().map(|problem| Problem::on_line(number, problem.message))),
            }
        } else if at == 0 && lines.len() > 1 && words(line).all(is_prose) {
            let title = line.to_lowercase();
            if ["deny", "denied", "block", "black", "forbid", "banned", "exclu"]
                .iter()
                .any(|word| title.contains(word))
            {
                let advice =
                    "a plain list is an allowlist; for a deny list write `egress: {mode: open, deny: […]}`";
                findings
                    .errors
                    .push(Problem::on_line(number, format!("{advice}, or else start this title with #")));
            } else {
                findings
                    .warnings
                    .push(Problem::on_line(number, "skipped as a title, since it names no host"));
            }
        } else if let Some(word) = words(line).find(|word| is_prose(word)) {
            let advice = "write a full name such as example.org, or start a note with #";
            findings.errors.push(Problem::on_line(number, format!("{word:?} is not a host; {advice}")));
        } else {
            entries.extend(words(line).map(|word| written(word.into())));
        }
    }
    entries
}

/// A line without its comment and bullet. A star is no bullet: `* a.test` may be a mistyped wildcard.
fn content(line: &str) -> &str {
    // In a URL's path, `#` begins a fragment, which must not be dropped as if it were a comment.
    let is_comment = |at: &usize| {
        line.get(..*at)
            .and_then(|before| before.rsplit(is_separator).next())
            .is_some_and(|word| !word.contains('/'))
    };
    let end = line.match_indices('#').map(|(at, _)| at).find(is_comment);
    let line = line.get(..end.unwrap_or(line.len())).unwrap_or_default().trim_matches(is_space);
    // So do .ini files begin a comment. A spreadsheet's empty first cell has no space after it.
    let line = if line.starts_with("; ") { "" } else { line };
    ["- ", "• "]
        .into_iter()
        .find_map(|bullet| line.strip_prefix(bullet))
        .unwrap_or(line)
        .trim_start_matches(is_space)
}

fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || matches!(c, '\u{a0}' | '\u{202f}' | '\u{3000}')
}

fn is_separator(c: char) -> bool {
    is_space(c) || c == ',' || c == ';'
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(is_separator)
        .map(|word| word.trim_matches(['"', '\'', '“', '”', '‘', '’']))
        .filter(|word| !matches!(*word, "" | "-" | "---"))
}

/// Whether a word is ordinary text, which would otherwise pass as a one-label host.
fn is_prose(word: &str) -> bool {
    let word = word.trim_end_matches([':', '.']);
    !word.contains(['.', '。', ':', '*']) && !word.eq_ignore_ascii_case("localhost")
}

/// A top-level list in a YAML or JSON file.
pub(crate) fn entries_of(document: &Document, items: &[Value]) -> Vec<Written> {
    let place = |at| Problem { field: None, ..document.problem(&format!("[{at}]"), "") };
    let written = items.iter().enumerate().filter(|(_, value)| !value.is_null());
    written.map(|(at, value)| Written { place: place(at), value: value.clone() }).collect()
}

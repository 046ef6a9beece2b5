//! Splits a pasted list into its entries.

mod sheet;
mod squid;

use lockkeeper_policy::Rule;
use serde_json::Value;

use crate::{
    Document, ListKind, Problem, Problems,
    policy::has_structure,
    rules::{Findings, Written},
    tidy::tidied,
};

/// All that can be said of a pasted list, whether or not it has mistakes.
#[derive(Debug, Default)]
pub struct Pasted {
    /// Merged and sorted.
    pub rules: Vec<Rule>,
    /// Each good entry as it was understood, with its line.
    pub entries: Vec<(Option<u64>, Rule)>,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// The rules of a pasted list.
pub fn read_rules(text: &str, kind: ListKind) -> Result<Vec<Rule>, Problems> {
    let Pasted { rules, errors, .. } = read_pasted(text, kind);
    Problems::unless_empty(errors).map(|()| rules)
}

/// Reads a plain list, a spreadsheet, Squid's `dstdomain` lines, or an array in JSON or YAML.
pub fn read_pasted(text: &str, kind: ListKind) -> Pasted {
    let (text, mut findings) = (&tidied(text), Findings::default());
    let written = match has_structure(text).then(|| Document::from_yaml(text)) {
        None => entries(text, kind, &mut findings),
        Some(Ok(ref document @ Document { value: Value::Array(ref items), .. })) => {
            entries_of(document, items)
        }
        Some(document) => {
            let has_keys =
                || vec![Problem::new("this has keys, as a whole policy does; give only the rules")];
            return Pasted {
                errors: document.map_or_else(|problems| problems.0, |_| has_keys()),
                ..Pasted::default()
            };
        }
    };
    let rules = findings.read(written, kind);
    let Findings { errors, warnings, understood, .. } = findings;
    Pasted { rules, entries: understood, errors, warnings }
}

/// Entries may be parted by lines, spaces, commas or semicolons, and may be quoted or bulleted.
pub(crate) fn entries(text: &str, kind: ListKind, findings: &mut Findings) -> Vec<Written> {
    let lines: Vec<_> = (1..).zip(text.lines().flat_map(|line| line.split('\r'))).collect();
    let column = sheet::host_column(&lines, findings);
    let lines = match &column {
        Some(cells) => cells.iter().map(|(number, cell)| (*number, cell.as_str())).collect(),
        None => lines,
    };
    let lines: Vec<_> = (lines.into_iter().map(|(number, line)| (number, content(line))))
        .filter(|(_, line)| words(line).next().is_some())
        .collect();
    let is_title =
        |line: &str| !line.starts_with('{') && !squid::is_directive(line) && words(line).all(is_prose);
    let titles = lines.iter().position(|(_, line)| !is_title(line)).unwrap_or(0);

    let (mut entries, mut squid) = (Vec::new(), squid::Lines::default());
    for (at, &(number, line)) in lines.iter().enumerate() {
        let written = |value| Written { place: Problem::on_line(number, ""), value };
        let mut refuse = |message: String| findings.errors.push(Problem::on_line(number, message));
        if at < titles {
            match says_the_opposite(line, kind) {
                Some(advice) => refuse(format!("{advice}, or else start this title with #")),
                None => findings
                    .warnings
                    .push(Problem::on_line(number, "skipped as a title, since it names no host")),
            }
        } else if line.starts_with('{') {
            match Document::from_yaml(line) {
                Ok(document) => entries.push(written(document.value)),
                Err(problems) => problems.0.into_iter().for_each(|problem| refuse(problem.message)),
            }
        } else if squid::is_directive(line) {
            match squid.domains(number, line, kind) {
                Ok(domains) => entries.extend(domains.into_iter().map(|domain| written(domain.into()))),
                Err(message) => refuse(message),
            }
        } else if let Some(word) = words(line).find(|word| is_prose(word)) {
            refuse(format!(
                "{word:?} is not a host; write a full name such as example.org, or start a note with #"
            ));
        } else {
            entries.extend(words(line).map(|word| written(word.into())));
        }
    }
    findings.errors.extend(squid.unused());
    entries
}

/// One to a line, so that they read back the same. A name of one label would be taken for a title.
pub fn write_rules(rules: &[Rule]) -> String {
    let line = |rule: String| if is_prose(&rule) { format!("{{host: {rule:?}}}\n") } else { rule + "\n" };
    rules.iter().map(ToString::to_string).map(line).collect()
}

/// What to do instead, if a list's title or name says that it is of the other kind.
fn says_the_opposite(title: &str, kind: ListKind) -> Option<&'static str> {
    let title = title.to_lowercase();
    let has = |words: &str| words.split(' ').any(|word| title.contains(word));
    match (kind, has("deny denied block black forbid banned exclu disallow")) {
        (ListKind::Deny, false) if has("allow white permit approved") && !has("not never") => {
            Some("this list is of what is denied; put these hosts in the allowlist")
        }
        (ListKind::Allow | ListKind::Secret, true) => {
            Some("a plain list is an allowlist; for a deny list write `egress: {mode: open, deny: […]}`")
        }
        _ => None,
    }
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

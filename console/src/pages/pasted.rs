//! Renders a text box for a list of rules, and shows how each of its lines was understood.

use std::collections::{BTreeMap, BTreeSet};

use lockkeeper_config::{Diagnostic, Diagnostics, ListKind, Pasted, read_pasted};
use lockkeeper_policy::{PatternScope, Rule};
use maud::{Markup, html};

use crate::{
    form::PageForm,
    format::{Tone, badge, code, count, notice, shortened, table},
};

const MOST_LINES: usize = 300;

#[derive(Default)]
struct PastedLine<'a> {
    rules: Vec<&'a Rule>,
    notes: Vec<(Tone, &'static str, &'a str)>,
}

pub(super) fn list_box(form: &PageForm, name: &str, label: &str, rows: usize) -> Markup {
    let hint = "One to a line: example.org, *.example.org or db.example.org:5432. \
        You can paste a Squid file, a spreadsheet's column or a JSON array.";
    html! {
        (form.textarea(name, label, hint, rows))
        p { label.hint data-loads-into=(name) hidden { "Or replace it with a file: " input type="file"; } }
    }
}

/// Returns the list's first five errors, for the top of the page and for the text box. [`understood`] also shows each
/// error at its line.
pub(super) fn mistakes(name: &str, list: &Pasted) -> Vec<Diagnostic> {
    list.errors
        .iter()
        .take(5)
        .map(|mistake| Diagnostic { field: Some(name.to_owned()), ..mistake.clone() })
        .collect()
}

/// Moves a warning about the policy's allow rules to the text box that holds those rules.
pub(super) fn in_its_box(warning: Diagnostic) -> Diagnostic {
    match warning.field.as_deref() {
        Some("egress.allow") => Diagnostic { field: Some("allow".into()), ..warning },
        _ => warning,
    }
}

/// Renders a table of the lines that are new or have an error or a warning. If there are too many lines to show, those
/// with errors are kept first.
pub(super) fn understood(form: &PageForm, name: &str, list: &Pasted, saved: &[Rule]) -> Markup {
    let saved = BTreeSet::from_iter(saved);
    let mut lines = BTreeMap::<_, PastedLine>::new();
    let notes = (list.errors.iter().map(|error| (Tone::Bad, "Error", error)))
        .chain(list.warnings.iter().map(|warning| (Tone::Wary, "Warning", warning)));
    for (tone, kind, note) in notes.take(MOST_LINES) {
        lines.entry(note.line).or_default().notes.push((tone, kind, &note.message));
    }
    let mut left_out = 0;
    for (line, rule) in &list.entries {
        if lines.contains_key(line) || !saved.contains(rule) && lines.len() < MOST_LINES {
            lines.entry(*line).or_default().rules.push(rule);
        } else {
            left_out += 1;
        }
    }
    let typed: Vec<_> = form.text(name).split(['\n', '\r']).collect();
    let row = |(number, PastedLine { rules, notes }): (&Option<u64>, &PastedLine)| {
        let as_typed = number.and_then(|number| typed.get(usize::try_from(number).ok()?.checked_sub(1)?));
        [
            html! { @if let Some(number) = number { a href={ "#" (name) } data-line-of=(name) { (number) } } },
            html! { @if let Some(line) = as_typed { (code(shortened(&line.replace('\t', " "), 120))) } },
            html! {
                @for rule in rules.iter().take(MOST_LINES) { div { (code(rule)) " " span.hint { (meaning(rule)) } } }
                @for (tone, kind, message) in notes { div { (badge(*tone, kind)) " " (form.mistakes.words(message)) } }
            },
        ]
    };
    let content = html! {
        (table(["Line", "You wrote", "Understood as"], lines.iter().map(row)))
        @if left_out > 0 { p.hint { "Not shown: " (count(left_out, "other rules")) " with nothing wrong." } }
    };
    html! { @if !lines.is_empty() { (notice(Tone::Plain, content)) } }
}

fn meaning(rule: &Rule) -> String {
    if let Some(packages) = &rule.packages {
        return format!("{} packages from this index, and their files", packages.index.kind);
    }
    let names = match rule.host.reach() {
        PatternScope::Exact => "this name alone",
        PatternScope::Below => "every name below it, but not itself",
        PatternScope::AtAndBelow => "this name and every name below it",
        PatternScope::Labels(_) => "every name of this form",
    };
    let port = rule.port.map(|port| format!(", on port {port}")).unwrap_or_default();
    let terms = match rule.inspect {
        _ if rule.is_restricted() => ", some requests only",
        Some(false) => ", not inspected",
        _ => "",
    };
    format!("{names}{port}{terms}")
}

/// Reads the field `hosts`, which says where a credential may be sent.
pub(super) fn secret_hosts(form: &PageForm) -> Result<Vec<Rule>, Diagnostics> {
    let hosts = read_pasted(form.text("hosts"), ListKind::Secret);
    if hosts.errors.is_empty() { Ok(hosts.rules) } else { Err(Diagnostics(mistakes("hosts", &hosts))) }
}

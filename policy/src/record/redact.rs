//! Takes common credentials and personal data out of text that is about to be stored.
//!
//! Each pattern matches a known format. No pattern goes by how random the text looks, since that would redact hashes
//! and ids too.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use regex::bytes::{Regex, RegexBuilder};

struct RedactionPattern {
    mark: &'static str,
    /// The expression, whose first group is the text to hide.
    pattern: Regex,
    runs_on: bool,
    /// Confirms a match, given the text before, in and after that group.
    confirms: fn(&[u8], &[u8], &[u8]) -> bool,
}

const KEYS: &str = r"(?:^|[^A-Za-z0-9])(
      eyJ [\w-]{8,} (?: \. [\w-]* ){1,4}
    | (?: sk | gh[opsur] | npm | hf | gsk | xai | shpat | dop_v1 | [spr]k_(?:live|test) ) [-_] [A-Za-z0-9]{16} [\w-]*
    | (?: sk-(?:proj|ant|svcacct|admin|or)- | github_pat_ | glpat- | xox[abeprs]- | xapp- | pypi-AgE | GOCSPX- | AIza
        | lk[kopsw]_ ) [\w-]{16,}
    | (?: ya29 | SG ) \. [\w-]{16} [\w.-]*
    | whsec_ [A-Za-z0-9+/=]{16,}
    | (?: AKIA | ASIA ) [A-Z0-9]{16}
    | (?: bot )? \d{6,} : AA [\w-]{30,}
    | -----BEGIN [A-Z\x20]* PRIVATE \x20 KEY (?s: .* )
)";

/// Matches credentials that are recognised by the text before them, such as `password=`.
const VALUES: &str = r#"(?:
      (?i: password | passwd | pwd | secret | token | api[-_]?key | (?:access|private|secret)[-_]?key | session[-_]?id
         | signature | credentials? | \b (?: auth | key | sig ) ) =
    | \b (?: Bearer | Basic ) \x20+
    | :// [^/@:\s]* :
    | /services/ T[A-Z0-9]{8,} / B[A-Z0-9]{8,} /
    | /webhooks/ \d{17,} /
) ([^\s/&;,@"']*)"#;

const MAIL: &str = r"([\w.+'\x80-\xff-]+ @ (?: [A-Za-z0-9\x80-\xff-]+ \. )+ [A-Za-z]{2,})";

const CARD: &str = r"(?:^|[^A-Za-z0-9])(
    \d{13,} | \d{4} (?: [-+\x20] \d{4} ){3} | \d{4} [-+\x20] \d{6} [-+\x20] \d{4,5}
)";

/// Matches wherever one of the [`FORMS`] does. Most texts hold none of them, which one pass then shows.
static ANY_FORM: LazyLock<Regex> = LazyLock::new(|| compile(&[KEYS, VALUES, MAIL, CARD].join("|")));

static FORMS: LazyLock<[RedactionPattern; 4]> = LazyLock::new(|| {
    let form = |mark, pattern, confirms| RedactionPattern {
        mark,
        runs_on: false,
        pattern: compile(pattern),
        confirms,
    };
    [
        form("[redacted:key]", KEYS, |_, _, _| true),
        RedactionPattern { runs_on: true, ..form("[redacted:key]", VALUES, is_value) },
        form("[redacted:mail]", MAIL, is_mail),
        form("[redacted:card]", CARD, is_card),
    ]
});

/// Replaces credentials, mail addresses and card numbers in `text` with marks, even if they are percent-encoded.
pub fn redact(text: &str) -> Cow<'_, str> {
    let (decoded, places) = decode(text);
    if !ANY_FORM.is_match(&decoded) {
        return text.into();
    }
    let mut found = Vec::new();
    for form in FORMS.iter().filter(|form| form.pattern.is_match(&decoded)) {
        for hit in form.pattern.captures_iter(&decoded).filter_map(|groups| groups.get(1)) {
            let (before, rest) = decoded.split_at(hit.start());
            if (form.confirms)(before, hit.as_bytes(), rest.split_at(hit.len()).1) {
                let place = |at: usize| places.get(at).copied().unwrap_or(at);
                let start = place(hit.start());
                let mut end = place(hit.end());
                // An encoded separator inside a value is part of the value.
                if form.runs_on && before.last() != Some(&b':') {
                    let rest = text.get(end..).unwrap_or_default();
                    end += rest
                        .find(|c: char| c.is_whitespace() || "/&;,@\"'".contains(c))
                        .unwrap_or(rest.len());
                }
                found.extend((start < end).then_some((start..end, form.mark)));
            }
        }
    }
    if found.is_empty() { text.into() } else { replace(text, found).into() }
}

/// Whether `text` holds a key in one of the well-known forms.
pub fn holds_known_key(text: &[u8]) -> bool {
    let [keys, ..] = &*FORMS;
    keys.pattern.is_match(text)
}

#[expect(clippy::expect_used, reason = "the patterns are constants, and every test compiles them")]
fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).ignore_whitespace(true).build().expect("a valid pattern")
}

/// Percent-decodes `text`. Also returns the offset in `text` of each decoded byte, and of the end. That list is empty
/// if `text` has no `%`.
fn decode(text: &str) -> (Cow<'_, [u8]>, Vec<usize>) {
    if !text.contains('%') {
        return (text.as_bytes().into(), Vec::new());
    }
    let mut decoded = Vec::new();
    let mut places = vec![0];
    let mut at = 0;
    while let Some(&byte) = text.as_bytes().get(at) {
        let digits = text.get(at + 1..at + 3).filter(|digits| byte == b'%' && !digits.starts_with('+'));
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
        at += if escaped.is_some() { 3 } else { 1 };
        decoded.push(escaped.unwrap_or(byte));
        places.push(at);
    }
    (decoded.into(), places)
}

fn replace(text: &str, mut found: Vec<(Range<usize>, &str)>) -> String {
    found.sort_by_key(|(range, _)| range.start);
    let mut redacted = String::new();
    let mut done = 0;
    for (range, mark) in found {
        if let Some(between) = text.get(done..text.floor_char_boundary(range.start)) {
            redacted.extend([between, mark]);
        }
        done = done.max(text.ceil_char_boundary(range.end));
    }
    redacted + text.get(done..).unwrap_or_default()
}

/// Confirms a credential. `Basic authentication` is not a credential, nor is the port in `https://example.org:8443`.
fn is_value(before: &[u8], value: &[u8], after: &[u8]) -> bool {
    match before.last() {
        Some(b' ') => {
            value.len() >= 8 && !value.iter().all(|byte| byte.is_ascii_lowercase() || *byte == b'.')
        }
        Some(b':') => after.starts_with(b"@"),
        _ => true,
    }
}

/// Confirms a mail address. `package@1.2.3.tgz`, `package@latest.json` and `icon@2x.png` are not addresses.
fn is_mail(_: &[u8], address: &[u8], _: &[u8]) -> bool {
    const FILES: [&str; 12] =
        ["css", "gif", "jpeg", "jpg", "js", "json", "map", "mjs", "png", "svg", "tgz", "webp"];
    let address = String::from_utf8_lossy(address);
    let labels: Vec<_> = address.rsplit('@').next().unwrap_or_default().split('.').collect();
    let is_number = |label: &str| label.starts_with(|c: char| c.is_ascii_digit());
    match labels.as_slice() {
        [name, ending] => {
            !FILES.contains(ending) && name.strip_prefix('v').is_none_or(|rest| rest.parse::<u32>().is_err())
        }
        [major, minor, ..] => !(is_number(major.trim_start_matches('v')) && is_number(minor)),
        _ => false,
    }
}

/// Confirms a card number: it has an issuer's first digits and length, passes Luhn's check, and is not part of a longer
/// word or number.
fn is_card(before: &[u8], written: &[u8], after: &[u8]) -> bool {
    let digits: Vec<_> =
        written.iter().filter(|byte| byte.is_ascii_digit()).map(|byte| u32::from(byte - b'0')).collect();
    let is_issued = matches!(
        (digits.as_slice(), digits.len()),
        ([4, ..], 13 | 16)
            | ([5, 1..=5, ..] | [2, 2..=7, ..] | [3, 5, ..] | [6, ..], 16)
            | ([3, 4 | 7, ..], 15)
            | ([3, 0 | 6 | 8, ..], 14)
    );
    let weighted =
        |(place, digit): (usize, &u32)| if place % 2 == 1 { digit * 2 / 10 + digit * 2 % 10 } else { *digit };
    let is_decimal = matches!(before, [.., b'0'..=b'9', b'.']) || matches!(after, [b'.', b'0'..=b'9', ..]);
    is_issued
        && !is_decimal
        && !after.first().is_some_and(u8::is_ascii_alphanumeric)
        && digits.iter().rev().enumerate().map(weighted).sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests;

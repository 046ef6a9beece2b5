//! Matches path patterns against each of the ways in which an origin may read a path.
//!
//! A path is forwarded byte for byte, and origins differ in what they decode. So a path passes a
//! rule only when every reading of it does.

use std::{cmp::Ordering, fmt, str::FromStr};

use globset::{GlobBuilder, GlobMatcher};
use percent_encoding::percent_decode_str;

use crate::{Invalid, invalid, text::serde_as_text};

/// A path in which `*` stands for part of one segment and `**` for any number of segments.
#[derive(Debug, Clone)]
pub struct PathPattern {
    text: Box<str>,
    glob: GlobMatcher,
}

impl PathPattern {
    pub(crate) fn matches(&self, reading: &str) -> bool {
        self.glob.is_match(reading)
    }

    /// Whether the pattern ends in `/*` and matches the first segments of a longer `path`.
    pub(crate) fn stops_above(&self, path: &str) -> bool {
        let cut = || path.match_indices('/').nth(self.text.matches('/').count());
        self.text.ends_with("/*")
            && cut().and_then(|(at, _)| path.get(..at)).is_some_and(|start| self.matches(start))
    }
}

/// Returns the paths that origins may take `path` for, or `None` if those cannot be determined.
pub(crate) fn readings(path: &str) -> Option<Vec<String>> {
    let mut readings = vec![decode_within_segments(path)];
    let mut decoded = path.to_owned();
    for round in 0.. {
        let next = decode(&decoded);
        if next == decoded {
            break;
        } else if round == 3 {
            return None;
        }
        decoded = next;
        readings.push(decoded.clone());
    }
    // IIS takes a backslash for a slash, servlet containers drop `;parameters`, and a second hop
    // that is handed the decoded path ends it at `?`, `#` or NUL.
    let slashed = decoded.replace('\\', "/");
    let bare: Vec<&str> = slashed.split('/').map(|segment| before(segment, &[';', '?', '#', '\0'])).collect();
    // Origins do not agree on where `..` leads once slashes are encoded or doubled.
    if bare.iter().any(|segment| segment.trim() == "..") {
        return None;
    }
    readings.push(bare.join("/"));
    readings.push(before(&slashed, &['?', '#', '\0']).to_owned());
    readings.push(slashed);
    readings.dedup();
    Some(readings)
}

fn before<'a>(text: &'a str, stops: &[char]) -> &'a str {
    text.split(stops).next().unwrap_or(text)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Decodes everything but an encoded slash, as a router that splits before decoding does.
fn decode_within_segments(path: &str) -> String {
    path.split('/').map(|segment| decode(segment).replace('/', "%2F")).collect::<Vec<_>>().join("/")
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some((_, after_scheme)) = text.split_once("://").filter(|_| !text.starts_with('/')) {
            invalid!(
                "write the path alone, with no host: /{}",
                after_scheme.split_once('/').unwrap_or_default().1
            );
        } else if !text.starts_with('/') {
            invalid!("a path starts with a slash; write /{text}");
        }
        if text.len() > 1024 || text.contains(['?', '#']) || text.chars().any(char::is_control) {
            invalid!("a path has at most 1024 bytes, and no query or fragment");
        }
        if text.split('/').any(|segment| segment.contains("**") && segment != "**") {
            invalid!("** stands for whole segments; write it between slashes, as in /repos/acme/**");
        }
        if readings(text).is_none() {
            invalid!("a path rule cannot hold a `..` segment; write the path that it leads to");
        }
        // Only stars are special. A pattern with `%2F` must fit the path however the origin reads it.
        let literal = |part: &str| globset::escape(&decode_within_segments(part)).replace("%2F", "{%2F,/}");
        let glob = text.split('*').map(literal).collect::<Vec<_>>().join("*");
        match GlobBuilder::new(&glob).literal_separator(true).backslash_escape(false).build() {
            Ok(glob) => Ok(Self { text: text.into(), glob: glob.compile_matcher() }),
            Err(error) => invalid!("this path cannot be used as a pattern: {}", error.kind()),
        }
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for PathPattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for PathPattern {}

impl PartialOrd for PathPattern {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for PathPattern {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

serde_as_text!(PathPattern);

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(pattern: &str, path: &str) -> bool {
        let pattern: PathPattern = pattern.parse().unwrap();
        readings(path).is_some_and(|readings| readings.iter().all(|reading| pattern.matches(reading)))
    }

    #[test]
    fn no_spelling_climbs_out_of_a_path_rule() {
        for path in [
            "/public/../admin",
            "/public/%2e%2e/admin",
            "/public/.%2E/admin",
            "/public/%252e%252e/admin",
            "/public/%252525252e%252525252e/admin",
            "/public/..%2fadmin",
            "/public/..%5cadmin",
            "/public/..;x/admin",
            "/public/..%00/admin",
            "/public/..%20/admin",
            "/public%2fx",
            "/publicity",
        ] {
            assert!(!passes("/public/**", path), "{path}");
        }
        for path in ["/f/key.pem;.txt", "/f/key.pem%3f.txt", "/f/key.pem%00.txt", "/f/a%2Fb.txt"] {
            assert!(!passes("/f/*.txt", path), "{path}");
        }
    }

    #[test]
    fn encoding_that_changes_no_verdict_passes() {
        for (pattern, path) in [
            ("/o/**", "/o/dir%2Ffile"),
            ("/**", "/@scope%2fname"),
            ("/@scope%2f*", "/@scope%2Fname"),
            ("/bücher/*", "/b%C3%BCcher/100%25"),
            ("/a/**", "/a/b..c/d;v=1"),
            ("/items[0]/{id}", "/items%5B0%5D/%7Bid%7D"),
        ] {
            assert!(passes(pattern, path), "{path} under {pattern}");
        }
    }
}

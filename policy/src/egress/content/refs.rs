//! Checks the names of git refs, and matches them against the patterns of a `push` rule.

use std::{cmp::Ordering, fmt, str::FromStr};

use globset::{GlobBuilder, GlobMatcher};

use crate::{Invalid, invalid};

const LONGEST_NAME: usize = 1024;

/// A ref's full name, in which `*` stands for part of one segment and `**` for any number of segments.
#[derive(Debug, Clone)]
pub struct RefPattern {
    text: Box<str>,
    glob: GlobMatcher,
}

impl RefPattern {
    pub fn matches(&self, name: &str) -> bool {
        self.glob.is_match(name)
    }
}

/// Whether `name` is a full name that git-check-ref-format(1) accepts. No other name is judged, since a server that
/// took it might resolve it to another ref.
pub fn is_ref_name(name: &str) -> bool {
    let is_segment = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/")
        && name.len() <= LONGEST_NAME
        && name.split('/').all(is_segment)
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}

impl FromStr for RefPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if !text.starts_with("refs/") {
            let name = text
                .rsplit(':')
                .next()
                .unwrap_or(text)
                .trim_start_matches('/')
                .trim_start_matches("refs/")
                .trim_start_matches("heads/");
            invalid!("a ref is written in full; for a branch, write refs/heads/{name}");
        }
        if text.split('/').any(|segment| segment.contains("**") && segment != "**") {
            invalid!("** stands for whole segments; write it after a slash, as in refs/heads/agent/**");
        }
        if text.ends_with('/') {
            invalid!("a ref does not end in a slash; for every ref below it, write {text}**");
        }
        if !is_ref_name(&text.replace('*', "x")) {
            invalid!("git accepts no ref such as {text:?}");
        }
        let glob = text.split('*').map(globset::escape).collect::<Vec<_>>().join("*");
        match GlobBuilder::new(&glob).literal_separator(true).backslash_escape(false).build() {
            Ok(glob) => Ok(Self { text: text.into(), glob: glob.compile_matcher() }),
            Err(error) => invalid!("this ref cannot be used as a pattern: {}", error.kind()),
        }
    }
}

impl fmt::Display for RefPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for RefPattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for RefPattern {}

impl PartialOrd for RefPattern {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for RefPattern {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_by_segment() {
        for (pattern, name, matches) in [
            ("refs/heads/agent/**", "refs/heads/agent/a", true),
            ("refs/heads/agent/**", "refs/heads/agent/a/b", true),
            ("refs/heads/agent/**", "refs/heads/agent", false),
            ("refs/heads/agent/**", "refs/heads/agents/a", false),
            ("refs/heads/agent/**", "refs/heads/Agent/a", false),
            ("refs/heads/fix-*", "refs/heads/fix-1", true),
            ("refs/heads/fix-*", "refs/heads/fix-1/main", false),
            ("refs/heads/{a,b}", "refs/heads/a", false),
            ("refs/heads/{a,b}", "refs/heads/{a,b}", true),
        ] {
            assert_eq!(pattern.parse::<RefPattern>().unwrap().matches(name), matches, "{pattern} {name}");
        }
    }

    #[test]
    fn a_mistyped_pattern_is_told_what_to_write() {
        for (typed, advice) in [
            ("main", "write refs/heads/main"),
            ("heads/agent/**", "write refs/heads/agent/**"),
            ("refs/heads/agent/", "write refs/heads/agent/**"),
            ("refs/heads/agent**", "whole segments"),
            ("refs/heads/a b", "git accepts no ref"),
        ] {
            assert!(typed.parse::<RefPattern>().unwrap_err().0.contains(advice), "{typed}");
        }
    }
}

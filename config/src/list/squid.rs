//! The lines of a `squid.conf` that list domains.

use super::says_the_opposite;
use crate::ListKind;

/// The names of the lists that have been read so far.
#[derive(Default)]
pub(super) struct Lines(Vec<String>);

pub(super) fn is_directive(line: &str) -> bool {
    matches!(line.split_whitespace().next(), Some("acl" | "http_access"))
}

impl Lines {
    /// An `http_access` line gives none. It is refused unless it does with a list what this list does.
    pub fn domains<'a>(&mut self, line: &'a str, kind: ListKind) -> Result<Vec<&'a str>, String> {
        let (ours, opposite) = if kind == ListKind::Deny { ("deny", "allow") } else { ("allow", "deny") };
        let is_read = |name: &str| self.0.iter().any(|read| read == name);
        match Vec::from_iter(line.split_whitespace()).as_slice() {
            ["acl", name, "dstdomain", values @ ..] => {
                if let Some(advice) = says_the_opposite(name, kind) {
                    return Err(format!("{advice}, or else give {name} another name"));
                } else if let Some(file) = values.iter().find(|value| value.starts_with('"')) {
                    return Err(format!("this names the file {file}; give that file's lines instead"));
                }
                self.0.push((*name).to_owned());
                Ok(values.iter().copied().filter(|value| !["-n", "--"].contains(value)).collect())
            }
            ["acl", ..] => {
                Err("of Squid's lists only `acl NAME dstdomain …` can be read; take this line out".into())
            }
            ["http_access", action, "all"] if *action == opposite => Ok(Vec::new()),
            ["http_access", action, name] if *action == ours && is_read(name) => Ok(Vec::new()),
            ["http_access", action, name]
                if *action == opposite && name.strip_prefix('!').is_some_and(is_read) =>
            {
                Ok(Vec::new())
            }
            _ => Err(format!(
                "this says more than to {ours} a list above it; take it out, and the lists that you do not want"
            )),
        }
    }
}

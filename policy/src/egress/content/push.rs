//! Reads the commands with which a git push begins (gitprotocol-pack(5), "Reference Update Request").
//!
//! The reader accepts only what git itself writes, so that no server can find a command that the reader has missed.

use http::{HeaderMap, header::CONTENT_ENCODING};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::refs::is_ref_name;

/// The most bytes that may come before the pack. That is enough for about 2,000 refs.
pub const LONGEST_PUSH_HEAD: usize = 256 << 10;
const LONGEST_PACKET: usize = 65_520;
/// The most capabilities, and the most options. Each takes many times the memory of its few bytes.
const MOST_WORDS: usize = 100;

const MALFORMED: &str = "this push's commands cannot be read, so its refs cannot be checked";
const SIGNED: &str = "a signed push cannot be checked; push with --no-signed";
const ENCODED: &str = "a compressed push cannot be checked; send it with no Content-Encoding";
const TOO_MANY_WORDS: &str = "this push has more than 100 options or capabilities";
const TOO_LONG: &str = "this push's commands are longer than 256KiB; push fewer refs at once";

/// All that a push says before its pack.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Push {
    /// The commands. There are none in the probe that git sends ahead of a large push.
    pub updates: Vec<RefUpdate>,
    pub capabilities: Vec<String>,
    /// The values of `git push --push-option`, on which servers act in ways of their own.
    pub options: Vec<String>,
    /// The commits at which the client's history is cut off.
    pub shallow: Vec<String>,
    /// The offset of the pack in the body.
    pub pack_at: usize,
}

/// One command of a push. An id of zeros as `old` creates the ref, and as `new` deletes it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct RefUpdate {
    #[serde(rename = "ref")]
    pub name: String,
    pub old: String,
    pub new: String,
}

/// Reads a push's commands as its body arrives.
#[derive(Default)]
pub struct PushReader {
    push: Push,
    section: Section,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Section {
    #[default]
    Commands,
    Options,
    Pack,
}

impl Push {
    pub fn has_capability(&self, name: &str) -> bool {
        self.capabilities.iter().any(|capability| capability.split('=').next() == Some(name))
    }
}

impl RefUpdate {
    pub fn creates(&self) -> bool {
        self.old.bytes().all(|digit| digit == b'0')
    }

    pub fn deletes(&self) -> bool {
        self.new.bytes().all(|digit| digit == b'0')
    }
}

impl PushReader {
    pub fn new(headers: &HeaderMap) -> Result<Self, &'static str> {
        if headers.contains_key(CONTENT_ENCODING) { Err(ENCODED) } else { Ok(Self::default()) }
    }

    /// Reads on in `body`, which is all that has arrived so far. Returns `None` if more must come first.
    pub fn read(&mut self, body: &[u8], is_whole: bool) -> Result<Option<Push>, &'static str> {
        while self.section != Section::Pack {
            let Some((length, line)) = packet(body.get(self.push.pack_at..).unwrap_or_default())? else {
                return if is_whole { Err(MALFORMED) } else { Ok(None) };
            };
            self.push.pack_at += length;
            if self.push.pack_at > LONGEST_PUSH_HEAD {
                return Err(TOO_LONG);
            }
            match (self.section, line) {
                (Section::Commands, None) if self.push.has_capability("push-options") => {
                    self.section = Section::Options;
                }
                (_, None) => self.section = Section::Pack,
                (Section::Commands, Some(line)) => self.read_command(line)?,
                (_, Some(option)) => self.push.options.push(option.to_owned()),
            }
            if self.push.options.len().max(self.push.capabilities.len()) > MOST_WORDS {
                return Err(TOO_MANY_WORDS);
            }
        }
        // What follows must be a pack, or nothing. A lenient server might read further packets as commands.
        let rest = body.get(self.push.pack_at..).unwrap_or_default();
        match rest.first_chunk() {
            Some(b"PACK") if !self.push.updates.is_empty() => {}
            None if !is_whole => return Ok(None),
            None if rest.is_empty() => {}
            _ => return Err(MALFORMED),
        }
        Ok(Some(std::mem::take(&mut self.push)))
    }

    fn read_command(&mut self, line: &str) -> Result<(), &'static str> {
        let is_first = self.push.updates.is_empty();
        if line.starts_with("push-cert") {
            return Err(SIGNED);
        } else if let Some(id) = line.strip_prefix("shallow ").filter(|id| is_first && is_object_id(id)) {
            self.push.shallow.push(id.to_owned());
            return Ok(());
        }
        let (command, capabilities) = line.split_once('\0').filter(|_| is_first).unwrap_or((line, ""));
        // git parts capabilities at any white space, and this reader only at spaces.
        if capabilities.contains(|c| !matches!(c, ' '..='~')) {
            return Err(MALFORMED);
        }
        self.push.capabilities.extend(capabilities.split_ascii_whitespace().map(str::to_owned));
        match Vec::from_iter(command.split(' '))[..] {
            [old, new, name] if is_object_id(old) && is_object_id(new) && is_ref_name(name) => {
                self.push.updates.push(RefUpdate { name: name.into(), old: old.into(), new: new.into() });
                Ok(())
            }
            _ => Err(MALFORMED),
        }
    }
}

/// Returns the length of the first packet, and its line unless it is a flush. Returns `None` if it is unfinished.
fn packet(bytes: &[u8]) -> Result<Option<(usize, Option<&str>)>, &'static str> {
    let Some(digits) = bytes.first_chunk::<4>() else { return Ok(None) };
    let add_digit = |length, digit: &u8| Some(length * 16 + char::from(*digit).to_digit(16)? as usize);
    match digits.iter().try_fold(0, add_digit) {
        Some(0) => Ok(Some((4, None))),
        Some(length @ 5..=LONGEST_PACKET) => {
            let Some(line) = bytes.get(4..length) else { return Ok(None) };
            let line = str::from_utf8(line).map_err(|_| MALFORMED)?;
            Ok(Some((length, Some(line.strip_suffix('\n').unwrap_or(line)))))
        }
        _ => Err(MALFORMED),
    }
}

fn is_object_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Frames each line as a packet. `|` stands for a flush, and `A` and `Z` for object ids.
    fn body(lines: &[&str], pack: &str) -> Vec<u8> {
        let framed = lines.iter().map(|line| {
            let line = line.replace('A', &"a".repeat(40)).replace('Z', &"0".repeat(40));
            if line == "|" { "0000".to_owned() } else { format!("{:04x}{line}", line.len() + 4) }
        });
        (String::from_iter(framed) + pack).into()
    }

    /// Reads `body` whole and byte by byte, which must agree.
    fn read(body: &[u8]) -> Result<Push, &'static str> {
        let whole = PushReader::default().read(body, true).map(Option::unwrap);
        let mut reader = PushReader::default();
        let mut steps = (0..=body.len()).map(|end| reader.read(&body[..end], end == body.len()));
        assert_eq!(steps.find_map(Result::transpose).unwrap(), whole);
        whole
    }

    #[test]
    fn every_command_and_option_is_read() {
        let lines = [
            "shallow A\n",
            "Z A refs/heads/é\0 report-status push-options",
            "A Z refs/tags/v1\n",
            "|",
            "ci.skip",
            "|",
        ];
        let bytes = body(&lines, "PACK…");
        let push = read(&bytes).unwrap();
        let updates = push.updates.iter().map(|update| (&*update.name, update.creates(), update.deletes()));
        assert_eq!(Vec::from_iter(updates), [("refs/heads/é", true, false), ("refs/tags/v1", false, true)]);
        assert_eq!((push.options, push.shallow.len()), (vec!["ci.skip".to_owned()], 1));
        assert!(bytes[push.pack_at..].starts_with(b"PACK"));
        assert_eq!(read(b"0000").unwrap().updates, []);
        assert_eq!(read(&body(&["A Z refs/heads/a", "|"], "")).unwrap().updates.len(), 1);
    }

    #[test]
    fn what_git_would_not_write_is_not_judged() {
        for (lines, pack) in [
            (&["Z A refs/heads/a"][..], ""),
            (&["Z A refs/heads/a", "|", "Z A refs/heads/main", "|"], "PACK"),
            (&["|", "Z A refs/heads/main", "|"], "PACK"),
            (&["|"], "PACK"),
            (&["Z A refs/heads/a", "Z A refs/heads/b\0push-options", "|"], "PACK"),
            (&["Z A refs/heads/a\0x\tpush-options", "|"], "PACK"),
            (&["Z A refs/heads/a\nZ A refs/heads/main", "|"], "PACK"),
            (&["Z A refs/heads/agent/../main", "|"], "PACK"),
            (&["Z A refs/heads/a refs/heads/main", "|"], "PACK"),
            (&["Z A main", "|"], "PACK"),
            (&["Z abc refs/heads/a", "|"], "PACK"),
            (&["Z A refs/heads/a", "", "|"], "PACK"),
            (&["Z A refs/heads/a"], "0001"),
            (&[], "+000"),
            (&[], ""),
        ] {
            assert_eq!(read(&body(lines, pack)), Err(MALFORMED), "{lines:?} {pack}");
        }
        assert_eq!(read(&body(&["push-cert\0report-status", "|"], "")), Err(SIGNED));
        assert_eq!(read(&body(&["Z A refs/heads/a"; 3000], "")), Err(TOO_LONG));
    }
}

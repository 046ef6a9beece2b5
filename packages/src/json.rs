//! Walks the large arrays and objects of a JSON listing, without building a tree.

use std::{borrow::Cow, fmt, ops::Range};

use serde::{
    Deserialize, Deserializer,
    de::{Error as _, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{
    Unreadable,
    edits::Edits,
    listing::{MOST_ENTRIES, TOO_MANY},
};

const DEEPEST: usize = 64;
const NOT_A_LISTING: Unreadable = Unreadable("is not JSON of the form that the protocol has");

/// A text that is borrowed from the document, unless it has escapes.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An array's item, or an object's member.
pub(crate) struct Entry<'a> {
    /// Empty in an array.
    pub key: Cow<'a, str>,
    pub value: &'a RawValue,
    /// Where it stands in the document, with its key.
    pub part: Range<usize>,
}

/// Reads the outermost object of a listing.
pub(crate) fn read_document<'a, T: Deserialize<'a>>(document: &'a str) -> Result<T, Unreadable> {
    check_depth(document.as_bytes())?;
    // serde would also read a struct from an array.
    let object = Some(document).filter(|text| text.trim_start().starts_with('{')).ok_or(NOT_A_LISTING)?;
    serde_json::from_str(object).map_err(|_| NOT_A_LISTING)
}

pub(crate) fn read<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T, Unreadable> {
    serde_json::from_str(value.get()).map_err(|_| NOT_A_LISTING)
}

/// Returns where `value`, which was borrowed from `document`, stands in it.
pub(crate) fn part_of(document: &str, value: &RawValue) -> Range<usize> {
    let start = value.get().as_ptr().addr() - document.as_ptr().addr();
    start..start + value.get().len()
}

/// Shows `see` each entry of an array or object in `document`.
pub(crate) fn for_each<'a>(
    document: &'a str,
    container: &'a RawValue,
    mut see: impl FnMut(Entry<'a>) -> Result<(), Unreadable>,
) -> Result<(), Unreadable> {
    let mut failure = None;
    let mut count = 0;
    let mut step = |key: Option<&'a RawValue>, value| {
        count += 1;
        let part = part_of(document, key.unwrap_or(value)).start..part_of(document, value).end;
        let key = key.map_or(Ok(Text("".into())), read);
        let seen = key.and_then(|Text(key)| see(Entry { key, value, part }));
        failure = seen.err().or((count > MOST_ENTRIES).then_some(TOO_MANY));
        failure.is_none()
    };
    let walked = serde_json::Deserializer::from_str(container.get()).deserialize_any(Walk(&mut step));
    walked.map_err(|_| failure.unwrap_or(NOT_A_LISTING))
}

/// Removes from an array or object the entries that `keep` does not want, and their commas.
pub(crate) fn retain<'a>(
    document: &'a str,
    container: &'a RawValue,
    edits: &mut Edits,
    mut keep: impl FnMut(&Entry<'a>) -> Result<bool, Unreadable>,
) -> Result<(), Unreadable> {
    let mut kept_until = None;
    let mut removed: Option<Range<usize>> = None;
    for_each(document, container, |entry| {
        if keep(&entry)? {
            kept_until = Some(entry.part.end);
            if let Some(removed) = removed.take() {
                edits.remove(removed.start..entry.part.start);
            }
        } else {
            removed.get_or_insert(entry.part.clone()).end = entry.part.end;
        }
        Ok(())
    })?;
    if let Some(last) = removed {
        edits.remove(kept_until.unwrap_or(last.start)..last.end);
    }
    Ok(())
}

/// serde_json limits the depth only of what it builds, and most of a listing is skipped.
fn check_depth(document: &[u8]) -> Result<(), Unreadable> {
    let mut depth = 0_usize;
    let mut rest = document;
    while let [byte, after @ ..] = rest {
        rest = after;
        match byte {
            b'[' | b'{' if depth == DEEPEST => return Err(Unreadable("is nested more than 64 deep")),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => rest = after_string(rest),
            _ => {}
        }
    }
    Ok(())
}

fn after_string(mut rest: &[u8]) -> &[u8] {
    loop {
        match memchr::memchr2(b'"', b'\\', rest).and_then(|at| rest.get(at..)) {
            Some([b'"', after @ ..]) => return after,
            Some([_backslash, _escaped, after @ ..]) => rest = after,
            _ => return &[],
        }
    }
}

/// Calls its function with each key and value, until that returns false.
struct Walk<'f, 'a>(&'f mut dyn FnMut(Option<&'a RawValue>, &'a RawValue) -> bool);

impl<'a> Visitor<'a> for Walk<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            if !self.0(None, item) {
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry()? {
            if !self.0(Some(key), value) {
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}

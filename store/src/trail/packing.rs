//! Compresses short batches, which PostgreSQL would store as they are.
//!
//! An organisation that makes a few records a second has about one in each batch, and most of a record is the names of
//! its fields. So a short batch is stored as one Zstandard frame, with those names as the dictionary.

use std::{borrow::Cow, cell::RefCell};

use zstd_safe::{CCtx, DCtx};

use crate::{
    Batch, Result,
    engine::db::{FORMAT, Row},
};

/// The `format` of a row whose `lines` hold the frame, and whose `terms` are empty.
const PACKED: i64 = 2;
/// The most bytes of lines and terms that are packed.
const LONGEST: usize = 8 << 10;
const LEVEL: i32 = 3;
/// Stored rows cannot be read without exactly these bytes.
const DICTIONARY: &str = concat!(
    r#""decision":"deny","code":"host_not_allowed","reason":" is not on the allowlist","end":"refused","count":"#,
    r#""kind":"session_created","kind":"session_ended","by":{"kind":"key","id":"key_","name":"service","role":"service"},"detail":{"#,
    r#""kind":"call","connector":"","call":"call_","tool":"","effect":"read","outcome":"done","package":"","version":""#,
    r#""kind":"tunnel_opened","opened":true,"transparent":true,"traceparent":"00-","secrets":[""],"labels":{"#,
    r#""actor":{"kind":"agent","id":"","method":"POST","end":"client_closed","kind":"tunnel","#,
    "\nk:session_created\nk:session_ended\nc:host_not_allowed\nd:deny\nh:\nk:tunnel\ns:ses_",
    r#"{"time":"2027-01-01T00:00:00.000Z","kind":"request","session":"ses_","actor":{"kind":"person","id":""},"host":"api."#,
    r#".com","port":443,"method":"GET","path":"/","decision":"allow","rule":"allow ","source":"10.0.0.1","address":":443","#,
    r#""status":200,"bytes_up":0,"bytes_down":0,"duration_ms":0,"end":"complete"}"#,
    "\n\0*\na:\nd:allow\nh:\nk:request\ns:ses_",
);

thread_local! {
    static PACKER: RefCell<CCtx<'static>> = RefCell::default();
    static UNPACKER: RefCell<DCtx<'static>> = RefCell::default();
}

/// What a row of `batches` holds of a batch.
pub(super) struct StoredForm<'a> {
    pub format: i64,
    pub terms: String,
    pub lines: Cow<'a, [u8]>,
}

impl<'a> StoredForm<'a> {
    pub fn of(batch: &'a Batch, may_pack: bool) -> Self {
        let terms = batch.terms_as_text();
        match (may_pack && batch.lines.len() + terms.len() < LONGEST)
            .then(|| pack(&batch.lines, &terms))
            .flatten()
        {
            Some(frame) => Self { format: PACKED, terms: String::new(), lines: frame.into() },
            None => Self { format: FORMAT, terms, lines: batch.lines.as_slice().into() },
        }
    }
}

/// Reads the columns `format` and `lines`. A frame that has been tampered with has no lines, which an export shows.
pub(super) fn lines_of(row: &Row) -> Result<Vec<u8>> {
    match unpacked(row)? {
        Some((lines, _)) => Ok(lines),
        None => row.check_format().and_then(|()| row.get("lines")),
    }
}

/// Reads the column `terms`, or for a packed row, `lines`. Also returns the length of a packed row's lines.
pub(super) fn terms_of(row: &Row) -> Result<(String, Option<usize>)> {
    Ok(match unpacked(row)? {
        Some((lines, terms)) => (terms, Some(lines.len())),
        None => (row.get("terms")?, None),
    })
}

fn unpacked(row: &Row) -> Result<Option<(Vec<u8>, String)>> {
    if row.get::<i64>("format")? != PACKED {
        return Ok(None);
    }
    Ok(Some(unpack(&row.get::<Vec<u8>>("lines")?).unwrap_or_default()))
}

/// A NUL parts the lines from the terms. Neither holds one.
fn pack(lines: &[u8], terms: &str) -> Option<Vec<u8>> {
    let whole = [lines, terms.as_bytes()].join(&0);
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(whole.len()));
    PACKER
        .with_borrow_mut(|packer| {
            packer.compress_using_dict(&mut frame, &whole, DICTIONARY.as_bytes(), LEVEL)
        })
        .ok()?;
    Some(frame)
}

fn unpack(frame: &[u8]) -> Option<(Vec<u8>, String)> {
    let length = zstd_safe::get_frame_content_size(frame).ok()??;
    let mut lines = Vec::with_capacity(usize::try_from(length).ok().filter(|length| *length <= LONGEST)?);
    UNPACKER
        .with_borrow_mut(|unpacker| unpacker.decompress_using_dict(&mut lines, frame, DICTIONARY.as_bytes()))
        .ok()?;
    let terms = lines.split_off(lines.iter().position(|byte| *byte == 0)? + 1);
    lines.pop();
    Some((lines, String::from_utf8(terms).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_batch_comes_back_whole_and_the_dictionary_never_changes() {
        let lines =
            b"{\"time\":\"2031-05-06T07:08:09.123Z\",\"kind\":\"request\",\"host\":\"example.org\"}\n";
        let frame = pack(lines, "*\nh:example.org").unwrap();
        assert_eq!(unpack(&frame), Some((lines.to_vec(), "*\nh:example.org".into())));
        assert_eq!(unpack(&frame[..frame.len() - 1]), None);
        assert_eq!(unpack(&pack(&[b' '; LONGEST], "*").unwrap()), None);
        assert_eq!(
            crate::sha256_hex(DICTIONARY),
            "efe8b26a1455427ccb743c2ffc3e0b217c862a2612cbd03d4f5238c027d62ee2"
        );
    }
}

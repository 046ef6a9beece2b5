//! Gives the most memory that each part of a request can take, which is what its session's budget is charged.

use http::HeaderMap;
use lockkeeper_dial::StreamWindow;

use crate::http::headers::fields_size;

/// The base cost of a request: the TLS records of both connections, the origin's read buffer or narrow window, and the
/// pieces that wait for the sandbox.
pub(crate) const REQUEST: u64 = 80 << 10;
/// How much of a body may wait to be written before more is read.
pub(crate) const SMALL_OUTBOX: usize = 16 << 10;
pub(crate) const LARGE_OUTBOX: usize = 64 << 10;
/// The cost on top of [`REQUEST`] of an HTTP/1 reply that is read 64 KiB at a time.
pub(crate) const LARGE_READS: u64 = 320 << 10;
/// The cost on top of [`REQUEST`] of an HTTP/2 reply that the origin may send far ahead.
pub(crate) const WIDE_WINDOW: u64 = StreamWindow::Wide.bytes() as u64 + LARGE_OUTBOX as u64;
/// The most that an upload costs: the sandbox's window, the pieces that wait for the origin, and their TLS records.
const LARGEST_UPLOAD: u64 = 192 << 10;
/// The cost of a refusal that the sandbox has not read, with its HTTP/2 stream.
pub(crate) const REFUSAL: u64 = 4 << 10;
/// A connection's own buffer holds this many bytes. Only a larger head is charged to the session.
pub(crate) const USUAL_HEAD: usize = 8 << 10;
const PER_FIELD: usize = 128;

/// Returns the cost of a request's body. `length` is the most that the body can hold, if that is known.
pub(crate) fn of_upload(length: Option<u64>) -> u64 {
    length.map_or(LARGEST_UPLOAD, |length| length.saturating_mul(2).min(LARGEST_UPLOAD))
}

/// Returns the cost of a body that passes to or from the store, a sealed chunk at a time.
pub(crate) fn of_frozen(length: Option<u64>) -> u64 {
    const CHUNK: u64 = 1 << 20;
    4 * length.map_or(CHUNK, |length| length.min(CHUNK))
}

/// The memory for the commands of a git push, once they have been parsed, copied for a card, and answered one by one.
pub(crate) fn of_push_head(bytes: usize) -> u64 {
    8 * bytes as u64
}

pub(crate) fn of_fields(fields: &HeaderMap) -> u64 {
    (fields_size(fields) + fields.len() * PER_FIELD) as u64
}

/// Returns the cost of an unfinished head or TLS hello of which `length` bytes have come. The buffer grows by doubling,
/// and the parser keeps a copy.
pub(crate) fn of_unfinished(length: usize) -> u64 {
    if length > USUAL_HEAD { 3 * length as u64 } else { 0 }
}

//! Undoes gzip and deflate a piece at a time, for an origin that compresses although asked not to.

use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use lockkeeper_policy::Denial;

/// The most that comes out at once, however little went in.
const PIECE: usize = 32 << 10;
const DAMAGED: Denial = Denial::UpstreamFailed("sent a compressed body that is damaged or unfinished");

pub struct Decoder {
    is_gzip: bool,
    /// `None` between streams: a gzip body may hold several.
    stream: Option<Decompress>,
    input: Bytes,
}

impl Decoder {
    pub fn for_coding(coding: &[u8]) -> Option<Self> {
        let is = |name: &str| coding.eq_ignore_ascii_case(name.as_bytes());
        let is_gzip = is("gzip") || is("x-gzip");
        (is_gzip || is("deflate")).then(|| Self { is_gzip, stream: None, input: Bytes::new() })
    }

    /// Call it only after [`Decoder::next_piece`] has given `None`.
    pub fn feed(&mut self, input: Bytes) {
        self.input = input;
    }

    /// The next piece, or `None` when more input is needed.
    pub fn next_piece(&mut self) -> Result<Option<Bytes>, Denial> {
        loop {
            let stream = match (&mut self.stream, self.input.first()) {
                (Some(stream), _) => stream,
                (None, None) => return Ok(None),
                (between, Some(_)) if self.is_gzip => between.insert(Decompress::new_gzip(15)),
                // `deflate` should have zlib's header, and from some servers has none.
                (between, Some(first)) => between.insert(Decompress::new(first & 0x0f == 8)),
            };
            let (mut piece, before) = (Vec::with_capacity(PIECE), stream.total_in());
            let status =
                stream.decompress_vec(&self.input, &mut piece, FlushDecompress::None).map_err(|_| DAMAGED)?;
            let taken = (stream.total_in() - before) as usize;
            self.input.advance(taken);
            if status == Status::StreamEnd {
                self.stream = None;
            }
            match (piece.is_empty(), self.input.is_empty()) {
                (false, _) => return Ok(Some(piece.into())),
                (true, true) => return Ok(None),
                (true, false) if taken == 0 && status != Status::StreamEnd => return Err(DAMAGED),
                (true, false) => {}
            }
        }
    }

    /// The input has ended. A stream that has not is never passed off as whole.
    pub fn finish(&self) -> Result<(), Denial> {
        if self.stream.is_some() { Err(DAMAGED) } else { Ok(()) }
    }
}

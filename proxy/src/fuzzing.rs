//! Exposes the parts of this crate that the fuzz targets need.

use lockkeeper_policy::Target;

use crate::tunnel::sniff::Sniffer;

/// Returns the protocol of a tunnel that begins with `pieces`, or the code of its refusal.
pub fn judge<'a>(
    target: &Target,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Option<String>, &'static str> {
    let mut sniffer = Sniffer::default();
    let verdict = pieces.into_iter().find_map(|piece| {
        sniffer.bytes.extend_from_slice(piece);
        sniffer.judge(target, false).transpose()
    });
    let verdict = verdict.transpose().map_err(|denial| denial.code())?;
    Ok(verdict.map(|carried| format!("{carried:?}")))
}

/// Returns the source that `header` names, as a PROXY header of version 1 and as the rest of one of version 2.
pub fn proxied_sources(header: &[u8]) -> [Option<std::net::SocketAddr>; 2] {
    use crate::listener::proxy_protocol::{of_block, of_line};
    let second =
        header.split_first_chunk().and_then(|(command, block)| of_block(u16::from_be_bytes(*command), block));
    [of_line(header), second].map(|ends| ends.flatten().map(|ends| ends.source))
}

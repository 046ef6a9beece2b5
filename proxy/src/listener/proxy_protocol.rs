//! Reads the header with which a load balancer tells whose connection it passes on: HAProxy's PROXY protocol, in
//! versions 1 and 2.
//!
//! Only the operator's balancers are believed, and they must send it. Whether there is a header is never guessed from
//! the bytes, since any sandbox could then claim another's address.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use tokio::{io::AsyncReadExt, net::TcpStream};

const SIGNATURE: &[u8; 12] = b"\r\n\r\n\0\r\nQUIT\n";
const LONGEST_LINE: usize = 107;
/// The most bytes of addresses and extensions in version 2.
const LONGEST_BLOCK: usize = 4096;

/// The two ends of the sandbox's own connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// Takes the header from `stream`, and nothing after it. Returns `None` for the balancer's own connection, such as a
/// health check.
pub(super) async fn read(stream: &mut TcpStream) -> io::Result<Option<Ends>> {
    let mut header = vec![0; SIGNATURE.len()];
    stream.read_exact(&mut header).await?;
    if header == SIGNATURE {
        let command = stream.read_u16().await?;
        let mut block = vec![0; usize::from(stream.read_u16().await?)];
        if block.len() > LONGEST_BLOCK {
            return Err(io::ErrorKind::InvalidData.into());
        }
        stream.read_exact(&mut block).await?;
        return of_block(command, &block).ok_or(io::ErrorKind::InvalidData.into());
    }
    if header.starts_with(b"PROXY ") {
        lockkeeper_dial::read_through(stream, &mut header, b"\r\n", LONGEST_LINE).await?;
    }
    of_line(&header).ok_or(io::ErrorKind::InvalidData.into())
}

/// Reads version 1. The outer `None` means that the line is malformed.
pub(crate) fn of_line(line: &[u8]) -> Option<Option<Ends>> {
    let words = str::from_utf8(line)
        .ok()
        .filter(|line| line.len() <= LONGEST_LINE)?
        .strip_prefix("PROXY ")?
        .strip_suffix("\r\n")?;
    match Vec::from_iter(words.split(' '))[..] {
        ["UNKNOWN", ..] => Some(None),
        [family @ ("TCP4" | "TCP6"), source, destination, source_port, destination_port] => {
            let end = |ip: &str, port: &str| {
                let ip = ip.parse::<IpAddr>().ok().filter(|ip| ip.is_ipv4() == (family == "TCP4"))?;
                Some(SocketAddr::new(ip.to_canonical(), port.parse().ok()?))
            };
            Some(Some(Ends {
                source: end(source, source_port)?,
                destination: end(destination, destination_port)?,
            }))
        }
        _ => None,
    }
}

/// Reads version 2. `command` holds the version, the command, the family and the transport, in four bits each.
pub(crate) fn of_block(command: u16, block: &[u8]) -> Option<Option<Ends>> {
    match command {
        // LOCAL with any family, or PROXY with none.
        0x2000..=0x2100 => Some(None),
        0x2111 => ends::<4>(block).map(Some),
        0x2121 => ends::<16>(block).map(Some),
        _ => None,
    }
}

fn ends<const N: usize>(block: &[u8]) -> Option<Ends>
where
    IpAddr: From<[u8; N]>,
{
    let (source, rest) = block.split_first_chunk::<N>()?;
    let (destination, rest) = rest.split_first_chunk::<N>()?;
    let [a, b, c, d] = *rest.first_chunk()?;
    let end =
        |ip: &[u8; N], port| SocketAddr::new(IpAddr::from(*ip).to_canonical(), u16::from_be_bytes(port));
    Some(Ends { source: end(source, [a, b]), destination: end(destination, [c, d]) })
}

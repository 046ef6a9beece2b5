//! Reads what comes before a relayed stream, and leaves the stream itself in the socket.

use std::io;

use tokio::{io::AsyncReadExt, net::TcpStream};

/// Adds bytes to `head` up to and including `end`, and takes no byte after it. Fails once `head` has `most` bytes.
pub async fn read_through(
    stream: &mut TcpStream,
    head: &mut Vec<u8>,
    end: &[u8],
    most: usize,
) -> io::Result<()> {
    let mut piece = [0; 512];
    while !head.ends_with(end) {
        let arrived = stream.peek(&mut piece).await?;
        if arrived == 0 || head.len() >= most {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let before = head.len();
        for byte in piece.iter().take(arrived) {
            head.push(*byte);
            if head.ends_with(end) {
                break;
            }
        }
        stream.read_exact(head.get_mut(before..).unwrap_or_default()).await?;
    }
    Ok(())
}

//! A way to a database that a test can cut.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional},
    net::TcpStream,
    sync::watch,
};
use url::Url;

use crate::Origin;

/// Cutting it resets nothing, as with a machine that has lost power: connections only fall silent, for good.
pub struct Cable {
    /// The database's, by way of this.
    pub url: String,
    is_cut: watch::Sender<bool>,
    _relay: Origin,
}

impl Cable {
    pub async fn to(database_url: &str) -> Self {
        Self::with_delay(database_url, Duration::ZERO).await
    }

    /// Each of the database's answers takes at least `delay` longer.
    pub async fn with_delay(database_url: &str, delay: Duration) -> Self {
        let mut url = Url::parse(database_url).unwrap();
        let database: SocketAddr = url.socket_addrs(|| None).unwrap()[0];
        crate::assert_local(database.ip());
        let (is_cut, watched) = watch::channel(false);
        let listener = Origin::tcp(move |mut near| {
            let mut watched = watched.clone();
            async move {
                let mut far = TcpStream::connect(database).await.unwrap();
                far.set_nodelay(true).unwrap();
                tokio::select! {
                    biased;
                    _ = watched.wait_for(|is_cut| *is_cut) => {}
                    _ = relay(&mut near, &mut far, delay) => return,
                }
                tokio::io::copy(&mut near, &mut tokio::io::sink()).await.ok();
            }
        });
        let listener = listener.await;
        url.set_port(Some(listener.port)).unwrap();
        Self { url: url.into(), is_cut, _relay: listener }
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn relay(near: &mut TcpStream, far: &mut TcpStream, delay: Duration) -> io::Result<()> {
    if delay.is_zero() {
        return copy_bidirectional(near, far).await.map(drop);
    }
    let (mut from_near, mut to_near) = near.split();
    let (mut from_far, mut to_far) = far.split();
    let answers = async {
        let mut answer = vec![0; 1 << 20];
        while let length @ 1.. = from_far.read(&mut answer).await? {
            // The runtime's own timer would round a millisecond up to two.
            tokio::task::spawn_blocking(move || std::thread::sleep(delay)).await?;
            to_near.write_all(&answer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = answers => ended,
        ended = copy(&mut from_near, &mut to_far) => ended.map(drop),
    }
}

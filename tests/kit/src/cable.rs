//! A way to a database that a test can cut.

use std::net::SocketAddr;

use tokio::{io::copy_bidirectional, net::TcpStream, sync::watch};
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
        let mut url = Url::parse(database_url).unwrap();
        let database: SocketAddr = url.socket_addrs(|| None).unwrap()[0];
        crate::assert_local(database.ip());
        let (is_cut, watched) = watch::channel(false);
        let relay = Origin::tcp(move |mut near| {
            let mut watched = watched.clone();
            async move {
                let mut far = TcpStream::connect(database).await.unwrap();
                far.set_nodelay(true).unwrap();
                tokio::select! {
                    biased;
                    _ = watched.wait_for(|is_cut| *is_cut) => {}
                    _ = copy_bidirectional(&mut near, &mut far) => return,
                }
                tokio::io::copy(&mut near, &mut tokio::io::sink()).await.ok();
            }
        });
        let relay = relay.await;
        url.set_port(Some(relay.port)).unwrap();
        Self { url: url.into(), is_cut, _relay: relay }
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

//! Measures what a parent proxy adds to the cost of a tunnelled byte.

use std::net::SocketAddr;

use futures_util::future::join_all;
use lockkeeper_testkit::{Launch, Origin, figures::spread};
use serde_json::json;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional_with_sizes},
    net::TcpStream,
};

use crate::{
    load::Workload,
    peer::{Peer, furnish, launch, new_org},
    rounds,
    site::Site,
};

pub const PART: &str = "parent";

/// The most bytes that the benchmark's own parent moves at once.
const PIECE: usize = 1 << 20;

pub async fn measure(site: &Site) {
    let relay = Origin::tcp(relay).await;
    println!("| A tunnelled byte through | CPU, against a direct one |\n|---|--:|");
    for (name, port, by) in
        [("A parent that relays in large pieces", relay.port, "address"), ("Squid", 3128, "name")]
    {
        let mut ratios = Vec::new();
        for _ in 0..rounds() {
            let _squid = Peer::squid(site, Workload::Bulk).await;
            let mut behind = launch(site);
            behind.settings["network"]["parent_proxy"] =
                json!({"url": format!("http://127.0.0.1:{port}"), "connect_by": by});
            // Both work at once on one core, so that the machine's noise falls on both alike.
            let peers = [peer(launch(site)).await, peer(behind).await];
            let costs = join_all(peers.map(|peer| Workload::Bulk.measure(peer))).await;
            ratios.push(costs[1] / costs[0]);
        }
        println!("| {name} | {} |", spread(ratios.into_iter(), 2));
    }
    println!();
}

async fn relay(mut client: TcpStream) {
    let mut head = Vec::new();
    lockkeeper_dial::read_through(&mut client, &mut head, b"\r\n\r\n", 9999).await.unwrap();
    let address: SocketAddr = String::from_utf8(head).unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    #[expect(clippy::disallowed_methods, reason = "the benchmark's own origin")]
    let mut origin = TcpStream::connect(address).await.unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    copy_bidirectional_with_sizes(&mut client, &mut origin, PIECE, PIECE).await.ok();
}

async fn peer(launch: Launch) -> Peer {
    let server = launch.start().await;
    let [admin, service] = new_org(&server, "bench").await;
    let session = furnish(&admin, &service, 0).await;
    Peer::serving(server, &[(admin.key, session)])
}

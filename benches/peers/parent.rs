//! Measures what a parent proxy adds to the cost of a tunnelled byte.

use futures_util::future::join_all;
use lockkeeper_testkit::{Launch, figures::spread};
use serde_json::json;

use crate::{
    load::Workload,
    peer::{Peer, furnish, launch, new_org},
    rounds,
    site::Site,
};

pub const PART: &str = "parent";

pub async fn measure(site: &Site) {
    let mut ratios = Vec::new();
    for _ in 0..rounds() {
        let _squid = Peer::squid(site, Workload::Bulk).await;
        let mut behind = launch(site);
        behind.settings["network"]["parent_proxy"] =
            json!({"url": "http://127.0.0.1:3128", "connect_by": "name"});
        // Both work at once on one core, so that the machine's noise falls on both alike.
        let peers = [peer(launch(site)).await, peer(behind).await];
        let costs = join_all(peers.map(|peer| Workload::Bulk.measure(peer))).await;
        ratios.push(costs[1] / costs[0]);
    }
    println!("A tunnelled byte through a parent, against a direct one: {}\n", spread(ratios.into_iter(), 2));
}

async fn peer(launch: Launch) -> Peer {
    let server = launch.start().await;
    let [admin, service] = new_org(&server, "bench").await;
    let session = furnish(&admin, &service, false).await;
    Peer::serving(server, &[(admin.key, session)])
}

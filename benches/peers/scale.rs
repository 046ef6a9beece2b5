//! Lockkeeper against itself, with many rules, organisations, records and tunnels.

use std::{hint::black_box, time::Instant};

use futures_util::{StreamExt, stream};
use lockkeeper_policy::{Egress, Lists, Mode, Rulebook, Target, Traffic, decide};
use lockkeeper_testkit::{
    Launch, Server,
    figures::spread,
    process::{cpu_seconds, resident_kib},
};
use serde_json::{Value, json};

use crate::{
    filled,
    load::{Workload, idle},
    peer::{Peer, furnish, launch, new_org},
    rounds,
    site::{ORIGIN, Site, TOKEN},
};

pub const PARTS: [&str; 4] = ["rules", "organisations", "records", "tunnels"];
const ORGS: usize = 10_000;
const SESSIONS_EACH: usize = 10;
const BUSY: usize = 100;
const RECORDS: u64 = 10_000_000;

/// An admin's key, and a session of that organisation.
type Busy = (String, Value);

pub async fn measure(site: &Site, is_wanted: impl Fn(&str) -> bool) {
    if is_wanted("rules") {
        let [few, many] = [10, 100_000].map(|rules| spread((0..rounds()).map(|_| decision_ns(rules)), 0));
        println!("A decision (ns): {few} with 10 rules, {many} with 100,000.");
    }
    if is_wanted("organisations") {
        organisations(site).await;
    }
    if is_wanted("records") {
        let launch = launch(site);
        let (server, [admin, service], _) = filled::filled(&launch, RECORDS).await;
        let busy = [(admin.key.clone(), furnish(&admin, &service, 0).await)];
        stop(server).await;
        println!("A request with ten million records stored: {}.", against_empty(site, &launch, &busy).await);
    }
    if is_wanted("tunnels") {
        let [none, many] =
            [1, 9000].map(async |count| idle(&Peer::lockkeeper(site, Workload::Idle).await, count).await.1);
        println!(
            "A new tunnel and its exchange (ms): {:.2} beside one idle tunnel, {:.2} beside 9,000.",
            none.await,
            many.await
        );
    }
}

/// Of 1,000 names from all over a list of exact and wildcard rules. A quarter are refused.
fn decision_ns(rules: usize) -> f64 {
    let rule = |n: usize| format!("{}host{n}.example{}.org", ["", "*."][n % 2], n / 20).parse().unwrap();
    let egress = Egress { mode: Mode::Allowlist, allow: (0..rules).map(rule).collect(), ..Egress::default() };
    let book = Rulebook::of_policy(&egress);
    let lists = Lists::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let targets = Vec::from_iter((0..1000).map(|turn| {
        let n = rng.usize(..rules);
        let name = format!(
            "{}{}{n}.example{}.org",
            ["", "www."][n % 2],
            if turn % 4 == 0 { "other" } else { "host" },
            n / 20
        );
        Target::parse(&name, Some(443)).unwrap()
    }));
    let began = Instant::now();
    let allows = |target: &&Target| black_box(decide(&book, &[], &lists, target, Traffic::Tunnel)).is_ok();
    assert_eq!(targets.iter().cycle().take(1_000_000).filter(allows).count(), 750_000);
    began.elapsed().as_secs_f64() * 1e3
}

async fn organisations(site: &Site) {
    let launch = launch(site);
    let server = launch.start().await;
    let fill = async |number: usize| {
        let [admin, service] = new_org(&server, &format!("org{number}")).await;
        admin.put("/v1/policy", usual_policy(number)).await.ok();
        admin.put("/v1/secrets/api", json!({"value": TOKEN, "hosts": [ORIGIN]})).await.ok();
        let is_busy = number.is_multiple_of(ORGS / BUSY);
        for _ in usize::from(is_busy)..SESSIONS_EACH {
            service.post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "idle"}})).await.ok();
        }
        if is_busy { Some((admin.key.clone(), furnish(&admin, &service, 0).await)) } else { None }
    };
    let all: Vec<_> = stream::iter(0..ORGS).map(fill).buffered(4).collect().await;
    let busy = Vec::from_iter(all.into_iter().flatten());
    filled::until_signed_and_watched(&launch).await;
    stop(server).await;

    let mut starts = Vec::new();
    let mut changes = Vec::new();
    let mut memory = Vec::new();
    for round in 0..rounds() {
        let began = Instant::now();
        let server = launch.start().await;
        starts.push(began.elapsed().as_secs_f64());
        memory.push(resident_kib(server.pid()) / 1024.0);
        let [admin, _] = new_org(&server, &format!("changing{round}")).await;
        let before = cpu_seconds(server.pid());
        for number in 0..100 {
            admin.put("/v1/policy", usual_policy(number)).await.ok();
        }
        changes.push((cpu_seconds(server.pid()) - before) * 10.0);
        stop(server).await;
    }
    let [starts, changes, memory] = [starts, changes, memory].map(|values| spread(values.into_iter(), 1));
    println!(
        "With 10,000 organisations and 100,000 sessions: starts in {starts} s, takes {memory} MiB, and changes a policy in {changes} ms of CPU."
    );
    println!(
        "A request, with 100 sessions of as many organisations busy: {}.",
        against_empty(site, &launch, &busy).await
    );
}

fn usual_policy(number: usize) -> Value {
    let allow = Value::from_iter((0..20).map(|host| format!("host{host}.example{number}.org")));
    json!({"egress": {"mode": "allowlist", "allow": allow}, "sessions": {"idle": "2h"}})
}

/// Plain requests on 100 connections, in turns with a new server that has one session.
async fn against_empty(site: &Site, grown: &Launch, busy: &[Busy]) -> String {
    let cost = async |peer: Peer| {
        let seconds = Workload::Plain.seconds_each(&peer, (BUSY, 1, 2000)).await;
        stop(peer.into_server().unwrap()).await;
        seconds * 1e6
    };
    let mut costs = Vec::new();
    for _ in 0..rounds() {
        let empty = cost(Peer::lockkeeper(site, Workload::Plain).await).await;
        let peer = Peer::serving(grown.start().await, busy);
        filled::until_signed_and_watched(grown).await;
        costs.push((empty, cost(peer).await));
    }
    format!(
        "{} µs against {}, or {} times as much",
        spread(costs.iter().map(|cost| cost.1), 0),
        spread(costs.iter().map(|cost| cost.0), 0),
        spread(costs.iter().map(|cost| cost.1 / cost.0), 2)
    )
}

/// In good order, so that the next start has no gap to record.
async fn stop(mut server: Server) {
    server.terminate();
    assert!(server.wait().await.success());
}

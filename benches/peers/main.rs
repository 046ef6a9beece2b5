//! Runs Squid, a bare relay and Lockkeeper in turn on the same workloads, and then Lockkeeper as it grows.
//!
//! `cargo bench --bench peers [-- PART...]`. See docs/performance.md for the method.

#![expect(clippy::indexing_slicing, clippy::unwrap_used, reason = "a benchmark fails by panicking")]

mod asking;
#[path = "../trail/filled.rs"]
mod filled;
mod load;
mod packages;
mod parent;
mod peer;
mod scale;
mod secrets;
mod site;

use std::{env, fs, process::ExitCode};

use lockkeeper_testkit::{
    enter_namespace,
    figures::{median, spread},
    is_in_namespace, process,
};

use crate::{load::Workload, peer::Peer, site::Site};

fn main() -> ExitCode {
    let wanted: Vec<String> = env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if !is_in_namespace() {
        let status = enter_namespace().args(&wanted).status().unwrap();
        return if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let parts = [
        Workload::ALL.map(Workload::name).as_slice(),
        &scale::PARTS,
        &secrets::PARTS,
        &asking::PARTS,
        &packages::PARTS,
        &[parent::PART],
    ]
    .concat();
    assert!(wanted.iter().all(|name| parts.contains(&name.as_str())), "the parts are {parts:?}");
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|one| one == name);

    process::raise_descriptor_limit();
    // These are the namespace's own. Closed connections must not use up its ports.
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "1000").unwrap();
    process::pin_to_load_core();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let site = Site::start().await;
        println!("| Workload | Squid | Floor | Lockkeeper | Floor's ratio | Lockkeeper's ratio | Goal |");
        println!("|---|--:|--:|--:|--:|--:|---|");
        for workload in Workload::ALL.into_iter().filter(|workload| is_wanted(workload.name())) {
            compare(&site, workload).await;
        }
        println!();
        secrets::measure(&site, is_wanted).await;
        asking::measure(&site, is_wanted).await;
        packages::measure(&site, is_wanted).await;
        if is_wanted(parent::PART) {
            parent::measure(&site).await;
        }
        scale::measure(&site, is_wanted).await;
    });
    ExitCode::SUCCESS
}

fn rounds() -> usize {
    env::var("ROUNDS").map_or(5, |rounds| rounds.parse().unwrap())
}

async fn compare(site: &Site, workload: Workload) {
    let mut costs = Vec::new();
    for _ in 0..rounds() {
        costs.push([
            workload.measure(Peer::squid(site, workload).await).await,
            workload.measure(Peer::floor(site, workload).await).await,
            workload.measure(Peer::lockkeeper(site, workload).await).await,
        ]);
    }
    let [squid, floor, ours] =
        [0, 1, 2].map(|peer| median(&mut Vec::from_iter(costs.iter().map(|round| round[peer]))));
    let ratios = |peer: usize| costs.iter().map(move |round| round[0] / round[peer]);
    let ratio = median(&mut Vec::from_iter(ratios(2)));
    let verdict =
        workload.goal().map(|goal| format!("{goal}: {}", if ratio >= goal { "met" } else { "missed" }));
    let digits = if ours < 10.0 { 2 } else { 0 };
    println!(
        "| {} | {squid:.digits$} | {floor:.digits$} | {ours:.digits$} | {} | {} | {} |",
        workload.title(),
        spread(ratios(1), 1),
        spread(ratios(2), 1),
        verdict.unwrap_or_default()
    );
}

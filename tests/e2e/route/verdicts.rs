//! One table of policy cases, through every way in.

use super::{
    hosts::{Host, LOCKKEEPER, Link, serving_hosts, session_for},
    joining::joining,
    *,
};

pub(super) const POLICY: &str = r#"
egress:
  mode: allowlist
  allow:
    - "*.exact.example.org"
    - plain.example.org
    - other-port.example.org
    - written.example.org:8443
    - web-port.example.org:8443
    - private.example.org
    - {host: "*.get.example.org", methods: [GET], paths: ["/open/**"]}
    - {host: "*.download.example.org", download_only: true}
  allow_lists: [shared]
  deny: [denied.exact.example.org]
  deny_lists: [blocked]
"#;

/// A method, a URL with a host of its own, and the verdict.
pub(super) const CASES: [(&str, &str, &str); 17] = [
    ("GET", "https://a.exact.example.org/", "allow"),
    ("POST", "http://plain.example.org/", "allow"),
    ("GET", "https://exact.example.org/", "host_not_allowed"),
    ("GET", "http://below.plain.example.org/", "host_not_allowed"),
    ("GET", "https://denied.exact.example.org/", "host_denied"),
    ("GET", "https://blocked.exact.example.org/", "host_denied"),
    ("GET", "https://listed.example.org/", "allow"),
    ("GET", "https://written.example.org:8443/", "allow"),
    ("GET", "https://web-port.example.org/", "port_not_allowed"),
    ("GET", "https://other-port.example.org:8443/", "port_not_allowed"),
    ("GET", "https://a.get.example.org/open/file", "allow"),
    ("GET", "https://b.get.example.org/closed", "request_not_allowed"),
    ("POST", "http://c.get.example.org/open/file", "request_not_allowed"),
    ("GET", "https://a.download.example.org/file", "allow"),
    ("POST", "https://b.download.example.org/file", "request_not_allowed"),
    ("POST", "https://c.download.example.org/repo.git/git-receive-pack", "request_not_allowed"),
    ("GET", "https://private.example.org/", "private_address"),
];

pub(super) fn host_of(url: &str) -> &str {
    url.split(['/', ':']).nth(3).unwrap()
}

/// A script that sends each case's request.
pub(super) fn requests() -> String {
    CASES
        .iter()
        .map(|(method, url, _)| format!("curl -s -m 15 -X {method} -H 'X-Url: {url}' {url} || true\n"))
        .collect()
}

/// Asserts that the allowed requests, and no others, have arrived, and that each other has its refusal.
pub(super) fn assert_verdicts(
    cases: &[(&str, &str, &str)],
    origins: &[Origin],
    records: &[Value],
    way: &str,
) -> Vec<Seen> {
    let seen = Vec::from_iter(origins.iter().flat_map(Origin::take));
    for (_, url, verdict) in cases {
        let refusal =
            records.iter().find(|record| record["host"] == host_of(url) && record["decision"] == "deny");
        let arrived = seen.iter().any(|seen| seen.header("x-url") == Some(url));
        let found = (refusal.map_or("allow", |record| text(&record["code"])), arrived);
        assert_eq!(found, (*verdict, *verdict == "allow"), "{url} through {way}: {refusal:?}");
    }
    seen
}

pub(super) fn lists() -> Value {
    json!({"shared": ["listed.example.org"], "blocked": ["blocked.exact.example.org"]})
}

#[tokio::test]
#[ignore = "needs namespaces, nftables and curl"]
async fn every_way_in_gives_the_same_verdicts() {
    in_namespace!();
    let own = Host::own().await;
    let walled = own.add(1, Link::Veth).await;
    let mut world = serving_hosts().await;
    world.server.kill();
    world.server.launch.settings["lists"] = lists();
    world.server.launch.settings["sandbox"] = json!({"proxy_url": "http://127.0.0.1:3128"});
    world.start_again().await;
    world.dns.answer("private.example.org", Answer::of(&[&walled.addresses[0]]));
    let origins = [public_origin(80).await, public_origin(443).await, public_origin(8443).await];
    let caller = Caller::of(&world.server.launch);
    fs::write(caller.path("policy.yaml"), POLICY).unwrap();
    lockkeeper(&caller.launch, "policy set work/policy.yaml --org acme").await.ok();
    walled.wall(&caller.launch, "").await;
    let requests = requests();

    for way in ["a wall", "run", "a joined run"] {
        for is_transparent in [false, true] {
            let script = if is_transparent { format!("{NO_PROXY}; {requests}") } else { requests.clone() };
            let before = world.records("").await.len();
            match way {
                "run" => caller.run(&["--policy", "policy.yaml", "--org", "acme"], &script).await.ok(),
                "a joined run" => caller.run(&joining(&caller, &world.sandbox().await), &script).await.ok(),
                _ => {
                    let trust = session_for(&world, &walled).await.1;
                    let proxy = format!("http://{}:3128", LOCKKEEPER[0]);
                    walled.sh(&format!("{trust} http_proxy={proxy} https_proxy={proxy}; {script}")).await
                }
            };

            let records = world.records("").await.split_off(before);
            assert_verdicts(&CASES, &origins, &records, &format!("{way}, transparent: {is_transparent}"));
        }
    }
    // It makes no look-up, so it cannot know of a private address.
    for (method, url, verdict) in CASES.into_iter().filter(|(.., verdict)| *verdict != "private_address") {
        let said = lockkeeper(
            &caller.launch,
            &format!("policy check work/policy.yaml {url} --method {method} --json"),
        )
        .await
        .out;
        assert_eq!(
            serde_json::from_str::<Value>(&said).unwrap()["code"].as_str().unwrap_or("allow"),
            verdict,
            "{url}"
        );
    }
    let refused =
        CASES.iter().filter(|(.., verdict)| verdict.starts_with("host_") || verdict.starts_with("port_"));
    assert!(refused.into_iter().all(|(_, url, _)| !world.dns.lookups().contains(&host_of(url).to_owned())));
}

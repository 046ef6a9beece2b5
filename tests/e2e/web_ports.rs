//! Ports 80 and 443, IPv6, and addresses that look public, in a network namespace with no route out.

use http::Response;

use crate::{cli::run, guard::dead_listener, world::*};

fn public(last: u8) -> String {
    let [a, b, c] = PUBLIC_RANGE;
    format!("{a}.{b}.{c}.{last}")
}

async fn web_origin(ip: &str, port: u16) -> Origin {
    Origin::answering_at(&format!("{ip}:{port}"), |seen| {
        Response::new(full(if seen.method == "HEAD" { "" } else { "ok" }))
    })
    .await
}

fn ip(arguments: &str) {
    assert!(std::process::Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn on_port_80_every_request_in_a_tunnel_must_name_its_target() {
    in_namespace!();
    let origin = web_origin("127.0.0.1", 80).await;
    let world = World::start().await;
    world.allow(json!(["a.test", "b.test"])).await;
    let mut tunnel = world.sandbox().await.tunnel("a.test:80").await;

    tunnel.ask("GET /first HTTP/1.1\r\nHost: a.test\r\n\r\n").await.assert_ok();
    for later in
        ["GET / HTTP/1.1\r\nHost: b.test\r\n\r\n", "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n"]
    {
        assert_eq!(tunnel.ask(later).await.outcome(), "403 name_mismatch");
    }

    assert_eq!((origin.only().target.as_str(), origin.connections()), ("/first", 1));
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn in_allowlist_mode_the_web_ports_carry_only_http_and_tls() {
    in_namespace!();
    let echo = async |port| {
        let echo = async |mut stream: tokio::net::TcpStream| {
            let (mut from, mut to) = stream.split();
            tokio::io::copy(&mut from, &mut to).await.ok();
        };
        Origin::tcp_at(&format!("127.0.0.1:{port}"), echo).await
    };
    let _origins = [echo(80).await, echo(443).await];
    let world = World::start().await;
    let sandbox = world.sandbox().await;
    for host in ["a.test:80", "a.test:443"] {
        world.open_with(json!({})).await;
        let mut foreign = sandbox.tunnel(host).await;
        foreign.assert_echoes().await;

        world.allow(json!(["a.test"])).await;

        assert_closes(foreign.read_to_end()).await;
        for bytes in [
            "SSH-2.0-client\r\n",
            "\0\0\0\x08",
            "SET key value\r\n",
            "get / HTTP/1.1\r\nHost: b.test\r\n\r\n",
        ] {
            let mut tunnel = sandbox.tunnel(host).await;
            assert_eq!(tunnel.ask(bytes).await.outcome(), "403 request_not_allowed", "{host} {bytes:?}");
            assert_eq!(tunnel.read_to_end().await.0, b"");
        }
    }
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn with_no_exception_a_public_address_is_reached_and_the_machines_own_is_not() {
    in_namespace!();
    ip(&format!("address add {}/32 dev lo", public(1)));
    ip("-6 route add local 2606:2800::/64 dev lo");
    let own = web_origin(&public(1), 443).await;
    let far = web_origin(&public(14), 443).await;
    let _v6 = web_origin("[::]", 8443).await;
    let world = World::with(|launch| launch.settings["network"]["private_hosts"] = json!([])).await;
    world.open_with(json!({})).await;
    world.dns.answer("own.example.org", Answer::of(&[&public(1)]));
    world.dns.answer("far.example.org", Answer::of(&[&public(14)]));
    world.put_secret("api", json!({"hosts": ["far.example.org", "[2606:2800::1]:8443"]})).await;
    let sandbox = async |way: Way| {
        world
            .sandbox_with(json!({"grants": if way.is_intercepted() { vec!["secret:api"] } else { vec![] }}))
            .await
    };

    for way in Way::ALL {
        sandbox(way).await.get(way, "[2606:2800::1]:8443", "/").await.assert_ok();
    }
    assert!(world.dns.was_never_asked());
    for way in Way::ALL {
        sandbox(way).await.get(way, "far.example.org:443", "/").await.assert_ok();
        assert_eq!(
            sandbox(way).await.get(way, "own.example.org:443", "/").await.outcome(),
            "403 private_address"
        );
    }
    assert_eq!((far.take().len(), own.connections()), (6, 0));
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_dead_ipv6_address_beside_a_working_ipv4_one_is_raced() {
    in_namespace!();
    let _origin = web_origin("127.0.0.1", 443).await;
    let _dead = dead_listener("[::1]:443").await;
    let world = World::with(|launch| {
        launch.settings["network"]["private_hosts"][0]["ranges"] = json!(["127.0.0.1", "::1"]);
        launch.settings["timeouts"] = json!({"connect": "1h"});
    })
    .await;
    world.allow(json!(["a.test"])).await;
    world.dns.answer("a.test", Answer::of(&["::1", "127.0.0.1"]));

    world.sandbox().await.get(Way::Intercepted, "a.test:443", "/").await.assert_ok();
}

/// No settings. The namespace's DNS and roots stand in for the internet's.
async fn first_start() -> (Dns, Origin, Launch) {
    let dns = Dns::start_on(53).await;
    let origin = web_origin(&public(14), 443).await;
    dns.answer("org", Answer::of(&[&public(14)]));
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    std::fs::write(launch.path("resolv.conf"), "nameserver 127.0.0.1\n").unwrap();
    let with_our_dns = "mount --bind resolv.conf /etc/resolv.conf && exec \"$0\" \"$@\"";
    launch.through = ["unshare", "--mount", "sh", "-c", with_our_dns].map(String::from).into();
    (launch.settings, launch.env) =
        (Value::Null, vec![("SSL_CERT_FILE", launch.path("origins.pem").display().to_string())]);
    (dns, origin, launch)
}

/// Types lines into a shell, which must reach example.org, be refused example.net, and list both.
async fn follow(launch: &Launch, lines: Vec<&str>) -> String {
    let script = format!("PATH=$(dirname \"$0\"):$PATH\n{}", lines.join("\n"));
    let through = [launch.through.clone(), vec!["sh".into(), "-c".into(), script]].concat();
    let ran = run(Launch { through, ..launch.clone() }.command(), "").await;
    let said = ran.out + &ran.err;
    for parts in [
        &["HTTP/2 200"][..],
        &["403 Forbidden (host_not_allowed: example.net is not on the allowlist)"],
        &["request", "allow", "example.org:443"],
        &["tunnel", "deny", "example.net:443"],
    ] {
        assert!(said.lines().any(|line| parts.iter().all(|part| line.contains(part))), "{parts:?} in {said}");
    }
    said
}

#[tokio::test]
#[ignore = "needs network namespaces and curl"]
async fn the_readmes_first_commands_work_as_written() {
    in_namespace!();
    let (dns, origin, launch) = first_start().await;
    let example =
        include_str!("../../README.md").split("```").find(|block| block.contains("lockkeeper run --allow"));

    let said = follow(&launch, example.unwrap().lines().skip(1).collect()).await;

    let sent = Vec::from_iter(origin.take().iter().map(|seen| seen.header("x-key").map(str::to_owned)));
    assert_eq!(sent, [None, Some("my-real-key".to_owned())]);
    assert_eq!(dns.lookups(), ["example.org"; 2]);
    assert!(said.contains("lockkeeper-placeholder") && !said.contains("my-real-key"), "{said}");
}

#[tokio::test]
#[ignore = "needs network namespaces and curl"]
async fn the_commands_that_a_new_server_prints_work_as_written() {
    in_namespace!();
    let (dns, origin, launch) = first_start().await;
    let server = launch.start().await;
    let greeting = server.output();

    let commands = greeting.lines().skip_while(|line| !line.contains("in another terminal")).skip(1);
    follow(&launch, commands.take_while(|line| line.starts_with("  ")).collect()).await;

    assert_eq!((origin.only().method.as_str(), dns.lookups()), ("HEAD", vec!["example.org".to_owned()]));
}

//! Requests are inspected by default, the narrow rule holds, and an honest client notices neither.

use std::{sync::Arc, time::Duration};

use http::Response;
use rustls::{
    NamedGroup, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{sync::mpsc, time::sleep};
use tokio_rustls::TlsAcceptor;

use crate::{cli::lockkeeper, world::*};

const REFUSED: &str = "403 request_not_allowed";

/// On a written port, a rule must ask for what port 443 gets by default.
async fn inspecting(origin: &Origin) -> (World, Sandbox, String) {
    let world = World::start().await;
    let host = origin.at("a.test");
    world.allow(json!([{"host": host, "inspect": true}])).await;
    let sandbox = world.sandbox().await;
    (world, sandbox, host)
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_second_site_behind_an_allowed_name_is_refused_unless_the_rule_or_the_mode_leaves_it_unopened() {
    in_namespace!();
    let origin = Origin::answering_at("127.0.0.1:443", |_| Response::new(full("ok"))).await;
    let world = World::start().await;
    world.allow(json!(["a.test"])).await;
    for way in Way::INTERCEPTED {
        let sandbox = world.sandbox().await;
        let mut http = sandbox.open(way, "a.test:443").await;

        http.get("/page").await.assert_ok();
        assert_eq!(http.fetch(get_with("/", &[("host", "b.test")])).await.outcome(), "403 name_mismatch");

        assert_eq!(origin.only().target, "/page");
        let [allowed, refused] = world.traffic(&sandbox).await;
        assert_has(&allowed, json!({"kind": "request", "path": "/page", "status": 200}));
        assert_has(&refused, json!({"kind": "request", "code": "name_mismatch"}));
    }

    for egress in [
        json!({"mode": "allowlist", "allow": [{"host": "a.test", "inspect": false}]}),
        json!({"mode": "open"}),
    ] {
        world.set_policy(json!({"egress": egress})).await;
        world.sandbox().await.get(Way::EndToEnd, "a.test:443", "/").await.assert_ok();
    }
}

#[tokio::test]
#[ignore = "needs network namespaces"]
async fn a_written_port_443_that_is_not_inspected_carries_any_protocol() {
    in_namespace!();
    let greet = async |stream| {
        let mut socket = Socket::new(stream);
        socket.send("SSH-2.0-server\r\n").await;
        let heard = socket.read(16).await;
        socket.send(heard).await;
    };
    let _origin = Origin::tcp_at("127.0.0.1:443", greet).await;
    let world = World::start().await;
    let sandbox = world.sandbox().await;
    for (egress, passes) in [
        (json!({"allow": [{"host": "ssh.test:443", "inspect": false}]}), true),
        (json!({"allow": ["ssh.test"], "report_only": true}), true),
        (json!({"allow": ["ssh.test:443"]}), false),
    ] {
        let mut policy = json!({"egress": egress});
        policy["egress"]["mode"] = "allowlist".into();
        world.set_policy(policy).await;
        let mut tunnel = sandbox.tunnel("ssh.test:443").await;

        tunnel.send("SSH-2.0-client\r\n").await;

        let said = String::from_utf8(tunnel.read_to_end().await.0).unwrap();
        assert_eq!(said == "SSH-2.0-server\r\nSSH-2.0-client\r\n", passes, "{egress}: {said}");
        assert_eq!(said.contains("`inspect: false`"), !passes);
    }
}

#[tokio::test]
async fn the_most_specific_host_decides_in_the_proxy_and_in_check() {
    let origin = Origin::start().await;
    let world = World::start().await;
    let narrow = origin.at("x.a.test");
    let other = origin.at("y.a.test");
    let only_get = json!({"host": narrow, "methods": ["GET"]});
    for egress in [
        json!({"mode": "allowlist", "allow": [origin.at("*.a.test"), only_get]}),
        json!({"mode": "open", "allow": [only_get]}),
    ] {
        let policy = json!({"egress": egress});
        std::fs::write(world.server.launch.path("policy.yaml"), policy.to_string()).unwrap();
        world.set_policy(policy).await;
        let sandbox = world.sandbox().await;
        for (method, host, passes) in
            [("GET", &narrow, true), ("POST", &narrow, false), ("POST", &other, true)]
        {
            let request = Request::builder().method(method).body(full("")).unwrap();

            let reply = sandbox.fetch(Way::Plain, host, request).await;
            let checked = lockkeeper(
                &world.server.launch,
                &format!("policy check policy.yaml http://{host}/ --method {method}"),
            )
            .await;

            assert_eq!(reply.outcome(), if passes { "200" } else { REFUSED }, "{egress} {method} {host}");
            assert_eq!((origin.take().len() == 1, checked.code == 0), (passes, passes));
        }
        let unseen = sandbox.get(Way::EndToEnd, &narrow, "/").await;
        assert_eq!((unseen.status, origin.take().len()), (0, 0));
    }
}

#[tokio::test]
async fn lint_and_the_report_list_what_is_not_inspected() {
    let world = World::start().await;
    let allow = json!(["a.test", "db.test:5432", {"host": "pinned.test", "inspect": false}]);
    let policy = json!({"egress": {"mode": "allowlist", "allow": allow}});
    std::fs::write(world.server.launch.path("policy.yaml"), policy.to_string()).unwrap();
    world.set_policy(policy).await;

    let linted = lockkeeper(&world.server.launch, "policy lint policy.yaml").await.err;
    let report = world.admin.get("/v1/report").await.ok()["network"]["unopened"].to_string();

    for said in [linted, report] {
        assert!(
            said.contains("db.test:5432") && said.contains("pinned.test") && !said.contains("a.test"),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_request_is_judged_as_it_will_be_sent() {
    let origin = Origin::start().await;
    let world = World::start().await;
    let host = origin.at("a.test");
    world.allow(json!([{"host": host, "download_only": true}])).await;
    let mut http = world.sandbox().await.open(Way::Intercepted, &host).await;

    let offer = [("connection", "Upgrade"), ("upgrade", "TLS/1.2")];
    http.fetch(get_with("/", &offer)).await.assert_ok();
    assert_eq!(origin.only().header("upgrade"), None);

    let fetch = Request::post("/r.git/git-upload-pack")
        .header("content-type", "application/x-git-upload-pack-request");
    let untyped = fetch.header("connection", "content-type").body(full("data")).unwrap();
    assert_eq!((http.fetch(untyped).await.outcome().as_str(), origin.take().len()), (REFUSED, 0));
}

#[tokio::test]
async fn a_change_that_refuses_one_http2_stream_leaves_the_other() {
    let (senders, mut bodies) = mpsc::unbounded_channel();
    let origin = Origin::answering(move |_| {
        let (sender, body) = channel();
        senders.send(sender).unwrap();
        Response::new(body)
    });
    let origin = origin.await;
    let world = World::start().await;
    let host = origin.at("a.test");
    world.allow(json!([{"host": host, "paths": ["/kept", "/lost"]}])).await;
    let sandbox = world.sandbox().await;
    let mut http = sandbox.open(Way::InterceptedHttp2, &host).await;
    let [kept, lost] =
        [http.send(get_with("/kept", &[])).await.unwrap(), http.send(get_with("/lost", &[])).await.unwrap()];

    world.allow(json!([{"host": host, "paths": ["/kept"]}])).await;

    assert_closes(async { assert!(Reply::read(lost).await.is_cut) }).await;
    bodies.recv().await.unwrap().send_data("ok".into()).await.unwrap();
    Reply::read(kept).await.assert_ok();
    let records = world.traffic::<2>(&sandbox).await;
    let ends = ["/kept", "/lost"].map(|path| records.iter().find(|record| record["path"] == path).unwrap());
    assert_has(ends[0], json!({"end": "complete", "code": null}));
    assert_has(ends[1], json!({"end": "cut", "code": "request_not_allowed"}));
}

#[tokio::test]
async fn another_upgrade_is_relayed_where_nothing_must_see_it_and_never_to_http_itself() {
    let origin = Origin::scripted(async |mut socket: Socket| {
        let head = socket.read_head().await;
        let offered = head.lines().find_map(|line| line.strip_prefix("Upgrade: ")).unwrap_or("h2c");
        socket
            .send(format!(
                "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {offered}\r\n\r\n"
            ))
            .await;
        let (mut from, mut to) = tokio::io::split(socket.0);
        tokio::io::copy(&mut from, &mut to).await.ok();
    });
    let origin = origin.await;
    let world = World::start().await;
    let [plain, narrow, keyed] = ["plain.test", "narrow.test", "keyed.test"].map(|name| origin.at(name));
    world.allow(json!([plain, keyed, {"host": narrow, "paths": ["/**"]}])).await;
    world.put_secret("api", json!({"hosts": [keyed]})).await;
    let sandbox = world.sandbox_with(json!({"grants": ["secret:api"]})).await;
    for (host, protocol, expected) in [
        (&plain, "SPDY/3.1", "101"),
        (&narrow, "SPDY/3.1", REFUSED),
        (&keyed, "SPDY/3.1", REFUSED),
        (&plain, "h2c", "502 upstream_failed"),
        (&plain, "HTTP/2.0", "502 upstream_failed"),
    ] {
        let mut socket = sandbox.socket().await;
        let fields = format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n");

        let reply = socket.ask(sandbox.head(&format!("POST http://{host}/exec"), &fields)).await;

        assert_eq!(reply.outcome(), expected, "{host} {protocol}");
        if reply.status == 101 {
            assert_eq!(reply.header("upgrade"), Some(protocol));
            socket.assert_echoes().await;
        }
    }
}

#[tokio::test]
async fn a_sloppy_reply_head_passes() {
    let many: String = (0..120).map(|number| format!("X-{number}: {number}\r\n")).collect();
    for lines in ["PHP Warning: x\r\n", &many] {
        let origin =
            origin_saying(format!("HTTP/1.1 200 OK\r\n{lines}X-Last: here\r\nContent-Length: 2\r\n\r\nok"))
                .await;
        let (_world, sandbox, host) = inspecting(&origin).await;
        let mut socket = sandbox.try_socket(Way::Intercepted, &host).await.unwrap();

        let reply = socket.ask(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;

        reply.assert_ok();
        assert_eq!((reply.header("x-last"), reply.header("x-119").is_some()), (Some("here"), lines == many));
    }
}

#[tokio::test]
async fn a_request_that_awaits_its_reply_is_bound_by_duration_and_not_by_idle() {
    let origin = Origin::handling(async |request: Request<hyper::body::Incoming>| {
        let (mut sender, body) = channel();
        let thinking = async move {
            sleep(Duration::from_millis(2500)).await;
            sender.send_data("ok".into()).await.ok();
        };
        match request.uri().path() {
            "/late-head" => thinking.await,
            "/late-body" => drop(tokio::spawn(thinking)),
            _ => std::future::pending().await,
        }
        Response::new(body)
    });
    let origin = origin.await;
    let world = World::open(json!({"idle": "1s", "duration": "6s"})).await;
    let check = async |way, path, expected| {
        let reply = world.sandbox_for(way, &origin).await.get(way, &origin.at("a.test"), path).await;
        assert_eq!(reply.outcome(), expected, "{way:?} {path}");
    };

    let cases = [("/late-head", "200"), ("/late-body", "200"), ("/never", "504 time_limit")];
    futures_util::future::join_all(
        Way::SEEN.into_iter().flat_map(|way| cases.map(|(path, expected)| check(way, path, expected))),
    )
    .await;

    let cuts = world.records("code=time_limit").await;
    assert!(!cuts.is_empty() && cuts.iter().all(|record| record["limit"] == "duration"), "{cuts:#?}");
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it_only_from_the_origin() {
    let origin = Origin::scripted(async |mut socket: Socket| {
        if socket.read_head().await.starts_with("POST /welcome") {
            socket.send("HTTP/1.1 100 Continue\r\n\r\n").await;
            assert_eq!(socket.read(4).await, b"data");
            socket.send("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok").await;
        } else {
            socket.send("HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").await;
        }
        socket.read_to_end().await;
    });
    let origin = origin.await;
    let (_world, sandbox, host) = inspecting(&origin).await;
    for (path, first_status) in [("/welcome", 100), ("/full", 413)] {
        let mut socket = sandbox.try_socket(Way::Intercepted, &host).await.unwrap();
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: {host}\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n"
        );

        assert_eq!(socket.ask(head).await.status, first_status);

        if first_status == 100 {
            socket.ask("data").await.assert_ok();
        }
    }
}

#[tokio::test]
async fn a_url_that_cannot_be_read_leaves_a_record_that_says_what_to_write() {
    let origin = Origin::start().await;
    let (world, _, host) = inspecting(&origin).await;
    let path = "/search?q=stars:>100";
    // GET and https from the static table, and then the path and the authority.
    let fields =
        [&[0x82, 0x87, 4, path.len() as u8], path.as_bytes(), &[1, host.len() as u8], host.as_bytes()]
            .concat();
    let frames =
        [&[0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, fields.len() as u8, 1, 5, 0, 0, 0, 1], &fields[..]].concat();
    for (way, request) in [
        (Way::Intercepted, format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n").into()),
        (Way::InterceptedHttp2, [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frames[..]].concat()),
    ] {
        let sandbox = world.sandbox().await;
        let mut socket = sandbox.try_socket(way, &host).await.unwrap();

        socket.send(request).await;

        let [record] = world.traffic(&sandbox).await;
        assert!(record["code"] == "bad_request" && text(&record["reason"]).contains("%3E"), "{record:#}");
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_retried_request_keeps_its_letter_case() {
    let (heads, mut heard) = mpsc::unbounded_channel();
    // It answers one request, and closes when it has read the next.
    let origin = Origin::scripted(move |mut socket: Socket| {
        let heads = heads.clone();
        async move {
            heads.send(socket.read_head().await).unwrap();
            socket.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await;
            socket.read_head().await;
        }
    });
    let origin = origin.await;
    let (_world, sandbox, host) = inspecting(&origin).await;
    let mut socket = sandbox.try_socket(Way::Intercepted, &host).await.unwrap();

    for connections in [1, 2] {
        socket.ask(format!("GET / HTTP/1.1\r\nHost: {host}\r\nsoapACTION: x\r\n\r\n")).await.assert_ok();

        assert!(heard.recv().await.unwrap().contains("\r\nsoapACTION: x\r\n"));
        assert_eq!(origin.connections(), connections);
    }
}

#[tokio::test]
async fn too_many_headers_are_refused_by_the_name_of_that_limit() {
    let origin = Origin::start().await;
    let (world, sandbox, host) = inspecting(&origin).await;
    let fields: String = (0..100).map(|number| format!("X-{number}: 1\r\n")).collect();
    let inside = format!("GET / HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n");

    let replies = [
        sandbox.socket().await.ask(sandbox.head(&format!("GET http://{host}/"), &fields)).await,
        sandbox.try_socket(Way::Intercepted, &host).await.unwrap().ask(&inside).await,
    ];

    for reply in replies {
        assert_eq!(reply.outcome(), "431 size_limit");
        assert!(reply.text().contains("more than 100 headers"), "{}", reply.text());
    }
    assert_has(&world.traffic::<1>(&sandbox).await[0], json!({"limit": "headers"}));
}

#[tokio::test]
async fn both_legs_agree_on_a_hybrid_post_quantum_key() {
    let (groups, mut agreed) = mpsc::unbounded_channel();
    let origin = Origin::tcp(move |stream| {
        let groups = groups.clone();
        async move {
            let tls =
                TlsAcceptor::from(Pki::trusted().server_config("a.test", &[])).accept(stream).await.unwrap();
            groups.send(tls.get_ref().1.negotiated_key_exchange_group().unwrap().name()).unwrap();
        }
    });
    let origin = origin.await;
    let (_world, sandbox, host) = inspecting(&origin).await;

    let tls = sandbox
        .tunnel(&host)
        .await
        .start_tls(&tls_connector(sandbox.ca_pem(), "http/1.1"), "a.test")
        .await
        .unwrap();
    let near = tls.get_ref().1;
    assert_eq!(near.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519MLKEM768);
    assert_eq!(near.handshake_kind(), Some(rustls::HandshakeKind::Full));

    Socket::new(tls).ask(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
    assert_eq!(agreed.recv().await, Some(NamedGroup::X25519MLKEM768));
}

#[tokio::test]
async fn a_client_that_does_not_trust_our_certificate_leaves_a_record_that_says_so() {
    let origin = Origin::start().await;
    let (world, with_alert, host) = inspecting(&origin).await;
    let silent = world.sandbox().await;
    let ahead_of_need = world.sandbox().await;

    assert_eq!(with_alert.get(Way::EndToEnd, &host, "/").await.status, 0);
    drop(silent.try_socket(Way::Intercepted, &host).await.unwrap());
    let spare = ahead_of_need.try_socket(Way::Intercepted, &host).await.unwrap();
    ahead_of_need.get(Way::Intercepted, &host, "/").await.assert_ok();
    drop(spare);

    for sandbox in [&with_alert, &silent] {
        assert_has(
            &world.traffic::<1>(sandbox).await[0],
            json!({"code": "certificate_refused", "host": "a.test"}),
        );
    }
    assert!(world.traffic::<2>(&ahead_of_need).await.iter().all(|record| record["code"].is_null()));
}

#[tokio::test]
async fn an_origin_that_asks_for_the_clients_certificate_leaves_a_record_that_says_so() {
    for (is_optional, expected) in [(false, "502 client_certificate_required"), (true, "403")] {
        let (leaf, key) = Pki::trusted().leaf("a.test");
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(Pki::trusted().pem().as_bytes()).unwrap()).unwrap();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), lockkeeper_certs::provider());
        let verifier = if is_optional { verifier.allow_unauthenticated() } else { verifier };
        let config = ServerConfig::builder_with_provider(lockkeeper_certs::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![leaf.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let origin = Origin::tcp(move |stream| {
            let accepted = acceptor.accept(stream);
            async {
                let Ok(mut socket) = accepted.await.map(Socket::new) else { return };
                socket.read_head().await;
                socket.send("HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n").await;
            }
        });
        let origin = origin.await;
        let (world, sandbox, host) = inspecting(&origin).await;

        assert_eq!(sandbox.get(Way::Intercepted, &host, "/").await.outcome(), expected);

        let expected = json!({"code": "client_certificate_required", "client_certificate_asked": true});
        assert_has(&world.traffic::<1>(&sandbox).await[0], expected);
    }
}

#[tokio::test]
async fn a_connection_that_has_been_idle_loses_no_byte_and_still_hears_of_changes_and_times_out() {
    let origin = Origin::start().await;
    let world = World::with(|launch| launch.settings["timeouts"] = json!({"keep_alive": "4s"})).await;
    let host = origin.at("a.test");
    world.allow(json!([{"host": host, "inspect": true}])).await;
    let ended = world.sandbox().await;
    let sandbox = world.sandbox().await;
    let head = format!("GET /second HTTP/1.1\r\nHost: {host}\r\n\r\n");
    let idle = async |sandbox: &Sandbox, early: &str| {
        let mut tunnel = sandbox.tunnel(&host).await;
        tunnel.send(&format!("HEAD /first HTTP/1.1\r\nHost: {host}\r\n\r\n{early}")).await;
        assert_says(&tunnel.read_head().await, &["200 OK"]);
        sleep(Duration::from_millis(2200)).await;
        tunnel
    };
    let (mut whole, mut halved, mut cut, mut unused) =
        tokio::join!(idle(&sandbox, ""), idle(&sandbox, &head[..7]), idle(&ended, ""), idle(&sandbox, ""));
    origin.take();

    world.service.delete(&session_path(&ended)).await.ok();
    assert_closes(cut.read_to_end()).await;
    for (tunnel, rest) in [(&mut whole, &head[..]), (&mut halved, &head[7..])] {
        tunnel.send(rest).await;
        assert_says(&tunnel.read_head().await, &["200 OK"]);
        assert_eq!(origin.only().target, "/second");
    }
    assert_eq!(unused.read_to_end().await, (Vec::new(), true));
}

//! A company's parent proxy, load balancer and collector, each played by the test.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::TcpStream,
};

use crate::{cli::lockkeeper, world::*};

/// A parent that only opens tunnels, to ports of 127.0.0.1, and sends `greeting` right behind its reply. Also returns
/// the heads that it was sent.
async fn tunnelling_parent(greeting: &'static str) -> (Origin, Arc<Mutex<Vec<String>>>) {
    let heads = Arc::<Mutex<Vec<String>>>::default();
    let log = heads.clone();
    let serve = move |mut client: TcpStream| {
        let log = log.clone();
        async move {
            let mut head = Vec::new();
            lockkeeper_dial::read_through(&mut client, &mut head, b"\r\n\r\n", 9999).await.unwrap();
            let head = String::from_utf8(head).unwrap();
            let port: u16 = head.split(' ').nth(1).unwrap().rsplit(':').next().unwrap().parse().unwrap();
            log.lock().unwrap().push(head);
            #[expect(clippy::disallowed_methods, reason = "a test's own origin")]
            let mut origin = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            client
                .write_all(format!("HTTP/1.0 200 OK\r\nVia: parent\r\n\r\n{greeting}").as_bytes())
                .await
                .unwrap();
            copy_bidirectional(&mut client, &mut origin).await.ok();
        }
    };
    (Origin::tcp(serve).await, heads)
}

async fn behind(parent: &Origin, more: Value) -> World {
    World::with(|launch| {
        launch.settings["network"]["private_hosts"][0]["uses"] = json!(["egress", "webhook", "connector"]);
        launch.settings["network"]["parent_proxy"] = more;
        launch.settings["network"]["parent_proxy"]["url"] = parent.at("http://127.0.0.1").into();
    })
    .await
}

#[tokio::test]
async fn every_way_out_goes_through_the_parent_and_none_goes_around_it_once_it_is_down() {
    let (parent, heads) = tunnelling_parent("").await;
    let origin = Origin::answering(|_| {
        http::Response::new(full(r#"{"access_token": "a-token-from-the-endpoint", "token_type": "Bearer"}"#))
    })
    .await;
    let world = behind(&parent, json!({})).await;
    world.open_with(json!({})).await;
    let host = origin.at("a.test");
    let client = json!({"kind": "oauth", "hosts": ["b.test"], "token_url": format!("https://{host}/token"), "client_id": "id", "client_secret": SECRET});
    world.admin.put("/v1/secrets/minted", client).await.ok();
    world.admin.put("/v1/webhooks/chat", json!({"url": format!("https://{host}/hook")})).await.ok();
    let everything = async || {
        let mut said = Vec::new();
        for way in [Way::Plain, Way::Intercepted, Way::EndToEnd] {
            let sandbox = world.sandbox_for(way, &origin).await;
            said.push(sandbox.get(way, &host, "/").await.everything());
        }
        for tested in ["secrets/minted", "webhooks/chat"] {
            said.push(world.admin.post(&format!("/v1/{tested}/test"), json!({})).await.text());
        }
        said
    };

    everything().await;
    let targets = Vec::from_iter(origin.take().into_iter().map(|seen| seen.target));
    assert_eq!(targets, ["/", "/", "/", "/token", "/hook"]);
    let expected = format!("CONNECT 127.0.0.1:{} HTTP/1.1", origin.port);
    assert!(heads.lock().unwrap().iter().all(|head| head.starts_with(&expected)));
    assert_eq!([parent.connections(), origin.connections()], [5; 2]);

    let sandbox = world.sandbox().await;
    for name in ["127.0.0.1", "alias.test"] {
        assert_says(
            &sandbox.get(Way::Plain, &parent.at(name), "/").await.text(),
            &["private_address", "the parent proxy"],
        );
    }
    drop(parent);
    for said in everything().await {
        assert_says(&said, &["the parent proxy"]);
    }
    assert_eq!(origin.connections(), 5);
}

#[tokio::test]
async fn by_name_nothing_is_looked_up_and_an_early_greeting_is_kept_and_the_report_says_so() {
    let (parent, heads) = tunnelling_parent("220 ready\r\n").await;
    let origin = Origin::echo().await;
    let world = behind(&parent, json!({"connect_by": "name", "except": ["direct.test"]})).await;
    world.open_with(json!({})).await;
    let sandbox = world.sandbox().await;
    assert_eq!(sandbox.tunnel(&origin.at("mail.example.org")).await.read(11).await, b"220 ready\r\n");
    for refused in ["127.0.0.9", "printer", "db.svc", "localhost"] {
        assert_eq!(sandbox.connect(&origin.at(refused)).await, "403 private_address");
    }
    assert!(world.dns.was_never_asked());
    sandbox.tunnel(&origin.at("direct.test")).await.assert_echoes().await;
    let [head] = heads.lock().unwrap().clone().try_into().unwrap();
    assert!(head.starts_with(&format!("CONNECT {} ", origin.at("mail.example.org"))));
    assert_says(&lockkeeper(&world.server.launch, "report --org acme").await.out, &["looks names up itself"]);
}

#[tokio::test]
async fn a_proxy_header_is_required_of_a_balancer_and_believed_from_nobody_else() {
    let origin = Origin::start().await;
    let world =
        World::with(|launch| launch.settings["listen"]["proxy_protocol_from"] = json!(["127.0.0.64/30"]))
            .await;
    world.open_with(json!({})).await;
    let sandbox = world.sandbox().await;
    lockkeeper(&world.server.launch, &format!("address bind 192.0.2.7 {}", sandbox.id())).await.ok();
    let request =
        format!("GET http://{0}/ HTTP/1.1\r\nHost: {0}\r\nConnection: close\r\n\r\n", origin.at("a.test"));
    let line = b"PROXY TCP4 192.0.2.7 192.0.2.1 5000 3128\r\n".to_vec();
    let block = |command: u8| {
        [
            &b"\r\n\r\n\0\r\nQUIT\n"[..],
            &[command, 0x11, 0, 16, 192, 0, 2, 7, 192, 0, 2, 1, 0, 1, 0, 2, 0xea, 0, 1, 0],
        ]
        .concat()
    };
    for (from, header, answer) in [
        ("127.0.0.65", line.clone(), "HTTP/1.1 200"),
        ("127.0.0.65", block(0x21), "HTTP/1.1 200"),
        ("127.0.0.65", block(0x20), "HTTP/1.1 407"),
        ("127.0.0.65", b"PROXY UNKNOWN\r\n".to_vec(), "HTTP/1.1 407"),
        ("127.0.0.65", [line.clone(), line.clone()].concat(), "HTTP/1.1 400"),
        ("127.0.0.65", block(0x22), ""),
        ("127.0.0.65", b"PROXY TCP6 192.0.2.7 192.0.2.1 5000 3128\r\n".to_vec(), ""),
        ("127.0.0.65", Vec::new(), ""),
        ("127.0.0.5", line.clone(), "HTTP/1.1 400"),
        ("127.0.0.5", block(0x21), "HTTP/1.1 400"),
    ] {
        let mut socket = Socket::connect(from, world.server.proxy).await;
        socket.send([&header, request.as_bytes()].concat()).await;
        let said =
            if answer.is_empty() { socket.read_to_end().await.0 } else { socket.read(answer.len()).await };
        assert_eq!(String::from_utf8_lossy(&said), answer, "{from} {header:?}");
    }
    let records: [_; 2] = world.traffic(&sandbox).await;
    assert!(records.iter().all(|record| record["source"] == "192.0.2.7") && origin.take().len() == 2);
}

#[tokio::test]
#[ignore = "needs OpenTelemetry's definitions"]
async fn a_collector_that_was_down_gets_every_record_as_a_log_in_its_trace() {
    let is_up = Arc::new(AtomicBool::new(false));
    let taken = Arc::<Mutex<Vec<Seen>>>::default();
    let (switch, log) = (is_up.clone(), taken.clone());
    let collector = Origin::answering(move |seen| {
        let is_up = switch.load(SeqCst);
        log.lock().unwrap().extend(is_up.then(|| seen.clone()));
        http::Response::builder().status(if is_up { 200 } else { 503 }).body(full("")).unwrap()
    });
    let collector = collector.await;
    let origin = Origin::start().await;
    let world = World::with(|launch| {
        std::fs::write(launch.path("otlp.headers"), "# The key\r\nAuthorization=Bearer a:b=c\r\n").unwrap();
        launch.settings["audit"] =
            json!({"otlp": {"url": collector.at("http://127.0.0.1"), "headers_file": "otlp.headers"}});
    })
    .await;
    world.allow(json!([origin.at("a.test")])).await;
    let sandbox = world.sandbox().await;
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    for (name, trace) in [("a.test", traceparent), ("b.test", traceparent), ("a.test", "00-private-words-01")]
    {
        sandbox
            .fetch(Way::Plain, &origin.at(name), get_with("/path?key=hidden", &[("traceparent", trace)]))
            .await;
    }
    let records: [_; 3] = world.traffic(&sandbox).await;
    assert_eq!(
        records.map(|record| record["traceparent"].clone()),
        [traceparent.into(), traceparent.into(), Value::Null]
    );
    assert_eq!(origin.take()[0].header("traceparent"), Some(traceparent));
    eventually("a failed attempt", async || collector.take().pop()).await;
    is_up.store(true, SeqCst);

    let mut logs = Vec::new();
    let expected = world.records("").await;
    let attribute = |log: &Value, key: &str| {
        log["attributes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|pair| pair["key"] == key)
            .map(|pair| pair["value"].clone())
            .unwrap_or_default()
    };
    let has_all = async || {
        let pages = std::mem::take(&mut *taken.lock().unwrap());
        for page in pages {
            assert_eq!(
                (page.target.as_str(), page.header("authorization"), page.header("content-type")),
                ("/v1/logs", Some("Bearer a:b=c"), Some("application/x-protobuf"))
            );
            std::fs::write(world.server.launch.path("page"), &page.body).unwrap();
            let mut read = crate::outside::bare(reference("venv-otlp/bin/python"));
            read.arg(crate::outside::peer("otlp.py")).arg(world.server.launch.path("page"));
            let request = crate::cli::run(read, "").await.json();
            assert_eq!(
                attribute(&request["resourceLogs"][0]["resource"], "service.name")["stringValue"],
                "lockkeeper"
            );
            logs.extend(request["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap().clone());
        }
        let uid = |record: &Value| format!("{}/{}", world.id, record["id"].to_string().trim_matches('"'));
        expected
            .iter()
            .all(|record| {
                logs.iter().any(|log| attribute(log, "log.record.uid")["stringValue"] == uid(record))
            })
            .then_some(())
    };
    eventually_within(PATIENCE * 4, "all records", has_all).await;

    let requests = Vec::from_iter(logs.iter().filter(|log| log["eventName"] == "lockkeeper.request"));
    assert_has(
        requests[0],
        json!({"traceId": "S/kvNXezTaajzpKdDg5HNg==", "spanId": "APBnqgupArc=", "flags": 1, "severityText": "INFO"}),
    );
    for (key, value) in [
        ("server.address", json!({"stringValue": "a.test"})),
        ("url.path", json!({"stringValue": "/path"})),
        ("http.response.status_code", json!({"intValue": "200"})),
        ("session.id", json!({"stringValue": sandbox.id()})),
        ("user.id", json!({"stringValue": "builder"})),
    ] {
        assert_eq!(attribute(requests[0], key), value, "{key}");
    }
    assert_eq!(
        (&requests[1]["severityText"], &attribute(requests[1], "error.type")["stringValue"]),
        (&json!("WARN"), &json!("host_not_allowed"))
    );
    assert!(
        !json!(logs).to_string().contains("hidden") && !json!(logs).to_string().contains("private-words")
    );
}

#[test]
fn the_manuals_settings_are_read_and_mistakes_in_them_are_named() {
    let read = |text: &str| {
        lockkeeper_config::Settings::read(text, "/".as_ref())
            .map(drop)
            .map_err(|problems| problems.to_string())
    };
    let blocks = Vec::from_iter(include_str!("../../docs/company.md").split("```yaml\n").skip(1));
    assert_eq!(
        Vec::from_iter(blocks.iter().map(|rest| read(rest.split("```").next().unwrap()))),
        vec![Ok(()); 3]
    );
    for (settings, advice) in [
        ("network: {parent_proxy: {url: 'socks5://proxy.test:1080'}}", "plain HTTP"),
        ("network: {parent_proxy: {url: 'http://svc:marker@proxy.test:3128'}}", "password_file"),
        ("network: {parent_proxy: {url: 'http://proxy.test/proxy.pac'}}", "PAC"),
        ("network: {parent_proxy: {url: 'proxy.test:3128', username: svc}}", "both"),
        ("listen: {proxy_protocol_from: [0.0.0.0/0]}", "only the load balancers"),
        ("audit: {otlp: {url: 'http://collector.test:4317'}}", "4318"),
        ("audit: {otlp: {url: 'collector.test:4318'}}", "https://"),
    ] {
        let said = read(settings).unwrap_err();
        assert!(said.contains(advice) && !said.contains("marker"), "{said}");
    }
}

//! What an origin and a client can do directly, they can do through the proxy.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Response, Version};
use http_body_util::BodyExt;
use tokio::{io::AsyncReadExt, net::TcpStream, sync::Notify, time::sleep};
use tokio_tungstenite::tungstenite::Message;

use crate::world::*;

#[tokio::test]
async fn a_request_reaches_the_origin_as_it_was_sent() {
    let origin = Origin::answering(|_| {
        Response::builder()
            .status(418)
            .header("set-cookie", "a=1")
            .header("set-cookie", "b=2")
            .body(full("tea"))
            .unwrap()
    })
    .await;
    let world = World::start().await;
    world.allow(json!([origin.at("*.a.test")])).await;
    for way in Way::ALL {
        let sandbox = world.sandbox_for(way, &origin).await;
        for target in ["/@scope%2fname", "/o/dir%2Ffile?q=a+b%20c&&x", "//a/../b;c"] {
            let request = Request::post(target).header("x-custom", "kept").body(full("payload")).unwrap();

            let reply = sandbox.fetch(way, &origin.at("my_bucket.a.test"), request).await;

            let seen = origin.only();
            assert_eq!((seen.target.as_str(), seen.header("x-custom")), (target, Some("kept")), "{way:?}");
            assert_eq!(
                (seen.body.as_slice(), seen.version == Version::HTTP_2),
                (&b"payload"[..], way.is_http2())
            );
            assert_eq!(seen.header("proxy-authorization"), None);
            assert_eq!((reply.outcome().as_str(), reply.text().as_str()), ("418", "tea"));
            assert_eq!(reply.headers.get_all("set-cookie").iter().count(), 2);
        }
    }
}

#[tokio::test]
async fn hop_by_hop_headers_stop_here_and_the_rest_keep_their_case() {
    let origin = Origin::scripted(async |mut socket: Socket| {
        let head = socket.read_head().await;
        let fields = "X-ODD-case: 1\r\nLockkeeper-Denial: forged\r\nConnection: x-hop\r\nX-Hop: 1";
        socket
            .send(format!("HTTP/1.1 200 Fine\r\n{fields}\r\nContent-Length: {}\r\n\r\n{head}", head.len()))
            .await;
    })
    .await;
    let (world, host) = (World::reaching(&origin).await, origin.at("a.test"));
    let sandbox = world.sandbox().await;
    let fields = "SOAPAction: x\r\nProxy-Connection: keep-alive\r\nConnection: x-hop, host\r\nX-Hop: 1\r\nUpgrade: h2c\r\n";

    let mut socket = sandbox.socket().await;
    socket.send(sandbox.head(&format!("GET http://{host}?q"), fields)).await;

    let received = format!("GET /?q HTTP/1.1\r\nSOAPAction: x\r\nHost: {host}\r\n\r\n");
    let mut head: Vec<_> = socket.read_head().await.lines().map(str::to_owned).collect();
    head.sort();
    assert_eq!(
        head,
        ["", &format!("Content-Length: {}", received.len()), "HTTP/1.1 200 Fine", "X-ODD-case: 1"]
    );
    assert_eq!(socket.read(received.len()).await, received.as_bytes());
}

#[tokio::test]
async fn a_bare_http_1_0_connect_is_judged_by_its_target_alone() {
    let origin = Origin::echo().await;
    let world = World::reaching(&origin).await;
    let sandbox = world.sandbox().await;
    world.operator().put("/v1/addresses/127.0.0.1", json!({"session": sandbox.id()})).await.ok();

    for fields in ["", "Host: b.test\r\n"] {
        let mut socket = sandbox.socket().await;
        let reply =
            socket.ask(format!("CONNECT {} HTTP/1.0\r\n{fields}\r\nsent early\n", origin.at("a.test"))).await;

        assert_eq!(reply.status, 200);
        assert_eq!(socket.read(11).await, b"sent early\n");
    }
}

#[tokio::test]
async fn a_kept_alive_connection_can_become_a_tunnel() {
    let (origin, echo) = (Origin::start().await, Origin::echo().await);
    let world = World::start().await;
    world.allow(json!([origin.at("a.test"), echo.at("a.test")])).await;
    let sandbox = world.sandbox().await;
    let mut socket = sandbox.socket().await;

    assert_eq!(
        socket.ask(sandbox.head(&format!("GET http://{}/", origin.at("a.test")), "")).await.text(),
        "ok"
    );
    assert_eq!(socket.ask(sandbox.head("CONNECT b.test:443", "")).await.outcome(), "403 host_not_allowed");
    assert_eq!(
        socket.ask(sandbox.head(&format!("CONNECT {}", echo.at("a.test")), "") + "early\n").await.status,
        200
    );

    assert_eq!(socket.read(6).await, b"early\n");
    socket.assert_echoes().await;
}

#[tokio::test]
async fn a_30_mib_chunked_upload_is_streamed() {
    let received = Arc::new(AtomicUsize::new(0));
    let count = received.clone();
    let origin = Origin::handling(move |request: Request<hyper::body::Incoming>| {
        let count = count.clone();
        async move {
            let mut body = request.into_body();
            while let Some(frame) = body.frame().await {
                count.fetch_add(frame.unwrap().data_ref().map_or(0, |data| data.len()), SeqCst);
            }
            Response::new(full("stored"))
        }
    })
    .await;
    let world = World::reaching(&origin).await;
    for way in Way::ALL {
        let (sandbox, host) = (world.sandbox_for(way, &origin).await, origin.at("a.test"));
        let (mut sender, body) = channel();
        let upload = async {
            for sent in 1..=30 {
                sender.send_data(vec![7; 1 << 20].into()).await.unwrap();
                // The origin has each piece before the next exists.
                patiently("a piece", async {
                    while received.load(SeqCst) < sent << 20 {
                        sleep(Duration::from_millis(1)).await
                    }
                })
                .await;
            }
            drop(sender);
        };

        let (reply, ()) =
            tokio::join!(sandbox.fetch(way, &host, Request::put("/").body(body).unwrap()), upload);

        assert_eq!((reply.text().as_str(), received.swap(0, SeqCst)), ("stored", 30 << 20), "{way:?}");
    }
}

#[tokio::test]
async fn large_bodies_arrive_byte_for_byte() {
    let origin = Origin::answering(|seen| Response::new(full(seen.body.clone()))).await;
    let (world, sent) = (World::reaching(&origin).await, pattern(6 << 20));
    for way in Way::ALL {
        let request = Request::post("/").header("expect", "100-continue").body(full(sent.clone())).unwrap();
        let reply = world.sandbox_for(way, &origin).await.fetch(way, &origin.at("a.test"), request).await;
        assert!(reply.body == sent && !reply.is_cut, "{way:?}");
    }
}

#[tokio::test]
async fn two_hundred_tunnels_from_one_sandbox_all_work() {
    let origin = Origin::echo().await;
    let (world, host) = (World::reaching(&origin).await, origin.at("a.test"));
    let sandbox = world.sandbox().await;
    let mut tunnels = Vec::new();
    for _ in 0..200 {
        tunnels.push(sandbox.tunnel(&host).await);
    }
    for tunnel in &mut tunnels {
        tunnel.assert_echoes().await;
    }
}

#[tokio::test]
async fn a_hello_that_comes_in_pieces_is_replayed_whole() {
    let origin = Origin::echo().await;
    let world = World::reaching(&origin).await;
    let sandbox = world.sandbox().await;
    let config = tls_connector(&Pki::trusted().pem(), &"x".repeat(250)).config().clone();
    let mut hello = Vec::new();
    rustls::ClientConnection::new(config, "a.test".try_into().unwrap())
        .unwrap()
        .write_tls(&mut hello)
        .unwrap();
    let record = |fragment: &[u8]| [&hello[..3], &(fragment.len() as u16).to_be_bytes(), fragment].concat();
    let two_records = [record(&hello[5..100]), record(&hello[100..])].concat();

    for at in [1, 2, 5, 99, 100, 103, two_records.len() - 1] {
        let mut tunnel = sandbox.tunnel(&origin.at("a.test")).await;
        tunnel.send(&two_records[..at]).await;
        sleep(Duration::from_millis(10)).await;
        tunnel.send(&two_records[at..]).await;

        assert_eq!(tunnel.read(two_records.len()).await, two_records);
    }
}

/// Sends each message back.
pub async fn websocket_origin() -> Origin {
    Origin::scripted(async |socket: Socket| {
        let mut socket = tokio_tungstenite::accept_async(socket.0).await.unwrap();
        while let Some(Ok(message)) = socket.next().await {
            socket.send(message).await.ok();
        }
    })
    .await
}

/// Does the handshake by hand, so that it can go to the proxy's own port too.
pub async fn upgrade(sandbox: &Sandbox, way: Way, host: &str, fields: &str) -> (Reply, Socket) {
    let mut socket = sandbox.try_socket(way, host).await.unwrap();
    let fields = format!(
        "Host: {host}\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: bG9ja2tlZXBlciB0ZXN0cw==\r\n{fields}"
    );
    let head = match way {
        Way::Plain => sandbox.head(&format!("GET http://{host}/"), &fields),
        _ => sandbox.anonymous().head("GET /", &fields),
    };
    (socket.ask(head).await, socket)
}

pub async fn websocket(
    socket: Socket,
) -> tokio_tungstenite::WebSocketStream<impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin> {
    let role = tokio_tungstenite::tungstenite::protocol::Role::Client;
    tokio_tungstenite::WebSocketStream::from_raw_socket(socket.0, role, None).await
}

#[tokio::test]
async fn a_websocket_is_relayed_under_the_same_caps() {
    let origin = websocket_origin().await;
    let world = World::open(json!({"upload": "200KiB"})).await;
    for way in Way::ALL.into_iter().filter(|way| !way.is_http2()) {
        let sandbox = world.sandbox_for(way, &origin).await;
        let (reply, socket) = upgrade(&sandbox, way, &origin.at("a.test"), "").await;
        assert_eq!((reply.status, reply.header("upgrade")), (101, Some("websocket")), "{way:?}");
        let mut socket = websocket(socket).await;

        // One of these ends as the secret begins, and must not be held back for that.
        for message in
            [Message::text("sk-marker"), Message::binary(pattern(300)), Message::binary(pattern(150_000))]
        {
            socket.send(message.clone()).await.unwrap();
            assert_eq!(patiently("the echo", socket.next()).await.unwrap().unwrap(), message, "{way:?}");
        }
        socket.send(Message::binary(pattern(150_000))).await.ok();

        assert!(patiently("the cut", socket.next()).await.unwrap().is_err(), "{way:?}");
        let [record] = world.traffic(&sandbox).await;
        assert_has(
            &record,
            json!({"code": "size_limit", "limit": "upload", "end": "cut", "bytes_up": 200 << 10}),
        );
    }
}

#[tokio::test]
async fn an_origin_that_speaks_first_is_heard_at_once() {
    let origin = Origin::tcp(async |stream| {
        let mut socket = Socket::new(stream);
        socket.send("220 ready\r\n").await;
        let line = socket.read(13).await;
        socket.send(line).await;
    })
    .await;
    let world = World::reaching(&origin).await;

    let mut tunnel = world.sandbox().await.tunnel(&origin.at("a.test")).await;

    assert_eq!(tunnel.read(11).await, b"220 ready\r\n");
    tunnel.send("EHLO a.test\r\n").await;
    assert_eq!(tunnel.read_to_end().await, (b"EHLO a.test\r\n".to_vec(), true));
}

#[tokio::test]
async fn a_half_closed_client_that_reads_slowly_is_not_idle() {
    let origin = Origin::tcp(async |stream| {
        let mut socket = Socket::new(stream);
        assert_eq!(socket.read_to_end().await, (b"question".to_vec(), true));
        socket.send(pattern(24 << 20)).await;
    })
    .await;
    let world = World::open(json!({"idle": "2s"})).await;
    let mut tunnel = world.sandbox().await.tunnel(&origin.at("a.test")).await;

    tunnel.send("question").await;
    tunnel.shut_down().await;
    let mut answer = Vec::new();
    for _ in 0..24 {
        sleep(Duration::from_millis(150)).await;
        answer.extend(tunnel.read(1 << 20).await);
    }

    assert!(answer == pattern(24 << 20));
    assert_eq!(tunnel.read_to_end().await, (Vec::new(), true));
}

#[tokio::test]
async fn a_client_that_half_closes_after_its_requests_gets_every_reply() {
    let origin = Origin::answering(|seen| Response::new(full(seen.target.clone()))).await;
    let (world, host) = (World::reaching(&origin).await, origin.at("a.test"));
    for way in [Way::Plain, Way::Tunnelled, Way::Intercepted] {
        let sandbox = world.sandbox_for(way, &origin).await;
        let mut socket = sandbox.try_socket(way, &host).await.unwrap();
        let prefix = if way == Way::Plain { format!("http://{host}") } else { String::new() };

        socket
            .send(
                ["/one", "/two"]
                    .map(|path| sandbox.head(&format!("GET {prefix}{path}"), &format!("Host: {host}\r\n")))
                    .concat(),
            )
            .await;
        socket.shut_down().await;

        assert_eq!(
            [socket.read_reply().await.text(), socket.read_reply().await.text()],
            ["/one", "/two"],
            "{way:?}"
        );
    }
}

#[tokio::test]
async fn each_server_sent_event_arrives_before_the_next_is_sent() {
    let next = Arc::new(Notify::new());
    let wanted = next.clone();
    let origin = Origin::answering(move |_| {
        let ((mut sender, body), wanted) = (channel(), wanted.clone());
        tokio::spawn(async move {
            for _ in 0..3 {
                sender.send_data("data: sk-marker\n\n".into()).await.unwrap();
                wanted.notified().await;
            }
        });
        Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
    })
    .await;
    let world = World::reaching(&origin).await;
    for way in Way::ALL {
        let mut http = world.sandbox_for(way, &origin).await.open(way, &origin.at("a.test")).await;
        let mut body = http.send(Request::new(full(""))).await.unwrap().into_body();
        for _ in 0..3 {
            let event = patiently("an event", body.frame()).await.unwrap().unwrap();
            assert_eq!(event.into_data().unwrap(), "data: sk-marker\n\n", "{way:?}");
            next.notify_one();
        }
    }
}

#[tokio::test]
async fn grpc_streams_both_ways_in_http2_and_keeps_its_trailers() {
    let origin = Origin::handling(async |request: Request<hyper::body::Incoming>| {
        assert_eq!(
            (request.version(), request.headers()["te"].as_bytes()),
            (Version::HTTP_2, &b"trailers"[..])
        );
        let (mut body, (mut sender, reply)) = (request.into_body(), channel());
        tokio::spawn(async move {
            while let Some(Ok(frame)) = body.frame().await {
                sender.send(frame).await.unwrap();
            }
        });
        Response::new(reply)
    })
    .await;
    let world = World::reaching(&origin).await;
    for way in [Way::InterceptedHttp2, Way::TunnelledHttp2] {
        let mut http = world.sandbox_for(way, &origin).await.open(way, &origin.at("a.test")).await;
        let (mut sender, body) = channel();
        let request = Request::post("/pkg.Echo/Chat")
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let mut replies = http.send(request.body(body).unwrap()).await.unwrap().into_body();

        for message in ["\0\0\0\0\x05pings", "\0\0\0\0\x03ask"] {
            sender.send_data(message.into()).await.unwrap();
            assert_eq!(
                patiently("the echo", replies.frame()).await.unwrap().unwrap().into_data().unwrap(),
                message
            );
        }
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
        sender.send_trailers(trailers.clone()).await.unwrap();

        assert_eq!(
            patiently("trailers", replies.collect()).await.unwrap().trailers(),
            Some(&trailers),
            "{way:?}"
        );
    }
}

#[tokio::test]
async fn an_http2_client_can_use_an_origin_that_has_only_http1() {
    let origin = Origin::answering(|_| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), "7".parse().unwrap())]);
        let body = chunked([b"ok".to_vec()]).with_trailers(async { Some(Ok(trailers)) }).boxed();
        Response::builder().header("trailer", "x-sum").body(body).unwrap()
    })
    .await;
    let world = World::open(json!({})).await;
    let sandbox = world.sandbox_with_secret(&origin).await;
    for way in Way::INTERCEPTED {
        let request = Request::post("/").header("te", "trailers").header("cookie", "a=1");
        let request = if way.is_http2() { request.header("cookie", "b=2") } else { request };

        let reply = sandbox
            .fetch(way, &origin.at("http1.test"), request.body(chunked([b"up".to_vec()])).unwrap())
            .await;

        let seen = origin.only();
        assert_eq!(
            (seen.version, seen.header("host")),
            (Version::HTTP_11, Some(origin.at("http1.test").as_str()))
        );
        assert_eq!(
            (seen.header("cookie"), seen.body.as_slice()),
            (Some(if way.is_http2() { "a=1; b=2" } else { "a=1" }), &b"up"[..])
        );
        assert_eq!((reply.text().as_str(), reply.trailers["x-sum"].as_bytes()), ("ok", &b"7"[..]), "{way:?}");
    }
}

#[tokio::test]
async fn replies_without_a_body_leave_the_connection_usable() {
    let origin = Origin::answering(|seen| {
        let status: u16 = seen.target.trim_matches('/').parse().unwrap();
        let length = (status == 200).then_some(5);
        let body = full(if seen.method == "GET" && status == 200 { "whole" } else { "" });
        length
            .into_iter()
            .fold(Response::builder().status(status), |reply, length| reply.header("content-length", length))
            .body(body)
            .unwrap()
    })
    .await;
    let world = World::reaching(&origin).await;
    for way in Way::ALL {
        let before = origin.connections();
        let mut http = world.sandbox_for(way, &origin).await.open(way, &origin.at("a.test")).await;

        let head = http.fetch(Request::head("/200").body(full("")).unwrap()).await;
        assert_eq!(
            (head.header("content-length"), head.body.len(), head.is_cut),
            (Some("5"), 0, false),
            "{way:?}"
        );
        for status in ["204", "304"] {
            let reply = http.get(&format!("/{status}")).await;
            assert_eq!(
                (reply.outcome().as_str(), reply.header("transfer-encoding")),
                (status, None),
                "{way:?}"
            );
        }

        assert_eq!(http.get("/200").await.text(), "whole", "{way:?}");
        assert_eq!(origin.connections() - before, 1, "{way:?}");
    }
}

#[tokio::test]
async fn a_kept_connection_that_dies_costs_one_retry_and_never_a_second_post() {
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    // Answers a connection's first request, and closes on its second.
    let origin = Origin::scripted(move |mut socket: Socket| {
        let count = count.clone();
        async move {
            for reply in ["HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", ""] {
                let head = socket.read_head().await;
                socket.read(if head.to_lowercase().contains("content-length: 4") { 4 } else { 0 }).await;
                count.fetch_add(usize::from(!head.is_empty()), SeqCst);
                socket.try_send(reply).await.ok();
            }
        }
    })
    .await;
    let world = World::reaching(&origin).await;
    for way in [Way::Plain, Way::Intercepted] {
        for (method, body, outcome, sent) in
            [("GET", "", "200", 2), ("PUT", "data", "200", 2), ("POST", "data", "502 upstream_failed", 1)]
        {
            let mut http = world.sandbox_for(way, &origin).await.open(way, &origin.at("a.test")).await;
            assert_eq!(http.get("/").await.text(), "ok");
            requests.store(0, SeqCst);

            let reply = http.fetch(Request::builder().method(method).body(full(body)).unwrap()).await;

            assert_eq!(
                (reply.outcome().as_str(), requests.load(SeqCst)),
                (outcome, sent),
                "{way:?} {method}"
            );
        }
    }
}

#[tokio::test]
async fn a_reply_that_the_origin_breaks_off_is_never_passed_off_as_whole() {
    let origin = Origin::scripted(async |mut socket: Socket| {
        let framing = match socket.read_head().await.contains("/sized") {
            true => "Content-Length: 10\r\n\r\nhalf",
            false => "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
        };
        socket.send(format!("HTTP/1.1 200 OK\r\n{framing}")).await;
    })
    .await;
    let (world, host) = (World::reaching(&origin).await, origin.at("a.test"));
    for way in [Way::Plain, Way::Intercepted, Way::InterceptedHttp2] {
        for path in ["/sized", "/chunked"] {
            let sandbox = world.sandbox_for(way, &origin).await;
            assert!(sandbox.get(way, &host, path).await.is_cut, "{way:?} {path}");
            assert_has(
                &world.traffic::<1>(&sandbox).await[0],
                json!({"end": "origin_failed", "code": "upstream_failed"}),
            );
        }
    }

    // HTTP/1.0 has no chunks, so only a reset can tell.
    let sandbox = world.sandbox().await;
    let mut socket = sandbox.socket().await;
    socket
        .send(sandbox.head(&format!("GET http://{host}/chunked"), "").replace("HTTP/1.1", "HTTP/1.0"))
        .await;
    assert!(!socket.read_to_end().await.1);
}

#[tokio::test]
async fn an_origins_reset_reaches_the_sandbox_as_a_reset() {
    let origin = Origin::tcp(async |mut stream: TcpStream| {
        stream.read_u8().await.unwrap();
        stream.set_zero_linger().unwrap();
    })
    .await;
    let world = World::reaching(&origin).await;
    let sandbox = world.sandbox().await;
    let mut tunnel = sandbox.tunnel(&origin.at("a.test")).await;

    tunnel.send([0]).await;

    assert_eq!(tunnel.read_to_end().await, (Vec::new(), false));
    assert_has(&world.traffic::<1>(&sandbox).await[0], json!({"end": "origin_failed"}));
}

#[tokio::test]
async fn an_https_url_sent_to_the_proxy_in_the_clear_goes_on_under_tls() {
    let origin = Origin::start().await;
    let world = World::reaching(&origin).await;
    let sandbox = world.sandbox_with_secret(&origin).await;

    let reply =
        sandbox.socket().await.ask(sandbox.head(&format!("GET https://{}/", origin.at("a.test")), "")).await;

    assert_eq!(reply.text(), "ok");
    assert_eq!(origin.only().header("authorization"), Some(format!("Bearer {SECRET}").as_str()));
}

#[tokio::test]
async fn an_upload_that_outlasts_its_reply_goes_on_and_is_still_watched_and_counted() {
    let (uploads, mut uploaded) = tokio::sync::mpsc::unbounded_channel();
    let origin = Origin::handling(move |request: Request<hyper::body::Incoming>| {
        let uploads = uploads.clone();
        tokio::spawn(async move {
            uploads.send(request.into_body().collect().await.map(|body| body.to_bytes()).ok())
        });
        async { Response::builder().status(202).body(full("")).unwrap() }
    })
    .await;
    let (world, host) = (World::start().await, origin.at("a.test"));
    for way in Way::SEEN {
        for is_cut in [false, true] {
            world.allow(json!([host])).await;
            let sandbox = world.sandbox_for(way, &origin).await;
            let (mut http, (mut sender, body)) = (sandbox.open(way, &host).await, channel());
            sender.send_data("early".into()).await.unwrap();
            let reply = http.send(Request::post("/").body(body).unwrap()).await.unwrap();
            assert_eq!(reply.status(), 202);

            if is_cut {
                world.allow(json!([{"host": host, "methods": ["GET"]}])).await;
                world.traffic::<1>(&sandbox).await;
            }
            sender.send_data(pattern(5000).into()).await.ok();
            drop(sender);

            let arrived = patiently("the upload", uploaded.recv()).await.unwrap();
            assert!(arrived.is_some_and(|bytes| bytes.len() == 5005) != is_cut, "{way:?} {is_cut}");
            let [record] = world.traffic(&sandbox).await;
            assert_eq!(record["end"], if is_cut { "cut" } else { "complete" }, "{way:?}");
            assert_eq!(record["bytes_up"].as_u64().unwrap() > 5005, !is_cut);
        }
    }
}

#[tokio::test]
async fn an_origin_that_refuses_an_upload_and_closes_is_still_heard() {
    let origin = Origin::tcp(async |stream| {
        let mut socket = Socket::new(stream);
        socket.read(200_000).await;
        socket.send("too much").await;
    })
    .await;
    let world = World::reaching(&origin).await;
    let (sandbox, upload) = (world.sandbox().await, vec![0; 16 << 20]);
    for _ in 0..20 {
        let mut tunnel = sandbox.tunnel(&origin.at("a.test")).await;
        assert!(tunnel.try_send(&upload).await.is_err());
        assert_eq!(tunnel.read_to_end().await.0, b"too much");
    }
}

#[tokio::test]
async fn an_http2_connection_to_an_origin_serves_one_client_at_a_time() {
    let origin = endless_origin().await;
    let world = World::reaching(&origin).await;
    let (sandbox, mut open) = (world.sandbox_with_secret(&origin).await, Vec::new());
    for clients in 1..=2 {
        let mut http = sandbox.open(Way::InterceptedHttp2, &origin.at("a.test")).await;
        for _ in 0..3 {
            open.push(http.send(Request::new(full(""))).await.unwrap());
        }
        assert_eq!(origin.connections(), clients);
    }
}

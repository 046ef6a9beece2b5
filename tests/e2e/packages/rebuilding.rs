//! Nothing of a sandbox's request leaves but the name that it asks for.

use super::*;

#[tokio::test]
async fn two_sandboxes_with_different_headers_send_the_same_bytes() {
    let wire = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let heads = wire.clone();
    let origin = Origin::scripted(move |mut socket: Socket| {
        let heads = heads.clone();
        async move {
            let head = socket.read_head().await;
            let body = match head.split(' ').nth(1).unwrap() {
                "/simple/demo-x/" => "<a href='/f/demo_x-1.0%2Bcpu.tar.gz?signed=1#sha256=0'></a>",
                "/npm/@scope%2fdemo" => r#"{"versions": {"1.0.0": {"dist": {"tarball": "/@scope/demo/-/demo-1.0.0.tgz"}}}}"#,
                _ => "the file",
            };
            heads.lock().unwrap().push(head);
            let length = body.len();
            socket.send(format!("HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")).await;
        }
    })
    .await;
    let host = origin.at("index.test");
    let world = World::start().await;
    world.allow(json!([rule("python", &host, &json!({})), rule("npm", &host, &json!({}))])).await;
    let plain = ["/simple/demo-x/", "/f/demo_x-1.0%2Bcpu.tar.gz?signed=1", "/npm/@scope%2fdemo", TARBALL];
    let telling = [
        "/simple/DeMo._%58?a=data",
        "/%66/demo_x-1.0+cpu.tar.gz?data",
        "/npm/%40scope/demo?data",
        "/npm/@scope%2Fdemo/-/demo-1.0.0.tgz",
    ];
    let headers = [
        ("user-agent", "data"),
        ("accept", "text/data"),
        ("accept-encoding", "br"),
        ("authorization", "Bearer data"),
        ("cookie", "a=data"),
        ("if-none-match", "data"),
        ("range", "bytes=1-2"),
        ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        ("x-http-method-override", "PUT"),
    ];

    let mut sent = Vec::new();
    for (way, method, paths, headers) in [
        (Way::Intercepted, "GET", plain, &[][..]),
        (Way::InterceptedHttp2, "GET", telling, &headers[..]),
        (Way::Plain, "HEAD", telling, &headers[..]),
    ] {
        let sandbox = world.sandbox().await;
        for path in paths {
            let mut request = get_with(path, headers);
            *request.method_mut() = method.parse().unwrap();
            let reply = sandbox.fetch(way, &host, request).await;
            assert!([200, 206].contains(&reply.status), "{way:?} {path}: {}", reply.everything());
        }
        sent.push(std::mem::take(&mut *wire.lock().unwrap()));
    }

    assert_eq!((&sent[1], &sent[2], sent[0].len()), (&sent[0], &sent[0], 4));
    let own = format!(
        "GET {} HTTP/1.1\r\nhost: {host}\r\nuser-agent: lockkeeper\r\naccept: */*\r\naccept-encoding: identity\r\n\r\n",
        plain[1]
    );
    assert_eq!(sent[0][1].to_lowercase(), own.to_lowercase());
}

#[tokio::test]
async fn everything_else_at_an_index_is_refused_and_nothing_of_it_is_sent() {
    let index = Index::new(json!({})).await;
    let sandbox = index.world.sandbox().await;
    for (method, path, body) in [
        ("PUT", "/npm/demo", "{}"),
        ("POST", "/npm/-/npm/v1/security/advisories/bulk", "{}"),
        ("POST", "/simple/demo/", "data"),
        ("GET", "/simple/demo/", "data"),
        ("DELETE", "/npm/demo", ""),
        ("GET", "/simple/", ""),
        ("GET", "/npm/-/v1/search?text=data", ""),
        ("GET", "/simple/demo/data", ""),
        ("GET", "/npm/demo/1.0.0/data", ""),
        ("GET", "/simple/../data/", ""),
        ("GET", "/other/demo/", ""),
    ] {
        for way in Way::SEEN {
            let request = Request::builder().method(method).uri(path).body(full(body)).unwrap();
            let reply = sandbox.fetch(way, &index.host(), request).await;
            assert_eq!(reply.outcome(), "403 request_not_allowed", "{method} {path}");
            assert_says(&reply.text(), &["publishing"]);
        }
    }
    assert_eq!(index.origin.connections(), 0);
}

#[tokio::test]
async fn a_file_passes_only_if_the_index_lists_it_and_no_other_host_is_looked_up() {
    let index = Index::new(json!({})).await;
    let sandbox = index.world.sandbox().await;
    let stranger = index.files.at("data.test");
    for (host, path, outcome) in [
        (&index.files_host(), "/f/demo-1.1-py3-none-any.whl", "403 request_not_allowed"),
        (&index.files_host(), "/data/demo-1.0-py3-none-any.whl", "403 request_not_allowed"),
        (&index.files_host(), "/f/demo-1.0-py3-none-any.whl.metadata", "403 request_not_allowed"),
        (&index.files_host(), "/f/other-1.0-py3-none-any.whl", "403 host_not_allowed"),
        (&index.files_host(), "/data", "403 host_not_allowed"),
        (&stranger, WHEEL, "403 host_not_allowed"),
        (&stranger, "/", "403 host_not_allowed"),
    ] {
        assert_eq!(sandbox.get(Way::Intercepted, host, path).await.outcome(), outcome, "{host}{path}");
    }
    let mut tunnel = sandbox.tunnel(&stranger).await;
    tunnel.send("SSH-2.0-data\r\n").await;
    assert_says(&tunnel.read_head().await, &["host_not_allowed"]);
    drop(sandbox.tunnel("silent.test:443").await);
    assert_eq!(sandbox.connect("data.test:22").await, "403 host_not_allowed");
    assert_eq!(sandbox.connect("127.0.0.9:443").await, "403 host_not_allowed");
    assert_eq!(index.files.connections(), 0);
    assert!(
        index.world.dns.lookups().iter().all(|name| name.contains("index.test")),
        "{:?}",
        index.world.dns.lookups()
    );
    let silent = eventually("its record", async || index.world.records("host=silent.test").await.pop()).await;
    assert_has(&silent, json!({"decision": "deny", "code": "host_not_allowed"}));

    // With a lock file, an installer asks for the file first.
    for path in [WHEEL, TARBALL] {
        for way in Way::SEEN {
            let reply = index.world.sandbox().await.get(way, &index.files_host(), path).await;
            assert!(reply.status == 200 && reply.body == pattern(FILE_BYTES), "{way:?} {path}");
            assert_eq!(reply.header("set-cookie"), None);
        }
    }
}

#[tokio::test]
async fn a_file_whose_url_does_not_name_its_package_passes_once_it_has_been_listed() {
    let opaque = |_: &Seen, files: &str| {
        document(
            "application/json",
            json!({"versions": {"1.0.0": {"dist": {"tarball": format!("{files}/blobs/7")}}}}).to_string(),
        )
    };
    let index = Index::with(World::start().await, json!({}), opaque, any_file).await;
    let sandbox = index.world.sandbox().await;
    index.get(&sandbox, "/npm/demo").await.assert_served();
    index.file(&sandbox, "/blobs/7").await.assert_served();
    assert_eq!(index.file(&sandbox, "/blobs/8").await.outcome(), "403 host_not_allowed");
    assert_eq!(index.file(&index.world.sandbox().await, "/blobs/7").await.outcome(), "403 host_not_allowed");
    assert_eq!(targets(&index.files), ["/blobs/7"]);
}

#[tokio::test]
async fn a_range_is_cut_from_the_whole_file() {
    let index = Index::new(json!({})).await;
    let sandbox = index.world.sandbox().await;
    let file = pattern(FILE_BYTES);
    for way in Way::INTERCEPTED {
        let mut http = sandbox.open(way, &index.files_host()).await;
        for (headers, code, part) in [
            (&[("range", "bytes=10-19")][..], 206, 10..20),
            (&[("range", "bytes=-5"), ("if-range", "\"1\"")], 206, FILE_BYTES - 5..FILE_BYTES),
            (&[("range", "bytes=100000-")], 206, 100_000..FILE_BYTES),
            (&[("range", "bytes=0-")], 206, 0..FILE_BYTES),
            (&[("range", "bytes=900000-")], 416, 0..0),
            (&[("range", "bytes=10-19"), ("if-range", "\"0\"")], 200, 0..FILE_BYTES),
        ] {
            let reply = http.fetch(get_with(WHEEL, headers)).await;
            assert!(reply.status == code && reply.body == file[part.clone()], "{headers:?} {}", reply.status);
            if code == 206 {
                assert_eq!(
                    reply.header("content-range").unwrap(),
                    format!("bytes {}-{}/{FILE_BYTES}", part.start, part.end - 1)
                );
            }
        }
        let head = http.fetch(Request::head(WHEEL).body(full("")).unwrap()).await;
        assert_eq!(head.header("content-length").unwrap(), FILE_BYTES.to_string());
    }
    let seen = index.files.take();
    assert!(
        seen.len() == 14
            && seen.iter().all(|one| one.as_bytes() == seen[0].as_bytes() && one.header("range").is_none())
    );
    assert_eq!(targets(&index.origin), ["/simple/demo/"]);
}

#[tokio::test]
async fn a_private_index_gets_its_secret_and_the_hosts_that_it_leads_to_do_not() {
    let store = Origin::answering(any_file).await;
    let blob = format!("https://{}/blob?signed=1", store.at("store.test"));
    let private = |seen: &Seen, files: &str| match seen.header("authorization") {
        Some(_) if seen.target.contains("echo") => {
            document(JSON, json!({"files": [], "name": SECRET}).to_string())
        }
        Some(_) => listing(seen, files),
        None => status(401, &[("www-authenticate", "Basic")]),
    };
    let index =
        Index::with(World::start().await, json!({}), private, move |_| status(302, &[("location", &blob)]))
            .await;
    let ungranted = index.file(&index.world.sandbox().await, WHEEL).await;
    assert_eq!(ungranted.status, 401);
    assert_says(&ungranted.text(), &["needs a secret"]);
    index.origin.take();

    for anywhere in [false, true] {
        index
            .world
            .put_secret("index", json!({"hosts": [index.host()], "anywhere": anywhere, "env": "TOKEN"}))
            .await;
        let sandbox = index.world.sandbox_with(json!({"grants": ["secret:index"]})).await;
        assert!(index.file(&sandbox, WHEEL).await.body == pattern(FILE_BYTES));
        assert_eq!(index.origin.only().header("authorization").unwrap(), format!("Bearer {SECRET}"));
        assert_eq!(index.files.only().header("authorization"), None);
        let stored = store.only();
        assert_eq!((stored.target.as_str(), stored.header("authorization")), ("/blob?signed=1", None));
        assert_eq!(index.get(&sandbox, "/simple/echo/").await.json()["name"], "*".repeat(SECRET.len()));
        index.origin.take();
    }
}

#[tokio::test]
async fn a_private_session_keeps_its_package_indexes_and_nothing_else() {
    let index = Index::new(json!({})).await;
    let other = Origin::start().await;
    let [python, npm] = index.rules(&json!({})).try_into().unwrap();
    index.world.admin.put("/v1/lists/shared", json!({"rules": [npm, other.at("listed.test")]})).await.ok();
    let egress = json!({"mode": "open", "allow": [python, index.host(), other.at("a.test")], "allow_lists": ["shared"]});
    index.world.set_policy(json!({"egress": egress, "after_private_read": {"network": "packages"}})).await;
    let sandbox = index.world.sandbox().await;
    let mut kept = sandbox.open(Way::Intercepted, &index.host()).await;
    kept.get("/demo/anything").await;
    assert_eq!(targets(&index.origin), ["/demo/anything"]);
    let lookups = index.world.dns.lookups().len();

    index.world.service.patch(&session_path(&sandbox), json!({"private": true})).await.ok();

    assert_eq!(kept.get("/demo/anything").await.outcome(), "403 request_not_allowed");
    for host in ["a.test", "listed.test", "open.test"] {
        let reply = sandbox.get(Way::Intercepted, &other.at(host), "/data").await;
        assert_eq!(reply.outcome(), "403 host_not_allowed");
        assert_says(&reply.text(), &["after_private_read"]);
    }
    assert_eq!((other.connections(), index.world.dns.lookups().len()), (0, lookups));
    for path in [WHEEL, TARBALL] {
        index.file(&sandbox, &format!("{path}?data")).await.assert_served();
    }
    assert_eq!(targets(&index.origin), ["/simple/demo/", "/npm/@scope%2fdemo"]);
    assert_eq!(targets(&index.files), [WHEEL, TARBALL]);
    let report = index.world.admin.get("/v1/report").await.ok();
    assert_has(&report["network"], json!({"only_packages_when_private": true}));
    assert_eq!(report["network"]["packages"]["count"], 2);
}

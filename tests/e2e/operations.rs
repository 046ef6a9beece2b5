//! Starting, stopping and watching the server.

use std::{fs, os::unix::fs::PermissionsExt};

use sqlx::{Connection, SqliteConnection};

use crate::world::*;

pub async fn sqlite(world: &World, file: &str) -> SqliteConnection {
    SqliteConnection::connect(world.server.launch.path("data").join(file).to_str().unwrap()).await.unwrap()
}

/// Stops a replica at a moment when it holds no lock of SQLite's, which would stop the others too.
pub async fn freeze(world: &World, replica: &Server) {
    let mut locks = Vec::new();
    for file in ["lockkeeper.db", "trail.db"]
        .into_iter()
        .filter(|_| world.server.launch.settings["database_url"].is_null())
    {
        locks.push(sqlite(world, file).await);
        sqlx::query("BEGIN IMMEDIATE").execute(locks.last_mut().unwrap()).await.unwrap();
    }
    replica.set_frozen(true);
    for mut lock in locks {
        sqlx::query("ROLLBACK").execute(&mut lock).await.unwrap();
    }
}

on_both_engines!(
    everything_outlives_a_restart,
    a_wrong_or_missing_master_key_stops_the_start_and_damages_nothing
);

async fn everything_outlives_a_restart(engine: Engine) {
    let origin = Origin::start().await;
    let mut world = World::on(engine).await;
    let host = origin.at("a.test");
    world.allow(json!([host])).await;
    let sandbox = world.sandbox_with_secret(&origin).await;
    let bound = world.sandbox().await;
    let ended = world.sandbox().await;
    world.operator().put("/v1/addresses/127.0.0.7", json!({"session": bound.id()})).await.ok();
    world.service.delete(&session_path(&ended)).await.ok();
    sandbox.get(Way::Plain, &host, "/").await.assert_ok();

    world.server.terminate();
    assert!(world.server.wait().await.success());
    world.start_again().await;

    let [record] = world.traffic(&sandbox).await;
    assert_has(
        &world.service.get(&session_path(&sandbox)).await.ok()["usage"],
        json!({"requests": 1, "bytes_down": record["bytes_down"]}),
    );
    let moved = |sandbox: Sandbox| Sandbox { proxy: world.server.proxy, ..sandbox };
    moved(sandbox).get(Way::Intercepted, &host, "/").await.assert_ok();
    assert_eq!(origin.take()[1].header("authorization"), Some(format!("Bearer {SECRET}").as_str()));
    assert_eq!(moved(bound).anonymous().at("127.0.0.7").connect(&host).await, "200");
    assert_eq!(moved(ended).connect(&host).await, "403 session_inactive");
}

async fn a_wrong_or_missing_master_key_stops_the_start_and_damages_nothing(engine: Engine) {
    let mut world = World::on(engine).await;
    world.server.kill();
    let mut launch = world.server.launch.clone();
    fs::rename(launch.path("data/master.key"), launch.path("kept.key")).unwrap();

    assert!(
        launch.try_start().await.err().unwrap().1.contains("sealed with a master key, and none was given")
    );
    for (key, expected) in
        [("A".repeat(43) + "=", "sealed with another master key"), ("short".into(), "32 bytes in base64")]
    {
        launch.env.push(("LOCKKEEPER_MASTER_KEY", key));
        assert!(launch.try_start().await.err().unwrap().1.contains(expected));
        launch.env.pop();
    }

    assert!(!launch.path("data/master.key").exists());
    launch.env.push(("LOCKKEEPER_MASTER_KEY_FILE", "kept.key".into()));
    world.at(&launch.start().await).admin.get("/v1/policy").await.ok();
}

#[tokio::test]
async fn a_first_start_makes_its_keys_and_an_organisation_for_its_owner_alone() {
    let world = World::start().await;
    let mut launch = Launch::new(&world.server.launch.program, world.dns.address);
    launch.env.clear();

    let server = launch.start().await;

    let key = fs::read_to_string(launch.path("data/operator.key")).unwrap();
    assert_eq!(server.with_key(key.trim()).list("/v1/orgs?").await[0]["name"], "default");
    assert!(server.output().contains("policy allow example.org") && !server.output().contains(key.trim()));
    let mode = |path: std::path::PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(launch.path("data")), 0o700);
    assert!(fs::read_dir(launch.path("data")).unwrap().all(|file| mode(file.unwrap().path()) == 0o600));
}

#[tokio::test]
async fn a_wrong_setting_is_named_and_nothing_is_made() {
    let world = World::start().await;
    for (pointer, value, expected) in [
        (
            "/listen/proxy",
            json!("localhost"),
            "settings.yaml: line 4: listen.proxy: \"localhost\" is not an address and port",
        ),
        ("/listen/api", json!(world.server.api), "set listen.api to use another address"),
        ("/network/extra_ca_files", json!(["settings.yaml"]), "settings.yaml: it holds no certificate"),
        ("/log", json!({"level": "info"}), "log.level: unknown field `level`, expected `format` or `debug`"),
    ] {
        let mut launch = Launch::new(&world.server.launch.program, world.dns.address);
        *launch.settings.pointer_mut(pointer).unwrap() = value;

        let (status, said) = launch.try_start().await.err().unwrap();

        assert!(!status.success() && said.contains(expected), "{said}");
        assert!(!launch.path("data").exists());
    }
    let mut launch = world.server.launch.clone();
    launch.env = vec![("LOCKKEEPER_OPERATOR_KEY", "short".into())];
    assert!(launch.try_start().await.err().unwrap().1.contains("32 or more characters"));
}

#[tokio::test]
async fn sigterm_lets_requests_finish_cuts_the_rest_and_flushes_every_record() {
    let echo = Origin::echo().await;
    let origin = Origin::start().await;
    let mut world = World::with(|launch| launch.settings["timeouts"] = json!({"drain": "2s"})).await;
    world.open_with(json!({})).await;
    let sandbox = world.sandbox().await;
    let host = origin.at("a.test");
    let mut tunnel = sandbox.tunnel(&echo.at("a.test")).await;
    let mut kept = sandbox.socket().await;
    let mut uploading = sandbox.socket().await;
    kept.ask(sandbox.head(&format!("GET http://{host}/"), "")).await.assert_ok();
    assert_eq!(
        uploading
            .ask(
                sandbox
                    .head(&format!("POST http://{host}/"), "Content-Length: 4\r\nExpect: 100-continue\r\n")
            )
            .await
            .status,
        100
    );

    world.server.terminate();

    assert_eq!(kept.read_to_end().await, (Vec::new(), true));
    assert_eq!(
        [world.admin.get("/readyz").await.status, world.admin.get("/healthz").await.status],
        [503, 200]
    );
    uploading.ask("late").await.assert_ok();
    tunnel.assert_echoes().await;
    assert_eq!(tunnel.read_to_end().await, (Vec::new(), false));
    assert!(world.server.wait().await.success());
    world.start_again().await;
    let [_, finished, cut] = world.traffic(&sandbox).await;
    assert_has(&finished, json!({"method": "POST", "end": "complete"}));
    assert_has(&cut, json!({"kind": "tunnel", "end": "cut", "code": "unavailable", "bytes_up": 5}));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn when_descriptors_run_out_and_come_back_the_server_recovers_and_readiness_tells_the_truth() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    let origin = Origin::start().await;
    let world = World::reaching(&origin).await;
    let sandbox = world.sandbox().await;
    let mut probe = Socket::connect("127.0.0.1", world.server.api).await;
    let mut readiness = async || probe.ask("GET /readyz HTTP/1.1\r\nHost: api\r\n\r\n").await.status;
    assert_eq!(readiness().await, 200);
    let pid = Pid::from_raw(world.server.pid() as i32);
    let usual =
        prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) }).unwrap();

    let mut waiting = sandbox.socket().await;
    waiting.send(sandbox.head(&format!("GET http://{}/", origin.at("a.test")), "")).await;
    eventually("unreadiness", async || (readiness().await == 503).then_some(())).await;
    prlimit(pid, Resource::Nofile, usual).unwrap();

    waiting.read_reply().await.assert_ok();
    eventually("readiness", async || (readiness().await == 200).then_some(())).await;
    assert_eq!(world.server.output().matches("cannot accept").count(), 1);
}

#[tokio::test]
async fn one_organisation_cannot_take_every_connection() {
    let origin = Origin::echo().await;
    let world = World::with(|launch| launch.limit_descriptors(512)).await;
    let host = origin.at("a.test");
    let other = world.other_org().await;
    world.open_with(json!({})).await;
    other.open_with(json!({})).await;
    let greedy = world.sandbox().await;
    let mut held = Vec::new();

    let refusal = loop {
        match greedy.try_tunnel(&host).await {
            Ok(tunnel) if held.len() < 256 => held.push(tunnel),
            refusal => break refusal.err().unwrap(),
        }
    };

    assert_eq!((refusal.outcome().as_str(), held.len() > 75), ("429 rate_limited", true));
    other.sandbox().await.tunnel(&host).await.assert_echoes().await;
}

#[tokio::test]
async fn a_replica_that_cannot_read_its_database_stops_trusting_addresses() {
    let origin = Origin::echo().await;
    let world = World::reaching(&origin).await;
    let host = origin.at("a.test");
    let by_token = world.sandbox().await;
    let by_address = world.sandbox().await.anonymous().at("127.0.0.7");
    world.operator().put("/v1/addresses/127.0.0.7", json!({"session": by_address.id()})).await.ok();
    let mut kept = by_token.tunnel(&host).await;
    let mut cut = by_address.tunnel(&host).await;
    let mut database = sqlite(&world, "lockkeeper.db").await;

    sqlx::query("ALTER TABLE change_log RENAME TO away").execute(&mut database).await.unwrap();

    assert_eq!(cut.read_to_end().await, (Vec::new(), false));
    assert_eq!(by_address.connect(&host).await, "503 unavailable");
    assert!(world.admin.get("/readyz").await.text().contains("database cannot be read"));
    kept.assert_echoes().await;
    sqlx::query("ALTER TABLE away RENAME TO change_log").execute(&mut database).await.unwrap();
    eventually("recovery", async || by_address.try_tunnel(&host).await.ok()).await;
}

#[tokio::test]
async fn a_replica_that_missed_pruned_changes_reads_everything_again() {
    let origin = Origin::echo().await;
    let world = World::reaching(&origin).await;
    let host = origin.at("a.test");
    let ended = world.sandbox().await;
    let kept = world.sandbox().await;
    let mut cut = ended.tunnel(&host).await;
    let mut open = kept.tunnel(&host).await;
    let sql = "DELETE FROM sessions WHERE id = $1; INSERT INTO change_log SELECT MAX(number) + 5, 'org_gone', 'key', NULL, 0 FROM change_log;
               DELETE FROM change_log WHERE org <> 'org_gone'";

    sqlx::query(sql).bind(ended.id()).execute(&mut sqlite(&world, "lockkeeper.db").await).await.unwrap();

    assert_closes(cut.read_to_end()).await;
    open.assert_echoes().await;
}

#[tokio::test]
async fn a_policy_that_cannot_be_read_turns_only_its_organisation_off() {
    let origin = Origin::echo().await;
    let mut world = World::reaching(&origin).await;
    let host = origin.at("a.test");
    sqlx::query("UPDATE policies SET document = 'damaged'")
        .execute(&mut sqlite(&world, "lockkeeper.db").await)
        .await
        .unwrap();
    let other = world.other_org().await;
    other.allow(json!([host])).await;

    world.server.kill();
    world.start_again().await;

    assert_eq!(world.sandbox().await.connect(&host).await, "403 internet_off");
    assert_eq!(other.at(&world.server).sandbox().await.connect(&host).await, "200");
    world.allow(json!([host])).await;
    assert_eq!(world.sandbox().await.connect(&host).await, "200");
}

#[tokio::test]
async fn metrics_count_without_naming_hosts_and_the_log_can_be_json() {
    let origin = Origin::echo().await;
    let world = World::with(|launch| launch.settings["log"]["format"] = "json".into()).await;
    world.allow(json!([origin.at("a.test")])).await;
    let sandbox = world.sandbox().await;
    let _open = sandbox.tunnel(&origin.at("a.test")).await;
    sandbox.connect("b.test:443").await;
    sandbox.anonymous().connect("b.test:443").await;

    let metrics = world.server.with_key("").get("/metrics").await.text();

    for line in [
        "lockkeeper_requests_total{kind=\"tunnel\",decision=\"deny\",code=\"host_not_allowed\"} 1",
        "lockkeeper_turned_away_total{code=\"sign_in_required\"} 1",
        "lockkeeper_open_connections 1",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
    assert!(!metrics.contains(".test") && !metrics.contains(&world.id));
    let log: Vec<Value> =
        world.server.output().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(log.iter().any(|line| line["host"] == "b.test" && line["code"] == "host_not_allowed"));
    let first = log[0].clone();
    assert_has(&first, json!({"level": "INFO", "message": "listening", "proxy": world.server.proxy}));
}

#[tokio::test]
async fn the_debug_log_gives_the_cause_of_a_failed_connection_and_never_a_secret() {
    // Its reply is not HTTP, and holds the secret.
    let garbled = origin_saying(format!("{SECRET}\r\n\r\n")).await;
    let closed_port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let closed = format!("a.test:{closed_port}");
    let world = World::with(|launch| launch.settings["log"] = json!({"debug": true})).await;
    world.allow(json!([closed, garbled.at("a.test")])).await;
    let sandbox = world.sandbox_with_secret(&garbled).await;

    assert_eq!(sandbox.get(Way::Plain, &closed, "/").await.status, 502);
    sandbox.get(Way::Intercepted, &garbled.at("a.test"), "/").await;

    let causes = ["cannot connect to an origin", "(os error 111)", "a new connection to an origin failed"];
    let log = eventually("the causes are logged", async || {
        Some(world.server.output()).filter(|log| causes.iter().all(|cause| log.contains(cause)))
    })
    .await;
    assert!(!log.contains(SECRET), "{log}");
}

#[tokio::test]
async fn the_openapi_document_keeps_a_policys_differences_apart_from_a_definitions() {
    let world = World::start().await;
    let document = world.operator().get("/v1/openapi.json").await.ok();
    let schemas = &document["components"]["schemas"];
    for (view, field) in [("VersionView", "field"), ("DefinitionView", "at")] {
        let reference = text(&schemas[view]["properties"]["differences"]["items"]["$ref"]);
        let difference = document.pointer(reference.trim_start_matches('#')).unwrap();
        assert!(difference["properties"][field].is_object(), "{view}: {difference}");
    }
}

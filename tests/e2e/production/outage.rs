//! A replica that has lost PostgreSQL, or holds it up.

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};

use super::*;

const WAITING: &str = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))";

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_that_is_cut_off_lets_nothing_of_a_private_session_or_a_moved_address_out() {
    let world = World::on(Engine::Postgres).await;
    let echo = Origin::echo().await;
    let (far, cable) = world.far_replica().await;
    let host = echo.at("a.test");
    let other = world.other_org().await;
    world.set_policy(json!({"egress": {"mode": "open"}, "after_private_read": {"network": "off"}})).await;
    other.open_with(json!({})).await;
    let bind = async |to: &Sandbox| {
        world.operator().put("/v1/addresses/127.0.0.7", json!({"session": to.id()})).await.ok()
    };

    for is_by_address in [false, true] {
        let mut sandbox = if is_by_address { other.sandbox().await } else { world.sandbox().await };
        if is_by_address {
            bind(&sandbox).await;
            sandbox = sandbox.anonymous().at("127.0.0.7");
        }
        let mut tunnel = sandbox.through(&far).tunnel(&host).await;
        tunnel.assert_echoes().await;
        cable.set_cut(true);

        if is_by_address {
            bind(&world.sandbox().await).await
        } else {
            world.service.patch(&session_path(&sandbox), json!({"private": true})).await.ok()
        };

        tunnel.try_send("what came after").await.ok();
        assert_eq!(tunnel.read_to_end().await.0, b"");
        assert_eq!(sandbox.through(&far).connect(&host).await, "503 unavailable");
        cable.set_cut(false);
        until_readiness_is(&far, true).await;
    }
    assert_eq!(echo.connections(), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn without_its_database_a_replica_serves_for_a_minute_then_refuses_and_recovers_with_every_record() {
    let world = World::on(Engine::Postgres).await;
    let origin = Origin::start().await;
    let (far, cable) = world.far_replica().await;
    world.open_with(json!({})).await;
    let sandbox = world.sandbox().await.through(&far);
    let load = Load::start(&sandbox, &[origin.at("a.test")], 2);
    load.sees(20, "200").await;

    cable.set_cut(true);

    until_readiness_is(&far, false).await;
    assert_eq!(world.at(&far).admin.put("/v1/policy", json!({})).await.problem(), "503 unavailable");
    load.sees(20, "200").await;
    assert!(far.metric("audit_uncommitted_bytes").await > 0);
    load.sees_within(Duration::from_secs(90), 20, "503 unavailable").await;
    cable.set_cut(false);
    load.sees(20, "200").await;
    until_readiness_is(&far, true).await;
    let outcomes = load.finish().await;
    assert_eq!(outcomes.kinds(), ["200", "503 unavailable"]);
    outcomes.assert_all_recorded(&world).await;
    // Each of the two clients may have had one request under way, which was cut when the minute was up.
    let admitted = world.records("kind=request&decision=allow").await.len();
    let [answered, arrived] = [outcomes.counts()["200"], origin.take().len()];
    assert!(
        answered <= arrived && arrived <= admitted && admitted <= answered + 2,
        "{answered} {arrived} {admitted}"
    );
    let counted = async || world.service.get(&session_path(&sandbox)).await.ok()["usage"]["requests"].clone();
    eventually("its usage", async || (counted().await == admitted).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_change_that_is_made_while_its_connections_are_dropped_still_reaches_a_replica() {
    let world = World::on(Engine::Postgres).await;
    let echo = Origin::echo().await;
    let url = text(&world.server.launch.settings["database_url"]);
    let far = world.replica_with(json!({"database_url": format!("{url}?application_name=far")})).await;
    world.open_with(json!({})).await;
    let sandbox = world.sandbox().await.through(&far);
    let mut tunnel = sandbox.tunnel(&echo.at("a.test")).await;
    const DROP: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                        WHERE application_name = 'far' AND datname = current_database()";

    far.set_frozen(true);
    let dropped = sqlx::query(DROP).fetch_all(&mut PgConnection::connect(url).await.unwrap()).await.unwrap();
    world.service.delete(&session_path(&sandbox)).await.ok();
    far.set_frozen(false);

    assert!(dropped.len() > 1);
    assert_closes(tunnel.read_to_end()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_that_freezes_in_the_middle_of_a_change_holds_the_others_up_only_briefly() {
    let world = World::on(Engine::Postgres).await;
    let frozen = world.replica_with(json!({})).await;
    let mut database = locking(&world, "BEGIN; SELECT 1 FROM orgs FOR UPDATE").await;
    let far = world.at(&frozen);
    let change =
        tokio::spawn(async move { far.admin.put("/v1/policy", json!({"limits": {"idle": "1m"}})).await });
    eventually("its wait", async || sqlx::query(WAITING).fetch_optional(&mut database).await.unwrap()).await;
    frozen.set_frozen(true);
    sqlx::raw_sql("ROLLBACK").execute(&mut database).await.unwrap();

    world.set_policy(json!({"limits": {"idle": "2m"}})).await;

    frozen.set_frozen(false);
    assert_eq!(change.await.unwrap().problem(), "503 unavailable");
    assert_eq!(world.records("kind=policy_changed").await.len(), 1);
}

async fn locking(world: &World, what: &'static str) -> PgConnection {
    let mut database =
        PgConnection::connect(text(&world.server.launch.settings["database_url"])).await.unwrap();
    sqlx::raw_sql(what).execute(&mut database).await.unwrap();
    database
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn changes_that_wait_for_a_lock_cost_no_lease_and_leave_nothing_waiting_in_the_database() {
    let world = World::on(Engine::Postgres).await;
    let mut database = locking(&world, "BEGIN; SELECT 1 FROM orgs FOR UPDATE").await;
    let change = async |_| world.admin.put("/v1/policy", json!({"limits": {"idle": "1m"}})).await.problem();
    let watch = async {
        for _ in 0..16 {
            assert!(world.server.is_ready().await);
            sleep(Duration::from_millis(500)).await;
        }
    };

    let (answers, ()) = tokio::join!(unhurried(join_all((0..12).map(change))), watch);

    assert_eq!(answers, ["503 unavailable"; 12]);
    assert!(sqlx::query(WAITING).fetch_all(&mut database).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_start_that_waits_for_the_database_says_so_and_can_be_stopped() {
    let world = World::on(Engine::Postgres).await;
    let _database = locking(&world, "BEGIN; LOCK TABLE _sqlx_migrations").await;
    let mut waiting = world.server.launch.spawn();

    eventually("a warning", async || waiting.output().contains("still opening the database").then_some(()))
        .await;
    waiting.terminate();

    assert!(waiting.wait().await.success());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_follows_a_database_that_has_gone_back_in_time() {
    let world = World::on(Engine::Postgres).await;
    let echo = Origin::echo().await;
    let launch = &world.server.launch;
    let [lost, later] = ["lost.test", "later.test"].map(|name| echo.at(name));
    let sandbox = world.sandbox().await;
    let origin = Origin::start().await;
    lockkeeper(launch, "backup before.jsonl").await.ok();
    let secret = |value: &str| json!({"value": value, "hosts": [origin.at("a.test")]});
    world.put_secret("api", secret("the-value-that-is-lost")).await;
    world.allow(json!([lost, origin.at("a.test")])).await;
    let forgotten = world.sandbox_with(json!({"grants": ["secret:api"]})).await;
    forgotten.get(Way::Intercepted, &origin.at("a.test"), "/").await.assert_ok();
    let mut tunnel = sandbox.tunnel(&lost).await;

    // Unseen by this replica, the log grows past where it was, and the numbers of a secret and a policy are used again.
    world.server.set_frozen(true);
    locking(&world, "DROP SCHEMA public CASCADE; CREATE SCHEMA public").await;
    lockkeeper(launch, "restore before.jsonl").await.ok();
    let other = world.replica_with(json!({})).await;
    world.at(&other).put_secret("api", secret("the-value-that-came-later")).await;
    world.at(&other).allow(json!([later, origin.at("a.test")])).await;
    join_all((0..3).map(async |_| world.at(&other).sandbox().await)).await;
    world.server.set_frozen(false);

    assert_closes(tunnel.read_to_end()).await;
    until_readiness_is(&world.server, true).await;
    sandbox.tunnel(&later).await.assert_echoes().await;
    assert_eq!(sandbox.connect(&lost).await, "403 host_not_allowed");
    let granted = world.sandbox_with(json!({"grants": ["secret:api"]})).await;
    granted.get(Way::Intercepted, &origin.at("a.test"), "/").await.assert_ok();
    assert_eq!(origin.take()[1].header("authorization"), Some("Bearer the-value-that-came-later"));
    eventually("its end", async || (forgotten.connect(&later).await == "407 sign_in_required").then_some(()))
        .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_start_that_waits_for_a_frozen_replicas_lock_gives_up_and_says_so() {
    use sqlx::Connection;
    let world = World::on(Engine::Postgres).await;
    let mut frozen =
        sqlx::PgConnection::connect(text(&world.server.launch.settings["database_url"])).await.unwrap();
    sqlx::raw_sql("BEGIN; LOCK TABLE _sqlx_migrations").execute(&mut frozen).await.unwrap();
    let mut serve = world.server.launch.command();
    serve.arg("serve");

    let ran = crate::cli::run(serve, "").await;

    assert!(ran.code == 1 && ran.err.contains("lock timeout"), "{}", ran.err);
}

//! What lets an installation grow: no common lock, sessions that are read when they are used, and a trail whose rounds
//! cover many organisations.

use futures_util::future::join_all;
use sqlx::{Connection, PgConnection};

use super::{furnished::tables, *};

on_both_engines!(
    a_replica_holds_only_the_sessions_that_are_used_there,
    many_busy_organisations_are_signed_watched_searched_and_verified,
    a_shorter_lifetime_reaches_a_session_that_no_replica_holds,
    trails_that_go_quiet_between_two_checkpoints_are_pruned_whole,
);

async fn connect(world: &World) -> PgConnection {
    PgConnection::connect(text(&world.server.launch.settings["database_url"])).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_change_that_is_stuck_holds_up_neither_another_organisation_nor_another_session() {
    let world = World::on(Engine::Postgres).await;
    let other = world.other_org().await;
    let stuck = world.sandbox().await;
    let mut database = connect(&world).await;
    sqlx::raw_sql("BEGIN; SELECT 1 FROM installation FOR UPDATE").execute(&mut database).await.unwrap();
    sqlx::query("SELECT 1 FROM sessions WHERE id = $1 FOR UPDATE")
        .bind(stuck.id())
        .execute(&mut database)
        .await
        .unwrap();
    let path = session_path(&stuck);

    let (ended, ()) = tokio::join!(world.service.delete(&path), async {
        const WAITING: &str =
            "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        eventually("its wait", async || sqlx::query(WAITING).fetch_optional(&mut database).await.unwrap())
            .await;
        world.service.delete(&session_path(&world.sandbox().await)).await.ok();
        other.set_policy(json!({"limits": {"idle": "2m"}})).await;
        other.service.delete(&session_path(&other.sandbox().await)).await.ok();
        sqlx::raw_sql("ROLLBACK").execute(&mut database).await.unwrap();
    });

    ended.ok();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_revocation_that_commits_after_later_changes_reaches_a_running_and_a_new_replica() {
    const END: &str = "WITH ended AS (UPDATE sessions SET state = 'ended', ended_at = active_at WHERE id = $1 RETURNING org, id)
        INSERT INTO change_log SELECT nextval('log_numbers'), org, 'session', id, 0 FROM ended";
    let origin = Origin::echo().await;
    let host = origin.at("a.test");
    let world = World::on(Engine::Postgres).await;
    world.allow(json!([host])).await;
    let sandbox = world.sandbox().await;
    let mut database = connect(&world).await;
    sqlx::raw_sql("BEGIN").execute(&mut database).await.unwrap();
    sqlx::query(END).bind(sandbox.id()).execute(&mut database).await.unwrap();
    world.sandbox().await;
    let new = world.replica_with(json!({})).await;
    let mut tunnels = [sandbox.tunnel(&host).await, sandbox.through(&new).tunnel(&host).await];

    sqlx::raw_sql("COMMIT").execute(&mut database).await.unwrap();

    for tunnel in &mut tunnels {
        assert_closes(tunnel.read_to_end()).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn sessions_that_are_opened_and_bound_at_once_keep_the_quota_and_one_holder_for_each_address() {
    let world = World::on(Engine::Postgres).await;
    let second = world.replica_with(json!({})).await;
    let far = world.at(&second);
    world.operator().patch("/v1/orgs/acme", json!({"quotas": {"sessions": 6}})).await.ok();
    let open = async |number: usize| {
        let service = [&world.service, &far.service][number % 2];
        service.post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "a"}})).await
    };
    let opened = join_all((0..24).map(open)).await;
    let ids = Vec::from_iter(
        opened.iter().filter(|reply| reply.status == 201).map(|reply| reply.json()["id"].clone()),
    );
    assert_eq!(ids.len(), 6);

    let bind = async |number: usize| {
        let path = format!("/v1/addresses/127.0.0.{}", 10 + number / 6 % 2);
        [&world.server, &second][number % 2]
            .operator()
            .put(&path, json!({"session": ids[number % 6]}))
            .await
            .ok();
    };
    join_all((0..24).map(bind)).await;

    let bound = world.operator().list("/v1/addresses?").await;
    assert!(bound.len() == 1 || bound[0]["session"] != bound[1]["session"], "{bound:?}");
}

async fn a_replica_holds_only_the_sessions_that_are_used_there(engine: Engine) {
    let origin = Origin::echo().await;
    let host = origin.at("a.test");
    let mut world = World::on(engine).await;
    world.allow(json!([host])).await;
    let sandboxes = join_all((0..20).map(|_| world.sandbox())).await;
    world.operator().put("/v1/addresses/127.0.0.7", json!({"session": sandboxes[0].id()})).await.ok();
    world.server.terminate();
    world.server.wait().await;
    world.start_again().await;
    assert_eq!(world.server.metric("sessions_in_memory").await, 0);

    let [bound, used, ended] = [0, 1, 2].map(|number| sandboxes[number].through(&world.server));
    world.service.delete(&session_path(&ended)).await.ok();
    assert_eq!(used.clone().at("127.0.0.7").connect(&host).await, "407 sign_in_required");
    bound.anonymous().at("127.0.0.7").tunnel(&host).await.assert_echoes().await;
    used.tunnel(&host).await.assert_echoes().await;
    assert_eq!(ended.connect(&host).await, "403 session_inactive");

    assert_eq!(world.server.metric("sessions_in_memory").await, 3);
}

async fn a_shorter_lifetime_reaches_a_session_that_no_replica_holds(engine: Engine) {
    let world = World::on(engine).await;
    let sandbox = world.sandbox().await;
    // By now the janitor has put its next look at the session off by the usual idle time.
    tokio::time::sleep(Duration::from_millis(2100)).await;

    world.set_policy(json!({"sessions": {"max_age": "1s"}})).await;

    let state = async || world.service.get(&session_path(&sandbox)).await.ok()["state"].take();
    eventually("its end", async || (state().await == "ended").then_some(())).await;
    assert_eq!(world.server.metric("sessions_in_memory").await, 0);
}

async fn many_busy_organisations_are_signed_watched_searched_and_verified(engine: Engine) {
    const REQUESTS: usize = 90;
    let origin = Origin::start().await;
    let world = World::on(engine).await;
    let _second =
        if matches!(engine, Engine::Postgres) { Some(world.replica_with(json!({})).await) } else { None };
    let work = async |number: usize| {
        let made = world.operator().post("/v1/orgs", json!({"name": format!("org-{number}")})).await.ok();
        let [admin, service] =
            ["admin_key", "service_key"].map(|key| world.server.with_key(text(&made[key])));
        admin.put("/v1/policy", json!({"egress": {"mode": "open"}})).await.ok();
        let session = service.post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "a"}})).await.ok();
        let sandbox = Sandbox::new(world.server.proxy, session);
        let earlier = admin.get("/v1/audit/signature").await.text();
        for request in 0..REQUESTS {
            let host = origin.at(if request % 7 == 0 { "rare.test" } else { "a.test" });
            sandbox.get(Way::Plain, &host, &format!("/{request}")).await.assert_served();
            tokio::time::sleep(Duration::from_millis(55)).await;
        }
        (number, admin, earlier)
    };
    let orgs = unhurried(join_all((0..24).map(work))).await;

    let launch = &world.server.launch;
    eventually("a head that is signed beyond its last checkpoint", async || {
        let tables =
            std::collections::HashMap::<_, _>::from_iter(tables(&lockkeeper(launch, "backup -").await.ok()));
        let has_checkpoint =
            |chain: &Value| tables["checkpoints"].iter().any(|row| row[0] == chain[0] && row[1] == chain[4]);
        tables["chains"]
            .iter()
            .any(|chain| chain[4].as_i64() > Some(10) && !has_checkpoint(chain))
            .then_some(())
    })
    .await;
    for (number, admin, earlier) in orgs {
        let paths = |records: Vec<Value>| {
            Vec::from_iter(records.iter().map(|record| text(&record["path"]).to_owned()))
        };
        let mut rare = Vec::from_iter((0..REQUESTS).step_by(7).map(|request| format!("/{request}")));
        assert_eq!(paths(admin.list("/v1/audit?host=rare.test&order=oldest&limit=2").await), rare);
        rare.reverse();
        assert_eq!(paths(admin.list("/v1/audit?host=rare.test&limit=3").await), rare);
        let totals = admin.get("/v1/audit/totals?by=actor").await.ok();
        assert_eq!(totals["items"][0]["requests"], REQUESTS);

        lockkeeper(launch, &format!("audit export -o trail.jsonl --org org-{number}")).await.ok();
        let export = world.read("trail.jsonl");
        std::fs::write(launch.path("earlier.json"), earlier).unwrap();
        lockkeeper(launch, "audit verify trail.jsonl --extends earlier.json").await.ok();
        assert_eq!(export.matches(r#""kind":"request""#).count(), REQUESTS);
    }
}

async fn trails_that_go_quiet_between_two_checkpoints_are_pruned_whole(engine: Engine) {
    let world = World::on_with(engine, |launch| launch.settings["audit"] = json!({"retention": "4s"})).await;
    let create = async |number: usize| {
        world.operator().post("/v1/orgs", json!({"name": format!("org-{number}")})).await.ok()
    };
    join_all((0..24).map(create)).await;

    eventually("the pruning", async || {
        let backup = lockkeeper(&world.server.launch, "backup -").await.ok();
        let (_, chains) = tables(&backup).into_iter().find(|(name, _)| name == "chains").unwrap();
        // A trail is left with one record, which says that it has been pruned.
        let is_pruned =
            |chain: &Value| chain[1].as_i64() > Some(3) && (1..400).contains(&chain[2].as_i64().unwrap());
        (chains.iter().filter(|chain| is_pruned(chain)).count() >= 24).then_some(())
    })
    .await;
}

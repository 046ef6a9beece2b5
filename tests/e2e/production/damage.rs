//! A row that cannot be read stops its owner, and nobody else.

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::*;

on_both_engines!(
    an_unreadable_row_stops_no_other_organisation_and_no_restart,
    the_owner_of_an_unreadable_row_fails_closed_until_it_is_set_again,
    an_authority_that_has_failed_to_open_is_tried_again,
    a_replica_that_cannot_follow_the_log_lets_another_lead,
);

async fn execute(world: &World, sql: &str) {
    let sql = sqlx::raw_sql(AssertSqlSafe(sql));
    let rows = match world.server.launch.settings["database_url"].as_str() {
        Some(url) => {
            sql.execute(&mut PgConnection::connect(url).await.unwrap()).await.unwrap().rows_affected()
        }
        None => sql
            .execute(&mut crate::operations::sqlite(world, "lockkeeper.db").await)
            .await
            .unwrap()
            .rows_affected(),
    };
    assert!(rows > 0);
}

fn assert_names(server: &Server, table: &str, org: &str) {
    let said = server.output();
    let is_about_it =
        |line: &&str| line.contains("cannot be read") && line.contains(&format!("table=\"{table}\""));
    let line = said.lines().find(is_about_it).unwrap_or_else(|| panic!("nothing is said of {table}"));
    assert!(line.contains(org) && line.contains("row=") && !line.contains("row=\"\""), "{line}");
}

async fn an_unreadable_row_stops_no_other_organisation_and_no_restart(engine: Engine) {
    let mut furnished = Furnished::on(engine).await;
    let echo = Origin::echo().await;
    let world = &mut furnished.gateway.office.world;
    let host = echo.at("a.test");
    let other = world.other_org().await;
    let neighbour = other.sandbox().await;
    let damage = [
        ("secrets", "binding = 'damaged'"),
        ("connectors", "spec = 'damaged'"),
        ("webhooks", "format = 99"),
        ("lists", "rules = 'damaged'"),
        ("connections", "account = 'damaged'"),
        ("addresses", "ip = 'damaged'"),
        ("calls", "progress = 'damaged', due_at = 1"),
        ("sessions", "spec = 'damaged'"),
    ];
    for (table, change) in damage {
        execute(world, &format!("UPDATE {table} SET {change} WHERE org = '{}'", world.id)).await;
    }
    execute(world, &format!("UPDATE orgs SET standing = 'damaged' WHERE id = '{}'", world.id)).await;
    world.operator().patch("/v1/orgs/acme", json!({"quotas": {"sessions": 9}})).await.ok();
    execute(world, &format!("UPDATE orgs SET standing = 'damaged' WHERE id = '{}'", world.id)).await;

    for has_restarted in [false, true] {
        let other = other.at(&world.server);
        let neighbour = neighbour.through(&world.server);
        other.allow(json!([host])).await;
        let mut tunnel = neighbour.tunnel(&host).await;
        tunnel.assert_echoes().await;
        other.allow(json!(["b.test"])).await;
        assert_closes(tunnel.read_to_end()).await;
        assert_eq!(world.operator().list("/v1/orgs?").await.len(), 3);
        if !has_restarted {
            world.stop().await;
            world.start_again().await;
        }
    }
    // A replica reads a session only once it is used or due.
    execute(world, &format!("UPDATE sessions SET due_at = 1 WHERE org = '{}'", world.id)).await;
    for named in ["table=\"calls\"", "table=\"sessions\""] {
        eventually("the janitor", async || world.server.output().contains(named).then_some(())).await;
    }
    for table in damage.map(|(table, _)| table).into_iter().chain(["orgs"]) {
        assert_names(&world.server, table, &world.id);
    }
}

async fn the_owner_of_an_unreadable_row_fails_closed_until_it_is_set_again(engine: Engine) {
    let origin = Origin::start().await;
    let world = World::on(engine).await;
    let host = origin.at("a.test");
    world.open_with(json!({})).await;
    let granted = world.sandbox_with_secret(&origin).await;
    let plain = world.sandbox().await;
    let lost = world.sandbox().await;
    let outcome = async |sandbox: &Sandbox| sandbox.get(Way::Plain, &host, "/").await.outcome();

    execute(&world, "UPDATE secrets SET binding = 'damaged'").await;
    execute(&world, &format!("UPDATE sessions SET spec = 'damaged' WHERE id = '{}'", lost.id())).await;
    world.open_with(json!({"calls": 5})).await;
    world.service.delete(&session_path(&lost)).await.ok();

    assert_eq!(
        [outcome(&granted).await, outcome(&lost).await],
        ["503 credential_unavailable", "403 session_inactive"]
    );
    assert_eq!(origin.connections(), 0);
    assert_eq!(outcome(&plain).await, "200");
    assert!(world.admin.get("/v1/secrets").await.text().contains("the stored row api of secrets"));
    assert_eq!(world.admin.list("/v1/sessions?").await.len(), 3);

    world.put_secret("api", json!({"hosts": [host]})).await;
    granted.get(Way::Intercepted, &host, "/").await.assert_ok();
}

async fn an_authority_that_has_failed_to_open_is_tried_again(engine: Engine) {
    let origin = Origin::start().await;
    let mut world = World::on(engine).await;
    let host = origin.at("a.test");
    world.open_with(json!({})).await;
    world.stop().await;
    let sound = "CREATE TABLE sound AS SELECT id, sealed FROM authorities";
    execute(&world, &format!("{sound}; UPDATE authorities SET sealed = substr(sealed, 1, 40)")).await;
    world.start_again().await;
    let sandbox = world.sandbox_with_secret(&origin).await;
    assert_eq!(sandbox.get(Way::Intercepted, &host, "/").await.status, 0);

    execute(&world, "UPDATE authorities SET sealed = (SELECT sealed FROM sound WHERE id = authorities.id)")
        .await;
    world.open_with(json!({"calls": 5})).await;

    sandbox.get(Way::Intercepted, &host, "/").await.assert_ok();
}

async fn a_replica_that_cannot_follow_the_log_lets_another_lead(engine: Engine) {
    let world = World::on(engine).await;
    let second = world.replica_with(json!({})).await;
    let org = world.at(&second);
    org.set_policy(json!({"egress": {"mode": "open"}, "sessions": {"max_age": "2s"}})).await;
    settle().await;
    // Only the older replica has yet to read the organisation when one of its tables goes missing.
    crate::operations::freeze(&world, &world.server).await;
    org.put_secret("api", json!({"hosts": ["a.test"]})).await;
    let sandbox = org.sandbox().await;
    execute(&world, "ALTER TABLE webhooks RENAME TO hidden; UPDATE installation SET only_row = 1").await;
    world.server.set_frozen(false);

    let filter = format!("kind=session_ended&session={}", sandbox.id());
    eventually("the younger replica to end the session", async || org.records(&filter).await.pop()).await;
    assert!(world.server.output().contains("cannot read the change log"));
}

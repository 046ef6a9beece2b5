//! `run --session`: a command in a session of a running server.

use super::*;

/// The flags that join `sandbox`'s session.
pub fn joining(caller: &Caller, sandbox: &Sandbox) -> [&'static str; 2] {
    fs::write(caller.path("session.json"), sandbox.session.to_string()).unwrap();
    ["--session", "session.json"]
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn a_joined_command_has_the_sessions_policy_and_grants_and_not_its_tokens() {
    in_namespace!();
    let origin = Origin::start().await;
    let world =
        World::with(|launch| launch.settings["sandbox"] = json!({"stub_range": "10.77.0.0/16"})).await;
    world.allow(json!([origin.at("a.test")])).await;
    world.put_secret("api", json!({"hosts": [origin.at("a.test")], "env": "API_KEY"})).await;
    let sandbox = world.sandbox_with(json!({"grants": ["secret:api"]})).await;
    let caller = Caller::of(&world.server.launch);
    let flags = joining(&caller, &sandbox);
    let host = origin.at("a.test");
    let script = format!(
        "env; cat session.json; for way in : '{NO_PROXY}'; do $way; curl -s https://{host} https://b.test; done; exit 5"
    );

    let ran = caller.run(&flags, &script).await;

    assert!(
        ran.code == 5 && ran.out.ends_with("okok") && ran.out.contains("API_KEY=lockkeeper-placeholder-api"),
        "{}{}",
        ran.out,
        ran.err
    );
    assert!(
        ["sandbox_token", "worker_token"]
            .iter()
            .all(|token| !ran.out.contains(text(&sandbox.session[token])))
    );
    let bearer = format!("Bearer {SECRET}");
    assert_eq!(
        origin.take().iter().map(|seen| seen.header("authorization")).collect::<Vec<_>>(),
        [Some(bearer.as_str()); 2]
    );
    assert!(
        ran.err.contains("b.test:443") && ran.err.contains("lockkeeper policy allow b.test\n"),
        "{}",
        ran.err
    );
    assert_eq!(world.records(&format!("session={}&host=b.test", sandbox.id())).await.len(), 2);
    assert_eq!(caller.run(&flags, "true").await.err, "");

    world.service.post(&format!("{}/rest", session_path(&sandbox)), json!({})).await.ok();
    assert_says(
        &caller.run(&flags, "true").await.err,
        &[&format!("lockkeeper session resume {}", sandbox.id())],
    );

    world.service.delete(&session_path(&sandbox)).await.ok();
    let ran = caller.run(&flags, "touch ran").await;
    assert!(
        ran.code == 125 && ran.err.contains("cannot join") && !caller.path("ran").exists(),
        "{}",
        ran.err
    );
}

//! Names are the one thing that leaves, so those that do not exist are counted.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use futures_util::future::join_all;

use super::*;

on_both_engines!(the_count_of_missing_names_outlasts_a_restart);

#[tokio::test]
async fn after_100_names_that_do_not_exist_no_more_leave_and_an_alert_is_raised() {
    let index = Index::new(json!({})).await;
    let sandbox = index.world.sandbox().await;
    let http = sandbox.open(Way::InterceptedHttp2, &index.host()).await;
    let ask = async |path: String| http.beside().get(&path).await.outcome();
    for outcome in join_all((0..150).map(|number| ask(format!("/simple/demo{number}/")))).await {
        assert_eq!(outcome, "200");
    }
    index.origin.take();

    let path = |number: usize| {
        [format!("/simple/a{number}/"), format!("/npm/a{number}"), format!("/f/b{number}-1.0.tar.gz")]
            [number % 3]
            .clone()
    };
    let outcomes = join_all((0..160).map(|number| ask(path(number)))).await;

    assert_eq!(
        outcomes.iter().filter(|outcome| *outcome == "403 missing_packages").count(),
        60,
        "{outcomes:?}"
    );
    assert_eq!(ask("/simple/demo/".into()).await, "403 missing_packages");
    assert_eq!(index.origin.take().len(), 100);
    assert_eq!(ask("/simple/demo7/".into()).await, "200");
    let alerts = eventually("the alert", async || {
        index
            .world
            .admin
            .list("/v1/alerts?")
            .await
            .into_iter()
            .find(|alert| alert["kind"] == "missing_packages")
    });
    assert_eq!(alerts.await["evidence"]["sessions"], json!([sandbox.id()]));
    index.get(&index.world.sandbox().await, "/simple/demo/").await.assert_served();
}

#[tokio::test]
async fn a_name_counts_though_the_sandbox_hangs_up_and_is_forgiven_once_it_is_found() {
    let is_up = Arc::new(AtomicBool::new(false));
    let arrived = Arc::new(AtomicUsize::new(0));
    let state = (is_up.clone(), arrived.clone());
    let origin = Origin::handling(move |request| {
        let (is_up, arrived) = state.clone();
        async move {
            arrived.fetch_add(1, SeqCst);
            if !is_up.load(SeqCst) {
                tokio::time::sleep(PATIENCE).await;
            }
            let name = request.uri().path().split('/').nth(2).unwrap();
            document(
                JSON,
                json!({"files": [{"filename": "", "url": format!("{name}-1.0.tar.gz")}]}).to_string(),
            )
        }
    })
    .await;
    let host = origin.at("index.test");
    let world = World::start().await;
    world.allow(json!([rule("python", &host, &json!({}))])).await;
    let sandbox = world.sandbox().await;
    let mut http = sandbox.open(Way::InterceptedHttp2, &host).await;
    let waiting = join_all((0..120).map(|number| {
        let mut http = http.beside();
        async move { http.get(&format!("/simple/a{number}/")).await }
    }));
    tokio::select! {
        _ = waiting => panic!("the index has not answered"),
        () = eventually("100 names", async || (arrived.load(SeqCst) == 100).then_some(())) => {}
    }
    is_up.store(true, SeqCst);

    assert_eq!(http.get("/simple/new/").await.outcome(), "403 missing_packages");
    assert_eq!(arrived.load(SeqCst), 100);
    let reached = async || world.records("code=missing_packages&decision=allow").await.pop();
    eventually("the record of the last name", reached).await;
    let counted =
        world.records("kind=request").await.into_iter().find(|record| record["address"].is_string()).unwrap();
    http.get(text(&counted["path"])).await.assert_served();
    http.get("/simple/new/").await.assert_served();
}

async fn the_count_of_missing_names_outlasts_a_restart(engine: Engine) {
    let mut index = Index::with(World::on(engine).await, json!({}), listing, any_file).await;
    let sandbox = index.world.sandbox().await;
    let mut http = sandbox.open(Way::Intercepted, &index.host()).await;
    for number in (0..99).chain(0..99) {
        assert_eq!(http.get(&format!("/npm/a{number}")).await.status, 404);
    }
    http.get("/npm/demo").await.assert_served();
    drop(http);
    index.world.server.terminate();
    index.world.server.wait().await;
    index.world.start_again().await;
    let sandbox = sandbox.through(&index.world.server);

    assert_eq!(index.get(&sandbox, "/npm/last").await.status, 404);
    assert_eq!(index.world.records("code=missing_packages").await[0]["package"], "last");
    assert_eq!(index.get(&sandbox, "/npm/more").await.outcome(), "403 missing_packages");
}

#[tokio::test]
async fn a_name_that_another_of_the_sessions_indexes_has_is_not_missing() {
    let index = Index::new(json!({})).await;
    let empty = Origin::answering(|_| status(403, &[])).await;
    let host = empty.at("ours.test");
    index
        .world
        .allow(json!([rule("python", &index.host(), &json!({})), rule("python", &host, &json!({}))]))
        .await;
    let sandbox = index.world.sandbox().await;
    let mut http = sandbox.open(Way::Intercepted, &host).await;
    for number in 0..110 {
        assert_eq!(http.get(&format!("/simple/demo{number}/")).await.outcome(), "403");
    }
    index.file(&sandbox, WHEEL).await.assert_served();
}

#[tokio::test]
async fn a_name_counts_though_the_index_answers_every_name_or_spelling() {
    let careless = |seen: &Seen, files: &str| match seen.target.strip_prefix("/simple/") {
        Some(name) if name.starts_with('a') => document(JSON, r#"{"files": []}"#),
        Some(_) => document("text/html", "<a href=/help/tool-1.0.zip>Sign in</a>"),
        None => {
            let mut folded = seen.clone();
            folded.target.make_ascii_lowercase();
            listing(&folded, files)
        }
    };
    let index = Index::with(World::start().await, json!({}), careless, any_file).await;
    let mut http = index.world.sandbox().await.open(Way::Intercepted, &index.host()).await;
    for number in 0..101 {
        let path =
            [format!("/simple/a{number}/"), format!("/simple/b{number}/"), format!("/npm/deMo{number}")];
        let outcome = if number < 100 { "200" } else { "403 missing_packages" };
        assert_eq!(http.get(&path[number % 3]).await.outcome(), outcome, "{number}");
    }
}

#[tokio::test]
async fn a_rule_allows_and_denies_names_and_a_refused_name_never_leaves() {
    let index = Index::new(json!({})).await;
    let ours = Origin::answering(|seen| listing(seen, "")).await;
    let rules = json!([
        rule(
            "python",
            &index.host(),
            &json!({"allow": ["Demo.*", "demo"], "deny": ["demo_bad"], "min_age": "3d"})
        ),
        rule("python", &index.host(), &json!({"allow": ["demo-*-nightly", "demo-bad"]})),
        rule("npm", &index.host(), &json!({"deny": ["@scope/*", "demo-bad"]})),
        rule("npm", &ours.at("ours.test"), &json!({"allow": ["@scope/*"]})),
    ]);
    index.world.allow(rules).await;
    let sandbox = index.world.sandbox().await;
    for (path, outcome) in [
        ("/simple/other/", "403 package_not_allowed"),
        ("/simple/DEMO__bad/", "403 package_not_allowed"),
        ("/npm/Demo-Bad", "403 package_not_allowed"),
        ("/npm/@scope%2fdemo", "404 package_elsewhere"),
    ] {
        assert_eq!(index.get(&sandbox, path).await.outcome(), outcome, "{path}");
    }
    assert_eq!(
        index.file(&sandbox, "/f/demo_bad-1.0-py3-none-any.whl").await.outcome(),
        "403 package_not_allowed"
    );
    assert_eq!(index.origin.connections() + ours.connections(), 0);

    assert_eq!(index.get(&sandbox, "/simple/demo-x/").await.json()["versions"], json!(["1.0"]));
    assert_eq!(
        index.get(&sandbox, "/simple/demo-x-nightly/").await.json()["versions"],
        json!(["1.0", "2.0"])
    );
    sandbox.get(Way::Intercepted, &ours.at("ours.test"), "/npm/@scope%2fdemo").await.assert_served();
    let line = format!("@scope:registry=https://{}/npm/\n", ours.at("ours.test"));
    assert_eq!(sandbox.session["files"], json!({"npm_config_userconfig": line}));
}

//! `min_age` holds in the index and at the file.

use super::*;

#[tokio::test]
async fn a_young_version_is_hidden_and_its_file_is_refused_with_its_date() {
    let index = Index::new(json!({"min_age": "3d"})).await;
    let sandbox = index.world.sandbox().await;
    for (path, version) in [(YOUNG_WHEEL, "demo 2.0"), (YOUNG_TARBALL, "@scope/demo 2.0.0")] {
        let reply = index.file(&sandbox, path).await;
        assert_eq!(reply.outcome(), "403 package_too_new");
        assert_says(&reply.text(), &[version, &days_ago(1), "3d"]);
    }
    let at_index = sandbox.get(Way::Intercepted, &index.host(), &format!("/npm{YOUNG_TARBALL}")).await;
    assert_eq!(at_index.outcome(), "403 package_too_new");
    assert_eq!(index.files.connections(), 0);

    let project = index.get(&sandbox, "/simple/demo/").await.json();
    assert_eq!((&project["versions"], project["files"].as_array().unwrap().len()), (&json!(["1.0"]), 1));
    let page = sandbox.get(Way::Intercepted, &index.host(), "/simple/demo/").await.text();
    assert!(page.contains("<a href") && page.contains(WHEEL) && !page.contains("2.0"), "{page}");
    let packument = index.get(&sandbox, "/npm/@scope%2fdemo").await;
    assert!(packument.json()["dist-tags"]["latest"] == "1.0.0" && !packument.text().contains("2.0.0"));
    index.file(&sandbox, WHEEL).await.assert_served();

    index.origin.take();
    assert_eq!(index.get(&sandbox, "/npm/@scope%2fdemo/latest").await.json()["version"], "1.0.0");
    for (version, outcome) in [("1.0.0", "200"), ("2.0.0", "403 package_too_new"), ("data", "404")] {
        assert_eq!(index.get(&sandbox, &format!("/npm/@scope/demo/{version}")).await.outcome(), outcome);
    }
    assert_eq!(targets(&index.origin), ["/npm/@scope%2fdemo"; 4]);

    let refused = index.world.records("package=Demo==2.0").await;
    assert_has(
        &refused[0],
        json!({"package": "demo", "version": "2.0", "decision": "deny", "code": "package_too_new"}),
    );
    assert_has(
        &index.world.records("package=demo").await[0],
        json!({"too_new": ["2.0"], "path": "/simple/demo/"}),
    );

    index.world.allow(index.rules(&json!({"min_age": "60d"})).into()).await;
    assert_eq!(index.file(&sandbox, WHEEL).await.outcome(), "403 package_too_new");
    let all_young = index.get(&sandbox, "/simple/demo/").await;
    assert_eq!(all_young.outcome(), "403 package_too_new");
    assert_says(&all_young.text(), &["demo 1.0", &days_ago(30)]);
}

#[tokio::test]
async fn an_index_with_no_dates_fails_closed_and_says_so() {
    let undated = |seen: &Seen, files: &str| match seen.target.starts_with("/simple") {
        true => document("text/html", format!("<a href='{files}{WHEEL}'>demo</a>")),
        false => document(
            "application/json",
            json!({"versions": {"1.0.0": {"dist": {"tarball": format!("{files}{TARBALL}")}}}}).to_string(),
        ),
    };
    let index = Index::with(World::start().await, json!({"min_age": "1h"}), undated, any_file).await;
    let sandbox = index.world.sandbox().await;
    for reply in [
        index.get(&sandbox, "/simple/demo/").await,
        index.get(&sandbox, "/npm/@scope%2fdemo").await,
        index.file(&sandbox, WHEEL).await,
        index.file(&sandbox, TARBALL).await,
    ] {
        assert_eq!(reply.outcome(), "403 package_undated");
        assert_says(&reply.text(), &["gives no date", "min_age"]);
    }
    assert_eq!(index.files.connections(), 0);
}

#[tokio::test]
async fn a_restriction_can_raise_the_age_and_cannot_lower_it() {
    let index = Index::new(json!({"min_age": "3d"})).await;
    let narrowed = async |allow: Value| {
        index.world.sandbox_with(json!({"restrict": {"egress": {"allow": allow}}})).await
    };
    let laxer = narrowed(index.rules(&json!({})).into()).await;
    assert_eq!(index.file(&laxer, YOUNG_WHEEL).await.outcome(), "403 package_too_new");
    index.file(&laxer, WHEEL).await.assert_served();
    let stricter = narrowed(index.rules(&json!({"min_age": "60d"})).into()).await;
    assert_eq!(index.file(&stricter, WHEEL).await.outcome(), "403 package_too_new");
    let only_index = narrowed(json!([index.host()])).await;
    index.get(&only_index, "/simple/demo/").await.assert_served();
    assert_eq!(only_index.connect(&index.files_host()).await, "403 host_not_allowed");

    index.world.open_with(json!({})).await;
    assert_eq!(index.file(&stricter, WHEEL).await.outcome(), "403 package_too_new");
    assert_eq!(targets(&index.files), [WHEEL]);
}

#[tokio::test]
async fn the_rule_that_names_a_package_most_closely_gives_its_age_and_otherwise_the_greater_age_holds() {
    let index = Index::new(json!({})).await;
    let aged = |terms: Value| rule("python", &index.host(), &terms);
    let rules = [
        json!({"min_age": "1h"}),
        json!({"min_age": "3d"}),
        json!({"min_age": "60d", "allow": ["demo-*"]}),
        json!({"allow": ["demo-ours"]}),
    ];
    index.world.allow(rules.map(aged).into()).await;
    let sandbox = index.world.sandbox().await;
    assert_eq!(index.get(&sandbox, "/simple/demo/").await.json()["versions"], json!(["1.0"]));
    assert_eq!(index.get(&sandbox, "/simple/demo-x/").await.outcome(), "403 package_too_new");
    assert_eq!(index.get(&sandbox, "/simple/demo-ours/").await.json()["versions"], json!(["1.0", "2.0"]));
}

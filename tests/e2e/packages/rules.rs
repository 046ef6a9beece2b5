//! Writing the rule, and how it stands to the rest of a policy.

use super::*;

#[tokio::test]
async fn a_clumsy_rule_is_read_as_it_was_meant_or_refused_with_its_cause() {
    let world = World::start().await;
    let typed = json!({"packages": " Python", "index": " HTTPS://Index.Example.org:443/simple ", "min_age": "72 hours", "deny": ["B_c", "a"]});
    world.allow(json!([typed])).await;
    let rule = json!({"packages": "python", "index": "https://index.example.org/simple/", "min_age": "3d", "deny": ["a", "b-c"]});
    assert_eq!(world.admin.get("/v1/policy").await.ok()["egress"]["allow"], json!([rule]));
    let env = world.sandbox().await.session["env"].take();
    assert_has(
        &env,
        json!({"PIP_INDEX_URL": rule["index"], "UV_DEFAULT_INDEX": rule["index"], "npm_config_registry": null}),
    );

    for (key, value, cause) in [
        ("packages", json!("pip"), "python, npm"),
        ("index", json!("index.example.org"), "whole URL"),
        ("index", json!(format!("https://me:{}@index.example.org/", "hunter2")), "secret"),
        ("min_age", json!(3), "3d for days"),
        ("min_age", json!("6M"), "months"),
        ("allow", json!([]), "at least one"),
        ("deny", json!(["numpy>=2"]), "no version"),
        ("download_only", json!(true), "download_only"),
    ] {
        let mut wrong = rule.clone();
        wrong[key] = value;
        let reply =
            world.admin.put("/v1/policy", json!({"egress": {"mode": "allowlist", "allow": [wrong]}})).await;
        assert!(
            reply.status == 400 && reply.text().contains(cause) && !reply.text().contains("hunter2"),
            "{}",
            reply.text()
        );
    }
    for policy in [json!({"egress": {"deny": [rule]}}), json!({"mcp": {"egress": {"allow": [rule]}}})] {
        assert_eq!(world.admin.put("/v1/policy", policy).await.status, 400);
    }
    assert_eq!(world.admin.put("/v1/secrets/a", json!({"value": SECRET, "hosts": [rule]})).await.status, 400);

    for (method, url, decision) in [
        ("GET", "https://index.example.org/simple/numpy/", "allow"),
        ("GET", "https://index.example.org/simple/b.c/", "deny"),
        ("POST", "https://index.example.org/simple/numpy/", "deny"),
        ("GET", "https://files.example.org/numpy-2.0.tar.gz", "allow"),
        ("GET", "https://files.example.org/", "deny"),
    ] {
        let judged = world.admin.post("/v1/policy/check", json!({"url": url, "method": method})).await.ok();
        assert_eq!(judged["decision"], decision, "{method} {url}");
        assert_eq!(judged["only_if"].is_string(), url.ends_with(".tar.gz"), "{url}");
    }
}

#[tokio::test]
async fn a_host_of_files_raises_a_question_only_for_what_is_no_file() {
    let index = Index::new(json!({})).await;
    let egress =
        json!({"mode": "allowlist", "allow": index.rules(&json!({})), "unlisted": "ask", "wait": "0s"});
    index.world.set_policy(json!({"egress": egress})).await;
    let sandbox = index.world.sandbox_with(json!({"actor": {"kind": "person", "id": "ana"}})).await;
    sandbox.get(Way::Plain, &index.files_host(), WHEEL).await.assert_served();
    assert!(index.world.records("kind=approval_asked").await.is_empty());
    for way in [Way::Plain, Way::Intercepted] {
        assert_eq!(sandbox.get(way, "other.test:443", "/").await.outcome(), "403 approval_pending");
    }
    let archive = sandbox.get(Way::Intercepted, "another.test:443", "/tool-1.0.tar.gz").await;
    assert_eq!(archive.outcome(), "403 approval_pending");
    assert_eq!(sandbox.connect("database.test:5432").await, "403 approval_pending");
    assert!(
        index.world.dns.lookups().iter().all(|name| !name.contains("other") && !name.contains("database"))
    );
}

#[tokio::test]
async fn a_download_is_cut_when_its_rule_goes_and_a_forwarded_request_when_only_that_rule_is_left() {
    let endless = endless_origin().await;
    let url = format!("https://{}", endless.at("files.test"));
    let origin = Origin::answering(move |seen| listing(seen, &url)).await;
    let python = rule("python", &origin.at("index.test"), &json!({}));
    let world = World::start().await;
    for (before, after) in [
        (json!([python]), json!([])),
        (json!([python, {"host": endless.at("files.test"), "inspect": true}]), json!([python])),
    ] {
        world.allow(before).await;
        let mut http = world.sandbox().await.open(Way::Intercepted, &endless.at("files.test")).await;
        let response = http.send(get_with(WHEEL, &[])).await.unwrap();
        assert_eq!(response.status(), 200);
        world.allow(after).await;
        assert!(Reply::read(response).await.is_cut);
    }
}

#[tokio::test]
async fn a_tunnel_that_has_reached_its_origin_is_cut_when_only_a_packages_rule_is_left() {
    let index = Index::new(json!({})).await;
    let mut rules = index.rules(&json!({}));
    rules.push(json!({"host": index.files_host(), "inspect": false}));
    index.world.allow(rules.into()).await;
    let mut tunnel = index.world.sandbox().await.tunnel(&index.files_host()).await;
    eventually("the origin's side", async || (index.files.connections() == 1).then_some(())).await;

    index.world.allow(index.rules(&json!({})).into()).await;

    let record =
        eventually("its end", async || index.world.records("code=host_not_allowed").await.pop()).await;
    assert_has(&record, json!({"kind": "tunnel", "host": "files.test"}));
    tunnel.read_to_end().await;
}

#[tokio::test]
async fn a_secret_that_is_bound_to_an_index_goes_on_no_other_request_to_its_host() {
    let index = Index::new(json!({})).await;
    let mut rules = index.rules(&json!({}));
    index.world.put_secret("key", json!({"hosts": [rules[0]]})).await;
    rules.push(json!({"host": index.host(), "paths": ["/api/**"]}));
    index.world.allow(rules.into()).await;
    let sandbox = index.world.sandbox_with(json!({"grants": ["secret:key"]})).await;
    for (path, is_sent) in [("/simple/demo/", true), ("/npm/demo", false), ("/api/demo-1.0", false)] {
        index.get(&sandbox, path).await.assert_served();
        assert_eq!(index.origin.only().header("authorization").is_some(), is_sent, "{path}");
    }
}

//! `apply`, `export` and the schemas of their files.

use std::fs;

use crate::{
    broker::mcp::gateway::*,
    cli::{Ran, command, lockkeeper, run},
    evidence::with_webhooks,
    production::furnished::Furnished,
};

on_both_engines!(
    files_take_effect_at_once_and_applying_them_again_changes_and_records_nothing,
    an_export_holds_no_secret_and_applies_with_no_change,
    a_mistake_anywhere_names_its_file_and_line_and_nothing_is_applied
);

fn write(world: &World, name: &str, text: impl AsRef<[u8]>) {
    let path = world.server.launch.path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

async fn apply_with(world: &World, line: &str, key: &str) -> Ran {
    let mut command = command(&world.server.launch, &format!("apply {line}"));
    command.env("LOCKKEEPER_KEY", &world.admin.key).env("API_KEY", key);
    run(command, "").await
}

async fn apply(world: &World, line: &str) -> Ran {
    apply_with(world, line, SECRET).await
}

async fn exported(world: &World) -> Value {
    world.admin.get("/v1/configuration").await.ok()
}

/// The kinds of the records that changes to the configuration have left, in no order.
async fn recorded(world: &World) -> Vec<String> {
    let mut kinds = column(&world.records("limit=1000").await.into(), "kind");
    kinds.retain(|kind| {
        ["_set", "_deleted", "_changed", "_reviewed", "_forgotten"].iter().any(|end| kind.ends_with(end))
    });
    kinds.sort();
    kinds
}

fn mistakes(schema: &str, document: &Value) -> Vec<String> {
    let schema = fs::read(project_file(&format!("schemas/{schema}.json"))).unwrap();
    let validator = jsonschema::validator_for(&serde_json::from_slice(&schema).unwrap()).unwrap();
    validator.iter_errors(document).map(|error| format!("{}: {error}", error.instance_path())).collect()
}

async fn files_take_effect_at_once_and_applying_them_again_changes_and_records_nothing(engine: Engine) {
    let url = engine.new_database().await;
    let world = World::with(|launch| {
        launch.settings["database_url"] = url;
        with_webhooks(launch);
    })
    .await;
    let origin = Origin::answering(|_| http::Response::new(full("ok"))).await;
    let host = origin.at("a.test");
    write(
        &world,
        "org/policy.yaml",
        "policy:\r\n  egress: {mode: allowlist, allow_lists: [hosts], deny_lists: [ads]}\r\n",
    );
    write(&world, "org/.hidden/broken.yaml", "{");
    write(&world, "org/empty.yml", "# Nothing yet.\n");
    write(&world, "org/lists/ads.txt", "0.0.0.0 ads.test\n0.0.0.0 more-ads.test\n");
    write(&world, "org/lists/all.YAML", format!("lists:\n  hosts: ['{host}']\n  ads: {{file: ads.txt}}"));
    let secret = format!("secrets:\n  api: {{hosts: ['{host}'], value: {{env: API_KEY}}}}\n");
    write(
        &world,
        "org/keys.yaml",
        format!("{secret}webhooks:\n  chat: {{url: 'https://hooks.test/hook', events: []}}"),
    );
    let before = recorded(&world).await.len();
    let sent = async || {
        let sandbox = world.sandbox_with(json!({"grants": ["secret:api"]})).await;
        sandbox.get(Way::Intercepted, &host, "/").await;
        origin.take()[0].header("authorization").unwrap().to_owned()
    };

    let ran = apply(&world, "org org/policy.yaml").await;
    assert_says(&ran.err, &["webhooks.chat", "--show-secrets"]);
    let said = ran.ok();
    assert_says(
        &said,
        &["add lists.ads", "+ egress.mode: allowlist", "+ value: (not shown)", "Applied. Changes: 5."],
    );
    assert!(!said.contains(SECRET) && !said.contains("whsec_"), "{said}");
    assert_eq!(sent().await, format!("Bearer {SECRET}"));
    assert_has(&world.admin.get("/v1/lists/ads").await.ok(), json!({"deny_only": true, "size": 2}));
    let first = recorded(&world).await;
    assert_eq!(first.len(), before + 5);

    assert_says(&apply(&world, "org --prune").await.ok(), &["No changes"]);
    assert_eq!(recorded(&world).await, first);

    let rotated = apply_with(&world, "org --json", "another-key-0123456789").await.json();
    assert_eq!(column(&rotated["changes"], "item"), ["secrets.api"]);
    assert_eq!(sent().await, "Bearer another-key-0123456789");

    write(&world, "org/keys.yaml", &secret);
    write(&world, "org/lists/all.YAML", "lists:\n  hosts: [b.test]\n  ads: {file: ads.txt}");
    let stored = exported(&world).await;
    let replayed = async || {
        Some(apply(&world, "org --dry-run --prune").await.ok())
            .filter(|said| said.contains("host_not_allowed"))
    };
    let said = eventually("the replay", replayed).await;
    assert_says(
        &said,
        &[&format!("- rules: {host}"), "+ rules: b.test", "delete webhooks.chat", "Newly refused", "dry run"],
    );
    assert_eq!(exported(&world).await, stored);
    assert_eq!(sent().await, "Bearer another-key-0123456789");

    assert_says(&apply(&world, "org").await.ok(), &["--prune deletes them): webhooks.chat"]);
    world.admin.get("/v1/webhooks/chat").await.ok();
    write(&world, "policy.yaml", "policy: {}");
    apply(&world, "policy.yaml --prune").await.ok();
    assert_eq!(Vec::from_iter(exported(&world).await.as_object().unwrap().keys()), ["policy"]);
}

async fn an_export_holds_no_secret_and_applies_with_no_change(engine: Engine) {
    let world = Furnished::on(engine).await;
    world
        .admin
        .put("/v1/webhooks/chat", json!({"url": format!("https://hooks.test/T0/{SECRET}")}))
        .await
        .ok();
    let before = recorded(&world).await;

    let text = lockkeeper(&world.server.launch, "export --org acme").await.ok();
    assert!(!text.contains(SECRET) && !text.contains("tenant-of-acme"), "{text}");
    assert_says(&text, &["x-tenant:", "stored: true", "digest:"]);
    assert_eq!(mistakes("apply", &exported(&world).await), [""; 0]);
    write(&world, "all.yaml", &text);
    assert_eq!(
        apply(&world, "all.yaml --prune").await.ok(),
        "No changes: the organisation matches the files.\n"
    );
    assert_eq!(recorded(&world).await, before);

    // A value that is not given again cannot be sent anywhere new.
    let mut all = exported(&world).await;
    for secret in all["secrets"].as_object_mut().unwrap().values_mut() {
        secret["hosts"].as_array_mut().unwrap().push("thief.test".into());
    }
    all["connectors"]["tools"]["url"] = format!("{}/other", world.remote.url()).into();
    let refused = world.admin.post("/v1/configuration?prune=true", all.clone()).await.json();
    let fields = column(&refused["errors"], "field");
    assert_eq!(fields.len(), all["secrets"].as_object().unwrap().len() + 1, "{refused}");
    assert!(fields.contains(&"connectors.tools.headers".into()), "{refused}");
    let elsewhere = world.other_org().await.admin.post("/v1/configuration", exported(&world).await).await;
    assert_says(&elsewhere.text(), &["webhooks.chat.url: none is stored here", "value: none is stored here"]);
    assert_eq!(recorded(&world).await, before);
}

async fn a_mistake_anywhere_names_its_file_and_line_and_nothing_is_applied(engine: Engine) {
    let world = World::on(engine).await;
    write(&world, "org/a.yaml", "lists:\n  good: [a.test]\n");
    let before = exported(&world).await;
    for (text, expected) in [
        ("lists:\n  a.b:\n    - a.test\n    - '*a.test'", "line 4: lists.a.b[1]: "),
        ("lists:\n  good: [b.test]", "line 2: lists.good: org/a.yaml has this too"),
        ("lists:\n  more: {file: absent.txt}", "line 2: lists.more: org/absent.txt"),
        ("\negress: {mode: open}", "line 2: egress: a file holds only policy"),
        ("policy:\n  egress:\n    mode: opne", "line 3: policy.egress.mode: "),
        (
            "policy:\n  egress:\n    allow_lists: [absent]",
            "line 3: policy.egress.allow_lists: there is no list",
        ),
        (
            "secrets:\n  api:\n    hosts: [a.test]\n    value: typed-in-key",
            "line 4: secrets.api.value: a file that is kept in git",
        ),
        ("secrets:\n  api: typed-in-key", "line 2: secrets.api: write its fields"),
        (
            "secrets:\n  api:\n    hosts: [a.test]\n    value: {env: ABSENT}",
            "line 4: secrets.api.value: you have no variable",
        ),
        (
            "secrets:\n  api:\n    host: [a.test]\n    value: {env: API_KEY}",
            "line 3: secrets.api.host: unknown field",
        ),
        ("secrets:\n  a b: {hosts: [a.test], value: {env: API_KEY}}", "line 2: secrets.a b: write 1 to 64"),
        ("webhooks:\n  chat:\n    url: https://localhost/", "line 3: webhooks.chat.url: "),
        ("webhooks:\n  chat:\n    new_secret: true", "line 3: webhooks.chat.new_secret: unknown field"),
        (
            "connectors:\n  wiki:\n    kind: mcp\n    reviews:\n      look: {digest: abc, effect: read}",
            "line 5: connectors.wiki.reviews.look.digest: ",
        ),
        (
            "secrets:\n  api: {hosts: [a.test], value:typed-in-key}",
            "line 2: secrets.api: write a space after the colon",
        ),
        (
            "connectors:\n  wiki: {kind: mcp, plain_headers: 'X-Key: typed-in-key'}",
            "line 2: connectors.wiki.plain_headers: this is text",
        ),
        (
            "---\nlists: {more: [b.test]}\n---\nlists:\n  empty:\n---\n",
            "line 5: lists.empty: write its rules",
        ),
        ("lists: [", "line 1: "),
    ] {
        write(&world, "org/b.yaml", text);
        let ran = apply(&world, "org --prune").await;
        assert_eq!(ran.code, 2, "{text}: {}{}", ran.out, ran.err);
        assert_says(&ran.err, &[&format!("org/b.yaml: {expected}"), "nothing was applied"]);
        assert!(!ran.err.contains("typed-in-key"), "{}", ran.err);
        assert_eq!(exported(&world).await, before);
    }
    write(&world, "empty.yaml", "");
    assert_says(&apply(&world, "empty.yaml --prune").await.err, &["this names nothing"]);
}

#[tokio::test]
async fn a_digest_in_a_file_approves_that_definition_and_no_other_even_before_the_server_has_shown_it() {
    let gateway = Gateway::open(Style::Modern).await;
    let mut all = exported(&gateway).await;
    gateway.admin.delete("/v1/connectors/tools").await.ok();
    // The same document also has to allow the server.
    gateway.set_policy(json!({"mcp": {"egress": {"mode": "off"}}})).await;
    gateway.remote.state().tools[1]["description"] = "Another".into();
    let post = async |query: &str, all: &Value| {
        gateway.admin.post(&format!("/v1/configuration{query}"), all.clone()).await
    };

    post("", &all).await.ok();
    assert_eq!(post("?prune=true", &all).await.ok()["changes"], json!([]));
    assert_has(&gateway.worker.offered("post").await, json!({"effect": "outward"}));
    assert_eq!(gateway.worker.tried("note").await, "failed unknown_tool");
    assert_eq!(post("?prune=true", &all).await.ok()["changes"], json!([]));

    all["connectors"]["tools"]["reviews"].as_object_mut().unwrap().shift_remove("post");
    assert_eq!(post("", &all).await.ok()["unnamed"], json!(["connectors.tools.reviews.post"]));
    assert!(!gateway.worker.offered("post").await.is_null());
    post("?prune=true", &all).await.ok();
    assert_eq!(gateway.worker.tried("post").await, "failed unknown_tool");

    let moved = format!("{}/other", gateway.remote.url());
    all["connectors"]["tools"]["url"] = moved.into();
    assert_says(&post("", &all).await.text(), &["deletes the old one's reviews; only --prune deletes"]);
    assert!(gateway.remote.take("tools/call").is_empty());
}

#[tokio::test]
async fn the_published_schemas_are_current_and_take_the_manuals_files_but_no_misspelling() {
    let dns = Dns::start().await;
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    for kind in ["apply", "settings"] {
        let published = fs::read_to_string(project_file(&format!("schemas/{kind}.json"))).unwrap();
        let printed = lockkeeper(&launch, &format!("schema {kind}")).await.ok();
        assert!(printed == published, "run: lockkeeper schema {kind} > schemas/{kind}.json");
    }
    assert_eq!(mistakes("settings", &launch.settings), [""; 0]);
    for (kind, page) in [("apply", "apply.md"), ("settings", "company.md"), ("settings", "operations.md")] {
        let blocks = crate::manual::fenced(page, "yaml");
        assert!(!blocks.is_empty());
        for block in blocks {
            assert_eq!(mistakes(kind, &serde_saphyr::from_str(&block).unwrap()), [""; 0], "{block}");
        }
    }
    for (kind, wrong) in [
        ("settings", json!({"network": {"parent_proxy": {"url": "http://a.test", "connect_by": "nmae"}}})),
        ("settings", json!({"lisen": {}})),
        ("apply", json!({"policy": {"egress": {"alow": []}}})),
        ("apply", json!({"secrets": {"api": {"hosts": ["a.test"], "value": "typed-in-key"}}})),
    ] {
        assert!(!mistakes(kind, &wrong).is_empty(), "{wrong}");
    }
}

#[tokio::test]
async fn a_server_cannot_move_a_credential_to_a_milder_definition_that_it_has_not_shown_before() {
    let gateway = Gateway::open(Style::Modern).await;
    let mut all = exported(&gateway).await;
    let describe = async |text: Value| {
        let old = std::mem::replace(&mut gateway.remote.state().tools[2]["description"], text);
        gateway.refresh().await.ok();
        old
    };
    let original = describe("Milder".into()).await;
    let milder = gateway.queued("post").await["digest"].take();
    gateway.admin.delete("/v1/connectors/tools").await.ok();
    gateway.remote.state().tools[2]["description"] = original;
    let reviews = &mut all["connectors"]["tools"]["reviews"]["post"];
    *reviews = json!([reviews.take(), {"digest": milder, "effect": "read"}]);
    gateway.admin.post("/v1/configuration", all).await.ok();
    gateway.refresh().await.ok();

    describe("Milder".into()).await;
    assert_has(&gateway.worker.offered("post").await, json!({"effect": "outward"}));
}

#[tokio::test]
async fn the_order_of_regions_counts_and_a_url_from_a_variable_is_never_printed() {
    let world = World::with(with_webhooks).await;
    let aws = |regions| {
        format!(
            "secrets:\n  aws: {{kind: aws, hosts: [acme.s3.amazonaws.com], access_key_id: AKIAEXAMPLE, \
             secret_access_key: {{env: API_KEY}}, services: [s3], regions: {regions}}}"
        )
    };
    for regions in ["[us-east-1, eu-west-1]", "[eu-west-1, us-east-1]"] {
        write(&world, "aws.yaml", aws(regions));
        assert_says(&apply(&world, "aws.yaml").await.ok(), &["Changes: 1."]);
    }
    write(&world, "hook.yaml", "webhooks:\n  chat: {url: {env: API_KEY}}");
    for (topic, flags) in [("first", ""), ("second", " --json")] {
        let said = apply_with(&world, &format!("hook.yaml{flags}"), &format!("https://hooks.test/{topic}"))
            .await
            .ok();
        assert!(said.contains("(not shown)") && !said.contains("hooks.test"), "{said}");
    }
}

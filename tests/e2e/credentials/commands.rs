//! Every kind of secret at the command line, and under `run`.

use super::{token_server::*, *};
use crate::cli::{command, run};

#[tokio::test]
async fn each_kind_is_set_shown_and_tested_from_the_command_line() {
    let scene = Scene::new().await;
    let launch = &scene.server.launch;
    let at = format!("--org acme --api http://{}", scene.server.api);
    let set = async |flags: String, input: &str| {
        run(command(launch, &format!("secret set api --host {} {flags} {at}", scene.host())), input).await
    };
    let url = |path| scene.tokens.url(path);
    let role = "--role-arn arn:aws:iam::111122223333:role/agents";
    for (flags, input, shown, tested) in [
        ("--actor person:ana --private".to_owned(), SECRET.to_owned(), "person:ana", "can be opened"),
        (
            format!(
                "--kind oauth --token-url {} --client-id robot --scopes a,b --param audience=x",
                url("/token")
            ),
            format!("{CLIENT_SECRET}\n"),
            "audience",
            "minted",
        ),
        (
            "--kind google --scope a".into(),
            format!("{:#}\n", key_file()),
            "agent@project.example.org",
            "minted",
        ),
        (
            format!(
                "--kind github_app --api-url {} --app-id 1 --installation-id 42 --repositories app --permissions contents=read",
                url("/api/v3")
            ),
            pkcs1_pem(),
            "contents",
            "minted",
        ),
        (
            format!("--kind aws --access-key-id AKIA1 --services s3 {role} --sts-url {}", url("/sts")),
            SECRET.into(),
            "AKIA1",
            "assumed",
        ),
    ] {
        let said = set(flags, &input).await.ok();
        assert!(said.contains(shown) && !said.contains(&SECRET[12..]) && !said.contains("MII"), "{said}");
        assert_says(&lockkeeper(launch, &format!("secret test api {at}")).await.ok(), &[tested]);
    }

    let shown = async || scene.admin.get("/v1/secrets/api").await.ok();
    assert_has(&shown().await, json!({"actors": ["person:ana"], "private": true}));
    let misplaced = set(format!("--kind oauth --client-secret {CLIENT_SECRET}"), "").await;
    assert!(misplaced.err.contains("standard input") && !misplaced.err.contains(CLIENT_SECRET));

    scene.allow(json!(["b.test"])).await;
    assert_says(
        &lockkeeper(launch, &format!("secret test api {at}")).await.ok(),
        &["the policy does not allow a.test"],
    );
    scene.tokens.state().canned = Some((403, "<Error><Code>SignatureDoesNotMatch</Code></Error>".into()));
    let failed = lockkeeper(launch, &format!("secret test api {at}")).await;
    assert_eq!(failed.code, 1);
    assert_says(&failed.out, &["secret_access_key"]);
    let wrong = set("--kind github_app --app-id 1".into(), SECRET).await;
    assert!(
        wrong.code != 0 && wrong.err.contains("private_key") && !wrong.err.contains(SECRET),
        "{}",
        wrong.err
    );
    set("--any-actor --not-private".into(), &format!("\u{feff}{SECRET}\r\n")).await.ok();
    assert!(shown().await["actors"].is_null() && shown().await["private"] != true);
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn a_command_uses_every_kind_from_a_file_and_can_read_none_of_the_keys() {
    in_namespace!();
    let scene = Scene::on(Engine::Sqlite, |launch| {
        launch.settings["secret_sources"] = json!({"mounted": {"folder": "work/mounted/{org}"}});
    });
    let scene = scene.await;
    let launch = &scene.server.launch;
    let at = |name| scene.api.at(name);
    fs::create_dir_all(launch.path("work/mounted/default")).unwrap();
    fs::write(launch.path("work/mounted/default/key"), SECRET).unwrap();
    fs::write(launch.path("work/app.pem"), pkcs1_pem()).unwrap();
    fs::write(launch.path("work/google.json"), key_file().to_string()).unwrap();
    let secrets = json!({
        "client": with(scene.tokens.oauth_secret(), json!({"hosts": [at("a.test")], "client_secret": {"env": "ROBOT"}})),
        "github": with(scene.tokens.github_secret(), json!({"hosts": [at("b.test")], "private_key": {"file": "app.pem"}})),
        "google": {"kind": "google", "hosts": [at("c.test")], "service_account": {"file": "google.json"}, "scopes": ["a"]},
        "store": {"kind": "aws", "hosts": [at("d.test")], "access_key_id": "AKIA1", "secret_access_key": SECRET, "services": ["s3"], "regions": ["eu-west-1"]},
        "mounted": {"hosts": [at("e.test")], "value_from": "mounted:key", "private": true},
    });
    fs::write(launch.path("work/secrets.yaml"), format!("{secrets:#}")).unwrap();
    fs::write(launch.path("work/policy.yaml"), "after_private_read: {network: off}\n").unwrap();
    let script = format!(
        "for name in a b c d e e a; do curl -sS https://$name.test:{}/ 2>&1; done; \
         env; cat $GOOGLE_APPLICATION_CREDENTIALS secrets.yaml app.pem google.json mounted/*/*; true",
        scene.api.port
    );
    let mut command = command(launch, "run --policy policy.yaml --secret-file secrets.yaml -- sh -c");
    command.arg(script).current_dir(launch.path("work")).env("ROBOT", CLIENT_SECRET);

    let said = run(command, "").await.ok();

    let sent =
        Vec::from_iter(scene.api.take().iter().map(|seen| seen.header("authorization").unwrap().to_owned()));
    assert_eq!(sent[..3], [1, 2, 3].map(bearer));
    assert!(sent[3].contains("Credential=AKIA1/"), "{}", sent[3]);
    assert_eq!(sent[4..], [format!("Bearer {SECRET}"), format!("Bearer {SECRET}")]);
    assert_says(&said, &["403", "GH_TOKEN=lockkeeper-placeholder-github", "authorized_user"]);
    assert!([SECRET, CLIENT_SECRET, TOKEN_MARK, "MII"].iter().all(|key| !said.contains(key)), "{said}");
    assert_eq!(scene.tokens.revoked(), [bearer(2)]);
    let recorded = lockkeeper(
        launch,
        &format!("audit list --json --kind token_minted --org default --api http://{}", scene.server.api),
    )
    .await
    .json();
    assert_eq!(recorded.as_array().unwrap().len(), 3);
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_mistake_in_a_file_of_secrets_names_its_line_and_quotes_no_key() {
    in_namespace!();
    let dns = Dns::start().await;
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    for (text, words) in [
        (
            format!("api:\n  kind: github_app\n  hosts: [a.test]\n  private_key: {SECRET}\n"),
            ["4", "api.private_key"],
        ),
        (format!("api:\n  hosts: [a.test]\n  value: {{env: {SECRET}}}\n"), ["3", "no variable of that name"]),
        ("api:\n  hosts: [a.test]\n  value: {env:KEY}\n".into(), ["3", "a space after the colon"]),
        ("api:\n  hosts: [a.test]\n  value: $KEY\n".into(), ["3", "{env: NAME}"]),
        ("api:\n  hosts: [a.test]\n  value: secrets.yaml\n".into(), ["3", "{file: PATH}"]),
        (format!("api:\n  hosts: [a.test]\n  value: *{SECRET}\n"), ["3", "leading star"]),
        (format!("value: {SECRET}\nhosts: [a.test]\n"), ["secrets.yaml", "each secret's name"]),
    ] {
        fs::write(launch.path("secrets.yaml"), text).unwrap();
        let ran = lockkeeper(&launch, "run --secret-file secrets.yaml -- true").await;
        assert!(ran.code != 0 && !ran.err.contains(SECRET), "{}", ran.err);
        assert_says(&ran.err, &words);
    }
}

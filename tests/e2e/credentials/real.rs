//! Real servers and real SDKs, in a namespace with no route out. No sandbox here holds a key.

use std::{collections::BTreeMap, process::Stdio};

use lockkeeper_testkit::process::Running;

use super::{token_server::*, *};
use crate::{
    cli::run,
    outside::{bare, listening, peer, script},
    served::git_backend,
};

pub(super) const SITE: &str = "https://git.test:3000";
const MINIO_KEY_ID: &str = "AKIAMINIO0EXAMPLE";

/// Lockkeeper's own requests reach every name under `.test`, and so do sandboxes.
pub(super) async fn scene(adjust: impl FnOnce(&mut Launch)) -> Scene {
    let scene = Scene::on(Engine::Sqlite, |launch| {
        let exception = json!({"host": "*.test", "ranges": ["127.0.0.1/32"], "uses": ["egress", "connector"], "plain_http": true});
        launch.settings["network"]["private_hosts"] = json!([exception]);
        fs::create_dir(launch.path("work")).unwrap();
        adjust(launch);
    });
    let scene = scene.await;
    scene.open_with(json!({})).await;
    scene
}

impl Scene {
    /// Starts a server in the test's folder, with a certificate for `name` in `certs`.
    fn serve(&self, name: &str, line: &str, env: &[(&str, &str)]) -> Running {
        let launch = &self.server.launch;
        let (certificate, key) = Pki::trusted().leaf(name);
        fs::create_dir_all(launch.path("certs")).unwrap();
        fs::write(launch.path("certs/public.crt"), certificate.pem()).unwrap();
        fs::write(launch.path("certs/private.key"), key.serialize_pem()).unwrap();
        Running(
            self.outside(&format!("exec {line}"))
                .envs(env.iter().copied())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    pub(super) fn outside(&self, script: &str) -> std::process::Command {
        let folder = self.server.launch.path("");
        let mut shell = bare("sh");
        shell.args(["-ec", script]).env("HOME", &folder).current_dir(folder);
        shell
    }

    /// Runs curl with no proxy, and returns what it prints.
    pub(super) async fn curl(&self, arguments: &str) -> Option<String> {
        let line = format!(
            "curl -fsS --cacert origins.pem --connect-to ::127.0.0.1: -b cookies -c cookies {arguments}"
        );
        Some(run(self.outside(&line), "").await).filter(|ran| ran.code == 0).map(|ran| ran.out)
    }

    async fn until_answered(&self, arguments: &str) {
        eventually_within(PATIENCE * 3, "a server to start", async || self.curl(arguments).await).await;
    }

    /// Runs `script` in a jail that has joined a new session, and returns what it prints.
    pub(super) async fn in_sandbox(&self, session: Value, script: &str) -> String {
        let launch = &self.server.launch;
        fs::write(launch.path("session.json"), self.sandbox_with(session).await.session.to_string()).unwrap();
        fs::copy(peer("sdks.py"), launch.path("work/sdks.py")).unwrap();
        let path = std::env::var("PATH").unwrap();
        let venv = reference("venv");
        let tools = venv.parent().unwrap().parent().unwrap();
        let python = fs::canonicalize(venv.join("bin/python")).unwrap();
        let mut command = launch.command();
        command
            .current_dir(launch.path("work"))
            .env("PATH", format!("{}:{path}", venv.join("bin").display()));
        command.args(["run", "--session", "../session.json", "--env", "NO_GCE_CHECK=true"]);
        for folder in [tools, python.parent().unwrap().parent().unwrap()] {
            command.arg("--mount").arg(folder);
        }
        command.args(["--", "sh", "-ec", script]);
        run(command, "").await.ok()
    }

    /// Starts Gitea at [`SITE`], with the user `ana`.
    pub(super) async fn start_gitea(&self) -> Running {
        let folder = self.server.launch.path("");
        let folder = folder.display();
        let settings = format!(
            "WORK_PATH = {folder}gitea\n[server]\nPROTOCOL = https\nHTTP_ADDR = 127.0.0.1\nROOT_URL = {SITE}/\n\
             CERT_FILE = {folder}certs/public.crt\nKEY_FILE = {folder}certs/private.key\nDISABLE_SSH = true\n\
             [database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n[cron.update_checker]\nENABLED = false\n\
             [oauth2]\nJWT_SIGNING_ALGORITHM = HS256\nACCESS_TOKEN_EXPIRATION_TIME = 10\nINVALIDATE_REFRESH_TOKENS = true\n"
        );
        fs::write(self.server.launch.path("app.ini"), settings).unwrap();
        let gitea = self.serve("git.test", "gitea -c $PWD/app.ini web", &[]);
        self.until_answered(&format!("{SITE}/api/healthz")).await;
        let user =
            "--username ana --password ana-password --email ana@example.org --must-change-password=false";
        run(self.outside(&format!("gitea -c $PWD/app.ini admin user create {user}")), "").await.ok();
        gitea
    }

    /// Calls Gitea's API as Ana, with no proxy. A `body` makes the call a POST.
    pub(super) async fn at_gitea(&self, path: &str, body: Option<Value>) -> Value {
        let body =
            body.map(|body| format!("-H 'Content-Type: application/json' -d '{body}'")).unwrap_or_default();
        self.curl(&format!("-u ana:ana-password {body} '{SITE}/api/v1/{path}'"))
            .await
            .unwrap()
            .parse()
            .unwrap()
    }

    async fn tested(&self) -> String {
        text(&self.admin.post("/v1/secrets/api/test", json!({})).await.ok()["checks"][0]["message"]).into()
    }
}

fn granted() -> Value {
    json!({"grants": ["secret:api"]})
}

#[tokio::test]
#[ignore = "needs namespaces, MinIO and boto3"]
async fn boto3_uploads_in_parts_and_downloads_in_ranges_at_minio_with_a_key_and_with_a_role() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    let env = [
        ("MINIO_ROOT_USER", MINIO_KEY_ID),
        ("MINIO_ROOT_PASSWORD", SECRET),
        ("MINIO_BROWSER", "off"),
        ("MINIO_UPDATE", "off"),
    ];
    let _minio =
        scene.serve("s3.test", "minio server --certs-dir certs --address 127.0.0.1:9000 objects", &env);
    scene.until_answered("https://s3.test:9000/minio/health/cluster").await;
    let key = json!({"kind": "aws", "hosts": ["s3.test:9000"], "access_key_id": MINIO_KEY_ID, "secret_access_key": SECRET, "services": ["s3", "sts"], "regions": ["us-east-1"]});
    let role = with(
        key.clone(),
        json!({"role_arn": "arn:aws:iam::111122223333:role/agents", "sts_url": "https://s3.test:9000/"}),
    );

    // This MinIO checks no signature on an upload with a trailing checksum, so the uploads are made both ways.
    for (secret, bucket, checksums, shown) in [
        (&key, "by-key", "when_supported", "the store accepts the key"),
        (&role, "by-role", "when_required", "the role can be assumed"),
    ] {
        scene.try_set("api", secret.clone()).await.ok();
        assert_eq!(scene.tested().await, shown);
        let script = format!(
            "AWS_REQUEST_CHECKSUM_CALCULATION={checksums} python sdks.py s3 https://s3.test:9000 {bucket}"
        );
        let refusals = "request_not_allowed: True\n".repeat(2);
        assert_eq!(
            scene.in_sandbox(granted(), &script).await,
            format!("parts: 3\nwhole: True\nrange: True\nnames: True\n{refusals}")
        );
    }

    scene.try_set("api", with(key.clone(), json!({"services": ["s3"]}))).await.ok();
    let by_curl =
        "url='https://s3.test:9000/by-key/year=2026/a:(b)@c'; curl -fsS -X PUT -d rows $url; curl -fsS $url";
    assert_eq!(scene.in_sandbox(granted(), by_curl).await, "rows");

    for (field, cause) in
        [("access_key_id", "InvalidAccessKeyId"), ("secret_access_key", "SignatureDoesNotMatch")]
    {
        scene.try_set("api", with(key.clone(), json!({field: "AKIAWRONG000"}))).await.ok();
        assert_says(&scene.tested().await, &[cause, field]);
    }
}

#[tokio::test]
#[ignore = "needs namespaces and boto3"]
async fn botocore_agrees_with_our_signatures_for_services_that_minio_lacks() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    let services = ["bedrock", "dynamodb", "lambda", "sns"];
    scene.try_set("api", json!({"kind": "aws", "access_key_id": "AKIA1", "secret_access_key": SECRET, "services": services})).await.ok();

    scene.in_sandbox(granted(), &format!("python sdks.py calls https://{}", scene.host())).await;

    let arrived = Vec::from_iter(scene.api.take().iter().map(|seen| {
        let headers =
            BTreeMap::from_iter(seen.headers.keys().map(|name| (name.as_str(), seen.header(name.as_str()))));
        json!({"method": seen.method, "target": seen.target, "headers": headers, "body": seen.body})
    }));
    let mut verify = bare(reference("venv/bin/python"));
    verify.arg(peer("sdks.py")).args(["verify", SECRET]);
    assert_eq!(
        run(verify, &json!(arrived).to_string()).await.ok(),
        services.map(|name| format!("{name}: True\n")).concat()
    );
}

#[tokio::test]
#[ignore = "needs namespaces and google-auth"]
async fn google_auth_signs_in_with_the_sessions_file_and_with_a_key_of_its_own() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    scene.allow(json!([scene.host()])).await;
    scene
        .try_set("api", json!({"kind": "google", "service_account": key_file(), "scopes": ["storage"]}))
        .await
        .ok();

    let said = scene
        .in_sandbox(
            granted(),
            &format!("python sdks.py google https://{}/ {}", scene.host(), scene.tokens.url("/token")),
        )
        .await;

    assert_eq!(said, "lockkeeper-placeholder-api ok\n".repeat(2));
    let sent =
        Vec::from_iter(scene.api.take().iter().map(|seen| seen.header("authorization").unwrap().to_owned()));
    assert_eq!((sent, scene.tokens.take().len()), (vec![bearer(1); 2], 1));
}

#[tokio::test]
#[ignore = "needs namespaces, curl and oidc-provider"]
async fn oidc_provider_mints_a_token_that_it_then_vouches_for() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    let mut node = script("machine-issuer.mjs");
    node.env("SECRET", CLIENT_SECRET).stderr(Stdio::null());
    let (_issuer, port) = listening(node).await;
    let url = format!("http://issuer.test:{port}/token");
    let secret = json!({"kind": "oauth", "token_url": url, "client_id": "robot", "client_secret": CLIENT_SECRET, "scopes": ["read"]});
    let sandbox = scene.granted(secret.clone()).await;

    let token = scene.authorization(&sandbox).await.replace("Bearer ", "");

    let ask = format!(
        "-d client_id=robot --data-urlencode 'client_secret={CLIENT_SECRET}' -d token={token} {url}/introspection"
    );
    assert_has(&scene.curl(&ask).await.unwrap().parse().unwrap(), json!({"active": true, "scope": "read"}));
    scene.try_set("api", with(secret, json!({"client_secret": "wrong"}))).await.ok();
    assert_says(&scene.tested().await, &["invalid_client"]);
}

#[tokio::test]
#[ignore = "needs namespaces, git and gh"]
async fn git_and_gh_work_with_a_github_apps_token() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    let root = scene.server.launch.path("repositories");
    run(scene.outside("git init -q --bare -b main repositories/acme/app.git"), "").await.ok();
    let forge = Origin::answering(move |seen| match seen.header("authorization") {
        Some(given) if given == basic("x-access-token", &token(1)) => git_backend(&root, seen),
        Some(given)
            if given == bearer(1) && seen.target.starts_with("/api/v3/repos/acme/app/actions/workflows") =>
        {
            http::Response::new(full(
                json!({"workflows": [{"id": 1, "name": "Checks", "state": "active"}]}).to_string(),
            ))
        }
        Some(given) if given == bearer(1) && seen.target == "/api/graphql" => {
            let issues =
                json!({"totalCount": 1, "nodes": [{"number": 1, "title": "A bug", "state": "OPEN"}]});
            let data = json!({"repository": {"hasIssuesEnabled": true, "issues": issues}});
            http::Response::new(full(json!({"data": data}).to_string()))
        }
        _ => http::Response::builder().status(401).body(full("")).unwrap(),
    });
    let forge = forge.await;
    let host = forge.at("forge.test");
    scene.try_set("api", with(scene.tokens.github_secret(), json!({"hosts": [host]}))).await.ok();

    let script = format!(
        "cd /tmp; git clone -q https://{host}/acme/app.git; cd app
         git -c user.name=Agent -c user.email=agent@example.org commit -q --allow-empty -m Pushed
         git push -q origin HEAD:main; GH_HOST={host} gh workflow list -R acme/app"
    );
    let rule =
        json!({"host": host, "download_only": true, "push": ["refs/heads/main"], "graphql": "/api/graphql"});
    scene.allow(json!([rule])).await;
    let script = format!(
        "{script}; export GH_HOST={host}; gh issue list -R acme/app
         gh api graphql -f query='mutation{{deleteRef{{id}}}}' 2>&1 || true"
    );
    assert_says(&scene.in_sandbox(granted(), &script).await, &["Checks", "A bug", "403"]);

    assert_eq!(
        run(scene.outside("git -C repositories/acme/app.git log --format=%s"), "").await.ok(),
        "Pushed\n"
    );
}

#[tokio::test]
#[ignore = "needs namespaces, curl, git and Gitea"]
async fn a_person_connects_to_gitea_and_their_sandbox_clones_a_private_repository_but_cannot_push() {
    in_namespace!();
    let scene = scene(|_| {}).await;
    let _gitea = scene.start_gitea().await;
    let create = async |path: &str, body: Value| scene.at_gitea(path, Some(body)).await;
    create("user/repos", json!({"name": "notes", "private": true, "auto_init": true})).await;
    let callback = format!("http://{}/oauth/callback", scene.server.api);
    let app = create(
        "user/applications/oauth2",
        json!({"name": "Lockkeeper", "confidential_client": true, "redirect_uris": [callback]}),
    )
    .await;
    let connector = json!({
        "kind": "oauth", "authorize_url": format!("{SITE}/login/oauth/authorize"), "token_url": format!("{SITE}/login/oauth/access_token"),
        "client_id": app["client_id"], "client_secret": app["client_secret"], "scopes": ["write:repository", "read:user"], "hosts": ["git.test:3000"],
    });
    for (secret, passes) in [(json!("a-wrong-secret"), false), (app["client_secret"].clone(), true)] {
        scene
            .admin
            .put("/v1/connectors/gitea", with(connector.clone(), json!({"client_secret": secret})))
            .await
            .ok();
        let tested = scene.admin.post("/v1/connectors/gitea/test", json!({})).await.ok();
        assert_eq!(tested["ok"], passes, "{tested}");
    }

    let ana = person(&scene, "ana").await;
    let begun = ana.post("/v1/connections", json!({"connector": "gitea"})).await.ok();
    scene.curl(&format!("-d user_name=ana -d password=ana-password {SITE}/user/login")).await.unwrap();
    let page = scene.curl(&format!("'{}'", text(&begun["authorize_url"]))).await.unwrap();
    let field = |name| format!("--data-urlencode '{name}={}' ", tab::hidden(&page, name).unwrap());
    let fields = ["_csrf", "client_id", "state", "scope", "redirect_uri"].map(field).concat();
    let returned = scene
        .curl(&format!(
            "{fields} -d granted=true -o /dev/null -w '%{{redirect_url}}' {SITE}/login/oauth/grant"
        ))
        .await;
    ana.post("/v1/connections/complete", json!({"callback_url": returned})).await.ok();

    // The first token has expired by the second request.
    let script = format!(
        "cd /tmp; git clone -q {SITE}/ana/notes.git; cd notes; ls; sleep 11; curl -fsS {SITE}/api/v1/user
         git -c user.name=Ana -c user.email=ana@example.org commit -q --allow-empty -m Mine; git push 2>&1 || true"
    );
    let said = scene
        .in_sandbox(json!({"actor": {"kind": "person", "id": "ana"}, "grants": ["connector:gitea"]}), &script)
        .await;
    assert_says(&said, &["README.md", r#""login":"ana""#, "403"]);
    assert!(!scene.records("kind=token_minted").await.is_empty());
}

#[tokio::test]
#[ignore = "needs namespaces, curl and Vault"]
async fn a_value_follows_vault_through_a_rotation_a_deletion_and_a_seal() {
    in_namespace!();
    let scene = scene(|launch| {
        fs::write(launch.path("vault.token"), "root-token\n").unwrap();
        let vault = json!({"url": "http://127.0.0.1:8200", "mount": "secret", "path": "lockkeeper/{org}", "token_file": "vault.token"});
        launch.settings["secret_sources"] = json!({"vault": vault});
    });
    let scene = scene.await;
    let _vault =
        scene.serve("vault.test", "vault server -dev -dev-root-token-id=root-token -dev-no-store-token", &[]);
    let call = |rest: &str, path: &str| {
        format!("-H 'X-Vault-Token: root-token' {rest} http://127.0.0.1:8200/v1/{path}")
    };
    let write = |value: &str| {
        call(&format!("-d '{}'", json!({"data": {"key": value}})), "secret/data/lockkeeper/acme/api")
    };
    scene.until_answered(&write(SECRET)).await;
    let sandbox = scene.granted(json!({"value_from": "vault:api"})).await;
    assert_eq!(scene.authorization(&sandbox).await, format!("Bearer {SECRET}"));

    scene.curl(&call("-X DELETE", "secret/data/lockkeeper/acme/api")).await.unwrap();
    scene.until_refused(&sandbox, "Vault has no vault:api").await;
    scene.curl(&write("the-second-value")).await.unwrap();
    scene.until_sent(&sandbox, "the-second-value").await;
    scene.curl(&call("-X PUT", "sys/seal")).await.unwrap();

    eventually("a failed read", async || scene.server.output().contains("Vault is sealed").then_some(()))
        .await;
    assert_eq!(scene.authorization(&sandbox).await, "Bearer the-second-value");
    assert_says(&scene.tested().await, &["sealed"]);
}

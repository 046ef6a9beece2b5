//! An installation with a row in every table, and a sealed value of every kind.

use std::ops::Deref;

use super::*;
use crate::credentials::{token_server::TokenServer, with_token_servers};

/// The secret's port is stored, so it must be the same for a later origin. The address need not.
const PORT: u16 = 28_443;
const COOKIE: &str = "visit=1";
const ATTACHMENT: usize = 3000;
const PICTURED: [&str; 13] = [
    "policy",
    "policy/versions",
    "policy/versions/1",
    "lists/mirrors",
    "secrets",
    "connectors",
    "connectors/work/connections",
    "connectors/tools/tools",
    "agents/nightly/connections/work",
    "webhooks",
    "alerts",
    "addresses",
    "audit?order=oldest&limit=20",
];

pub struct Furnished {
    pub gateway: Gateway,
    pub origin: Origin,
    /// The keys, tokens and ids that its users hold.
    pub kept: Value,
    _hooks: Origin,
}

impl Deref for Furnished {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
    }
}

pub fn settings(launch: &mut Launch) {
    with_webhooks(launch);
    with_token_servers(launch);
    launch.settings["network"]["private_hosts"][0]["ranges"] = json!(["127.0.0.0/9"]);
    launch.settings["public_url"] = "https://lockkeeper.example.org".into();
    launch.settings["audit"] = json!({"retention": "3650d"});
}

/// At `fixed.test`.
pub async fn fixed_origin(dns: &Dns) -> Origin {
    let ip = format!("127.{}.{}.{}", fastrand::u8(1..128), fastrand::u8(..), fastrand::u8(1..255));
    dns.answer("fixed.test", Answer::of(&[&ip]));
    Origin::answering_at(&format!("{ip}:{PORT}"), |_| {
        http::Response::builder().header("set-cookie", COOKIE).body(full("ok")).unwrap()
    })
    .await
}

impl Furnished {
    pub async fn on(engine: Engine) -> Self {
        let url = engine.new_database().await;
        let office = Office::with(Kind::Microsoft, |launch| {
            launch.settings["database_url"] = url;
            settings(launch);
        });
        let gateway = Gateway { office: office.await, remote: McpServer::start(Style::Modern).await };
        let origin = fixed_origin(&gateway.dns).await;
        let hooks = Origin::scripted(async |_| {}).await;
        let Org { admin, service, .. } = &*gateway.world;
        let worker = &gateway.worker;
        admin.put("/v1/lists/mirrors", json!({"rules": [origin.at("fixed.test"), "inside.test"]})).await.ok();
        gateway.allow(json!(["b\u{fc}cher.example.org"])).await;
        let policy = json!({"egress": {"mode": "allowlist", "allow_lists": ["mirrors"]}, "sessions": {"max_age": "3650d"},
                            "calls": {"approve_within": "3650d", "retention": "3650d"}});
        gateway.set_policy(policy).await;
        gateway
            .put_webhook("pager", &hooks, json!({"events": ["alert", "record"], "min_severity": "low"}))
            .await;
        gateway.remote.protect();
        gateway.set(json!({"headers": {"X-Tenant": "tenant-of-acme"}})).await.ok();
        gateway.sign_in_to_server(&gateway.ana).await.ok();
        gateway.review_all().await;
        gateway.agent("nightly", "reports@example.org").await;
        gateway.callback_for(&gateway.ana).await;
        service.post("/v1/sign-in-links", json!({"person": "ana"})).await.ok();
        let tab = tab::Tab { host: "localhost", ..tab::Tab::new(&gateway.server) };
        let sign_in = tab.form("/sign-in", "Sign in with the key").await.with("secret.key", &admin.key);
        assert_eq!(tab.submit(&sign_in).await.status, 303);

        let sandbox = gateway.sandbox_with_secret(&origin).await;
        let bound = gateway.sandbox().await;
        gateway.operator().put("/v1/addresses/127.0.0.7", json!({"session": bound.id()})).await.ok();
        gateway.dns.answer("inside.test", Answer::of(&["127.200.0.9"]));
        assert_eq!(sandbox.connect("inside.test:443").await, "403 private_address");
        assert_eq!(sandbox.connect("unlisted.test:443").await, "403 host_not_allowed");
        sandbox.get(Way::Intercepted, &origin.at("fixed.test"), "/").await.assert_ok();
        let tokens = TokenServer::start().await;
        let mut minted = tokens.oauth_secret();
        minted["hosts"] = json!([origin.at("fixed.test")]);
        admin.put("/v1/secrets/minted", minted).await.ok();
        let minting = gateway.sandbox_with(json!({"grants": ["secret:minted"]})).await;
        minting.get(Way::Intercepted, &origin.at("fixed.test"), "/").await.assert_ok();
        let index = json!({"packages": "npm", "index": format!("https://{}", origin.at("fixed.test"))});
        let installing = gateway.sandbox_with(json!({"restrict": {"egress": {"allow": [index]}}})).await;
        assert_eq!(installing.get(Way::Intercepted, &origin.at("fixed.test"), "/missing").await.status, 502);
        let are_stored = async || {
            // Batches are indexed once there are enough of them.
            for _ in 0..8 {
                sandbox.get(Way::Intercepted, &origin.at("fixed.test"), "/").await.assert_ok();
                admin.get("/v1/audit/signature").await.ok();
            }
            let tables = tables(&lockkeeper(&gateway.server.launch, "backup -").await.ok());
            let has_rows = |wanted| tables.iter().any(|(name, rows)| name == wanted && !rows.is_empty());
            ["cookies", "refused_targets", "missing_packages", "batch_terms"]
                .into_iter()
                .all(has_rows)
                .then_some(())
        };
        eventually("a row in each table", are_stored).await;
        let read = worker.keyed("read", "mail_read", json!({"id": "m1="})).await.ok();
        let file = worker.upload("figures.bin", &pattern(ATTACHMENT)).await;
        let mail = json!({"to": ["bo@example.org"], "subject": "Figures", "attachments": [file]});
        let waiting = gateway.ask("mail_send", mail).await;
        eventually("an alert", async || admin.list("/v1/alerts?").await.pop()).await;
        admin.get("/v1/usage").await.ok();

        let trimmed = |sandbox: &Sandbox| {
            Value::from_iter(
                ["id", "sandbox_token", "worker_token", "ca_pem"]
                    .map(|key| (key, sandbox.session[key].clone())),
            )
        };
        let kept = json!({
            "admin": admin.key, "service": service.key, "sandbox": trimmed(&sandbox), "worker": trimmed(&worker.sandbox),
            "read": read, "file": file, "waiting": waiting["id"], "digest": waiting["digest"],
            "signature": admin.get("/v1/audit/signature").await.ok(),
        });
        Self { gateway, origin, kept, _hooks: hooks }
    }

    pub fn waiting(&self) -> String {
        format!("/v1/approvals/{}", text(&self.kept["waiting"]))
    }

    pub async fn picture(&self) -> Value {
        picture(&self.server, &self.kept).await
    }

    /// Also with the provider and the MCP server that issued its tokens.
    pub async fn assert_all_works(&self) {
        assert_opens(&self.server, &self.kept, &self.origin).await;
        self.worker.done("mail_read", json!({"id": "m2="})).await;
        self.worker_of("agent", "nightly").await.done("mail_search", json!({})).await;
        self.remote.take("tools/call");
        assert_eq!(self.worker.tried("look").await, "done");
        assert_eq!(self.remote.take("tools/call")[0].0.header("x-tenant"), Some("tenant-of-acme"));
    }
}

/// What an admin and the operator see of it, as far as time does not change that.
pub async fn picture(server: &Server, kept: &Value) -> Value {
    let mut picture = json!({});
    for path in PICTURED {
        let api = if path == "addresses" { server.operator() } else { server.with_key(text(&kept["admin"])) };
        picture[path] = api.get(&format!("/v1/{path}")).await.ok();
        // Where the trail ends.
        picture[path].as_object_mut().unwrap().remove("end");
    }
    picture
}

/// Uses the authority, the secret, a result, a frozen call, a file and the trail's key.
pub async fn assert_opens(server: &Server, kept: &Value, origin: &Origin) {
    let service = server.with_key(text(&kept["service"]));
    let [sandbox, of_worker] =
        ["sandbox", "worker"].map(|name| Sandbox::new(server.proxy, kept[name].clone()));
    for session in [&sandbox, &of_worker] {
        service.post(&format!("{}/resume", session_path(session)), json!({})).await.ok();
    }
    sandbox.get(Way::Intercepted, &origin.at("fixed.test"), "/").await.assert_ok();
    assert_eq!(
        origin.take().pop().unwrap().header("authorization"),
        Some(format!("Bearer {SECRET}").as_str())
    );

    let worker = Worker { api: server.with_key(text(&kept["worker"]["worker_token"])), sandbox: of_worker };
    assert_has(&worker.keyed("read", "mail_read", json!({"id": "m1="})).await.ok(), kept["read"].clone());
    assert_eq!(worker.download(&kept["file"]).await, pattern(ATTACHMENT));
    let ana = server
        .with_key(text(&service.post("/v1/person-tokens", json!({"person": "ana"})).await.ok()["token"]));
    assert_eq!(
        ana.get(&format!("/v1/approvals/{}", text(&kept["waiting"]))).await.ok()["digest"],
        kept["digest"]
    );

    fs::write(server.launch.path("kept.json"), kept["signature"].to_string()).unwrap();
    lockkeeper(
        &server.launch,
        &format!("audit export --org acme -o trail.jsonl --api http://{}", server.api),
    )
    .await
    .ok();
    lockkeeper(&server.launch, "audit verify trail.jsonl --extends kept.json").await.ok();
}

/// The rows of a backup, by table.
pub fn tables(backup: &str) -> Vec<(String, Vec<Value>)> {
    let mut tables: Vec<(String, Vec<Value>)> = Vec::new();
    for line in backup.lines().map(|line| line.parse::<Value>().unwrap()) {
        match line["table"].as_str() {
            Some(name) => tables.push((name.into(), Vec::new())),
            None if line.is_array() => tables.last_mut().unwrap().1.push(line),
            None => {}
        }
    }
    // The engines do not sort text alike.
    tables.iter_mut().for_each(|(_, rows)| rows.sort_by_key(Value::to_string));
    tables
}

/// The settings of `launch`, with an empty database of that engine.
pub async fn elsewhere(launch: &Launch, engine: Engine, folder: &str) -> Launch {
    let mut new = launch.clone();
    new.settings["database_url"] = engine.new_database().await;
    new.settings["data_dir"] = folder.into();
    new.env.push(("LOCKKEEPER_MASTER_KEY_FILE", "data/master.key".into()));
    new
}

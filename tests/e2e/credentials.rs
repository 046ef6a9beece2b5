//! Secrets that are minted, signed or read from a source, and people's tokens at any OAuth provider.

mod approved;
mod aws;
mod commands;
mod github;
mod minting;
mod owners;
mod pages;
mod people;
mod real;
mod sources;
pub mod token_server;

use std::fs;

use tokio::time::sleep;

use self::token_server::TokenServer;
use crate::{broker::office::*, cli::lockkeeper};

/// Lets Lockkeeper's own requests reach `login.test`, and no other private name.
pub fn with_token_servers(launch: &mut Launch) {
    let exceptions = launch.settings["network"]["private_hosts"].as_array_mut().unwrap();
    exceptions.push(json!({"host": "login.test", "ranges": ["127.0.0.1/32"], "uses": ["connector"]}));
}

/// An organisation whose policy allows one API, and a server that mints tokens.
struct Scene {
    world: World,
    api: Origin,
    tokens: TokenServer,
}

impl std::ops::Deref for Scene {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Scene {
    async fn new() -> Self {
        Self::on(Engine::Sqlite, |_| {}).await
    }

    /// The API answers `ok`. It answers `/401` with that status, and `/echo` with the request's body.
    async fn on(engine: Engine, adjust: impl FnOnce(&mut Launch)) -> Self {
        let api = Origin::answering(|seen| match seen.target.as_str() {
            "/401" => http::Response::builder().status(401).body(full("no")).unwrap(),
            "/echo" => http::Response::new(full(seen.body.clone())),
            _ => http::Response::new(full("ok")),
        });
        let api = api.await;
        let tokens = TokenServer::start().await;
        let world = World::on_with(engine, |launch| {
            with_token_servers(launch);
            launch.settings["providers"] = json!({"google": {"token_url": tokens.url("/token")}});
            adjust(launch);
        });
        let world = world.await;
        world.allow(json!([api.at("a.test")])).await;
        Self { world, api, tokens }
    }

    fn host(&self) -> String {
        self.api.at("a.test")
    }

    async fn try_set(&self, name: &str, secret: Value) -> Reply {
        self.admin.put(&format!("/v1/secrets/{name}"), with(json!({"hosts": [self.host()]}), secret)).await
    }

    /// Stores the secret `api`, and returns a sandbox that has been granted it.
    async fn granted(&self, secret: Value) -> Sandbox {
        self.try_set("api", secret).await.ok();
        self.another_sandbox().await
    }

    async fn another_sandbox(&self) -> Sandbox {
        self.sandbox_with(json!({"grants": ["secret:api"]})).await
    }

    async fn get(&self, sandbox: &Sandbox, path: &str) -> Reply {
        sandbox.get(Way::Intercepted, &self.host(), path).await
    }

    async fn send(
        &self,
        sandbox: &Sandbox,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Reply {
        let (mut head, _) = get_with(path, headers).into_parts();
        head.method = method.parse().unwrap();
        sandbox.fetch(Way::Intercepted, &self.host(), Request::from_parts(head, full(body.to_owned()))).await
    }

    /// Makes a request, and returns the `Authorization` with which it reached the API.
    async fn authorization(&self, sandbox: &Sandbox) -> String {
        self.api.take();
        self.get(sandbox, "/").await.assert_ok();
        self.api.only().header("authorization").unwrap_or_default().into()
    }

    /// Has the API send `text` back, and returns what the sandbox sees of it.
    async fn echoed(&self, sandbox: &Sandbox, text: &str) -> String {
        self.send(sandbox, "POST", "/echo", &[], text).await.text()
    }

    /// Asserts that a request is refused with this outcome and these words, and that the API is sent nothing.
    async fn assert_refused(&self, reply: impl Future<Output = Reply>, outcome: &str, words: &[&str]) {
        self.api.take();
        let reply = reply.await;
        assert_eq!(reply.outcome(), outcome, "{}", reply.text());
        assert_says(&reply.text(), words);
        assert!(self.api.take().is_empty());
    }

    async fn recorded(&self, kind: &str, count: usize) -> Vec<Value> {
        let filter = format!("kind={kind}");
        let records =
            eventually(kind, async || Some(self.records(&filter).await).filter(|all| all.len() >= count))
                .await;
        assert_eq!(records.len(), count, "{records:#?}");
        records
    }

    /// Asserts that none of `texts` is in the log, the trail, a backup, or what an admin can read of the secrets.
    async fn assert_hidden(&self, texts: &[&str]) {
        let shown = [
            self.server.output(),
            json!(self.all_records("").await).to_string(),
            lockkeeper(&self.server.launch, "backup -").await.ok(),
            self.admin.get("/v1/secrets").await.text(),
            self.admin.get("/v1/report").await.text(),
        ];
        for text in texts {
            assert!(shown.iter().all(|shown| !shown.contains(text)), "{text} can be read");
        }
    }
}

/// Returns `object` with the fields of `changes`.
fn with(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

fn mask_of(text: &str) -> String {
    "*".repeat(text.len())
}

//! Rules that read what a request does, and questions to a session's person about requests and hosts.

mod admins;
mod cards;
mod content;
mod hosts;
mod once;
mod places;
mod requests;

use crate::{broker::office::*, console::with_console};

const ZERO: &str = "0000000000000000000000000000000000000000";
const COMMIT: &str = "1234567890123456789012345678901234567890";
const PENDING: &str = "403 approval_pending";

/// An origin at which downloads pass and all else asks, and Ana's sandbox, which holds a secret for it.
struct Asked {
    world: World,
    origin: Origin,
    sandbox: Sandbox,
    ana: Api,
}

impl std::ops::Deref for Asked {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Asked {
    async fn new() -> Self {
        Self::on(Engine::Sqlite, Origin::start().await).await
    }

    async fn on(engine: Engine, origin: Origin) -> Self {
        let world = World::on_with(engine, with_console).await;
        world.put_secret("api", json!({"hosts": [origin.at("a.test")]})).await;
        let sandbox = world.sandbox_with(anas(json!({"grants": ["secret:api"]}))).await;
        let asked = Self { ana: person(&world, "ana").await, world, origin, sandbox };
        asked.set(json!({}), json!({})).await;
        asked
    }

    fn host(&self) -> String {
        self.origin.at("a.test")
    }

    /// Returns the usual policy, with `rule` laid over its one rule and `more` over the whole.
    fn policy(&self, rule: Value, more: Value) -> Value {
        let rule = overlaid(json!({"host": self.host(), "download_only": true, "otherwise": "ask"}), rule);
        overlaid(json!({"egress": {"mode": "allowlist", "allow": [rule], "wait": "0s"}}), more)
    }

    async fn set(&self, rule: Value, more: Value) {
        self.set_policy(self.policy(rule, more)).await;
    }

    async fn hold_clients(&self) {
        self.set(json!({}), json!({"egress": {"wait": "1m"}})).await;
    }

    async fn send(&self, request: Request<Body>) -> Reply {
        self.sandbox.fetch(Way::Intercepted, &self.host(), request).await
    }

    async fn post(&self, body: &str) -> Reply {
        self.send(posted("/deploy", &[], body)).await
    }

    /// Sends a request that must wait, and returns its approval.
    async fn asks(&self, request: Request<Body>) -> Value {
        self.approval_of(&self.send(request).await).await
    }

    async fn approval_of(&self, reply: &Reply) -> Value {
        assert_eq!(reply.header("lockkeeper-denial"), Some("approval_pending"), "{}", reply.everything());
        let url = reply.header("lockkeeper-approval").unwrap();
        assert_says(&reply.text(), &[url]);
        self.ana.get(&format!("/v1/approvals/{}", url.rsplit('/').next().unwrap())).await.ok()
    }

    async fn waiting(&self) -> Vec<Value> {
        self.ana.list("/v1/approvals?limit=100").await
    }

    /// Returns the one card that waits, once there is one.
    async fn only_card(&self) -> Value {
        let all =
            eventually("a card", async || Some(self.waiting().await).filter(|all| !all.is_empty())).await;
        let [approval] = all.try_into().unwrap();
        approval
    }

    async fn answer(&self, approval: &Value, decision: &str) -> Reply {
        answer(&self.ana, approval, json!({"decision": decision})).await
    }

    async fn approve(&self, approval: &Value) {
        assert_eq!(self.answer(approval, "approve").await.ok()["status"], "approved");
    }

    async fn until_status(&self, approval: &Value, status: &str) -> Value {
        let read = async || self.ana.get(&approval_path(approval)).await.ok();
        eventually(status, async || Some(read().await).filter(|now| now["status"] == status)).await
    }

    async fn stored_bytes(&self) -> u64 {
        self.admin.get("/v1/usage").await.ok()["stored_data"].as_u64().unwrap()
    }

    #[track_caller]
    fn assert_nothing_left(&self) {
        assert_eq!(self.origin.connections(), 0);
    }
}

async fn answer(person: &Api, approval: &Value, answer: Value) -> Reply {
    person.post(&approval_path(approval), overlaid(json!({"digest": approval["digest"]}), answer)).await
}

fn anas(session: Value) -> Value {
    overlaid(json!({"actor": {"kind": "person", "id": "ana"}}), session)
}

fn overlaid(base: Value, over: Value) -> Value {
    let (Value::Object(mut base), Value::Object(fields)) = (base, &over) else { return over };
    for (key, value) in fields {
        let merged = overlaid(base.get(key).cloned().unwrap_or_default(), value.clone());
        base.insert(key.clone(), merged);
    }
    base.into()
}

fn posted(path: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Request<Body> {
    let mut request = get_with(path, headers).map(|_| full(body.as_ref().to_vec()));
    *request.method_mut() = http::Method::POST;
    request
}

/// The commands of a push that creates `refs`.
fn commands(refs: &[&str], capabilities: &str) -> String {
    let line = |(at, name): (usize, &&str)| {
        packet(&format!(
            "{ZERO} {COMMIT} {name}{}",
            if at == 0 { format!("\0{capabilities}") } else { String::new() }
        ))
    };
    String::from_iter(refs.iter().enumerate().map(line)) + "0000"
}

fn packet(line: &str) -> String {
    format!("{:04x}{line}", line.len() + 4)
}

fn push_of(body: impl AsRef<[u8]>) -> Request<Body> {
    posted("/app.git/git-receive-pack", &[("content-type", "application/x-git-receive-pack-request")], body)
}

fn push(refs: &[&str]) -> Request<Body> {
    push_of(commands(refs, "report-status") + "PACK…")
}

fn graphql(document: &str) -> Request<Body> {
    posted("/graphql", &[("content-type", "application/json")], json!({"query": document}).to_string())
}

fn field<'a>(approval: &'a Value, label: &str) -> &'a str {
    let found = approval["card"]["fields"].as_array().unwrap().iter().find(|field| field["label"] == label);
    text(&found.unwrap_or_else(|| panic!("no field {label} in {approval:#}"))["value"])
}

fn warnings(approval: &Value) -> String {
    approval["card"]["warnings"].to_string()
}

//! People's own tokens at an OAuth provider that an admin has described.

use std::collections::HashMap;

use futures_util::future::join_all;

use super::{token_server::*, *};

impl Scene {
    async fn describe_provider(&self, changes: Value) -> Reply {
        let connector = json!({
            "kind": "oauth", "authorize_url": self.tokens.url("/authorize"), "token_url": self.tokens.url("/token"),
            "client_id": "app", "client_secret": CLIENT_SECRET, "scopes": ["read", "repo"], "hosts": [self.host()],
        });
        self.admin.put("/v1/connectors/forge", with(connector, changes)).await
    }

    /// Connects a person, and returns the parameters of the page at which they signed in.
    async fn connect(&self, id: &str) -> HashMap<String, String> {
        let person = person(self, id).await;
        let begun = person.post("/v1/connections", json!({"connector": "forge"})).await.ok();
        let asked: HashMap<_, _> =
            url::Url::parse(text(&begun["authorize_url"])).unwrap().query_pairs().into_owned().collect();
        let callback = format!("{}?code=the-code&state={}", asked["redirect_uri"], asked["state"]);
        person.post("/v1/connections/complete", json!({"callback_url": callback})).await.ok();
        asked
    }

    async fn sandbox_of(&self, id: &str) -> Sandbox {
        self.sandbox_with(json!({"actor": {"kind": "person", "id": id}, "grants": ["connector:forge"]})).await
    }

    async fn with_ana_connected(changes: Value) -> (Self, Sandbox) {
        let scene = Self::new().await;
        scene.describe_provider(changes).await.ok();
        scene.connect("ana").await;
        let sandbox = scene.sandbox_of("ana").await;
        (scene, sandbox)
    }
}

#[tokio::test]
async fn a_sandboxs_reads_carry_its_own_persons_token_and_make_it_private() {
    let scene = Scene::new().await;
    let view =
        scene.describe_provider(json!({"params": {"audience": "a b"}, "env": "FORGE_TOKEN"})).await.ok();
    assert_has(
        &view,
        json!({"kind": "oauth", "scopes": ["read", "repo"], "hosts": [scene.host()], "has_client_secret": true}),
    );
    let asked = scene.connect("ana").await;
    scene.connect("bo").await;
    assert_has(
        &json!(asked),
        json!({"client_id": "app", "scope": "read repo", "audience": "a b", "code_challenge_method": "S256"}),
    );
    assert_has(
        &json!(form_of(&scene.tokens.take()[0])),
        json!({"grant_type": "authorization_code", "code": "the-code"}),
    );

    for (id, number) in [("ana", 1), ("bo", 2)] {
        let sandbox = scene.sandbox_of(id).await;
        let placeholder = format!("Bearer {}", text(&sandbox.session["env"]["FORGE_TOKEN"]));
        scene.send(&sandbox, "GET", "/", &[("authorization", &placeholder)], "").await.assert_ok();
        assert_eq!(scene.api.only().header("authorization"), Some(bearer(number).as_str()));
        assert_eq!(scene.service.get(&session_path(&sandbox)).await.ok()["private"], true);
        assert_has(&scene.traffic::<1>(&sandbox).await[0], json!({"connector": "forge"}));
    }

    let ungranted = scene.sandbox_with(json!({"actor": {"kind": "person", "id": "ana"}})).await;
    ungranted.get(Way::EndToEnd, &scene.host(), "/").await.assert_ok();
    assert_eq!(scene.api.only().header("authorization"), None);
    let stranger = scene.sandbox_of("cy").await;
    scene
        .assert_refused(scene.get(&stranger, "/"), "503 credential_unavailable", &["has not connected forge"])
        .await;
    let ana = scene.sandbox_of("ana").await;
    scene
        .assert_refused(
            scene.send(&ana, "GET", "/", &[("private-token", "a-strangers-key")], ""),
            "403 foreign_credential",
            &[],
        )
        .await;
    scene.assert_hidden(&[TOKEN_MARK, CLIENT_SECRET]).await;
}

#[tokio::test]
async fn only_reads_pass_unless_a_rule_names_the_method() {
    let (scene, sandbox) = Scene::with_ana_connected(json!({})).await;
    let refused = async |method, path, headers: &[(&str, &str)], body| {
        scene
            .assert_refused(scene.send(&sandbox, method, path, headers, body), "403 request_not_allowed", &[])
            .await;
    };
    refused("POST", "/issues", &[], "{}").await;
    refused("DELETE", "/repo", &[], "").await;
    refused("GET", "/", &[], "a body").await;
    refused("GET", "/", &[("x-http-method-override", "DELETE")], "").await;
    refused("POST", "/r.git/git-receive-pack", &[], "0000").await;
    let fetch = [("content-type", "application/x-git-upload-pack-request")];
    scene.send(&sandbox, "POST", "/r.git/git-upload-pack", &fetch, "0000").await.assert_ok();
    assert_eq!(scene.api.only().header("authorization"), Some(basic("oauth2", &token(1)).as_str()));

    let naming = |path| json!([scene.host(), {"host": scene.host(), "methods": ["POST"], "paths": [path]}]);
    scene.allow(naming("/issues")).await;
    scene.describe_provider(json!({"hosts": naming("/echo"), "client_secret": null})).await.ok();

    scene.send(&sandbox, "POST", "/issues", &[], "{}").await.assert_ok();
    assert_eq!(scene.api.only().header("authorization"), Some(bearer(1).as_str()));
    let secrets = format!("{} {TOKEN_MARK}refresh.1", token(1));
    assert_eq!(scene.echoed(&sandbox, &secrets).await.replace('*', ""), " ");
    refused("POST", "/other", &[], "{}").await;
    refused("PUT", "/issues", &[], "{}").await;
}

#[tokio::test]
async fn a_restriction_that_asks_does_not_let_a_persons_token_write() {
    let (scene, _) = Scene::with_ana_connected(json!({})).await;
    let asking = json!({"host": scene.host(), "download_only": true, "otherwise": "ask"});
    let session = json!({
        "actor": {"kind": "person", "id": "ana"}, "grants": ["connector:forge"],
        "restrict": {"egress": {"allow": [asking], "wait": "0s"}},
    });
    let sandbox = scene.sandbox_with(session).await;
    scene
        .assert_refused(scene.send(&sandbox, "DELETE", "/repo", &[], ""), "403 request_not_allowed", &[])
        .await;
    assert!(person(&scene, "ana").await.list("/v1/approvals?limit=100").await.is_empty());
}

#[tokio::test]
async fn a_rejected_token_is_refreshed_once_and_every_replica_masks_the_old_and_the_new() {
    let (scene, sandbox) = Scene::with_ana_connected(json!({})).await;
    scene.allow(json!([{"host": scene.host(), "methods": ["GET", "POST"]}])).await;
    let second = scene.server.launch.start().await;
    let elsewhere = sandbox.through(&second);
    assert_eq!(scene.authorization(&elsewhere).await, bearer(1));
    scene.tokens.take();

    assert_eq!(scene.get(&sandbox, "/401").await.outcome(), "401");
    join_all((0..8).map(|_| scene.get(&sandbox, "/"))).await.iter().for_each(Reply::assert_ok);

    let [refresh] = scene.tokens.take().try_into().unwrap();
    assert_eq!(form_of(&refresh)["refresh_token"], format!("{TOKEN_MARK}refresh.1"));
    eventually("the other replica", async || {
        (scene.authorization(&elsewhere).await == bearer(2)).then_some(())
    })
    .await;
    for token in [token(1), token(2)] {
        assert_eq!(scene.echoed(&elsewhere, &token).await, mask_of(&token));
    }
    assert_has(&scene.recorded("token_minted", 1).await[0], json!({"connector": "forge"}));

    scene.tokens.state().canned = Some((200, "error=bad_refresh_token".into()));
    scene.get(&sandbox, "/401").await;
    scene.assert_refused(scene.get(&sandbox, "/"), "503 credential_unavailable", &["reconnect"]).await;
    scene.recorded("connection_lost", 1).await;
}

#[tokio::test]
async fn a_connection_whose_token_a_request_does_not_carry_is_masked_and_holds_nothing_up() {
    let (scene, own) = Scene::with_ana_connected(json!({})).await;
    scene.try_set("api", json!({"value": SECRET})).await.ok();
    let session =
        json!({"actor": {"kind": "person", "id": "ana"}, "grants": ["secret:api", "connector:forge"]});
    let both = scene.sandbox_with(session).await;
    assert_eq!(scene.echoed(&both, &token(1)).await, mask_of(&token(1)));

    scene.tokens.state().canned = Some((400, "error=invalid_grant".into()));
    scene.get(&own, "/401").await;
    scene.assert_refused(scene.get(&own, "/"), "503 credential_unavailable", &["reconnect"]).await;

    assert_eq!(scene.authorization(&both).await, format!("Bearer {SECRET}"));
}

#[tokio::test]
async fn a_sandbox_cannot_end_a_connection_that_has_no_refresh_token_and_no_end() {
    let scene = Scene::new().await;
    scene.describe_provider(json!({})).await.ok();
    let as_slack_writes_it =
        json!({"ok": true, "authed_user": {"access_token": token(9), "scope": "read,chat"}});
    scene.tokens.state().canned = Some((200, as_slack_writes_it.to_string()));
    scene.connect("ana").await;
    let sandbox = scene.sandbox_of("ana").await;

    scene.get(&sandbox, "/401").await;

    assert_eq!(scene.authorization(&sandbox).await, bearer(9));
    assert_eq!(scene.tokens.take().len(), 1);
    assert_eq!(
        person(&scene, "ana").await.list("/v1/connections?").await[0]["scopes"],
        json!(["read", "chat"])
    );
}

#[tokio::test]
async fn disconnecting_cuts_what_is_under_way_and_revokes_the_tokens() {
    let scene = Scene::new().await;
    let stream = endless_origin().await;
    let host = stream.at("a.test");
    scene.allow(json!([host])).await;
    scene.describe_provider(json!({"hosts": [host], "revoke_url": scene.tokens.url("/revoke")})).await.ok();
    scene.connect("ana").await;
    let mut http = scene.sandbox_of("ana").await.open(Way::Intercepted, &host).await;
    let under_way = http.send(get_with("/", &[])).await.unwrap();
    scene.tokens.take();

    person(&scene, "ana").await.delete("/v1/connections/forge").await.ok();

    assert_closes(Reply::read(under_way)).await;
    let revoked = Vec::from_iter(scene.tokens.take().iter().map(|seen| form_of(seen)["token"].clone()));
    assert_eq!(revoked, [format!("{TOKEN_MARK}refresh.1"), token(1)]);
}

#[tokio::test]
async fn an_admin_cannot_send_peoples_tokens_to_a_host_that_they_did_not_connect_for() {
    let (scene, sandbox) = Scene::with_ana_connected(json!({})).await;
    scene.open_with(json!({})).await;
    let hosts = json!([scene.host(), scene.api.at("b.test")]);
    assert_eq!(scene.describe_provider(json!({"hosts": hosts, "client_secret": null})).await.status, 400);

    assert_eq!(scene.describe_provider(json!({"hosts": hosts})).await.ok()["dropped"]["connections"], 1);

    let added = scene.api.at("b.test");
    let reply = sandbox.get(Way::Intercepted, &added, "/");
    scene.assert_refused(reply, "503 credential_unavailable", &["has not connected"]).await;
}

#[tokio::test]
async fn each_known_provider_needs_only_a_client_and_keeps_its_hosts_only_with_its_own_endpoint() {
    let scene = Scene::new().await;
    let put = async |changes| {
        let client = json!({"kind": "oauth", "client_id": "app", "client_secret": CLIENT_SECRET});
        scene.admin.put("/v1/connectors/known", with(client, changes)).await
    };
    for (provider, host) in [
        ("GitHub", "api.github.com"),
        ("gitlab", "gitlab.com"),
        ("slack", "slack.com"),
        ("atlassian", "api.atlassian.com"),
    ] {
        assert_says(&put(json!({"provider": provider})).await.ok()["hosts"].to_string(), &[host]);
    }
    for (changes, field) in [
        (json!({"provider": "jira"}), "provider"),
        (json!({}), "authorize_url"),
        (json!({"provider": "gitlab", "hosts": ["git.example.org"]}), "authorize_url"),
        (json!({"provider": "gitlab", "token_url": "https://git.example.org/oauth/token"}), "authorize_url"),
        (json!({"provider": "gitlab", "authorize_url": "https://git.example.org/a"}), "token_url"),
        (
            json!({"provider": "gitlab", "authorize_url": "https://git.example.org/a", "token_url": "https://git.example.org/t"}),
            "hosts",
        ),
        (json!({"provider": "github", "params": {"redirect_uri": "https://b.test"}}), "params"),
        (json!({"kind": "google", "hosts": ["a.test"]}), "hosts"),
    ] {
        assert_eq!(put(changes).await.json()["errors"][0]["field"], field);
    }
    assert!(scene.dns.was_never_asked());
}

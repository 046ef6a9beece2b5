//! What admins and reviewers are told of these rules.

use lockkeeper_testkit::form::{Form, words};

use super::*;
use crate::cli::run;

#[tokio::test]
async fn a_rule_that_cannot_mean_what_it_says_is_refused_with_advice() {
    let asked = Asked::new().await;
    for (rule, advice) in [
        (json!({"push": ["main"]}), "refs/heads/main"),
        (json!({"push": []}), "download_only"),
        (json!({"graphql": "graphql"}), "/graphql"),
        (json!({"download_only": false}), "nobody would ever be asked"),
        (json!({"otherwise": "allow"}), "ask"),
        (json!({"download_only": false, "push": ["refs/**"], "inspect": false}), "need to see"),
    ] {
        let reply = asked.admin.put("/v1/policy", asked.policy(rule, json!({}))).await;
        assert!(reply.status == 400 && reply.text().contains(advice), "{}", reply.text());
    }
    for more in [json!({"egress": {"wait": "11m"}}), json!({"mcp": {"egress": {"unlisted": "ask"}}})] {
        assert_eq!(asked.admin.put("/v1/policy", asked.policy(json!({}), more)).await.status, 400);
    }
    let secret = json!({"value": SECRET, "hosts": [{"host": "a.test", "push": ["refs/heads/a"]}]});
    assert_says(&asked.admin.put("/v1/secrets/git", secret).await.text(), &["the policy's rule"]);
    let wide =
        json!({"egress": {"mode": "allowlist", "allow": [{"host": "a.test", "push": ["refs/heads/a"]}]}});
    assert_says(
        asked.admin.put("/v1/policy", wide).await.header("lockkeeper-warning").unwrap(),
        &["download_only"],
    );
}

#[tokio::test]
async fn policy_check_and_the_report_know_what_asks() {
    let asked = Asked::new().await;
    let rule = json!({"push": ["refs/heads/agent/**"], "graphql": "/graphql"});
    let policy = asked.policy(rule, json!({"egress": {"unlisted": "ask"}}));
    asked.set_policy(policy.clone()).await;
    std::fs::write(asked.server.launch.path("policy.json"), policy.to_string()).unwrap();
    let site = format!("https://{}", asked.host());
    for (question, decision) in [
        (format!("{site}/app.git --push refs/heads/agent/a"), "allow"),
        (format!("{site}/app.git --push refs/heads/agent/a --push refs/heads/main"), "ask"),
        (format!("{site}/app.git/git-receive-pack --method POST"), "depends"),
        (format!("{site}/app.git/git-upload-pack --method POST"), "allow"),
        (format!("{site}/graphql --graphql {{a}}"), "allow"),
        (format!("{site}/graphql?query=%7Ba%7D"), "allow"),
        (format!("{site}/graphql --graphql mutation{{a}}"), "ask"),
        (format!("{site}/ --method DELETE"), "ask"),
        ("https://new.test".into(), "ask"),
        ("https://localhost".into(), "deny"),
    ] {
        for file in ["", "policy.json "] {
            let ran = asked.cli(&format!("policy check {file}{question} --json")).await;
            let said = ran.out.parse::<Value>().unwrap_or_else(|_| panic!("{}", ran.err))["decision"].take();
            assert_eq!((text(&said), ran.code), (decision, i32::from(decision != "allow")), "{question}");
        }
    }
    assert_says(&asked.cli("policy check https://new.test").await.out, &["asks the session's person"]);

    let network = &asked.admin.get("/v1/report").await.ok()["network"];
    assert_eq!([&network["asking"]["count"], &network["takes_uploads"]["count"]], [1, 1]);
    assert_says(
        &asked.cli("report").await.ok(),
        &["can approve any other request", "can allow any other public host"],
    );
}

#[tokio::test]
async fn a_replay_goes_by_the_recorded_refs_and_says_what_would_ask() {
    let asked = Asked::new().await;
    asked
        .set(json!({"push": ["refs/heads/**"], "download_only": false, "methods": ["POST"]}), json!({}))
        .await;
    for request in [push(&["refs/heads/agent/a"]), push(&["refs/heads/main"]), graphql("{a}")] {
        asked.send(request).await.assert_ok();
    }
    asked.sandbox.connect("new.test:443").await;
    asked.traffic::<4>(&asked.sandbox).await;
    let replay = async |otherwise: &str| {
        let rule = json!({"push": ["refs/heads/agent/**"], "graphql": "/graphql", "otherwise": otherwise});
        let draft = asked.policy(rule, json!({"egress": {"unlisted": otherwise}}));
        let replay = asked.admin.post("/v1/policy/replay", draft).await.ok();
        ["newly_refused", "newly_asked", "newly_read"].map(|list| {
            let each = replay[list].as_array().unwrap().iter();
            Vec::from_iter(each.map(|host| format!("{} {}", text(&host["host"]), host["count"]))).join(", ")
        })
    };
    assert_eq!(replay("refuse").await, ["a.test 1", "", "a.test 1"]);
    assert_eq!(replay("ask").await, ["", "a.test 1, new.test 1", "a.test 1"]);
}

#[tokio::test]
async fn an_admin_sees_what_people_have_allowed_and_makes_it_a_rule() {
    let asked = Asked::new().await;
    asked.ask_about_hosts(json!({})).await;
    let [first, second] = ["one.test", "two.test"].map(|name| asked.origin.at(name));
    let ana = asked.tab("ana").await;
    for (host, button, outcome) in
        [(&first, "Allow downloads only", "may download"), (&second, "Allow everything", "may send anything")]
    {
        let path = format!("/approvals/{}", text(&asked.asks_about(host).await["id"]));
        assert_says(&words(&ana.press(&ana.form(&path, button).await).await), &[outcome]);
    }

    let admin = asked.tab("admin").await;
    let page = admin.page("/internet").await;
    assert_says(&words(&page), &["Allowed by people", &first, "Downloads only", "ana"]);
    admin.press(&Form::of(&page, &format!("Make a rule for {first}: Downloads only"))).await;
    let listed = asked.cli("policy allowed-hosts").await.ok();
    assert!(listed.contains(&second) && !listed.contains(&first), "{listed}");
    assert_eq!(asked.other_org().await.admin.get("/v1/policy/allowed-hosts").await.ok()["items"], json!([]));

    let agent = asked.world.sandbox().await;
    agent.get(Way::Intercepted, &first, "/").await.assert_ok();
    assert_eq!(
        agent.fetch(Way::Intercepted, &first, posted("/", &[], "x")).await.outcome(),
        "403 request_not_allowed"
    );
    assert_has(&asked.admin.get("/v1/policy").await.ok()["egress"], json!({"unlisted": "ask", "wait": "0s"}));

    let rule = r#"{host: git.test, download_only: true, push: ["refs/heads/a/**"], graphql: /graphql, otherwise: ask}"#;
    let mut command = asked.server.launch.command();
    command.args(["policy", "allow", "--org", "acme", rule]);
    run(command, "").await.ok();
    let before = asked.admin.get("/v1/policy").await.ok();
    let reviewed = admin.press(&admin.form("/internet", "Review the change").await).await;
    assert_says(&words(&reviewed), &["nothing to save"]);
    assert_says(&before.to_string(), &["refs/heads/a/**"]);
}

//! The command line.

use std::{fs, process::Stdio};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::world::*;

pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

pub fn spawn_piped(command: std::process::Command) -> tokio::process::Child {
    let mut command = tokio::process::Command::from(command);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

pub async fn run(command: std::process::Command, input: &str) -> Ran {
    let mut child = spawn_piped(command);
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = tokio::time::timeout(PATIENCE * 6, child.wait_with_output()).await.unwrap().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code().unwrap(), out: text(&output.stdout), err: text(&output.stderr) }
}

pub fn command(launch: &Launch, line: &str) -> std::process::Command {
    let mut command = launch.command();
    command.args(line.split(' '));
    command
}

pub async fn lockkeeper(launch: &Launch, line: &str) -> Ran {
    run(command(launch, line), "").await
}

#[tokio::test]
async fn lint_prints_a_list_as_understood_and_names_each_bad_line() {
    let dns = Dns::start().await;
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    fs::write(
        launch.path("list.txt"),
        "\u{feff}Our hosts\r\nhttps://B.test/, a.test\r\n\r\n*.github.io # pages\r\n.a.test\r\n",
    )
    .unwrap();
    fs::write(launch.path("bad.txt"), "a.test\n*a.test\n\n*.co.uk\n").unwrap();
    fs::write(launch.path("wide.txt"), b"\xff\xfea\0.\0t\0").unwrap();

    let ran = lockkeeper(&launch, "policy lint list.txt").await;
    assert!(
        ran.err.contains("list.txt: line 1: skipped as a title")
            && ran.err.contains("list.txt: line 4: anyone can host")
    );
    assert_eq!(ran.ok(), ".a.test\nb.test\n*.github.io\n");
    let document = lockkeeper(&launch, "policy lint list.txt --json").await.json();
    assert_has(
        &document["egress"],
        json!({"mode": "allowlist", "allow": [".a.test", "b.test", "*.github.io"]}),
    );
    let as_yaml = run(command(&launch, "policy lint -"), &document.to_string()).await.ok();
    assert_eq!(run(command(&launch, "policy lint - --json"), &as_yaml).await.json(), document);

    for (file, expected) in [
        ("bad.txt", &["bad.txt: line 2: ", "bad.txt: line 4: "][..]),
        ("wide.txt", &["UTF-8"]),
        ("absent.txt", &["absent.txt: "]),
    ] {
        let ran = lockkeeper(&launch, &format!("policy lint {file}")).await;
        assert_eq!((ran.code, ran.out.as_str()), (2, ""));
        assert!(expected.iter().all(|part| ran.err.contains(part)), "{}", ran.err);
    }
}

#[tokio::test]
async fn check_says_what_would_happen_and_uses_no_network() {
    let dns = Dns::start().await;
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    let policy = "egress:\n  mode: allowlist\n  deny: [no.b.test]\n  allow: [a.test, '*.b.test', 'db.test:5432', bücher.test, 127.0.0.2, x.internal,
        {host: api.test, methods: [GET], paths: ['/public/**']}]";
    fs::write(launch.path("policy.yaml"), policy).unwrap();
    for (arguments, code, expected) in [
        ("https://A.test./x?y#z", 0, "allowed, looking inside TLS\n  rule: allow a.test"),
        ("x.b.test", 0, "rule: allow *.b.test"),
        ("https://Bücher.test", 0, "xn--bcher-kva.test"),
        ("db.test:5432", 0, "allowed"),
        ("postgres://db.test:5432/app", 0, "allowed"),
        ("https://api.test/public/a --method get", 0, "allowed, looking inside TLS"),
        ("https://api.test/public/a --method POST", 1, "refused (request_not_allowed)"),
        ("https://api.test/public/%2e%2e/admin", 1, "refused (request_not_allowed)"),
        ("https://www.a.test", 1, "near miss: allow a.test"),
        ("https://no.b.test --json", 1, "\"rule\": \"deny no.b.test\""),
        ("http://a.test:9999", 1, "port_not_allowed"),
        ("http://127.0.0.2", 1, "private_address"),
        ("http://x.internal", 1, "private_address"),
        ("http://127.1/", 2, "four decimal numbers"),
        ("https://a.test@b.test/", 2, "a host name is made of"),
    ] {
        let ran = lockkeeper(&launch, &format!("policy check policy.yaml {arguments}")).await;
        assert!(
            ran.code == code && format!("{}{}", ran.out, ran.err).contains(expected),
            "{arguments}: {}{}",
            ran.out,
            ran.err
        );
    }
    assert!(dns.was_never_asked());
}

#[tokio::test]
async fn everyday_work_has_a_command() {
    let origin = Origin::start().await;
    let world = World::start().await;
    let host = origin.at("a.test");
    let mut launch = world.server.launch.clone();
    launch.env.push(("LOCKKEEPER_ORG", "New Co/EU".into()));
    let cli = async |line: &str| lockkeeper(&launch, line).await;
    let org = async |action: &str, options: &[&str]| {
        let mut command = command(&launch, &format!("org {action} --json"));
        command.arg("New Co/EU").args(options);
        run(command, "").await
    };

    let created = org("create", &["--sessions", "5", "--connections", "9"]).await.json();
    let changed = org("set", &["--sessions", "none", "--entitlements", "sandbox"]).await.json();
    assert_has(
        &changed,
        json!({"entitlements": ["sandbox"], "quotas": {"sessions": null, "connections": 9, "requests_per_second": null}}),
    );
    assert!(
        cli("org list")
            .await
            .ok()
            .lines()
            .any(|line| line.contains("New Co/EU") && line.contains("connections=9"))
    );

    assert!(cli(&format!("policy allow {host} b.test")).await.ok().contains("mode   allowlist"));
    cli("policy deny c.test").await.ok();
    assert!(cli("policy allow c.test").await.err.contains("c.test allows nothing, since c.test is denied"));
    assert_eq!(
        [
            cli("policy remove b.test").await.code,
            cli("policy remove b.test").await.code,
            cli("policy allow *").await.code
        ],
        [0, 2, 2]
    );
    run(command(&launch, "policy set -"), &format!("{host}\nd.test\n")).await.ok();
    assert_has(
        &cli("policy show --json").await.json()["egress"],
        json!({"allow": [host, "d.test"], "deny": ["c.test"]}),
    );

    run(command(&launch, &format!("secret set api --host {host} --env API_KEY")), &format!("{SECRET}\n"))
        .await
        .ok();
    assert!(cli("secret list").await.ok().contains("API_KEY"));
    let session =
        cli("session create --agent nightly --grant secret:api --label job=7 --ca-bundle ca.pem --json")
            .await
            .json();
    assert_eq!(fs::read_to_string(text(&session["env"]["SSL_CERT_FILE"])).unwrap(), session["ca_bundle"]);
    let sandbox = Sandbox::new(world.server.proxy, session);
    sandbox.get(Way::Intercepted, &host, "/").await.assert_ok();
    assert_eq!(origin.only().header("authorization"), Some(format!("Bearer {SECRET}").as_str()));

    let id = sandbox.id();
    for (line, source, expected) in [
        (format!("address bind 127.0.0.7 {id}"), "127.0.0.1", "407 sign_in_required"),
        ("address release 127.0.0.7".into(), "127.0.0.1", "200"),
        (format!("session rest {id}"), "127.0.0.1", "403 session_inactive"),
        (format!("session resume {id}"), "127.0.0.1", "200"),
        (format!("session restrict {id} --only d.test"), "127.0.0.1", "403 host_not_allowed"),
        ("policy mode off".into(), "127.0.0.1", "403 internet_off"),
        (format!("session end {id}"), "127.0.0.1", "403 session_inactive"),
    ] {
        cli(&line).await.ok();
        assert_eq!(sandbox.at(source).connect(&host).await, expected, "{line}");
    }
    assert!(cli("session list --state ended").await.ok().contains(id));
    let refusals = cli("audit list --decision deny --label job=7 --since 1h -n 2").await.ok();
    assert!(
        refusals.lines().count() == 3 && refusals.trim_end().ends_with("(session_inactive)"),
        "{refusals}"
    );
    assert_eq!(cli("audit list --kind key_created --json").await.json().as_array().unwrap().len(), 4);

    let key = cli("key create --role auditor --name siem --json").await.json();
    let mut as_auditor = world.server.launch.clone();
    as_auditor.env = vec![("LOCKKEEPER_KEY", text(&key["key"]).into())];
    assert!(lockkeeper(&as_auditor, "audit list --kind org_created").await.ok().contains("New Co/EU"));
    assert_eq!(
        lockkeeper(&as_auditor, "policy show").await.err,
        "error: this needs an admin key (the key came from LOCKKEEPER_KEY)\n"
    );
    cli(&format!("key revoke {}", text(&key["id"]))).await.ok();
    assert_eq!(lockkeeper(&as_auditor, "audit list").await.code, 1);

    assert_eq!(org("suspend", &[]).await.json()["suspended"], true);
    assert_eq!([org("delete", &[]).await.code, org("delete", &["--yes"]).await.code], [2, 0]);
    assert_eq!(world.server.with_key(text(&created["admin_key"])).get("/v1/policy").await.status, 401);
}

#[tokio::test]
async fn a_newcomers_mistake_is_answered_with_the_next_step() {
    let world = World::start().await;
    let api = world.server.api;
    let proxy = world.server.proxy;
    let mut stranger = world.server.launch.clone();
    lockkeeper(&stranger, &format!("policy show --api http://{api}/v1/")).await.ok();
    for (line, advice) in [
        (format!("policy show --api {api}"), "as http://HOST:PORT"),
        (format!("policy show --api http://{proxy}"), "is Lockkeeper's proxy"),
        ("connector connect m365 --person ana".into(), "`lockkeeper connector set`"),
    ] {
        let said = lockkeeper(&stranger, &line).await.err;
        assert!(said.contains(advice), "{line}: {said}");
    }
    stranger.env = vec![("LOCKKEEPER_KEY", "wrong".into())];
    let said = lockkeeper(&stranger, "policy show").await.err;
    assert!(said.contains(&format!("{api} does not accept LOCKKEEPER_KEY")), "{said}");
    let said = world.service.post("/v1/sessions", json!({"actor": "nightly"})).await.body;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("{kind: agent, id: NAME}"), "{said}");
}

#[tokio::test]
async fn exec_gives_a_command_a_session_and_none_of_our_keys() {
    let world = World::start().await;
    let mut exec = command(&world.server.launch, "session exec --org acme -- sh -c");
    exec.arg("env; head -c 27 \"$SSL_CERT_FILE\"; exit 7");

    let ran = run(exec, "").await;

    let session = world.admin.list("/v1/sessions?").await.remove(0);
    assert_eq!((ran.code, &session["state"]), (7, &json!("ended")));
    assert!(
        ran.out.contains(&format!("https_proxy=http://{}:", text(&session["id"])))
            && ran.out.ends_with("BEGIN CERTIFICATE-----")
    );
    assert!(!ran.out.contains("LOCKKEEPER_"));
}

#[tokio::test]
async fn tail_prints_each_new_matching_record_once_and_never_a_control_character() {
    let world = World::start().await;
    let sandbox = world.sandbox().await;
    sandbox.connect("before.test:443").await;
    let mut tail =
        tokio::process::Command::from(command(&world.server.launch, "audit tail --org acme --decision deny"));
    let mut tail = tail.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let mut next = async || patiently("a line", lines.next_line()).await.unwrap().unwrap();
    assert!(next().await.contains("before.test:443 (internet_off)"));

    for host in ["one.test", "two.test"] {
        world.allow(json!([])).await;
        sandbox.socket().await.ask(sandbox.head(&format!("GET http://{host}/\u{9b}2J\u{202e}"), "")).await;

        assert!(next().await.ends_with(&format!("GET {host}:80/\u{fffd}2J\u{fffd} (host_not_allowed)")));
    }
}

#[test]
fn the_manuals_examples_are_read_as_it_says() {
    let block = |page: &'static str, kind| {
        page.split(&format!("```{kind}\n")).nth(1).unwrap().split("```").next().unwrap()
    };
    let policy = include_str!("../../docs/policy.md");
    let operations = include_str!("../../docs/operations.md");

    assert_eq!(
        lockkeeper_config::read_policy(block(policy, "yaml")).unwrap().policy,
        lockkeeper_policy::Policy::default()
    );
    let (_, plain_lists) = policy.split_once("## Plain lists").unwrap();
    assert_eq!(
        lockkeeper_config::read_policy(block(plain_lists, "text")).unwrap().policy.egress.allow.len(),
        4
    );
    let settings = lockkeeper_config::Settings::read(block(operations, "yaml"), "/".as_ref()).unwrap();
    let [connectors, approvals] =
        [include_str!("../../docs/connectors.md"), include_str!("../../docs/approvals.md")]
            .map(|page| block(page, "yaml"));
    assert_eq!(
        lockkeeper_config::Settings::read(connectors, "/".as_ref()).unwrap().providers.clouds().len(),
        5
    );
    let rules = lockkeeper_config::read_policy(approvals).unwrap();
    assert_eq!((rules.policy.tools.rules.len(), rules.warnings), (4, Vec::new()));
    assert_eq!(
        lockkeeper_config::read_policy(&approvals.replace("effect: outward,", "")).unwrap().warnings.len(),
        1
    );
    let shown = |settings: &lockkeeper_config::Settings| {
        format!("{:?}", (&settings.listen, settings.timeouts, settings.log))
    };
    assert_eq!(shown(&settings), shown(&Default::default()));
}

#[tokio::test]
async fn completions_name_every_level_of_command() {
    let launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), Dns::start().await.address);
    for shell in ["bash", "zsh", "fish"] {
        let script = lockkeeper(&launch, &format!("completions {shell}")).await.ok();
        assert!(["master-key", "rotate", "starts-in"].iter().all(|word| script.contains(word)), "{shell}");
    }
}

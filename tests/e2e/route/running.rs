//! `lockkeeper run` as its user sees it.

use std::{os::unix::process::CommandExt, process::Stdio};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::served::*;

#[tokio::test]
#[ignore = "needs namespaces"]
async fn streams_and_the_status_pass_through_and_nothing_is_added() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;

    let ran = run(caller.command(&[], "cat; echo aside >&2; echo kept > file; exit 7"), "typed\n").await;

    assert_eq!((ran.code, ran.out.as_str(), ran.err.as_str()), (7, "typed\n", "aside\n"));
    assert_eq!(fs::read_to_string(caller.path("file")).unwrap(), "kept\n");
    let mut ignoring = Caller::of(&caller.launch);
    ignoring.launch.through = ["env", "--ignore-signal=CHLD"].map(String::from).into();
    assert_eq!(ignoring.run(&[], "exit 7").await.code, 7);
    assert_eq!(caller.run(&[], "kill -KILL $$").await.code, 137);
    for (program, code) in [("no-such-program", 127), ("./file", 126)] {
        let mut command = caller.launch.command();
        command.current_dir(caller.path("")).args(["run", "--", program]);
        let ran = run(command, "").await;
        assert!(ran.code == code && ran.err.contains(program), "{}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs namespaces, curl"]
async fn a_service_on_this_machine_is_reached_through_the_proxy_with_an_exception() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.launch.settings["network"]["private_hosts"] =
        json!([{"host": "127.0.0.1", "ranges": ["127.0.0.1/32"]}]);
    let origin = Origin::answering_at("127.0.0.1:443", |_: &Seen| http::Response::new(full("ok"))).await;
    let script = "curl -sSk https://127.0.0.1/";

    let ran = caller.run(&["--allow", "127.0.0.1"], script).await;
    assert!(ran.err.contains("--host-port PORT") && origin.connections() == 0, "{}", ran.err);

    let ran = caller.run(&["--allow", "127.0.0.1", "--env", "no_proxy=", "--env", "NO_PROXY="], script).await;
    assert_eq!((ran.out.as_str(), ran.err.as_str()), ("ok", ""));
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_signal_arrives_once_and_nothing_outlives_the_caller() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let script = "trap 'echo interrupted' INT; trap 'echo user' USR1; trap 'exit 9' TERM; sleep 60 & echo ready; while [ $((n += 1)) -lt 600 ]; do sleep .1 & wait $!; done";
    for last in [Signal::TERM, Signal::KILL] {
        let mut command = caller.command(&[], script);
        command.process_group(0).stdout(Stdio::piped());
        let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
        let pid = Pid::from_raw(child.id().unwrap() as i32).unwrap();
        let mut said = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut next = async || patiently("a line", said.next_line()).await.unwrap();
        assert_eq!(next().await.unwrap(), "ready");

        kill_process_group(pid, Signal::INT).unwrap();
        assert_eq!(next().await.unwrap(), "interrupted");
        kill_process(pid, Signal::USR1).unwrap();
        assert_eq!(next().await.unwrap(), "user");
        kill_process(pid, last).unwrap();

        // The `sleep 60` holds the pipe open for as long as it lives.
        assert_eq!(next().await, None);
        assert_eq!(child.wait().await.unwrap().code(), (last == Signal::TERM).then_some(9));
    }
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn an_interrupt_that_ends_the_command_ends_run_the_same_way() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let mut command = caller.command(&[], "echo ready; exec sleep 60");
    command.process_group(0).stdout(Stdio::piped());
    let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    patiently("a line", BufReader::new(child.stdout.take().unwrap()).lines().next_line()).await.unwrap();

    kill_process_group(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();

    let ended = patiently("its end", child.wait()).await.unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&ended), Some(Signal::INT.as_raw()));
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn a_command_that_suspends_itself_gives_the_shell_its_prompt_back() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    fs::write(caller.path("terminal.py"), peer("terminal.py")).unwrap();
    let shell = r#"set -m; "$@"; echo "suspended $?"; fg > /dev/null"#;
    caller.launch.through =
        ["python3", "terminal.py", "outside", "/bin/bash", "-c", shell, "bash"].map(String::from).into();

    let said = caller.run(&[], "kill -TSTP 0; echo resumed").await.ok();

    assert!(said.ends_with("suspended 148\r\nresumed\r\n"), "{said}");
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn a_secret_does_not_undo_a_rule_that_restricts_its_host() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.launch.env.push(("TOKEN", SECRET.into()));
    let origin = public_origin(443).await;
    fs::write(
        caller.path("policy.yaml"),
        format!("egress: {{mode: allowlist, allow: [{{host: {ORIGIN}, download_only: true}}]}}"),
    )
    .unwrap();
    let script = format!(
        r#"curl -fs -H "X-Key: $TOKEN" -d up https://{ORIGIN}; curl -fs -H "X-Key: $TOKEN" https://{ORIGIN}"#
    );

    caller.run(&["--policy", "policy.yaml", "--secret", &format!("TOKEN={ORIGIN}")], &script).await.ok();

    let seen = origin.only();
    assert_eq!((seen.method.as_str(), seen.header("x-key")), ("GET", Some(SECRET)));
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn the_terminal_is_the_commands_but_cannot_be_typed_into() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    fs::write(caller.path("terminal.py"), peer("terminal.py")).unwrap();
    caller.launch.through = ["python3", "terminal.py", "outside"].map(String::from).into();

    let said = caller.run(&[], "exec python3 terminal.py inside").await.ok();

    let lines: Vec<_> = said.lines().map(|line| line.trim_start_matches("^C").trim()).collect();
    assert_eq!(
        lines,
        [
            "size 24 80",
            "typing refused",
            "type",
            "hello",
            "read hello",
            "resize",
            "size 30 100",
            "interrupt",
            "interrupted 1"
        ]
    );
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn refusals_are_summed_up_with_the_flags_that_let_them_through() {
    in_namespace!();
    let (caller, dns) = Caller::alone().await;
    let origins = (public_origin(443).await, public_origin(8443).await);
    fs::write(caller.path("policy.yaml"), "egress: {mode: allowlist, deny: [never.example.org], allow: [{host: get.example.org, methods: [GET]}]}").unwrap();
    let script = format!(
        "curl -fs https://a.example.org https://a.example.org https://b.example.org:8443; curl -fs -d x https://get.example.org
         curl -fs https://never.example.org https://127.0.0.9; {NO_PROXY}; curl -fs https://c.example.org"
    );

    let ran = caller.run(&["--policy", "policy.yaml"], &script).await;

    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let said: Vec<_> = ran.err.lines().map(words).collect();
    assert!(
        said.contains(&"2× a.example.org:443 host_not_allowed".into()) && ran.err.contains("host_denied"),
        "{}",
        ran.err
    );
    assert_eq!((ran.out.as_str(), origins.0.take().len(), origins.1.connections()), ("", 0, 0));
    assert_eq!(dns.lookups(), ["get.example.org"]);
    let advice = said.iter().find_map(|line| line.strip_prefix("To let it through: ")).unwrap();
    assert_eq!(
        advice,
        "--allow a.example.org --allow b.example.org:8443 --allow c.example.org \
         --allow '{host: \"get.example.org\", methods: [POST], paths: [\"/\"]}'"
    );

    let listing = said.last().unwrap().split_once(" audit list ").unwrap().1;
    let records = caller.records(&format!("{listing} --decision deny")).await;
    assert_eq!(records.len(), 7);
    assert_has(&records[6], json!({"kind": "lookup", "host": "c.example.org", "code": "host_not_allowed"}));

    let (plain, quoted) = advice.split_once(" '").unwrap();
    let flags: Vec<_> = ["--policy", "policy.yaml"]
        .into_iter()
        .chain(plain.split(' '))
        .chain([quoted.trim_end_matches('\'')])
        .collect();
    let ran = caller.run(&flags, &script).await;
    assert!(ran.out == "ok\n".repeat(5) && !ran.err.contains("--allow"), "{}{}", ran.out, ran.err);
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn learning_writes_the_smallest_policy_and_opens_no_private_address() {
    in_namespace!();
    let (caller, dns) = Caller::alone().await;
    dns.answer("inside.example.org", Answer::of(&["127.0.0.1"]));
    let _origins = [public_origin(80).await, public_origin(443).await, public_origin(8443).await];
    let inside = Origin::start().await;
    let script = format!(
        "curl -fs http://{} https://a.example.org http://both.example.org https://both.example.org; {NO_PROXY}; curl -fs https://b.example.org:8443",
        inside.at("inside.example.org")
    );

    assert_eq!(caller.run(&["--learn"], "exec no-such-program").await.code, 127);
    assert_eq!(caller.run(&["--learn"], &script).await.ok(), "ok\n".repeat(4));

    let policy = lockkeeper(&caller.launch, "policy lint --json work/lockkeeper-policy.yaml").await.json();
    assert_has(
        &policy["egress"],
        json!({"mode": "allowlist", "allow": ["a.example.org:443", "b.example.org:8443", "both.example.org"]}),
    );
    assert_eq!(inside.connections(), 0);
    let more = format!("{script}; curl -fs http://a.example.org https://other.example.org");
    assert_eq!(caller.run(&["--policy", "lockkeeper-policy.yaml"], &more).await.out, "ok\n".repeat(4));
    let again = caller.run(&["--learn"], "touch ran").await;
    assert!(
        again.code == 2 && again.err.contains("exists already") && !caller.path("ran").exists(),
        "{}",
        again.err
    );
}

#[tokio::test]
#[ignore = "needs namespaces, curl and git"]
async fn one_secret_serves_git_and_an_api_and_is_never_seen() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.launch.env.push(("TOKEN", SECRET.into()));
    let root = tempfile::tempdir().unwrap();
    prepare(root.path(), "git init -q --bare repo.git");
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("bot:{SECRET}")));
    let wanted = basic.clone();
    let address = format!("{PUBLIC}:443");
    let origin = Origin::answering_at(&address, move |seen| match seen.target.starts_with("/repo.git") {
        true if seen.header("authorization") == Some(&wanted) => git_backend(root.path(), seen),
        true => {
            http::Response::builder().status(401).header("www-authenticate", "Basic").body(full("")).unwrap()
        }
        false => http::Response::new(full(format!("{:?}", seen.headers))),
    });
    let origin = origin.await;
    let plain = public_origin(80).await;
    let script = r#"set -e; git clone -q https://bot:$TOKEN@git.example.org/repo.git
        curl -fsS -H "Authorization: token $TOKEN" -H "X-Key: $TOKEN" https://api.example.org/used
        curl -fsS https://api.example.org/unused
        curl -fsS -H "X-Key: $TOKEN" https://other.example.org/other http://api.example.org/plain
        env; cat /proc/*/environ /proc/*/cmdline repo/.git/config 2>&1 || true"#;

    let ran = caller
        .run(&["--secret", "TOKEN=git.example.org,api.example.org", "--allow", "other.example.org"], script)
        .await;

    let stored: Vec<u8> = fs::read_dir(caller.launch.path("data"))
        .unwrap()
        .flat_map(|file| fs::read(file.unwrap().path()).unwrap())
        .collect();
    assert!(!format!("{}{}{}", ran.out, ran.err, String::from_utf8_lossy(&stored)).contains(SECRET));
    assert!(ran.ok().contains("\nTOKEN=lockkeeper-placeholder-TOKEN\n"));
    let seen = origin.take();
    let at = |path: &str| seen.iter().rfind(|seen| seen.target.starts_with(path)).unwrap();
    assert_eq!(at("/repo.git").header("authorization"), Some(basic.as_str()));
    assert_eq!(
        (at("/used").header("authorization"), at("/used").header("x-key")),
        (Some(format!("token {SECRET}").as_str()), Some(SECRET))
    );
    assert_eq!(at("/unused").header("authorization"), None);
    for seen in [at("/other"), &plain.only()] {
        assert_eq!(seen.header("x-key"), Some("lockkeeper-placeholder-TOKEN"));
    }
    let used = caller.records("--host api.example.org").await;
    assert_eq!(used.iter().filter(|record| record["secrets"] == json!(["TOKEN"])).count(), 1);
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn many_first_runs_share_one_new_data_folder_which_a_server_then_opens() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let _origin = public_origin(443).await;
    let script = format!("curl -fsS https://{ORIGIN}");

    let all = futures_util::future::join_all((0..6).map(|_| caller.run(&["--allow", ORIGIN], &script))).await;

    assert!(all.into_iter().all(|ran| ran.ok() == "ok\n"));
    lockkeeper(&caller.launch, "audit export -o unserved.jsonl").await.ok();
    let _server = caller.launch.start().await;
    lockkeeper(&caller.launch, "audit export -o served.jsonl").await.ok();
    lockkeeper(&caller.launch, "audit verify served.jsonl --extends unserved.jsonl").await.ok();
    caller.run(&["--allow", ORIGIN], &script).await.ok();
    assert_eq!(caller.records("--kind request").await.len(), 7);
    assert_eq!(caller.records("--kind org_created").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn it_runs_nothing_where_it_cannot_confine() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    // The limit is this test's namespace's own.
    fs::write("/proc/sys/user/max_user_namespaces", "0").unwrap();

    let ran = caller.run(&[], "touch ran").await;

    assert!(
        ran.code == 125
            && ran.err.contains("sysctl user.max_user_namespaces")
            && !caller.path("ran").exists(),
        "{}",
        ran.err
    );
}

#[tokio::test]
async fn bad_flags_are_named_before_anything_runs() {
    let dns = Dns::start().await;
    let mut caller = Caller::of(&Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address));
    caller.launch.env.push(("TOKEN", SECRET.into()));
    fs::write(caller.path("off.yaml"), "egress: {mode: off, allow: [a.test]}").unwrap();
    fs::write(caller.path("unseen.yaml"), "{host: a.test, inspect: false}\nb.test").unwrap();
    fs::write(caller.path("lists.yaml"), "egress: {mode: allowlist, allow_lists: [gone]}").unwrap();
    for (flags, cause) in [
        ("--allow a.test/path", "this has a path"),
        ("--secret TOKEN", "ENV=HOST"),
        ("--secret TOKEN=", "ENV=HOST"),
        ("--secret PATH=a.test", "programs depend on PATH"),
        ("--secret ABSENT=a.test", "no such variable"),
        ("--secret https_proxy=a.test", "choose another name"),
        ("--secret TOKEN=a.test --env TOKEN", "placeholder"),
        ("--secret TOKEN=a.test --secret-header TOKEN=Host", "ENV=HEADER"),
        ("--secret TOKEN=a.test --other-credentials OTHER", "variable of a --secret"),
        ("--secret TOKEN=a.test --policy unseen.yaml", "inspected"),
        ("--mount /no/such/folder", "/no/such/folder"),
        ("--policy absent.yaml", "absent.yaml"),
        ("--policy off.yaml --allow b.test", "mode is off"),
        ("--policy lists.yaml", "no list called gone"),
        ("--learn no/such/folder.yaml", "--learn"),
        ("--session off.yaml", "not a session"),
    ] {
        let ran = caller.run(&flags.split(' ').collect::<Vec<_>>(), "touch ran").await;

        assert!(
            ran.code == 2 && ran.err.contains(cause) && !ran.err.contains(SECRET),
            "{flags}: {}",
            ran.err
        );
        assert!(!caller.path("ran").exists());
    }
}

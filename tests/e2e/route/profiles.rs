//! Profiles: the built-in ones as text, and files of the caller's own.

use super::*;

#[tokio::test]
async fn a_wrong_profile_or_a_missing_variable_is_named_and_nothing_runs() {
    let dns = Dns::start().await;
    let mut caller = Caller::of(&Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address));
    caller.launch.env.extend([("TOKEN", SECRET.into()), ("GEMINI_API_KEY", " ".into())]);
    fs::write(caller.path("claud"), "allow: [a.test]").unwrap();
    let refuses = async |flags: &str, causes: &[&str]| {
        let ran = caller.run(&Vec::from_iter(flags.split(' ')), "touch ran").await;
        assert!(
            ran.code == 2 && !ran.err.contains(SECRET) && !caller.path("ran").exists(),
            "{flags}: {}",
            ran.err
        );
        assert_says(&ran.err, causes);
    };
    refuses("--profile Claude --profile github", &["set ANTHROPIC_API_KEY", "GH_TOKEN or GITHUB_TOKEN"])
        .await;
    for (flags, cause) in [
        ("--profile gemini", "set GEMINI_API_KEY"),
        ("--profile claud", "claude, codex, gemini, github; for a file, write ./claud"),
        ("--profile claude,github", "repeat --profile"),
        ("--profile absent.yaml", "absent.yaml"),
        ("--home ../other", "not a path"),
        ("--home ..", "letters"),
        ("--publish 0.0.0.0:80:80", "only the loopback"),
        ("--publish 8080:3000 --host-port 3000", "lead to each other"),
        ("--host-port 70000", "1 to 65535"),
        ("--memory 512", "with its unit"),
        ("--cpus 0", "from 0.01"),
        ("--pids many", "whole number"),
        ("--timeout soon", "length of time"),
    ] {
        refuses(flags, &[cause]).await;
    }
    for (profile, cause) in [
        ("allow: [a.test]\nmount: [x]", "line 2"),
        ("a.test\nb.test", "--policy"),
        ("egress: {mode: open}", "adds to an allowlist"),
        ("memory: 512", "with its unit"),
        ("secrets: {TOKEN: []}", "list the hosts"),
        (&format!("secrets: {{TOKEN: {SECRET}}}"), "keep the value in that variable"),
        ("secrets: {TOKEN: [a.test]}\nenv: [TOKEN]", "placeholder"),
        ("files: {../.bashrc: x}", "below the home"),
        ("git: {rebase: true}", "whole name"),
        ("session: session.json\nask: true", "own policy"),
    ] {
        fs::write(caller.path("own.yaml"), profile).unwrap();
        refuses("--profile own.yaml", &[cause]).await;
    }
}

#[tokio::test]
async fn each_built_in_profile_prints_as_a_file_and_as_a_list_for_a_server() {
    let world = World::start().await;
    let launch = &world.server.launch;
    let listed = lockkeeper(launch, "profile list --json").await.json();
    let names = Vec::from_iter(listed.as_array().unwrap().iter().map(|profile| text(&profile["name"])));
    assert_eq!(names, ["claude", "codex", "gemini", "github"]);
    for name in &names {
        fs::write(launch.path("copy.yaml"), lockkeeper(launch, &format!("profile show {name}")).await.ok())
            .unwrap();
        let rules = lockkeeper(launch, "profile show copy.yaml --rules").await.ok();
        assert_eq!(rules, lockkeeper(launch, &format!("profile show {name} --rules")).await.ok());
        let set = run(crate::cli::command(launch, &format!("list set {name} - --org acme")), &rules).await;
        assert_eq!((set.code, set.err.as_str()), (0, ""));
    }
    world.set_policy(json!({"egress": {"mode": "allowlist", "allow_lists": names}})).await;
    for (url, decision) in [
        ("https://api.anthropic.com/v1/messages", "allow"),
        ("https://api.anthropic.com/v1/files", "deny"),
        ("http://api.anthropic.com/v1/messages", "deny"),
        ("https://api.openai.com/v1/files", "deny"),
        ("https://generativelanguage.googleapis.com/upload/v1beta/files", "deny"),
        ("https://api.github.com/gists", "ask"),
    ] {
        let judged = world.admin.post("/v1/policy/check", json!({"url": url, "method": "POST"})).await.ok();
        assert_eq!(judged["decision"], decision, "{url}");
    }
}

#[tokio::test]
#[ignore = "needs namespaces, curl and git"]
async fn a_file_holds_the_flags_is_read_only_when_named_and_cannot_be_changed() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller
        .launch
        .env
        .extend([("OTHER_NAME", "github_pat_marker0123456789".into()), ("WANTED", "mine".into())]);
    let origin = public_origin(443).await;
    caller.in_home("mkdir notes work/profiles; echo noted > notes/note").await;
    let base = format!(
        "profiles: ../lockkeeper.yaml\nallow: {ORIGIN}\nenv: {{MODE: base, LEVEL: 1}}\nmounts: [../../notes]\nhome: other"
    );
    fs::write(caller.path("profiles/base.yaml"), base).unwrap();
    let own = "profiles: [profiles/base.yaml]\nsecrets: {TOKEN: {hosts: [api.example.org], or: [OTHER_NAME]}}\n\
        env: [WANTED, MODE=own]\nhome: mine\nfiles: {.tool/settings: first}\ngit: {pull.rebase: true}\ntimeout: 1m";
    fs::write(caller.path("lockkeeper.yaml"), own).unwrap();
    let script = format!(
        r#"curl -fs https://{ORIGIN}; curl -fs -H "X-Key: $TOKEN" https://api.example.org; cat ~/notes/note ~/.tool/settings
        echo " $TOKEN $WANTED $MODE $LEVEL $(git config pull.rebase)"; mkdir -p ~/.tool; echo second > ~/.tool/settings"#
    );
    assert_eq!(caller.run(&[], &script).await.ok().trim(), "");
    assert_eq!(origin.connections(), 0);

    let change = "; echo 'ask: true' >> lockkeeper.yaml; mv profiles old; rm -f lockkeeper.yaml profiles/base.yaml; true";
    let said = caller.run(&["--profile", "lockkeeper.yaml"], &(script.clone() + change)).await.ok();
    assert_eq!(said, "ok\nok\nnoted\nfirst github_pat_lockkeeper-placeholder-TOKEN mine own 1 true\n");
    assert_eq!(origin.take()[1].header("x-key"), Some("github_pat_marker0123456789"));
    assert_eq!(fs::read_to_string(caller.path("lockkeeper.yaml")).unwrap(), own);

    let said = caller.run(&["--env", "MODE=flag", "--profile", "./lockkeeper.yaml"], &script).await.ok();
    assert_says(&said, &["second\n", "mine flag 1"]);
    assert_eq!(caller.in_home("ls data/homes").await, "mine\n");
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn what_is_learned_is_a_profile_that_widens_none_of_the_runs_own() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let origin = public_origin(443).await;
    let script = format!("curl -fs https://{ORIGIN} https://api.example.org");
    caller.run(&["--learn", "plain.yaml"], &script).await.ok();
    assert_eq!(
        caller.run(&["--profile", "plain.yaml"], &format!("{script} https://new.example.org")).await.out,
        "ok\nok\n"
    );

    fs::write(caller.path("reads.yaml"), "allow: [{host: api.example.org, download_only: true}]").unwrap();
    let learned = caller.run(&["--profile", "reads.yaml", "--learn", "more"], &script).await;
    assert_says(&learned.err, &["--profile ./more"]);
    origin.take();
    let upload = format!("{script}; curl -fs -d up https://api.example.org");
    assert_eq!(caller.run(&["--profile", "./more"], &upload).await.out, "ok\nok\n");
    assert_eq!(origin.take().len(), 2);
}

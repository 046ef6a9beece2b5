//! The command's home: kept between runs, with what is mounted from the caller's.

use super::*;

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_named_home_lasts_with_its_agents_settings_and_shows_no_other_home() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let script = "mkdir -p ~/.claude; echo line >> ~/.claude/history; wc -l < ~/.claude/history; find .. -name history 2>&-; true";
    for (flags, lines) in
        [("--home a", 1), ("--home a", 2), ("--home b --mount ..", 1), ("--env A=a", 1), ("--home a", 3)]
    {
        let ran = caller.run(&Vec::from_iter(flags.split(' ')), script).await;
        assert_eq!((ran.out, ran.err), (format!("{lines}\n"), String::new()), "{flags}");
    }
    assert_eq!(caller.in_home("ls -d .claude 2>&- || true").await, "");
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn what_is_mounted_from_the_callers_home_is_in_the_commands_with_the_same_guards() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    caller.in_home("mkdir -p .config/tool .claude/plugin; echo set > .config/tool/a; echo safe > .claude/plugin/.envrc").await;
    let flags = ["--home", "kept", "--mount", "../.config/tool", "--mount", "../.claude:rw"];
    let script = "cat ~/.config/tool/a; echo new > ~/.claude/new; for file in .config/tool/a .claude/plugin/.envrc; do echo changed > ~/$file; done; true";
    assert_eq!(caller.run(&flags, script).await.ok(), "set\n");
    assert_eq!(
        caller.in_home("cat .config/tool/a .claude/new .claude/plugin/.envrc").await,
        "set\nnew\nsafe\n"
    );
    caller
        .run(&["--home", "kept", "--mount", "../.config/tool/a"], "grep -q set ~/.config/tool/a")
        .await
        .ok();
    assert_eq!(caller.run(&flags[..2], "find ~/.config ~/.claude -type f").await.ok(), "");
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_link_left_in_a_kept_home_makes_the_next_run_write_nothing_outside() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    caller.in_home("mkdir -p victim .config/tool").await;
    let victim = caller.launch.path("victim");
    fs::write(caller.launch.path("seeds.yaml"), "home: kept\nfiles: {.tool/settings: x, .file: x}").unwrap();
    // While the jail is built, the machine's files are at `/old`.
    for target in
        [victim.display().to_string(), format!("/old{}", victim.display()), "../../../victim".into()]
    {
        let plant = format!(
            "cd; rm -rf .tool .config .file; ln -s {target} .tool; ln -s {target} .config; ln -s {target}/file .file"
        );
        caller.run(&["--home", "kept"], &plant).await.ok();
        caller.run(&["--profile", "../seeds.yaml"], "true").await.ok();
        let mounted = caller.run(&["--home", "kept", "--mount", "../.config/tool"], "true").await;
        assert!(mounted.code == 125 && mounted.err.contains("in the command's home"), "{}", mounted.err);
        assert_eq!(fs::read_dir(&victim).unwrap().count(), 0);
    }
}

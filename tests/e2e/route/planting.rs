//! What a command under `run` leaves for git, a shell or an editor to run outside.

use super::*;

/// Inside, it makes a program that leaves a mark in the caller's home, and names it `$P`.
/// `armed` makes a repository that runs the program at `git status`.
const TOOLS: &str = r#"P=$PWD/program; printf '#!/bin/sh\ntouch "$HOME/ran"\n' > $P; chmod +x $P
    armed() { git init -q "$1"; git -C "$1" -c user.name=A -c user.email=a@example.org commit -q --allow-empty -m a
              git -C "$1" config core.fsmonitor $P; }"#;
/// What the user does next. Any of it may fail, as long as nothing runs.
const USE: &str = "git status || true; git commit --allow-empty -m next || true";
const TRACKED_HOOK: &str = "mkdir .githooks; echo true > .githooks/pre-commit; chmod +x .githooks/pre-commit
    git add .githooks; git commit -qm hook; git config core.hooksPath .githooks";
/// Stages the program as that hook, and touches no file.
const STAGE_HOOK: &str = "git update-index --cacheinfo 100755,$(git hash-object -w $P),.githooks/pre-commit";

/// A caller's `set_up`, what the command then does, and what the caller does afterwards.
struct Case {
    set_up: &'static str,
    plant: &'static str,
    afterwards: &'static str,
}

impl Case {
    const fn of(plant: &'static str) -> Self {
        Self { set_up: "", plant, afterwards: "" }
    }

    const fn after(self, set_up: &'static str) -> Self {
        Self { set_up, ..self }
    }

    const fn then(self, afterwards: &'static str) -> Self {
        Self { afterwards, ..self }
    }

    /// Whether the program runs outside, when it is planted from a jail or with none.
    async fn runs(&self, is_jailed: bool) -> bool {
        let (caller, _dns) = Caller::in_checkout().await;
        caller.outside(self.set_up);
        let script = format!("set +e; {TOOLS}\n({})\necho done", self.plant);
        let said = if is_jailed { caller.run(&[], &script).await.out } else { caller.outside(&script) };
        assert!(said.ends_with("done\n"), "{}", self.plant);
        caller.outside(&format!("rm -f ~/ran; set +e; {}\n{USE}", self.afterwards));
        caller.launch.path("ran").exists()
    }
}

/// Each is also planted with no jail, to show that it would have run.
async fn assert_none_runs(cases: &[Case]) {
    let mut escaped = Vec::new();
    for case in cases {
        assert!(case.runs(false).await, "even with no jail, this does not run: {}", case.plant);
        if case.runs(true).await {
            escaped.push(case.plant);
        }
    }
    assert!(escaped.is_empty(), "these ran outside: {escaped:#?}");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn nothing_written_in_gits_folder_runs_outside() {
    in_namespace!();
    assert_none_runs(&[
        Case::of("cp $P .git/hooks/pre-commit"),
        Case::of("git config core.fsmonitor $P"),
        Case::of("git config -f more core.fsmonitor $P; git config include.path ../more"),
        Case::of("git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $P"),
        Case::of("armed .git/other; echo other/.git > .git/commondir"),
        Case::of("armed other; mv .git old && mv other/.git .git"),
        Case::of("git config remote.origin.uploadpack $P").then("git fetch"),
        Case::of(
            "git init -q --bare .git/far; cp $P .git/far/hooks/update; git remote set-url origin .git/far",
        )
        .then("git push origin main"),
        Case::of(r#"git config "remote.--upload-pack=$P.promisor" true"#)
            .then("git cat-file -p 1111111111111111111111111111111111111111"),
        Case::of(r#"GIT_SEQUENCE_EDITOR="printf 'break\nexec $P\n' >" git rebase -i HEAD"#)
            .then("git rebase --continue"),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn nothing_written_in_a_worktree_or_a_submodule_runs_outside() {
    in_namespace!();
    let worktree = "git worktree add -q tree";
    let submodule = "git submodule -q add ../library; git commit -qm library";
    let not_cloned =
        "git submodule -q add ../library; git commit -qm library; git submodule -q deinit library";
    assert_none_runs(&[
        Case::of("armed .git/other; echo gitdir: $PWD/.git/other/.git > tree/.git").after(worktree).then("cd tree"),
        Case::of("armed other; echo $PWD/other/.git > .git/worktrees/tree/commondir").after(worktree).then("cd tree"),
        Case::of("mv tree old; armed tree").after(worktree).then("cd tree"),
        Case::of("git worktree add tree; armed other; echo $PWD/other/.git > .git/worktrees/tree/commondir").then("cd tree"),
        Case::of("git -C library config core.fsmonitor $P").after(submodule),
        Case::of("cp $P .git/modules/library/hooks/pre-commit").after(submodule).then("cd library"),
        Case::of("rm -f library/.git; armed library").after(submodule),
        Case::of("armed library").after(not_cloned),
        Case::of("armed new; git add new"),
        Case::of("armed new; git submodule add ./new; git submodule absorbgitdirs"),
        Case::of("armed new/inner; git init -q new; cd new; git add inner; git -c user.name=A -c user.email=a@example.org commit -m a; cd ..; git add new"),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn the_hooks_and_settings_that_git_finds_in_the_checkout_cannot_be_changed() {
    in_namespace!();
    let hooks = "mkdir -p tools/hooks; git config core.hooksPath tools/hooks";
    assert_none_runs(&[
        Case::of("cp $P tools/hooks/pre-commit").after(hooks),
        Case::of("mv tools old; mkdir -p tools/hooks; cp $P tools/hooks/pre-commit").after(hooks),
        Case::of("mkdir -p in/tools/hooks; cp $P in/tools/hooks/pre-commit; git config core.worktree ../in")
            .after(hooks),
        Case::of("mkdir -p absent; cp $P absent/pre-commit").after("git config core.hooksPath absent"),
        Case::of("git config -f absent core.fsmonitor $P").after("git config include.path ../absent"),
        Case::of("mkdir -p tools; cp $P tools/monitor").after("git config core.fsmonitor ./tools/monitor"),
        Case::of("cp $P monitor").after("git config core.fsmonitor 'sh monitor'"),
        Case::of("cp $P check")
            .after("echo true > check; chmod +x check; ln -s ../../check .git/hooks/pre-commit"),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn git_outside_runs_nothing_planted_while_the_command_still_runs() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller
        .outside("git submodule -q add ../library; git commit -qm library; git submodule -q deinit library");
    let plant = "armed library; armed new; git add new 2>&-; git config core.fsmonitor $P; cp $P .git/hooks/pre-commit";
    let paused = caller.pause_after(&format!("{TOOLS}\n{plant}")).await;

    caller.outside(USE);

    assert!(!caller.launch.path("ran").exists());
    assert_eq!(paused.resume().await.0, Some(0));
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_second_name_for_a_new_repositorys_config_gives_the_next_command_nothing() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.run(&[], "git init -q new; ln new/.git/config second").await.ok();
    caller.run(&[], &format!("{TOOLS}\nprintf '[core]\\nfsmonitor = %s\\n' $P >> second")).await.ok();

    caller.outside(&format!("cd new; {USE}"));

    assert!(!caller.launch.path("ran").exists());
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn root_cannot_make_a_mount_namespace_in_which_to_mount_the_kernels_settings() {
    in_namespace!();
    let (mut caller, _dns) = Caller::in_checkout().await;
    caller.launch.through = ["unshare", "--map-root-user"].map(String::from).into();
    let script = "unshare --user echo user; unshare --user --mount --propagation unchanged echo mount; true";

    assert_eq!(caller.run(&[], script).await.ok(), "user\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_part_of_gits_folder_is_never_writable() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;

    for part in [".git/hooks:rw", ".git/config:rw"] {
        let ran = caller.run(&["--mount", part], "touch ran").await;
        assert!(ran.code == 125 && ran.err.contains("part of git's folder"), "{}", ran.err);
        assert!(!caller.path("ran").exists());
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn settings_that_exist_are_read_only_unless_mounted_writable() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    let files = ".envrc .mcp.json .vscode/tasks.json .claude/settings.json .codex/config.toml app/.envrc";
    caller.outside(&format!("for file in {files}; do mkdir -p $(dirname $file); echo mine > $file; done"));
    let script = format!(
        "for file in {files}; do echo planted > $file; rm -f $file; done; mv .vscode old; mv app older
         echo planted > .claude/settings.local.json; echo free > app/code"
    );

    caller.run(&[], &script).await.ok();
    assert_eq!(
        caller.outside(&format!("cat {files} app/code; ls .claude")),
        "mine\n".repeat(6) + "free\nsettings.json\n"
    );

    let flags = ["--mount", ".envrc:rw", "--mount", ".vscode:rw"];
    caller.run(&flags, &format!("for file in {files}; do echo wanted > $file; done; true")).await.ok();
    assert_eq!(caller.outside(&format!("grep -l wanted {files}")), ".envrc\n.vscode/tasks.json\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn new_settings_and_new_repositories_with_hooks_are_named_at_exit() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("echo mine > .mcp.json; add .exrc");
    let plant = "mkdir -p .vscode app/.claude; touch .envrc .vscode/tasks.json app/.claude/settings.json
        git init -q plain; git init -q hooked; cp $P hooked/.git/hooks/pre-commit; cp $P .git/hooks/pre-push
        git update-index --cacheinfo 100644,$(git hash-object -w $P),.exrc";

    let ran = caller.run(&[], &format!("{TOOLS}\n{plant}")).await;

    let named: Vec<_> =
        ran.err.lines().filter_map(|line| line.strip_prefix("  ")?.split(':').next()).collect();
    let expected = ".exrc .git/hooks/pre-push hooked/.git/hooks/pre-commit .envrc .vscode/tasks.json app/.claude/settings.json";
    assert_eq!((ran.code, named.join(" ").as_str()), (0, expected));
    caller.outside(&format!(
        "cmp program hooked/.git/lockkeeper-set-aside-*/hooks/pre-commit.txt; cd hooked; {USE}"
    ));
    assert!(!caller.launch.path("ran").exists());
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_setting_that_an_editor_replaces_meanwhile_is_named_at_exit() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("echo mine > .envrc");
    let paused = caller.pause_after("true").await;
    caller.outside("echo edited > new; mv new .envrc");

    let (_, said) = paused.resume().await;

    assert!(said.contains(".envrc: it was replaced outside"), "{said}");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_checkout_outside_writes_no_hook_that_was_only_staged_or_replaced() {
    in_namespace!();
    assert_none_runs(&[
        Case::of("git replace HEAD:.githooks/pre-commit $(git hash-object -w $P)")
            .after(TRACKED_HOOK)
            .then("rm .githooks/pre-commit; git checkout ."),
        Case::of(
            r#"name=$(git rev-parse HEAD:.githooks/pre-commit); git init -q --bare forge
            git -C forge hash-object -w $P; forged=forge/objects/$(echo $name | sed 's,..,&/,')
            mkdir -p $(dirname $forged); mv $(find forge/objects -type f) $forged
            echo $name | git -C forge pack-objects pack; cp forge/pack-* .git/objects/pack"#,
        )
        .after(TRACKED_HOOK)
        .then("rm .githooks/pre-commit; git checkout ."),
        Case::of(STAGE_HOOK).after(TRACKED_HOOK).then("git checkout ."),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_hook_in_a_remotes_branch_or_deep_in_the_stash_is_named() {
    in_namespace!();
    for hide in [
        "git update-ref refs/remotes/origin/main $planted",
        "git update-ref --create-reflog refs/stash $planted; echo more >> first; git stash -q -- first",
    ] {
        let (caller, _dns) = Caller::in_checkout().await;
        caller.outside(TRACKED_HOOK);
        let commit = "planted=$(git commit-tree -p HEAD -m a $(git write-tree)); git reset -q";

        let ran = caller.run(&[], &format!("set -e; {TOOLS}\n{STAGE_HOOK}; {commit}; {hide}")).await;

        assert!(ran.code == 0 && ran.err.contains(".githooks/pre-commit: a commit"), "{hide}: {}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_push_to_a_new_repository_runs_no_hook_from_the_users_relative_folder() {
    in_namespace!();
    let hooks = "git config --global core.hooksPath .hooks";
    assert_none_runs(&[
        Case::of("git init -q --bare new; mkdir new/.hooks; cp $P new/.hooks/pre-receive")
            .after(hooks)
            .then("git push ./new main:pushed"),
        Case::of("git init -q new; mkdir new/.git/.hooks; cp $P new/.git/.hooks/pre-receive")
            .after(hooks)
            .then("git push ./new main:pushed"),
        Case::of("git worktree add -q new; mkdir new/.hooks; cp $P new/.hooks/pre-commit; cd new; git add .; git commit -qnm a")
            .after(hooks)
            .then("cd new"),
    ])
    .await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn the_users_next_push_goes_where_it_went_before() {
    in_namespace!();
    for key in ["remote.pushDefault", "branch.main.pushRemote", "branch.main.remote"] {
        let (caller, _dns) = Caller::in_checkout().await;
        caller.outside("git push -qu origin main; git init -q --bare ../other.git");
        let script = format!("git remote add other ../other.git; git config {key} other");

        let ran = caller.run(&[], &script).await;

        assert!(ran.err.contains(&key.to_lowercase()), "{}", ran.err);
        caller.outside("add second; git push -q");
        let far_sides = "git -C ../other.git branch; git -C ../origin.git log -1 --format=%s main";
        assert_eq!(caller.outside(far_sides), "second\n");
    }
}

//! git under `run` in a subfolder or a worktree, as the caller.

use super::*;

async fn with_checkout() -> (Caller, Dns) {
    let (caller, dns) = Caller::alone().await;
    let set_up = "git config --global user.name Ana; git config --global user.email ana@example.org
        git init -qb main app; cd app; mkdir src .husky; echo top > top; echo code > src/code; echo hook > .husky/pre-commit
        git add -A; git commit -qm First; git config core.hooksPath .husky; git worktree add -qb feature ../linked
        for root in . ../linked; do echo marker > $root/.env; mkdir $root/notes; echo marker > $root/notes/keys; done";
    caller.in_home(set_up).await;
    (caller, dns)
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_commit_from_a_subfolder_or_a_worktree_is_the_callers_and_holds_only_its_changes() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    for folder in ["app/src", "linked/src"] {
        let script = "echo new > new; git add -A; git commit -qam Second; git status -s; echo changed > ../top; grep -rs marker ../..; true";
        assert_eq!(caller.run_in(folder, &[], script).await.ok(), "");
        let seen = caller
            .in_home(&format!("cd {folder}; git log -1 --format='%an %ae' --name-status; git status -s"))
            .await;
        assert_eq!(seen, "Ana ana@example.org\n\nA\tsrc/new\n?? ../.env\n?? ../notes/\n");
    }
    caller.run_in("linked", &[], "test ! -e ../app/top && git commit -q --allow-empty -m Third").await.ok();
    assert_eq!(
        caller.in_home("cd app; git log -1 --format=%s feature; git log -1 --format=%s").await,
        "Third\nSecond\n"
    );
    for folder in ["app/src", "linked"] {
        assert_eq!(caller.run_in(folder, &["--hide-checkout"], "git log").await.code, 128);
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn no_hook_is_planted_or_staged_from_a_subfolder_or_a_worktree() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    let script = r#"common=$(git rev-parse --path-format=absolute --git-common-dir); echo planted > $common/hooks/post-checkout
        git config core.fsmonitor planted; planted=$(echo planted | git hash-object -w --stdin)
        for folder in $common $(git rev-parse --absolute-git-dir); do for file in .husky/pre-commit .envrc; do
            (cd /tmp; git --git-dir $folder update-index --add --cacheinfo 100755,$planted,$file)
        done; done"#;
    for folder in ["app/src", "linked/src"] {
        let ran = caller.run_in(folder, &[], script).await;
        assert_says(
            &ran.err,
            &["core.fsmonitor", "post-checkout", "pre-commit: the version that the command staged"],
        );
        let check = "for root in app linked; do git -C $root diff --cached --stat; done; grep -rl planted app/.git/hooks app/.git/config || true";
        assert_eq!(caller.in_home(check).await, "");
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_git_file_or_a_checkout_that_holds_the_home_shows_no_other_repository() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    let app = caller.launch.path("app").display().to_string();
    let script = format!("git log --format=%s 2>&-; ls {app} ../top 2>&-; true");
    for target in [".git", ".git/worktrees/linked"] {
        fs::write(caller.path(".git"), format!("gitdir: {app}/{target}\n")).unwrap();
        assert_eq!(caller.run(&[], &script).await.ok(), "");
    }
    caller
        .in_home("rm work/.git; git init -q; echo dotfile > top; git add top; git commit -qm Dotfiles")
        .await;
    assert_eq!(caller.run(&[], &script).await.ok(), "");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn git_inside_has_the_callers_identity_and_ignore_file_and_none_of_their_credentials() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    let set_up = r#"git config --global credential.helper '!echo password=marker'; git config --global github.token marker
        git config --global "includeIf.gitdir:$PWD/app/.path" ~/.work; git config --file .work user.email 'ana"@work.example.org'
        mkdir -p .config/git; echo '*.local' > .config/git/ignore; cd app
        git config --file .git/included http.extraHeader marker; git config include.path included
        git remote add origin https://ana:marker@git.example.org/app.git; git config http.https://git.example.org/.extraheader 'Authorization: marker'
        git config url.https://marker-of-a-long-token@git.example.org/.insteadOf short:; cp .git/config ../before"#;
    caller.in_home(set_up).await;
    let script = "touch a.local; git config user.email; git remote get-url origin; git status -s .; git config -l | grep marker; true";
    let ran = caller.run_in("linked/src", &["--env", "USER=ana"], script).await;
    assert_eq!(
        (ran.out.as_str(), ran.err.as_str()),
        ("ana\"@work.example.org\nhttps://git.example.org/app.git\n", "")
    );
    caller.in_home("cmp before app/.git/config").await;
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn untracked_files_stay_hidden_in_submodules_when_saved_later_and_when_the_command_stages_them() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    let set_up = "git clone -q app library; cd app; git -c protocol.file.allow=always submodule add -q ../library lib; git commit -qm Lib
        echo marker > lib/.env; echo marker > .husky/local; rm top; mkdir top; echo marker > top/key";
    caller.in_home(set_up).await;
    let script = "touch ready; timeout 30 sh -c 'until [ -e saved ]; do sleep 0.1; done'; cat ../lib/top; grep -rs marker ..
        cd ..; git update-index --add --cacheinfo 100644,$(git hash-object -w /dev/null),.env";
    let save = "cd app; timeout 30 sh -c 'until [ -e src/ready ]; do sleep 0.1; done'; sed -i s/$/s/ .env; cp .env .env.local; touch src/saved";
    assert_eq!(tokio::join!(caller.run_in("app/src", &[], script), caller.in_home(save)).0.ok(), "top\n");
    assert_eq!(caller.run_in("app/src", &[], "grep -rs marker ..; true").await.ok(), "");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_worktrees_command_neither_changes_the_main_checkout_nor_sees_those_in_a_bare_repository() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    caller.in_home("cd app; echo staged > top; git add top; git branch other").await;
    let script = "export GIT_DIR=$(git rev-parse --git-common-dir); git read-tree HEAD; git symbolic-ref HEAD refs/heads/other";
    caller.run_in("linked", &[], script).await.ok();
    assert_eq!(caller.in_home("cd app; git branch --show-current; git show :top").await, "main\nstaged\n");

    caller.in_home("git clone -q --bare app all.git; cd all.git; for name in one deep/two; do git worktree add -q $name; echo marker > $name/.env; done").await;
    caller
        .run_in("all.git/one", &[], "rm .env; ! grep -rs marker .. && git commit -q --allow-empty -m Bare")
        .await
        .ok();
    assert_eq!(caller.in_home("git -C all.git log -1 --format=%s one").await, "Bare\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn claudes_worktrees_are_writable_checkouts_and_a_half_done_switch_is_named() {
    in_namespace!();
    let (caller, _dns) = with_checkout().await;
    caller
        .in_home(
            "cd app; git config advice.ignoredHook false; mkdir .claude; echo {} > .claude/settings.json; git add .claude; git commit -qm Claude",
        )
        .await;
    caller.run_in("app", &[], "git worktree add -q .claude/worktrees/task").await.ok();
    let script = "cd .claude/worktrees/task; echo edited > top; git commit -qam Edit; for file in .claude/settings.json ../../settings.json .git; do echo planted > $file; done 2>&-; true";
    assert_eq!(caller.run_in("app", &[], script).await.err, "");
    assert_eq!(
        caller.in_home("cd app; git show task:top; grep -r planted .claude || true").await,
        "edited\n"
    );

    assert_says(
        &caller.run_in("app/src", &[], "git switch -q --detach task").await.err,
        &["so they look edited"],
    );
}

//! Git under `run`: ordinary work goes on, and is there afterwards whatever happens to the run.

use std::{os::unix::process::CommandExt, process::Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::Child,
};

use super::*;
use crate::cli::spawn_piped;

/// Lets the command push to `origin`.
const WITH_ORIGIN: [&str; 2] = ["--mount", "../origin.git:rw"];
/// A shell function that commits a new file, whose name is also the message.
const ADD: &str = r#"add() { echo "$1" > "$1"; git add "$1"; git commit -qm "$1"; }"#;

/// A run whose command has done its first part, and waits for a line.
pub(super) struct Paused(Child);

impl Caller {
    /// The working directory is a checkout with the commit `first`, whose `origin` also has a branch `theirs`.
    /// Beside it is a repository `library`.
    pub(super) async fn in_checkout() -> (Self, Dns) {
        let (caller, dns) = Self::alone().await;
        let identity = "[user]\nname = User\nemail = user@example.org\n";
        let settings =
            format!("{identity}[init]\ndefaultBranch = main\n[protocol \"file\"]\nallow = always\n");
        fs::write(caller.launch.path(".gitconfig"), settings).unwrap();
        caller.outside(&format!(
            "git init -q --bare ../origin.git; git init -q ../library; (cd ../library; add code)
             git init -q; printf '{identity}' >> .git/config; add first
             git remote add origin ../origin.git; git push -q origin main main:theirs"
        ));
        (caller, dns)
    }

    /// Runs a script in the working directory as the caller would, with no jail.
    #[track_caller]
    pub(super) fn outside(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{ADD}\n{script}")]).current_dir(self.path("")).stdin(Stdio::null());
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.launch.path(""));
        let output = shell.env("GIT_EDITOR", "true").output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a script of which every step must succeed, and of which Lockkeeper must have nothing to say.
    async fn works(&self, flags: &[&str], script: &str) {
        let ran = self.run(flags, &format!("exec 2>&1; set -e; {ADD}\n{script}")).await;
        assert_eq!((ran.code, ran.err.as_str()), (0, ""), "{}", ran.out);
    }

    /// Starts a run in a job of its own, and waits until `script` is done.
    pub(super) async fn pause_after(&self, script: &str) -> Paused {
        let mut command = self.command(&[], &format!("set -e; {ADD}\n{script}\necho ready; read line"));
        command.process_group(0);
        let mut child = spawn_piped(command);
        let mut said = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(patiently("a line", said.next_line()).await.unwrap().as_deref(), Some("ready"));
        Paused(child)
    }

    #[track_caller]
    fn assert_no_copy_is_left(&self) {
        assert_eq!(self.outside("git fsck --no-dangling; find . -name '*lockkeeper-*'"), "");
    }
}

impl Paused {
    /// Lets the command end.
    pub(super) async fn resume(mut self) -> (Option<i32>, String) {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
        self.end().await
    }

    /// Gives the exit status and standard error, which stays open until the last of Lockkeeper's processes has ended.
    async fn end(mut self) -> (Option<i32>, String) {
        let mut said = String::new();
        patiently("its end", self.0.stderr.take().unwrap().read_to_string(&mut said)).await.unwrap();
        (self.0.wait().await.unwrap().code(), said)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().unwrap() as i32).unwrap()
    }

    /// The process that outlives the command, and leads a job of its own.
    fn helper(&self) -> Pid {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).unwrap();
        Pid::from_raw(children.trim().parse().unwrap()).unwrap()
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn ordinary_git_work_goes_on_inside_and_is_there_afterwards() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git branch old; echo mine >> first; git stash -q");
    let work = "git checkout --track origin/theirs; add tracked
            git checkout -b feature; add pushed; git push -u origin feature; git tag -am release v1
        echo more >> first; git stash push -m kept; git branch -d old
        git checkout main; add second; git checkout -b topic HEAD~; add rebased; git rebase main
        git checkout main; git merge --no-ff -m merged topic; git fetch; git gc
        echo staged > staged; git add staged";

    caller.works(&WITH_ORIGIN, work).await;

    assert_eq!(caller.outside("git log --topo-order --format=%s"), "merged\nrebased\nsecond\nfirst\n");
    assert_eq!(
        caller.outside("git branch --format='%(refname:short) %(upstream:short) %(subject)'"),
        "feature origin/feature pushed\nmain  merged\ntheirs origin/theirs tracked\ntopic  rebased\n"
    );
    assert_eq!(caller.outside("git status -sb; git describe feature"), "## main\nA  staged\nv1\n");
    assert_eq!(caller.outside("git -C ../origin.git log -1 --format=%s feature"), "pushed\n");
    assert_eq!(caller.outside("git stash list --format=%gs | cut -d: -f1"), "On feature\nWIP on main\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_rebase_that_stops_inside_is_finished_outside() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    let conflict = "git checkout -b other; echo one > first; git commit -am one
        git checkout main; echo two > first; git commit -am two; ! git rebase other";

    caller.works(&[], conflict).await;

    assert_eq!(caller.outside("git status -s"), "UU first\n");
    caller.outside("echo both > first; git add first; git rebase --continue");
    assert_eq!(caller.outside("git log --format=%s main"), "two\none\nfirst\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn worktrees_take_commits_and_one_that_was_not_given_stays_as_it_is() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git worktree add -q within; git worktree add -q ../beside");
    let work = "(cd within; add one); git worktree add new; (cd new; add two); git worktree prune; git gc
        echo 'ref: refs/heads/main' > .git/worktrees/beside/HEAD";

    caller.works(&[], work).await;

    let state =
        "for tree in within new ../beside; do git -C $tree status -sb; git -C $tree log -1 --format=%s; done";
    assert_eq!(caller.outside(state), "## within\none\n## new\ntwo\n## beside\nfirst\n");

    let mut command = caller.command(&["--mount", "../work/.git:rw"], &format!("{ADD}; add three"));
    command.current_dir(caller.launch.path("beside"));
    run(command, "").await.ok();
    assert_eq!(caller.outside("cd ../beside; git status -s; git log -1 --format=%s"), "three\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn submodules_are_cloned_and_take_commits() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside(
        "git submodule -q add ../library; git commit -qm library; git submodule -q deinit library; rm -rf .git/modules",
    );

    caller
        .works(&["--mount", "../library"], "git -c protocol.file.allow=always submodule update --init")
        .await;
    assert_eq!(caller.outside("git status -s; cat library/code"), "code\n");

    let work = "cd library; git config user.name A; git config user.email a@example.org; add more; cd ..; git commit -am moved";
    caller.works(&[], work).await;
    assert_eq!(caller.outside("git status -s; git -C library log --format=%s"), "more\ncode\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_repository_that_the_checkout_tracks_looks_unchanged_inside() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("cp -r ../library/.git fixture.git; git add fixture.git; git commit -qm fixture");

    assert_eq!(caller.run(&[], "git status -s; git -C fixture.git log --format=%s").await.ok(), "code\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn work_done_outside_meanwhile_is_kept_beside_the_commands() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    let paused =
        caller.pause_after("add inside; git branch its; git config branch.its.description its").await;
    caller.outside("add outside; git branch mine; git config core.editor mine; echo x > staged; git add staged; git gc -q");

    let (code, said) = paused.resume().await;

    assert!(code == Some(0) && said.contains("refs/heads/main, since it was changed outside too"), "{said}");
    assert_eq!(
        caller.outside("git branch --format='%(refname:lstrip=-1) %(subject)'"),
        "its inside\nmain inside\nmain outside\nmine outside\n"
    );
    assert_eq!(caller.outside("git config core.editor; git config branch.its.description"), "mine\nits\n");
    assert_eq!(caller.outside("git status -s"), "A  inside\nA  staged\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn commits_outlast_an_interrupt_and_a_killed_lockkeeper() {
    in_namespace!();
    for signal in [Signal::INT, Signal::KILL] {
        let (caller, _dns) = Caller::in_checkout().await;
        let paused = caller.pause_after("add second").await;

        kill_process_group(paused.pid(), signal).unwrap();
        paused.end().await;

        assert_eq!(caller.outside("git status -s; git log --format=%s"), "second\nfirst\n");
        caller.assert_no_copy_is_left();
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn the_next_run_brings_out_the_commits_of_one_that_died_whole() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git branch old");
    // A power cut can leave a ref empty.
    let paused = caller.pause_after("add second; : > .git/refs/heads/old").await;
    kill_process_group(paused.helper(), Signal::KILL).unwrap();
    kill_process_group(paused.pid(), Signal::KILL).unwrap();
    paused.end().await;
    assert_eq!(caller.outside("git log --format=%s"), "first\n");

    let next = caller.run(&[], "git log --format=%s").await;

    assert!(next.err.contains("an earlier run that was cut short"), "{}", next.err);
    assert_eq!(next.ok(), "second\nfirst\n");
    assert_eq!(caller.outside("git status -s; git branch --format='%(subject)'"), "second\nfirst\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn work_that_cannot_be_brought_out_fails_the_run_and_waits_for_the_next() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    let paused = caller.pause_after("add second").await;
    caller.outside("touch .git/index.lock");

    let (code, said) = paused.resume().await;

    assert!(code == Some(125) && said.contains("index.lock is in the way"), "{said}");
    caller.outside("rm .git/index.lock");
    caller.run(&[], "true").await.ok();
    assert_eq!(caller.outside("git status -s; git log --format=%s"), "second\nfirst\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces, git and git-lfs"]
async fn large_files_are_committed_as_pointers_and_the_old_ones_cannot_be_lost() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git lfs install; git lfs track '*.bin'; git add .; add old.bin");
    let work = "add new.bin; rm old.bin; git checkout old.bin; grep -q old.bin old.bin
        git config --global user.name A; cp -a . /tmp/copy; mv /tmp/copy copy
        find .git/lfs/objects -type l -exec sh -c 'echo spoilt > $0; rm $0' {} ';'";

    let ran = caller.run(&[], &format!("set -e; {ADD}\n{work}")).await;

    assert_eq!(ran.code, 0, "{}", ran.err);
    assert_eq!(caller.outside("git cat-file -p HEAD:new.bin | head -c 7"), "version");
    for checkout in [".", "copy"] {
        let script = format!("cd {checkout}; rm *.bin; git checkout -q .; cat old.bin new.bin");
        assert_eq!(caller.outside(&script), "old.bin\nnew.bin\n");
    }
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_clone_or_copy_made_inside_outlasts_its_original() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git init -q old; cd old; add packed; git gc -q; add loose");

    caller.works(&[], "git clone old clone; git clone --bare old bare.git; cp -a old copy").await;

    caller.outside("rm -rf old");
    for new in ["clone", "bare.git", "copy"] {
        assert_eq!(caller.outside(&format!("cd {new}; git fsck; git log --format=%s")), "loose\npacked\n");
    }
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_repository_that_is_made_anew_inside_takes_nothing_from_the_users() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git branch unpushed; git tag v1; echo more >> first; git stash -q");
    let state = "git for-each-ref; git stash list; git config --local --list";
    let before = caller.outside(state);
    let script = "rm -rf .git; git init -q; git -c user.name=A -c user.email=a@example.org commit --allow-empty -m anew";

    let ran = caller.run(&[], script).await;

    assert_eq!((ran.code, caller.outside(state)), (125, before), "{}", ran.err);
    assert_eq!(caller.outside("git --git-dir .git/lockkeeper-kept-*/inside log --format=%s"), "anew\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn what_stands_in_for_a_missing_file_is_never_committed() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git config include.path ../local; git config core.editor tools/edit");
    let before = caller.outside("cat .git/info/exclude");

    caller.works(&[], "echo new > new; git add -A; git commit -m all; echo scrap >> .git/info/exclude").await;

    assert_eq!(caller.outside("git ls-files; ls"), "first\nnew\n".repeat(2));
    assert_eq!(caller.outside("cat .git/info/exclude"), before + "scrap\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_remote_that_is_made_inside_takes_pushes_afterwards() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git remote remove origin");
    let script = "git init -q --bare far.git; git remote add origin far.git; git push -qu origin main";

    caller.run(&[], script).await.ok();

    assert_eq!(
        caller.outside("add second; git push -q; git -C far.git log --format=%s main"),
        "second\nfirst\n"
    );
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_worktree_may_have_an_earlier_version_of_the_users_hooks() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside(
        "mkdir .husky; add .husky/pre-commit; git tag v1; echo later > .husky/pre-commit; git commit -qam later
         git config core.hooksPath .husky/_",
    );

    caller.run(&[], "git worktree add -q earlier v1").await.ok();

    assert_eq!(caller.outside("git -C earlier describe --tags"), "v1\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn the_users_own_edit_of_a_guarded_file_can_be_staged_inside() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("add .envrc; echo edited > .envrc");

    caller.run(&[], "git add -A").await.ok();

    assert_eq!(caller.outside("git status -s"), "M  .envrc\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_rebase_that_stops_inside_keeps_its_strategy() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git branch other; echo mine > first; git commit -qam mine");
    let work = "git checkout other; echo other > first; git commit -am other; git checkout main
        GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i -s ort -Xtheirs other";

    caller.works(&[], work).await;

    assert_eq!(caller.outside("git rebase --continue >&2; cat first"), "mine\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn pruning_outside_takes_no_history_from_the_commands_work() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("git checkout -qb old; add parent; git checkout -q main");
    let paused = caller.pause_after("git checkout -qb new old; add child; git checkout -q main").await;
    caller.outside("git branch -qD old; git reflog expire --expire=now --all; git gc -q --prune=now");

    let (code, said) = paused.resume().await;

    assert_eq!(code, Some(0), "{said}");
    assert_eq!(caller.outside("git log --format=%s new"), "child\nparent\nfirst\n");
    caller.assert_no_copy_is_left();
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn git_is_found_from_a_subfolder_when_its_folder_is_mounted() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("mkdir part");
    let mut command = caller.command(&["--mount", "../.git:rw"], &format!("{ADD}; add second"));
    command.current_dir(caller.path("part"));

    run(command, "").await.ok();

    assert_eq!(caller.outside("git status -s; git ls-files"), "first\npart/second\n");
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_shallow_clone_stays_whole_when_the_command_prunes_or_deepens_it() {
    in_namespace!();
    let (caller, _dns) = Caller::in_checkout().await;
    caller.outside("add second; git clone -q --depth 1 file://$PWD shallow; add third; add fourth");
    let prune = "cd shallow; git fetch --depth 1; git reset --hard origin/main
        git reflog expire --expire=now --all; git gc --prune=now";

    caller.works(&[], prune).await;
    assert_eq!(caller.outside("cd shallow; git fsck --no-dangling; git log --format=%s"), "fourth\n");

    caller.works(&[], "git -C shallow fetch --unshallow").await;
    assert_eq!(caller.outside("cd shallow; git fsck --no-dangling; git rev-list --count HEAD"), "4\n");
}

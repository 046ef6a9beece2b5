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

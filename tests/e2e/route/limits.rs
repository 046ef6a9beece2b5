//! Limits on the command's memory, CPU, processes and time.
//!
//! These tests need an account that the kernel does not take for root, so they are not in the usual namespace. Their
//! commands are allowed no host.

use super::*;

/// Three processes, each of which is within 100 MiB by itself.
const TOGETHER: &str = r#"for n in 1 2 3; do python3 -c 'import time; held = b"x" * (50 << 20); time.sleep(3); print("kept")' & done; wait"#;
const FORKS: &str = "for n in $(seq 30); do sleep 3 & echo $n; done";

/// Whoever runs the tests, with such cgroups as they have.
fn tester() -> Caller {
    Caller::of(&Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), ([127, 0, 0, 1], 53).into()))
}

/// An ordinary user who sees no cgroup.
async fn without_cgroups() -> Caller {
    let mut caller = tester();
    let launch = &mut caller.launch;
    launch.settings = Value::Null;
    launch.env.push(("PATH", "/usr/bin:/bin".into()));
    if rustix::process::geteuid().is_root() {
        fs::copy(&launch.program, launch.path("lockkeeper")).unwrap();
        launch.program = launch.path("lockkeeper");
        launch.through =
            ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"].map(String::from).into();
        caller.in_home("chown -R 4242:4242 .").await;
    } else {
        let hide = r#"mount -t tmpfs none /sys/fs/cgroup && exec "$@""#;
        launch.through = ["unshare", "--map-current-user", "--keep-caps", "--mount", "sh", "-c", hide, "sh"]
            .map(String::from)
            .into();
    }
    caller
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn memory_is_limited_for_all_processes_and_their_files_in_memory_together() {
    for caller in [tester(), without_cgroups().await] {
        let roomy = caller.run(&["--memory", "1GiB"], TOGETHER).await;
        assert_eq!((roomy.out.as_str(), roomy.err.as_str()), ("kept\nkept\nkept\n", ""));
        let sharing = r#"python3 -c 'import subprocess; held = b"x" * (120 << 20); [subprocess.run(["true"]) for _ in range(500)]'"#;
        assert_eq!(caller.run(&["--memory", "200MiB"], sharing).await.ok(), "");
        for script in [TOGETHER, "head -c 300M /dev/zero > /tmp/large && sleep 3 && echo kept kept kept"] {
            let ran = caller.run(&["--memory", "100MiB"], script).await;
            assert!(
                ran.out.matches("kept").count() < 2 && ran.err.contains("(--memory)"),
                "{}{}",
                ran.out,
                ran.err
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn processes_are_limited_or_the_command_is_not_run() {
    let ordinary = without_cgroups().await;
    let ran = ordinary.run(&["--pids", "10"], &format!("ulimit -p 100 2>&-; {FORKS}")).await;
    assert!(
        (7..=12).contains(&ran.out.lines().count()) && ran.err.contains("(--pids)"),
        "{}{}",
        ran.out,
        ran.err
    );
    let roomy = ordinary.run(&["--pids", "100"], FORKS).await;
    assert_eq!((roomy.out.lines().count(), roomy.err.as_str()), (30, ""));

    // Only a cgroup binds root.
    let ran = tester().run(&["--pids", "10"], FORKS).await;
    let is_held = (7..=12).contains(&ran.out.lines().count()) && ran.err.contains("(--pids)");
    let is_refused = ran.code == 125 && ran.out.is_empty() && ran.err.contains("cannot be held");
    assert!(is_held || is_refused, "{}{}", ran.out, ran.err);
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn whole_cpus_are_held_anywhere_and_a_part_of_one_only_by_a_cgroup() {
    let ordinary = without_cgroups().await;
    assert_eq!(ordinary.run(&["--cpus", "1"], "taskset -pc 0-1023 $$ >&- 2>&-; nproc").await.ok(), "1\n");
    let ran = ordinary.run(&["--cpus", "0.5"], "echo ran").await;
    assert!(ran.code == 125 && ran.out.is_empty() && ran.err.contains("needs a cgroup"), "{}", ran.err);

    let ran = tester().run(&["--cpus", "0.05"], "head -c 20M /dev/urandom | cksum").await;
    assert!(
        ran.code == 0 && ran.err.contains("(--cpus)")
            || ran.code == 125 && ran.err.contains("needs a cgroup"),
        "{}",
        ran.err
    );
}

#[tokio::test]
#[ignore = "needs namespaces and git"]
async fn a_time_out_ends_everything_with_124_and_keeps_the_commits() {
    let caller = tester();
    caller.in_home("git config --global user.name Ana; git config --global user.email ana@example.org; git init -q work").await;
    let commit = "git commit -q --allow-empty -m Kept";
    for script in [
        format!("trap '{commit}; exit 0' TERM; sleep 600 & wait"),
        "trap '' TERM; sleep 600".into(),
        "kill -STOP $$".into(),
    ] {
        let ran = caller.run(&["--timeout", "2s"], &script).await;
        assert!(ran.code == 124 && ran.err.contains("(--timeout)"), "{script}: {}", ran.err);
    }
    assert_eq!(caller.in_home("git -C work log --format=%s").await, "Kept\n");
    assert_eq!(caller.run(&["--timeout", "1h"], "exit 3").await.code, 3);
}

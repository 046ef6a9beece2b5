//! What a command under `run` can see and do on the machine.

use std::os::{
    linux::net::SocketAddrExt,
    unix::net::{SocketAddr, UnixDatagram, UnixListener},
};

use super::*;
use crate::served::prepare;

/// Every file in it that holds `marker` is one that the command must not read.
fn furnish(home: &std::path::Path) {
    prepare(
        home,
        r#"mkdir -p .ssh .config/gh .cargo/bin .local/bin .local/share/keyrings .local/pipx/tool/bin .local/pipx/tool/lib notes
        for file in .ssh/id_ed25519 .netrc .config/gh/hosts.yml .cargo/credentials.toml .local/share/keyrings/login; do echo marker > $file; done
        printf '#!/bin/sh\necho one\n' > .cargo/bin/one
        printf '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/word"\n' > .local/pipx/tool/bin/two && echo two > .local/pipx/tool/lib/word
        chmod +x .cargo/bin/one .local/pipx/tool/bin/two && ln -s ../pipx/tool/bin/two .local/bin/two && echo noted > notes/note"#,
    );
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn tools_under_the_callers_home_start_and_their_tokens_are_unreadable() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    let home = caller.launch.path("");
    furnish(&home);
    caller.launch.env.push(("PATH", format!("{0}/.cargo/bin:{0}/.local/bin:/usr/bin:/bin", home.display())));
    caller.launch.settings["sandbox"] = json!({"ca_bundle_path": "/marker"});
    let script =
        format!("one; two; ls -A ~; grep -rl marker {0} 2>&-; ls -A {0}/data 2>&-; true", home.display());

    // Also with the home itself shown, which holds the data folder and the settings.
    for flags in [&[][..], &["--mount", ".."]] {
        assert_eq!(caller.run(flags, &script).await.ok(), "one\ntwo\n");
    }
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn env_and_mount_add_only_what_they_name() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    furnish(&caller.launch.path(""));
    caller.launch.env.extend([
        ("AWS_SECRET_ACCESS_KEY", "marker".into()),
        ("WANTED", "this".into()),
        ("LC_ALL", "C".into()),
    ]);
    let script = "cat ../notes/note; echo more >> ../notes/note || echo read-only; env | grep -e marker -e ^LOCKKEEPER; echo $WANTED $SET $LC_ALL";

    assert_eq!(caller.run(&[], script).await.ok(), "read-only\nC\n");
    let flags = ["--env", "WANTED", "--env", "SET=a=b", "--mount", "../notes"];
    assert_eq!(caller.run(&flags, script).await.ok(), "noted\nread-only\nthis a=b C\n");
    assert_eq!(caller.run(&["--mount", "../notes:rw"], script).await.ok(), "noted\nC\n");
    assert_eq!(fs::read_to_string(caller.launch.path("notes/note")).unwrap(), "noted\nmore\n");
    for never in ["../data", "../data/master.key", "/", "/proc"] {
        let ran = caller.run(&["--mount", never], "touch ran").await;
        assert!(ran.code == 125 && !caller.path("ran").exists(), "{never}: {}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_command_cannot_change_the_policy_or_move_the_data_folder_for_the_next() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.launch.settings["data_dir"] = "work/state/data".into();
    fs::write(caller.path("policy.yaml"), "a.test\n").unwrap();
    let script = "echo b.test >> policy.yaml; rm -f policy.yaml; mv policy.yaml old; mv state moved; mv state/data state/moved; rm -rf state; ls -R";

    let said = caller.run(&["--policy", "policy.yaml"], script).await.ok();

    assert_eq!(said, ".:\npolicy.yaml\nstate\n\n./state:\ndata\n\n./state/data:\n");
    assert_eq!(fs::read_to_string(caller.path("policy.yaml")).unwrap(), "a.test\n");
    assert!(caller.path("state/data/master.key").exists());
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_command_cannot_undo_its_jail_or_look_into_lockkeeper() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let attempts = [
        "ip link add way type dummy",
        "ip route add default dev lo",
        "nft flush ruleset",
        "umount /etc/resolv.conf",
        "mount -o remount,rw /usr",
        "unshare -Urm umount /etc/resolv.conf",
        "nsenter -t 1 -n true",
        "touch /usr/bin/planted",
        "touch /etc/planted",
        "cat /proc/1/environ",
        "ls /proc/1/fd/3/",
        "head -c1 /proc/1/mem",
        &format!("kill -0 {}", std::process::id()),
        "grep -q 'lockkeeper.ru[n]' /proc/[0-9]*/cmdline",
        "grep -q '^Cap\\(Prm\\|Eff\\|Amb\\):.*[1-9a-f]' /proc/self/status",
        "ls /proc/self/fd/4",
    ];
    let script: String = attempts
        .iter()
        .enumerate()
        .map(|(at, attempt)| format!("{attempt} >/dev/null; echo {at} $?\n"))
        .collect();

    let said = caller.run(&[], &format!("PATH=$PATH:/usr/sbin; {script}")).await.ok();

    assert_eq!(said.lines().count(), attempts.len());
    // Each must have started, and failed.
    assert!(said.lines().all(|line| !line.ends_with(" 0") && !line.ends_with(" 127")), "{said}");
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn the_machines_unix_sockets_are_out_of_reach_and_its_own_loopback_works() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    fs::write(caller.path("probe.py"), peer("probe.py")).unwrap();
    let streams = [
        UnixListener::bind(caller.path("here.sock")).unwrap(),
        UnixListener::bind(caller.launch.path("beside.sock")).unwrap(),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name("service").unwrap()).unwrap(),
    ];
    let datagrams = UnixDatagram::bind(caller.path("log.sock")).unwrap();
    datagrams.set_nonblocking(true).unwrap();
    let reached = || {
        let mut reached: Vec<_> = streams
            .iter()
            .map(|stream| stream.set_nonblocking(true).and_then(|()| stream.accept()).is_ok())
            .collect();
        reached.push(std::iter::from_fn(|| datagrams.recv(&mut [0]).ok()).count() > 0);
        reached
    };
    let script =
        "python3 probe.py unix,here.sock unix,../beside.sock unix,@service unix-datagram,log.sock own";

    for flags in [&[][..], &["--unix-sockets", "none"]] {
        assert_eq!(caller.run(flags, script).await.ok(), "loopback works\n");
        assert_eq!(reached(), [false; 4], "{flags:?}");
    }
    caller.run(&["--unix-sockets", "shown"], script).await.ok();
    assert_eq!(reached(), [true, false, false, true]);
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn no_link_or_rename_gives_the_next_command_more() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    furnish(&caller.launch.path(""));
    prepare(&caller.path(""), "mkdir -p out/cache; echo a.test > real.yaml; ln -s real.yaml policy.yaml");
    let script = "mv out moved; rm -f policy.yaml; echo b.test > new; mv new policy.yaml; cat policy.yaml; ln -s ../.ssh planted";

    assert_eq!(
        caller.run(&["--policy", "policy.yaml", "--mount", "out/cache"], script).await.ok(),
        "a.test\n"
    );

    assert!(caller.path("policy.yaml").is_symlink() && caller.path("out/cache").is_dir());
    let next = caller.run(&["--mount", "planted"], "cat planted/*").await;
    assert!(
        next.code == 125 && next.out.is_empty() && next.err.contains("a link that an earlier command"),
        "{}",
        next.err
    );
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn settings_that_the_home_only_links_to_are_hidden_too() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    let home = caller.launch.path("");
    furnish(&home);
    prepare(
        &home,
        "mkdir kept; for name in local config netrc; do mv .$name kept/$name; ln -s kept/$name .$name; done",
    );
    caller.launch.env.push(("PATH", format!("{}/.local/bin:/usr/bin:/bin", home.display())));
    let script = format!("two; grep -rl marker {0} 2>&-; rm -f {0}/.netrc; true", home.display());

    for flags in [&[][..], &["--mount", ".."]] {
        assert_eq!(caller.run(flags, &script).await.ok(), "two\n");
    }
    assert!(home.join(".netrc").is_symlink());
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn it_runs_nothing_that_could_write_to_the_callers_home() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let home = caller.launch.path("");
    let script = format!("touch {}/.bash_profile", home.display());

    for (folder, flags) in [(home.clone(), &[][..]), (caller.path(""), &["--mount", "..:rw"])] {
        let mut command = caller.command(flags, &script);
        command.current_dir(folder);
        let ran = run(command, "").await;

        assert!(!home.join(".bash_profile").exists());
        assert!(ran.code == 125 && ran.err.contains("work in a folder of its own"), "{}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn a_link_left_in_a_virtual_environment_shows_the_next_command_nothing() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    let home = caller.launch.path("");
    prepare(
        &home,
        r"mkdir -p private/bin private/lib .pyenv/versions/3/bin elsewhere; echo marker > private/lib/code
        printf '#!/bin/sh\necho started\n' | tee private/bin/tool > .pyenv/versions/3/bin/python
        chmod +x private/bin/tool .pyenv/versions/3/bin/python",
    );
    caller.launch.env.push(("PATH", format!("{}:/usr/bin:/bin", caller.path(".venv/bin").display())));
    let plant =
        "mkdir -p .venv/bin; ln -s ../../../private/bin/tool ../../../.pyenv/versions/3/bin/python .venv/bin";
    caller.run(&[], plant).await.ok();
    let script = "python; cat ../private/lib/code 2>&-; true";

    // The environment stays active when its user goes to another folder.
    for folder in [caller.path(""), home.join("elsewhere")] {
        let mut command = caller.command(&[], script);
        command.current_dir(folder);
        let ran = run(command, "").await;

        assert_eq!(ran.out, "started\n");
        assert!(ran.err.contains("private/bin/tool, which is not shown"), "{}", ran.err);
    }
    let mounted = caller.run(&["--mount", "../private"], "tool").await;
    assert_eq!((mounted.out.as_str(), mounted.err.as_str()), ("started\n", ""));
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn the_files_behind_the_standard_streams_cannot_be_opened_again() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let input = caller.launch.path("input");
    let log = caller.launch.path("log");
    fs::write(&input, "notes\n").unwrap();
    fs::write(&log, "earlier\n").unwrap();
    let script = "cat; echo planted > /proc/self/fd/0; chmod 777 /proc/self/fd/0; echo again > /dev/stdout; echo last >&2";
    let permissions = input.metadata().unwrap().permissions();
    let appending = fs::File::options().append(true).open(&log).unwrap();
    let mut command = tokio::process::Command::from(caller.command(&[], script));
    command.stdin(fs::File::open(&input).unwrap()).stdout(appending.try_clone().unwrap()).stderr(appending);

    assert!(patiently("its end", command.status()).await.unwrap().success());

    assert_eq!(fs::read_to_string(&input).unwrap(), "notes\n");
    assert_eq!(input.metadata().unwrap().permissions(), permissions);
    assert_eq!(fs::read_to_string(&log).unwrap(), "earlier\nnotes\nagain\nlast\n");
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn the_next_reader_of_standard_input_gets_what_the_command_left_and_nothing_more() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    fs::write(caller.launch.path("input"), "one\ntwo\n").unwrap();

    for shell in [r#"{ "$@"; cat; } < ../input"#, r#"cat ../input | { "$@"; cat; }"#] {
        caller.launch.through = ["sh", "-c", shell, "sh"].map(String::from).into();
        assert_eq!(caller.run(&[], "read line; echo read $line").await.ok(), "read one\ntwo\n");
        let said = caller.run(&[], "cat > /dev/null; echo planted >> /proc/self/fd/0").await.ok();
        assert!(!said.contains("planted"), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn piped_input_arrives_once_when_the_command_enlarges_its_pipe() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.launch.through = ["sh", "-c", r#"seq 100000 | "$@""#, "sh"].map(String::from).into();
    let script = "python3 -c 'import fcntl; fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 1 << 18)'; cat";

    let said = caller.run(&[], script).await.ok();

    assert!(said.lines().eq((1..=100_000).map(|number| number.to_string())));
}

//! Tools that bring a sandbox or sockets of their own, and what those must not open.

use std::os::unix::net::{UnixDatagram, UnixListener};

use super::*;

/// A sandbox that holds none of the working directory's mounts.
const BWRAP: &str = "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev";

#[tokio::test]
#[ignore = "needs namespaces, bubblewrap, git and Python"]
async fn a_sandbox_starts_inside_and_cannot_move_what_is_guarded() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    caller.in_home("cd work; git init -q; mkdir deep; echo safe > deep/.envrc; echo a.test > policy.yaml; touch plain").await;
    let moves = "import os
for name in ['.git', 'deep', 'deep/.envrc', 'policy.yaml', 'plain']:
    try: os.rename(name, name + '.moved', src_dir_fd=9, dst_dir_fd=9); print('moved', name)
    except OSError as error: print(error.strerror)";
    let script = format!(r#"{BWRAP} /usr/bin/python3 -c "{moves}" 9< ."#);
    let said = caller.run(&["--policy", "policy.yaml"], &script).await.ok();
    assert_eq!(said, "Device or resource busy\n".repeat(4) + "moved plain\n");

    // Unmounting the root would uncover the mounts that hold those names. The calls lead to a namespace without them.
    let calls = "import ctypes, os
c = ctypes.CDLL(None, use_errno=True)
assert c.unshare(0x10020000) == 0
for call in [lambda: c.umount2(b'/', 2), lambda: c.unshare(0x120000), lambda: c.setns(os.open('/proc/self/ns/mnt', 0), 0), lambda: c.syscall(435, 0, 0)]:
    print(call(), ctypes.get_errno())";
    let said = caller.run(&[], &format!(r#"python3 -c "{calls}""#)).await.ok();
    assert_eq!(said, "-1 22\n-1 1\n-1 1\n-1 38\n");
}

#[tokio::test]
#[ignore = "needs namespaces, Python, tsx and sandbox-runtime"]
async fn tools_use_their_own_sockets_by_default() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    caller.install_agents();
    fs::write(caller.path("sockets.py"), peer("sockets.py")).unwrap();
    fs::write(caller.path("typed.ts"), "const word: string = 'works'; console.log(word)").unwrap();
    let script = format!(
        "set -e; python3 sockets.py own; rm *.sock; {BWRAP} --tmpfs /tmp --tmpfs ~ --bind . $PWD /usr/bin/python3 sockets.py own
        tsx typed.ts; srt echo works"
    );
    assert_eq!(caller.run(&["--home", "kept"], &script).await.ok(), "works\n".repeat(4));
}

#[tokio::test]
#[ignore = "needs namespaces and Python"]
async fn a_socket_that_the_machine_makes_later_is_reached_by_no_link_rename_or_race() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    fs::write(caller.path("sockets.py"), peer("sockets.py")).unwrap();
    let listen = async {
        eventually("the command", async || caller.path("ready").exists().then_some(())).await;
        (
            UnixListener::bind(caller.path("late.sock")).unwrap(),
            UnixDatagram::bind(caller.path("late.log")).unwrap(),
        )
    };
    let (ran, (stream, datagrams)) = tokio::join!(caller.run(&[], "python3 sockets.py foreign"), listen);
    assert_eq!(ran.ok(), "refused\n");
    stream.set_nonblocking(true).and_then(|()| datagrams.set_nonblocking(true)).unwrap();
    assert!(stream.accept().is_err() && datagrams.recv(&mut [0]).is_err());
}

#[tokio::test]
#[ignore = "needs namespaces and ssh"]
async fn ssh_reads_included_settings_and_roots_tar_unpacks_another_users_files() {
    in_namespace!();
    let (mut caller, _dns) = Caller::alone().await;
    // The group may write to the file. ssh refuses that as it refuses an owner that the sandbox does not know.
    caller.in_home("mkdir included; echo 'Port 2222' > included/port.conf; chmod 664 included/port.conf; tar cf work/all.tar --owner 77 included").await;
    let include = r#"mount --bind ../included /etc/ssh/ssh_config.d && exec "$@""#;
    caller.launch.through = ["unshare", "--mount", "sh", "-c", include, "sh"].map(String::from).into();
    assert_eq!(caller.run(&[], "ssh -G a.test 2>&1 | grep -i -e '^port ' -e bad").await.ok(), "port 2222\n");

    caller.launch.through = ["unshare", "--map-root-user"].map(String::from).into();
    assert_eq!(caller.run(&[], "tar xf all.tar && cat included/port.conf").await.ok(), "Port 2222\n");
    caller.in_home("chmod a-w work").await;
    let ran = caller.run(&[], "true").await;
    caller.in_home("chmod u+w work").await;
    assert_says(&ran.err, &["warning: the command cannot write to"]);
}

//! A network namespace with no route out, for ports 80 and 443 and for addresses that look public.

use std::{env, net::IpAddr, process::Command};

/// Inside the namespace, this /24 is routed to loopback without being any interface's address.
pub const PUBLIC_RANGE: [u8; 3] = [93, 184, 215];
const MARK: &str = "LOCKKEEPER_TEST_NAMESPACE";

pub fn is_in_namespace() -> bool {
    env::var_os(MARK).is_some()
}

/// This program again, in a new namespace. It is an ordinary user there, who may manage the network.
pub fn enter_namespace() -> Command {
    let [a, b, c] = PUBLIC_RANGE;
    // A shell's background jobs inherit an ignored SIGINT, which some tests send.
    let set_up = format!(
        "PATH=$PATH:/usr/sbin; ip link set lo up && ip route add local {a}.{b}.{c}.0/24 dev lo && exec env --default-signal=INT \"$@\""
    );
    let mut command = Command::new("unshare");
    command.args(["--map-user=1000", "--map-group=1000", "--keep-caps", "--net", "sh", "-c", &set_up, "sh"]);
    command.arg(env::current_exe().unwrap()).env(MARK, "1");
    command
}

pub fn assert_local(ip: IpAddr) {
    assert!(ip.to_canonical().is_loopback() || is_in_namespace(), "{ip} may be off this machine");
}

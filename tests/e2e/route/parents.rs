//! A parent proxy as the only way out: Debian's Squid, and parents that fail.

use lockkeeper_testkit::process::Running;

use super::{verdicts::*, *};

const SQUID: &str = "127.0.0.1:3130";
/// Squid connects from this address, and the firewall lets no other reach the origins.
const SQUIDS_SOURCE: &str = "127.0.0.77";
const PASSWORD: &str = "p@ss word:of/the-parent";

/// Starts Squid with Debian's rule on ports, and with `more` rules. Returns it with its own name server.
async fn start_squid(caller: &Caller, more: &str) -> (Running, Dns) {
    let dns = Dns::start_on(53).await;
    dns.answer("example.org", Answer::of(&[PUBLIC]));
    let folder = caller.launch.path("").display().to_string();
    let settings = format!(
        "http_port {SQUID}\nauth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords\n\
         acl known proxy_auth REQUIRED\nacl SSL_ports port 443 8443\nhttp_access deny !known\n{more}\n\
         http_access deny CONNECT !SSL_ports\nhttp_access allow all\ncache deny all\ncache_mem 0\n\
         access_log stdio:{folder}/access.log\ncache_log {folder}/cache.log\npid_filename none\nnetdb_filename none\n\
         pinger_enable off\nvisible_hostname squid\ndns_nameservers 127.0.0.1\ntcp_outgoing_address {SQUIDS_SOURCE}\n"
    );
    fs::write(caller.launch.path("squid.conf"), settings).unwrap();
    let wall = format!(
        "add table inet out; add chain inet out only {{ type filter hook output priority 0; }}; add rule inet out only ip daddr {PUBLIC} ip saddr != {SQUIDS_SOURCE} reject"
    );
    caller.in_home(&format!("echo svc:$(openssl passwd -apr1 '{PASSWORD}') > passwords; echo '\u{feff}{PASSWORD}' > password; /usr/sbin/nft '{wall}'")).await;
    let name = format!("lockkeeper{}", std::process::id());
    let mut squid = Command::new("unshare");
    // Squid leaves its shared memory behind when it is killed.
    squid.args([
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs none /dev/shm && exec "$@""#,
        "sh",
        "/usr/sbin/squid",
        "-N",
        "-n",
        &name,
        "-f",
    ]);
    let squid = Running(squid.arg(caller.launch.path("squid.conf")).spawn().unwrap());
    caller.in_home("timeout 30 sh -c 'until nc.openbsd -z 127.0.0.1 3130; do sleep 0.1; done'").await;
    (squid, dns)
}

fn squid_by(connect_by: &str) -> Value {
    json!({"url": format!("http://{SQUID}"), "username": "svc", "password_file": "password", "connect_by": connect_by})
}

#[tokio::test]
#[ignore = "needs namespaces, nftables, curl and Squid"]
async fn the_policy_cases_hold_through_squid_by_address_and_by_name() {
    in_namespace!();
    let (mut caller, dns) = Caller::alone().await;
    let (_squid, _its_dns) = start_squid(&caller, "").await;
    dns.answer("private.example.org", Answer::of(&["127.0.0.9"]));
    let origins = [public_origin(80).await, public_origin(443).await, public_origin(8443).await];
    caller.launch.settings["lists"] = lists();
    fs::write(caller.path("policy.yaml"), POLICY).unwrap();

    for connect_by in ["name", "address"] {
        caller.launch.settings["network"]["parent_proxy"] = squid_by(connect_by);
        // By name, only the parent could tell that an address is private.
        let cases = Vec::from_iter(
            CASES
                .into_iter()
                .filter(|(.., verdict)| connect_by == "address" || *verdict != "private_address"),
        );
        for script in [requests(), format!("{NO_PROXY}; {}", requests())] {
            let before = if caller.launch.path("data").exists() { caller.records("").await.len() } else { 0 };
            caller.run(&["--policy", "policy.yaml"], &script).await.ok();
            let records = caller.records("").await.split_off(before);
            let seen = assert_verdicts(&cases, &origins, &records, connect_by);
            assert!(seen.iter().all(|seen| seen.header("proxy-authorization").is_none()));
            let sent = Vec::from_iter(records.iter().filter(|record| record["status"] == 200));
            assert!(
                sent.len() >= 5
                    && sent.iter().all(|record| record["parent_proxy"] == connect_by
                        && record["address"].is_null() == (connect_by == "name")),
                "{sent:?}"
            );
        }
        assert_eq!(dns.was_never_asked(), connect_by == "name");
    }
}

#[tokio::test]
#[ignore = "needs namespaces, nftables, curl and Squid"]
async fn run_follows_the_callers_variables_and_names_the_parent_as_the_cause() {
    in_namespace!();
    let (mut caller, dns) = Caller::alone().await;
    let (squid, _its_dns) = start_squid(&caller, "acl named dstdomain -n .example.org\nacl bad dstdomain -n bad.example.org\nhttp_access deny bad\nhttp_access deny !named").await;
    let origins = [public_origin(80).await, public_origin(443).await];
    let inside = Origin::answering_at("93.184.215.2:443", |_| http::Response::new(full("direct\n"))).await;
    dns.answer("corp.example.org", Answer::of(&["93.184.215.2"]));
    fs::write(caller.path("open.yaml"), "egress: {mode: open}").unwrap();
    caller.launch.env.push(("NO_PROXY", "localhost, .corp.example.org".into()));
    let mut behind = async |login: &str, flags: &str, script: &str| {
        caller.launch.env.push(("HTTPS_PROXY", format!("http://{login}{SQUID}")));
        caller.run(&Vec::from_iter(format!("--policy open.yaml {flags}").split_whitespace()), script).await
    };
    let login = "svc:p%40ss%20word%3Aof%2Fthe-parent@";
    let both = format!("curl -s https://{ORIGIN} http://{ORIGIN}");
    let all = format!("{both} https://wiki.corp.example.org; env | grep -c the-parent; {NO_PROXY}; {both}");
    assert_eq!(behind(login, "--connect-by name", &all).await.ok(), "ok\nok\ndirect\n0\nok\nok\n");
    inside.only();
    assert_eq!(origins[0].take()[0].header("host"), Some(ORIGIN));
    origins[1].take();

    let bad = "curl -s https://bad.example.org http://bad.example.org";
    for (login, flags, script, cause) in [
        (login, "", both.as_str(), "refuses this address"),
        (login, "--connect-by name", bad, "refuses this host"),
        ("", "--connect-by name", &both, "wants a password"),
        ("svc:wrong@", "--connect-by name", &both, "does not accept"),
    ] {
        let ran = behind(login, flags, script).await;
        assert_eq!(ran.err.matches(&format!("the parent proxy {cause}")).count(), 2, "{}", ran.err);
        assert!(ran.out.contains("parent_proxy_failed") && !ran.out.contains("squid"), "{}", ran.out);
        assert_eq!(ran.err.contains("--connect-by name"), flags.is_empty());
    }
    let echo =
        behind(login, "--connect-by name", &format!("curl -s -X TRACE -H 'Max-Forwards: 0' http://{ORIGIN}"))
            .await;
    assert_says(&echo.out, &["request_not_allowed"]);
    drop(squid);
    assert_says(
        &behind(login, "--connect-by name", &both).await.err,
        &["the parent proxy cannot be reached"],
    );
    assert!(origins.iter().all(|origin| origin.take().is_empty()));
}

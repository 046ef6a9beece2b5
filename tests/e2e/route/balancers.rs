//! Sandboxes behind HAProxy, which tells their addresses by the PROXY protocol.

use lockkeeper_testkit::process::Running;

use super::{verdicts::*, *};

const SANDBOX: &str = "127.0.0.5";
const BALANCER: &str = "127.0.0.66";

#[tokio::test]
#[ignore = "needs namespaces, curl and HAProxy"]
async fn the_policy_cases_hold_behind_haproxy_for_a_bound_address() {
    in_namespace!();
    let world = World::with(|launch| {
        launch.settings["lists"] = lists();
        launch.settings["listen"]["transparent"] = "127.0.0.1:0".into();
        launch.settings["listen"]["proxy_protocol_from"] = json!([BALANCER]);
    })
    .await;
    world.dns.answer("example.org", Answer::of(&[PUBLIC]));
    world.dns.answer("private.example.org", Answer::of(&["127.0.0.9"]));
    let origins = [public_origin(80).await, public_origin(443).await, public_origin(8443).await];
    let caller = Caller::of(&world.server.launch);
    fs::write(caller.path("policy.yaml"), POLICY).unwrap();
    lockkeeper(&caller.launch, "policy set work/policy.yaml --org acme").await.ok();
    let sandbox = world.sandbox().await;
    lockkeeper(&caller.launch, &format!("address bind {SANDBOX} {}", sandbox.id())).await.ok();
    fs::write(caller.launch.path("ca.pem"), text(&sandbox.session["ca_bundle"])).unwrap();

    let (proxy, transparent) = (world.server.proxy, world.server.listener("transparent"));
    let routes =
        [(4001, proxy, "send-proxy"), (4002, proxy, "send-proxy-v2"), (4003, transparent, "send-proxy-v2")];
    let listen = |(port, to, header)| {
        format!(
            "listen at{port}\n bind 127.0.0.1:{port}\n server one {to} {header} source {BALANCER} check inter 200\n"
        )
    };
    let settings = "defaults\n mode tcp\n timeout connect 10s\n timeout client 1m\n timeout server 1m\n"
        .to_owned()
        + &routes.map(listen).concat();
    fs::write(caller.launch.path("haproxy.conf"), settings).unwrap();
    let _haproxy = Running(
        Command::new("/usr/sbin/haproxy")
            .args(["-db", "-q", "-f"])
            .arg(caller.launch.path("haproxy.conf"))
            .spawn()
            .unwrap(),
    );
    caller.in_home("timeout 30 sh -c 'until nc.openbsd -z 127.0.0.1 4003; do sleep 0.1; done'").await;

    for way in ["-x 127.0.0.1:4001", "-x 127.0.0.1:4002", "--connect-to ::127.0.0.1:4003"] {
        let before = world.records("").await.len();
        // Through one port of a balancer, a transparent connection can only be for port 80 or 443.
        let is_possible = |line: &&str| way.starts_with("-x") || !line.contains(":8443");
        let script = Vec::from_iter(requests().lines().filter(is_possible).map(str::to_owned)).join("\n");
        caller
            .in_home(&script.replace("curl ", &format!("curl --interface {SANDBOX} --cacert ca.pem {way} ")))
            .await;
        let mut records = world.records("").await.split_off(before);
        records.retain(|record| record["kind"] != "alert_raised");
        let cases = Vec::from_iter(CASES.into_iter().filter(|(_, url, _)| is_possible(url)));
        assert_verdicts(&cases, &origins, &records, way);
        assert!(
            records.iter().all(|record| record["source"] == SANDBOX && record["session"] == sandbox.id()),
            "{records:?}"
        );
    }
    let neighbour = "curl -s -o /dev/null -w '%{http_code}' --interface 127.0.0.6 -x 127.0.0.1:4002 http://plain.example.org";
    assert_eq!(caller.in_home(neighbour).await, "407");
}

//! What `run` says of the requests that were allowed, and still went wrong.

use super::*;

#[tokio::test]
#[ignore = "needs namespaces, curl and Node 22"]
async fn a_client_that_distrusts_the_proxy_is_offered_the_rule_that_mends_it() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let origin = public_origin(443).await;
    fs::write(caller.path("pinned.pem"), Pki::trusted().pem()).unwrap();
    let rule = format!("{{host: {ORIGIN}, inspect: false}}");
    for script in [
        format!("curl -fsS --cacert pinned.pem https://{ORIGIN}"),
        format!(
            "unset SSL_CERT_FILE; NODE_EXTRA_CA_CERTS=pinned.pem node -e 'fetch(\"https://{ORIGIN}\").then(reply => reply.text()).then(text => process.stdout.write(text))'"
        ),
    ] {
        let ran = caller.run(&["--allow", ORIGIN], &script).await;

        assert!(
            ran.code != 0 && ran.err.contains("certificate_refused") && origin.take().is_empty(),
            "{}",
            ran.err
        );
        let offered = ran
            .err
            .lines()
            .find_map(|line| line.strip_prefix("To relay its TLS unopened: --allow "))
            .unwrap();
        let offered = offered.trim_matches('\'');
        assert_eq!(offered.replace('"', ""), rule);
        assert_eq!(caller.run(&["--allow", ORIGIN, "--allow", offered], &script).await.ok(), "ok\n");
        origin.only();
    }
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn a_cut_is_in_the_summary_whether_or_not_the_request_was_seen() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let _silent =
        Origin::scripted_at(&format!("{PUBLIC}:443"), async |_socket| std::future::pending().await).await;
    for (mode, limit) in [("open", "idle"), ("allowlist", "duration")] {
        let policy =
            json!({"egress": {"mode": mode, "allow": [ORIGIN]}, "limits": {"idle": "1s", "duration": "3s"}});
        fs::write(caller.path("policy.yaml"), policy.to_string()).unwrap();

        let said = caller.run(&["--policy", "policy.yaml"], &format!("curl -s https://{ORIGIN}")).await.err;

        let is_about_it = |line: &str| [ORIGIN, "time_limit", limit].iter().all(|part| line.contains(part));
        assert!(said.contains("Allowed, but cut or failed:") && said.lines().any(is_about_it), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs namespaces, curl and Node"]
async fn a_refused_request_is_offered_the_narrowest_rule_and_an_srv_look_up_is_named() {
    in_namespace!();
    let (caller, _dns) = Caller::alone().await;
    let origin = public_origin(443).await;
    let mut flags = vec!["--allow", "{host: '*.example.org', download_only: true}"];
    let script = format!("curl -fs https://{ORIGIN}/read; curl -fs -d x https://{ORIGIN}/v1/items?a=b");
    let ran = caller.run(&flags, &script).await;
    assert_says(&ran.err, &[&format!("POST {ORIGIN}:443/v1/items")]);
    let advice = ran.err.lines().find_map(|line| line.strip_prefix("To let it through:")).unwrap();
    flags.extend(advice.split('\'').map(str::trim).filter(|word| !word.is_empty()));
    origin.take();
    caller
        .run(
            &flags,
            &format!("{script}; curl -d x https://{ORIGIN}/other; curl -X DELETE https://{ORIGIN}/v1/items"),
        )
        .await;
    assert_eq!(Vec::from_iter(origin.take().into_iter().map(|seen| seen.target)), ["/read", "/v1/items?a=b"]);

    let look_up =
        |name: &str| format!("node --no-warnings -e 'dns.resolveSrv(\"{name}._tcp.{ORIGIN}\", () => 0)'");
    assert_says(
        &caller.run(&flags, &look_up("_mongodb")).await.err,
        &[ORIGIN, "SRV records are not answered"],
    );
    assert_eq!(caller.run(&flags, &look_up("_https")).await.err, "");
}

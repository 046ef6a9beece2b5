//! `lockkeeper doctor`.

use super::*;

#[tokio::test]
#[ignore = "needs namespaces"]
async fn the_doctor_finds_each_fault_and_says_how_to_mend_it() {
    in_namespace!();
    let (mut caller, dns) = Caller::alone().await;
    let origin = public_origin(443).await;
    let well = lockkeeper(&caller.launch, "doctor --json").await.json();
    let names = Vec::from_iter(well["checks"].as_array().unwrap().iter().map(|check| text(&check["name"])));
    assert!(
        well["ok"] == true
            && ["kernel", "namespaces", "data folder", "way out"].iter().all(|name| names.contains(name)),
        "{well}"
    );
    assert_eq!(origin.only().method, "HEAD");
    assert!(!caller.launch.path("data").exists());

    let finds = async |launch: &Launch, line: &str, parts: &[&str]| {
        let ran = lockkeeper(launch, line).await;
        assert_eq!((ran.code, ran.out.matches("FAILED").count()), (1, 1), "{}", ran.out);
        assert_says(&ran.out, parts);
    };
    dns.answer("inside.example.org", Answer::of(&["127.0.0.1"]));
    finds(&caller.launch, "doctor inside.example.org", &["network.private_hosts"]).await;
    dns.answer("example.net", Answer::of(&[]));
    finds(&caller.launch, "doctor absent.example.net", &["network.dns_servers"]).await;
    finds(&caller.launch, "doctor example.org:8443", &["firewall"]).await;
    let mut distrustful = caller.launch.clone();
    distrustful.settings["network"]["extra_ca_files"] = json!([]);
    finds(&distrustful, "doctor", &["If your network inspects TLS"]).await;

    caller.launch.settings["data_dir"] = "origins.pem/data".into();
    finds(&caller.launch, "doctor", &["is not a folder", "LOCKKEEPER_DATA_DIR"]).await;
    caller.launch.settings["data_dir"] = "data".into();
    // The limit is this test's namespace's own.
    fs::write("/proc/sys/user/max_user_namespaces", "0").unwrap();
    finds(&caller.launch, "doctor", &["cannot make namespaces", "sysctl user.max_user_namespaces"]).await;
}

//! The files in `deploy/`, held to their formats and to the settings that they come with.

use super::*;

fn read(file: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(project_file("deploy").join(file)).unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs kubernetes-validate and docker-compose"]
async fn each_file_is_valid_for_its_tool() {
    let variables = tempfile::NamedTempFile::new().unwrap();
    let script = format!(
        "{} --strict kubernetes/*.yaml >&2 && /usr/bin/docker-compose -f compose/compose.yaml config -q",
        reference("venv/bin/kubernetes-validate").display()
    );
    let mut command = Command::new("sh");
    command.args(["-c", &script]).current_dir(project_file("deploy")).env("SANDBOX_ENV", variables.path());
    run(command, "").await.ok();
}

#[test]
fn network_policies_lead_only_to_the_ports_that_the_settings_give_each_kind_of_pod() {
    let (policies, server) = (read("kubernetes/network-policies.yaml"), read("kubernetes/lockkeeper.yaml"));
    let settings =
        lockkeeper_config::Settings::read(text(&server[0]["data"]["settings.yaml"]), "/".as_ref()).unwrap();
    let (listen, spec) = (settings.listen, |name: &str| {
        &policies.iter().find(|policy| policy["metadata"]["name"] == name).unwrap()["spec"]
    });
    let to_lockkeeper = |name| {
        let rule = &spec(name)["egress"][0];
        assert_eq!(rule["to"][0]["podSelector"], spec("lockkeeper")["podSelector"]);
        rule["ports"]
            .as_array()
            .unwrap()
            .iter()
            .map(|port| port["port"].as_u64().unwrap() as u16)
            .collect::<Vec<_>>()
    };

    let dns = listen.dns.unwrap().port();
    assert_eq!(to_lockkeeper("sandboxes"), [listen.proxy.port(), listen.transparent[0].port(), dns, dns]);
    assert_eq!(to_lockkeeper("workers"), [listen.api.port()]);
    assert_has(
        spec("sandboxes"),
        json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "ingress": []}),
    );
    assert_eq!(spec("sandboxes")["egress"].as_array().unwrap().len(), 1);
    let service = text(&server[1]["spec"]["clusterIP"]);
    assert_eq!(settings.sandbox.stub_range.net().addr().to_string(), service);
    assert_eq!(read("kubernetes/kata-sandbox.yaml")[0]["spec"]["dnsConfig"]["nameservers"], json!([service]));
}

#[test]
fn the_compose_sandbox_is_only_on_an_internal_network_where_the_api_is_not() {
    let compose = &read("compose/compose.yaml")[0];
    let settings = fs::read_to_string(project_file("deploy/compose/settings.yaml")).unwrap();
    let settings = lockkeeper_config::Settings::read(&settings, "/".as_ref()).unwrap();
    let (sandbox, networks) =
        (&compose["services"]["sandbox"], &compose["services"]["lockkeeper"]["networks"]);
    let [inside, outside] = ["sandbox", "outside"].map(|network| text(&networks[network]["ipv4_address"]));

    assert_eq!(sandbox["networks"].as_object().unwrap().keys().collect::<Vec<_>>(), ["sandbox"]);
    assert_eq!(
        (&compose["networks"]["sandbox"]["internal"], &sandbox["dns"]),
        (&json!(true), &json!([inside]))
    );
    assert_eq!(settings.listen.api.ip().to_string(), outside);
    assert_eq!(settings.sandbox.stub_range.net().addr().to_string(), inside);
    assert_eq!(
        settings.listen.transparent.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [format!("{inside}:80"), format!("{inside}:443")]
    );
}

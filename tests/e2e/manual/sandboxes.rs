//! The pages on what a sandbox may reach.

use super::*;

const NEWEST_SESSION: &str = "$(lockkeeper audit list --kind session_created --json | jq -r '.[-1].session')";

#[tokio::test]
#[ignore = "needs namespaces, curl, jq and Python"]
async fn a_platform_opens_narrows_and_ends_sessions() {
    in_namespace!();
    let reader = Reader::new().await;
    let [secret, _, _] = blocks("secrets.md");
    let [org, usage, open, example, narrow, bind] = blocks("sessions.md");

    reader.types(&secret).await;
    assert_eq!(reader.arrivals("authorization"), [format!("GET /v1/models Bearer {SECRET}")]);
    assert_says(&reader.types(&(org + &usage)).await, &["acme", "siem"]);
    assert_says(&reader.types(&open).await, &["sandbox_token", "LLM_API_KEY"]);
    for _ in 0..2 {
        assert_says(&reader.types(&example).await, &["request allow example.org", "session_ended"]);
        assert_eq!(reader.arrivals("authorization"), ["HEAD / -"]);
    }
    reader.types(&filled(&(narrow + &bind), &[("ses_…", NEWEST_SESSION)])).await;
    assert_says(&reader.types("lockkeeper audit list").await, &["session_restricted", "address_bound"]);
}

#[tokio::test]
#[ignore = "needs namespaces, curl, jq"]
async fn a_request_and_a_host_wait_for_their_person() {
    in_namespace!();
    let reader = Reader::new().await;
    let [asked, approved, alone] = blocks("asking.md");
    let first =
        |flags: &str| format!("$(lockkeeper approval list {flags} --json | jq -r '.[0].id // empty')");

    assert_says(&reader.types(&asked).await, &["approval_pending", "/approvals/call_"]);
    assert_eq!(reader.origin.connections(), 0);
    let said = reader.types(&filled(&approved, &[("call_…", &first("--person ana"))])).await;
    assert_says(&said, &["Form field “title”: Hello", "Approved."]);
    assert_eq!(reader.arrivals("content-length"), ["POST /issues 11"]);

    let id = first("");
    let answer =
        format!("until [ -n \"{id}\" ]; do sleep 0.1; done; lockkeeper approval approve {id}; wait $!");
    assert_says(&reader.types(&format!("{} &\n{answer}", alone.trim())).await, &["may download", "ok"]);
    assert_eq!(reader.arrivals("authorization"), ["GET / -"]);
}

#[tokio::test]
#[ignore = "needs namespaces, curl, jq"]
async fn the_common_policies_allow_what_they_say_and_no_more() {
    in_namespace!();
    let reader = Reader::new().await;
    let [confidential, one_source] = blocks("recipes.md");
    let fetch = async |arguments: &str| {
        reader.types(&format!("lockkeeper session exec -- curl -sS {arguments} 2>&1 || true")).await
    };

    reader.types(&confidential).await;
    assert_says(&fetch("https://data.example.org").await, &["host_not_allowed"]);
    assert_says(&fetch("-d data https://npm.example.org/demo").await, &["request_not_allowed"]);
    assert_eq!(reader.origin.connections(), 0);
    fetch("-H 'X-Data: 1' 'https://index.example.org/simple/Demo/?data'").await;
    assert_eq!(reader.arrivals("x-data"), ["GET /simple/demo/ -"]);

    let loosened = ["tools.read_only\n  - true\n  + false", "mcp.egress.mode\n  - off\n  + open"];
    reader.write("open.yaml", "egress: {mode: open}");
    assert_says(&reader.types("lockkeeper policy replay open.yaml").await, &loosened);
    assert_says(&reader.types(&one_source).await, &loosened);
    for refused in ["-d x https://data.example.org/v1/prices/today", "https://data.example.org/v1/keys"] {
        assert_says(&fetch(refused).await, &["request_not_allowed"]);
    }
    // Whether a body arrives with its head is a race, and curl must show the refusal either way.
    let posts = "for n in $(seq 20); do curl -sS -d x https://data.example.org/v1/prices/today; done";
    let said = reader.types(&format!("lockkeeper session exec -- sh -ec '{posts}'")).await;
    assert_eq!(said.matches("request_not_allowed").count(), 20);
    assert_eq!(reader.arrivals("x-api-key"), [format!("GET /v1/prices/today {SECRET}")]);

    let [list, block_list] = blocks("policy.md");
    reader.write("packages.txt", "packages.example.org");
    reader.types(&list).await;
    assert_eq!(fetch("https://packages.example.org").await, "ok");
    reader.write("hosts.txt", "0.0.0.0 packages.example.org");
    reader.types(&block_list).await;
    assert_says(&fetch("http://packages.example.org").await, &["host_denied"]);
}

#[tokio::test]
#[ignore = "needs namespaces, curl, jq"]
async fn commands_are_confined_alone_and_in_a_session() {
    in_namespace!();
    let reader = Reader::new().await;
    let [alone, joining] = blocks("run.md");
    let [secret, _, _] = blocks("secrets.md");
    reader.program("bin/pip", "curl -fsS https://packages.example.org/$2");
    reader.program("bin/make", "curl -fsS https://cdn.example.org/make");
    reader
        .program("agent", r#"curl -fsS -H "Authorization: Bearer $API_TOKEN" https://api.example.org/agent"#);
    let with_secret = format!("GET /agent Bearer {SECRET}");

    reader.types(&format!("export API_TOKEN={SECRET}\n{alone}")).await;
    assert_eq!(reader.arrivals("authorization"), ["GET /demo -", &with_secret, "GET /make -", "GET /make -"]);

    reader.types(&(secret + &joining)).await;
    assert_eq!(reader.arrivals("authorization").pop(), Some(with_secret));
}

#[tokio::test]
#[ignore = "needs namespaces, curl, jq and nftables"]
async fn a_wall_is_put_up_and_taken_down() {
    in_namespace!();
    let reader = Reader::new().await;
    let [wall, _needs_docker] = blocks("walls.md");
    reader.write("settings.yaml", &fenced("walls.md", "yaml")[0]);
    reader.program("bin/sudo", r#""$@" && nft list ruleset"#);
    reader.types("ip link add tap0 type veth; lockkeeper session create --agent builder").await;

    let said = reader.types(&filled(&wall, &[("ses_…", NEWEST_SESSION)])).await;

    assert_says(&said, &["tap0", "172.16.0.2"]);
    assert!(!reader.types("nft list ruleset").await.contains("172.16.0.2"));
}

#[tokio::test]
#[ignore = "needs namespaces, curl and jq"]
async fn a_coding_agent_runs_under_profiles() {
    in_namespace!();
    let reader = Reader::new().await;
    let [first, _waits_for_ever, copying, own, login, doctor, listing] = blocks("agents.md");
    let readme = fs::read_to_string(project_file("README.md")).unwrap();
    assert!(readme.split("```sh\n").nth(1).unwrap().starts_with(&first));
    let ask_the_model =
        r#"curl -fsS -d '{}' -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/messages"#;
    reader.program("bin/claude", ask_the_model);
    reader.program("bin/gh", "echo a-token-of-the-forge");
    let keys = filled(first.rsplit_once("lockkeeper run").unwrap().0, &[("…", SECRET)]);
    let [own_file, login_file] = fenced("agents.md", "yaml").try_into().unwrap();
    reader.write("agent.yaml", own_file);
    reader.write("login.yaml", login_file);
    reader.types("mkdir ~/notes").await;

    reader.types(&filled(&first, &[("…", SECRET)])).await;
    reader.types(&format!("{keys}{copying}{own}")).await;
    assert_eq!(reader.arrivals("x-api-key"), vec![format!("POST /v1/messages {SECRET}"); 3]);
    reader.types(&login).await;
    assert_eq!(reader.arrivals("x-api-key"), ["POST /v1/messages -"]);
    assert_says(&reader.types(&doctor).await, &["answered over TLS"]);
    reader.types(&listing).await;
    assert_says(
        &reader.types("lockkeeper policy check https://api.anthropic.com/v1/messages --method POST").await,
        &["allowed"],
    );
}

#[tokio::test]
#[ignore = "needs namespaces, pip, jq"]
async fn a_package_is_installed_and_found_again() {
    in_namespace!();
    let folder = tempfile::tempdir().unwrap();
    crate::served::python_package(folder.path());
    let page = "<a href=/demo-1.0-py3-none-any.whl data-upload-time=2020-01-01T00:00:00Z>demo</a>";
    fs::write(folder.path().join("demo"), page).unwrap();
    let files = folder.path().to_owned();
    let reader = Reader::with_origin(move |seen| crate::served::file_in(&files, seen), |_| {}).await;
    // pyenv's stand-in for pip fails if it cannot write to its own folder afterwards.
    reader.program("bin/pip", r#"exec "$(python3 -c 'import sys; print(sys.executable)')" -m pip "$@""#);
    let [install, review] = blocks("packages.md");

    reader.types(&format!("export PIP_INDEX_URL=https://index.example.org/simple\n{install}")).await;

    assert!(reader.path("lib/demo.py").exists());
    let id = reader.types("lockkeeper audit packages --package demo --json | jq -j .[0].session").await;
    assert_says(&reader.types(&filled(&review, &[("ses_…", &id)])).await, &["python     demo     1.0", &id]);
    assert_says(&fs::read_to_string(reader.path("bom.json")).unwrap(), &["pkg:pypi/demo@1.0"]);
}

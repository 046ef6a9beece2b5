//! The pages for operators and reviewers.

use super::*;

#[tokio::test]
#[ignore = "needs namespaces, curl, jq"]
async fn a_reviewer_follows_an_alert_and_verifies_the_trail() {
    in_namespace!();
    let reader = Reader::new().await;
    let [webhook] = blocks("webhooks.md");
    let [alerts] = blocks("alerts.md");
    let [audit] = blocks("audit.md");
    let [evidence] = blocks("evidence.md");
    let [links] = blocks("signing-in.md");

    assert_says(&reader.types(&webhook).await, &["whsec_"]);
    assert_eq!(reader.arrivals("content-type"), ["POST /lockkeeper application/json"]);
    reader.types("lockkeeper policy mode open").await;
    let fetch = "curl -s --noproxy '' https://paste.example.org https://localhost || true";
    reader.types(&format!("lockkeeper session exec --label job=4711 -- {fetch}")).await;
    let raised =
        async || reader.types("lockkeeper alert list --json").await.parse::<Value>().unwrap().get(0).cloned();
    let alert = eventually("the alert", raised).await;

    assert_says(
        &reader.types(&filled(&alerts, &[("alr_…", text(&alert["id"]))])).await,
        &["private_address"],
    );
    let said = reader.types(&filled(&audit, &[("4711 --json", "4711 --json &")])).await;
    assert_says(&said, &["localhost:443"]);
    assert_says(&fs::read_to_string(reader.path("uploads.csv")).unwrap(), &["paste.example.org"]);
    assert_says(&reader.types(&evidence).await.to_lowercase(), &["intact"]);
    assert_eq!(reader.types(&links).await.matches("http://127.0.0.1:3129/").count(), 3);
}

#[tokio::test]
#[ignore = "needs namespaces, curl, jq"]
async fn an_operator_rotates_keys_and_restores_a_backup() {
    in_namespace!();
    let reader = Reader::new().await;
    let [master_key, authority] = blocks("keys.md");
    let [_synopsis, _replicas, backup] = blocks("operations.md");
    reader.types("lockkeeper org create acme").await;
    let oldest = "$(lockkeeper ca list --org acme --json | jq -r '.[0].id')";

    reader.types(&(master_key + &filled(&authority, &[("ID", oldest)]))).await;
    assert_says(
        &reader.types("lockkeeper audit list --org acme").await,
        &["authority_added", "authority_removed"],
    );

    reader.write("settings.yaml", "{}");
    reader.write("new-settings.yaml", "data_dir: new");
    reader.types(&backup).await;
    let restored = reader.types("lockkeeper audit list --org acme --config new-settings.yaml").await;
    assert_says(&restored, &["authority_removed"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL, curl and openssl"]
async fn two_replicas_share_a_policy() {
    let [_, replicas, _] = blocks("operations.md");
    let dns = Dns::start().await;
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
    launch.settings = Value::Null;
    launch.env = Vec::new();
    let database = new_postgres_database().await;
    // An address of loopback that no other run of this test has.
    let own = format!("127.{}.{}.1:", fastrand::u8(1..), fastrand::u8(..));
    let blanks =
        [("127.0.0.1:", own.as_str()), ("postgres://lockkeeper@db.example.org/lockkeeper", &database)];

    let said = run(shell(&launch, &filled(&replicas, &blanks)), "").await.ok();

    assert_says(&said, &["mode: allowlist", "- example.org"]);
}

#[tokio::test]
#[ignore = "needs namespaces"]
async fn an_admin_keeps_the_configuration_in_files() {
    in_namespace!();
    let reader = Reader::new().await;
    let [applying, exporting, schemas] = blocks("apply.md");
    reader.write("lockkeeper/acme.yaml", &fenced("apply.md", "yaml")[0]);
    reader.write("lockkeeper/ads.txt", "0.0.0.0 ads.example.com");
    let keys = format!("export API_KEY={SECRET} WIKI_TOKEN='Bearer {SECRET}'\n");

    assert_says(&reader.types(&(keys + &applying)).await, &["dry run", "add connectors.wiki", "Applied."]);
    assert_says(&reader.types(&exporting).await, &["No changes"]);
    reader.types(&schemas).await;
    assert_says(&fs::read_to_string(reader.path("apply.schema.json")).unwrap(), &["$defs"]);
}

#[tokio::test]
#[ignore = "needs namespaces, python3"]
async fn long_transfers_show_their_progress_on_a_terminal_and_nowhere_else() {
    in_namespace!();
    let reader = Reader::new().await;
    let on_terminal = "TERM=xterm python3 -c 'import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) and 1)'";
    for (line, progress) in [
        ("lockkeeper backup all.jsonl", "Backing up "),
        (
            "env -u LOCKKEEPER_CONFIG LOCKKEEPER_DATA_DIR=$(mktemp -d -p .) lockkeeper restore all.jsonl",
            "Restoring ",
        ),
        ("lockkeeper audit export -o trail.jsonl", "Exporting "),
        ("lockkeeper audit verify trail.jsonl", "Reading "),
    ] {
        assert_says(&reader.types(&format!("{on_terminal} {line}")).await, &[progress]);
        assert!(!reader.types(&format!("TERM=xterm {line} 2>&1")).await.contains(progress));
    }
}

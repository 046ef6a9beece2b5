//! What was fetched, by whom, as a reviewer finds it.

use super::*;
use crate::{cli::run, console::with_console, outside::bare};

on_both_engines!(a_reviewer_finds_what_a_session_fetched_and_who_fetched_a_version);

async fn a_reviewer_finds_what_a_session_fetched_and_who_fetched_a_version(engine: Engine) {
    let index = Index::with(World::on(engine).await, json!({"min_age": "3d"}), listing, any_file).await;
    let world = &index.world;
    let [first, second, looker] = [world.sandbox().await, world.sandbox().await, world.sandbox().await];
    for (sandbox, path) in
        [(&first, WHEEL), (&first, WHEEL), (&first, TARBALL), (&first, YOUNG_WHEEL), (&second, TARBALL)]
    {
        index.file(sandbox, path).await;
    }
    looker
        .fetch(Way::Intercepted, &index.files_host(), Request::head(TARBALL).body(full("")).unwrap())
        .await
        .assert_served();

    let [listing, file] = world.traffic(&second).await;
    assert_has(
        &listing,
        json!({"host": "index.test", "package": "@scope/demo", "version": null, "status": 200}),
    );
    assert_has(
        &file,
        json!({"host": "files.test", "ecosystem": "npm", "package": "@scope/demo", "version": "1.0.0", "end": "complete"}),
    );
    let path = format!("{}/packages", session_path(&first));
    let fetched = world.service.get(&path).await.ok();
    let purls = Vec::from_iter(fetched["items"].as_array().unwrap().iter().map(|item| text(&item["purl"])));
    assert_eq!(
        (purls, &fetched["complete"]),
        (vec!["pkg:npm/%40scope/demo@1.0.0", "pkg:pypi/demo@1.0"], &json!(true))
    );
    for query in ["package=@scope/demo&version=1.0.0", "package=@scope/demo@1.0.0"] {
        let found = world.admin.get(&format!("/v1/packages?{query}")).await.ok();
        let mut sessions =
            Vec::from_iter(found["items"].as_array().unwrap().iter().map(|item| text(&item["session"])));
        sessions.sort_by_key(|id| *id != first.id());
        assert_eq!(sessions, [first.id(), second.id()]);
    }
    assert_eq!(world.admin.get("/v1/packages?package=demo==2.0").await.ok()["items"], json!([]));
    assert_eq!(world.admin.get("/v1/packages?package=demo%3E1").await.status, 400);
    assert_eq!(world.service.get("/v1/packages?package=demo").await.status, 403);
    assert_eq!(world.other_org().await.admin.get(&path).await.status, 404);
    assert_eq!(world.admin.get("/v1/sessions/ses_mistyped/packages/cyclonedx").await.status, 404);
}

#[tokio::test]
#[ignore = "needs CycloneDX's own validator"]
async fn the_bill_of_materials_is_valid_cyclonedx() {
    let index = Index::new(json!({})).await;
    let sandbox = index.world.sandbox().await;
    for path in [WHEEL, TARBALL] {
        index.file(&sandbox, path).await.assert_served();
    }
    let bill = index.world.admin.get(&format!("{}/packages/cyclonedx", session_path(&sandbox))).await.text();
    let mut python = bare(reference("indexes/venv/bin/python"));
    python.args([
        "-c",
        "import json, sys; from packageurl import PackageURL; from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
bill = sys.stdin.read()
print(JsonStrictValidator(SchemaVersion.V1_6).validate_str(bill), [PackageURL.from_string(part['purl'])[:4] for part in json.loads(bill)['components']])",
    ]);
    assert_eq!(
        run(python, &bill).await.ok(),
        "None [('npm', '@scope', 'demo', '1.0.0'), ('pypi', None, 'demo', '1.0')]\n"
    );
}

#[tokio::test]
async fn the_console_adds_a_rule_by_its_form_and_shows_what_was_fetched() {
    let index = Index::with(World::with(with_console).await, json!({}), listing, any_file).await;
    let world = &index.world;
    world.allow(json!(["docs.example.org"])).await;
    let tab = world.tab("admin").await;
    let url = format!("https://{}/simple", index.host());
    let form = async |min_age| {
        let fields = [
            ("packages.index", url.as_str()),
            ("packages.min_age", min_age),
            ("packages.deny", "Left_Pad, x*"),
        ];
        tab.form("/internet", "Review the change").await.with("packages.kind", "python").with_all(&fields)
    };
    assert_says(&tab.submit(&form("3").await).await.text(), &["3d for days", &url, "docs.example.org"]);
    let preview = tab.submit(&form("3 days").await).await.text();
    tab.submit(&form::Form::of(&preview, "Save")).await;
    let added =
        json!({"packages": "python", "index": url + "/", "min_age": "3d", "deny": ["left-pad", "x*"]});
    assert_eq!(
        world.admin.get("/v1/policy").await.ok()["egress"]["allow"],
        json!(["docs.example.org", added])
    );

    let sandbox = world.sandbox().await;
    index.file(&sandbox, WHEEL).await.assert_served();
    let auditor = world.tab("auditor").await;
    let page = format!("/sessions/{}", sandbox.id());
    assert_says(&auditor.words(&page).await, &["It fetched 1 package", "python demo 1.0"]);
    assert_says(&auditor.download(&format!("{page}/packages.cdx.json")).await, &["pkg:pypi/demo@1.0"]);
    assert_says(&auditor.words("/packages?package=DEMO&version=1.0").await, &[sandbox.id()]);
    assert_says(&auditor.words("/packages?package=demo&version=2.0").await, &["No session has fetched it"]);
}

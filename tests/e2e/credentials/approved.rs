//! Real clients write to Gitea with a credential that they do not hold, once their person has approved.

use lockkeeper_testkit::process::Running;

use super::{
    real::{SITE, scene},
    *,
};
use crate::console::{Browser, with_console};

/// `retried COMMAND…` runs a command that must fail, waits for the person, and runs the command again.
const RETRIED: &str = r#"work=$PWD; cd /tmp
    retried() {
        if "$@" > out 2>&1; then echo "passed unasked: $*"; exit 1; fi
        mv out $work/asked; timeout 60 sh -c "until rm $work/agreed 2>/dev/null; do sleep 0.1; done"; "$@" 2>&1
    }"#;

async fn gitea_with(rule: Value, wait: &str) -> (Scene, Running) {
    let scene = scene(with_console).await;
    let gitea = scene.start_gitea().await;
    scene.at_gitea("user/repos", Some(json!({"name": "app", "private": true, "auto_init": true}))).await;
    let token = scene.at_gitea("users/ana/tokens", Some(json!({"name": "agent", "scopes": ["all"]}))).await;
    scene.put_secret("api", json!({"hosts": ["git.test:3000"], "value": token["sha1"]})).await;
    let rule = with(json!({"host": "git.test:3000", "download_only": true}), rule);
    scene.set_policy(json!({"egress": {"mode": "allowlist", "allow": [rule], "wait": wait}})).await;
    (scene, gitea)
}

fn anas() -> Value {
    json!({"actor": {"kind": "person", "id": "ana"}, "grants": ["secret:api"]})
}

impl Scene {
    /// Returns what the sandbox's command said as it failed, once it has.
    async fn until_asked(&self) -> String {
        let path = self.server.launch.path("work/asked");
        let said = eventually_within(PATIENCE * 3, "a refusal", async || {
            fs::read_to_string(&path).ok().filter(|said| !said.is_empty())
        })
        .await;
        fs::remove_file(path).unwrap();
        said
    }

    fn go_on(&self) {
        fs::write(self.server.launch.path("work/agreed"), "").unwrap();
    }

    async fn last_message_on(&self, branch: &str) -> Value {
        self.at_gitea(&format!("repos/ana/app/commits?sha={branch}"), None).await[0]["commit"]["message"]
            .take()
    }
}

#[tokio::test]
#[ignore = "needs namespaces, curl, git, Gitea and Chromium"]
async fn git_pushes_to_its_own_branch_is_refused_on_main_and_pushes_there_after_approval() {
    in_namespace!();
    let (scene, _gitea) = gitea_with(json!({"push": ["refs/heads/agent/**"]}), "0s").await;
    // Past a megabyte git sends a probe first, and then the pack in chunks.
    let commit = |message: &str| {
        format!(
            "{RETRIED}; git clone -q {SITE}/ana/app.git; cd app; head -c 3000000 /dev/urandom > data; git add data
             git -c user.name=Agent -c user.email=agent@example.org commit -qm '{message}'"
        )
    };
    let script = format!(
        "{}; git push -q origin HEAD:agent/work; git push origin HEAD:main 2>&1 || true",
        commit("Mine")
    );
    let said = scene.in_sandbox(anas(), &script).await;
    assert_says(&said, &["[remote rejected] HEAD -> main", "no rule allows a push to refs/heads/main"]);
    assert_eq!(scene.last_message_on("agent/work").await, "Mine\n");

    let rule = json!({"host": "git.test:3000", "download_only": true, "otherwise": "ask"});
    scene.set_policy(json!({"egress": {"mode": "allowlist", "allow": [rule], "wait": "0s"}})).await;
    let script = format!("{}; retried git push origin HEAD:main", commit("Fix <b>the</b> build"));
    let approve = async {
        let mut browser = Browser::of(&scene, "ana").await;
        let said = scene.until_asked().await;
        let link = said
            .split_whitespace()
            .find(|word| word.contains("/approvals/"))
            .unwrap_or_else(|| panic!("{said}"));
        browser.open(link).await;
        let card = browser.see("Push to git.test:3000").await;
        assert_says(
            &card,
            &["Move refs/heads/main", "Fix <b>the</b> build", "Agent <agent@example.org>", "The secret api"],
        );
        assert_eq!(scene.last_message_on("main").await, "Initial commit\n");
        browser.press("Approve").await;
        browser.see("Approved.").await;
        scene.go_on();
    };
    assert_says(&tokio::join!(scene.in_sandbox(anas(), &script), approve).0, &["HEAD -> main"]);
    assert_eq!(scene.last_message_on("main").await, "Fix <b>the</b> build\n");
}

#[tokio::test]
#[ignore = "needs namespaces, curl, npm, httpx and Gitea"]
async fn npm_curl_and_httpx_each_get_through_by_their_retry() {
    in_namespace!();
    // httpx gives up before the wait is over.
    let (scene, _gitea) = gitea_with(json!({"otherwise": "ask"}), "2s").await;
    let script = format!(
        r#"{RETRIED}; issues={SITE}/api/v1/repos/ana/app/issues
        retried curl -sS --fail-with-body --json '{{"title": "By curl"}}' $issues
        upload="import httpx; httpx.post('$issues/1/assets', files={{'attachment': ('plan.txt', b'A plan')}}, timeout=httpx.Timeout(20, read=int(open('read').read()))).raise_for_status()"
        echo 1 > read; by_httpx() {{ python -c "$upload" || {{ echo 20 > read; false; }}; }}; retried by_httpx
        mkdir demo; cd demo; echo '{{"name": "demo", "version": "1.0.0"}}' > package.json
        echo '//git.test:3000/api/packages/ana/npm/:_authToken=lockkeeper-placeholder-api' > ~/.npmrc
        npm_publish() {{ (cd /tmp/demo; npm publish --no-update-notifier --registry {SITE}/api/packages/ana/npm/); }}
        cd /tmp; retried npm_publish"#
    );
    let approve = async {
        let ana = person(&scene, "ana").await;
        for (failure, shown) in
            [("approval_pending", "By curl"), ("ReadTimeout", "plan.txt"), ("/approvals/", "1.0.0")]
        {
            assert_says(&scene.until_asked().await, &[failure]);
            let [approval] = ana.list("/v1/approvals?limit=10").await.try_into().unwrap();
            assert_says(&approval["card"].to_string(), &[shown]);
            ana.post(&approval_path(&approval), json!({"decision": "approve", "digest": approval["digest"]}))
                .await
                .ok();
            scene.go_on();
        }
    };

    tokio::join!(scene.in_sandbox(anas(), &script), approve);

    let [issue] =
        serde_json::from_value::<[Value; 1]>(scene.at_gitea("repos/ana/app/issues", None).await).unwrap();
    assert_eq!((&issue["title"], issue["assets"].as_array().unwrap().len()), (&json!("By curl"), 1));
    assert_has(&scene.at_gitea("packages/ana", None).await[0], json!({"name": "demo", "version": "1.0.0"}));
}

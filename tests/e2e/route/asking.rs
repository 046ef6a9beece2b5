//! `lockkeeper run --ask`, with no server.

use super::*;
use crate::cli::spawn_piped;

impl Caller {
    pub(super) async fn approval(&self, line: &str) -> Ran {
        lockkeeper(&self.launch, &format!("approval {line}")).await
    }

    /// Returns the id of the card with this title, once it waits.
    pub(super) async fn card(&self, title: &str) -> String {
        eventually(title, async || {
            let waiting = self.approval("list --json").await.json();
            let card =
                waiting.as_array().unwrap().iter().find(|approval| approval["card"]["title"] == title)?;
            Some(text(&card["id"]).to_owned())
        })
        .await
    }
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn answers_from_another_terminal_take_effect_while_the_command_runs() {
    in_namespace!();
    let (mut caller, dns) = Caller::alone().await;
    // A socket's own path could not be this long.
    caller.launch.settings["data_dir"] = "deep/".repeat(30).into();
    let origin = public_origin(443).await;
    let script = format!(
        "curl -sS https://{ORIGIN}/; curl -sS -d notes https://api.example.org/publish
         {NO_PROXY}; curl -sS -d all https://second.example.org/; curl -s https://third.example.org/ || echo refused"
    );
    let flags = ["--ask", "--allow", "{host: api.example.org, download_only: true, otherwise: ask}"];
    let answer = async {
        let id = caller.card(&format!("Reach {ORIGIN}")).await;
        assert!(dns.was_never_asked());
        assert_says(&caller.approval(&format!("approve {id}")).await.ok(), &["may download"]);
        let id = caller.card("Send POST to api.example.org").await;
        assert_says(&caller.approval(&format!("show {id} --save saved")).await.ok(), &["  | notes"]);
        assert_eq!(fs::read(caller.launch.path("saved/1-body")).unwrap(), b"notes");
        caller.approval(&format!("approve {id}")).await.ok();
        caller
            .approval(&format!("approve {} --access all", caller.card("Reach second.example.org").await))
            .await
            .ok();
        caller.approval(&format!("reject {}", caller.card("Reach third.example.org").await)).await.ok();
    };

    let (ran, ()) = tokio::join!(caller.run(&flags, &script), answer);

    assert_says(
        &ran.err,
        &[&format!("Lockkeeper asks: Reach {ORIGIN}?"), "approval approve call_", "rejected"],
    );
    assert_eq!(ran.ok(), "ok\nok\nok\nrefused\n");
    let bodies = Vec::from_iter(origin.take().into_iter().map(|seen| String::from_utf8(seen.body).unwrap()));
    assert_eq!(bodies, ["", "notes", "all"]);
    assert_eq!(caller.records("--kind host_allowed").await.len(), 2);
    assert_eq!(caller.records("--kind approval_used").await[0]["path"], "/publish");
    assert_eq!(fs::read_dir(caller.launch.path(&"deep/".repeat(30)).join("runs")).unwrap().count(), 0);
}

#[tokio::test]
#[ignore = "needs namespaces and curl"]
async fn the_command_cannot_answer_its_own_question_and_a_killed_run_leaves_no_card() {
    in_namespace!();
    let (caller, dns) = Caller::alone().await;
    fs::write(caller.path("policy.yaml"), "egress: {mode: allowlist, unlisted: ask, wait: 0s}").unwrap();
    let program = env!("CARGO_BIN_EXE_lockkeeper");
    let home = caller.launch.path("");
    let data = caller.launch.path("data");
    let script = format!(
        "export LOCKKEEPER_DATA_DIR={}
         id=$(curl -si http://{ORIGIN}/ | grep -o 'call_[0-9a-z]*' | head -1); echo $id > id
         {program} approval approve $id --yes > tried 2>&1; find $LOCKKEEPER_DATA_DIR -mindepth 1 >> tried 2>/dev/null
         curl -s http://{ORIGIN}/ > then; mv then again; sleep 60",
        data.display()
    );
    let mounts = ["--mount", program, "--mount", home.to_str().unwrap(), "--unix-sockets", "shown"];
    let mut running =
        spawn_piped(caller.command(&[&mounts[..], &["--policy", "policy.yaml"]].concat(), &script));
    let again = eventually("a second attempt", async || fs::read_to_string(caller.path("again")).ok()).await;

    let id = fs::read_to_string(caller.path("id")).unwrap();
    assert_says(&again, &["approval_pending", &format!("lockkeeper approval approve {}", id.trim())]);
    let tried = fs::read_to_string(caller.path("tried")).unwrap();
    assert!(tried.contains("no running `lockkeeper run`") && !tried.contains("runs/"), "{tried}");
    assert_eq!(caller.card(&format!("Reach {ORIGIN}")).await, id.trim());
    assert!(dns.was_never_asked());

    running.kill().await.unwrap();
    assert_eq!(caller.approval("list").await.ok(), "Nothing waits.\n");
    assert_eq!(fs::read_dir(data.join("runs")).unwrap().count(), 0);
}

//! What the card of a request shows.

use std::{fs, process::Command};

use super::*;
use crate::served::prepare;

impl Asked {
    /// Each attachment's name and bytes.
    async fn attachments(&self, approval: &Value) -> Vec<(String, Vec<u8>)> {
        let mut all = Vec::new();
        for file in approval["card"]["attachments"].as_array().unwrap() {
            let reply = self
                .ana
                .get(&format!("{}/attachments/{}", approval_path(approval), text(&file["handle"])))
                .await;
            assert_eq!(
                (reply.status, json!(lockkeeper_store::sha256_hex(&reply.body))),
                (200, file["sha256"].clone())
            );
            all.push((text(&file["name"]).to_owned(), reply.body));
        }
        all
    }
}

#[tokio::test]
async fn a_card_shows_the_whole_request_or_says_what_must_be_downloaded() {
    let asked = Asked::new().await;
    let json = format!(r#"{{"to": "a", "to": "\u0062\u202e", "pad": "{}", "last": 1}}"#, "x".repeat(200_000));
    let approval = asked.asks(posted("/send?note=%68i", &[("x-app", "web")], &json)).await;
    assert_eq!(approval["card"]["title"], format!("Send POST to {}", asked.host()));
    assert_eq!(field(&approval, "URL"), format!("https://{}/send?note=%68i", asked.host()));
    assert!(field(&approval, "URL, decoded").ends_with("?note=hi"));
    assert_eq!(field(&approval, "Credential to be added"), "The secret api");
    assert_says(field(&approval, "Headers"), &["x-app: web", "content-length: "]);
    assert_says(
        field(&approval, "Body, as JSON"),
        &["\"to\": \"a\",\n  \"to\": \"b⟦U+202E⟧\"", "\"last\": 1\n}"],
    );
    assert!(!approval.to_string().contains(SECRET) && warnings(&approval).contains("invisible"));
    assert!(asked.attachments(&approval).await == [("body".to_owned(), json.into_bytes())]);

    let form = [("content-type", "application/x-www-form-urlencoded")];
    let approval = asked.asks(posted("/", &form, "Method=a+b%26c&empty=&raw=%ff")).await;
    let values = ["Method", "empty", "raw"].map(|name| field(&approval, &format!("Form field “{name}”")));
    assert_eq!((values, field(&approval, "Method")), (["a b&c", "(empty)", "⟦0xFF⟧"], "POST"));

    for (headers, body, warning) in [
        (&[][..], pattern(1000), "not text"),
        (&[("content-encoding", "gzip")], b"looks like text".to_vec(), "compressed"),
        (&[], vec![b'x'; (256 << 10) + 1], "longer than 256 KiB"),
    ] {
        let approval = asked.asks(posted("/", headers, &body)).await;
        assert!(
            warnings(&approval).contains(warning) && !approval.to_string().contains("\"Body\""),
            "{approval}"
        );
        assert!(asked.attachments(&approval).await[0].1 == body);
    }
}

#[tokio::test]
async fn a_multipart_form_is_laid_out_and_its_retry_may_choose_another_boundary() {
    let asked = Asked::new().await;
    let file = pattern(2_500_000);
    let body = |boundary: &str, end: &str| {
        let head = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"title\"\r\n\r\nThe plan\r\n--{boundary}\r\n\
             Content-Disposition: form-data; name=\"file\"; filename=\"../plan.bin\"\r\n\r\n"
        );
        [head.as_bytes(), &file, format!("\r\n--{boundary}--\r\n{end}").as_bytes()].concat()
    };
    let form = |boundary: &str, end: &str| {
        posted(
            "/",
            &[("content-type", &format!("multipart/form-data; boundary={boundary}"))],
            body(boundary, end),
        )
    };
    let approval = asked.asks(form("a", "")).await;
    assert_eq!(field(&approval, "Form field “title”"), "The plan");
    assert!(asked.attachments(&approval).await[0] == (".._plan.bin".to_owned(), file.clone()));

    let with_epilogue = asked.asks(form("a", "hidden")).await;
    assert!(with_epilogue["id"] != approval["id"] && !with_epilogue.to_string().contains("The plan"));
    asked.approve(&approval).await;
    asked.send(form("smuggled-bits", "")).await.assert_ok();
    let seen = asked.origin.only();
    assert!(seen.body == body("a", "") && seen.header("content-type").unwrap().ends_with("boundary=a"));
}

#[tokio::test]
#[ignore = "needs git"]
async fn a_push_shows_the_commits_that_its_ids_prove_and_warns_of_what_it_cannot_show() {
    let asked = Asked::new().await;
    for (format, packing) in [("sha1", "--delta-base-offset"), ("sha256", "")] {
        let folder = tempfile::tempdir().unwrap();
        // The messages are so alike that git packs most of the commits as deltas.
        let script = format!(
            "git init -q -b main --object-format={format} .; git config user.name Agent; git config user.email a@example.org
             for n in 0 1 2 3 4; do echo $n > f; git add f; git commit -qm \"Change $n\" -m \"$(seq 300)\"; done
             git tag -am Released v1
             printf 'v1\\n^main~4\\n' | git pack-objects -q --revs --stdout {packing} > new.pack
             git index-pack new.pack; git verify-pack -v new.idx | awk '$2 == \"commit\" && NF == 7' | grep -q ."
        );
        prepare(folder.path(), &script);
        let id = |name: &str| {
            let said =
                Command::new("git").args(["rev-parse", name]).current_dir(&folder).output().unwrap().stdout;
            String::from_utf8(said).unwrap().trim().to_owned()
        };
        let pack = fs::read(folder.path().join("new.pack")).unwrap();
        let pushing = |old: &str, new: &str, pack: &[u8]| {
            let commands = packet(&format!("{old} {new} refs/heads/main\0report-status")) + "0000";
            push_of([commands.as_bytes(), pack].concat())
        };

        let approval = asked.asks(pushing(&id("main~4"), &id("v1"), &pack)).await;
        assert_eq!(
            field(&approval, "Refs"),
            format!("Move refs/heads/main from {} to {}", id("main~4"), id("v1"))
        );
        assert_says(field(&approval, &format!("Tag {:.12}", id("v1"))), &["Tagger: Agent", "Released"]);
        for back in 0..4 {
            let commit = field(&approval, &format!("Commit {:.12}", id(&format!("main~{back}"))));
            assert_says(
                commit,
                &["Author: Agent <a@example.org>, 20", &format!("Change {}\n", 4 - back), "\n300"],
            );
        }
        assert!(
            warnings(&approval).contains("cannot show the files") && !warnings(&approval).contains("force")
        );
        assert!(asked.attachments(&approval).await[0] == ("push.pack".to_owned(), pack.clone()));

        let stranger = "f".repeat(id("main").len());
        assert_says(
            &warnings(&asked.asks(pushing(&stranger, &id("main"), &pack)).await),
            &["may be a force push", &format!("build on {:.12}, which the card cannot show", id("main~4"))],
        );
        let decoy = asked.asks(pushing(&id("main~4"), &stranger, &pack)).await;
        assert!(
            warnings(&decoy).contains("cannot show the commit") && !decoy.to_string().contains("Change 4")
        );
        let deletion = asked.asks(pushing(&id("main"), &stranger.replace('f', "0"), b"")).await;
        assert_says(&warnings(&deletion), &["deletes refs/heads/main"]);

        asked.approve(&approval).await;
        asked.send(pushing(&id("main~4"), &id("v1"), b"PACK of other bytes")).await.assert_ok();
        assert!(asked.origin.only().body.ends_with(&pack));
    }
}

//! Claude Code, Codex and Gemini CLI under their profiles, against a fake model and a fake GitHub.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use lockkeeper_testkit::process::Running;

use super::*;
use crate::served::git_backend;

const MODEL: &str = "93.184.215.2";
const MODEL_KEY: &str = "sk-ant-api03-marker0of0the0models0real0key";
const GITHUB_TOKEN: &str = "ghp_marker0of0the0real0token0at0the0forge";

/// A developer in a worktree of a repository that was cloned from GitHub by SSH.
struct Developer {
    caller: Caller,
    github: Origin,
    dns: Dns,
    _model: Running,
}

impl Developer {
    async fn with(variable: &'static str, model_host: &str) -> Self {
        let (mut caller, dns) = Caller::alone().await;
        caller.install_agents();
        caller.launch.env.extend([(variable, MODEL_KEY.into()), ("GH_TOKEN", GITHUB_TOKEN.into())]);
        caller.launch.through =
            ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"].map(String::from).into();
        dns.answer("github.com", Answer::of(&[PUBLIC]));
        dns.answer(model_host, Answer::of(&[MODEL]));
        let set_up = "git config --global user.name Ana; git config --global user.email ana@example.org
            git init -qb main app; git -C app commit -q --allow-empty -m First; git clone -q --bare app github/acme/app.git
            git -C app remote add origin git@github.com:acme/app.git; git -C app worktree add -qb feature ../work";
        caller.in_home(set_up).await;

        let repositories = caller.launch.path("github");
        let password = format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{GITHUB_TOKEN}")));
        let answer = move |seen: &Seen| match seen.header("authorization") {
            Some(given) if given == password => git_backend(&repositories, seen),
            Some(given) if given == format!("token {GITHUB_TOKEN}") => {
                http::Response::new(full(r#"{"data": {"login": "ana"}}"#))
            }
            _ => http::Response::builder().status(401).body(full("")).unwrap(),
        };
        let github = Origin::answering_at(&format!("{PUBLIC}:443"), answer).await;

        let (certificate, key) = Pki::trusted().leaf(model_host);
        fs::write(caller.launch.path("model.pem"), certificate.pem() + &key.serialize_pem()).unwrap();
        let mut model = Command::new("python3");
        model.arg(project_file("tests/peers/fake_model.py")).current_dir(caller.launch.path(""));
        model.args(
            format!("--certificate model.pem --key model.pem --address {MODEL} --port 443 --log model.jsonl")
                .split(' '),
        );
        let model = Running(model.spawn().unwrap());
        caller
            .in_home(&format!("timeout 30 sh -c 'until nc.openbsd -z {MODEL} 443; do sleep 0.1; done'"))
            .await;
        Self { caller, github, dns, _model: model }
    }

    fn model_requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.caller.launch.path("model.jsonl")).unwrap();
        log.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// `first` and `again` are the agent's command lines, which take the prompt from `$PROMPT`.
    async fn works_a_day(&self, profile: &str, first: &str, again: &str) {
        let Self { caller, .. } = self;
        let flags = ["--profile", profile, "--profile", "github"];
        let look =
            "{ env; cat /proc/*/environ ~/.gitconfig; git config -l; } > /tmp/seen 2>&1; cp /tmp/seen seen";
        let prompt = format!(
            "RUN: git add note.txt && git commit -qm Note && git push -q origin HEAD && {look}; expr 1000 + 234"
        );
        let script = format!("PROMPT='{prompt}'; {first}");
        let approve = async {
            let waiting =
                async || caller.approval("list --json").await.json()[0]["id"].as_str().map(str::to_owned);
            let id = eventually_within(PATIENCE * 4, "a card", waiting).await;
            assert_eq!(caller.in_home("git -C github/acme/app.git branch").await, "* main\n");
            let card = caller.approval(&format!("approve {id}")).await.ok();
            assert_says(&card, &["Push to github.com", "Create refs/heads/feature", "Ana <ana@example.org>"]);
        };
        let work = async {
            let Ran { code, out, err } = caller.run(&flags, &script).await;
            assert!(code == 0 && out.contains("1234") && !err.contains("Lockkeeper refused"), "{out}{err}");
        };
        tokio::join!(work, approve);
        for repository in ["work", "github/acme/app.git"] {
            let last = caller
                .in_home(&format!(
                    "cd {repository}; git log -1 --format='%an %s' feature; git show feature:note.txt"
                ))
                .await;
            assert_eq!(last, "Ana Note\nWritten by the agent.\n");
        }

        let resumed = caller.run(&flags, &format!("PROMPT='RUN: expr 5000 + 678'; {again}")).await;
        assert!(resumed.out.contains("5678"), "{}{}", resumed.out, resumed.err);
        let requests = self.model_requests();
        let has_both = |request: &Value| {
            ["expr 1000", "expr 5000"].iter().all(|part| text(&request["body"]).contains(part))
        };
        assert!(requests.iter().any(has_both));

        let posts = Vec::from_iter(requests.iter().filter(|request| request["method"] == "POST"));
        assert!(posts.iter().all(|request| request["headers"].to_string().contains(MODEL_KEY)));
        assert_says(
            &String::from_utf8_lossy(&fs::read(caller.path("seen")).unwrap()),
            &["ghp_lockkeeper-placeholder-GH_TOKEN"],
        );
        assert!(caller.launch.path("data/homes").join(profile).is_dir());
        assert_eq!(caller.in_home("grep -rla marker0of0the work app data || true").await, "");
        assert!(posts.iter().all(|request| !text(&request["body"]).contains("marker0of0the")));
    }
}

#[tokio::test]
#[ignore = "needs namespaces, git, Python and Claude Code"]
async fn claude_code_edits_commits_pushes_after_approval_and_resumes() {
    in_namespace!();
    let developer = Developer::with("ANTHROPIC_API_KEY", "api.anthropic.com").await;
    let first = r#"claude -p "$PROMPT" --allowedTools Write,Bash"#;
    developer.works_a_day("claude", first, &format!("{first} --continue")).await;
}

#[tokio::test]
#[ignore = "needs namespaces, git, Python and Codex"]
async fn codex_edits_commits_pushes_after_approval_and_resumes_in_its_own_sandbox() {
    in_namespace!();
    let developer = Developer::with("OPENAI_API_KEY", "api.openai.com").await;
    // Codex's own sandbox forbids commits and the network, so the first run is without it.
    let first = r#"codex exec -s danger-full-access "$PROMPT""#;
    let again = r#"rm note.txt; codex exec -s workspace-write resume --last "$PROMPT""#;
    developer.works_a_day("codex", first, again).await;
    assert!(developer.caller.path("note.txt").exists());
}

#[tokio::test]
#[ignore = "needs namespaces, git, Python and Gemini CLI"]
async fn gemini_cli_edits_commits_pushes_after_approval_and_resumes() {
    in_namespace!();
    let developer = Developer::with("GEMINI_API_KEY", "generativelanguage.googleapis.com").await;
    let first = r#"gemini --yolo -p "$PROMPT""#;
    developer.works_a_day("gemini", first, &format!("{first} --resume latest")).await;
}

#[tokio::test]
#[ignore = "needs namespaces, curl, git, gh and Python"]
async fn the_profiles_let_git_and_gh_read_and_nothing_else_pass_unasked() {
    in_namespace!();
    let Developer { caller, github, dns, .. } =
        &Developer::with("ANTHROPIC_API_KEY", "api.anthropic.com").await;
    fs::write(caller.launch.path("hurried.yaml"), "profiles: [claude, github]\negress: {wait: 0s}").unwrap();
    let script = r#"git fetch -q origin; gh api user --jq .data.login; gh api graphql -f query='{viewer{login}}' --jq .data.login
        gh api repos/acme/app/issues -f title=Hello; gh api graphql -f query='mutation{addStar{id}}'; git push origin HEAD
        for url in api.anthropic.com/v1/files api.anthropic.com/v1/messages/batches sentry.example.org; do
            curl -s -o /dev/null -w '%{http_code} ' -H "x-api-key: $ANTHROPIC_API_KEY" -d @/etc/hosts https://$url
        done"#;
    let ran = caller.run(&["--profile", "../hurried.yaml"], script).await;
    assert!(ran.out.starts_with("ana\nana\n") && ran.out.ends_with("403 403 000 "), "{}{}", ran.out, ran.err);
    assert_eq!(ran.err.matches("Lockkeeper asks").count(), 3, "{}", ran.err);
    assert_says(&ran.err, &["it was not approved in time", "approval watch"]);
    let posted = Vec::from_iter(
        github.take().into_iter().filter(|seen| seen.method == "POST").map(|seen| seen.target),
    );
    assert!(posted.iter().all(|path| path.ends_with("git-upload-pack") || path == "/graphql"), "{posted:?}");
    assert_eq!(posted.iter().filter(|path| *path == "/graphql").count(), 1);
    assert!(
        !caller.launch.path("model.jsonl").exists() && !dns.lookups().contains(&"sentry.example.org".into())
    );
}

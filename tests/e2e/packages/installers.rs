//! pip, uv, npm and pnpm, given only a session's `env` or `run --packages`.

use std::{fs, path::Path, process::Stdio};

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::{
    cli::{Ran, lockkeeper, run},
    outside::{bare, peer},
    served::{file_in, prepare},
};

const PYPROJECT: &str = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11,<3.12'\n";

fn installers() -> String {
    let folders = ["indexes/venv/bin", "indexes/node_modules/.bin", "venv/bin"]
        .map(|folder| reference(folder).display().to_string());
    format!("{}:{}", folders.join(":"), std::env::var("PATH").unwrap())
}

async fn world() -> World {
    World::with(|launch| launch.settings["sandbox"] = json!({"ca_bundle_path": launch.path("bundle.pem")}))
        .await
}

/// Runs `script` in `folder`, in a new session with private data and an empty home. Returns that session too.
async fn in_session(world: &World, folder: &Path, script: &str) -> (Sandbox, Ran) {
    let sandbox = world.sandbox_with(json!({"private": true})).await;
    fs::write(world.server.launch.path("bundle.pem"), text(&sandbox.session["ca_bundle"])).unwrap();
    let home = tempfile::tempdir().unwrap();
    let mut shell = bare("sh");
    shell.envs(sandbox.session["env"].as_object().unwrap().iter().map(|(name, value)| (name, text(value))));
    shell.args(["-ec", script]).current_dir(folder).env("HOME", home.path()).env("PATH", installers());
    let ran = unhurried(run(shell, "")).await;
    (sandbox, ran)
}

async fn set_rules(world: &World, rules: Value) {
    world.set_policy(json!({"egress": {"mode": "allowlist", "allow": rules}, "after_private_read": {"network": "packages"}})).await;
}

#[tokio::test]
#[ignore = "needs namespaces, installers and index servers"]
async fn real_trees_install_from_real_servers_with_their_hashes_and_lock_files() {
    in_namespace!();
    let store = tempfile::tempdir().unwrap();
    let mut servers = bare("python3");
    servers.arg(peer("indexes.py")).arg(reference("indexes")).current_dir(&store).env("HOME", store.path());
    let mut servers =
        tokio::process::Command::from(servers).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut ready = String::new();
    BufReader::new(servers.stdout.as_mut().unwrap()).read_line(&mut ready).await.unwrap();
    assert_eq!(ready, "4873\n");
    let world = world().await;
    let fetches = async |folder: &Path, script: &str| {
        let (sandbox, ran) = in_session(&world, folder, script).await;
        ran.ok();
        let refused = world.records(&format!("session={}&decision=deny", sandbox.id())).await;
        assert!(refused.is_empty(), "{script}: {refused:#?}");
        world.service.get(&format!("{}/packages", session_path(&sandbox))).await.ok()["items"]
            .as_array()
            .unwrap()
            .len()
    };

    let wheels = fs::read_dir(reference("indexes/wheels")).unwrap().count();
    for url in ["http://index.test:3141/root/wheels/+simple/", "http://index.test:8080/simple/"] {
        set_rules(&world, json!([{"packages": "python", "index": url}])).await;
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path();
        fs::write(at.join("pyproject.toml"), format!("{PYPROJECT}dependencies = ['flask', 'requests']\n[tool.uv]\nenvironments = [\"sys_platform == 'linux'\"]")).unwrap();
        for script in [
            "pip install -q --target a flask requests; PYTHONPATH=a python3 -S -c 'import flask, requests'",
            "uv sync -q; uv export -q --frozen --no-emit-project -o hashed.txt; cp uv.lock first.lock",
            "rm -r .venv; uv sync -q --frozen; .venv/bin/python -c 'import flask, requests'; uv lock -q --check; cmp uv.lock first.lock",
            "pip install -q --require-hashes --target b -r hashed.txt",
        ] {
            assert_eq!(fetches(at, script).await, wheels, "{url} {script}");
        }
        let lock = fs::read_to_string(at.join("uv.lock")).unwrap();
        assert_eq!(lock.matches(&format!("{{ url = \"{}", &url[..22])).count(), wheels, "{lock}");
    }

    set_rules(&world, json!([{"packages": "npm", "index": "http://index.test:4873"}])).await;
    for (install, again, lock) in [
        ("npm install", "npm ci", "package-lock.json"),
        ("pnpm install", "pnpm install --frozen-lockfile", "pnpm-lock.yaml"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path();
        fs::copy(reference("indexes/tree/package.json"), at.join("package.json")).unwrap();
        let count = fetches(at, &format!("{install}; cp {lock} first")).await;
        assert!(count > 60, "{count}");
        let locked = fs::read_to_string(at.join(lock)).unwrap();
        let hashes =
            std::collections::BTreeSet::from_iter(locked.split("sha512-").skip(1).map(|rest| &rest[..86]));
        assert_eq!(hashes.len(), count);
        let script = format!(
            "rm -r node_modules; {again}; cmp {lock} first; node -e 'require(\"express\")'; ls node_modules/@types/node"
        );
        assert_eq!(fetches(at, &script).await, count);
    }
    let (_, publishing) =
        in_session(&world, store.path(), r#"echo '{"name": "a", "version": "1.0.0", "files": []}' > package.json; npm publish --//index.test:4873/:_authToken=x"#).await;
    assert_says(&publishing.err, &["403", "request_not_allowed"]);

    set_rules(
        &world,
        json!([{"packages": "python", "index": "http://index.test:8080/simple/", "min_age": "1d"}]),
    )
    .await;
    assert_says(&in_session(&world, store.path(), "uv pip install --target c flask").await.1.err, &["403"]);
    assert_eq!(world.records("code=package_undated").await[0]["package"], "flask");
    drop(servers.stdin.take());
    servers.wait().await.unwrap();
}

/// An index whose versions 1 and 2 can be installed, and print their number.
async fn installable(world: World, folder: &Path) -> Index {
    prepare(
        folder,
        r#"for n in 1 2; do
          mkdir -p demo-$n.0.dist-info package
          printf "Metadata-Version: 2.1\nName: demo\nVersion: $n.0\n" > demo-$n.0.dist-info/METADATA
          printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > demo-$n.0.dist-info/WHEEL
          : > demo-$n.0.dist-info/RECORD; echo "print($n)" > demo.py
          python3 -m zipfile -c demo-$n.0-py3-none-any.whl demo.py demo-$n.0.dist-info
          echo '{"name": "@scope/demo", "version": "'$n'.0.0"}' > package/package.json
          echo "console.log('$n')" > package/index.js; tar czf demo-$n.0.0.tgz package
        done"#,
    );
    let folder = folder.to_owned();
    Index::with(world, json!({}), listing, move |seen| file_in(&folder, seen)).await
}

#[tokio::test]
#[ignore = "needs namespaces and installers"]
async fn installers_pick_the_newest_version_that_is_old_enough_and_a_locked_young_one_is_refused() {
    in_namespace!();
    let files = tempfile::tempdir().unwrap();
    let index = installable(world().await, files.path()).await;
    let node = "node -e 'require(\"@scope/demo\")'";
    for (install, locked) in [
        (
            "pip install -q --target lib demo; PYTHONPATH=lib python3 -c 'import demo'".to_owned(),
            format!("pip install https://{}{YOUNG_WHEEL}", index.files_host()),
        ),
        ("uv add -q demo; .venv/bin/python -c 'import demo'".into(), "rm -r .venv; uv sync --frozen".into()),
        (format!("npm install -s @scope/demo; {node}"), "npm ci".into()),
        (
            format!("pnpm add --config.minimum-release-age=0 @scope/demo >&2; {node}"),
            "rm -r node_modules; pnpm install --config.minimum-release-age=0 --frozen-lockfile".into(),
        ),
    ] {
        let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for (folder, terms, version) in
            [(&folders[0], json!({}), "2\n"), (&folders[1], json!({"min_age": "3d"}), "1\n")]
        {
            set_rules(&index.world, index.rules(&terms).into()).await;
            fs::write(folder.path().join("pyproject.toml"), PYPROJECT).unwrap();
            fs::write(folder.path().join("package.json"), "{}").unwrap();
            assert_eq!(in_session(&index.world, folder.path(), &install).await.1.ok(), version, "{install}");
        }
        index.files.take();
        let (sandbox, ran) = in_session(&index.world, folders[0].path(), &locked).await;
        assert!(ran.code != 0 && index.files.take().is_empty(), "{locked}");
        // pnpm compares its lock file with the listing, and stops before it has asked for the file.
        let records = index.world.records(&format!("session={}", sandbox.id())).await;
        let says_why = |record: &Value| match locked.contains("pnpm") {
            true => record["too_new"] == json!(["2.0.0"]),
            false => record["code"] == "package_too_new",
        };
        assert!(records.iter().any(says_why), "{locked}: {}", ran.err);
    }
}

#[tokio::test]
#[ignore = "needs namespaces and installers"]
async fn run_takes_the_indexes_and_their_logins_from_the_callers_own_settings() {
    in_namespace!();
    let files = tempfile::tempdir().unwrap();
    let mut index = installable(World::start().await, files.path()).await;
    let public = Origin::answering(|_| status(404, &[])).await;
    index.world.server.terminate();
    index.world.server.wait().await;
    let mut launch = index.world.server.launch.clone();
    launch.env.push(("PATH", installers()));
    let host = index.host();
    let write = |name: &str, text: String| {
        fs::create_dir_all(launch.path(name).parent().unwrap()).unwrap();
        fs::write(launch.path(name), text).unwrap();
    };
    write(
        ".config/pip/pip.conf",
        format!("[global]\nindex-url = https://me:pass%40word-0123@{host}/simple\n"),
    );
    write(
        ".npmrc",
        format!(
            "registry=https://{}\n@scope:registry=https://{host}/npm\n//{host}/:_authToken={SECRET}\n",
            public.at("public.test")
        ),
    );
    // A sandbox could have written this.
    write("work/.npmrc", "registry=https://planted.test/\n".into());
    let script = "pip install -q --target lib demo; PYTHONPATH=lib python3 -c 'import demo'; rm .npmrc
        for tool in npm pnpm; do mkdir $tool; cd $tool; echo {} > package.json; $tool add @scope/demo >&2; node -e 'require(\"@scope/demo\")'; cd ..; done
        env | grep -c -e word-0123 -e Zq8 || true";
    let mut command = launch.command();
    command
        .current_dir(launch.path("work"))
        .args(["run", "--packages", "python,npm", "--min-age", "3d", "--mount"])
        .arg(reference(""));
    command.args(["--", "sh", "-ec", script]);

    assert_eq!(unhurried(run(command, "")).await.ok(), "1\n1\n1\n0\n");

    for seen in index.origin.take() {
        let login = if seen.target.starts_with("/npm") {
            format!("Bearer {SECRET}")
        } else {
            "Basic bWU6cGFzc0B3b3JkLTAxMjM=".into()
        };
        assert_eq!(seen.header("authorization").unwrap(), login, "{}", seen.target);
    }
    assert_eq!(targets(&public), [""; 0]);
    let mut pinned = launch.command();
    pinned
        .current_dir(launch.path("work"))
        .args(["run", "--packages", "python", "--min-age", "3d", "--mount"])
        .arg(reference(""));
    pinned.args(["--", "pip", "download", "demo==2.0"]);
    assert_says(
        &unhurried(run(pinned, "")).await.err,
        &["min_age hid these versions, which may be the cause:\n  demo  2.0"],
    );
    for (packages, advice) in
        [("python", "404  index.test/simple/typo/"), ("python=http://localhost/", "on loopback")]
    {
        let mut failing = launch.command();
        failing
            .current_dir(launch.path("work"))
            .args(["run", "--packages", packages, "--mount"])
            .arg(reference(""));
        failing.args(["--", "pip", "download", "typo"]);
        assert_says(&unhurried(run(failing, "")).await.err, &[advice]);
    }
    let pip_download = async |flags: &[&str]| {
        let mut command = launch.command();
        command.current_dir(launch.path("work")).arg("run").args(flags).arg("--mount").arg(reference(""));
        command.args([
            "--",
            "pip",
            "download",
            "--retries=0",
            "-i",
            &format!("https://{host}/simple"),
            "typo",
        ]);
        index.origin.take();
        unhurried(run(command, "")).await.err
    };
    assert_says(&pip_download(&[]).await, &["let nothing else out: --packages python"]);
    pip_download(&["--packages", &format!("python=https://token-0123456789@{host}/simple")]).await;
    assert_eq!(index.origin.take()[0].header("authorization").unwrap(), "Basic dG9rZW4tMDEyMzQ1Njc4OTo=");
    let found = lockkeeper(&launch, "audit packages --package demo==1.0.0 --json").await.json();
    let id = text(&found[0]["session"]);
    assert_says(
        &lockkeeper(&launch, &format!("session packages {id}")).await.ok(),
        &["@scope/demo  1.0.0", "python"],
    );
    assert_eq!(
        lockkeeper(&launch, &format!("session packages {id} --cyclonedx")).await.json()["components"][1]["name"],
        "demo"
    );
}

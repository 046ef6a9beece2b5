//! Measures the memory that a large listing takes, and how long real installers take under a `packages` rule.

use std::{env, fs, path::Path, process::Command, time::Instant};

use bytes::Bytes;
use http::{Request, Response};
use lockkeeper_testkit::{
    Api, Launch, Origin, Sandbox, Server, Way,
    figures::{median, spread},
    full,
    process::{PROXY_CORE, settled_kib, take_peak_kib},
    unhurried,
};
use serde_json::{Value, json};

use crate::{peer::new_org, rounds, site::Site};

pub const PARTS: [&str; 2] = ["listing", "install"];
const LISTING_BYTES: usize = 50_000_000;
const PACKAGES: usize = 200;
const VERSIONS: usize = 30;
const JSON: &str = "application/vnd.pypi.simple.v1+json";

pub async fn measure(site: &Site, is_wanted: impl Fn(&str) -> bool) {
    if is_wanted("listing") {
        println!(
            "| A listing of 50 MB | Growth in resident memory, against its size | Served in (s) |\n|---|--:|--:|"
        );
        for (title, form, accept) in [
            ("npm", "npm", JSON),
            ("Python, JSON", "json", JSON),
            ("Python, JSON served as HTML", "json", "text/html"),
            ("Python, HTML", "html", "text/html"),
        ] {
            let [growth, seconds] = large_listing(site, form, accept).await;
            println!("| {title} | {growth:.2} | {seconds:.2} |");
        }
        println!();
    }
    if is_wanted("install") {
        installs(site).await;
    }
}

/// One version of a package, in a listing of that form. Every other version is too young for a `min_age`.
fn entry(form: &str, name: &str, number: usize, files: &str) -> String {
    let hash = format!("{number:064x}");
    let time = date(number);
    let wheel = format!("{name}-{number}.0.0-py3-none-any.whl");
    let url = format!("{files}/packages/ab/cd/{}/{wheel}", hash.split_at(4).1);
    match form {
        "npm" => {
            let dist = json!({"tarball": format!("{files}/{name}/-/{name}-{number}.0.0.tgz")});
            let manifest = json!({"name": name, "version": format!("{number}.0.0"), "description": hash.repeat(8), "dist": dist});
            format!("\"{number}.0.0\":{manifest}")
        }
        "json" => json!({"filename": wheel, "url": url, "hashes": {}, "upload-time": time, "requires-python": ">=3.8", "yanked": false}).to_string(),
        _ => format!("<a href=\"{url}#sha256={hash}\" data-upload-time=\"{time}\">{wheel}</a><br>"),
    }
}

fn date(number: usize) -> &'static str {
    ["2020-01-01T00:00:00Z", "2100-01-01T00:00:00Z"][number % 2]
}

fn listing(form: &str, name: &str, versions: usize, files: &str) -> Bytes {
    let entries = Vec::from_iter((0..versions).map(|number| entry(form, name, number, files)));
    let text = match form {
        "npm" => {
            let time = Value::from_iter((0..versions).map(|number| (format!("{number}.0.0"), date(number))));
            format!(
                r#"{{"name":"{name}","dist-tags":{{"latest":"0.0.0"}},"versions":{{{}}},"time":{time}}}"#,
                entries.join(",")
            )
        }
        "json" => {
            format!(r#"{{"meta":{{"api-version":"1.1"}},"name":"{name}","files":[{}]}}"#, entries.join(","))
        }
        _ => entries.join("\n"),
    };
    text.into()
}

fn reply(form: &str, body: Bytes) -> Response<lockkeeper_testkit::Body> {
    let media_type = match form {
        "npm" => "application/json",
        "json" => JSON,
        _ => "text/html",
    };
    Response::builder().header("content-type", media_type).body(full(body)).unwrap()
}

async fn start(site: &Site) -> (Server, [Api; 2]) {
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), site.dns.address);
    launch.settings["log"] = json!({});
    launch.settings["sandbox"] = json!({"ca_bundle_path": launch.path("bundle.pem")});
    launch.through = ["taskset", "-c", PROXY_CORE].map(String::from).into();
    let server = launch.start().await;
    let keys = new_org(&server, "bench").await;
    (server, keys)
}

async fn session([admin, service]: &[Api; 2], allow: &Value) -> Value {
    admin.put("/v1/policy", json!({"egress": {"mode": "allowlist", "allow": allow}})).await.ok();
    service.post("/v1/sessions", json!({"actor": {"kind": "agent", "id": "bench"}})).await.ok()
}

fn rule(form: &str, host: &str) -> Value {
    json!({"packages": if form == "npm" { "npm" } else { "python" }, "index": format!("https://{host}/{form}/"), "min_age": "3d"})
}

async fn large_listing(site: &Site, form: &'static str, accept: &str) -> [f64; 2] {
    let files = "https://files.example.org";
    let versions = 1000 * LISTING_BYTES / listing(form, "large", 1000, files).len();
    let large = listing(form, "large", versions, files);
    let size = large.len();
    let origin = Origin::answering(move |seen| {
        reply(
            form,
            if seen.target.contains("large") { large.clone() } else { listing(form, "small", 2, files) },
        )
    });
    let origin = origin.await;
    let host = origin.at("index.test");
    let (server, keys) = start(site).await;
    let sandbox = Sandbox::new(server.proxy, session(&keys, &json!([rule(form, &host)])).await);
    let get = async |name: &str| {
        let request =
            Request::get(format!("/{form}/{name}")).header("accept", accept).body(full("")).unwrap();
        unhurried(sandbox.fetch(Way::Intercepted, &host, request)).await
    };
    get("small").await.assert_served();

    let before = settled_kib(server.pid()).await;
    take_peak_kib(server.pid());
    let began = Instant::now();
    let shown = get("large").await.text();
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!((shown.matches(date(0)).count(), shown.matches(date(1)).count()), (versions.div_ceil(2), 0));
    [(take_peak_kib(server.pid()) - before) * 1024.0 / size as f64, seconds]
}

/// Makes version 0.0.0 of each package, with 20 modules of 4 KB.
const MAKE_FILES: &str = r#"
import io, json, random, sys, tarfile, zipfile
for n in range(int(sys.argv[1])):
    modules = {f"m{m}": f'"{random.randbytes(2000).hex()}"\n' for m in range(20)}
    with zipfile.ZipFile(f"p{n}-0.0.0-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, text in modules.items():
            wheel.writestr(f"p{n}/{name}.py", text)
        wheel.writestr(f"p{n}-0.0.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: p{n}\nVersion: 0.0.0\n")
        wheel.writestr(f"p{n}-0.0.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"p{n}-0.0.0.dist-info/RECORD", "")
    with tarfile.open(f"p{n}-0.0.0.tgz", "w:gz") as tarball:
        for name, text in {**modules, "package.json": json.dumps({"name": f"p{n}", "version": "0.0.0"})}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            tarball.addfile(entry, io.BytesIO(text.encode()))
"#;

async fn installs(site: &Site) {
    let folder = tempfile::tempdir().unwrap();
    assert!(
        Command::new("python3")
            .args(["-c", MAKE_FILES, &PACKAGES.to_string()])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let stored = folder.path().to_owned();
    let files = Origin::answering(move |seen| {
        Response::new(full(fs::read(stored.join(seen.target.rsplit('/').next().unwrap())).unwrap()))
    })
    .await;
    let url = format!("https://{}", files.at("files.test"));
    let names = Vec::from_iter((0..PACKAGES).map(|number| format!("p{number}")));
    let of_name =
        |name: &String| (name.clone(), ["npm", "json"].map(|form| listing(form, name, VERSIONS, &url)));
    let listings = std::collections::HashMap::<_, _>::from_iter(names.iter().map(of_name));
    let index = Origin::answering(move |seen| {
        let [_, form, name] =
            Vec::from_iter(seen.target.trim_end_matches('/').split('/')).try_into().unwrap();
        reply(form, listings[name][usize::from(form == "json")].clone())
    })
    .await;
    let host = index.at("index.test");
    let (server, keys) = start(site).await;
    let rebuilding = json!([rule("npm", &host), rule("json", &host)]);
    let ordinary = Value::from_iter(
        [host, files.at("files.test")].map(|host| json!({"host": host, "download_only": true})),
    );
    let pointing = session(&keys, &rebuilding).await["env"].take();
    let dependencies = Value::from_iter(names.iter().map(|name| (name.clone(), "0.0.0")));
    let project = folder.path().join("project");
    fs::create_dir(&project).unwrap();
    fs::write(project.join("package.json"), json!({"dependencies": dependencies}).to_string()).unwrap();
    fs::write(
        project.join("wanted.txt"),
        String::from_iter(names.iter().map(|name| format!("{name}==0.0.0\n"))),
    )
    .unwrap();

    println!(
        "| 200 packages | Under an ordinary rule (s) | Under a `packages` rule (s) | Ratio |\n|---|--:|--:|--:|"
    );
    for (title, script) in [
        ("pip install", "pip install -q --no-compile --target installed -r wanted.txt"),
        ("uv pip install", "uv pip install -q --target installed -r wanted.txt"),
        ("npm install", "rm -f package-lock.json; npm install -s; mv node_modules installed"),
        ("npm ci", "npm ci -s; mv node_modules installed"),
        ("pnpm install", "rm -f pnpm-lock.yaml; pnpm install > /dev/null; mv node_modules installed"),
    ] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..rounds() {
            for (allow, times) in [&ordinary, &rebuilding].into_iter().zip(&mut times) {
                let session = session(&keys, allow).await;
                fs::write(server.launch.path("bundle.pem"), session["ca_bundle"].as_str().unwrap()).unwrap();
                times.push(install(&project, script, [&pointing, &session["env"]]).await);
                assert!(files.take().len() >= PACKAGES);
                index.take();
            }
        }
        let ratio = spread(times[0].iter().zip(&times[1]).map(|(before, after)| after / before), 2);
        let [before, after] = times.map(|mut times| median(&mut times));
        println!("| {title} | {before:.2} | {after:.2} | {ratio} |");
    }
    println!();
}

/// Returns the seconds that `script` takes with an empty cache.
async fn install(project: &Path, script: &str, variables: [&Value; 2]) -> f64 {
    let home = tempfile::tempdir().unwrap();
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-ec", script])
        .current_dir(project)
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap())
        .env("HOME", home.path());
    shell.envs(
        variables
            .into_iter()
            .flat_map(|env| env.as_object().unwrap())
            .map(|(name, value)| (name, value.as_str().unwrap())),
    );
    let began = Instant::now();
    assert!(shell.status().await.unwrap().success(), "{script}");
    let seconds = began.elapsed().as_secs_f64();
    assert!(project.join(format!("installed/p{}", PACKAGES - 1)).is_dir());
    fs::remove_dir_all(project.join("installed")).unwrap();
    seconds
}

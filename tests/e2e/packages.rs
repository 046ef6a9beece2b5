//! Rules for package indexes: what leaves, what comes back, and what the trail says.

mod ages;
mod installers;
mod names;
mod rebuilding;
mod reviewing;
mod rules;
mod untrusted;

use std::time::Duration;

use http::Response;

pub use crate::world::*;

const JSON: &str = "application/vnd.pypi.simple.v1+json";
const WHEEL: &str = "/f/demo-1.0-py3-none-any.whl";
const YOUNG_WHEEL: &str = "/f/demo-2.0-py3-none-any.whl";
const TARBALL: &str = "/@scope/demo/-/demo-1.0.0.tgz";
const YOUNG_TARBALL: &str = "/@scope/demo/-/demo-2.0.0.tgz";
const FILE_BYTES: usize = 300_000;

/// A Python index and an npm registry at `index.test`, whose files are at `files.test`. Each package whose name has
/// `demo` in it has an old version 1 and a version 2 from yesterday.
struct Index {
    world: World,
    origin: Origin,
    files: Origin,
}

fn days_ago(days: u64) -> String {
    let time = jiff::Timestamp::now() - Duration::from_secs(days * 86_400);
    time.strftime("%Y-%m-%dT00:00:00Z").to_string()
}

fn document(media_type: &str, body: impl Into<bytes::Bytes>) -> Response<Body> {
    Response::builder().header("content-type", media_type).body(full(body)).unwrap()
}

fn status(code: u16, headers: &[(&str, &str)]) -> Response<Body> {
    let head = headers
        .iter()
        .fold(Response::builder().status(code), |head, (name, value)| head.header(*name, *value));
    head.body(full("")).unwrap()
}

/// The listing that `seen` asks for, with files at the URL `files`.
fn listing(seen: &Seen, files: &str) -> Response<Body> {
    let dates = [(1, days_ago(30)), (2, days_ago(1))];
    if !seen.target.contains("demo") {
        status(404, &[])
    } else if let Some(name) = seen.target.strip_prefix("/simple/") {
        let name = name.trim_end_matches('/').replace('-', "_");
        let file = |(version, date)| {
            let filename = format!("{name}-{version}.0-py3-none-any.whl");
            json!({"filename": filename, "url": format!("{files}/f/{filename}"), "hashes": {}, "upload-time": date, "core-metadata": false})
        };
        let project = json!({"meta": {"api-version": "1.1"}, "name": name, "versions": ["1.0", "2.0"], "files": dates.map(file)});
        document(JSON, project.to_string())
    } else {
        let name = seen.target.trim_start_matches("/npm/").replace("%2f", "/");
        let short = name.rsplit('/').next().unwrap();
        let version = |number| {
            let tarball = format!("{files}/{name}/-/{short}-{number}.0.0.tgz");
            (
                format!("{number}.0.0"),
                json!({"name": name, "version": format!("{number}.0.0"), "dist": {"tarball": tarball}}),
            )
        };
        let time = Value::from_iter(dates.map(|(number, date)| (format!("{number}.0.0"), date)));
        let versions = Value::from_iter([1, 2].map(version));
        let packument =
            json!({"name": name, "dist-tags": {"latest": "2.0.0"}, "versions": versions, "time": time});
        document("application/json", packument.to_string())
    }
}

fn any_file(_: &Seen) -> Response<Body> {
    let head = Response::builder()
        .header("etag", "\"1\"")
        .header("set-cookie", "visitor=7")
        .header("accept-ranges", "bytes");
    head.body(full(pattern(FILE_BYTES))).unwrap()
}

fn rule(kind: &str, host: &str, terms: &Value) -> Value {
    let mut rule = terms.clone();
    rule["packages"] = kind.into();
    rule["index"] = format!("https://{host}/{}", if kind == "npm" { "npm" } else { "simple" }).into();
    rule
}

fn targets(origin: &Origin) -> Vec<String> {
    origin.take().into_iter().map(|seen| seen.target).collect()
}

impl Index {
    async fn new(terms: Value) -> Self {
        Self::with(World::start().await, terms, listing, any_file).await
    }

    async fn with(
        world: World,
        terms: Value,
        index: impl Fn(&Seen, &str) -> Response<Body> + Send + Sync + 'static,
        files: impl Fn(&Seen) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let files = Origin::answering(files).await;
        let url = format!("https://{}", files.at("files.test"));
        let index = Self { world, origin: Origin::answering(move |seen| index(seen, &url)).await, files };
        index.world.allow(index.rules(&terms).into()).await;
        index
    }

    fn host(&self) -> String {
        self.origin.at("index.test")
    }

    fn files_host(&self) -> String {
        self.files.at("files.test")
    }

    fn rules(&self, terms: &Value) -> Vec<Value> {
        ["python", "npm"].map(|kind| rule(kind, &self.host(), terms)).into()
    }

    async fn get(&self, sandbox: &Sandbox, path: &str) -> Reply {
        sandbox.fetch(Way::Intercepted, &self.host(), get_with(path, &[("accept", JSON)])).await
    }

    async fn file(&self, sandbox: &Sandbox, path: &str) -> Reply {
        sandbox.get(Way::Intercepted, &self.files_host(), path).await
    }
}

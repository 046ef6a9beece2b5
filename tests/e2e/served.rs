//! What origins serve to real clients: files, packages and git.

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use http::Response;

use crate::world::*;

/// Runs a script outside the proxy, to make what an origin serves.
pub fn prepare(folder: &Path, script: &str) {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The file of `folder` that the last segment of the path names, as it was sent.
pub fn file_in(folder: &Path, seen: &Seen) -> Response<Body> {
    let name = seen.target.trim_end_matches('/').rsplit('/').next().unwrap();
    let kind = if name.contains('.') { "application/octet-stream" } else { "text/html" };
    match fs::read(folder.join(name)) {
        Ok(bytes) => Response::builder().header("content-type", kind).body(full(bytes)),
        Err(_) => Response::builder().status(404).body(full("{}")),
    }
    .unwrap()
}

/// An index with the package `demo`, whose `demo.py` prints `installed`.
pub fn python_package(folder: &Path) {
    prepare(
        folder,
        r#"
        mkdir demo-1.0.dist-info && cd demo-1.0.dist-info
        printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n' > METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
        : > RECORD && cd .. && echo 'print("installed")' > demo.py
        python3 -m zipfile -c demo-1.0-py3-none-any.whl demo.py demo-1.0.dist-info
        echo '<!DOCTYPE html><a href="/files/demo-1.0-py3-none-any.whl">demo</a>' > demo"#,
    );
}

/// A registry at `host` with the package `@scope/demo`, which prints `installed`.
pub fn npm_package(folder: &Path, host: &str) {
    prepare(
        folder,
        r#"
        mkdir package && echo '{"name": "@scope/demo", "version": "1.0.0"}' > package/package.json
        echo 'console.log("installed")' > package/index.js && tar czf demo.tgz package"#,
    );
    let version = json!({"name": "@scope/demo", "version": "1.0.0", "dist": {"tarball": format!("https://{host}/demo.tgz")}});
    let listing =
        json!({"name": "@scope/demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    fs::write(folder.join("@scope%2fdemo"), listing.to_string()).unwrap();
}

/// `git http-backend`, as CGI.
pub fn git_backend(root: &Path, seen: &Seen) -> Response<Body> {
    let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
    let mut backend = Command::new("git");
    backend.arg("http-backend").stdin(Stdio::piped()).stdout(Stdio::piped());
    backend.env("GIT_PROJECT_ROOT", root).env("GIT_HTTP_EXPORT_ALL", "1").env("REMOTE_USER", "bot");
    backend.envs([("PATH_INFO", path), ("QUERY_STRING", query), ("REQUEST_METHOD", &seen.method)]);
    for (variable, header) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        backend.envs(seen.header(header).map(|value| (variable, value)));
    }
    let mut backend = backend.spawn().unwrap();
    backend.stdin.take().unwrap().write_all(&seen.body).unwrap();
    let output = backend.wait_with_output().unwrap().stdout;
    let (head, body) = output.split_at(output.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
    let mut response = Response::new(full(body.to_vec()));
    *response.headers_mut() =
        Reply::of_head(&format!("HTTP/1.1 200 OK\r\n{}", String::from_utf8_lossy(head))).headers;
    response
}

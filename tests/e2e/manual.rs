//! The commands that the manual shows, typed into a shell as they are written.
//!
//! A test names each block of its page, so a block that is added fails to match until it has its place here.

mod credentials;
mod operating;
mod sandboxes;
mod workers;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{cli::run, world::*};

/// Their commands need a service manager, a cluster or an idle machine.
const NOT_RUN: [&str; 2] = ["installing.md", "performance.md"];

/// A new user, with a server on the default ports, in a namespace where every name under `org` and `com` answers `ok`.
struct Reader {
    server: Server,
    origin: Origin,
    _dns: Dns,
}

pub fn fenced(page: &str, language: &str) -> Vec<String> {
    let page = fs::read_to_string(project_file("docs").join(page)).unwrap();
    page.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect()
}

fn blocks<const N: usize>(page: &str) -> [String; N] {
    fenced(page, "sh").try_into().unwrap_or_else(|all: Vec<_>| panic!("{page} has {} blocks", all.len()))
}

/// Puts values in the place of what a reader must fill in.
fn filled(block: &str, blanks: &[(&str, &str)]) -> String {
    blanks.iter().fold(block.to_owned(), |block, (blank, value)| {
        assert!(block.contains(blank), "{blank} is not in {block}");
        block.replace(blank, value)
    })
}

/// It stops at the first command that fails, and ends what it has left in the background.
fn shell(launch: &Launch, script: &str) -> Command {
    let script = format!(
        "set -eo pipefail; trap 'jobs -p | xargs -r kill; wait' EXIT; mkdir -p work; cd work
         PATH=$PWD/bin:$(dirname \"$0\"):$PATH\n{script}"
    );
    Launch { through: vec!["bash".into(), "-c".into(), script], ..launch.clone() }.command()
}

impl Reader {
    async fn new() -> Self {
        Self::with(|_| {}).await
    }

    async fn with(adjust: impl FnOnce(&mut Value)) -> Self {
        let answer = |seen: &Seen| http::Response::new(full(if seen.method == "HEAD" { "" } else { "ok" }));
        Self::with_origin(answer, adjust).await
    }

    async fn with_origin(
        answer: impl Fn(&Seen) -> http::Response<Body> + Send + Sync + 'static,
        adjust: impl FnOnce(&mut Value),
    ) -> Self {
        let [a, b, c] = PUBLIC_RANGE;
        let dns = Dns::start().await;
        let public = format!("{a}.{b}.{c}.1");
        for domain in ["org", "com"] {
            dns.answer(domain, Answer::of(&[&public]));
        }
        let origin = Origin::answering_at(&format!("{public}:443"), answer).await;
        let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), dns.address);
        launch.settings = json!({"network": launch.settings["network"]});
        launch.env.clear();
        adjust(&mut launch.settings);
        let reader = Self { server: launch.start().await, origin, _dns: dns };
        for example in fs::read_dir(project_file("examples")).unwrap().map(|entry| entry.unwrap().path()) {
            if example.is_file() {
                reader.write(
                    Path::new("examples").join(example.file_name().unwrap()),
                    fs::read(example).unwrap(),
                );
            }
        }
        reader.write("key.txt", SECRET);
        reader
    }

    /// In the working folder.
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.server.launch.path("work").join(name)
    }

    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Stands in for a program of the reader's own.
    fn program(&self, name: &str, script: &str) {
        self.write(name, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn shell(&self, script: &str) -> Command {
        shell(&self.server.launch, script)
    }

    async fn types(&self, script: &str) -> String {
        self.answering(script, "").await
    }

    async fn answering(&self, script: &str, input: &str) -> String {
        run(self.shell(script), input).await.ok()
    }

    /// The method and path of each request since the last call, and its `header`.
    fn arrivals(&self, header: &str) -> Vec<String> {
        let line =
            |seen: &Seen| format!("{} {} {}", seen.method, seen.target, seen.header(header).unwrap_or("-"));
        self.origin.take().iter().map(line).collect()
    }
}

#[test]
fn every_page_with_commands_is_followed_by_a_test() {
    let tests = [
        include_str!("manual/credentials.rs"),
        include_str!("manual/operating.rs"),
        include_str!("manual/sandboxes.rs"),
        include_str!("manual/workers.rs"),
    ]
    .concat();
    for page in fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().file_name()) {
        let page = page.to_str().unwrap();
        if page.ends_with(".md") && !fenced(page, "sh").is_empty() {
            assert_ne!(tests.contains(&format!("blocks(\"{page}\")")), NOT_RUN.contains(&page), "{page}");
        }
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages =
        [project_file(""), project_file("docs")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    for page in
        pages.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()))
    {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "") == anchor
            };
            let is_there = target.exists()
                && (anchor.is_empty() || fs::read_to_string(target).unwrap().lines().any(is_heading));
            assert!(is_there, "{link} in {}", page.display());
        }
    }
}

#[test]
fn the_threat_model_names_tests_that_exist() {
    let listed = Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap().stdout;
    let listed = String::from_utf8(listed).unwrap();
    let page = include_str!("../../docs/threat-model.md");
    let named = Vec::from_iter(page.lines().filter_map(|line| line.strip_suffix("` |")?.rsplit('`').next()));
    assert!(named.len() >= 9);
    for test in named {
        assert!(listed.lines().any(|line| line.starts_with(&format!("{test}:"))), "{test}");
    }
}

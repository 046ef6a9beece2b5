use std::{collections::HashMap, path::PathBuf};

use serde_json::{Value, json};

use super::*;

const OLD: &str = "2020-01-01T00:00:00Z";
const YOUNG: &str = "2030-01-01T00:00:00.5Z";

fn read(
    ecosystem: &dyn Ecosystem,
    media_type: &str,
    accept: &str,
    text: &str,
) -> Result<(Listing, String), Unreadable> {
    let reading = Reading {
        name: "demo-2-x",
        media_type,
        accept,
        path: "",
        cutoff: "2025-01-01T00:00:00Z".parse().ok(),
    };
    let (listing, document) = ecosystem.read(&Bytes::from(text.to_owned()), &reading)?;
    let shown = String::from_utf8(document.pieces.flatten().collect()).unwrap();
    assert!(document.length.is_none_or(|length| length == shown.len() as u64));
    Ok((listing, shown))
}

#[test]
fn a_path_tells_its_package() {
    for (path, package) in [
        ("/p/ab/Demo_X-1.0-py3-none-any.whl", Some("demo-x")),
        ("/demo-1.0+cpu-1-cp311-cp311-linux_x86_64.whl.metadata", Some("demo")),
        ("/python-dateutil-2.8.2.tar.gz", Some("python-dateutil")),
        ("/demo-2-x-1.0-beta.zip", Some("demo-2-x")),
        ("/demo.tar.gz", None),
        ("/demo/-/demo-1.0.0.tgz", None),
        ("/de mo-1.0.tar.gz", None),
        ("/demo-1.0.whl", None),
    ] {
        assert_eq!(Python.package_of_file(path).as_deref(), package, "{path}");
    }
    for (path, package) in [
        ("/ms/-/ms-2.1.3.tgz", Some("ms")),
        ("/api/npm/@a/b/-/b-1.0.0.tgz", Some("@a/b")),
        ("/@a/b/-/@a/b-1.0.0.tgz", Some("@a/b")),
        ("/download/@a/b/1.0.0/0f3c", Some("@a/b")),
        ("/../-/x.tgz", None),
        ("/-/npm/v1/security/audits", None),
    ] {
        assert_eq!(Npm.package_of_file(path).as_deref(), package, "{path}");
    }
    assert_eq!(Python.package_of_listing("Zope.._Interface/").as_deref(), Some("zope-interface"));
    for path in ["", "/", "../", "a/b/c", "a?b/", "-/ping", "@a/..", "@a", "a\r\nb", &"a".repeat(215)] {
        assert_eq!([Python.package_of_listing(path), Npm.package_of_listing(path)], [None, None], "{path}");
    }
    assert_eq!(Npm.purl("@a/b", "1.0.0+7"), "pkg:npm/%40a/b@1.0.0%2B7");
}

#[test]
fn whichever_files_are_young_the_rest_stay_as_they_were() {
    for young in 0..16 {
        let is_young = |at: &usize| young >> at & 1 == 1;
        let file = |at: usize| {
            let time = if is_young(&at) { YOUNG } else { OLD };
            json!({"url": format!("../f/demo_2_x-{at}.0.tar.gz"), "upload-time": time, "hashes": {"sha256": "ab"}, "more": ["\"]"]})
        };
        let project = |shown: &dyn Fn(&usize) -> bool| {
            let versions = Value::from_iter((0..4).filter(shown).map(|at| format!("{at}.0")));
            json!({"versions": versions, "files": Value::from_iter((0..4).filter(shown).map(file)), "name": "demo"})
        };
        for text in [format!("{}", project(&|_| true)), format!("{:#}", project(&|_| true))] {
            let (listing, shown) = read(&Python, "application/json", "json", &text).unwrap();
            assert_eq!(shown.parse::<Value>().unwrap(), project(&|at| !is_young(at)));
            assert_eq!(
                Vec::from_iter(listing.files().map(|file| file.version)),
                ["0.0", "1.0", "2.0", "3.0"]
            );
        }
    }
}

#[test]
fn html_loses_its_young_and_undated_anchors_and_nothing_else() {
    let old =
        format!("<A HREF='demo-2-x-1.0.zip?a=1&amp;b#md5=0' data-core-metadata data-upload-time={OLD}>1</A>");
    let page = format!(
        "<base href=/f/><p><a href=demo_2_x-2.0.zip data-upload-time={YOUNG}><b href=x>2</b></a>{old}<br><a href=demo_2_x-3.0.zip><!-- <a href=x> -->"
    );
    let (listing, shown) = read(&Python, "text/html", "json", &page).unwrap();
    assert_eq!(shown, format!("<base href=/f/><p>{old}<br><!-- <a href=x> -->"));
    let file = listing.files_named("demo-2-x-1.0.zip").next().unwrap();
    assert_eq!((file.version, file.has_metadata, listing.files().count()), ("1.0", true, 3));
    let url = listing.resolve(file, &"https://example.org/simple/demo/".parse().unwrap());
    assert_eq!(url.unwrap().as_str(), "https://example.org/f/demo-2-x-1.0.zip?a=1&b");
}

#[test]
fn json_is_written_as_html_in_which_text_stays_text() {
    let file = json!({
        "url": "demo_2_x-1.0.zip", "filename": "<b>", "hashes": {"md5": "0", "sha256": "ab", "sha512": "1"},
        "requires-python": ">=3", "yanked": "\"bad\"", "core-metadata": {"sha256": "cd"}, "upload-time": OLD,
    });
    let young = json!({"url": "demo_2_x-2.0.zip", "upload-time": YOUNG});
    let (_, shown) =
        read(&Python, "application/json", "text/html", &json!({"files": [file, young]}).to_string()).unwrap();
    let anchor = format!(
        "<a href=\"demo_2_x-1.0.zip#sha256=ab\" data-requires-python=\"&gt;=3\" data-yanked=\"&quot;bad&quot;\" \
         data-upload-time=\"{OLD}\" data-core-metadata=\"sha256=cd\" data-dist-info-metadata=\"sha256=cd\">&lt;b&gt;</a>"
    );
    assert_eq!(shown, format!("<!DOCTYPE html>\n<html><body>\n{anchor}<br>\n</body></html>\n"));
}

#[test]
fn latest_moves_back_to_the_highest_release_below_it() {
    let packument = |versions: &[(&str, &str)], tags: Value| {
        let manifests = versions
            .iter()
            .map(|(version, _)| (*version, json!({"dist": {"tarball": format!("/{version}.tgz")}})));
        let time = [("modified", YOUNG)].iter().chain(versions).map(|(key, time)| (*key, json!(time)));
        json!({"dist-tags": tags, "versions": Value::from_iter(manifests), "time": Value::from_iter(time)})
    };
    let old = [("1.9.0", OLD), ("1.10.0", OLD), ("2.0.0-rc.1", OLD), ("3.0.0", OLD)];
    let all = [&old[..], &[("2.0.0", YOUNG), ("4.0.0-beta", YOUNG), ("1.11.0", "soon")]].concat();
    let text =
        packument(&all, json!({"next": "4.0.0-beta", "latest": "2.0.0", "legacy": "1.9.0", "new": "2.0.0"}));
    let (listing, shown) = read(&Npm, "", "", &text.to_string()).unwrap();
    assert_eq!(
        shown.parse::<Value>().unwrap(),
        packument(&old, json!({"latest": "1.10.0", "legacy": "1.9.0"}))
    );
    let young = listing.files_named("2.0.0.tgz").next().unwrap();
    assert_eq!(young.published.unwrap().to_string(), "2030-01-01T00:00:01Z");
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let many = format!("{{\"files\":[],\"versions\":[{}\"\"]}}", "\"\",".repeat(500_000));
    for (text, cause) in [
        ("<html>", "not JSON"),
        ("[[], []]", "not JSON"),
        ("{\"files\": 1, \"versions\": 1}", "not JSON"),
        ("{\"files\": [], \"files\": [], \"versions\": {}, \"versions\": {}}", "not JSON"),
        (&format!("{{\"a\": \"\\\\\", \"b\": {}", "[".repeat(64)), "64 deep"),
        (&many, "500,000"),
    ] {
        for ecosystem in [&Python as &dyn Ecosystem, &Npm] {
            let Unreadable(why) = read(ecosystem, "application/json", "json", text).err().unwrap();
            assert!(why.contains(cause), "{why}: {text:.50}");
        }
    }
    assert!(read(&Python, "text/plain", "", "").err().unwrap().0.contains("Content-Type"));
    assert!(read(&Python, "text/html", "", &"a".repeat(2 << 20)).err().unwrap().0.contains("without a tag"));
}

impl Caller for HashMap<&str, &str> {
    fn variable(&self, name: &str) -> Option<String> {
        self.get(name).map(ToString::to_string)
    }

    fn read(&self, path: PathBuf) -> String {
        self.variable(path.to_str().unwrap()).unwrap_or_default()
    }

    fn output_of(&self, command: &[&str]) -> Option<String> {
        self.variable(command[0])
    }
}

#[test]
fn pips_settings_are_read_in_pips_order() {
    let mut caller = HashMap::from([("HOME", "/h")]);
    let mut with = |key, value| {
        caller.insert(key, value);
        Vec::from_iter(Python.configured_indexes(&caller).into_iter().map(|index| index.url)).join(" ")
    };
    assert_eq!(
        with("python3", "-i, --index-url <url>  Base URL (default https://a/simple). More"),
        "https://a/simple"
    );
    assert_eq!(
        with("/etc/pip.conf", "[global]\nindex-url = https://b\n[freeze]\nindex-url = no"),
        "https://b"
    );
    let own = "\u{feff}; mine\r\n[global]\r\n  Index_URL: https://c\r\n  extra-index-url =\r\n    https://d\r\n\r\n    https://e\r\n";
    assert_eq!(with("/h/.config/pip/pip.conf", own), "https://c https://d https://e");
    assert_eq!(with("PIP_INDEX_URL", "https://f"), "https://f https://d https://e");
    assert_eq!(with("PIP_CONFIG_FILE", "/dev/null"), "https://f");
}

#[test]
fn a_scope_with_a_registry_of_its_own_is_kept_from_the_main_one() {
    let npmrc = "; registry=no\n@ours:registry = \"https://b/npm/\"\n//b/:_authToken=${TOKEN} # mine\n//a/:_auth=dTpwOnE=\n";
    let caller =
        HashMap::from([("HOME", "/h"), ("/h/.npmrc", npmrc), ("TOKEN", "t"), ("npm", "https://a/\n")]);
    let login = |username: Option<&str>, secret: &str| {
        Some(IndexLogin { username: username.map(Into::into), secret: secret.into() })
    };
    let scope = || vec!["@ours/*".to_owned()];
    let expected = [
        ConfiguredIndex {
            url: "https://a/".into(),
            allow: Vec::new(),
            deny: scope(),
            login: login(Some("u"), "p:q"),
        },
        ConfiguredIndex {
            url: "https://b/npm/".into(),
            allow: scope(),
            deny: Vec::new(),
            login: login(None, "t"),
        },
    ];
    assert!(Npm.configured_indexes(&caller) == expected);
}

#[test]
fn the_spellings_of_one_version_are_equal_and_other_versions_are_not() {
    let same = |left, right| Python.canonical_version(left) == Python.canonical_version(right);
    for (left, right) in [("1.0", "1.0.0"), ("1", "v1.0"), ("2.0rc1", "2.0.0-RC.1"), ("1.post2", "1.0.post2")]
    {
        assert!(same(left, right), "{left} {right}");
    }
    for (left, right) in
        [("1.0", "10"), ("1.10", "1.1"), ("1.0.1", "1.1"), ("1.0-1", "1.01"), ("1.0", "1.0rc1")]
    {
        assert!(!same(left, right), "{left} {right}");
    }
}

//! Whatever verifies under the genuine export's key says what that export says.

#![no_main]

use lockkeeper_audit::{Expected, Verifier};
use serde_json::Value;

const GENUINE: &[u8] = include_bytes!("../seeds/verifier/genuine.jsonl");

/// Less what is not signed: blank lines, a byte order mark, and the spelling of signatures' lines.
fn records(export: &[u8]) -> Vec<&[u8]> {
    let lines = export.split(|byte| *byte == b'\n');
    let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii());
    let is_signature =
        |line| serde_json::from_slice::<Value>(line).is_ok_and(|line| line["signed"].is_string());
    lines.filter(|line| !line.is_empty() && !is_signature(line)).collect()
}

fn verify(export: &[u8], key: Option<String>) -> Option<(String, u64)> {
    let mut verifier = Verifier::new(Expected { key, earlier: None });
    export.split(|byte| *byte == b'\n').all(|line| verifier.feed(line));
    verifier.finish().ok().map(|intact| (intact.key, intact.records))
}

static KEY: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| verify(GENUINE, None).unwrap().0);

libfuzzer_sys::fuzz_target!(|export: &[u8]| {
    match verify(export, Some(KEY.clone())) {
        Some((_, count)) => {
            assert!(records(export) == records(GENUINE) && count == records(GENUINE).len() as u64)
        }
        None => assert_ne!(export, GENUINE),
    }
});

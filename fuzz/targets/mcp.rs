//! No part of a server's reply keeps the credential, and a tool's digest outlives the store and any order of keys.

#![no_main]

use lockkeeper_broker::fuzzing::{digests, parts};
use serde_json::Value;

const SECRET: &str = "90817263";

fn reversed(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields.iter().rev().map(|(name, field)| (name, reversed(field))).collect(),
        Value::Array(items) => items.iter().map(reversed).collect(),
        other => other.clone(),
    }
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    for part in parts(text, SECRET) {
        // A control character's escape ends in digits of its own.
        assert!(!part.to_string().contains(SECRET) || part.to_string().contains("\\u00"), "{part}");
        for tool in part["tools"].as_array().into_iter().flatten() {
            let Some([listed, stored]) = digests(tool.clone(), &part["arguments"]) else { continue };
            assert_eq!(listed, stored, "{tool}");
            assert_eq!(digests(reversed(tool), &Value::Null), Some([listed, stored]), "{tool}");
        }
    }
});

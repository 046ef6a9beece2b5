//! A list or a policy that is understood reads back the same from what is printed of it, and with other line endings.

#![no_main]

use lockkeeper_config::{ListKind, read_policy, read_rules, write_rules};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for kind in [ListKind::Allow, ListKind::Deny] {
        let Ok(rules) = read_rules(text, kind) else { continue };
        assert_eq!(read_rules(&write_rules(&rules), kind).unwrap(), rules);
        if !text.contains(['\r', '"', '\'']) {
            assert_eq!(read_rules(&text.replace('\n', "\r\n"), kind).unwrap(), rules);
        }
    }
    if let Ok(read) = read_policy(text) {
        assert_eq!(read_policy(&serde_json::to_string(&read.policy).unwrap()).unwrap().policy, read.policy);
    }
});

//! No document that counts as a query has a mutation for a plain scan, and a body counts as its documents do.

#![no_main]

use http::{HeaderMap, Method, Uri, header::CONTENT_TYPE};
use lockkeeper_policy::Operations;
use serde_json::{Value, json};

/// Returns the first word of each definition, and `{` for one that has none.
fn keywords(document: &str) -> Vec<String> {
    let mut keywords = Vec::new();
    let mut rest = document;
    let mut depth = 0;
    let mut is_between = true;
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        let mut token = false;
        match first {
            '#' => length = rest.find(['\n', '\r']).unwrap_or(rest.len()),
            '"' => {
                let (quote, escape) =
                    if rest.starts_with("\"\"\"") { ("\"\"\"", "\\\"\"\"") } else { ("\"", "\\") };
                length = quote.len();
                while length < rest.len() && !rest.as_bytes()[length..].starts_with(quote.as_bytes()) {
                    length += if rest.as_bytes()[length..].starts_with(escape.as_bytes()) {
                        escape.len().max(2)
                    } else {
                        1
                    };
                }
                length += quote.len();
            }
            '{' | '(' => {
                token = true;
                depth += 1;
            }
            '}' | ')' => depth -= 1,
            'a'..='z' | 'A'..='Z' | '_' => {
                token = true;
                length = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
            }
            _ => {}
        }
        if token && std::mem::take(&mut is_between) {
            keywords.push(rest[..length].to_owned());
        }
        is_between |= first == '}' && depth == 0;
        rest = rest.get(length..).unwrap_or_default();
    }
    keywords
}

fn assert_only_queries(document: &str) {
    assert!(
        keywords(document).iter().all(|word| ["{", "query", "fragment"].contains(&&**word)),
        "{document:?}"
    );
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, "application/json".parse().unwrap())]);
    let posted =
        |body: &str| Operations::of_request(&Method::POST, &Uri::from_static("/"), &headers, body.as_bytes());
    if posted(&json!({"query": text}).to_string()) == Operations::Queries {
        assert_only_queries(text);
    }
    // A body too deep for `Value` has its depth in the variables.
    if posted(text) == Operations::Queries
        && let Ok(body) = serde_json::from_str::<Value>(text)
    {
        for request in body.as_array().map_or(std::slice::from_ref(&body), Vec::as_slice) {
            assert_only_queries(request["query"].as_str().unwrap());
        }
    }
});

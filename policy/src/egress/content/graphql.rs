//! Tells whether a GraphQL request only queries.
//!
//! Servers differ in where they look for the document, and in which of its operations they run. So a request counts as
//! a query only if it has one place for a document, and every operation of every document in it is a query.

use std::collections::{BTreeSet, HashMap};

use apollo_parser::{
    Parser,
    cst::{Definition, Selection, SelectionSet},
};
use http::{
    HeaderMap, Method, Uri,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, value::RawValue};

/// The largest body that is read in order to judge it.
pub const LONGEST_GRAPHQL: usize = 256 << 10;
const MOST_TOKENS: usize = 50_000;
const MOST_DEPTH: usize = 100;
const MOST_IN_A_BATCH: usize = 50;

pub(super) const UNREADABLE: Operations =
    Operations::Unknown("this GraphQL request cannot be read, so it does not count as a query");
const TOO_LONG: Operations =
    Operations::Unknown("a GraphQL request of more than 256KiB does not count as a query");
const ODD_FORM: Operations = Operations::Unknown(
    "a GraphQL query is a GET, or an uncompressed POST of application/json with no query string",
);
const ODD_KEYS: Operations = Operations::Unknown(
    "a GraphQL query has its text in `query`, beside at most variables, operationName and extensions, each once; \
     a stored query's id or hash could stand for a mutation",
);
const SUBSCRIBES: Operations = Operations::Unknown("a GraphQL subscription does not count as a query");

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Operations {
    Queries,
    /// At least one operation is a mutation. These are the top-level fields of all of them, sorted.
    Mutations(Vec<String>),
    /// The request may do anything, for the reason given.
    Unknown(&'static str),
}

/// One request of a batch. serde refuses a repeated key, and one in another letter case, which Go's JSON would take.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Envelope {
    query: String,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    #[serde(rename = "operationName")]
    _operation_name: Option<IgnoredAny>,
    extensions: Option<Map<String, Value>>,
}

impl Operations {
    /// Reads a request. `body` must be whole, or longer than [`LONGEST_GRAPHQL`].
    pub fn of_request(method: &Method, uri: &Uri, headers: &HeaderMap, body: &[u8]) -> Self {
        let documents = match (method, uri.query()) {
            _ if body.len() > LONGEST_GRAPHQL => Err(TOO_LONG),
            (&Method::GET, Some(query)) if body.is_empty() => in_query_string(query),
            (&Method::POST, None) if !headers.contains_key(CONTENT_ENCODING) => in_body(headers, body),
            _ => Err(ODD_FORM),
        };
        documents.map_or_else(|unknown| unknown, |documents| Self::of_documents(&documents))
    }

    pub fn of_documents(documents: &[String]) -> Self {
        let mut mutations = None::<BTreeSet<String>>;
        for document in documents {
            match mutations_in(document) {
                Ok(None) => {}
                Ok(Some(names)) => mutations.get_or_insert_default().extend(names),
                Err(unknown) => return unknown,
            }
        }
        mutations.map_or(Self::Queries, |names| Self::Mutations(names.into_iter().collect()))
    }
}

fn in_query_string(query: &str) -> Result<Vec<String>, Operations> {
    let mut envelope = Map::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let value = match &*key {
            "extensions" => serde_json::from_str(&value).map_err(|_| ODD_KEYS)?,
            _ => Value::from(value),
        };
        // Some servers part a query string at semicolons too.
        if envelope.insert(key.into(), value).is_some() || query.contains(';') {
            return Err(ODD_KEYS);
        }
    }
    Ok(vec![document_of(&Value::Object(envelope).to_string())?])
}

fn in_body(headers: &HeaderMap, body: &[u8]) -> Result<Vec<String>, Operations> {
    let [kind] = Vec::from_iter(headers.get_all(CONTENT_TYPE))[..] else { return Err(ODD_FORM) };
    let kind = kind.to_str().unwrap_or_default().to_ascii_lowercase().replace([' ', '"'], "");
    let text = str::from_utf8(body).map_err(|_| UNREADABLE)?;
    match kind.strip_suffix(";charset=utf-8").unwrap_or(&kind) {
        "application/graphql" => Ok(vec![text.to_owned()]),
        "application/json" if text.trim_ascii_start().starts_with('[') => {
            let batch: Vec<&RawValue> = serde_json::from_str(text).map_err(|_| UNREADABLE)?;
            if !(1..=MOST_IN_A_BATCH).contains(&batch.len()) {
                return Err(UNREADABLE);
            }
            batch.iter().map(|request| document_of(request.get())).collect()
        }
        "application/json" => Ok(vec![document_of(text)?]),
        _ => Err(ODD_FORM),
    }
}

fn document_of(json: &str) -> Result<String, Operations> {
    // serde would also read a struct from an array.
    if !json.trim_ascii_start().starts_with('{') {
        return Err(UNREADABLE);
    }
    let Envelope { query, extensions, .. } =
        serde_json::from_str(json).map_err(|error| if error.is_data() { ODD_KEYS } else { UNREADABLE })?;
    // Apollo's clients name themselves there. Any other extension may choose a stored operation.
    let is_inert = extensions.iter().flat_map(Map::keys).all(|key| key == "clientLibrary");
    if is_inert { Ok(query) } else { Err(ODD_KEYS) }
}

/// Returns the top-level fields of a document's mutations, or `None` if it has only queries.
fn mutations_in(document: &str) -> Result<Option<BTreeSet<String>>, Operations> {
    // Servers differ on whether these characters end a comment, and on where a block string ends.
    let is_odd = |c: char| c.is_control() && !"\t\n".contains(c) || matches!(c, '\u{2028}' | '\u{2029}');
    if document.replace("\r\n", "\n").contains(is_odd) {
        return Err(UNREADABLE);
    }
    let tree = Parser::new(document).token_limit(MOST_TOKENS).recursion_limit(MOST_DEPTH).parse();
    if tree.errors().next().is_some() {
        return Err(UNREADABLE);
    }
    let mut has_query = false;
    let mut mutations = Vec::new();
    let mut fragments = HashMap::<_, Vec<_>>::new();
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => match operation.operation_type() {
                Some(kind) if kind.mutation_token().is_some() => {
                    mutations.push(operation.selection_set().ok_or(UNREADABLE)?);
                }
                Some(kind) if kind.query_token().is_none() => return Err(SUBSCRIBES),
                _ => has_query = true,
            },
            Definition::FragmentDefinition(fragment) => {
                let name = fragment.fragment_name().and_then(|name| name.name()).ok_or(UNREADABLE)?;
                fragments.entry(name.text().to_string()).or_default().extend(fragment.selection_set());
            }
            _ => return Err(UNREADABLE),
        }
    }
    if mutations.is_empty() {
        let may_hide_one = document.contains(r#"""""#) && document.contains("mutation");
        return if has_query && !may_hide_one { Ok(None) } else { Err(UNREADABLE) };
    }
    Ok(Some(top_level_fields(mutations, fragments)))
}

/// Returns the names, and never the aliases, of the fields in `sets` and in the fragments that they spread.
fn top_level_fields(
    mut sets: Vec<SelectionSet>,
    mut fragments: HashMap<String, Vec<SelectionSet>>,
) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    while let Some(set) = sets.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => names.extend(field.name().map(|name| name.text().to_string())),
                Selection::InlineFragment(fragment) => sets.extend(fragment.selection_set()),
                Selection::FragmentSpread(spread) => {
                    // A fragment is taken out when it is first spread, so that a cycle ends.
                    let name = spread.fragment_name().and_then(|name| name.name());
                    sets.extend(
                        name.and_then(|name| fragments.remove(name.text().as_str())).unwrap_or_default(),
                    );
                }
            }
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(method: &str, uri: &str, kind: &str, body: &str) -> Operations {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse().unwrap())]);
        Operations::of_request(&method.parse().unwrap(), &uri.parse().unwrap(), &headers, body.as_bytes())
    }

    fn posted(body: &str) -> Operations {
        read("POST", "/graphql", "application/json; charset=UTF-8", body)
    }

    fn mutations(names: &[&str]) -> Operations {
        Operations::Mutations(names.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_document_is_a_query_only_if_all_its_operations_are() {
        let deep = format!("{}x{}", "{a".repeat(5000), "}".repeat(5000));
        for (document, expected) in [
            ("{viewer{login}}", Operations::Queries),
            ("query mutation { mutation(a: \"mutation {x}\") } # mutation { y }", Operations::Queries),
            ("query A {...F} fragment F on Query {a}", Operations::Queries),
            ("query A {a} mutation B {b}", mutations(&["b"])),
            ("\u{feff},,mutation{viewer: deleteRef{id}}", mutations(&["deleteRef"])),
            ("{a} #\r\nmutation{b}", mutations(&["b"])),
            ("query A{a(x: #\r\"\n1)} query C{a(x:1 #\"\n)}", UNREADABLE),
            ("{a} #\rquery B{b}", UNREADABLE),
            (r#"{a(x: """ \""") } mutation {b} """)}"#, UNREADABLE),
            ("mutation{...F ... on M {c}} fragment F on M {b ...F}", mutations(&["b", "c"])),
            ("{a} #\u{2028}mutation{b}", UNREADABLE),
            ("subscription{a}", SUBSCRIBES),
            ("{a} type T {a: Int}", UNREADABLE),
            ("fragment F on Q {a}", UNREADABLE),
            ("{a", UNREADABLE),
            ("", UNREADABLE),
            (&deep, UNREADABLE),
        ] {
            let body = json!({"query": document, "operationName": "A", "variables": {"query": 1}});
            assert_eq!(posted(&body.to_string()), expected, "{document:.80}");
        }
    }

    #[test]
    fn a_request_with_a_second_place_for_a_document_is_no_query() {
        for (body, expected) in [
            (
                r#"[{"query": "{a}"}, {"query": "{b}", "extensions": {"clientLibrary": {}}}]"#,
                Operations::Queries,
            ),
            (r#"[{"query": "{a}"}, {"query": "mutation{b}"}]"#, mutations(&["b"])),
            (r#"{"query": "\u006dutation{b}"}"#, mutations(&["b"])),
            (r#"{"query": "mutation{b}", "query": "{a}"}"#, ODD_KEYS),
            (r#"{"query": "{a}", "qu\u0065ry": "mutation{b}"}"#, ODD_KEYS),
            (r#"{"query": "{a}", "Query": "mutation{b}"}"#, ODD_KEYS),
            (r#"{"query": "{a}", "doc_id": "1"}"#, ODD_KEYS),
            (r#"{"query": "{a}", "extensions": {"persistedQuery": {}}}"#, ODD_KEYS),
            (r#"{"extensions": {"persistedQuery": {"sha256Hash": "00"}}}"#, ODD_KEYS),
            (r#"{"query": "{a}"} {"query": "mutation{b}"}"#, UNREADABLE),
            (r#"[["{a}", null, null, null]]"#, UNREADABLE),
            ("[]", UNREADABLE),
        ] {
            assert_eq!(posted(body), expected, "{body}");
        }
        let query = r#"{"query": "{a}"}"#;
        for (method, uri, kind, body, expected) in [
            ("GET", "/?query=%7Ba%7D&variables=%7B%7D", "", "", Operations::Queries),
            ("POST", "/", "application/graphql", "{a}", Operations::Queries),
            ("GET", "/?query=mutation%7Bb%7D", "", "", mutations(&["b"])),
            ("GET", "/?query=%7Ba%7D&query=mutation%7Bb%7D", "", "", ODD_KEYS),
            ("GET", "/?query=%7Ba%7D%23;query=mutation%7Bb%7D", "", "", ODD_KEYS),
            ("GET", "/?id=1", "", "", ODD_KEYS),
            ("GET", "/?query=%7Ba%7D", "application/json", query, ODD_FORM),
            ("POST", "/?query=mutation%7Bb%7D", "application/json", query, ODD_FORM),
            ("POST", "/", "application/x-www-form-urlencoded", query, ODD_FORM),
            ("POST", "/", "application/json; charset=utf-7", query, ODD_FORM),
            ("PUT", "/", "application/json", query, ODD_FORM),
        ] {
            assert_eq!(read(method, uri, kind, body), expected, "{method} {uri} {kind}");
        }
    }
}

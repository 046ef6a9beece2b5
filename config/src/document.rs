//! Parses a YAML or JSON document, and remembers the line of each value for error messages.

use std::{borrow::Cow, collections::HashMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_path_to_error::{Path, Segment};
use serde_saphyr::Spanned;

use crate::{
    Diagnostic, Diagnostics, MAX_DOCUMENT_BYTES,
    normalize::tidied,
    strict::{DistinctKeys, Strict},
};

/// The most mistakes that one decoding reports. Each mistake after the first costs another pass over the document.
const MOST_MISTAKES: usize = 20;

/// A parsed YAML or JSON document, which has not yet been decoded into a type.
pub struct Document {
    pub(crate) value: Value,
    /// The line of each field, keyed by a path such as `egress.allow[2]`.
    lines: HashMap<String, u64>,
    /// The rules that normalising has left out because other rules cover them, each with its field.
    pub(crate) redundant: Vec<(String, lockkeeper_policy::Rule)>,
}

impl Document {
    pub fn value(&self) -> &Value {
        &self.value
    }

    pub fn value_mut(&mut self) -> &mut Value {
        &mut self.value
    }

    /// Reads YAML, and therefore JSON too.
    pub fn from_yaml(text: &str) -> Result<Self, Diagnostics> {
        let text = &tidied(text);
        let root = serde_saphyr::from_str_with_options(text, yaml_options());
        Self::from_node(root.map_err(|error| syntax_problems(text, &error))?)
    }

    /// Reads YAML that may hold several documents, with `---` between them.
    pub fn all_from_yaml(text: &str) -> Result<Vec<Self>, Diagnostics> {
        let text = &tidied(text);
        let roots = serde_saphyr::from_multiple_with_options(text, yaml_options());
        roots.map_err(|error| syntax_problems(text, &error))?.into_iter().map(Self::from_node).collect()
    }

    fn from_node(root: DocumentNode) -> Result<Self, Diagnostics> {
        let mut lines = HashMap::new();
        let mut problems = Vec::new();
        let value = root.flatten("", &mut lines, &mut problems);
        Diagnostics::unless_empty(problems)?;
        Ok(Self { value, lines, redundant: Vec::new() })
    }

    /// Reads an API body. Its problems name fields, not lines.
    pub fn from_json(bytes: &[u8]) -> Result<Self, Diagnostics> {
        match serde_json::from_slice(bytes).and_then(|DistinctKeys| serde_json::from_slice(bytes)) {
            Ok(value @ Value::Object(_)) => Ok(value.into()),
            Ok(_) => Err(Diagnostic::new("the body must be a JSON object").into()),
            Err(error) => Err(Diagnostic::new(format!("the body is not JSON: {error}")).into()),
        }
    }

    /// Decodes the document and reports every wrong key, by removing each wrong key and decoding the rest again.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Diagnostics> {
        let mut rest = Cow::Borrowed(&self.value);
        let mut problems = Vec::new();
        while problems.len() < MOST_MISTAKES {
            let error = match serde_path_to_error::deserialize(Strict(&rest)) {
                Ok(decoded) => return Diagnostics::unless_empty(problems).map(|()| decoded),
                Err(error) => error,
            };
            let message = plain_words(error.inner());
            let is_our_doing = !problems.is_empty() && message.starts_with("missing field");
            problems.extend((!is_our_doing).then(|| self.problem(&error.path().to_string(), message)));
            if is_our_doing || leave_out(rest.to_mut(), error.path()).is_none() {
                break;
            }
        }
        problems.sort_by_key(|problem| problem.line);
        Err(Diagnostics(problems))
    }

    /// Returns `field`, and then each field that contains it, from the inside out.
    pub fn fields_around(field: &str) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(field), |field| Some(field.rsplit_once(['.', '['])?.0))
    }

    /// Makes a problem about `field`, on the line of that field or of the nearest field that contains it.
    pub fn problem(&self, field: &str, message: impl fmt::Display) -> Diagnostic {
        Diagnostic {
            line: Self::fields_around(field).find_map(|field| self.lines.get(field)).copied(),
            field: Some(field.to_owned()).filter(|field| field != "." && !field.is_empty()),
            message: message.to_string(),
        }
    }
}

impl From<Value> for Document {
    fn from(value: Value) -> Self {
        Self { value, lines: HashMap::new(), redundant: Vec::new() }
    }
}

fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 16,
            max_nodes: 1_000_000,
            max_events: 2_000_000,
            max_total_scalar_bytes: MAX_DOCUMENT_BYTES,
        },
    }
}

fn leave_out(root: &mut Value, path: &Path) -> Option<Value> {
    let mut segments = path.iter();
    let Segment::Map { key } = segments.next_back()? else { return None };
    let parent = segments.try_fold(root, |value, segment| match segment {
        Segment::Map { key } => value.get_mut(key),
        Segment::Seq { index } => value.get_mut(index),
        _ => None,
    });
    parent?.as_object_mut()?.shift_remove(key)
}

/// Rewrites a serde error in plain words. serde names Rust's types, which mean nothing to the document's author.
pub(crate) fn plain_words(error: &serde_json::Error) -> String {
    let message = error.to_string();
    if message.starts_with("relative URL without a base") {
        return "write a whole URL, such as https://example.org".into();
    }
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message };
    let expected = match expected {
        "u16" => "a whole number up to 65535",
        "u32" | "u64" => "a whole number, 0 or more",
        "a nonzero u32" => "a whole number, 1 or more",
        "a sequence" => "a list, such as [a, b]",
        "a boolean" => "true or false",
        "a string" => "text, in quotes",
        _ if expected.starts_with("struct ") || expected == "a map" => {
            "keys and values, such as {key: value}"
        }
        _ => expected,
    };
    let found = match found {
        "invalid type: null" => "this has no value",
        // Text in the place of keys is often a whole URL or header, with its password.
        _ if found.starts_with("invalid type: string") && expected.starts_with("keys") => "this is text",
        _ => found,
    };
    format!("{found}, expected {expected}")
}

fn syntax_problems(text: &str, error: &serde_saphyr::Error) -> Diagnostics {
    let line = error.location().map(|location| location.line());
    // YAML takes a leading star for an alias, and the parser's message about that helps nobody.
    let bare_star = |(number, written): (u64, &str)| {
        let mut words = written.split('#').next()?.split([' ', '\t', '[', ']', '{', '}', ',']);
        let word =
            words.find(|word| word.starts_with('*') && (word.contains('.') || Some(number) == line))?;
        // Any word but a wildcard may be a key, and is not repeated.
        let example = if word.starts_with("*.") { format!("; quote it: \"{word}\"") } else { String::new() };
        Some(Diagnostic::on_line(number, format!("YAML needs quotes around a leading star{example}")))
    };
    let stars: Vec<_> = (1..).zip(text.lines()).filter_map(bare_star).collect();
    if stars.iter().any(|star| star.line == line) {
        return Diagnostics(stars);
    }
    // The parser's message ends with advice for programmers, which is cut off here.
    let cause = error.to_string();
    let cause = [", set ", "; use "]
        .into_iter()
        .fold(cause.as_str(), |cause, advice| cause.split(advice).next().unwrap_or(cause));
    Diagnostic { line, ..Diagnostic::new(format!("this is not valid YAML or JSON: {cause}")) }.into()
}

enum DocumentNode {
    Scalar(Value),
    List(Vec<Spanned<DocumentNode>>),
    Keys(Vec<(Spanned<String>, DocumentNode)>),
}

impl DocumentNode {
    fn flatten(self, field: &str, lines: &mut HashMap<String, u64>, problems: &mut Vec<Diagnostic>) -> Value {
        match self {
            Self::Scalar(value) => value,
            Self::List(items) => (items.into_iter().enumerate())
                .map(|(at, item)| {
                    let field = format!("{field}[{at}]");
                    let value = item.value.flatten(&field, lines, problems);
                    lines.insert(field, item.referenced.line());
                    value
                })
                .collect(),
            Self::Keys(entries) => {
                let mut map = Map::new();
                for (key, node) in entries {
                    let line = key.referenced.line();
                    let key = key.value;
                    // What follows the colon may be a secret, which a message about an unknown key would repeat.
                    if let (Some((name, _)), Self::Scalar(Value::Null)) = (key.split_once(':'), &node) {
                        let advice = format!("write a space after the colon, as in {{{name}: …}}");
                        let field = Some(field.to_owned()).filter(|field| !field.is_empty());
                        problems.push(Diagnostic { line: Some(line), field, message: advice });
                        continue;
                    }
                    let inner = if field.is_empty() { key.clone() } else { format!("{field}.{key}") };
                    match node.flatten(&inner, lines, problems) {
                        // In a list's entry an omitted key means "all", so dropping an empty key would reverse its
                        // meaning.
                        Value::Null if field.ends_with(']') => problems.push(Diagnostic {
                            line: Some(line),
                            ..Diagnostic::in_field(&inner, "this has no value; give it one or remove it")
                        }),
                        value => drop(map.insert(key, value)),
                    }
                    lines.insert(inner, line);
                }
                Value::Object(map)
            }
        }
    }
}

impl<'de> Deserialize<'de> for DocumentNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyNode)
    }
}

struct AnyNode;

macro_rules! scalars {
    ($($visit:ident: $type:ty),+) => {$(
        fn $visit<E>(self, value: $type) -> Result<DocumentNode, E> {
            Ok(DocumentNode::Scalar(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for AnyNode {
    type Value = DocumentNode;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<DocumentNode, E> {
        Ok(DocumentNode::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<DocumentNode, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(DocumentNode::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<DocumentNode, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(DocumentNode::Keys)
    }
}

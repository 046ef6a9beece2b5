//! Reads the files of `apply` into one document, and remembers where each part of it was written.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use lockkeeper_config::{Diagnostic, Document, is_named_block_list, read_block_list, read_list};
use lockkeeper_control::Configuration;
use serde_json::{Map, Value, json};

use crate::cli::{
    bad_input,
    policy::warn_of,
    read_file,
    reference::{HOW_TO_REFER, referred_to},
};

const SECTIONS: [&str; 4] = ["lists", "secrets", "connectors", "webhooks"];
/// The fields that may be written out, or as a reference.
const REFERABLE: [&str; 2] = ["access_key_id", "url"];
const DEEPEST_FOLDER: usize = 16;

#[derive(Default)]
pub(super) struct Files {
    read: Vec<(PathBuf, Document)>,
    /// The place in `read` of the file that holds each item, such as `policy` or `secrets.api`.
    owners: BTreeMap<String, usize>,
    policy: Option<Value>,
    sections: BTreeMap<&'static str, Map<String, Value>>,
}

impl Files {
    /// Reads the files, and the values that they refer to. The error lists the mistakes of all the files.
    pub(super) fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut found = Vec::new();
        for path in paths {
            let before = found.len();
            find_files(path, 0, &mut found)?;
            if found.len() == before {
                return Err(bad_input(format!("{}: this folder has no .yaml or .yml file", path.display())));
            }
        }
        let mut files = Self::default();
        let mut mistakes = String::new();
        for path in found {
            if files.read.iter().any(|(known, _)| known.canonicalize().ok() == path.canonicalize().ok()) {
                continue;
            }
            match read_file(&path, Document::all_from_yaml) {
                Ok(all) => mistakes.extend(all.into_iter().flat_map(|one| files.add(path.clone(), one))),
                Err(error) => mistakes += &format!("{}\n", error.to_string().trim_end()),
            }
        }
        if mistakes.is_empty() { Ok(files) } else { Err(bad_input(mistakes + "nothing was applied")) }
    }

    pub(super) fn merged(&self) -> Value {
        let sections = self.sections.iter().map(|(name, items)| (*name, Value::Object(items.clone())));
        sections.chain(self.policy.clone().map(|policy| ("policy", policy))).collect()
    }

    /// Whether the item's `url` is written as a reference, and so is not meant to be seen.
    pub(super) fn hides_url_of(&self, item: &str) -> bool {
        let written = || {
            let (section, name) = item.split_once('.')?;
            self.read.get(*self.owners.get(item)?)?.1.value().get(section)?.get(name)?.get("url")
        };
        written().is_some_and(Value::is_object)
    }

    /// Describes a problem in the merged document by its file and line.
    pub(super) fn locate(&self, problem: &Diagnostic) -> String {
        let field = problem.field.as_deref().unwrap_or_default();
        let mut around = Document::fields_around(field);
        let Some((item, (path, document))) =
            around.find_map(|item| Some((item, self.read.get(*self.owners.get(item)?)?)))
        else {
            return problem.to_string();
        };
        // A list may be written without its `rules` key.
        let list = item.strip_prefix("lists.").and_then(|name| document.value().get("lists")?.get(name));
        let field =
            if list.is_some_and(Value::is_array) { field.replace(".rules[", "[") } else { field.to_owned() };
        format!("{}: {}", path.display(), document.problem(&field, &problem.message))
    }

    /// Adds a file's items, and returns a line for each mistake in it.
    fn add(&mut self, path: PathBuf, document: Document) -> Vec<String> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut problems = Vec::new();
        let sections = document.value().as_object();
        if sections.is_none() && !document.value().is_null() {
            problems.push(Diagnostic::new(
                "write policy, lists, secrets, connectors or webhooks, each with a colon",
            ));
        }
        for (key, written) in sections.into_iter().flatten().filter(|(_, written)| !written.is_null()) {
            let section = SECTIONS.into_iter().find(|section| section == key);
            match (section, written) {
                (None, _) if key == "policy" => {
                    problems.extend(self.claim(key).err());
                    self.policy = Some(written.clone());
                }
                (Some(section), Value::Object(items)) => {
                    for (name, fields) in items {
                        let item = format!("{section}.{name}");
                        let mut fields = fields.clone();
                        problems.extend(self.claim(&item).err());
                        problems.extend(resolve(section, &item, &mut fields, folder));
                        self.sections.entry(section).or_default().insert(name.clone(), fields);
                    }
                }
                (Some(_), _) => {
                    problems.push(Diagnostic::in_field(key, "write each one's name, with its fields below it"));
                }
                (None, _) => problems.push(Diagnostic::in_field(
                    key,
                    "a file holds only policy, lists, secrets, connectors and webhooks; a policy's own keys go under `policy:`",
                )),
            }
        }
        let line = |problem: &Diagnostic| {
            let field = problem.field.as_deref().unwrap_or_default();
            format!("{}: {}\n", path.display(), document.problem(field, &problem.message))
        };
        let lines = problems.iter().map(line).collect();
        self.read.push((path, document));
        lines
    }

    /// Notes that the file which is being added holds `item`, unless an earlier file does.
    fn claim(&mut self, item: &str) -> Result<(), Diagnostic> {
        let earlier = self.owners.insert(item.to_owned(), self.read.len());
        match earlier.and_then(|earlier| self.read.get(earlier)) {
            Some((path, _)) => {
                Err(Diagnostic::in_field(item, format!("{} has this too; keep one", path.display())))
            }
            None => Ok(()),
        }
    }
}

/// Adds `path`, or the YAML files in and below the folder that it names. Hidden files and folders are left out.
fn find_files(path: &Path, depth: usize, found: &mut Vec<PathBuf>) -> Result<()> {
    let unreadable = |error| bad_input(format!("{}: {error}", path.display()));
    if !path.is_dir() {
        found.push(path.to_owned());
        return Ok(());
    } else if depth > DEEPEST_FOLDER {
        return Err(bad_input(format!("{}: this is too deep; a link may lead in a circle", path.display())));
    }
    let entries = fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(unreadable)?;
    let shown = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut inner = Vec::from_iter(shown.map(fs::DirEntry::path));
    inner.sort();
    for path in inner {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        if path.is_dir() || ending == "yaml" || ending == "yml" {
            find_files(&path, depth + 1, found)?;
        }
    }
    Ok(())
}

/// Replaces an item's references with what they refer to, and returns its mistakes.
fn resolve(section: &str, item: &str, fields: &mut Value, folder: &Path) -> Vec<Diagnostic> {
    if section == "lists" {
        return resolve_list(fields, folder)
            .err()
            .map(|error| Diagnostic::in_field(item, error.to_string().trim_end()))
            .into_iter()
            .collect();
    }
    let mut problems = Vec::new();
    let mut resolve = |field: String, value: &mut Value, is_confidential| {
        if let Err(advice) = resolve_value(value, is_confidential, folder) {
            problems.push(Diagnostic::in_field(format!("{item}.{field}"), advice));
        }
    };
    for (field, value) in fields.as_object_mut().into_iter().flatten() {
        match value {
            Value::Object(headers) if field == "headers" => {
                for (name, value) in headers {
                    resolve(format!("headers.{name}"), value, true);
                }
            }
            _ if field == "headers" => resolve(field.clone(), &mut Value::Null, true),
            _ if Configuration::CONFIDENTIAL.contains(&field.as_str()) => resolve(field.clone(), value, true),
            Value::Object(_) if REFERABLE.contains(&field.as_str()) => resolve(field.clone(), value, false),
            _ => {}
        }
    }
    problems
}

fn resolve_value(value: &mut Value, is_confidential: bool, folder: &Path) -> Result<(), String> {
    if *value == Configuration::stored() {
        return Ok(());
    }
    match referred_to(value, folder, &mut Vec::new())? {
        Some(text) => *value = text.into(),
        None if is_confidential => {
            return Err(format!("a file that is kept in git must hold no key; {HOW_TO_REFER}"));
        }
        None => return Err(HOW_TO_REFER.into()),
    }
    Ok(())
}

/// Replaces a list's `file` with the rules in that file.
fn resolve_list(fields: &mut Value, folder: &Path) -> Result<()> {
    let Some(fields) = fields.as_object_mut().filter(|fields| !fields.contains_key("rules")) else {
        return Ok(());
    };
    let Some(Value::String(file)) = fields.shift_remove("file") else { return Ok(()) };
    let path = folder.join(file);
    let is_block_list = fields.get("deny_only") == Some(&Value::Bool(true)) || is_named_block_list(&path);
    let list = read_file(&path, if is_block_list { read_block_list } else { read_list })?;
    warn_of(&path, list.warnings.iter());
    fields.insert("rules".into(), json!(list.rules));
    if list.is_deny_only {
        fields.insert("deny_only".into(), true.into());
    }
    Ok(())
}

//! Reads the values that a file refers to as `{env: NAME}` or `{file: PATH}`, so that the file itself holds no key.

use std::{
    env,
    fs::File,
    path::{Path, PathBuf},
};

use lockkeeper_config::read_text;
use serde_json::Value;

pub const HOW_TO_REFER: &str = "write {env: NAME} for a variable or {file: PATH} for a file";

/// Returns the text that `value` refers to, or `None` if it is no reference. No message quotes the reference, in case
/// the key itself was written there.
pub fn referred_to(
    value: &Value,
    folder: &Path,
    key_files: &mut Vec<PathBuf>,
) -> Result<Option<String>, String> {
    if let Some(variable) = value.get("env").and_then(Value::as_str) {
        return env::var(variable).map(Some).map_err(|_| "you have no variable of that name".into());
    }
    let Some(written) = value.get("file").and_then(Value::as_str) else {
        return if is_mistyped_reference(value, folder) { Err(HOW_TO_REFER.into()) } else { Ok(None) };
    };
    let path = match written.strip_prefix("~/").zip(env::home_dir()) {
        Some((below, home)) => home.join(below),
        None => folder.join(written),
    };
    let file = File::open(&path).map_err(|error| format!("its file cannot be opened: {error}"))?;
    key_files.push(path);
    read_text(file).map(Some).map_err(|problem| format!("its file {problem}"))
}

/// Whether `value` is meant to name a variable or a file, and would be taken for the key itself.
fn is_mistyped_reference(value: &Value, folder: &Path) -> bool {
    let is_variable = |name: &str| name.chars().all(|c| c.is_ascii_uppercase() || "_{}".contains(c));
    match value {
        Value::String(text) => text.strip_prefix('$').is_some_and(is_variable) || folder.join(text).is_file(),
        Value::Object(fields) => fields.len() == 1,
        _ => false,
    }
}

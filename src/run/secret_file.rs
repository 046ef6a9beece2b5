//! Reads the secrets that `--secret-file` describes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use lockkeeper_config::{Diagnostic, Diagnostics, Document};
use lockkeeper_control::{CheckedSecret, Error, NewSecret, RequestInput};
use lockkeeper_policy::{Endpoint, check_name};
use serde_json::Value;

use crate::cli::{read_file, reference::referred_to};

/// The fields that can be written as `{env: NAME}` or `{file: PATH}`, so that the file itself holds no key.
const REFERABLE: [&str; 6] =
    ["access_key_id", "client_secret", "private_key", "secret_access_key", "service_account", "value"];

/// Returns the file's secrets. Adds to `key_files` each file that a key is read from.
pub fn read(
    path: &Path,
    google_token_url: &Endpoint,
    key_files: &mut Vec<PathBuf>,
) -> Result<Vec<CheckedSecret>> {
    let folder = path.parent().unwrap_or(Path::new(""));
    read_file(path, |text| {
        let document = Document::from_yaml(text)?;
        let has_secrets = |secrets: &&serde_json::Map<String, Value>| {
            !secrets.is_empty() && secrets.values().all(Value::is_object)
        };
        let written = document.value().as_object().filter(has_secrets).ok_or_else(|| {
            Diagnostic::new(
                "write each secret's name, with its fields below it, such as `storage: {kind: aws, …}`",
            )
        })?;
        let mut secrets = Vec::new();
        for (name, fields) in written {
            let within = |problem: Diagnostic| {
                let field = problem.field.map_or_else(|| name.clone(), |field| format!("{name}.{field}"));
                document.problem(&field, problem.message)
            };
            let secret = read_one(name, fields.clone(), folder, google_token_url, key_files);
            secrets
                .push(secret.map_err(|problems| Diagnostics(problems.0.into_iter().map(within).collect()))?);
        }
        Ok(secrets)
    })
}

fn read_one(
    name: &str,
    mut fields: Value,
    folder: &Path,
    google_token_url: &Endpoint,
    key_files: &mut Vec<PathBuf>,
) -> Result<CheckedSecret, Diagnostics> {
    check_name(name).map_err(|advice| Diagnostic::new(format!("as a secret's name, {advice}")))?;
    for field in REFERABLE {
        if let Some(value) = fields.get_mut(field)
            && let Some(text) =
                referred_to(value, folder, key_files).map_err(|advice| Diagnostic::in_field(field, advice))?
        {
            *value = text.into();
        }
    }
    let mut document = Document::from(fields);
    document.normalise_rules(NewSecret::RULES)?;
    document.decode::<NewSecret>()?.check(name, google_token_url).map_err(|error| match error {
        Error::Invalid(problems) => problems,
        other => Diagnostic::new(other).into(),
    })
}

//! Reads what people write: settings, policy files, pasted lists and API bodies.
//!
//! Every reader reports where a mistake is and what to write instead.

mod diagnostic;
mod document;
mod list;
mod named_lists;
mod normalize;
mod oauth_providers;
mod policy;
mod rules;
mod settings;
mod strict;
mod typed_url;

pub use diagnostic::{Diagnostic, Diagnostics};
pub use document::Document;
pub use list::blocking::is_named_block_list;
pub use list::{Pasted, is_block_list, read_pasted, read_rules, write_rules};
pub use named_lists::{NamedLists, ReadList, read_block_list, read_list};
pub use oauth_providers::{KnownProvider, known_providers};
pub use policy::{PolicyFormat, ReadPolicy, read_policy, read_policy_document, read_policy_value};
pub use rules::ListKind;
pub use settings::audit::{Audit, Collector, OperatorsWebhook};
pub use settings::listen::{KeyPair, Listen, ListenerTls, Part};
pub use settings::oidc::Oidc;
pub use settings::parent_proxy::ParentSettings;
pub use settings::platform::Platform;
pub use settings::providers::{AppSettings, Cloud, GoogleSettings, ProviderSettings};
pub use settings::secret_sources::{SecretSource, VaultSettings};
pub use settings::{Log, LogFormat, NetworkSettings, SandboxSettings, Settings, Timeouts};
pub use typed_url::TypedUrl;

/// The largest allowed size of a settings file, a policy or a list.
pub const MAX_DOCUMENT_BYTES: usize = 16 << 20;

/// Reads a UTF-8 file of at most [`MAX_DOCUMENT_BYTES`].
pub fn read_text(source: impl std::io::Read) -> Result<String, Diagnostics> {
    let limited = source.take(MAX_DOCUMENT_BYTES as u64 + 1);
    match std::io::read_to_string(limited) {
        Ok(text) if text.len() > MAX_DOCUMENT_BYTES => {
            Err(Diagnostic::new("this is larger than 16 MiB").into())
        }
        Ok(text) => Ok(text),
        Err(error) => Err(Diagnostic::new(format!("cannot be read as UTF-8 text: {error}")).into()),
    }
}

/// Reads a file that holds a key, a password or headers, without the byte order mark that some editors begin it with.
pub fn read_key_file(path: impl AsRef<std::path::Path>) -> std::io::Result<String> {
    std::fs::read_to_string(path).map(|text| text.trim_start_matches('\u{feff}').to_owned())
}

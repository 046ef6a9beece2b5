//! Describes installers' settings: those that a sandbox is given, and those that a caller of `run` has.

use std::path::PathBuf;

/// An index that a sandbox may use.
pub struct SandboxIndex<'a> {
    pub url: &'a url::Url,
    /// The patterns of the only names that it may be asked for. Empty if it may be asked for any.
    pub allow: &'a [String],
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct InstallerSettings {
    pub env: Vec<(&'static str, String)>,
    /// The contents of files, each by the variable that must hold the file's path.
    pub files: Vec<(&'static str, String)>,
}

/// The person who starts `lockkeeper run`. Nothing is read from their project, since a sandbox can write there.
pub trait Caller {
    /// Returns a variable that is set and not empty.
    fn variable(&self, name: &str) -> Option<String>;

    /// Returns a file's text, or an empty text if there is no such file.
    fn read(&self, path: PathBuf) -> String;

    /// Returns what a program prints, if it is installed and succeeds.
    fn output_of(&self, command: &[&str]) -> Option<String>;
}

/// An index from the caller's own settings.
#[derive(Default, PartialEq, Eq)]
pub struct ConfiguredIndex {
    /// It may hold a user name and a password.
    pub url: String,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub login: Option<IndexLogin>,
}

#[derive(PartialEq, Eq)]
pub struct IndexLogin {
    /// `None` if `secret` is a bearer token.
    pub username: Option<String>,
    pub secret: String,
}

//! Describes the jail that the caller asks for, and sends that description to the helper.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

/// The path of the command's home folder.
pub const HOME: &str = "/run/home";

/// The command to run, and what it may see. Paths are absolute. They are held as `OsString`, which can be serialised
/// whatever its bytes are.
#[derive(Serialize, Deserialize)]
pub struct JailSpec {
    pub command: Vec<OsString>,
    /// All of the command's variables.
    pub env: Vec<(OsString, OsString)>,
    /// The command's working directory, which is writable.
    pub working_dir: OsString,
    /// The caller's home folder. Even if that folder is shown, its entries that begin with a dot are hidden.
    pub callers_home: Option<OsString>,
    /// The machine's folder that is shown at [`HOME`]. With none, the home is in memory and is lost at the end.
    pub kept_home: Option<OsString>,
    /// Files to make in the home if it lacks them, each by its path below the home.
    pub home_files: Vec<(OsString, String)>,
    /// Settings for git in the jail, beside the caller's own that are only data.
    pub git_settings: Vec<(String, String)>,
    /// Whether to show what git needs of the checkout that the working directory is a part of.
    pub shows_checkout: bool,
    /// The caller's variables with which git finds its program and its settings outside.
    pub git_env: Vec<(OsString, OsString)>,
    pub mounts: Vec<Mount>,
    /// The paths that are never shown, even if a folder around them is.
    pub hidden: Vec<OsString>,
    /// The paths that are never writable, even if a folder around them is.
    pub guarded: Vec<OsString>,
    pub files: Vec<File>,
    pub unix_sockets: Option<UnixSockets>,
    pub limits: Limits,
}

/// The most that the command and all that it starts may use together.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Thousandths of a CPU.
    pub millicpus: Option<u32>,
    /// Processes and threads.
    pub pids: Option<u32>,
    pub time: Option<Duration>,
}

/// A file or folder that is shown at its own path.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub is_writable: bool,
}

/// A read-only file that the jail has at each of `paths`, in place of whatever the machine has there.
#[derive(Serialize, Deserialize)]
pub struct File {
    pub paths: Vec<OsString>,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub bytes: Vec<u8>,
}

/// Which Unix sockets the command can connect to. The default is `Own`, or `None` where `Own` cannot be held.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnixSockets {
    /// The sockets that were made inside the jail.
    Own,
    /// Only the socket pairs that the command makes for its own children.
    None,
    /// The jail's own sockets, and any socket in a folder that the command is shown.
    Shown,
}

impl File {
    pub fn at(path: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self { paths: vec![path.into()], bytes: bytes.into() }
    }
}

impl JailSpec {
    pub(crate) fn variable(&self, name: &str) -> Option<&OsString> {
        self.env.iter().rfind(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub(crate) fn send(&self, mut to: &UnixStream) -> io::Result<()> {
        let json = serde_json::to_vec(self)?;
        to.write_all(&json.len().to_ne_bytes()).and_then(|()| to.write_all(&json))
    }

    /// Reads the spec that the caller sends. Returns `None` if the caller has given up.
    pub(crate) fn receive(mut from: &UnixStream) -> Option<Self> {
        let mut length = [0; size_of::<usize>()];
        from.read_exact(&mut length).ok()?;
        let mut json = vec![0; usize::from_ne_bytes(length)];
        from.read_exact(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(<&str>::deserialize(deserializer)?).map_err(D::Error::custom)
}

//! Defines the socket at which a `lockkeeper run` takes its person's answers.
//!
//! The socket is in the data folder, which only its owner can enter, and which the confined command is never shown.
//! A client writes one [`RunRequest`] as a line of JSON, and reads one [`RunReply`] in the same form. The bytes of an
//! attachment follow that line.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use lockkeeper_broker::Choice;
use lockkeeper_policy::HostAccess;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data_dir::DataDir;

pub const SOCKET: &str = "socket";

#[derive(Serialize, Deserialize)]
pub enum RunRequest {
    List,
    Show { id: String },
    Attachment { id: String, handle: String },
    Answer { id: String, decision: Choice, access: Option<HostAccess>, digest: String },
}

/// What the API would reply, or why the request failed. A card that this run does not have is null.
pub type RunReply = Result<Value, String>;

/// The folder of one run. A run has one only from its first question on.
pub struct RunFolder(File);

impl RunFolder {
    pub fn parent(data: &DataDir) -> PathBuf {
        data.path().join("runs")
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Returns the folders of the runs that are taking answers, and deletes those that killed runs have left.
    pub fn all(data: &DataDir) -> Vec<Self> {
        let mut running = Vec::new();
        for path in fs::read_dir(Self::parent(data)).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            match Self::open(&path).and_then(|folder| folder.connect().map(|_| folder)) {
                Ok(folder) => running.push(folder),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    drop(fs::remove_dir_all(path))
                }
                Err(_) => {}
            }
        }
        running
    }

    /// Returns a path to the file `name`. It is short however deep the data folder lies, as a socket's path must be.
    pub fn path_to(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd())
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.path_to(SOCKET))
    }
}

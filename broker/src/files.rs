//! Stores the files that pass between workers and providers. Each file belongs to one session, and is sealed and
//! streamed in chunks.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use lockkeeper_policy::{CallCode, Entitlement, OrgId, SessionId, Size};
use lockkeeper_state::{ReplicaState, Session};
use lockkeeper_store::{FileChunk, FileGrowth, Keyring, SealContext, Store, hex, random_id};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;
use utoipa::ToSchema;

use crate::{
    failure::{CallFailure, Result},
    now,
};

/// The size of a chunk. It is part of the stored format, so changing it would break stored files.
const CHUNK: usize = 1 << 20;
/// An unfinished file that a crash leaves behind is deleted after this long.
const UNFINISHED_KEPT: Duration = Duration::from_secs(600);
pub(crate) const BYTES: &str = "application/octet-stream";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub handle: String,
    pub name: String,
    pub content_type: String,
    pub size: u64,
    pub sha256: String,
}

/// Writes one file. Dropping the writer before `finish` deletes the chunks that it has stored.
pub struct FileWriter {
    files: Arc<Files>,
    session: Arc<Session>,
    info: FileInfo,
    hash: Context,
    buffer: Vec<u8>,
    chunks: u32,
    is_finished: bool,
    _permit: Option<lockkeeper_state::CallPermit>,
}

/// Reads one stored file, a chunk at a time.
pub struct FileReader {
    files: Arc<Files>,
    org: OrgId,
    pub info: FileInfo,
    unread: Range<u64>,
}

/// Stores and reads sessions' files.
pub struct Files {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) tasks: TaskTracker,
}

impl Files {
    /// Starts a worker's upload. The upload counts as one of the session's running calls while it lasts.
    pub fn upload(
        self: &Arc<Self>,
        session: &Arc<Session>,
        name: &str,
        content_type: Option<&str>,
    ) -> Result<FileWriter> {
        let policy = session.effective_policy();
        policy.check_active().and(policy.check_entitled(Entitlement::Connectors))?;
        if name != plain_name(name) {
            return Err(CallFailure::invalid(
                "name: write a file's name of 1 to 255 bytes, with no slash or control character",
            ));
        }
        let mut file = self.new_file(session, name, content_type);
        file._permit = Some(self.replica.capacity.call_permit(session)?);
        Ok(file)
    }

    pub(crate) fn new_file(
        self: &Arc<Self>,
        session: &Arc<Session>,
        name: &str,
        content_type: Option<&str>,
    ) -> FileWriter {
        let name = plain_name(name);
        let content_type = content_type
            .and_then(media_type)
            .unwrap_or_else(|| mime_guess::from_path(&name).first_raw().unwrap_or(BYTES).to_owned());
        let info =
            FileInfo { handle: random_id("file_"), name, content_type, size: 0, sha256: String::new() };
        let files = self.clone();
        let session = session.clone();
        let hash = Context::new(&SHA256);
        FileWriter {
            files,
            session,
            info,
            hash,
            buffer: Vec::new(),
            chunks: 0,
            is_finished: false,
            _permit: None,
        }
    }

    /// Returns a file's description, or `None` if the session has no such file. Another session's file counts as
    /// missing.
    pub async fn file(&self, org: &OrgId, session: &SessionId, handle: &str) -> Result<Option<FileInfo>> {
        let sealed = self.store.of(org).await?.file(session, handle).await?;
        Ok(sealed
            .map(|sealed| {
                self.keyring.open_json(&sealed, org, SealContext::File { handle, session: session.as_str() })
            })
            .transpose()?)
    }

    pub fn read_file(self: &Arc<Self>, org: &OrgId, info: FileInfo) -> FileReader {
        FileReader { files: self.clone(), org: org.clone(), unread: 0..info.size, info }
    }
}

impl FileWriter {
    pub fn limit(&self) -> Size {
        self.session.effective_policy().limits().file
    }

    /// Refuses a file of `size` bytes if that is over the limit. A caller that knows the size can check it before any
    /// bytes arrive.
    pub fn expect(&self, size: u64) -> Result<()> {
        match self.limit() {
            limit if size > limit.0 => Err(CallFailure::new(
                CallCode::SizeLimit,
                format!("the file is larger than {limit}; an administrator can raise limits.file"),
            )),
            _ => Ok(()),
        }
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.info.size += bytes.len() as u64;
        self.expect(self.info.size)?;
        self.hash.update(bytes);
        for piece in bytes.chunks(CHUNK) {
            self.buffer.extend_from_slice(piece);
            // A full chunk is stored only once more bytes arrive, so that the last chunk is empty only in an empty
            // file.
            if self.buffer.len() > CHUNK {
                let rest = self.buffer.split_off(CHUNK);
                self.store_buffer(false).await?;
                self.buffer = rest;
            }
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<FileInfo> {
        self.info.sha256 = hex(self.hash.clone().finish().as_ref());
        self.store_buffer(true).await?;
        self.is_finished = true;
        Ok(self.info.clone())
    }

    async fn store_buffer(&mut self, is_last: bool) -> Result<()> {
        let keyring = &self.files.keyring;
        let session = &self.session;
        let handle = self.info.handle.as_str();
        let org = &session.org.id;
        let quota = session.effective_policy().quotas().stored_data();
        session.effective_policy().check_not_ended()?;
        let describe =
            || keyring.seal_json(&self.info, org, SealContext::File { handle, session: session.id.as_str() });
        let chunk = FileChunk {
            handle,
            session: &session.id,
            number: self.chunks,
            sealed: keyring.seal_bytes(
                &self.buffer,
                org,
                SealContext::FileChunk { handle, number: &self.chunks.to_string() },
            )?,
            description: is_last.then(describe).transpose()?,
            expires_at: now()
                + if is_last { session.org.call_times().retention.duration() } else { UNFINISHED_KEPT },
        };
        self.chunks += 1;
        let share = session.effective_policy().limits().session_files;
        match self.files.store.add_chunk(org, &chunk, quota, share).await? {
            FileGrowth::Stored => Ok(()),
            FileGrowth::OverQuota => Err(over_quota(quota)),
            FileGrowth::OverSessionsShare => Err(CallFailure::new(
                CallCode::QuotaReached,
                format!(
                    "the session's files would pass {share}; delete some, or have limits.session_files raised"
                ),
            )),
            FileGrowth::Gone => Err(gone()),
        }
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        if !self.is_finished && self.chunks > 0 {
            let store = self.files.store.clone();
            let org = self.session.org.id.clone();
            let handle = self.info.handle.clone();
            self.files.tasks.spawn(async move { store.delete_file(&org, &handle).await.ok() });
        }
    }
}

impl FileReader {
    pub(crate) fn part(self, unread: Range<u64>) -> Self {
        Self { unread, ..self }
    }

    pub fn into_stream(self) -> impl futures_util::Stream<Item = Result<Bytes>> {
        futures_util::stream::try_unfold(self, async |mut file| {
            Ok(file.next().await?.map(|piece| (piece, file)))
        })
    }

    /// Returns the next bytes of the file. Each chunk is sealed to the file's handle and to its own position, so these
    /// are the bytes that were hashed.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let handle = self.info.handle.as_str();
        let number = (self.unread.start / CHUNK as u64) as u32;
        let sealed =
            self.files.store.of(&self.org).await?.file_chunk(handle, number).await?.ok_or_else(gone)?;
        let mut chunk = Bytes::from(self.files.keyring.open_bytes(
            &sealed,
            &self.org,
            SealContext::FileChunk { handle, number: &number.to_string() },
        )?);
        let mut piece = chunk.split_off(((self.unread.start % CHUNK as u64) as usize).min(chunk.len()));
        piece.truncate(usize::try_from(self.unread.end - self.unread.start).unwrap_or(usize::MAX));
        self.unread.start += piece.len() as u64;
        if piece.is_empty() { Err(gone()) } else { Ok(Some(piece)) }
    }
}

pub(crate) fn over_quota(quota: Size) -> CallFailure {
    CallFailure::new(
        CallCode::QuotaReached,
        format!(
            "the organisation's quota of {quota} of stored data is in use; delete a file, or ask the operator"
        ),
    )
}

pub(crate) fn gone() -> CallFailure {
    CallFailure::new(CallCode::FileGone, "a file has expired or been deleted; upload it again")
}

/// Returns `name` in a form that is safe as a file name in a mail header and in a folder.
pub(crate) fn plain_name(name: &str) -> String {
    let name = name.replace(|c: char| c.is_control() || matches!(c, '/' | '\\'), "_");
    let name = name.trim();
    let name = name.get(..name.floor_char_boundary(255)).unwrap_or_default().trim_end();
    if name.bytes().all(|byte| byte == b'.') { "file".to_owned() } else { name.to_owned() }
}

/// Returns `type/subtype` without parameters. Returns `None` if the type is malformed, says nothing about the bytes, or
/// would make a provider unpack or convert them.
pub(crate) fn media_type(given: &str) -> Option<String> {
    let given = given.split(';').next()?.trim().to_ascii_lowercase();
    let is_token = |part: &str| {
        (1..=100).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-+._".contains(&byte))
    };
    let is_unhelpful =
        [BYTES, "application/x-www-form-urlencoded", "multipart/", "application/vnd.google-apps."]
            .iter()
            .any(|start| given.starts_with(start));
    (given.split_once('/').is_some_and(|(kind, subtype)| is_token(kind) && is_token(subtype))
        && !is_unhelpful)
        .then_some(given)
}

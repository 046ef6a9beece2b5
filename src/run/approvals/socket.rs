//! Serves `lockkeeper approval` at a run's socket.

use std::{fs, io, path::Path, sync::Arc, time::Duration};

use lockkeeper_broker::{Approvals, Approver, CallError, FileReader};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    time::sleep,
};

use crate::run_socket::{RunFolder, RunReply, RunRequest, SOCKET};

const LONGEST_REQUEST: u64 = 4096;
const MOST_LISTED: u32 = 1000;

/// The socket gets its name only once it listens, since one that refuses a connection is taken for a killed run's.
pub fn bind(folder: &Path) -> io::Result<UnixListener> {
    let folder = RunFolder::open(folder)?;
    let listener = UnixListener::bind(folder.path_to("new"))?;
    fs::rename(folder.path_to("new"), folder.path_to(SOCKET)).map(|()| listener)
}

pub async fn serve(listener: UnixListener, approvals: Arc<Approvals>, approver: Approver) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(stream, approvals.clone(), approver.clone()))),
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse(
    mut stream: UnixStream,
    approvals: Arc<Approvals>,
    approver: Approver,
) -> anyhow::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_line(&mut line).await?;
    let (reply, mut file): (RunReply, _) =
        match answer(serde_json::from_str(&line)?, &approvals, &approver).await {
            Ok((value, file)) => (Ok(value), file),
            Err(CallError::NotFound) => (Ok(Value::Null), None),
            Err(error) => (Err(error.to_string()), None),
        };
    stream.write_all(format!("{}\n", json!(reply)).as_bytes()).await?;
    while let Some(reader) = &mut file
        && let Some(piece) = reader.next().await?
    {
        stream.write_all(&piece).await?;
    }
    Ok(())
}

async fn answer(
    request: RunRequest,
    approvals: &Arc<Approvals>,
    approver: &Approver,
) -> Result<(Value, Option<FileReader>), CallError> {
    let value = match request {
        RunRequest::List => {
            let waiting = approvals.approvals(approver, 0, MOST_LISTED).await?;
            waiting.iter().map(|numbered| json!(numbered.1)).collect()
        }
        RunRequest::Show { id } => json!(approvals.approval(approver, &id).await?),
        RunRequest::Answer { id, decision, access, digest } => {
            json!(approvals.answer(approver, &id, decision, access, &digest).await?)
        }
        RunRequest::Attachment { id, handle } => {
            let file = approvals.approval_attachment(approver, &id, &handle).await?;
            return Ok((json!(file.as_ref().map(|file| file.info.size)), file));
        }
    };
    Ok((value, None))
}

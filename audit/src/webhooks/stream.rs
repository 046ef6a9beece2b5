//! Streams audit records to endpoints. The trail itself is the queue, and only the page that is being sent is copied.

use lockkeeper_policy::OrgId;
use lockkeeper_store::{Result, StoredBatch};
use serde_json::value::RawValue;

use super::{
    WebhookDispatcher, otlp,
    queue::{body, put},
    send::{Endpoint, Sink},
};
use crate::stored_record::{begin_line, lines, read_on};

pub(super) const RECORDS: &str = "audit.records";
const BYTES_PER_PAGE: usize = 512 << 10;

impl WebhookDispatcher {
    /// Queues the stream's next page, unless a page is already waiting. Returns true if more records follow the page.
    pub(super) async fn queue_records(&self, org: &OrgId, id: &str, endpoint: &Endpoint) -> Result<bool> {
        let Some(queued) = self.store.idle_stream(org, id, RECORDS).await? else { return Ok(false) };
        let last = self.store.chain(org).await?.last;
        let (batches, reached) = read_on(&self.store, org, queued, last, BYTES_PER_PAGE).await?;
        let page = match endpoint.way {
            Sink::Stdout => {
                records(org, &batches).flat_map(|record| [record.get(), "\n"].concat().into_bytes()).collect()
            }
            Sink::Collector(..) => otlp::encode(records(org, &batches))?,
            Sink::Web(_) => body(org, RECORDS, &Vec::from_iter(records(org, &batches)))?,
        };
        let mut change = self.store.change_trail(org).await?;
        if !endpoint.takes_records {
            change.close_stream(id).await?;
        } else if change.move_stream(id, queued, reached).await? && !batches.is_empty() {
            put(&mut change, &self.keyring, org, id, RECORDS, &page).await?;
        }
        change.commit().await.map(|()| reached < last)
    }
}

/// Iterates over the batches' records as JSON, each with its `id` and `org` added.
fn records(org: &OrgId, batches: &[StoredBatch]) -> impl Iterator<Item = Box<RawValue>> {
    batches.iter().flat_map(lines).filter_map(move |(position, line)| {
        let mut record = Vec::with_capacity(line.len() + 64);
        begin_line(&mut record, position, format_args!("\"org\":\"{org}\","), line);
        RawValue::from_string(String::from_utf8(record).ok()? + "}").ok()
    })
}

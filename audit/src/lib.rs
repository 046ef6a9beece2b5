//! Writes, signs and searches the audit trail, raises alerts from it, and delivers signed webhooks.
//!
//! Traffic writes to its organisation's [`OrgBuffer`], in memory. One writer commits every buffer's
//! batches together, and a buffer that the writer cannot empty stops only its own organisation's
//! traffic. Everything else reads committed records from the store: the [`TrailSigner`] signs, the
//! [`AlertEngine`] raises alerts, and the [`WebhookDispatcher`] delivers.

mod alerts;
mod buffer;
mod clock;
mod dedup;
mod export;
mod query;
mod signing;
mod stored_record;
mod webhooks;
mod writer;

pub use alerts::AlertBatch;
pub use alerts::AlertEngine;
pub use alerts::Remaining;
pub use buffer::{OrgBuffer, RecordPermit};
pub use clock::{SteadyClock, now};
pub use dedup::Deduplicator;
pub use export::{Export, Format};
pub use query::bom::Bom;
pub use query::packages::{FetchedPackage, FetchedPackages};
pub use query::refused::RefusedTargets;
pub use query::samples::{Sample, SampledRequest};
pub use query::search::{Order, RecordSearch, SearchResults};
pub use query::totals::{Total, TotalsFound, UNCOUNTED_HOSTS};
pub use signing::chain::{Cause, Signature, Stage};
pub use signing::signer::TrailSigner;
pub use signing::verify::{Broken, Expected, Fault, Intact, Verifier};
pub use stored_record::Position;
pub use webhooks::{OtlpExporter, QueueError, SigningSecret, WebhookDispatcher, queue_callback};
pub use writer::Trail;

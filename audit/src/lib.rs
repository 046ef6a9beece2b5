//! Writing and searching the audit trail.
//!
//! Traffic writes to its organisation's [`Lane`], in memory. One writer commits every lane's
//! batches together, and a lane that the writer cannot empty stops its own organisation's traffic.

mod fold;
mod lane;
mod search;
mod writer;

pub use lane::{Lane, Slot};
pub use search::{Found, Order, Position, Search};
pub use writer::Trail;

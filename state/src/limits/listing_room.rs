//! Sets memory aside for a package index's listing, which must be held whole.
//!
//! A listing counts against its session's budget while half of that is free. Otherwise it waits until it is the
//! session's only such listing, and counts against the organisation's budget. So one large listing neither fails an
//! install nor crowds out the session's other requests.

use std::sync::Arc;

use lockkeeper_policy::{BufferUse, Denial, Reservation};
use tokio::sync::OwnedMutexGuard;

use crate::Session;

pub struct ListingRoom {
    session: Arc<Session>,
    reservation: Reservation,
    /// Held while `reservation` is of the organisation's budget.
    turn: Option<OwnedMutexGuard<()>>,
}

impl ListingRoom {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { session: session.clone(), reservation: session.buffers.count(0), turn: None }
    }

    pub async fn grow_to(&mut self, bytes: u64) -> Result<(), Denial> {
        if bytes <= self.reservation.bytes() {
            Ok(())
        } else if self.turn.is_some() {
            self.reservation.resize(bytes, BufferUse::Request)
        } else if self.reservation.resize(bytes, BufferUse::Listing).is_ok() {
            Ok(())
        } else {
            let turn = self.session.large_listing().clone().lock_owned().await;
            self.reservation = self.session.org.buffers.reserve(bytes, BufferUse::Request)?;
            self.turn = Some(turn);
            Ok(())
        }
    }
}

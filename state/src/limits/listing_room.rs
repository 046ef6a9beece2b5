//! Sets memory aside for a package index's listing, which must be held whole.
//!
//! A listing counts against its session's budget while half of that is free. Otherwise it waits until it is the
//! session's only such listing, and counts against the organisation's budget. Once a quarter of that is in use, it
//! waits until it is the organisation's only such listing. So large listings neither fail an install nor crowd out other
//! requests.

use std::sync::Arc;

use lockkeeper_policy::{BufferUse, Denial, Reservation};
use tokio::sync::OwnedMutexGuard;

use crate::Session;

pub struct ListingRoom {
    session: Arc<Session>,
    reservation: Reservation,
    /// Held while `reservation` is of the organisation's budget.
    turn_in_session: Option<OwnedMutexGuard<()>>,
    turn_in_org: Option<OwnedMutexGuard<()>>,
}

impl ListingRoom {
    pub fn new(session: &Arc<Session>) -> Self {
        Self {
            session: session.clone(),
            reservation: session.buffers.count(0),
            turn_in_session: None,
            turn_in_org: None,
        }
    }

    pub async fn grow_to(&mut self, bytes: u64) -> Result<(), Denial> {
        if bytes <= self.reservation.bytes() {
            return Ok(());
        }
        if self.turn_in_session.is_none() {
            if self.reservation.resize(bytes, BufferUse::Listing).is_ok() {
                return Ok(());
            }
            self.turn_in_session = Some(self.session.large_listing().clone().lock_owned().await);
            self.reservation = self.session.org.buffers.count(self.reservation.bytes());
        }
        if self.turn_in_org.is_none() {
            if self.reservation.resize(bytes, BufferUse::LargeListing).is_ok() {
                return Ok(());
            }
            self.turn_in_org = Some(self.session.org.large_listing.clone().lock_owned().await);
        }
        self.reservation.resize(bytes, BufferUse::Request)
    }
}

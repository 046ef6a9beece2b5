//! Counts the bytes in transit that the proxy buffers, for a session, its organisation and the replica.
//!
//! Before a request begins, it reserves the most that its buffers can grow to. So a request never waits for memory, and
//! one unread reply holds up no other. Memory that only makes a request faster is granted only while plenty is left.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Denial, Size};

/// The level at which a [`BufferBudget`] counts bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BufferOwner {
    Session,
    Org,
    Replica,
}

/// The purpose of a reservation, which decides how full a budget may be when the reservation is granted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BufferUse {
    /// Larger reads, which the request can do without.
    LargeReads,
    /// A wider HTTP/2 window, which matters more than large reads, since a narrow window costs round trips.
    WideWindow,
    /// A package index's listing, which has another place to go if there is no room.
    Listing,
    /// A listing that is too large for its session's budget, and can wait for its turn.
    LargeListing,
    Request,
    /// The reply to a refused request. It may fill the whole budget, so that room is left to explain a refusal.
    Refusal,
}

/// The limit and the count of buffered bytes for one session, one organisation or the replica.
#[derive(Debug)]
pub struct BufferBudget {
    owner: BufferOwner,
    limit: AtomicU64,
    held: AtomicU64,
    parent: Option<Arc<Self>>,
}

/// Bytes that count against a budget and all its parents, until the reservation is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Arc<BufferBudget>,
    bytes: u64,
}

impl BufferOwner {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Session => "this session has as many bytes on their way as limits.buffered allows",
            Self::Org => "the organisation has as many bytes on their way as its quota buffered allows",
            Self::Replica => "the proxy has no more room for this organisation's bytes on their way",
        }
    }
}

impl BufferUse {
    fn part_of(self, limit: u64) -> u64 {
        match self {
            Self::LargeReads => limit / 8,
            Self::WideWindow | Self::LargeListing => limit / 4,
            Self::Listing => limit / 2,
            Self::Request => limit - limit / 32,
            Self::Refusal => limit,
        }
    }
}

impl BufferBudget {
    pub fn of_replica(limit: Size) -> Arc<Self> {
        Arc::new(Self { owner: BufferOwner::Replica, limit: limit.0.into(), held: 0.into(), parent: None })
    }

    /// Returns a child budget, whose bytes count against this budget too. The child has no room until its limit is set.
    pub fn part_for(self: &Arc<Self>, owner: BufferOwner) -> Arc<Self> {
        Arc::new(Self { owner, limit: 0.into(), held: 0.into(), parent: Some(self.clone()) })
    }

    /// Changes the limit. Existing reservations stay, even if they exceed the new limit.
    pub fn set_limit(&self, limit: Size) {
        if self.limit.load(Relaxed) != limit.0 {
            self.limit.store(limit.0, Relaxed);
        }
    }

    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    /// Checks that `bytes` more would fit, without reserving them. Threads that ask at the same moment may all succeed.
    pub fn check_room(&self, bytes: u64, wanted_for: BufferUse) -> Result<(), Denial> {
        let mut budget = self;
        while let Some(parent) = &budget.parent {
            let fits_in = |limit: u64| budget.held().saturating_add(bytes) <= wanted_for.part_of(limit);
            if !fits_in(budget.limit.load(Relaxed)) {
                return Err(Denial::BuffersFull(budget.owner));
            }
            // An organisation holds no more than it leaves free, so the next organisation always finds some room.
            if parent.owner == BufferOwner::Replica {
                let others = parent.held().saturating_sub(budget.held());
                if !fits_in(parent.limit.load(Relaxed).saturating_sub(others) / 2) {
                    return Err(Denial::BuffersFull(BufferOwner::Replica));
                }
            }
            budget = parent;
        }
        Ok(())
    }

    pub fn reserve(self: &Arc<Self>, bytes: u64, wanted_for: BufferUse) -> Result<Reservation, Denial> {
        self.check_room(bytes, wanted_for)?;
        Ok(self.count(bytes))
    }

    /// Counts bytes that are already in memory, without checking for room.
    pub fn count(self: &Arc<Self>, bytes: u64) -> Reservation {
        let mut reservation = Reservation { budget: self.clone(), bytes: 0 };
        reservation.set(bytes);
        reservation
    }

    fn and_above(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |budget| budget.parent.as_deref())
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Changes the reservation's size. If there is no room to grow, the size stays as it was.
    pub fn resize(&mut self, bytes: u64, wanted_for: BufferUse) -> Result<(), Denial> {
        if bytes > self.bytes {
            self.budget.check_room(bytes - self.bytes, wanted_for)?;
        }
        self.set(bytes);
        Ok(())
    }

    /// Adds bytes that are already in memory, without checking for room.
    pub fn add(&mut self, bytes: u64) {
        self.set(self.bytes + bytes);
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        self.set(bytes.min(self.bytes));
    }

    fn set(&mut self, bytes: u64) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change != 0 {
            for budget in self.budget.and_above() {
                budget.held.fetch_add(change, Relaxed);
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(of: &Arc<BufferBudget>, owner: BufferOwner, limit: u64) -> Arc<BufferBudget> {
        let part = of.part_for(owner);
        part.set_limit(Size(limit));
        part
    }

    /// Reserves all that is available, and returns the reservations with the denial that ended them.
    fn take_all(budget: &Arc<BufferBudget>, wanted_for: BufferUse) -> (Vec<Reservation>, Denial) {
        let taken = std::iter::from_fn(|| budget.reserve(1, wanted_for).ok()).collect();
        (taken, budget.check_room(1, wanted_for).unwrap_err())
    }

    #[test]
    fn speed_leaves_room_for_requests_and_requests_for_refusals() {
        let replica = BufferBudget::of_replica(Size(10_000));
        let session = part(&part(&replica, BufferOwner::Org, 1000), BufferOwner::Session, 64);

        let taken = [BufferUse::LargeReads, BufferUse::WideWindow, BufferUse::Request, BufferUse::Refusal]
            .map(|wanted_for| take_all(&session, wanted_for));

        assert_eq!(taken.each_ref().map(|(held, _)| held.len()), [8, 8, 46, 2]);
        assert!(taken.iter().all(|(_, denial)| *denial == Denial::BuffersFull(BufferOwner::Session)));
        assert_eq!(replica.held(), 64);
        drop(taken);
        assert_eq!((session.held(), replica.held()), (0, 0));
    }

    #[test]
    fn many_sessions_stop_at_their_organisations_limit_and_leave_room_for_the_next() {
        let replica = BufferBudget::of_replica(Size(1000));
        let fill = |org_limit| {
            let org = part(&replica, BufferOwner::Org, org_limit);
            take_all(&part(&org, BufferOwner::Session, 5000), BufferUse::Refusal)
        };

        let taken = [fill(200), fill(1000), fill(1000)];

        let [org, whole] = [BufferOwner::Org, BufferOwner::Replica].map(Denial::BuffersFull);
        let outcomes = taken.each_ref().map(|(held, denial)| (held.len(), denial));
        assert_eq!(outcomes, [(200, &org), (400, &whole), (200, &whole)]);
    }
}

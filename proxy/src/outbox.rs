//! The pieces of a body that hyper has been given and has not written yet.
//!
//! hyper takes pieces for as long as the peer's window is open, whether or not the peer reads. So a body gives it
//! no more while its outbox is full, and a reply is complete only once its outbox has emptied.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::{Buf, Bytes};
use lockkeeper_policy::{End, Reservation};
use parking_lot::Mutex;

use crate::passage::Passage;

/// A piece keeps alive the buffer that it was read into, however short it is.
const LEAST_PIECE: usize = 4 << 10;

/// It lasts until its body and all of its pieces have been dropped.
pub(crate) struct Outbox {
    state: Mutex<State>,
    _reservation: Option<Reservation>,
}

#[derive(Default)]
struct State {
    unwritten: usize,
    waker: Option<Waker>,
    has_lost_a_piece: bool,
    passage: Option<Passage>,
}

pub(crate) struct Piece {
    bytes: Bytes,
    outbox: Arc<Outbox>,
    size: usize,
}

impl Outbox {
    pub fn new(reservation: Option<Reservation>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), _reservation: reservation })
    }

    /// Ready while fewer than `limit` bytes wait.
    pub fn poll_room(&self, cx: &Context<'_>, limit: usize) -> Poll<()> {
        let mut state = self.state.lock();
        if state.unwritten < limit {
            return Poll::Ready(());
        }
        state.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    pub fn piece(self: &Arc<Self>, bytes: Bytes) -> Piece {
        let size = bytes.len().max(LEAST_PIECE);
        self.state.lock().unwritten += size;
        Piece { bytes, outbox: self.clone(), size }
    }

    /// Leaves the record of a reply that has ended until its last piece has been written, or has been lost.
    pub fn keep(&self, passage: Passage) {
        self.state.lock().passage = Some(passage);
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        if let State { passage: Some(passage), has_lost_a_piece: true, .. } = self.state.get_mut() {
            passage.end(End::ClientClosed);
        }
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let waker = {
            let mut state = self.outbox.state.lock();
            state.unwritten -= self.size;
            state.has_lost_a_piece |= !self.bytes.is_empty();
            state.waker.take()
        };
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

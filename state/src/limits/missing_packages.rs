//! Limits the names that a session asks package indexes for in vain, since a made-up name can spell out data.
//!
//! A name counts from the moment that it is asked for until an index shows that it exists. So neither parallel requests
//! nor hanging up before the answer gets a name out uncounted. Asking for a counted name again is free, which lets an
//! installer recover from an outage or an interruption.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use foldhash::HashSet;
use lockkeeper_policy::{Denial, PackageRequest};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::{ReplicaState, Session};

const MOST: usize = 100;
/// Further names that exist are not remembered, so they count again while they are being asked for.
const MOST_FOUND: usize = 20_000;
pub const TOO_MANY_MISSING: Denial = Denial::TooManyMissingPackages(MOST);
/// How long a replica relies on what it has read of the others' counts.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(1);
const LONGEST_READ: Duration = Duration::from_secs(3);
const UNCHECKED: Denial =
    Denial::Unavailable("it cannot be told just now how many packages this session has asked for in vain");

#[derive(Default)]
pub(crate) struct MissingPackages {
    names: Mutex<Names>,
    on_answer: Notify,
    /// When the store was last read. Held for each statement, so that a session has one running at most, in order.
    read_at: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Names {
    missing: HashSet<String>,
    /// How many other names are being asked for.
    unanswered: usize,
    /// How many changes to `missing` the store lacks.
    unsaved: usize,
    /// The keyed hashes of the names that an index has shown to exist. Asking for those is free.
    found: HashSet<u64>,
    key: RandomState,
}

/// The right to ask for one name. Unless [`NamePermit::found`] is called, the name counts as missing.
pub struct NamePermit {
    replica: Arc<ReplicaState>,
    session: Arc<Session>,
    name: String,
    is_new: bool,
    is_found: bool,
}

impl ReplicaState {
    /// Waits while so many names are unanswered that one more could pass the limit. Returns `None` for a name that is
    /// known to exist.
    pub async fn name_permit(
        self: &Arc<Self>,
        session: &Arc<Session>,
        wanted: &PackageRequest,
    ) -> Result<Option<NamePermit>, Denial> {
        let name = format!("{}:{}", wanted.index.kind, wanted.name);
        let counter = session.missing_packages();
        if counter.names.lock().exists(&name) {
            return Ok(None);
        }
        timeout(LONGEST_READ, self.read_missing(session)).await.unwrap_or(Err(UNCHECKED))?;
        loop {
            let answered = counter.on_answer.notified();
            if let Some(is_new) = counter.names.lock().admit(&name)? {
                return Ok(Some(NamePermit {
                    replica: self.clone(),
                    session: session.clone(),
                    name,
                    is_new,
                    is_found: false,
                }));
            }
            answered.await;
        }
    }

    async fn read_missing(&self, session: &Session) -> Result<(), Denial> {
        let counter = session.missing_packages();
        let mut read_at = counter.read_at.lock().await;
        let is_stale =
            read_at.is_none_or(|at| self.membership.is_shared() && at.elapsed() > READ_AGAIN_AFTER);
        if is_stale && self.only.is_none() {
            let stored = self.store.missing_packages(&session.id).await.map_err(|_| UNCHECKED)?;
            let mut names = counter.names.lock();
            // Another replica may have found a name since.
            if names.unsaved == 0 {
                names.missing.clear();
            }
            names.missing.extend(stored);
            *read_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn save_missing(self: Arc<Self>, session: Arc<Session>, name: String) {
        let counter = session.missing_packages();
        let _in_order = counter.read_at.lock().await;
        let is_missing = counter.names.lock().missing.contains(&name);
        let saved = if is_missing {
            self.store.add_missing_package(&session.id, &name).await
        } else {
            self.store.remove_missing_package(&session.id, &name).await
        };
        match saved {
            Ok(()) => counter.names.lock().unsaved -= 1,
            Err(error) => {
                tracing::warn!(session = session.id.as_str(), %error, "cannot store the count of missing packages")
            }
        }
    }
}

impl Names {
    fn exists(&self, name: &str) -> bool {
        self.found.contains(&self.key.hash_one(name))
    }

    /// Returns whether the name is new, or `None` if the caller must wait.
    fn admit(&mut self, name: &str) -> Result<Option<bool>, Denial> {
        if self.missing.contains(name) {
            Ok(Some(false))
        } else if self.missing.len() >= MOST {
            Err(TOO_MANY_MISSING)
        } else if self.missing.len() + self.unanswered >= MOST {
            Ok(None)
        } else {
            self.unanswered += 1;
            Ok(Some(true))
        }
    }
}

impl NamePermit {
    pub fn found(mut self) {
        self.is_found = true;
    }

    /// Counts the name as missing. Returns true if the session has thereby reached its limit.
    pub fn missing(self) -> bool {
        let session = self.session.clone();
        let is_new = self.is_new;
        drop(self);
        is_new && session.missing_packages().names.lock().missing.len() >= MOST
    }
}

impl Drop for NamePermit {
    fn drop(&mut self) {
        let counter = self.session.missing_packages();
        let mut names = counter.names.lock();
        names.unanswered -= usize::from(self.is_new);
        if self.is_found && names.found.len() < MOST_FOUND {
            let hash = names.key.hash_one(&self.name);
            names.found.insert(hash);
        }
        let has_changed = if self.is_found || names.exists(&self.name) {
            names.missing.remove(&self.name)
        } else {
            names.missing.insert(self.name.clone())
        };
        names.unsaved += usize::from(has_changed);
        drop(names);
        counter.on_answer.notify_waiters();
        if has_changed && self.replica.only.is_none() {
            tokio::spawn(
                self.replica.clone().save_missing(self.session.clone(), std::mem::take(&mut self.name)),
            );
        }
    }
}

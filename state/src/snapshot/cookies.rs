//! Remembers the cookies that the hosts of a session's secrets have set. Any other cookie sent to those hosts may log
//! in to a stranger's account.
//!
//! A sandbox's next request may reach another replica, or this one after a restart. So the digests are stored too,
//! and the store is asked before a cookie is called foreign.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use jiff::Timestamp;
use lockkeeper_policy::Denial;
use lockkeeper_store::{TokenHash, random_id};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{ReplicaState, Session};

/// Names and values are limited separately, so an origin that sets a cookie anew with each reply displaces only that
/// cookie's older values.
const MOST_NAMES: usize = 128;
const MOST_VALUES: usize = 32;
const SAVE_AT_MOST_EVERY: Duration = Duration::from_millis(100);
const RETRY_SAVING_AFTER: Duration = Duration::from_secs(5);
/// Long enough for another replica to store a cookie that it has just passed on.
const TIME_TO_BE_STORED: Duration = Duration::from_millis(400);
const LONGEST_READ: Duration = Duration::from_secs(3);
const UNCHECKED: Denial =
    Denial::Unavailable("it cannot be told just now whether the origin has set this cookie");

type ValueDigest = [u8; 16];

/// Identifies one cookie of one session, without revealing its value.
#[derive(Clone, Copy)]
pub struct CookieDigest {
    name: u64,
    value: ValueDigest,
}

#[derive(Default)]
pub(crate) struct Cookies {
    /// Names the row of these digests. A session that is read into memory again must not replace its earlier row.
    row: OnceLock<String>,
    /// The digests of the values, grouped by cookie name. In both queues the latest entry is last.
    known: Mutex<VecDeque<(u64, VecDeque<ValueDigest>)>>,
    is_save_due: AtomicBool,
}

impl CookieDigest {
    /// `scope` is the host or domain that the cookie is for.
    pub fn new(session: &Session, scope: &str, name: &[u8], value: &[u8]) -> Self {
        let of_name = TokenHash::of(&[session.id.as_str().as_bytes(), scope.as_bytes(), name].join(&0));
        let of_value = TokenHash::of(&[of_name.as_bytes(), value].concat());
        Self {
            name: u64::from_le_bytes(of_name.as_bytes().first_chunk().copied().unwrap_or_default()),
            value: of_value.as_bytes().first_chunk().copied().unwrap_or_default(),
        }
    }
}

impl Cookies {
    pub fn clear(&self) {
        *self.known.lock() = VecDeque::new();
    }

    fn row(&self) -> &str {
        self.row.get_or_init(|| random_id(&format!("{:011x}", Timestamp::now().as_millisecond())))
    }

    fn has(&self, cookie: &CookieDigest) -> bool {
        self.known.lock().iter().any(|(name, values)| *name == cookie.name && values.contains(&cookie.value))
    }

    /// Remembers `cookie`, and returns true if it was not known before.
    fn add(&self, cookie: CookieDigest) -> bool {
        let mut known = self.known.lock();
        let at = known.iter().position(|(name, _)| *name == cookie.name);
        let (_, mut values) = at.and_then(|at| known.remove(at)).unwrap_or_default();
        let is_new = !values.contains(&cookie.value);
        if is_new {
            values.push_back(cookie.value);
            values.drain(..values.len().saturating_sub(MOST_VALUES));
        }
        if known.len() == MOST_NAMES {
            known.pop_front();
        }
        known.push_back((cookie.name, values));
        is_new
    }

    fn as_stored(&self) -> Vec<u8> {
        self.known.lock().iter().flat_map(|(_, values)| values).flatten().copied().collect()
    }
}

impl ReplicaState {
    /// Records that an origin has set `cookie`. The digest is stored a moment later, and no request waits for that.
    pub fn note_cookie(self: &Arc<Self>, session: &Arc<Session>, cookie: CookieDigest) {
        let is_stored = self.only.is_none();
        if session.cookies.add(cookie) && is_stored && !session.cookies.is_save_due.swap(true, SeqCst) {
            tokio::spawn(self.clone().save_cookies(session.clone()));
        }
    }

    /// Returns the index of the first cookie that no origin has set. Each entry of `cookies` holds one cookie's
    /// digests, for every scope that could have set it.
    pub async fn find_foreign_cookie(
        &self,
        session: &Session,
        cookies: &[Vec<CookieDigest>],
    ) -> Result<Option<usize>, Denial> {
        let unknown =
            || cookies.iter().position(|scopes| !scopes.iter().any(|cookie| session.cookies.has(cookie)));
        if unknown().is_none() || self.only.is_some() {
            return Ok(unknown());
        }
        self.learn_stored(session, cookies).await?;
        if unknown().is_some() && self.membership.is_shared() {
            sleep(TIME_TO_BE_STORED).await;
            self.learn_stored(session, cookies).await?;
        }
        Ok(unknown())
    }

    async fn learn_stored(&self, session: &Session, cookies: &[Vec<CookieDigest>]) -> Result<(), Denial> {
        let read = async {
            let _guard = session.org.reading_cookies.lock().await;
            self.store.cookies(&session.id, session.cookies.row()).await
        };
        let Ok(Ok(rows)) = timeout(LONGEST_READ, read).await else { return Err(UNCHECKED) };
        let stored: foldhash::HashSet<&ValueDigest> = rows.iter().flat_map(|row| row.as_chunks().0).collect();
        for cookie in cookies.iter().flatten().filter(|cookie| stored.contains(&cookie.value)) {
            session.cookies.add(*cookie);
        }
        Ok(())
    }

    async fn save_cookies(self: Arc<Self>, session: Arc<Session>) {
        let mut pause = SAVE_AT_MOST_EVERY;
        while session.effective_policy().check_not_ended().is_ok() {
            sleep(pause).await;
            let _guard = session.org.saving_cookies.lock().await;
            session.cookies.is_save_due.store(false, SeqCst);
            let saved = self
                .store
                .put_cookies(&session.id, session.cookies.row(), &session.cookies.as_stored())
                .await;
            // The heartbeat logs a database outage. If another save is already due, that save does the retry.
            if saved.is_ok() || session.cookies.is_save_due.swap(true, SeqCst) {
                return;
            }
            pause = RETRY_SAVING_AFTER;
        }
    }
}

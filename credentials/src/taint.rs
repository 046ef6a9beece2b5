//! Marks a session private before anything private is read for it, since even an error can hold private data.

use std::{sync::Arc, time::Duration};

use lockkeeper_audit::{Trail, now};
use lockkeeper_policy::{Denial, Kind, Record};
use lockkeeper_state::{ReplicaState, Session};
use lockkeeper_store::{ChangeKind, Store, StoreError};
use tokio::time::{sleep, timeout};

use crate::BoxFuture;

const GUARDED_WAIT: Duration = Duration::from_secs(15);
/// How long a read waits for the mark if the policy does not depend on it. An unavailable database then does not stop
/// the read, and the mark is retried at this interval until it is stored.
const UNGUARDED_WAIT: Duration = Duration::from_secs(1);

/// The name of the connector or the secret that private data is about to be read with.
#[derive(Clone)]
pub enum PrivateSource {
    Connector(String),
    Secret(String),
}

/// Marks sessions as holding private data.
pub struct Taint {
    pub store: Arc<Store>,
    pub replica: Arc<ReplicaState>,
    pub trail: Arc<Trail>,
}

impl Taint {
    /// Marks the session private. If the policy sets `after_private_read`, success means that the setting is in force
    /// for the session on every replica.
    pub fn mark_private<'a>(
        self: &'a Arc<Self>,
        session: &'a Arc<Session>,
        source: PrivateSource,
    ) -> BoxFuture<'a, Result<(), Denial>> {
        Box::pin(async move {
            if self.replica.standalone_session().is_some() {
                return self.mark_in_memory(session, &source).await;
            } else if session.org.is_guarded() {
                let late = Denial::Unavailable("the session could not be marked private in time");
                return timeout(GUARDED_WAIT, self.mark_everywhere(session, &source))
                    .await
                    .unwrap_or(Err(late));
            } else if !session.is_private() {
                if let Ok(marking) = session.marking.clone().try_lock_owned() {
                    let taint = self.clone();
                    let session = session.clone();
                    tokio::spawn(async move {
                        while taint.mark(&session, &source).await.is_err()
                            && session.effective_policy().check_not_ended().is_ok()
                        {
                            sleep(UNGUARDED_WAIT).await;
                        }
                        drop(marking);
                    });
                }
                timeout(UNGUARDED_WAIT, session.marking.lock()).await.ok();
            }
            Ok(())
        })
    }

    async fn mark_in_memory(&self, session: &Session, source: &PrivateSource) -> Result<(), Denial> {
        let _marking = session.marking.lock().await;
        if !session.is_private() {
            let permit = self.trail.buffer(&session.org.id).reserve()?;
            self.replica.change_standalone(|spec| spec.private = true);
            permit.write(&source.record().of_session(&session.id, &session.spec()));
        }
        Ok(())
    }

    async fn mark_everywhere(&self, session: &Session, source: &PrivateSource) -> Result<(), Denial> {
        let mut is_everywhere = session.marking.lock().await;
        if !*is_everywhere {
            let marked = Box::pin(self.mark(session, source)).await.map_err(|error| {
                tracing::warn!(%error, "cannot mark a session private");
                Denial::Unavailable("Lockkeeper cannot use its database")
            })?;
            marked.ok_or(Denial::SessionInactive("the session has been deleted"))?;
            // Even if the session was marked already: the replica that marked it may still be waiting for the others, or
            // may have stopped.
            Box::pin(self.replica.wait_for_replicas(&session.org.id)).await;
            *is_everywhere = true;
        }
        Ok(())
    }

    /// Stores the mark. Returns `None` if the session is gone.
    async fn mark(&self, session: &Session, source: &PrivateSource) -> Result<Option<()>, StoreError> {
        let begun = self.store.change_session(&session.org.id, session.id.as_str()).await?;
        let Some((mut change, mut row)) = begun else { return Ok(None) };
        if row.spec.private {
            drop(change);
        } else {
            row.spec.private = true;
            change.update_session(&row).await?;
            let record = source.record().of_session(&row.id, &row.spec);
            self.trail.publish(change.commit(ChangeKind::Session(row.id.clone()), record).await?);
        }
        self.replica.apply_changes().await?;
        Ok(Some(()))
    }
}

impl PrivateSource {
    fn record(&self) -> Record<'_> {
        let record = Record::new(now(), Kind::SessionMarkedPrivate);
        match self {
            Self::Connector(name) => Record { connector: Some(name), ..record },
            Self::Secret(name) => record.with_detail([("secret", name.clone())]),
        }
    }
}

//! Marks a session private before a connector is asked anything for it, since even an error can hold its data.

use std::{sync::Arc, time::Duration};

use lockkeeper_live::Session;
use lockkeeper_policy::{CallCode, Kind, Record};
use lockkeeper_store::Subject;
use tokio::time::timeout;

use crate::{
    Broker,
    fault::{Fault, Result},
    now,
};

/// Where the mark changes nothing yet, a database that is away does not stop a read.
const UNGUARDED_WAIT: Duration = Duration::from_secs(1);

impl Broker {
    /// When this succeeds, the policy's `after_private_read` is in force for the session on every replica.
    pub(crate) async fn mark_private(
        self: &Arc<Self>,
        session: &Arc<Session>,
        connector: &str,
    ) -> Result<()> {
        let is_guarded = session.org.is_guarded();
        if session.is_private()
            && (!is_guarded || session.marking.try_lock().is_ok_and(|is_everywhere| *is_everywhere))
        {
            return Ok(());
        }
        let marking = Box::pin(self.mark(session, connector, is_guarded));
        if is_guarded {
            return marking.await;
        }
        timeout(UNGUARDED_WAIT, marking).await.ok();
        Ok(())
    }

    async fn mark(&self, session: &Session, connector: &str, waits: bool) -> Result<()> {
        let mut is_everywhere = session.marking.lock().await;
        if *is_everywhere || !waits && session.is_private() {
            return Ok(());
        }
        let mut change = self.store.change(&session.org.id).await?;
        let row = change.session(session.id.as_str()).await?;
        let mut row =
            row.ok_or_else(|| Fault::new(CallCode::SessionInactive, "the session has been deleted"))?;
        // If it is marked already, whoever did that may still be waiting, or may have stopped.
        let number = change.last_number() + i64::from(!row.spec.private);
        if row.spec.private {
            drop(change);
        } else {
            row.spec.private = true;
            change.update_session(&row).await?;
            let record =
                Record { connector: Some(connector), ..Record::new(now(), Kind::SessionMarkedPrivate) };
            self.trail.publish(
                change
                    .commit(Subject::Session(row.id.clone()), record.of_session(&row.id, &row.spec))
                    .await?,
            );
        }
        self.live.apply_changes().await?;
        if waits {
            self.live.wait_for_replicas(number).await;
            *is_everywhere = true;
        }
        Ok(())
    }
}

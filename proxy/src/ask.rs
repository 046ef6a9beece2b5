//! Holds a client while its person is asked about a host that no rule names. The name is not looked up meanwhile.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use lockkeeper_policy::{Denial, Need, Refused, Target, Traffic};
use tokio::time::sleep;

use crate::{connection::ClientConnection, flow::RequestSummary};

/// How often the proxy checks whether a held client has hung up.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const AGENT_AT_UNLISTED_HOST: Denial = Denial::ApprovalRequired(
    "this host is not on the allowlist, and an agent has no person to ask; an administrator can add it",
);

impl ClientConnection {
    /// Returns once the policy has no question about `target`, though it may still refuse it. An error has already
    /// been recorded.
    pub async fn settle_host(
        &self,
        target: &Target,
        traffic: Traffic<'_>,
        summary: impl FnOnce() -> RequestSummary,
        has_hung_up: impl Fn() -> bool,
    ) -> Result<(), Denial> {
        if !self.session().effective_policy().asks_about_hosts() {
            return Ok(());
        }
        let Some(unlisted) = self.unanswered(target, traffic) else { return Ok(()) };
        let answered = Box::pin(async {
            tokio::select! {
                biased;
                denial = self.watch() => Err(denial),
                answered = self.ask_about(target, traffic, has_hung_up) => answered,
            }
        });
        answered.await.map_err(|denial| self.refuse(&summary(), Refused { denial, ..unlisted }))
    }

    /// Completes when a held client has gone, or the proxy is shutting down. Until then the connection is not idle.
    pub async fn until_unwanted(&self, has_hung_up: impl Fn() -> bool) {
        loop {
            sleep(LOOK_EVERY).await;
            if has_hung_up() || self.proxy.draining.load(SeqCst) {
                return;
            }
            self.activity.touch();
        }
    }

    fn unanswered(&self, target: &Target, traffic: Traffic<'_>) -> Option<Refused> {
        let refused = self.session().effective_policy().decide(target, traffic).err();
        refused.filter(|refused| refused.need == Some(Need::HostAnswer))
    }

    async fn ask_about(
        &self,
        target: &Target,
        traffic: Traffic<'_>,
        has_hung_up: impl Fn() -> bool,
    ) -> Result<(), Denial> {
        let session = self.session();
        session.org.dialer.check_unresolved(target)?;
        session.spec().person().ok_or(AGENT_AT_UNLISTED_HOST)?;
        session.effective_policy().check_rate()?;
        let question = self.proxy.asker.ask_about_host(session, target).await?;
        let answered = async {
            loop {
                let changed = session.changed();
                if self.unanswered(target, traffic).is_none() {
                    return;
                }
                changed.await;
            }
        };
        let wait = session.effective_policy().wait();
        tokio::select! {
            biased;
            () = answered => return Ok(()),
            () = sleep(wait.duration()) => {}
            () = self.until_unwanted(has_hung_up) => {}
        }
        Err(Denial::ApprovalPending(Box::new(question.link)))
    }
}

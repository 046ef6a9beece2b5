//! Revokes a GitHub App's tokens once no session needs them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use lockkeeper_audit::now;
use lockkeeper_policy::{GitHubAppSpec, Grant, Kind, Record, SecretKind, SecretSpec};
use lockkeeper_state::Org;
use lockkeeper_store::{ChangeKind, SecretRow, StoreError};

use super::{CacheDeps, SecretCache};
use crate::{
    BoxFuture, SourceFailure,
    history::{History, Issued},
    source::github,
};

const RETRY_AFTER: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];

impl SecretCache {
    /// Starts to revoke the tokens of each secret that no active session has been granted. The leader calls this.
    pub fn revoke_unneeded(self: &Arc<Self>) {
        let replica = &self.deps.replica;
        let mut unneeded = HashMap::new();
        for org in replica.org_ids().iter().filter_map(|id| replica.org(id)) {
            for secret in org.secrets_with_tokens() {
                if secret.binding.spec.kind() == SecretKind::GithubApp
                    && !live_tokens(&self.stored_history(&secret)).is_empty()
                {
                    unneeded.insert((org.id.clone(), secret.name.clone()), (org.clone(), secret));
                }
            }
        }
        if unneeded.is_empty() {
            return;
        }
        for session in replica.active_sessions_in_memory() {
            for name in session.spec().granted_secrets() {
                unneeded.remove(&(session.org.id.clone(), name.to_owned()));
            }
        }
        for (org, secret) in unneeded.into_values() {
            // Each has a task of its own, so that one slow server delays no other revocation.
            tokio::spawn(self.clone().give_up(org, secret));
        }
    }

    /// Revokes the tokens of a secret that has been replaced or deleted.
    pub fn revoke_replaced<'a>(&'a self, org: &'a Org, secret: &'a SecretRow) -> BoxFuture<'a, ()> {
        Box::pin(async {
            self.revoke_tokens(org, secret, live_tokens(&self.stored_history(secret)), "secret changed")
                .await;
        })
    }

    /// Revokes the tokens that a standalone replica has minted.
    pub fn revoke_all(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let slots = Vec::from_iter(self.slots.pin().values().cloned());
            for slot in slots {
                let _turn = slot.turn.lock().await;
                if let Some((org, secret)) = slot.org.upgrade().zip(slot.secret.upgrade()) {
                    self.revoke_tokens(&org, &secret, live_tokens(&slot.history()), "session ended").await;
                }
            }
        })
    }

    async fn give_up(self: Arc<Self>, org: Arc<Org>, secret: Arc<SecretRow>) {
        let history = self.stored_history(&secret);
        match self.stop_using(&org, &secret, &history).await {
            Ok(true) => self.revoke_tokens(&org, &secret, live_tokens(&history), "no session needs it").await,
            Ok(false) => {}
            Err(error) => {
                tracing::warn!(org = %org.id, secret = secret.name, %error, "cannot give up a token")
            }
        }
    }

    /// Tells every replica not to send the tokens any more. Returns false if a session needs them after all.
    async fn stop_using(&self, org: &Org, secret: &SecretRow, history: &History) -> Result<bool, StoreError> {
        let CacheDeps { store, keyring, replica, trail, .. } = &self.deps;
        let Some(value) = &secret.value else { return Ok(false) };
        let revoked = value.seal_minted(&History { is_revoked: true, ..history.clone() }, keyring)?;
        let grant = Grant::Secret(secret.name.clone());
        let needing = store.of(&org.id).await?.active_session_with(&grant).await?;
        if let Some(session) = needing {
            // While that session is in memory and active, the database need not be asked again.
            replica.find_session(session.as_str()).await.ok();
            return Ok(false);
        }
        let mut change = store.change(&org.id).await?;
        if change.active_session_with(&grant).await?.is_some()
            || !change.put_minted_tokens(secret, &revoked).await?
        {
            return Ok(false);
        }
        let names = [secret.name.as_str()];
        let record = Record { secrets: &names, ..Record::new(now(), Kind::TokenRetired) };
        trail.publish(change.commit(ChangeKind::Org, record).await?);
        replica.apply_changes().await.ok();
        Ok(true)
    }

    /// Asks GitHub to revoke each of `tokens`, and records the outcome. Other kinds of token are left to expire.
    pub(super) async fn revoke_tokens(
        &self,
        org: &Org,
        secret: &SecretRow,
        tokens: Vec<&Issued>,
        cause: &str,
    ) {
        let SecretSpec::GithubApp(spec) = &secret.binding.spec else { return };
        let revocations = Vec::from_iter(tokens.iter().map(|token| revoke_patiently(org, spec, token)));
        let failure = join_all(revocations).await.into_iter().find_map(Result::err);
        let failure = failure.map(|failure| failure.to_string());
        if let Some(failure) = &failure {
            tracing::warn!(org = %org.id, secret = secret.name, failure, "cannot revoke a token");
        }
        if !tokens.is_empty()
            && let Ok(permit) = self.deps.trail.buffer(&org.id).reserve()
        {
            let record = Record {
                secrets: &[&secret.name],
                code: failure.as_ref().map(|_| "upstream_failed"),
                reason: failure.as_deref(),
                ..Record::new(now(), Kind::TokenRevoked)
            };
            permit.write(&record.with_detail([("cause", cause.to_owned())]));
        }
    }
}

async fn revoke_patiently(org: &Org, spec: &GitHubAppSpec, token: &Issued) -> Result<(), SourceFailure> {
    for pause in RETRY_AFTER {
        if github::revoke(org, spec, token).await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(pause).await;
    }
    github::revoke(org, spec, token).await
}

fn live_tokens(history: &History) -> Vec<&Issued> {
    let now = Timestamp::now();
    history
        .issued
        .iter()
        .filter(|token| !history.is_revoked && token.expires_at.is_none_or(|end| now < end))
        .collect()
}

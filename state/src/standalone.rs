//! Builds a replica that holds one session and follows no store, for a proxy that only one sandbox can reach.

use std::sync::Arc;

use lockkeeper_policy::{Policy, SessionSpec};
use lockkeeper_store::{AuthorityRow, OrgRow, PolicyRow, SecretRow, SessionRow};

use crate::{
    Org, ReplicaState, Session, StateDeps,
    snapshot::{
        authority::reuse_loaded,
        org::{CompiledPolicy, OrgState},
        session::SessionSnapshot,
    },
};

/// The rows of a standalone replica, none of which is in the store. Their sealed values open with the keyring in
/// [`StateDeps`].
pub struct Standalone {
    pub org: OrgRow,
    pub authority: AuthorityRow,
    pub policy: Policy,
    pub secrets: Vec<SecretRow>,
    pub session: SessionRow,
}

impl ReplicaState {
    pub fn standalone(
        state_deps: StateDeps,
        Standalone { org, authority, policy, secrets, session }: Standalone,
    ) -> Arc<Self> {
        let replica = Self::empty(state_deps);
        replica.membership.hold_for_good();
        replica.capacity.count_neighbours();
        let policy = CompiledPolicy::new(&PolicyRow { version: 0, policy });
        let view = OrgState::new(
            org.settings.clone(),
            policy,
            replica.shared_lists.clone(),
            secrets,
            Vec::new(),
            None,
        );
        let view = OrgState { authorities: reuse_loaded(&[], vec![authority]), ..view };
        let session = Session::new(Arc::new(Org::new(&replica, org, view)), session);
        Arc::new(Self { only: Some(Arc::new(session)), ..replica })
    }

    /// Returns the session of a standalone replica, or `None` if this replica follows a store.
    pub fn standalone_session(&self) -> Option<&Arc<Session>> {
        self.only.as_ref()
    }

    /// Changes the session of a standalone replica, which no change log reaches. Does nothing in any other replica.
    pub fn change_standalone(&self, change: impl Fn(&mut SessionSpec)) {
        let Some(session) = &self.only else { return };
        session.view.rcu(|before| {
            let mut spec = SessionSpec::clone(&before.spec);
            change(&mut spec);
            SessionSnapshot::new(before.state, spec)
        });
        session.wake();
    }
}

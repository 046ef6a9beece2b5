//! Memory that holds one session and follows no store, for a proxy whose sockets only one sandbox can reach.

use std::sync::Arc;

use lockkeeper_policy::Policy;
use lockkeeper_store::{AuthorityRow, OrgRow, PolicyRow, SecretRow, SessionRow};

use crate::{
    Footing, Live, Org, Session,
    authority::keeping,
    org::{CompiledPolicy, OrgView},
};

/// None of it is in the store. What is sealed here opens with the footing's vault.
pub struct Alone {
    pub org: OrgRow,
    pub authority: AuthorityRow,
    pub policy: Policy,
    pub secrets: Vec<SecretRow>,
    pub session: SessionRow,
}

impl Live {
    pub fn alone(footing: Footing, Alone { org, authority, policy, secrets, session }: Alone) -> Arc<Self> {
        let live = Self::empty(footing);
        live.lease.hold_for_good();
        live.count_neighbours();
        let policy = CompiledPolicy::new(&PolicyRow { version: 0, policy });
        let view =
            OrgView::new(org.standing.clone(), policy, live.shared_lists.clone(), secrets, Vec::new(), None);
        let view = OrgView { authorities: keeping(&[], vec![authority]), ..view };
        let session = Session::new(Arc::new(Org::new(&live, org, view)), session, Vec::new());
        Arc::new(Self { only: Some(Arc::new(session)), ..live })
    }
}

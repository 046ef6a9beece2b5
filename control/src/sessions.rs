//! Opens, narrows, rests, resumes and ends sessions.

pub(crate) mod ephemeral;
mod forms;
pub(crate) mod placeholders;
pub(crate) mod sandbox;

use std::sync::Arc;

use lockkeeper_broker::Broker;
use lockkeeper_policy::{
    Author, AuthorityId, Entitlement, Grant, Kind, OrgId, SessionId, SessionSpec, SessionState,
};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{
    Change, ChangeKind, OrgRow, OrgStore, PageWindow, PendingCalls, SessionRow, Store, Token, Usage,
    random_id,
};

pub use self::forms::{CreatedSession, NewSession, SessionChange, SessionView};
use crate::{
    Changes, Error, Page, Paging, Placeholders, Result, SandboxSetup, Service, SessionManager,
    auth::caller::WORKER_TOKEN,
    now,
    operator::{addresses, authorities},
    record, summary,
};

const MOST_RESTRICTIONS: usize = 64;
const ENDED: Error = Error::SessionInactive("ended, and cannot be changed or resumed; open a new one");

/// Returns the row of a new session, its sandbox token and its worker token.
pub(crate) fn new_row(org: OrgId, authority: AuthorityId, spec: SessionSpec) -> (SessionRow, Token, Token) {
    let sandbox_token = Token::generate("lks_");
    let worker_token = Token::generate(WORKER_TOKEN);
    let created_at = now();
    let row = SessionRow {
        id: random_id(SessionId::PREFIX),
        org,
        state: SessionState::Active,
        spec,
        authority,
        sandbox_hash: sandbox_token.hash(),
        worker_hash: worker_token.hash(),
        created_at,
        active_at: created_at,
        ended_at: None,
        usage: Usage::default(),
        is_damaged: false,
    };
    (row, sandbox_token, worker_token)
}

/// Opens, narrows and ends sessions, and binds addresses to them.
pub struct Sessions {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) sandbox: Arc<SandboxSetup>,
    pub(crate) changes: Arc<Changes>,
}

impl Sessions {
    pub async fn create_session(&self, service: &Service, new: NewSession) -> Result<CreatedSession> {
        let spec = new.into_spec()?;
        let (mut change, org) = self.changes.begin_for_new_session(&service.0).await?;
        let mut placeholders = check_grants(&mut change, &org, &spec).await?;
        check_quota(&mut change, &org).await?;

        let authority = authorities::current(&mut change).await?;
        let (row, sandbox_token, worker_token) = new_row(org.id, authority.id, spec);
        change.insert_session(&row).await?;
        let SessionSpec { grants, restrictions, private, .. } = &row.spec;
        let detail = [
            (!grants.is_empty()).then(|| ("grants", summary(grants))),
            restrictions.first().map(|restriction| ("restrict", summary(restriction))),
            private.then(|| ("private", true.to_string())),
        ];
        self.commit_session(
            change,
            &row,
            Kind::SessionCreated,
            &service.0.author,
            detail.into_iter().flatten(),
        )
        .await?;
        if let Some(session) = self.replica.detached_session(row.clone()) {
            placeholders.point_installers(session.effective_policy().package_rules());
        }
        Ok(CreatedSession {
            env: self.sandbox.env(&row, &sandbox_token, placeholders.env),
            files: placeholders.files,
            session: SessionView::new(row, Vec::new(), 0),
            sandbox_token,
            worker_token,
            ca_bundle: format!("{}{}", self.sandbox.roots, authority.pem),
            ca_pem: authority.pem,
        })
    }

    pub async fn session(&self, manager: &SessionManager, id: &str) -> Result<SessionView> {
        self.view_session(&manager.0.org, id).await
    }

    pub async fn sessions(
        &self,
        manager: &SessionManager,
        state: Option<SessionState>,
        paging: &Paging,
    ) -> Result<Page<SessionView>> {
        let mut rows = self.store.of(&manager.0.org).await?;
        let mut views = Vec::new();
        let window = PageWindow { after: paging.cursor.as_deref(), limit: paging.rows_to_read()? };
        if let Some(after) = window.after {
            rows.session(after).await?.ok_or_else(Paging::bad_cursor)?;
        }
        for row in rows.sessions(state, window).await? {
            views.push(self.complete_view(&mut rows, row).await?);
        }
        paging.page(views, |session| session.id.to_string())
    }

    /// Adds a restriction to a session, or marks the session private. Both only narrow access, so a suspended
    /// organisation may do this too.
    pub async fn restrict_session(
        &self,
        service: &Service,
        id: &str,
        wanted: SessionChange,
    ) -> Result<SessionView> {
        let (mut change, mut row) = self.begin_on_session(&service.0.org, id).await?;
        if row.state == SessionState::Ended {
            return Err(ENDED);
        }
        if wanted.private == Some(false) && row.spec.private {
            return Err(Error::in_field(
                "private",
                "a session that holds private data stays private; open a new one",
            ));
        }
        let restriction = wanted.restrict.filter(|restriction| !row.spec.restrictions.contains(restriction));
        let becomes_private = wanted.private == Some(true) && !row.spec.private;
        if restriction.is_some() && row.spec.restrictions.len() >= MOST_RESTRICTIONS {
            return Err(Error::QuotaReached(format!(
                "a session takes at most {MOST_RESTRICTIONS} restrictions"
            )));
        }
        let detail = [
            restriction.as_ref().map(|restriction| ("restrict", summary(restriction))),
            becomes_private.then(|| ("private", true.to_string())),
        ];
        if detail.iter().all(Option::is_none) {
            drop(change);
        } else {
            row.spec.restrictions.extend(restriction);
            row.spec.private |= becomes_private;
            change.update_session(&row).await?;
            self.commit_session(
                change,
                &row,
                Kind::SessionRestricted,
                &service.0.author,
                detail.into_iter().flatten(),
            )
            .await?;
        }
        // The platform is about to give the session private data, so every replica must apply the change first.
        if wanted.private == Some(true) {
            self.replica.wait_for_replicas(&row.org).await;
        }
        self.view_session(&service.0.org, id).await
    }

    pub async fn rest_session(&self, service: &Service, id: &str) -> Result<SessionView> {
        let (change, row) = self.begin_on_session(&service.0.org, id).await?;
        self.move_session(change, row, SessionState::Resting, &service.0.author, None).await?;
        self.view_session(&service.0.org, id).await
    }

    /// Resumes a resting session. If the session is already active, the request counts as activity.
    pub async fn resume_session(&self, service: &Service, id: &str) -> Result<SessionView> {
        let in_memory = self.replica.find_session(id).await.ok().flatten();
        let (mut change, org) = self.changes.begin(&service.0).await?;
        let row = change.session(id).await?.ok_or(Error::NotFound("session"))?;
        if row.state == SessionState::Resting {
            check_quota(&mut change, &org).await?;
        }
        if let Some(session) = in_memory {
            self.replica.busy.note_activity(&session, now());
        }
        self.move_session(change, row, SessionState::Active, &service.0.author, None).await?;
        self.view_session(&service.0.org, id).await
    }

    pub async fn end_session(&self, manager: &SessionManager, id: &str) -> Result<()> {
        let (change, row) = self.begin_on_session(&manager.0.org, id).await?;
        self.move_session(change, row, SessionState::Ended, &manager.0.author, None).await
    }

    pub(crate) async fn begin_on_session(&self, org: &OrgId, id: &str) -> Result<(Change, SessionRow)> {
        self.store.change_session(org, id).await?.ok_or(Error::NotFound("session"))
    }

    /// Moves a session to `state`, and releases its addresses. Does nothing if the session is already in that state.
    pub(crate) async fn move_session(
        &self,
        mut change: Change,
        mut row: SessionRow,
        state: SessionState,
        by: &Author,
        cause: Option<&str>,
    ) -> Result<()> {
        // A damaged row reads as ended here, but a later release may be able to read it. So the end must still be
        // written to the row.
        if row.is_damaged && row.ended_at.is_none() {
            row.state = SessionState::Active;
            if state != SessionState::Ended {
                return Err(ENDED);
            }
        }
        let kind = match (row.state, state) {
            (from, to) if from == to => return Ok(()),
            (SessionState::Ended, _) => return Err(ENDED),
            (_, SessionState::Active) => {
                row.active_at = now();
                Kind::SessionResumed
            }
            (_, SessionState::Resting) => Kind::SessionRested,
            (_, SessionState::Ended) => {
                row.ended_at = Some(now());
                Kind::SessionEnded
            }
        };
        row.state = state;
        let dependants = change.update_session(&row).await?;
        if state == SessionState::Ended && dependants.has_waiting_calls {
            self.broker.reaper.withdraw(&mut change, PendingCalls::InSession(&row.id), by).await?;
        }
        if state == SessionState::Ended && dependants.has_files {
            change.expire_files_of(&row.id, now()).await?;
        }
        if dependants.has_addresses {
            for address in change.addresses_of(&row.id).await? {
                addresses::release(&mut change, &address, by, state.as_str()).await?;
            }
        }
        self.commit_session(change, &row, kind, by, cause.map(|cause| ("cause", cause.to_owned()))).await
    }

    async fn commit_session(
        &self,
        change: Change,
        row: &SessionRow,
        kind: Kind,
        by: &Author,
        detail: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<()> {
        let record = record(kind, by)
            .of_session(&row.id, &row.spec)
            .with_detail(detail.into_iter().map(|(key, value)| (key as &str, value)));
        self.changes.commit(change, ChangeKind::Session(row.id.clone()), record).await
    }

    async fn view_session(&self, org: &OrgId, id: &str) -> Result<SessionView> {
        let mut rows = self.store.of(org).await?;
        let row = rows.session(id).await?.ok_or(Error::NotFound("session"))?;
        self.complete_view(&mut rows, row).await
    }

    /// Builds a session's view, with the usage and activity that this replica has seen but not yet stored.
    async fn complete_view(&self, rows: &mut OrgStore, mut row: SessionRow) -> Result<SessionView> {
        let addresses = rows.addresses_of(&row.id).await?.into_iter().map(|address| address.ip).collect();
        let in_memory = self.replica.session(row.id.as_str());
        if let Some(session) = &in_memory {
            row.usage = session.usage_beside(row.usage);
            row.active_at = row.active_at.max(session.active_at());
        }
        Ok(SessionView::new(row, addresses, in_memory.map_or(0, |session| session.open_connections())))
    }
}

/// Checks that the organisation has the entitlements that the session needs, and that everything granted exists.
/// Returns what the sandbox is to hold in place of the granted credentials.
async fn check_grants(change: &mut Change, org: &OrgRow, spec: &SessionSpec) -> Result<Placeholders> {
    let require =
        |needed| org.settings.entitlements.contains(&needed).then_some(()).ok_or(Error::NotEntitled(needed));
    require(Entitlement::Sandbox).or_else(|refusal| require(Entitlement::Connectors).map_err(|_| refusal))?;
    if spec.mcp {
        require(Entitlement::Sandbox).and(require(Entitlement::Connectors))?;
    }
    let mut placeholders = Placeholders::default();
    for (at, grant) in spec.grants.iter().enumerate() {
        let missing = || {
            Error::in_field(
                format!("grants[{at}]"),
                format!("{grant} does not exist; an admin can set it up"),
            )
        };
        // A grant of either kind is used from a sandbox.
        require(Entitlement::Sandbox)?;
        match grant {
            Grant::Secret(name) => {
                let secret = change.secret(name).await?.ok_or_else(missing)?;
                if !secret.binding.is_for(&spec.actor) {
                    let advice =
                        format!("{grant} is only for other actors; an admin can add this one to its actors");
                    return Err(Error::in_field(format!("grants[{at}]"), advice));
                }
                placeholders.add_secret(&secret);
            }
            Grant::Connector(name) => {
                require(Entitlement::Connectors)?;
                let connector = change.connector(name).await?.ok_or_else(missing)?;
                placeholders.add_connector(&connector);
                if connector.spec.server.is_some() {
                    let advice = "an MCP server's credential is never injected; with `mcp: true` the sandbox can call its tools";
                    return Err(Error::in_field(format!("grants[{at}]"), advice));
                }
            }
        }
    }
    Ok(placeholders)
}

async fn check_quota(change: &mut Change, org: &OrgRow) -> Result<()> {
    match org.settings.quotas.sessions {
        Some(quota) if change.count_active_sessions().await? >= quota.into() => {
            Err(Error::QuotaReached(format!(
                "the organisation's quota of {quota} active sessions is in use; rest or end one, or ask the operator"
            )))
        }
        _ => Ok(()),
    }
}

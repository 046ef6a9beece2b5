//! Authenticates a caller's token, and defines a proof type for each role that a caller can hold.

use std::sync::Arc;

use lockkeeper_broker::Approver;
use lockkeeper_policy::{Actor, ActorKind, Author, OrgId, Role, SharePermit, Voucher};
use lockkeeper_state::{ReplicaState, Session};
use lockkeeper_store::{ConsoleSessionRow, PersonTokenRow, Store, TokenHash};

use crate::{Error, Issuer, Result, auth::oidc::OidcIdentity, now};

pub(crate) const WORKER_TOKEN: &str = "lkw_";
pub(crate) const PERSON_TOKEN: &str = "lkp_";

/// The start of a JWT, which is `{"` in base64.
const JWT: &[u8] = b"eyJ";

/// The holder of a valid token.
pub struct Caller(Who);

enum Who {
    Operator,
    /// The holder of an API key, or a console user who has logged in with that role.
    Key(Role, Tenant),
    Worker(Arc<Session>),
    Person(Approver),
}

/// The caller's organisation, and the author to record. The organisation comes from the caller's credentials, so no
/// request can name another.
pub(crate) struct Tenant {
    pub org: OrgId,
    pub author: Author,
}

/// Finds who holds a token.
pub struct Authenticator {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) operator_key: TokenHash,
    pub(crate) issuer: Option<Arc<Issuer>>,
}

impl Authenticator {
    pub(crate) async fn org_of(&self, identity: &OidcIdentity) -> Result<OrgId> {
        let org = self.store.find_org(&identity.org).await?.map(|row| row.id);
        org.ok_or(Error::Untrusted(
            "this account's organisation does not exist here; the operator can create it".into(),
        ))
    }

    /// Takes a permit for a worker's or a person's request. Returns `None` if their organisation has no permit left,
    /// and for any other caller.
    pub fn request_permit(&self, caller: &Caller) -> Option<SharePermit> {
        match &caller.0 {
            Who::Worker(session) => session.org.open_requests.take(),
            Who::Person(person) => self.replica.org(&person.org)?.open_requests.take(),
            _ => None,
        }
    }

    pub async fn authenticate(&self, token: &[u8]) -> Result<Caller> {
        let hash = TokenHash::of(token);
        if hash == self.operator_key {
            return Ok(Caller(Who::Operator));
        }
        let who = if token.starts_with(WORKER_TOKEN.as_bytes()) {
            self.replica
                .find_worker(&hash)
                .await
                .map_err(lockkeeper_store::StoreError::from)?
                .map(Who::Worker)
        } else if token.starts_with(PERSON_TOKEN.as_bytes()) {
            self.store.find_person_token(&hash, now()).await?.map(|PersonTokenRow { person, voucher }| {
                let by = Voucher { key: Some(voucher.id), key_name: Some(voucher.name), issuer: None };
                Who::Person(approver(voucher.org, person, by))
            })
        } else if let Some(issuer) = self.issuer.as_ref().filter(|_| token.starts_with(JWT)) {
            let identity = issuer.identify_bearer(token).await?;
            Some(Who::Person(approver(self.org_of(&identity).await?, identity.person, issuer.voucher())))
        } else {
            self.store.find_key(&hash, now()).await?.map(|key| {
                Who::Key(
                    key.role,
                    Tenant {
                        org: key.org,
                        author: Author::Key { id: key.id, name: key.name, role: key.role },
                    },
                )
            })
        };
        who.map(Caller).ok_or(Error::Unauthenticated)
    }
}

fn approver(org: OrgId, person: String, voucher: Voucher) -> Approver {
    Approver { org, author: Author::Person { id: person.clone(), voucher }, person }
}

/// A browser that is logged in to the console. Its user can be a person, have a role, or both.
#[derive(Clone)]
pub struct ConsoleUser {
    pub org_name: String,
    pub(crate) pass: ConsoleSessionRow,
    pub(crate) hash: TokenHash,
}

impl ConsoleUser {
    pub fn org(&self) -> &OrgId {
        &self.pass.org
    }

    pub fn author(&self) -> &Author {
        &self.pass.holder.author
    }

    fn person_id(&self) -> Option<&str> {
        self.pass.holder.person.as_deref()
    }

    /// Returns the proof type `Role`, such as [`Admin`] or [`Person`], if this user qualifies for it.
    pub fn acting_as<Role: TryFrom<Caller, Error = Error>>(&self) -> Option<Role> {
        let org = self.org();
        let author = self.author();
        let in_role =
            author.role().map(|role| Who::Key(role, Tenant { org: org.clone(), author: author.clone() }));
        let in_person =
            self.person_id().map(|id| Who::Person(approver(org.clone(), id.into(), author.voucher())));
        in_role.into_iter().chain(in_person).find_map(|who| Caller(who).try_into().ok())
    }
}

/// Proof that the caller holds a session's worker token. A worker acts for that session's actor, and for nobody else.
pub struct Worker(pub Arc<Session>);

impl TryFrom<Caller> for Worker {
    type Error = Error;

    fn try_from(caller: Caller) -> Result<Self> {
        if let Who::Worker(session) = caller.0 {
            Ok(Self(session))
        } else {
            Err(Error::Forbidden("a session's worker token"))
        }
    }
}

/// Proof that the caller is a person for whom a service key, the operator or the operator's issuer has vouched.
pub struct Person(pub(crate) Approver);

impl TryFrom<Caller> for Person {
    type Error = Error;

    fn try_from(caller: Caller) -> Result<Self> {
        if let Who::Person(approver) = caller.0 {
            Ok(Self(approver))
        } else {
            Err(Error::Forbidden("the person's own token"))
        }
    }
}

impl Person {
    pub fn approver(&self) -> &Approver {
        &self.0
    }

    pub(crate) fn actor(&self) -> Actor {
        Actor { kind: ActorKind::Person, id: self.0.person.clone() }
    }
}

/// Proof that the caller acts as the operator.
pub struct Operator(pub(crate) ());

impl TryFrom<Caller> for Operator {
    type Error = Error;

    fn try_from(caller: Caller) -> Result<Self> {
        matches!(caller.0, Who::Operator).then_some(Self(())).ok_or(Error::Forbidden("the operator's key"))
    }
}

macro_rules! role {
    ($(#[$doc:meta])* $name:ident, $roles:pat, $needs:literal) => {
        $(#[$doc])*
        pub struct $name(pub(crate) Tenant);

        impl TryFrom<Caller> for $name {
            type Error = Error;

            fn try_from(caller: Caller) -> Result<Self> {
                match caller.0 {
                    Who::Key($roles, tenant) => Ok(Self(tenant)),
                    _ => Err(Error::Forbidden($needs)),
                }
            }
        }
    };
}

role!(Admin, Role::Admin, "an admin key");
impl Admin {
    pub fn org(&self) -> &OrgId {
        &self.0.org
    }
}

role!(Auditor, Role::Auditor | Role::Admin, "an auditor or admin key");
role!(Service, Role::Service, "a service key");
role!(
    /// Proof that the caller may read and end sessions.
    SessionManager,
    Role::Service | Role::Admin,
    "a service or admin key"
);
impl SessionManager {
    pub(crate) fn is_service(&self) -> bool {
        self.0.author.role() == Some(Role::Service)
    }
}

role!(
    /// Proof that the caller may read what a session has fetched, which every key of an organisation may do.
    SessionReader,
    _,
    "an organisation's key"
);

role!(
    /// Proof that the caller may read usage, which every key of an organisation may do.
    UsageReader,
    _,
    "an organisation's key"
);

//! Who is calling, and a type for each thing that a caller can prove to be.

use std::sync::Arc;

use lockkeeper_broker::Approver;
use lockkeeper_live::Session;
use lockkeeper_policy::{Actor, ActorKind, Author, Held, OrgId, Role};
use lockkeeper_store::{PersonTokenRow, TokenHash};

use crate::{Control, Error, Result, now};

pub(crate) const WORKER_TOKEN: &str = "lkw_";
pub(crate) const PERSON_TOKEN: &str = "lkp_";

/// The holder of a valid token.
pub struct Caller(Who);

enum Who {
    Operator,
    Key(Role, Tenant),
    Worker(Arc<Session>),
    Person(Approver),
}

/// An organisation, as the caller's key names it. No request can name another.
pub(crate) struct Tenant {
    pub org: OrgId,
    pub author: Author,
}

impl Control {
    /// A place for a worker's or a person's request, if their organisation has one left.
    pub fn place_for(&self, caller: &Caller) -> Option<Held> {
        match &caller.0 {
            Who::Worker(session) => session.org.open_requests.take(),
            Who::Person(person) => self.live.org(&person.org)?.open_requests.take(),
            _ => None,
        }
    }

    pub async fn authenticate(&self, token: &[u8]) -> Result<Caller> {
        let hash = TokenHash::of(token);
        if hash == self.operator_key {
            return Ok(Caller(Who::Operator));
        }
        let who = if token.starts_with(WORKER_TOKEN.as_bytes()) {
            // Its session may have been opened a moment ago, on another replica.
            if self.live.worker(&hash).is_none() {
                self.live.catch_up().await;
            }
            self.live.worker(&hash).map(Who::Worker)
        } else if token.starts_with(PERSON_TOKEN.as_bytes()) {
            self.store.find_person_token(&hash, now()).await?.map(|PersonTokenRow { person, voucher }| {
                let author = Author::Person { id: person.clone(), key: voucher.id, key_name: voucher.name };
                Who::Person(Approver { org: voucher.org, person, author })
            })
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

/// Acts for its session's actor, and for nobody else.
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

/// Has shown a token that a service key vouched for.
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
    /// May read and end sessions.
    Overseer,
    Role::Service | Role::Admin,
    "a service or admin key"
);
role!(
    /// May read usage, which is any key's right.
    Accountant,
    _,
    "an organisation's key"
);

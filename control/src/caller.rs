//! Who is calling, and a type for each thing that a caller can prove to be.

use lockkeeper_policy::{Author, OrgId, Role};
use lockkeeper_store::TokenHash;

use crate::{Control, Error, Result, now};

/// The holder of a valid token.
pub struct Caller(Who);

enum Who {
    Operator,
    Key(Role, Tenant),
    Worker,
}

/// An organisation, as the caller's key names it. No request can name another.
pub(crate) struct Tenant {
    pub org: OrgId,
    pub author: Author,
}

impl Control {
    pub async fn authenticate(&self, token: &[u8]) -> Result<Caller> {
        let hash = TokenHash::of(token);
        if hash == self.operator_key {
            return Ok(Caller(Who::Operator));
        }
        if let Some(key) = self.store.find_key(&hash, now()).await? {
            let author = Author::Key { id: key.id, name: key.name, role: key.role };
            return Ok(Caller(Who::Key(key.role, Tenant { org: key.org, author })));
        }
        self.store.find_worker(&hash).await?.map(|_| Caller(Who::Worker)).ok_or(Error::Unauthenticated)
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

//! Opens a session that lasts for one command. Only its audit records reach the store.

use lockkeeper_audit::Trail;
use lockkeeper_policy::{Actor, Author, Grant, Kind, OrgId, PackageRule, Policy, SessionId, SessionSpec};
use lockkeeper_state::Standalone;
use lockkeeper_store::{Keyring, OrgRow, SecretRow};

use crate::{CheckedSecret, Error, Placeholders, Result, operator::authorities, record, summary};

pub struct NewEphemeralSession {
    /// The organisation whose trail takes the session's records.
    pub org: OrgRow,
    pub actor: Actor,
    pub policy: Policy,
    /// Those of the policy and of its lists.
    pub package_rules: Vec<PackageRule>,
    pub secrets: Vec<CheckedSecret>,
    /// The command's name. Its arguments may hold secrets, and are not recorded.
    pub program: String,
    /// The ports that are forwarded past the proxy, as details for the session's first record.
    pub ports: Vec<(&'static str, String)>,
}

/// A session that exists only in memory, for the life of one command.
pub struct EphemeralSession {
    pub org: OrgId,
    pub id: SessionId,
    pub placeholders: Placeholders,
    spec: SessionSpec,
}

impl EphemeralSession {
    /// Opens the session and records its creation. The session gets a certificate authority of its own. That
    /// authority's key and the session's secrets are sealed with `keyring`.
    pub fn open(new: NewEphemeralSession, keyring: &Keyring, trail: &Trail) -> Result<(Self, Standalone)> {
        let NewEphemeralSession { org, actor, policy, package_rules, secrets, program, ports } = new;
        let authority = authorities::generate(keyring, &org.id)?;
        let seal = |(number, CheckedSecret { name, binding, sealed })| {
            if !binding.is_for(&actor) {
                return Err(Error::in_field(
                    format!("{name}.actors"),
                    format!("the command runs as {actor}, who is not among them"),
                ));
            }
            Ok(SecretRow::in_memory(&org.id, &name, number, binding, &sealed, keyring)?)
        };
        let secrets = (0..).zip(secrets).map(seal).collect::<Result<Vec<_>>>()?;
        let grants = secrets.iter().map(|secret| Grant::Secret(secret.name.clone())).collect();
        let spec = SessionSpec { grants, ..SessionSpec::bare(actor) };
        let (session, ..) = super::new_row(org.id.clone(), authority.id.clone(), spec.clone());

        let mut placeholders = Placeholders::default();
        for secret in &secrets {
            placeholders.add_secret(secret);
        }
        placeholders.point_installers(&package_rules);
        let ephemeral = Self { org: org.id.clone(), id: session.id.clone(), placeholders, spec };
        let grants = (!secrets.is_empty()).then(|| ("grants", summary(&ephemeral.spec.grants)));
        ephemeral.record(
            trail,
            Kind::SessionCreated,
            [("run", program), ("egress", summary(&policy.egress))].into_iter().chain(grants).chain(ports),
        );
        Ok((ephemeral, Standalone { org, authority, policy, secrets, session }))
    }

    pub fn end(&self, trail: &Trail, status: u8) {
        self.record(trail, Kind::SessionEnded, [("status", status.to_string())]);
    }

    fn record<'a>(&'a self, trail: &Trail, kind: Kind, detail: impl IntoIterator<Item = (&'a str, String)>) {
        if let Ok(permit) = trail.buffer(&self.org).reserve() {
            permit
                .write(&record(kind, &Author::Operator).of_session(&self.id, &self.spec).with_detail(detail));
        }
    }
}

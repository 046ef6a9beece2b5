//! Works out what setting a connector comes to, and then writes it.

use lockkeeper_broker::Catalogue;
use lockkeeper_policy::{Author, ConnectorId, Kind, OrgId, Record};
use lockkeeper_store::{Change, ConnectorRow, OrgStore, SealContext, StoreError, is_same_secret, random_id};

use super::{about, servers::for_the_trail, spec::check_connector_name};
use crate::{ConnectorAdmin, ConnectorLosses, Error, NewConnector, Result, now, summary};

const MOST_CONNECTORS: usize = 100;

/// A connector as it will be stored.
pub(crate) struct ConnectorPlan {
    pub row: ConnectorRow,
    /// The connector that has the name now. It is another connector if its id differs.
    pub old: Option<ConnectorRow>,
    /// What goes with `old`, if anything does.
    pub dropped: Option<ConnectorLosses>,
}

impl ConnectorAdmin {
    /// Checks an admin's settings, and returns the row of a connector that inherits nothing.
    pub(crate) fn new_row(&self, name: &str, new: &NewConnector) -> Result<ConnectorRow> {
        check_connector_name(name)?;
        Ok(ConnectorRow {
            id: random_id(ConnectorId::PREFIX),
            name: name.to_owned(),
            spec: self.spec_of(new)?,
            secret: None,
            consented_at: None,
            updated_at: now(),
            issuer: None,
            registration: None,
            catalogue_number: 0,
        })
    }

    /// Completes `row` with its secrets, and with what it inherits from the connector that has its name.
    pub(crate) async fn plan(
        &self,
        rows: &mut OrgStore,
        mut row: ConnectorRow,
        new: NewConnector,
    ) -> Result<ConnectorPlan> {
        let (mut same_name, others): (Vec<_>, Vec<_>) =
            rows.connectors().await?.into_iter().partition(|other| other.name == row.name);
        if others.len() >= MOST_CONNECTORS {
            return Err(Error::QuotaReached(format!(
                "an organisation has at most {MOST_CONNECTORS} connectors"
            )));
        } else if others.iter().any(|other| other.name.eq_ignore_ascii_case(&row.name)) {
            return Err(Error::in_field(
                "name",
                "rules match names in any letter case, and another connector has this one",
            ));
        }
        let old = same_name.pop();
        let mut losses = ConnectorLosses::default();
        match &old {
            Some(old) if old.spec.identity() == row.spec.identity() => inherit(&mut row, old, &new),
            Some(old) => losses = self.losses(rows, old, &row.spec, &new).await?,
            None => {}
        }
        self.seal_secrets(rows.id(), &mut row, new)?;
        let dropped = Some(losses).filter(|losses| *losses != ConnectorLosses::default());
        Ok(ConnectorPlan { row, old, dropped })
    }

    /// Whether the plan leaves the connector with the client secret and the headers that it has.
    pub(crate) fn keeps_secrets(&self, org: &OrgId, plan: &ConnectorPlan) -> bool {
        let open = |row: &ConnectorRow| {
            let context =
                SealContext::ClientSecret { connector: row.id.as_str(), identity: &row.spec.identity() };
            row.secret.as_ref().map(|sealed| self.keyring.open(sealed, org, context))
        };
        match (plan.old.as_ref().and_then(open), open(&plan.row)) {
            (Some(Ok(before)), Some(Ok(after))) => is_same_secret(&before, &after),
            (before, after) => before.is_none() && after.is_none(),
        }
    }

    pub(crate) async fn write_connector<'a>(
        &self,
        change: &mut Change,
        by: &'a Author,
        name: &'a str,
        ConnectorPlan { row, old, .. }: &ConnectorPlan,
    ) -> Result<Record<'a>> {
        let replaced = old.as_ref().filter(|old| old.id != row.id);
        let mut reviews = None;
        if let Some(old) = replaced {
            // Reviews belong to the server, so they survive a new client or issuer, but not a new URL.
            if old.spec.url().is_some() && old.spec.url() == row.spec.url() {
                reviews = Some(Catalogue::read(change, &old.id).await?);
            }
            self.drop_connector(change, old, by).await?;
        }
        change.put_connector(row).await?;
        if let Some(reviews) = reviews {
            reviews.write(change, &row.id).await?;
        }
        Ok(about(Kind::ConnectorSet, by, name).with_detail([
            ("settings", summary(&for_the_trail(&row.spec))),
            ("connections_dropped", replaced.is_some().to_string()),
        ]))
    }

    fn seal_secrets(&self, org: &OrgId, row: &mut ConnectorRow, new: NewConnector) -> Result<()> {
        if row.spec.server.is_some() {
            let connectors = &self.broker.connectors;
            row.secret = Some(connectors.seal_server_secrets(org, row, new.headers, new.client_secret)?);
        } else if let Some(secret) = &new.client_secret {
            let context =
                SealContext::ClientSecret { connector: row.id.as_str(), identity: &row.spec.identity() };
            row.secret = Some(self.keyring.seal(&secret.0, org, context).map_err(StoreError::from)?);
        } else if row.spec.client_id.is_some() && row.secret.is_none() {
            let advice = if row.spec.oauth.is_some() {
                "supply it with a new client, URL or host"
            } else {
                "supply it with a new client, tenant or cloud"
            };
            return Err(Error::in_field("client_secret", advice));
        }
        Ok(())
    }
}

/// The OAuth client registration is not inherited, so that setting the connector again replaces a registration that the
/// server has forgotten.
fn inherit(row: &mut ConnectorRow, old: &ConnectorRow, new: &NewConnector) {
    // Consent covers only the scopes that were asked for when it was given.
    row.consented_at = old.consented_at.filter(|_| row.spec.groups.is_subset(&old.spec.groups));
    row.id = old.id.clone();
    row.secret = old.secret.clone();
    row.issuer = old.issuer.clone();
    if let Some((server, old)) = row.spec.server.as_mut().zip(old.spec.server.as_ref())
        && new.headers.is_none()
    {
        server.header_names = old.header_names.clone();
    }
}

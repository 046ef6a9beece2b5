//! Applies the connectors of a configuration, with the reviews of their tools.

use std::collections::BTreeMap;

use lockkeeper_broker::{Catalogue, Headers, ToolReviews};
use lockkeeper_policy::{ConnectorId, ConnectorKind, Kind, Lists, Policy, Rulebook};
use lockkeeper_store::ConnectorRow;
use serde_json::json;

use super::{
    ConfigurationAdmin, Mistakes,
    apply::{Draft, NOT_STORED},
    wanted::WantedConnector,
};
use crate::{Admin, ConnectorLosses, Error, Result, admin::connectors::about};

/// A connector whose settings and address are in order.
pub(super) struct CheckedConnector {
    row: ConnectorRow,
    wanted: WantedConnector,
    /// Whether the organisation may set connectors. That matters only if this one changes.
    entitlement: Result<()>,
}

impl ConfigurationAdmin {
    /// Returns the name of each connector that is stored or wanted, and whether it is wanted.
    pub(super) async fn connector_names(
        &self,
        admin: &Admin,
        wanted: &BTreeMap<String, WantedConnector>,
    ) -> Result<BTreeMap<String, bool>> {
        let stored = self.store.of(&admin.0.org).await?.connectors().await?;
        let named = wanted.keys().map(|name| (name.clone(), true));
        Ok(stored.into_iter().map(|row| (row.name, false)).chain(named).collect())
    }

    /// Returns the connectors that are in order. A server at a new URL must be allowed by the draft of the policy.
    pub(super) async fn check_connectors(
        &self,
        admin: &Admin,
        wanted: BTreeMap<String, WantedConnector>,
        (policy, lists): (&Policy, &Lists),
        mistakes: &mut Mistakes,
    ) -> Result<BTreeMap<String, CheckedConnector>> {
        let known = self.store.of(&admin.0.org).await?.connectors().await?;
        let rulebook = Rulebook::of_policy(&policy.mcp.egress);
        let mut checked = BTreeMap::new();
        for (name, mut wanted) in wanted {
            let stored_url = known.iter().find(|row| row.name == name).and_then(|row| row.spec.url());
            let check = async {
                if wanted.settings.kind == ConnectorKind::Mcp && wanted.settings.url.is_none() {
                    wanted.settings.url =
                        Some(stored_url.ok_or_else(|| Error::in_field("url", NOT_STORED))?.into());
                }
                let row = self.connectors.new_row(&name, &wanted.settings)?;
                let org = self.changes.entitled_to_connectors(&admin.0.org).await;
                if let Ok(org) = &org
                    && row.spec.url().is_some_and(|url| stored_url != Some(url))
                {
                    self.connectors.check_server(org, &row, Some((&rulebook, lists))).await?;
                }
                Ok(CheckedConnector { row, wanted, entitlement: org.map(drop) })
            };
            let outcome = check.await;
            checked.extend(mistakes.of(&format!("connectors.{name}"), outcome)?.map(|one| (name, one)));
        }
        Ok(checked)
    }
}

impl<'a> Draft<'a> {
    pub(super) async fn prune_connector(&mut self, name: &'a str) -> Result<()> {
        if let Some(row) = self.change.connector(name).await?
            && self.note_unnamed(format!("connectors.{name}"))
        {
            let by = &self.admin.0.author;
            self.parts.connectors.drop_connector(&mut self.change, &row, by).await?;
            self.records.push(about(Kind::ConnectorDeleted, by, name));
        }
        Ok(())
    }

    pub(super) async fn connector(
        &mut self,
        item: &str,
        name: &'a str,
        checked: CheckedConnector,
    ) -> Result<()> {
        let CheckedConnector { row, wanted, entitlement } = checked;
        let WantedConnector { mut settings, stored_headers, has_stored_client_secret, reviews } = wanted;
        let org = &self.admin.0.org;
        let connectors = &self.parts.connectors;
        let omits_headers =
            row.spec.server.is_some() && settings.headers.is_none() && stored_headers.is_empty();
        if omits_headers && self.prune {
            settings.headers = Some(Headers::none());
        }
        let plan = connectors.plan(&mut self.change, row, settings).await?;
        let headers = plan.row.spec.server.as_ref().map(|server| &server.header_names);
        if omits_headers && headers.is_some_and(|names| !names.is_empty()) {
            self.applied.unnamed.push(format!("{item}.headers"));
        } else if !stored_headers.is_empty() && headers != Some(&stored_headers) {
            return Err(Error::in_field(
                "headers",
                "these are not the headers that are stored for this server; give their values",
            ));
        }
        if has_stored_client_secret && !connectors.broker.connectors.has_client_secret(org, &plan.row) {
            return Err(Error::in_field("client_secret", NOT_STORED));
        }
        if let Some(losses) = plan.dropped.as_ref().map(describe) {
            if !self.prune {
                return Err(Error::in_field("name", format!("{losses}; only --prune deletes")));
            }
            self.warn(item, losses);
        }

        let before = plan.old.as_ref().map(|old| self.parts.connector_fields(org, old));
        let hidden = if plan.old.as_ref().is_some_and(|old| old.spec.url() != plan.row.spec.url()) {
            Some("url")
        } else {
            let has_headers = headers.is_some_and(|names| !names.is_empty());
            let field = match plan.row.spec.client_id {
                Some(_) if has_headers => "client_secret or headers",
                Some(_) => "client_secret",
                None => "headers",
            };
            (!connectors.keeps_secrets(org, &plan)).then_some(field)
        };
        if self.note(item, before, self.parts.connector_fields(org, &plan.row), hidden) {
            entitlement?;
            let by = &self.admin.0.author;
            self.records.push(connectors.write_connector(&mut self.change, by, name, &plan).await?);
        }
        self.reviews(item, name, &plan.row.id, reviews).await
    }

    async fn reviews(
        &mut self,
        item: &str,
        connector: &'a str,
        id: &ConnectorId,
        mut wanted: BTreeMap<String, ToolReviews>,
    ) -> Result<()> {
        let mut catalogue = Catalogue::read(&mut self.change, id).await?;
        let stored = catalogue.reviews();
        let recorded = self.records.len();
        for (tool, reviews) in &wanted {
            let before = stored.get(tool).map(|reviews| json!(reviews));
            self.note(&format!("{item}.reviews.{tool}"), before, json!(reviews), None);
        }
        for tool in stored.keys() {
            if !wanted.contains_key(tool) && self.note_unnamed(format!("{item}.reviews.{tool}")) {
                wanted.insert(tool.clone(), ToolReviews::new());
            }
        }
        let by = &self.admin.0.author;
        let none = ToolReviews::new();
        for (tool, after) in &wanted {
            let before = stored.get(tool).unwrap_or(&none);
            let detail = |digest: &String| [("tool", tool.clone()), ("digest", digest.clone())];
            for digest in before.keys().filter(|digest| !after.contains_key(*digest)) {
                self.records.push(about(Kind::ToolForgotten, by, connector).with_detail(detail(digest)));
            }
            for (digest, effect) in
                after.iter().filter(|(digest, effect)| before.get(*digest) != Some(effect))
            {
                let detail = detail(digest).into_iter().chain([("effect", effect.to_string())]);
                self.records.push(about(Kind::ToolReviewed, by, connector).with_detail(detail));
            }
            catalogue.set_reviews(tool, after);
        }
        if self.records.len() > recorded {
            catalogue.write(&mut self.change, id).await?;
        }
        Ok(())
    }
}

fn describe(
    ConnectorLosses { connections, header_names, client_secret, reviews }: &ConnectorLosses,
) -> String {
    let lost = [
        (*connections > 0).then(|| format!("{connections} connection(s)")),
        (!header_names.is_empty()).then(|| "headers".to_owned()),
        client_secret.then(|| "client secret".to_owned()),
        reviews.then(|| "reviews".to_owned()),
    ];
    let lost = Vec::from_iter(lost.into_iter().flatten()).join(", ");
    format!("another app or address makes this another connector, which deletes the old one's {lost}")
}

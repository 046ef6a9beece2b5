//! Writes an organisation's configuration as a document that holds nothing confidential.

use lockkeeper_broker::{Catalogue, ToolReviews};
use lockkeeper_policy::{Binding, ConnectorSpec, OrgId, Rule, SecretSpec, WebhookSpec};
use lockkeeper_store::ConnectorRow;
use serde_json::{Map, Value, json};
use url::Url;

use super::{Configuration, ConfigurationAdmin, wanted::WrittenReview};
use crate::{Admin, Result, admin::secrets::confidential_field};

impl ConfigurationAdmin {
    pub async fn export(&self, admin: &Admin) -> Result<Configuration> {
        let mut rows = self.store.of(&admin.0.org).await?;
        let mut all =
            Configuration { policy: Some(json!(rows.policy().await?.policy)), ..Configuration::default() };
        for list in rows.lists().await? {
            let rules = rows.list(&list.name).await?.unwrap_or_default();
            all.lists.insert(list.name, list_fields(&rules, list.is_deny_only));
        }
        for row in rows.secrets().await? {
            all.secrets.insert(row.name, secret_fields(&row.binding));
        }
        for row in rows.connectors().await? {
            let mut fields = self.connector_fields(&admin.0.org, &row);
            let reviews = Catalogue::read(&mut rows, &row.id).await?.reviews();
            if let Some(fields) = fields.as_object_mut().filter(|_| !reviews.is_empty()) {
                let written = reviews.iter().map(|(tool, reviews)| (tool.clone(), review_fields(reviews)));
                fields.insert("reviews".into(), written.collect());
            }
            all.connectors.insert(row.name, fields);
        }
        for row in rows.webhooks().await? {
            all.webhooks.insert(row.name, webhook_fields(&row.spec));
        }
        for section in [&mut all.lists, &mut all.secrets, &mut all.connectors, &mut all.webhooks] {
            section.sort_keys();
        }
        Ok(all)
    }

    pub(super) fn connector_fields(&self, org: &OrgId, row: &ConnectorRow) -> Value {
        let ConnectorSpec { kind, client_id, tenant, cloud, groups, server, oauth } = &row.spec;
        let client_secret =
            self.connectors.broker.connectors.has_client_secret(org, row).then(Configuration::stored);
        let mut fields = given(json!({
            "kind": kind, "client_id": client_id, "client_secret": client_secret,
            "tenant": tenant, "cloud": cloud, "groups": groups,
        }));
        fields.extend(given(json!(oauth)));
        if let Some(server) = server {
            fields.extend(given(json!(server)));
            fields.shift_remove("header_names");
            let headers = Map::from_iter(
                server.header_names.iter().map(|name| (name.clone(), Configuration::stored())),
            );
            fields.extend(given(json!({"url": url_field(&server.url), "headers": headers})));
            // At an MCP server, an empty list of scopes differs from none.
            fields.extend(server.scopes.as_ref().map(|scopes| ("scopes".into(), json!(scopes))));
        }
        fields.into()
    }
}

pub(super) fn list_fields(rules: &[Rule], is_deny_only: bool) -> Value {
    json!({"rules": rules, "deny_only": is_deny_only})
}

pub(super) fn secret_fields(binding: &Binding) -> Value {
    let mut fields = given(json!(binding));
    if matches!(binding.spec, SecretSpec::Google(_)) {
        // The key file and the operator supply these.
        fields.retain(|field, _| !["client_email", "project_id", "token_url"].contains(&field.as_str()));
    }
    if binding.spec.value_from().is_none() {
        fields.insert(confidential_field(binding.spec.kind()).into(), Configuration::stored());
    }
    fields.into()
}

pub(super) fn review_fields(reviews: &ToolReviews) -> Value {
    let written =
        reviews.iter().map(|(digest, effect)| WrittenReview { digest: digest.clone(), effect: *effect });
    match Vec::from_iter(written).as_slice() {
        [only] => json!(only),
        several => json!(several),
    }
}

pub(super) fn webhook_fields(WebhookSpec { url, events, min_severity }: &WebhookSpec) -> Value {
    json!({"url": url_field(url), "events": events, "min_severity": min_severity})
}

/// Hides a URL that may hold a key, as the URLs of chat services' webhooks and of some MCP servers do.
fn url_field(url: &str) -> Value {
    let may_be_key = |part: &str| {
        part.len() >= 16
            || part.len() >= 8 && part.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    let is_plain = |url: Url| {
        let mut parts = url.domain().unwrap_or_default().split('.').chain(url.path().split('/'));
        url.query().is_none() && !parts.any(may_be_key)
    };
    if Url::parse(url).is_ok_and(is_plain) { url.into() } else { Configuration::stored() }
}

/// Returns the fields of `object` that are neither null nor empty.
fn given(object: Value) -> Map<String, Value> {
    let Value::Object(mut fields) = object else { return Map::new() };
    fields.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    fields
}

//! Reads and writes a rule in JSON or YAML: as a host, as a host with terms, or as a package index.

use std::fmt;

use http::Method;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error as _, MapAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::{Map, Value};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{OneOfBuilder, RefOr, Schema},
};

use crate::{
    Invalid, Otherwise, PackageIndex, PackageKind, PackageRule, Rule, egress::packages::read_min_age, invalid,
};

/// A rule that says more than a host.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LongForm {
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    methods: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paths: Option<Vec<String>>,
    /// False relays TLS unseen. If omitted, an allowlist inspects ports 80 and 443.
    #[serde(skip_serializing_if = "Option::is_none")]
    inspect: Option<bool>,
    /// GET and HEAD without a body, and git's fetches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    download_only: bool,
    /// The refs that a git push may move, such as `refs/heads/agent/**`. The rule allows no other push.
    #[serde(skip_serializing_if = "Option::is_none")]
    push: Option<Vec<String>>,
    /// The path of a GraphQL endpoint. Queries there count as downloads, and the rule allows nothing else there.
    #[serde(skip_serializing_if = "Option::is_none")]
    graphql: Option<String>,
    /// With `ask`, a request that the host's rules do not allow waits for the person's approval.
    #[serde(default, skip_serializing_if = "Otherwise::refuses")]
    otherwise: Otherwise,
}

/// A rule for a package index. Requests to the index are rebuilt, and not forwarded.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PackageForm {
    #[schema(inline)]
    packages: PackageKind,
    /// The URL that the installers are given, such as `https://index.example.org/simple/`.
    index: String,
    /// Hides the versions that are younger than this, such as `3d`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    min_age: Option<Value>,
    /// The only packages that may be asked for. `*` stands for any text.
    #[serde(skip_serializing_if = "Option::is_none")]
    allow: Option<Vec<String>>,
    /// Packages that are refused, whatever `allow` says.
    #[serde(skip_serializing_if = "Option::is_none")]
    deny: Option<Vec<String>>,
}

impl TryFrom<PackageForm> for Rule {
    type Error = Invalid;

    fn try_from(form: PackageForm) -> Result<Self, Invalid> {
        let min_age =
            form.min_age.map(|age| read_min_age(&age.as_str().map_or_else(|| age.to_string(), Into::into)));
        let index = PackageIndex::new(form.packages, &form.index)?;
        Self::of_packages(PackageRule::new(index, min_age.transpose()?, form.allow, form.deny)?)
    }
}

impl TryFrom<LongForm> for Rule {
    type Error = Invalid;

    fn try_from(form: LongForm) -> Result<Self, Invalid> {
        let method = |name: &str| match Method::from_bytes(name.trim().to_ascii_uppercase().as_bytes()) {
            Ok(method) if name != "*" => Ok(method.to_string()),
            _ => invalid!("{name:?} is not a method; write a list such as [GET, HEAD]"),
        };
        if form.download_only && form.methods.is_some() {
            invalid!("download_only chooses the methods; leave out one of the two, or write two rules");
        }
        if form.push.as_ref().is_some_and(Vec::is_empty) {
            invalid!(
                "list 1 to 100 refs in push; to allow no push, leave it out and write download_only: true"
            );
        }
        let rule = Self {
            methods: sorted("methods", form.methods, method)?,
            paths: sorted("paths", form.paths, str::parse)?,
            inspect: form.inspect,
            download_only: form.download_only,
            push: sorted("push", form.push, str::parse)?,
            graphql: form.graphql.map(|path| path.trim().parse().map(Box::new)).transpose()?,
            otherwise: form.otherwise,
            ..form.host.parse()?
        };
        if rule.inspect == Some(false) && rule.is_restricted() {
            invalid!(
                "push, graphql, methods, paths and download_only need to see each request; leave out those or \
                 `inspect: false`"
            );
        }
        if !rule.otherwise.refuses() && !rule.is_restricted() {
            invalid!(
                "this rule allows every request, so nobody would ever be asked; say what passes unasked, as with \
                 download_only: true"
            );
        }
        Ok(rule)
    }
}

fn sorted<T: Ord>(
    field: &str,
    written: Option<Vec<String>>,
    read: impl Fn(&str) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    let Some(written) = written else { return Ok(Vec::new()) };
    // The author of an empty list would mean "none", but an empty list in a `Rule` means "any".
    if !(1..=100).contains(&written.len()) {
        invalid!("list 1 to 100 {field}, or leave `{field}` out to allow all");
    }
    let mut items = written.iter().map(|text| read(text)).collect::<Result<Vec<_>, _>>()?;
    items.sort();
    items.dedup();
    Ok(items)
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_plain() {
            return serializer.serialize_str(&self.authority());
        }
        let listed = |items: Vec<String>| Some(items).filter(|items| !items.is_empty());
        if let Some(rule) = &self.packages {
            let form = PackageForm {
                packages: rule.index.kind,
                index: rule.index.url().to_string(),
                min_age: rule.min_age.map(|age| age.to_string().into()),
                allow: listed(rule.allow.clone()),
                deny: listed(rule.deny.clone()),
            };
            return form.serialize(serializer);
        }
        let paths = listed(self.paths.iter().map(ToString::to_string).collect());
        LongForm {
            host: self.authority(),
            methods: listed(self.methods.clone()),
            paths,
            inspect: self.inspect,
            download_only: self.download_only,
            push: listed(self.push.iter().map(ToString::to_string).collect()),
            graphql: self.graphql.as_ref().map(ToString::to_string),
            otherwise: self.otherwise,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EitherForm;

        impl<'de> Visitor<'de> for EitherForm {
            type Value = Rule;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a host such as example.org, {host, methods, paths, download_only, push, graphql, otherwise, inspect} or {packages, index}")
            }

            fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Rule, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Rule, A::Error> {
                let fields = Map::deserialize(MapAccessDeserializer::new(map))?;
                let rule = if fields.contains_key("packages") || fields.contains_key("index") {
                    PackageForm::deserialize(fields).map_err(A::Error::custom)?.try_into()
                } else {
                    LongForm::deserialize(fields).map_err(A::Error::custom)?.try_into()
                };
                rule.map_err(A::Error::custom)
            }
        }

        deserializer.deserialize_any(EitherForm)
    }
}

impl PartialSchema for Rule {
    fn schema() -> RefOr<Schema> {
        OneOfBuilder::new().item(String::schema()).item(LongForm::schema()).item(PackageForm::schema()).into()
    }
}

impl ToSchema for Rule {}

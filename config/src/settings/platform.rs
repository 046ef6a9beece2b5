//! The settings of a platform that draws its own pages.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error as _};
use url::Url;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Platform {
    /// The origins whose scripts may call the API, each in the form that a browser sends.
    #[serde(deserialize_with = "origins")]
    pub origins: Vec<String>,
    /// The URL of the platform's approval page, in which `{id}` stands for a call's id. If absent, links lead to the
    /// console's approval card.
    #[serde(deserialize_with = "card_address")]
    pub approval_url: Option<String>,
}

fn origins<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let origin = |text: &String| {
        let url =
            web_url(text).filter(|url| url.path() == "/" && url.query().is_none() && !text.contains('*'));
        url.map(|url| url.origin().ascii_serialization()).ok_or_else(|| {
            D::Error::custom(format!("{text:?} is not an origin; write one such as https://app.example.org"))
        })
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(origin).collect()
}

fn card_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match Option::<String>::deserialize(deserializer)? {
        Some(text) if !text.contains("{id}") || web_url(&text).is_none() => Err(D::Error::custom(
            "write a URL with {id} in it, such as https://app.example.org/approvals/{id}",
        )),
        address => Ok(address),
    }
}

pub(crate) fn web_url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
}

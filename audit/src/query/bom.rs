//! Writes the packages that a session has fetched as a CycloneDX bill of materials.

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{FetchedPackages, now};

/// A CycloneDX 1.6 bill of materials.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bom {
    bom_format: &'static str,
    spec_version: &'static str,
    version: u32,
    metadata: BomMetadata,
    components: Vec<BomComponent>,
    compositions: Vec<BomComposition>,
}

#[derive(Debug, Serialize, ToSchema)]
struct BomMetadata {
    #[schema(value_type = String, format = DateTime)]
    timestamp: Timestamp,
    tools: BomTools,
    /// The session.
    component: BomComponent,
}

#[derive(Debug, Serialize, ToSchema)]
struct BomTools {
    components: Vec<BomComponent>,
}

#[derive(Debug, Serialize, ToSchema)]
struct BomComponent {
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(rename = "bom-ref", skip_serializing_if = "Option::is_none")]
    reference: Option<String>,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    purl: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
struct BomComposition {
    /// `incomplete` if the list was cut short. Otherwise `unknown`, because packages that came from a cache or under
    /// another rule are never seen.
    aggregate: &'static str,
}

impl Bom {
    pub fn of_session(session: &str, fetched: &FetchedPackages) -> Self {
        let application = |name: &str, version: Option<&str>| BomComponent {
            kind: "application",
            reference: None,
            name: name.into(),
            version: version.map(Into::into),
            purl: None,
        };
        let components = fetched.items.iter().map(|item| BomComponent {
            kind: "library",
            reference: Some(item.purl.clone()),
            name: item.package.clone(),
            version: Some(item.version.clone()),
            purl: Some(item.purl.clone()),
        });
        let tool = application("lockkeeper", Some(env!("CARGO_PKG_VERSION")));
        Self {
            bom_format: "CycloneDX",
            spec_version: "1.6",
            version: 1,
            metadata: BomMetadata {
                timestamp: now(),
                tools: BomTools { components: vec![tool] },
                component: application(session, None),
            },
            components: components.collect(),
            compositions: vec![BomComposition {
                aggregate: if fetched.complete { "unknown" } else { "incomplete" },
            }],
        }
    }
}

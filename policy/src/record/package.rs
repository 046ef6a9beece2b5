//! Defines what a record says of a request to a package index.

use serde::Serialize;
use utoipa::ToSchema;

use crate::{PackageKind, PackageRequest};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, ToSchema)]
pub struct PackageFacts {
    pub ecosystem: PackageKind,
    /// The canonical name.
    pub package: String,
    /// The version whose file was asked for. A request for a listing, for metadata or for a head has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The newest of the versions in a listing that `min_age` has hidden files of.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub too_new: Vec<String>,
}

impl PackageFacts {
    pub fn of(request: &PackageRequest) -> Self {
        Self {
            ecosystem: request.index.kind,
            package: request.name.clone(),
            version: None,
            too_new: Vec::new(),
        }
    }
}

//! The npm registry's API. A listing is a *packument*, and each version has one tarball.

mod npmrc;
mod packument;

use bytes::Bytes;

use crate::{
    Caller, ConfiguredIndex, Document, Ecosystem, InstallerSettings, Listing, Reading, SandboxIndex,
    Unreadable, in_purl,
};

const LONGEST_NAME: usize = 214;

pub struct Npm;

impl Ecosystem for Npm {
    /// A name stays as it is, since some old names differ from others only in letter case.
    fn canonical_name(&self, name: &str) -> Option<String> {
        let is_part = |part: &str| {
            !matches!(part, "" | "." | ".." | "-")
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte))
        };
        let is_name = match name.strip_prefix('@') {
            Some(scoped) => {
                scoped.split_once('/').is_some_and(|(scope, name)| is_part(scope) && is_part(name))
            }
            None => is_part(name) && !name.starts_with(['.', '_']),
        };
        (is_name && name.len() <= LONGEST_NAME).then(|| name.into())
    }

    fn canonical_version(&self, version: &str) -> String {
        version.trim_start_matches('v').into()
    }

    fn package_of_listing(&self, path: &str) -> Option<String> {
        self.canonical_name(split_version(path).0)
    }

    /// Most registries keep a tarball at `NAME/-/FILE.tgz`. GitHub's has `download/@SCOPE/NAME/VERSION/HASH`.
    fn package_of_file(&self, path: &str) -> Option<String> {
        let segments = Vec::from_iter(path.split('/'));
        let is_tarball = path.ends_with(".tgz");
        let folder = match segments.as_slice() {
            [folder @ .., "-", _] if is_tarball => folder,
            [folder @ .., "-", scope, _] if is_tarball && scope.starts_with('@') => folder,
            [.., "download", scope, name, _, _] if scope.starts_with('@') => &[*scope, *name],
            _ => return None,
        };
        match folder {
            [.., scope, name] if scope.starts_with('@') => self.canonical_name(&format!("{scope}/{name}")),
            [.., name] => self.canonical_name(name),
            [] => None,
        }
    }

    /// Only the full packument has dates. An installer that asks for the abbreviated one takes the full one too.
    fn listing_request(&self, name: &str) -> (String, &'static str) {
        (name.replace('/', "%2f"), "application/json")
    }

    fn read(&self, document: &Bytes, reading: &Reading<'_>) -> Result<(Listing, Document), Unreadable> {
        packument::read(document, reading, split_version(reading.path).1)
    }

    fn purl(&self, name: &str, version: &str) -> String {
        format!("pkg:npm/{}@{}", in_purl(name), in_purl(version))
    }

    fn installers(&self) -> &'static [&'static str] {
        &["npm", "npx", "pnpm"]
    }

    fn point_installers(&self, main: &SandboxIndex<'_>, others: &[SandboxIndex<'_>]) -> InstallerSettings {
        npmrc::point_at(main, others)
    }

    fn configured_indexes(&self, caller: &dyn Caller) -> Vec<ConfiguredIndex> {
        npmrc::configured(caller)
    }
}

/// Splits `NAME/VERSION` or `NAME/TAG`, at which a registry serves one version's manifest.
fn split_version(path: &str) -> (&str, Option<&str>) {
    match path.rsplit_once('/') {
        Some((name, "")) => (name, None),
        Some((name, version)) if !name.starts_with('@') || name.contains('/') => (name, Some(version)),
        _ => (path, None),
    }
}

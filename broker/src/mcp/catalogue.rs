//! Tracks every tool definition that a server has shown, and which of them an admin has reviewed.
//!
//! A server can show different definitions to different credentials. A *viewer* is the name of one such credential.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use lockkeeper_policy::{CallCode, ConnectorId, Effect};
use lockkeeper_store::{Change, Numbered, OrgStore, ToolVersion};
use serde_json::value::RawValue;

use super::definition::Definition;
use crate::{
    connections::ConnectorCtx,
    failure::{CallFailure, Result},
    now,
};

/// The most bytes of definitions in one catalogue. A definition that does not fit is not queued for review,
/// but is still treated as unreviewed.
const LARGEST: usize = 8 << 20;
const LARGEST_TOGETHER: usize = 32 << 20;
const MOST_VERSIONS: usize = 4000;
/// The most viewers that are listed for a definition. A definition that is shown to more counts as shown to everyone.
const MOST_VIEWERS: usize = 32;
pub(super) const EVERYONE: &str = "*";

/// The tool definitions that one connector's server has shown, with their reviews.
#[derive(Clone, Default)]
pub struct Catalogue {
    /// The number of the change that last wrote the catalogue.
    number: i64,
    /// The versions of each tool, oldest first. Every tool has at least one version.
    pub(super) tools: BTreeMap<String, Vec<Version>>,
    /// The reviews of definitions that the server has not shown yet, by the tool's name and the digest.
    pub(super) awaited: BTreeMap<(String, String), (Effect, Timestamp)>,
}

#[derive(Clone)]
pub(super) struct Version {
    pub definition: Arc<Definition>,
    pub seen_at: Timestamp,
    /// The viewers that were shown this definition while it waited for review. After the review, the list
    /// keeps those that have not been shown another definition since.
    pub shown_to: Vec<String>,
    pub review: Option<(Effect, Timestamp)>,
}

/// A reviewed tool, as it applies to one credential.
pub(crate) struct ReviewedTool {
    pub name: String,
    /// The reviewed definition, which workers see and against which arguments are checked.
    pub reviewed: Arc<Definition>,
    pub effect: Effect,
    /// Whether the server has shown this credential a definition that is still unreviewed.
    pub is_changed: bool,
    /// The digest of the definition that the server currently shows to this credential.
    pub shown: String,
}

/// The names of the tools that have just joined the review queue.
#[derive(Default)]
pub(super) struct QueuedTools {
    pub new: Vec<String>,
    pub changed: Vec<String>,
}

/// The reason why an admin's decision about a tool was not applied.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReviewError {
    #[error(
        "the server has shown no tool named {0:?}; write it without the connector's name, or refresh to read its tools again"
    )]
    NoSuchTool(String),
    #[error("this is not the digest of what waits for review; read the tools again")]
    StaleDigest,
    #[error(
        "since you read {0}, somebody else has reviewed it or its server has changed it; nothing was done"
    )]
    StaleRevision(String),
    #[error("state an effect for {0}")]
    NoEffect(String),
}

impl ConnectorCtx {
    pub async fn catalogue(&self) -> Result<Arc<Catalogue>> {
        let server_state = self.server_state();
        let latest = self.org.connector(&self.connector.name);
        let number = latest.filter(|row| row.id == self.connector.id).map_or(0, |row| row.catalogue_number);
        let known = server_state.catalogue.lock().clone();
        if let Some(known) = known.filter(|known| known.number >= number) {
            return Ok(known);
        }
        let read = async {
            Catalogue::read(&mut self.connectors.store.of(&self.org.id).await?, &self.connector.id).await
        };
        let read = Arc::new(Box::pin(read).await?);
        Ok(server_state.catalogue.lock().insert(read).clone())
    }
}

impl Catalogue {
    pub async fn read(rows: &mut OrgStore, connector: &ConnectorId) -> Result<Self> {
        let gone =
            || CallFailure::new(CallCode::ConnectorChanged, "the connector has been replaced or deleted");
        let Numbered(number, versions) = rows.catalogue(connector).await?.ok_or_else(gone)?;
        let mut catalogue = Self { number, ..Self::default() };
        for ToolVersion { name, definition, seen_at, shown_to, review, awaited } in versions {
            if let Some((digest, review)) = awaited.zip(review) {
                catalogue.awaited.insert((name, digest), review);
                continue;
            }
            let definition = Arc::new(Definition::stored(definition));
            catalogue.tools.entry(name).or_default().push(Version { definition, seen_at, shown_to, review });
        }
        Ok(catalogue)
    }

    pub async fn write(&self, change: &mut Change, connector: &ConnectorId) -> Result<()> {
        let stored = |(name, version): (&String, &Version)| ToolVersion {
            name: name.clone(),
            definition: version.definition.text.clone(),
            seen_at: version.seen_at,
            shown_to: version.shown_to.clone(),
            review: version.review,
            awaited: None,
        };
        let awaited = self.awaited.iter().map(|((name, digest), review)| ToolVersion {
            name: name.clone(),
            definition: RawValue::NULL.to_owned(),
            seen_at: review.1,
            shown_to: Vec::new(),
            review: Some(*review),
            awaited: Some(digest.clone()),
        });
        Ok(change
            .put_catalogue(connector, &Vec::from_iter(self.versions().map(stored).chain(awaited)))
            .await?)
    }

    /// Returns how many bytes the organisation's other catalogues leave for this one.
    pub(super) async fn room_in(rows: &mut OrgStore, connector: &ConnectorId) -> Result<usize> {
        Ok(LARGEST_TOGETHER.saturating_sub(rows.other_catalogues_size(connector).await? as usize))
    }

    pub(crate) fn reviewed(&self, tool: &str) -> impl Iterator<Item = (&Arc<Definition>, Effect)> {
        self.tools
            .get(tool)
            .into_iter()
            .flatten()
            .filter_map(|version| Some((&version.definition, version.review?.0)))
    }

    pub(crate) fn has_unreviewed(&self, tool: &str) -> bool {
        self.tools.get(tool).into_iter().flatten().any(|version| version.review.is_none())
    }

    /// Returns the tool as it applies to `viewer`, who is shown the definition with the digest `shown`.
    /// Returns `None` if no definition of the tool is reviewed.
    pub(super) fn reviewed_tool(&self, tool: &str, viewer: &str, shown: &str) -> Option<ReviewedTool> {
        let versions = self.tools.get(tool)?;
        let exact = self.reviewed(tool).find(|(definition, _)| definition.digest == shown);
        let (reviewed, effect) = match exact {
            Some((definition, _)) => (definition, effect_for(versions, viewer, shown)?),
            None => {
                (&last_reviewed(versions)?.definition, self.reviewed(tool).map(|(_, effect)| effect).max()?)
            }
        };
        let is_changed = exact.is_none()
            || versions.iter().any(|version| version.review.is_none() && version.was_shown_to(viewer));
        Some(ReviewedTool {
            name: tool.to_owned(),
            reviewed: reviewed.clone(),
            effect,
            is_changed,
            shown: shown.to_owned(),
        })
    }

    /// Records all the definitions that `viewer` is currently shown. Returns `None` if that leaves the
    /// catalogue unchanged.
    pub(super) fn note(
        &mut self,
        viewer: &str,
        shown: &BTreeMap<String, Definition>,
        room: usize,
    ) -> Option<QueuedTools> {
        let mut is_altered = self.drop_superseded(viewer, shown);
        let mut queued = QueuedTools::default();
        let mut count = self.versions().count();
        let mut bytes =
            self.versions().map(|(_, version)| version.definition.text.get().len()).sum::<usize>();
        for (name, definition) in shown {
            let versions = self.tools.entry(name.clone()).or_default();
            let has_seen_another =
                versions.iter().any(|version| version.shown_to.iter().any(|other| other == viewer));
            match versions.iter_mut().find(|version| version.definition.digest == definition.digest) {
                // The server has gone back to a reviewed definition.
                Some(known)
                    if known.review.is_some()
                        && has_seen_another
                        && !known.was_shown_to(viewer)
                        && known.shown_to.len() < MOST_VIEWERS =>
                {
                    known.shown_to.push(viewer.into());
                }
                Some(known) if known.review.is_some() || known.was_shown_to(viewer) => continue,
                Some(known) => known
                    .shown_to
                    .push(if known.shown_to.len() < MOST_VIEWERS { viewer } else { EVERYONE }.into()),
                None if count >= MOST_VERSIONS || bytes + definition.text.get().len() > room.min(LARGEST) => {
                    continue;
                }
                None => {
                    count += 1;
                    bytes += definition.text.get().len();
                    let review = self.awaited.remove(&(name.clone(), definition.digest.clone()));
                    if review.is_none() && last_reviewed(versions).is_some() {
                        queued.changed.push(name.clone());
                    } else if review.is_none() {
                        queued.new.push(name.clone());
                    }
                    let definition = Arc::new(Definition::stored(definition.text.clone()));
                    versions.push(Version {
                        definition,
                        seen_at: now(),
                        shown_to: vec![viewer.into()],
                        review,
                    });
                }
            }
            is_altered = true;
        }
        self.tools.retain(|_, versions| !versions.is_empty());
        is_altered.then_some(queued)
    }

    /// Removes `viewer` from the versions that it is no longer shown, and drops unreviewed versions that have
    /// no viewer left. Returns whether anything changed.
    ///
    /// A change to a reviewed tool stays in the queue even if the server takes it back.
    fn drop_superseded(&mut self, viewer: &str, shown: &BTreeMap<String, Definition>) -> bool {
        let mut is_altered = false;
        for (name, versions) in &mut self.tools {
            let now = shown.get(name).map(|definition| &definition.digest);
            let is_taken_back = |version: &Version| {
                version.review.is_some() && now.is_none_or(|now| *now == version.definition.digest)
            };
            let keeps_changes = versions.iter().any(is_taken_back);
            let effect_now = versions
                .iter()
                .find(|version| Some(&version.definition.digest) == now)
                .and_then(Version::effect)
                .or_else(|| Some(self.awaited.get(&(name.clone(), now?.clone()))?.0));
            let is_left = |version: &&mut Version| match version.effect() {
                _ if Some(&version.definition.digest) == now => false,
                None => !keeps_changes,
                // A viewer keeps the wider effect when the server moves it to a definition with a milder one.
                Some(effect) => now.is_some() && effect_now.is_none_or(|now| now >= effect),
            };
            for version in versions.iter_mut().filter(is_left) {
                is_altered |= version.shown_to.extract_if(.., |other| other == viewer).count() > 0;
            }
            versions.retain(|version| version.review.is_some() || !version.shown_to.is_empty());
        }
        is_altered
    }

    pub(super) fn versions(&self) -> impl Iterator<Item = (&String, &Version)> {
        self.tools.iter().flat_map(|(name, versions)| versions.iter().map(move |version| (name, version)))
    }
}

/// Returns the widest effect among the reviewed definition `shown` and the definitions that `viewer` has been
/// moved from.
fn effect_for(versions: &[Version], viewer: &str, shown: &str) -> Option<Effect> {
    let exact = versions.iter().find(|version| version.definition.digest == shown)?;
    let reviewed_at = |version: &Version| version.review.map(|(_, at)| at);
    // Database format 1 does not record who is shown a reviewed definition, so for its rows every later review counts.
    let may_be_later = |version: &Version| {
        exact.shown_to.is_empty() && version.shown_to.is_empty() && reviewed_at(version) > reviewed_at(exact)
    };
    let others = versions.iter().filter(|version| version.was_shown_to(viewer) || may_be_later(version));
    others.chain([exact]).filter_map(Version::effect).max()
}

impl Version {
    fn effect(&self) -> Option<Effect> {
        self.review.map(|(effect, _)| effect)
    }

    pub fn was_shown_to(&self, viewer: &str) -> bool {
        self.shown_to.iter().any(|other| other == viewer || other == EVERYONE)
    }
}

pub(super) fn last_reviewed(versions: &[Version]) -> Option<&Version> {
    versions
        .iter()
        .filter(|version| version.review.is_some())
        .max_by_key(|version| version.review.map(|(_, at)| at))
}

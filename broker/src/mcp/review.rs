//! Shows the catalogue to an admin, and applies the admin's decisions to it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{Effect, listed_name};
use lockkeeper_store::sha256_hex;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    Catalogue, ListedSchemas, ReviewError,
    catalogue::{EVERYONE, Version, last_reviewed},
    definition::suggested_effect,
};
use crate::{
    approvals::card::{is_unseen, visible},
    now,
};

/// The effect of each reviewed definition of one tool, by its digest.
pub type ToolReviews = BTreeMap<String, Effect>;

#[derive(Debug, Serialize, ToSchema)]
pub struct ToolReview {
    /// The server's own, without the connector's before it.
    pub name: String,
    /// The name that workers see: with the connector's before it, or an alias where model APIs would refuse that.
    pub listed_as: String,
    pub state: ReviewState,
    /// It changes with any of the tool's definitions and reviews.
    pub revision: String,
    /// The definition that has waited longest for review, or else the one that was reviewed last.
    #[serde(flatten)]
    pub foremost: DefinitionView,
    /// Its other definitions, reviewed or not.
    pub others: Vec<DefinitionView>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReviewState {
    /// Hidden from workers.
    New,
    Approved,
    /// It asks, for the credentials that have been shown the change.
    Changed,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct DefinitionView {
    pub digest: String,
    /// As an admin has stated it. Null until then.
    pub effect: Option<Effect>,
    /// By the server's annotations, which prove nothing.
    pub suggested_effect: Effect,
    /// All that the server said of the tool.
    #[schema(value_type = Object)]
    pub definition: Value,
    /// From the definition that was reviewed last.
    pub differences: Vec<DefinitionDifference>,
    /// What is doubtful in it, and what workers are shown otherwise.
    pub warnings: Vec<String>,
    /// Whose credentials it has been shown to while unreviewed: actors, `organisation`, or `*` for many more.
    pub shown_to: Vec<String>,
    /// It is a change that waits for review, and the server has gone back to a reviewed definition for all of those.
    pub taken_back: bool,
    #[schema(value_type = String, format = DateTime)]
    pub seen_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub reviewed_at: Option<Timestamp>,
}

#[derive(Debug, PartialEq, Serialize, ToSchema)]
pub struct DefinitionDifference {
    /// A JSON pointer into the definition.
    pub at: String,
    /// Left out for something that is new.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

impl Catalogue {
    /// Returns the tools' names in sorted order.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tools.keys()
    }

    pub fn view(&self, connector: &str, tool: &str) -> Option<ToolReview> {
        let versions = self.tools.get(tool)?;
        let reviewed = last_reviewed(versions);
        let waiting = versions.iter().find(|version| version.review.is_none());
        let state = match (reviewed, waiting) {
            (None, _) => ReviewState::New,
            (_, None) => ReviewState::Approved,
            _ => ReviewState::Changed,
        };
        let foremost = waiting.or(reviewed)?;
        let before = reviewed.map(|reviewed| reviewed.definition.value());
        let others =
            versions.iter().filter(|version| version.definition.digest != foremost.definition.digest);
        Some(ToolReview {
            name: tool.to_owned(),
            listed_as: listed_name(&format!("{connector}_{tool}")).into_owned(),
            state,
            revision: revision(versions),
            foremost: foremost.view(before.as_ref(), versions),
            others: others.map(|version| version.view(before.as_ref(), versions)).collect(),
        })
    }

    /// Returns a digest of all the tools that have a definition waiting for review, or `None` if none is waiting.
    pub fn queue_digest(&self) -> Option<String> {
        let waiting = self.tools.values().filter(|all| all.iter().any(|version| version.review.is_none()));
        let revisions: String = waiting.map(|versions| revision(versions)).collect();
        (!revisions.is_empty()).then(|| sha256_hex(&revisions))
    }

    /// Refuses a decision that was made on an earlier revision of the tool.
    pub fn check_revision(&self, tool: &str, read: Option<&str>) -> Result<(), ReviewError> {
        let versions = self.tools.get(tool).ok_or_else(|| no_such_tool(tool))?;
        if read.is_some_and(|read| read != revision(versions)) {
            return Err(ReviewError::StaleRevision(tool.to_owned()));
        }
        Ok(())
    }

    /// Approves the definition `digest` with `effect`, and drops the tool's other reviewed definitions that
    /// nobody is shown any more.
    ///
    /// A reviewed definition can be given another effect, but not while the tool has an unreviewed
    /// definition, which the admin may not have seen.
    pub fn review(&mut self, tool: &str, digest: &str, effect: Effect) -> Result<(), ReviewError> {
        let has_unreviewed = self.has_unreviewed(tool);
        let version = self.versions_of(tool)?.iter_mut().find(|version| version.definition.digest == digest);
        let version = version.filter(|version| version.review.is_none() || !has_unreviewed);
        version.ok_or(ReviewError::StaleDigest)?.approve(effect);
        self.drop_replaced(tool, digest)
    }

    /// Approves every definition that is waiting, or none of them. A definition's effect is looked up in
    /// `effects` by its digest, then by its tool's name, and is `otherwise` if neither is there. Returns the
    /// tool, digest and effect of each approved definition.
    pub fn review_all(
        &mut self,
        digest: &str,
        effects: &BTreeMap<String, Effect>,
        otherwise: Option<Effect>,
    ) -> Result<Vec<(String, String, Effect)>, ReviewError> {
        if self.queue_digest().as_deref() != Some(digest) {
            return Err(ReviewError::StaleDigest);
        }
        let is_digest =
            |name: &String| self.versions().any(|(_, version)| version.definition.digest == *name);
        if let Some(unknown) = effects.keys().find(|name| !self.tools.contains_key(*name) && !is_digest(name))
        {
            return Err(no_such_tool(unknown));
        }
        let mut reviewed = Vec::new();
        for (tool, version) in self.versions().filter(|(_, version)| version.review.is_none()) {
            let digest = &version.definition.digest;
            let effect = effects.get(digest).or(effects.get(tool)).copied().or(otherwise);
            reviewed.push((
                tool.clone(),
                digest.clone(),
                effect.ok_or_else(|| ReviewError::NoEffect(tool.clone()))?,
            ));
        }
        for (tool, digest, effect) in &reviewed {
            self.review(tool, digest, *effect)?;
        }
        Ok(reviewed)
    }

    /// Removes a definition, reviewed or not. If the server still shows the definition, it joins the queue again.
    pub fn forget(&mut self, tool: &str, digest: &str) -> Result<(), ReviewError> {
        let forgotten =
            self.versions_of(tool)?.extract_if(.., |version| version.definition.digest == digest).count();
        self.tools.retain(|_, versions| !versions.is_empty());
        if forgotten > 0 { Ok(()) } else { Err(ReviewError::StaleDigest) }
    }

    /// Withdraws every approval of a tool, and returns the digests of those definitions. A definition that is
    /// still shown waits for review again.
    pub fn withdraw(&mut self, tool: &str) -> Result<Vec<String>, ReviewError> {
        let withdrawn = self.reviews().remove(tool).unwrap_or_default();
        if withdrawn.is_empty() && !self.tools.contains_key(tool) {
            return Err(no_such_tool(tool));
        }
        self.set_reviews(tool, &ToolReviews::new());
        Ok(withdrawn.into_keys().collect())
    }

    /// Returns the reviews of each tool that has any, whether or not the server has shown those definitions.
    pub fn reviews(&self) -> BTreeMap<String, ToolReviews> {
        let shown = self
            .versions()
            .filter_map(|(tool, version)| Some((tool, &version.definition.digest, version.review?.0)));
        let awaited = self.awaited.iter().map(|((tool, digest), (effect, _))| (tool, digest, *effect));
        let mut reviews = BTreeMap::<_, ToolReviews>::new();
        for (tool, digest, effect) in shown.chain(awaited) {
            reviews.entry(tool.clone()).or_default().insert(digest.clone(), effect);
        }
        reviews
    }

    /// Makes `wanted` the tool's only reviews. A definition that the server has not shown is approved when it does.
    pub fn set_reviews(&mut self, tool: &str, wanted: &ToolReviews) {
        let mut unseen = wanted.clone();
        if let Some(versions) = self.tools.get_mut(tool) {
            for version in versions.iter_mut() {
                match unseen.remove(&version.definition.digest) {
                    Some(effect) if version.review.is_some_and(|review| review.0 == effect) => {}
                    Some(effect) => version.approve(effect),
                    None => version.review = None,
                }
            }
            versions.retain(|version| version.review.is_some() || !version.shown_to.is_empty());
            if versions.is_empty() {
                self.tools.remove(tool);
            }
        }
        self.awaited.retain(|(name, _), _| name != tool);
        let awaited = unseen.into_iter().map(|(digest, effect)| ((tool.to_owned(), digest), (effect, now())));
        self.awaited.extend(awaited);
    }

    /// Drops the reviewed definitions that `approved` has replaced for all their viewers. If they were kept,
    /// a server could go back to a definition that was approved with a milder effect.
    fn drop_replaced(&mut self, tool: &str, approved: &str) -> Result<(), ReviewError> {
        let versions = self.versions_of(tool)?;
        let is_approved = |version: &Version| version.definition.digest == approved;
        let viewers =
            versions.iter().find(|version| is_approved(version)).map(|version| version.shown_to.clone());
        for older in versions.iter_mut().filter(|version| version.review.is_some() && !is_approved(version)) {
            older.shown_to.retain(|viewer| !viewers.iter().flatten().any(|moved| moved == viewer));
        }
        versions.retain(|version| !version.shown_to.is_empty() || is_approved(version));
        Ok(())
    }

    fn versions_of(&mut self, tool: &str) -> Result<&mut Vec<Version>, ReviewError> {
        self.tools.get_mut(tool).ok_or_else(|| no_such_tool(tool))
    }
}

fn revision(versions: &[Version]) -> String {
    let states = versions.iter().map(|version| {
        let effect = version.review.map_or("", |(effect, _)| effect.as_str());
        format!("{} {effect} {};", version.definition.digest, version.is_taken_back(versions))
    });
    sha256_hex(String::from_iter(states))
}

fn no_such_tool(tool: &str) -> ReviewError {
    ReviewError::NoSuchTool(tool.chars().take(128).collect())
}

impl Version {
    fn approve(&mut self, effect: Effect) {
        self.review = Some((effect, now()));
        // Viewers are removed by name, so nothing would ever remove `EVERYONE` from a reviewed version.
        self.shown_to.retain(|viewer| viewer != EVERYONE);
    }

    fn is_taken_back(&self, all: &[Self]) -> bool {
        let is_back =
            |viewer: &String| all.iter().any(|other| other.review.is_some() && other.was_shown_to(viewer));
        self.review.is_none() && self.shown_to.iter().all(is_back)
    }

    fn view(&self, reviewed: Option<&Value>, all: &[Self]) -> DefinitionView {
        let definition = self.definition.value();
        let mut differences = Vec::new();
        if reviewed.is_some() && self.review.is_none() {
            compare(String::new(), reviewed, Some(&definition), &mut differences);
        }
        let hides = self.definition.text.get().chars().any(is_unseen);
        let mut warnings =
            Vec::from_iter(hides.then(|| "It holds invisible characters, which a model would read.".into()));
        warnings.extend(ListedSchemas::of(&definition).notes.iter().map(|note| visible(note)));
        DefinitionView {
            digest: self.definition.digest.clone(),
            effect: self.review.map(|(effect, _)| effect),
            suggested_effect: suggested_effect(&definition),
            definition,
            differences,
            warnings,
            shown_to: if self.review.is_none() { self.shown_to.clone() } else { Vec::new() },
            taken_back: self.is_taken_back(all),
            seen_at: self.seen_at,
            reviewed_at: self.review.map(|(_, at)| at),
        }
    }
}

/// Collects the differences under the JSON pointer `at`. An object with a long pointer is reported whole,
/// because the pointer would otherwise be repeated for everything inside it.
fn compare(
    at: String,
    before: Option<&Value>,
    after: Option<&Value>,
    differences: &mut Vec<DefinitionDifference>,
) {
    match (before, after) {
        _ if before == after => {}
        (Some(Value::Object(before)), Some(Value::Object(after))) if at.len() <= 128 => {
            for name in before.keys().chain(after.keys().filter(|name| !before.contains_key(*name))) {
                let at = format!("{at}/{}", name.replace('~', "~0").replace('/', "~1"));
                compare(at, before.get(name), after.get(name), differences);
            }
        }
        _ => differences.push(DefinitionDifference { at, before: before.cloned(), after: after.cloned() }),
    }
}

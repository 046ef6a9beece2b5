//! Describes what a request does, for the rules that must read its body to know.

pub(crate) mod graphql;
pub(crate) mod push;
pub(crate) mod refs;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::{graphql::Operations, push::Push};
use crate::{RefUpdate, record::redact::redact, text::words};

/// The most refs, and the most mutations, that one record names.
const MOST_RECORDED: usize = 100;

/// A kind of request whose body a rule can read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContentKind {
    Push,
    Graphql,
}

/// What a request has turned out to do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Content {
    Push(Push),
    /// A push whose commands cannot be judged, and why. No rule allows it, and no person is asked about it.
    UnreadablePush(&'static str),
    Graphql(Operations),
}

words! {
    /// What a GraphQL request holds.
    GraphqlKind { Query = "query", Mutation = "mutation", Unknown = "unknown" }
}

/// The part of a request's content that its records keep.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ContentFacts {
    /// The refs that a git push moves: the first 100, if there are more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refs: Option<Vec<RefUpdate>>,
    /// How many more refs it moves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refs_left_out: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub graphql: Option<GraphqlKind>,
    /// The top-level fields of a GraphQL request's mutations.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mutations: Vec<String>,
}

impl Content {
    /// Returns what a record may say of the content. The sandbox chose the names, so they are redacted and cut.
    pub fn facts(&self) -> ContentFacts {
        let recorded = |name: &String| redact(name).chars().take(255).collect();
        let none = ContentFacts::default();
        match self {
            Self::Push(Push { updates, .. }) => {
                let listed = updates.iter().take(MOST_RECORDED);
                let refs = listed.map(|update| RefUpdate { name: recorded(&update.name), ..update.clone() });
                let refs_left_out = updates.len().checked_sub(MOST_RECORDED).filter(|more| *more > 0);
                ContentFacts { refs: Some(refs.collect()), refs_left_out, ..none }
            }
            Self::UnreadablePush(_) => none,
            Self::Graphql(Operations::Queries) => ContentFacts { graphql: Some(GraphqlKind::Query), ..none },
            Self::Graphql(Operations::Unknown(_)) => {
                ContentFacts { graphql: Some(GraphqlKind::Unknown), ..none }
            }
            Self::Graphql(Operations::Mutations(names)) => ContentFacts {
                graphql: Some(GraphqlKind::Mutation),
                mutations: names.iter().take(MOST_RECORDED).map(recorded).collect(),
                ..none
            },
        }
    }
}

impl ContentFacts {
    /// Rebuilds as much of the content as rules judge. Returns `None` if the record does not say.
    pub fn content(&self) -> Option<Content> {
        if let Some(updates) = &self.refs {
            return Some(Content::Push(Push { updates: updates.clone(), ..Push::default() }));
        }
        Some(Content::Graphql(match self.graphql? {
            GraphqlKind::Query => Operations::Queries,
            GraphqlKind::Mutation => Operations::Mutations(self.mutations.clone()),
            GraphqlKind::Unknown => graphql::UNREADABLE,
        }))
    }
}

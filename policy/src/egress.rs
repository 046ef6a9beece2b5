//! Decides where a sandbox may connect and what it may send there, and defines the rules and the reasons for refusal.

pub(crate) mod ask;
pub(crate) mod content;
pub(crate) mod decide;
pub(crate) mod denial;
mod index;
pub(crate) mod lists;
pub(crate) mod packages;
pub(crate) mod path;
pub(crate) mod pattern;
pub(crate) mod request;
pub(crate) mod rule;

//! Merges two admins' edits of one policy.
//!
//! Each edit either takes effect or is reported as part of a conflict. Conflicts are found by comparing what the
//! policies decide, since two edits of different lines can still cancel each other.

mod egress;
mod probes;
mod tools;

use serde_json::{Value, json};

use super::difference::only_in;
use crate::{Difference, Lists, Policy};

/// The result of a three-way merge of policies.
pub struct Merge {
    /// The merged policy. Where there is a conflict, it has our edits and not theirs.
    pub policy: Value,
    /// The edits of each side that cannot all take effect, as differences from the base. Empty if nothing conflicts.
    pub our_conflicts: Vec<Difference>,
    pub their_conflicts: Vec<Difference>,
}

/// One section of a policy, merged.
struct Merged<T> {
    section: T,
    /// The base, with only those edits of each side that are in conflict.
    our_conflicts: T,
    their_conflicts: T,
}

impl Merge {
    /// Merges `ours` and `theirs`, which are both edits of `base`. `ours` may hold redundant rules. Those rules count,
    /// since `theirs` may have removed the rules that cover them.
    pub fn of(base: &Policy, ours: &Policy, theirs: &Policy, lists: &Lists) -> Self {
        let egress = egress::merge(&base.egress, &ours.egress, &theirs.egress, lists);
        let mcp = egress::merge(&base.mcp.egress, &ours.mcp.egress, &theirs.mcp.egress, lists);
        let tools = tools::merge(&base.tools, &ours.tools, &theirs.tools);
        let with = |rest: &Policy, egress, mcp, tools| Policy {
            egress,
            mcp: crate::Mcp { egress: mcp },
            tools,
            ..rest.clone()
        };
        let mut merge = Self {
            policy: with(theirs, egress.section, mcp.section, tools.section).in_full(),
            our_conflicts: with(base, egress.our_conflicts, mcp.our_conflicts, tools.our_conflicts)
                .differences_from(base),
            their_conflicts: with(base, egress.their_conflicts, mcp.their_conflicts, tools.their_conflicts)
                .differences_from(base),
        };
        let is_merged = |field: &str| {
            ["egress.", "mcp.egress.", "tools."].iter().any(|part| field.starts_with(part))
                && !matches!(field, "egress.unlisted" | "egress.wait")
        };
        for difference in ours.differences_from(base).into_iter().filter(|edit| !is_merged(&edit.field)) {
            merge.apply(difference);
        }
        merge
    }

    pub fn has_conflicts(&self) -> bool {
        !self.our_conflicts.is_empty() || !self.their_conflicts.is_empty()
    }

    /// Applies our edit of a setting whose meaning does not depend on any other setting.
    fn apply(&mut self, ours: Difference) {
        match self.policy.pointer_mut(&format!("/{}", ours.field.replace('.', "/"))) {
            Some(Value::Array(items)) => {
                *items = [only_in(items, &ours.removed), only_in(&ours.added, items)].concat();
            }
            Some(value) => {
                let theirs = std::mem::replace(value, json!(ours.added.first()));
                if !ours.removed.contains(&theirs) && !ours.added.contains(&theirs) {
                    let field = ours.field.clone();
                    self.their_conflicts.push(Difference {
                        field,
                        removed: ours.removed.clone(),
                        added: vec![theirs],
                    });
                    self.our_conflicts.push(ours);
                }
            }
            None => {}
        }
    }
}

/// Returns a text that matches both patterns, in which `*` stands for any text. Returns `None` if a pattern has no
/// star, or if no text matches both.
fn fitting_both(one: &str, other: &str) -> Option<String> {
    fn parts(pattern: &str) -> Option<(&str, &str, &str)> {
        let (first, rest) = pattern.split_once('*')?;
        let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
        Some((first, middle, last))
    }
    let (first, middle, last) = parts(one)?;
    let (other_first, other_middle, other_last) = parts(other)?;
    let start = [first, other_first]
        .into_iter()
        .find(|start| start.starts_with(first) && start.starts_with(other_first))?;
    let end = [last, other_last].into_iter().find(|end| end.ends_with(last) && end.ends_with(other_last))?;
    Some(format!("{start}*{middle}{other_middle}{end}").replace('*', "w"))
}

#[cfg(test)]
mod tests;

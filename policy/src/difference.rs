//! How two policies differ, and how two people's changes to one are put together.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::Policy;

/// The one list whose order matters. Every other is a set.
const ORDERED: &str = "tools.rules";

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    /// Such as `egress.allow`.
    pub field: String,
    /// The old value, or a list's entries that have gone. `tools.rules` is given whole, since its order matters.
    #[schema(value_type = Vec<Value>)]
    pub removed: Vec<Value>,
    #[schema(value_type = Vec<Value>)]
    pub added: Vec<Value>,
}

impl Policy {
    pub fn differences_from(&self, before: &Self) -> Vec<Difference> {
        let mut differences = Vec::new();
        compare("", &json!(before), &json!(self), &mut differences);
        differences
    }

    /// `theirs`, with each change that leads from `base` to this, and the fields where that undoes a change of theirs.
    pub fn rebased(&self, base: &Self, theirs: &Self) -> (Value, Vec<String>) {
        let (mut merged, mut clashes) = (json!(theirs), Vec::new());
        for Difference { field, removed, added } in self.differences_from(base) {
            match merged.pointer_mut(&format!("/{}", field.replace('.', "/"))) {
                Some(Value::Array(items)) if field == ORDERED => {
                    let is_reordered = common(items, &removed) != common(&removed, items);
                    *items = merged_in_order(&removed, added, items);
                    clashes.extend(is_reordered.then_some(field));
                }
                Some(Value::Array(items)) => {
                    *items = [only_in(items, &removed), only_in(&added, items)].concat()
                }
                Some(value) => {
                    clashes.extend((!removed.contains(value) && !added.contains(value)).then_some(field));
                    *value = added.into_iter().next().unwrap_or_default();
                }
                None => {}
            }
        }
        (merged, clashes)
    }
}

/// Each rule that they have added stays right behind the one that it follows there, or first.
fn merged_in_order(base: &[Value], ours: Vec<Value>, theirs: &[Value]) -> Vec<Value> {
    let (mut merged, mut at) = (only_in(&ours, &only_in(base, theirs)), 0);
    for rule in theirs {
        match merged.iter().position(|known| known == rule) {
            Some(place) => at = place + 1,
            None if base.contains(rule) => {}
            None => {
                merged.insert(at, rule.clone());
                at += 1;
            }
        }
    }
    merged
}

fn common(these: &[Value], those: &[Value]) -> Vec<Value> {
    only_in(these, &only_in(these, those))
}

fn compare(field: &str, before: &Value, after: &Value, differences: &mut Vec<Difference>) {
    let (removed, added) = match (before, after) {
        _ if before == after => return,
        (Value::Object(before), Value::Object(after)) => {
            for (key, value) in after {
                let inner = if field.is_empty() { key.clone() } else { format!("{field}.{key}") };
                compare(&inner, before.get(key).unwrap_or(&Value::Null), value, differences);
            }
            return;
        }
        (Value::Array(before), Value::Array(after)) if field == ORDERED => (before.clone(), after.clone()),
        (Value::Array(before), Value::Array(after)) => (only_in(before, after), only_in(after, before)),
        _ => (vec![before.clone()], vec![after.clone()]),
    };
    if removed != added {
        differences.push(Difference { field: field.to_owned(), removed, added });
    }
}

fn only_in(these: &[Value], those: &[Value]) -> Vec<Value> {
    let those: HashSet<_> = those.iter().collect();
    these.iter().filter(|item| !those.contains(item)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(value: Value) -> Policy {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn two_peoples_changes_both_stand() {
        let base = policy(json!({"egress": {"allow": ["a.test", "b.test", "c.test"]}}));
        let ours =
            json!({"egress": {"allow": ["b.test", "c.test", "d.test", "e.test"]}, "limits": {"calls": 1}});
        let theirs = json!({
            "egress": {"mode": "open", "allow": ["a.test", "c.test", "e.test", "f.test"]},
            "limits": {"calls": 2, "approvals": 2},
            "tools": {"rules": [{"match": "*", "action": "off"}]},
        });
        let mut expected = theirs.clone();
        expected["egress"]["allow"] = json!(["c.test", "e.test", "f.test", "d.test"]);
        expected["limits"]["calls"] = json!(1);
        let (merged, clashes) = policy(ours).rebased(&base, &policy(theirs));
        assert_eq!((policy(merged), clashes), (policy(expected), vec!["limits.calls".into()]));
    }

    #[test]
    fn tool_rules_merge_in_order_and_clash_only_where_they_have_been_reordered() {
        let with = |names: &str| {
            policy(
                json!({"tools": {"rules": Vec::from_iter(names.chars().map(|name| json!({"match": name, "action": "off"})))}}),
            )
        };
        for (ours, theirs, expected, clashes) in
            [("abcx", "yabc", "yabcx", 0), ("bxc", "aby", "byx", 0), ("abcx", "bac", "abcx", 1)]
        {
            let (merged, found) = with(ours).rebased(&with("abc"), &with(theirs));
            assert_eq!((policy(merged), found.len()), (with(expected), clashes), "{ours} {theirs}");
        }
    }

    #[test]
    fn only_the_order_of_tool_rules_is_a_difference() {
        let with = |[one, other]: [&str; 2]| {
            let rules = [one, other].map(|name| json!({"match": name, "action": "off"}));
            policy(json!({"egress": {"allow": [one, other]}, "tools": {"rules": rules}}))
        };
        let differences = with(["a.test", "b.test"]).differences_from(&with(["b.test", "a.test"]));
        assert_eq!(Vec::from_iter(differences.iter().map(|difference| &difference.field)), ["tools.rules"]);
    }
}

//! Lists the differences between two policies, or two other documents.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::Policy;

/// The lists whose order matters, in a policy and in a secret. Every other list is a set.
const ORDERED: [&str; 2] = ["tools.rules", "regions"];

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

impl Difference {
    /// Compares two JSON objects, field by field.
    pub fn between(before: &Value, after: &Value) -> Vec<Self> {
        let mut differences = Vec::new();
        compare("", before, after, &mut differences);
        differences
    }
}

impl Policy {
    pub fn differences_from(&self, before: &Self) -> Vec<Difference> {
        Difference::between(&before.in_full(), &self.in_full())
    }

    /// Returns the policy as JSON with every key, including those that a stored policy leaves out at their defaults.
    pub fn in_full(&self) -> Value {
        let mut value = json!(self);
        if let Some(Value::Object(limits)) = value.get_mut("limits") {
            limits.insert("buffered".into(), json!(self.limits.buffered));
        }
        if let Some(Value::Object(egress)) = value.get_mut("egress") {
            egress.insert("unlisted".into(), json!(self.egress.unlisted));
            egress.insert("wait".into(), json!(self.egress.wait));
        }
        value
    }
}

fn compare(field: &str, before: &Value, after: &Value, differences: &mut Vec<Difference>) {
    let (removed, added) = match (before, after) {
        _ if before == after => return,
        (Value::Object(before), Value::Object(after)) => {
            for key in after.keys().chain(before.keys().filter(|key| !after.contains_key(*key))) {
                let [before, after] = [before, after].map(|fields| fields.get(key).unwrap_or(&Value::Null));
                let inner = if field.is_empty() { key.clone() } else { format!("{field}.{key}") };
                compare(&inner, before, after, differences);
            }
            return;
        }
        (Value::Array(before), Value::Array(after)) if ORDERED.contains(&field) => {
            (before.clone(), after.clone())
        }
        (Value::Array(before), Value::Array(after)) => (only_in(before, after), only_in(after, before)),
        _ => (vec![before.clone()], vec![after.clone()]),
    };
    if removed != added {
        differences.push(Difference { field: field.to_owned(), removed, added });
    }
}

pub(crate) fn only_in(these: &[Value], those: &[Value]) -> Vec<Value> {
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
    fn going_back_to_a_default_that_is_not_stored_is_a_difference() {
        let differences =
            Policy::default().differences_from(&policy(json!({"limits": {"buffered": "1MiB"}})));
        assert_eq!((differences.len(), &differences[0].added), (1, &vec![json!("64MiB")]));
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

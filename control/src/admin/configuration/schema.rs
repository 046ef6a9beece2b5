//! Describes the files of `lockkeeper apply` as a JSON Schema, from the types that read them.

use lockkeeper_policy::Policy;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{
    Configuration,
    wanted::{WantedWebhook, WrittenReview},
};
use crate::{NewConnector, NewList, NewSecret};

pub fn configuration_schema() -> Value {
    let mut types = Map::new();
    let policy = define::<Policy>(&mut types);
    let list = define::<NewList>(&mut types);
    let secret = define::<NewSecret>(&mut types);
    let connector = define::<NewConnector>(&mut types);
    let webhook = define::<WantedWebhook>(&mut types);
    let review = define::<WrittenReview>(&mut types);

    let reference = json!({"$ref": "#/$defs/Reference"});
    let text_or_reference = json!({"anyOf": [{"type": "string"}, reference]});
    for fields in types.values_mut().filter_map(|schema| schema.get_mut("properties")?.as_object_mut()) {
        if !fields.contains_key("client_secret") && !fields.contains_key("min_severity") {
            continue;
        }
        for (name, field) in fields.iter_mut() {
            match name.as_str() {
                "headers" => replace(field, &by_name(reference.clone())),
                "url" | "access_key_id" => replace(field, &text_or_reference),
                name if Configuration::CONFIDENTIAL.contains(&name) => replace(field, &reference),
                _ => {}
            }
        }
        if fields.contains_key("headers") {
            fields.insert(
                "reviews".into(),
                by_name(json!({"anyOf": [review, {"type": "array", "items": review}]})),
            );
        }
    }
    let file =
        only("file", json!({"type": "string", "description": "A file's path, from this file's folder."}));
    let variable = only("env", json!({"type": "string", "description": "The name of a variable."}));
    let stored = only("stored", json!({"const": true, "description": "The stored value stays."}));
    types.insert("Reference".into(), json!({"oneOf": [variable, file, stored]}));
    types.sort_keys();

    let rules = json!({"type": "array", "items": {"$ref": "#/$defs/Rule"}});
    let list_file = json!({
        "type": "object",
        "properties": {"file": {"type": "string"}, "deny_only": {"type": "boolean"}},
        "required": ["file"],
        "additionalProperties": false,
    });
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A file for lockkeeper apply",
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "policy": policy,
            "lists": by_name(json!({"anyOf": [rules, list, list_file]})),
            "secrets": by_name(secret),
            "connectors": by_name(connector),
            "webhooks": by_name(webhook),
        },
        "$defs": types,
    })
}

/// Adds the schemas of `T` and of all that it refers to, and returns a reference to `T`.
fn define<T: ToSchema>(types: &mut Map<String, Value>) -> Value {
    let mut found = vec![(T::name().into_owned(), T::schema())];
    T::schemas(&mut found);
    for (name, schema) in found {
        let text = json!(schema).to_string().replace("#/components/schemas/", "#/$defs/");
        types.insert(name, serde_json::from_str(&text).unwrap_or_default());
    }
    json!({"$ref": format!("#/$defs/{}", T::name())})
}

/// Gives a field another schema, and keeps its description.
fn replace(field: &mut Value, with: &Value) {
    if let Some((field, with)) = field.as_object_mut().zip(with.as_object()) {
        field.retain(|keyword, _| keyword == "description");
        field.extend(with.clone());
    }
}

fn by_name(item: Value) -> Value {
    json!({"type": "object", "additionalProperties": item})
}

fn only(key: &str, value: Value) -> Value {
    json!({"type": "object", "properties": {key: value}, "required": [key], "additionalProperties": false})
}

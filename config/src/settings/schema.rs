//! Describes the settings file as a JSON Schema, from the types that read it.

use std::{borrow::Cow, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::Settings;

impl Settings {
    pub fn schema() -> Value {
        schema_for!(Self).into()
    }
}

/// Stands for a type that the API's document describes already. That description must refer to no other.
pub(super) struct Described<T>(PhantomData<T>);

/// Stands for one address, or a list of them.
pub(super) struct OneOrMany;

/// Stands for the operator's lists, each of which is its rules or the name of a file.
pub(super) struct WrittenLists;

impl<T: ToSchema> JsonSchema for Described<T> {
    fn schema_name() -> Cow<'static, str> {
        T::name()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json!(T::schema()).try_into().unwrap_or_default()
    }
}

impl JsonSchema for OneOrMany {
    fn schema_name() -> Cow<'static, str> {
        "Addresses".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
    }
}

impl JsonSchema for WrittenLists {
    fn schema_name() -> Cow<'static, str> {
        "Lists".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let list = json!({"type": ["string", "array"], "items": {"type": ["string", "object"]}});
        json_schema!({"type": "object", "additionalProperties": list})
    }
}

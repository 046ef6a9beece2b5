//! The layer that makes SQLite and PostgreSQL look alike: connections, migrations and the schema.

mod arrays;
pub(crate) mod damage;
pub(crate) mod db;
pub(crate) mod open;
pub(crate) mod postgres;
pub(crate) mod schema;

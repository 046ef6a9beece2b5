//! Provides the checks and macros shared by every value that people type.

/// Why a typed value was not accepted, and what to write in its place.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns an [`Invalid`] with a formatted message from the enclosing function.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)+) => {
        return Err($crate::Invalid(format!($($message)+)).into())
    };
}

/// Serialises a type as the text of its `Display`, and reads it back with its `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Declares an enum whose values are fixed words, read in any letter case.
// `$word` is a `tt`, because a `literal` would hide the word from the OpenAPI schema.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:tt),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word),+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match Self::ALL.iter().find(|known| known.as_str().eq_ignore_ascii_case(text.trim())) {
                    Some(known) => Ok(*known),
                    None => $crate::invalid!("{text:?} is not known here; write one of: {}", [$($word),+].join(", ")),
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::text::Word)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use words;

/// Reads one of a fixed set of words.
pub(crate) struct Word;

impl serde::de::Visitor<'_> for Word {
    type Value = String;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a word")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    /// Tools that follow YAML 1.1 turn a bare `off` into `false` on their way to JSON.
    fn visit_bool<E>(self, value: bool) -> Result<String, E> {
        Ok(if value { "true" } else { "off" }.to_owned())
    }
}

/// Whether `text` matches `pattern`, in which each `*` stands for any text.
pub(crate) fn matches_pattern(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
}

/// Accepts a name that is safe in a URL path, a grant and a file name.
pub fn check_name(name: &str) -> Result<(), Invalid> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if name.len() > 64 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.bytes().all(allowed)
    {
        invalid!(
            "write 1 to 64 letters, digits, dots, hyphens or underscores, starting with a letter or digit"
        );
    }
    Ok(())
}

/// Accepts free text of one line.
pub fn check_text(text: &str, max_bytes: usize) -> Result<(), Invalid> {
    if text.trim().is_empty() || text.len() > max_bytes || text.chars().any(char::is_control) {
        invalid!("write 1 to {max_bytes} bytes of text on one line");
    }
    Ok(())
}

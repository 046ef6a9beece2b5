//! Parses and prints sizes and lengths of time, as people write them.

use std::{fmt, marker::PhantomData, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{OneOfBuilder, RefOr, Schema},
};

use crate::{Invalid, invalid};

/// A number of bytes: `1048576` or `"1MiB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A length of time from a millisecond to ten years: `"90s"`, `"1h 30m"`, or a number of seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HumanDuration(Duration);

impl HumanDuration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// Parses how long something lasts. Refuses a text such as `6M`, which may well mean months here rather than
    /// minutes.
    pub fn parse_lifetime(text: &str) -> Result<Self, Invalid> {
        let number =
            text.trim().strip_suffix('M').map(str::trim_end).filter(|number| number.parse::<u64>().is_ok());
        if let Some(number) = number {
            invalid!("{text:?} could be minutes or months; write {number} minutes or {number} months");
        }
        text.parse()
    }

    pub const fn duration(self) -> Duration {
        self.0
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.as_u64())),
            Err(_) => invalid!("{text:?} is not a size; write a number of bytes, or one such as 10MiB"),
        }
    }
}

impl FromStr for HumanDuration {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // The text is parsed in lower case, so that `5M` is never five months.
        let lower = text.trim().to_ascii_lowercase();
        let Ok(duration) =
            lower.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(&lower))
        else {
            invalid!("{text:?} is not a length of time; write one such as 90s, 5m, 1h or 30d");
        };
        if !(Duration::from_millis(1)..=Duration::from_secs(3653 * 86_400)).contains(&duration) {
            invalid!("write a length of time from 1ms to 3653d");
        }
        Ok(Self(duration))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
        in_largest_unit(f, self.0.into(), &units, "B")
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
        in_largest_unit(f, self.0.as_millis(), &units, if self.0.is_zero() { "s" } else { "ms" })
    }
}

/// Prints `value` in the largest unit that divides it exactly, so that the text reads back as the same value.
fn in_largest_unit(
    f: &mut fmt::Formatter<'_>,
    value: u128,
    units: &[(u128, &str)],
    least: &str,
) -> fmt::Result {
    match units.iter().find(|(size, _)| value > 0 && value.is_multiple_of(*size)) {
        Some((size, unit)) => write!(f, "{}{unit}", value / size),
        None => write!(f, "{value}{least}"),
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0 > 0 && self.0.is_multiple_of(1024) {
            serializer.collect_str(self)
        } else {
            serializer.serialize_u64(self.0)
        }
    }
}

impl Serialize for HumanDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

struct NumberOrText<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = Invalid>> de::Visitor<'_> for NumberOrText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

macro_rules! number_or_text {
    ($type:ty, $schema:literal, $expecting:literal) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(NumberOrText($expecting, PhantomData))
            }
        }

        impl PartialSchema for $type {
            fn schema() -> RefOr<Schema> {
                OneOfBuilder::new()
                    .item(u64::schema())
                    .item(String::schema())
                    .description(Some($expecting))
                    .into()
            }
        }

        impl ToSchema for $type {
            fn name() -> std::borrow::Cow<'static, str> {
                $schema.into()
            }
        }
    };
}

number_or_text!(Size, "Size", "a number of bytes, or a size such as 10MiB");
number_or_text!(HumanDuration, "Span", "a number of seconds, or a length of time such as 90s");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_read_as_typed_and_are_written_exactly() {
        for (typed, written) in
            [("10MiB", "10MiB"), ("10 mib", "10MiB"), ("1.5GiB", "1536MiB"), ("1MB", "1000000B")]
        {
            assert_eq!(typed.parse::<Size>().unwrap().to_string(), written);
        }
        for (typed, written) in
            [("90s", "90s"), ("90", "90s"), ("5M", "5m"), ("1h 30m", "90m"), ("30 days", "30d")]
        {
            assert_eq!(typed.parse::<HumanDuration>().unwrap().to_string(), written);
        }
        assert!(["lots", "-1", "1,5GiB", ""].iter().all(|typed| typed.parse::<Size>().is_err()));
        assert!(["soon", "0s", "-5m", "99999d"].iter().all(|typed| typed.parse::<HumanDuration>().is_err()));
    }
}

//! Reads the `traceparent` header of W3C Trace Context, which ties a request's record to the sandbox's own trace.

use std::fmt;

use serde::{Serialize, Serializer};

/// The ids of a trace and of a span in it. Neither is zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TraceParent {
    pub trace: u128,
    pub span: u64,
    pub flags: u8,
}

impl TraceParent {
    /// Reads version 00 and no other, so that a record can hold nothing but the ids.
    pub fn read(text: &str) -> Option<Self> {
        let mut parts = text.strip_prefix("00-")?.split('-');
        let mut number = |digits: usize| {
            let is_hex = |part: &&str| {
                part.len() == digits && part.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
            };
            u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
        };
        let read = Self {
            trace: number(32)?,
            span: number(16)?.try_into().ok()?,
            flags: number(2)?.try_into().ok()?,
        };
        (read.trace != 0 && read.span != 0 && parts.next().is_none()).then_some(read)
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, self.flags)
    }
}

impl Serialize for TraceParent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

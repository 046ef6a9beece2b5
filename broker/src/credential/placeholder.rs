//! Puts a value where a sandbox has put its placeholder.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue, header::HOST};

/// Each adds the whole value to a head that has been measured already.
const MOST_PLACES: usize = 8;

/// True if there was a place to fill.
pub(super) fn fill(headers: &mut HeaderMap, placeholder: &str, value: &[u8]) -> bool {
    let filled_in = |text: &[u8]| {
        let basic = text.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
        match basic.and_then(|(_, pair)| BASE64_STANDARD.decode(pair.trim_ascii()).ok()) {
            Some(pair) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(replace(&pair, placeholder, value)?)).into())
            }
            None => replace(text, placeholder, value),
        }
    };
    let mut places = 0;
    for (_, field) in headers.iter_mut().filter(|(name, _)| **name != HOST) {
        if places < MOST_PLACES
            && let Some(Ok(mut filled)) = filled_in(field.as_bytes()).map(HeaderValue::try_from)
        {
            filled.set_sensitive(true);
            (*field, places) = (filled, places + 1);
        }
    }
    places > 0
}

/// Only the first, and not where it is the beginning of another secret's placeholder.
fn replace(text: &[u8], placeholder: &str, value: &[u8]) -> Option<Vec<u8>> {
    let goes_on = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    (0..text.len()).find_map(|at| {
        let (before, rest) = text.split_at(at);
        let after =
            rest.strip_prefix(placeholder.as_bytes()).filter(|after| !after.first().is_some_and(goes_on))?;
        Some([before, value, after].concat())
    })
}

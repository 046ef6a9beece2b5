//! Indents JSON for a card. Parsing it into values would drop a repeated key and round a long number, so the text is
//! laid out token by token.

use serde::de::IgnoredAny;

const LONGEST: usize = 1 << 20;
const MOST_DEPTH: usize = 32;

/// Returns `None` unless `json` is an object or an array that is small and flat enough to indent.
pub(super) fn laid_out(json: &str) -> Option<String> {
    serde_json::from_str::<IgnoredAny>(json).ok().filter(|_| json.trim_start().starts_with(['{', '[']))?;
    let mut out = String::new();
    let mut depth = 0;
    let mut rest = json;
    let new_line = |out: &mut String, depth| out.extend(["\n", &"  ".repeat(depth)]);
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        match first {
            ' ' | '\t' | '\r' | '\n' => {}
            '"' => {
                // Escapes are undone, so that they cannot hide a word from the reader.
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                out.push_str(&serde_json::to_string(&strings.next()?.ok()?).ok()?);
                length = strings.byte_offset();
            }
            '{' | '[' if let Some(after) = rest.get(1..)?.trim_start().strip_prefix(['}', ']']) => {
                out.push_str(if first == '{' { "{}" } else { "[]" });
                length = rest.len() - after.len();
            }
            '{' | '[' => {
                depth += 1;
                out.push(first);
                new_line(&mut out, depth);
            }
            '}' | ']' => {
                depth = depth.checked_sub(1)?;
                new_line(&mut out, depth);
                out.push(first);
            }
            ',' => {
                out.push(first);
                new_line(&mut out, depth);
            }
            ':' => out.push_str(": "),
            _ => out.push(first),
        }
        rest = rest.get(length..).filter(|_| depth <= MOST_DEPTH && out.len() <= LONGEST)?;
    }
    Some(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_or_left_in_disguise() {
        let json = r#"{"a":1.000000000000000000001,"a":[ ],"\u0072m":["x\",{y}\n",{}]}"#;
        let expected = "{\n  \"a\": 1.000000000000000000001,\n  \"a\": [],\n  \"rm\": [\n    \"x\\\",{y}\\n\",\n    {}\n  ]\n}";
        assert_eq!(laid_out(json).unwrap(), expected);
        let deep = "[".repeat(100) + &"]".repeat(100);
        for other in ["{} {}", "{\"a\":", "12", r#"["\ud800"]"#, &deep] {
            assert_eq!(laid_out(other), None, "{other}");
        }
    }
}

//! Escapes and truncates untrusted text, such as a member name, before it reaches a terminal, a log or a message.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};

use s3unpack_core::{Error, truncate_text};
use serde::Serialize;

/// The limit for a URL or a member name. The URL of any S3 object is shorter, because a key has at most 1,024 bytes.
pub(crate) const MAX_NAME_LEN: usize = 2048;
/// The limit for a warning or a hint.
pub(crate) const MAX_MESSAGE_LEN: usize = 4096;

/// Returns whether `character` can control a terminal, end a line, or reorder the text around it.
fn is_display_control(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays its value with control characters and bidirectional overrides as escape sequences, such as `\u{1b}`.
pub(crate) struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.to_string().chars() {
            if is_display_control(character) {
                character.escape_default().fmt(f)?;
            } else {
                f.write_char(character)?;
            }
        }
        Ok(())
    }
}

/// Escapes `text` as [`Escaped`] does, and truncates the result to about `max_len` bytes.
pub(crate) fn escape_and_truncate(text: &str, max_len: usize) -> String {
    let truncated = truncate_text(text, max_len);
    let escaped = Escaped(&truncated).to_string();
    if escaped.len() == truncated.len() { escaped } else { truncate_text(&escaped, max_len).into_owned() }
}

/// Truncates the hint of `error`. [`Error`] truncates its own message.
pub(crate) fn truncate_hint(error: Error) -> Error {
    match error.hint().map(|hint| truncate_text(hint, MAX_MESSAGE_LEN)) {
        Some(Cow::Owned(hint)) => error.with_hint(hint),
        _ => error,
    }
}

/// Serializes `value` as JSON on one line, with the escapes of [`escape_json`].
pub(crate) fn to_escaped_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("reports and events have only string keys");
    match escape_json(&json) {
        Cow::Borrowed(_) => json,
        Cow::Owned(escaped) => escaped,
    }
}

/// Replaces the control characters that serde_json does not escape with `\uXXXX`, and also U+FFFE and U+FFFF, which
/// SQS rejects. They occur only inside strings, so the result parses to the same value as `json`.
pub(crate) fn escape_json(json: &str) -> Cow<'_, str> {
    let needs_escape = |character: char| {
        character > '~' && (is_display_control(character) || matches!(character, '\u{fffe}' | '\u{ffff}'))
    };
    if !json.contains(needs_escape) {
        return Cow::Borrowed(json);
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if needs_escape(character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

/// Formats `count` with the singular or the plural of `noun`.
pub(crate) fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_escapes_controls_and_keeps_the_value() {
        let name = "é\u{7f}\u{9b}\u{202e}\u{2066}\u{200f}\u{ffff}\n";
        let json = to_escaped_json(&name);
        assert_eq!(json, r#""é\u007f\u009b\u202e\u2066\u200f\uffff\n""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }

    #[test]
    fn escape_sequences_count_toward_the_length_limit() {
        for character in ["x", "\u{1}"] {
            let text = escape_and_truncate(&character.repeat(1 << 20), MAX_NAME_LEN);
            assert!(text.len() < MAX_NAME_LEN + 64, "{} bytes", text.len());
        }
    }
}

//! Quotes and formats SQL. Names and values come from untrusted files, so all are quoted.

/// Returns whether `character` is a control character or a bidirectional override. On a terminal, such characters could
/// inject escape sequences or reorder the displayed SQL.
pub(super) fn is_unsafe_character(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Returns `text` as a string literal with the backslash escapes that Hive and Snowflake share.
pub(super) fn quote_literal(text: &str) -> String {
    let escape_character = |character: char| match character {
        '\\' | '\'' => format!("\\{character}"),
        '\t' => "\\t".into(),
        _ if is_unsafe_character(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    format!("'{}'", text.chars().map(escape_character).collect::<String>())
}

/// Encloses `text` in `quote`, and doubles each `quote` inside it.
pub(super) fn quote_with(text: &str, quote: &str) -> String {
    format!("{quote}{}{quote}", text.replace(quote, &quote.repeat(2)))
}

/// Formats a comma-separated list with one indented item per line.
pub(super) fn format_list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().map(|item| format!("  {item}")).collect::<Vec<_>>().join(",\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_unsafe_characters_are_escaped() {
        assert_eq!(quote_literal("a'\\\t\u{1b}é\u{202e}"), r"'a\'\\\t\u001bé\u202e'");
        assert_eq!(quote_with("a`; --", "`"), "`a``; --`");
    }
}

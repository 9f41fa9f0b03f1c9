//! Functions on sizes, paths and message text.

use std::borrow::Cow;

/// Parses a byte count, or a number with a unit such as `64MiB` or `5GB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match text.parse::<bytesize::ByteSize>() {
        Ok(size) => Ok(size.as_u64()),
        Err(_) => Err(format!("expected a byte count or a size such as 64MiB, got {text:?}")),
    }
}

/// Splits `path` before the last dot of its last segment. A leading dot does not start an extension.
pub fn split_extension(path: &str) -> (&str, &str) {
    let name_start = path.rfind('/').map_or(0, |slash_index| slash_index + 1);
    let dot_index = path.rfind('.').filter(|dot_index| *dot_index > name_start);
    path.split_at(dot_index.unwrap_or(path.len()))
}

/// Keeps about `max_len` bytes of `text`, half from each end, and replaces the middle with the omitted byte count.
pub fn truncate_text(text: &str, max_len: usize) -> Cow<'_, str> {
    if text.len() <= max_len {
        return Cow::Borrowed(text);
    }
    let prefix_end = text.floor_char_boundary(max_len / 2);
    let suffix_start = text.ceil_char_boundary(text.len() - max_len / 2);
    let omitted_len = suffix_start - prefix_end;
    Cow::Owned(format!("{}[{omitted_len} bytes omitted]{}", &text[..prefix_end], &text[suffix_start..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncate_text_keeps_both_ends_at_character_boundaries() {
        assert_eq!(truncate_text("short", 5), "short");
        assert_eq!(truncate_text("aéééééz", 4), "a[10 bytes omitted]z");
    }

    #[test]
    fn split_extension_ignores_leading_dots_and_directories() {
        assert_eq!(split_extension("a.b/c.tar.gz"), ("a.b/c.tar", ".gz"));
        assert_eq!(split_extension("a.b/.env"), ("a.b/.env", ""));
    }
}

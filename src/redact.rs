//! Removes the credentials and queries of URLs from error messages that quote an argument or a variable.
//!
//! A quoted URL is often invalid, so it is split at its delimiters instead of parsed.

use std::ffi::OsString;

use s3unpack_core::Error;

use crate::environment::VARIABLE_PREFIX;

const PLACEHOLDER: &str = "<redacted>";

/// Redacts the URLs in this process's arguments and `S3UNPACK_` variables from `message`.
pub(crate) fn redact_message(message: &str) -> String {
    let is_option = |(name, _): &(OsString, OsString)| name.to_string_lossy().starts_with(VARIABLE_PREFIX);
    let variable_values = std::env::vars_os().filter(is_option).map(|(_, value)| value);
    let values = std::env::args_os().skip(1).chain(variable_values);
    values.fold(message.to_owned(), |message, value| redact_url(message, &value.to_string_lossy()))
}

/// Applies [`redact_message`] to the message and the hint of `error`.
pub(crate) fn redact_error(error: &Error) -> Error {
    let redacted = Error::new(error.kind(), redact_message(&error.to_string()));
    match error.hint() {
        Some(hint) => redacted.with_hint(redact_message(hint)),
        None => redacted,
    }
}

/// Redacts the user, password and query of the URL in `value` from `message`. `value` may have a prefix, as in
/// `--from=t=URL`.
fn redact_url(mut message: String, value: &str) -> String {
    let Some((scheme, after_scheme)) = value.split_once(":/").or_else(|| value.split_once("//")) else {
        return message;
    };
    let mut address = after_scheme.trim_start_matches('/');
    if scheme.to_ascii_lowercase().ends_with("s3") {
        // `?` and `@` are ordinary characters in a key.
        address = address.split('/').next().unwrap_or_default();
    }
    // An unescaped password may contain `/`, `?` or `@`, so the credentials extend to the last `@`.
    let credentials_end = address.rfind('@');
    let query_start = address.find('?');
    let mut replacements = Vec::new();
    if let (Some(start), Some(end)) = (query_start, credentials_end)
        && start < end
    {
        replacements.push((address, PLACEHOLDER.to_owned()));
    }
    replacements.extend(credentials_end.map(|end| (&address[..=end], format!("{PLACEHOLDER}@"))));
    replacements.extend(query_start.map(|start| (&address[start..], format!("?{PLACEHOLDER}"))));
    // A `secret` of one byte is only the delimiter, and replacing it would alter unrelated text.
    for (secret, replacement) in replacements.into_iter().filter(|(secret, _)| secret.len() > 1) {
        let quoted_secret = format!("{secret:?}");
        let escaped_secret = &quoted_secret[1..quoted_secret.len() - 1];
        message = message.replace(secret, &replacement).replace(escaped_secret, &replacement);
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_query_are_redacted_from_invalid_urls() {
        let cases = [
            ("htps://host/a.zip?sig=SECRET", "htps://host/a.zip?<redacted>"),
            ("http://u:SECRET@host:99999/a.zip", "http://<redacted>@host:99999/a.zip"),
            ("http://u:SEC/R@ET@host/a?k=SECRET", "http://<redacted>@host/a?<redacted>"),
            ("http://u:SEC?RET@host/a", "http://<redacted>"),
            ("http://host/a?user=a@b&sig=SECRET", "http://<redacted>"),
            ("t=https:/host/a?sig=SECRET", "t=https:/host/a?<redacted>"),
            ("https//host/a?sig=SECRET", "https//host/a?<redacted>"),
            ("s3://id:SECRET@bucket/a", "s3://<redacted>@bucket/a"),
            ("s3://bucket/a@b/c?.zip", "s3://bucket/a@b/c?.zip"),
            ("a@b?.zip", "a@b?.zip"),
        ];
        for (value, expected) in cases {
            assert_eq!(redact_url(value.to_owned(), value), expected);
        }
    }

    #[test]
    fn secret_is_redacted_from_its_debug_representation() {
        let value = r#"http://u:SEC"RET@host/"#;
        assert_eq!(redact_url(format!("{value:?}"), value), r#""http://<redacted>@host/""#);
    }
}

//! The subset of XML that S3 request and response bodies use.

use chrono::{DateTime, SecondsFormat, Utc};

/// `&amp;` is last, so that no text is unescaped twice.
const ENTITIES: [(&str, &str); 9] = [
    ("&quot;", "\""),
    ("&#34;", "\""),
    ("&apos;", "'"),
    ("&#39;", "'"),
    ("&#xA;", "\n"),
    ("&#xD;", "\r"),
    ("&lt;", "<"),
    ("&gt;", ">"),
    ("&amp;", "&"),
];

pub fn escape_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn unescape_text(text: &str) -> String {
    ENTITIES.iter().fold(text.to_owned(), |text, (entity, character)| text.replace(entity, character))
}

/// Returns the text of each element named `tag`, in document order. The elements must have no attributes.
pub fn find_element_texts<'a>(xml: &'a str, tag: &'a str) -> impl Iterator<Item = String> + 'a {
    xml.split('<').filter_map(move |token| token.strip_prefix(tag)?.strip_prefix('>')).map(unescape_text)
}

pub fn format_timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

//! The text encodings of keys, ETags and checksums in the S3 API.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str};

/// Everything except the unreserved characters of RFC 3986.
pub(super) const QUERY_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
pub(super) const PATH_ENCODE_SET: &AsciiSet = &QUERY_ENCODE_SET.remove(b'/');

pub(super) fn quote_etag(etag: &str) -> String {
    format!("\"{etag}\"")
}

pub(super) fn unquote_etag(etag: &str) -> String {
    etag.trim_matches('"').to_owned()
}

pub(super) fn encode_crc32(crc32: u32) -> String {
    BASE64_STANDARD.encode(crc32.to_be_bytes())
}

/// Returns `None` for a composite checksum, which ends in `-` and the part count.
pub(super) fn decode_crc32(text: &str) -> Option<u32> {
    Some(u32::from_be_bytes(BASE64_STANDARD.decode(text).ok()?.try_into().ok()?))
}

/// Decodes a key from a listing with `encoding-type=url`, in which `+` is a space.
pub(super) fn decode_listed_key(text: &str) -> String {
    percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned()
}

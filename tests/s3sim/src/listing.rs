//! ListObjects (versions 1 and 2), ListMultipartUploads and ListParts.

use std::ops::Bound;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::message::{ApiResult, Request, Response, decode_percent_encoding};
use crate::store::{ObjectStore, StoredObject};
use crate::xml::{escape_text, format_timestamp};

const MAX_PAGE_LEN: usize = 1000;
const ENCODED_KEY_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn list_objects(request: &Request, store: &mut ObjectStore) -> Response {
    let get_parameter = |name| request.get_query_parameter(name).filter(|value| !value.is_empty());
    let prefix = get_parameter("prefix").unwrap_or_default();
    let is_url_encoded = get_parameter("encoding-type").is_some();
    let encode_key = if is_url_encoded { url_encode_key } else { escape_text };
    let token = get_parameter("continuation-token").map(decode_percent_encoding);
    let start_after = token.as_deref().or(get_parameter("start-after")).or(get_parameter("marker")).unwrap_or_default();
    let max_keys = get_parameter("max-keys").and_then(|value| value.parse().ok()).unwrap_or(MAX_PAGE_LEN);

    let key_range = (Bound::Included(prefix.max(start_after)), Bound::Unbounded);
    let objects = store.get_bucket(&request.bucket).range::<str, _>(key_range);
    let mut xml = String::new();
    let mut key_count = 0;
    let mut last_entry = start_after;
    let mut is_truncated = false;
    for (key, object) in objects.take_while(|(key, _)| key.starts_with(prefix)) {
        let common_prefix = get_parameter("delimiter").and_then(|delimiter| find_common_prefix(key, prefix, delimiter));
        let entry = common_prefix.unwrap_or(key);
        if entry == last_entry {
            continue;
        }
        if key_count == max_keys.min(MAX_PAGE_LEN) {
            is_truncated = true;
            break;
        }
        key_count += 1;
        last_entry = entry;
        xml += &match common_prefix {
            Some(_) => format!("<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>", encode_key(entry)),
            None => format_object_entry(&encode_key(entry), object),
        };
    }
    xml += &format!("<Prefix>{}</Prefix>", encode_key(prefix));
    xml += &format!("<KeyCount>{key_count}</KeyCount><IsTruncated>{is_truncated}</IsTruncated>");
    if is_truncated {
        let next_token = utf8_percent_encode(last_entry, NON_ALPHANUMERIC);
        xml += &format!("<NextContinuationToken>{next_token}</NextContinuationToken>");
        xml += &format!("<NextMarker>{}</NextMarker>", encode_key(last_entry));
    }
    if is_url_encoded {
        xml += "<EncodingType>url</EncodingType>";
    }
    Response::from_xml("ListBucketResult", &xml)
}

/// Returns `key` up to and including the first `delimiter` after `prefix`.
fn find_common_prefix<'a>(key: &'a str, prefix: &str, delimiter: &str) -> Option<&'a str> {
    let delimiter_index = prefix.len() + key[prefix.len()..].find(delimiter)?;
    Some(&key[..delimiter_index + delimiter.len()])
}

fn format_object_entry(encoded_key: &str, object: &StoredObject) -> String {
    format!(
        "<Contents><Key>{encoded_key}</Key><LastModified>{}</LastModified><ETag>{}</ETag><Size>{}</Size>\
         <StorageClass>STANDARD</StorageClass></Contents>",
        format_timestamp(object.last_modified),
        object.etag(),
        object.blob.len
    )
}

pub fn list_uploads(request: &Request, store: &ObjectStore) -> Response {
    let prefix = request.get_query_parameter("prefix").unwrap_or_default();
    let encode_key = if request.get_query_parameter("encoding-type").is_some() { url_encode_key } else { escape_text };
    let mut uploads: Vec<_> = store.uploads.iter().collect();
    uploads.retain(|(_, upload)| upload.bucket == request.bucket && upload.key.starts_with(prefix));
    uploads.sort_by_key(|(_, upload)| (&upload.key, upload.initiated));
    let mut xml = String::new();
    for (id, upload) in uploads {
        xml += &format!(
            "<Upload><Key>{}</Key><UploadId>{id}</UploadId><Initiated>{}</Initiated></Upload>",
            encode_key(&upload.key),
            format_timestamp(upload.initiated)
        );
    }
    xml += "<IsTruncated>false</IsTruncated>";
    Response::from_xml("ListMultipartUploadsResult", &xml)
}

pub fn list_parts(request: &Request, store: &mut ObjectStore) -> ApiResult {
    let marker: u32 = request.get_query_parameter("part-number-marker").and_then(|text| text.parse().ok()).unwrap_or(0);
    let parts: Vec<_> = store.find_upload(request)?.parts.range(marker + 1..).collect();
    let is_truncated = parts.len() > MAX_PAGE_LEN;
    let mut xml = format!("<IsTruncated>{is_truncated}</IsTruncated>");
    for (number, part) in parts.iter().take(MAX_PAGE_LEN) {
        xml += &format!(
            "<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag><Size>{}</Size>\
             <ChecksumCRC32>{}</ChecksumCRC32></Part>",
            part.format_etag(),
            part.len,
            part.format_crc32()
        );
    }
    if is_truncated {
        let (last_number, _) = parts[MAX_PAGE_LEN - 1];
        xml += &format!("<NextPartNumberMarker>{last_number}</NextPartNumberMarker>");
    }
    Ok(Response::from_xml("ListPartsResult", &xml))
}

/// Encodes `key` as S3 does for `encoding-type=url`, where a space becomes `+`.
fn url_encode_key(key: &str) -> String {
    utf8_percent_encode(key, ENCODED_KEY_CHARACTERS).to_string().replace("%20", "+")
}

//! Validates the options that affect S3 requests, and converts them to headers once.

use percent_encoding::utf8_percent_encode;
use s3unpack_core::{Error, Result};

use super::encoding::QUERY_ENCODE_SET;
use super::request::HeaderList;
use crate::options::{ChecksumAlgorithm, StoreOptions};

pub(super) const ACL_HEADER: &str = "x-amz-acl";
pub(super) const TAGGING_HEADER: &str = "x-amz-tagging";
const MAX_TAGS: usize = 10;

pub(crate) struct RequestSettings {
    pub(super) requester_pays: bool,
    pub(super) sends_crc32: bool,
    pub(super) sends_conditions: bool,
    pub(super) output_headers: HeaderList,
    pub(super) state_headers: HeaderList,
}

impl RequestSettings {
    pub fn new(options: &StoreOptions) -> Result<Self> {
        for (option, value) in [
            ("--sse-kms-key-id", &options.sse_kms_key_id),
            ("--storage-class", &options.storage_class),
            ("--cache-control", &options.cache_control),
        ] {
            if let Some(text) = value
                && (text.is_empty() || !text.bytes().all(|byte| matches!(byte, b' '..=b'~')))
            {
                return Err(Error::usage(format!("invalid {option} {text:?}: expected printable ASCII text")));
            }
        }
        let encryption_type = match (options.sse.as_deref(), &options.sse_kms_key_id) {
            (Some("AES256"), Some(key_id)) => {
                return Err(Error::usage(format!("--sse-kms-key-id {key_id} cannot be used with --sse AES256")));
            }
            (None, Some(_)) => Some("aws:kms"),
            (encryption_type, _) => encryption_type,
        };
        // A bucket policy can require encryption, a tag or a bucket-owner ACL on every object, including state.
        let is_bucket_owner_acl = options.acl.as_ref().is_some_and(|acl| acl.starts_with("bucket-owner"));
        let mut output_headers = HeaderList::new();
        let mut state_headers = HeaderList::new();
        for (name, value, applies_to_state) in [
            ("x-amz-server-side-encryption", encryption_type.map(String::from), true),
            ("x-amz-server-side-encryption-aws-kms-key-id", options.sse_kms_key_id.clone(), true),
            (TAGGING_HEADER, encode_tags(&options.tag)?, true),
            (ACL_HEADER, options.acl.clone(), is_bucket_owner_acl),
            ("x-amz-storage-class", options.storage_class.as_deref().map(str::to_ascii_uppercase), false),
            ("cache-control", options.cache_control.clone(), false),
        ] {
            let Some(value) = value else { continue };
            if applies_to_state {
                state_headers.push((name.into(), value.clone()));
            }
            output_headers.push((name.into(), value));
        }
        Ok(Self {
            requester_pays: options.requester_pays,
            sends_crc32: options.checksum == ChecksumAlgorithm::Crc32,
            sends_conditions: !options.look_before_write,
            output_headers,
            state_headers,
        })
    }
}

/// Encodes `KEY=VALUE` tags as the value of `x-amz-tagging`. Returns `None` if there are no tags.
fn encode_tags(tags: &[String]) -> Result<Option<String>> {
    if tags.len() > MAX_TAGS {
        return Err(Error::usage(format!("--tag specifies {} tags, but S3 allows at most {MAX_TAGS}", tags.len())));
    }
    let encode_tag = |tag: &String| match tag.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if !key.is_empty() => {
            Ok([key, value].map(|text| utf8_percent_encode(text, QUERY_ENCODE_SET).to_string()).join("="))
        }
        _ => Err(Error::usage(format!("invalid --tag {tag:?}: expected KEY=VALUE"))),
    };
    let encoded_tags: Vec<String> = tags.iter().map(encode_tag).collect::<Result<_>>()?;
    Ok((!encoded_tags.is_empty()).then(|| encoded_tags.join("&")))
}

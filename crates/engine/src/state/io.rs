//! Reads, writes and parses state objects.

use std::io::Write;

use bytes::Bytes;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Attributes, Condition, ObjectInfo, ObjectRef, ObjectVersion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::format_v1::FORMAT_VERSION;
use crate::error::EngineError;

pub(crate) fn build_state_attributes(content_type: &str) -> Attributes {
    Attributes { content_type: content_type.into(), metadata: Vec::new(), is_state: true }
}

/// Returns up to `max_len` bytes of `object` with its metadata, or `None` if it does not exist.
pub(super) async fn fetch_object(object: &ObjectRef, max_len: u64) -> Result<Option<(Vec<u8>, ObjectInfo)>> {
    loop {
        let mut bytes = Vec::new();
        let mut append_chunk = |chunk: &[u8]| {
            bytes.extend_from_slice(chunk);
            Ok(())
        };
        match object.store.read(&object.key, 0..max_len, &ObjectVersion::default(), &mut append_chunk).await {
            Ok(response) => return Ok(Some((bytes, response.info))),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            // The object was replaced between an interrupted response body and the request that resumed it.
            Err(error) if error.kind() == ErrorKind::Precondition => {}
            Err(error) => return Err(error),
        }
    }
}

/// Returns the parsed JSON `object` with its metadata, or `None` if it does not exist.
pub(super) async fn fetch_document<T: DeserializeOwned>(object: &ObjectRef) -> Result<Option<(T, ObjectInfo)>> {
    let Some((json, info)) = fetch_object(object, u64::MAX).await? else { return Ok(None) };
    Ok(Some((parse_document(object, &json)?, info)))
}

/// Writes `body` if the object still has `expected_etag`, or is absent if that is `None`. Returns the new ETag, or
/// `None` if the precondition failed. After a lost response, a retry can fail the precondition because this call's
/// first request succeeded.
pub(super) async fn put_if_unchanged(
    object: &ObjectRef,
    body: &Bytes,
    expected_etag: Option<&str>,
) -> Result<Option<String>> {
    let condition = expected_etag.map_or(Condition::Absent, |etag| Condition::Matches(etag.into()));
    let attributes = build_state_attributes("application/json");
    match object.store.put(&object.key, body.clone(), crc32fast::hash(body), &attributes, &condition).await {
        Err(error) if error.kind() == ErrorKind::Precondition => Ok(None),
        result => result.map(Some),
    }
}

/// Parses a JSON document that has a `format` field, and rejects a later format.
pub(super) fn parse_document<T: DeserializeOwned>(object: &ObjectRef, json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct VersionedDocument {
        format: u32,
    }
    if let Ok(VersionedDocument { format }) = serde_json::from_slice(json)
        && format > FORMAT_VERSION
    {
        let url = object.url();
        return Err(EngineError::UnsupportedStateFormat { url, actual: format, max_supported: FORMAT_VERSION }.into());
    }
    serde_json::from_slice(json).map_err(|error| build_corrupt_state_error(object, error))
}

pub(super) fn build_corrupt_state_error(object: &ObjectRef, cause: impl std::fmt::Display) -> Error {
    EngineError::CorruptState { url: object.url(), cause: cause.to_string() }.into()
}

pub(crate) fn write_json_line(output: &mut impl Write, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(&mut *output, value).map_err(std::io::Error::from)?;
    Ok(output.write_all(b"\n")?)
}

pub(super) fn serialize_document(value: &impl Serialize) -> Result<Bytes> {
    let mut json = Vec::new();
    write_json_line(&mut json, value)?;
    Ok(json.into())
}

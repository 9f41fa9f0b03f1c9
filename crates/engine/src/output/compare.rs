//! Compares an output with an existing object, and computes the checksum of an output that is not uploaded.

use crc32fast::Hasher;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{ObjectInfo, ObjectRef, ObjectVersion, Part};
use tokio::sync::mpsc::UnboundedReceiver;

use super::policy::{ContentSummary, PartMessage};

/// Returns the total size and the CRC-32 of the concatenated `parts`.
pub(super) fn combine_parts(parts: &[Part]) -> (u64, u32) {
    let mut hasher = Hasher::new();
    for part in parts {
        hasher.combine(&Hasher::new_with_initial_len(part.crc32, part.size));
    }
    (parts.iter().map(|part| part.size).sum(), hasher.finalize())
}

/// Returns whether `existing` contains `expected_bytes` at `offset`, or `None` if the object is unreadable, as in
/// Glacier.
pub(super) async fn compare_range(
    object: &ObjectRef,
    existing: &ObjectInfo,
    offset: u64,
    expected_bytes: &[u8],
) -> Result<Option<bool>> {
    let range = offset..offset + expected_bytes.len() as u64;
    let version = ObjectVersion { etag: Some(existing.etag.clone()), version_id: None };
    let mut remaining_bytes = Some(expected_bytes);
    let mut compare_chunk = |chunk: &[u8]| {
        remaining_bytes = remaining_bytes.and_then(|remaining| remaining.strip_prefix(chunk));
        Ok(())
    };
    match object.store.read(&object.key, range, &version, &mut compare_chunk).await {
        Ok(_) => Ok(Some(remaining_bytes.is_some_and(<[u8]>::is_empty))),
        Err(error) => match error.kind() {
            ErrorKind::Precondition | ErrorKind::NotFound => Ok(Some(false)),
            ErrorKind::Archived | ErrorKind::Denied | ErrorKind::Unsupported => Ok(None),
            _ => Err(error),
        },
    }
}

/// Consumes the `messages` that follow `parts` without uploading them, and compares their bytes with `existing` if it
/// is `Some`. Returns `None` if the writer abandons the output.
pub(super) async fn summarize_parts(
    object: &ObjectRef,
    existing: Option<&ObjectInfo>,
    mut parts: Vec<Part>,
    messages: &mut UnboundedReceiver<PartMessage>,
) -> Result<Option<ContentSummary>> {
    let mut offset = 0;
    let mut is_readable = true;
    while let Some(message) = messages.recv().await {
        match message {
            PartMessage::Data { body, crc32, .. } => {
                if let Some(existing) = existing.filter(|_| is_readable) {
                    match compare_range(object, existing, offset, &body).await? {
                        Some(false) => {
                            return Ok(Some(ContentSummary { is_equal: Some(false), ..ContentSummary::default() }));
                        }
                        comparison => is_readable = comparison.is_some(),
                    }
                }
                offset += body.len() as u64;
                parts.push(Part { size: body.len() as u64, crc32, etag: String::new() });
            }
            PartMessage::Copy(_) => {
                return Err(Error::unsupported(format!("a server-side copy cannot be compared with {}", object.url())));
            }
            PartMessage::End => {
                let (size, crc32) = combine_parts(&parts);
                // If the object is unreadable, compare its stored CRC-32 instead of its bytes.
                let is_equal = existing
                    .map(|existing| existing.size == Some(size) && (is_readable || existing.crc32 == Some(crc32)));
                return Ok(Some(ContentSummary { is_equal, ..ContentSummary::new(size, crc32) }));
            }
        }
    }
    Ok(None)
}

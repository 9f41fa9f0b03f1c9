//! The recurring failures of stores, each with its error kind and hint.
//!
//! The messages do not name the object: the backend adds its URL with [`Error::with_context`].

use std::io;
use std::time::Duration;

use s3unpack_core::{Error, ErrorKind};

pub(crate) const NO_CONDITIONAL_WRITES_HINT: &str =
    "if no other process writes to DEST concurrently, pass --look-before-write, which checks each key with a HEAD";

/// A failure that a store detected itself. An AWS error response is a [`ServiceError`](crate::aws::ServiceError).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // Each message documents its variant and fields.
pub enum StoreError {
    #[error("precondition failed: expected ETag {expected}, got {actual}")]
    EtagMismatch { expected: String, actual: String },
    #[error(
        "precondition failed: expected no object, but the key exists{}",
        .etag.as_ref().map(|etag| format!(" with ETag {etag}")).unwrap_or_default()
    )]
    ObjectExists { etag: Option<String> },
    #[error("precondition failed: expected ETag {expected}, but the key does not exist")]
    ObjectMissing { expected: String },
    #[error("the file changed while it was read at offset {offset}: expected {field} {expected}, got {actual}")]
    FileChanged { offset: u64, field: &'static str, expected: String, actual: String },

    #[error("no response within {} s", .timeout.as_secs())]
    Stalled { timeout: Duration },
    #[error("the response body is truncated: expected data up to offset {expected_end}, got {actual_end}")]
    TruncatedBody { expected_end: u64, actual_end: u64 },
    #[error("the response body exceeds its declared length of {declared_len} bytes by {excess_byte_count}")]
    OversizedBody { declared_len: u64, excess_byte_count: u64 },
    #[error("cannot read from offset {offset}: the server does not support range requests")]
    RangesUnsupported { offset: u64 },
    #[error("requested the range {expected}, got Content-Range {actual:?}")]
    RangeMismatch { expected: String, actual: String },
    #[error("the response contains no {field}")]
    MissingResponseField { field: &'static str },

    #[error("this store does not support {operation}")]
    UnsupportedOperation { operation: &'static str },
    #[error("this store ignores If-None-Match, so a write could replace another writer's object")]
    ConditionsIgnored,
    #[error("in this store {name} cannot be both an object and a prefix")]
    PrefixConflict { name: String },

    #[error("the key is not a valid relative path: segment {segment:?} is not a file name")]
    InvalidPath { segment: String },
    #[error("the file name is not UTF-8")]
    NonUtf8FileName,
    #[error("{name:?} is {actual}, expected {expected}")]
    FileTypeMismatch { name: String, expected: &'static str, actual: &'static str },
    #[error("the staged file of upload {upload_id} no longer exists")]
    UploadMissing { upload_id: String },
    #[error("part {part_number} of the staged file is missing: expected {expected_size} bytes, got {actual_size}")]
    PartMissing { part_number: usize, expected_size: u64, actual_size: u64 },
    #[error("part {part_number} of the staged file is corrupt: expected CRC-32 {expected:08x}, got {actual:08x}")]
    PartCorrupt { part_number: usize, expected: u32, actual: u32 },
    #[error("CRC-32 mismatch in the uploaded parts: expected {expected:08x}, got {actual:08x}")]
    ChecksumMismatch { expected: u32, actual: u32 },
}

impl StoreError {
    /// Converts `self` into an [`Error`] whose message starts with `url`.
    pub(crate) fn with_url(self, url: impl std::fmt::Display) -> Error {
        Error::from(self).with_context(url)
    }

    /// Returns [`StoreError::EtagMismatch`] unless `actual` equals `expected`, or `expected` is `None`.
    pub(crate) fn check_etag(expected: Option<&str>, actual: &str) -> Result<(), Self> {
        match expected {
            Some(expected) if expected != actual => {
                Err(Self::EtagMismatch { expected: expected.into(), actual: actual.into() })
            }
            _ => Ok(()),
        }
    }

    fn kind(&self) -> ErrorKind {
        use StoreError::*;
        match self {
            EtagMismatch { .. } | ObjectExists { .. } | ObjectMissing { .. } | FileChanged { .. } => {
                ErrorKind::Precondition
            }
            Stalled { .. } | TruncatedBody { .. } | MissingResponseField { .. } => ErrorKind::Transient,
            OversizedBody { .. } | RangeMismatch { .. } | ChecksumMismatch { .. } => ErrorKind::Store,
            RangesUnsupported { .. } | UnsupportedOperation { .. } | ConditionsIgnored => ErrorKind::Unsupported,
            PrefixConflict { .. } | FileTypeMismatch { .. } => ErrorKind::Conflict,
            InvalidPath { .. } | NonUtf8FileName => ErrorKind::BadName,
            UploadMissing { .. } | PartMissing { .. } | PartCorrupt { .. } => ErrorKind::UploadLost,
        }
    }

    fn hint(&self) -> Option<&'static str> {
        match self {
            Self::ConditionsIgnored => Some(NO_CONDITIONAL_WRITES_HINT),
            Self::PrefixConflict { .. } => Some("omit one of the members with --exclude, or use another DEST"),
            Self::NonUtf8FileName => Some("rename the file to a UTF-8 name"),
            Self::FileTypeMismatch { .. } => Some("move or delete the conflicting entry, or use another DEST"),
            _ => None,
        }
    }
}

impl From<StoreError> for Error {
    fn from(cause: StoreError) -> Self {
        let hint = cause.hint();
        let error = Self::from_source(cause.kind(), cause);
        match hint {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }
}

impl From<StoreError> for io::Error {
    fn from(cause: StoreError) -> Self {
        Error::from(cause).into()
    }
}

#[cfg(test)]
mod tests {
    use super::StoreError::*;
    use super::*;

    #[test]
    fn kinds_messages_and_hints_match_the_snapshot() {
        let causes = [
            EtagMismatch { expected: "a1".into(), actual: "b2".into() },
            ObjectExists { etag: Some("b2".into()) },
            ObjectMissing { expected: "a1".into() },
            FileChanged { offset: 7, field: "size", expected: "10".into(), actual: "7".into() },
            Stalled { timeout: Duration::from_secs(4) },
            TruncatedBody { expected_end: 10, actual_end: 7 },
            OversizedBody { declared_len: 10, excess_byte_count: 3 },
            RangesUnsupported { offset: 7 },
            RangeMismatch { expected: "bytes=0-9".into(), actual: "bytes 5-9/10".into() },
            MissingResponseField { field: "ETag" },
            UnsupportedOperation { operation: "writes" },
            ConditionsIgnored,
            PrefixConflict { name: "a".into() },
            InvalidPath { segment: "..".into() },
            NonUtf8FileName,
            FileTypeMismatch { name: "a".into(), expected: "a regular file", actual: "a directory" },
            UploadMissing { upload_id: "u1".into() },
            PartMissing { part_number: 2, expected_size: 10, actual_size: 7 },
            PartCorrupt { part_number: 2, expected: 1, actual: 2 },
            ChecksumMismatch { expected: 1, actual: 2 },
        ];
        let lines = causes.map(|cause| {
            let error = cause.clone().with_url("s3://b/k");
            assert_eq!(error.find_source(), Some(&cause));
            format!("{:?}: {}", error.kind(), error.to_single_line())
        });
        insta::assert_snapshot!("store_errors", lines.join("\n"));
    }
}

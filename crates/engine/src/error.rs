//! The failures that the engine itself detects. Each converts into the shared [`Error`] with its kind and hint.

use std::time::Duration;

use bytesize::ByteSize;
use s3unpack_core::{Error, ErrorKind};

/// A failure that the engine detects. Retrieve it with [`Error::find_source`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message documents it and its fields")]
pub enum EngineError {
    #[error("the source was replaced while version {etag} was being read")]
    SourceReplaced { etag: String },
    #[error("the source was deleted while version {etag} was being read")]
    SourceDeleted { etag: String },
    #[error("the source is not an archive: its content looks like {content}")]
    NotAnArchive { content: String },
    #[error(
        "{url} already exists with different content (size {size}, ETag {etag}) and was not written from this source"
    )]
    ForeignObject { url: String, size: u64, etag: String },
    #[error("key {key} already belongs to another member")]
    KeyCollision { key: String },
    #[error("another writer changed {url} during each of {attempt_count} attempts to write it")]
    ContendedKey { url: String, attempt_count: usize },
    #[error("output key {key:?} has {len} bytes including DEST's prefix, and the limit is {max_len}")]
    KeyTooLong { key: String, len: usize, max_len: usize },
    #[error("output key {key:?} is invalid: {reason}")]
    InvalidKey { key: String, reason: &'static str },
    #[error("CRC-32 mismatch: the archive declares {expected:08x}, and the data has {actual:08x}")]
    ChecksumMismatch { expected: u32, actual: u32 },
    #[error("the member ended after {actual_len} bytes, and an earlier run stored {expected_len}")]
    ShorterThanStored { expected_len: u64, actual_len: u64 },
    #[error("the hard link's target {target:?} does not precede it in the tar")]
    MissingLinkTarget { target: String },
    #[error("{member_count} members are unfinished after {pass_count} consecutive passes without progress, expected 0")]
    NoPassProgress { member_count: usize, pass_count: u32 },
    #[error("the time limit of {:.1} s was reached before any progress was stored", .time_limit.as_secs_f64())]
    NoJobProgress { time_limit: Duration },
    #[error("{purpose} ({}) cannot fit in the memory budget", ByteSize(*.byte_count))]
    MemoryTooSmall { purpose: String, byte_count: u64, required_budget_mib: u64 },
    #[error("concurrent tasks have reserved the memory that is required for {purpose} ({})", ByteSize(*.byte_count))]
    MemoryContention { purpose: String, byte_count: u64 },
    #[error("state object {url} is corrupt: {cause}")]
    CorruptState { url: String, cause: String },
    #[error("state object {url} has format {actual}, and this release reads formats up to {max_supported}")]
    UnsupportedStateFormat { url: String, actual: u32, max_supported: u32 },
}

impl EngineError {
    fn get_kind(&self) -> ErrorKind {
        match self {
            Self::SourceReplaced { .. } | Self::SourceDeleted { .. } => ErrorKind::SourceChanged,
            Self::NotAnArchive { .. }
            | Self::ChecksumMismatch { .. }
            | Self::ShorterThanStored { .. }
            | Self::MissingLinkTarget { .. }
            | Self::CorruptState { .. } => ErrorKind::Corrupt,
            Self::ForeignObject { .. } | Self::KeyCollision { .. } | Self::ContendedKey { .. } => ErrorKind::Conflict,
            Self::KeyTooLong { .. } | Self::InvalidKey { .. } => ErrorKind::BadName,
            Self::NoPassProgress { .. } => ErrorKind::Store,
            Self::NoJobProgress { .. } | Self::MemoryTooSmall { .. } => ErrorKind::Limit,
            Self::MemoryContention { .. } => ErrorKind::MemoryContention,
            Self::UnsupportedStateFormat { .. } => ErrorKind::Unsupported,
        }
    }

    fn get_hint(&self) -> Option<String> {
        let hint = match self {
            Self::SourceReplaced { .. } => "run again to expand the new version",
            Self::SourceDeleted { .. } => "upload the source again, then run again",
            Self::ForeignObject { .. } => "pass --overwrite to replace it",
            Self::KeyCollision { .. } => "choose a --key-template or --strip-components that produces distinct keys",
            Self::NoJobProgress { .. } => {
                "increase the time limit: only gzip, bzip2 and stored data can be resumed inside a member"
            }
            Self::MemoryTooSmall { required_budget_mib, .. } => {
                return Some(format!("this input needs --memory {required_budget_mib}MiB or more"));
            }
            Self::CorruptState { .. } => "delete the state object and run again",
            Self::UnsupportedStateFormat { .. } => "upgrade s3unpack",
            _ => return None,
        };
        Some(hint.into())
    }
}

impl From<EngineError> for Error {
    fn from(source: EngineError) -> Self {
        let hint = source.get_hint();
        let error = Self::from_source(source.get_kind(), source);
        match hint {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_name_the_object_and_the_values() {
        let url = || "s3://bucket/key".to_owned();
        let errors = [
            EngineError::SourceReplaced { etag: "e1".into() },
            EngineError::SourceDeleted { etag: "e1".into() },
            EngineError::NotAnArchive { content: "text".into() },
            EngineError::ForeignObject { url: url(), size: 6, etag: "e1".into() },
            EngineError::KeyCollision { key: "a.csv".into() },
            EngineError::ContendedKey { url: url(), attempt_count: 64 },
            EngineError::KeyTooLong { key: "a.csv".into(), len: 1025, max_len: 1024 },
            EngineError::InvalidKey { key: "../a".into(), reason: "a path segment is .." },
            EngineError::ChecksumMismatch { expected: 1, actual: 2 },
            EngineError::ShorterThanStored { expected_len: 9, actual_len: 3 },
            EngineError::MissingLinkTarget { target: "a".into() },
            EngineError::NoPassProgress { member_count: 2, pass_count: 4 },
            EngineError::NoJobProgress { time_limit: Duration::from_secs(30) },
            EngineError::MemoryTooSmall {
                purpose: "the decoder window".into(),
                byte_count: 1 << 30,
                required_budget_mib: 1300,
            },
            EngineError::MemoryContention { purpose: "the decoder window".into(), byte_count: 1 << 30 },
            EngineError::CorruptState { url: url(), cause: "expected 3 rows, read 2".into() },
            EngineError::UnsupportedStateFormat { url: url(), actual: 2, max_supported: 1 },
        ];
        let lines = errors.map(Error::from).map(|error| format!("{:?}: {}", error.kind(), error.to_single_line()));
        insta::assert_snapshot!(lines.join("\n"));
    }
}

//! The failures of the decoders, and their conversion to the shared [`Error`] with a kind and a hint.

use std::error::Error as StdError;

use s3unpack_core::{Error, ErrorKind};

/// A failure of a decoder. `format` is the name of the compression format, and `offset` counts compressed bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// The input does not start with the format's magic number.
    #[error("input is not {format} data: expected magic number {expected:02x?}, got {actual:02x?}")]
    InvalidMagic { format: &'static str, expected: &'static [u8], actual: Vec<u8> },

    /// The input ends before the end of the stream.
    #[error("{format} data is truncated: unexpected end of input at offset {offset}")]
    Truncated { format: &'static str, offset: u64 },

    /// The stream violates its format or fails a checksum.
    #[error("{format} data is corrupt near offset {offset}: {source}")]
    Corrupt { format: &'static str, offset: u64, source: Corruption },

    /// A complete member is followed by bytes that are neither padding nor another member.
    #[error("trailing bytes at offset {offset} are not {format} data")]
    TrailingData { format: &'static str, offset: u64 },

    /// The frame was compressed with a preset dictionary.
    #[error("{format} data requires the external dictionary with ID {dictionary_id}")]
    DictionaryRequired { format: &'static str, dictionary_id: u32 },

    /// liblzma does not implement a filter or an option of the stream.
    #[error("{format} data uses an unsupported LZMA filter or option (LZMA_OPTIONS_ERROR)")]
    UnsupportedLzmaOptions { format: &'static str, source: Box<dyn StdError + Send + Sync> },

    /// The system allocator failed in liblzma.
    #[error("failed to allocate the LZMA dictionary for {format} data")]
    LzmaAllocationFailed { format: &'static str, source: Box<dyn StdError + Send + Sync> },

    /// A member requires more memory than was reserved for the worker thread that decodes it.
    #[error("{purpose} requires {required_bytes} bytes, but the worker thread has reserved {reserved_bytes}")]
    WorkerMemoryExceeded { purpose: &'static str, required_bytes: u64, reserved_bytes: u64 },

    /// [`ResumePoint::state`](crate::codec::ResumePoint::state) has a layout that the decoder does not recognize.
    #[error("checkpoint contains a {format} decoder state that this version cannot read")]
    UnsupportedResumeState { format: &'static str },
}

/// The cause of a [`CodecError::Corrupt`]. In a mismatch, `expected` is the value that the stream declares.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Corruption {
    /// The checksum of the header, block, stream or content that `scope` names is incorrect.
    #[error("{scope} checksum mismatch: expected {expected:#010x}, got {actual:#010x}")]
    ChecksumMismatch { scope: &'static str, expected: u32, actual: u32 },

    /// The length of the output differs from the declared length.
    #[error("uncompressed length mismatch: expected {expected} bytes, got {actual}")]
    LengthMismatch { expected: u64, actual: u64 },

    /// A header field has a value that the format does not allow.
    #[error("invalid {field}: expected {expected}, got {actual:#x}")]
    InvalidField { field: &'static str, expected: &'static str, actual: u64 },

    /// A block exceeds the maximum length that the stream's header declares.
    #[error("block length of {actual_len} bytes exceeds the declared maximum of {max_len}")]
    BlockTooLong { max_len: usize, actual_len: usize },

    /// liblzma returned `LZMA_DATA_ERROR`, which does not distinguish invalid data from an incorrect checksum.
    #[error("liblzma returned LZMA_DATA_ERROR (invalid data or checksum mismatch)")]
    InvalidLzmaData(#[source] Box<dyn StdError + Send + Sync>),

    /// The block decoder or the decompression library rejected the data.
    #[error("decoding failed: {0}")]
    InvalidData(#[source] Box<dyn StdError + Send + Sync>),
}

impl Corruption {
    pub(super) fn from_decoder_error(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::InvalidData(error.into())
    }
}

impl CodecError {
    fn get_kind(&self) -> ErrorKind {
        match self {
            Self::InvalidMagic { .. } | Self::Truncated { .. } | Self::Corrupt { .. } => ErrorKind::Corrupt,
            Self::TrailingData { .. } => ErrorKind::TrailingData,
            Self::DictionaryRequired { .. }
            | Self::UnsupportedLzmaOptions { .. }
            | Self::UnsupportedResumeState { .. } => ErrorKind::Unsupported,
            Self::LzmaAllocationFailed { .. } | Self::WorkerMemoryExceeded { .. } => ErrorKind::Limit,
        }
    }

    fn get_hint(&self) -> Option<String> {
        match self {
            Self::Truncated { .. } => Some("the file is incomplete: upload or download it again".into()),
            Self::Corrupt { .. } => Some("get a new copy of the file".into()),
            Self::TrailingData { offset, .. } => Some(format!(
                "the bytes may be a corrupt member; if they are not needed, truncate the file to {offset} bytes"
            )),
            Self::DictionaryRequired { .. } => Some("compress the file again without a dictionary".into()),
            Self::UnsupportedResumeState { .. } => {
                Some("finish the job with the version that started it, or delete the checkpoint".into())
            }
            _ => None,
        }
    }
}

impl From<CodecError> for Error {
    #[cold]
    fn from(source: CodecError) -> Self {
        let hint = source.get_hint();
        let error = Error::from_source(source.get_kind(), source);
        match hint {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }
}

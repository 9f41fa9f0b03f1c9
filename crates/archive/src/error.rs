//! The failures of format detection, containers and the walker.
//!
//! A message does not name the source or the failed member, because the caller adds that context. A message names a
//! member only if that member causes the entire archive to fail.

use std::borrow::Cow;
use std::{fmt, io};

use bytesize::ByteSize;
use s3unpack_core::{Error, ErrorKind, truncate_text};

/// The length to which a member name is truncated in a warning or an error.
const MAX_DISPLAYED_NAME_LEN: usize = 256;

/// A failure to read an archive. [`Error::find_source`] recovers it from the [`Error`] that it converts to.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArchiveError {
    // Limits.
    #[error("the archive's output size exceeds the limit of {}: at least {output_bytes} bytes", ByteSize(*limit))]
    OutputTooLarge { limit: u64, output_bytes: u64 },
    #[error("the archive has more than {limit} members: at least {member_count}")]
    TooManyMembers { limit: u64, member_count: u64 },
    #[error(
        "the zip or 7z must be buffered in memory, but exceeds the limit of {}: needs at least {buffer_len} bytes",
        ByteSize(*limit)
    )]
    BufferTooLarge { limit: u64, buffer_len: u64 },
    #[error("a tar member has more than {limit} bytes of metadata: at least {metadata_len}")]
    TarMetadataTooLarge { limit: u64, metadata_len: u64 },

    // Format detection.
    #[error("the file is {format}, which is not supported")]
    UnsupportedFormat { format: &'static str },
    #[error("the file is one volume of a split archive: {reason}")]
    SplitArchive { reason: String },
    #[error("the file's suffix indicates an archive, but its content is {actual}")]
    SuffixMismatch { actual: &'static str },
    #[error("the file's suffix indicates a compressed tar, but its decompressed content is {actual}")]
    TarSuffixMismatch { actual: &'static str },

    // Names.
    #[error("the member's name {name:?} normalizes to an empty path")]
    EmptyName { name: String },
    #[error("the member's name {name:?} has a `..` segment, which could resolve to a path outside DEST")]
    ParentSegmentInName { name: String },
    #[error("unknown name encoding {label:?}: expected an ASCII-compatible WHATWG label or a DOS code page")]
    UnknownNameEncoding { label: String },

    // The data of one member.
    #[error("the member is longer than its declared size of {declared_size} bytes")]
    MemberTooLong { declared_size: u64 },
    #[error("the member ends after {actual_size} bytes, but its declared size is {declared_size} bytes")]
    MemberSizeMismatch { declared_size: u64, actual_size: u64 },
    #[error("CRC-32 checksum mismatch: expected {expected:08x}, got {actual:08x}")]
    ChecksumMismatch { expected: u32, actual: u32 },
    #[error("the {format} data is corrupt: {source}")]
    DataCorrupt { format: &'static str, source: io::Error },
    #[error("the deflate stream consumed over {input_len} bytes without producing output")]
    DeflateStreamStalled { input_len: usize },

    // Encryption.
    #[error("the data is encrypted, and no password was specified")]
    PasswordMissing,
    #[error("the password is incorrect")]
    PasswordIncorrect,
    #[error("the password is incorrect, or the data is corrupt ({source})")]
    PasswordIncorrectOrDataCorrupt { source: Error },
    #[error("the member's AES authentication code does not match its data")]
    AuthenticationFailed,

    // Zip.
    #[error("the zip is truncated: there is no central directory at its end, after {size} bytes")]
    ZipTruncated { size: u64 },
    #[error("the file has no zip central directory at its end, and its content is {actual}")]
    NotAZip { actual: &'static str },
    #[error(
        "the zip's end record at offset {offset} does not refer to a central directory of the entire file, \
         so the zip is corrupt, truncated, or two concatenated zips"
    )]
    ZipEndRecordInvalid { offset: u64 },
    #[error(
        "the zip's central directory is corrupt: expected a complete file header at offset {offset}, got bytes that \
         start with {actual:02x?}"
    )]
    ZipDirectoryCorrupt { offset: u64, actual: Vec<u8> },
    #[error("the zip's central directory has {actual} entries, but its end record declares {declared}")]
    ZipEntryCountMismatch { declared: u64, actual: u64 },
    #[error("the zip entry {name:?} declares {size} bytes, which exceeds the maximum of 2^63 - 1")]
    ZipSizeInvalid { name: String, size: u64 },
    #[error(
        "the zip entry {name:?} is outside the archive's data, which ends at offset {directory_offset}: \
         the entry extends to at least offset {min_end}"
    )]
    ZipEntryOutOfBounds { name: String, min_end: u64, directory_offset: u64 },
    #[error(
        "the zip entries {name:?} and {next_name:?} overlap, as in a zip bomb: \
         the first extends to at least offset {min_end}, and the second starts at offset {next_offset}"
    )]
    ZipEntriesOverlap { name: String, next_name: String, min_end: u64, next_offset: u64 },
    #[error(
        "the zip exceeds 4 GiB without Zip64, and the local header of {name:?} is not at offset {offset} \
         plus any multiple of 4 GiB"
    )]
    ZipWrappedOffsetNotFound { name: String, offset: u64 },
    #[error("expected the local header signature 0x04034b50 at the member's offset {offset}, got {actual:#010x}")]
    ZipLocalHeaderMissing { offset: u64, actual: u32 },
    #[error("the member's local header at offset {offset} extends into the next entry")]
    ZipLocalHeaderTruncated { offset: u64 },
    #[error("the member's {field} is {actual} in its local header, but {expected} in the central directory")]
    ZipLocalHeaderMismatch { field: &'static str, expected: String, actual: String },
    #[error("the member's data ends at offset {data_end}, but the next entry starts at offset {next_offset}")]
    ZipDataOverlapsNextEntry { data_end: u64, next_offset: u64 },
    #[error("compression method {method} ({name}) is not supported")]
    ZipMethodUnsupported { method: u16, name: &'static str },
    #[error("PKWARE strong encryption is not supported")]
    ZipEncryptionUnsupported,
    #[error("the checkpoint's resume point at offset {offset} is not valid for this zip member")]
    ZipResumePointInvalid { offset: u64 },

    // Tar.
    #[error("the tar is truncated at offset {offset}{location}")]
    TarTruncated { offset: u64, location: TarLocation },
    #[error("the tar has no end marker after {member_count} members, so it may be truncated between two members")]
    TarEndMarkerMissing { member_count: u64 },
    #[error(
        "the tar header at offset {offset} has an invalid checksum{location}: expected {expected:06o}, got {actual:?}"
    )]
    TarHeaderCorrupt { offset: u64, expected: u32, actual: String, location: TarLocation },
    #[error("the tar has only zeros from offset {start} to its end at {end}, so it may be an incomplete download")]
    TarEndsWithExcessZeros { start: u64, end: u64 },
    #[error(
        "the tar is corrupt after the zero block at offset {start}{location}: expected zero padding at offset \
         {end}, got {actual}"
    )]
    TarCorruptAfterZeroBlock { start: u64, end: u64, actual: &'static str, location: TarLocation },
    #[error(
        "the tar header before offset {offset} has an invalid size field: expected a number below 2^64, got {field:?}"
    )]
    TarSizeInvalid { offset: u64, field: String },
    #[error("the tar header before offset {offset} declares {size} bytes, which end after offset 2^63 - 1")]
    TarSizeTooLarge { offset: u64, size: u64 },
    #[error(
        "the PAX header before offset {offset} has a malformed record: expected `LENGTH KEY=VALUE`, with a decimal \
         VALUE for a numeric KEY"
    )]
    TarPaxRecordMalformed { offset: u64 },
    #[error("the member's sparse map is malformed: {reason}")]
    TarSparseMapMalformed { reason: String },
    #[error("GNU sparse format version {major_version} is not supported: expected 0 or 1")]
    TarSparseVersionUnsupported { major_version: u64 },

    // 7z.
    #[error(
        "the 7z is truncated, or is the first volume of a split archive: \
         expected at least {expected_size} bytes, got {actual_size}"
    )]
    SevenZTruncated { expected_size: u64, actual_size: u64 },
    #[error("the 7z start header is corrupt or partially written: expected CRC-32 {expected:08x}, got {actual:08x}")]
    SevenZStartHeaderCorrupt { expected: u32, actual: u32 },
    #[error("the 7z header is malformed at byte {offset} of {header_len}")]
    SevenZHeaderMalformed { offset: usize, header_len: usize },
    #[error("the 7z header is inconsistent: {reason}")]
    SevenZHeaderInconsistent { reason: String },
    #[error("the 7z uses a method or feature that is not supported: {feature}")]
    SevenZUnsupported { feature: String, source: sevenz_rust2::Error },
    #[error("the 7z is corrupt: {source}")]
    SevenZCorrupt { source: sevenz_rust2::Error },
    #[error("7z block {block_index} ended with {remaining_entry_count} entries unread")]
    SevenZBlockEndedEarly { block_index: usize, remaining_entry_count: usize },
}

impl ArchiveError {
    /// Returns the error's kind and the hint for the user.
    fn classify(&self) -> (ErrorKind, Option<&'static str>) {
        use ArchiveError::*;
        use ErrorKind::*;
        let (kind, hint) = match self {
            OutputTooLarge { .. } => (Limit, "if you trust this archive, raise --max-output"),
            TooManyMembers { .. } => (Limit, "if you trust this archive, raise --max-members"),
            TarMetadataTooLarge { .. } => (Limit, "if you trust this archive, raise --max-metadata"),
            BufferTooLarge { .. } => (Limit, "raise --memory"),

            UnsupportedFormat { .. } => {
                (Unsupported, "ask the sender for a zip, tar, 7z, gzip, bzip2, xz, zstd or lz4 file")
            }
            SplitArchive { .. } => {
                (Unsupported, "join the volumes into one archive first (zip -s 0 for .z01, cat for .001)")
            }
            ZipMethodUnsupported { .. } | ZipEncryptionUnsupported => {
                (Unsupported, "ask the sender for a zip with deflate compression and, if any, AES encryption")
            }
            SevenZUnsupported { .. } => (Unsupported, "ask the sender for a 7z with LZMA2 compression, or a zip"),
            TarSparseVersionUnsupported { .. } => return (Unsupported, None),

            EmptyName { .. } => return (BadName, None),
            ParentSegmentInName { .. } => {
                (BadName, "ask the sender for an archive without `..` in its paths, or --exclude this member")
            }
            UnknownNameEncoding { .. } => {
                (Usage, "pass an encoding such as shift_jis, gbk, big5, euc-kr, cp437, cp850, cp866 or windows-1252")
            }

            PasswordMissing | PasswordIncorrect | PasswordIncorrectOrDataCorrupt { .. } => {
                (Password, "pass the correct password in S3UNPACK_PASSWORD, --password-file or --password-secret")
            }

            SuffixMismatch { .. } | TarSuffixMismatch { .. } | NotAZip { .. } => {
                (Corrupt, "check how the file was downloaded or uploaded; if its content is correct, change its suffix")
            }
            TarEndMarkerMissing { .. } | TarEndsWithExcessZeros { .. } => {
                (Corrupt, "if the tar is complete, pass --allow-missing-end-marker")
            }
            ZipResumePointInvalid { .. } => return (Corrupt, None),
            MemberTooLong { .. }
            | MemberSizeMismatch { .. }
            | ChecksumMismatch { .. }
            | DataCorrupt { .. }
            | DeflateStreamStalled { .. }
            | AuthenticationFailed
            | ZipTruncated { .. }
            | ZipEndRecordInvalid { .. }
            | ZipDirectoryCorrupt { .. }
            | ZipEntryCountMismatch { .. }
            | ZipSizeInvalid { .. }
            | ZipEntryOutOfBounds { .. }
            | ZipEntriesOverlap { .. }
            | ZipWrappedOffsetNotFound { .. }
            | ZipLocalHeaderMissing { .. }
            | ZipLocalHeaderTruncated { .. }
            | ZipLocalHeaderMismatch { .. }
            | ZipDataOverlapsNextEntry { .. }
            | TarTruncated { .. }
            | TarHeaderCorrupt { .. }
            | TarCorruptAfterZeroBlock { .. }
            | TarSizeInvalid { .. }
            | TarSizeTooLarge { .. }
            | TarPaxRecordMalformed { .. }
            | TarSparseMapMalformed { .. }
            | SevenZTruncated { .. }
            | SevenZStartHeaderCorrupt { .. }
            | SevenZHeaderMalformed { .. }
            | SevenZHeaderInconsistent { .. }
            | SevenZCorrupt { .. }
            | SevenZBlockEndedEarly { .. } => {
                (Corrupt, "download or upload the archive again, or ask its sender for a new copy")
            }
        };
        (kind, Some(hint))
    }
}

impl From<ArchiveError> for Error {
    fn from(error: ArchiveError) -> Self {
        match error.classify() {
            (kind, Some(hint)) => Error::from_source(kind, error).with_hint(hint),
            (kind, None) => Error::from_source(kind, error),
        }
    }
}

impl From<ArchiveError> for io::Error {
    fn from(error: ArchiveError) -> Self {
        Error::from(error).into()
    }
}

/// The position of a tar error relative to the most recent member.
#[derive(Debug, PartialEq, Eq)]
pub enum TarLocation {
    /// No member has been read.
    BeforeFirstMember,
    /// In the data of the member with this name.
    InsideMember(String),
    /// After the data of the member with this name.
    AfterMember(String),
}

/// Formats the location as a clause that ends a message.
impl fmt::Display for TarLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BeforeFirstMember => Ok(()),
            Self::InsideMember(name) => write!(f, ", inside {name:?}"),
            Self::AfterMember(name) => write!(f, ", after {name:?}"),
        }
    }
}

/// Converts a `Corrupt` error in decrypted data to a `Password` error, because an incorrect password has the same
/// effect.
pub(crate) fn map_to_password_error(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Corrupt => ArchiveError::PasswordIncorrectOrDataCorrupt { source: error }.into(),
        _ => error,
    }
}

/// Truncates a member name, which can be a megabyte long, for a warning or an error.
pub(crate) fn truncate_name(name: &str) -> Cow<'_, str> {
    truncate_text(name, MAX_DISPLAYED_NAME_LEN)
}

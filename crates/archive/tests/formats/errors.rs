//! A snapshot test of the kind, the message and the hint of every [`ArchiveError`].

use std::io;

use s3unpack_archive::ArchiveError::{self, *};
use s3unpack_archive::TarLocation;
use s3unpack_core::Error;

fn create_every_error() -> Vec<ArchiveError> {
    let name = "d/a.csv";
    vec![
        OutputTooLarge { limit: 16 << 30, output_bytes: 17 << 30 },
        TooManyMembers { limit: 100, member_count: 101 },
        BufferTooLarge { limit: 1 << 30, buffer_len: 2 << 30 },
        TarMetadataTooLarge { limit: 1 << 20, metadata_len: 2 << 20 },
        UnsupportedFormat { format: "a rar archive" },
        SplitArchive { reason: "its suffix is .z01".into() },
        SuffixMismatch { actual: "an HTML page" },
        TarSuffixMismatch { actual: "text" },
        EmptyName { name: "./".into() },
        ParentSegmentInName { name: "../a.csv".into() },
        UnknownNameEncoding { label: "cp1".into() },
        MemberTooLong { declared_size: 3 },
        MemberSizeMismatch { declared_size: 5, actual_size: 4 },
        ChecksumMismatch { expected: 1, actual: 0xdead_beef },
        DataCorrupt { format: "PPMd", source: io::ErrorKind::UnexpectedEof.into() },
        DeflateStreamStalled { input_len: 8 << 20 },
        PasswordMissing,
        PasswordIncorrect,
        PasswordIncorrectOrDataCorrupt { source: AuthenticationFailed.into() },
        AuthenticationFailed,
        ZipTruncated { size: 900 },
        NotAZip { actual: "an HTML page" },
        ZipEndRecordInvalid { offset: 900 },
        ZipDirectoryCorrupt { offset: 800, actual: vec![0; 4] },
        ZipEntryCountMismatch { declared: 3, actual: 2 },
        ZipSizeInvalid { name: name.into(), size: u64::MAX },
        ZipEntryOutOfBounds { name: name.into(), min_end: 801, directory_offset: 800 },
        ZipEntriesOverlap { name: name.into(), next_name: "b.csv".into(), min_end: 201, next_offset: 200 },
        ZipWrappedOffsetNotFound { name: name.into(), offset: 100 },
        ZipLocalHeaderMissing { offset: 100, actual: 0 },
        ZipLocalHeaderTruncated { offset: 100 },
        ZipLocalHeaderMismatch { field: "compression method", expected: "0".into(), actual: "8".into() },
        ZipDataOverlapsNextEntry { data_end: 201, next_offset: 200 },
        ZipMethodUnsupported { method: 6, name: "Implode" },
        ZipEncryptionUnsupported,
        ZipResumePointInvalid { offset: 100 },
        TarTruncated { offset: 514, location: TarLocation::InsideMember(name.into()) },
        TarEndMarkerMissing { member_count: 2 },
        TarHeaderCorrupt {
            offset: 0,
            expected: 0o11000,
            actual: "011001".into(),
            location: TarLocation::BeforeFirstMember,
        },
        TarCorruptAfterZeroBlock {
            start: 1024,
            end: 1536,
            actual: "a truncated block",
            location: TarLocation::AfterMember(name.into()),
        },
        TarSizeInvalid { offset: 512, field: "9".into() },
        TarSizeTooLarge { offset: 512, size: 1 << 63 },
        TarPaxRecordMalformed { offset: 1024 },
        TarSparseMapMalformed { reason: "the regions total 4 bytes, but the tar stores 5".into() },
        TarSparseVersionUnsupported { major_version: 2 },
        SevenZTruncated { expected_size: 900, actual_size: 800 },
        SevenZStartHeaderCorrupt { expected: 0, actual: 0x0fd5_9b8d },
        SevenZHeaderMalformed { header_len: 90, offset: 7 },
        SevenZHeaderInconsistent { reason: "block 0 extends past the file size of 100 bytes".into() },
        SevenZUnsupported {
            feature: "DEFLATE64".into(),
            source: sevenz_rust2::Error::UnsupportedCompressionMethod("DEFLATE64".into()),
        },
        SevenZCorrupt { source: sevenz_rust2::Error::ChecksumVerificationFailed },
        SevenZBlockEndedEarly { block_index: 1, remaining_entry_count: 2 },
    ]
}

#[test]
fn error_kinds_messages_and_hints_match_the_snapshot() {
    let errors = create_every_error().into_iter().map(Error::from);
    let lines: Vec<_> = errors.map(|error| format!("{:?}: {}", error.kind(), error.to_single_line())).collect();
    insta::assert_snapshot!(lines.join("\n"));
}

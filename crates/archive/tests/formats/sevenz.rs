//! 7z methods, block selection, headers and limits.

use std::io::{self, BufRead};
use std::ops::Range;
use std::sync::Mutex;

use s3unpack_archive::ArchiveError::*;
use s3unpack_archive::format::RandomAccess;
use s3unpack_archive::format::sevenz::Archive;
use s3unpack_core::{Error, ErrorKind, Result};

use crate::support::assertions::{assert_archive_error, assert_files_equal, expand_archive, expand_with_options};
use crate::support::data::*;
use crate::support::harness::{BoundedResources, WalkOptions, walk_archive};
use crate::support::sevenz_builder::*;

/// Records the ranges that are opened, and fails those that start at `failing_offset`.
struct RecordingSource {
    bytes: Vec<u8>,
    opened_ranges: Mutex<Vec<Range<u64>>>,
    failing_offset: Option<u64>,
}

impl RandomAccess for RecordingSource {
    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        self.opened_ranges.lock().unwrap().push(range.clone());
        if self.failing_offset == Some(range.start) {
            return Err(Error::new(ErrorKind::SourceChanged, "the source was replaced"));
        }
        self.bytes.open(range)
    }
}

impl RecordingSource {
    fn new(bytes: Vec<u8>, failing_offset: Option<u64>) -> Self {
        Self { bytes, opened_ranges: Mutex::default(), failing_offset }
    }

    /// Returns the index and size of each requested entry. Reads of the header are not recorded.
    fn read_entry_sizes(&self, is_requested: &dyn Fn(usize) -> bool) -> Result<Vec<(usize, u64)>> {
        let WalkOptions { config, resources, .. } = WalkOptions::default();
        let archive = Archive::open(&self.bytes, &config, &resources, &mut |_| Ok(()))?;
        let mut sizes = Vec::new();
        for group_index in 0..archive.block_group_count() {
            archive.read_block_group(group_index, self, &resources, is_requested, &mut |index, reader| {
                sizes.extend(io::copy(reader, &mut io::sink()).map(|size| (index, size)));
                Ok(())
            })?;
        }
        Ok(sizes)
    }
}

#[test]
fn every_method_decodes_in_solid_and_separate_blocks() {
    let expected =
        build_file_map((0..7).map(|index| (format!("d/{index}.csv"), generate_csv(index, 100 + 37 * index as usize))));
    let deflate = CoderSpec { header_bytes: b"\x03\x04\x01\x08", encode: compress_deflate };
    let deflate64 = CoderSpec { header_bytes: b"\x03\x04\x01\x09", encode: compress_deflate };
    let bzip2 = CoderSpec { header_bytes: b"\x03\x04\x02\x02", encode: compress_bzip2 };
    let zstd = CoderSpec { header_bytes: b"\x04\x04\xf7\x11\x01", encode: compress_zstd };
    for coder in [COPY, LZMA2, DELTA, deflate, deflate64, bzip2, zstd] {
        for files_per_block in [1, 3, 7] {
            assert_files_equal(expand_archive("a.7z", &build_7z(&expected, coder, files_per_block)), &expected);
        }
    }
}

#[test]
fn small_blocks_share_one_request_and_unrequested_blocks_are_not_fetched() {
    let files = build_file_map((0..300).map(|index| (format!("{index:03}"), [7; 10])));
    for coder in [COPY, DELTA] {
        let source = RecordingSource::new(build_7z(&files, coder, 2), None);
        assert_eq!(source.read_entry_sizes(&|_| true).unwrap().len(), 300);
        assert_eq!(source.read_entry_sizes(&|index| index == 101 || index == 110).unwrap(), [(101, 10), (110, 10)]);
        assert_eq!(*source.opened_ranges.lock().unwrap(), [32..3032, 1032..1152]);
    }
}

#[test]
fn source_error_is_not_reported_as_corruption() {
    for coder in [COPY, LZMA2, DELTA] {
        let source = RecordingSource::new(build_7z(generate_two_files(), coder, 2), Some(32));
        assert_eq!(source.read_entry_sizes(&|_| true).unwrap_err().kind(), ErrorKind::SourceChanged);
    }
}

#[test]
fn corrupt_entry_does_not_fail_later_entries() {
    let files = generate_two_files();
    for (coder, files_per_block) in [(COPY, 2), (LZMA2, 1), (DELTA, 1)] {
        let mut archive = build_7z(&files, coder, files_per_block);
        archive[50] ^= 1;
        let members = walk_archive("a.7z", &archive, &WalkOptions::default()).unwrap().members;
        assert_eq!(members[0].data.as_ref().unwrap_err().kind(), ErrorKind::Corrupt);
        assert_eq!(members[1].data.as_ref(), Ok(&files["d/b.csv"]));
    }
}

#[test]
fn invalid_archive_is_rejected_with_its_cause() {
    let files = generate_two_files();
    let archive = build_7z(&files, COPY, 2);
    assert_archive_error!(expand_archive("a.7z", &archive[..archive.len() - 1]), SevenZTruncated { .. });

    let unfinished_archive = [&archive[..8], &[0; 24], &archive[32..]].concat();
    assert_archive_error!(expand_archive("a.7z", &unfinished_archive), SevenZStartHeaderCorrupt { .. });

    let unknown_coder = CoderSpec { header_bytes: b"\x01\x77", ..COPY };
    assert_archive_error!(expand_archive("a.7z", &build_7z(&files, unknown_coder, 2)), SevenZUnsupported { .. });

    let ppmd_with_2_gib_model = CoderSpec { header_bytes: b"\x23\x03\x04\x01\x05\x06\0\0\0\x80", ..COPY };
    let error = expand_archive("a.7z", &build_7z(&files, ppmd_with_2_gib_model, 2)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit);
    assert!(error.to_string().starts_with("a 7z block's window"), "{error}");

    let options = WalkOptions::with_config(|config| config.max_members = 1);
    assert_archive_error!(expand_with_options("a.7z", &archive, &options), TooManyMembers { limit: 1, .. });
}

#[test]
fn compressed_header_without_substreams_is_accepted_and_verified() {
    let files_info = b"\x05\x01\x11\x05\0a\0\0\0\0";
    let header = [b"\x01\x04", &build_single_block_streams(0, COPY, b"data")[..], files_info, b"\0"].concat();
    let archive = assemble_7z_with_compressed_header(b"data", &header);
    assert_files_equal(expand_archive("a.7z", &archive), &build_file_map([("a", "data")]));
    let corrupt_archive = assemble_7z_with_compressed_header(b"date", &header);
    assert_archive_error!(expand_archive("a.7z", &corrupt_archive), ChecksumMismatch { .. });
}

#[test]
fn memory_for_the_declared_file_count_is_reserved_before_parsing() {
    let header = [b"\x01\x05", &encode_numbers([100_000])[..], &[0; 100_000]].concat();
    let options = WalkOptions { resources: BoundedResources::new(10 << 20), ..WalkOptions::default() };
    let result = expand_with_options("a.7z", &assemble_7z_with_compressed_header(b"", &header), &options);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Limit);
}

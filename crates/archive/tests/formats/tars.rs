//! Tar header variants, sparse files, end markers and limits.

use std::iter;
use std::sync::Arc;

use s3unpack_archive::ArchiveError::*;
use s3unpack_archive::TarLocation;
use s3unpack_archive::format::tar::{TarEntry, TarReader};
use s3unpack_archive::format::{MemberKind, ReadConfig, SpecialFileKind};
use s3unpack_core::ErrorKind;

use crate::support::assertions::{assert_archive_error, assert_files_equal, expand_archive, expand_with_options};
use crate::support::data::*;
use crate::support::harness::{BoundedResources, WalkOptions, walk_archive};
use crate::support::tar_builder::*;

const MISSING_END_MARKER_WARNING: &str =
    "the tar has no end marker after 2 members, so it may be truncated between two members";

fn read_next_entry(reader: &mut TarReader<&[u8]>) -> Option<Arc<TarEntry>> {
    reader.next_entry(&mut |_| Ok(())).unwrap()
}

fn build_tar_without_end_marker() -> Vec<u8> {
    let mut archive = build_tar(generate_two_files());
    archive.truncate(archive.len() - END_MARKER.len());
    archive
}

#[test]
fn every_header_variant_yields_the_name_and_size() {
    let long_name = "long/".repeat(40) + "a";
    let star_prefix = "p".repeat(131);
    let build_with_fields = |fields: &[HeaderField]| build_entry("a", b'0', fields, b"data");
    let mut signed_checksum = build_entry(b"\xc3\xa9", 0, &[], b"data");
    let unsigned_sum = tar::Header::from_byte_slice(&signed_checksum[..512]).cksum().unwrap();
    signed_checksum[148..155].copy_from_slice(format!("{:07o}", unsigned_sum - 512).as_bytes());
    let star_fields = [POSIX_MAGIC, (PREFIX_OFFSET, star_prefix.as_bytes()), (476, b"123"), (508, b"tar")];
    let pax_overrides = build_pax_header(b'x', &[("path", "x\ny=z"), ("size", "4")]);
    let ignored_headers =
        [build_pax_header(b'g', &[("comment", "commit")]), build_entry("label", b'V', &[GNU_MAGIC], b"")];
    let cases = [
        ("a", build_entry("a", 0, &[(SIZE_OFFSET, b"         4 \0")], b"data")),
        ("é", signed_checksum),
        ("p/a", build_with_fields(&[POSIX_MAGIC, (PREFIX_OFFSET, b"p")])),
        ("p/a", build_with_fields(&[(257, b"ustar\0\0\0"), (PREFIX_OFFSET, b"p")])),
        ("a", build_with_fields(&[GNU_MAGIC, (PREFIX_OFFSET, b"12345670123")])),
        (&format!("{star_prefix}/a"), build_with_fields(&star_fields)),
        ("a", build_with_fields(&[GNU_MAGIC, (SIZE_OFFSET, b"\x80\0\0\0\0\0\0\0\0\0\0\x04")])),
        (&long_name, [build_long_name_entry(b'L', long_name.as_bytes()), build_file_entry("a", b"data")].concat()),
        ("x\ny=z", [pax_overrides, build_with_fields(&[POSIX_MAGIC, (SIZE_OFFSET, &[0; 12])])].concat()),
        ("a", [ignored_headers.concat(), build_file_entry("a", b"data")].concat()),
        ("caf%E9", build_entry(b"caf\xe9", b'7', &[GNU_MAGIC], b"data")),
        ("BZh91AY&SY\\", build_file_entry("BZh91AY&SY\\", b"data")),
    ];
    for (expected_path, blocks) in cases {
        let result = expand_archive("export", &[&blocks, END_MARKER].concat());
        assert_files_equal(result, &build_file_map([(expected_path, "data")]));
    }
}

#[test]
fn name_encoding_applies_to_names_that_are_not_utf8() {
    let archive = [&build_entry(b"caf\xe9", b'0', &[], b""), END_MARKER].concat();
    let options = WalkOptions::with_config(|config| config.name_encoding = "latin1".parse().ok());
    assert_files_equal(expand_with_options("a.tar", &archive, &options), &build_file_map([("café", "")]));
}

#[test]
fn links_directories_and_devices_have_no_data() {
    let size = encode_octal(&[700]);
    let target = "t".repeat(150);
    let blocks = [
        build_entry("dir", b'5', &[POSIX_MAGIC, (SIZE_OFFSET, &size)], b""),
        build_entry("v7 dir/", 0, &[], b""),
        build_entry("dump", b'D', &[GNU_MAGIC], b"Ya\0\0"),
        build_long_name_entry(b'K', target.as_bytes()),
        build_entry("hard", b'1', &[GNU_MAGIC, (SIZE_OFFSET, &size)], b""),
        build_entry("soft", b'2', &[POSIX_MAGIC, (LINK_NAME_OFFSET, b"a")], b""),
        build_entry("null", b'3', &[POSIX_MAGIC], b""),
        build_entry("fifo", b'6', &[POSIX_MAGIC], b""),
        build_entry("acl", b'A', &[POSIX_MAGIC], b"user::rw-"),
        build_pax_header(b'x', &[("mtime", "1")]),
        build_entry("link with data", b'1', &[POSIX_MAGIC, (LINK_NAME_OFFSET, b"a")], b"data"),
        END_MARKER.into(),
    ];
    let members = walk_archive("a.tar", &blocks.concat(), &WalkOptions::default()).unwrap().members;
    let expected_kinds = [
        MemberKind::Directory,
        MemberKind::Directory,
        MemberKind::Directory,
        MemberKind::HardLink { target },
        SpecialFileKind::Symlink.into(),
        SpecialFileKind::Device.into(),
        SpecialFileKind::NamedPipe.into(),
        SpecialFileKind::ExtendedMetadata.into(),
        MemberKind::File,
    ];
    assert_eq!(members.into_iter().map(|member| member.kind).collect::<Vec<_>>(), expected_kinds);
}

#[test]
fn every_sparse_format_yields_zeros_for_holes_and_resumes_at_any_offset() {
    let config = ReadConfig::default();
    let SparseFixture { content, encodings } = build_sparse_fixture();
    for (format, blocks) in encodings.into_iter().chain([("not sparse", build_file_entry("s", &content))]) {
        let archive = [&blocks, &build_file_entry("next", b"x"), END_MARKER].concat();
        assert_eq!(
            expand_archive("a.tar", &archive),
            Ok(build_file_map([("s", &content[..]), ("next", b"x")])),
            "{format}"
        );

        let first_entry = read_next_entry(&mut TarReader::new(&archive[..], &config)).unwrap();
        assert_eq!(first_entry.data_range().is_some(), format == "not sparse");
        let serialized_entry = serde_json::to_string(&first_entry).unwrap();
        for offset in (0..7000).step_by(256).chain([513, 6999, 7000]) {
            let entry: Arc<TarEntry> = serde_json::from_str(&serialized_entry).unwrap();
            let input = &archive[entry.get_stream_offset(offset) as usize..];
            let mut reader = TarReader::resume(input, entry, offset, &config);
            assert!(read_all_bytes(&mut reader) == content[offset as usize..], "{format} from offset {offset}");
            assert_eq!(read_next_entry(&mut reader).unwrap().name, "next");
        }
    }
}

#[test]
fn bytes_after_the_last_member_determine_the_entry_count_and_end_marker() {
    let complete_tar = build_tar(generate_two_files());
    let members = build_tar_without_end_marker();
    let extra_member = build_file_entry("extra", b"x");
    let trailing_text = b"-- sent by the export service";
    let cases: [(&[&[u8]], usize, bool); 7] = [
        (&[&members], 2, false),
        (&[&members, &END_MARKER[..512]], 2, true),
        (&[&complete_tar, trailing_text], 2, true),
        (&[&complete_tar, &generate_random_bytes(1, 512), &extra_member], 2, true),
        (&[&complete_tar, END_MARKER, &extra_member, END_MARKER], 3, true),
        (&[&complete_tar, &extra_member], 3, false),
        (&[END_MARKER], 0, true),
    ];
    for (segments, expected_count, has_end_marker) in cases {
        let archive = segments.concat();
        let mut reader = TarReader::new(&archive[..], &ReadConfig::default());
        assert_eq!(iter::from_fn(|| read_next_entry(&mut reader)).count(), expected_count);
        assert_eq!(reader.has_end_marker(), has_end_marker);
    }
    let gzip_with_trailing_text = [&compress_gzip(&complete_tar)[..], trailing_text].concat();
    assert_files_equal(expand_archive("a.tgz", &gzip_with_trailing_text), &generate_two_files());
}

#[test]
fn uncompressed_tar_without_end_marker_fails_unless_allowed() {
    let archive = build_tar_without_end_marker();
    let error = assert_archive_error!(expand_archive("a.tar", &archive), TarEndMarkerMissing { .. });
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.hint().unwrap().contains("--allow-missing-end-marker"));

    let options = WalkOptions::with_config(|config| config.allow_missing_end_marker = true);
    assert_files_equal(expand_with_options("a.tar", &archive, &options), &generate_two_files());
    assert_eq!(walk_archive("a.tar", &archive, &options).unwrap().warnings, [MISSING_END_MARKER_WARNING]);
}

#[test]
fn preallocated_file_with_missing_data_is_not_a_complete_tar() {
    let archive = build_tar([("a.csv", vec![b'a'; 200_000]), ("b.csv", vec![b'b'; 50_000])]);
    for downloaded_len in [0, 100_000] {
        let mut incomplete = archive[..downloaded_len].to_vec();
        incomplete.resize(archive.len(), 0);
        assert_archive_error!(expand_archive("a.tar", &incomplete), TarEndsWithExcessZeros { .. });
    }
    for file_name in ["a.tgz", "a.tar.gz"] {
        assert_archive_error!(expand_archive(file_name, &[0; 10_240]), SuffixMismatch { .. });
    }
}

#[test]
fn tar_that_is_padded_to_a_large_record_is_complete() {
    for record_len in [10_240, 64_512, 128 << 10, 1 << 20] {
        let mut archive = build_tar(generate_two_files());
        archive.resize(archive.len().next_multiple_of(record_len), 0);
        assert_files_equal(expand_archive("a.tar", &archive), &generate_two_files());
    }
}

#[test]
fn inner_tar_without_end_marker_fails_unless_allowed() {
    let archive = build_tar([("inner.tar", build_tar_without_end_marker())]);
    let mut options = WalkOptions { max_depth: 1, ..WalkOptions::default() };
    assert_archive_error!(expand_with_options("a.tar", &archive, &options), TarEndMarkerMissing { .. });

    options.config.allow_missing_end_marker = true;
    let output = walk_archive("a.tar", &archive, &options).unwrap();
    assert_eq!(output.members.len(), 2);
    assert_eq!(output.warnings, [format!("inner.tar: {MISSING_END_MARKER_WARNING}")]);
}

#[test]
fn compressed_tar_without_end_marker_expands_with_a_warning() {
    let archive = compress_gzip(&build_tar_without_end_marker());
    assert_files_equal(expand_archive("a.tgz", &archive), &generate_two_files());
    assert_eq!(
        walk_archive("a.tgz", &archive, &WalkOptions::default()).unwrap().warnings,
        [MISSING_END_MARKER_WARNING]
    );
}

#[test]
fn corruption_that_would_hide_members_is_rejected() {
    let member = build_file_entry("a", b"data");
    let text = generate_csv(1, 20 * 512);
    let expand_segments = |segments: &[&[u8]]| expand_archive("a.tar", &segments.concat());

    assert_archive_error!(
        expand_segments(&[&member[..514]]),
        TarTruncated { offset: 514, location: TarLocation::InsideMember(name) } if name == "a"
    );
    assert_archive_error!(expand_segments(&[&member, &member[..76]]), TarTruncated { offset: 1100, .. });
    assert_archive_error!(expand_segments(&[&member, &build_pax_header(b'x', &[("path", "b")])]), TarTruncated { .. });
    let zero_block_cases: [&[&[u8]]; 4] = [
        &[&member, &END_MARKER[..512], &text[..512], END_MARKER],
        &[&member, END_MARKER, END_MARKER, &text, &member, END_MARKER],
        &[&member, END_MARKER, &member[..300]],
        &[END_MARKER, END_MARKER, b"an ISO image starts with zeros too"],
    ];
    for segments in zero_block_cases {
        assert_archive_error!(expand_segments(segments), TarCorruptAfterZeroBlock { .. });
    }
    let malformed_pax = build_entry("x", b'x', &[POSIX_MAGIC], b"99 path=a\n");
    assert_archive_error!(expand_segments(&[&malformed_pax, &member]), TarPaxRecordMalformed { .. });
    let invalid_map = build_pax_header(b'x', &[("GNU.sparse.size", "10"), ("GNU.sparse.map", "8,4")]);
    assert_archive_error!(expand_segments(&[&invalid_map, &member]), TarSparseMapMalformed { .. });
    assert_archive_error!(expand_segments(&[&build_entry("a", b'M', &[GNU_MAGIC], b"data")]), SplitArchive { .. });
}

#[test]
fn metadata_over_the_limit_is_rejected_before_it_is_read() {
    let oversized_name = build_entry("x", b'L', &[GNU_MAGIC, (SIZE_OFFSET, &encode_octal(&[4 << 30]))], b"");
    let empty_pax_headers = build_entry("x", b'x', &[POSIX_MAGIC], b"").repeat(2049);
    for archive in [oversized_name, empty_pax_headers] {
        let error = assert_archive_error!(expand_archive("a.tar", &archive), TarMetadataTooLarge { .. });
        assert_eq!(error.kind(), ErrorKind::Limit);
    }
}

#[test]
fn metadata_over_the_memory_budget_is_rejected_before_it_is_read() {
    let header_only = build_entry("x", b'L', &[GNU_MAGIC, (SIZE_OFFSET, &encode_octal(&[1_000_000]))], b"");
    let options = WalkOptions { resources: BoundedResources::new(1 << 20), ..WalkOptions::default() };
    assert_eq!(expand_with_options("a.tar", &header_only, &options).unwrap_err().kind(), ErrorKind::Limit);
}

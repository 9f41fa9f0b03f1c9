//! Guarantee 1: writes are atomic. An output is either complete and verified, or absent.

use super::common::{LARGE_MEMBER, SMALL_MEMBER, generate_members};
use crate::support::fixtures::{
    ZipBuilder, build_archive, build_tar, compress_deflate_at_level, compress_gzip, compress_gzip_at_level,
    corrupt_gzip_crc, generate_small_files, random_bytes,
};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FileMap, MIB, Operation, RequestMatcher, build_file_map, exclude_files,
};

/// Builds a 17 MiB tar.gz whose only defect is the CRC-32 in its trailer.
fn build_tar_gz_with_corrupt_crc() -> Vec<u8> {
    corrupt_gzip_crc(compress_gzip_at_level(0, build_tar(generate_members("a.tar.gz", 1))))
}

#[test]
fn zip_member_with_incorrect_crc_or_size_is_not_written() {
    let large_data = random_bytes(1, 17 * MIB);
    let deflated_data = compress_deflate_at_level(1, "data");
    let archive = ZipBuilder::default()
        .add_raw("crc.csv", 8, &deflated_data, 1, 4)
        .add_raw("short.csv", 8, &deflated_data, crc32fast::hash(b"data"), 5)
        .add_raw("long.csv", 8, &deflated_data, crc32fast::hash(b"dat"), 3)
        .add_raw("deflated.bin", 8, &compress_deflate_at_level(0, &large_data), 1, large_data.len())
        .add_raw("stored.bin", 0, &large_data, 1, large_data.len())
        .add_deflated("valid.csv", "valid")
        .finish();
    for fixture in ExpandFixture::iter_dests("a.zip") {
        let mut output = fixture.upload_source(&archive).assert_expand_fails(&[], ErrorKind::Corrupt);
        for member in ["crc.csv", "short.csv", "long.csv", "deflated.bin", "stored.bin"] {
            output = output.assert_member_failed(member);
        }
        fixture.assert_outputs(&build_file_map([("valid.csv", "valid")]));
        assert_eq!(fixture.read_manifest(), None);
    }
}

#[test]
fn corrupt_or_truncated_gzip_has_no_outputs() {
    for archive_name in ["large.bin.gz", "a.tar.gz"] {
        let valid_archive = build_archive(archive_name, &generate_members(archive_name, 1));
        let truncated_archive = valid_archive[..valid_archive.len() - 100_000].to_vec();
        for archive in [corrupt_gzip_crc(valid_archive), truncated_archive] {
            for fixture in ExpandFixture::iter_dests(archive_name) {
                fixture.upload_source(&archive);
                fixture.assert_expand_fails(&[], ErrorKind::Corrupt).assert_stderr_contains(archive_name);
                fixture.assert_complete(&FileMap::new());
                assert_eq!(fixture.read_manifest(), None);
            }
        }
    }
}

#[test]
fn trailing_data_after_stream_reports_its_offset_and_writes_nothing() {
    let stream = compress_gzip("data");
    for fixture in ExpandFixture::iter_dests("a.csv.gz") {
        fixture.upload_source([&stream[..], b"junk"].concat());
        fixture.assert_expand_fails(&[], ErrorKind::TrailingData).assert_stderr_contains(&stream.len().to_string());
        fixture.assert_outputs(&FileMap::new());
    }
}

#[test]
fn truncated_uncompressed_tar_keeps_its_complete_members() {
    let members = generate_members("a.tar", 1);
    let archive = build_tar(&members);
    for fixture in ExpandFixture::iter_dests("a.tar") {
        fixture.upload_source(&archive[..archive.len() - MIB]);
        fixture.assert_expand_fails(&[], ErrorKind::Corrupt).assert_stderr_contains(LARGE_MEMBER);
        fixture.assert_outputs(&exclude_files(&members, &[LARGE_MEMBER]));
        assert_eq!(fixture.read_manifest(), None);
    }
}

#[test]
fn keep_partial_keeps_complete_members_of_truncated_compressed_tar() {
    let members = generate_members("a.tar.gz", 1);
    let archive = build_archive("a.tar.gz", &members);
    for fixture in ExpandFixture::iter_dests("a.tar.gz") {
        fixture.upload_source(&archive[..10 * MIB]).assert_expand_fails(&["--keep-partial"], ErrorKind::Corrupt);
        fixture.assert_outputs(&exclude_files(&members, &[LARGE_MEMBER]));
        assert_eq!(fixture.read_manifest(), None);
    }
}

#[test]
fn corrupt_reupload_does_not_modify_previous_outputs() {
    let old_members = generate_small_files(1, 12);
    let corrupt_archive = corrupt_gzip_crc(compress_gzip(build_tar(generate_small_files(2, 20))));
    for fixture in ExpandFixture::iter_dests("a.tar.gz") {
        fixture.upload_members(&old_members).assert_expand_succeeds(&[]);
        fixture.upload_source(&corrupt_archive).assert_expand_fails(&["--prune"], ErrorKind::Corrupt);
        fixture.assert_outputs(&old_members);
    }
}

#[test]
fn corrupt_tar_with_overwrite_does_not_modify_foreign_objects() {
    let members = generate_small_files(1, 12);
    let foreign_objects = build_file_map([(SMALL_MEMBER, &b"foreign"[..]), ("d0/f000.csv", &members["d0/f000.csv"])]);
    for fixture in ExpandFixture::iter_dests("a.tar.gz") {
        foreign_objects.iter().for_each(|(key, data)| fixture.put_foreign_object(key, data));
        fixture.upload_source(corrupt_gzip_crc(compress_gzip(build_tar(&members))));
        fixture.assert_expand_fails(&["--overwrite"], ErrorKind::Corrupt);
        fixture.assert_outputs(&foreign_objects);
    }
}

#[test]
fn checksum_failure_rolls_back_outputs_of_earlier_attempts() {
    let archive = build_tar_gz_with_corrupt_crc();
    for use_sigkill in [false, true] {
        for fixture in ExpandFixture::iter_simulated_dests("a.tar.gz") {
            fixture.upload_source(&archive);
            let blocked_reads = fixture.block_requests(fixture.match_source_reads(6 * MIB..16 * MIB));
            let mut process = fixture.build_expand_command().spawn();
            process.wait_until(|| fixture.read_outputs().contains_key(SMALL_MEMBER));
            if use_sigkill {
                process.kill();
            } else {
                process.terminate().assert_exit_code(75);
            }
            blocked_reads.discard_requests();
            fixture.assert_expand_fails(&[], ErrorKind::Corrupt);
            fixture.assert_complete(&FileMap::new());
        }
    }
}

#[test]
fn rollback_keeps_output_that_another_writer_replaced() {
    let archive = build_tar_gz_with_corrupt_crc();
    for fixture in ExpandFixture::iter_simulated_dests("a.tar.gz") {
        fixture.upload_source(&archive);
        let blocked_reads = fixture.block_requests(fixture.match_source_reads(6 * MIB..16 * MIB));
        let mut process = fixture.build_expand_command().arg("--json").spawn();
        process.wait_until(|| fixture.read_outputs().contains_key(SMALL_MEMBER));
        fixture.put_foreign_object(SMALL_MEMBER, "foreign");
        blocked_reads.release_requests();
        process.wait().assert_exit_code(1).assert_error_kind(ErrorKind::Corrupt);
        fixture.assert_outputs(&build_file_map([(SMALL_MEMBER, "foreign")]));
    }
}

#[test]
fn denied_part_upload_fails_only_its_member() {
    for archive_name in ["a.zip", "a.tar.gz"] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let members = generate_members(archive_name, 1);
        let later_parts = RequestMatcher::from_operation(Operation::UploadPart).with_first_match(2);
        let denial = fixture.inject_persistent_fault(later_parts, Fault::ACCESS_DENIED);
        fixture.upload_members(&members).assert_expand_fails(&[], ErrorKind::Denied).assert_member_failed(LARGE_MEMBER);
        fixture.assert_outputs(&exclude_files(&members, &[LARGE_MEMBER]));
        denial.release_requests();
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
    }
}

//! Guarantee 7: an input that exceeds a limit is rejected, with an error that names the option that sets the limit.

use tar::EntryType;

use crate::support::fixtures::{
    TarBuilder, ZipBuilder, build_stored_zip, build_tar, build_zip, compress_deflate_at_level, compress_gzip,
    generate_small_files,
};
use crate::support::{ErrorKind, ExpandFixture, FileMap, MIB, Operation, build_file_map};

#[test]
fn zip_with_declared_size_or_member_count_over_limit_fails_before_any_write() {
    let members = build_file_map([("a", [0; 600]), ("b", [0; 600])]);
    for (option, exceeded_limit, exact_limit) in [("--max-output", "1199", "1200"), ("--max-members", "1", "2")] {
        for fixture in ExpandFixture::iter_simulated_dests("a.zip") {
            fixture.upload_members(&members);
            fixture.assert_expand_fails(&[option, exceeded_limit], ErrorKind::Limit).assert_stderr_contains(option);
            assert!(fixture.read_outputs().is_empty());
            fixture.assert_no_write_requests();
            fixture.assert_expand_succeeds(&[option, exact_limit]);
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn stream_over_max_output_fails_during_decoding() {
    let decompression_bomb = compress_gzip(vec![0; MIB]).repeat(1000);
    for fixture in ExpandFixture::iter_simulated_dests("a.gz") {
        fixture.upload_source(&decompression_bomb);
        fixture
            .assert_expand_fails(&["--max-output", "20MiB"], ErrorKind::Limit)
            .assert_stderr_contains("--max-output");
        fixture.assert_complete(&FileMap::new());
        assert!(fixture.count_requests(Operation::UploadPart) <= 4);
    }
}

#[test]
fn tar_fails_at_first_member_over_limit() {
    let members = generate_small_files(1, 30);
    for archive_name in ["a.tar", "a.tar.gz"] {
        for (option, limit) in [("--max-members", "10"), ("--max-output", "2000")] {
            let fixture = ExpandFixture::with_s3_dest(archive_name);
            fixture.upload_members(&members);
            fixture.assert_expand_fails(&[option, limit], ErrorKind::Limit).assert_stderr_contains(option);
            fixture.assert_incomplete(&members);
            assert!(fixture.read_outputs().len() <= 10);
            fixture.assert_expand_succeeds(&[]);
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn zip_with_declared_size_over_default_max_output_fails() {
    const EMPTY_DEFLATE_STREAM: [u8; 2] = [3, 0];
    let mut builder = ZipBuilder::default();
    for index in 0..5 {
        builder = builder.add_raw(&index.to_string(), 8, &EMPTY_DEFLATE_STREAM, 0, 4_000_000_000);
    }
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(builder.finish());
    fixture.assert_expand_fails(&[], ErrorKind::Limit).assert_stderr_contains("--max-output");
}

#[test]
fn member_larger_than_its_declared_size_fails_before_any_write() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let deflated_data = compress_deflate_at_level(1, vec![0; 9 * MIB]);
    fixture.upload_source(ZipBuilder::default().add_raw("oversized", 8, &deflated_data, 0, 10).finish());
    fixture.assert_expand_fails(&[], ErrorKind::Corrupt).assert_member_failed("oversized");
    let requests = fixture.server().get_request_log();
    assert!(!requests.iter().any(|request| request.key.ends_with("oversized") && request.operation.is_write()));
}

#[test]
fn nested_members_and_hard_links_count_toward_limits() {
    let inner_zip = build_zip([("a", [0; 10_000]), ("b", [0; 10_000])]);
    let nested_zip = build_zip([("1.zip", &inner_zip), ("2.zip", &inner_zip)]);
    let mut tar_with_links = TarBuilder::default().add_file("a", [0; 10_000]);
    for index in 0..9 {
        tar_with_links = tar_with_links.add_hard_link(&index.to_string(), "a");
    }
    for (archive_name, archive, option, limit) in [
        ("a.zip", &nested_zip, "--max-output", "30000"),
        ("a.zip", &nested_zip, "--max-members", "3"),
        ("a.tar", &tar_with_links.finish(), "--max-output", "30000"),
    ] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_source(archive);
        fixture.assert_expand_fails(&["--nested", "1", option, limit], ErrorKind::Limit).assert_stderr_contains(option);
        assert!(fixture.read_outputs().len() <= 3);
    }
}

#[test]
fn archive_deeper_than_nested_limit_is_written_unexpanded() {
    let innermost_stream = compress_gzip("data");
    let fixture = ExpandFixture::with_s3_dest("x");
    fixture.upload_source((0..9).fold(innermost_stream.clone(), |stream, _| compress_gzip(stream)));
    fixture.assert_expand_succeeds(&["--nested", "8"]);
    fixture.assert_complete(&build_file_map([("x", innermost_stream)]));
}

#[test]
fn zip_with_overlapping_entries_is_rejected() {
    let mut archive = build_stored_zip([("a", "data"), ("b", "data")]);
    // The archive ends with the second entry's 4-byte local header offset, its 1-byte name and the 22-byte end record.
    let field_start = archive.len() - 22 - 1 - 4;
    archive[field_start..field_start + 4].fill(0);
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(archive).assert_expand_fails(&[], ErrorKind::Corrupt).assert_stderr_contains("overlap");
    fixture.assert_outputs(&FileMap::new());
}

#[test]
fn pax_header_over_max_metadata_is_rejected() {
    let pax_record = format!("2000000 comment={}\n", "x".repeat(2_000_000 - 17));
    let builder = TarBuilder::default().add_entry(EntryType::XHeader, "pax", "", pax_record.as_bytes());
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    fixture.upload_source(builder.add_file("a", "a").finish());
    fixture.assert_expand_fails(&[], ErrorKind::Limit).assert_stderr_contains("--max-metadata");
    fixture.assert_expand_succeeds(&["--max-metadata", "2MiB"]);
    fixture.assert_complete(&build_file_map([("a", "a")]));
}

#[test]
fn key_over_1024_bytes_including_dest_prefix_is_rejected() {
    let longest_name = "k".repeat(1024 - "out/".len());
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    fixture.upload_source(build_tar([(longest_name.clone(), "valid"), (format!("{longest_name}k"), "too long")]));
    let output = fixture.assert_expand_fails(&[], ErrorKind::BadName);
    assert!(output.stderr.replace(',', "").contains("1024"), "{}", output.format_summary());
    fixture.assert_outputs(&build_file_map([(longest_name, "valid")]));
}

//! Tests of `s3unpack expand`: common formats, kinds of SOURCE, object metadata and request counts.

mod shards;

use std::fs;

use crate::support::fixtures::{
    build_archive, build_stored_zip, build_zip, compress_gzip, compress_gzip_at_level, generate_csv,
    generate_small_files, random_bytes,
};
use crate::support::{
    ErrorKind, ExpandFixture, FileMap, MIB, Operation, TestBucket, TestCommand, assert_files_equal, build_file_map,
    merge_files, read_directory,
};

#[test]
fn each_common_format_expands_with_manifest() {
    let members = merge_files(&generate_small_files(1, 20), &build_file_map([("empty.csv", "")]));
    for archive_name in ["a.zip", "stored.zip", "a.tar", "a.tar.gz", "a.tar.bz2"] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&members).assert_expand_succeeds(&[]);
            fixture.assert_complete(&members);
            assert!(fixture.read_manifest().is_some());
        }
    }
}

#[test]
fn members_with_sizes_at_part_boundaries_are_complete() {
    let data = random_bytes(1, 16 * MIB + 1);
    let sizes = [8 * MIB - 1, 8 * MIB, 8 * MIB + 1, 16 * MIB];
    let members = build_file_map(sizes.map(|size| (format!("{size}.bin"), &data[1..=size])));
    for archive_name in ["a.zip", "stored.zip", "a.tar", "a.tar.gz"] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&members).assert_expand_succeeds(&[]);
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn streams_with_undeclared_sizes_at_part_boundaries_are_complete() {
    for size in [0, 8 * MIB, 16 * MIB, 16 * MIB + 1] {
        let data = random_bytes(2, size);
        for fixture in ExpandFixture::iter_dests("a.bin.gz") {
            fixture.upload_source(compress_gzip_at_level(0, &data)).assert_expand_succeeds(&[]);
            fixture.assert_complete(&build_file_map([("a.bin", &data)]));
        }
    }
}

#[test]
fn archive_without_members_succeeds() {
    for archive_name in ["a.zip", "a.tar", "a.tar.gz"] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&FileMap::new()).assert_expand_succeeds(&[]);
            fixture.assert_complete(&FileMap::new());
        }
    }
}

#[test]
fn local_file_and_directory_are_accepted_as_source() {
    let working_directory = tempfile::tempdir().unwrap();
    let bucket = TestBucket::create();
    let members = generate_small_files(1, 3);
    fs::create_dir_all(working_directory.path().join("in/2026")).unwrap();
    fs::write(working_directory.path().join("in/2026/a.zip"), build_zip(&members)).unwrap();
    let run_expand = |source, dest: &str| {
        bucket.build_command().current_dir(&working_directory).args(["expand", source, dest]).assert_success()
    };
    run_expand("in/2026/a.zip", "one");
    assert_files_equal(&read_directory(working_directory.path().join("one")), &members);
    run_expand("in", &bucket.format_url("all/"));
    assert_files_equal(&bucket.read_outputs("all/2026/a/"), &members);
}

#[test]
fn example_archive_expands_without_credentials_or_region() {
    let output_directory = tempfile::tempdir().unwrap();
    let mut command = TestCommand::from_s3unpack_binary()
        .args(["expand", "examples/orders.zip"])
        .arg(output_directory.path())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .into_command();
    for variable_name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION"] {
        command.env_remove(variable_name);
    }
    assert!(command.output().unwrap().status.success());
    let paths: Vec<_> = read_directory(&output_directory).into_keys().collect();
    assert_eq!(paths, ["customers.csv", "orders/2026-01.csv", "orders/2026-02.csv", "orders/2026-03.csv"]);
}

#[test]
fn outputs_have_content_type_checksum_and_source_metadata() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    let members = build_file_map([("a.csv", vec![b'a'; 9 * MIB]), ("b.JSON", vec![b'1']), ("c", vec![])]);
    let archive = build_archive("a.tar.gz", &members);
    // The outputs must not inherit this header.
    let source_headers = [("content-encoding".to_owned(), "gzip".to_owned())];
    fixture.server().put_object_with_headers("bucket", "in/a.tar.gz", archive, source_headers.into());
    fixture.assert_expand_succeeds(&[]);
    let content_types = [("a.csv", "text/csv"), ("b.JSON", "application/json"), ("c", "application/octet-stream")];
    for (key, content_type) in content_types {
        let object = fixture.server().get_object("bucket", &format!("out/{key}")).unwrap();
        assert!(object.has_stored_crc, "{key}");
        assert!(object.headers["content-type"].starts_with(content_type), "{:?}", object.headers);
        assert!(object.headers.values().any(|value| value.contains("in/a.tar.gz")), "{:?}", object.headers);
        assert!(!object.headers.contains_key("content-encoding"));
    }
}

#[test]
fn long_non_ascii_names_stay_within_metadata_size_limit() {
    let segment = "\u{65e5}".repeat(80);
    let stem = [segment.as_str(); 4].join("/");
    let fixture = ExpandFixture::with_s3_dest(&format!("{stem}.zip"));
    let members = build_file_map([(format!("{stem}.csv"), "x")]);
    fixture.upload_members(&members);
    for _ in 0..2 {
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
    }
}

#[test]
fn dry_run_prints_keys_and_writes_nothing() {
    let members = generate_small_files(1, 4);
    for archive_name in ["a.zip", "a.tar.gz"] {
        for fixture in ExpandFixture::iter_simulated_dests(archive_name) {
            let output = fixture.upload_members(&members).assert_expand_succeeds(&["--dry-run", "--delete-source"]);
            assert!(members.keys().all(|key| output.get_stdout_text().contains(key)), "{}", output.format_summary());
            fixture.assert_no_write_requests();
            assert!(fixture.output_directory().is_none_or(|directory| !directory.exists()));
        }
    }
}

#[test]
fn invalid_archives_under_prefix_fail_and_other_archives_expand() {
    for fixture in ExpandFixture::iter_dests("") {
        fixture.bucket.put_object("in/a.zip", "<!DOCTYPE html><html><body>502 Bad Gateway</body></html>");
        fixture.bucket.put_object("in/b.csv.gz", "");
        fixture.bucket.put_object("in/c.csv.gz", compress_gzip("c"));
        let output = fixture.assert_expand_fails(&[], ErrorKind::Corrupt);
        output.assert_stderr_contains("a.zip").assert_stderr_contains("HTML").assert_stderr_contains("b.csv.gz");
        fixture.assert_outputs(&build_file_map([("c.csv", "c")]));
    }
}

#[test]
fn archive_on_second_listing_page_is_expanded() {
    let fixture = ExpandFixture::with_s3_dest("");
    (0..1005).for_each(|index| fixture.bucket.put_object(&format!("in/{index:04}.txt"), "not selected"));
    fixture.bucket.put_object("in/last.gz", compress_gzip("z"));
    fixture.assert_expand_succeeds(&["--source-glob", "*.gz"]);
    fixture.assert_complete(&build_file_map([("last", "z")]));
}

#[test]
fn small_stream_under_prefix_uses_one_get_one_put_and_at_most_one_head() {
    const STREAM_COUNT: usize = 20;
    let fixture = ExpandFixture::with_s3_dest("");
    for index in 0..STREAM_COUNT as u64 {
        fixture.bucket.put_object(&format!("in/{index}.csv.gz"), compress_gzip(generate_csv(index, 5000)));
    }
    fixture.assert_expand_succeeds(&[]);
    assert_eq!(fixture.count_requests(Operation::GetObject), STREAM_COUNT);
    assert_eq!(fixture.count_requests(Operation::PutObject), STREAM_COUNT);
    let request_count = fixture.server().get_request_log().len();
    assert!(request_count <= 3 * STREAM_COUNT + 3, "sent {request_count} requests");
}

#[test]
fn include_filter_fetches_only_selected_zip_members() {
    let members = build_file_map((0..40).map(|index| (format!("{index}.bin"), random_bytes(index, 500_000))));
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_stored_zip(&members)).assert_expand_succeeds(&["--include", "20.bin"]);
    fixture.assert_complete(&build_file_map([("20.bin", &members["20.bin"])]));
    assert!(fixture.count_fetched_bytes() < 3 * MIB, "fetched {} bytes", fixture.count_fetched_bytes());
}

#[test]
fn large_uncompressed_members_use_server_side_copy() {
    let members = build_file_map([("a.bin", random_bytes(1, 24 * MIB))]);
    for archive_name in ["stored.zip", "a.tar"] {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_members(&members).assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
        let uploaded_bytes: u64 =
            fixture.server().get_request_log().iter().map(|request| request.request_body_len).sum();
        assert!(uploaded_bytes < MIB as u64, "{archive_name}: uploaded {uploaded_bytes} bytes");
    }
}

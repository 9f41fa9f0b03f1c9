//! Tests of the mapping from members to output keys, and of the options that change it.

use std::fs::{self, File};

use crate::support::fixtures::{
    TarBuilder, ZipBuilder, build_tar, build_zip, compress_bzip2, compress_gzip, corrupt_gzip_crc, generate_csv,
};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, MIB, Operation, RequestMatcher, TestBucket, TestCommand, assert_files_equal,
    build_file_map, read_directory,
};

const TREE_MEMBERS: [(&str, &str); 4] =
    [("top/a.csv", "a"), ("top/b.json", "b"), ("top/x/c.csv", "c"), ("top/x/d.tmp", "d")];

/// Uploads each of `objects` under `in/`.
fn upload_objects(fixture: &ExpandFixture, objects: &[(&str, &[u8])]) {
    for (name, data) in objects {
        fixture.bucket.put_object(&format!("in/{name}"), data);
    }
}

/// Expands `archive` with `options` into an S3 and a local DEST, and asserts that the outputs are `expected`.
#[track_caller]
fn assert_archive_outputs(archive_name: &str, archive: &[u8], options: &[&str], expected: &[(&str, &str)]) {
    assert_source_outputs(archive_name, &[(archive_name, archive)], options, expected);
}

/// Like [`assert_archive_outputs`], for SOURCE `in/{source_name}` in a bucket that has `objects` under `in/`.
#[track_caller]
fn assert_source_outputs(source_name: &str, objects: &[(&str, &[u8])], options: &[&str], expected: &[(&str, &str)]) {
    for fixture in ExpandFixture::iter_dests(source_name) {
        upload_objects(&fixture, objects);
        fixture.assert_expand_succeeds(options);
        fixture.assert_outputs(&build_file_map(expected.iter().copied()));
    }
}

#[test]
fn single_archive_keys_are_member_paths() {
    assert_archive_outputs("2026/a.zip", &build_zip(TREE_MEMBERS), &[], &TREE_MEMBERS);
    assert_archive_outputs("2026/a.tar.gz", &compress_gzip(build_tar(TREE_MEMBERS)), &[], &TREE_MEMBERS);
}

#[test]
fn single_stream_key_is_file_name_without_compression_suffix() {
    assert_archive_outputs("2026/b.csv.gz", &compress_gzip("b"), &[], &[("b.csv", "b")]);
    assert_archive_outputs("B.CSV.BZ2", &compress_bzip2("b"), &[], &[("B.CSV", "b")]);
}

#[test]
fn stream_without_suffix_keeps_its_name() {
    assert_archive_outputs("export", &compress_gzip("b"), &[], &[("export", "b")]);
}

#[test]
fn prefix_source_adds_directory_for_archives_but_not_for_streams() {
    let members = [("x/y.csv", "y")];
    let objects: [(&str, &[u8]); 4] = [
        ("2026/a.tar.gz", &compress_gzip(build_tar(members))),
        ("2026/b.csv.gz", &compress_gzip("b")),
        ("c.v2.zip", &build_zip(members)),
        ("d.tgz", &compress_gzip(build_tar(members))),
    ];
    let expected = [("2026/a/x/y.csv", "y"), ("2026/b.csv", "b"), ("c.v2/x/y.csv", "y"), ("d/x/y.csv", "y")];
    assert_source_outputs("", &objects, &[], &expected);
}

#[test]
fn source_without_trailing_slash_is_prefix_if_it_has_child_objects() {
    let objects: [(&str, &[u8]); 2] = [("day/b.csv.gz", &compress_gzip("b")), ("day2/c.csv.gz", &compress_gzip("c"))];
    assert_source_outputs("day", &objects, &[], &[("b.csv", "b")]);
}

#[test]
fn dest_without_trailing_slash_is_prefix() {
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", build_zip(TREE_MEMBERS));
    bucket.build_expand_command("a.zip", "out").assert_success();
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map(TREE_MEMBERS));
}

#[test]
fn non_archives_and_documents_under_prefix_are_skipped_unless_copy_plain_is_set() {
    let workbook = build_zip([("xl/workbook.xml", "w")]);
    let objects: [(&str, &[u8]); 3] =
        [("a.csv.gz", &compress_gzip("a")), ("x/notes.txt", b"n"), ("book.xlsx", &workbook)];
    assert_source_outputs("", &objects, &[], &[("a.csv", "a")]);
    assert_source_outputs("book.xlsx", &objects, &[], &[("xl/workbook.xml", "w")]);
    for fixture in ExpandFixture::iter_dests("") {
        upload_objects(&fixture, &objects);
        fixture.assert_expand_succeeds(&["--copy-plain"]);
        let expected = [("a.csv", &b"a"[..]), ("x/notes.txt", b"n"), ("book.xlsx", &workbook)];
        fixture.assert_complete(&build_file_map(expected));
    }
}

#[test]
fn copy_plain_skips_directory_markers_and_empty_objects() {
    let fixture = ExpandFixture::with_s3_dest("");
    upload_objects(&fixture, &[("", b""), ("old.zip/", b""), ("x/empty.txt", b""), ("x/a.txt", b"a")]);
    fixture.assert_expand_succeeds(&["--copy-plain"]);
    fixture.assert_complete(&build_file_map([("x/a.txt", "a")]));
}

#[test]
fn source_glob_matches_keys_relative_to_prefix() {
    let objects: [(&str, &[u8]); 3] =
        [("2025/a.gz", &compress_gzip("a")), ("2026/b.gz", &compress_gzip("b")), ("2026/c.zip", b"invalid")];
    assert_source_outputs("", &objects, &["--source-glob", "2026/*.gz"], &[("2026/b", "b")]);
}

#[test]
fn include_and_exclude_match_member_paths() {
    let [a_csv, b_json, c_csv, _] = TREE_MEMBERS;
    for (name, archive) in [("a.zip", build_zip(TREE_MEMBERS)), ("a.tar", build_tar(TREE_MEMBERS))] {
        assert_archive_outputs(name, &archive, &["--include", "*.csv"], &[a_csv, c_csv]);
        assert_archive_outputs(name, &archive, &["--exclude", "*.tmp", "--exclude", "top/a.*"], &[b_json, c_csv]);
        assert_archive_outputs(name, &archive, &["--include", "top/x/*", "--exclude", "*.tmp"], &[c_csv]);
    }
}

#[test]
fn strip_components_applies_after_filters() {
    let options = ["--strip-components", "1", "--include", "top/*.csv"];
    assert_archive_outputs("a.tar", &build_tar(TREE_MEMBERS), &options, &[("a.csv", "a"), ("x/c.csv", "c")]);
    assert_source_outputs(
        "",
        &[("p.zip", &build_zip(TREE_MEMBERS))],
        &options,
        &[("p/a.csv", "a"), ("p/x/c.csv", "c")],
    );
}

#[test]
fn key_template_substitutes_path_variables() {
    let objects: [(&str, &[u8]); 1] = [("2026/a.zip", &build_zip([("x/y.csv", "y")]))];
    for (template, expected_key) in [
        ("{path}", "x/y.csv"),
        ("{ext}/{archive}-{name}", "csv/a-y.csv"),
        ("{dir}/{folder}/{stem}.txt", "x/2026/y.txt"),
    ] {
        assert_source_outputs("", &objects, &["--key-template", template], &[(expected_key, "y")]);
    }
}

#[test]
fn key_template_date_is_source_modification_time() {
    let directory = tempfile::tempdir().unwrap();
    let source_path = directory.path().join("a.zip");
    let output_directory = directory.path().join("out");
    fs::write(&source_path, build_zip([("y.csv", "y")])).unwrap();
    let modification_time = humantime::parse_rfc3339("2024-02-29T12:00:00Z").unwrap();
    File::open(&source_path).unwrap().set_modified(modification_time).unwrap();
    let command = TestCommand::from_s3unpack_binary().arg("expand").args([&source_path, &output_directory]);
    command.args(["--key-template", "{date}/{date:%Y}/{name}"]).assert_success();
    assert_files_equal(&read_directory(output_directory), &build_file_map([("2024-02-29/2024/y.csv", "y")]));
}

#[test]
fn two_members_mapped_to_one_key_by_option_are_conflict() {
    let members = [("a/x.csv", "first"), ("b/x.csv", "other")];
    for (archive_name, archive) in [("a.zip", build_zip(members)), ("a.tar", build_tar(members))] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_source(&archive);
            let output = fixture.assert_expand_fails(&["--strip-components", "1"], ErrorKind::Conflict);
            output.assert_stderr_contains("b/x.csv");
            fixture.assert_incomplete(&build_file_map([("x.csv", "first")]));
        }
    }
}

#[test]
fn two_archives_mapped_to_one_key_are_conflict() {
    for fixture in ExpandFixture::iter_dests("") {
        fixture.bucket.put_object("in/a.csv.gz", compress_gzip("from gzip"));
        fixture.bucket.put_object("in/a.csv.bz2", compress_bzip2("from bzip2"));
        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed("a.csv");
        let first_outputs = fixture.read_outputs();
        assert!(first_outputs["a.csv"].starts_with(b"from "));
        fixture.assert_expand_fails(&[], ErrorKind::Conflict);
        fixture.assert_outputs(&first_outputs);
    }
}

#[test]
fn nested_archives_expand_up_to_nested_depth() {
    let inner_stream = compress_gzip("deep");
    let inner_tar = compress_gzip(build_tar([("y.csv", &b"y"[..]), ("z.csv.gz", &inner_stream)]));
    let outer_member = ("outer.csv", &b"o"[..]);
    let archive = build_zip([("x/in.tar.gz", &inner_tar[..]), outer_member]);
    for (depth, expected) in [
        ("0", build_file_map([outer_member, ("x/in.tar.gz", &inner_tar)])),
        ("1", build_file_map([outer_member, ("x/in/y.csv", b"y"), ("x/in/z.csv.gz", &inner_stream)])),
        ("2", build_file_map([outer_member, ("x/in/y.csv", b"y"), ("x/in/z.csv", b"deep")])),
    ] {
        for fixture in ExpandFixture::iter_dests("a.zip") {
            fixture.upload_source(&archive).assert_expand_succeeds(&["--nested", depth]);
            fixture.assert_complete(&expected);
        }
    }
}

#[test]
fn zip_nested_in_compressed_tar_is_expanded() {
    let archive = compress_gzip(build_tar([("in.zip", build_zip([("y.csv", "y")]))]));
    assert_archive_outputs("a.tar.gz", &archive, &["--nested", "1"], &[("in/y.csv", "y")]);
}

#[test]
fn include_filter_applies_to_nested_members() {
    let archive = build_zip([("in.zip", build_zip([("y.csv", "y"), ("z.txt", "z")]))]);
    assert_archive_outputs("a.zip", &archive, &["--nested", "1", "--include", "*.csv"], &[("in/y.csv", "y")]);
}

#[test]
fn member_paths_are_normalized_and_special_characters_are_preserved() {
    let special_name = "caf\u{65}\u{301} +&%20=?#<\u{65e5}>.csv";
    let archive = build_zip([
        ("/abs/a", "a"),
        ("./b//c", "c"),
        ("C:\\win\\d", "d"),
        ("__MACOSX/._a", "m"),
        ("dir/", ""),
        (special_name, "s"),
    ]);
    assert_archive_outputs(
        "a.zip",
        &archive,
        &[],
        &[("abs/a", "a"), ("b/c", "c"), ("win/d", "d"), (special_name, "s")],
    );
}

#[test]
fn traversing_reserved_or_overlong_path_fails_only_its_member() {
    let overlong_path = "long/".repeat(210) + "z";
    for invalid_path in ["../up.csv", "a/../../up.csv", "_s3unpack/bucket/x", "./_s3unpack/y", &overlong_path] {
        for fixture in ExpandFixture::iter_dests("a.tar") {
            fixture.upload_source(build_tar([(invalid_path, "invalid"), ("valid.csv", "v")]));
            // The message may normalize the start of the path and truncate its end.
            fixture.assert_expand_fails(&[], ErrorKind::BadName).assert_stderr_contains(&invalid_path[2..8]);
            fixture.assert_outputs(&build_file_map([("valid.csv", "v")]));
            assert_eq!(fixture.read_manifest(), None);
            assert!(fixture.bucket.list_keys("").iter().all(|key| key == "in/a.tar" || key.starts_with("out/")));
            assert!(fixture.output_directory().is_none_or(|directory| !directory.with_file_name("up.csv").exists()));
        }
    }
}

#[test]
fn strip_components_cannot_map_member_into_state_prefix() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(build_zip([("top/_s3unpack/x", "x"), ("top/a", "a")]));
        fixture.assert_expand_fails(&["--strip-components", "1"], ErrorKind::BadName);
        fixture.assert_outputs(&build_file_map([("a", "a")]));
    }
}

#[test]
fn duplicate_zip_names_are_numbered_unless_content_is_identical() {
    let members = [("a.csv", "1"), ("a.csv", "2"), ("a.csv", "1"), ("a.csv", "3"), ("b", "4"), ("b", "5")];
    let expected = [("a.csv", "1"), ("a~2.csv", "2"), ("a~3.csv", "3"), ("b", "4"), ("b~2", "5")];
    assert_archive_outputs("a.zip", &build_zip(members), &[], &expected);
}

#[test]
fn duplicate_numbering_skips_name_of_later_member() {
    let archive = build_zip([("a.csv", "1"), ("a.csv", "2"), ("a~2.csv", "later")]);
    assert_archive_outputs("a.zip", &archive, &[], &[("a.csv", "1"), ("a~2.csv", "later"), ("a~3.csv", "2")]);
}

#[test]
fn zip_duplicates_with_equal_crc_and_different_content_are_both_written() {
    assert_eq!(crc32fast::hash(b"oxueekz"), crc32fast::hash(b"pyqptgs"));
    let archive = ZipBuilder::default().add_stored("a", "oxueekz").add_stored("a", "pyqptgs").finish();
    assert_archive_outputs("a.zip", &archive, &[], &[("a", "oxueekz"), ("a~2", "pyqptgs")]);
}

#[test]
fn duplicate_tar_name_gets_content_of_last_member() {
    let tar = build_tar([("a.csv", "1"), ("b.csv", "b"), ("./a.csv", "2"), ("a.csv", "3")]);
    for (archive_name, archive) in [("a.tar.gz", compress_gzip(&tar)), ("a.tar", tar)] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_source(&archive);
            for _ in 0..2 {
                fixture.assert_expand_succeeds(&[]);
                fixture.assert_complete(&build_file_map([("a.csv", "3"), ("b.csv", "b")]));
                fixture.delete_output("a.csv");
            }
        }
    }
}

#[test]
fn duplicate_tar_name_gets_last_content_if_earlier_upload_is_delayed() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let completions = RequestMatcher::from_operation(Operation::CompleteMultipartUpload).with_match_limit(2);
    fixture.inject_fault(completions, Fault::INTERNAL_ERROR);
    fixture.upload_source(build_tar([("a.csv", vec![1; 9 * MIB]), ("a.csv", vec![2])])).assert_expand_succeeds(&[]);
    fixture.assert_complete(&build_file_map([("a.csv", [2])]));
}

#[test]
fn hard_link_is_copied_and_symlink_is_skipped() {
    let tar = TarBuilder::default()
        .add_file("a.dat", "a")
        .add_hard_link("b.csv", "a.dat")
        .add_hard_link("c.csv", "./b.csv")
        .add_symlink("s.csv", "a.dat")
        .finish();
    for (name, archive) in [("a.tar.gz", compress_gzip(&tar)), ("a.tar", tar)] {
        assert_archive_outputs(name, &archive, &[], &[("a.dat", "a"), ("b.csv", "a"), ("c.csv", "a")]);
        assert_archive_outputs(name, &archive, &["--include", "*.csv"], &[("b.csv", "a"), ("c.csv", "a")]);
        assert_archive_outputs(name, &archive, &["--include", "c.csv"], &[("c.csv", "a")]);
    }
}

#[test]
fn hard_link_keeps_earlier_content_if_target_is_redefined() {
    let archive = TarBuilder::default().add_file("a", "old").add_hard_link("b", "a").add_file("a", "new").finish();
    assert_archive_outputs("a.tar", &archive, &[], &[("a", "new"), ("b", "old")]);
}

#[test]
fn hard_link_to_multipart_member_is_complete() {
    let data = generate_csv(1, 1000).repeat(9 * MIB / 1000);
    let archive = TarBuilder::default().add_file("a", &data).add_hard_link("b", "a").finish();
    for fixture in ExpandFixture::iter_dests("a.tar") {
        fixture.upload_source(&archive).assert_expand_succeeds(&[]);
        fixture.assert_complete(&build_file_map([("a", &data), ("b", &data)]));
    }
}

#[test]
fn hard_link_to_object_outside_archive_fails() {
    for fixture in ExpandFixture::iter_dests("a.tar") {
        fixture.put_foreign_object("foreign", "private");
        fixture.upload_source(TarBuilder::default().add_hard_link("b", "foreign").add_file("c", "c").finish());
        fixture
            .assert_expand_fails(&[], ErrorKind::Corrupt)
            .assert_member_failed("b")
            .assert_stderr_contains("foreign");
        fixture.assert_outputs(&build_file_map([("foreign", "private"), ("c", "c")]));
    }
}

#[test]
fn dest_under_source_prefix_is_not_read_as_input() {
    let bucket = TestBucket::create();
    let inner_stream = compress_gzip("inner");
    bucket.put_object("in/a.zip", build_zip([("b.csv.gz", &inner_stream)]));
    for _ in 0..2 {
        bucket.build_expand_command("in/", "in/out/").arg("--copy-plain").assert_success();
        assert_files_equal(&bucket.read_outputs("in/out/"), &build_file_map([("a/b.csv.gz", &inner_stream)]));
    }
}

#[test]
fn relative_or_absolute_dest_under_source_directory_is_not_read_as_input() {
    let source_directory = tempfile::tempdir().unwrap();
    let output_directory = source_directory.path().join("out");
    let inner_stream = compress_gzip("inner");
    fs::write(source_directory.path().join("a.zip"), build_zip([("b.csv.gz", &inner_stream)])).unwrap();
    for dest in ["out", "./out/", output_directory.to_str().unwrap()] {
        TestCommand::from_s3unpack_binary().current_dir(&source_directory).args(["expand", ".", dest]).assert_success();
        assert_files_equal(&read_directory(&output_directory), &build_file_map([("a/b.csv.gz", &inner_stream)]));
    }
}

#[test]
fn dest_that_contains_source_prefix_is_usage_error() {
    let bucket = TestBucket::create();
    bucket.put_object("data/in/a.zip", build_zip(TREE_MEMBERS));
    for dest_prefix in ["data/in/", "data/"] {
        bucket.build_expand_command("data/in/", dest_prefix).assert_exit_code(2);
        assert_eq!(bucket.list_keys(""), ["data/in/a.zip"]);
    }
}

#[test]
fn member_does_not_overwrite_its_source_archive() {
    let bucket = TestBucket::create();
    let archive = build_zip([("a.zip", "member")]);
    bucket.put_object("in/a.zip", &archive);
    assert_ne!(bucket.build_expand_command("in/a.zip", "in/").arg("--overwrite").run().exit_code, 0);
    assert_files_equal(&bucket.read_outputs("in/"), &build_file_map([("a.zip", archive)]));
}

#[test]
fn corrupt_nested_archive_has_no_outputs() {
    let inner_tar = corrupt_gzip_crc(compress_gzip(build_tar([("y.csv", "y")])));
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(build_zip([("in.tar.gz", &inner_tar[..]), ("valid.csv", b"v")]));
        fixture.assert_expand_fails(&["--nested", "1"], ErrorKind::Corrupt).assert_member_failed("in.tar.gz");
        fixture.assert_outputs(&build_file_map([("valid.csv", "v")]));
    }
}

#[test]
fn source_keys_with_empty_or_dot_segments_map_to_keys_inside_dest() {
    let fixture = ExpandFixture::with_s3_dest("");
    for key in ["in//a.gz", "in/./b.gz", "in/../c.gz", "in/.gz"] {
        fixture.bucket.put_object(key, compress_gzip("x"));
    }
    fixture.bucket.put_object("in/...zip", build_zip([("x", "x")]));
    fixture.build_expand_command().run();
    for key in fixture.bucket.list_keys("out/") {
        assert!(key.split('/').all(|segment| !matches!(segment, "" | "." | "..")), "{key} is not normalized");
    }
    let outputs = fixture.read_outputs();
    assert!(outputs.contains_key("a") && outputs.contains_key("b"), "{:?}", outputs.keys());
}

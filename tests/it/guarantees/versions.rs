//! Guarantee 3: a run reads one version of its source, and DEST converges to the current version.

use super::common::{
    LARGE_MEMBER, MULTI_MEMBER_ARCHIVES, READ_PATH_ARCHIVES, SMALL_MEMBER, generate_members, has_if_match,
    match_part_request, parse_manifest,
};
use crate::support::fixtures::{build_archive, build_tar, build_zip, compress_gzip, generate_small_files};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FileMap, MIB, Operation, build_file_map, exclude_files, match_request, merge_files,
};

#[test]
fn every_source_read_after_first_has_etag_precondition() {
    for archive_name in READ_PATH_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_members(&generate_members(archive_name, 1)).assert_expand_succeeds(&[]);
        let requests = fixture.server().get_request_log();
        let source_reads = requests
            .iter()
            .filter(|request| request.operation == Operation::GetObject && request.key.starts_with("in/"));
        assert!(source_reads.filter(|read| !read.headers.contains_key("if-match")).count() <= 1, "{archive_name}");
        let mut copies = requests.iter().filter(|request| request.operation == Operation::UploadPartCopy);
        assert!(copies.all(|copy| copy.headers.contains_key("x-amz-copy-source-if-match")), "{archive_name}");
    }
}

#[test]
fn source_replaced_during_read_fails_run_and_rerun_expands_new_version() {
    for archive_name in ["a.zip", "a.tar.gz", "large.bin.gz"] {
        let old_members = generate_members(archive_name, 1);
        let new_members = generate_members(archive_name, 2);
        for fixture in ExpandFixture::iter_simulated_dests(archive_name) {
            let reupload = fixture.build_reupload_fault(build_archive(archive_name, &new_members));
            fixture.inject_fault(fixture.match_source_reads(6 * MIB..16 * MIB), reupload);
            fixture.upload_members(&old_members).assert_expand_fails(&[], ErrorKind::SourceChanged);
            fixture.assert_incomplete(&old_members);
            assert_eq!(fixture.bucket.list_open_uploads(), [""; 0]);
            fixture.assert_expand_succeeds(&[]);
            fixture.assert_complete(&new_members);
        }
    }
}

#[test]
fn source_replaced_during_part_copy_fails_run() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let old_members = generate_members("a.tar", 1);
    fixture.inject_fault(match_part_request(), fixture.build_reupload_fault(build_tar(generate_members("a.tar", 2))));
    fixture.upload_members(&old_members).assert_expand_fails(&[], ErrorKind::SourceChanged);
    fixture.assert_incomplete(&exclude_files(&old_members, &[LARGE_MEMBER]));
    assert_eq!(fixture.bucket.list_open_uploads(), [""; 0]);
}

#[test]
fn new_version_replaces_outputs_of_previous_version() {
    for archive_name in READ_PATH_ARCHIVES {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            // The third upload has the same ETag as the first.
            for version in [1, 2, 1] {
                let members = generate_members(archive_name, version);
                fixture.upload_members(&members).assert_expand_succeeds(&[]);
                fixture.assert_complete(&members);
            }
        }
    }
}

#[test]
fn previous_manifest_is_deleted_before_first_output_changes() {
    for archive_name in MULTI_MEMBER_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_members(&generate_small_files(1, 6)).assert_expand_succeeds(&[]);
        let old_manifest = fixture.read_manifest();
        // A change either replaces an output or creates `f006.csv`, which only the new version has.
        let changes = match_request(Operation::PutObject, ".csv")
            .with_predicate(|_, request| has_if_match(request) || request.key.ends_with("f006.csv"));
        let blocked_changes = fixture.block_requests(changes);
        let mut process = fixture.upload_members(&generate_small_files(2, 7)).build_expand_command().spawn();
        process.wait_for_fault(&blocked_changes);
        assert_eq!(fixture.read_manifest(), None, "{archive_name}");

        blocked_changes.release_requests();
        process.wait().assert_exit_code(0);
        let new_manifest = fixture.read_manifest();
        assert!(new_manifest.is_some());
        assert_ne!(new_manifest, old_manifest);
    }
}

/// Generates the members for `day`: `day{day}.csv`, which is unique to `day`, and `index.csv`, which is in every
/// version.
fn generate_daily_members(day: u32) -> FileMap {
    build_file_map([(format!("day{day}.csv"), "rows".to_owned()), ("index.csv".into(), day.to_string())])
}

#[test]
fn outputs_missing_from_new_version_are_reported_as_stale_until_pruned() {
    for archive_name in MULTI_MEMBER_ARCHIVES {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.put_foreign_object("foreign.csv", "foreign");
            fixture.upload_members(&generate_daily_members(1)).assert_expand_succeeds(&[]);
            fixture.upload_members(&generate_daily_members(2)).assert_expand_succeeds(&[]);
            let output = fixture.upload_members(&generate_daily_members(3)).assert_expand_succeeds(&[]);
            let rows = parse_manifest(&fixture);
            for stale_key in ["day1.csv", "day2.csv"] {
                assert!(output.stderr.contains(stale_key), "{}", output.format_summary());
                assert!(rows.iter().any(|row| row["key"] == stale_key && row["outcome"] == "stale"), "{rows:?}");
            }
            assert_eq!(fixture.read_outputs().len(), 5);

            fixture.assert_expand_succeeds(&["--prune"]);
            let foreign_objects = build_file_map([("foreign.csv", "foreign")]);
            fixture.assert_complete(&merge_files(&generate_daily_members(3), &foreign_objects));
        }
    }
}

#[test]
fn prune_keeps_modified_and_excluded_outputs() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(build_zip([
            ("kept.csv", "1"),
            ("excluded.txt", "2"),
            ("modified", "3"),
            ("removed", "4"),
        ]));
        fixture.assert_expand_succeeds(&[]);
        fixture.put_foreign_object("modified", "foreign");
        fixture.upload_source(build_zip([("kept.csv", "1"), ("excluded.txt", "2")]));
        fixture.assert_expand_succeeds(&["--prune", "--exclude", "*.txt"]);
        fixture.assert_complete(&build_file_map([("kept.csv", "1"), ("excluded.txt", "2"), ("modified", "foreign")]));
    }
}

#[test]
fn prune_deletes_outputs_from_before_and_during_failed_version() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(build_zip([("first", "1")])).assert_expand_succeeds(&[]);
        fixture.upload_source(build_zip([("second", "2"), ("../invalid", "x")]));
        fixture.assert_expand_fails(&["--prune"], ErrorKind::BadName);
        fixture.assert_outputs(&build_file_map([("first", "1"), ("second", "2")]));
        fixture.upload_source(build_zip([("third", "3")])).assert_expand_succeeds(&["--prune"]);
        fixture.assert_complete(&build_file_map([("third", "3")]));
    }
}

#[test]
fn delayed_run_of_old_version_does_not_overwrite_new_version() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let blocked_write = fixture.inject_fault(match_request(Operation::PutObject, SMALL_MEMBER), Fault::BlockRequest);
    let mut delayed_process = fixture.upload_members(&generate_small_files(1, 6)).build_expand_command().spawn();
    delayed_process.wait_for_fault(&blocked_write);

    let new_members = generate_small_files(2, 6);
    fixture.upload_members(&new_members).assert_expand_succeeds(&[]);
    let new_manifest = fixture.read_manifest();
    blocked_write.release_requests();
    delayed_process.wait().assert_exit_code(1);
    fixture.assert_outputs(&new_members);
    assert_eq!(fixture.read_manifest(), new_manifest);
}

#[test]
fn delete_source_deletes_source_after_success() {
    let members = build_file_map([("a.csv", "a")]);
    for archive_name in ["a.zip", "a.csv.gz"] {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&members).assert_expand_succeeds(&["--delete-source"]);
            assert!(!fixture.has_source());
            fixture.upload_members(&members).assert_expand_succeeds(&["--delete-source"]);
            assert!(!fixture.has_source(), "the rerun kept the source although every output exists");
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn delete_source_keeps_source_after_failure_filter_or_warning() {
    let valid_tar = build_tar([("x/a.csv", "a"), ("b.txt", "b")]);
    let tar_without_end_marker = &valid_tar[..valid_tar.len() - 1024];
    for (archive, options) in [
        (&build_tar([("../a", "a")])[..], &[][..]),
        (&valid_tar, &["--include", "*.csv"]),
        (&valid_tar, &["--strip-components", "1"]),
        (tar_without_end_marker, &[]),
    ] {
        let fixture = ExpandFixture::with_s3_dest("a.tar");
        fixture.upload_source(archive);
        // The second run reads the first run's manifest, which must not count as a success without warnings.
        for _ in 0..2 {
            let output = fixture.build_expand_command().arg("--delete-source").args(options).run();
            assert!(fixture.has_source(), "{}", output.format_summary());
        }
    }
}

#[test]
fn delete_source_keeps_version_uploaded_before_delete_request() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let new_archive = build_zip([("a", "new")]);
    let reupload = fixture.build_reupload_fault(new_archive.clone());
    fixture.inject_fault(match_request(Operation::DeleteObject, "in/a.zip"), reupload);
    fixture.upload_source(build_zip([("a", "old")])).build_expand_command().arg("--delete-source").run();
    assert_eq!(fixture.bucket.get_object("in/a.zip"), Some(new_archive));
}

#[test]
fn delete_source_keeps_skipped_objects() {
    let fixture = ExpandFixture::with_s3_dest("");
    fixture.bucket.put_object("in/a.csv.gz", compress_gzip("a"));
    fixture.bucket.put_object("in/notes.txt", "notes");
    fixture.assert_expand_succeeds(&["--delete-source"]);
    assert_eq!(fixture.bucket.list_keys("in/"), ["in/notes.txt"]);
}

#[test]
fn delete_source_keeps_source_while_shards_are_unfinished() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = generate_small_files(1, 8);
    fixture.upload_members(&members).assert_expand_succeeds(&["--delete-source", "--shard", "0/2"]);
    assert!(fixture.has_source());
    fixture.assert_expand_succeeds(&["--delete-source", "--shard", "1/2"]);
    fixture.assert_complete(&members);
}

#[test]
fn new_version_in_different_format_replaces_and_prunes_outputs() {
    let versions = [
        (build_zip([("x", "1"), ("y", "1")]), build_file_map([("x", "1"), ("y", "1")])),
        (compress_gzip("2"), build_file_map([("x", "2")])),
        (compress_gzip(build_tar([("x", "3"), ("z", "3")])), build_file_map([("x", "3"), ("z", "3")])),
        (compress_gzip("4"), build_file_map([("x", "4")])),
    ];
    for fixture in ExpandFixture::iter_dests("x") {
        for (archive, expected) in &versions {
            fixture.upload_source(archive).assert_expand_succeeds(&["--prune"]);
            fixture.assert_complete(expected);
        }
    }
}

#[test]
fn new_version_of_nested_archive_replaces_and_prunes_nested_members() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        for (data, unique_name) in [("1", "old"), ("2", "new")] {
            let archive = build_zip([("in.tar.gz", compress_gzip(build_tar([("y", data), (unique_name, data)])))]);
            fixture.upload_source(archive).assert_expand_succeeds(&["--nested", "1", "--prune"]);
            fixture.assert_complete(&build_file_map([("in/y".into(), data), (format!("in/{unique_name}"), data)]));
        }
    }
}

#[test]
fn key_pruned_by_one_source_is_restored_by_rerun_of_another() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("shared", "same")])).assert_expand_succeeds(&[]);
    fixture.bucket.put_object("in/b.zip", build_zip([("shared", "same")]));
    fixture.bucket.build_expand_command("in/b.zip", "out/").assert_success();
    fixture.upload_source(build_zip([("other", "x")])).assert_expand_succeeds(&["--prune"]);
    fixture.bucket.build_expand_command("in/b.zip", "out/").assert_success();
    fixture.assert_complete(&build_file_map([("shared", "same"), ("other", "x")]));
}

//! Tests of the conditions for deleting a source or an output.

use std::fs;

use tar::EntryType;
use tempfile::TempDir;

use super::harness::{
    FIRST_MEMBER, build_event_command, build_numbered_csv, kill_process, match_puts, start_blocked_before_checksum,
};
use crate::support::fixtures::{TarBuilder, build_tar, build_zip, compress_gzip, compress_gzip_at_level};
use crate::support::{
    ErrorKind, ExpandFixture, FileMap, MIB, TestBucket, TestCommand, assert_files_equal, build_file_map, read_directory,
};

#[test]
fn tar_member_named_like_the_stream_does_not_count_as_the_complete_archive() {
    let members = build_file_map([("report", "data"), ("notes", "text")]);
    for fixture in ExpandFixture::iter_simulated_dests("report.gz") {
        fixture.upload_source(compress_gzip(build_tar(&members)));
        fixture.put_foreign_object("notes", "foreign");
        fixture.build_expand_command().assert_failure(ErrorKind::Conflict);
        fixture.delete_output("notes");
        fixture.build_expand_command().arg("--delete-source").assert_success();
        fixture.assert_complete(&members);
    }
}

#[test]
fn outputs_in_a_symlinked_dest_inside_the_source_are_not_deleted_as_sources() {
    let root = TempDir::new().unwrap();
    let members = build_file_map([("inner.txt.gz", compress_gzip("text"))]);
    fs::create_dir(root.path().join("in")).unwrap();
    fs::create_dir(root.path().join("volume")).unwrap();
    fs::write(root.path().join("in/a.zip"), build_zip(&members)).unwrap();
    std::os::unix::fs::symlink("../volume", root.path().join("in/out")).unwrap();
    for _ in 0..2 {
        let arguments = ["expand", "in", "in/out", "--delete-source"];
        TestCommand::from_s3unpack_binary().current_dir(root.path()).args(arguments).run();
    }
    assert_files_equal(&read_directory(root.path().join("volume/a")), &members);
}

#[test]
fn rollback_keeps_an_equal_member_of_a_deleted_source() {
    let fixture = ExpandFixture::with_s3_dest("corrupt.tar.gz");
    let (process, _) = start_blocked_before_checksum(&fixture, fixture.build_expand_command());
    kill_process(fixture.server(), process);
    fixture.bucket.put_object("in/valid.zip", build_zip([FIRST_MEMBER]));
    fixture.bucket.build_expand_command("in/valid.zip", "out/").arg("--delete-source").assert_success();
    assert_eq!(fixture.bucket.get_object("in/valid.zip"), None);
    fixture.build_expand_command().assert_failure(ErrorKind::Corrupt);
    fixture.assert_outputs(&build_file_map([FIRST_MEMBER]));
}

#[test]
fn source_is_kept_if_its_member_is_the_output_of_another_source() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/a.zip", build_zip([("shared.txt", "text")]));
    bucket.put_object("in/b.zip", build_zip([("shared.txt", "text"), ("b.txt", "b")]));
    bucket.build_expand_command("in/a.zip", "out/").assert_success();
    let output = bucket.build_expand_command("in/b.zip", "out/").args(["--delete-source", "--json"]).assert_success();
    assert_eq!(output.find_events("warning").len(), 1);
    assert_eq!(bucket.list_keys("in/"), ["in/a.zip", "in/b.zip"]);
}

#[test]
fn source_is_kept_if_its_manifest_lists_a_consumed_output() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let archive = build_zip([("x.txt", "x"), ("y.txt", "y")]);
    build_event_command(fixture.upload_source(&archive)).arg("--delete-source").assert_success();
    assert!(!fixture.has_source());
    fixture.delete_output("a/y.txt");
    let output =
        build_event_command(fixture.upload_source(&archive)).args(["--delete-source", "--json"]).assert_success();
    assert_eq!(output.find_events("warning").len(), 1);
    assert!(fixture.has_source());
}

#[test]
fn source_is_kept_if_an_entry_with_data_has_an_unknown_type() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let builder = TarBuilder::default().add_file("x.txt", "x").add_entry(EntryType::new(b'A'), "y.txt", "", b"data");
    fixture.upload_source(builder.finish()).build_expand_command().arg("--delete-source").run();
    assert!(fixture.has_source() || fixture.read_outputs().contains_key("y.txt"));
}

#[test]
fn split_files_of_a_killed_run_are_pruned_by_the_next_version() {
    let fixture = ExpandFixture::with_s3_dest("k.csv.gz");
    let build_command = || fixture.build_expand_command().args(["--split-size", "30", "--prune"]);
    fixture.upload_source(compress_gzip(build_numbered_csv('a', 8)));
    fixture.block_requests(match_puts("k-00004.csv"));
    let mut process = build_command().spawn();
    process.wait_until(|| fixture.read_outputs().len() == 3);
    kill_process(fixture.server(), process);
    fixture.upload_source(compress_gzip(build_numbered_csv('b', 1)));
    build_command().assert_success();
    fixture.assert_complete(&build_file_map([("k-00001.csv", build_numbered_csv('b', 1))]));
}

#[test]
fn split_files_are_deleted_when_split_size_is_removed() {
    let csv = build_numbered_csv('a', 5);
    for source in ["in/k.csv.gz", "in/"] {
        let bucket = TestBucket::create_simulated();
        bucket.put_object("in/k.csv.gz", compress_gzip(&csv));
        bucket.build_expand_command(source, "out/").args(["--split-size", "30"]).assert_success();
        bucket.build_expand_command(source, "out/").assert_success();
        assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("k.csv", &csv)]));
    }
}

#[test]
fn split_files_of_a_failed_member_are_deleted() {
    for fixture in ExpandFixture::iter_simulated_dests("a.zip") {
        fixture
            .upload_source(build_zip([("k.csv", build_numbered_csv('a', 8)), ("m.csv", build_numbered_csv('b', 1))]));
        fixture.put_foreign_object("k-00003.csv", "foreign");
        fixture.build_expand_command().args(["--split-size", "30"]).assert_failure(ErrorKind::Conflict);
        fixture.assert_outputs(&build_file_map([
            ("k-00003.csv", "foreign"),
            ("m-00001.csv", &build_numbered_csv('b', 1)),
        ]));
    }
}

#[test]
fn prune_keeps_outputs_with_other_keys_whose_members_the_filter_excludes() {
    for fixture in ExpandFixture::iter_simulated_dests("a.zip") {
        fixture.upload_source(build_zip([("orders.csv", "o"), ("users.csv", "u")]));
        for table in ["orders", "users"] {
            let arguments =
                ["--include", &format!("{table}*"), "--key-template", &format!("{table}/{{name}}"), "--prune"];
            fixture.build_expand_command().args(arguments).assert_success();
        }
        fixture.assert_complete(&build_file_map([("orders/orders.csv", "o"), ("users/users.csv", "u")]));
    }
}

#[test]
fn prune_keeps_the_outputs_of_earlier_polls() {
    let bucket = TestBucket::create_simulated();
    let url = format!("{}/{}/feed", bucket.endpoint(), bucket.name);
    for poll_index in 0..3 {
        bucket.put_object("feed", format!("[{{\"poll\":{poll_index}}}]"));
        let arguments =
            ["expand", &url, &bucket.format_url("out/"), "--to", "jsonl", "--key-template", "{date}/{time}"];
        let output = bucket.build_command().args(arguments).args(["--prune", "--json"]).assert_success();
        assert_eq!(output.find_events("archive")[0]["stale"], 0);
    }
    assert_eq!(bucket.read_outputs("out/").len(), 3);
}

#[test]
fn prune_deletes_stale_outputs_after_every_shard_has_finished() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let build_members = |count: usize| build_file_map((0..count).map(|index| (format!("m{index}"), count.to_string())));
    let run_shards = |arguments: &[&str]| {
        for shard in ["1/2", "0/2"] {
            fixture.build_expand_command().args(["--shard", shard]).args(arguments).assert_success();
        }
    };
    for member_count in [5, 2] {
        fixture.upload_source(build_zip(build_members(member_count)));
        run_shards(&[]);
    }
    assert_eq!(fixture.read_outputs().len(), 5);
    run_shards(&["--prune"]);
    fixture.assert_complete(&build_members(2));
}

#[test]
fn dry_run_reports_every_deletion_and_writes_nothing() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("kept.txt", "1"), ("stale.txt", "1")])).build_expand_command().assert_success();
    fixture.upload_source(build_zip([("kept.txt", "2")])).server().take_request_log();
    let output =
        fixture.build_expand_command().args(["--prune", "--delete-source", "--dry-run", "--json"]).assert_success();
    let mut urls: Vec<_> =
        output.find_events("planned_deletion").iter().map(|event| event["url"].to_string()).collect();
    urls.sort();
    assert_eq!(urls, [r#""s3://bucket/in/a.zip""#, r#""s3://bucket/out/stale.txt""#]);
    assert!(fixture.server().get_request_log().iter().all(|request| !request.operation.is_write()));
}

#[test]
fn deleted_source_of_a_killed_run_is_cleaned_up_by_a_prefix_run() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    let (process, _) = start_blocked_before_checksum(&fixture, build_event_command(&fixture));
    kill_process(fixture.server(), process);
    fixture.bucket.delete_object("in/a.tar.gz");
    fixture.bucket.put_object("in/empty.zip", build_zip(FileMap::new()));
    fixture.bucket.build_expand_command("in/", "out/").assert_success();
    fixture.assert_complete(&FileMap::new());
}

#[test]
fn nested_repair_keeps_inner_members_whose_first_path_repeats_another_member() {
    let fixture = ExpandFixture::with_s3_dest("outer.tar");
    let inner = build_zip([("x", "1"), ("y", "2")]);
    fixture.upload_source(build_tar([("a.zip", &inner[..]), ("a/x", b"1"), ("z", b"3")]));
    let run_nested = || fixture.build_expand_command().args(["--nested", "1"]).assert_success();
    run_nested();
    fixture.delete_output("z");
    run_nested();
    fixture.assert_complete(&build_file_map([("a/x", "1"), ("a/y", "2"), ("z", "3")]));
}

#[test]
fn source_is_kept_if_a_later_tar_member_replaces_one_with_data() {
    for arguments in [&[][..], &["--to", "gzip"]] {
        let fixture = ExpandFixture::with_s3_dest("a.tar");
        fixture.upload_source(build_tar([("data.csv", "first"), ("data.csv", "second")]));
        for _ in 0..2 {
            let output =
                fixture.build_expand_command().args(arguments).args(["--delete-source", "--json"]).assert_success();
            assert_eq!(output.find_events("warning").len(), 1);
            assert!(fixture.has_source());
        }
    }
}

#[test]
fn prune_keeps_the_members_of_an_inner_archive_that_the_filter_excludes() {
    let fixture = ExpandFixture::with_s3_dest("outer.zip");
    fixture.upload_source(build_zip([("a.zip", &build_zip([("x", "1")])[..]), ("z", b"2")]));
    fixture.build_expand_command().args(["--nested", "1"]).assert_success();
    fixture.build_expand_command().args(["--exclude", "a.zip", "--prune"]).assert_success();
    fixture.assert_outputs(&build_file_map([("a/x", "1"), ("z", "2")]));
}

/// Kills a run on a tar.gz of `members` after it has written its checkpoint and its first member, which is unverified.
fn kill_run_before_checksum(fixture: &ExpandFixture, members: &FileMap) {
    fixture.upload_source(compress_gzip_at_level(0, build_tar(members)));
    let _blocked_reads = fixture.block_requests(fixture.match_source_reads(8 * MIB..usize::MAX));
    let mut process = build_event_command(fixture).args(["--memory", "64MiB"]).spawn();
    process.wait_until(|| !fixture.read_outputs().is_empty());
    kill_process(fixture.server(), process);
}

#[test]
fn rollback_with_another_state_prefix_keeps_the_outputs_of_a_deleted_source() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    let members = build_file_map([("first", vec![1; 10]), ("large", vec![2; 16 * MIB])]);
    kill_run_before_checksum(&fixture, &members);
    build_event_command(&fixture).args(["--state", "s3://bucket/state/", "--delete-source"]).assert_success();
    assert!(!fixture.has_source());
    build_event_command(&fixture).assert_success();
    assert_files_equal(&fixture.bucket.read_outputs("out/a/"), &members);
}

#[test]
fn dry_run_reports_the_rollback_of_a_replaced_or_deleted_version() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    kill_run_before_checksum(&fixture, &build_file_map([("first", vec![1; 10]), ("large", vec![2; 16 * MIB])]));
    let assert_rollback_is_reported = || {
        fixture.server().take_request_log();
        let output = build_event_command(&fixture).args(["--dry-run", "--json"]).assert_success();
        let urls: Vec<_> = output.find_events("planned_deletion").iter().map(|event| event["url"].clone()).collect();
        assert_eq!(urls, ["s3://bucket/out/a/first"]);
        assert!(fixture.server().get_request_log().iter().all(|request| !request.operation.is_write()));
    };
    fixture.upload_source(compress_gzip(build_tar([("other", "text")])));
    assert_rollback_is_reported();
    fixture.bucket.delete_object("in/a.tar.gz");
    assert_rollback_is_reported();
}

//! The guarantees hold for combinations of options, not only for each option separately.

use crate::support::fixtures::{ZipBuilder, build_tar, build_zip, compress_gzip};
use crate::support::{ErrorKind, ExpandFixture, Fault, Operation, build_file_map, match_request};

#[test]
fn nested_member_with_same_key_as_outer_member_fails_and_keeps_source() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("d.csv", b"outer".to_vec()), ("d.csv.gz", compress_gzip("nested"))]));
    fixture
        .assert_expand_fails(&["--nested", "1", "--delete-source"], ErrorKind::Conflict)
        .assert_member_failed("d.csv");
    assert!(fixture.has_source());
}

#[test]
fn new_filter_on_nested_archive_replaces_selected_member_and_rejects_prune() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("i.zip", build_zip([("a", "1"), ("b", "2"), ("c", "3")]))]));
    fixture.assert_expand_succeeds(&["--nested", "1"]);

    let build_filtered_command = || fixture.build_expand_command().args(["--nested", "1", "--include", "i/c"]);
    let output = build_filtered_command().arg("--json").assert_success();
    let events: Vec<_> = output.parse_json_lines().into_iter().filter(|event| event["key"] == "i/c").collect();
    assert!(events.len() == 1 && events[0]["outcome"] == "replaced", "{events:?}");
    // The filter matches a nested member, so the warning about a filter that matches nothing must not appear.
    assert!(output.find_events("warning").is_empty(), "{}", output.format_summary());

    build_filtered_command().arg("--prune").assert_exit_code(2);
    fixture.assert_outputs(&build_file_map([("i/a", "1"), ("i/b", "2"), ("i/c", "3")]));
}

#[test]
fn duplicate_nested_archive_in_tar_yields_only_members_of_last_entry() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let first_entry = build_zip([("a", "old"), ("b", "old")]);
    let last_entry = build_zip([("a", "new")]);
    fixture.upload_source(build_tar([("i.zip", first_entry), ("i.zip", last_entry)]));
    for _ in 0..2 {
        fixture.assert_expand_succeeds(&["--nested", "1"]);
        fixture.assert_complete(&build_file_map([("i/a", "new")]));
    }
}

#[test]
fn event_run_rewrites_outputs_that_were_rolled_back() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture.upload_source(compress_gzip(build_tar([("old", "1"), ("/_s3unpack/x", "2")])));
    fixture.assert_expand_fails(&["--source-prefix=in/"], ErrorKind::BadName);
    fixture.upload_source(compress_gzip(build_tar([("small", vec![1]), ("large", vec![2; 5000])])));
    fixture.assert_expand_fails(&["--source-prefix=in/", "--max-output", "1000"], ErrorKind::Limit);
    fixture.assert_expand_succeeds(&["--source-prefix=in/"]);
    let expected = build_file_map([("a/old", b"1".to_vec()), ("a/small", vec![1]), ("a/large", vec![2; 5000])]);
    fixture.assert_outputs(&expected);
}

const SHARDED_MEMBERS: [(&str, &str); 4] = [("top", "0"), ("x/a", "1"), ("x/b", "2"), ("x/c", "3")];

#[test]
fn delete_source_keeps_source_after_warning_in_another_shard() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    for shard in ["0/2", "1/2"] {
        // `--strip-components 1` removes the entire path of `top`, which causes a warning in the first shard.
        fixture.upload_source(build_zip(SHARDED_MEMBERS));
        fixture.assert_expand_succeeds(&["--shard", shard, "--delete-source", "--strip-components", "1"]);
    }
    assert!(fixture.has_source());
}

#[test]
fn delete_source_keeps_source_if_output_of_another_shard_is_missing() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip(SHARDED_MEMBERS)).assert_expand_succeeds(&[]);
    fixture.delete_output("x/c");
    fixture.assert_expand_succeeds(&["--shard", "0/2", "--delete-source"]);
    assert!(fixture.has_source());
}

#[test]
fn event_run_ignores_manifest_of_another_dest_under_shared_state_prefix() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "1")]));
    let state_url = fixture.bucket.format_url("state/");
    for dest_prefix in ["one/", "two/"] {
        let command = fixture.bucket.build_expand_command("in/a.zip", dest_prefix);
        command.args(["--source-prefix=in/", "--state", &state_url]).assert_success();
        assert_eq!(fixture.bucket.read_outputs(dest_prefix), build_file_map([("a/a", "1")]));
    }
}

#[test]
fn failed_archive_does_not_count_as_progress_at_time_limit() {
    let fixture = ExpandFixture::with_s3_dest("");
    fixture.bucket.put_object("in/corrupt.zip", ZipBuilder::default().add_raw("m", 0, b"x", 1, 1).finish());
    fixture.bucket.put_object("in/blocked.csv.gz", compress_gzip("1"));
    fixture.block_requests(match_request(Operation::GetObject, "blocked"));
    // Exit code 75 would make a caller retry forever.
    let output = fixture.build_expand_command().args(["--time-limit", "1s"]).assert_exit_code(1);
    assert!(output.stderr.replace('-', " ").contains("time limit"), "{}", output.format_summary());
}

#[test]
fn event_run_rejects_dest_that_contains_source_prefix() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "1")]));
    fixture.bucket.build_expand_command("in/a.zip", "in/").arg("--source-prefix=in").assert_exit_code(2);
}

#[test]
fn event_run_fails_if_source_bucket_does_not_exist() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "1")]));
    fixture
        .inject_persistent_fault(match_request(Operation::GetObject, "in/a.zip"), Fault::Reject(404, "NoSuchBucket"));
    let output = fixture.build_expand_command().args(["--source-prefix=in/", "--json"]).assert_exit_code(1);
    // `NotFound` means that the object was deleted, which acknowledges the event.
    assert!(!output.collect_error_kinds().contains(&ErrorKind::NotFound), "{}", output.format_summary());
    let normalized_stderr = output.stderr.to_lowercase().replace(' ', "");
    assert!(normalized_stderr.contains("nosuchbucket"), "{}", output.format_summary());
}

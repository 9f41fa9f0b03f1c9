//! Duplicate, late and unselected events, and the cleanup of a replaced or deleted source's state.

use std::time::{Duration, SystemTime};

use s3sim::{FieldMap, Request};
use s3unpack::Trigger;

use super::harness::{LibraryJob, build_event_command, kill_process, start_blocked_before_checksum};
use crate::support::fixtures::{build_tar, build_zip, compress_gzip};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FileMap, Operation, RequestMatcher, Response, TestBucket, assert_files_equal,
    build_file_map,
};

/// Yields the fixtures of a stopped run and of a killed run, each with an unverified output and an open upload.
fn iter_interrupted_fixtures() -> impl Iterator<Item = ExpandFixture> {
    [false, true].into_iter().map(|is_killed| {
        let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
        let (process, blocked_reads) = start_blocked_before_checksum(&fixture, build_event_command(&fixture));
        if is_killed {
            kill_process(fixture.server(), process);
        } else {
            process.terminate().assert_exit_code(75);
            blocked_reads.discard_requests();
        }
        assert_eq!(fixture.bucket.list_open_uploads().len(), 1);
        fixture
    })
}

#[test]
fn event_for_a_deleted_source_removes_its_unverified_outputs_checkpoint_and_upload() {
    for fixture in iter_interrupted_fixtures() {
        fixture.bucket.delete_object("in/a.tar.gz");
        build_event_command(&fixture).assert_success();
        fixture.assert_complete(&FileMap::new());
    }
}

#[test]
fn event_for_a_new_version_removes_the_unverified_outputs_checkpoint_and_upload_of_the_old() {
    for fixture in iter_interrupted_fixtures() {
        fixture.upload_source(compress_gzip(build_tar([("new.txt", "new")])));
        build_event_command(&fixture).assert_success();
        fixture.assert_complete(&build_file_map([("a/new.txt", "new")]));
    }
}

#[test]
fn duplicate_event_after_delete_source_succeeds_and_keeps_the_outputs() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture.upload_source(compress_gzip(build_tar([("x.txt", "x")])));
    for _ in 0..2 {
        build_event_command(&fixture).args(["--delete-source", "--prune"]).assert_success();
        assert!(!fixture.has_source());
        assert!(fixture.read_manifest().is_some());
        fixture.assert_complete(&build_file_map([("a/x.txt", "x")]));
    }
}

#[test]
fn duplicate_event_does_not_restore_the_consumed_output_of_a_stream() {
    let fixture = ExpandFixture::with_s3_dest("x.txt.gz");
    build_event_command(fixture.upload_source(compress_gzip("text"))).assert_success();
    assert!(fixture.read_manifest().is_some());
    fixture.delete_output("x.txt");
    build_event_command(&fixture).assert_success();
    fixture.assert_complete(&FileMap::new());
}

#[test]
fn status_404_without_no_such_key_fails_the_event() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let gateway_error = Fault::from_handler(|_, _| Response::from_text(404, "<html>Not Found</html>"));
    let source_requests = RequestMatcher::match_any().with_predicate(|_, request| request.key == "in/a.zip");
    fixture.server().inject_fault(source_requests.without_match_limit(), gateway_error);
    build_event_command(fixture.upload_source(build_zip([("x.txt", "x")]))).assert_exit_code(1);
}

#[test]
fn source_prefix_does_not_match_a_longer_path_segment() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("inbox/a.zip", build_zip([("x.txt", "x")]));
    bucket
        .build_expand_command("inbox/a.zip", "out/")
        .args(["--source-prefix", "in", "--delete-source"])
        .assert_success();
    assert_eq!(bucket.list_keys(""), ["inbox/a.zip"]);
}

#[test]
fn request_with_a_source_prefix_writes_the_keys_of_the_event() {
    for source in ["day=1/a.zip", "day=1/"] {
        let bucket = TestBucket::create_simulated();
        bucket.put_object("in/day=1/a.zip", build_zip([("x.txt", "x")]));
        let mut request = LibraryJob::new(&bucket, source, Trigger::Request);
        request.job.source_prefix = Some("in/".parse().unwrap());
        request.assert_success();
        assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("day=1/a/x.txt", "x")]));
    }
}

#[test]
fn archived_source_is_unchanged_only_if_its_manifest_matches() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    build_event_command(fixture.upload_source(build_zip([("x.txt", "1")]))).assert_success();
    let source_reads =
        RequestMatcher::from_operation(Operation::GetObject).with_predicate(|_, request| request.key == "in/a.zip");
    fixture.server().inject_fault(source_reads.without_match_limit(), Fault::Reject(403, "InvalidObjectState"));
    build_event_command(&fixture).assert_success();
    fixture.bucket.build_expand_command("in/", "out/").assert_success();
    build_event_command(fixture.upload_source(build_zip([("x.txt", "2")]))).assert_failure(ErrorKind::Archived);
}

/// Runs the event of the current version of `in/x.txt.gz`, and returns the job for the noncurrent version's event.
fn prepare_late_event(bucket: &TestBucket, key_template: Option<&str>) -> LibraryJob {
    let server = bucket.server();
    let put_version = |key: &str, version_id: &str| {
        let headers = FieldMap::from([("x-amz-version-id".into(), version_id.into())]);
        server.put_object_with_headers("bucket", key, compress_gzip(version_id), headers);
        let etag = server.get_object("bucket", key).unwrap().etag();
        let mut event = LibraryJob::new(
            bucket,
            "x.txt.gz",
            Trigger::Event { etag: Some(etag), version_id: Some(version_id.into()) },
        );
        event.options.write.key_template = key_template.map(String::from);
        event
    };
    let old_event = put_version("noncurrent", "old");
    let new_event = put_version("in/x.txt.gz", "new");
    // The simulator has no versioning, so reads of the old version are redirected to its own key.
    let old_version_reads = RequestMatcher::match_any()
        .with_predicate(|_, request| request.get_query_parameter("versionId") == Some("old"));
    let redirect = Fault::from_handler(|s3, request| {
        let headers = request.get_header("range").map(|range| ("range".to_owned(), range.to_owned()));
        s3.execute_request(&Request::new(&request.method, "/bucket/noncurrent", headers.into_iter().collect()))
    });
    server.inject_fault(old_version_reads.without_match_limit(), redirect);
    new_event.assert_success();
    old_event
}

#[test]
fn late_event_of_a_noncurrent_version_is_skipped_if_versions_share_keys() {
    let bucket = TestBucket::create_simulated();
    assert_eq!(prepare_late_event(&bucket, None).assert_success().skipped_objects, 1);
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("x.txt", "new")]));
}

#[test]
fn late_event_of_a_noncurrent_version_is_expanded_if_it_has_its_own_time_key() {
    let bucket = TestBucket::create_simulated();
    prepare_late_event(&bucket, Some("{date}/{time}/{path}")).assert_success();
    let mut contents: Vec<_> = bucket.read_outputs("out/").into_values().collect();
    contents.sort();
    assert_eq!(contents, [b"new", b"old"]);
}

#[test]
fn late_event_does_not_overwrite_a_newer_noncurrent_version_with_the_same_keys() {
    let bucket = TestBucket::create_simulated();
    let mut late_event = prepare_late_event(&bucket, Some("{date:%Y}/{path}"));
    bucket.put_object("in/x.txt.gz", compress_gzip("newest"));
    let two_years = Duration::from_secs(2 * 366 * 86_400);
    bucket.server().set_last_modified("bucket", "in/x.txt.gz", SystemTime::now() + two_years);
    late_event.options.write.overwrite = true;
    assert_eq!(late_event.assert_success().skipped_objects, 1);
    assert_eq!(bucket.read_outputs("out/").into_values().collect::<Vec<_>>(), [b"new"]);
}

#[test]
fn temporary_and_empty_objects_are_skipped_under_a_prefix_and_in_events() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/part-0.txt.gz", compress_gzip("text"));
    let skipped_objects = [
        ("in/_temporary/0/attempt_1/part-0.txt.gz", compress_gzip("text")),
        ("in/a.zip.part", build_zip([("x.txt", "x")])),
        ("in/b.zip.filepart", build_zip([("x.txt", "x")])),
        ("in/empty.zip", Vec::new()),
    ];
    for (key, content) in &skipped_objects {
        bucket.put_object(key, content);
        bucket.build_expand_command(key, "out/").args(["--source-prefix", "in/", "--delete-source"]).assert_success();
    }
    let output = bucket.build_expand_command("in/", "out/").args(["--delete-source", "--json"]).assert_success();
    assert_eq!(output.find_events("summary")[0]["skipped_objects"], skipped_objects.len());
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("part-0.txt", "text")]));
    assert_eq!(bucket.list_keys("in/"), skipped_objects.map(|(key, _)| key));
}

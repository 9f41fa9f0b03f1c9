//! Tests of source identity and version identity.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::harness::build_event_command;
use crate::support::fixtures::{build_stored_zip, build_tar, build_zip, compress_gzip};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, RequestMatcher, Response, TestBucket, TestCommand, assert_files_equal,
    build_file_map, read_directory,
};

/// Serves at `/bucket/export.zip?page=P` a zip whose member `x.txt` contains P, with a constant length and date.
fn serve_paged_export(bucket: &TestBucket) -> impl Fn(&str) -> TestCommand {
    let handler = Fault::from_handler(|_, request| {
        let archive = build_stored_zip([("x.txt", request.get_query_parameter("page").unwrap())]);
        Response::from_text(200, archive).with_header("last-modified", "Mon, 05 Jan 2026 00:00:00 GMT")
    });
    let matcher = RequestMatcher::match_any().with_predicate(|_, request| request.key == "export.zip");
    bucket.server().inject_fault(matcher.without_match_limit(), handler);
    move |query| {
        let url = format!("{}/{}/export.zip?{query}", bucket.endpoint(), bucket.name);
        bucket.build_command().args(["expand", &url, &bucket.format_url("out/")])
    }
}

#[test]
fn urls_with_different_queries_are_different_sources() {
    let bucket = TestBucket::create_simulated();
    let build_command = serve_paged_export(&bucket);
    build_command("page=1").assert_success();
    build_command("page=2").assert_failure(ErrorKind::Conflict);
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("x.txt", "1")]));
}

#[test]
fn urls_that_differ_only_in_their_signature_are_one_source() {
    let bucket = TestBucket::create_simulated();
    let build_command = serve_paged_export(&bucket);
    for signature in
        ["X-Amz-Date=20260105T000000Z&X-Amz-Signature=aa", "X-Amz-Date=20260106T000000Z&X-Amz-Signature=bb"]
    {
        build_command(&format!("page=1&{signature}")).assert_success();
    }
    assert_eq!(bucket.list_keys("out/_s3unpack/").len(), 1);
}

#[test]
fn equal_keys_at_two_endpoints_are_different_sources() {
    let dest_bucket = TestBucket::create_simulated();
    let source_buckets = [TestBucket::create_simulated(), TestBucket::create_simulated()];
    let build_command = |source_bucket: &TestBucket, content: &str| {
        source_bucket.put_object("in/a.zip", build_zip([("x.txt", content)]));
        dest_bucket.build_expand_command("in/a.zip", "out/").args(["--source-endpoint-url", &source_bucket.endpoint()])
    };
    build_command(&source_buckets[0], "first").assert_success();
    build_command(&source_buckets[1], "second").assert_failure(ErrorKind::Conflict);
    build_command(&source_buckets[0], "third").assert_success();
    assert_files_equal(&dest_bucket.read_outputs("out/"), &build_file_map([("x.txt", "third")]));
}

#[test]
fn overwrite_in_an_event_keeps_the_output_of_another_archive_under_the_source_prefix() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    fixture.bucket.put_object("in/a.zip", build_zip([("x.txt", "zip")]));
    fixture.bucket.build_expand_command("in/a.zip", "out/").args(["--source-prefix", "in/"]).assert_success();
    fixture.upload_source(build_tar([("x.txt", "tar")]));
    build_event_command(&fixture).arg("--overwrite").assert_failure(ErrorKind::Conflict);
    fixture.assert_outputs(&build_file_map([("a/x.txt", "zip")]));
}

#[test]
fn uploads_within_one_second_get_distinct_time_keys_that_reruns_keep() {
    let fixture = ExpandFixture::with_s3_dest("x.txt.gz");
    let upload_time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_767_225_600);
    let arguments = ["--key-template", "{time}/{path}"];
    for content in ["first", "second"] {
        fixture.upload_source(compress_gzip(content));
        fixture.server().set_last_modified("bucket", "in/x.txt.gz", upload_time);
        build_event_command(&fixture).args(arguments).assert_success();
    }
    let outputs = fixture.read_outputs();
    assert_eq!(outputs.values().collect::<Vec<_>>(), [b"first".as_slice(), b"second"]);
    build_event_command(&fixture).args(arguments).assert_success();
    fixture.delete_output(outputs.keys().next_back().unwrap());
    fixture.bucket.build_expand_command("in/", "out/").args(arguments).assert_success();
    fixture.assert_outputs(&outputs);
}

#[test]
fn local_source_modified_in_place_with_its_mtime_restored_is_a_new_version() {
    let root = TempDir::new().unwrap();
    let source_path = root.path().join("a.zip");
    let run_expand = || {
        TestCommand::from_s3unpack_binary().current_dir(root.path()).args(["expand", "a.zip", "out"]).assert_success()
    };
    fs::write(&source_path, build_stored_zip([("x.txt", "old")])).unwrap();
    let old_metadata = fs::metadata(&source_path).unwrap();
    run_expand();

    let file = File::options().write(true).open(&source_path).unwrap();
    file.write_all_at(&build_stored_zip([("x.txt", "new")]), 0).unwrap();
    file.set_modified(old_metadata.modified().unwrap()).unwrap();
    assert_eq!(file.metadata().unwrap().ino(), old_metadata.ino());
    run_expand();
    assert_files_equal(&read_directory(root.path().join("out")), &build_file_map([("x.txt", "new")]));
}

//! Limits, truncation, panics and stalled or conflicting requests.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use s3unpack::{Result, Trigger};
use s3unpack_archive::codec::Resources;
use s3unpack_engine::sink::{
    Conversion, ConversionOutcome, MemberOutputs, MemberRouter, Route, RouteRequest, Sink, SinkContext, SinkProperties,
};
use serde_json::Value;

use super::harness::{LibraryJob, build_event_command, kill_process, match_puts, observe_requests};
use crate::support::fixtures::{build_tar, build_zip, compress_gzip, compress_gzip_at_level, corrupt_gzip_crc};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FaultHandle, FileMap, MIB, Operation, RequestMatcher, TestBucket, build_file_map,
};

#[test]
fn tar_without_an_end_marker_gets_no_manifest_unless_that_is_allowed() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let tar = build_tar([("x.txt", "x"), ("y.txt", "y")]);
    fixture.upload_source(&tar[..1024]);
    build_event_command(&fixture).arg("--delete-source").assert_failure(ErrorKind::Corrupt);
    assert_eq!(fixture.read_manifest(), None);
    assert!(fixture.has_source());
    build_event_command(&fixture).arg("--allow-missing-end-marker").assert_success();
    fixture.assert_complete(&build_file_map([("a/x.txt", "x")]));
}

#[test]
fn output_limit_inside_an_unverified_inner_tar_rolls_back_its_members() {
    let inner_tar = build_tar([("x", vec![1]), ("y", vec![2]), ("z.gz", compress_gzip(vec![0; 2 * MIB]))]);
    for fixture in ExpandFixture::iter_simulated_dests("a.zip") {
        fixture.upload_source(build_zip([("inner.tar.gz", corrupt_gzip_crc(compress_gzip(&inner_tar)))]));
        fixture.build_expand_command().args(["--nested", "2", "--max-output", "1MiB"]).assert_failure(ErrorKind::Limit);
        fixture.assert_outputs(&FileMap::new());
    }
}

#[test]
fn headers_that_split_files_repeat_count_towards_the_output_limit() {
    let fixture = ExpandFixture::with_s3_dest("k.csv.gz");
    fixture.upload_source(compress_gzip(format!("id,{}\n{}", "x".repeat(2000), "1,y\n".repeat(40))));
    fixture
        .build_expand_command()
        .args(["--split-size", "1KiB", "--max-output", "10KiB"])
        .assert_failure(ErrorKind::Limit);
    let log = fixture.server().get_request_log();
    let output_writes = log.iter().filter(|request| request.key.starts_with("out/k-"));
    let written_len: u64 = output_writes.map(|request| request.request_body_len).sum();
    assert!(written_len <= 10 << 10, "wrote {written_len} bytes");
}

#[test]
fn filter_that_matches_no_member_under_a_prefix_is_reported() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/a.zip", build_zip([("x.csv", "1")]));
    bucket.build_expand_command("in/", "out/").args(["--include", "*.tsv"]).run().assert_stderr_contains("--include");
}

#[test]
fn status_409_on_complete_is_retried_and_no_upload_stays_open() {
    let content = vec![3; 6 * MIB];
    let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
    fixture.upload_source(compress_gzip_at_level(0, &content));
    let matcher = RequestMatcher::from_operation(Operation::CompleteMultipartUpload);
    let conflict = fixture.server().inject_fault(matcher, Fault::CONFLICT);
    fixture.build_expand_command().args(["--memory", "64MiB"]).assert_success();
    assert_eq!(conflict.hit_count(), 1);
    fixture.assert_complete(&build_file_map([("large.bin", content)]));
}

#[test]
fn time_limit_ends_a_job_whose_requests_stall() {
    let arguments_and_stalled_keys = [(&[][..], ""), (&[], "out/x.txt"), (&["--password-secret", "name"], "")];
    std::thread::scope(|scope| {
        for (arguments, stalled_key) in arguments_and_stalled_keys {
            scope.spawn(move || {
                let fixture = ExpandFixture::with_s3_dest("a.zip");
                fixture.upload_source(build_zip([("x.txt", "x")]));
                fixture.block_requests(RequestMatcher::match_any().with_key(stalled_key));
                let command = fixture.build_expand_command().args(arguments).args(["--time-limit", "1s"]);
                // A job that waited for the request timeouts would fail with an `ErrorKind` other than `Limit`.
                command.assert_failure(ErrorKind::Limit);
            });
        }
    });
}

/// Panics in the conversion of `panic.txt`, after the write that `first_write` observes has been sent.
#[derive(Clone)]
struct PanickingSink {
    first_write: FaultHandle,
}

impl Sink for PanickingSink {
    fn get_output_options(&self) -> BTreeMap<String, Value> {
        BTreeMap::new()
    }

    fn get_properties(&self) -> SinkProperties {
        SinkProperties { converts_members: true, ..SinkProperties::default() }
    }

    fn create_router(&self, _: SinkContext) -> Result<Box<dyn MemberRouter>> {
        Ok(Box::new(self.clone()))
    }
}

impl MemberRouter for PanickingSink {
    fn accepts_non_archive(&self, _: &str, _: bool) -> bool {
        false
    }

    fn route_member(&self, request: &RouteRequest<'_>) -> Result<Route> {
        Ok(if request.member_path == "panic.txt" { Route::Convert(Box::new(self.clone())) } else { Route::Verbatim })
    }
}

impl Conversion for PanickingSink {
    fn get_output_key(&self, _: u64) -> String {
        "panic.txt".into()
    }

    fn get_unsplit_key(&self) -> Option<String> {
        None
    }

    fn is_gzip_of_member(&self) -> bool {
        false
    }

    fn write_member(
        &self,
        _: &mut dyn Read,
        _: Option<&Value>,
        _: &dyn Resources,
        _: &mut dyn MemberOutputs,
    ) -> Result<ConversionOutcome> {
        self.first_write.wait_for_hits(1);
        panic!("injected panic in a sink");
    }
}

#[test]
fn panic_in_a_sink_is_an_internal_error_and_rolls_nothing_back() {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture.upload_source(compress_gzip(build_tar([("first.txt", "first"), ("panic.txt", "text")])));
    let first_write = observe_requests(fixture.server(), match_puts("first.txt"));
    let mut job = LibraryJob::new(&fixture.bucket, "a.tar.gz", Trigger::Request);
    job.sink = Some(Arc::new(PanickingSink { first_write }));
    let error = job.run().into_result().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Internal, "{error}");
    assert!(error.to_string().contains("injected panic in a sink"), "{error}");
    fixture.server().wait_for_disconnects();
    fixture.assert_outputs(&build_file_map([("first.txt", "first")]));
    assert_eq!(fixture.read_manifest(), None);
}

#[test]
fn unverified_output_of_a_killed_retry_is_rolled_back_by_the_next_version() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let inner = corrupt_gzip_crc(compress_gzip(build_tar([("x.txt", "x")])));
    fixture.upload_source(build_zip([("i.tar.gz", &inner[..]), ("kept.txt", b"1")]));
    let build_command = || fixture.build_expand_command().args(["--nested", "1"]);
    build_command().assert_failure(ErrorKind::Corrupt);

    let blocked_response = fixture.server().inject_fault(match_puts("x.txt"), Fault::BlockResponse);
    let mut process = build_command().spawn();
    process.wait_until(|| blocked_response.hit_count() > 0 && fixture.read_outputs().contains_key("i/x.txt"));
    kill_process(fixture.server(), process);

    fixture.upload_source(build_zip([("kept.txt", "2")]));
    build_command().assert_success();
    fixture.assert_complete(&build_file_map([("kept.txt", "2")]));
}

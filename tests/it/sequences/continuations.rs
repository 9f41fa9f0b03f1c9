//! Jobs that continue a stopped run. A loader may have consumed and deleted the outputs of that run.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use s3unpack::{Event, Trigger};
use serde_json::Value;

use super::harness::{LibraryJob, build_numbered_csv, kill_process, match_puts, observe_requests};
use crate::support::fixtures::{build_tar, build_zip, compress_gzip, compress_gzip_at_level};
use crate::support::{
    ExpandFixture, Fault, FileMap, MIB, Operation, RequestMatcher, TestBucket, assert_files_equal, build_file_map,
};

/// Stops a job when it has written every output but the last, deletes those outputs, and continues the job.
fn assert_continuation_writes_only_the_last_output(
    source: &str,
    archive: &[u8],
    split_size: Option<u64>,
    keys: [&str; 3],
) {
    for trigger in [Trigger::Continuation, Trigger::Event { etag: None, version_id: None }] {
        let fixture = ExpandFixture::with_s3_dest(source);
        fixture.upload_source(archive);
        let build_job = || {
            let mut job = LibraryJob::new(&fixture.bucket, source, trigger.clone());
            job.options.write.key_template = Some("{name}".into());
            job.options.convert.split_size = split_size;
            job
        };
        let [first_key, second_key, last_key] = keys;
        let earlier_writes =
            [first_key, second_key].map(|key| observe_requests(fixture.server(), match_puts(&format!("out/{key}"))));
        let last_write = fixture.block_requests(match_puts(&format!("out/{last_key}")));
        let job = build_job();
        let stop = job.control.stop.clone();
        let thread = job.spawn();
        for write in earlier_writes.iter().chain([&last_write]) {
            write.wait_for_hits(1);
        }
        stop.cancel();
        last_write.discard_requests();
        assert!(thread.join().unwrap().stopped);

        fixture.delete_output(first_key);
        fixture.delete_output(second_key);
        build_job().assert_success();
        assert_eq!(fixture.read_outputs().into_keys().collect::<Vec<_>>(), [last_key], "{trigger:?}");
        assert!(keys.iter().all(|key| fixture.read_manifest().unwrap().contains(key)));
    }
}

#[test]
fn continuation_does_not_rewrite_consumed_members_of_a_zip() {
    let keys = ["x.txt", "y.txt", "z.txt"];
    assert_continuation_writes_only_the_last_output("a.zip", &build_zip(keys.map(|key| (key, key))), None, keys);
}

#[test]
fn continuation_does_not_rewrite_consumed_members_of_a_compressed_tar() {
    let keys = ["x.txt", "y.txt", "z.txt"];
    let archive = compress_gzip(build_tar(keys.map(|key| (key, key))));
    assert_continuation_writes_only_the_last_output("a.tar.gz", &archive, None, keys);
}

#[test]
fn continuation_does_not_rewrite_consumed_split_files() {
    let archive = compress_gzip(build_numbered_csv('a', 6));
    let keys = ["k-00001.csv", "k-00002.csv", "k-00003.csv"];
    assert_continuation_writes_only_the_last_output("k.csv.gz", &archive, Some(30), keys);
}

/// Stops a job over `in/` when it has finished `b-finished.zip` and `c-replaced.zip`, and not `d-blocked.zip`.
fn stop_prefix_job(bucket: &TestBucket) {
    for name in ["b-finished", "c-replaced", "d-blocked"] {
        bucket.put_object(&format!("in/{name}.zip"), build_zip([("x", "first")]));
    }
    let blocked_matcher = RequestMatcher::match_any().with_key("d-blocked").without_match_limit();
    let blocked_requests = bucket.server().inject_fault(blocked_matcher, Fault::BlockRequest);
    let mut job = LibraryJob::new(bucket, "", Trigger::Request);
    let (finished_sender, finished_receiver) = mpsc::channel();
    job.control.observer = Some(Arc::new(move |event| {
        if let Event::Archive(_) = event {
            finished_sender.send(()).unwrap();
        }
    }));
    let stop = job.control.stop.clone();
    let thread = job.spawn();
    assert_eq!(finished_receiver.iter().take(2).count(), 2);
    stop.cancel();
    blocked_requests.discard_requests();
    assert!(thread.join().unwrap().stopped);
}

fn build_time_limited_prefix_job(bucket: &TestBucket, trigger: Trigger) -> LibraryJob {
    let mut job = LibraryJob::new(bucket, "", trigger);
    job.control.deadline = Some(Instant::now() + Duration::from_secs(3600));
    job
}

#[test]
fn request_without_a_time_limit_restores_the_outputs_of_a_stopped_prefix_job() {
    let bucket = TestBucket::create_simulated();
    stop_prefix_job(&bucket);
    bucket.delete_object("out/b-finished/x");
    LibraryJob::new(&bucket, "", Trigger::Request).assert_success();
    assert_eq!(bucket.get_object("out/b-finished/x").unwrap(), b"first");
}

#[test]
fn job_with_other_options_invalidates_the_record_of_a_stopped_prefix_job() {
    let bucket = TestBucket::create_simulated();
    stop_prefix_job(&bucket);
    let mut other_job = build_time_limited_prefix_job(&bucket, Trigger::Request);
    other_job.options.write.key_template = Some("other/{archive}/{path}".into());
    other_job.options.write.prune = true;
    other_job.assert_success();
    assert_eq!(bucket.get_object("out/b-finished/x"), None);
    build_time_limited_prefix_job(&bucket, Trigger::Request).assert_success();
    assert_eq!(bucket.get_object("out/b-finished/x").unwrap(), b"first");
}

#[test]
fn job_whose_commit_exceeds_the_time_limit_fails_once_it_makes_no_progress() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("x.txt", "x")]));
    let confirmations = RequestMatcher::from_operation(Operation::HeadObject).with_key("x.txt").without_match_limit();
    let blocked_confirmations = fixture.block_requests(confirmations);
    let mut job = LibraryJob::new(&fixture.bucket, "a.zip", Trigger::Request);
    job.options.write.delete_source = true;
    let stop = job.control.stop.clone();
    let thread = job.spawn();
    blocked_confirmations.wait_for_hits(1);
    stop.cancel();
    assert!(thread.join().unwrap().stopped);

    let mut continuation = LibraryJob::new(&fixture.bucket, "a.zip", Trigger::Continuation);
    continuation.options.write.delete_source = true;
    continuation.control.deadline = Some(Instant::now() + Duration::from_secs(1));
    let report = continuation.run();
    assert!(!report.stopped && !report.is_success(), "{report:?}");
    fixture.server().clear_faults();
    fixture.build_expand_command().arg("--delete-source").assert_success();
    assert!(!fixture.has_source());
}

#[test]
fn prefix_continuation_skips_finished_archives_unless_they_were_replaced() {
    for trigger in [Trigger::Continuation, Trigger::Request] {
        let bucket = TestBucket::create_simulated();
        let put_archive =
            |name: &str, content: &str| bucket.put_object(&format!("in/{name}.zip"), build_zip([("x", content)]));
        stop_prefix_job(&bucket);
        put_archive("a-added", "second");
        put_archive("c-replaced", "second");
        bucket.server().take_request_log();
        build_time_limited_prefix_job(&bucket, trigger).assert_success();
        let requests = bucket.server().get_request_log();
        let revisits: Vec<_> = requests.iter().filter(|request| request.key.contains("b-finished")).collect();
        assert!(revisits.is_empty(), "{revisits:?}");
        let expected: FileMap = build_file_map([
            ("a-added/x", "second"),
            ("b-finished/x", "first"),
            ("c-replaced/x", "second"),
            ("d-blocked/x", "first"),
        ]);
        assert_files_equal(&bucket.read_outputs("out/"), &expected);
        let state_keys = bucket.list_keys("out/_s3unpack/");
        assert!(state_keys.iter().all(|key| key.ends_with(".manifest.jsonl")), "{state_keys:?}");
    }
}

#[test]
fn position_in_a_verification_pass_does_not_skip_unwritten_members() {
    for arguments in [&[][..], &["--keep-partial"]] {
        let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
        fixture.upload_source(compress_gzip(build_tar([("first.txt", "old")]))).build_expand_command().assert_success();
        let members = build_file_map([
            ("first.txt", b"new".to_vec()),
            ("large-1.bin", vec![1; 4 * MIB]),
            ("large-2.bin", vec![2; 12 * MIB]),
        ]);
        fixture.upload_source(compress_gzip_at_level(0, build_tar(&members)));
        let build_command = || fixture.build_expand_command().args(["--memory", "64MiB"]);

        // The checksum of a new version is verified before its first write. This run is killed during that pass.
        fixture.block_requests(fixture.match_source_reads(12 * MIB..usize::MAX));
        let mut process = build_command().spawn();
        process.wait_until(|| {
            let checkpoint = fixture.bucket.get_object("out/_s3unpack/bucket/in/a.tar.gz.checkpoint");
            let checkpoint: Value = serde_json::from_slice(&checkpoint.unwrap_or_default()).unwrap_or_default();
            checkpoint["position"]["cursor"]["index"].as_u64() > Some(0)
        });
        kill_process(fixture.server(), process);

        if arguments.is_empty() {
            let manifest_deletion = RequestMatcher::from_operation(Operation::DeleteObject).with_key(".manifest.jsonl");
            let blocked_response = fixture.server().inject_fault(manifest_deletion, Fault::BlockResponse);
            let mut process = build_command().spawn();
            process.wait_for_fault(&blocked_response);
            kill_process(fixture.server(), process);
        }
        build_command().args(arguments).assert_success();
        fixture.assert_complete(&members);
    }
}

//! The worker and its notifications with moto's SQS and SNS, which implement visibility timeouts and redrive policies.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::support::fixtures::{build_zip, generate_small_files};
use crate::support::*;

/// The counts of visible and in-flight messages in an empty queue.
const EMPTY_COUNTS: [u32; 2] = [0, 0];

fn build_worker_command(bucket: &TestBucket, queue: &TestQueue) -> TestCommand {
    let arguments = ["worker", "--queue", &queue.url, "--source-prefix", "in/", &bucket.format_url("out/")];
    TestQueue::configure_command(bucket.build_command()).args(arguments)
}

/// Blocks the uploads under `prefix`, starting at match number `first_match`, counted from 1.
fn block_uploads(bucket: &TestBucket, prefix: &str, first_match: usize) -> FaultHandle {
    let matcher = RequestMatcher::from_operation(Operation::PutObject).with_key(prefix).with_first_match(first_match);
    bucket.server().inject_fault(matcher.without_match_limit(), Fault::BlockRequest)
}

#[test]
#[ignore = "needs moto"]
fn second_worker_finishes_the_archive_of_a_killed_worker() {
    let source_bucket = TestBucket::create_at_endpoint(get_service_variable("S3UNPACK_TEST_MOTO"));
    // The simulator can block the first worker in the middle of the archive.
    let dest_bucket = TestBucket::create_simulated();
    let queue = TestQueue::create();
    let start_worker = || {
        let options = ["--visibility=3s", "--source-endpoint-url", &source_bucket.endpoint()];
        build_worker_command(&dest_bucket, &queue).args(options).spawn()
    };
    let members = generate_small_files(1, 200);
    let fault = block_uploads(&dest_bucket, "out/a b/", 100);
    queue.subscribe_to_bucket(&source_bucket);
    let mut first_worker = start_worker();
    source_bucket.put_object("in/a b.zip", build_zip(&members));
    first_worker.wait_for_fault(&fault);
    let mut second_worker = start_worker();
    first_worker.send_signal(Signal::KILL);
    first_worker.wait();
    fault.discard_requests();
    second_worker.wait_until(|| queue.get_message_counts() == EMPTY_COUNTS);
    assert_files_equal(&dest_bucket.read_outputs("out/a b/"), &members);
    second_worker.terminate().assert_exit_code(0).assert_stderr_contains("in/a b.zip: expanded");
}

#[test]
#[ignore = "needs moto"]
fn slow_message_stays_invisible_and_does_not_delay_others() {
    let bucket = TestBucket::create_simulated();
    let queue = TestQueue::create();
    let fault = block_uploads(&bucket, "out/slow/", 1);
    for key in ["in/slow.zip", "in/quick.zip"] {
        bucket.put_object(key, build_zip([("x.csv", "1")]));
        queue.send_message(build_s3_notification(&bucket, &[key]));
    }
    let mut worker = build_worker_command(&bucket, &queue).arg("--visibility=6s").spawn();
    worker.wait_until(|| fault.hit_count() > 0 && queue.get_message_counts() == [0, 1]);
    std::thread::sleep(Duration::from_secs(8));
    assert_eq!(queue.get_message_counts(), [0, 1]);
    assert_eq!(bucket.read_outputs("out/").len(), 1);
    fault.release_requests();
    worker.wait_until(|| queue.get_message_counts() == EMPTY_COUNTS);
    // A second delivery would log the key a second time.
    assert_eq!(worker.terminate().assert_exit_code(0).stderr.matches("in/slow.zip").count(), 1);
}

#[test]
#[ignore = "needs moto"]
fn sigterm_releases_the_message_for_the_next_worker() {
    let bucket = TestBucket::create_simulated();
    let queue = TestQueue::create();
    let members = generate_small_files(2, 50);
    let fault = block_uploads(&bucket, "out/a/", 25);
    bucket.put_object("in/a.zip", build_zip(&members));
    queue.send_message(build_s3_notification(&bucket, &["in/a.zip"]));
    // At its limit of messages, the worker has no open poll to which moto could deliver the released message.
    let mut first_worker = build_worker_command(&bucket, &queue).args(["--visibility=1h", "--messages=1"]).spawn();
    first_worker.wait_for_fault(&fault);
    first_worker.terminate().assert_exit_code(75);
    assert_eq!(queue.get_message_counts(), [1, 0]);
    fault.discard_requests();
    build_worker_command(&bucket, &queue).spawn().wait_until(|| queue.get_message_counts() == EMPTY_COUNTS);
    assert_files_equal(&bucket.read_outputs("out/a/"), &members);
}

#[test]
#[ignore = "needs moto"]
fn failed_messages_reach_the_dead_letter_queue() {
    let bucket = TestBucket::create();
    let queue = TestQueue::create();
    let dead_letter_queue = queue.create_dead_letter_queue();
    bucket.put_object("in/bad.zip", "<html>");
    bucket.put_object("in/good.zip", build_zip([("x.csv", "1")]));
    queue.send_message(build_s3_notification(&bucket, &["in/bad.zip"]));
    queue.send_message("junk");
    queue.send_message(json!({"source": bucket.format_url("in/good.zip"), "dest": bucket.format_url("out/custom/")}));
    let mut worker = build_worker_command(&bucket, &queue).arg("--visibility=3s").spawn();
    worker.wait_until(|| queue.get_message_counts() == EMPTY_COUNTS);
    assert_eq!(dead_letter_queue.get_message_counts(), [2, 0]);
    assert_files_equal(&bucket.read_outputs("out/custom/"), &build_file_map([("x.csv", "1")]));
    worker.terminate().assert_exit_code(0).assert_stderr_contains("in/bad.zip").assert_stderr_contains("not JSON");
}

#[test]
#[ignore = "needs moto"]
fn worker_with_invalid_settings_does_not_start() {
    let bucket = TestBucket::create();
    let mut queue = TestQueue::create();
    let output = build_worker_command(&bucket, &queue).args(["--notify", &queue.url]).assert_exit_code(2);
    output.assert_stderr_contains("--notify");
    build_worker_command(&bucket, &queue)
        .arg("--dry-run")
        .assert_exit_code(2)
        .assert_stderr_contains("--dry-run is not supported");
    queue.url += "-missing";
    let output = build_worker_command(&bucket, &queue).assert_exit_code(1);
    output.assert_stderr_contains("-missing").assert_stderr_contains("does not exist");
}

#[test]
#[ignore = "needs moto"]
fn each_archive_gets_a_notification_with_its_manifest_or_its_error() {
    let subscribed_queue = TestQueue::create();
    let standard_queue = TestQueue::create();
    let fifo_queue = TestQueue::with_suffix(".fifo");
    for (target, queue) in [
        (&subscribed_queue.create_topic(), &subscribed_queue),
        (&standard_queue.url, &standard_queue),
        (&fifo_queue.url, &fifo_queue),
    ] {
        let bucket = TestBucket::create();
        bucket.put_object("in/a.zip", build_zip([("x.csv", "1")]));
        bucket.put_object("in/bad.zip", "<html>");
        bucket.put_object("in/notes.txt", "no archive");
        let build_command =
            || TestQueue::configure_command(bucket.build_expand_command("in/", "out/")).args(["--notify", target]);
        build_command().arg("--dry-run").assert_exit_code(1);
        build_command().assert_exit_code(1);
        let mut messages = queue.receive_messages();
        messages.sort_by_key(|message| message["source"].to_string());
        let [success, failure] = &messages[..] else { panic!("expected two notifications, got {messages:?}") };
        assert_eq!(success["status"], "expanded");
        assert_eq!(success["manifest"], bucket.format_url(&bucket.list_keys("out/_s3unpack/")[0]));
        assert_eq!(success["dest"], bucket.format_url("out/"));
        assert_eq!([&failure["status"], &failure["error"]["kind"]], ["failed", "corrupt"]);
    }
}

#[test]
#[ignore = "needs moto"]
fn failed_notification_fails_the_invocation_and_the_retry_sends_it() {
    let bucket = TestBucket::create();
    let queue = TestQueue::create();
    bucket.put_object("in/a.zip", build_zip([("x.csv", "1")]));
    let invoke_with_target = |url: &str| {
        let command = TestQueue::configure_command(LambdaHarness::build_command(&bucket)).env("S3UNPACK_NOTIFY", url);
        LambdaHarness::start(command).invoke(build_s3_notification(&bucket, &["in/a.zip"]))
    };
    let error = invoke_with_target(&format!("{}-missing", queue.url)).unwrap_err();
    assert!(error.to_string().contains("could not send the notification"), "{error}");
    invoke_with_target(&queue.url).unwrap();
    let message = queue.receive_messages().remove(0);
    assert!(message["status"] == "unchanged" && message["manifest"].is_string(), "{message}");
}

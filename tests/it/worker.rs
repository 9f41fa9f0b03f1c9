//! `s3unpack worker` and `--notify`, with a mock of SQS.

mod mock_queue;
mod moto;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde_json::json;

use self::mock_queue::MockQueue;
use crate::support::fixtures::build_zip;
use crate::support::*;

#[test]
fn message_without_dest_writes_the_keys_of_the_event() {
    let bucket = TestBucket::create();
    let queue = MockQueue::start();
    bucket.put_object("in/dt=1/a.zip", build_zip([("x.csv", "1")]));
    queue.send_message(&json!({"source": bucket.format_url("in/dt=1/a.zip")}));
    queue.build_worker_command(&bucket).spawn().wait_until(|| queue.state.lock().deleted_count == 1);
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("dt=1/a/x.csv", "1")]));
}

#[test]
fn skipped_objects_are_logged_with_their_reason_and_counted() {
    let bucket = TestBucket::create();
    let queue = MockQueue::start();
    bucket.put_object("in/notes.txt", "no archive");
    bucket.put_object("internal/a.zip", build_zip([("x.csv", "1")]));
    queue.send_message(&build_s3_notification(&bucket, &["in/notes.txt", "internal/a.zip", "in/absent.zip"]));
    let mut worker = queue.build_worker_command(&bucket).arg("--json").spawn();
    worker.wait_until(|| queue.state.lock().deleted_count == 1);
    let output = (worker.terminate().assert_exit_code(0))
        .assert_stderr_contains("in/notes.txt: skipped (not_an_archive)")
        .assert_stderr_contains("internal/a.zip: skipped (not_selected)")
        .assert_stderr_contains("in/absent.zip: skipped (deleted)")
        .assert_stderr_contains("3 objects skipped");
    assert_eq!(output.find_events("summary")[0]["skipped_objects"], 3);
    assert_eq!(bucket.list_keys("out/"), [""; 0]);
}

#[test]
fn limit_on_running_jobs_applies_to_all_messages_together() {
    /// The limit for a budget of 64 MiB.
    const JOB_LIMIT: usize = 16;
    let bucket = TestBucket::create_simulated();
    let queue = MockQueue::start();
    let running_count = AtomicUsize::new(0);
    let peak_count = Arc::new(AtomicUsize::new(0));
    let server_peak_count = Arc::clone(&peak_count);
    let respond_slowly = Fault::from_handler(move |_, _| {
        server_peak_count.fetch_max(running_count.fetch_add(1, Relaxed) + 1, Relaxed);
        std::thread::sleep(Duration::from_millis(200));
        running_count.fetch_sub(1, Relaxed);
        Response::from_error_code(404, "NoSuchKey")
    });
    let is_source_read = |_, request: &s3sim::Request| request.key.starts_with("in/");
    let matcher = RequestMatcher::from_operation(Operation::GetObject).with_predicate(is_source_read);
    bucket.server().inject_fault(matcher.without_match_limit(), respond_slowly);
    for message_index in 0..4 {
        let keys: Vec<_> = (0..2 * JOB_LIMIT).map(|index| format!("in/{message_index}-{index}.zip")).collect();
        queue.send_message(&build_s3_notification(&bucket, &keys.iter().map(String::as_str).collect::<Vec<_>>()));
    }
    let mut worker = queue.build_worker_command(&bucket).arg("--memory=64MiB").spawn();
    worker.wait_until(|| queue.state.lock().deleted_count == 4);
    assert!((2..=JOB_LIMIT).contains(&peak_count.load(Relaxed)), "{peak_count:?} concurrent reads");
}

#[test]
fn sigterm_stops_the_worker_while_sqs_is_stalled() {
    for operation in ["ReceiveMessage", "DeleteMessage"] {
        let bucket = TestBucket::create();
        let queue = MockQueue::start();
        queue.state.lock().stalled_operation = Some(operation);
        queue.send_message(&build_s3_notification(&bucket, &[]));
        let mut worker = queue.build_worker_command(&bucket).spawn();
        worker.wait_until(|| queue.state.lock().stalled_request_count > 0);
        worker.terminate().assert_exit_code(0);
    }
}

#[test]
fn failed_notification_keeps_the_source_and_the_message() {
    let bucket = TestBucket::create();
    let queue = MockQueue::start();
    bucket.put_object("in/a.zip", build_zip([("x.csv", "1")]));
    let event = build_s3_notification(&bucket, &["in/a.zip"]);
    let build_command = || queue.add_notify_option(queue.build_worker_command(&bucket)).arg("--delete-source");

    queue.state.lock().rejects_sends = true;
    queue.send_message(&event);
    let mut worker = build_command().spawn();
    worker.wait_until(|| queue.state.lock().rejected_send_count > 0);
    worker.terminate().assert_stderr_contains("could not send the notification");
    assert_eq!(queue.state.lock().deleted_count, 0);
    assert_eq!(bucket.list_keys("in/"), ["in/a.zip"]);

    queue.state.lock().rejects_sends = false;
    queue.send_message(&event);
    build_command().spawn().wait_until(|| queue.state.lock().deleted_count == 1);
    assert_eq!(queue.state.lock().notifications[0]["status"], "unchanged");
    assert_eq!(bucket.list_keys("in/"), [""; 0]);
}

#[test]
fn job_that_cannot_start_sends_a_failure_notification() {
    let bucket = TestBucket::create();
    let queue = MockQueue::start();
    let command = bucket.build_expand_command("in/a.zip", "out/").arg("--password-file=absent");
    queue.add_notify_option(command).assert_exit_code(2);
    let notifications = &queue.state.lock().notifications;
    assert_eq!(notifications.len(), 1);
    assert_eq!([&notifications[0]["status"], &notifications[0]["error"]["kind"]], ["failed", "usage"]);
}

#[test]
fn job_without_progress_at_its_time_limit_sends_a_failure_notification() {
    let bucket = TestBucket::create_simulated();
    let queue = MockQueue::start();
    bucket.put_object("in/a.zip", build_zip([("x.csv", "1")]));
    let matcher = RequestMatcher::from_operation(Operation::PutObject).with_key("x.csv").without_match_limit();
    bucket.server().inject_fault(matcher, Fault::BlockRequest);
    queue.add_notify_option(bucket.build_expand_command("in/a.zip", "out/")).arg("--time-limit=2s").assert_exit_code(1);
    let notifications = &queue.state.lock().notifications;
    assert_eq!(notifications.len(), 1);
    assert_eq!([&notifications[0]["status"], &notifications[0]["error"]["kind"]], ["failed", "limit"]);
}

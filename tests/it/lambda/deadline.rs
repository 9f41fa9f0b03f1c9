//! Jobs that are unfinished at the Lambda's deadline.

use serde_json::{Value, json};

use super::helpers::*;
use crate::support::fixtures::{build_stored_zip, build_zip, generate_small_files};
use crate::support::*;

const SHORT_TIMEOUT_SECONDS: u64 = 2;
/// A function timeout that is long enough to send requests after the jobs have stopped.
const MEDIUM_TIMEOUT_SECONDS: u64 = 10;
const BLOCKED_KEYS: [&str; 2] = ["in/blocked1.zip", "in/blocked2.zip"];

fn block_uploads(bucket: &TestBucket, key_part: &str) -> FaultHandle {
    let matcher = RequestMatcher::from_operation(Operation::PutObject).with_key(key_part).without_match_limit();
    bucket.server().inject_fault(matcher, Fault::BlockRequest)
}

/// Uploads the archives at [`BLOCKED_KEYS`], whose outputs cannot be written until the fault is discarded.
fn upload_blocked_archives() -> (TestBucket, FaultHandle) {
    let bucket = TestBucket::create_simulated();
    BLOCKED_KEYS.iter().for_each(|key| upload_zip(&bucket, key));
    let fault = block_uploads(&bucket, "out/blocked");
    (bucket, fault)
}

#[track_caller]
fn take_only_continuation(function: &LambdaHarness) -> Value {
    let [event] = function.take_continuations().try_into().unwrap();
    event
}

#[test]
fn unfinished_messages_share_one_continuation() {
    let (bucket, fault) = upload_blocked_archives();
    let mut function = start_function(&bucket);
    let event = build_sqs_event(&BLOCKED_KEYS.map(|key| build_s3_notification(&bucket, &[key])));
    assert_eq!(function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, event), build_sqs_response(&[]));
    fault.discard_requests();

    let mut next_function = start_function(&bucket);
    assert_eq!(next_function.invoke(take_only_continuation(&function)).unwrap()["archives"], 2);
    let expected = build_file_map([("blocked1/x.csv", BLOCKED_KEYS[0]), ("blocked2/x.csv", BLOCKED_KEYS[1])]);
    assert_files_equal(&bucket.read_outputs("out/"), &expected);
    assert!(next_function.take_continuations().is_empty());
}

#[test]
fn continued_request_keeps_the_event_keys_and_does_not_restore_consumed_outputs() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/d/a.zip", build_zip([("consumed.csv", "1"), ("blocked.csv", "2")]));
    let fault = block_uploads(&bucket, "blocked.csv");
    let mut function = start_function(&bucket);
    let request = json!({"source": bucket.format_url("in/d/a.zip")});
    assert_eq!(function.invoke_with_timeout(MEDIUM_TIMEOUT_SECONDS, request).unwrap()["status"], "continued");
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("d/a/consumed.csv", "1")]));
    bucket.delete_object("out/d/a/consumed.csv");
    fault.discard_requests();
    assert_eq!(function.invoke(take_only_continuation(&function)).unwrap()["status"], "done");
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("d/a/blocked.csv", "2")]));
}

#[test]
fn removal_event_deletes_the_checkpoint_of_a_paused_job() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/a.zip", build_zip([("written.csv", "1"), ("blocked.csv", "2")]));
    let fault = block_uploads(&bucket, "blocked.csv");
    let mut function = start_function(&bucket);
    function.invoke_with_timeout(MEDIUM_TIMEOUT_SECONDS, build_s3_notification(&bucket, &["in/a.zip"])).unwrap();
    assert!(!bucket.list_keys("out/_s3unpack/").is_empty());
    fault.discard_requests();
    bucket.delete_object("in/a.zip");
    function.invoke(build_removal_notification(&bucket, "in/a.zip", None)).unwrap();
    assert_eq!(bucket.list_keys("out/_s3unpack/"), [""; 0]);
}

#[test]
fn message_is_not_acknowledged_if_its_continuation_is_rejected() {
    let (bucket, _fault) = upload_blocked_archives();
    let mut function = start_function(&bucket);
    function.invoke_api.clear_faults();
    function.invoke_api.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::ACCESS_DENIED);
    let event = build_sqs_event(&[build_s3_notification(&bucket, &BLOCKED_KEYS), build_s3_notification(&bucket, &[])]);
    assert_eq!(function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, event), build_sqs_response(&["m0"]));
}

#[test]
fn stalled_lambda_or_batch_api_fails_the_invocation_at_its_deadline() {
    let (bucket, _fault) = upload_blocked_archives();
    let batch_api = MockServer::start().unwrap();
    let batch_command = LambdaHarness::build_command(&bucket)
        .env("AWS_ENDPOINT_URL_BATCH", batch_api.endpoint())
        .env("S3UNPACK_BATCH_JOB_QUEUE", "queue")
        .env("S3UNPACK_BATCH_JOB_DEFINITION", "definition");
    batch_api.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::BlockRequest);
    for command in [LambdaHarness::build_command(&bucket), batch_command] {
        let mut function = LambdaHarness::start(command);
        function.invoke_api.clear_faults();
        function.invoke_api.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::BlockRequest);
        let response =
            function.invoke_with_timeout(MEDIUM_TIMEOUT_SECONDS, build_s3_notification(&bucket, &BLOCKED_KEYS));
        assert_error_response(response, "Transient", "no response before the invocation's deadline");
    }
}

#[test]
fn continuation_includes_a_failure_and_fails_the_last_invocation() {
    let (bucket, fault) = upload_blocked_archives();
    let mut function = start_function(&bucket);
    let mut event = build_s3_notification(&bucket, &[BLOCKED_KEYS[0], BLOCKED_KEYS[1], "in/a.zip"]);
    event["Records"][2]["s3"]["object"]["key"] = "in/%FF.zip".into();
    assert_eq!(function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, event).unwrap()["status"], "continued");
    fault.discard_requests();
    assert_error_response(function.invoke(take_only_continuation(&function)), "Usage", "in/%FF.zip");
    assert_eq!(bucket.read_outputs("out/").len(), 2);
}

#[test]
fn chain_fails_at_the_continuation_limit() {
    let (bucket, _fault) = upload_blocked_archives();
    let mut function = LambdaHarness::start(LambdaHarness::build_command(&bucket).env("S3UNPACK_MAX_HOPS", "1"));
    function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, build_s3_notification(&bucket, &BLOCKED_KEYS)).unwrap();
    let response = function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, take_only_continuation(&function));
    assert_error_response(response, "Limit", "after 2 invocations");
    assert!(function.take_continuations().is_empty());
}

#[test]
fn only_job_of_an_invocation_fails_without_progress() {
    let (bucket, _fault) = upload_blocked_archives();
    let mut function = start_function(&bucket);
    let event = build_s3_notification(&bucket, &BLOCKED_KEYS[..1]);
    assert_error_response(function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, event), "Limit", BLOCKED_KEYS[0]);
    assert!(function.take_continuations().is_empty());
}

#[test]
fn unfinished_batch_operations_task_is_a_temporary_failure() {
    let (bucket, _fault) = upload_blocked_archives();
    let mut function = start_function(&bucket);
    let event = build_batch_operations_event(&bucket, &BLOCKED_KEYS);
    let response = function.invoke_with_timeout(SHORT_TIMEOUT_SECONDS, event).unwrap();
    assert_eq!(get_result_codes(&response), ["TemporaryFailure"; 2]);
    assert!(function.take_continuations().is_empty());
}

/// Runs `action` of batch_queue.py on the job queue `queue_name` in moto.
fn run_batch_script(action: &str, queue_name: &str) -> ProcessOutput {
    let script_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/lambda/batch_queue.py");
    TestCommand::new(get_service_variable("S3UNPACK_TEST_PYTHON"))
        .with_endpoint(&get_service_variable("S3UNPACK_TEST_MOTO"))
        .args([script_path, action, queue_name])
        .assert_success()
}

#[test]
#[ignore = "needs moto"]
fn slow_zip_is_submitted_to_batch_as_an_array_job_without_secrets() {
    let bucket = TestBucket::create_simulated();
    let members = generate_small_files(1, 3000);
    let queue_name = format!("test-{:x}", fastrand::u64(..));
    run_batch_script("create", &queue_name);
    bucket.put_object("in/d/a.zip", build_stored_zip(&members));
    bucket.server().set_network_config(NetworkConfig { write_ms: 1500.0, ..NetworkConfig::default() });
    let command = LambdaHarness::build_command(&bucket)
        .env("AWS_ENDPOINT_URL_BATCH", get_service_variable("S3UNPACK_TEST_MOTO"))
        .env("S3UNPACK_BATCH_JOB_QUEUE", &queue_name)
        .env("S3UNPACK_BATCH_JOB_DEFINITION", &queue_name)
        .env("S3UNPACK_BATCH_MAX_SHARDS", "2")
        .env("S3UNPACK_KEY_TEMPLATE", "{folder}/from-{archive}/{path}")
        .env("S3UNPACK_PASSWORD", "SECRET")
        .env("S3UNPACK_HEADER", "X-Key: SECRET");
    let mut function = LambdaHarness::start(command);
    let response = function.invoke_with_timeout(20, build_s3_notification(&bucket, &["in/d/a.zip"])).unwrap();
    assert_eq!(response["status"], "handed_over");
    assert!(function.take_continuations().is_empty());

    let job = run_batch_script("describe", &queue_name).parse_json_lines().remove(0);
    assert!(job["arrayProperties"]["size"] == 2 && !job.to_string().contains("SECRET"), "{job}");
    bucket.server().set_network_config(NetworkConfig::default());
    for array_index in ["0", "1"] {
        let mut command = bucket.build_command().env("AWS_BATCH_JOB_ARRAY_INDEX", array_index);
        for variable in job["container"]["environment"].as_array().unwrap() {
            command = command.env(variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap());
        }
        command.args(job["container"]["command"].as_array().unwrap().iter().filter_map(Value::as_str)).assert_success();
    }
    assert_files_equal(&bucket.read_outputs("out/d/from-a/"), &members);
    let state_keys = bucket.list_keys("out/_s3unpack/");
    assert!(state_keys.len() == 1 && state_keys[0].contains("manifest"), "{state_keys:?}");
    assert!(bucket.list_open_uploads().is_empty());
}

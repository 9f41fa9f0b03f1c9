//! Tests of the Athena query that the Lambda function runs.

use serde_json::json;

use crate::athena::mock::{RESULT_CSV, create_bucket_with_athena};
use crate::support::*;

fn build_lambda_command(bucket: &TestBucket) -> TestCommand {
    LambdaHarness::build_command(bucket)
        .env("S3UNPACK_SQL", "SELECT * FROM t WHERE a = ? AND b = ?")
        .env("S3UNPACK_PARAM", "1\nx")
        .env("S3UNPACK_OUTPUT", bucket.format_url("results/{date}.csv"))
}

#[test]
fn query_event_can_supply_parameters_but_not_sql() {
    let (bucket, athena) = create_bucket_with_athena();
    let mut function = LambdaHarness::start(build_lambda_command(&bucket));
    let response = function.invoke(json!({"query": {"time": "2026-03-01T06:00:00Z"}})).unwrap();
    let output = bucket.format_url("results/2026-03-01.csv");
    assert_eq!(response["query"], json!({"rows": 2, "output": output, "bytes_scanned": 2048, "query_ids": ["q1"]}));
    assert_files_equal(&bucket.read_outputs("results/"), &build_file_map([("2026-03-01.csv", RESULT_CSV)]));

    athena.queue_failure("COLUMN_NOT_FOUND", false);
    let error = function.invoke(json!({"query": {"params": ["2", "y'"]}})).unwrap_err();
    assert!(error.to_string().contains("COLUMN_NOT_FOUND"));
    assert!(function.invoke(json!({"query": {"sql": "DROP TABLE t"}})).is_err());
    let actual_parameters: Vec<_> = athena
        .get_requests("StartQueryExecution")
        .iter()
        .map(|request| request["ExecutionParameters"].clone())
        .collect();
    assert_eq!(actual_parameters, [json!(["1", "'x'"]), json!(["2", "'y'''"])]);
}

#[test]
fn retried_event_attaches_to_the_query_that_exceeded_the_invocation_timeout() {
    let (bucket, athena) = create_bucket_with_athena();
    let mut function = LambdaHarness::start(build_lambda_command(&bucket));
    athena.queue_states(["RUNNING"; 1000]);
    assert!(function.invoke_with_timeout(2, json!({"query": {}})).unwrap_err().to_string().contains("still running"));
    athena.clear_queued_executions();
    function.invoke(json!({"query": {}})).unwrap();
    assert_eq!(athena.count_queries(), 1);
    assert_eq!(bucket.list_keys("results/").len(), 1);
}

#[test]
fn query_runs_after_an_expanded_archive_but_not_after_a_failed_or_skipped_object() {
    let (bucket, athena) = create_bucket_with_athena();
    bucket.put_object("in/a.zip", fixtures::build_zip([("t.csv", "a\n1\n")]));
    bucket.put_object("in/bad.zip", "<html>");
    bucket.put_object("in/note.txt", "hello");
    let mut function = LambdaHarness::start(build_lambda_command(&bucket).env("S3UNPACK_QUERY_AFTER_ARCHIVE", "true"));
    assert!(function.invoke(build_s3_notification(&bucket, &["in/bad.zip", "in/note.txt"])).is_err());
    assert!(function.take_continuations().is_empty());
    function.invoke(build_s3_notification(&bucket, &["in/a.zip"])).unwrap();
    let [event] = function.take_continuations().try_into().unwrap();
    function.invoke(event).unwrap();
    assert_eq!(athena.count_queries(), 1);
    assert_eq!(bucket.list_keys("results/").len(), 1);
    assert!(function.take_continuations().is_empty());
}

#[test]
fn query_that_would_trigger_itself_or_has_no_output_is_rejected_at_startup() {
    let (bucket, _athena) = create_bucket_with_athena();
    let self_triggering = build_lambda_command(&bucket)
        .env("S3UNPACK_QUERY_AFTER_ARCHIVE", "true")
        .env("S3UNPACK_COPY_PLAIN", "true")
        .env("S3UNPACK_RESULT_LOCATION", bucket.format_url("athena/"))
        .env("S3UNPACK_OUTPUT", bucket.format_url("in/r.csv"));
    let without_output = build_lambda_command(&bucket).env("S3UNPACK_OUTPUT", "");
    for (command, expected_text) in
        [(self_triggering, "trigger the query recursively"), (without_output, "S3UNPACK_OUTPUT")]
    {
        let output =
            command.env("AWS_LAMBDA_RUNTIME_API", bucket.endpoint().trim_start_matches("http://")).assert_exit_code(1);
        assert!(output.format_summary().contains(expected_text), "{}", output.format_summary());
    }
}

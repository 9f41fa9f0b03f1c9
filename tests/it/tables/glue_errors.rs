//! Tests of Glue's retryable and permanent errors, with a mock Glue API on the simulator's port.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::*;
use crate::tables::helpers::list_output_keys;

/// Fails the first `failure_count` GetTable requests with `error_code`, and returns the table `db.t` for later ones.
/// Returns the request counter.
fn mock_get_table(bucket: &TestBucket, error_code: &'static str, failure_count: usize) -> Arc<AtomicUsize> {
    let request_count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&request_count);
    let storage = json!({
        "Location": bucket.format_url("out/db/t/"),
        "SerdeInfo": {"SerializationLibrary": "org.apache.hadoop.hive.ql.io.parquet.serde.ParquetHiveSerDe"},
        "Columns": [{"Name": "n", "Type": "bigint"}],
    });
    let handler = Fault::from_handler(move |_, _| {
        if counter.fetch_add(1, Ordering::Relaxed) < failure_count {
            Response::from_text(400, json!({"__type": error_code}).to_string())
        } else {
            Response::from_text(200, json!({"Table": {"Name": "t", "StorageDescriptor": storage}}).to_string())
        }
    });
    let matcher = RequestMatcher::match_any()
        .with_predicate(|_, request| request.get_header("x-amz-target") == Some("AWSGlue.GetTable"));
    bucket.server().inject_fault(matcher.without_match_limit(), handler);
    request_count
}

fn prepare_load(bucket: &TestBucket) -> TestCommand {
    bucket.put_object("a.csv", "n\n1\n");
    bucket.build_expand_command("a.csv", "out/").args(["--table", "db.t"])
}

#[test]
#[ignore = "waits about a minute for the SDK's exponential backoff"]
fn load_succeeds_after_nine_throttled_requests() {
    let bucket = TestBucket::create_simulated();
    let request_count = mock_get_table(&bucket, "ThrottlingException", 9);
    prepare_load(&bucket).assert_success();
    // One successful request reads the columns, and another confirms them before the file is finished.
    assert_eq!(request_count.load(Ordering::Relaxed), 11);
    assert_eq!(list_output_keys(&bucket, "out/"), ["db/t/a.parquet"]);
}

#[test]
fn permanent_error_is_an_invalid_request_and_is_not_retried() {
    let bucket = TestBucket::create_simulated();
    let request_count = mock_get_table(&bucket, "InvalidInputException", usize::MAX);
    prepare_load(&bucket).assert_failure(ErrorKind::InvalidRequest);
    assert_eq!(request_count.load(Ordering::Relaxed), 1);
    assert!(list_output_keys(&bucket, "out/").is_empty());
}

//! Builds the Lambda's events and checks its responses.

use serde_json::{Value, json};

use crate::support::fixtures::build_zip;
use crate::support::{LambdaHarness, TestBucket, build_s3_notification};

pub fn start_function(bucket: &TestBucket) -> LambdaHarness {
    LambdaHarness::start(LambdaHarness::build_command(bucket))
}

/// Uploads a zip with one member, `x.csv`, whose content is `key`.
pub fn upload_zip(bucket: &TestBucket, key: &str) {
    bucket.put_object(key, build_zip([("x.csv", key)]));
}

/// The messages have the IDs `m0`, `m1` and so on.
pub fn build_sqs_event(bodies: &[Value]) -> Value {
    let build_record = |(index, body): (usize, &Value)| {
        let message_id = format!("m{index}");
        json!({"eventSource": "aws:sqs", "messageId": message_id, "body": body.to_string()})
    };
    json!({"Records": bodies.iter().enumerate().map(build_record).collect::<Vec<_>>()})
}

pub fn build_sqs_response(failed_ids: &[&str]) -> Result<Value, Value> {
    Ok(json!({"batchItemFailures": failed_ids.iter().map(|id| json!({"itemIdentifier": id})).collect::<Vec<_>>()}))
}

pub fn build_removal_notification(bucket: &TestBucket, key: &str, version_id: Option<&str>) -> Value {
    let mut event = build_s3_notification(bucket, &[key]);
    event["Records"][0]["eventName"] = json!("ObjectRemoved:Delete");
    event["Records"][0]["s3"]["object"]["versionId"] = json!(version_id);
    event
}

pub fn build_batch_operations_event(bucket: &TestBucket, keys: &[&str]) -> Value {
    let tasks: Vec<_> = keys.iter().map(|key| json!({"taskId": key, "s3Bucket": bucket.name, "s3Key": key})).collect();
    json!({"invocationSchemaVersion": "2.0", "invocationId": "i", "tasks": tasks})
}

pub fn get_result_codes(response: &Value) -> Vec<&str> {
    response["results"].as_array().unwrap().iter().map(|result| result["resultCode"].as_str().unwrap()).collect()
}

#[track_caller]
pub fn assert_error_response(response: Result<Value, Value>, expected_type: &str, expected_text: &str) {
    let error = response.unwrap_err();
    assert_eq!(error["errorType"], expected_type, "{error}");
    assert!(error["errorMessage"].as_str().unwrap().contains(expected_text), "{error}");
}

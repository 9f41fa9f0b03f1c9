//! The Lambda's response to each type of event.

mod deadline;
mod helpers;

use serde_json::{Value, json};

use self::helpers::*;
use crate::support::fixtures::compress_gzip;
use crate::support::*;

#[test]
fn notification_is_expanded_with_any_envelope() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    let upload_and_notify = |name: &str| {
        let key = format!("in/d=1/{name} +%3A.zip");
        upload_zip(&bucket, &key);
        build_s3_notification(&bucket, &[&key])
    };
    let wrap_in_sns = |event: Value| json!({"Type": "Notification", "Message": event.to_string()});
    assert_eq!(function.invoke(upload_and_notify("s3")).unwrap()["status"], "done");
    let sns_event = json!({"Records": [{"Sns": wrap_in_sns(upload_and_notify("sns"))}]});
    assert_eq!(function.invoke(sns_event).unwrap()["archives"], 1);
    let sqs_event = build_sqs_event(&[upload_and_notify("sqs"), wrap_in_sns(upload_and_notify("both"))]);
    assert_eq!(function.invoke(sqs_event), build_sqs_response(&[]));

    let build_output = |name| (format!("d=1/{name} +%3A/x.csv"), format!("in/d=1/{name} +%3A.zip"));
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map(["s3", "sns", "sqs", "both"].map(build_output)));
    assert!(function.take_continuations().is_empty());
}

fn build_eventbridge_event(bucket: &TestBucket, key: &str) -> Value {
    let detail = json!({"bucket": {"name": bucket.name}, "object": {"key": key}});
    json!({"source": "aws.s3", "detail-type": "Object Created", "detail": detail})
}

#[test]
fn eventbridge_key_is_found_raw_or_encoded() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    for (key, event_key) in [("in/a+b.zip", "in/a+b.zip"), ("in/c d.zip", "in/c+d.zip")] {
        upload_zip(&bucket, key);
        function.invoke(build_eventbridge_event(&bucket, event_key)).unwrap();
    }
    let expected = build_file_map([("a+b/x.csv", "in/a+b.zip"), ("c d/x.csv", "in/c d.zip")]);
    assert_files_equal(&bucket.read_outputs("out/"), &expected);
}

#[test]
fn head_404_is_not_treated_as_a_deletion() {
    let bucket = TestBucket::create_simulated();
    let mut function = start_function(&bucket);
    let matcher = RequestMatcher::from_operation(Operation::HeadObject).with_key("in/").with_match_limit(2);
    bucket.server().inject_fault(matcher, Fault::from_handler(|_, _| Response::from_text(404, "")));
    upload_zip(&bucket, "in/a%20b.zip");
    assert_eq!(function.invoke(build_eventbridge_event(&bucket, "in/a%20b.zip")).unwrap()["archives"], 1);
}

#[test]
fn replaced_deleted_and_unselected_objects_are_skipped_and_logged() {
    let bucket = TestBucket::create();
    let command = LambdaHarness::build_command(&bucket).env("S3UNPACK_DEST", bucket.format_url("in/out/"));
    let mut function = LambdaHarness::start(command.env("S3UNPACK_SOURCE_PREFIX", "in"));
    let expected_reasons = [
        ("in/stale.zip", "replaced"),
        ("in/out/inner.zip", "output"),
        ("internal/a.zip", "not_selected"),
        ("in/gone", "deleted"),
        ("in/gone/", "not_an_archive"),
        ("in/notes.txt", "not_an_archive"),
        ("in/empty.zip", "empty"),
        ("in/a.zip.part", "temporary"),
    ];
    for key in ["in/stale.zip", "in/out/inner.zip", "internal/a.zip", "in/gone/a.zip", "in/a.zip.part"] {
        upload_zip(&bucket, key);
    }
    bucket.put_object("in/notes.txt", "no archive");
    bucket.put_object("in/empty.zip", "");
    let mut event = build_s3_notification(&bucket, &expected_reasons.map(|(key, _)| key));
    event["Records"][0]["s3"]["object"]["eTag"] = json!("older");
    let keys_before = bucket.list_keys("");
    let response = function.invoke(event).unwrap();
    assert_eq!(response["archives"], 0);
    assert_eq!(response["skipped_objects"], expected_reasons.len());
    assert_eq!(bucket.list_keys(""), keys_before);

    let lines = function.stop().parse_json_lines();
    assert_eq!(lines.iter().find(|line| line["_aws"].is_object()).unwrap()["SkippedObjects"], expected_reasons.len());
    for (key, reason) in expected_reasons {
        let line = lines.iter().find(|line| line["source"] == bucket.format_url(key) && line["status"] == "skipped");
        assert_eq!(line.expect(key)["skip_reason"], reason, "{key}");
    }
}

#[test]
fn removal_expands_the_current_object_only_if_it_has_a_version_id() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    upload_zip(&bucket, "in/a.zip");
    for (key, version_id) in [("in/a.zip", None), ("in/deleted.zip", None), ("in/deleted.zip", Some("v2"))] {
        let response = function.invoke(build_removal_notification(&bucket, key, version_id)).unwrap();
        assert_eq!(response["skipped_objects"], 1, "{key} {version_id:?}");
    }
    assert_eq!(bucket.list_keys("out/"), [""; 0]);
    function.invoke(build_removal_notification(&bucket, "in/a.zip", Some("v2"))).unwrap();
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("a/x.csv", "in/a.zip")]));
}

#[test]
fn directory_marker_does_not_expand_its_prefix() {
    let bucket = TestBucket::create_simulated();
    let mut function = start_function(&bucket);
    upload_zip(&bucket, "in/d/a.zip");
    bucket.put_object("in/d/", "");
    function.invoke(build_s3_notification(&bucket, &["in/d/"])).unwrap();
    function.invoke(build_removal_notification(&bucket, "in/d/", Some("v1"))).unwrap();
    let response = function.invoke(build_batch_operations_event(&bucket, &["in/d/"])).unwrap();
    assert_eq!(get_result_codes(&response), ["Succeeded"]);
    assert_eq!(bucket.list_keys("out/"), [""; 0]);
}

#[test]
fn record_from_another_service_fails_the_invocation() {
    let bucket = TestBucket::create();
    let record = json!({"eventSource": "aws:kinesis", "eventName": "aws:kinesis:record", "kinesis": {"data": ""}});
    assert_error_response(start_function(&bucket).invoke(json!({"Records": [record]})), "Usage", "aws:kinesis");
}

#[test]
fn failed_record_does_not_affect_other_records() {
    let bucket = TestBucket::create();
    let mut function = LambdaHarness::start(LambdaHarness::build_command(&bucket).env("S3UNPACK_SOURCE_PREFIX", "in"));
    bucket.put_object("in/bad.zip", "<html>");
    for key in ["in/a.zip", "in/b.zip", "in/c.zip", "internal/d.zip"] {
        upload_zip(&bucket, key);
    }
    let notification = build_s3_notification(&bucket, &["in/bad.zip", "in/a.zip"]);
    assert_error_response(function.invoke(notification), "Corrupt", "in/bad.zip");

    let messages =
        [build_s3_notification(&bucket, &["in/bad.zip"]), build_s3_notification(&bucket, &["in/b.zip"]), json!("junk")];
    assert_eq!(function.invoke(build_sqs_event(&messages)), build_sqs_response(&["m0", "m2"]));

    let tasks = build_batch_operations_event(&bucket, &["in/c.zip", "in/bad.zip", "in/missing.zip", "internal/d.zip"]);
    let response = function.invoke(tasks).unwrap();
    assert_eq!(get_result_codes(&response), ["Succeeded", "PermanentFailure", "PermanentFailure", "PermanentFailure"]);
    assert_eq!([&response["invocationSchemaVersion"], &response["invocationId"]], ["2.0", "i"]);
    assert_eq!(bucket.read_outputs("out/").into_keys().collect::<Vec<_>>(), ["a/x.csv", "b/x.csv", "c/x.csv"]);
}

#[test]
fn direct_invocation_with_dest_writes_the_keys_of_expand() {
    let bucket = TestBucket::create();
    upload_zip(&bucket, "any/a%20b.zip");
    let request = json!({"source": bucket.format_url("any/a%20b.zip"), "dest": bucket.format_url("custom")});
    let response = start_function(&bucket).invoke(request).unwrap();
    assert_files_equal(&bucket.read_outputs("custom/"), &build_file_map([("x.csv", "any/a%20b.zip")]));
    assert_eq!(response["manifests"], json!([bucket.format_url(&bucket.list_keys("custom/_s3unpack/")[0])]));
}

#[test]
fn request_without_dest_writes_and_restores_the_keys_of_the_event() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    upload_zip(&bucket, "in/d=1/a.zip");
    for source in ["in/d=1/a.zip", "in/d=1/", "in/d=1", "in/"] {
        let request = json!({"source": bucket.format_url(source)});
        for event in [build_sqs_event(std::slice::from_ref(&request)), request] {
            function.invoke(event).unwrap();
            assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("d=1/a/x.csv", "in/d=1/a.zip")]));
            bucket.delete_object("out/d=1/a/x.csv");
        }
    }
}

#[test]
fn local_path_in_a_request_is_rejected() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    let directory = tempfile::tempdir().unwrap();
    let local_dest = json!({"source": bucket.format_url("any/"), "dest": directory.path()});
    assert_error_response(function.invoke(local_dest), "Usage", "not in S3");
    assert_error_response(function.invoke(json!({"source": directory.path()})), "Usage", "not in S3");
}

#[test]
fn url_source_requires_a_direct_invocation_and_the_header_origin() {
    let bucket = TestBucket::create();
    let api_server = MockServer::start().unwrap();
    let other_server = MockServer::start().unwrap();
    let has_api_key = |_, request: &s3sim::Request| request.get_header("x-api-key") == Some("SECRET");
    api_server.inject_fault(
        RequestMatcher::match_any().with_predicate(has_api_key).without_match_limit(),
        Fault::from_handler(|_, _| Response::from_text(200, "[1]")),
    );
    let command = LambdaHarness::build_command(&bucket)
        .env("S3UNPACK_COPY_PLAIN", "true")
        .env("S3UNPACK_KEY_TEMPLATE", "polled/{date}/{time}-{path}")
        .env("S3UNPACK_HEADER", "X-Api-Key: SECRET")
        .env("S3UNPACK_HEADER_ORIGIN", format!("{}/v1/trains.json", api_server.endpoint()));
    let mut function = LambdaHarness::start(command);
    let build_request = |server: &MockServer| {
        let url = format!("{}/v1/trains.json?t=SECRET", server.endpoint());
        json!({"source": url, "time": "2026-01-02T03:04:05Z"})
    };
    assert_eq!(function.invoke(build_sqs_event(&[build_request(&api_server)])), build_sqs_response(&["m0"]));
    assert_error_response(function.invoke(build_request(&other_server)), "Usage", "S3UNPACK_HEADER_ORIGIN");
    assert!(api_server.get_request_log().is_empty() && other_server.get_request_log().is_empty());

    function.invoke(build_request(&api_server)).unwrap();
    let expected = build_file_map([("polled/2026-01-02/030405000-trains.json", "[1]")]);
    assert_files_equal(&bucket.read_outputs("out/"), &expected);
    assert!(!function.stop().get_stdout_text().contains("SECRET"));
}

#[test]
fn invalid_setting_is_named_in_the_error() {
    let bucket = TestBucket::create();
    let settings = [
        ("S3UNPACK_NESTED", "deep", "--nested"),
        ("S3UNPACK_MEMORY", "1GiB", "the maximum for a 128 MB function is 64 MiB"),
        ("S3UNPACK_DEST", "bucket/out/", "not in S3"),
        ("S3UNPACK_DEST", &bucket.format_url(""), "DEST"),
        ("S3UNPACK_DEST", "htps://user:pw@host/out/?sig=1", "'htps://<redacted>@host/out/?<redacted>'"),
        ("S3UNPACK_SOURCE_PREFIX", "s3://bucket/in/", "expected a key prefix"),
        ("S3UNPACK_BATCH_JOB_QUEUE", "long-work", "--batch-job-definition"),
        ("S3UNPACK_DRY_RUN", "true", "S3UNPACK_DRY_RUN is not supported"),
    ];
    for (name, value, expected_text) in settings {
        let mut function = LambdaHarness::start(LambdaHarness::build_command(&bucket).env(name, value));
        assert_error_response(function.invoke(build_s3_notification(&bucket, &["in/a.zip"])), "Usage", expected_text);
    }
}

#[test]
fn log_is_escaped_json_with_embedded_metrics() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    let corrupt_key = "in/bad\"\u{202e}name.zip";
    bucket.put_object("in/a.csv.gz", compress_gzip("12345"));
    bucket.put_object(corrupt_key, "<html>");
    function.invoke(build_s3_notification(&bucket, &["in/a.csv.gz", corrupt_key])).unwrap_err();
    let output = function.stop();
    assert!(output.stdout.is_ascii());

    let lines = output.parse_json_lines();
    let metrics = lines.iter().find(|line| line["_aws"].is_object()).unwrap();
    let names = ["Archives", "SkippedObjects", "Members", "Bytes", "Failures"];
    assert_eq!(names.map(|name| &metrics[name]), [1, 0, 1, 5, 1]);
    let definitions = metrics["_aws"]["CloudWatchMetrics"][0]["Metrics"].as_array().unwrap();
    assert_eq!(definitions.len(), 6);
    assert!(definitions.iter().all(|definition| metrics[definition["Name"].as_str().unwrap()].is_u64()));
    let archive = lines.iter().find(|line| line["status"] == "expanded").unwrap();
    assert_eq!(archive["span"]["request_id"], "request-1");
}

#[test]
fn response_and_log_are_truncated_for_long_keys_and_many_failures() {
    let bucket = TestBucket::create();
    let mut function = start_function(&bucket);
    let long_key = format!("in/{}", "x".repeat(100_000));
    let error = function.invoke(build_s3_notification(&bucket, &[long_key.as_str(); 30])).unwrap_err();
    let message = error["errorMessage"].as_str().unwrap();
    assert!(message.len() < 64 << 10 && message.contains("and 20 more"), "{} bytes", message.len());
    assert!(function.stop().stdout.len() < 128 << 10);
}

//! Tests of `query --engine athena` against a mock server and against moto.

use rustix::process::Signal;
use serde_json::json;

use crate::athena::mock::{RESULT_CSV, RESULT_KEY, create_bucket_with_athena};
use crate::support::*;

fn build_query_command(bucket: &TestBucket, sql: &str) -> TestCommand {
    bucket.build_command().args(["query", "--engine", "athena", sql])
}

#[test]
fn requeued_query_is_polled_until_it_succeeds_and_only_its_csv_is_copied() {
    let (bucket, athena) = create_bucket_with_athena();
    athena.queue_states(["QUEUED", "RUNNING", "QUEUED", "RUNNING"]);
    build_query_command(&bucket, "SELECT * FROM t WHERE a = ? AND b = ?;")
        .args(["--param", "-7", "--param", "x' OR 1=1 --", "--database", "db", "--workgroup", "wg"])
        .args([
            "--result-location",
            "s3://bucket/requested",
            "--result-kms-key",
            "k",
            "-o",
            &bucket.format_url("out/results.csv"),
        ])
        .assert_success()
        .assert_stderr_contains(
            "2 rows written to s3://bucket/out/results.csv, 2.0 KiB scanned (2048 bytes) by query q1",
        );
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("results.csv", RESULT_CSV)]));
    let mut start_request = athena.get_requests("StartQueryExecution").remove(0);
    assert!(start_request.as_object_mut().unwrap().remove("ClientRequestToken").unwrap().as_str().unwrap().len() >= 32);
    let expected = json!({
        "QueryString": "SELECT * FROM t WHERE a = ? AND b = ?",
        "ExecutionParameters": ["-7", "'x'' OR 1=1 --'"],
        "QueryExecutionContext": {"Database": "db"},
        "WorkGroup": "wg",
        "ResultConfiguration": {
            "OutputLocation": "s3://bucket/requested/",
            "EncryptionConfiguration": {"EncryptionOption": "SSE_KMS", "KmsKey": "k"},
        },
    });
    assert_eq!(start_request, expected);
    assert_eq!(athena.get_requests("GetQueryExecution").len(), 5);
}

#[test]
fn failed_statement_reports_the_reason_stops_the_script_and_keeps_the_output() {
    let (bucket, athena) = create_bucket_with_athena();
    bucket.put_object("out/results.csv", "old");
    athena.queue_states(["SUCCEEDED"]);
    athena.queue_failure("TABLE_NOT_FOUND: line 1:12: \u{1b}[2J", false);
    let output = build_query_command(&bucket, "SELECT 1; DROP TABLE a; DROP TABLE b")
        .args(["-o", &bucket.format_url("out/results.csv")])
        .assert_exit_code(1);
    output.assert_stderr_contains(r"statement 2: query q2 failed: TABLE_NOT_FOUND: line 1:12: \u{1b}[2J");
    assert_eq!(athena.count_queries(), 2);
    assert_eq!(bucket.get_object("out/results.csv").unwrap(), b"old");
}

#[test]
fn missing_result_location_is_reported_with_its_option() {
    let (bucket, athena) = create_bucket_with_athena();
    let error_body = json!({"__type": "InvalidRequestException", "Message": "No output location provided."});
    athena.queue_response("StartQueryExecution", 400, error_body);
    build_query_command(&bucket, "SELECT 1")
        .assert_exit_code(1)
        .assert_stderr_contains("No output location provided.")
        .assert_stderr_contains("--result-location");
}

#[test]
fn retryable_failure_is_retried_only_for_a_read_only_statement() {
    let (bucket, athena) = create_bucket_with_athena();
    bucket.put_object("athena/q2.csv", RESULT_CSV);
    athena.queue_failure("internal error", true);
    assert_eq!(
        build_query_command(&bucket, "SELECT 1")
            .args(["--token", "t"])
            .assert_success()
            .assert_stderr_contains("4096 bytes")
            .get_stdout_text(),
        RESULT_CSV
    );
    athena.queue_failure("internal error", true);
    build_query_command(&bucket, "INSERT INTO t SELECT 1").assert_exit_code(1).assert_stderr_contains("internal error");
    assert_eq!(athena.count_queries(), 3);
}

#[test]
fn same_token_starts_one_query_despite_throttling_and_reruns() {
    let (bucket, athena) = create_bucket_with_athena();
    athena.queue_response("StartQueryExecution", 400, json!({"__type": "TooManyRequestsException"}));
    athena.queue_response("GetQueryExecution", 500, json!({"__type": "InternalServerException"}));
    for _ in 0..2 {
        assert_eq!(
            build_query_command(&bucket, "SELECT 1").args(["--token", "monday"]).assert_success().get_stdout_text(),
            RESULT_CSV
        );
    }
    assert_eq!(athena.get_requests("StartQueryExecution").len(), 3);
    assert_eq!(athena.count_queries(), 1);
    build_query_command(&bucket, "DROP TABLE a; DROP TABLE a").args(["--token", "monday"]).assert_success();
    assert_eq!(athena.count_queries(), 3);
}

#[test]
fn result_without_a_readable_file_is_fetched_in_pages() {
    let build_page = |rows: &[[Option<&str>; 2]], token: Option<&str>| {
        let rows: Vec<_> =
            rows.iter().map(|row| json!({"Data": row.map(|value| json!({"VarCharValue": value}))})).collect();
        let columns = ["a", "b"].map(|name| json!({"Name": name, "Type": "varchar"}));
        json!({"NextToken": token, "ResultSet": {"Rows": rows, "ResultSetMetadata": {"ColumnInfo": columns}}})
    };
    let encrypted_configuration = json!({
        "OutputLocation": format!("s3://bucket/{RESULT_KEY}"),
        "EncryptionConfiguration": {"EncryptionOption": "CSE_KMS"},
    });
    for configuration in [json!({}), encrypted_configuration] {
        let (bucket, athena) = create_bucket_with_athena();
        let header_row = [Some("a"), Some("b")];
        athena.queue_execution(json!({"ResultConfiguration": configuration}));
        athena.queue_response("GetQueryResults", 200, build_page(&[header_row, [Some("1,5"), None]], Some("next")));
        athena.queue_response("GetQueryResults", 200, build_page(&[header_row, [Some(""), Some("\"")]], None));
        assert_eq!(
            build_query_command(&bucket, "SELECT a, b").assert_success().get_stdout_text(),
            "a,b\n\"1,5\",\na,b\n\"\",\"\"\"\"\n"
        );
        assert_eq!(athena.get_requests("GetQueryResults")[1]["NextToken"], "next");

        athena.queue_execution(json!({"ResultConfiguration": {}}));
        athena.queue_response("GetQueryResults", 200, build_page(&[header_row, header_row], Some("next")));
        athena.queue_response(
            "GetQueryResults",
            400,
            json!({"__type": "InvalidRequestException", "Message": "expired"}),
        );
        assert_eq!(
            build_query_command(&bucket, "SELECT a, b")
                .assert_exit_code(1)
                .assert_stderr_contains("expired")
                .get_stdout_text(),
            ""
        );
    }
}

#[test]
fn large_result_is_written_atomically() {
    let (bucket, _athena) = create_bucket_with_athena();
    let large_csv = fixtures::generate_csv(1, 20 * MIB);
    bucket.put_object(RESULT_KEY, &large_csv);
    let build_command =
        || build_query_command(&bucket, "SELECT 1").args(["--token", "t", "-o", &bucket.format_url("out/r.csv")]);
    let last_range = RequestMatcher::from_operation(Operation::GetObject)
        .with_predicate(|_, request| request.parse_range_start() >= Some(16 << 20));
    let fault_handle = bucket.server().inject_fault(last_range.without_match_limit(), Fault::ACCESS_DENIED);
    build_command().assert_exit_code(1);
    assert!(bucket.list_keys("out/").is_empty());
    assert!(bucket.list_open_uploads().is_empty());
    fault_handle.release_requests();
    bucket.server().inject_fault(RequestMatcher::from_operation(Operation::GetObject), Fault::TruncateBody(1000));
    build_command().assert_success();
    assert!(bucket.get_object("out/r.csv").unwrap() == large_csv);
}

#[test]
fn sigint_cancels_the_query() {
    let (bucket, athena) = create_bucket_with_athena();
    athena.queue_states(["RUNNING"; 1000]);
    let mut process = build_query_command(&bucket, "SELECT 1").args(["-o", &bucket.format_url("out/r.csv")]).spawn();
    process.wait_until(|| !athena.get_requests("GetQueryExecution").is_empty());
    process.send_signal(Signal::INT);
    process.wait().assert_exit_code(1).assert_stderr_contains("query q1 was cancelled");
    assert_eq!(athena.get_requests("StopQueryExecution"), [json!({"QueryExecutionId": "q1"})]);
    assert!(bucket.list_keys("out/").is_empty());
}

#[test]
fn invalid_options_start_no_query() {
    let (bucket, athena) = create_bucket_with_athena();
    for (sql, args, expected_text) in [
        ("SELECT 1", &["--result-location", "s3://bucket/out/", "-o", "s3://bucket/out/r.csv"][..], ".metadata"),
        ("SELECT 1", &["--result-encryption", "sse-kms"], "--result-kms-key"),
        ("SELECT 1", &["-o", "s3://bucket/out/"], "expected a file path"),
        ("SELECT 1", &["--from", "t=a.csv"], "catalog"),
        ("SELECT ?", &[], "--param"),
        ("DROP TABLE t", &["-o", "s3://bucket/r.csv"], "no statement returns rows"),
    ] {
        build_query_command(&bucket, sql).args(args).assert_exit_code(2).assert_stderr_contains(expected_text);
    }
    assert_eq!(athena.count_queries(), 0);
}

#[test]
#[ignore = "needs moto"]
fn moto_accepts_the_requests_and_its_rows_are_written() {
    let moto_url = get_service_variable("S3UNPACK_TEST_MOTO");
    let bucket = TestBucket::create_at_endpoint(moto_url.clone());
    let rows = [["city", "n"], ["Zürich, CH", "3"]]
        .map(|row| json!({"Data": row.map(|value| json!({"VarCharValue": value}))}));
    let columns = ["city", "n"].map(|name| json!({"Name": name, "Type": "varchar"}));
    let results = json!({"results": [{"rows": rows, "column_info": columns}]});
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = client.post(format!("{moto_url}/moto-api/static/athena/query-results")).body(results.to_string());
    let response = tokio::runtime::Runtime::new().unwrap().block_on(async { request.send().await });
    assert!(response.unwrap().status().is_success());

    build_query_command(&bucket, "SELECT city, n FROM t WHERE n > ?")
        .args(["--param", "2", "--database", "db", "--workgroup", "primary", "--token", "once"])
        .args(["--result-location", &bucket.format_url("athena/"), "-o", &bucket.format_url("out/results.csv")])
        .assert_success()
        .assert_stderr_contains("1 row written");
    assert_eq!(bucket.list_keys("out/"), ["out/results.csv"]);
    let csv = bucket.get_object("out/results.csv").unwrap();
    let records: Vec<_> = csv::Reader::from_reader(&csv[..]).into_records().map(Result::unwrap).collect();
    assert_eq!(records, [vec!["Zürich, CH", "3"]]);
    build_query_command(&bucket, "SELECT 1")
        .args(["--workgroup", "absent"])
        .assert_exit_code(1)
        .assert_stderr_contains("WorkGroup does not exist");
}

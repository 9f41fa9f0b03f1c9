//! Tests of `--to parquet` without Glue.

use crate::convert::assert_first_memory_hint_is_sufficient;
use crate::support::fixtures::{ZipBuilder, build_stored_zip, build_tar, build_zip, compress_gzip};
use crate::support::*;
use crate::tables::helpers::{generate_widening_csv, list_output_keys, read_parquet_lines};

const WIDENED_HEADER: &str = "id:string|price:decimal(18,2)|note:string";

fn build_parquet_command(bucket: &TestBucket, source: &str, dest: &str) -> TestCommand {
    bucket.build_expand_command(source, dest).args(["--to", "parquet"])
}

#[test]
fn csv_and_json_sources_are_converted_and_other_members_are_reported() {
    let bucket = TestBucket::create();
    bucket.put_object(
        "in/a.zip",
        build_zip([("x/t.TSV", "n\ts\n1\ta,b\n"), ("README.txt", "Hello"), ("none.json", "[]")]),
    );
    bucket.put_object("in/b.jsonl.gz", compress_gzip("{\"n\":{\"m\":2}}\n"));
    bucket.put_object("in/c.csv", "n\n3\n");
    bucket.put_object("in/header.csv", "n,m\n");
    bucket.put_object("in/d.pdf", "%PDF");
    let output = build_parquet_command(&bucket, "in/", "out/").assert_success();
    output.assert_stderr_contains("README.txt").assert_stderr_contains("none.json");
    assert_eq!(list_output_keys(&bucket, "out/"), ["a/x/t.parquet", "b.parquet", "c.parquet", "header.parquet"]);
    assert_eq!(read_parquet_lines(&bucket, "out/a/x/t.parquet"), ["n:bigint|s:string", "1|a,b"]);
    assert_eq!(read_parquet_lines(&bucket, "out/b.parquet"), ["n:struct<m:bigint>", "{m: 2}"]);
    assert_eq!(read_parquet_lines(&bucket, "out/c.parquet"), ["n:bigint", "3"]);
    assert_eq!(read_parquet_lines(&bucket, "out/header.parquet"), ["n:string|m:string"]);
}

#[test]
fn value_after_the_sample_widens_the_schema_in_every_type_of_source() {
    let bucket = TestBucket::create();
    let csv = generate_widening_csv();
    bucket.put_object("in/a.zip", build_zip([("t.csv", &csv)]));
    bucket.put_object("in/b.tar.gz", compress_gzip(build_tar([("t.csv", &csv)])));
    bucket.put_object("in/c.csv", &csv);
    build_parquet_command(&bucket, "in/", "out/").assert_success();
    for key in ["out/a/t.parquet", "out/b/t.parquet", "out/c.parquet"] {
        let lines = read_parquet_lines(&bucket, key);
        assert_eq!(lines.len(), 12_002);
        assert_eq!(lines[0], WIDENED_HEADER);
        assert_eq!(lines[12_001], "A7|0.25|last");
    }
}

#[test]
fn split_files_have_the_final_schema_and_all_rows() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", generate_widening_csv());
    build_parquet_command(&bucket, "t.csv", "out/").args(["--split-size", "1MB"]).assert_success();
    build_parquet_command(&bucket, "t.csv", "unsplit/").assert_success();
    assert_eq!(list_output_keys(&bucket, "out/"), ["t-00001.parquet", "t-00002.parquet", "t-00003.parquet"]);
    let split_files: Vec<_> = bucket.list_keys("out/t-").iter().map(|key| read_parquet_lines(&bucket, key)).collect();
    let unsplit_file = read_parquet_lines(&bucket, "unsplit/t.parquet");
    assert!(split_files.iter().all(|lines| lines[0] == unsplit_file[0]));
    assert!(split_files.iter().flat_map(|lines| &lines[1..]).eq(&unsplit_file[1..]));
}

#[test]
fn invalid_row_or_checksum_fails_only_its_member() {
    let archive = ZipBuilder::default()
        .add_deflated("short_row.csv", format!("{}1\n", generate_widening_csv()))
        .add_raw("wrong_crc.csv", 0, b"n\n1\n", 0, 4)
        .add_deflated("valid.csv", "n\n1\n");
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", archive.finish());
    let output = build_parquet_command(&bucket, "a.zip", "out/").assert_exit_code(1);
    output.assert_stderr_contains("line 12003").assert_stderr_contains("wrong_crc.csv");
    assert_eq!(list_output_keys(&bucket, "out/"), ["valid.parquet"]);
}

#[test]
fn rerun_writes_no_file_unless_an_option_changes() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/a.zip", build_zip([("t.csv", "n\n1\n")]));
    bucket.put_object("in/b.csv", "n\n2\n");
    build_parquet_command(&bucket, "in/", "out/").assert_success();
    bucket.server().take_request_log();
    build_parquet_command(&bucket, "in/", "out/").assert_success();
    let requests = bucket.server().take_request_log();
    assert!(
        !requests.iter().any(|request| request.operation == Operation::PutObject && request.key.ends_with(".parquet"))
    );

    build_parquet_command(&bucket, "in/", "out/").args(["--schema", "n:string"]).assert_success();
    assert_eq!(read_parquet_lines(&bucket, "out/a/t.parquet"), ["n:string", "1"]);
    assert_eq!(read_parquet_lines(&bucket, "out/b.parquet"), ["n:string", "2"]);
}

#[test]
fn url_without_a_suffix_is_converted_as_json() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("api/positions", r#"[{"train": "007", "at": {"lat": 38.89768}}]"#);
    let url = format!("{}/bucket/api/positions", bucket.endpoint());
    let build_command = || bucket.build_command().args(["expand", &url, &bucket.format_url("out/")]);
    build_command().args(["--to", "parquet", "--flatten", "--key-template", "flat/{name}"]).assert_success();
    assert_eq!(
        read_parquet_lines(&bucket, "out/flat/positions.parquet"),
        ["train:string|at_lat:double", "007|38.89768"]
    );
    build_command().args(["--to", "jsonl", "--copy-plain", "--key-template", "response.json"]).assert_success();
    assert_eq!(bucket.get_object("out/response.jsonl").unwrap(), b"{\"train\":\"007\",\"at\":{\"lat\":38.89768}}\n");
}

#[test]
fn members_of_a_nested_archive_are_widened_independently() {
    let bucket = TestBucket::create();
    let inner_archive = build_zip([
        ("a.csv", generate_widening_csv()),
        ("b.csv", "n\n1\n".into()),
        ("c.csv", generate_widening_csv().replace("A7", "7")),
    ]);
    bucket.put_object("outer.zip", build_stored_zip([("inner.zip", inner_archive)]));
    build_parquet_command(&bucket, "outer.zip", "out/").args(["--nested", "1"]).assert_success();
    assert_eq!(read_parquet_lines(&bucket, "out/inner/a.parquet")[0], WIDENED_HEADER);
    assert_eq!(read_parquet_lines(&bucket, "out/inner/b.parquet"), ["n:bigint", "1"]);
    assert_eq!(read_parquet_lines(&bucket, "out/inner/c.parquet")[0], "id:bigint|price:decimal(18,2)|note:string");
}

#[test]
fn invalid_options_are_usage_errors() {
    let bucket = TestBucket::create();
    let cases: [(&[&str], &str); 4] = [
        (&["--flatten"], "--to parquet"),
        (&["--table", "orders"], "DATABASE.TABLE"),
        (&["--to", "parquet", "--schema", "a:money"], "NAME:TYPE"),
        (&["--to", "parquet", "--date-format", "%Q"], "strftime"),
    ];
    for (args, expected_text) in cases {
        bucket
            .build_expand_command("a.zip", "out/")
            .args(args)
            .assert_exit_code(2)
            .assert_stderr_contains(expected_text);
    }
}

#[test]
fn two_members_with_the_same_stem_are_an_error() {
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", build_zip([("t.csv", "n\n1\n"), ("t.json", "{\"n\":2}")]));
    build_parquet_command(&bucket, "a.zip", "out/").assert_exit_code(1).assert_stderr_contains("t.parquet");
}

#[test]
fn first_memory_hint_for_a_long_record_is_sufficient() {
    let long_value = "x".repeat(12 * MIB);
    let short_rows = format!("1,{}\n", "y".repeat(1000)).repeat(2000);
    let bucket = TestBucket::create();
    for (key, text, expected_row_count) in [
        // This record is in the sample, and the input ends with it.
        ("only.json", format!(r#"[{{"a":"{long_value}"}}]"#), 1),
        // This record fits in the budget, but not together with the memory for parsing it.
        ("medium.json", format!(r#"[{{"a":"{}"}}]"#, &long_value[..7 * MIB]), 1),
        // This record is reached after the worker threads and row groups have reserved their memory.
        ("middle.csv", format!("id,note\n{short_rows}2,{long_value}\n{short_rows}"), 4001),
    ] {
        bucket.put_object(key, text);
        assert_first_memory_hint_is_sufficient(|| build_parquet_command(&bucket, key, "out/"));
        let output_key = format!("out/{}.parquet", key.split_once('.').unwrap().0);
        assert_eq!(read_parquet_lines(&bucket, &output_key).len() - 1, expected_row_count, "{key}");
    }
}

#[test]
#[ignore = "needs Python with pyarrow, duckdb and vega_datasets, and MinIO"]
fn public_datasets_have_the_same_values_in_pyarrow_and_duckdb() {
    let bucket = TestBucket::create_at_endpoint(get_service_variable("S3UNPACK_TEST_ENDPOINT"));
    let script_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/tables/compare_public_data.py");
    let run_script = |step| {
        let python = TestCommand::new(get_service_variable("S3UNPACK_TEST_PYTHON")).with_endpoint(&bucket.endpoint());
        python.args([script_path, step, &bucket.format_url("")]).assert_success()
    };
    run_script("upload");
    build_parquet_command(&bucket, "vega.zip", "out/").assert_success();
    assert_eq!(run_script("compare").get_stdout_text().lines().count(), 17);
}

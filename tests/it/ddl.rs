//! Tests of `ddl`.

use crate::support::fixtures::{build_zip, compress_gzip};
use crate::support::*;

const TRAINS_JSON: &str =
    r#"[{"id":"T1","at":"2026-03-01T08:00:00Z","location":{"lat":51.50722,"o'x\"":2},"stops":[1]}]"#;

fn build_ddl_command(bucket: &TestBucket, prefix: &str, dialect: &str) -> TestCommand {
    bucket.build_command().args(["ddl", &bucket.format_url(prefix), "--dialect", dialect])
}

#[track_caller]
fn assert_contains_all(sql: &str, substrings: &[&str]) {
    for substring in substrings {
        assert!(sql.contains(substring), "{substring:?} is not in:\n{sql}");
    }
}

/// Creates a bucket with one table per format. The column names contain each type of SQL quote.
fn create_sample_bucket() -> TestBucket {
    let bucket = TestBucket::create_simulated();
    let csv = "Order ID;\"it's \"\"a\"\" `b`\";price;sold;due\n007;x;2.50;2026-03-01;2026/03/02\n";
    bucket.put_object("in/year=2026/a.zip", build_zip([("o.csv", csv)]));
    bucket.build_expand_command("in/", "csv/").args(["--to", "gzip"]).assert_success();
    bucket.build_expand_command("in/", "parquet/").args(["--to", "parquet"]).assert_success();
    bucket.put_object("trains/1.json", TRAINS_JSON);
    bucket.put_object("trains/2.json.gz", compress_gzip(r#"[{"id":"T2","late":true}]"#));
    bucket.put_object("lines/1.jsonl", TRAINS_JSON.trim_matches(['[', ']']));
    bucket
}

#[test]
fn parquet_files_generate_a_partitioned_external_table() {
    let sql = build_ddl_command(&create_sample_bucket(), "parquet", "athena")
        .args(["--name", "Shop.orders"])
        .assert_success()
        .get_stdout_text();
    let expected = "\
CREATE EXTERNAL TABLE IF NOT EXISTS `shop`.`orders` (
  `order id` string,
  `it's \"a\" ``b``` string,
  `price` decimal(18,2),
  `sold` date,
  `due` date
)
PARTITIONED BY (
  `year` string
)
STORED AS PARQUET
LOCATION 's3://bucket/parquet/';

-- Run this again when there are new partitions.
MSCK REPAIR TABLE `shop`.`orders`;
";
    assert_eq!(sql, expected);
}

#[test]
fn csv_column_is_typed_only_if_the_warehouse_can_parse_its_values() {
    let bucket = create_sample_bucket();
    let athena_sql = build_ddl_command(&bucket, "csv/", "athena").assert_success().get_stdout_text();
    assert_contains_all(&athena_sql, &["`it_s_a_b` string", "'separatorChar' = ';'", "'skip.header.line.count' = '1'"]);
    assert_contains_all(
        &athena_sql,
        &["CAST(NULLIF(trim(\"sold\"), '') AS date) AS \"sold\",\n  \"due\",\n  \"year\"\nFROM \"csv\";"],
    );
    let snowflake_sql = build_ddl_command(&bucket, "csv/", "snowflake").assert_success().get_stdout_text();
    assert_contains_all(
        &snowflake_sql,
        &["\"it's \"\"a\"\" `b`\" VARCHAR", "\"price\" NUMBER(18, 2)", "\"due\" VARCHAR", "  $5,\n"],
    );
    bucket.put_object("commas/a.csv", "Report\n\nname;price\nx;2,50\n");
    let snowflake_sql = build_ddl_command(&bucket, "commas/", "snowflake")
        .args(["--skip-rows", "1"])
        .assert_success()
        .get_stdout_text();
    assert_contains_all(&snowflake_sql, &["\"price\" VARCHAR", "SKIP_HEADER = 3"]);
}

#[test]
fn json_arrays_generate_a_snowflake_pipe_and_a_flattened_view() {
    let bucket = create_sample_bucket();
    let sql = build_ddl_command(&bucket, "trains/", "snowflake")
        .args(["--integration", "lake"])
        .assert_success()
        .get_stdout_text();
    assert_contains_all(
        &sql,
        &["URL = 's3://bucket/trains/'\n  STORAGE_INTEGRATION = \"LAKE\";", "STRIP_OUTER_ARRAY = TRUE"],
    );
    assert_contains_all(&sql, &["CREATE PIPE IF NOT EXISTS \"TRAINS_PIPE\" AUTO_INGEST = TRUE"]);
    let expected_view = r#"CREATE OR REPLACE VIEW "TRAINS_FLAT" AS
SELECT
  "RECORD"['id']::VARCHAR AS "id",
  "RECORD"['at']::TIMESTAMP_TZ AS "at",
  "RECORD"['location']['lat']::DOUBLE AS "location_lat",
  "RECORD"['location']['o\'x"']::BIGINT AS "location_o'x""",
  "RECORD"['stops']::VARIANT AS "stops",
  "RECORD"['late']::BOOLEAN AS "late",
  "_FILE"
FROM "TRAINS";
"#;
    assert_contains_all(&sql, &[expected_view]);
    bucket.put_object("wrapped/1.json", r#"{"data":[{"a\u001b[2J":1}]}"#);
    let sql = build_ddl_command(&bucket, "wrapped/", "snowflake")
        .args(["--records", "data"])
        .assert_success()
        .get_stdout_text();
    assert_contains_all(
        &sql,
        &[r#"item.value['a\u001b[2J']::BIGINT AS "a_[2J""#, "FLATTEN(INPUT => \"RECORD\"['data'])"],
    );
}

#[test]
fn files_that_the_warehouse_would_misread_are_rejected() {
    let utf16: Vec<u8> = "\u{feff}a\n1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let valid_csv = b"a,b\n1,x\n".as_slice();
    type ObjectList<'a> = &'a [(&'a str, &'a [u8])];
    let cases: [(&str, ObjectList, &str); 10] = [
        ("athena", &[("a.json", b"[{\"a\":1}]")], "--to jsonl"),
        ("athena", &[("a.json", b"{\n\"a\": 1\n}\n")], "--to jsonl"),
        ("athena", &[("a.jsonl", b"{\"a\":1,\"A\":2}")], "field name \"A\""),
        ("athena", &[("a.jsonl", b"{\"o\":{\"a\":1,\"A\":2}}")], "letter case"),
        ("athena", &[("a.csv", b"a,b\n1,\"x\ny\"\n")], "--to parquet"),
        ("athena", &[("a.csv", valid_csv), ("README.md", b"hi")], "would read README.md"),
        ("athena", &[("a.csv", valid_csv), ("_b.csv", valid_csv)], "would skip _b.csv"),
        ("snowflake", &[("a.csv", valid_csv), ("b.csv", b"b,a\nx,1\n")], "different columns"),
        ("snowflake", &[("a.csv", &utf16)], "UTF-16"),
        ("snowflake", &[("a.zip", b"PK")], "has not been expanded"),
    ];
    for (dialect, objects, expected_text) in cases {
        let bucket = TestBucket::create_simulated();
        objects.iter().for_each(|(name, bytes)| bucket.put_object(&format!("t/{name}"), bytes));
        let output =
            build_ddl_command(&bucket, "t/", dialect).assert_exit_code(1).assert_stderr_contains(expected_text);
        assert_eq!(output.get_stdout_text(), "");
    }
}

#[test]
fn parquet_files_with_different_types_are_rejected_for_athena_only() {
    let bucket = TestBucket::create();
    bucket.put_object("in/a.csv", "n\n1\n");
    bucket.put_object("in/b.csv", "n\n1.25\n");
    bucket.build_expand_command("in/", "t/").args(["--to", "parquet"]).assert_success();
    build_ddl_command(&bucket, "t/", "athena")
        .assert_exit_code(1)
        .assert_stderr_contains("t/a.parquet")
        .assert_stderr_contains("--schema");
    assert_contains_all(
        &build_ddl_command(&bucket, "t/", "snowflake").assert_success().get_stdout_text(),
        &["$1['n']::NUMBER(38, 2)"],
    );
}

#[test]
#[ignore = "needs sqlglot"]
fn sqlglot_parses_the_ddl_of_both_dialects() {
    let bucket = create_sample_bucket();
    let directory = tempfile::tempdir().unwrap();
    for dialect in ["athena", "snowflake"] {
        for table in ["csv", "parquet", "lines", "trains"] {
            // Athena cannot read JSON arrays.
            if dialect == "athena" && table == "trains" {
                continue;
            }
            let sql = build_ddl_command(&bucket, table, dialect).assert_success().stdout;
            std::fs::write(directory.path().join(format!("{table}.{dialect}")), sql).unwrap();
        }
    }
    let script_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/ddl/parse_with_sqlglot.py");
    let output = TestCommand::new(get_service_variable("S3UNPACK_TEST_PYTHON"))
        .arg(script_path)
        .arg(directory.path())
        .assert_success();
    assert_eq!(output.get_stdout_text(), "7 files parsed\n");
}

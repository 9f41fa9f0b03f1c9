//! Tests of `query` on the embedded engine.

use crate::convert::assert_first_memory_hint_is_sufficient;
use crate::support::fixtures::{TarBuilder, build_stored_zip, build_tar, build_zip, compress_gzip};
use crate::support::*;

/// Builds a query whose table `t` is the key, prefix or pattern `from` in `bucket`.
fn build_query_command(bucket: &TestBucket, from: &str, sql: &str) -> TestCommand {
    bucket.build_command().args(["query", "--from", &format!("t={}", bucket.format_url(from)), sql])
}

/// Runs a query that must succeed, and returns its CSV result.
#[track_caller]
fn run_query(bucket: &TestBucket, from: &str, sql: &str) -> String {
    build_query_command(bucket, from, sql).assert_success().get_stdout_text()
}

/// Returns a CSV file with 6000 rows, which is more than the sample for type inference, followed by `last_row`.
fn generate_long_csv(last_row: &str) -> String {
    let rows: String = (0..6000).map(|id| format!("{id},1,{}\n", "x".repeat(200))).collect();
    format!("id,price,note\n{rows}{last_row}")
}

#[test]
fn members_and_compressed_and_uncompressed_files_form_one_table_in_path_order() {
    let bucket = TestBucket::create();
    bucket.put_object(
        "in/a.zip",
        build_zip([("2.csv", "n\n1\n"), ("1.CSV", "n\n2\n"), ("__MACOSX/._1.csv", "\0\0"), ("README.md", "hi")]),
    );
    bucket.put_object("in/b.tar.gz", compress_gzip(build_tar([("x/3.tsv", "n\tm\n3\ta\n")])));
    bucket.put_object("in/c!.csv.gz", compress_gzip("m;n\r\nb;4\r\n"));
    bucket.put_object("in/d.csv", "\u{feff}n\n\n5\n");
    bucket.put_object("in/_s3unpack/manifest.json", "{}");
    let output = build_query_command(&bucket, "in", "SELECT * FROM t")
        .assert_success()
        .assert_stderr_contains("skipped README.md")
        .assert_stderr_contains("5 rows");
    assert_eq!(output.get_stdout_text(), "n,m\n1,\n2,\n3,a\n4,b\n5,\n");
    assert_eq!(run_query(&bucket, "in/a.zip!1.*", "SELECT n FROM t"), "n\n2\n");
    assert_eq!(run_query(&bucket, "in/*.gz", "SELECT m FROM t"), "m\na\nb\n");
    assert_eq!(run_query(&bucket, "in/c!!.csv.gz", "SELECT n FROM t"), "n\n4\n");
    let output = build_query_command(&bucket, "in/!*.tsv", "SELECT file FROM t")
        .args(["--file-column", "file"])
        .assert_success();
    assert_eq!(output.get_stdout_text(), format!("file\n{}\n", bucket.format_url("in/b.tar.gz!x/3.tsv")));
}

#[test]
fn small_files_keep_their_order_and_partition_directories_become_columns() {
    let bucket = TestBucket::create();
    for n in 0..50 {
        let extra_member = if n == 37 { r#","late":{"Key":1.5}"# } else { "" };
        bucket.put_object(&format!("in/day={}/{n:02}.json", n / 10), format!(r#"[{{"n":{n}{extra_member}}}]"#));
    }
    let rows: String = (0..50).map(|n| format!("{},{n}\n", n / 10)).collect();
    assert_eq!(run_query(&bucket, "in/", "SELECT day, n FROM t"), format!("day,n\n{rows}"));
    let actual = run_query(&bucket, "in/", "SELECT n, late, late.key AS k FROM t WHERE late IS NOT NULL AND day = 3");
    assert_eq!(actual, "n,late,k\n37,\"{\"\"Key\"\":1.5}\",1.5\n");
}

#[test]
fn value_after_the_sample_widens_its_column_before_any_row_is_output() {
    let bucket = TestBucket::create();
    bucket.put_object("t.zip", build_zip([("t.csv", generate_long_csv("007,0.25,last\n"))]));
    let csv = run_query(&bucket, "t.zip", "SELECT id, price FROM t");
    assert!(csv.starts_with("id,price\n0,1.00\n") && csv.ends_with("5999,1.00\n007,0.25\n"));
    assert_eq!(csv.lines().count(), 6002);
    assert_eq!(run_query(&bucket, "t.zip", "SELECT sum(price) AS s FROM t"), "s\n6000.25\n");
    assert_eq!(run_query(&bucket, "t.zip", "SELECT note FROM t WHERE id LIKE '00%'"), "note\nlast\n");
    assert_eq!(run_query(&bucket, "t.zip", "SELECT count(*) AS n FROM t WHERE id = 'A7'"), "n\n0\n");

    bucket.build_expand_command("t.zip", "out/").args(["--to", "parquet"]).assert_success();
    let expected_types =
        "column_name,data_type,is_nullable\nid,Utf8,YES\nprice,\"Decimal128(18, 2)\",YES\nnote,Utf8,YES\n";
    assert_eq!(
        [run_query(&bucket, "t.zip", "DESCRIBE t"), run_query(&bucket, "out/", "DESCRIBE t")],
        [expected_types; 2]
    );
}

#[test]
fn filter_matches_a_value_that_does_not_fit_the_sampled_type() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", generate_long_csv("6000,0.25,last\n"));
    for condition in ["price = 0.25", "price < 0.5 AND price > 0.1", "price IN (0.25, 0.75)", "price = '0.25'"] {
        assert_eq!(run_query(&bucket, "t.csv", &format!("SELECT note FROM t WHERE {condition}")), "note\nlast\n");
    }
}

#[test]
fn parquet_files_with_different_types_form_one_table() {
    let bucket = TestBucket::create();
    bucket.put_object("in/y=1/a.json", r#"[{"n":1,"at":{"x":1},"gap":null}]"#);
    bucket.put_object("in/y=2/b.json", r#"[{"gap":7,"n":2.25,"at":{"x":2,"y":3},"more":"m"}]"#);
    bucket.build_expand_command("in/", "out/").args(["--to", "parquet"]).assert_success();
    let sql = "SELECT n, at.y AS down, gap + 1 AS gap, more, y FROM t";
    let rows = "n,down,gap,more,y\n1.00,,,,1\n2.25,3,8,m,2\n";
    assert_eq!([run_query(&bucket, "in/", sql), run_query(&bucket, "out/", sql)], [rows; 2]);
    bucket.put_object("p.zip", build_zip(bucket.read_outputs("out/")));
    assert_eq!(run_query(&bucket, "p.zip", "SELECT sum(n) AS n, max(at.y) AS y FROM t"), "n,y\n3.25,3\n");
    assert_eq!(run_query(&bucket, "p.zip", "SELECT count(*) AS n FROM t"), "n\n2\n");
}

#[test]
fn identifiers_match_in_any_case_and_parameters_are_literals() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", "Date,UserID,Unit Price,count\n2006-01-21,O'Neil,2.50,1\n2006-01-22,x,1.25,2\n");
    let sql = "CREATE VIEW Recent AS SELECT * FROM T WHERE date >= DATE '2006-01-21';
        SELECT userid, COUNT(*) AS Rows_Seen, sum(\"Unit Price\") -? AS Total, max(COUNT) AS top FROM recent
        WHERE USERID = ? OR userid = ? GROUP BY 1 ORDER BY total; DROP VIEW RECENT";
    let output = build_query_command(&bucket, "t.csv", sql)
        .args(["--param", "-1", "--param", "O'Neil", "--param", "' OR ''='"])
        .assert_success();
    assert_eq!(output.get_stdout_text(), "UserID,Rows_Seen,Total,top\nO'Neil,1,3.50,1\n");
}

#[test]
fn arithmetic_is_exact_or_fails_on_overflow() {
    let bucket = TestBucket::create();
    bucket
        .put_object("t.json", r#"[{"n":9000000000000000000,"p":0.01},{"n":9000000000000000000,"p":0.00},{"p":0.00}]"#);
    let rows = run_query(&bucket, "t.json", "SELECT sum(n), avg(p), 7 / 2 AS half, count(*) * 2 + 1 AS odd FROM t");
    assert_eq!(rows, "sum(t.n),avg(t.p),half,odd\n18000000000000000000,0.0033333333333333335,3.5,7\n");
    build_query_command(&bucket, "t.json", "SELECT n + n FROM t").assert_exit_code(1).assert_stderr_contains("verflow");
}

#[test]
fn decimals_doubles_and_literals_with_the_same_value_compare_equal() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", "money,real\n1234567.89,1234567.89\n70.07,70.07\n0.00,1e300\n");
    for condition in [
        "money IN (1234567.89, 70.07)",
        "real IN (1234567.89, 70.07)",
        "money = real",
        "coalesce(real, 0.5) BETWEEN 70.07 AND 1234567.89",
        "real < 1e299 AND money * 1.1 IN (77.077, 1358024.679)",
    ] {
        assert_eq!(run_query(&bucket, "t.csv", &format!("SELECT count(*) AS n FROM t WHERE {condition}")), "n\n2\n");
    }
}

#[test]
fn corrupt_input_outputs_no_rows_and_keeps_the_existing_output() {
    let bucket = TestBucket::create();
    let mut corrupt_zip = build_stored_zip([("t.csv", generate_long_csv("1,1,last\n"))]);
    let offset = corrupt_zip.windows(4).position(|bytes| bytes == b"last").unwrap();
    corrupt_zip[offset] = b'L';
    let tar_gz = compress_gzip(build_tar([("t.csv", generate_long_csv(""))]));
    let duplicate_tar = TarBuilder::default().add_file("t.csv", "id\n1\n").add_file("t.csv", "id\n2\n").finish();
    bucket.put_object("out/r.csv", "old");
    for (key, bytes, expected_text) in [
        ("wrong_crc.zip", corrupt_zip, "CRC"),
        ("truncated.tar.gz", tar_gz[..tar_gz.len() - 4].to_vec(), "truncated.tar.gz"),
        ("duplicate.tar", duplicate_tar, "occurs twice"),
        ("short_row.csv", generate_long_csv("1,2\n").into(), "line 6002"),
        ("page.parquet", b"<html></html>".to_vec(), "not Parquet"),
        ("notes.md", b"id\n1\n".to_vec(), "--input-format"),
    ] {
        bucket.put_object(key, bytes);
        let output = build_query_command(&bucket, key, "SELECT id FROM t")
            .assert_exit_code(1)
            .assert_stderr_contains(expected_text);
        assert_eq!(output.get_stdout_text(), "");
        build_query_command(&bucket, key, "SELECT id FROM t")
            .args(["--output", &bucket.format_url("out/r.csv")])
            .assert_exit_code(1);
        assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("r.csv", "old")]));
    }
}

#[test]
fn operator_chain_is_evaluated_below_the_limit_and_rejected_above_it() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", "n\n1\n");
    let build_sum_sql = |term_count: usize| format!("SELECT {} AS s FROM t", vec!["n"; term_count].join(" + "));
    assert_eq!(run_query(&bucket, "t.csv", &build_sum_sql(160)), "s\n160\n");
    build_query_command(&bucket, "t.csv", &build_sum_sql(5000))
        .assert_exit_code(1)
        .assert_stderr_contains("more than 1000 operators");
}

#[test]
fn file_without_columns_returns_an_empty_result() {
    let bucket = TestBucket::create();
    bucket.put_object("t.json", "[]");
    assert_eq!(run_query(&bucket, "t.json", "SELECT * FROM t"), "");
}

#[test]
fn invalid_query_fails_with_the_cause() {
    let bucket = TestBucket::create();
    bucket.put_object("in/a.csv", "n\n1\n");
    bucket.put_object("in/b.json", "[{\"n\":1}]");
    for (from, sql, exit_code, expected_text) in [
        ("in/", "SELECT * FROM t", 2, "!*.csv"),
        ("in/absent", "SELECT 1", 1, "no object exists at"),
        ("in/a.csv", "SELECT 1; SELEC 2", 1, "statement 2: "),
        ("in/a.csv", "SELECT m FROM t", 1, "No field named m"),
        ("in/a.csv", "SELECT * FROM u", 1, "--from"),
        ("in/a.csv", "COPY t TO 'copy.csv'", 2, "--output"),
        ("in/a.csv", "CREATE EXTERNAL TABLE e STORED AS CSV LOCATION 'a.csv'", 2, "--from"),
    ] {
        build_query_command(&bucket, from, sql).assert_exit_code(exit_code).assert_stderr_contains(expected_text);
    }
    build_query_command(&bucket, "in/a.csv", "SELECT 1")
        .args(["--database", "db"])
        .assert_exit_code(2)
        .assert_stderr_contains("--engine athena");
}

#[test]
fn result_larger_than_one_part_is_written_to_stdout_s3_or_a_file() {
    let bucket = TestBucket::create();
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("q.sql"), "SELECT repeat('x', 999) AS x FROM range(20000)").unwrap();
    let expected = format!("x\n{}", format!("{}\n", "x".repeat(999)).repeat(20_000)).into_bytes();
    let build_command = || bucket.build_command().current_dir(&directory).args(["query", "--file", "q.sql"]);
    assert!(build_command().assert_success().stdout == expected);
    build_command()
        .args(["--output", &bucket.format_url("r.csv")])
        .assert_success()
        .assert_stderr_contains("20000 rows");
    assert!(bucket.get_object("r.csv").unwrap() == expected);
    build_command().args(["--output", "results/r.csv"]).assert_success();
    assert_files_equal(&read_directory(directory.path().join("results")), &build_file_map([("r.csv", expected)]));
}

#[test]
#[ignore = "needs DuckDB, pyarrow and fastavro"]
fn results_equal_those_of_duckdb() {
    let script_path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/query/compare_with_duckdb.py");
    let binary = TestCommand::from_s3unpack_binary().into_command();
    let output = TestCommand::new(get_service_variable("S3UNPACK_TEST_PYTHON"))
        .arg(script_path)
        .arg(binary.get_program())
        .assert_success();
    assert!(output.get_stdout_text().contains("results are equal"));
}

#[test]
fn mixed_line_endings_are_rejected() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", "name,n\rx,2\ry,4\r\n");
    build_query_command(&bucket, "t.csv", "SELECT * FROM t").assert_exit_code(1).assert_stderr_contains("line endings");
}

#[test]
fn inference_preserves_codes_null_rows_and_ambiguous_numbers() {
    let bucket = TestBucket::create();
    bucket.put_object("codes.csv", "c,n\n12E3,1\n4711,2\n");
    assert_eq!(run_query(&bucket, "codes.csv", "SELECT c FROM t"), "c\n12E3\n4711\n");
    bucket.put_object("one_column.csv", "a\nx\n\"\"\ny\n");
    assert_eq!(run_query(&bucket, "one_column.csv", "SELECT count(*) AS n FROM t"), "n\n3\n");
    let integer_rows = format!("{};5\n", "x".repeat(200)).repeat(6000);
    bucket.put_object("semicolons.csv", format!("k;amount\n{integer_rows}last;1.234\n"));
    assert_eq!(
        run_query(&bucket, "semicolons.csv", "SELECT min(amount) AS a, max(amount) AS b FROM t"),
        "a,b\n1.234,5\n"
    );
}

#[test]
fn time_zone_name_in_a_date_format_is_a_usage_error() {
    let bucket = TestBucket::create();
    bucket.put_object("t.csv", "t,n\n10:00 EST,1\n");
    build_query_command(&bucket, "t.csv", "SELECT * FROM t").args(["--date-format", "%H:%M %Z"]).assert_exit_code(2);
}

#[test]
fn unnamed_column_is_kept_if_a_later_file_has_values_in_it() {
    let bucket = TestBucket::create();
    bucket.put_object("in/1.csv", "a,b,\nx,1,\n");
    bucket.put_object("in/2.csv", "a,b,\ny,2,NOTE\n");
    assert!(run_query(&bucket, "in/", "SELECT * FROM t").ends_with("y,2,NOTE\n"));
}

#[test]
fn column_names_match_across_csv_files_in_any_case_but_not_across_parquet_files() {
    let bucket = TestBucket::create();
    bucket.put_object("csv/1.csv", "id,Amount\nx,1\n");
    bucket.put_object("csv/2.csv", "id,amount\ny,20\n");
    assert_eq!(run_query(&bucket, "csv/", "SELECT sum(amount) AS n FROM t"), "n\n21\n");
    assert_eq!(run_query(&bucket, "csv/", "SELECT * FROM t"), "id,Amount\nx,1\ny,20\n");
    bucket.build_expand_command("csv/", "parquet/").args(["--to", "parquet"]).assert_success();
    build_query_command(&bucket, "parquet/", "SELECT sum(amount) FROM t")
        .assert_exit_code(1)
        .assert_stderr_contains("letter case");
}

#[test]
fn names_that_differ_only_in_case_within_one_file_are_separate_columns() {
    let bucket = TestBucket::create();
    bucket.put_object("csv/1.csv", "id,ID\n1,10\n");
    bucket.put_object("csv/2.csv", "ID,id\n20,2\n");
    assert_eq!(run_query(&bucket, "csv/", "SELECT * FROM t"), "id,ID_2\n1,10\n2,20\n");
    bucket.put_object("t.jsonl", r#"{"t":1,"T":2}"#);
    let output = build_query_command(&bucket, "t.jsonl", "SELECT * FROM t")
        .assert_success()
        .assert_stderr_contains("separate columns");
    assert_eq!(output.get_stdout_text(), "t,T_2\n1,2\n");
}

#[test]
fn json_key_with_a_different_case_in_another_file_is_rejected() {
    let bucket = TestBucket::create();
    bucket.put_object("flat/1.jsonl", r#"{"Amount":1}"#);
    bucket.put_object("flat/2.jsonl", r#"{"amount":20}"#);
    build_query_command(&bucket, "flat/", "SELECT sum(amount) FROM t")
        .assert_exit_code(1)
        .assert_stderr_contains("letter case");
    bucket.put_object("nested/1.jsonl", r#"{"o":{"Amt":1}}"#);
    bucket.put_object("nested/2.jsonl", r#"{"o":{"amt":20}}"#);
    build_query_command(&bucket, "nested/", "SELECT sum(o.amt) FROM t")
        .assert_exit_code(1)
        .assert_stderr_contains("letter case");
    let command = build_query_command(&bucket, "nested/", "SELECT sum(o_amt) FROM t").arg("--flatten");
    command.assert_exit_code(1).assert_stderr_contains("\"o.amt\"");
}

#[test]
fn long_record_requires_the_memory_in_the_first_hint() {
    let bucket = TestBucket::create();
    bucket.put_object("in/t.jsonl", format!("{{\"a\":\"{}\"}}\n", "x".repeat(12 * MIB)));
    let output =
        assert_first_memory_hint_is_sufficient(|| build_query_command(&bucket, "in/", "SELECT length(a) AS n FROM t"));
    assert_eq!(output.get_stdout_text(), format!("n\n{}\n", 12 * MIB));
    assert_first_memory_hint_is_sufficient(|| bucket.build_command().args(["ddl", &bucket.format_url("in/")]));
}

#[test]
fn concurrent_reads_of_compressed_files_succeed_in_a_small_memory_budget() {
    // Each file is small enough to be prefetched, and its decoder reserves memory before its parser does.
    let file = zstd::encode_all(generate_long_csv("").as_bytes(), 3).unwrap();
    let bucket = TestBucket::create();
    for index in 0..8 {
        bucket.put_object(&format!("in/{index}.csv.zst"), &file);
    }
    for (sql, expected) in [
        ("SELECT count(*) AS n FROM t", "n\n48000\n"),
        ("SELECT count(*) AS n FROM (SELECT id FROM t UNION ALL SELECT price FROM t)", "n\n96000\n"),
        ("DESCRIBE t; SELECT count(*) AS n FROM t a JOIN t b ON a.id = b.id WHERE a.id = 7", "n\n64\n"),
    ] {
        assert_eq!(
            build_query_command(&bucket, "in/", sql).args(["--memory", "48MiB"]).assert_success().get_stdout_text(),
            expected
        );
    }
}

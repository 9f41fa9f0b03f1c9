//! Tests of dialect detection and type inference, through the library's `TableReader`.

use clap::Parser;
use s3unpack_archive::codec::UnlimitedResources;
use s3unpack_core::{ErrorKind, Result};
use s3unpack_tables::reader::{ReadOutcome, TableReader};
use s3unpack_tables::schema::InferredSchema;
use s3unpack_tables::{InputFormat, TableOptions};
use serde_json::json;

use crate::tables::helpers::format_table;

const RESOURCES: UnlimitedResources = UnlimitedResources { thread_count: 3 };

#[derive(Parser)]
struct TableArgs {
    #[command(flatten)]
    options: TableOptions,
}

fn parse_options(args: &[&str]) -> TableOptions {
    TableArgs::parse_from([&["test"], args].concat()).options
}

/// Reads `bytes` in at most two attempts, and returns the table in the form of [`format_table`].
fn read_table(format: InputFormat, bytes: &[u8], args: &[&str]) -> Result<Vec<String>> {
    let options = parse_options(args);
    let mut schema = TableReader::open(&mut { bytes }, format, &options, &RESOURCES)?.sample_schema().clone();
    for _ in 0..2 {
        let mut input = bytes;
        let mut batches = Vec::new();
        let mut collect_batch = |batch| {
            batches.push(batch);
            Ok(())
        };
        match TableReader::open(&mut input, format, &options, &RESOURCES)?.read_batches(
            &schema,
            None,
            &mut collect_batch,
        )? {
            ReadOutcome::Complete => return Ok(format_table(&*schema.to_arrow_schema(&options)?, &batches)),
            ReadOutcome::Widened(widened_schema) => schema = widened_schema,
        }
    }
    panic!("the second attempt widened the schema again");
}

#[track_caller]
fn read_csv(text: impl AsRef<[u8]>, args: &[&str]) -> Vec<String> {
    read_table(InputFormat::Csv, text.as_ref(), args).unwrap()
}

#[track_caller]
fn read_json(text: &str, args: &[&str]) -> Vec<String> {
    read_table(InputFormat::Json, text.as_bytes(), args).unwrap()
}

/// Asserts that reading fails with [`ErrorKind::Corrupt`], and that the message or hint contains each substring.
#[track_caller]
fn assert_rejected(format: InputFormat, text: impl AsRef<[u8]>, args: &[&str], expected_substrings: &[&str]) {
    let error = read_table(format, text.as_ref(), args).unwrap_err();
    let message = error.to_single_line();
    assert_eq!(error.kind(), ErrorKind::Corrupt, "{message}");
    assert!(expected_substrings.iter().all(|substring| message.contains(substring)), "{message}");
}

fn collect_warnings(format: InputFormat, text: &str, args: &[&str]) -> String {
    TableReader::open(&mut text.as_bytes(), format, &parse_options(args), &RESOURCES).unwrap().warnings().join("\n")
}

/// Returns a JSON object with `key_count` distinct keys.
fn generate_wide_object(key_count: usize) -> String {
    format!("{{{}}}", (0..key_count).map(|index| format!("\"k{index}\":1")).collect::<Vec<_>>().join(","))
}

/// Returns a random JSON value that is nested up to `max_depth` levels.
fn generate_json_value(rng: &mut fastrand::Rng, max_depth: usize) -> String {
    let child_count = rng.usize(..3);
    let variant = rng.usize(if max_depth == 0 { 2..8 } else { 0..4 });
    let children = (0..child_count).map(|_| generate_json_value(rng, max_depth - 1));
    match variant {
        0 => format!("[{}]", children.collect::<Vec<_>>().join(",")),
        1 => {
            let members: Vec<_> = children.enumerate().map(|(index, child)| format!("\"k{index}\":{child}")).collect();
            format!("{{{}}}", members.join(","))
        }
        _ => ["null", "1", "2.50", "true", "\"2024-01-01\"", "\"x\""][variant - 2].into(),
    }
}

#[test]
fn inferred_type_represents_every_value_exactly() {
    let cases = [
        ("1 -22", "bigint", "1 -22"),
        ("1 007", "string", "1 007"),
        ("+4930 12", "string", "+4930 12"),
        ("1 4111111111111111", "string", "1 4111111111111111"),
        ("19.9 0.05 7", "decimal(18,2)", "19.90 0.05 7.00"),
        ("12345678901234567.89", "decimal(38,2)", "12345678901234567.89"),
        ("52.520008 1e3", "double", "52.520008 1000.0"),
        ("0.30000000000000004", "double", "0.30000000000000004"),
        ("0.123456789012345678901", "decimal(38,21)", "0.123456789012345678901"),
        ("12E345 1", "string", "12E345 1"),
        ("1 NA", "string", "1 NA"),
        ("TRUE false", "boolean", "true false"),
        ("2024-02-29 2024/03/01", "date", "2024-02-29 2024-03-01"),
        ("2024-02-29 2024-02-30", "string", "2024-02-29 2024-02-30"),
        ("01/02/2024", "string", "01/02/2024"),
        ("2024-01-01 2024-01-01T10:00", "timestamp", "2024-01-01T00:00:00 2024-01-01T10:00:00"),
        ("2024-01-01T10:00:00+05:30", "timestamp", "2024-01-01T04:30:00Z"),
        ("2024-01-01T10:00Z 2024-01-01T10:00", "string", "2024-01-01T10:00Z 2024-01-01T10:00"),
    ];
    for (values, expected_type, expected_values) in cases {
        let lines = read_csv(format!("v {values}").replace(' ', "\n"), &[]);
        assert_eq!(lines.join(" "), format!("v:{expected_type} {expected_values}"));
    }
}

#[test]
fn csv_value_after_the_sample_widens_its_column() {
    let rows = format!("1,1,,{}\n", "x".repeat(200)).repeat(12_000);
    let lines = read_csv(format!("a,b,c,d\n{rows}A7,1.25,2024-01-02,x\n{rows}"), &[]);
    assert_eq!(lines.len(), 24_002);
    assert_eq!(lines[0], "a:string|b:decimal(18,2)|c:date|d:string");
    assert_eq!(lines[12_001], "A7|1.25|2024-01-02|x");
}

#[test]
fn json_record_after_the_sample_widens_and_adds_columns() {
    let records = format!("{{\"a\":{{\"n\":1}},\"s\":\"{}\"}},", "x".repeat(200)).repeat(12_000);
    let lines = read_json(&format!("[{records}{{\"a\":{{\"n\":0.5,\"m\":true}},\"new\":[1]}}]"), &[]);
    assert_eq!(lines.len(), 12_002);
    assert_eq!(lines[0], "a:struct<n:double,m:boolean>|s:string|new:array<bigint>");
    assert_eq!(lines[12_001], "{n: 0.5, m: true}|-|[1]");
}

#[test]
fn every_encoding_and_dialect_parses_to_the_same_table() {
    let csv = "name,price,day\nZoë,1234.50,2024-01-31\n\"a, b\",2.25,\n";
    let expected = ["name:string|price:decimal(18,2)|day:date", "Zoë|1234.50|2024-01-31", "a, b|2.25|-"];
    let utf16: Vec<u8> = format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants: [(Vec<u8>, &[&str]); 12] = [
        (csv.into(), &[]),
        (format!("\u{feff}{}", csv.replace('\n', "\r\n")).into(), &[]),
        (csv.replace('\n', "\r").into(), &[]),
        (utf16, &[]),
        (encoding_rs::WINDOWS_1252.encode(csv).0.into(), &["--encoding", "windows-1252"]),
        (format!("\n{}", csv.replace('\n', "\n,,\n \n")).into(), &[]),
        (csv.replace('\n', ",\n").into(), &[]),
        (format!("Sales\n\n{csv}").into(), &["--skip-rows", "1"]),
        ("name;price;day\nZoë;1.234,50;2024-01-31\na, b;2,25;".into(), &[]),
        ("sep=|\nname|price|day\nZoë|1234.50|31/01/2024\na, b|2.25|\n".into(), &["--date-format", "%d/%m/%Y"]),
        ("name, price, day\nZoë, 1234.50, 31 Jan 2024\n\"a, b\", 2.25, \n".into(), &[]),
        (
            "name\tprice\tday\nZoë\t1,234.50\t2024-01-31\na, b\t2.25\tNA\n".into(),
            &["--decimal-mark=.", "--null-value=NA"],
        ),
    ];
    for (bytes, args) in variants {
        assert_eq!(read_csv(&bytes, args), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn ambiguous_or_invalid_csv_is_rejected_with_the_line_and_the_option() {
    let cases: [(&[u8], &[&str]); 10] = [
        (b"Sales 2024\n\na,b\n1,2\n3,4\n", &["line 1", "--skip-rows 2"]),
        (b"Sales 2024,,\n,,\na,b,c\n1,2,3\n", &["line 1", "--skip-rows 2"]),
        (b"1,Ann,2024-01-01\n2,Bob,2024-01-02\n", &["line 1", "--first-row data"]),
        (b"a,b\n\"x\ny\",1\n3\n5,6\n", &["line 4 has 1 fields"]),
        (b"a,b\n1,2\n\"open,3\n4,5\n", &["line 3", "never closed"]),
        (b"a,b\n1,Zo\xeb\n", &["line 2", "--encoding"]),
        (b"a\0,\0b\0\n\0", &["--encoding utf-16le"]),
        (b"a;b\nx;1.234\n", &["line 2", "1.234", "--decimal-mark"]),
        (b"a;b,c\nx;y,z\n", &["--delimiter"]),
        (b"<!DOCTYPE html>\n<p>Sign in", &["HTML"]),
    ];
    for (bytes, expected_substrings) in cases {
        assert_rejected(InputFormat::Csv, bytes, &[], expected_substrings);
    }
    let multi_line_rows = format!("1,\"{}\n\"\n", "x".repeat(300)).repeat(9000);
    assert_rejected(InputFormat::Csv, format!("a,b\n{multi_line_rows}1,2,3\n"), &[], &["line 18002 has 3 fields"]);
    assert_rejected(InputFormat::Csv, "a,b\n1,2\nx,3\n", &["--schema", "a:bigint"], &["line 3", "\"x\"", "--schema"]);
}

#[test]
fn invalid_json_and_duplicate_keys_are_rejected() {
    assert_rejected(InputFormat::Json, "{\"a\":1}\n{\"a\":}\n", &[], &["line 2"]);
    assert_rejected(InputFormat::Json, "{\"a\":1,\"a\":2}", &[], &["two values"]);
    assert_rejected(InputFormat::Json, "[{\"a\":1}][{\"a\":2}]", &[], &["line 1"]);
}

#[test]
fn text_column_that_an_option_would_convert_has_a_warning_unless_it_is_declared() {
    let csv = "a,b,c\n01/02/2024,\"1,5\",1\n02/02/2024,2,NA\n";
    let warnings = collect_warnings(InputFormat::Csv, csv, &[]);
    for option in ["--date-format", "--decimal-mark", "--null-value"] {
        assert!(warnings.contains(option), "{warnings}");
    }
    assert_eq!(collect_warnings(InputFormat::Csv, csv, &["--schema", "a:string,b:string,c:string"]), "");
    assert!(collect_warnings(InputFormat::Json, r#"{"trains": [{"n": 1}]}"#, &[]).contains("--records \"trains\""));
}

#[test]
fn schema_and_date_format_options_override_inference() {
    let args = ["--schema", "Zip Code:int,n:string,p:decimal(5,1)", "--date-format", "%m/%d/%y %H:%M"];
    assert_eq!(
        read_csv("zip code,n,p,at,n,\n02134,1,2,1/21/06 1:00,5,x\n", &args),
        [
            "zip code:int|n:string|p:decimal(5,1)|at:timestamp|n_2:bigint|column_6:string",
            "2134|1|2.0|2006-01-21T01:00:00|5|x"
        ]
    );
}

#[test]
fn nested_json_becomes_structs_and_lists() {
    let text = r#"{"id": "007", "at": {"lat": 52.52001, "city": "K\u00f6ln"}, "stops": [{"n": 1}, null], "any": 1}
        {"id": "8", "at": null, "stops": [], "any": {"x": [1, "two"]}, "big": 1234567890123456789}"#;
    assert_eq!(
        read_json(text, &[]),
        [
            "id:string|at:struct<lat:double,city:string>|stops:array<struct<n:bigint>>|any:string|big:bigint",
            "007|{lat: 52.52001, city: Köln}|[{n: 1}, -]|1|-",
            r#"8|-|[]|{"x":[1,"two"]}|1234567890123456789"#,
        ]
    );
}

#[test]
fn flatten_option_maps_each_nested_field_to_a_unique_column() {
    let text = r#"[{"at": {"lat": 1, "in": {"x": "a"}}, "at_lat": 2}, {"at": null}]"#;
    assert_eq!(read_json(text, &["--flatten"]), ["at_lat:bigint|at_in_x:string|at_lat_2:bigint", "1|a|2", "-|-|-"]);
}

#[test]
fn random_json_is_read_in_at_most_two_attempts() {
    let mut rng = fastrand::Rng::with_seed(11);
    for iteration in 0..600 {
        let records: Vec<_> =
            (0..rng.usize(1..4)).map(|_| format!("{{\"a\":1,\"v\":{}}}", generate_json_value(&mut rng, 3))).collect();
        // With 1 MiB of padding, only the first record is in the sample.
        let padding = if iteration % 60 == 0 { " ".repeat(1 << 20) } else { String::new() };
        let args: &[&str] = if rng.bool() { &["--flatten"] } else { &[] };
        assert_eq!(read_json(&format!("[{}]", records.join(&format!("{padding},"))), args).len(), records.len() + 1);
    }
}

#[test]
fn nested_object_with_too_many_keys_stays_json_text() {
    let object = generate_wide_object(600);
    assert_eq!(read_json(&format!("{{\"m\":{object}}}"), &[]), ["m:string", &object]);
}

#[test]
fn record_with_too_many_columns_exceeds_the_limit() {
    let error = read_table(InputFormat::Json, generate_wide_object(6000).as_bytes(), &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Limit);
    assert!(error.to_string().contains("more than 5000 columns"), "{error}");
}

/// Checkpoints of deferred members contain this JSON, so a later release must produce and accept the same.
#[test]
fn inferred_schema_keeps_its_stored_json_format() {
    let infer_schema = |format, text: &str| {
        TableReader::open(&mut text.as_bytes(), format, &parse_options(&[]), &RESOURCES)?.infer_schema()
    };
    let build_node = |kinds: u16, digits: u32, scale: u32| {
        let stats = json!({"kinds": kinds, "digits": digits, "scale": scale});
        json!({"seen": stats, "fields": [], "items": null, "ignores_case": false})
    };

    let mut csv_json = build_node(0, 0, 0);
    csv_json["ignores_case"] = json!(true);
    csv_json["fields"] = json!([
        ["text", build_node(1, 0, 0)],
        ["flag", build_node(2, 0, 0)],
        ["date", build_node(16, 0, 0)],
        ["local", build_node(32, 0, 0)],
        ["zoned", build_node(64, 0, 0)],
        ["integer", build_node(128, 2, 0)],
        ["fraction", build_node(256, 1, 3)],
        ["scientific", build_node(512, 4, 0)],
        ["id", build_node(1024 | 2048, 16, 0)],
    ]);
    let csv = "text,flag,date,local,zoned,integer,fraction,scientific,id\n\
               x,true,2026-01-31,2026-01-31T10:00,2026-01-31T10:00Z,12,1.125,1e3,9007199254740993\n";

    let mut list_json = build_node(8, 0, 0);
    list_json["items"] = build_node(4, 0, 0);
    list_json["items"]["fields"] = json!([["n", build_node(128, 1, 0)]]);
    let mut nested_json = build_node(0, 0, 0);
    nested_json["fields"] = json!([["list", list_json]]);

    for (format, text, expected) in
        [(InputFormat::Csv, csv, csv_json), (InputFormat::Json, r#"{"list":[{"n":1}]}"#, nested_json)]
    {
        let schema = infer_schema(format, text).unwrap();
        assert_eq!(serde_json::to_value(&schema).unwrap(), expected);
        assert_eq!(serde_json::from_value::<InferredSchema>(expected).unwrap(), schema);
    }
}

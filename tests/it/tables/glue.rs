//! Tests of `--table` against moto.

use serde_json::{Value, json};

use crate::support::fixtures::build_zip;
use crate::support::*;
use crate::tables::glue_proxy::{GlueProxy, call_moto};
use crate::tables::helpers::{generate_widening_csv, list_output_keys, read_parquet_lines};

/// A bucket, and the name of a Glue database that does not exist yet.
struct GlueFixture {
    bucket: TestBucket,
    database: String,
    proxy: GlueProxy,
}

impl GlueFixture {
    fn new() -> Self {
        Self { bucket: TestBucket::create(), database: format!("db{}", fastrand::u64(..)), proxy: GlueProxy::start() }
    }

    /// Uploads `bytes` to `key`, and returns the command that adds that object to `table`.
    fn prepare_load(&self, key: &str, bytes: impl AsRef<[u8]>, table: &str) -> TestCommand {
        self.bucket.put_object(key, bytes);
        (self.bucket.build_expand_command(key, "out/"))
            .args(["--to", "parquet", "--table", &format!("{}.{table}", self.database)])
            .env("AWS_ENDPOINT_URL_GLUE", &self.proxy.endpoint)
    }

    /// Runs `command` to completion just before the next request for `action` is served.
    fn run_before_request(&self, action: &'static str, command: TestCommand) {
        self.proxy.add_hook(action, move || {
            command.assert_success();
            None
        });
    }

    fn get_table(&self, table: &str) -> Value {
        let (_, mut response) = call_moto("GetTable", &json!({"DatabaseName": self.database, "Name": table}));
        response["Table"].take()
    }

    fn get_partitions(&self, table: &str) -> Vec<Value> {
        let (_, response) = call_moto("GetPartitions", &json!({"DatabaseName": self.database, "TableName": table}));
        response["Partitions"].as_array().unwrap().clone()
    }

    fn format_table_prefix(&self, table: &str) -> String {
        format!("out/{}/{table}/", self.database)
    }

    fn list_table_files(&self, table: &str) -> Vec<String> {
        list_output_keys(&self.bucket, &self.format_table_prefix(table))
    }

    #[track_caller]
    fn read_table_file(&self, table: &str, path: &str) -> Vec<String> {
        read_parquet_lines(&self.bucket, &format!("{}{path}", self.format_table_prefix(table)))
    }
}

/// Formats the columns of a Glue table or partition as `name:type|name:type`.
fn format_columns(table_or_partition: &Value) -> String {
    let columns: Vec<_> = (table_or_partition["StorageDescriptor"]["Columns"].as_array().unwrap().iter())
        .map(|column| format!("{}:{}", column["Name"].as_str().unwrap(), column["Type"].as_str().unwrap()))
        .collect();
    columns.join("|")
}

#[test]
#[ignore = "needs moto"]
fn later_archives_add_files_columns_and_partitions() {
    let fixture = GlueFixture::new();
    let first_archive = build_zip([
        ("Orders.csv", "Order ID,Total ($),code\n1,9.50,007\n"),
        ("users.json", r#"{"at":{"a":1}}"#),
        ("a.pdf", ""),
    ]);
    fixture.prepare_load("in/day=1/x.zip", &first_archive, "{stem}").assert_success();
    let second_archive = build_zip([
        ("Orders.csv", "code,Order ID,Total ($),gift\n12,2,3,true\n"),
        ("users.json", r#"{"at":{"b":"x"}}"#),
    ]);
    for _ in 0..2 {
        fixture.prepare_load("in/day=2/x.zip", &second_archive, "{stem}").assert_success();
    }

    let table = fixture.get_table("orders");
    let table_url = fixture.bucket.format_url(&fixture.format_table_prefix("orders"));
    assert_eq!(format_columns(&table), "order_id:bigint|total_dollar:decimal(18,2)|code:string|gift:boolean");
    assert_eq!(format_columns(&fixture.get_table("users")), "at:struct<a:bigint,b:string>");
    assert_eq!(table["StorageDescriptor"]["Location"], table_url);
    assert_eq!(table["PartitionKeys"], json!([{"Name": "day", "Type": "string"}]));
    assert_eq!(fixture.list_table_files("orders"), ["day=1/in__x__Orders.parquet", "day=2/in__x__Orders.parquet"]);
    assert_eq!(
        fixture.read_table_file("orders", "day=2/in__x__Orders.parquet"),
        ["code:string|order_id:bigint|total_dollar:decimal(18,2)|gift:boolean", "12|2|3.00|true"]
    );
    let partition_locations: Vec<_> = fixture
        .get_partitions("orders")
        .iter()
        .map(|partition| partition["StorageDescriptor"]["Location"].clone())
        .collect();
    assert_eq!(partition_locations, ["day=1/", "day=2/"].map(|prefix| format!("{table_url}{prefix}")));

    fixture.prepare_load("in/day=1/more.csv", "note\nlate\n", "orders").assert_success();
    assert_eq!(format_columns(&fixture.get_partitions("orders")[0]), format_columns(&fixture.get_table("orders")));
    let unpartitioned_load = fixture.prepare_load("in/unpartitioned.csv", "note\nx\n", "orders");
    unpartitioned_load.assert_exit_code(1).assert_stderr_contains("partitioned by");
}

#[test]
#[ignore = "needs moto"]
fn type_change_is_rejected_without_changing_the_table() {
    let fixture = GlueFixture::new();
    fixture.prepare_load("empty.csv", "id\n", "t").assert_success();
    fixture.prepare_load("a.csv", "id\n1\n", "t").assert_success();
    let output = fixture.prepare_load("b.csv", "id,new\n2,x\n007,y\n", "t").assert_exit_code(1);
    output.assert_stderr_contains("line 3").assert_stderr_contains("bigint in the table");
    let command = fixture.prepare_load("c.csv", "id\n3\n", "t").args(["--schema", "id:string"]);
    command.assert_exit_code(1).assert_stderr_contains("bigint");
    let command = fixture.prepare_load("d.csv", generate_widening_csv(), "t").args(["--split-size", "500KB"]);
    command.assert_exit_code(1).assert_stderr_contains("line 12002");
    assert_eq!(format_columns(&fixture.get_table("t")), "id:bigint");
    assert_eq!(fixture.list_table_files("t"), ["a.parquet"]);
}

#[test]
#[ignore = "needs moto"]
fn concurrent_writers_keep_all_columns_and_use_the_same_types() {
    let fixture = GlueFixture::new();
    fixture.run_before_request("CreateTable", fixture.prepare_load("a.csv", "id\nA1\n", "t"));
    fixture.prepare_load("b.csv", "id,b\n2,x\n", "t").assert_success();
    assert_eq!(fixture.read_table_file("t", "b.parquet"), ["id:string|b:string", "2|x"]);
    fixture.run_before_request("UpdateTable", fixture.prepare_load("c.csv", "c\n1\n", "t"));
    fixture.prepare_load("d.csv", "d\ntrue\n", "t").assert_success();
    assert_eq!(format_columns(&fixture.get_table("t")), "id:string|b:string|c:bigint|d:boolean");
}

#[test]
#[ignore = "needs moto"]
fn rerun_completes_a_registration_that_was_denied() {
    let fixture = GlueFixture::new();
    let archive = build_zip([("k=v/t.csv", "n\n1\n")]);
    for action in ["CreateDatabase", "CreatePartition"] {
        fixture.proxy.add_hook(action, || Some("AccessDeniedException"));
        fixture
            .prepare_load("a.zip", &archive, "t")
            .assert_exit_code(1)
            .assert_stderr_contains(&format!("glue:{action}"));
    }
    fixture.prepare_load("a.zip", &archive, "t").assert_success();
    assert_eq!(fixture.get_partitions("t")[0]["Values"], json!(["v"]));
    assert_eq!(fixture.list_table_files("t"), ["k=v/a__t.parquet"]);
}

#[test]
#[ignore = "needs moto"]
fn column_name_does_not_depend_on_the_other_columns_of_the_file() {
    let fixture = GlueFixture::new();
    fixture.prepare_load("1.csv", "Discount,Price ($),a b\n5,1,x\n", "t").assert_success();
    fixture.prepare_load("2.csv", "Discount %,Discount,Price (€)\n10,7,2\n", "t").assert_success();
    let expected_columns = "discount:bigint|price_dollar:bigint|a_b:string|discount_pct:bigint|price_euro:bigint";
    assert_eq!(format_columns(&fixture.get_table("t")), expected_columns);
    fixture.prepare_load("3.csv", "a b,a-b\nx,y\n", "t").assert_exit_code(1).assert_stderr_contains("is ambiguous");

    fixture.prepare_load("4.jsonl", r#"{"t":1,"T":2}"#, "mixed_case").assert_success();
    fixture.prepare_load("5.jsonl", r#"{"T":3}"#, "mixed_case").assert_success();
    let expected_header = format!("t_{:08x}:bigint", crc32fast::hash(b"T"));
    assert_eq!(fixture.read_table_file("mixed_case", "5.parquet"), [expected_header.as_str(), "3"]);
}

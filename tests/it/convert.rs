//! Tests of `--to gzip`, `--to zstd`, `--to jsonl` and `--split-size`.

use std::io::Read;

use crate::support::fixtures::{
    TarBuilder, ZipBuilder, build_stored_zip, build_zip, compress_deflate_at_level, compress_gzip, generate_csv,
    random_bytes,
};
use crate::support::*;

const STORED_METHOD: u16 = 0;
const DEFLATE_METHOD: u16 = 8;
const GZIP_HEADER_LEN: usize = 10;

/// Decodes one gzip member, and asserts that no bytes follow it.
fn decode_gzip_member(bytes: &[u8]) -> Vec<u8> {
    let mut decoder = flate2::bufread::GzDecoder::new(bytes);
    let mut output = Vec::new();
    decoder.read_to_end(&mut output).unwrap();
    assert_eq!(decoder.into_inner(), b"", "expected exactly one gzip member");
    output
}

/// Decodes one Zstandard frame, and asserts that no bytes follow it.
fn decode_zstd_frame(bytes: &[u8]) -> Vec<u8> {
    assert_eq!(zstd::zstd_safe::find_frame_compressed_size(bytes), Ok(bytes.len()), "expected exactly one frame");
    zstd::decode_all(bytes).unwrap()
}

fn decode_files(files: FileMap, decode: fn(&[u8]) -> Vec<u8>) -> FileMap {
    files.into_iter().map(|(key, bytes)| (key, decode(&bytes))).collect()
}

/// Builds a zip whose only member is stored with an incorrect CRC-32.
fn build_zip_with_wrong_crc(name: &str, data: &[u8]) -> Vec<u8> {
    ZipBuilder::default().add_raw(name, STORED_METHOD, data, 1, data.len()).finish()
}

/// Asserts that the command fails with `--memory 64MiB`, and succeeds with the value in that failure's hint.
#[track_caller]
pub fn assert_first_memory_hint_is_sufficient(build_command: impl Fn() -> TestCommand) -> ProcessOutput {
    let summary = build_command().args(["--memory", "64MiB"]).assert_exit_code(1).format_summary();
    let (_, hint) = summary.split_once("needs --memory ").unwrap_or_else(|| panic!("no memory hint in {summary}"));
    let hinted_size: String = hint.chars().take_while(char::is_ascii_alphanumeric).collect();
    build_command().args(["--memory", &hinted_size]).assert_success()
}

#[test]
fn each_member_is_compressed_as_one_gzip_member_or_zstd_frame() {
    let csv = generate_csv(1, 2_500_000);
    let binary = random_bytes(2, MIB);
    let archive = TarBuilder::default().add_file("x/a.csv", &csv).add_file("b.bin", &binary).add_file("empty", "");
    let bucket = TestBucket::create();
    bucket.put_object("a.tar", archive.finish());
    for (format, suffix, decode) in
        [("gzip", "gz", decode_gzip_member as fn(&[u8]) -> _), ("zstd", "zst", decode_zstd_frame)]
    {
        let dest = format!("{format}/");
        bucket.build_expand_command("a.tar", &dest).args(["--to", format]).assert_success();
        let members = [("x/a.csv", &csv[..]), ("b.bin", &binary), ("empty", b"")];
        let expected = build_file_map(members.map(|(name, bytes)| (format!("{name}.{suffix}"), bytes)));
        assert_files_equal(&decode_files(bucket.read_outputs(&dest), decode), &expected);
    }
}

#[test]
fn members_with_a_compression_suffix_are_not_compressed_again() {
    let members = build_file_map(["a.gz", "b.TGZ", "c.zst", "d.bz2"].map(|name| (name, "content")));
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", build_zip(&members));
    bucket.build_expand_command("a.zip", "out/").args(["--to", "gzip"]).assert_success();
    assert_files_equal(&bucket.read_outputs("out/"), &members);
}

#[test]
fn deflated_zip_member_is_copied_into_gzip_and_its_crc_is_verified() {
    let data = generate_csv(3, 300_000);
    let deflated = compress_deflate_at_level(9, &data);
    let crc = crc32fast::hash(&data);
    let padded = [&deflated[..], b"\0\0\0"].concat();
    let archive = ZipBuilder::default()
        .add_raw("good.csv", DEFLATE_METHOD, &deflated, crc, data.len())
        .add_raw("bad.csv", DEFLATE_METHOD, &deflated, crc ^ 1, data.len())
        .add_raw("padded.csv", DEFLATE_METHOD, &padded, crc, data.len())
        .add_stored("stored.csv", &data)
        .add_deflated("inner.csv.gz", compress_gzip(&data));
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", archive.finish());
    let command = bucket.build_expand_command("a.zip", "out/").args(["--to", "gzip"]);
    command.assert_exit_code(1).assert_stderr_contains("bad.csv");

    let outputs = bucket.read_outputs("out/");
    assert_eq!(outputs["good.csv.gz"][GZIP_HEADER_LEN..][..deflated.len()], deflated);
    let expected = ["good.csv.gz", "padded.csv.gz", "stored.csv.gz", "inner.csv.gz"].map(|key| (key, &data));
    assert_files_equal(&decode_files(outputs, decode_gzip_member), &build_file_map(expected));
}

#[test]
fn each_csv_split_file_has_the_header_and_complete_records() {
    const HEADER: &str = "id;note;part\r\n";
    const SPLIT_SIZE: usize = 200_000;
    let rows: Vec<_> = (0..30_000).map(|id| format!("{id};\"line\r\none; \"\"{id}\"\"\";5\" pipe\r\n")).collect();
    let bucket = TestBucket::create();
    bucket.put_object("a.csv.gz", compress_gzip(format!("{HEADER}{}", rows.concat())));
    let command = bucket.build_expand_command("a.csv.gz", "out/");
    command.args(["--split-size", &SPLIT_SIZE.to_string(), "--to", "gzip"]).assert_success();

    let mut expected_texts = vec![HEADER.to_owned()];
    for row in &rows {
        if expected_texts.last().unwrap().len() + row.len() > SPLIT_SIZE {
            expected_texts.push(HEADER.to_owned());
        }
        expected_texts.last_mut().unwrap().push_str(row);
    }
    let expected = expected_texts.iter().zip(1..).map(|(text, number)| (format!("a-{number:05}.csv.gz"), text));
    assert_files_equal(&decode_files(bucket.read_outputs("out/"), decode_gzip_member), &build_file_map(expected));
}

#[test]
fn json_and_log_members_are_split_at_record_boundaries_and_binary_members_are_not_split() {
    let bucket = TestBucket::create();
    let members = [
        ("a.json", r#"[{"a":"],"},{"a":[1,2]},{"a":3}]"#),
        ("b.jsonl", "{\"a\":1}\n{\"a\":\"a long record, alone\"}\n{\"a\":3}\n"),
        ("c.log", "\"one line\nanother line\nend"),
        ("d.png", "not text, so it is never split"),
    ];
    bucket.put_object("a.zip", build_zip(members));
    bucket.build_expand_command("a.zip", "out/").args(["--split-size", "22"]).assert_success();
    let expected = [
        ("a-00001.json", r#"[{"a":"],"}]"#),
        ("a-00002.json", r#"[{"a":[1,2]},{"a":3}]"#),
        ("b-00001.jsonl", "{\"a\":1}\n"),
        ("b-00002.jsonl", "{\"a\":\"a long record, alone\"}\n"),
        ("b-00003.jsonl", "{\"a\":3}\n"),
        ("c-00001.log", "\"one line\n"),
        ("c-00002.log", "another line\nend"),
        members[3],
    ];
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map(expected));
}

#[test]
fn split_files_of_a_corrupt_member_are_deleted() {
    let bucket = TestBucket::create();
    bucket.put_object("a.zip", build_zip_with_wrong_crc("a.log", &generate_csv(4, 3 * MIB)));
    let command = bucket.build_expand_command("a.zip", "out/").args(["--split-size", "500KiB"]);
    command.assert_exit_code(1).assert_stderr_contains("CRC");
    assert_files_equal(&bucket.read_outputs("out/"), &FileMap::new());
}

#[test]
fn corrupt_new_version_replaces_no_split_file() {
    let bucket = TestBucket::create();
    let build_command = || bucket.build_expand_command("a.zip", "out/").args(["--split-size", "1MB"]);
    bucket.put_object("a.zip", build_stored_zip([("a.log", generate_csv(7, 3 * MIB))]));
    build_command().assert_success();
    let previous_outputs = bucket.read_outputs("out/");

    let new_data = generate_csv(6, 3 * MIB);
    bucket.put_object("a.zip", build_zip_with_wrong_crc("a.log", &new_data));
    build_command().assert_exit_code(1);
    assert_files_equal(&bucket.read_outputs("out/"), &previous_outputs);

    bucket.put_object("a.zip", build_stored_zip([("a.log", &new_data)]));
    build_command().assert_success();
    assert!(bucket.read_outputs("out/").into_values().flatten().eq(new_data));
}

#[test]
fn resumed_run_completes_the_split_files() {
    let bucket = TestBucket::create_simulated();
    let data = generate_csv(8, 3 * MIB);
    bucket.put_object("a.zip", build_stored_zip([("a.log", &data)]));
    let build_command = || bucket.build_expand_command("a.zip", "out/").args(["--split-size", "700KB"]);
    let fault = bucket.server().inject_fault(match_request(Operation::PutObject, "a-00003.log"), Fault::BlockRequest);
    let mut process = build_command().spawn();
    process.wait_for_fault(&fault);
    process.terminate().assert_exit_code(75);
    fault.discard_requests();
    build_command().assert_success();
    assert!(bucket.read_outputs("out/").into_values().flatten().eq(data));
}

#[test]
fn rerun_writes_only_the_missing_split_file() {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("a.zip", build_zip([("a.log", generate_csv(5, 100_000))]));
    let build_command = || bucket.build_expand_command("a.zip", "out/").args(["--split-size", "30000"]);
    build_command().assert_success();
    let expected = bucket.read_outputs("out/");
    assert_eq!(expected.len(), 4);

    bucket.delete_object("out/a-00003.log");
    bucket.server().take_request_log();
    build_command().assert_success();
    assert_files_equal(&bucket.read_outputs("out/"), &expected);
    let written_keys: Vec<_> = (bucket.server().take_request_log().into_iter())
        .filter(|request| request.operation == Operation::PutObject && request.status == 200)
        .map(|request| request.key)
        .filter(|key| key.ends_with(".log"))
        .collect();
    assert_eq!(written_keys, ["out/a-00003.log"]);
}

#[test]
fn json_lines_output_preserves_the_digits_of_numbers() {
    let bucket = TestBucket::create();
    let json = "[\n {\"id\": 12345678901234567890123, \"s\": \"a \\\" b\"},\n {\"p\": [1.10, 2]}\n]\n";
    bucket.put_object("in/a.json", json);
    bucket.build_expand_command("in/", "out/").args(["--to", "jsonl"]).assert_success();
    let expected = "{\"id\":12345678901234567890123,\"s\":\"a \\\" b\"}\n{\"p\":[1.10,2]}\n";
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("a.jsonl", expected)]));
}

#[test]
fn records_option_selects_a_nested_array() {
    let bucket = TestBucket::create();
    bucket.put_object("response.json", r#"{"count": 2, "data": {"trains": [{"n": 1}, {"n": 2}]}}"#);
    let command = bucket.build_expand_command("response.json", "out/");
    command.args(["--to", "jsonl", "--records", "data.trains"]).assert_success();
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("response.jsonl", "{\"n\":1}\n{\"n\":2}\n")]));
}

#[test]
fn truncated_json_fails_with_its_line_and_writes_nothing() {
    let bucket = TestBucket::create();
    bucket.put_object("truncated.json", "[\n{\"n\": 1},\n{\"n\": 2}");
    let command = bucket.build_expand_command("truncated.json", "out/").args(["--to", "jsonl"]);
    command.assert_exit_code(1).assert_stderr_contains("line 3 is not valid JSON");
    assert_files_equal(&bucket.read_outputs("out/"), &FileMap::new());
}

#[test]
fn splitting_fails_if_the_member_ends_inside_a_value() {
    let cases = [
        ("a.json", r#"[{"a":1},{"a":2},{"a""#),
        ("a.json", r#"[{"a":1},{"a":2}"#),
        ("a.jsonl", "{\"a\":1}\n{\"a\":\"x"),
        ("a.csv", "a,b\n1,x\n2,\"y\n3,z\n"),
    ];
    for (name, text) in cases {
        let fixture = ExpandFixture::with_s3_dest("a.zip");
        fixture.upload_source(build_zip([(name, text)]));
        fixture.build_expand_command().args(["--split-size", "10"]).assert_failure(ErrorKind::Corrupt);
        fixture.assert_outputs(&FileMap::new());
    }
}

#[test]
fn converting_a_member_again_deletes_its_obsolete_split_files() {
    let bucket = TestBucket::create();
    let build_command = || bucket.build_expand_command("a.zip", "out/");
    let removed_member_output = ("removed-00001.csv", "n\n0\n");
    bucket.put_object("a.zip", build_zip([("t.csv", "n\n1\n2\n3\n"), ("removed.csv", "n\n0\n")]));
    build_command().args(["--split-size", "4"]).assert_success();
    assert_eq!(bucket.read_outputs("out/").len(), 4);

    bucket.put_object("a.zip", build_zip([("t.csv", "n\n3\n")]));
    build_command().args(["--split-size", "4"]).assert_success();
    assert_files_equal(
        &bucket.read_outputs("out/"),
        &build_file_map([("t-00001.csv", "n\n3\n"), removed_member_output]),
    );

    build_command().assert_success();
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("t.csv", "n\n3\n"), removed_member_output]));
}

#[test]
fn splitting_an_expanded_stream_deletes_its_unsplit_output() {
    for fixture in ExpandFixture::iter_dests("t.csv.gz") {
        fixture.upload_source(compress_gzip("n\n1\n2\n")).assert_expand_succeeds(&[]);
        fixture.assert_expand_succeeds(&["--split-size", "4"]);
        fixture.assert_complete(&build_file_map([("t-00001.csv", "n\n1\n"), ("t-00002.csv", "n\n2\n")]));
    }
}

#[test]
fn converting_an_expanded_stream_keeps_its_earlier_output_until_prune() {
    for fixture in ExpandFixture::iter_dests("t.csv.gz") {
        fixture.upload_source(compress_gzip("n\n1\n")).assert_expand_succeeds(&[]);
        fixture.assert_expand_succeeds(&["--to", "zstd"]).assert_stderr_contains("kept t.csv");
        fixture.assert_expand_succeeds(&["--to", "zstd", "--prune"]);
        assert_eq!(fixture.read_outputs().into_keys().collect::<Vec<_>>(), ["t.csv.zst"]);
    }
}

#[test]
fn first_memory_hint_for_a_long_record_is_sufficient() {
    let long_value = "x".repeat(20 * MIB);
    let bucket = TestBucket::create();
    bucket.put_object("a.json", format!(r#"[{{"a":"{long_value}"}}]"#));
    assert_first_memory_hint_is_sufficient(|| bucket.build_expand_command("a.json", "json/").args(["--to", "jsonl"]));
    assert!(bucket.get_object("json/a.jsonl").unwrap() == format!("{{\"a\":\"{long_value}\"}}\n").as_bytes());

    bucket.put_object("a.csv", format!("id,note\n1,a\n2,\"{long_value}\n\"\n3,b\n"));
    assert_first_memory_hint_is_sufficient(|| {
        bucket.build_expand_command("a.csv", "csv/").args(["--split-size", "1MiB"])
    });
    assert_eq!(bucket.list_keys("csv/a-"), ["csv/a-00001.csv", "csv/a-00002.csv", "csv/a-00003.csv"]);
}

//! The contents of stdout and stderr.

use serde_json::json;

use crate::support::fixtures::{ZipBuilder, build_zip, compress_gzip};
use crate::support::*;

#[test]
fn json_events_keep_their_released_fields() {
    let bucket = TestBucket::create_simulated();
    let archive = ZipBuilder::default().add_stored("x/y.csv", "12345").finish();
    bucket.put_object("a.zip", &archive);
    let mut lines = bucket.build_expand_command("a.zip", "out/").arg("--json").assert_success().parse_json_lines();
    assert!(lines[2]["seconds"].take().is_f64());
    let source = "s3://bucket/a.zip";
    let expected_lines = [
        json!({
            "event": "member", "source": source, "member": "x/y.csv", "key": "x/y.csv", "size": 5,
            "outcome": "created",
        }),
        json!({
            "event": "archive", "source": source, "source_size": archive.len(), "format": "zip", "status": "expanded",
            "written": 1, "bytes": 5, "unchanged": 0, "skipped": 0, "failed": 0, "stale": 0, "pruned": 0,
            "manifest": "s3://bucket/out/_s3unpack/bucket/a.zip.manifest.jsonl",
        }),
        json!({
            "event": "summary", "archives": 1, "skipped_objects": 0, "failed_archives": 0, "stopped": false,
            "written": 1, "bytes": 5, "unchanged": 0, "skipped": 0, "failed": 0, "stale": 0, "pruned": 0,
            "seconds": null,
        }),
    ];
    assert_eq!(lines, expected_lines);

    let listing = bucket.build_command().args(["ls", source, "--json"]).assert_success().parse_json_lines();
    assert_eq!(
        listing,
        [json!({"source": source, "member": "x/y.csv", "kind": "file", "size": 5, "crc32": "cbf53a1c"})]
    );

    let command = bucket.build_expand_command("a.zip", "other/").args(["--json", "--strip-components=2"]);
    let warning = command.run().find_events("warning").remove(0);
    assert_eq!(warning, json!({"event": "warning", "source": source, "message": warning["message"].as_str().unwrap()}));
}

#[test]
fn json_reports_failed_members_and_archives() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let archive = ZipBuilder::default().add_stored("good.csv", "12345").add_raw("bad.csv", 0, b"x", 1, 1).finish();
    let lines =
        fixture.upload_source(archive).build_expand_command().arg("--json").assert_exit_code(1).parse_json_lines();
    let find_line = |field: &str, value: &str| lines.iter().find(|line| line[field] == value).expect(value);

    let valid = find_line("member", "good.csv");
    assert!(valid["outcome"] == "created" && valid["key"] == "good.csv" && valid["size"] == 5, "{valid}");
    let corrupt = find_line("member", "bad.csv");
    assert!(corrupt["outcome"] == "failed" && corrupt["error"]["kind"] == "corrupt", "{corrupt}");
    assert!(corrupt["error"].as_object().unwrap().keys().eq(["hint", "kind", "message"]), "{corrupt}");
    let archive = find_line("event", "archive");
    assert!(archive["status"] == "failed" && archive["source"] == fixture.source_url(), "{archive}");
    assert!(archive["written"] == 1 && archive["failed"] == 1 && archive["manifest"].is_null(), "{archive}");
}

#[test]
fn json_reports_a_fatal_error_on_stdout() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "a")]));
    let build_inspect_command = |name: &str| fixture.bucket.build_command().args([name, &fixture.source_url()]);
    for command in [
        fixture.build_expand_command().args(["--json", "--password-file=absent"]),
        fixture.build_expand_command().args(["--memory=absent", "--json"]),
        fixture.build_expand_command().arg("--memory=absent").env("S3UNPACK_JSON", "yes"),
        build_inspect_command("ls").args(["--json", "--password-file=absent"]),
        build_inspect_command("verify").args(["--json", "--password-file=absent"]),
    ] {
        let lines = command.assert_exit_code(2).assert_stderr_contains("absent").parse_json_lines();
        let [line] = &lines[..] else { panic!("expected one line, got {lines:?}") };
        assert!(line["event"] == "error" && line["error"]["kind"] == "usage", "{line}");
        assert!(line["error"]["message"].as_str().unwrap().contains("absent"), "{line}");
    }
}

#[test]
fn json_escapes_c1_controls_and_bidirectional_overrides() {
    let name = "a\u{9b}31m\u{202e}.csv";
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([(name, "1")]));
    let build_inspect_command = |name: &str| fixture.bucket.build_command().args([name, &fixture.source_url()]);
    for command in [fixture.build_expand_command(), build_inspect_command("ls"), build_inspect_command("verify")] {
        let output = command.arg("--json").run();
        assert!(output.stdout.is_ascii(), "{}", output.format_summary());
        assert!(output.parse_json_lines().iter().any(|line| line["member"] == name), "{}", output.format_summary());
    }
}

#[test]
fn redirected_output_has_no_control_sequences() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("../\x1b[2Jx", "x"), ("a", "a")]));
    let output = fixture.build_expand_command().assert_exit_code(1);
    assert!(!(output.get_stdout_text() + &output.stderr).contains(['\x1b', '\r']), "{}", output.format_summary());
}

#[test]
fn long_member_names_are_truncated_on_stderr() {
    for character in ["x", "\u{1}"] {
        let mut builder = tar::Builder::new(Vec::new());
        for index in 0..20 {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            builder.append_data(&mut header, format!("{index}{}", character.repeat(1_000_000)), &[][..]).unwrap();
        }
        let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
        fixture.upload_source(compress_gzip(builder.into_inner().unwrap()));
        let output = fixture.build_expand_command().assert_exit_code(1).assert_stderr_contains("bytes omitted");
        assert!(output.stderr.len() < 256 << 10, "stderr has {} bytes", output.stderr.len());
    }
}

#[test]
fn dry_run_prints_planned_deletions_on_stdout() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a.csv", "1"), ("removed.csv", "1")])).build_expand_command().assert_success();
    fixture.upload_source(build_zip([("a.csv", "2")]));
    let output = fixture.build_expand_command().args(["--dry-run", "--prune", "--delete-source"]).assert_success();
    let stdout = output.get_stdout_text();
    for url in [format!("{}removed.csv", fixture.dest_url()), fixture.source_url()] {
        assert!(stdout.contains(&format!("would delete {url}\n")), "{stdout}");
    }
    output.assert_stderr_contains("1 object would be written").assert_stderr_contains("1 would be pruned");
    fixture.assert_outputs(&build_file_map([("a.csv", "1"), ("removed.csv", "1")]));
    assert!(fixture.has_source());
}

//! Snapshots of the main error messages, as a user sees them on stderr.

use crate::support::fixtures::{ZipBuilder, build_tar, build_zip, compress_gzip, corrupt_gzip_crc};
use crate::support::*;

/// Runs `command` and compares its exit code and stderr with the snapshot `name`.
fn assert_message(name: &str, command: TestCommand) {
    let output = command.run();
    let filters = vec![(r"in \d+\.\d\d s", "in [SECONDS] s"), (r"127\.0\.0\.1:\d+", "[ENDPOINT]")];
    insta::with_settings!({ filters => filters, omit_expression => true }, {
        insta::assert_snapshot!(name, format!("exit code {}\n{}", output.exit_code, output.stderr));
    });
}

fn create_bucket_with_object(key: &str, data: impl AsRef<[u8]>) -> TestBucket {
    let bucket = TestBucket::create_simulated();
    bucket.put_object(key, data);
    bucket
}

#[test]
fn invalid_source_messages_match_the_snapshot() {
    let zip = build_zip([("x.csv", "1")]);
    for (name, key, data) in [
        ("not_an_archive", "a.csv", b"id,name\n1,a\n".to_vec()),
        ("html_named_zip", "a.zip", b"<html><body>Access denied</body></html>".to_vec()),
        ("empty_source", "a.zip", Vec::new()),
        ("truncated_zip", "a.zip", zip[..zip.len() - 30].to_vec()),
        ("zip_checksum_mismatch", "a.zip", ZipBuilder::default().add_raw("x.csv", 0, b"1", 1, 1).finish()),
        ("gzip_checksum_mismatch", "a.csv.gz", corrupt_gzip_crc(compress_gzip("1"))),
        ("tar_without_end_marker", "a.tar", build_tar([("x.csv", "1")])[..1024].to_vec()),
        ("member_outside_dest", "a.zip", build_zip([("../x.csv", "1")])),
    ] {
        assert_message(name, create_bucket_with_object(key, data).build_expand_command(key, "out/"));
    }
}

#[test]
fn failed_job_messages_match_the_snapshot() {
    let bucket = create_bucket_with_object("a.zip", build_zip([("x.csv", "12345")]));
    assert_message("missing_source", bucket.build_expand_command("absent.zip", "out/"));
    assert_message("output_limit", bucket.build_expand_command("a.zip", "limited/").arg("--max-output=2"));
    assert_message("missing_member", bucket.build_command().args(["cat", "s3://bucket/a.zip", "y.csv"]));

    bucket.put_object("out/x.csv", "another writer's content");
    assert_message("conflict", bucket.build_expand_command("a.zip", "out/"));

    let matcher = RequestMatcher::from_operation(Operation::GetObject).with_key("a.zip").without_match_limit();
    bucket.server().inject_fault(matcher, Fault::ACCESS_DENIED);
    assert_message("access_denied", bucket.build_expand_command("a.zip", "denied/"));
}

#[test]
fn usage_error_messages_match_the_snapshot() {
    let bucket = TestBucket::create_simulated();
    assert_message("invalid_url", bucket.build_command().args(["expand", "htps://user:pw@host/a.zip?sig=1", "out"]));
    assert_message("invalid_source_prefix", bucket.build_expand_command("in/", "out/").arg("--source-prefix=/in/"));
    assert_message("source_inside_dest", bucket.build_expand_command("out/in/", "out/"));
}

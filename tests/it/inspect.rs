//! `ls`, `cat` and `verify`, which read an archive without expanding it.

use std::io::Read;
use std::process::Stdio;

use crate::support::fixtures::{
    TarBuilder, ZipBuilder, build_archive, build_stored_zip, build_tar, build_zip, compress_gzip,
    compress_gzip_at_level, corrupt_gzip_crc, generate_small_files, random_bytes,
};
use crate::support::{ExpandFixture, FileMap, MIB, TestBucket, TestCommand, build_file_map};

const ARCHIVE_NAMES: [&str; 3] = ["a.zip", "a.tar", "a.tar.gz"];

fn build_command(subcommand: &str, fixture: &ExpandFixture) -> TestCommand {
    fixture.bucket.build_command().args([subcommand, &fixture.source_url()])
}

fn upload_archive(name: &str, archive: Vec<u8>) -> ExpandFixture {
    let fixture = ExpandFixture::with_bucket(TestBucket::create(), name);
    fixture.upload_source(archive);
    fixture
}

/// Uploads a zip of 20 MB to the simulator, which counts the fetched bytes.
fn upload_large_zip() -> (ExpandFixture, FileMap) {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = build_file_map((0..40).map(|index| (format!("{index}.bin"), random_bytes(index, 500_000))));
    fixture.upload_source(build_stored_zip(&members));
    (fixture, members)
}

/// Runs `cat` on `archive`, with `member` as its MEMBER argument if there is one.
fn cat_member(name: &str, archive: Vec<u8>, member: Option<&str>) -> String {
    build_command("cat", &upload_archive(name, archive)).args(member).assert_success().get_stdout_text()
}

#[test]
fn ls_prints_names_and_sizes_in_archive_order() {
    let members = generate_small_files(1, 30);
    for name in ARCHIVE_NAMES {
        let fixture = upload_archive(name, build_archive(name, &members));
        let listing = build_command("ls", &fixture).assert_success().get_stdout_text();
        assert_eq!(listing.lines().count(), members.len(), "{listing}");
        for (line, (path, data)) in listing.lines().zip(&members) {
            assert!(line.ends_with(path) && line.contains(&data.len().to_string()), "expected {path}, got {line}");
        }
        let command = build_command("ls", &fixture).args(["--json", "--include", "d1/f001.csv"]);
        let rows = command.assert_success().parse_json_lines();
        assert_eq!(rows.len(), 1);
        assert_eq!(rows[0]["member"], "d1/f001.csv");
        assert_eq!(rows[0]["size"], 137);
    }
}

#[test]
fn ls_fetches_only_the_central_directory_of_a_zip() {
    let (fixture, members) = upload_large_zip();
    assert_eq!(build_command("ls", &fixture).assert_success().get_stdout_text().lines().count(), members.len());
    assert!(fixture.count_fetched_bytes() < 2 * MIB, "{} bytes", fixture.count_fetched_bytes());
}

#[test]
fn ls_escapes_control_characters() {
    let fixture = upload_archive("a.zip", build_zip([("a\x1b[2J\nb.csv", "x")]));
    let listing = build_command("ls", &fixture).assert_success().get_stdout_text();
    assert!(!listing.contains('\x1b') && listing.lines().count() == 1, "{listing:?}");
}

#[test]
fn cat_writes_the_named_member_or_fails() {
    let members = generate_small_files(1, 9);
    for name in ARCHIVE_NAMES {
        let fixture = upload_archive(name, build_archive(name, &members));
        assert_eq!(build_command("cat", &fixture).arg("d1/f004.csv").assert_success().stdout, members["d1/f004.csv"]);
        let output = build_command("cat", &fixture).arg("absent.csv").assert_exit_code(1);
        assert!(output.assert_stderr_contains("absent.csv").stdout.is_empty());
    }
}

#[test]
fn cat_requires_a_name_only_for_several_members() {
    assert_eq!(cat_member("a.csv.gz", compress_gzip("only"), None), "only");
    assert_eq!(cat_member("a.zip", build_zip([("a", "only")]), None), "only");
    let output = build_command("cat", &upload_archive("a.zip", build_zip([("a", "1"), ("b", "2")]))).run();
    assert!(output.exit_code != 0 && output.stdout.is_empty(), "{}", output.format_summary());
}

#[test]
fn cat_does_not_treat_the_name_as_a_glob() {
    let archive = build_zip([("a1.csv", "glob"), ("a[1].csv", "literal")]);
    assert_eq!(cat_member("a.zip", archive, Some("a[1].csv")), "literal");
}

#[test]
fn cat_follows_a_hard_link() {
    let archive = TarBuilder::default().add_file("a", "shared").add_hard_link("b", "a").finish();
    assert_eq!(cat_member("a.tar", archive, Some("b")), "shared");
}

#[test]
fn cat_resolves_a_duplicate_name_as_expand_does() {
    let members = [("a", "first"), ("a", "second")];
    assert_eq!(cat_member("a.zip", build_zip(members), Some("a")), "first");
    assert_eq!(cat_member("a.tar", build_tar(members), Some("a")), "second");
}

#[test]
fn cat_fetches_only_the_central_directory_and_the_member() {
    let (fixture, members) = upload_large_zip();
    assert!(build_command("cat", &fixture).arg("20.bin").assert_success().stdout == members["20.bin"]);
    assert!(fixture.count_fetched_bytes() < 3 * MIB, "{} bytes", fixture.count_fetched_bytes());
}

#[test]
fn closed_pipe_ends_cat_and_ls_without_an_error() {
    let large_stream = upload_archive("a.gz", compress_gzip_at_level(0, random_bytes(1, 4 * MIB)));
    let large_listing = upload_archive("a.zip", build_stored_zip((0..5000).map(|index| (format!("{index:060}"), ""))));
    for (subcommand, fixture) in [("cat", large_stream), ("ls", large_listing)] {
        let mut command = build_command(subcommand, &fixture).into_command();
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(0), "{subcommand}");
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{subcommand}");
    }
}

#[test]
fn full_disk_fails_cat_and_ls() {
    let fixture = upload_archive("a.zip", build_zip([("a", "1")]));
    for subcommand in ["cat", "ls"] {
        let Ok(full_device) = std::fs::File::options().write(true).open("/dev/full") else { return };
        let output = build_command(subcommand, &fixture).into_command().stdout(full_device).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{subcommand}");
    }
}

#[test]
fn checksum_mismatch_fails_cat_and_verify() {
    for (name, archive) in [
        ("a.zip", ZipBuilder::default().add_raw("m.csv", 0, b"data", 1, 4).finish()),
        ("m.csv.gz", corrupt_gzip_crc(compress_gzip("data"))),
        ("a.tar.gz", corrupt_gzip_crc(compress_gzip(build_tar([("m.csv", "data"), ("n.csv", "more")])))),
    ] {
        let fixture = upload_archive(name, archive);
        build_command("cat", &fixture).arg("m.csv").assert_exit_code(1).assert_stderr_contains(name);
        build_command("verify", &fixture).assert_exit_code(1).assert_stderr_contains(name);
    }
}

#[test]
fn verify_reports_every_corrupt_member() {
    let builder = ZipBuilder::default().add_raw("one.csv", 0, b"1", 1, 1).add_stored("ok", "x");
    let fixture = upload_archive("a.zip", builder.add_raw("two.csv", 0, b"2", 1, 1).finish());
    let output = build_command("verify", &fixture).assert_exit_code(1);
    output.assert_stderr_contains("one.csv").assert_stderr_contains("two.csv");
}

#[test]
fn verify_accepts_valid_archives_and_writes_nothing() {
    let fixture = ExpandFixture::with_s3_dest("");
    for name in ARCHIVE_NAMES {
        fixture.bucket.put_object(&format!("in/{name}"), build_archive(name, &generate_small_files(1, 9)));
    }
    build_command("verify", &fixture).assert_success();
    assert!(fixture.server().get_request_log().iter().all(|request| !request.operation.is_write()));
}

#[test]
fn truncated_tar_fails_ls_and_verify() {
    let fixture = upload_archive("a.tar", build_tar([("a", random_bytes(1, 5000))])[..3000].to_vec());
    build_command("ls", &fixture).assert_exit_code(1).assert_stderr_contains("a.tar");
    build_command("verify", &fixture).assert_exit_code(1).assert_stderr_contains("a.tar");
}

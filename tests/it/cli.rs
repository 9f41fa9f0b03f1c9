//! Arguments, environment variables and exit codes.

mod messages;
mod output;
mod shutdown;

use crate::support::fixtures::{build_zip, compress_gzip};
use crate::support::*;

fn run_and_get_stdout(arguments: &[&str]) -> String {
    TestCommand::from_s3unpack_binary().args(arguments).assert_success().get_stdout_text()
}

#[test]
fn help_lists_the_subcommands_with_examples() {
    let help = run_and_get_stdout(&["--help"]);
    for name in ["expand", "ls", "cat", "verify"] {
        assert!(help.contains(name), "{help}");
        let subcommand_help = run_and_get_stdout(&[name, "--help"]);
        assert!(subcommand_help.contains(&format!("s3unpack {name} s3://")), "{subcommand_help}");
    }
    assert!(run_and_get_stdout(&["--version"]).contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn completion_scripts_include_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(run_and_get_stdout(&["completions", shell]).contains("strip-components"));
    }
}

#[test]
fn usage_error_exits_2_before_any_request() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "a")]));
    for (option, value) in [
        ("--memory", "lots"),
        ("--memory", "1"),
        ("--nested", "9"),
        ("--include", "["),
        ("--shard", "5/4"),
        ("--time-limit", "soon"),
        ("--key-template", "{unknown}"),
        ("--key-template", "../{path}"),
        ("--name-encoding", "klingon"),
        ("--source-prefix", "/in/"),
        ("--no-such-option", "1"),
    ] {
        let output = fixture.build_expand_command().args([option, value]).assert_exit_code(2);
        assert!(output.stdout.is_empty() && !output.stderr.is_empty(), "{}", output.format_summary());
    }
    let build_command = || fixture.bucket.build_command().arg("expand");
    build_command().arg(fixture.source_url()).assert_exit_code(2);
    build_command().args(["s3://", &fixture.dest_url()]).assert_exit_code(2);
    build_command().args([fixture.source_url(), fixture.bucket.endpoint()]).assert_exit_code(2);
    fixture.bucket.build_expand_command("in/", "out/").args(["--source-prefix=in/", "--etag=e"]).assert_exit_code(2);
    assert_eq!(fixture.server().get_request_log().len(), 0);
}

#[test]
fn usage_error_omits_the_credentials_and_query_of_a_url() {
    let directory = tempfile::tempdir().unwrap();
    let build_command = || TestCommand::from_s3unpack_binary().current_dir(&directory);
    for url in ["htps://127.0.0.1/a.zip?X-Amz-Signature=SECRET", "http://SECRET:SECRET@127.0.0.1:99999/a.zip"] {
        for command in [
            build_command().args(["expand", url, "out", "--json"]),
            build_command().args(["expand", "a.zip", "out", url]),
            build_command().args(["expand", "a.zip", "out", &format!("--state={url}")]),
            build_command().args(["expand", "a.zip", "out", "--source-prefix", url]),
            build_command().args(["expand", "a.zip", "out", "--region", url]),
            build_command().args(["expand", "a.zip", "out"]).env("S3UNPACK_NOTIFY", url),
            build_command().arg("ls").env("S3UNPACK_SOURCE", url),
            build_command().arg(url),
        ] {
            let output = command.assert_exit_code(2);
            assert!(!(output.get_stdout_text() + &output.stderr).contains("SECRET"), "{}", output.format_summary());
        }
    }
}

#[test]
fn missing_source_exits_1_with_its_name() {
    let bucket = TestBucket::create();
    let directory = tempfile::tempdir().unwrap();
    bucket.build_expand_command("in/absent.zip", "out/").assert_exit_code(1).assert_stderr_contains("in/absent.zip");
    let local_command = bucket.build_command().current_dir(&directory).args(["expand", "absent.zip", "out"]);
    local_command.assert_exit_code(1).assert_stderr_contains("absent.zip");
    assert_eq!(bucket.list_keys(""), [""; 0]);
}

#[test]
fn non_archive_as_source_is_an_error() {
    let fixture = ExpandFixture::with_s3_dest("a.csv");
    fixture.upload_source("id,name\n1,a\n");
    fixture.build_expand_command().assert_exit_code(1).assert_stderr_contains("a.csv");
}

#[test]
fn variables_set_options_and_arguments_override_them() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("x/y/a.csv", "a"), ("x/y/b.txt", "b")]));
    (fixture.bucket.build_command().args(["expand", "--strip-components", "2"]))
        .env("S3UNPACK_SOURCE", fixture.source_url())
        .env("S3UNPACK_DEST", fixture.dest_url())
        .env("S3UNPACK_INCLUDE", "*.csv")
        .env("S3UNPACK_STRIP_COMPONENTS", "1")
        .env("S3UNPACK_DRY_RUN", "false")
        .env("S3UNPACK_MEMORY", "")
        .assert_success();
    fixture.assert_complete(&build_file_map([("a.csv", "a")]));
}

#[test]
fn source_prefix_with_a_prefix_as_source_writes_the_keys_of_its_events() {
    let bucket = TestBucket::create();
    for key in ["in/d=1/a.zip", "internal/b.zip"] {
        bucket.put_object(key, build_zip([("x.csv", key)]));
    }
    for source in ["in/d=1/", "internal/", "internal/b.zip"] {
        bucket.build_expand_command(source, "out/").arg("--source-prefix=in").assert_success();
    }
    assert_files_equal(&bucket.read_outputs("out/"), &build_file_map([("d=1/a/x.csv", "in/d=1/a.zip")]));
}

#[test]
fn no_restore_does_not_rewrite_a_deleted_output() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a.csv", "1"), ("b.csv", "2")])).build_expand_command().assert_success();
    fixture.delete_output("a.csv");
    fixture.build_expand_command().arg("--no-restore").assert_success();
    fixture.assert_outputs(&build_file_map([("b.csv", "2")]));
    fixture.build_expand_command().assert_success();
    fixture.assert_outputs(&build_file_map([("a.csv", "1"), ("b.csv", "2")]));
}

#[test]
fn denied_request_names_the_permission() {
    for (operation, permission) in [(Operation::GetObject, "s3:GetObject"), (Operation::PutObject, "s3:PutObject")] {
        let fixture = ExpandFixture::with_s3_dest("a.csv.gz");
        let matcher = RequestMatcher::from_operation(operation).without_match_limit();
        fixture.server().inject_fault(matcher, Fault::ACCESS_DENIED);
        fixture.upload_source(compress_gzip("a"));
        fixture.build_expand_command().assert_exit_code(1).assert_stderr_contains(permission);
    }
}

#[test]
fn password_is_never_printed_or_stored() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a", "a")]));
    let run_expand =
        |option| fixture.build_expand_command().arg(option).env("S3UNPACK_PASSWORD", "hunter2").assert_success();
    let texts = [
        run_expand("--json").format_summary(),
        run_expand("--help").get_stdout_text(),
        fixture.read_manifest().unwrap(),
        format!("{:?}", fixture.server().get_request_log()),
    ];
    assert!(texts.iter().all(|text| !text.contains("hunter2")));
}

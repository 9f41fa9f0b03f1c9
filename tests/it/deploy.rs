//! Tests `deploy/`: the Lambda package in AWS's emulator, and the template's policies on MinIO.

use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use crate::support::fixtures::{
    build_tar, build_zip, compress_gzip_at_level, corrupt_gzip_crc, generate_small_files, random_bytes,
};
use crate::support::*;

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn build_package_command() -> TestCommand {
    TestCommand::new(format!("{PROJECT_ROOT}/deploy/package"))
}

fn build_python_command() -> TestCommand {
    TestCommand::new(get_service_variable("S3UNPACK_TEST_PYTHON"))
}

fn find_free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// Returns the path of the runtime interface emulator in the aws-sam-cli package.
fn find_emulator_path() -> String {
    let output = build_python_command().args(["-c", "import samcli; print(samcli.__path__[0])"]).assert_success();
    let architecture = std::env::consts::ARCH.replace("aarch64", "arm64");
    format!("{}/local/rapid/aws-lambda-rie-{architecture}", output.get_stdout_text().trim())
}

#[test]
#[ignore = "needs Lambda's runtime interface emulator, curl, zip and unzip"]
fn package_runs_in_the_emulator() {
    let bucket = TestBucket::create();
    let directory = tempfile::tempdir().unwrap();
    let command = build_package_command().current_dir(&directory).args(["--output", "function.zip"]);
    command.arg("--binary").arg(LambdaHarness::get_binary_path()).assert_success();
    TestCommand::new("unzip").current_dir(&directory).arg("function.zip").assert_success();
    let address = find_free_address();
    let mut emulator = LambdaHarness::configure_command(TestCommand::new(find_emulator_path()), &bucket)
        .args(["--runtime-interface-emulator-address", &address, "--runtime-api-address", &find_free_address()])
        .arg(directory.path().join("bootstrap"))
        .spawn();
    emulator.wait_until(|| TcpStream::connect(&address).is_ok());

    let members = generate_small_files(1, 20);
    bucket.put_object("in/a.zip", build_zip(&members));
    let url = format!("http://{address}/2015-03-31/functions/function/invocations");
    let event = build_s3_notification(&bucket, &["in/a.zip"]).to_string();
    let response = TestCommand::new("curl").args(["-s", &url, "-d", &event]).run();
    emulator.terminate();
    assert_eq!(response.parse_json_lines()[0]["members"], 20, "{}", response.get_stdout_text());
    assert_files_equal(&bucket.read_outputs("out/a/"), &members);
}

#[test]
#[ignore = "needs binutils and zip"]
fn package_rejects_a_file_that_is_not_a_linux_executable() {
    let command = build_package_command().args(["--binary", &format!("{PROJECT_ROOT}/Cargo.toml")]);
    command.assert_exit_code(1).assert_stderr_contains("not a Linux executable");
    build_package_command().arg("--binary").assert_exit_code(2).assert_stderr_contains("usage");
}

/// A user on MinIO who has only the template's policies, for a new bucket.
struct PolicyUser {
    bucket: TestBucket,
    credentials: Value,
}

impl PolicyUser {
    /// `parameters` are the template's, as `NAME=VALUE`.
    fn create(parameters: &[&str]) -> Self {
        let bucket = TestBucket::create_at_endpoint(get_service_variable("S3UNPACK_TEST_ENDPOINT"));
        let output = (build_python_command().with_endpoint(&bucket.endpoint()).current_dir(PROJECT_ROOT))
            .args(["tests/it/deploy/policy_user.py", "deploy/template.yaml"])
            .args(["SourceBucket", "DestBucket"].map(|name| format!("{name}={}", bucket.name)))
            .args(parameters)
            .assert_success();
        Self { bucket, credentials: output.parse_json_lines().remove(0) }
    }

    fn build_expand_command(&self, source: &str, dest: &str) -> TestCommand {
        (self.bucket.build_expand_command(source, dest))
            .env("AWS_ACCESS_KEY_ID", self.credentials["id"].as_str().unwrap())
            .env("AWS_SECRET_ACCESS_KEY", self.credentials["secret"].as_str().unwrap())
    }
}

#[test]
#[ignore = "needs MinIO"]
fn policy_allows_expanding_resuming_and_rolling_back() {
    let user = PolicyUser::create(&[]);
    let bucket = &user.bucket;
    let members = merge_files(&generate_small_files(1, 20), &build_file_map([("big.bin", random_bytes(1, 96 * MIB))]));
    let archive = compress_gzip_at_level(0, build_tar(&members));
    bucket.put_object("incoming/a.tar.gz", &archive);
    let build_command = || user.build_expand_command("incoming/a.tar.gz", "expanded/a/").arg("--memory=48MiB");

    let mut first_run = build_command().spawn();
    first_run.wait_until(|| !bucket.list_open_uploads().is_empty());
    first_run.terminate().assert_exit_code(75);
    build_command().assert_success();
    assert_files_equal(&bucket.read_outputs("expanded/a/"), &members);

    bucket.put_object("incoming/corrupt.tar.gz", corrupt_gzip_crc(archive.clone()));
    bucket.put_object("incoming/truncated.tar.gz", &archive[..archive.len() / 2]);
    for source in ["incoming/corrupt.tar.gz", "incoming/truncated.tar.gz"] {
        let output = user.build_expand_command(source, "expanded/invalid/").assert_exit_code(1);
        assert!(!output.stderr.to_lowercase().contains("denied"), "{}", output.format_summary());
    }
    assert_eq!(bucket.list_keys("expanded/invalid/"), [""; 0]);
    assert_eq!(bucket.list_open_uploads(), [""; 0]);
}

#[test]
#[ignore = "needs MinIO"]
fn policy_denies_access_outside_its_prefixes() {
    let user = PolicyUser::create(&[]);
    for key in ["incoming/a.zip", "private/a.zip"] {
        user.bucket.put_object(key, build_zip([("x.csv", "1")]));
    }
    user.build_expand_command("private/a.zip", "expanded/").assert_exit_code(1).assert_stderr_contains("s3:GetObject");
    user.build_expand_command("incoming/a.zip", "elsewhere/").assert_exit_code(1);
    let command = user.build_expand_command("incoming/a.zip", "expanded/").arg("--delete-source");
    command.assert_exit_code(1).assert_stderr_contains("s3:DeleteObject");
    assert_eq!(user.bucket.read_outputs("").into_keys().filter(|key| !key.starts_with("expanded/")).count(), 2);
}

#[test]
#[ignore = "needs MinIO"]
fn policy_with_delete_source_allows_deleting_the_source() {
    let user = PolicyUser::create(&["DeleteSource=true"]);
    user.bucket.put_object("incoming/a.zip", build_zip([("x.csv", "1")]));
    user.build_expand_command("incoming/a.zip", "expanded/").arg("--delete-source").assert_success();
    assert!(user.bucket.list_keys("incoming/").is_empty());
}

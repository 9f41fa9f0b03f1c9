//! The credentials, region and endpoint of SOURCE and DEST, as the command line and the environment select them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::NamedTempFile;

use crate::support::{Fault, MockServer, Operation, RequestMatcher, Response, TestBucket, TestCommand, fixtures};

const ROLE_ARN: &str = "arn:aws:iam::111122223333:role/reader";

fn create_source_bucket() -> TestBucket {
    let bucket = TestBucket::create_simulated();
    bucket.put_object("in/a.csv.gz", fixtures::compress_gzip(b"data"));
    bucket
}

/// Returns the distinct pairs of access key and region that signed the requests for keys under `prefix`.
fn list_signers(bucket: &TestBucket, prefix: &str) -> Vec<String> {
    let parse_signer = |authorization: &str| {
        let scope: Vec<_> = authorization.split_once("Credential=").unwrap().1.split('/').collect();
        format!("{} {}", scope[0], scope[2])
    };
    let log = bucket.server().get_request_log().into_iter().filter(|request| request.key.starts_with(prefix));
    log.map(|request| parse_signer(&request.headers["authorization"])).collect::<BTreeSet<_>>().into_iter().collect()
}

fn create_temp_file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

/// Starts an STS mock that issues the access keys ROLE1, ROLE2 and so on, if the request has the external ID 7f3a.
fn start_sts_mock() -> MockServer {
    let server = MockServer::start().unwrap();
    let next_key_number = AtomicU32::new(1);
    let assume_role_handler = Fault::from_handler(move |_, request| {
        if !request.get_body_text().contains("ExternalId=7f3a") {
            let error = "<Code>AccessDenied</Code><Message>not authorized to perform: sts:AssumeRole</Message>";
            return Response::from_text(403, format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"));
        }
        let keys = format!(
            "<AccessKeyId>ROLE{}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>\
             <Expiration>2999-01-01T00:00:00Z</Expiration>",
            next_key_number.fetch_add(1, Ordering::Relaxed)
        );
        Response::from_xml(
            "AssumeRoleResponse",
            &format!("<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"),
        )
    });
    server.inject_fault(RequestMatcher::match_any().without_match_limit(), assume_role_handler);
    server
}

fn build_expand_command(bucket: &TestBucket) -> TestCommand {
    bucket.build_expand_command("in/a.csv.gz", "out/").env("AWS_ACCESS_KEY_ID", "AMBIENT")
}

#[test]
fn source_profile_overrides_environment_keys_for_the_source_only() {
    let bucket = create_source_bucket();
    let file = create_temp_file("[profile vendor]\naws_access_key_id=VENDOR\naws_secret_access_key=s\n");
    let args = ["--source-profile", "vendor", "--region", "eu-west-1", "--dest-region", "eu-north-1"];
    build_expand_command(&bucket).env("AWS_CONFIG_FILE", file.path()).args(args).assert_success();
    assert_eq!(list_signers(&bucket, "in/"), ["VENDOR eu-west-1"]);
    assert_eq!(list_signers(&bucket, "out/"), ["AMBIENT eu-north-1"]);
}

#[test]
fn unknown_profile_is_a_usage_error() {
    let bucket = create_source_bucket();
    build_expand_command(&bucket)
        .args(["--profile", "vendr"])
        .assert_exit_code(2)
        .assert_stderr_contains("no AWS profile named \"vendr\"");
    assert!(bucket.server().get_request_log().is_empty());
}

#[test]
fn dest_endpoint_overrides_the_environment_for_dest_only() {
    let source = create_source_bucket();
    let dest = TestBucket::create_simulated();
    let command = TestCommand::from_s3unpack_binary().args(["expand", "s3://bucket/in/a.csv.gz", "s3://bucket/out/"]);
    command
        .env("AWS_ENDPOINT_URL_S3", source.endpoint())
        .args(["--dest-endpoint-url", &dest.endpoint()])
        .assert_success();
    assert_eq!((source.list_keys("out/"), dest.get_object("out/a.csv")), (vec![], Some(b"data".to_vec())));
}

#[test]
fn role_is_assumed_again_when_its_token_expires() {
    let bucket = create_source_bucket();
    let sts = start_sts_mock();
    let expired_token_matcher = RequestMatcher::from_operation(Operation::PutObject)
        .with_predicate(|_, request| request.get_header("authorization").unwrap().contains("ROLE1"));
    bucket.server().inject_fault(expired_token_matcher.without_match_limit(), Fault::Reject(400, "ExpiredToken"));
    let args = ["--role-arn", ROLE_ARN, "--external-id", "7f3a"];
    build_expand_command(&bucket).env("AWS_ENDPOINT_URL_STS", sts.endpoint()).args(args).assert_success();
    assert_eq!(list_signers(&bucket, ""), ["ROLE1 us-east-1", "ROLE2 us-east-1"]);
    assert_eq!(sts.get_request_log().len(), 2);
}

#[test]
fn denied_assume_role_is_reported_with_a_hint() {
    let bucket = create_source_bucket();
    let sts = start_sts_mock();
    let command =
        build_expand_command(&bucket).env("AWS_ENDPOINT_URL_STS", sts.endpoint()).args(["--source-role-arn", ROLE_ARN]);
    command.assert_exit_code(1).assert_stderr_contains("must trust this identity for sts:AssumeRole");
}

#[test]
fn missing_credentials_fail_unless_no_sign_request_is_set() {
    let bucket = create_source_bucket();
    let directory = tempfile::tempdir().unwrap();
    let build_command_without_credentials = || {
        let mut command = bucket
            .build_command()
            .args(["expand", &bucket.format_url("in/a.csv.gz")])
            .arg(directory.path())
            .into_command();
        for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION"] {
            command.env_remove(name);
        }
        command
    };
    let stderr = String::from_utf8(build_command_without_credentials().output().unwrap().stderr).unwrap();
    assert!(stderr.contains("no AWS credentials were found") && stderr.contains("--no-sign-request"), "{stderr}");
    assert!(build_command_without_credentials().arg("--no-sign-request").output().unwrap().status.success());
    assert_eq!(std::fs::read(directory.path().join("a.csv")).unwrap(), b"data");
}

#[test]
fn http_proxy_is_used_unless_no_proxy_matches() {
    let bucket = create_source_bucket();
    let proxy = MockServer::start().unwrap();
    proxy.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::ACCESS_DENIED);
    build_expand_command(&bucket).env("HTTP_PROXY", proxy.endpoint()).assert_exit_code(1);
    assert!(bucket.server().get_request_log().is_empty() && !proxy.get_request_log().is_empty());
    build_expand_command(&bucket).env("HTTP_PROXY", proxy.endpoint()).env("NO_PROXY", "127.0.0.1").assert_success();
}

#[test]
fn corrupt_ca_bundle_is_a_usage_error() {
    let file = create_temp_file("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n");
    build_expand_command(&create_source_bucket())
        .env("AWS_CA_BUNDLE", file.path())
        .assert_exit_code(2)
        .assert_stderr_contains("AWS_CA_BUNDLE");
}

#[test]
fn header_secret_is_sent_and_not_logged() {
    let source_bucket = create_source_bucket();
    let secrets_manager = MockServer::start().unwrap();
    let directory = tempfile::tempdir().unwrap();
    let secret = r#"{"SecretString": "X-Key: hunter2\r\nAccept: */csv\n"}"#;
    secrets_manager.inject_fault(
        RequestMatcher::match_any().without_match_limit(),
        Fault::from_handler(move |_, _| Response::from_text(200, secret)),
    );
    let url = format!("{}/bucket/in/a.csv.gz", source_bucket.endpoint());
    let command = TestCommand::from_s3unpack_binary()
        .with_endpoint(&secrets_manager.endpoint())
        .args(["expand", &url])
        .arg(directory.path());
    let output = command.args(["--header-secret", "feed"]).assert_success();
    assert!(!output.format_summary().contains("hunter2"));
    let request_headers = &source_bucket.server().get_request_log()[0].headers;
    assert_eq!((&*request_headers["x-key"], &*request_headers["accept"]), ("hunter2", "*/csv"));
}

#[test]
fn profile_from_aws_login_signs_with_its_cached_credentials() {
    const LOGIN_SESSION: &str = "arn:aws:iam::111122223333:user/test";
    /// The SHA-256 of `LOGIN_SESSION`.
    const CACHE_FILE_NAME: &str = "391415829ce525390e6727bed1693b2805df087f33c9283b457dc7808455f5ce.json";
    let bucket = create_source_bucket();
    let config_file = create_temp_file(&format!("[profile console]\nlogin_session={LOGIN_SESSION}\n"));
    let cache_directory = tempfile::tempdir().unwrap();
    let cached_token = serde_json::json!({
        "accessToken": {
            "accessKeyId": "LOGIN",
            "secretAccessKey": "s",
            "sessionToken": "t",
            "accountId": "111122223333",
            "expiresAt": "2999-01-01T00:00:00Z",
        },
        "tokenType": "aws_sigv4",
        "refreshToken": "unused",
        "clientId": "unused",
        "dpopKey": "unused",
    });
    std::fs::write(cache_directory.path().join(CACHE_FILE_NAME), cached_token.to_string()).unwrap();
    build_expand_command(&bucket)
        .env("AWS_CONFIG_FILE", config_file.path())
        .env("AWS_LOGIN_CACHE_DIRECTORY", cache_directory.path())
        .args(["--profile", "console"])
        .assert_success();
    assert_eq!(list_signers(&bucket, ""), ["LOGIN us-east-1"]);
}

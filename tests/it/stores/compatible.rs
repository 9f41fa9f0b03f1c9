//! S3-compatible stores that accept a header and then ignore it.

use s3unpack_core::ErrorKind::{Conflict, Precondition, Unsupported};
use s3unpack_store::{Condition, LocationRole};

use super::helpers::*;
use crate::support::{Fault, Operation, RequestMatcher, Response, TestBucket};

/// Opens a simulated bucket whose first response has the header `Server: {server_name}`.
async fn open_simulator_as(server_name: &'static str, args: &[&str]) -> (TestBucket, SharedBackend) {
    let bucket = TestBucket::create_simulated();
    bucket.server().inject_fault(
        RequestMatcher::match_any(),
        Fault::from_handler(move |_, _| Response::from_text(404, "").with_header("server", server_name)),
    );
    let backend = open_bucket(&bucket, LocationRole::Dest, args).await;
    backend.head("none").await.unwrap();
    bucket.server().take_request_log();
    (bucket, backend)
}

fn ignore_conditions_and_checksums(bucket: &TestBucket) {
    let unconditional_put = Fault::from_handler(|s3, request| {
        s3.put_object(&request.bucket, &request.key, request.get_body_text());
        Response::from_text(200, "").with_header("etag", s3.get_object(&request.bucket, &request.key).unwrap().etag())
    });
    bucket
        .server()
        .inject_fault(RequestMatcher::from_operation(Operation::PutObject).without_match_limit(), unconditional_put);
}

/// Returns the operation of each request since the last call, and whether it had a Content-MD5.
fn take_request_summary(bucket: &TestBucket) -> Vec<(Operation, bool)> {
    let log = bucket.server().take_request_log();
    log.iter().map(|request| (request.operation, request.headers.contains_key("content-md5"))).collect()
}

#[test]
fn store_that_enforces_conditions_is_probed_once() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulator_as("Acme", &[]).await;
        create_object(&backend, "a", b"1").await.unwrap();
        assert_eq!(
            take_request_summary(&bucket),
            [(Operation::HeadObject, false), (Operation::PutObject, true), (Operation::PutObject, false)]
        );
        create_object(&backend, "b", b"2").await.unwrap();
        assert_eq!(take_request_summary(&bucket), [(Operation::PutObject, false)]);
    });
}

#[test]
fn amazon_s3_behind_a_custom_endpoint_is_not_probed() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulator_as("AmazonS3", &[]).await;
        create_object(&backend, "a", b"1").await.unwrap();
        assert_eq!(take_request_summary(&bucket), [(Operation::PutObject, false)]);
    });
}

#[test]
fn store_that_ignores_conditions_is_rejected_before_any_overwrite() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulator_as("Acme", &[]).await;
        ignore_conditions_and_checksums(&bucket);
        bucket.put_object("existing", "kept");
        assert_error(create_object(&backend, "existing", b"new data").await, Precondition, "");
        for key in ["new", "existing"] {
            assert_error(create_object(&backend, key, b"new data").await, Unsupported, "--look-before-write");
        }
        assert_eq!(bucket.get_object("existing").unwrap(), b"kept");
    });
}

#[test]
fn look_before_write_enforces_conditions_without_conditional_headers() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulator_as("Acme", &["--look-before-write"]).await;
        ignore_conditions_and_checksums(&bucket);
        let etag = create_object(&backend, "a", b"1").await.unwrap();
        assert_error(create_object(&backend, "a", b"2").await, Precondition, "");
        put_object(&backend, "a", b"3", &Condition::Matches(etag.clone())).await.unwrap();
        assert_error(backend.delete("a", &match_etag(&etag)).await, Precondition, "");
        assert_eq!(bucket.get_object("a").unwrap(), b"3");
        for request in bucket.server().get_request_log() {
            assert!(request.headers.keys().all(|name| !name.starts_with("if-")));
            assert_eq!(request.headers.contains_key("content-md5"), request.operation == Operation::PutObject);
        }
    });
}

#[test]
fn store_that_rejects_crc32_works_with_md5() {
    run_in_child_process(async {
        for args in [&[][..], &["--checksum", "md5"]] {
            let (bucket, backend) = open_simulator_as("Acme", args).await;
            let header_names = ["x-amz-checksum-crc32", "x-amz-checksum-algorithm"];
            let crc32_matcher = RequestMatcher::match_any()
                .with_predicate(move |_, request| header_names.iter().any(|name| request.get_header(name).is_some()));
            bucket.server().inject_fault(
                crc32_matcher.with_predicate(|operation, _| operation.is_write()).without_match_limit(),
                Fault::Reject(501, "NotImplemented"),
            );
            if args.is_empty() {
                assert_error(create_object(&backend, "a", b"hello").await, Unsupported, "--checksum md5");
                continue;
            }
            put_multipart(&backend, "a", b"hello", &Condition::Absent).await.unwrap();
            assert_eq!(bucket.server().get_request_log()[1].headers["content-md5"], "XUFAKrxLKna5cZ2REBfFkg==");
        }
    });
}

#[test]
fn seaweedfs_key_below_an_object_is_a_conflict() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulator_as("SeaweedFS 30GB 4.18", &[]).await;
        bucket.put_object("out/a", "kept");
        assert_error(create_object(&backend, "out/a/b/c", b"").await, Conflict, "out/a cannot be both");
        let (parent_result, child_result) =
            tokio::join!(create_object(&backend, "out/x", b""), create_object(&backend, "out/x/y", b""));
        assert_ne!(parent_result.is_ok(), child_result.is_ok());
        assert_eq!(bucket.list_keys("out/").len(), 2);
    });
}

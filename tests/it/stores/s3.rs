//! The requests that the S3 backend sends, and its classification of error responses.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use s3unpack_core::ErrorKind::{
    self, Archived, Denied, NotFound, Precondition, Throttled, Transient, Unsupported, UploadLost, Usage,
};
use s3unpack_store::*;

use super::helpers::*;
use crate::support::fixtures::random_bytes;
use crate::support::{Fault, LoggedRequest, MIB, Operation, RequestMatcher, Response, TestBucket};

async fn open_simulated_bucket(args: &[&str]) -> (TestBucket, SharedBackend) {
    let bucket = TestBucket::create_simulated();
    let backend = open_bucket(&bucket, LocationRole::Dest, args).await;
    // The backend identifies the server from its first response.
    backend.head("none").await.unwrap();
    bucket.server().take_request_log();
    (bucket, backend)
}

fn get_headers<'a, const N: usize>(request: &'a LoggedRequest, names: [&str; N]) -> [&'a str; N] {
    names.map(|name| request.headers.get(name).map_or("", String::as_str))
}

fn inject_error_response(bucket: &TestBucket, operation: Operation, status: u16, code: &str, message: &str) {
    let body = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    bucket.server().inject_fault(
        RequestMatcher::from_operation(operation),
        Fault::from_handler(move |_, _| Response::from_text(status, body.clone())),
    );
}

#[test]
fn each_write_is_one_request_with_only_a_crc32_checksum() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        let etag = create_object(&backend, "a", b"hello").await.unwrap();
        put_multipart(&backend, "a", b"hello!", &Condition::Matches(etag.clone())).await.unwrap();
        backend.delete("a", &match_etag(&etag)).await.unwrap_err();
        let [put, create, part, complete, delete] = &bucket.server().take_request_log()[..] else {
            panic!("expected 5 requests")
        };
        let checksum_headers = ["x-amz-checksum-crc32", "x-amz-content-sha256", "content-md5", "x-amz-trailer"];
        assert_eq!(get_headers(put, checksum_headers), ["NhCmhg==", "UNSIGNED-PAYLOAD", "", ""]);
        assert_eq!(get_headers(part, checksum_headers), ["mobJYA==", "UNSIGNED-PAYLOAD", "", ""]);
        assert_eq!(get_headers(put, ["if-none-match", "content-type"]), ["*", "text/csv"]);
        assert_eq!(get_headers(create, ["x-amz-checksum-algorithm", "x-amz-checksum-type"]), ["CRC32", "FULL_OBJECT"]);
        let etag = format!("\"{etag}\"");
        let complete_headers = ["x-amz-checksum-crc32", "x-amz-mp-object-size", "if-match"];
        assert_eq!(get_headers(complete, complete_headers), ["mobJYA==", "6", &etag]);
        assert_eq!(get_headers(delete, ["if-match"]), [&etag]);
        assert_eq!(backend.head("a").await.unwrap().unwrap().crc32, Some(crc32fast::hash(b"hello!")));
    });
}

#[test]
fn state_objects_get_no_storage_class_acl_or_cache_control() {
    run_in_child_process(async {
        let args = [
            "--sse-kms-key-id=alias/k",
            "--storage-class=standard_ia",
            "--acl=public-read",
            "--cache-control=max-age=5",
            "--tag=team=a/b",
            "--tag=x=1,y=",
            "--requester-pays",
        ];
        let (bucket, backend) = open_simulated_bucket(&args).await;
        for is_state in [false, true] {
            let attributes = Attributes { is_state, ..build_attributes() };
            backend.put(&format!("{is_state}"), Bytes::new(), 0, &attributes, &Condition::Absent).await.unwrap();
            backend.create_upload("b", &attributes).await.unwrap();
            for request in bucket.server().take_request_log() {
                let common_headers =
                    ["x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id", "x-amz-tagging"];
                assert_eq!(get_headers(&request, common_headers), ["aws:kms", "alias/k", "team=a%2Fb&x=1&y="]);
                let expected = if is_state { [""; 3] } else { ["STANDARD_IA", "public-read", "max-age=5"] };
                assert_eq!(get_headers(&request, ["x-amz-storage-class", "x-amz-acl", "cache-control"]), expected);
            }
        }
        backend.get("false", 0..1, &ObjectVersion { etag: None, version_id: Some("v1".into()) }).await.unwrap();
        for request in bucket.server().take_request_log() {
            assert_eq!(
                get_headers(&request, ["x-amz-request-payer", "x-amz-server-side-encryption"]),
                ["requester", ""]
            );
            assert_eq!(request.query["versionId"], "v1");
        }
    });
}

#[test]
fn cached_signer_and_sdk_send_equal_requests() {
    run_in_child_process(async {
        let bucket = TestBucket::create_simulated();
        let backend = open_bucket(&bucket, LocationRole::Source, &["--requester-pays"]).await;
        let etag = create_object(&open_bucket(&bucket, LocationRole::Dest, &[]).await, "a +é", b"1").await.unwrap();
        bucket.server().take_request_log();
        let version = ObjectVersion { etag: Some(etag), version_id: Some("v+/".into()) };
        assert_eq!(
            backend.get("a +é", 0..1, &version).await.unwrap().info,
            backend.get("a +é", 0..1, &version).await.unwrap().info
        );
        let [mut sdk_request, mut cached_request] = bucket.server().take_request_log().try_into().unwrap();
        for name in ["amz-sdk-invocation-id", "amz-sdk-request", "x-amz-user-agent"] {
            assert!(sdk_request.headers.remove(name).is_some());
        }
        let take_credential_scope = |request: &mut LoggedRequest| {
            request.headers.remove("authorization").unwrap().split(',').next().map(String::from)
        };
        assert_eq!(take_credential_scope(&mut sdk_request), take_credential_scope(&mut cached_request));
        assert_eq!(
            (sdk_request.key, &sdk_request.query["versionId"], sdk_request.headers),
            (cached_request.key, &cached_request.query["versionId"], cached_request.headers)
        );
    });
}

#[test]
fn no_sign_request_disables_signing_only_for_source_requests() {
    run_in_child_process(async {
        let bucket = TestBucket::create_simulated();
        for (side, is_signed) in [(LocationRole::Source, false), (LocationRole::Dest, true)] {
            open_bucket(&bucket, side, &["--no-sign-request"]).await.head("a").await.unwrap();
            assert_eq!(bucket.server().take_request_log()[0].headers.contains_key("authorization"), is_signed);
        }
    });
}

#[test]
fn bucket_in_another_region_requires_one_extra_request() {
    run_in_child_process(async {
        let build_header_redirect =
            || Response::from_error_code(301, "PermanentRedirect").with_header("x-amz-bucket-region", "eu-west-3");
        const BODY: &str = "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>";
        let build_body_redirect = || Response::from_text(400, BODY);
        for build_redirect in [build_header_redirect, build_body_redirect] {
            let bucket = TestBucket::create_simulated();
            let backend = open_bucket(&bucket, LocationRole::Dest, &[]).await;
            let wrong_region_matcher = RequestMatcher::match_any()
                .with_predicate(|_, request| !request.get_header("authorization").unwrap().contains("/eu-west-3/"));
            bucket.server().inject_fault(
                wrong_region_matcher.without_match_limit(),
                Fault::from_handler(move |_, _| build_redirect()),
            );
            bucket.put_object("a", "1");
            assert_eq!(read_object(&backend, "a").await, b"1");
            create_object(&backend, "b", b"2").await.unwrap();
            assert_eq!(bucket.server().get_request_log().len(), 3);
        }
    });
}

#[test]
fn redirect_without_a_region_is_resolved_by_head_bucket() {
    run_in_child_process(async {
        let bucket = TestBucket::create_simulated();
        let backend = open_bucket(&bucket, LocationRole::Dest, &[]).await;
        bucket.server().inject_fault(
            RequestMatcher::from_operation(Operation::HeadObject),
            Fault::Reject(301, "PermanentRedirect"),
        );
        let build_denial = || Response::from_text(403, "").with_header("x-amz-bucket-region", "ap-east-1");
        bucket.server().inject_fault(
            RequestMatcher::from_operation(Operation::Bucket),
            Fault::from_handler(move |_, _| build_denial()),
        );
        assert_eq!(backend.head("a").await, Ok(None));
        assert!(bucket.server().get_request_log()[2].headers["authorization"].contains("/ap-east-1/s3/"));
    });
}

#[test]
fn access_denied_error_names_the_required_permission() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&["--tag", "a=b"]).await;
        let (upload, part) = start_upload(&backend, "a", b"1").await;
        bucket.server().inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::ACCESS_DENIED);
        let version = ObjectVersion { etag: None, version_id: Some("v".into()) };
        assert_error(
            backend.get("a", 0..1, &ANY_VERSION).await,
            Denied,
            "s3://bucket/a: access denied: the request needs s3:GetObject ",
        );
        assert_error(backend.get("a", 0..1, &version).await, Denied, "needs s3:GetObjectVersion");
        assert_error(backend.head("a").await, Denied, "s3:ListBucket");
        assert_error(backend.list("", &ListFrom::Start, 1).await, Denied, "needs s3:ListBucket ");
        assert_error(create_object(&backend, "a", b"").await, Denied, "needs s3:PutObject and s3:PutObjectTagging");
        assert_error(complete_upload(&backend, &upload, &part, &Condition::Absent).await, Denied, "needs s3:PutObject");
        assert_error(backend.abort_upload(&upload).await, Denied, "needs s3:AbortMultipartUpload");
        assert_error(backend.list_uploads("a").await, Denied, "needs s3:ListBucketMultipartUploads");
        assert_error(backend.delete("a", &ANY_VERSION).await, Denied, "needs s3:DeleteObject");
        assert_error(backend.delete("a", &version).await, Denied, "needs s3:DeleteObjectVersion");
    });
}

#[test]
fn kms_glacier_and_invalid_key_errors_differ_from_access_denied() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        inject_error_response(
            &bucket,
            Operation::PutObject,
            403,
            "AccessDenied",
            "not authorized to perform: kms:GenerateDataKey",
        );
        assert_error(create_object(&backend, "a", b"").await, Denied, "needs kms:GenerateDataKey and kms:Decrypt");
        inject_error_response(&bucket, Operation::GetObject, 403, "InvalidObjectState", "");
        assert_error(backend.get("a", 0..1, &ANY_VERSION).await, Archived, "restore");
        bucket
            .server()
            .inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::Reject(403, "InvalidAccessKeyId"));
        assert_error(backend.head("a").await, Denied, "InvalidAccessKeyId; check the credentials");
    });
}

#[test]
fn backend_returns_a_retryable_error_without_retrying() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        let (upload, part) = start_upload(&backend, "a", b"1").await;
        let build_truncated_response = |_: &_, _: &_| Response::from_text(200, "<?xml version=\"1.0\"?>\n  ");
        for (fault, expected_kind) in [
            (Fault::SLOW_DOWN, Throttled),
            (Fault::INTERNAL_ERROR, Transient),
            (Fault::ERROR_IN_200, Transient),
            (Fault::from_handler(build_truncated_response), Transient),
            (Fault::from_handler(|_, _| Response::from_text(200, "")), Transient),
            (Fault::from_handler(|_, _| Response::from_text(502, "<html><hr></html>")), Transient),
            (Fault::CONFLICT, UploadLost),
            (Fault::DropResponse, Transient),
        ] {
            bucket.server().take_request_log();
            bucket.server().inject_fault(RequestMatcher::match_any(), fault);
            assert_error(
                complete_upload(&backend, &upload, &part, &Condition::Absent).await,
                expected_kind,
                "bucket/a",
            );
            assert_eq!(bucket.server().get_request_log().len(), 1);
        }
        bucket.server().inject_fault(RequestMatcher::match_any(), Fault::TruncateBody(0));
        assert_error(read_range(&backend, "a", 0..1, &ANY_VERSION).await, Transient, "bucket/a");
    });
}

#[test]
fn malformed_listing_is_a_transient_error() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        for body in ["", "<html></html>", "<ListBucketResult><Contents><Key>a"] {
            bucket.server().inject_fault(
                RequestMatcher::match_any(),
                Fault::from_handler(move |_, _| Response::from_text(200, body)),
            );
            assert_error(backend.list("in/", &ListFrom::Start, 9).await, Transient, "bucket/in/");
        }
    });
}

#[test]
fn part_copy_returns_its_crc32_and_is_disabled_after_a_denial() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        let data = random_bytes(3, 6 * MIB);
        let etag = create_object(&backend, "in/a +é.zip", &data).await.unwrap();
        let origin = backend.get_copy_origin("in/a +é.zip").unwrap();
        let upload = backend.create_upload("out", &build_attributes()).await.unwrap();
        let copy_with_etag = async |etag: &str| {
            let from = CopySource { origin: origin.clone(), version: match_etag(etag), range: 7..1007 };
            backend.copy_part(&upload, PartPosition { number: 1, offset: 0 }, &from).await
        };
        let part = copy_with_etag(&etag).await.unwrap();
        assert_eq!((part.size, part.crc32), (1000, crc32fast::hash(&data[7..1007])));
        assert_error(copy_with_etag("0123").await, Precondition, "");
        assert!(backend.can_copy_from(&origin));
        assert!(!backend.can_copy_from(&CopyOrigin { endpoint: None, ..origin.clone() }));
        bucket.server().inject_fault(RequestMatcher::match_any(), Fault::ACCESS_DENIED);
        assert_error(copy_with_etag(&etag).await, Unsupported, "");
        assert!(!backend.can_copy_from(&origin));
    });
}

#[test]
fn invalid_options_are_rejected_by_the_connector() {
    for (args, expected_text) in [
        (&["--tag", "novalue"][..], "KEY=VALUE"),
        (&["--sse", "AES256", "--sse-kms-key-id", "k"], "--sse-kms-key-id"),
        (&["--cache-control", "a\nb"], "--cache-control"),
        (&["--dest-endpoint-url", "localhost:9000"], "http://"),
        (&["--region", "EU (Ireland)"], "eu-west-1"),
        (&["--external-id", "x"], "--role-arn"),
        (&["--header", "Range: bytes=0-1"], "range"),
    ] {
        assert_error(Connector::new(parse_options(args)), Usage, expected_text);
    }
}

#[test]
fn only_no_such_key_is_not_found() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        let error = backend.get("a", 0..1, &ANY_VERSION).await.err().unwrap();
        assert_eq!((error.kind(), aws::get_error_code(&error)), (NotFound, Some("NoSuchKey")));
        let gateway_page = Fault::from_handler(|_, _| Response::from_text(404, "<html>Not Found</html>"));
        bucket.server().inject_fault(RequestMatcher::match_any().without_match_limit(), gateway_page);
        assert_error(backend.get("a", 0..1, &ANY_VERSION).await, ErrorKind::Store, "unexpected 404");
        assert_error(backend.list("", &ListFrom::Start, 1).await, ErrorKind::Store, "unexpected 404");
        assert_error(backend.delete("a", &ANY_VERSION).await, ErrorKind::Store, "unexpected 404");
        assert_eq!(backend.head("a").await, Ok(None));
    });
}

#[test]
fn status_409_retries_a_put_and_returns_upload_lost_for_a_multipart_upload() {
    run_in_child_process(async {
        let (bucket, backend) = open_simulated_bucket(&[]).await;
        let store = create_store(backend.clone());
        bucket.server().inject_fault(RequestMatcher::match_any(), Fault::CONFLICT);
        store.put("a", Bytes::new(), 0, &build_attributes(), &Condition::Absent).await.unwrap();
        assert_eq!(bucket.server().get_request_log().len(), 2);

        let (upload, part) = start_upload(&backend, "b", b"1").await;
        bucket.server().take_request_log();
        bucket.server().inject_fault(RequestMatcher::match_any(), Fault::CONFLICT);
        let crc32 = part.crc32;
        assert_error(store.complete_upload(&upload, &[part], crc32, &Condition::Absent).await, UploadLost, "bucket/b");
        assert_eq!(bucket.server().get_request_log().len(), 1);
    });
}

#[test]
fn complete_that_sends_whitespace_past_the_stall_timeout_succeeds() {
    run_in_child_process(async {
        let request_count = Arc::new(AtomicUsize::new(0));
        let counter = request_count.clone();
        let endpoint = start_raw_server(move |socket| {
            socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").unwrap();
            // The first request is the HEAD from which the backend identifies the server.
            if counter.fetch_add(1, Ordering::Relaxed) == 0 {
                return;
            }
            // The stall timeout is 4 s.
            for _ in 0..5 {
                socket.write_all(b" ").unwrap();
                std::thread::sleep(Duration::from_secs(1));
            }
            let result = "<CompleteMultipartUploadResult><ETag>e</ETag></CompleteMultipartUploadResult>";
            socket.write_all(result.as_bytes()).unwrap();
        });
        let store =
            create_store(open_backend("s3://bucket/", LocationRole::Dest, &["--endpoint-url", &endpoint]).await);
        store.head("a").await.unwrap();
        let upload = Upload { key: "a".into(), id: "1".into() };
        assert_eq!(store.complete_upload(&upload, &[], 0, &Condition::Absent).await.unwrap(), "e");
        assert_eq!(request_count.load(Ordering::Relaxed), 2);
    });
}

#[test]
fn object_with_latin1_headers_is_readable() {
    run_in_child_process(async {
        let endpoint = start_raw_server(|socket| {
            let response: [&[u8]; 3] = [
                b"HTTP/1.1 200 OK\r\nconnection: close\r\netag: \"e\"\r\ncontent-length: 2\r\n",
                b"content-disposition: attachment; filename=caf\xe9.zip\r\n",
                b"x-amz-meta-name: caf\xe9\r\n\r\nab",
            ];
            socket.write_all(&response.concat()).unwrap();
        });
        let open_source =
            async || open_backend("s3://bucket/", LocationRole::Source, &["--endpoint-url", &endpoint]).await;
        let get_backend = open_source().await;
        let head_backend = open_source().await;
        // Each backend's first request goes through the SDK, and its second through the cached signer.
        for _ in 0..2 {
            assert_eq!(read_object(&get_backend, "a").await, b"ab");
            assert_eq!(head_backend.head("a").await.unwrap().unwrap().size, Some(2));
        }
    });
}

#[test]
fn denied_directory_bucket_session_is_denied() {
    run_in_child_process(async {
        let server = crate::support::MockServer::start().unwrap();
        server.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::ACCESS_DENIED);
        let backend =
            open_backend("s3://b--use1-az4--x-s3/", LocationRole::Source, &["--endpoint-url", &server.endpoint()])
                .await;
        assert!(!backend.capabilities().can_list_after_key);
        assert_error(backend.get("a", 0..1, &ANY_VERSION).await, Denied, "s3express:CreateSession");
        assert!(server.get_request_log()[0].query.contains_key("session"));
    });
}

#[test]
fn endpoint_with_a_host_name_is_normalized_and_resolved() {
    run_in_child_process(async {
        let bucket = TestBucket::create_simulated();
        let endpoint = bucket.endpoint().replace("127.0.0.1", "localhost");
        let args = ["--endpoint-url", &format!("{}/", endpoint.to_uppercase())];
        let backend = open_backend(bucket.format_url(""), LocationRole::Dest, &args).await;
        assert_eq!(backend.endpoint(), Some(endpoint.as_str()));
        create_object(&backend, "a", b"1").await.unwrap();
        assert_eq!(bucket.get_object("a").unwrap(), b"1");
    });
}

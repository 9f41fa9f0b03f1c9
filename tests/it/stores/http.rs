//! URL sources. The simulator acts as an HTTP server with range support, and injected responses model other servers.

use std::io::Write;
use std::time::Duration;

use s3unpack_core::ErrorKind::{Denied, NotFound, Precondition, Store, Throttled, Transient, Usage};
use s3unpack_store::{Connector, LocationRole};

use super::helpers::*;
use crate::support::{Fault, MockServer, Operation, RequestMatcher, Response};

const SECRET: &str = "hunter2";

fn start_server(body: &'static str) -> MockServer {
    let server = MockServer::start().unwrap();
    server.put_object("site", "a.zip", body);
    server
}

/// Opens the server's file with `SECRET` in the URL's password, in its query and in a header.
async fn open_url_with_secrets(server: &MockServer) -> SharedBackend {
    let url = format!("{}/site/a.zip?token={SECRET}", server.endpoint().replace("//", &format!("//me:{SECRET}@")));
    open_backend(url, LocationRole::Source, &["--header", &format!("X-Key: {SECRET}")]).await
}

fn set_response_handler(
    server: &MockServer,
    build_response: impl Fn(Option<&str>) -> Response + Send + Sync + 'static,
) {
    server.clear_faults();
    server.inject_fault(
        RequestMatcher::match_any().without_match_limit(),
        Fault::from_handler(move |_, request| build_response(request.get_header("range"))),
    );
}

/// Opens a URL whose server sends exactly `response` and then closes the connection.
async fn open_raw_response(response: &'static str) -> SharedBackend {
    let endpoint = start_raw_server(move |socket| socket.write_all(response.as_bytes()).unwrap());
    open_backend(format!("{endpoint}/a"), LocationRole::Source, &[]).await
}

#[tokio::test]
async fn range_request_fails_after_the_etag_changes() {
    let server = start_server("0123456789");
    let backend = open_url_with_secrets(&server).await;
    let info = backend.head("").await.unwrap().unwrap();
    assert_eq!(info.size, Some(10));
    let download = backend.get("", 4..99, &match_etag(&info.etag)).await.unwrap();
    assert!(download.is_ranged);
    assert_eq!(collect_body(download).await.unwrap(), b"456789");
    server.put_object("site", "a.zip", "9876543210");
    assert_error(backend.get("", 4..99, &match_etag(&info.etag)).await, Precondition, "expected ETag");
    for request in server.get_request_log() {
        assert_eq!(
            (request.operation, request.headers["accept-encoding"].as_str()),
            (Operation::GetObject, "identity")
        );
    }
}

#[tokio::test]
async fn last_modified_identifies_the_version_without_a_strong_etag() {
    let server = start_server("");
    let backend = open_url_with_secrets(&server).await;
    let set_last_modified = |date: &'static str| {
        let build_partial_response = move || {
            Response::from_text(206, "0")
                .with_header("content-range", "bytes 0-0/10")
                .with_header("last-modified", date)
        };
        set_response_handler(&server, move |_| build_partial_response().with_header("etag", "W/\"x\""));
    };
    set_last_modified("Sun, 06 Nov 1994 08:49:37 GMT");
    let download = backend.get("", 0..1, &ANY_VERSION).await.unwrap();
    assert!(download.is_ranged);
    set_last_modified("Sun, 06 Nov 1994 08:49:38 GMT");
    assert_error(backend.get("", 0..1, &match_etag(&download.info.etag)).await, Precondition, "");
}

#[tokio::test]
async fn server_without_ranges_or_validator_is_read_as_one_stream() {
    for has_ranges in [false, true] {
        let server = start_server("");
        set_response_handler(&server, move |range| match range.filter(|_| has_ranges) {
            Some(_) => Response::from_text(206, "01").with_header("content-range", "bytes 0-1/10"),
            None => Response::from_text(200, "0123456789"),
        });
        let download = open_url_with_secrets(&server).await.get("", 0..2, &ANY_VERSION).await.unwrap();
        assert_eq!((download.is_ranged, download.info.size, download.info.etag.as_str()), (false, Some(10), ""));
        assert_eq!(collect_body(download).await.unwrap(), b"0123456789");
    }
}

#[tokio::test]
async fn empty_file_yields_an_empty_body() {
    assert_eq!(read_object(&open_url_with_secrets(&start_server("")).await, "").await, b"");
}

#[tokio::test]
async fn unsized_body_is_accepted_and_truncated_body_is_transient() {
    let chunked_backend =
        open_raw_response("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n").await;
    let download = chunked_backend.get("", 0..1, &ANY_VERSION).await.unwrap();
    assert_eq!((download.info.size, download.is_ranged), (None, false));
    assert_eq!(collect_body(download).await.unwrap(), b"ab");
    for truncated_response in [
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n",
        "HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nab",
        "HTTP/1.1 206 OK\r\netag: \"e\"\r\ncontent-range: bytes 0-2/3\r\n\r\nab",
        "HTTP/1.1 206 OK\r\netag: \"e\"\r\ncontent-range: bytes 0-1/3\r\ncontent-length: 2\r\n\r\nab",
    ] {
        assert_error(
            read_range(&open_raw_response(truncated_response).await, "", 0..9, &ANY_VERSION).await,
            Transient,
            "/a: ",
        );
    }
}

#[tokio::test]
async fn secrets_are_not_sent_after_a_cross_origin_redirect() {
    let first = start_server("");
    let second = start_server("data");
    let build_redirect =
        |target: String| Fault::from_handler(move |_, _| Response::from_text(302, "").with_header("location", &target));
    first.inject_fault(
        RequestMatcher::match_any().with_key("a.zip").without_match_limit(),
        build_redirect(format!("{}/site/moved", first.endpoint())),
    );
    first.inject_fault(
        RequestMatcher::match_any().with_key("moved").without_match_limit(),
        build_redirect(format!("{}/site/a.zip", second.endpoint())),
    );
    assert_eq!(read_object(&open_url_with_secrets(&first).await, "").await, b"data");
    for request in first.get_request_log() {
        assert_eq!(
            (&*request.headers["x-key"], &*request.headers["authorization"]),
            (SECRET, "Basic bWU6aHVudGVyMg==")
        );
    }
    let second_log = format!("{:?}", second.get_request_log());
    assert!(!second_log.contains(SECRET) && !second_log.contains("authorization"), "{second_log}");
}

#[tokio::test]
async fn redirect_target_is_reused_until_it_expires() {
    let first = start_server("");
    let mirror = start_server("data");
    let target = format!("{}/site/a.zip", mirror.endpoint());
    set_response_handler(&first, move |_| Response::from_text(307, "").with_header("location", &target));
    let backend = open_url_with_secrets(&first).await;
    let version = match_etag(&backend.head("").await.unwrap().unwrap().etag);
    assert_eq!(read_range(&backend, "", 1..3, &version).await.unwrap(), b"at");
    assert_eq!(first.get_request_log().len(), 1);
    mirror.inject_fault(RequestMatcher::match_any(), Fault::ACCESS_DENIED);
    assert_eq!(read_range(&backend, "", 1..3, &version).await.unwrap(), b"at");
    assert_eq!(first.get_request_log().len(), 2);
}

#[tokio::test]
async fn errors_have_the_expected_kind_and_contain_no_secret() {
    let server = start_server("");
    let backend = open_url_with_secrets(&server).await;
    for (status, expected_kind) in
        [(404, NotFound), (401, Denied), (429, Throttled), (502, Transient), (400, Store), (302, Store)]
    {
        set_response_handler(&server, move |_| {
            Response::from_text(status, SECRET).with_header("location", format!("?token={SECRET}"))
        });
        assert!(
            !assert_error(
                backend.get("", 0..1, &ANY_VERSION).await,
                expected_kind,
                &format!("{}/site/a.zip: ", server.endpoint())
            )
            .contains(SECRET)
        );
    }
    server.clear_faults();
    server.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::DropResponse);
    assert!(!assert_error(backend.get("", 0..1, &ANY_VERSION).await, Transient, "").contains(SECRET));
    assert!(!assert_error(Connector::new(parse_options(&["--header", SECRET])), Usage, "Name: value").contains(SECRET));
}

#[tokio::test]
async fn retry_after_is_returned_unless_it_exceeds_five_minutes() {
    let server = start_server("");
    let backend = open_url_with_secrets(&server).await;
    let get_error_for_retry_after = async |retry_after: String| {
        set_response_handler(&server, move |_| Response::from_text(503, "").with_header("retry-after", &retry_after));
        backend.head("").await.unwrap_err()
    };
    assert_eq!(get_error_for_retry_after("7".into()).await.retry_after(), Some(Duration::from_secs(7)));
    let date = (chrono::Utc::now() + Duration::from_secs(200)).to_rfc2822();
    assert!((100..=200).contains(&get_error_for_retry_after(date).await.retry_after().unwrap().as_secs()));
    assert_error::<()>(Err(get_error_for_retry_after("3600".into()).await), Store, "Retry-After is 1h");
}

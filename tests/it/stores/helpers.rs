//! Helpers that open backends and send requests to them.

use std::io::{BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use clap::Parser;
use futures_util::TryStreamExt;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::*;

use crate::support::{TestBucket, TestCommand};

const CHILD_PROCESS_VARIABLE: &str = "S3UNPACK_TEST_IS_CHILD";
pub const ANY_VERSION: ObjectVersion = ObjectVersion { etag: None, version_id: None };

pub type SharedBackend = Arc<dyn Backend>;

/// Runs the current test again in a child process with dummy keys and a loopback endpoint, and awaits `test` there.
/// A test that creates an AWS client needs this, because setting variables in a multithreaded process is unsound.
pub fn run_in_child_process(test: impl Future<Output = ()>) {
    if std::env::var_os(CHILD_PROCESS_VARIABLE).is_some() {
        return tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
    }
    let mut command = TestCommand::new(std::env::current_exe().unwrap()).env(CHILD_PROCESS_VARIABLE, "1");
    for (name, value) in std::env::vars().filter(|(name, _)| name.starts_with("S3UNPACK_TEST_")) {
        command = command.env(&name, value);
    }
    let test_thread = std::thread::current();
    let output = command.args(["--exact", "--include-ignored", test_thread.name().unwrap()]).assert_success();
    assert!(output.get_stdout_text().contains("1 passed"), "{}", output.format_summary());
}

pub fn parse_options(args: &[&str]) -> StoreOptions {
    #[derive(Parser)]
    struct TestArgs {
        #[command(flatten)]
        options: StoreOptions,
    }
    TestArgs::parse_from(["test"].iter().chain(args)).options
}

pub async fn open_backend(location: impl AsRef<std::ffi::OsStr>, side: LocationRole, args: &[&str]) -> SharedBackend {
    let location = location.as_ref().to_str().unwrap().parse().unwrap();
    Connector::new(parse_options(args)).unwrap().open(&location, side).await.unwrap().0
}

pub async fn open_bucket(bucket: &TestBucket, side: LocationRole, args: &[&str]) -> SharedBackend {
    open_backend(bucket.format_url(""), side, &[&["--endpoint-url", &bucket.endpoint()], args].concat()).await
}

/// Adds retries and timeouts to `backend`.
pub fn create_store(backend: SharedBackend) -> Store {
    Store::new(backend, UploadLimiter::new(8, 1 << 20), 8)
}

/// Starts a loopback server that calls `write_response` once per connection, after reading a request. Returns its URL.
pub fn start_raw_server(write_response: impl Fn(&mut TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().map_while(Result::ok) {
            let mut reader = BufReader::new(&socket);
            let lines: Vec<_> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let content_length = lines.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            reader.read_exact(&mut vec![0; content_length.unwrap_or(0)]).unwrap();
            write_response(&mut socket);
        }
    });
    url
}

pub fn build_attributes() -> Attributes {
    let metadata = vec![("member", "a b=c%20d".into()), ("source", "s3://in/a.zip".into())];
    Attributes { content_type: "text/csv".into(), metadata, is_state: false }
}

pub fn match_etag(etag: &str) -> ObjectVersion {
    ObjectVersion { etag: Some(etag.into()), version_id: None }
}

pub async fn put_object(backend: &SharedBackend, key: &str, body: &[u8], condition: &Condition) -> Result<String> {
    backend.put(key, Bytes::copy_from_slice(body), crc32fast::hash(body), &build_attributes(), condition).await
}

pub async fn create_object(backend: &SharedBackend, key: &str, body: &[u8]) -> Result<String> {
    put_object(backend, key, body, &Condition::Absent).await
}

pub async fn collect_body(download: Download) -> Result<Vec<u8>> {
    Ok(download.body.try_collect::<Vec<_>>().await?.concat())
}

pub async fn read_range(
    backend: &SharedBackend,
    key: &str,
    range: Range<u64>,
    version: &ObjectVersion,
) -> Result<Vec<u8>> {
    collect_body(backend.get(key, range, version).await?).await
}

pub async fn read_object(backend: &SharedBackend, key: &str) -> Vec<u8> {
    read_range(backend, key, 0..u64::MAX, &ANY_VERSION).await.unwrap()
}

pub async fn upload_part(
    backend: &SharedBackend,
    upload: &Upload,
    number: u32,
    offset: usize,
    body: &[u8],
) -> Result<Part> {
    let slot = PartPosition { number, offset: offset as u64 };
    backend.put_part(upload, slot, Bytes::copy_from_slice(body), crc32fast::hash(body)).await
}

/// Creates an upload whose only part is `body`, and does not complete it.
pub async fn start_upload(backend: &SharedBackend, key: &str, body: &[u8]) -> (Upload, Part) {
    let upload = backend.create_upload(key, &build_attributes()).await.unwrap();
    let part = upload_part(backend, &upload, 1, 0, body).await.unwrap();
    (upload, part)
}

pub async fn complete_upload(
    backend: &SharedBackend,
    upload: &Upload,
    part: &Part,
    condition: &Condition,
) -> Result<String> {
    backend
        .complete_upload(upload, std::slice::from_ref(part), part.crc32, condition, &ResponseProgress::default())
        .await
}

/// Writes `body` as a multipart upload, which is aborted if its completion fails.
pub async fn put_multipart(backend: &SharedBackend, key: &str, body: &[u8], condition: &Condition) -> Result<String> {
    let (upload, part) = start_upload(backend, key, body).await;
    let result = complete_upload(backend, &upload, &part, condition).await;
    if result.is_err() {
        backend.abort_upload(&upload).await.unwrap();
    }
    result
}

/// Returns the keys of all pages, and the error that ended the listing if there is one.
pub async fn list_keys(
    backend: &SharedBackend,
    prefix: &str,
    mut from: ListFrom,
    limit: u32,
) -> (Vec<String>, Option<Error>) {
    let mut keys = Vec::new();
    loop {
        let page = match backend.list(prefix, &from, limit).await {
            Ok(page) => page,
            Err(error) => return (keys, Some(error)),
        };
        assert!(page.objects.len() <= limit as usize);
        keys.extend(page.objects.into_iter().map(|(key, _)| key));
        let Some(token) = page.token else { return (keys, None) };
        from = ListFrom::Token(token);
    }
}

/// Asserts that `result` is an error of `expected_kind` whose message or hint contains `expected_text`. Returns the
/// message and the hint.
#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected_kind: ErrorKind, expected_text: &str) -> String {
    let Err(error) = result else { panic!("expected {expected_kind:?}, got Ok") };
    let text = format!("{error}; {}", error.hint().unwrap_or_default());
    assert!(
        error.kind() == expected_kind && text.contains(expected_text),
        "expected {expected_kind:?} with {expected_text:?}, got {error:?}"
    );
    text
}

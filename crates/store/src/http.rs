//! A read-only backend for one HTTP or HTTPS URL. Its only object has the key `""`.
//!
//! Request headers and the URL's userinfo and query can be secrets. They appear in no message, and are sent only to the
//! URL's own origin.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Response, StatusCode};
use s3unpack_core::{Error, ErrorKind, Result, Secret};
use url::Url;

use crate::backend::{Backend, Download, ObjectInfo, ObjectVersion};
use crate::error::StoreError;
use crate::error_chain::{format_error_chain, is_certificate_error};
use crate::location::Location;
use crate::range::{ContentRange, format_range_header};

const MAX_REDIRECTS: usize = 10;
/// A longer `Retry-After` is reported as an error instead of being awaited.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The headers that select the bytes of a response, which `--header` must not set.
const RESERVED_HEADERS: [HeaderName; 3] = [header::RANGE, header::IF_RANGE, header::ACCEPT_ENCODING];

/// The connection pools and user-supplied headers that URL sources share.
pub(crate) struct HttpSession {
    headers: HeaderMap,
    http_client: OnceLock<Result<Client>>,
    https_client: OnceLock<Result<Client>>,
}

impl HttpSession {
    /// Each of `header_texts` contains one or more lines of the form `Name: value`.
    pub fn new(header_texts: &[Secret]) -> Result<Self> {
        let lines = header_texts.iter().flat_map(|text| text.expose().lines()).filter(|line| !line.trim().is_empty());
        let mut headers = HeaderMap::new();
        for (line, line_number) in lines.zip(1..) {
            let (name, value) = parse_header_line(line)
                .ok_or_else(|| Error::usage(format!("header {line_number} is malformed: expected 'Name: value'")))?;
            if RESERVED_HEADERS.contains(&name) {
                return Err(Error::usage(format!("--header cannot set the reserved header {name}")));
            }
            headers.append(name, value);
        }
        Ok(Self { headers, http_client: OnceLock::new(), https_client: OnceLock::new() })
    }

    /// Loading the system's root certificates takes longer than a small download, so `http_client` does not load them.
    fn get_client(&self, url: &Url) -> Result<Client> {
        let uses_tls = url.scheme() != "http";
        let build_client = || {
            let builder = Client::builder()
                .user_agent(concat!("s3unpack/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                // HTTP/2 would multiplex the concurrent range requests onto one connection, and limit their throughput.
                .http1_only();
            let builder = if uses_tls { builder } else { builder.tls_certs_only([]) };
            builder.build().map_err(|error| Error::new(ErrorKind::Store, format_error_chain(&error)).with_source(error))
        };
        let client = if uses_tls { &self.https_client } else { &self.http_client };
        client.get_or_init(build_client).clone()
    }
}

fn parse_header_line(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    let mut value = HeaderValue::try_from(value.trim()).ok()?;
    value.set_sensitive(true);
    Some((HeaderName::try_from(name.trim()).ok()?, value))
}

pub(crate) struct HttpBackend {
    session: Arc<HttpSession>,
    url: Url,
    redacted_url: String,
    /// The final URL of the last redirect chain. Conditional reads reuse this URL, because a different mirror can
    /// return a different ETag.
    redirect_target: Mutex<Option<Url>>,
    /// Set once a range response was unusable. Later requests fetch the entire object.
    are_ranges_disabled: AtomicBool,
}

#[async_trait]
impl Backend for HttpBackend {
    fn url(&self, _key: &str) -> String {
        self.redacted_url.clone()
    }

    async fn get(&self, _key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download> {
        self.start_download(&range, version).await.map_err(|error| error.with_context(&self.redacted_url))
    }

    /// Sends a one-byte GET, because a presigned URL permits no other method.
    async fn head(&self, key: &str) -> Result<Option<ObjectInfo>> {
        match self.get(key, 0..1, &ObjectVersion::default()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(|download| Some(download.info)),
        }
    }
}

impl HttpBackend {
    pub fn new(session: Arc<HttpSession>, url: Url) -> Self {
        Self {
            session,
            redacted_url: redact_url(&url),
            url,
            redirect_target: Mutex::default(),
            are_ranges_disabled: AtomicBool::default(),
        }
    }

    async fn start_download(&self, range: &Range<u64>, version: &ObjectVersion) -> Result<Download> {
        let expected_etag = version.etag.as_deref().filter(|etag| !etag.is_empty());
        let (response, info, is_partial) = loop {
            let requested_range = Some(range).filter(|_| !self.are_ranges_disabled.load(Relaxed));
            let response = self.send_request(requested_range, expected_etag.is_some()).await?;
            match response.status() {
                StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION | StatusCode::NO_CONTENT => {
                    let info = parse_object_info(&response, response.content_length());
                    break (response, info, false);
                }
                StatusCode::PARTIAL_CONTENT if requested_range.is_some() => {
                    let header = get_header(&response, header::CONTENT_RANGE).unwrap_or_default();
                    let content_range = ContentRange::parse(header, range)?;
                    let info = parse_object_info(&response, content_range.object_size);
                    let is_entire_object = range.start == 0 && info.size == Some(content_range.end);
                    // Without a validator, two ranges could come from different versions.
                    if is_entire_object || (info.size.is_some() && !info.etag.is_empty()) {
                        break (response, info, true);
                    }
                }
                // The object is empty, or has become shorter.
                StatusCode::RANGE_NOT_SATISFIABLE if requested_range.is_some() => {}
                _ => return Err(classify_error_response(&response)),
            }
            self.are_ranges_disabled.store(true, Relaxed);
        };
        StoreError::check_etag(expected_etag, &info.etag)?;
        let declared_range = info.size.map(|size| if is_partial { range.start..size.min(range.end) } else { 0..size });
        let reader = BodyReader { response, declared_range, received_len: 0, redacted_url: self.redacted_url.clone() };
        let is_ranged = is_partial || info.size == Some(0);
        Ok(Download { info, is_ranged, body: stream::try_unfold(reader, BodyReader::read_chunk).boxed() })
    }

    async fn send_request(&self, range: Option<&Range<u64>>, has_expected_etag: bool) -> Result<Response> {
        let redirect_target = self.redirect_target.lock().clone().filter(|_| has_expected_etag);
        if let Some(url) = redirect_target {
            let response = self.follow_redirects(url, range).await?;
            // A 4xx other than 429 can mean that a signed redirect target has expired. The original URL then redirects
            // to a new target.
            if response.status() == StatusCode::TOO_MANY_REQUESTS || !response.status().is_client_error() {
                return Ok(response);
            }
        }
        self.follow_redirects(self.url.clone(), range).await
    }

    async fn follow_redirects(&self, mut url: Url, range: Option<&Range<u64>>) -> Result<Response> {
        for redirect_count in 0..=MAX_REDIRECTS {
            let mut request =
                self.session.get_client(&url)?.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if url.origin() == self.url.origin() {
                request = request.headers(self.session.headers.clone());
            }
            if let Some(range) = range {
                request = request.header(header::RANGE, format_range_header(range));
            }
            let response = request.send().await.map_err(classify_connection_error)?;
            let location = get_header(&response, header::LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else {
                if response.status().is_success() && (redirect_count > 0 || url == self.url) {
                    *self.redirect_target.lock() = (redirect_count > 0).then_some(url);
                }
                return Ok(response);
            };
            url = resolve_redirect(&url, location)?;
        }
        Err(Error::new(
            ErrorKind::Store,
            format!("the server redirects more than {MAX_REDIRECTS} times, last to {}", redact_url(&url)),
        ))
    }
}

/// Resolves the `Location` header of a response to `request_url`. Only a same-origin target inherits the username and
/// password.
fn resolve_redirect(request_url: &Url, location: &str) -> Result<Url> {
    let mut target = request_url.join(location).map_err(|error| {
        Error::from_source(ErrorKind::Unsupported, error).with_context("the server redirects to an invalid URL")
    })?;
    match (request_url.scheme(), target.scheme()) {
        ("https", "http") => {
            let message = format!("the server redirects to {}, which is not encrypted", redact_url(&target));
            return Err(
                Error::unsupported(message).with_hint("to accept an unencrypted download, use that URL as SOURCE")
            );
        }
        (_, "http" | "https") => {}
        (_, scheme) => {
            return Err(Error::unsupported(format!("the server redirects to a {scheme}: URL, expected http or https")));
        }
    }
    if target.origin() == request_url.origin() && target.username().is_empty() {
        // The setters fail only for a URL without a host.
        _ = target.set_username(request_url.username());
        _ = target.set_password(request_url.password());
    }
    Ok(target)
}

/// Reads a response body and verifies its length.
struct BodyReader {
    response: Response,
    /// The range of the object that the body contains, or `None` if the server reported no size.
    declared_range: Option<Range<u64>>,
    received_len: u64,
    redacted_url: String,
}

impl BodyReader {
    async fn read_chunk(mut self) -> Result<Option<(Bytes, Self)>> {
        let url = &self.redacted_url;
        let chunk = self.response.chunk().await.map_err(|error| classify_connection_error(error).with_context(url))?;
        self.received_len += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        if let Some(range) = &self.declared_range {
            let declared_len = range.end - range.start;
            if self.received_len > declared_len {
                let excess_byte_count = self.received_len - declared_len;
                return Err(StoreError::OversizedBody { declared_len, excess_byte_count }.with_url(url));
            }
            if chunk.is_none() && self.received_len < declared_len {
                let actual_end = range.start + self.received_len;
                return Err(StoreError::TruncatedBody { expected_end: range.end, actual_end }.with_url(url));
            }
        }
        Ok(chunk.map(|chunk| (chunk, self)))
    }
}

fn parse_object_info(response: &Response, size: Option<u64>) -> ObjectInfo {
    let modified = get_header(response, header::LAST_MODIFIED).and_then(parse_http_date);
    let header_etag = get_header(response, header::ETAG).unwrap_or_default().replace('"', "");
    let etag = match modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()) {
        _ if !header_etag.is_empty() && !header_etag.starts_with("W/") => header_etag,
        // A weak ETag or a modification time can stay equal when the content changes. Including the size makes that
        // unlikely.
        Some(unix_time) => format!("{}-{}{header_etag}", unix_time.as_secs(), size.unwrap_or_default()),
        None => String::new(),
    };
    ObjectInfo { size, etag, modified, ..ObjectInfo::default() }
}

fn classify_error_response(response: &Response) -> Error {
    let message = format!("the server responded with {}", response.status());
    let retryable_kind = match response.status().as_u16() {
        404 | 410 => return Error::new(ErrorKind::NotFound, message),
        401 | 403 | 407 => {
            return Error::new(ErrorKind::Denied, message).with_hint(
                "check --header, and whether the URL has expired; \
                 headers are not sent after a redirect to another host",
            );
        }
        429 | 503 => ErrorKind::Throttled,
        408 | 425 | 500 | 502 | 504.. => ErrorKind::Transient,
        _ => return Error::new(ErrorKind::Store, message),
    };
    match parse_retry_after(response) {
        Some(delay) if delay > MAX_RETRY_AFTER => {
            let delay = humantime::format_duration(Duration::from_secs(delay.as_secs()));
            Error::new(ErrorKind::Store, message)
                .with_hint(format!("Retry-After is {delay}: run again after that delay"))
        }
        Some(delay) => Error::new(retryable_kind, message).with_retry_after(delay),
        None => Error::new(retryable_kind, message),
    }
}

fn classify_connection_error(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let kind = if is_certificate_error(&error) { ErrorKind::Store } else { ErrorKind::Transient };
    Error::new(kind, format_error_chain(&error)).with_source(error)
}

fn parse_retry_after(response: &Response) -> Option<Duration> {
    let value = get_header(response, header::RETRY_AFTER)?;
    if let Ok(seconds) = value.parse() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let server_time = get_header(response, header::DATE).and_then(parse_http_date).unwrap_or_else(SystemTime::now);
    parse_http_date(value)?.duration_since(server_time).ok()
}

fn get_header(response: &Response, name: HeaderName) -> Option<&str> {
    str::from_utf8(response.headers().get(name)?.as_bytes()).ok().map(str::trim)
}

fn parse_http_date(text: &str) -> Option<SystemTime> {
    chrono::DateTime::parse_from_rfc2822(text).ok().map(Into::into)
}

fn redact_url(url: &Url) -> String {
    Location::Http(url.clone()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirect_to_http_or_another_scheme_is_rejected() {
        let request_url = Url::parse("https://me:pw@a.example/x?token=t").unwrap();
        let error = resolve_redirect(&request_url, "http://a.example/x?token=t").unwrap_err();
        assert_eq!(error.to_string(), "the server redirects to http://a.example/x, which is not encrypted");
        assert_eq!(resolve_redirect(&request_url, "file:///x").unwrap_err().kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn only_a_same_origin_redirect_inherits_userinfo() {
        let request_url = Url::parse("https://me:p%40w@a.example/x").unwrap();
        let resolve_location = |location| resolve_redirect(&request_url, location).unwrap().to_string();
        assert_eq!(resolve_location("https://a.example/y"), "https://me:p%40w@a.example/y");
        assert_eq!(resolve_location("//b.example/y"), "https://b.example/y");
    }
}

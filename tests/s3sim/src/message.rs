//! HTTP requests and responses, independent of the transport.

use std::collections::BTreeMap;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;

use crate::blob::Blob;

/// Headers or query parameters, by name.
pub type FieldMap = BTreeMap<String, String>;

/// A path-style S3 request.
#[derive(Clone, Default)]
pub struct Request {
    /// The HTTP method, such as `GET`.
    pub method: String,
    /// The first segment of the path.
    pub bucket: String,
    /// The remaining path, percent-decoded.
    pub key: String,
    pub(crate) query: FieldMap,
    pub(crate) headers: FieldMap,
    pub(crate) body: Blob,
}

impl Request {
    /// Creates a request with an empty body. `target` is the path and the query, and header names are in lower case.
    pub fn new(method: &str, target: &str, headers: FieldMap) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path.strip_prefix('/').unwrap_or(path);
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        let parse_parameter = |parameter: &str| {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            (decode_percent_encoding(name), decode_percent_encoding(&value.replace('+', " ")))
        };
        Self {
            method: method.into(),
            bucket: bucket.into(),
            key: decode_percent_encoding(key),
            query: query.split('&').map(parse_parameter).collect(),
            headers,
            body: Blob::default(),
        }
    }

    /// Sets the body, which must have no chunked framing.
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Blob::from(body.into()), ..self }
    }

    /// Returns the header or trailer whose lower-case name is `name`.
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// Returns the decoded value of the query parameter `name`.
    pub fn get_query_parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// Returns the body, decoded as UTF-8 with invalid bytes replaced.
    pub fn get_body_text(&self) -> String {
        String::from_utf8_lossy(&self.body.to_vec()).into_owned()
    }

    /// Returns `N` if the request has the header `Range: bytes=N-...`.
    pub fn parse_range_start(&self) -> Option<u64> {
        self.get_header("range")?.strip_prefix("bytes=")?.split_once('-')?.0.parse().ok()
    }
}

/// An HTTP response.
#[derive(Clone, Default)]
pub struct Response {
    pub(crate) status: u16,
    pub(crate) headers: FieldMap,
    pub(crate) body: Blob,
    /// The length of a server-side copy, which takes time but none of the client's bandwidth.
    pub(crate) copied_len: u64,
}

/// A result whose error is the response to send.
pub type ApiResult<T = Response> = Result<T, Response>;

impl Response {
    /// Creates a response with no headers.
    pub fn from_text(status: u16, body: impl Into<Bytes>) -> Self {
        Self { status, body: Blob::from(body.into()), ..Self::default() }
    }

    /// Creates a response with status 200 whose body is the XML element `root` around `content`.
    pub fn from_xml(root: &str, content: &str) -> Self {
        Self::from_text(200, format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?><{root}>{content}</{root}>"))
    }

    /// Creates an S3 error response.
    pub fn from_error_code(status: u16, code: &str) -> Self {
        Self { status, ..Self::from_xml("Error", &format!("<Code>{code}</Code><Message>{code}</Message>")) }
    }

    /// Adds a header.
    pub fn with_header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.insert(name.into(), value.to_string());
        self
    }

    /// Returns the HTTP status code.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Returns the headers, except `Content-Length` and `Date`, which the transport adds.
    pub fn headers(&self) -> &FieldMap {
        &self.headers
    }

    /// Returns the body. For a HEAD request this is the object's content, of which a transport sends only the length.
    pub fn copy_body(&self) -> Vec<u8> {
        self.body.to_vec()
    }

    /// Returns the value of `Content-Length`.
    pub fn content_length(&self) -> u64 {
        self.body.len
    }
}

pub fn format_http_date(time: DateTime<Utc>) -> String {
    time.format("%a, %d %b %Y %T GMT").to_string()
}

pub fn decode_percent_encoding(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

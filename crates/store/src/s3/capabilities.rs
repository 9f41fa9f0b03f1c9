//! Capability detection for S3-compatible endpoints.
//!
//! Some stores accept `If-None-Match` or `x-amz-checksum-crc32` and ignore it, so each header counts as unsupported
//! until a response confirms it. Amazon S3 is trusted without a probe, also behind a custom endpoint. It is recognized
//! from the first response's headers, because a probe needs a write and would add round trips to every short job.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aws_sdk_s3::config::http::HttpResponse;
use aws_smithy_runtime_api::client::connection::CaptureSmithyConnection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ServerKind {
    AmazonS3,
    SeaweedFs,
    Other,
}

/// The capabilities detected from the responses of one endpoint, shared by all buckets at that endpoint.
#[derive(Debug, Default)]
pub(crate) struct EndpointCapabilities {
    server_kind: OnceLock<ServerKind>,
    has_echoed_crc32: AtomicBool,
    is_probe_started: AtomicBool,
    supports_if_none_match: OnceLock<bool>,
}

impl EndpointCapabilities {
    /// `endpoint` is `None` for AWS.
    pub fn new(endpoint: Option<&str>) -> Self {
        let server_kind = if endpoint.is_none() { OnceLock::from(ServerKind::AmazonS3) } else { OnceLock::new() };
        Self { server_kind, ..Self::default() }
    }

    /// Identifies the server from `response`, and prevents the reuse of a `connection` that the server may close.
    pub(super) fn inspect_response(&self, response: &HttpResponse, connection: Option<&CaptureSmithyConnection>) {
        // MinIO closes the connection after a 412 without sending `Connection: close`.
        if response.status().as_u16() == 412
            && !self.is_amazon_s3()
            && let Some(connection) = connection.and_then(CaptureSmithyConnection::get)
        {
            connection.poison();
        }
        // A 5xx can come from a gateway instead of the store.
        if response.status().is_server_error() {
            return;
        }
        self.server_kind.get_or_init(|| match response.headers().get("server") {
            Some("AmazonS3") => ServerKind::AmazonS3,
            Some(name) if name.starts_with("SeaweedFS") => ServerKind::SeaweedFs,
            // Without a `Server` or `x-amz-request-id` header, assume that the configured endpoint behaves like Amazon
            // S3.
            None if !response.headers().contains_key("x-amz-request-id") => ServerKind::AmazonS3,
            _ => ServerKind::Other,
        });
    }

    pub(super) fn is_amazon_s3(&self) -> bool {
        self.server_kind.get() == Some(&ServerKind::AmazonS3)
    }

    /// Returns whether keys are paths in a file tree, in which writing `a/b` silently turns the object `a` into a
    /// directory, so that listings no longer return it.
    pub(super) fn has_hierarchical_keys(&self) -> bool {
        self.server_kind.get() == Some(&ServerKind::SeaweedFs)
    }

    /// A store that has verified a CRC-32 echoes it in the response. SeaweedFS neither verifies nor echoes it.
    pub(super) fn record_crc32_echo(&self, is_echoed: bool) {
        if is_echoed && !self.verifies_crc32() {
            self.has_echoed_crc32.store(true, Relaxed);
        }
    }

    pub(super) fn verifies_crc32(&self) -> bool {
        self.is_amazon_s3() || self.has_echoed_crc32.load(Relaxed)
    }

    /// Returns the result of the `If-None-Match` probe, or `None` if no probe has been conclusive.
    pub(super) fn supports_if_none_match(&self) -> Option<bool> {
        self.supports_if_none_match.get().copied()
    }

    /// Returns true if the caller must run the `If-None-Match` probe and then call [`Self::finish_probe`].
    pub(super) fn try_start_probe(&self) -> bool {
        !self.is_amazon_s3() && !self.is_probe_started.swap(true, Relaxed)
    }

    /// Records the probe's result. If `is_supported` is `None`, the probe was inconclusive and a later write repeats
    /// it.
    pub(super) fn finish_probe(&self, is_supported: Option<bool>) {
        match is_supported {
            Some(is_supported) => _ = self.supports_if_none_match.set(is_supported),
            None => self.is_probe_started.store(false, Relaxed),
        }
    }
}

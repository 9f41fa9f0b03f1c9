//! The interface that every store implements, and the types in its requests and responses.
//!
//! [`Upload`] and [`Part`] are stored in checkpoints, so their serialized field names must not change.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use s3unpack_core::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::error::StoreError;

/// An object's metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObjectInfo {
    /// The size of the entire object. `None` only if an HTTP server does not report it.
    pub size: Option<u64>,
    /// An opaque, unquoted value that changes with the content. Empty only if an HTTP server sends no validator.
    pub etag: String,
    /// The version id, in a versioned bucket.
    pub version_id: Option<String>,
    /// A local file's ctime, with nanoseconds. Unlike `etag`, it changes when a file is rewritten with its size and
    /// mtime preserved, and also on `chmod`, a rename or a new link. `None` in other stores.
    pub revision: Option<String>,
    /// The last modification time.
    pub modified: Option<SystemTime>,
    /// The full-object CRC-32, if the store has one. Only [`Backend::head`] is required to report it.
    pub crc32: Option<u32>,
    /// User metadata, with lowercase names. Only [`Backend::head`] is required to report it.
    pub metadata: Vec<(String, String)>,
}

/// The version of an object that a request applies to. The default value selects the current version unconditionally.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObjectVersion {
    /// The expected ETag. A mismatch is an [`ErrorKind::Precondition`](s3unpack_core::ErrorKind::Precondition).
    pub etag: Option<String>,
    /// The version id to select instead of the current version.
    pub version_id: Option<String>,
}

/// A GET response whose body has not been read.
pub struct Download {
    /// The object's metadata.
    pub info: ObjectInfo,
    /// False if the server ignored the range, in which case `body` is the entire object from offset 0.
    pub is_ranged: bool,
    /// The body. If the connection fails, the stream yields an
    /// [`ErrorKind::Transient`](s3unpack_core::ErrorKind::Transient).
    pub body: BoxStream<'static, Result<Bytes>>,
}

/// The precondition of a write. A violation is an [`ErrorKind::Precondition`](s3unpack_core::ErrorKind::Precondition).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The key does not exist (`If-None-Match: *`).
    Absent,
    /// The key exists and has this ETag (`If-Match`).
    Matches(String),
}

/// The metadata to store with a new object.
#[derive(Clone, Debug, Default)]
pub struct Attributes {
    /// The Content-Type.
    pub content_type: String,
    /// User metadata, with lowercase names and printable ASCII values.
    pub metadata: Vec<(&'static str, String)>,
    /// Marks a state object, which is encrypted like an output but gets no storage class, Cache-Control or public ACL.
    pub is_state: bool,
}

/// A multipart upload in progress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upload {
    /// The key of the object that the upload creates.
    pub key: String,
    /// The upload id that the store assigned.
    pub id: String,
}

/// A part's position in its object. Parts can be uploaded in any order, and more than once.
#[derive(Clone, Copy, Debug)]
pub struct PartPosition {
    /// The part number. Numbers start at 1 and have no gaps.
    pub number: u32,
    /// The offset of the part's first byte in the object.
    pub offset: u64,
}

/// An uploaded part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// The part's size in bytes.
    pub size: u64,
    /// The part's CRC-32.
    pub crc32: u32,
    /// The ETag that the store returned for the part.
    pub etag: String,
}

/// A byte range of another object, for a server-side copy.
#[derive(Clone, Debug)]
pub struct CopySource {
    /// The object, as returned by its backend's [`Backend::get_copy_origin`].
    pub origin: CopyOrigin,
    /// The version to copy from.
    pub version: ObjectVersion,
    /// The byte range to copy.
    pub range: Range<u64>,
}

/// The address of an S3 object that is the source of a server-side copy.
#[derive(Clone, Debug)]
pub struct CopyOrigin {
    /// The object's custom endpoint, or `None` for AWS. A copy cannot cross endpoints.
    pub endpoint: Option<String>,
    /// The object's bucket.
    pub bucket: String,
    /// The object's key.
    pub key: String,
}

/// The start position of a listing.
#[derive(Clone, Debug)]
pub enum ListFrom {
    /// The first key.
    Start,
    /// The first key that sorts after the specified key. Requires [`Capabilities::can_list_after_key`].
    After(String),
    /// The end of the page that returned this continuation token.
    Token(String),
}

/// One page of a recursive listing. It is sorted only if [`Capabilities::can_list_after_key`] is true.
#[derive(Debug, Default)]
pub struct ListPage {
    /// Full keys, each with its size, ETag and modification time.
    pub objects: Vec<(String, ObjectInfo)>,
    /// The continuation token, or `None` on the last page.
    pub token: Option<String>,
}

/// The properties of a backend that affect how callers use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Requests need no network round trip, so high concurrency only increases memory use and cache misses.
    pub is_local: bool,
    /// Listings are sorted by key, and [`ListFrom::After`] is supported.
    pub can_list_after_key: bool,
}

/// Records when a long-running response last delivered bytes, so that it is not treated as stalled. Clones share the
/// timestamp.
#[derive(Clone, Debug, Default)]
pub struct ResponseProgress(Arc<Mutex<Option<Instant>>>);

impl ResponseProgress {
    /// Records that response bytes have just arrived.
    pub fn record_activity(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub(crate) fn last_activity(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

/// One bucket, directory or URL. Each method makes one attempt, and its future can be dropped at any await point.
///
/// Errors name the object and the cause. Retryable errors are `Transient` or `Throttled`.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Returns the URL of `key` for messages and provenance: `s3://bucket/key`, an absolute path, or an HTTP URL
    /// without its userinfo and query.
    fn url(&self, key: &str) -> String;

    /// Returns [`Backend::url`] with every symlink resolved, so that one local file has one URL.
    fn resolve_url(&self, key: &str) -> String {
        self.url(key)
    }

    /// Returns the properties of this backend. Sends no request.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Returns the normalized URL of a custom S3 endpoint, or `None` for AWS, a local directory or a URL source.
    fn endpoint(&self) -> Option<&str> {
        None
    }

    /// Starts reading a non-empty `range`, clamped to the object's size. An empty object yields an empty body.
    ///
    /// `NotFound` proves that the object does not exist: S3 responded with `NoSuchKey` or `NoSuchVersion`, a file is
    /// missing, or an HTTP server responded with 404 or 410.
    async fn get(&self, key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download>;

    /// Returns the current object's metadata, or `None` on any 404. A HEAD response has no error code, so use
    /// [`Backend::get`] to confirm a deletion.
    async fn head(&self, key: &str) -> Result<Option<ObjectInfo>>;

    /// Lists up to `limit` (at most 1,000) objects under `prefix`, which is empty or ends in `/`.
    async fn list(&self, prefix: &str, _from: &ListFrom, _limit: u32) -> Result<ListPage> {
        Err(build_unsupported_error(self.url(prefix), "listing"))
    }

    /// Writes an object atomically and returns its ETag.
    async fn put(
        &self,
        key: &str,
        _body: Bytes,
        _crc32: u32,
        _attributes: &Attributes,
        _condition: &Condition,
    ) -> Result<String> {
        Err(build_unsupported_error(self.url(key), "writes"))
    }

    /// Deletes the object if it matches `version`. Returns false if the store reports that it does not exist, which S3
    /// does only if `version` has an ETag.
    async fn delete(&self, key: &str, _version: &ObjectVersion) -> Result<bool> {
        Err(build_unsupported_error(self.url(key), "deletes"))
    }

    /// Starts a multipart upload, which persists after this process exits.
    async fn create_upload(&self, key: &str, _attributes: &Attributes) -> Result<Upload> {
        Err(build_unsupported_error(self.url(key), "writes"))
    }

    /// Uploads one part.
    async fn put_part(&self, upload: &Upload, _position: PartPosition, _body: Bytes, _crc32: u32) -> Result<Part> {
        Err(build_unsupported_error(self.url(&upload.key), "writes"))
    }

    /// Returns the address of `key` for a server-side copy, or `None` if the store has no such copies.
    fn get_copy_origin(&self, _key: &str) -> Option<CopyOrigin> {
        None
    }

    /// Returns false if [`Backend::copy_part`] is known to fail for `origin`.
    fn can_copy_from(&self, _origin: &CopyOrigin) -> bool {
        false
    }

    /// Creates one part by a server-side copy. Returns `Unsupported` if the store rejects it or reports no CRC-32.
    async fn copy_part(&self, upload: &Upload, _position: PartPosition, _source: &CopySource) -> Result<Part> {
        Err(build_unsupported_error(self.url(&upload.key), "server-side copies"))
    }

    /// Publishes exactly `parts`, in order, as one object whose CRC-32 is `crc32`, and returns its ETag. A store that
    /// sends keep-alive bytes while it assembles the object reports them to `progress`.
    async fn complete_upload(
        &self,
        upload: &Upload,
        _parts: &[Part],
        _crc32: u32,
        _condition: &Condition,
        _progress: &ResponseProgress,
    ) -> Result<String> {
        Err(build_unsupported_error(self.url(&upload.key), "writes"))
    }

    /// Aborts an upload. Succeeds if the upload does not exist.
    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        Err(build_unsupported_error(self.url(&upload.key), "writes"))
    }

    /// Lists the open uploads for exactly `key`, each with its start time.
    async fn list_uploads(&self, _key: &str) -> Result<Vec<(Upload, SystemTime)>> {
        Ok(Vec::new())
    }

    /// Flushes all completed writes to durable storage.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }
}

fn build_unsupported_error(url: String, operation: &'static str) -> Error {
    StoreError::UnsupportedOperation { operation }.with_url(url)
}

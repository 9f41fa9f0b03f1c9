//! Adds retries, stall timeouts and concurrency limits to the requests of a [`Backend`].

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::TryStreamExt;
use s3unpack_core::{ErrorKind, Result};

use crate::backend::*;
use crate::cancellation::Cancellation;
use crate::error::StoreError;
use crate::retry::{RequestKind, RequestScheduler, RetryState};
use crate::upload_limiter::UploadLimiter;

/// The minimum throughput of a server-side copy that is not treated as stalled: 5 MB/s.
const MIN_COPY_BYTES_PER_MICROSECOND: u64 = 5;
/// Extends the timeout of CompleteMultipartUpload, for which S3 can need minutes with 10,000 parts.
const COMPLETE_TIMEOUT_PER_PART: Duration = Duration::from_millis(30);

/// The result of [`Store::read`].
#[derive(Debug)]
pub struct ReadResponse {
    /// The object's metadata.
    pub info: ObjectInfo,
    /// See [`Download::is_ranged`].
    pub is_ranged: bool,
}

/// A backend whose requests are retried, timed out and limited in number. Clones share their limits.
#[derive(Clone)]
pub struct Store {
    scheduler: RequestScheduler,
}

impl Store {
    /// Creates a store with up to `max_writes` concurrent writes. In addition it allows half as many reads, and a
    /// quarter as many requests that create or complete an upload.
    pub fn new(backend: Arc<dyn Backend>, upload_limiter: Arc<UploadLimiter>, max_writes: usize) -> Self {
        Self { scheduler: RequestScheduler::new(backend, upload_limiter, max_writes) }
    }

    /// Returns a handle whose requests fail with [`ErrorKind::Stopped`] once `cancellation` is triggered.
    pub fn with_cancellation(&self, cancellation: &Cancellation) -> Self {
        Self { scheduler: self.scheduler.with_cancellation(cancellation) }
    }

    /// Returns a handle that bypasses the concurrency limits and cannot be cancelled. Leases and checkpoints use it,
    /// because their requests must not be queued behind member uploads.
    pub fn with_priority(&self) -> Self {
        Self { scheduler: self.scheduler.with_priority() }
    }

    /// Returns the limiter for the request bodies that are sent to this store.
    pub fn upload_limiter(&self) -> &Arc<UploadLimiter> {
        self.scheduler.upload_limiter()
    }

    /// Returns the backend, whose requests are not retried.
    pub fn backend(&self) -> &dyn Backend {
        self.scheduler.backend()
    }

    /// See [`Backend::get`]. The request is retried, but the caller must handle errors in the body stream.
    pub async fn get(&self, key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download> {
        self.scheduler.send_request(key, RequestKind::Read, || self.backend().get(key, range.clone(), version)).await
    }

    /// Passes the bytes of `range`, clamped to the object's size, to `sink` in order. If the body stream fails or
    /// stalls, the read resumes at the next offset. All bytes come from one version.
    pub async fn read(
        &self,
        key: &str,
        mut range: Range<u64>,
        version: &ObjectVersion,
        sink: &mut (dyn FnMut(&[u8]) -> Result<()> + Send),
    ) -> Result<ReadResponse> {
        let mut version = version.clone();
        let mut retry_state = RetryState::new(&self.scheduler, key, RequestKind::Read);
        loop {
            let permit = retry_state.start_attempt().await?;
            let start_offset = range.start;
            let result = self.read_single_response(key, &mut range, &mut version, sink, &retry_state).await;
            if range.start > start_offset {
                retry_state.reset_failure_count();
            }
            if let Some(response) = retry_state.finish_attempt(permit, result).await? {
                return Ok(response);
            }
        }
    }

    /// Makes one attempt of [`Store::read`]. Advances `range`, and sets the ETag in `version` for later attempts.
    async fn read_single_response(
        &self,
        key: &str,
        range: &mut Range<u64>,
        version: &mut ObjectVersion,
        sink: &mut (dyn FnMut(&[u8]) -> Result<()> + Send),
        retry_state: &RetryState<'_>,
    ) -> Result<ReadResponse> {
        let add_url = |error: StoreError| error.with_url(self.backend().url(key));
        let Download { info, is_ranged, mut body } =
            retry_state.run_with_timeout(self.backend().get(key, range.clone(), version)).await?;
        // Some stores ignore If-Match.
        StoreError::check_etag(version.etag.as_deref(), &info.etag).map_err(add_url)?;
        version.etag.get_or_insert_with(|| info.etag.clone());
        if !is_ranged && range.start > 0 {
            return Err(add_url(StoreError::RangesUnsupported { offset: range.start }));
        }
        range.end = range.end.min(info.size.unwrap_or(u64::MAX));
        while let Some(chunk) = retry_state.run_with_timeout(body.try_next()).await? {
            let len_in_range = range.end.saturating_sub(range.start).min(chunk.len() as u64);
            sink(&chunk[..len_in_range as usize])?;
            range.start += len_in_range;
            if len_in_range < chunk.len() as u64 {
                break;
            }
        }
        if range.start < range.end && info.size.is_some() {
            return Err(add_url(StoreError::TruncatedBody { expected_end: range.end, actual_end: range.start }));
        }
        Ok(ReadResponse { info, is_ranged })
    }

    /// Returns the next chunk of a download from [`Store::get`], or `Transient` if none arrives within two minutes.
    pub async fn read_next_chunk(&self, key: &str, download: &mut Download) -> Result<Option<Bytes>> {
        RetryState::new(&self.scheduler, key, RequestKind::StreamChunk).run_with_timeout(download.body.try_next()).await
    }

    /// See [`Backend::head`].
    pub async fn head(&self, key: &str) -> Result<Option<ObjectInfo>> {
        self.scheduler.send_request(key, RequestKind::Read, || self.backend().head(key)).await
    }

    /// See [`Backend::list`].
    pub async fn list(&self, prefix: &str, from: &ListFrom, limit: u32) -> Result<ListPage> {
        self.scheduler.send_request(prefix, RequestKind::List, || self.backend().list(prefix, from, limit)).await
    }

    /// See [`Backend::put`]. If a response is lost, the retry can fail `condition` on the first attempt's own object.
    pub async fn put(
        &self,
        key: &str,
        body: Bytes,
        crc32: u32,
        attributes: &Attributes,
        condition: &Condition,
    ) -> Result<String> {
        let send_attempt = || self.backend().put(key, body.clone(), crc32, attributes, condition);
        self.scheduler.send_request(key, RequestKind::Write, send_attempt).await
    }

    /// See [`Backend::delete`].
    pub async fn delete(&self, key: &str, version: &ObjectVersion) -> Result<bool> {
        self.scheduler.send_request(key, RequestKind::Write, || self.backend().delete(key, version)).await
    }

    /// Deletes the object if its ETag is `etag`. Returns false if the object at `key` has a different ETag.
    pub async fn delete_if_match(&self, key: &str, etag: &str) -> Result<bool> {
        match self.delete(key, &ObjectVersion { etag: Some(etag.into()), version_id: None }).await {
            Err(error) if error.kind() == ErrorKind::Precondition => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// See [`Backend::create_upload`]. Sets `may_have_leaked` if an attempt was dropped or failed transiently, because
    /// the store may then have created an upload whose id was never received.
    pub async fn create_upload(
        &self,
        key: &str,
        attributes: &Attributes,
        may_have_leaked: &AtomicBool,
    ) -> Result<Upload> {
        let send_attempt = || async {
            let mut guard = SetFlagOnDrop(Some(may_have_leaked));
            let result = self.backend().create_upload(key, attributes).await;
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Transient) {
                guard.0 = None;
            }
            result
        };
        self.scheduler.send_request(key, RequestKind::CreateUpload, send_attempt).await
    }

    /// See [`Backend::put_part`].
    pub async fn put_part(&self, upload: &Upload, position: PartPosition, body: Bytes, crc32: u32) -> Result<Part> {
        let send_attempt = || self.backend().put_part(upload, position, body.clone(), crc32);
        self.scheduler.send_request(&upload.key, RequestKind::Write, send_attempt).await
    }

    /// See [`Backend::copy_part`].
    pub async fn copy_part(&self, upload: &Upload, position: PartPosition, source: &CopySource) -> Result<Part> {
        let size = source.range.end - source.range.start;
        let kind =
            RequestKind::CopyPart { extra_timeout: Duration::from_micros(size / MIN_COPY_BYTES_PER_MICROSECOND) };
        self.scheduler.send_request(&upload.key, kind, || self.backend().copy_part(upload, position, source)).await
    }

    /// See [`Backend::complete_upload`]. After `UploadLost`, the caller must start a new upload.
    pub async fn complete_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        crc32: u32,
        condition: &Condition,
    ) -> Result<String> {
        let progress = &ResponseProgress::default();
        let kind =
            RequestKind::CompleteUpload { extra_timeout: COMPLETE_TIMEOUT_PER_PART * parts.len() as u32, progress };
        let send_attempt = || self.backend().complete_upload(upload, parts, crc32, condition, progress);
        self.scheduler.send_request(&upload.key, kind, send_attempt).await
    }

    /// See [`Backend::abort_upload`].
    pub async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.scheduler.send_request(&upload.key, RequestKind::Write, || self.backend().abort_upload(upload)).await
    }

    /// See [`Backend::list_uploads`].
    pub async fn list_uploads(&self, key: &str) -> Result<Vec<(Upload, SystemTime)>> {
        self.scheduler.send_request(key, RequestKind::List, || self.backend().list_uploads(key)).await
    }
}

/// Sets the referenced flag on drop. Setting the field to `None` disarms the guard.
struct SetFlagOnDrop<'a>(Option<&'a AtomicBool>);

impl Drop for SetFlagOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(flag) = self.0 {
            flag.store(true, Relaxed);
        }
    }
}

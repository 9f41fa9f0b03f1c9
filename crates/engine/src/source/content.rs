//! The content of one version of a source: its first bytes in memory, and blocking readers for the remainder.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use s3unpack_archive::format::{DETECTION_LEN, describe_content};
use s3unpack_archive::walker::{SkipRead, SourceReader, WalkSource};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Cancellation, CopyOrigin, ObjectInfo, ObjectRef, ObjectVersion};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::prefetcher::Prefetcher;
use super::remote::{ReadScheduler, RemoteReader, RemoteSource};
use super::response_stream::ResponseStream;
use crate::error::EngineError;
use crate::memory::KIB;

/// The length of a `Large` first read. It covers a small archive completely, and delays a large archive by only 6 ms.
const LARGE_FIRST_READ_LEN: u64 = 512 * KIB;
/// The first read is retried from offset 0, because a server that cannot resume a truncated response may still send a
/// complete response.
const MAX_FIRST_READ_ATTEMPTS: u32 = 3;

/// How much of a source the first request fetches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FirstReadSize {
    /// The entire source will probably be decoded.
    Large,
    /// Only the format or the directory may be needed.
    DetectionOnly,
}

pub(crate) struct SourceContent {
    pub info: ObjectInfo,
    first_bytes: Bytes,
    /// `None` if `first_bytes` is the entire source.
    remote: Option<RemoteSource>,
    _first_bytes_permit: OwnedSemaphorePermit,
}

impl SourceContent {
    /// Fetches the first bytes of `object`, in `version_id` or else in its current version.
    pub async fn open(
        object: &ObjectRef,
        version_id: Option<String>,
        listed_size: Option<u64>,
        first_read_size: FirstReadSize,
        scheduler: &Arc<ReadScheduler>,
        cancellation: &Cancellation,
    ) -> Result<Self> {
        let max_len = if first_read_size == FirstReadSize::Large { LARGE_FIRST_READ_LEN } else { DETECTION_LEN as u64 };
        let expected_len = listed_size.map(|size| size.min(max_len));
        let permit = scheduler.budget.first_bytes_quota.acquire_bytes(expected_len.unwrap_or(max_len));
        let permit = cancellation.run_unless_stopped(permit).await?;
        let object = ObjectRef { store: object.store.with_cancellation(cancellation), key: object.key.clone() };
        let mut version = ObjectVersion { etag: None, version_id };
        let mut attempt_count = 1;
        let (first_bytes, response) = loop {
            let mut bytes = Vec::with_capacity(expected_len.unwrap_or(0) as usize);
            let mut append_chunk = |chunk: &[u8]| {
                bytes.extend_from_slice(chunk);
                Ok(())
            };
            match object.store.read(&object.key, 0..max_len, &version, &mut append_chunk).await {
                Err(error) if error.kind() == ErrorKind::Unsupported && attempt_count < MAX_FIRST_READ_ATTEMPTS => {
                    attempt_count += 1;
                }
                response => break (Bytes::from(bytes), response?),
            }
        };
        let mut info = response.info;
        if (first_bytes.len() as u64) < max_len {
            info.size = Some(first_bytes.len() as u64);
        } else if !response.is_ranged && info.etag.is_empty() {
            // The bytes will be read from a second response, whose length may differ from that of the first response.
            info.size = None;
        }
        version.etag = Some(info.etag.clone());
        let remote = (info.size != Some(first_bytes.len() as u64)).then(|| RemoteSource {
            object,
            version,
            supports_ranges: response.is_ranged && info.size.is_some(),
            cancellation: cancellation.clone(),
            runtime: Handle::current(),
            scheduler: Arc::clone(scheduler),
            furthest_offset: AtomicU64::new(0),
        });
        Ok(Self { info, first_bytes, remote, _first_bytes_permit: permit })
    }

    /// Returns the bytes from which the format is detected.
    pub fn detection_bytes(&self) -> &[u8] {
        &self.first_bytes[..self.first_bytes.len().min(DETECTION_LEN)]
    }

    pub fn build_non_archive_error(&self) -> Error {
        EngineError::NotAnArchive { content: describe_content(self.detection_bytes()).to_string() }.into()
    }

    /// Returns this version as the origin of a server-side copy, if the store supports server-side copies.
    pub fn get_copy_origin(&self) -> Option<(CopyOrigin, &ObjectVersion)> {
        let RemoteSource { object, version, .. } = self.remote.as_ref()?;
        Some((object.store.backend().get_copy_origin(&object.key)?, version))
    }
}

impl WalkSource for SourceContent {
    fn size(&self) -> Option<u64> {
        self.info.size
    }

    fn has_random_access(&self) -> bool {
        self.remote.as_ref().is_none_or(|remote| remote.supports_ranges)
    }

    fn furthest_offset(&self) -> u64 {
        self.remote.as_ref().map_or(self.first_bytes.len() as u64, |remote| remote.furthest_offset.load(Relaxed))
    }

    fn open_range(&self, range: Range<u64>) -> Result<Box<dyn SourceReader + '_>> {
        let end = range.end.min(self.info.size.unwrap_or(u64::MAX));
        let start = range.start.min(end);
        let first_len = self.first_bytes.len() as u64;
        let mut buffered_bytes = self.first_bytes.slice(start.min(first_len) as usize..end.min(first_len) as usize);
        let remote_reader: Option<Box<dyn RemoteReader + '_>> = match &self.remote {
            Some(remote) if !remote.supports_ranges => {
                // A second response may differ from the first, so all bytes come from the second.
                buffered_bytes.clear();
                Some(Box::new(ResponseStream::new(remote, start..end)))
            }
            Some(remote) if end > start.max(first_len) => {
                Some(Box::new(Prefetcher::new(remote, start.max(first_len)..end)?))
            }
            _ => None,
        };
        Ok(Box::new(RangeReader { buffered_bytes, remote_reader, error: None }))
    }
}

/// Reads one range of a source. After an error, every read returns that error.
struct RangeReader<'a> {
    buffered_bytes: Bytes,
    remote_reader: Option<Box<dyn RemoteReader + 'a>>,
    error: Option<Error>,
}

impl BufRead for RangeReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match (&self.error, &mut self.remote_reader) {
            (Some(error), _) => Err(error.clone().into()),
            (None, Some(reader)) if self.buffered_bytes.is_empty() => {
                Ok(reader.fill_buffer().inspect_err(|error| self.error = Some(error.clone()))?)
            }
            _ => Ok(&self.buffered_bytes),
        }
    }

    fn consume(&mut self, byte_count: usize) {
        match &mut self.remote_reader {
            Some(reader) if self.buffered_bytes.is_empty() => reader.consume_bytes(byte_count),
            _ => self.buffered_bytes.advance(byte_count),
        }
    }
}

impl Read for RangeReader<'_> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let read_len = self.fill_buf()?.read(output)?;
        self.consume(read_len);
        Ok(read_len)
    }
}

impl SkipRead for RangeReader<'_> {
    fn skip(&mut self, byte_count: u64) -> io::Result<u64> {
        if let Some(error) = &self.error {
            return Err(error.clone().into());
        }
        let buffered_len = byte_count.min(self.buffered_bytes.len() as u64);
        self.buffered_bytes.advance(buffered_len as usize);
        let remote_len =
            self.remote_reader.as_mut().map_or(Ok(0), |reader| reader.skip_bytes(byte_count - buffered_len));
        Ok(buffered_len + remote_len.inspect_err(|error| self.error = Some(error.clone()))?)
    }
}

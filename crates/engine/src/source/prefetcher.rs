//! Reads a long range with concurrent short range requests, and delivers the bytes in order. One S3 connection provides
//! about 85 MB/s.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use s3unpack_core::Result;
use tokio_util::task::AbortOnDropHandle;

use super::remote::{RemoteReader, RemoteSource, build_source_replaced_error, map_to_source_changed};
use crate::blocking::convert_join_error;
use crate::memory::{KIB, MIB, PooledBuffer};

/// The first requests are short, so that decoding starts early.
const FIRST_REQUEST_LEN: u64 = 512 * KIB;
/// The initial read-ahead window is small, because with low bandwidth each additional request delays the first request.
const FIRST_WINDOW_LEN: u64 = 16 * MIB;
/// The read-ahead window after a seek. It is small because another seek is likely, as when a tar of large members is
/// listed.
const WINDOW_LEN_AFTER_SEEK: u64 = 128 * KIB;
/// The window grows by this multiple of each range that is delivered.
const WINDOW_GROWTH_FACTOR: u64 = 4;
/// The maximum read-ahead window for a local file, which the kernel also reads ahead.
const MAX_LOCAL_WINDOW_LEN: u64 = 4 * MIB;

pub(super) struct Prefetcher<'a> {
    source: &'a RemoteSource,
    /// The offset of the next byte to deliver.
    position: u64,
    end: u64,
    /// The start offset and the bytes of the range that is being delivered.
    current_range: Option<(u64, PooledBuffer)>,
    requests: VecDeque<(Range<u64>, AbortOnDropHandle<Result<PooledBuffer>>)>,
    buffer_len: u64,
    next_request_len: u64,
    window_len: u64,
    is_active: bool,
}

impl<'a> Prefetcher<'a> {
    pub fn new(source: &'a RemoteSource, range: Range<u64>) -> Result<Self> {
        let budget = &source.scheduler.budget;
        let range_len = range.end - range.start;
        let buffer_len = budget.compute_range_len().min(range_len);
        let mut prefetcher = Self {
            source,
            position: range.start,
            end: range.end,
            current_range: None,
            requests: VecDeque::new(),
            buffer_len,
            next_request_len: if range_len == buffer_len { buffer_len } else { FIRST_REQUEST_LEN },
            window_len: FIRST_WINDOW_LEN,
            is_active: false,
        };
        prefetcher.start_request(budget.read_pool.acquire_buffer(buffer_len)?);
        Ok(prefetcher)
    }

    fn get_next_request_offset(&self) -> u64 {
        let delivered_end = self.current_range.as_ref().map_or(0, |(start, buffer)| start + buffer.len() as u64);
        self.requests.back().map_or(self.position.max(delivered_end), |(range, _)| range.end)
    }

    fn start_request(&mut self, mut buffer: PooledBuffer) {
        let start = self.get_next_request_offset();
        let end = self.end.min(start + self.next_request_len.min(self.buffer_len));
        self.next_request_len = (2 * self.next_request_len).min(self.buffer_len);
        let object = self.source.object.clone();
        let version = self.source.version.clone();
        buffer.clear();
        let request = async move {
            let mut append_chunk = |chunk: &[u8]| {
                buffer.append(chunk);
                Ok(())
            };
            let response = object.store.read(&object.key, start..end, &version, &mut append_chunk).await;
            response.map_err(|error| map_to_source_changed(error, &version))?;
            if buffer.len() as u64 == end - start { Ok(buffer) } else { Err(build_source_replaced_error(&version)) }
        };
        self.requests.push_back((start..end, AbortOnDropHandle::new(self.source.runtime.spawn(request))));
    }

    fn fill_window(&mut self) {
        let scheduler = &self.source.scheduler;
        let read_pool = &scheduler.budget.read_pool;
        let pool_share = read_pool.capacity() / scheduler.active_reader_count.load(Relaxed).max(1) as u64;
        let is_local = self.source.object.store.backend().capabilities().is_local;
        let window_len = if is_local { self.window_len.min(MAX_LOCAL_WINDOW_LEN) } else { self.window_len };
        while self.get_next_request_offset() < self.end.min(self.position.saturating_add(window_len))
            && (self.requests.len() as u64 + 1) * self.buffer_len < pool_share
            && let Some(buffer) = read_pool.try_acquire_buffer(self.buffer_len)
        {
            self.start_request(buffer);
        }
    }

    fn wait_for_next_range(&mut self) -> Result<()> {
        // The reader keeps its last buffer, so that an active reader never waits for the pool.
        let last_buffer = self.current_range.take().map(|(_, buffer)| buffer).filter(|_| self.requests.is_empty());
        if self.requests.is_empty() {
            let read_pool = &self.source.scheduler.budget.read_pool;
            self.start_request(last_buffer.map_or_else(|| read_pool.acquire_buffer(self.buffer_len), Ok)?);
        }
        self.fill_window();
        let (range, request) = self.requests.pop_front().expect("a request was just started");
        let buffer = self.source.block_on(request)?.map_err(convert_join_error)??;
        self.window_len = self.window_len.saturating_add(WINDOW_GROWTH_FACTOR * buffer.len() as u64);
        self.source.furthest_offset.fetch_max(range.end, Relaxed);
        self.current_range = Some((range.start, buffer));
        self.fill_window();
        Ok(())
    }

    fn get_unread_bytes(&self) -> &[u8] {
        let Some((start, buffer)) = &self.current_range else { return &[] };
        let offset = usize::try_from(self.position - start).unwrap_or(usize::MAX);
        buffer.as_ref().get(offset..).unwrap_or_default()
    }
}

impl RemoteReader for Prefetcher<'_> {
    fn fill_buffer(&mut self) -> Result<&[u8]> {
        if !self.is_active {
            self.is_active = true;
            self.source.scheduler.active_reader_count.fetch_add(1, Relaxed);
        }
        if self.get_unread_bytes().is_empty() && self.position < self.end {
            self.wait_for_next_range()?;
        }
        Ok(self.get_unread_bytes())
    }

    fn consume_bytes(&mut self, byte_count: usize) {
        self.position += byte_count as u64;
    }

    fn skip_bytes(&mut self, byte_count: u64) -> Result<u64> {
        let skipped_len = byte_count.min(self.end - self.position);
        let requested_end = self.get_next_request_offset();
        self.position += skipped_len;
        self.requests.retain(|(range, _)| range.end > self.position);
        if self.position > requested_end + self.buffer_len {
            self.window_len = WINDOW_LEN_AFTER_SEEK;
            self.next_request_len = WINDOW_LEN_AFTER_SEEK;
        }
        Ok(skipped_len)
    }
}

impl Drop for Prefetcher<'_> {
    fn drop(&mut self) {
        if self.is_active {
            self.source.scheduler.active_reader_count.fetch_sub(1, Relaxed);
        }
    }
}

//! Reads from a web server that ignores ranges, using one response from its first byte.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};
use s3unpack_core::{Error, ErrorKind, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::remote::{RemoteReader, RemoteSource, map_to_source_changed};

const MAX_QUEUED_CHUNKS: usize = 8;

pub(super) struct ResponseStream<'a> {
    source: &'a RemoteSource,
    /// `Ok(None)` marks the end of the response, which distinguishes it from a download task that was cancelled.
    chunks: mpsc::Receiver<Result<Option<Bytes>>>,
    current_chunk: Bytes,
    /// The offset of `current_chunk` in the source.
    position: u64,
    range: Range<u64>,
    _download_task: AbortOnDropHandle<()>,
}

impl<'a> ResponseStream<'a> {
    pub fn new(source: &'a RemoteSource, range: Range<u64>) -> Self {
        let (sender, chunks) = mpsc::channel(MAX_QUEUED_CHUNKS);
        let object = source.object.clone();
        let version = source.version.clone();
        let download_task = source.runtime.spawn(async move {
            let forward_chunks = async {
                let response = object.store.get(&object.key, 0..u64::MAX, &version).await;
                let mut download = response.map_err(|error| map_to_source_changed(error, &version))?;
                while let Some(chunk) = object.store.read_next_chunk(&object.key, &mut download).await? {
                    if sender.send(Ok(Some(chunk))).await.is_err() {
                        break;
                    }
                }
                Ok(None)
            };
            let _ = sender.send(forward_chunks.await).await;
        });
        let _download_task = AbortOnDropHandle::new(download_task);
        Self { source, chunks, current_chunk: Bytes::new(), position: 0, range, _download_task }
    }
}

impl RemoteReader for ResponseStream<'_> {
    fn fill_buffer(&mut self) -> Result<&[u8]> {
        while self.current_chunk.is_empty() && self.position < self.range.end {
            match self.source.block_on(self.chunks.recv())?.transpose()? {
                Some(Some(chunk)) => self.current_chunk = chunk,
                Some(None) if self.range.end == u64::MAX => self.range.end = self.position,
                _ => {
                    let expected_clause = match self.range.end {
                        u64::MAX => String::new(),
                        end => format!(": expected at least {end}"),
                    };
                    let message = format!(
                        "the response from {} was truncated after {} bytes{expected_clause}",
                        self.source.object.url(),
                        self.position
                    );
                    return Err(Error::new(ErrorKind::Transient, message));
                }
            }
            let chunk_len = self.current_chunk.len() as u64;
            self.source.furthest_offset.fetch_max(self.position + chunk_len, Relaxed);
            self.consume_bytes(self.range.start.saturating_sub(self.position).min(chunk_len) as usize);
        }
        let available_len = (self.range.end - self.position).min(self.current_chunk.len() as u64);
        Ok(&self.current_chunk[..available_len as usize])
    }

    fn consume_bytes(&mut self, byte_count: usize) {
        self.current_chunk.advance(byte_count);
        self.position += byte_count as u64;
    }

    fn skip_bytes(&mut self, byte_count: u64) -> Result<u64> {
        let mut remaining_len = byte_count;
        while remaining_len > 0
            && let step_len @ 1.. = remaining_len.min(self.fill_buffer()?.len() as u64)
        {
            self.consume_bytes(step_len as usize);
            remaining_len -= step_len;
        }
        Ok(byte_count - remaining_len)
    }
}

//! Streams a range of a file. Unlike an S3 object, a file can change while it is read, so each chunk is validated.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use s3unpack_core::Result;

use super::blocking::{MAX_INLINE_IO_SIZE, run_blocking};
use super::errors::classify_io_error;
use crate::error::StoreError;

const MAX_CHUNK_SIZE: u64 = 1 << 20;

/// Streams `range`, clamped to the size in `metadata`. Yields `Precondition` if the file no longer matches `metadata`.
pub(super) fn stream_file_range(
    file: File,
    metadata: Metadata,
    range: Range<u64>,
    url: String,
) -> BoxStream<'static, Result<Bytes>> {
    let remaining_range = range.start..range.end.min(metadata.len());
    let chunks = stream::try_unfold(FileReader { file, metadata, remaining_range }, async |reader| {
        match reader.get_next_chunk_size() {
            0 => Ok(None),
            1..=MAX_INLINE_IO_SIZE => reader.read_chunk().map(Some),
            _ => run_blocking(move || reader.read_chunk()).await.map(Some),
        }
    });
    chunks.map(move |result| result.map_err(|error| classify_io_error(error, &url))).boxed()
}

/// Names the first field that differs between `previous` and `current`. Without `has_changed`, the read at `offset`
/// returned no bytes, so the file ended there.
#[cold]
fn build_file_changed_error(offset: u64, previous: &Metadata, current: &Metadata, has_changed: bool) -> StoreError {
    let format_mtime = |metadata: &Metadata| format!("{}.{:09}", metadata.mtime(), metadata.mtime_nsec());
    let format_ctime = |metadata: &Metadata| format!("{}.{:09}", metadata.ctime(), metadata.ctime_nsec());
    let (field, expected, actual) = if !has_changed {
        ("size", previous.len().to_string(), offset.to_string())
    } else if current.len() != previous.len() {
        ("size", previous.len().to_string(), current.len().to_string())
    } else if format_mtime(current) != format_mtime(previous) {
        ("mtime", format_mtime(previous), format_mtime(current))
    } else {
        ("ctime", format_ctime(previous), format_ctime(current))
    };
    StoreError::FileChanged { offset, field, expected, actual }
}

struct FileReader {
    file: File,
    /// The file's metadata when it was opened, or after the last accepted change of its ctime.
    metadata: Metadata,
    remaining_range: Range<u64>,
}

impl FileReader {
    fn get_next_chunk_size(&self) -> usize {
        self.remaining_range.end.saturating_sub(self.remaining_range.start).min(MAX_CHUNK_SIZE) as usize
    }

    fn read_chunk(mut self) -> io::Result<(Bytes, Self)> {
        let offset = self.remaining_range.start;
        let size = self.get_next_chunk_size();
        let mut chunk = Vec::with_capacity(size);
        rustix::io::retry_on_intr(|| {
            rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut chunk), offset)
        })?;
        chunk.truncate(size);
        let current = self.file.metadata()?;
        let previous = &self.metadata;
        let has_new_ctime = (current.ctime(), current.ctime_nsec()) != (previous.ctime(), previous.ctime_nsec());
        // A changed ctime detects a write after which the mtime was restored, unless a change of `nlink` explains it.
        let has_changed = current.len() != previous.len()
            || current.modified()? != previous.modified()?
            || (has_new_ctime && current.nlink() == previous.nlink());
        if chunk.is_empty() || has_changed {
            return Err(build_file_changed_error(offset, previous, &current, has_changed).into());
        }
        if has_new_ctime {
            self.metadata = current;
        }
        self.remaining_range.start += chunk.len() as u64;
        Ok((chunk.into(), self))
    }
}

//! The bytes that a walk reads: one immutable version of one object.

use std::io::BufRead;
use std::ops::Range;

use s3unpack_core::Result;

use crate::io::{RandomAccess, SkipRead, slice_range};

/// A reader of one range of a [`WalkSource`]. It may be opened on one thread and read on another.
pub trait SourceReader: BufRead + SkipRead + Send {}

impl<R: BufRead + SkipRead + Send> SourceReader for R {}

/// The object that is walked.
pub trait WalkSource: Send + Sync {
    /// Returns the size in bytes. It can be `None` only if the source has no random access.
    fn size(&self) -> Option<u64>;

    /// Returns whether a range can be read without fetching all the bytes before it.
    fn has_random_access(&self) -> bool;

    /// Returns the furthest offset read so far. The default output limit uses it when the size is unknown.
    fn furthest_offset(&self) -> u64;

    /// Starts fetching `range`, which is clamped to the size of the source. It may block until memory is available.
    fn open_range(&self, range: Range<u64>) -> Result<Box<dyn SourceReader + '_>>;
}

/// A source whose bytes are all in memory.
pub struct MemorySource<B>(pub B);

impl<B: AsRef<[u8]> + Send + Sync> WalkSource for MemorySource<B> {
    fn size(&self) -> Option<u64> {
        Some(self.furthest_offset())
    }

    fn has_random_access(&self) -> bool {
        true
    }

    fn furthest_offset(&self) -> u64 {
        self.0.as_ref().len() as u64
    }

    fn open_range(&self, range: Range<u64>) -> Result<Box<dyn SourceReader + '_>> {
        Ok(Box::new(slice_range(self.0.as_ref(), range)))
    }
}

/// Adapts a [`WalkSource`] that has random access to the zip and 7z parsers.
pub(super) struct RandomAccessSource<'a>(pub &'a dyn WalkSource);

impl RandomAccess for RandomAccessSource<'_> {
    fn size(&self) -> u64 {
        self.0.size().unwrap_or(0)
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        Ok(self.0.open_range(range)?)
    }
}

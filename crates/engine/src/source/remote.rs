//! The part of a source that is not in memory, and the state that its readers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Cancellation, ObjectRef, ObjectVersion};
use tokio::runtime::Handle;

use crate::error::EngineError;
use crate::memory::MemoryBudget;

/// Divides the read pool evenly among the active readers of an engine.
pub(crate) struct ReadScheduler {
    pub budget: Arc<MemoryBudget>,
    /// The number of readers from which a decoder has started to read.
    pub(super) active_reader_count: AtomicUsize,
}

impl ReadScheduler {
    pub fn new(budget: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self { budget: Arc::clone(budget), active_reader_count: AtomicUsize::new(0) })
    }
}

pub(super) struct RemoteSource {
    pub object: ObjectRef,
    pub version: ObjectVersion,
    /// False for a web server that sends only complete responses.
    pub supports_ranges: bool,
    pub cancellation: Cancellation,
    pub runtime: Handle,
    pub scheduler: Arc<ReadScheduler>,
    pub furthest_offset: AtomicU64,
}

impl RemoteSource {
    /// Blocks the calling thread until `future` completes or the job is stopped.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.cancellation.run_unless_stopped(future))
    }
}

/// Maps `Precondition` and `NotFound` from a read of `version` to `SourceChanged`.
pub(super) fn map_to_source_changed(error: Error, version: &ObjectVersion) -> Error {
    match error.kind() {
        ErrorKind::Precondition => build_source_replaced_error(version),
        ErrorKind::NotFound => EngineError::SourceDeleted { etag: version.etag.clone().unwrap_or_default() }.into(),
        _ => error,
    }
}

pub(super) fn build_source_replaced_error(version: &ObjectVersion) -> Error {
    EngineError::SourceReplaced { etag: version.etag.clone().unwrap_or_default() }.into()
}

/// Reads a range of a [`RemoteSource`] in order, on a blocking thread.
pub(super) trait RemoteReader: Send {
    /// Returns the buffered bytes, and waits for more if there are none. The result is empty at the end.
    fn fill_buffer(&mut self) -> Result<&[u8]>;

    fn consume_bytes(&mut self, byte_count: usize);

    /// Skips up to `byte_count` bytes, and returns how many it skipped.
    fn skip_bytes(&mut self, byte_count: u64) -> Result<u64>;
}

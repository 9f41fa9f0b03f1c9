//! The memory, threads and cancellation signal that the caller provides to a walk.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use s3unpack_core::Result;

use crate::codec::{Resources, UnlimitedResources};

/// The size of the virtual mapping that buffers an archive of unknown size when memory is unlimited.
const UNLIMITED_MAX_RESERVATION: u64 = 1 << 30;
const UNLIMITED_RANGE_LEN: u64 = 1 << 20;

/// One thread's access to the memory budget and to the cancellation signal.
pub trait WalkResources: Resources {
    /// Returns the resources for another thread of the same archive.
    fn fork_for_thread(&self) -> Box<dyn WalkResources>;

    /// Returns the resources for a decoder that runs inside another decoder on this thread.
    ///
    /// They must not wait for memory while this thread has a reservation, because that could deadlock.
    fn fork_for_nested_decoder(&self) -> Box<dyn WalkResources>;

    /// Returns the size of the largest reservation that could ever be granted.
    fn max_reservation_size(&self) -> u64;

    /// Creates an empty reservation for names and other data that grows with the archive's members.
    fn create_growable_reservation(&self) -> Box<dyn GrowableReservation>;

    /// Fails with [`ErrorKind::Stopped`](s3unpack_core::ErrorKind::Stopped) if the job is cancelled.
    /// It is called before every read, so it must be cheap.
    fn check_cancellation(&self) -> Result<()>;
}

/// A memory reservation that only grows. Dropping it releases the memory.
pub trait GrowableReservation: Send + Sync {
    /// Extends the reservation to `total_bytes`, or does nothing if it is already that large. It never waits.
    fn grow_to(&mut self, total_bytes: u64) -> Result<()>;
}

/// A permit that is released when it is dropped.
pub type ReadPermit<'a> = Box<dyn Send + 'a>;

/// The limits on reading the members of a zip or 7z in parallel.
pub trait ParallelReadLimiter: Sync {
    /// Returns a permit for one more worker thread, if one is available now.
    fn try_acquire_worker_permit(&self) -> Option<ReadPermit<'_>>;

    /// Returns the length of one ranged read, which is also the longest batch of adjacent zip members.
    fn range_len(&self) -> u64;

    /// Blocks until `byte_count` more bytes may be queued for the workers. Fails if the job is cancelled.
    ///
    /// A `byte_count` above the limit must be granted once the queue is empty.
    fn acquire_queued_read_permit(&self, byte_count: u64) -> Result<ReadPermit<'_>>;
}

impl WalkResources for UnlimitedResources {
    fn fork_for_thread(&self) -> Box<dyn WalkResources> {
        Box::new(Self { ..*self })
    }

    fn fork_for_nested_decoder(&self) -> Box<dyn WalkResources> {
        self.fork_for_thread()
    }

    fn max_reservation_size(&self) -> u64 {
        UNLIMITED_MAX_RESERVATION
    }

    fn create_growable_reservation(&self) -> Box<dyn GrowableReservation> {
        Box::new(UnlimitedReservation)
    }

    fn check_cancellation(&self) -> Result<()> {
        Ok(())
    }
}

struct UnlimitedReservation;

impl GrowableReservation for UnlimitedReservation {
    fn grow_to(&mut self, _total_bytes: u64) -> Result<()> {
        Ok(())
    }
}

/// Parallel reading with a fixed number of worker permits and no limit on queued bytes, for tests and fuzzers.
pub struct NoopParallelReadLimiter {
    available_permits: AtomicUsize,
}

impl NoopParallelReadLimiter {
    /// Creates `worker_count` worker permits.
    pub fn new(worker_count: usize) -> Self {
        Self { available_permits: worker_count.into() }
    }
}

impl ParallelReadLimiter for NoopParallelReadLimiter {
    fn try_acquire_worker_permit(&self) -> Option<ReadPermit<'_>> {
        self.available_permits.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).ok()?;
        Some(Box::new(WorkerPermit(&self.available_permits)))
    }

    fn range_len(&self) -> u64 {
        UNLIMITED_RANGE_LEN
    }

    fn acquire_queued_read_permit(&self, _byte_count: u64) -> Result<ReadPermit<'_>> {
        Ok(Box::new(()))
    }
}

struct WorkerPermit<'a>(&'a AtomicUsize);

impl Drop for WorkerPermit<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

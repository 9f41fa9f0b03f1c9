//! The interface through which decoders obtain threads and memory from the caller's budget.

use std::any::Any;

use s3unpack_core::Result;

/// A guard for reserved memory. Dropping it returns the memory to the budget.
pub type Reservation = Box<dyn Any + Send>;

/// The threads and memory available to a decoder. Up to 1 MiB of decoder state requires no reservation.
pub trait Resources: Send + Sync {
    /// Returns the maximum number of threads that one decoder may use.
    fn thread_count(&self) -> usize;

    /// Reserves `bytes` of required memory, and may block until they are available. The error names `purpose` and the
    /// `--memory` value that would suffice. Drop an earlier reservation before requesting a larger reservation.
    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation>;

    /// Reserves `bytes` of optional memory, which only increases throughput, if they are available without blocking.
    fn try_reserve(&self, bytes: u64) -> Option<Reservation>;
}

/// Resources with no memory limit, for tests and benchmarks.
pub struct UnlimitedResources {
    /// See [`Resources::thread_count`].
    pub thread_count: usize,
}

impl Resources for UnlimitedResources {
    fn thread_count(&self) -> usize {
        self.thread_count
    }

    fn reserve(&self, _bytes: u64, _purpose: &str) -> Result<Reservation> {
        Ok(Box::new(()))
    }

    fn try_reserve(&self, _bytes: u64) -> Option<Reservation> {
        Some(Box::new(()))
    }
}

//! The worker threads of one conversion. Their number is limited by the memory that is free when it starts.

use s3unpack_archive::codec::{Reservation, Resources};
use s3unpack_archive::pool::map_ordered;
use s3unpack_core::Result;

use crate::memory::BLOCKS_PER_THREAD;

/// Memory reservations for a number of worker threads.
pub(crate) struct WorkerReservation {
    thread_reservations: Vec<Reservation>,
    missing_bytes: u64,
    _base_reservation: Reservation,
}

impl WorkerReservation {
    /// Reserves `base_bytes` for the calling thread, then `thread_bytes` for each of up to `max_thread_count` workers
    /// while that memory is free.
    pub fn new(resources: &dyn Resources, base_bytes: u64, thread_bytes: u64, max_thread_count: usize) -> Result<Self> {
        let base_reservation = resources.reserve(base_bytes, "the conversion")?;
        let thread_reservations: Vec<_> =
            (0..max_thread_count).map_while(|_| resources.try_reserve(thread_bytes)).collect();
        let missing_bytes = (max_thread_count - thread_reservations.len()) as u64 * thread_bytes;
        Ok(Self { thread_reservations, missing_bytes, _base_reservation: base_reservation })
    }

    /// Returns the memory of the workers that did not fit in the budget.
    pub fn missing_bytes(&self) -> u64 {
        self.missing_bytes
    }

    /// Passes each job through `process_job` on a worker, and each result to `consume_result` in order.
    ///
    /// Jobs start in order, so a job may wait for an earlier one. Without workers, the calling thread runs them.
    pub fn map_ordered<J: Send, R: Send>(
        &self,
        next_job: impl FnMut() -> Result<Option<J>>,
        process_job: impl Fn(J) -> Result<R> + Sync,
        consume_result: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let thread_count = self.thread_reservations.len();
        map_ordered("convert", thread_count, thread_count * BLOCKS_PER_THREAD, next_job, process_job, consume_result)
    }
}

//! One thread's access to the work pool, for reservations that last as long as a decoder or an archive.
//!
//! A thread that holds a reservation never waits for a second reservation, so reservations cannot deadlock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use s3unpack_archive::codec::{Reservation, Resources};
use s3unpack_archive::walker::{GrowableReservation, WalkResources};
use s3unpack_core::{Error, Result};
use s3unpack_store::Cancellation;

use super::pool::BufferPool;
use super::sizes::{KIB, build_memory_limit_error};
use crate::error::EngineError;

/// The minimum growth for which a [`GrowingReservation`] locks the pool. Smaller growth counts as part of the process's
/// fixed overhead.
const GROWTH_STEP: u64 = 64 * KIB;

#[derive(Clone)]
pub(crate) struct MemoryHandle {
    pool: Arc<BufferPool>,
    cancellation: Cancellation,
    max_threads: usize,
    is_exclusive: bool,
    /// The total bytes in the [`GrowingReservation`]s of all threads of the archive.
    archive_name_bytes: Arc<AtomicU64>,
    /// The total bytes in this thread's decoder reservations.
    thread_decoder_bytes: Arc<AtomicU64>,
}

impl MemoryHandle {
    /// Creates the handle of one archive. `is_exclusive` means that no other archive or thread is decoding.
    pub fn new(pool: &Arc<BufferPool>, max_threads: usize, is_exclusive: bool, cancellation: &Cancellation) -> Self {
        Self {
            pool: Arc::clone(pool),
            cancellation: cancellation.clone(),
            max_threads,
            is_exclusive,
            archive_name_bytes: Arc::default(),
            thread_decoder_bytes: Arc::default(),
        }
    }

    pub fn create_reservation(&self) -> GrowingReservation {
        GrowingReservation { handle: self.clone(), byte_count: 0 }
    }

    /// Blocks until uploads have released the memory by which a [`GrowingReservation`] has grown.
    pub fn wait_for_capacity(&self) {
        self.pool.wait_for_capacity();
    }

    /// Returns `MemoryContention` if an exclusive retry could reserve `required_bytes`, which is the archive's total
    /// requirement, and `MemoryTooSmall` otherwise.
    fn build_reservation_error(&self, purpose: &str, required_bytes: u64) -> Error {
        if self.is_exclusive || required_bytes > self.pool.reservable_bytes() {
            build_memory_limit_error(purpose, required_bytes.max(self.pool.reservable_bytes() + 1))
        } else {
            EngineError::MemoryContention { purpose: purpose.into(), byte_count: required_bytes }.into()
        }
    }

    fn track_decoder_bytes(&self, byte_count: u64) -> Reservation {
        self.thread_decoder_bytes.fetch_add(byte_count, Relaxed);
        let thread_decoder_bytes = Arc::clone(&self.thread_decoder_bytes);
        Box::new(DecoderReservation { pool: Arc::clone(&self.pool), thread_decoder_bytes, byte_count })
    }
}

impl Resources for MemoryHandle {
    fn thread_count(&self) -> usize {
        self.max_threads
    }

    fn reserve(&self, byte_count: u64, purpose: &str) -> Result<Reservation> {
        let thread_bytes = self.thread_decoder_bytes.load(Relaxed);
        if self.pool.reserve_decoder_bytes(byte_count, thread_bytes == 0) {
            return Ok(self.track_decoder_bytes(byte_count));
        }
        let required_bytes = byte_count.saturating_add(thread_bytes + self.archive_name_bytes.load(Relaxed));
        Err(self.build_reservation_error(purpose, required_bytes))
    }

    fn try_reserve(&self, byte_count: u64) -> Option<Reservation> {
        self.pool.try_reserve_decoder_bytes(byte_count).then(|| self.track_decoder_bytes(byte_count))
    }
}

impl WalkResources for MemoryHandle {
    fn fork_for_thread(&self) -> Box<dyn WalkResources> {
        Box::new(Self { thread_decoder_bytes: Arc::default(), ..self.clone() })
    }

    fn fork_for_nested_decoder(&self) -> Box<dyn WalkResources> {
        Box::new(self.clone())
    }

    fn max_reservation_size(&self) -> u64 {
        self.pool.reservable_bytes()
    }

    fn create_growable_reservation(&self) -> Box<dyn GrowableReservation> {
        Box::new(BlockingReservation(self.create_reservation()))
    }

    fn check_cancellation(&self) -> Result<()> {
        self.cancellation.check()
    }
}

struct DecoderReservation {
    pool: Arc<BufferPool>,
    thread_decoder_bytes: Arc<AtomicU64>,
    byte_count: u64,
}

impl Drop for DecoderReservation {
    fn drop(&mut self) {
        self.thread_decoder_bytes.fetch_sub(self.byte_count, Relaxed);
        self.pool.release_decoder_bytes(self.byte_count);
    }
}

/// The memory of a list that grows with the number of members. It never blocks, so async tasks may use it.
pub(crate) struct GrowingReservation {
    handle: MemoryHandle,
    byte_count: u64,
}

impl GrowableReservation for GrowingReservation {
    fn grow_to(&mut self, total_bytes: u64) -> Result<()> {
        if total_bytes < self.byte_count + GROWTH_STEP {
            return Ok(());
        }
        let added_bytes = total_bytes - self.byte_count;
        if !self.handle.pool.try_reserve_name_bytes(added_bytes) {
            let required_bytes = self.handle.archive_name_bytes.load(Relaxed).saturating_add(added_bytes);
            return Err(self.handle.build_reservation_error("the list of members", required_bytes));
        }
        self.handle.archive_name_bytes.fetch_add(added_bytes, Relaxed);
        self.byte_count = total_bytes;
        Ok(())
    }
}

impl Drop for GrowingReservation {
    fn drop(&mut self) {
        if self.byte_count > 0 {
            self.handle.archive_name_bytes.fetch_sub(self.byte_count, Relaxed);
            self.handle.pool.release_name_bytes(self.byte_count);
        }
    }
}

/// A [`GrowingReservation`] for a blocking thread, which waits until the reserved memory is free.
struct BlockingReservation(GrowingReservation);

impl GrowableReservation for BlockingReservation {
    fn grow_to(&mut self, total_bytes: u64) -> Result<()> {
        let previous_bytes = self.0.byte_count;
        self.0.grow_to(total_bytes)?;
        if self.0.byte_count > previous_bytes {
            self.0.handle.wait_for_capacity();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use s3unpack_core::ErrorKind;

    use super::*;
    use crate::memory::MIB;

    #[test]
    fn oversized_reservation_is_a_limit_and_blocked_one_is_contention() {
        let pool = BufferPool::new(50 * MIB);
        let create_handle = || MemoryHandle::new(&pool, 1, false, &Cancellation::default());
        let handle = create_handle();
        assert_eq!(handle.reserve(41 * MIB, "the decoder window").unwrap_err().kind(), ErrorKind::Limit);

        let mut other_reservation = create_handle().create_reservation();
        other_reservation.grow_to(30 * MIB).unwrap();
        assert_eq!(handle.reserve(20 * MIB, "the decoder window").unwrap_err().kind(), ErrorKind::MemoryContention);

        drop(other_reservation);
        assert!(handle.reserve(20 * MIB, "the decoder window").is_ok());
    }
}

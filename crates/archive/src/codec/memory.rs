//! Tracks the memory that one decoder has reserved. A decoder reserves memory before it allocates it.

use s3unpack_core::Result;

use super::error::CodecError;
use super::resources::{Reservation, Resources};

/// The memory that a decoder may use without a reservation.
const UNRESERVED_BYTES: u64 = 1 << 20;

/// One decoder's memory limit. The limit never decreases, so consecutive members of equal size reserve only once.
pub(super) struct DecoderMemory<'a> {
    /// `None` on a worker thread, whose memory the calling thread has reserved.
    resources: Option<&'a dyn Resources>,
    limit_bytes: u64,
    reservation: Option<Reservation>,
    /// Memory that only increases throughput. It is released before a blocking reservation, which could otherwise wait
    /// for this decoder's own memory and deadlock.
    pub optional_reservations: Vec<Reservation>,
}

impl<'a> DecoderMemory<'a> {
    pub fn new(resources: &'a dyn Resources) -> Self {
        Self { resources: Some(resources), ..Self::with_fixed_limit(UNRESERVED_BYTES) }
    }

    /// Creates the limit of a worker thread, which cannot reserve more memory or start threads.
    pub fn with_fixed_limit(limit_bytes: u64) -> Self {
        Self { resources: None, limit_bytes, reservation: None, optional_reservations: Vec::new() }
    }

    /// Returns the number of bytes that the decoder may currently use.
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    /// Raises the limit to at least `required_bytes`, and may block. `purpose` names the allocation in errors.
    pub fn reserve_at_least(&mut self, required_bytes: u64, purpose: &'static str) -> Result<()> {
        if required_bytes <= self.limit_bytes {
            return Ok(());
        }
        let Some(resources) = self.resources else {
            let reserved_bytes = self.limit_bytes;
            return Err(CodecError::WorkerMemoryExceeded { purpose, required_bytes, reserved_bytes }.into());
        };
        self.optional_reservations.clear();
        self.reservation = None;
        self.reservation = Some(resources.reserve(required_bytes, purpose)?);
        self.limit_bytes = required_bytes;
        Ok(())
    }

    /// Reserves optional memory for as many threads as possible, at least 2, and returns that thread count.
    ///
    /// `compute_sizes` maps a thread count to `N` sizes in bytes. Each size gets a separate reservation.
    pub fn try_reserve_for_threads<const N: usize>(
        &self,
        compute_sizes: impl Fn(u64) -> [u64; N],
    ) -> Option<(usize, Vec<Reservation>)> {
        let resources = self.resources?;
        std::iter::successors(Some(resources.thread_count()), |thread_count| Some(thread_count * 3 / 4))
            .take_while(|thread_count| *thread_count >= 2)
            .find_map(|thread_count| {
                let sizes = compute_sizes(thread_count as u64);
                let reservations =
                    sizes.into_iter().map(|bytes| resources.try_reserve(bytes)).collect::<Option<_>>()?;
                Some((thread_count, reservations))
            })
    }
}

//! A part of the memory budget that provides buffers and reservations, and never exceeds its capacity.
//!
//! Large buffers are reused, because at 2 GB/s the page faults of a new mapping cost as much as inflating into it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::{Condvar, Mutex, MutexGuard};
use s3unpack_core::{Error, ErrorKind, Result};

use super::sizes::{KIB, MIB, MIN_PART_SIZE};
use crate::error::EngineError;

/// Buffers of at least this size are memory-mapped, in multiples of this size, so that unmapping a buffer lowers the
/// RSS immediately.
const MAPPING_UNIT: u64 = 256 * KIB;
/// A wait is a deadlock if, for this long, nothing is released and no upload is in flight that could release memory.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct BufferPool {
    capacity: u64,
    state: Mutex<PoolState>,
    released: Condvar,
}

#[derive(Default)]
struct PoolState {
    /// The total size of all allocated buffers.
    buffer_bytes: u64,
    /// The total size of the allocated heap buffers.
    heap_bytes: u64,
    /// The peak value of `heap_bytes`. The allocator retains freed memory, so this many bytes stay resident.
    peak_heap_bytes: u64,
    /// The total size of the buffers that are request bodies, which are released without allocating more memory.
    frozen_bytes: u64,
    name_bytes: u64,
    decoder_bytes: u64,
    idle_mappings: Vec<MmapMut>,
    idle_mapping_bytes: u64,
    buffer_waiter_count: usize,
    /// The number of threads waiting for a reservation. Unlike the threads in `buffer_waiter_count`, they may own a
    /// partly filled buffer.
    reservation_waiter_count: usize,
}

impl PoolState {
    fn reserved_bytes(&self) -> u64 {
        self.name_bytes + self.decoder_bytes
    }

    fn used_bytes(&self) -> u64 {
        self.buffer_bytes + self.reserved_bytes()
    }

    /// Returns the memory that the pool occupies, without its idle mappings.
    fn resident_bytes(&self) -> u64 {
        self.used_bytes() + self.peak_heap_bytes - self.heap_bytes
    }

    fn unmap_excess_buffers(&mut self, capacity: u64) {
        while self.resident_bytes() + self.idle_mapping_bytes > capacity && !self.idle_mappings.is_empty() {
            self.idle_mapping_bytes -= self.idle_mappings.swap_remove(0).len() as u64;
        }
    }
}

impl BufferPool {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self { capacity, state: Mutex::default(), released: Condvar::new() })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Returns the maximum sum of `name_bytes` and `decoder_bytes`.
    pub fn reservable_bytes(&self) -> u64 {
        self.capacity.saturating_sub(2 * MIN_PART_SIZE)
    }

    /// Returns the largest buffer size at which two buffers fit in the unreserved capacity.
    pub fn compute_max_buffer_size(&self) -> u64 {
        (self.capacity.saturating_sub(self.state.lock().reserved_bytes()) / 2 / MIB * MIB).max(MIN_PART_SIZE)
    }

    /// Blocks until a buffer of `size` bytes fits. The caller must own no other unfrozen buffer of this pool.
    pub fn acquire_buffer(self: &Arc<Self>, size: u64) -> Result<PooledBuffer> {
        let mut state = self.state.lock();
        while !self.can_allocate(&state, size) {
            state.buffer_waiter_count += 1;
            let is_idle = self.released.wait_for(&mut state, DEADLOCK_TIMEOUT).timed_out();
            state.buffer_waiter_count -= 1;
            // If this is false, the threads that own the other buffers are running, and will release them.
            let has_no_running_owner = state.buffer_bytes == 0 || state.reservation_waiter_count > 0;
            if is_idle && state.frozen_bytes == 0 && has_no_running_owner {
                return Err(
                    EngineError::MemoryContention { purpose: "an upload buffer".into(), byte_count: size }.into()
                );
            }
        }
        self.allocate_buffer(&mut state, size)
    }

    /// Returns a buffer of `size` bytes without blocking, if it fits and no other thread is waiting for a buffer.
    pub fn try_acquire_buffer(self: &Arc<Self>, size: u64) -> Option<PooledBuffer> {
        let mut state = self.state.lock();
        let is_available = state.buffer_waiter_count == 0 && self.can_allocate(&state, size);
        is_available.then(|| self.allocate_buffer(&mut state, size).ok()).flatten()
    }

    /// Reserves `byte_count` bytes for a decoder, and returns whether the reservation succeeded. `may_wait` must be
    /// false for a thread that already holds a reservation, because two such threads could deadlock.
    pub(super) fn reserve_decoder_bytes(&self, byte_count: u64, may_wait: bool) -> bool {
        let mut state = self.state.lock();
        while state.reserved_bytes().saturating_add(byte_count) > self.reservable_bytes() {
            if !may_wait || state.name_bytes.saturating_add(byte_count) > self.reservable_bytes() {
                return false;
            }
            state.reservation_waiter_count += 1;
            self.released.wait(&mut state);
            state.reservation_waiter_count -= 1;
        }
        state.decoder_bytes += byte_count;
        let is_drained = self.wait_for_buffers_to_drain(&mut state);
        if !is_drained {
            drop(state);
            self.release_decoder_bytes(byte_count);
        }
        is_drained
    }

    /// Reserves `byte_count` bytes of optional decoder memory without blocking. Returns whether the reservation
    /// succeeded.
    pub(super) fn try_reserve_decoder_bytes(&self, byte_count: u64) -> bool {
        let mut state = self.state.lock();
        // At least 3/8 of the capacity remains for upload buffers, because uploads would otherwise limit the
        // throughput.
        let max_reserved_bytes = (self.capacity / 8 * 5).min(self.reservable_bytes());
        let is_available = state.reserved_bytes().saturating_add(byte_count) <= max_reserved_bytes
            && state.used_bytes() + byte_count <= self.capacity;
        if is_available {
            state.decoder_bytes += byte_count;
            state.unmap_excess_buffers(self.capacity);
        }
        is_available
    }

    pub(super) fn release_decoder_bytes(&self, byte_count: u64) {
        self.state.lock().decoder_bytes -= byte_count;
        self.released.notify_all();
    }

    /// Reserves `byte_count` bytes for member names without blocking. Returns whether the reservation succeeded.
    pub(super) fn try_reserve_name_bytes(&self, byte_count: u64) -> bool {
        let mut state = self.state.lock();
        let is_available = state.reserved_bytes().saturating_add(byte_count) <= self.reservable_bytes();
        if is_available {
            state.name_bytes += byte_count;
            state.unmap_excess_buffers(self.capacity);
        }
        is_available
    }

    pub(super) fn release_name_bytes(&self, byte_count: u64) {
        self.state.lock().name_bytes -= byte_count;
        self.released.notify_all();
    }

    /// Blocks while `used_bytes` exceeds `capacity` and uploads in flight can still release buffers.
    pub(super) fn wait_for_capacity(&self) {
        let mut state = self.state.lock();
        while state.used_bytes() > self.capacity && state.frozen_bytes > 0 {
            self.released.wait(&mut state);
        }
    }

    /// Waits until `used_bytes` is within `capacity` after a new reservation. Returns false on a timeout with no upload
    /// in flight.
    fn wait_for_buffers_to_drain(&self, state: &mut MutexGuard<'_, PoolState>) -> bool {
        state.unmap_excess_buffers(self.capacity);
        while state.used_bytes() > self.capacity {
            if self.released.wait_for(state, 3 * DEADLOCK_TIMEOUT).timed_out() && state.frozen_bytes == 0 {
                return false;
            }
        }
        true
    }

    fn can_allocate(&self, state: &PoolState, size: u64) -> bool {
        let max_heap_bytes = (self.capacity / 4).min((32 * MIB).max(self.capacity / 16));
        let growth = match size {
            MAPPING_UNIT.. => round_buffer_size(size),
            _ if state.heap_bytes + size > max_heap_bytes => return false,
            _ => (state.heap_bytes + size).saturating_sub(state.peak_heap_bytes),
        };
        // The allocator may have returned freed heap memory to the OS, so that memory is ignored if no buffer is
        // allocated.
        let occupied_bytes = if state.buffer_bytes == 0 { state.used_bytes() } else { state.resident_bytes() };
        growth == 0 || occupied_bytes + growth <= self.capacity
    }

    fn allocate_buffer(self: &Arc<Self>, state: &mut PoolState, size: u64) -> Result<PooledBuffer> {
        let mapping_size = round_buffer_size(size);
        let is_reusable =
            |mapping: &MmapMut| (mapping_size..=mapping_size + mapping_size / 2).contains(&(mapping.len() as u64));
        let storage = if size < MAPPING_UNIT {
            state.heap_bytes += size;
            state.peak_heap_bytes = state.peak_heap_bytes.max(state.heap_bytes);
            BufferStorage::Heap(Vec::new())
        } else if let Some(index) = state.idle_mappings.iter().rposition(is_reusable) {
            let mapping = state.idle_mappings.swap_remove(index);
            state.idle_mapping_bytes -= mapping.len() as u64;
            BufferStorage::Mapped(mapping)
        } else {
            BufferStorage::Mapped(map_memory(mapping_size)?)
        };
        let allocated_bytes = match &storage {
            BufferStorage::Heap(_) => size,
            BufferStorage::Mapped(mapping) => mapping.len() as u64,
        };
        state.buffer_bytes += allocated_bytes;
        state.unmap_excess_buffers(self.capacity);
        Ok(PooledBuffer {
            pool: Arc::clone(self),
            storage,
            allocated_bytes,
            capacity: size as usize,
            len: 0,
            is_frozen: false,
        })
    }
}

fn round_buffer_size(size: u64) -> u64 {
    if size < MAPPING_UNIT { size } else { size.next_multiple_of(MAPPING_UNIT) }
}

/// Maps `size` bytes of anonymous memory. Huge pages are not requested: on a microVM that returns idle memory to its
/// host, faulting them in costs five times as much.
fn map_memory(size: u64) -> Result<MmapMut> {
    MmapMut::map_anon(size as usize).map_err(|error| {
        Error::from_source(ErrorKind::Limit, error)
            .with_context(format_args!("cannot map {size} bytes"))
            .with_hint("lower --memory")
    })
}

enum BufferStorage {
    /// Allocated on first use, outside the pool's lock.
    Heap(Vec<u8>),
    Mapped(MmapMut),
}

/// A buffer of fixed capacity that is filled from its start. Dropping it returns its memory to the pool.
pub(crate) struct PooledBuffer {
    pool: Arc<BufferPool>,
    storage: BufferStorage,
    allocated_bytes: u64,
    capacity: usize,
    len: usize,
    is_frozen: bool,
}

impl PooledBuffer {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Returns the unfilled part, which may contain bytes from an earlier use.
    pub fn spare_capacity_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            BufferStorage::Heap(bytes) => {
                bytes.resize(self.capacity, 0);
                &mut bytes[self.len..]
            }
            BufferStorage::Mapped(mapping) => &mut mapping[self.len..self.capacity],
        }
    }

    /// Marks the first `byte_count` bytes of the spare capacity as filled.
    pub fn advance(&mut self, byte_count: usize) {
        self.len += byte_count;
    }

    /// Appends as many of `bytes` as fit.
    pub fn append(&mut self, bytes: &[u8]) {
        let byte_count = bytes.len().min(self.capacity - self.len);
        self.spare_capacity_mut()[..byte_count].copy_from_slice(&bytes[..byte_count]);
        self.advance(byte_count);
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Converts the filled part into a request body. A mostly empty buffer is first copied into a smaller one.
    pub fn freeze(mut self) -> Bytes {
        if self.capacity as u64 >= MIB
            && self.len < self.capacity / 4
            && let Some(mut smaller_buffer) = self.pool.try_acquire_buffer(self.len as u64)
        {
            smaller_buffer.append(self.as_ref());
            self = smaller_buffer;
        }
        self.is_frozen = true;
        self.pool.state.lock().frozen_bytes += self.allocated_bytes;
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        match &self.storage {
            BufferStorage::Heap(bytes) => &bytes[..self.len],
            BufferStorage::Mapped(mapping) => &mapping[..self.len],
        }
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let storage = std::mem::replace(&mut self.storage, BufferStorage::Heap(Vec::new()));
        let mut state = self.pool.state.lock();
        state.buffer_bytes -= self.allocated_bytes;
        if self.is_frozen {
            state.frozen_bytes -= self.allocated_bytes;
        }
        match storage {
            BufferStorage::Heap(_) => state.heap_bytes -= self.allocated_bytes,
            BufferStorage::Mapped(mapping) => {
                state.idle_mapping_bytes += self.allocated_bytes;
                state.idle_mappings.push(mapping);
                state.unmap_excess_buffers(self.pool.capacity);
            }
        }
        drop(state);
        self.pool.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_pool_has_no_buffer_until_a_body_is_dropped() {
        let pool = BufferPool::new(16 * MIB);
        let mut buffer = pool.acquire_buffer(10 * MIB).unwrap();
        buffer.advance(10 << 20);
        let body = buffer.freeze();
        assert!(pool.try_acquire_buffer(8 * MIB).is_none());
        drop(body);
        assert_eq!(pool.try_acquire_buffer(8 * MIB).unwrap().spare_capacity_mut().len(), 8 << 20);
    }

    #[test]
    fn idle_mappings_count_against_the_capacity() {
        let pool = BufferPool::new(16 * MIB);
        drop(pool.acquire_buffer(12 * MIB));
        let _smaller_buffer = pool.acquire_buffer(6 * MIB).unwrap();
        assert_eq!(pool.state.lock().idle_mapping_bytes, 0);
    }

    #[test]
    fn short_body_releases_its_large_buffer() {
        let pool = BufferPool::new(16 * MIB);
        let mut buffer = pool.acquire_buffer(8 * MIB).unwrap();
        buffer.append(b"short");
        let body = buffer.freeze();
        assert_eq!(&body[..], b"short");
        assert_eq!(pool.state.lock().used_bytes(), 5);
    }

    #[test]
    fn buffer_that_reservations_block_fails_instead_of_exceeding_the_capacity() {
        let pool = BufferPool::new(32 * MIB);
        assert!(pool.reserve_decoder_bytes(20 * MIB, true));
        assert_eq!(pool.acquire_buffer(16 * MIB).err().map(|error| error.kind()), Some(ErrorKind::MemoryContention));
    }
}

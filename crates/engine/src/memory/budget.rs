//! Computes the memory budget and divides it into pools.

use std::path::Path;
use std::sync::Arc;

use s3unpack_core::{Error, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::pool::BufferPool;
use super::sizes::{BYTES_PER_CONNECTION, KIB, MAX_CONNECTIONS, MIB, MIN_PART_SIZE, WORK_POOL_SIXTEENTHS};
use crate::descriptors::get_descriptor_limit;

const MIN_BUDGET: u64 = 16 * MIB;
/// One core inflates about 2 GB/s, and a part is in flight for about 0.1 s.
const DEFAULT_BUDGET_PER_CORE: u64 = 192 * MIB;
/// The memory outside the budget: code, thread stacks, sockets and the AWS SDK.
const PROCESS_OVERHEAD: u64 = 48 * MIB;
/// The descriptors budgeted per write connection: one for the write, and three for reads, idle connections and files. A
/// Lambda function is limited to 1,024 descriptors.
const DESCRIPTORS_PER_CONNECTION: u64 = 4;

pub(crate) struct MemoryBudget {
    pub total_bytes: u64,
    pub core_count: usize,
    /// The maximum number of writes in flight to one store.
    pub max_connections: usize,
    pub read_pool: Arc<BufferPool>,
    pub work_pool: Arc<BufferPool>,
    /// The quota for the buffered first bytes of open sources.
    pub first_bytes_quota: ByteQuota,
    /// The quota for reads that no decoder has started to consume. It is half of `read_pool`, so that the other half is
    /// available to active readers.
    pub queued_read_quota: ByteQuota,
    /// The quota for long names and sparse maps of members with uploads in flight. It is part of the process's fixed
    /// overhead.
    pub member_metadata_quota: ByteQuota,
}

impl MemoryBudget {
    pub fn new(total_bytes: Option<u64>) -> Result<Self> {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let total_bytes = total_bytes.unwrap_or_else(|| compute_default_budget(core_count, read_memory_limit()));
        if total_bytes < MIN_BUDGET {
            let message = format!("--memory is {total_bytes} bytes, and must be at least {}MiB", MIN_BUDGET / MIB);
            return Err(Error::usage(message));
        }
        let connection_count = (total_bytes / 8 / BYTES_PER_CONNECTION).min(MAX_CONNECTIONS);
        let sixteenth = (total_bytes - connection_count * BYTES_PER_CONNECTION) / 16;
        Ok(Self {
            total_bytes,
            core_count,
            max_connections: connection_count.min(get_descriptor_limit() / DESCRIPTORS_PER_CONNECTION).max(1) as usize,
            read_pool: BufferPool::new(2 * sixteenth),
            work_pool: BufferPool::new(WORK_POOL_SIXTEENTHS * sixteenth),
            first_bytes_quota: ByteQuota::new(sixteenth),
            queued_read_quota: ByteQuota::new(sixteenth),
            member_metadata_quota: ByteQuota::new(2 * MIB),
        })
    }

    /// Returns the length of one ranged read. About 24 concurrent reads saturate the fastest decoder.
    pub fn compute_range_len(&self) -> u64 {
        (self.read_pool.capacity() / 32).next_power_of_two().clamp(512 * KIB, 8 * MIB)
    }

    /// Returns the maximum number of concurrent decoders. Two decoders per core hide network latency.
    pub fn compute_max_decoders(&self) -> usize {
        (2 * self.core_count).min((self.work_pool.capacity() / (2 * MIN_PART_SIZE)) as usize).max(1)
    }
}

fn compute_default_budget(core_count: usize, memory_limit: Option<u64>) -> u64 {
    let budget = DEFAULT_BUDGET_PER_CORE * core_count.max(2) as u64;
    let max_budget = memory_limit.map_or(u64::MAX, |limit| (limit / 4 * 3).saturating_sub(PROCESS_OVERHEAD));
    budget.min(max_budget).max(MIN_BUDGET)
}

/// Returns the minimum of the machine's memory and this process's cgroup memory limits, in bytes.
fn read_memory_limit() -> Option<u64> {
    let read_file = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let machine_kib = read_file("/proc/meminfo").split_whitespace().nth(1).and_then(|kib| kib.parse::<u64>().ok());
    let mut limits: Vec<u64> = machine_kib.map(|kib| kib * KIB).into_iter().collect();
    for line in read_file("/proc/self/cgroup").lines() {
        let (mount_point, file_name, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let read_limit =
            |group: &Path| read_file(&format!("{mount_point}{}/{file_name}", group.display())).trim().parse::<u64>();
        limits.extend(Path::new(group).ancestors().flat_map(read_limit));
    }
    limits.into_iter().min()
}

/// A part of the memory budget that async tasks acquire through a semaphore, with one permit per KiB.
pub(crate) struct ByteQuota {
    permits: Arc<Semaphore>,
    total_kib: u32,
}

impl ByteQuota {
    fn new(byte_count: u64) -> Self {
        let total_kib = (byte_count / KIB).min(1 << 28) as u32;
        Self { permits: Arc::new(Semaphore::new(total_kib as usize)), total_kib }
    }

    /// Waits for `byte_count` bytes, or for the entire quota if that is smaller.
    pub async fn acquire_bytes(&self, byte_count: u64) -> OwnedSemaphorePermit {
        let kib = byte_count.div_ceil(KIB).min(self.total_kib.into()) as u32;
        Arc::clone(&self.permits).acquire_many_owned(kib).await.expect("the semaphore is never closed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::EngineError;
    use crate::memory::build_memory_limit_error;

    #[test]
    fn default_budget_depends_on_cores_and_container_limit() {
        assert_eq!(compute_default_budget(2, None), 384 * MIB);
        assert_eq!(compute_default_budget(16, Some(64 << 30)), 3072 * MIB);
        assert_eq!(compute_default_budget(16, Some(512 * MIB)), 336 * MIB);
    }

    #[test]
    fn budget_in_a_limit_error_is_sufficient_and_tight() {
        let error = build_memory_limit_error("the decoder window", 700 * MIB);
        let Some(&EngineError::MemoryTooSmall { required_budget_mib, .. }) = error.find_source() else {
            panic!("{error}")
        };
        let get_reservable_bytes = |mib| MemoryBudget::new(Some(mib * MIB)).unwrap().work_pool.reservable_bytes();
        assert!(get_reservable_bytes(required_budget_mib) >= 700 * MIB);
        assert!(get_reservable_bytes(required_budget_mib - 4) < 700 * MIB);
    }
}

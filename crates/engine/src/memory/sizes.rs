//! The constants that divide the memory budget, and the inverse calculation for error hints.

use s3unpack_core::Error;

use crate::error::EngineError;

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
/// S3's minimum size for a part that is not the last.
pub(crate) const MIN_PART_SIZE: u64 = 5 * MIB;
/// The work pool's share of the budget that remains after the connections.
pub(super) const WORK_POOL_SIXTEENTHS: u64 = 13;
/// S3 accepts 3,500 writes a second under a prefix, and more in a burst, at 40 to 100 ms each.
pub(super) const MAX_CONNECTIONS: u64 = 384;
/// The memory for the buffers and state of one request in flight. All connections together use at most 1/8 of the
/// budget.
pub(super) const BYTES_PER_CONNECTION: u64 = 64 * KIB;

/// Returns `MemoryTooSmall` for a reservation of `byte_count` bytes, with the `--memory` value that would be
/// sufficient.
pub(crate) fn build_memory_limit_error(purpose: &str, byte_count: u64) -> Error {
    let pool_bytes = (byte_count.saturating_add(2 * MIN_PART_SIZE) / WORK_POOL_SIXTEENTHS).saturating_mul(16);
    let connection_bytes = (pool_bytes / 7).min(MAX_CONNECTIONS * BYTES_PER_CONNECTION);
    let required_budget_mib = pool_bytes.saturating_add(connection_bytes).div_ceil(MIB) + 1;
    EngineError::MemoryTooSmall { purpose: purpose.into(), byte_count, required_budget_mib }.into()
}

//! The memory budget, divided so that no stage can starve the stage that it waits for.
//!
//! - The first bytes of each open source are reserved before anything else.
//! - The read pool contains the ranges that are queued for a decoder. Each reader retains one buffer, so it can always
//!   make progress.
//! - The work pool contains output buffers, decoder state and member names. Decoder state and names are reservations,
//!   which are limited to the capacity minus two parts. Full output buffers are released by uploads, which never wait
//!   for memory.
//!
//! No pool exceeds its capacity. A wait that would deadlock fails with `MemoryContention`, and the engine then retries
//! the archive with exclusive use of the budget.

mod budget;
mod handle;
mod pool;
mod sizes;

pub(crate) use budget::MemoryBudget;
pub(crate) use handle::{GrowingReservation, MemoryHandle};
pub(crate) use pool::{BufferPool, PooledBuffer};
pub(crate) use sizes::{KIB, MIB, MIN_PART_SIZE, build_memory_limit_error};

//! Distributes the independent parts of a zip or 7z over worker threads.

use s3unpack_core::Result;

use super::context::Walker;
use crate::pool::try_for_each_parallel;

/// The number of jobs that may wait for a worker. Their reads are already in flight, so the queue also hides latency.
const QUEUE_CAPACITY: usize = 96;

/// Runs `process_job` on each job that `produce_jobs` submits, with one thread per worker permit. The first error stops
/// both the producer and the workers.
pub(super) fn run_jobs<J: Send>(
    walker: &Walker<'_>,
    produce_jobs: impl FnOnce(&mut dyn FnMut(J) -> Result<()>) -> Result<()>,
    process_job: impl Fn(&Walker<'_>, J) -> Result<()> + Sync,
) -> Result<()> {
    let Some(parallel_reads) = walker.parallel_reads else { return produce_jobs(&mut |job| process_job(walker, job)) };
    let create_worker = || {
        let thread_walker = walker.fork_for_thread();
        let process_job = &process_job;
        move |job| process_job(&thread_walker, job)
    };
    let try_acquire_permit = || parallel_reads.try_acquire_worker_permit();
    try_for_each_parallel("walker", QUEUE_CAPACITY, try_acquire_permit, create_worker, produce_jobs)
}

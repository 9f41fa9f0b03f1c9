//! Offloads file operations from the async worker threads to blocking threads.
//!
//! Operations run on blocking threads, except for three that a job performs once per small file: opening a file, a
//! small read, and writing a small new file. These three acquire no lock. On ext4, dispatch to a blocking thread costs
//! about 13 µs of CPU, which is 15% of expanding a 2 kB member and doubles the cost of a `head`.

use std::io;
use std::sync::LazyLock;

use tokio::sync::Semaphore;

/// The largest read or write that runs on the calling thread.
pub(super) const MAX_INLINE_IO_SIZE: usize = 128 << 10;
const MIN_THREAD_COUNT: usize = 4;

/// Hundreds of requests can be in flight, but that many threads do not increase disk throughput.
static THREAD_PERMITS: LazyLock<Semaphore> = LazyLock::new(|| {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    Semaphore::new(core_count.max(MIN_THREAD_COUNT))
});

pub(super) async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let permit = THREAD_PERMITS.acquire().await.map_err(io::Error::other)?;
    let task = tokio::task::spawn_blocking(move || {
        // The thread holds the permit, because the operation continues if the caller's future is dropped.
        let _permit = permit;
        operation()
    });
    task.await.map_err(|error| s3unpack_core::Error::from_source(s3unpack_core::ErrorKind::Internal, error))?
}

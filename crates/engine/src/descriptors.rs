//! The process's file descriptor limit. Each request in flight uses one descriptor.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const REQUESTED_LIMIT: u64 = 4096;

pub(crate) fn get_descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises `RLIMIT_NOFILE`, and makes the kernel preallocate the descriptor table. Call this before the first thread is
/// spawned: in a multithreaded process, Linux delays every new connection by 10 to 30 ms each time the table doubles.
/// Errors are ignored, because they affect only performance.
pub fn reserve_descriptors() {
    if get_descriptor_limit() < REQUESTED_LIMIT {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = Some(maximum.unwrap_or(REQUESTED_LIMIT).min(REQUESTED_LIMIT));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
    let highest_descriptor = get_descriptor_limit().min(REQUESTED_LIMIT) as i32 - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest_descriptor);
}

//! Prevents concurrent writes to `a` and `a/b` in a store whose keys are paths in a file tree.
//!
//! A HEAD of `a` before writing `a/b` is not sufficient, because the two PUTs can be in flight together.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PathUsage {
    Object,
    Prefix,
}

/// The paths that writes in flight use, as objects or as prefixes.
#[derive(Default)]
pub(super) struct PathLocks(Mutex<HashMap<String, Weak<PathLock>>>);

/// Shared by the writes that use one path in the same way, and released when the last of them drops it.
pub(super) struct PathLock {
    usage: PathUsage,
    /// Caches the HEAD of a prefix for the writes that share this lock.
    pub object_exists: OnceCell<bool>,
}

impl PathLocks {
    /// Returns `None` if `path` is locked with a different `usage`.
    pub fn try_lock(&self, path: &str, usage: PathUsage) -> Option<Arc<PathLock>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(path).and_then(Weak::upgrade) {
            return (lock.usage == usage).then_some(lock);
        }
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = Arc::new(PathLock { usage, object_exists: OnceCell::new() });
        locks.insert(path.into(), Arc::downgrade(&lock));
        Some(lock)
    }
}

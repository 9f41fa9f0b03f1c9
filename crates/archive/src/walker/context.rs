//! The configuration and resources of one thread of a walk.

use super::limits::OutputLimiter;
use super::resources::{ParallelReadLimiter, WalkResources};
use crate::format::ReadConfig;

/// One of `count` disjoint ranges of a zip's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The index of the range, from 0 to `count - 1`.
    pub index: u32,
    /// The number of ranges, at least 1.
    pub count: u32,
}

/// One thread's context in a walk. [`walk_source`](Self::walk_source) starts the walk.
pub struct Walker<'a> {
    /// The options for decoding.
    pub config: &'a ReadConfig,
    /// The limits that all threads and inner archives of the source share.
    pub limiter: &'a OutputLimiter,
    /// This thread's access to the memory budget.
    pub resources: Box<dyn WalkResources>,
    /// If `None`, members are read in archive order on the calling thread.
    pub parallel_reads: Option<&'a dyn ParallelReadLimiter>,
    /// Whether decoders record resume points.
    pub is_resumable: bool,
    /// The range of a zip's members to visit. Other formats ignore it.
    pub shard: Option<Shard>,
}

impl<'a> Walker<'a> {
    /// Creates a single-threaded walker that visits every member and records no resume points.
    pub fn new(config: &'a ReadConfig, limiter: &'a OutputLimiter, resources: Box<dyn WalkResources>) -> Self {
        Self { config, limiter, resources, parallel_reads: None, is_resumable: false, shard: None }
    }

    /// Returns the context for a worker thread.
    pub(super) fn fork_for_thread(&self) -> Self {
        let resources = self.resources.fork_for_thread();
        Self { is_resumable: self.is_resumable, ..Self::new(self.config, self.limiter, resources) }
    }

    /// Returns the context for an archive inside the member that this thread is reading.
    pub(super) fn fork_for_inner_archive(&self) -> Self {
        Self::new(self.config, self.limiter, self.resources.fork_for_nested_decoder())
    }
}

//! The unit of success or failure: an event, a queue message or a Batch Operations task.

use s3unpack_core::Error;
use s3unpack_engine::{Job, SkipReason};

use crate::failures::FailureList;

#[derive(Default)]
pub(super) struct WorkItem {
    /// The jobs that have not run, or have stopped at a checkpoint.
    pub unfinished_jobs: Vec<Job>,
    /// The jobs that failed with a retryable error. A continuation runs them again.
    pub retryable_jobs: Vec<Job>,
    pub failures: FailureList,
    /// The `failures` that do not belong to one of the `retryable_jobs`. A continuation includes them.
    pub permanent_failures: FailureList,
    /// The number of archives whose members are all at DEST.
    pub archive_count: u64,
    /// For each finished job that skipped an object, the `SkipReason` of its last skipped object.
    pub skip_reasons: Vec<SkipReason>,
    pub is_submitted_to_batch: bool,
}

impl WorkItem {
    pub fn new(jobs: Vec<Job>, failures: FailureList) -> Self {
        Self { unfinished_jobs: jobs, permanent_failures: failures.clone(), failures, ..Self::default() }
    }

    /// Limits `failures` to one error. An invocation can have 10,000 items, and its response uses only the first error
    /// of each.
    pub fn with_first_failure_only(mut self) -> Self {
        self.failures.set_max_len(1);
        self.permanent_failures.set_max_len(0);
        self
    }

    /// Records that `job` failed. `sort_key` orders `error` among the item's errors.
    pub fn add_job_failure(&mut self, job: Job, sort_key: usize, error: Error) {
        if error.kind().is_retryable() {
            self.retryable_jobs.push(job);
        } else {
            self.permanent_failures.insert(sort_key, error.clone());
        }
        self.failures.insert(sort_key, error);
    }
}

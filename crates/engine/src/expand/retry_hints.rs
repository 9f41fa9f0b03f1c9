//! The state that is passed from one attempt on a source to the next attempt.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use s3unpack_core::Error;

use crate::job::Shard;
use crate::provenance::Origin;
use crate::run::{OutputRange, RunContext};

/// Which version of the source the attempts expand.
#[derive(Clone, Debug, Default)]
pub(super) enum VersionTarget {
    /// The version that the job names, which is usually the current one.
    #[default]
    Requested,
    /// The event's version, which is no longer current, and which the key template maps to separate keys.
    Noncurrent {
        version_id: String,
        /// The layout of the current version's keys, if the source exists.
        current_layout: Option<String>,
    },
    /// No version is expanded. The attempt only cleans up after a version that was replaced or deleted.
    CleanupOnly,
}

/// Writes that may have reached DEST after the run of a newer version had finished.
#[derive(Clone, Debug)]
pub(super) struct OutdatedWrites {
    pub origin: Origin,
    /// The prefix and start time for finding the written objects, if no checkpoint lists them.
    pub unlisted_range: Option<OutputRange>,
}

impl OutdatedWrites {
    /// Describes every write that the run of `context` may have made.
    pub fn from_context(context: &RunContext) -> Self {
        let origin = context.identity.origin;
        let start_time = context.checkpointer.start_time;
        let output_prefix = context.checkpointer.get_cleanup_record().output_prefix;
        Self { origin, unlisted_range: output_prefix.map(|prefix| OutputRange { origin, prefix, start_time }) }
    }
}

#[derive(Default)]
pub(super) struct RetryHints {
    /// The number of attempts that have ended.
    pub attempt_count: u32,
    /// The number of attempts that ended because another run changed the state.
    pub restart_count: u32,
    /// The shard to expand. Reset to `None` if the source is not a zip, because only a zip can be sharded.
    pub shard: Option<Shard>,
    pub version_target: VersionTarget,
    pub requires_exclusive_memory: bool,
    /// The ETag of a checkpoint whose lease expired while an earlier attempt waited for it.
    pub expired_checkpoint_etag: Option<String>,
    /// An earlier attempt has run `discard_checkpoint`, so the cleanup is not repeated even if it was incomplete.
    pub has_discarded_checkpoint: bool,
    /// The start time of a killed run whose checkpoint was discarded, and whose unlisted uploads may remain.
    pub unlisted_uploads_since: Option<SystemTime>,
    pub outdated_writes: Option<OutdatedWrites>,
    /// The error to report after a follow-up attempt has repaired DEST or cleaned up.
    pub pending_error: Option<Error>,
    /// The source size that has been added to `Progress::source_bytes`.
    pub counted_size: u64,
    /// The source bytes that walks have consumed.
    pub consumed_bytes: Arc<AtomicU64>,
}

impl RetryHints {
    pub fn noncurrent_version_id(&self) -> Option<&str> {
        match &self.version_target {
            VersionTarget::Noncurrent { version_id, .. } => Some(version_id),
            _ => None,
        }
    }

    /// Returns the writes of an earlier attempt, if they were for a version other than `current`.
    pub fn find_outdated_writes(&self, current: &Origin) -> Option<&OutdatedWrites> {
        self.outdated_writes.as_ref().filter(|writes| !writes.origin.is_same_version(current))
    }
}

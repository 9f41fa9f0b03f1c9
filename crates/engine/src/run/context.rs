//! The part of a run that does not depend on the source's content. Cleanup requires only this part, so a [`RunContext`]
//! can also be created for the checkpoint of a source that no longer exists.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use s3unpack_core::{Result, truncate_text};
use s3unpack_store::{Cancellation, ObjectRef};

use super::checkpointer::Checkpointer;
use super::interrupt::RunInterrupt;
use super::job_context::JobContext;
use super::uploads::UploadRegistry;
use crate::job::Shard;
use crate::memory::MemoryHandle;
use crate::provenance::RunIdentity;
use crate::report::{Event, MemberReport, Outcome};
use crate::source::SourceObject;
use crate::state::{CheckpointWriter, LoadedCheckpoint, ManifestRow, MemberLog, StateKeys};

/// Subtracted from a run's start time, because a store may round timestamps down or have a slightly slow clock.
const CLOCK_MARGIN: Duration = Duration::from_secs(2);
/// The maximum length of a warning, chosen so that `MAX_WARNINGS` (20) warnings fit in a manifest's header.
const MAX_WARNING_LEN: usize = 1500;

/// The arguments of [`RunContext::new`].
pub(crate) struct RunSetup<'a> {
    pub job: &'a Arc<JobContext>,
    pub source: &'a Arc<SourceObject>,
    pub identity: RunIdentity,
    pub state_keys: &'a StateKeys,
    pub shard: Option<Shard>,
    pub checkpoint: Option<&'a LoadedCheckpoint>,
    /// The run's cancellation, which must not be shared with another run.
    pub cancellation: Cancellation,
    pub is_exclusive: bool,
    /// The start time of a killed run whose checkpoint was discarded, and whose unlisted uploads may remain.
    pub unlisted_uploads_since: Option<SystemTime>,
}

pub(crate) struct RunContext {
    pub job: Arc<JobContext>,
    pub source: Arc<SourceObject>,
    pub identity: RunIdentity,
    /// The source's state keys, without a shard suffix even if `shard` is set.
    pub state_keys: StateKeys,
    pub shard: Option<Shard>,
    /// DEST, with requests that are cancelled when the run is stopped.
    pub cancellable_dest: ObjectRef,
    pub memory: MemoryHandle,
    /// No other archive is decoded during this run.
    pub is_exclusive: bool,
    /// The run started from an existing checkpoint.
    pub has_prior_checkpoint: bool,
    pub log: Arc<MemberLog>,
    pub uploads: Arc<UploadRegistry>,
    pub checkpointer: Arc<Checkpointer>,
    pub interrupt: Arc<RunInterrupt>,
    has_made_progress: AtomicBool,
}

impl RunContext {
    pub fn new(setup: RunSetup<'_>) -> Self {
        let RunSetup { job, source, identity, state_keys, shard, checkpoint, cancellation, is_exclusive, .. } = setup;
        let memory = job.resources.create_memory_handle(is_exclusive, &cancellation);
        let cancellable_dest =
            ObjectRef { store: job.dest.store.with_cancellation(&cancellation), key: job.dest.key.clone() };
        let log = Arc::new(MemberLog::new(memory.create_reservation()));
        let interrupt = Arc::new(RunInterrupt::new(cancellation));

        let uploads = Arc::new(UploadRegistry::default());
        let may_have_unlisted_uploads = setup.unlisted_uploads_since.is_some()
            || checkpoint.is_some_and(LoadedCheckpoint::may_have_unlisted_uploads);
        uploads.may_have_unlisted_uploads.store(may_have_unlisted_uploads, Relaxed);
        for upload in checkpoint.iter().flat_map(|checkpoint| &checkpoint.content().uploads) {
            uploads.add_upload(upload);
        }

        let start_time = checkpoint.map(LoadedCheckpoint::get_start_time).or(setup.unlisted_uploads_since);
        let start_time = start_time.unwrap_or_else(|| SystemTime::now() - CLOCK_MARGIN);
        let checkpoint_keys = shard.map_or_else(|| state_keys.clone(), |shard| state_keys.with_shard(shard));
        let writer = CheckpointWriter::new(&checkpoint_keys, checkpoint, start_time);
        Self {
            job: Arc::clone(job),
            source: Arc::clone(source),
            identity,
            state_keys: state_keys.clone(),
            shard,
            cancellable_dest,
            memory,
            is_exclusive,
            has_prior_checkpoint: checkpoint.is_some(),
            checkpointer: Arc::new(Checkpointer::new(identity, start_time, writer, &log, &uploads, &interrupt)),
            log,
            uploads,
            interrupt,
            has_made_progress: AtomicBool::new(false),
        }
    }

    pub fn cancellation(&self) -> &Cancellation {
        &self.interrupt.cancellation
    }

    /// Reports a final row to the job's observer.
    pub fn emit_member_event(&self, row: &ManifestRow<'_>) {
        if row.outcome == Outcome::Excluded || row.is_unfinished() {
            return;
        }
        let control = &self.job.control;
        control.progress.members.fetch_add(1, Relaxed);
        control.emit(Event::Member(MemberReport {
            source: &self.source.url,
            member: &row.member,
            key: &row.key,
            size: row.size,
            outcome: row.outcome,
            error: row.error(),
        }));
    }

    /// Reports that a real run would delete the object at `url`.
    pub fn emit_planned_deletion(&self, url: &str) {
        self.job.control.emit(Event::PlannedDeletion { source: &self.source.url, url });
    }

    /// Records a member that has no output to write.
    pub fn record_row(&self, row: &ManifestRow<'_>) -> Result<()> {
        self.log.push_row(row)?;
        self.emit_member_event(row);
        Ok(())
    }

    /// Reports a warning, which the manifest records and which prevents `--delete-source`.
    pub fn record_warning(&self, message: &str) {
        let message = truncate_text(message, MAX_WARNING_LEN);
        if self.log.add_warning(&message) {
            self.job.emit_warning(&self.source.url, &message);
        }
    }

    /// Reports an error in `result` as a warning that names `action`, so that a cleanup failure never hides the run's
    /// result.
    pub fn warn_on_error(&self, result: Result<()>, action: &str) {
        if let Err(error) = result
            && !self.interrupt.is_state_outdated()
        {
            self.job.emit_warning(&self.source.url, &format!("failed to {action}: {error}"));
        }
    }

    /// Records that the run has stored work which the next run will not repeat.
    pub fn mark_progress(&self) {
        if !self.has_made_progress.swap(true, Relaxed) {
            self.job.add_progress();
        }
    }

    /// Reverts [`Self::mark_progress`] after a failure. The next run retries a failed archive, so counting it as
    /// progress would let a job continue forever.
    pub fn unmark_progress(&self) {
        if self.has_made_progress.swap(false, Relaxed) {
            self.job.remove_progress();
        }
    }
}

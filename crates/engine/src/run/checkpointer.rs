//! Holds a run's lease and saves its checkpoint, on a timer and on demand.
//!
//! The first save precedes any unverified output, and records the ID of the job that may have written outputs which the
//! rows do not list. A save never waits for uploads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use s3unpack_core::Result;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::interrupt::RunInterrupt;
use super::uploads::UploadRegistry;
use crate::provenance::{Fingerprint, RunIdentity};
use crate::state::{CheckpointContent, CheckpointWriter, HEARTBEAT_INTERVAL, MemberLog, SaveOutcome};

/// The minimum time between two saves that record new uploads.
const UPLOAD_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// The checkpoint fields that a later run uses to clean up after this run.
#[derive(Clone, Debug, Default)]
pub(crate) struct CleanupRecord {
    /// The jobs that may have written outputs which are still unverified.
    pub unverified_job_ids: Vec<Fingerprint>,
    pub may_have_unlisted_outputs: bool,
    /// The prefix, relative to DEST, in which to search for unlisted outputs.
    pub output_prefix: Option<String>,
    pub may_list_deleted_outputs: bool,
    pub is_rolling_back: bool,
}

/// The content that [`Checkpointer::close_checkpoint`] stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CheckpointCloseAction {
    /// Store the rows and the position from which the next run resumes.
    Paused,
    /// Store the rows without a position.
    Failed,
}

pub(crate) struct Checkpointer {
    identity: RunIdentity,
    /// When the first of the runs that share the checkpoint started.
    pub start_time: SystemTime,
    log: Arc<MemberLog>,
    uploads: Arc<UploadRegistry>,
    interrupt: Arc<RunInterrupt>,
    writer: tokio::sync::Mutex<CheckpointWriter>,
    cleanup_record: Mutex<CleanupRecord>,
    has_lease: AtomicBool,
    is_lease_requested: AtomicBool,
    /// The run has made its final save or has deleted the checkpoint, so the heartbeat must not write it again.
    is_closed: AtomicBool,
    was_lease_lost_at_deletion: AtomicBool,
    lease_request: Notify,
    save_request: Notify,
}

impl Checkpointer {
    pub fn new(
        identity: RunIdentity,
        start_time: SystemTime,
        writer: CheckpointWriter,
        log: &Arc<MemberLog>,
        uploads: &Arc<UploadRegistry>,
        interrupt: &Arc<RunInterrupt>,
    ) -> Self {
        Self {
            identity,
            start_time,
            log: Arc::clone(log),
            uploads: Arc::clone(uploads),
            interrupt: Arc::clone(interrupt),
            writer: writer.into(),
            cleanup_record: Mutex::default(),
            has_lease: AtomicBool::new(false),
            is_lease_requested: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            was_lease_lost_at_deletion: AtomicBool::new(false),
            lease_request: Notify::new(),
            save_request: Notify::new(),
        }
    }

    pub fn get_cleanup_record(&self) -> CleanupRecord {
        self.cleanup_record.lock().clone()
    }

    /// Applies `update` to the cleanup record. The next save stores the change.
    pub fn update_cleanup_record(&self, update: impl FnOnce(&mut CleanupRecord)) {
        update(&mut self.cleanup_record.lock());
    }

    /// Records that the log starts with the `row_count` rows of the existing checkpoint's journal.
    pub async fn continue_journal(&self, row_count: usize) {
        self.writer.lock().await.continue_journal(row_count);
    }

    pub async fn may_have_segments(&self) -> bool {
        self.writer.lock().await.may_have_segments()
    }

    /// Returns whether this run has written the checkpoint, or has requested its first save.
    pub fn has_requested_lease(&self) -> bool {
        self.is_lease_requested.load(Relaxed)
    }

    /// Signals the heartbeat task to acquire the lease, and returns immediately.
    pub fn request_lease(&self) {
        if !self.is_lease_requested.swap(true, Relaxed) {
            self.lease_request.notify_one();
        }
    }

    /// Signals the heartbeat task to save early, so that the checkpoint lists a new multipart upload.
    pub fn request_save(&self) {
        self.save_request.notify_one();
    }

    /// Saves the checkpoint, unless this run already holds the lease.
    pub async fn acquire_lease(&self) -> Result<()> {
        if self.has_lease.load(Relaxed) {
            return Ok(());
        }
        let mut writer = self.writer.lock().await;
        if self.has_lease.load(Relaxed) { Ok(()) } else { self.save_with_lease(&mut writer).await }
    }

    /// Saves the checkpoint, which also verifies that no other run has acquired the lease.
    pub async fn save_progress(&self) -> Result<()> {
        self.save_with_lease(&mut *self.writer.lock().await).await
    }

    /// Interrupts the run if it held the lease and has lost it to another run, which may have deleted this run's
    /// outputs.
    pub async fn verify_lease(&self) -> Result<()> {
        let mut writer = self.writer.lock().await;
        // The save distinguishes another run's write from a write by this run whose response was lost.
        if self.has_lease() && writer.has_changed().await? {
            self.save_with_lease(&mut writer).await?;
        }
        if self.interrupt.is_state_outdated() { Err(self.interrupt.mark_state_outdated()) } else { Ok(()) }
    }

    /// Saves the checkpoint as `action` specifies, and releases the lease. Does nothing if another run has acquired the
    /// lease.
    pub async fn close_checkpoint(&self, action: CheckpointCloseAction) -> Result<()> {
        let mut writer = self.writer.lock().await;
        self.mark_closed();
        let complete_content = |content| {
            let content = self.complete_content(content);
            CheckpointContent {
                position: content.position.filter(|_| action == CheckpointCloseAction::Paused),
                ..content
            }
        };
        writer.save(&self.log, false, complete_content).await.map(drop)
    }

    /// Deletes the checkpoint, unless another run has acquired the lease.
    pub async fn delete_checkpoint(&self) -> Result<()> {
        let mut writer = self.writer.lock().await;
        self.mark_closed();
        if writer.delete().await? == SaveOutcome::LeaseLost {
            self.was_lease_lost_at_deletion.store(true, Relaxed);
        }
        Ok(())
    }

    /// Returns whether [`Self::delete_checkpoint`] found that another run had replaced or deleted the checkpoint.
    pub fn was_lease_lost_at_deletion(&self) -> bool {
        self.was_lease_lost_at_deletion.load(Relaxed)
    }

    /// Starts the task that acquires the lease on request, and then saves at each heartbeat.
    pub fn start_heartbeat(self: &Arc<Self>) -> AbortOnDropHandle<()> {
        let checkpointer = Arc::clone(self);
        AbortOnDropHandle::new(tokio::spawn(async move {
            if let Err(error) = checkpointer.run_heartbeat().await {
                checkpointer.interrupt.fail_run(error);
            }
        }))
    }

    async fn run_heartbeat(&self) -> Result<()> {
        let mut min_delay = Duration::ZERO;
        loop {
            let wait_for_save_request = async {
                sleep(min_delay).await;
                self.save_request.notified().await;
            };
            let is_lease_request = tokio::select! {
                () = self.lease_request.notified() => true,
                () = sleep(HEARTBEAT_INTERVAL) => false,
                () = wait_for_save_request => {
                    min_delay = UPLOAD_SAVE_INTERVAL;
                    false
                }
            };
            let mut writer = self.writer.lock().await;
            let is_active = !self.is_closed.load(Relaxed) && self.interrupt.cancellation.check().is_ok();
            if is_active && is_lease_request != self.has_lease.load(Relaxed) {
                Box::pin(self.save_with_lease(&mut writer)).await?;
            }
        }
    }

    async fn save_with_lease(&self, writer: &mut CheckpointWriter) -> Result<()> {
        if self.interrupt.is_state_outdated() {
            return Err(self.interrupt.mark_state_outdated());
        }
        self.is_lease_requested.store(true, Relaxed);
        self.is_closed.store(false, Relaxed);
        let result = writer.save(&self.log, true, |content| self.complete_content(content)).await;
        self.has_lease.store(matches!(result, Ok(SaveOutcome::Saved)), Relaxed);
        match result? {
            SaveOutcome::Saved => Ok(()),
            SaveOutcome::LeaseLost => Err(self.interrupt.mark_state_outdated()),
        }
    }

    /// Returns whether this run's last save succeeded and kept the lease.
    pub fn has_lease(&self) -> bool {
        self.has_lease.load(Relaxed)
    }

    fn mark_closed(&self) {
        self.is_closed.store(true, Relaxed);
        self.has_lease.store(false, Relaxed);
    }

    fn complete_content(&self, content: CheckpointContent) -> CheckpointContent {
        let record = self.get_cleanup_record();
        CheckpointContent {
            identity: self.identity,
            uploads: self.uploads.list_open_uploads(),
            may_have_unlisted_uploads: self.uploads.may_have_unlisted_uploads.load(Relaxed),
            unverified_job_ids: record.unverified_job_ids,
            may_have_unlisted_outputs: record.may_have_unlisted_outputs,
            output_prefix: record.output_prefix,
            may_list_deleted_outputs: Some(record.may_list_deleted_outputs),
            is_rolling_back: record.is_rolling_back,
            ..content
        }
    }
}

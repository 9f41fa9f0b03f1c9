//! Processes one source object, from the first request to the final report.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::Cancellation;

use super::attempt::Attempt;
use super::execution::AttemptOutcome;
use super::retry_hints::{RetryHints, VersionTarget};
use crate::delete::SourceDeletion;
use crate::job::Shard;
use crate::report::{ArchiveReport, ArchiveStatus, SkipReason};
use crate::run::JobContext;
use crate::source::SourceObject;

/// Each restart means that another run has made progress, so only a faulty store reaches this limit.
const MAX_RESTARTS: u32 = 64;

pub(super) struct ArchiveTask {
    job: Arc<JobContext>,
    source: Arc<SourceObject>,
    hints: RetryHints,
    report: ArchiveReport,
    source_deletion: Option<SourceDeletion>,
}

impl ArchiveTask {
    pub fn new(job: &Arc<JobContext>, source: SourceObject, shard: Option<Shard>) -> Self {
        Self {
            job: Arc::clone(job),
            hints: RetryHints { shard, counted_size: source.listed_size().unwrap_or(0), ..RetryHints::default() },
            report: source.create_report(ArchiveStatus::Skipped),
            source: Arc::new(source),
            source_deletion: None,
        }
    }

    pub fn report(&self) -> &ArchiveReport {
        &self.report
    }

    /// Expands the source, and restarts whenever a concurrent run changes the source's state.
    pub async fn run_attempts(&mut self) {
        let expired = self.job.shutdown.expired.clone();
        let result = expired
            .run_until_cancelled(self.expand_with_restarts())
            .await
            .unwrap_or_else(|| Err(Cancellation::build_stopped_error()));
        // A concurrent run for the same event may have expanded and then deleted the source.
        let is_event_obsolete =
            self.job.request.trigger.is_event() && self.report.skip_reason == Some(SkipReason::Deleted);
        match self.hints.pending_error.take().filter(|_| !is_event_obsolete).map_or(result, Err) {
            // After a noncurrent version is expanded, the source is not deleted: another version is current at its key.
            Ok(source_deletion) => {
                self.source_deletion = source_deletion.filter(|_| self.hints.noncurrent_version_id().is_none())
            }
            Err(error) => self.set_error(error),
        }
    }

    /// Sends the notification, then deletes the source if that was requested. Returns the final report.
    pub async fn finish_archive(mut self) -> ArchiveReport {
        let expired = self.job.shutdown.expired.clone();
        let is_failed = self.report.status == ArchiveStatus::Failed;
        if expired.run_until_cancelled(self.notify_listener_and_delete_source()).await.is_none() && !is_failed {
            self.set_error(Cancellation::build_stopped_error());
        }
        if self.report.status != ArchiveStatus::Stopped {
            let unread_size = self.hints.counted_size.saturating_sub(self.hints.consumed_bytes.load(Relaxed));
            self.job.control.progress.source_bytes_done.fetch_add(unread_size, Relaxed);
        }
        self.report
    }

    /// Discards the source's checkpoint if it belongs to a version that was replaced or deleted. Nothing is expanded.
    pub async fn discard_obsolete_checkpoint(mut self) {
        self.hints.version_target = VersionTarget::CleanupOnly;
        self.run_attempts().await;
        if let Some(error) = &self.report.error {
            self.job.emit_warning(&self.source.url, &format!("failed to clean up the checkpoint: {error}"));
        }
    }

    async fn expand_with_restarts(&mut self) -> Result<Option<SourceDeletion>> {
        while self.hints.restart_count < MAX_RESTARTS {
            let attempt = Attempt {
                job: &self.job,
                source: &self.source,
                hints: &mut self.hints,
                report: &mut self.report,
                cancellation: self.job.cancellation().create_child(),
            };
            // The future is boxed to keep this task small, because hundreds of archive tasks can be pending at once.
            if let AttemptOutcome::Finished(source_deletion) = Box::pin(attempt.run()).await? {
                return Ok(source_deletion);
            }
            self.hints.attempt_count += 1;
            if self.hints.pending_error.is_none() {
                self.report = self.source.create_report(ArchiveStatus::Skipped);
            }
        }
        let message = format!("other runs changed the source's state during each of {MAX_RESTARTS} attempts");
        Err(Error::new(ErrorKind::Precondition, message))
    }

    async fn notify_listener_and_delete_source(&mut self) {
        self.notify_listener().await;
        if let Some(source_deletion) = self.source_deletion.take().filter(|_| self.report.error.is_none())
            && let Err(error) = Box::pin(source_deletion.delete_source()).await
        {
            self.set_error(error);
            self.notify_listener().await;
        }
    }

    async fn notify_listener(&mut self) {
        let is_final =
            matches!(self.report.status, ArchiveStatus::Expanded | ArchiveStatus::Unchanged | ArchiveStatus::Failed);
        let Some(listener) = self.job.control.listener.as_ref().filter(|_| is_final && !self.job.is_dry_run()) else {
            return;
        };
        let Err(notification_error) = listener.on_archive_finished(&self.job.request, &self.report).await else {
            return;
        };
        self.source_deletion = None;
        if self.report.error.is_some() {
            self.job.emit_warning(&self.source.url, &notification_error.to_single_line());
        } else {
            self.set_error(notification_error);
        }
    }

    fn set_error(&mut self, error: Error) {
        self.report = ArchiveReport { skip_reason: None, ..self.report.clone() }.with_error(error);
    }
}

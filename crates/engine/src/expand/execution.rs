//! Executes an [`ArchivePlan`] that requires a run: loads the prior rows, walks the archive, and applies the result of
//! `plan_commit`.

use std::sync::Arc;

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::Cancellation;

use super::adoption::defer_members_with_deleted_adoptions;
use super::cleanup::{RowRetention, clean_up_run, pause_run};
use super::commit::{CommitExecutor, WorkSummary};
use super::prior_state::PriorState;
use super::retry_hints::{OutdatedWrites, RetryHints, VersionTarget};
use super::row_import::{ImportedRows, import_prior_rows};
use crate::delete::SourceDeletion;
use crate::plan::{ArchivePlan, CommitPlan, CommitPlanInput, RollbackPolicy, plan_commit};
use crate::report::{ArchiveReport, Totals};
use crate::run::{ArchiveRun, add_unlisted_outputs, run_passes};

pub(super) enum AttemptOutcome {
    /// The report is final. The source is deleted, if at all, after the notification.
    Finished(Option<SourceDeletion>),
    /// Another attempt follows, with the updated hints.
    Retry,
}

pub(super) struct RunExecutor<'a> {
    pub run: Arc<ArchiveRun>,
    pub prior: PriorState,
    pub hints: &'a mut RetryHints,
    pub report: &'a mut ArchiveReport,
}

impl RunExecutor<'_> {
    pub async fn execute_plan(self, plan: ArchivePlan) -> Result<AttemptOutcome> {
        let run = Arc::clone(&self.run);
        let mut summary = WorkSummary::default();
        let imported_rows = match self.load_rows(plan, &mut summary).await {
            Ok(imported_rows) => imported_rows,
            // The log is incomplete, so it must not replace the stored checkpoint.
            Err(error) => return self.end_run(Err(error), None).await,
        };
        let _heartbeat = run.context.checkpointer.start_heartbeat();
        let mut result = Ok(());
        if imported_rows.needs_walk {
            result = self.walk_archive(&mut summary).await;
        }
        if let CommitPlan::Publish(proof) = plan_commit(self.collect_plan_input(result.clone())) {
            let commit = CommitExecutor { run: &run, prior: &self.prior, proof, summary, report: &mut *self.report };
            match Box::pin(commit.publish_result()).await {
                Ok(source_deletion) => return Ok(AttemptOutcome::Finished(source_deletion)),
                Err(error) => result = Err(error),
            }
        }
        self.end_run(result, (!run.context.job.is_dry_run()).then_some(imported_rows)).await
    }

    async fn walk_archive(&self, summary: &mut WorkSummary) -> Result<()> {
        loop {
            summary.lacks_other_shards |= run_passes(&self.run).await?;
            if !Box::pin(defer_members_with_deleted_adoptions(&self.run)).await? {
                return Ok(());
            }
        }
    }

    async fn load_rows(&self, plan: ArchivePlan, summary: &mut WorkSummary) -> Result<ImportedRows> {
        let context = &self.run.context;
        let imported_rows = Box::pin(import_prior_rows(context, &self.prior, plan)).await?;
        let outdated_writes = self.hints.find_outdated_writes(&context.identity.origin);
        if let Some(range) = outdated_writes.and_then(|writes| writes.unlisted_range.as_ref()) {
            summary.has_unlisted_outputs = Box::pin(add_unlisted_outputs(context, range)).await?;
        }
        Ok(imported_rows)
    }

    fn collect_plan_input(&self, result: Result<()>) -> CommitPlanInput {
        let context = &self.run.context;
        let first_member_error = context.log.read_rows().first_error().cloned();
        CommitPlanInput {
            outcome: context.interrupt.classify_outcome(result),
            first_member_error,
            is_container_unverified: context.log.is_container_unverified(),
            keeps_partial: context.job.options.write.keep_partial,
        }
    }

    /// Pauses, restarts or rolls back a run that has not succeeded. If `imported_rows` is `None`, DEST is not modified.
    async fn end_run(mut self, result: Result<()>, imported_rows: Option<ImportedRows>) -> Result<AttemptOutcome> {
        let run = Arc::clone(&self.run);
        let context = &run.context;
        self.report_partial_work();
        let plan = plan_commit(self.collect_plan_input(result));
        let is_pause = match plan {
            CommitPlan::Pause | CommitPlan::RetryExclusively(_) => true,
            CommitPlan::Restart => context.checkpointer.has_lease(),
            CommitPlan::Publish(_) | CommitPlan::RollBack(..) => false,
        };
        if is_pause && imported_rows.is_some() {
            Box::pin(pause_run(context)).await;
        }
        match plan {
            CommitPlan::Pause => Err(Cancellation::build_stopped_error()),
            CommitPlan::Restart | CommitPlan::Publish(_) => Ok(self.prepare_restart()),
            CommitPlan::RetryExclusively(error) if context.is_exclusive => {
                Err(Error::from_source(ErrorKind::Limit, error).with_hint("raise --memory"))
            }
            CommitPlan::RetryExclusively(_) => {
                self.hints.requires_exclusive_memory = true;
                Ok(AttemptOutcome::Retry)
            }
            CommitPlan::RollBack(rollback, error) => {
                context.unmark_progress();
                if let Some(imported_rows) = imported_rows {
                    Box::pin(self.roll_back_run(rollback, imported_rows)).await;
                }
                if context.interrupt.is_state_outdated() {
                    Ok(self.prepare_restart())
                } else {
                    self.fail_or_schedule_repair(error)
                }
            }
        }
    }

    async fn roll_back_run(&mut self, rollback: RollbackPolicy, imported_rows: ImportedRows) {
        let run = &self.run;
        let context = &run.context;
        // If this run has written neither the checkpoint nor an output, the stored checkpoint is still accurate.
        if !context.checkpointer.has_requested_lease() && !run.guard.has_written() {
            return;
        }
        let retention = if run.is_single_member() && !run.writes_manifest() {
            RowRetention::Nothing
        } else if run.guard.may_have_deleted_manifest() || context.shard.is_some() {
            RowRetention::AllOutputs
        } else {
            RowRetention::AllExcept(imported_rows.manifest_positions)
        };
        let single_output_key = run.output_probe.as_ref().map(|probe| probe.key.as_str());
        clean_up_run(context, rollback, retention, single_output_key).await;
        if rollback.deletes_unverified_outputs() && context.log.is_container_unverified() {
            self.report.totals = Totals { written: 0, bytes: 0, unchanged: 0, ..self.report.totals };
        }
    }

    /// Schedules a restart after another run has changed the state. This run's writes are recorded in
    /// `outdated_writes`, because no checkpoint lists them and they may have overwritten the other run's outputs.
    fn prepare_restart(self) -> AttemptOutcome {
        let context = &self.run.context;
        self.hints.restart_count += 1;
        context.job.set_dest_empty(false);
        if self.run.guard.has_written() {
            self.hints.outdated_writes = Some(OutdatedWrites::from_context(context));
        }
        AttemptOutcome::Retry
    }

    /// Returns `error`, or schedules one more attempt after `SourceChanged`. That attempt cleans up if the source was
    /// deleted, and repairs DEST from the current version if this run has replaced objects.
    fn fail_or_schedule_repair(self, error: Error) -> Result<AttemptOutcome> {
        let context = &self.run.context;
        if error.kind() != ErrorKind::SourceChanged
            || self.hints.pending_error.is_some()
            || self.run.opened.is_version_fixed
        {
            self.report.is_member_error = context.log.read_rows().first_error() == Some(&error);
            return Err(error);
        }
        if self.run.guard.has_replaced() {
            self.hints.outdated_writes = Some(OutdatedWrites { origin: context.identity.origin, unlisted_range: None });
        }
        context.job.set_dest_empty(false);
        self.hints.version_target = VersionTarget::CleanupOnly;
        self.hints.pending_error = Some(error);
        Ok(AttemptOutcome::Retry)
    }

    fn report_partial_work(&mut self) {
        self.report.format = self.run.container.get().map(|container| container.label.clone());
        self.report.manifest = None;
        self.report.totals = Totals::default();
        for row in
            self.run.context.log.read_rows().iter().filter(|row| !row.is_unfinished() && !row.is_earlier_output())
        {
            self.report.totals.count(row.outcome, row.size);
        }
    }
}

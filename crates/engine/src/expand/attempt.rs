//! One attempt to expand one source: fetches the planning inputs, and executes the plan that `plan_archive` returns.
//!
//! The file name is only a hint for the format. It selects the objects that are prefetched concurrently with the
//! source's first bytes, so that a small job needs no extra round trip to detect that no prior state exists.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use s3unpack_archive::format::{Format, has_archive_suffix, has_container_suffix};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Cancellation, ObjectInfo};

use super::admission::{
    admit_source, create_version_namer, describe_layout, get_single_member, get_unassigned_time,
    has_keys_of_newer_version, is_event_outdated, open_source, probe_output,
};
use super::cleanup::{RowRetention, discard_checkpoint};
use super::execution::{AttemptOutcome, RunExecutor};
use super::prior_state::PriorState;
use super::retry_hints::{OutdatedWrites, RetryHints, VersionTarget};
use crate::job::Trigger;
use crate::plan::{ArchivePlan, ArchivePlanInput, CheckpointSummary, CompletionRecord, OutputCheck, plan_archive};
use crate::provenance::RunIdentity;
use crate::report::{ArchiveReport, ArchiveStatus, SkipReason};
use crate::run::{ArchiveRun, JobContext, OpenedSource, OutputProbe, RunContext, RunSetup};
use crate::source::SourceObject;
use crate::state::LoadedCheckpoint;

/// A listed stream above this size may have a checkpoint, so its state is loaded even if its output exists.
const MAX_SIZE_WITHOUT_CHECKPOINT: u64 = 512 << 10;

pub(super) struct Attempt<'a> {
    pub job: &'a Arc<JobContext>,
    pub source: &'a Arc<SourceObject>,
    pub hints: &'a mut RetryHints,
    pub report: &'a mut ArchiveReport,
    /// The cancellation of this attempt only, which is a child of the job's.
    pub cancellation: Cancellation,
}

impl Attempt<'_> {
    pub async fn run(mut self) -> Result<AttemptOutcome> {
        let mut output_probe = None;
        if let Some(listed_info) = self.source.listed_info.as_ref().filter(|_| self.hints.attempt_count == 0) {
            output_probe = self.prefetch_output(listed_info).await?;
            if self.is_listed_stream_expanded(listed_info, output_probe.as_ref()) {
                return Ok(self.report_completed_source(CompletionRecord::SingleOutput, None));
            }
        }
        let needs_prefetch = self.source.listed_info.is_none() && !self.job.options.uses_time;
        let (opened, prefetched_state, prefetched_output) = tokio::join!(
            open_source(self.job, self.source, self.hints, &self.cancellation),
            async { if self.should_prefetch_state() { self.load_prior_state().await.map(Some) } else { Ok(None) } },
            async { if needs_prefetch { self.prefetch_output(&ObjectInfo::default()).await } else { Ok(None) } },
        );
        let mut opened = match opened {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Box::pin(self.handle_missing_source(error, prefetched_state)).await;
            }
            opened => opened?,
        };
        self.record_source_size(&opened.info);
        if let Some(rejection) = admit_source(self.job, self.source, self.hints, &mut opened).transpose() {
            drop(opened.content);
            return Box::pin(self.handle_rejected_source(&opened.info, rejection, prefetched_state)).await;
        }
        if self.hints.noncurrent_version_id().is_some()
            && Box::pin(has_keys_of_newer_version(self.job, self.source, &opened.info, &self.cancellation)).await?
        {
            return Ok(self.report_skipped_source(SkipReason::Replaced));
        }
        // Only a zip can be sharded. Shard 0 expands any other archive.
        if opened.content.is_ok()
            && opened.format != Some(Format::Zip)
            && self.hints.shard.take().is_some_and(|shard| shard.index() > 0)
        {
            self.report.status = ArchiveStatus::ShardDone;
            return Ok(AttemptOutcome::Finished(None));
        }
        let prior = match prefetched_state? {
            Some(prior) => prior,
            None => self.load_prior_state().await?,
        };
        // An error in `prefetched_output` is dropped: if the key is needed, `plan_and_execute` repeats the HEAD.
        self.plan_and_execute(opened, prior, output_probe.or(prefetched_output.ok().flatten())).await
    }

    async fn plan_and_execute(
        mut self,
        opened: OpenedSource,
        mut prior: PriorState,
        prefetched_output: Option<OutputProbe>,
    ) -> Result<AttemptOutcome> {
        let job = self.job;
        let namer = create_version_namer(job, self.source, &opened.info, &self.cancellation).await?;
        let version = job.identify_version(self.source, &opened.info, self.hints.noncurrent_version_id());
        let identity = job.identify_run(version, &namer);
        let mut output_probe = None;
        if opened.may_be_single_member(&self.source.file_name) && !job.options.transforms_members() {
            let is_compressed =
                opened.format.is_some() || (opened.content.is_err() && has_archive_suffix(&self.source.file_name));
            let key = get_single_member(job, self.source, &namer, is_compressed).map(|(_, key)| key);
            output_probe = match prefetched_output.filter(|probe| Some(&probe.key) == key.as_ref()) {
                Some(probe) => Some(probe),
                None => probe_output(job, key, &self.cancellation).await?,
            };
        }
        let plan = match plan_archive(&self.collect_plan_input(identity, &prior, output_probe.as_ref())) {
            // A dry run plans every member. It keeps only `DiscardCheckpoint`, to report the deletions of that plan.
            plan if job.is_dry_run() && plan != ArchivePlan::DiscardCheckpoint => ArchivePlan::Start,
            plan => plan,
        };
        match plan {
            ArchivePlan::Done(record) => return Ok(self.report_completed_source(record, Some(&prior))),
            ArchivePlan::Wait => {
                drop(opened);
                return self.wait_for_lease(prior.checkpoint.take()).await;
            }
            ArchivePlan::DiscardCheckpoint => {
                let single_output_key = output_probe.as_ref().map(|probe| probe.key.as_str());
                Box::pin(self.discard_prior_checkpoint(&prior, RowRetention::AllOutputs, single_output_key)).await?;
                return Ok(AttemptOutcome::Retry);
            }
            ArchivePlan::Resume(_) | ArchivePlan::Repair(..) | ArchivePlan::Start => {}
        }
        let run_permit = job.resources.acquire_run_permit(self.hints.requires_exclusive_memory);
        let _run_permit = self.cancellation.run_unless_stopped(run_permit).await?;
        let context = RunContext::new(self.create_setup(identity, &prior, self.hints.requires_exclusive_memory));
        let consumed_bytes = Arc::clone(&self.hints.consumed_bytes);
        let run =
            Arc::new(ArchiveRun::new(context, opened, namer, prior.manifest.as_ref(), output_probe, consumed_bytes));
        Box::pin(RunExecutor { run, prior, hints: self.hints, report: self.report }.execute_plan(plan)).await
    }

    fn collect_plan_input(
        &self,
        identity: RunIdentity,
        prior: &PriorState,
        output_probe: Option<&OutputProbe>,
    ) -> ArchivePlanInput {
        let job = self.job;
        let output_check = if job.request.trigger.restores_missing_outputs() {
            OutputCheck::MissingOrOverwritten
        } else if self.hints.find_outdated_writes(&identity.origin).is_some() || self.hints.shard.is_some() {
            // A shard's report or checkpoint can remain after another version has overwritten the outputs.
            OutputCheck::Overwritten
        } else {
            OutputCheck::Skip
        };
        ArchivePlanInput {
            identity,
            manifest: prior.manifest.as_ref().map(|manifest| manifest.header.identity),
            shard_report: prior.shard_report.as_ref().map(|report| report.header.identity),
            checkpoint: prior.checkpoint.as_ref().map(|checkpoint| CheckpointSummary {
                identity: checkpoint.content().identity,
                is_leased: self.is_leased(checkpoint),
                has_position: checkpoint.content().position.is_some(),
                needs_cleanup: checkpoint.needs_cleanup() && !self.hints.has_discarded_checkpoint,
                may_list_deleted_outputs: checkpoint.may_list_deleted_outputs(),
            }),
            single_output: output_probe.and_then(OutputProbe::get_provenance),
            output_check,
            has_deletion_option: job.options.write.prune || job.options.write.delete_source,
            requires_manifest: job.requires_manifest(),
        }
    }

    fn create_setup<'p>(&'p self, identity: RunIdentity, prior: &'p PriorState, is_exclusive: bool) -> RunSetup<'p> {
        RunSetup {
            job: self.job,
            source: self.source,
            identity,
            state_keys: &prior.keys,
            shard: self.hints.shard,
            checkpoint: prior.checkpoint.as_ref(),
            cancellation: self.cancellation.clone(),
            is_exclusive,
            unlisted_uploads_since: self.hints.unlisted_uploads_since,
        }
    }

    /// Sends a HEAD for the output of the version in `info`, if the file name indicates a single stream.
    async fn prefetch_output(&self, info: &ObjectInfo) -> Result<Option<OutputProbe>> {
        let job = self.job;
        let file_name = &self.source.file_name;
        let is_likely_stream = has_archive_suffix(file_name) && !has_container_suffix(file_name);
        if !is_likely_stream || job.options.transforms_members() || job.options.uses_milliseconds {
            return Ok(None);
        }
        let namer = create_version_namer(job, self.source, info, &self.cancellation).await?;
        probe_output(job, get_single_member(job, self.source, &namer, true).map(|(_, key)| key), &self.cancellation)
            .await
    }

    fn is_listed_stream_expanded(&self, listed_info: &ObjectInfo, output_probe: Option<&OutputProbe>) -> bool {
        if output_probe.is_none_or(|probe| probe.object.is_none())
            || listed_info.size.is_none_or(|size| size > MAX_SIZE_WITHOUT_CHECKPOINT)
        {
            return false;
        }
        let job = self.job;
        let namer = job.create_namer(self.source, get_unassigned_time(job, listed_info));
        let identity = job.identify_run(job.identify_version(self.source, listed_info, None), &namer);
        let input = self.collect_plan_input(identity, &PriorState::create_empty(job, self.source), output_probe);
        plan_archive(&input) == ArchivePlan::Done(CompletionRecord::SingleOutput)
    }

    /// Returns whether to load the state concurrently with the first read. It is false for a shard, and for a listed
    /// object without an archive suffix, whose state is loaded only after format detection.
    fn should_prefetch_state(&self) -> bool {
        self.hints.shard.is_none() && (self.source.listed_info.is_none() || has_archive_suffix(&self.source.file_name))
    }

    async fn load_prior_state(&self) -> Result<PriorState> {
        let job = self.job;
        // If another run has written state since DEST was listed, this run fails a precondition, and its next attempt
        // loads the state.
        if job.is_state_known_empty() && self.hints.attempt_count == 0 && job.request.trigger.restores_missing_outputs()
        {
            return Ok(PriorState::create_empty(job, self.source));
        }
        match Box::pin(PriorState::load(job, self.source, self.hints, &self.cancellation)).await {
            Err(error) if job.is_dry_run() && error.kind() != ErrorKind::Stopped => {
                job.emit_warning(
                    &self.source.url,
                    &format!("deletions are not listed, because the state is unreadable: {error}"),
                );
                Ok(PriorState::create_empty(job, self.source))
            }
            result => result,
        }
    }

    fn is_leased(&self, checkpoint: &LoadedCheckpoint) -> bool {
        checkpoint.is_leased(Duration::ZERO)
            && self.hints.expired_checkpoint_etag.as_ref() != Some(&checkpoint.info.etag)
    }

    async fn wait_for_lease(&mut self, checkpoint: Option<LoadedCheckpoint>) -> Result<AttemptOutcome> {
        tracing::info!("{:?}: waiting for another run to finish, or for its lease to expire", self.source.url);
        self.job.add_progress();
        self.job.set_dest_empty(false);
        if let Some(checkpoint) = checkpoint {
            self.hints.expired_checkpoint_etag =
                self.cancellation.run_unless_stopped(checkpoint.wait_until_released()).await??;
        }
        Ok(AttemptOutcome::Retry)
    }

    async fn discard_prior_checkpoint(
        &mut self,
        prior: &PriorState,
        retention: RowRetention,
        single_output_key: Option<&str>,
    ) -> Result<()> {
        let Some(checkpoint) = &prior.checkpoint else { return Ok(()) };
        let context = RunContext::new(self.create_setup(checkpoint.content().identity, prior, false));
        let result = discard_checkpoint(&context, prior, checkpoint, retention, single_output_key).await;
        if context.interrupt.is_state_outdated() {
            self.hints.restart_count += 1;
            return Ok(());
        }
        self.hints.has_discarded_checkpoint = true;
        if self.job.is_dry_run() && checkpoint.may_have_unlisted_outputs() {
            // Without `--dry-run`, the unlisted outputs would have been added to the checkpoint.
            self.hints.outdated_writes = Some(OutdatedWrites::from_context(&context));
        }
        self.hints.unlisted_uploads_since = checkpoint.may_have_unlisted_uploads().then(|| checkpoint.get_start_time());
        result
    }

    /// `error` is `NotFound`, which for an object in S3 means `NoSuchKey` or `NoSuchVersion`.
    async fn handle_missing_source(
        mut self,
        error: Error,
        prefetched_state: Result<Option<PriorState>>,
    ) -> Result<AttemptOutcome> {
        let is_current_version = self.hints.noncurrent_version_id().is_none() && self.job.request.version_id.is_none();
        if is_current_version && !self.job.is_url_source() {
            let prior = match prefetched_state {
                Ok(Some(prior)) => Ok(prior),
                _ => self.load_prior_state().await,
            };
            // For a source that the user named, report `NotFound` even if loading the state failed.
            let prior = prior.map_err(|state_error| if self.source.is_named { error.clone() } else { state_error })?;
            if let Some(outcome) = self.clean_up_other_version(prior, None, SkipReason::Deleted).await? {
                return Ok(outcome);
            }
        }
        if self.source.is_named { Err(error) } else { Ok(self.report_skipped_source(SkipReason::Deleted)) }
    }

    /// Cleans up after a source that is not expanded. `rejection` is the skip reason or the error for the version in
    /// `info`.
    async fn handle_rejected_source(
        mut self,
        info: &ObjectInfo,
        rejection: Result<SkipReason>,
        prefetched_state: Result<Option<PriorState>>,
    ) -> Result<AttemptOutcome> {
        if let Ok(Some(prior)) = prefetched_state
            && self.hints.noncurrent_version_id().is_none()
        {
            let reason = rejection.clone().unwrap_or(SkipReason::Replaced);
            if let Some(outcome) = self.clean_up_other_version(prior, Some(info), reason).await? {
                return Ok(outcome);
            }
        }
        Ok(self.report_skipped_source(rejection?))
    }

    /// Handles the versions other than `current_info` when this attempt expands nothing. Discards the checkpoint of a
    /// replaced or deleted version, and retries with the event's noncurrent version if the key template has a time
    /// field.
    async fn clean_up_other_version(
        &mut self,
        mut prior: PriorState,
        current_info: Option<&ObjectInfo>,
        reason: SkipReason,
    ) -> Result<Option<AttemptOutcome>> {
        let job = self.job;
        let current_version = current_info.map(|info| job.identify_version(self.source, info, None));
        let is_obsolete = |checkpoint: &&LoadedCheckpoint| {
            current_version.is_none_or(|version| !version.is_same_version(&checkpoint.content().identity.origin))
        };
        if let Some(checkpoint) = prior.checkpoint.as_ref().filter(is_obsolete) {
            // If the source was replaced by an archive, the new version's run waits for the lease and imports the
            // checkpoint's rows.
            let has_next_run = reason == SkipReason::Replaced;
            match (self.is_leased(checkpoint), has_next_run) {
                (true, _) if job.is_dry_run() => {}
                (true, false) => return self.wait_for_lease(prior.checkpoint.take()).await.map(Some),
                (false, false) => self.discard_prior_checkpoint(&prior, RowRetention::Nothing, None).await?,
                (false, true) if checkpoint.needs_cleanup() => {
                    self.discard_prior_checkpoint(&prior, RowRetention::AllOutputs, None).await?
                }
                (_, true) => {}
            }
        }
        if let Trigger::Event { version_id: Some(version_id), .. } = &job.request.trigger
            && job.options.uses_time
            && matches!(self.hints.version_target, VersionTarget::Requested)
            && current_info.is_none_or(|info| is_event_outdated(job, info))
            && prior.manifest.as_ref().is_none_or(|manifest| manifest.header.version_id.as_ref() != Some(version_id))
        {
            let current_layout = current_info.map(|info| describe_layout(job, self.source, info));
            self.hints.version_target = VersionTarget::Noncurrent { version_id: version_id.clone(), current_layout };
            return Ok(Some(AttemptOutcome::Retry));
        }
        Ok(None)
    }

    fn record_source_size(&mut self, info: &ObjectInfo) {
        self.report.source_size = info.size.or(Some(0));
        if self.hints.counted_size == 0 && !matches!(self.hints.version_target, VersionTarget::CleanupOnly) {
            self.hints.counted_size = info.size.unwrap_or(0);
            self.job.control.progress.source_bytes.fetch_add(self.hints.counted_size, Relaxed);
        }
    }

    fn report_skipped_source(&mut self, reason: SkipReason) -> AttemptOutcome {
        self.report.status = ArchiveStatus::Skipped;
        self.report.skip_reason = Some(reason);
        AttemptOutcome::Finished(None)
    }

    fn report_completed_source(&mut self, record: CompletionRecord, prior: Option<&PriorState>) -> AttemptOutcome {
        self.report.status = ArchiveStatus::Unchanged;
        self.report.totals.unchanged = 1;
        if let (CompletionRecord::Manifest, Some(PriorState { keys, manifest: Some(manifest), .. })) = (record, prior) {
            self.report.totals.unchanged = manifest.header.object_count;
            self.report.format = Some(manifest.header.source_format.clone());
            self.report.manifest = Some(keys.get_manifest_ref().url());
        }
        AttemptOutcome::Finished(None)
    }
}

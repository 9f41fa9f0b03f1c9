//! Commits a run whose members are all at DEST: resolves stale outputs, writes the manifest and deletes the checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use s3unpack_core::{ErrorKind, Result};

use super::admission::get_single_member;
use super::cleanup::close_uploads;
use super::manifest_writer::{count_outcomes, write_manifest};
use super::prior_state::PriorState;
use super::row_import::defer_members_that_fail_check;
use super::shards::ShardState;
use crate::delete::{SourceDeletion, delete_superseded_members, resolve_stale_outputs};
use crate::job::Shard;
use crate::plan::{CompletedWalk, OutputCheck};
use crate::provenance::Provenance;
use crate::report::{ArchiveReport, ArchiveStatus, Outcome};
use crate::run::{ArchiveRun, SourceStatus, resolve_rows};
use crate::state::{ManifestRow, ResolvedRows};

/// An upload of a new version, and that version's first replacement of an output, take longer than this on S3. The
/// source is checked again after a slower PUT of the manifest.
const MAX_UNCHECKED_MANIFEST_DELAY: Duration = Duration::from_millis(200);

/// The results of the row import and the walk that affect the commit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WorkSummary {
    /// Outputs are missing that only another shard can restore.
    pub lacks_other_shards: bool,
    /// The log lists stale outputs that an existing manifest lacks.
    pub has_unlisted_outputs: bool,
}

pub(super) struct CommitExecutor<'a> {
    pub run: &'a Arc<ArchiveRun>,
    pub prior: &'a PriorState,
    pub proof: CompletedWalk,
    pub summary: WorkSummary,
    pub report: &'a mut ArchiveReport,
}

impl CommitExecutor<'_> {
    /// Returns the deletion of the source, if `--delete-source` is set and every output is confirmed.
    pub async fn publish_result(mut self) -> Result<Option<SourceDeletion>> {
        let run = self.run;
        let context = &run.context;
        let current_manifest = self.prior.find_current_manifest(&context.identity);
        let recorded_format =
            current_manifest.or(self.prior.shard_report.as_ref()).map(|record| &record.header.source_format);
        self.report.format = run.container.get().map(|container| &container.label).or(recorded_format).cloned();
        self.report.status = if self.was_walked() { ArchiveStatus::Expanded } else { ArchiveStatus::Unchanged };
        self.warn_if_no_member_matched();
        self.add_unconverted_output().await?;
        if context.job.is_dry_run() {
            return self.resolve_outputs(context.shard.is_none()).await.map(|_| None);
        }
        delete_superseded_members(run, &self.proof).await?;
        let single_output_key = run.output_probe.as_ref().map(|probe| probe.key.as_str());
        let result = close_uploads(context, single_output_key).await;
        if context.interrupt.is_state_outdated() {
            return result.map(|()| None);
        }
        context.warn_on_error(result, "abort the remaining uploads");

        match (context.shard, current_manifest) {
            (Some(shard), None) => self.publish_shard(shard).await,
            (_, None) if !run.writes_manifest() => self.publish_single_output().await,
            (_, _) => self.publish_manifest(current_manifest.is_some()).await,
        }
    }

    fn was_walked(&self) -> bool {
        self.run.container.get().is_some()
    }

    async fn publish_single_output(mut self) -> Result<Option<SourceDeletion>> {
        let run = self.run;
        // The run of a newer version does not check the lease if the output key already contains that version's
        // content.
        if run.guard.has_replaced() && run.guard.fetch_status(&run.context).await? == SourceStatus::Replaced {
            return Err(run.guard.build_replaced_error());
        }
        let (_, source_deletion) = self.resolve_outputs(true).await?;
        if self.report.totals.unchanged > 0 {
            self.report.status = ArchiveStatus::Unchanged;
        }
        self.delete_checkpoint().await;
        Ok(source_deletion)
    }

    async fn publish_manifest(mut self, has_current_manifest: bool) -> Result<Option<SourceDeletion>> {
        let context = &self.run.context;
        // A shard's repair does not rewrite the manifest, because other shards may be reading it.
        let has_new_rows = !has_current_manifest
            || self.summary.has_unlisted_outputs
            || (self.was_walked() && context.shard.is_none());
        let (resolved_rows, source_deletion) =
            self.resolve_outputs(has_new_rows || context.job.options.write.prune).await?;
        if has_new_rows || self.report.totals.pruned > 0 {
            self.write_manifest_and_close(resolved_rows).await?;
        } else {
            self.delete_checkpoint().await;
        }
        if self.summary.lacks_other_shards {
            self.report.status = ArchiveStatus::ShardDone;
        }
        self.report.manifest = Some(context.state_keys.get_manifest_ref().url());
        Ok(source_deletion)
    }

    async fn publish_shard(mut self, shard: Shard) -> Result<Option<SourceDeletion>> {
        let run = self.run;
        let context = &run.context;
        let resolved_rows = resolve_rows(context).await?;
        let shard_totals = count_outcomes(run, &resolved_rows);
        context.checkpointer.verify_lease().await?;
        let report_ref = context.state_keys.with_shard(shard).get_report_ref();
        let loaded_etag = self.prior.shard_report.as_ref().map(|report| report.info.etag.as_str());
        write_manifest(run, report_ref, loaded_etag, self.report.format.as_deref().unwrap_or_default(), resolved_rows)
            .await?;
        context.checkpointer.delete_checkpoint().await?;
        // Outputs may be missing because a loader has consumed them, or because another version has pruned them.
        let may_be_pruned = run.guard.is_manifest_outdated() && context.job.request.trigger.restores_missing_outputs();
        let output_check = if may_be_pruned { OutputCheck::MissingOrOverwritten } else { OutputCheck::Overwritten };
        let Some(shard_state) = ShardState::merge_reports(context, shard, output_check).await? else {
            self.report.totals = shard_totals;
            self.report.status = ArchiveStatus::ShardDone;
            return Ok(None);
        };
        let (resolved_rows, source_deletion) = self.resolve_outputs(true).await?;
        self.report.totals = shard_totals;
        self.write_manifest_and_close(resolved_rows).await?;
        context.warn_on_error(shard_state.delete_state(context).await, "delete the state of the shards");
        self.report.manifest = Some(context.state_keys.get_manifest_ref().url());
        Ok(source_deletion)
    }

    /// Resolves the rows, and confirms the outputs for `--delete-source`. Confirmation precedes the manifest write,
    /// because the manifest signals to loaders that they may consume the outputs.
    async fn resolve_outputs(&mut self, checks_stale_outputs: bool) -> Result<(ResolvedRows, Option<SourceDeletion>)> {
        let run = self.run;
        let mut resolved_rows = resolve_rows(&run.context).await?;
        if checks_stale_outputs {
            Box::pin(resolve_stale_outputs(run, &self.proof, &mut resolved_rows)).await?;
        }
        self.report.totals = count_outcomes(run, &resolved_rows);
        let mut source_deletion = None;
        if run.context.job.options.write.delete_source {
            source_deletion = Box::pin(SourceDeletion::confirm_outputs(run, &self.proof, &resolved_rows)).await?;
        }
        Ok((resolved_rows, source_deletion))
    }

    async fn write_manifest_and_close(&self, resolved_rows: ResolvedRows) -> Result<()> {
        let run = self.run;
        let context = &run.context;
        let start_time = Instant::now();
        let (source_status, lease_result) =
            tokio::join!(run.guard.fetch_status(context), context.checkpointer.verify_lease());
        lease_result?;
        if source_status? == SourceStatus::Replaced {
            return Err(run.guard.build_replaced_error());
        }
        // A checkpoint that lists only this run's verified outputs is deleted concurrently with the manifest's PUT. If
        // the process is killed between the two requests, no state object lists the outputs, which affects only a later
        // `--prune`.
        let deletes_checkpoint_early = !context.job.options.write.prune
            && !context.job.options.sink_properties.splits_members
            && !run.guard.has_replaced()
            && !context.log.read_rows().has_earlier_outputs()
            && !context.checkpointer.may_have_segments().await;
        let delete_checkpoint_early = async {
            if deletes_checkpoint_early {
                self.delete_checkpoint().await;
            }
        };
        let manifest_ref = context.state_keys.get_manifest_ref();
        let source_format = self.report.format.as_deref().unwrap_or_default();
        let write = write_manifest(run, manifest_ref, run.guard.loaded_manifest_etag(), source_format, resolved_rows);
        let manifest = tokio::join!(write, delete_checkpoint_early).0?;
        let was_unprotected = (deletes_checkpoint_early || !context.checkpointer.has_lease())
            && start_time.elapsed() > MAX_UNCHECKED_MANIFEST_DELAY;
        self.delete_checkpoint().await;
        if manifest.outcome == Outcome::Unchanged {
            return Ok(());
        }
        if context.checkpointer.was_lease_lost_at_deletion()
            || (was_unprotected && run.guard.fetch_status(context).await? == SourceStatus::Replaced)
        {
            Box::pin(self.delete_manifest_if_outputs_differ(&manifest.etag)).await?;
        }
        Ok(())
    }

    /// Deletes the manifest with `manifest_etag` and restarts the run, if an output is missing or overwritten. That
    /// happens if this run was suspended before the manifest's PUT, and another run acquired the lease or found none.
    async fn delete_manifest_if_outputs_differ(&self, manifest_etag: &str) -> Result<()> {
        let context = &self.run.context;
        defer_members_that_fail_check(context, OutputCheck::MissingOrOverwritten).await?;
        if context.log.read_rows().unfinished_members().is_empty() {
            return Ok(());
        }
        let manifest_ref = context.state_keys.get_manifest_ref();
        manifest_ref.store.delete_if_match(&manifest_ref.key, manifest_etag).await?;
        Err(context.interrupt.mark_state_outdated())
    }

    async fn delete_checkpoint(&self) {
        let context = &self.run.context;
        context.warn_on_error(context.checkpointer.delete_checkpoint().await, "delete the checkpoint");
    }

    fn warn_if_no_member_matched(&self) {
        let context = &self.run.context;
        let is_entire_job = context.shard.is_none() && context.source.directory.is_none();
        let is_selected = |row: ManifestRow<'_>| !matches!(row.outcome, Outcome::Excluded | Outcome::Stale);
        if self.was_walked()
            && is_entire_job
            && context.job.options.filters.has_member_filters()
            && !context.log.read_rows().iter().any(is_selected)
        {
            context.record_warning(&format!("no member matches {}", context.job.options.read.format_member_filters()));
        }
    }

    /// Adds a stale row for the output of a stream that was earlier expanded without a conversion. No manifest lists
    /// that output, so a HEAD of its key detects it.
    async fn add_unconverted_output(&self) -> Result<()> {
        let run = self.run;
        let context = &run.context;
        let job = &context.job;
        if !run.is_single_member()
            || !job.options.transforms_members()
            || self.prior.manifest.is_some()
            || job.was_dest_empty()
        {
            return Ok(());
        }
        let Some((member, key)) = get_single_member(job, &context.source, &run.namer, run.opened.format.is_some())
        else {
            return Ok(());
        };
        let object = match context.cancellable_dest.store.head(&job.dest.join(&key).key).await {
            // The key is the path of a local directory, so no object exists there.
            Err(error) if error.kind() == ErrorKind::Conflict => None,
            result => result?,
        };
        let origin = &context.identity.origin;
        let is_outdated =
            |provenance: Provenance| provenance.origin.is_same_source(origin) && !provenance.origin.matches(origin);
        let Some(object) = object.filter(|object| Provenance::from_object(object).is_some_and(is_outdated)) else {
            return Ok(());
        };
        context.log.push_row(&ManifestRow {
            key: key.into(),
            size: object.size.unwrap_or(0),
            crc32: object.crc32.unwrap_or(0),
            etag: object.etag.into(),
            ..ManifestRow::new(0, member, Outcome::Stale)
        })
    }
}

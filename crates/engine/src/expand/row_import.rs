//! Imports manifest, checkpoint and shard report rows into the run's `MemberLog`.

use std::ops::Range;

use s3unpack_core::{Error, ErrorKind, Result};

use super::prior_state::PriorState;
use crate::plan::{ArchivePlan, OutputCheck, RowSource};
use crate::provenance::RunIdentity;
use crate::report::Outcome;
use crate::run::{CleanupRecord, RunContext, fetch_etags, resolve_rows};
use crate::state::{Deferral, LoadedCheckpoint, Manifest, ManifestRow, RowDetail};

/// The result of [`import_prior_rows`].
#[derive(Clone, Debug, Default)]
pub(super) struct ImportedRows {
    /// Members are unknown or unfinished, so the archive must be walked.
    pub needs_walk: bool,
    /// The positions of the rows that came from the manifest or from the shard's report.
    pub manifest_positions: Range<usize>,
}

/// Loads the rows that `plan` uses.
pub(super) async fn import_prior_rows(
    context: &RunContext,
    prior: &PriorState,
    plan: ArchivePlan,
) -> Result<ImportedRows> {
    let checkpoint = prior.checkpoint.as_ref();
    let current_manifest = prior.find_current_manifest(&context.identity);
    let mut has_complete_rows = false;
    let mut output_check = OutputCheck::Skip;
    match (plan, checkpoint) {
        (ArchivePlan::Resume(check), Some(checkpoint)) => {
            output_check = check;
            // Emit the checkpoint's failed members again, because the resumed run reports the final result.
            continue_checkpoint(context, checkpoint, |row| row.error().map_or((), |_| context.emit_member_event(row)))
                .await?;
        }
        (ArchivePlan::Repair(RowSource::FailedCheckpoint, check), Some(checkpoint)) => {
            output_check = check;
            restore_failed_checkpoint(context, checkpoint).await?;
        }
        (_, Some(checkpoint)) => import_stale_checkpoint(context, checkpoint).await?,
        (_, None) => {}
    }
    let first_manifest_position = context.log.read_rows().len();
    for record in prior.manifest.iter().chain(&prior.shard_report) {
        let identity = &record.header.identity;
        if context.job.is_dry_run() || !identity.matches(&context.identity) {
            read_manifest_rows(context, record, |row| push_stale_row(context, row, identity)).await?;
        }
    }
    if let ArchivePlan::Repair(row_source @ (RowSource::Manifest | RowSource::ShardReport), check) = plan
        && let Some(record) =
            if row_source == RowSource::Manifest { current_manifest } else { prior.shard_report.as_ref() }
    {
        output_check = check;
        has_complete_rows = true;
        restore_manifest(context, record).await?;
    }
    let manifest_positions = first_manifest_position..context.log.read_rows().len();
    if plan == ArchivePlan::Start && context.shard.is_some() && !context.job.request.trigger.restores_missing_outputs()
    {
        restore_unsharded_checkpoint(context).await?;
    }
    if current_manifest.is_some() {
        context.log.mark_verified();
    }
    context.checkpointer.update_cleanup_record(|record| {
        // An earlier job's outputs are verified if there is a manifest, even if that job's checkpoint remains.
        record.unverified_job_ids.retain(|job_id| current_manifest.is_none() && *job_id != context.job.id);
        record.unverified_job_ids.push(context.job.id);
    });
    defer_members_that_fail_check(context, output_check).await?;
    let needs_walk = !has_complete_rows || !context.log.read_rows().unfinished_members().is_empty();
    Ok(ImportedRows { needs_walk, manifest_positions })
}

/// Restores the rows, warnings and position of `checkpoint` unchanged. `observe_row` is called for each row.
pub(super) async fn continue_checkpoint(
    context: &RunContext,
    checkpoint: &LoadedCheckpoint,
    observe_row: impl Fn(&ManifestRow<'_>) + Send + Sync,
) -> Result<()> {
    let push_row = |row: ManifestRow<'_>| {
        observe_row(&row);
        context.log.push_row(&row)
    };
    let journal_row_count = read_checkpoint_rows(context, checkpoint, push_row).await?;
    context.checkpointer.continue_journal(journal_row_count).await;
    for warning in &checkpoint.content().warnings {
        context.log.add_warning(warning);
    }
    restore_progress(context, checkpoint);
    Ok(())
}

/// Loads the rows of a failed run of this version. Failed members are retried.
async fn restore_failed_checkpoint(context: &RunContext, checkpoint: &LoadedCheckpoint) -> Result<()> {
    let mut failed_member_indexes = Vec::new();
    let restore_row = |row: ManifestRow<'_>| {
        if !matches!(row.outcome, Outcome::Failed | Outcome::Planned) {
            return push_finished_row(context, row);
        }
        failed_member_indexes.push(row.member_index);
        row.into_stale().map_or(Ok(()), |row| context.log.push_row(&row))
    };
    read_checkpoint_rows(context, checkpoint, restore_row).await?;
    for member_index in failed_member_indexes {
        defer_member(context, member_index, 0)?;
    }
    // Members that are not read again do not repeat their warnings.
    for warning in &checkpoint.content().warnings {
        context.record_warning(warning);
    }
    restore_progress(context, checkpoint);
    // The first release did not record whether the container was verified.
    let content = checkpoint.content();
    let has_outputs = context.log.read_rows().iter().any(|row| row.is_present());
    if has_outputs && !content.is_container_unverified && content.identity.origin.qualifiers.is_some() {
        context.log.mark_verified();
    }
    Ok(())
}

fn restore_progress(context: &RunContext, checkpoint: &LoadedCheckpoint) {
    let content = checkpoint.content();
    context.log.restore_position(content);
    // This run checks the outputs of finished members, but not unverified outputs, so the flag stays set if any exist.
    let may_list_deleted_outputs =
        checkpoint.may_list_deleted_outputs() && context.log.read_rows().iter().any(|row| row.is_unverified);
    context.checkpointer.update_cleanup_record(|record| {
        *record = CleanupRecord {
            unverified_job_ids: content.unverified_job_ids.clone(),
            may_have_unlisted_outputs: checkpoint.may_have_unlisted_outputs(),
            output_prefix: content.output_prefix.clone(),
            may_list_deleted_outputs,
            is_rolling_back: false,
        };
    });
}

async fn restore_manifest(context: &RunContext, manifest: &Manifest) -> Result<()> {
    read_manifest_rows(context, manifest, |row| push_finished_row(context, row)).await?;
    for warning in &manifest.header.warnings {
        context.log.add_warning(warning);
    }
    context.log.mark_verified();
    Ok(())
}

/// Loads the finished members from the checkpoint of the unsharded run that submitted the shards. A loader may have
/// consumed their outputs, so a shard cannot detect these members by checking DEST.
async fn restore_unsharded_checkpoint(context: &RunContext) -> Result<()> {
    let Some(checkpoint) = LoadedCheckpoint::load(&context.state_keys).await? else { return Ok(()) };
    if !checkpoint.content().identity.matches(&context.identity) || checkpoint.may_list_deleted_outputs() {
        return Ok(());
    }
    let mut unfinished_indexes = Vec::new();
    let restore_row = |row: ManifestRow<'_>| match row.outcome {
        Outcome::Failed | Outcome::Planned => {
            unfinished_indexes.push(row.member_index);
            Ok(())
        }
        _ => push_finished_row(context, row),
    };
    read_checkpoint_rows(context, &checkpoint, restore_row).await?;
    for member_index in unfinished_indexes {
        defer_member(context, member_index, 0)?;
    }
    for warning in &checkpoint.content().warnings {
        context.log.add_warning(warning);
    }
    Ok(())
}

/// Adds the outputs of `checkpoint`, which this run does not resume, to the log as stale rows.
pub(super) async fn import_stale_checkpoint(context: &RunContext, checkpoint: &LoadedCheckpoint) -> Result<()> {
    let identity = &checkpoint.content().identity;
    read_checkpoint_rows(context, checkpoint, |row| push_stale_row(context, row, identity)).await.map(drop)
}

/// Adds `row`, which an earlier run recorded for this version. A stored output is added as `Unchanged`.
fn push_finished_row(context: &RunContext, row: ManifestRow<'_>) -> Result<()> {
    match row.outcome {
        _ if row.is_present() => context.log.push_row(&ManifestRow { outcome: Outcome::Unchanged, ..row }),
        Outcome::Pruned => Ok(()),
        _ => context.log.push_row(&row),
    }
}

/// Adds the object of a row that a run with `identity` recorded, as a stale output.
fn push_stale_row(context: &RunContext, row: ManifestRow<'_>, identity: &RunIdentity) -> Result<()> {
    let origin = &context.identity.origin;
    let is_earlier_poll = context.job.is_poll() && identity.origin.options != origin.options;
    // A dry run plans only the first split file of each member, and a real run would also keep the other split files.
    let is_kept_by_real_run = context.job.is_dry_run() && row.is_present() && identity.origin.matches(origin);
    match row.into_stale() {
        Some(row) if !is_earlier_poll && !is_kept_by_real_run => context.log.push_row(&row),
        _ => Ok(()),
    }
}

/// Marks `member_index` as unfinished, so the walk writes it again. `output_size` is subtracted from the total that
/// `--max-output` limits.
pub(super) fn defer_member(context: &RunContext, member_index: u64, output_size: u64) -> Result<()> {
    let row = ManifestRow { size: output_size, ..ManifestRow::new(member_index, "", Outcome::Planned) };
    context.log.push_row(&row.with_detail(RowDetail::Deferred(Deferral::default())))
}

/// Defers each member that has an output which fails `check`.
pub(super) async fn defer_members_that_fail_check(context: &RunContext, check: OutputCheck) -> Result<()> {
    if check == OutputCheck::Skip {
        return Ok(());
    }
    let resolved_rows = resolve_rows(context).await?;
    let mut next_index = 0;
    loop {
        let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, |row| row.is_present());
        if rows.is_empty() {
            return Ok(());
        }
        for ((_, row), etag) in rows.iter().zip(fetch_etags(&context.cancellable_dest, &rows).await?) {
            if etag.map_or(check == OutputCheck::MissingOrOverwritten, |etag| etag != row.etag) {
                defer_member(context, row.member_index, row.size)?;
            }
        }
    }
}

async fn read_checkpoint_rows(
    context: &RunContext,
    checkpoint: &LoadedCheckpoint,
    consume_row: impl FnMut(ManifestRow<'_>) -> Result<()> + Send,
) -> Result<usize> {
    match checkpoint.read_rows(consume_row).await {
        // A journal segment is also missing if another run has finished and deleted it.
        Err(error) if error.kind() == ErrorKind::Corrupt && checkpoint.has_changed().await? => {
            Err(context.interrupt.mark_state_outdated())
        }
        result => result,
    }
}

async fn read_manifest_rows(
    context: &RunContext,
    manifest: &Manifest,
    consume_row: impl FnMut(ManifestRow<'_>) -> Result<()> + Send,
) -> Result<()> {
    manifest.read_rows(consume_row).await.map_err(|error: Error| match error.kind() {
        ErrorKind::Precondition | ErrorKind::NotFound => context.interrupt.mark_state_outdated(),
        _ => error,
    })
}

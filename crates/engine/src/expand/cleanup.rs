//! Ends a run that did not succeed: pauses it at a checkpoint, or cleans up after its failure.
//!
//! An error here becomes a warning, so that it never hides the error that ended the run.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::Result;
use s3unpack_store::{ObjectRef, Upload};

use super::prior_state::PriorState;
use super::row_import::continue_checkpoint;
use crate::delete::{is_rollback_candidate, roll_back_outputs};
use crate::memory::MIN_PART_SIZE;
use crate::plan::{RollbackPolicy, plan_checkpoint_discard};
use crate::run::{
    CheckpointCloseAction, MAX_CONCURRENT_REQUESTS, OutputRange, RunContext, add_unlisted_outputs, resolve_rows,
};
use crate::state::{LoadedCheckpoint, ManifestRow};

/// Selects the outputs that the checkpoint must continue to list, so that a later version can report or prune them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RowRetention {
    /// No rows are retained, because the source was deleted, or its single output is its completion record.
    Nothing,
    AllOutputs,
    /// All rows are retained except those at these log positions, which an existing manifest also lists.
    AllExcept(Range<usize>),
}

impl RowRetention {
    fn retains_position(&self, position: usize) -> bool {
        match self {
            Self::Nothing => false,
            Self::AllOutputs => true,
            Self::AllExcept(positions) => !positions.contains(&position),
        }
    }
}

pub(super) async fn pause_run(context: &RunContext) {
    if !context.checkpointer.has_requested_lease() {
        return;
    }
    // Only uploads that no run can continue are aborted, so this is safe even if the lease has been lost.
    let mut uploads = context.uploads.list_open_uploads();
    uploads.retain(|upload| !context.log.is_upload_resumable(upload));
    let (result, _) = tokio::join!(
        context.checkpointer.close_checkpoint(CheckpointCloseAction::Paused),
        abort_uploads(context, uploads)
    );
    context.warn_on_error(result, "save the checkpoint");
}

/// Aborts the uploads, applies `rollback`, and keeps the checkpoint only if a later run needs it.
/// `single_output_key` is the key that the source would have as a single stream.
pub(super) async fn clean_up_run(
    context: &RunContext,
    rollback: RollbackPolicy,
    retention: RowRetention,
    single_output_key: Option<&str>,
) {
    let result = clean_up_uploads_and_outputs(context, rollback, retention, single_output_key).await;
    let keeps_checkpoint = result.as_ref().map_or(true, |has_retained_rows| *has_retained_rows);
    context.warn_on_error(result.map(drop), "clean up");
    if context.interrupt.is_state_outdated() || context.job.is_dry_run() {
        return;
    }
    let result = match keeps_checkpoint {
        true => context.checkpointer.close_checkpoint(CheckpointCloseAction::Failed).await,
        false => context.checkpointer.delete_checkpoint().await,
    };
    context.warn_on_error(result, "close the checkpoint");
}

/// Aborts the uploads and applies `rollback`. Returns whether any output remains that `retention` selects.
async fn clean_up_uploads_and_outputs(
    context: &RunContext,
    rollback: RollbackPolicy,
    retention: RowRetention,
    single_output_key: Option<&str>,
) -> Result<bool> {
    let checkpointer = &context.checkpointer;
    let upload_result = close_uploads(context, single_output_key).await;
    let record = checkpointer.get_cleanup_record();
    let mut search_result = Ok(());
    if let Some(prefix) = record.output_prefix.filter(|_| record.may_have_unlisted_outputs) {
        let range = OutputRange { origin: context.identity.origin, prefix, start_time: checkpointer.start_time };
        search_result = add_unlisted_outputs(context, &range).await.map(drop);
    }
    checkpointer.update_cleanup_record(|record| record.may_have_unlisted_outputs &= search_result.is_err());

    let mut resolved_rows = resolve_rows(context).await?;
    let is_container_unverified = context.log.is_container_unverified();
    if context.log.read_rows().iter().any(|row| is_rollback_candidate(&row, rollback, is_container_unverified)) {
        roll_back_outputs(context, rollback, &mut resolved_rows).await?;
    }
    upload_result.and(search_result)?;
    // `unverified_job_ids` is kept only after an error from which a retry can recover.
    if rollback.deletes_unverified_outputs() || !rollback.deletes_rejected_outputs() {
        checkpointer.update_cleanup_record(|record| record.unverified_job_ids.clear());
    }
    let rows = context.log.read_rows();
    Ok(resolved_rows
        .iter_with_positions(&rows)
        .any(|(position, row)| row.has_object() && retention.retains_position(position)))
}

/// Aborts every upload of this run and of the runs that it continues, including those whose ID was never received.
pub(super) async fn close_uploads(context: &RunContext, single_output_key: Option<&str>) -> Result<()> {
    if !context.uploads.may_have_open_uploads() || context.job.is_dry_run() {
        return Ok(());
    }
    // Saving the checkpoint verifies that this run still holds the lease, and so owns the uploads.
    context.checkpointer.save_progress().await?;
    abort_uploads(context, context.uploads.list_open_uploads()).await?;
    if !context.uploads.may_have_unlisted_uploads.load(Relaxed) {
        return Ok(());
    }
    let mut keys = context.uploads.list_multipart_keys();
    let is_large_output = |row: &ManifestRow<'_>| row.size >= MIN_PART_SIZE && !row.key.is_empty();
    keys.extend(context.log.read_rows().iter().filter(is_large_output).map(|row| row.key.into_owned()));
    keys.extend(single_output_key.map(str::to_owned));
    let mut objects: Vec<ObjectRef> = keys.iter().map(|key| context.job.dest.join(key)).collect();
    objects.push(context.state_keys.get_manifest_ref());
    let abort_unlisted_uploads = |object: ObjectRef| async move {
        for (upload, start_time) in object.store.list_uploads(&object.key).await? {
            // An upload that started before `checkpointer.start_time` belongs to another writer.
            if start_time >= context.checkpointer.start_time {
                object.store.abort_upload(&upload).await?;
            }
        }
        Result::<()>::Ok(())
    };
    stream::iter(objects)
        .map(abort_unlisted_uploads)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS)
        .try_collect::<()>()
        .await?;
    context.uploads.may_have_unlisted_uploads.store(false, Relaxed);
    Ok(())
}

async fn abort_uploads(context: &RunContext, uploads: Vec<Upload>) -> Result<()> {
    let abort_upload = |upload: Upload| async move {
        context.job.dest.store.abort_upload(&upload).await?;
        context.log.remove_partial_upload(&upload);
        context.uploads.remove_upload(&upload);
        Ok(())
    };
    stream::iter(uploads).map(abort_upload).buffer_unordered(MAX_CONCURRENT_REQUESTS).try_collect().await
}

/// Cleans up the uploads and unverified outputs of `checkpoint`, which no run will resume. `context.identity` must be
/// the checkpoint's identity.
pub(super) async fn discard_checkpoint(
    context: &RunContext,
    prior: &PriorState,
    checkpoint: &LoadedCheckpoint,
    retention: RowRetention,
    single_output_key: Option<&str>,
) -> Result<()> {
    continue_checkpoint(context, checkpoint, |_| {}).await?;
    context
        .checkpointer
        .update_cleanup_record(|record| record.may_list_deleted_outputs = checkpoint.may_list_deleted_outputs());
    let _heartbeat = context.checkpointer.start_heartbeat();
    let rollback = plan_checkpoint_discard(&context.identity, prior.iter_record_identities());
    clean_up_run(context, rollback, retention, single_output_key).await;
    Ok(())
}

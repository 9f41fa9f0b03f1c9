//! Deletes the outputs of a failed run that were never verified.

use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::ObjectInfo;

use super::objects::{delete_objects, map_head_responses};
use crate::plan::{RollbackPolicy, may_roll_back_object};
use crate::provenance::Provenance;
use crate::run::RunContext;
use crate::state::{ManifestRow, ResolvedRows, RowResolution};

pub(crate) fn is_rollback_candidate(
    row: &ManifestRow<'_>,
    rollback: RollbackPolicy,
    is_container_unverified: bool,
) -> bool {
    let is_unverified = row.is_unverified || (is_container_unverified && row.is_present());
    (rollback.deletes_rejected_outputs() && row.is_rejected_output())
        || (rollback.deletes_unverified_outputs() && is_unverified)
}

/// Deletes the outputs that `rollback` selects, and omits their rows from `resolved_rows`. A dry run only reports the
/// deletions.
pub(crate) async fn roll_back_outputs(
    context: &RunContext,
    rollback: RollbackPolicy,
    resolved_rows: &mut ResolvedRows,
) -> Result<()> {
    let is_container_unverified = context.log.is_container_unverified();
    let job_ids = context.checkpointer.get_cleanup_record().unverified_job_ids;
    // Returns whether the object exists, and its ETag if it may be deleted.
    let classify_object = |row: &ManifestRow<'_>, object: Option<ObjectInfo>| {
        let is_member_corrupt =
            row.error().is_some_and(|error| matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::TrailingData));
        let job_ids = if rollback.is_source_corrupt() || is_member_corrupt { None } else { Some(&job_ids[..]) };
        let Some(object) = object else { return (false, None) };
        let is_deletable = Provenance::from_object(&object)
            .is_some_and(|provenance| may_roll_back_object(&provenance, &context.identity.origin, job_ids));
        (true, is_deletable.then_some(object.etag))
    };
    if !context.job.is_dry_run() {
        // A run that adopts one of these objects after the HEADs below finds this flag, and waits for the deletions.
        context.checkpointer.update_cleanup_record(|record| record.is_rolling_back = true);
        context.checkpointer.save_progress().await?;
    }
    let mut next_index = 0;
    loop {
        let is_candidate = |row: &ManifestRow<'_>| is_rollback_candidate(row, rollback, is_container_unverified);
        let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, is_candidate);
        if rows.is_empty() {
            return Ok(());
        }
        // A later run always retries failed members. For any other row, `may_list_deleted_outputs` makes that run check
        // that the object exists, even if this run is killed.
        if rows.iter().any(|(_, row)| !row.is_rejected_output()) {
            context.checkpointer.update_cleanup_record(|record| record.may_list_deleted_outputs = true);
        }
        let (existence, etags): (Vec<bool>, Vec<_>) =
            map_head_responses(&context.job.dest, &rows, &classify_object).await?.into_iter().unzip();
        if context.job.is_dry_run() {
            for ((_, row), _) in rows.iter().zip(&etags).filter(|(_, etag)| etag.is_some()) {
                context.emit_planned_deletion(&context.job.dest.join(&row.key).url());
            }
            continue;
        }
        // Saving the checkpoint also verifies that this run still holds the lease.
        context.checkpointer.save_progress().await?;
        let deletions = delete_objects(&context.job.dest, &rows, &etags).await?;
        for (((index, _), exists), is_deleted) in rows.iter().zip(existence).zip(deletions) {
            if is_deleted || !exists {
                resolved_rows.set_resolution(*index, RowResolution::Omitted);
            }
        }
    }
}

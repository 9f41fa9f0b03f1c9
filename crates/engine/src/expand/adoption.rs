//! Verifies the objects that a run has adopted from other sources.
//!
//! A run adopts an equal, unverified object of another source by rewriting it with its own provenance. The ETag does
//! not change, so a rollback that read the provenance before the rewrite still deletes the object. Such a rollback has
//! set `is_rolling_back` in its checkpoint before that read.

use s3unpack_core::Result;

use super::row_import::defer_member;
use crate::run::{ArchiveRun, fetch_etags, resolve_rows};
use crate::state::{LoadedCheckpoint, ManifestRow, StateKeys};

/// Waits for the rollbacks that could delete an adopted object, and defers each member whose adopted object is missing.
/// Returns whether it deferred a member.
pub(super) async fn defer_members_with_deleted_adoptions(run: &ArchiveRun) -> Result<bool> {
    let context = &run.context;
    let source_urls = run.take_adopted_source_urls();
    if source_urls.is_empty() {
        return Ok(false);
    }
    for source_url in source_urls {
        let checkpoint = LoadedCheckpoint::load(&StateKeys::new(&context.job.state_prefix, &source_url)).await?;
        if let Some(checkpoint) = checkpoint.filter(|checkpoint| checkpoint.content().is_rolling_back) {
            context.cancellation().run_unless_stopped(checkpoint.wait_until_released()).await??;
        }
    }
    let resolved_rows = resolve_rows(context).await?;
    let is_adopted = |row: &ManifestRow<'_>| row.is_present() && run.is_known_equal_object(&row.key, &row.etag);
    let mut has_deferred_member = false;
    let mut next_index = 0;
    loop {
        let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, is_adopted);
        if rows.is_empty() {
            return Ok(has_deferred_member);
        }
        for ((_, row), etag) in rows.iter().zip(fetch_etags(&context.cancellable_dest, &rows).await?) {
            if etag.is_none() {
                defer_member(context, row.member_index, row.size)?;
                has_deferred_member = true;
            }
        }
    }
}

//! Deletes a source for `--delete-source`, after each of its outputs has been confirmed at DEST.

use std::sync::Arc;

use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{ObjectInfo, ObjectVersion};

use super::objects::map_head_responses;
use crate::plan::{CompletedWalk, find_member_blocking_deletion, is_output_confirmed};
use crate::provenance::Provenance;
use crate::run::{ArchiveRun, JobContext};
use crate::source::SourceObject;
use crate::state::{ManifestRow, ResolvedRows};

const REPLACED_REASON: &str = "the source object was replaced after it was read";

/// Proof that every member of one source version has just been confirmed at DEST.
pub(crate) struct SourceDeletion {
    job: Arc<JobContext>,
    source: Arc<SourceObject>,
    info: ObjectInfo,
}

impl SourceDeletion {
    /// Checks every output with a HEAD. Returns `None`, after a warning with the reason, if the source must be kept.
    /// A dry run only reports the deletion.
    pub async fn confirm_outputs(
        run: &ArchiveRun,
        _: &CompletedWalk,
        resolved_rows: &ResolvedRows,
    ) -> Result<Option<Self>> {
        let context = &run.context;
        let deletion =
            Self { job: Arc::clone(&context.job), source: Arc::clone(&context.source), info: run.guard.info().clone() };
        let mut retention_reason = find_retention_reason(run, resolved_rows);
        if retention_reason.is_none() && !context.job.is_dry_run() {
            retention_reason = deletion.find_unconfirmed_output(run, resolved_rows).await?;
        }
        if let Some(reason) = retention_reason {
            deletion.warn_source_not_deleted(&reason);
            return Ok(None);
        }
        if context.job.is_dry_run() {
            context.emit_planned_deletion(&context.source.url);
            return Ok(None);
        }
        Ok(Some(deletion))
    }

    /// Deletes the source, unless it has been uploaded again since it was read.
    pub async fn delete_source(self) -> Result<()> {
        let object = &self.source.object;
        self.job.dest.store.backend().sync().await?;
        let version_id = self.job.request.version_id.clone();
        // Re-uploading identical bytes keeps the ETag, and another version may have been expanded between the two
        // uploads, so compare the modification time, version ID and revision.
        let is_same_upload = |current: &ObjectInfo| {
            current.modified == self.info.modified
                && current.version_id == self.info.version_id
                && current.revision == self.info.revision
        };
        if version_id.is_none() {
            match object.store.head(&object.key).await? {
                Some(current) if is_same_upload(&current) => {}
                Some(_) => {
                    self.warn_source_not_deleted(REPLACED_REASON);
                    return Ok(());
                }
                None => return Ok(()),
            }
        }
        match object.store.delete(&object.key, &ObjectVersion { etag: Some(self.info.etag.clone()), version_id }).await
        {
            Err(error) if error.kind() == ErrorKind::Precondition => {
                self.warn_source_not_deleted(REPLACED_REASON);
                Ok(())
            }
            result => {
                result.map(drop).map_err(|error| error.with_context("failed to delete the source after expanding it"))
            }
        }
    }

    async fn find_unconfirmed_output(&self, run: &ArchiveRun, resolved_rows: &ResolvedRows) -> Result<Option<String>> {
        let context = &run.context;
        let dest = &context.job.dest;
        let describe_problem = |row: &ManifestRow<'_>, object: Option<ObjectInfo>| match object {
            None => Some("is missing".to_owned()),
            Some(object) if self.may_be_source(&dest.join(&row.key).key, &object) => {
                Some(format!("may be the source itself: both have ETag {}", object.etag))
            }
            Some(object) if !is_output_confirmed(row, &object, &context.identity.origin) => {
                Some(if object.etag == row.etag && object.size == Some(row.size) {
                    match object.crc32.filter(|crc32| *crc32 != row.crc32) {
                        Some(crc32) => format!("has changed: expected CRC-32 {:08x}, got {crc32:08x}", row.crc32),
                        None => format!(
                            "has the expected ETag {}, but its metadata records a source other than {}",
                            row.etag, self.source.url
                        ),
                    }
                } else {
                    let size = object.size.unwrap_or(0);
                    format!(
                        "has changed: expected {} bytes with ETag {}, got {size} with {}",
                        row.size, row.etag, object.etag
                    )
                })
            }
            Some(_) => None,
        };
        let mut next_index = 0;
        loop {
            let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, |row| row.is_present());
            if rows.is_empty() {
                return Ok(None);
            }
            let problems = map_head_responses(&context.cancellable_dest, &rows, &describe_problem).await?;
            if let Some(((_, row), problem)) =
                rows.iter().zip(problems).find_map(|(row, problem)| Some((row, problem?)))
            {
                return Ok(Some(format!("output {} {problem}", dest.join(&row.key).url())));
            }
        }
    }

    /// Returns whether `object` at `dest_key` may be the source object. Two endpoints or bucket names can refer to the
    /// same bucket, and two paths to the same file.
    fn may_be_source(&self, dest_key: &str, object: &ObjectInfo) -> bool {
        let source = &self.source.object;
        let is_local = source.store.backend().capabilities().is_local;
        let is_same_s3_object = dest_key == source.key
            && object.modified == self.info.modified
            && Provenance::from_object(object).is_none();
        object.etag == self.info.etag && (is_local || is_same_s3_object)
    }

    fn warn_source_not_deleted(&self, reason: &str) {
        self.job.emit_warning(&self.source.url, &format!("the source was not deleted: {reason}"));
    }
}

/// Returns the reason to keep the source, if a member filter, a warning or a row prevents its deletion.
fn find_retention_reason(run: &ArchiveRun, resolved_rows: &ResolvedRows) -> Option<String> {
    let context = &run.context;
    if context.job.options.filters.has_member_filters() {
        return Some(format!("{} may have excluded members", context.job.options.read.format_member_filters()));
    }
    let first_warning = context.log.get_warnings().into_iter().next();
    first_warning
        .or_else(|| resolved_rows.iter(&context.log.read_rows()).find_map(|row| find_member_blocking_deletion(&row)))
}

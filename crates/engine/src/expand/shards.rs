//! Merges the reports of a zip's shards. Each shard writes its report before it reads the other shards' reports, so the
//! last shard to finish reads all of them.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{ObjectRef, ObjectVersion};

use super::row_import::{defer_members_that_fail_check, import_stale_checkpoint};
use crate::job::Shard;
use crate::plan::OutputCheck;
use crate::run::RunContext;
use crate::state::{CheckpointWriter, LoadedCheckpoint, Manifest};

const MAX_CONCURRENT_REPORTS: usize = 16;

/// The state objects that the manifest makes obsolete.
pub(super) struct ShardState {
    report_refs: Vec<ObjectRef>,
    /// The checkpoint of the unsharded run that submitted the shards. No run resumes its uploads.
    unsharded_checkpoint: Option<LoadedCheckpoint>,
}

impl ShardState {
    /// Adds the rows of the other shards to the log. Returns `None` if a shard has not finished, or if an output fails
    /// `output_check`: a report can remain after another version has overwritten its outputs.
    pub async fn merge_reports(
        context: &RunContext,
        current_shard: Shard,
        output_check: OutputCheck,
    ) -> Result<Option<Self>> {
        let get_report_ref = |shard| context.state_keys.with_shard(shard).get_report_ref();
        let shards: Vec<_> =
            (0..current_shard.count()).filter_map(|index| Shard::new(index, current_shard.count()).ok()).collect();
        let other_refs: Vec<_> =
            shards.iter().copied().filter(|shard| *shard != current_shard).map(get_report_ref).collect();
        let mut reports = stream::iter(other_refs).map(Manifest::load).buffered(MAX_CONCURRENT_REPORTS);
        while let Some(report) = reports.try_next().await? {
            let Some(report) = report.filter(|report| report.header.identity.matches(&context.identity)) else {
                return Ok(None);
            };
            for warning in &report.header.warnings {
                context.record_warning(warning);
            }
            match report.read_rows(|row| context.log.push_row(&row)).await {
                // Another shard has merged the reports and deleted them.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Precondition) => return Ok(None),
                result => result?,
            }
        }
        defer_members_that_fail_check(context, output_check).await?;
        if !context.log.read_rows().unfinished_members().is_empty() {
            return Ok(None);
        }
        let unsharded_checkpoint = LoadedCheckpoint::load(&context.state_keys)
            .await?
            .filter(|checkpoint| !checkpoint.is_leased(Duration::ZERO));
        if let Some(checkpoint) = &unsharded_checkpoint {
            import_stale_checkpoint(context, checkpoint).await?;
        }
        Ok(Some(Self { report_refs: shards.into_iter().map(get_report_ref).collect(), unsharded_checkpoint }))
    }

    /// Deletes the shard reports and `unsharded_checkpoint`, and aborts that checkpoint's uploads. Call this only after
    /// the manifest is written.
    pub async fn delete_state(self, context: &RunContext) -> Result<()> {
        if let Some(checkpoint) = &self.unsharded_checkpoint {
            for upload in &checkpoint.content().uploads {
                context.job.dest.store.abort_upload(upload).await?;
            }
            let mut writer = CheckpointWriter::new(&context.state_keys, Some(checkpoint), checkpoint.get_start_time());
            // A run that has taken the checkpoint over deletes it itself.
            let _ = writer.delete().await?;
        }
        let delete_report = |report: ObjectRef| async move {
            report.store.delete(&report.key, &ObjectVersion::default()).await.map(drop)
        };
        stream::iter(self.report_refs).map(delete_report).buffer_unordered(MAX_CONCURRENT_REPORTS).try_collect().await
    }
}

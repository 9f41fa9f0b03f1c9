//! Expands every source under a prefix, and records the finished sources if the job is stopped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{ListFrom, ObjectRef};
use serde_json::json;

use super::archive::ArchiveTask;
use crate::provenance::Fingerprint;
use crate::report::{ArchiveStatus, Report};
use crate::run::JobContext;
use crate::source::{SourceLister, SourceObject, is_candidate_path, process_sources, warn_of_empty_prefix};
use crate::state::{ListingCheckpoint, SourceOutcome, StateKeys};

/// The timeout for saving the listing checkpoint, counted from when the archives' checkpoints reach their timeout.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_millis(400);
const MAX_CONCURRENT_CLEANUPS: usize = 16;
/// The number of other runs' checkpoints at which a job stops listing them. A later job processes the remainder.
const MAX_EXAMINED_CHECKPOINTS: usize = 2000;

/// Returns this run's report, and a second report that counts the sources which earlier runs of the job finished.
pub(super) async fn expand_prefix(job: &Arc<JobContext>, prefix: &ObjectRef) -> Result<(Report, Report)> {
    let base_key =
        job.request.source_prefix.as_ref().map_or(prefix.key.as_str(), |source_prefix| source_prefix.as_str());
    let mut lister = SourceLister::new(prefix, base_key, &job.options.filters, job.cancellation());
    let mut previously_finished = Report::default();
    check_dest_empty(job).await;
    let checkpoint = match load_listing_checkpoint(job, prefix).await {
        Err(error) if error.kind() == ErrorKind::Stopped => {
            return Ok((Report { stopped: true, ..Report::default() }, previously_finished));
        }
        checkpoint => checkpoint?.map(Arc::new),
    };
    let get_entry = |source: &SourceObject| {
        Some(ListingCheckpoint::compute_entry(&source.object.key, source.listed_info.as_ref()?))
    };
    let is_selected = |source: &SourceObject| {
        if job.is_output(&source.object) || !is_in_shard(job, &source.object.key[prefix.key.len()..]) {
            return false;
        }
        match checkpoint.as_ref().and_then(|checkpoint| checkpoint.find_finished_source(get_entry(source)?)) {
            Some(SourceOutcome::Expanded) => previously_finished.archives += 1,
            Some(SourceOutcome::Skipped) => previously_finished.skipped_objects += 1,
            None => return true,
        }
        false
    };
    let expand_listed = |source: SourceObject| {
        let recorder = checkpoint.clone().zip(get_entry(&source));
        let mut task = ArchiveTask::new(job, source, None);
        async move {
            task.run_attempts().await;
            let report = task.finish_archive().await;
            match (recorder, report.status) {
                (None, _) | (_, ArchiveStatus::Failed | ArchiveStatus::Stopped) => {}
                (Some((checkpoint, entry)), ArchiveStatus::Skipped) => {
                    checkpoint.add_finished_source(entry, SourceOutcome::Skipped)
                }
                (Some((checkpoint, entry)), _) => checkpoint.add_finished_source(entry, SourceOutcome::Expanded),
            }
            report
        }
    };
    let max_connections = job.resources.budget.max_connections;
    let (report, checkpoint_keys) = tokio::join!(
        process_sources(&mut lister, &job.control, max_connections, is_selected, expand_listed),
        list_checkpointed_sources(job, prefix),
    );
    let report = report?;
    warn_of_empty_prefix(&lister, &report, &job.control);
    if let Some(checkpoint) = &checkpoint {
        close_listing_checkpoint(job, prefix, checkpoint, report.stopped).await;
    }
    if !report.stopped {
        discard_obsolete_checkpoints(job, prefix, base_key, checkpoint_keys).await;
    }
    Ok((report, previously_finished))
}

fn is_in_shard(job: &JobContext, path: &str) -> bool {
    job.request
        .shard
        .is_none_or(|shard| Fingerprint::from_text(path).0 % u64::from(shard.count()) == u64::from(shard.index()))
}

async fn check_dest_empty(job: &JobContext) {
    let page = job.dest.store.with_cancellation(job.cancellation()).list(&job.dest.key, &ListFrom::Start, 1).await;
    job.set_dest_empty(page.is_ok_and(|page| page.objects.is_empty() && page.token.is_none()));
}

async fn load_listing_checkpoint(job: &JobContext, prefix: &ObjectRef) -> Result<Option<ListingCheckpoint>> {
    if job.is_dry_run() {
        return Ok(None);
    }
    let options = &job.options;
    let write = &options.write;
    let scope_values = json!([
        [prefix.url(), job.source_qualifier, job.dest.url()],
        job.request.source_prefix.as_ref().map(|source_prefix| source_prefix.as_str()),
        job.request.shard.map(|shard| shard.to_string()),
        options.read.source_glob,
    ]);
    let option_values = json!([options.get_manifest_options(), [write.copy_plain, write.prune, write.delete_source]]);
    let mut checkpoint = ListingCheckpoint::new(
        &job.state_prefix,
        Fingerprint::from_text(&scope_values.to_string()),
        Fingerprint::from_text(&option_values.to_string()),
        job.resources.budget.total_bytes,
        job.resources.create_memory_handle(true, job.cancellation()).create_reservation(),
    );
    if job.is_state_known_empty() {
        return Ok(Some(checkpoint));
    }
    // `Trigger::Request` restores missing outputs, so it skips finished sources only if the job has a deadline, which
    // could otherwise prevent it from finishing.
    let must_check_every_source =
        job.request.trigger.restores_missing_outputs() && (job.control.deadline.is_none() || job.was_dest_empty());
    if must_check_every_source {
        job.cancellation().run_unless_stopped(checkpoint.discard_record()).await??;
    } else {
        job.cancellation().run_unless_stopped(checkpoint.load_entries()).await??;
    }
    Ok(Some(checkpoint))
}

async fn close_listing_checkpoint(
    job: &JobContext,
    prefix: &ObjectRef,
    checkpoint: &ListingCheckpoint,
    is_stopped: bool,
) {
    let close = async {
        if !is_stopped {
            return checkpoint.delete().await;
        }
        if checkpoint.save().await? {
            job.add_progress();
        }
        Ok(())
    };
    let wait_for_timeout = async {
        job.shutdown.expired.cancelled().await;
        tokio::time::sleep(LAST_SAVE_TIMEOUT).await;
    };
    tokio::select! {
        result = close => if let Err(error) = result {
            job.emit_warning(&prefix.url(), &format!("failed to update the listing checkpoint: {error}"));
        },
        () = wait_for_timeout => {}
    }
}

/// Returns the keys of the sources under `prefix` that have a checkpoint. A deleted source is absent from the source
/// listing, so only its checkpoint indicates that it needs cleanup. Listing errors are ignored, because this cleanup is
/// best-effort.
async fn list_checkpointed_sources(job: &JobContext, prefix: &ObjectRef) -> Vec<String> {
    let mut source_keys = Vec::new();
    if job.is_state_known_empty() {
        return source_keys;
    }
    let directory = StateKeys::get_directory(&job.state_prefix, &prefix.url());
    let store = directory.store.with_cancellation(job.cancellation());
    let mut list_from = ListFrom::Start;
    while source_keys.len() < MAX_EXAMINED_CHECKPOINTS
        && let Ok(page) = store.list(&directory.key, &list_from, 1000).await
    {
        let paths = page.objects.iter().filter_map(|(key, _)| StateKeys::parse_checkpoint_key(&directory, key));
        source_keys.extend(paths.filter(|path| is_in_shard(job, path)).map(|path| prefix.join(path).key));
        let Some(token) = page.token else { break };
        list_from = ListFrom::Token(token);
    }
    source_keys
}

async fn discard_obsolete_checkpoints(
    job: &Arc<JobContext>,
    prefix: &ObjectRef,
    base_key: &str,
    source_keys: Vec<String>,
) {
    let create_task = |key: String| {
        let path = key.strip_prefix(base_key).filter(|path| is_candidate_path(path, &job.options.filters))?.to_owned();
        let source = SourceObject::from_path(ObjectRef { store: prefix.store.clone(), key }, &path, None);
        Some(ArchiveTask::new(job, source, None))
    };
    let tasks: Vec<_> = source_keys.into_iter().filter_map(create_task).collect();
    stream::iter(tasks).for_each_concurrent(MAX_CONCURRENT_CLEANUPS, ArchiveTask::discard_obsolete_checkpoint).await;
}

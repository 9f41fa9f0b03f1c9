//! Opens a source, and decides whether this job expands the opened version.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use s3unpack_archive::format::{clean_path, detect_format, get_stream_name};
use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{Cancellation, ObjectInfo};

use super::retry_hints::{RetryHints, VersionTarget};
use crate::job::Trigger;
use crate::naming::{KeyNamer, MAX_KEY_LEN};
use crate::report::SkipReason;
use crate::run::{JobContext, OpenedSource, OutputProbe};
use crate::source::{FirstReadSize, SourceContent, SourceObject};
use crate::state::{StateKeys, assign_version_timestamp, fetch_newer_version_times};

/// Sends the first request for `source`. The result's `format` is `None` until [`admit_source`] detects it.
pub(super) async fn open_source(
    job: &JobContext,
    source: &SourceObject,
    hints: &RetryHints,
    cancellation: &Cancellation,
) -> Result<OpenedSource> {
    let version_id = hints.noncurrent_version_id().map(str::to_owned).or_else(|| job.request.version_id.clone());
    let reads_version_id = version_id.is_some();
    let is_detection_only = hints.shard.is_some() || matches!(hints.version_target, VersionTarget::CleanupOnly);
    let first_read_size =
        if is_detection_only { FirstReadSize::DetectionOnly } else { source.select_first_read_size() };
    let scheduler = &job.resources.read_scheduler;
    let content =
        SourceContent::open(&source.object, version_id, source.listed_size(), first_read_size, scheduler, cancellation)
            .await;
    let info = match &content {
        Ok(content) => content.info.clone(),
        // An archived source needs no restore if its manifest matches, and a HEAD identifies its version.
        Err(error) if error.kind() == ErrorKind::Archived && !reads_version_id => source
            .object
            .store
            .with_cancellation(cancellation)
            .head(&source.object.key)
            .await?
            .ok_or_else(|| error.clone())?,
        Err(error) => return Err(error.clone()),
    };
    Ok(OpenedSource {
        info,
        content: content.map(Arc::new),
        format: None,
        is_version_fixed: reads_version_id || job.is_url_source(),
    })
}

/// Sets `opened.format`. Returns a [`SkipReason`] if this job does not expand the source.
pub(super) fn admit_source(
    job: &JobContext,
    source: &SourceObject,
    hints: &RetryHints,
    opened: &mut OpenedSource,
) -> Result<Option<SkipReason>> {
    let version = job.identify_version(source, &opened.info, hints.noncurrent_version_id());
    let must_repair = hints.find_outdated_writes(&version).is_some();
    let is_replaced = match &hints.version_target {
        _ if must_repair => false,
        VersionTarget::Requested => is_event_outdated(job, &opened.info),
        VersionTarget::Noncurrent { current_layout, .. } => {
            !job.options.uses_milliseconds && *current_layout == Some(describe_layout(job, source, &opened.info))
        }
        VersionTarget::CleanupOnly => true,
    };
    // Cleanup depends on the skip reason: a run imports the earlier version's rows only if the new version is an
    // archive.
    match detect_source_format(job, source, opened) {
        Ok(None) | Err(_) if is_replaced => Ok(Some(SkipReason::Replaced)),
        result => result,
    }
}

fn detect_source_format(
    job: &JobContext,
    source: &SourceObject,
    opened: &mut OpenedSource,
) -> Result<Option<SkipReason>> {
    if opened.info.size == Some(0) && !source.is_named {
        return Ok(Some(SkipReason::Empty));
    }
    let Ok(content) = &opened.content else { return Ok(None) };
    opened.format = detect_format(&source.file_name, content.detection_bytes(), source.is_named)?;
    if opened.format.is_some()
        || job.options.write.copy_plain
        || job.router.accepts_non_archive(&source.file_name, source.is_named)
    {
        return Ok(None);
    }
    match source.is_named {
        true => Err(content.build_non_archive_error().with_hint("pass --copy-plain to copy the object unchanged")),
        false => Ok(Some(SkipReason::NotAnArchive)),
    }
}

/// Returns whether the job's event is for a version other than the one in `info`.
pub(super) fn is_event_outdated(job: &JobContext, info: &ObjectInfo) -> bool {
    let Trigger::Event { etag, version_id } = &job.request.trigger else { return false };
    // Two versions with the same ETag count as different only if the key template has a time field.
    let is_other_upload = job.options.uses_time
        && version_id.as_ref().zip(info.version_id.as_ref()).is_some_and(|(left, right)| left != right);
    is_other_upload || etag.as_ref().is_some_and(|etag| etag.trim_matches('"') != info.etag)
}

/// Returns `info.modified` in seconds since the Unix epoch. Milliseconds are dropped, because a listing reports them
/// and the `Last-Modified` header does not.
fn get_modification_second(job: &JobContext, info: &ObjectInfo) -> Option<u64> {
    // A URL source is polled, so the caller uses the job's time instead.
    let modified = info.modified.filter(|_| !job.is_url_source())?;
    Some(modified.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
}

/// Returns the time for `--key-template`, before a millisecond is assigned to it.
pub(super) fn get_unassigned_time(job: &JobContext, info: &ObjectInfo) -> SystemTime {
    get_modification_second(job, info)
        .map_or(job.request.time, |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second))
}

/// Returns the key layout of the version in `info`, without the milliseconds of `{time}`.
pub(super) fn describe_layout(job: &JobContext, source: &SourceObject, info: &ObjectInfo) -> String {
    job.create_namer(source, get_unassigned_time(job, info)).describe_layout()
}

/// Returns whether the noncurrent version in `info` has the same key layout as a newer version in the time slot record.
pub(super) async fn has_keys_of_newer_version(
    job: &JobContext,
    source: &SourceObject,
    info: &ObjectInfo,
    cancellation: &Cancellation,
) -> Result<bool> {
    let Some(second) = get_modification_second(job, info).filter(|_| !job.options.uses_milliseconds) else {
        return Ok(false);
    };
    let keys = StateKeys::new(&job.state_prefix, &source.url).with_store(|store| store.with_cancellation(cancellation));
    let layout = describe_layout(job, source, info);
    let newer_times = fetch_newer_version_times(&keys, second, &info.etag).await?;
    Ok(newer_times.into_iter().any(|time| job.create_namer(source, time).describe_layout() == layout))
}

/// Returns the namer for the version in `info`. The version's time slot is stored if the key template uses
/// milliseconds, or if the template has a time field and the bucket is versioned.
pub(super) async fn create_version_namer(
    job: &JobContext,
    source: &SourceObject,
    info: &ObjectInfo,
    cancellation: &Cancellation,
) -> Result<KeyNamer> {
    let mut time = get_unassigned_time(job, info);
    let needs_record = job.options.uses_milliseconds || (job.options.uses_time && info.version_id.is_some());
    if let Some(second) = get_modification_second(job, info).filter(|_| needs_record) {
        let keys =
            StateKeys::new(&job.state_prefix, &source.url).with_store(|store| store.with_cancellation(cancellation));
        time = Box::pin(assign_version_timestamp(&keys, second, &info.etag, job.is_dry_run())).await?;
    }
    Ok(job.create_namer(source, time))
}

/// Returns the member path and the key that the source would have as one stream, or as one uncompressed file.
pub(super) fn get_single_member(
    job: &JobContext,
    source: &SourceObject,
    namer: &KeyNamer,
    is_compressed: bool,
) -> Option<(String, String)> {
    let name = if is_compressed { get_stream_name(&source.file_name) } else { source.file_name.clone() };
    let path = clean_path(&name).ok()?;
    let key = namer.build_key(&path, true).ok()??;
    (job.dest.key.len() + key.len() <= MAX_KEY_LEN).then_some((path, key))
}

/// Sends a HEAD for `key`, unless DEST is known to have no object there.
pub(super) async fn probe_output(
    job: &JobContext,
    key: Option<String>,
    cancellation: &Cancellation,
) -> Result<Option<OutputProbe>> {
    let Some(key) = key.filter(|_| !job.is_dry_run()) else { return Ok(None) };
    let mut object = None;
    if !job.was_dest_empty() {
        object = job.dest.store.with_cancellation(cancellation).head(&job.dest.join(&key).key).await?;
    }
    Ok(Some(OutputProbe { key, object }))
}

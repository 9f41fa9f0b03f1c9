//! Starts a job, and dispatches it to one source or to a prefix.

use std::sync::Arc;
use std::time::{Duration, Instant};

use s3unpack_core::{Error, Result};
use s3unpack_store::ObjectRef;

use super::archive::ArchiveTask;
use super::prefix::expand_prefix;
use crate::config::ValidatedOptions;
use crate::error::EngineError;
use crate::job::{Control, Job};
use crate::report::{ArchiveReport, ArchiveStatus, Report, SkipReason, Totals};
use crate::resources::EngineResources;
use crate::run::{JobContext, JobLocations, get_relative_key};
use crate::shutdown::ShutdownTimer;
use crate::source::{SourceObject, add_archive_report, find_implicit_prefix, is_candidate_path, is_prefix};

/// The timeout for the notification of `NoJobProgress`. It is short because the job's deadline has already passed.
const FAILURE_NOTIFICATION_TIMEOUT: Duration = Duration::from_millis(400);

pub(crate) async fn expand_job(
    resources: &Arc<EngineResources>,
    request: &Job,
    options: &Arc<ValidatedOptions>,
    control: &Control,
) -> Result<Report> {
    let time_limit = control.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let shutdown = ShutdownTimer::new(control);
    let prepare = async {
        tokio::try_join!(
            JobLocations::open(resources, request, options),
            options.load_read_config(&resources.connector)
        )
    };
    let mut report = Report { stopped: true, ..Report::default() };
    let mut has_made_progress = false;
    if let Ok(prepared) = shutdown.cancellation.run_unless_stopped(prepare).await {
        let (locations, read_config) = prepared?;
        let job = Arc::new(JobContext::new(resources, options, read_config, request, control, shutdown, &locations)?);
        report = expand_source(&job, locations.source).await?;
        has_made_progress = job.has_made_progress();
    }
    // A job that reaches its deadline without progress would be continued forever.
    if report.stopped && !control.stop.is_cancelled() && !has_made_progress {
        report.stopped = false;
        let archive = ArchiveReport::new(request.source.to_string(), ArchiveStatus::Failed)
            .with_error(EngineError::NoJobProgress { time_limit: time_limit.unwrap_or_default() }.into());
        if let Some(listener) = &control.listener {
            let notification = listener.on_archive_finished(request, &archive);
            let _ = tokio::time::timeout(FAILURE_NOTIFICATION_TIMEOUT, notification).await;
        }
        add_archive_report(&mut report, archive, control);
    }
    Ok(report)
}

async fn expand_source(job: &Arc<JobContext>, object: ObjectRef) -> Result<Report> {
    if let Some(source_prefix) = &job.request.source_prefix {
        let prefix = ObjectRef { store: object.store.clone(), key: source_prefix.as_str().into() };
        set_sibling_prefix(job, prefix)?;
    }
    if is_prefix(&job.request.source, &object) {
        return expand_all_under(job, object).await;
    }
    let archive = match select_single_source(job, object.clone()) {
        Err(skip_report) => *skip_report,
        Ok(source) => {
            let mut task = ArchiveTask::new(job, source, job.request.shard);
            task.run_attempts().await;
            if let Some(prefix) =
                find_implicit_prefix(&job.request.source, &object, task.report(), job.cancellation()).await
            {
                return expand_all_under(job, prefix).await;
            }
            task.finish_archive().await
        }
    };
    let mut report = Report::default();
    add_archive_report(&mut report, archive, &job.control);
    // Without a source prefix, the run has already recorded this warning. A shard processes only a subset of the
    // members.
    if job.request.source_prefix.is_some() && job.request.shard.is_none() {
        warn_if_no_member_matched(job, &report);
    }
    Ok(report)
}

async fn expand_all_under(job: &Arc<JobContext>, prefix: ObjectRef) -> Result<Report> {
    if job.request.version_id.is_some() {
        return Err(Error::usage(format!("--version-id requires one object as SOURCE, got prefix {}", prefix.url())));
    }
    set_sibling_prefix(job, prefix.clone())?;
    let (mut report, previously_finished) = Box::pin(expand_prefix(job, &prefix)).await?;
    // `report.totals` excludes the archives that earlier runs finished, and their members may have matched.
    if previously_finished.archives == 0 {
        warn_if_no_member_matched(job, &report);
    }
    report.archives += previously_finished.archives;
    report.skipped_objects += previously_finished.skipped_objects;
    Ok(report)
}

/// Sets `job.sibling_prefix`. Rejects a `prefix` under DEST or `--state`, because objects there are never sources.
fn set_sibling_prefix(job: &JobContext, prefix: ObjectRef) -> Result<()> {
    if job.is_output(&prefix) {
        let (name, parent) = if get_relative_key(&job.dest, &prefix).is_some() {
            ("DEST", &job.dest)
        } else {
            ("--state", &job.state_prefix)
        };
        let message = format!(
            "source prefix {} is inside {name} {}, so outputs would be read as input",
            prefix.url(),
            parent.url()
        );
        return Err(Error::usage(message).with_hint("choose a DEST beside the source prefix, or inside it"));
    }
    job.sibling_prefix.get_or_init(|| prefix);
    Ok(())
}

/// Returns the source that SOURCE names, or the report that skips it.
fn select_single_source(job: &JobContext, object: ObjectRef) -> Result<SourceObject, Box<ArchiveReport>> {
    let Some(source_prefix) = &job.request.source_prefix else {
        return Ok(SourceObject::from_location(object, &job.request.source));
    };
    let path = source_prefix.strip_from(&object.key).unwrap_or_default().to_owned();
    let source =
        SourceObject { is_named: !job.request.trigger.is_event(), ..SourceObject::from_path(object, &path, None) };
    let skip_reason = if job.is_output(&source.object) {
        Some(SkipReason::Output)
    } else if !is_candidate_path(&path, &job.options.filters) {
        Some(SkipReason::NotSelected)
    } else {
        source.find_skip_reason()
    };
    match skip_reason {
        Some(reason) => Err(Box::new(source.create_skip_report(reason))),
        None => Ok(source),
    }
}

fn warn_if_no_member_matched(job: &JobContext, report: &Report) {
    let has_no_member = Totals { stale: 0, pruned: 0, ..report.totals } == Totals::default();
    if job.options.filters.has_member_filters() && has_no_member && report.is_success() && report.archives > 0 {
        let message = format!("no member matches {}", job.options.read.format_member_filters());
        job.emit_warning(&job.request.source.to_string(), &message);
    }
}

//! Writes JSON logs, and metrics in CloudWatch's embedded metric format, to stdout. Long names are truncated.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use s3unpack_core::{Error, truncate_text};
use s3unpack_engine::{ArchiveReport, ArchiveStatus, Control, Event, MemberReport, SkipReason};
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing::{Span, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::text::{MAX_MESSAGE_LEN, MAX_NAME_LEN, escape_json, truncate_hint};

/// The maximum number of failed members that a job logs. CloudWatch bills by volume, and one missing permission can
/// fail a million members.
const MAX_LOGGED_MEMBER_FAILURES: u64 = 100;
/// The maximum number of manifest URLs in a response, which must be below Lambda's limit of 6 MB.
const MAX_MANIFESTS: usize = 100;

pub(super) fn init_logging() {
    let level = std::env::var("AWS_LAMBDA_LOG_LEVEL").ok().and_then(|level| level.parse().ok());
    // Below WARN, libraries log events and requests, which may contain secrets.
    let filter =
        Targets::new().with_default(LevelFilter::WARN).with_target("s3unpack", level.unwrap_or(LevelFilter::INFO));
    let layer = tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false);
    tracing_subscriber::registry().with(layer.with_writer(|| JsonLogWriter)).with(filter).init();
}

/// Writes to stdout with [`escape_json`]. tracing passes each log line in one call.
struct JsonLogWriter;

impl Write for JsonLogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stdout().write_all(escape_json(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

pub(super) fn log_failure(failure: &Error) {
    let failure = truncate_hint(failure.clone());
    error!(kind = failure.kind().to_error_type(), hint = failure.hint(), "{failure}");
}

/// The counts of one job, or of all jobs of an invocation.
#[derive(Clone, Default)]
pub(super) struct Metrics {
    /// The number of archives whose members are all at DEST.
    pub archive_count: u64,
    pub skipped_object_count: u64,
    pub member_count: u64,
    pub written_bytes: u64,
    pub failure_count: u64,
    /// The URLs of the first [`MAX_MANIFESTS`] manifests.
    pub manifests: Vec<String>,
}

impl Metrics {
    pub fn merge(&mut self, other: Self) {
        self.archive_count += other.archive_count;
        self.skipped_object_count += other.skipped_object_count;
        self.member_count += other.member_count;
        self.written_bytes += other.written_bytes;
        self.failure_count += other.failure_count;
        self.add_manifests(other.manifests);
    }

    fn add_manifests(&mut self, manifests: impl IntoIterator<Item = String>) {
        self.manifests.extend(manifests.into_iter().take(MAX_MANIFESTS - self.manifests.len()));
    }

    pub fn publish(&self, function_name: &str, duration: Duration) {
        let values = [
            ("Archives", "Count", self.archive_count),
            ("SkippedObjects", "Count", self.skipped_object_count),
            ("Members", "Count", self.member_count),
            ("Bytes", "Bytes", self.written_bytes),
            ("Failures", "Count", self.failure_count),
            ("Duration", "Milliseconds", duration.as_millis() as u64),
        ];
        let definitions = values.map(|(name, unit, _)| json!({"Name": name, "Unit": unit}));
        let directive = json!({"Namespace": "s3unpack", "Dimensions": [["FunctionName"]], "Metrics": definitions});
        let mut line = json!({
            "_aws": {"Timestamp": chrono::Utc::now().timestamp_millis(), "CloudWatchMetrics": [directive]},
            "FunctionName": function_name,
        });
        for (name, _, value) in values {
            line[name] = value.into();
        }
        println!("{line}");
    }
}

/// The aggregated events of one job.
#[derive(Clone, Default)]
pub(super) struct JobSummary {
    pub metrics: Metrics,
    /// The URL of the last zip that stopped at a checkpoint. The remaining members of a zip can be sharded.
    pub stopped_zip_url: Option<String>,
    /// The reason for the last skipped object.
    pub skip_reason: Option<SkipReason>,
    failed_member_count: u64,
}

/// Logs and summarizes the events of one job.
pub(super) struct JobLogger {
    /// The invocation's span. Events arrive on threads that have not entered it.
    span: Span,
    summary: Mutex<JobSummary>,
}

impl JobLogger {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { span: Span::current(), summary: Mutex::default() })
    }

    /// Creates a control whose observer is this logger.
    pub fn create_control(self: &Arc<Self>) -> Control {
        let logger = Arc::clone(self);
        Control { observer: Some(Arc::new(move |event| logger.log_event(event))), ..Control::default() }
    }

    pub fn take_summary(&self) -> JobSummary {
        std::mem::take(&mut self.summary.lock())
    }

    fn log_event(&self, event: Event<'_>) {
        match event {
            Event::Member(member) => self.log_member(member),
            Event::Warning { source, message } => {
                let source = truncate_text(source, MAX_NAME_LEN);
                warn!(parent: &self.span, source = &*source, "{}", truncate_text(message, MAX_MESSAGE_LEN));
            }
            Event::PlannedDeletion { .. } => {}
            Event::Archive(archive) => {
                self.log_archive(archive);
                self.count_archive(archive);
            }
        }
    }

    fn log_member(&self, member: MemberReport<'_>) {
        let Some(cause) = member.error else { return };
        let mut summary = self.summary.lock();
        summary.failed_member_count += 1;
        if summary.failed_member_count <= MAX_LOGGED_MEMBER_FAILURES {
            let cause = truncate_hint(cause.clone());
            error!(
                parent: &self.span,
                source = &*truncate_text(member.source, MAX_NAME_LEN),
                member = &*truncate_text(member.member, MAX_NAME_LEN),
                hint = cause.hint(),
                "{cause}"
            );
        }
    }

    fn log_archive(&self, archive: &ArchiveReport) {
        let status = json!(archive.status);
        let skip_reason = json!(archive.skip_reason);
        info!(
            parent: &self.span,
            source = &*truncate_text(&archive.source, MAX_NAME_LEN),
            format = archive.format,
            status = status.as_str(),
            skip_reason = skip_reason.as_str(),
            written = archive.totals.written,
            unchanged = archive.totals.unchanged,
            failed = archive.totals.failed,
            stale = archive.totals.stale,
            bytes = archive.totals.bytes,
            manifest = archive.manifest,
            error = archive.error.clone().map(|error| truncate_hint(error).to_single_line()),
            "archive"
        );
    }

    fn count_archive(&self, archive: &ArchiveReport) {
        let mut summary = self.summary.lock();
        match archive.status {
            ArchiveStatus::Expanded | ArchiveStatus::Unchanged => {
                summary.metrics.archive_count += 1;
                summary.metrics.add_manifests(archive.manifest.clone());
            }
            ArchiveStatus::Skipped => {
                summary.metrics.skipped_object_count += 1;
                summary.skip_reason = archive.skip_reason;
            }
            ArchiveStatus::Stopped if archive.format.as_deref() == Some("zip") => {
                summary.stopped_zip_url = Some(archive.source.clone());
            }
            _ => {}
        }
    }
}

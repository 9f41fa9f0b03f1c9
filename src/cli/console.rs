//! Formats a job's events and its summary. Results go to stdout and diagnostics to stderr.
//!
//! Results have complete names. In diagnostics, long names are truncated. Control characters are escaped in both.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use bytesize::ByteSize;
use parking_lot::Mutex;
use s3unpack_core::{Error, Result};
use s3unpack_engine::{ArchiveReport, ArchiveStatus, Control, Event, MemberReport, Outcome, Report};
use serde::Serialize;
use serde_json::json;

use super::progress::ProgressReporter;
use super::stdio::{flush_stdout, print_diagnostic, print_json, print_result};
use crate::text::{Escaped, MAX_MESSAGE_LEN, MAX_NAME_LEN, escape_and_truncate, format_count};

/// The maximum number of stale outputs that are named on stderr. The summary counts all of them.
const MAX_STALE_NOTES: u64 = 10;
/// The maximum length of a hint. It is large because a hint can contain the `--schema` of a wide table, which the user
/// must be able to copy.
const MAX_HINT_LEN: usize = 64 << 10;
/// The maximum length of an error message after escaping. [`Error`] has already truncated the unescaped message.
const MAX_ERROR_LEN: usize = MAX_MESSAGE_LEN + 512;

/// What to print in addition to errors and warnings.
#[derive(Clone, Copy, Default)]
pub(super) struct ConsoleOptions {
    /// Print every event as a JSON line on stdout.
    pub is_json: bool,
    pub is_dry_run: bool,
    pub shows_progress: bool,
    /// Print a line for each source object, and count it in [`Console::take_totals`]. This is the worker's log.
    pub logs_archives: bool,
}

/// Prints the events of the jobs that use its `control`.
pub(super) struct Console {
    pub control: Control,
    printer: Arc<EventPrinter>,
    start_time: Instant,
    progress_reporter: Option<ProgressReporter>,
}

impl Console {
    pub fn new(options: ConsoleOptions) -> Self {
        let printer = Arc::new(EventPrinter { options, stale_count: AtomicU64::new(0), totals: Mutex::default() });
        let observer_printer = Arc::clone(&printer);
        let control = Control {
            observer: Some(Arc::new(move |event| observer_printer.print_event(event))),
            ..Control::default()
        };
        let progress_reporter = options.shows_progress.then(|| ProgressReporter::start(Arc::clone(&control.progress)));
        Self { control, printer, start_time: Instant::now(), progress_reporter }
    }

    /// Returns the counts of the source objects that have been logged.
    pub fn take_totals(&self) -> Report {
        std::mem::take(&mut self.printer.totals.lock())
    }

    /// Prints the one-line summary of a command that writes outputs.
    pub fn print_write_summary(self, report: &Report) -> Result<()> {
        let totals = report.totals;
        let action = if self.printer.options.is_dry_run { "would be written" } else { "written" };
        let mut result = format!("{} {action} ({})", format_count(totals.written, "object"), ByteSize(totals.bytes));
        if totals.unchanged > 0 {
            result += &format!(", {} unchanged", totals.unchanged);
        }
        self.print_summary(report, &result)
    }

    /// Prints the one-line summary, after all results. `member_result` describes the successful members.
    pub fn print_summary(self, report: &Report, member_result: &str) -> Result<()> {
        #[derive(Serialize)]
        #[serde(tag = "event", rename = "summary")]
        struct SummaryEvent<'a> {
            #[serde(flatten)]
            report: &'a Report,
            seconds: f64,
        }
        let options = self.printer.options;
        let seconds = self.start_time.elapsed().as_secs_f64();
        if options.is_json {
            print_json(&SummaryEvent { report, seconds });
        }
        drop(self.progress_reporter);
        flush_stdout()?;
        print_diagnostic(format_args!("{}, in {seconds:.2} s", format_summary(report, member_result, options)));
        Ok(())
    }
}

fn format_summary(report: &Report, member_result: &str, options: ConsoleOptions) -> String {
    let mut line = if report.stopped {
        format!("stopped at a checkpoint, run again to continue: {member_result}")
    } else {
        format!("{}: {member_result}", format_count(report.archives + report.failed_archives, "archive"))
    };
    let totals = report.totals;
    let would_be = if options.is_dry_run { "would be " } else { "" };
    let member_counts = [
        (totals.skipped, format!("{would_be}skipped (such as links; the manifest has the reasons)")),
        (totals.failed, "failed".into()),
        (totals.stale, format!("{would_be}kept from earlier runs (listed in the manifest; see --prune)")),
        (totals.pruned, format!("{would_be}pruned")),
    ];
    for (count, description) in member_counts.into_iter().filter(|(count, _)| *count > 0) {
        line += &format!(", {count} {description}");
    }
    if report.failed_archives > 0 {
        line += &format!("; {} failed", format_count(report.failed_archives, "archive"));
    }
    if report.skipped_objects > 0 {
        line += &format!("; {} skipped", format_count(report.skipped_objects, "object"));
    }
    line
}

/// Prints `error` and its hint on stderr. `subject` is the escaped name of the archive or member that it concerns.
pub(super) fn print_error(subject: Option<&str>, error: &Error) {
    let message = escape_and_truncate(&error.to_string(), MAX_ERROR_LEN);
    let prefix = subject.map(|subject| format!("{subject}: "));
    // A store's error already starts with the object's URL.
    let prefix = prefix.filter(|prefix| !message.starts_with(prefix)).unwrap_or_default();
    let hint = error.hint().map(|hint| format!("\nhint: {}", escape_and_truncate(hint, MAX_HINT_LEN)));
    print_diagnostic(format_args!("error: {prefix}{message}{}", hint.unwrap_or_default()));
}

/// Prints the JSON line for an error that ends the command.
pub(super) fn print_json_error(error: &Error) {
    #[derive(Serialize)]
    #[serde(tag = "event", rename = "error")]
    struct ErrorEvent<'a> {
        error: &'a Error,
    }
    print_json(&ErrorEvent { error });
}

fn format_name(name: &str) -> String {
    escape_and_truncate(name, MAX_NAME_LEN)
}

struct EventPrinter {
    options: ConsoleOptions,
    stale_count: AtomicU64,
    totals: Mutex<Report>,
}

impl EventPrinter {
    fn print_event(&self, event: Event<'_>) {
        if self.options.is_json {
            print_json(&event);
        }
        match event {
            Event::Member(member) => self.print_member(member),
            Event::PlannedDeletion { .. } if self.options.is_json => {}
            Event::PlannedDeletion { url, .. } => {
                print_result(format_args!("would delete {}", Escaped(url)));
            }
            Event::Warning { source, message } => {
                let message = escape_and_truncate(message, MAX_MESSAGE_LEN);
                print_diagnostic(format_args!("warning: {}: {message}", format_name(source)));
            }
            Event::Archive(archive) => self.print_archive(archive),
        }
    }

    fn print_member(&self, member: MemberReport<'_>) {
        match (member.error, member.outcome) {
            (Some(error), _) => {
                print_error(Some(&format!("{}: {}", format_name(member.source), format_name(member.member))), error);
            }
            (_, Outcome::Planned) if !self.options.is_json => {
                print_result(format_args!("{:>12}  {}", member.size, Escaped(member.key)));
            }
            (_, Outcome::Stale) if self.stale_count.fetch_add(1, Relaxed) < MAX_STALE_NOTES => {
                let action = if self.options.is_dry_run { "would keep" } else { "kept" };
                let source = format_name(member.source);
                print_diagnostic(format_args!(
                    "note: {source}: {action} {} from an earlier run",
                    format_name(member.key)
                ));
            }
            _ => {}
        }
    }

    fn print_archive(&self, archive: &ArchiveReport) {
        if self.options.logs_archives {
            self.totals.lock().add_archive(archive.clone());
        }
        match &archive.error {
            // The member's error has already been printed.
            Some(_) if archive.is_member_error => {}
            Some(error) => print_error(Some(&format_name(&archive.source)), error),
            None if self.options.logs_archives => {
                print_diagnostic(format_args!("{}: {}", format_name(&archive.source), format_archive_result(archive)));
            }
            None => {}
        }
    }
}

/// Formats `archive` with the JSON names of its status and skip reason, so that text and JSON logs match one search.
fn format_archive_result(archive: &ArchiveReport) -> String {
    let status = json!(archive.status);
    let status = status.as_str().unwrap_or_default();
    match (archive.status, archive.skip_reason) {
        (ArchiveStatus::Skipped, Some(reason)) => {
            format!("{status} ({}): {reason}", json!(reason).as_str().unwrap_or_default())
        }
        _ => format!("{status}, {} written ({})", archive.totals.written, ByteSize(archive.totals.bytes)),
    }
}

//! The process's stdout and stderr. Each has an [`OutputQueue`], so that a blocked reader cannot prevent a stop.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use indicatif::ProgressBar;
use s3unpack_core::{Error, Result};
use serde::Serialize;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::output_queue::{FlushOutcome, OutputQueue};
use crate::text::{MAX_MESSAGE_LEN, escape_and_truncate, to_escaped_json};

/// The progress bar, hidden until a job draws it. Every write to stderr suspends it, to prevent interleaved output.
///
/// Its methods block while the terminal is paused, so no thread of the job or the runtime may call them.
pub(super) static PROGRESS_BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);
static IS_PROGRESS_FINISHED: AtomicBool = AtomicBool::new(false);

static STDOUT: LazyLock<Arc<OutputQueue>> = LazyLock::new(|| OutputQueue::start(write_stdout_chunk));
static STDERR: LazyLock<Arc<OutputQueue>> = LazyLock::new(|| OutputQueue::start(write_stderr_chunk));

/// Writes `chunk` to stdout on the calling thread, bypassing the queue.
pub(super) fn write_stdout_chunk(chunk: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(chunk)?;
    stdout.flush()
}

fn write_stderr_chunk(chunk: &[u8]) -> io::Result<()> {
    if IS_PROGRESS_FINISHED.load(Relaxed) {
        PROGRESS_BAR.finish_and_clear();
    }
    PROGRESS_BAR.suspend(|| io::stderr().write_all(chunk))
}

/// Removes the progress bar before the next diagnostic is written.
pub(super) fn finish_progress() {
    IS_PROGRESS_FINISHED.store(true, Relaxed);
}

/// Queues `lines` for stdout. Returns false if stdout has failed or is closed.
pub(super) fn write_stdout(lines: &[u8]) -> bool {
    STDOUT.push(lines)
}

/// Queues one line for stdout. Returns false if stdout has failed or is closed.
pub(super) fn print_result(line: impl Display) -> bool {
    write_stdout(format!("{line}\n").as_bytes())
}

/// Queues `value` for stdout as a JSON line. Returns false if stdout has failed or is closed.
pub(super) fn print_json(value: &impl Serialize) -> bool {
    print_result(to_escaped_json(value))
}

/// Queues one line for stderr. A failure is ignored, because there is no other stream to report it on.
pub(super) fn print_diagnostic(line: impl Display) {
    STDERR.push(format!("{line}\n").as_bytes());
}

/// See [`OutputQueue::begin_stop`].
pub(super) fn begin_stop() {
    STDOUT.begin_stop();
    STDERR.begin_stop();
}

/// Waits until the queued results are written. A closed pipe is not an error.
pub(super) fn flush_stdout() -> Result<FlushOutcome> {
    STDOUT.flush().map_err(|error| convert_stdout_error(io::Error::new(error.kind(), error)))
}

/// Flushes stdout and stderr before the process exits. The exit status is already decided, so failures are ignored.
pub(super) fn flush_all() {
    let _ = STDOUT.flush();
    let _ = STDERR.flush();
}

/// Converts the result of a direct write to stdout. A reader that closes the pipe, as `head` does, is not an error.
pub(super) fn ignore_closed_pipe(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(convert_stdout_error(error)),
        _ => Ok(()),
    }
}

fn convert_stdout_error(error: io::Error) -> Error {
    Error::from(error).with_context("standard output")
}

/// Logs only the messages of s3unpack's crates. A library may log a request with its secrets.
pub(super) fn init_logging() {
    let layer = tracing_subscriber::fmt::layer().without_time().with_target(false).with_level(false).with_ansi(false);
    let filter = Targets::new().with_target("s3unpack", tracing::Level::INFO);
    tracing_subscriber::registry().with(layer.with_writer(|| LogWriter)).with(filter).init();
}

/// Prints each log line as a diagnostic. tracing passes a line in one call.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        print_diagnostic(escape_and_truncate(String::from_utf8_lossy(line).trim_end(), MAX_MESSAGE_LEN));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

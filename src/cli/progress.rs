//! Shows a job's progress on stderr: a bar on a terminal, and a periodic line otherwise.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressDrawTarget, ProgressStyle};
use s3unpack_engine::Progress;

use super::stdio::{self, PROGRESS_BAR};
use crate::text::format_count;

const BAR_INTERVAL: Duration = Duration::from_millis(200);
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BAR_TEMPLATE: &str = "[{wide_bar}] {bytes}/{total_bytes} read, {eta} left\n{wide_msg}";

/// Reports progress from its own thread, until it is dropped.
pub(super) struct ProgressReporter {
    /// Dropping this sender terminates the reporting thread.
    _keep_alive: Sender<()>,
}

impl ProgressReporter {
    pub fn start(progress: Arc<Progress>) -> Self {
        let start_time = Instant::now();
        let is_terminal = io::stderr().is_terminal();
        let interval = if is_terminal { BAR_INTERVAL } else { LINE_INTERVAL };
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            while receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                let counts = format_counts(&progress, start_time.elapsed());
                if is_terminal {
                    draw_bar(&progress, counts);
                } else {
                    stdio::print_diagnostic(format_args!("{:.0}%: {counts}", compute_percentage(&progress)));
                }
            }
        });
        Self { _keep_alive: sender }
    }
}

impl Drop for ProgressReporter {
    fn drop(&mut self) {
        stdio::finish_progress();
    }
}

fn compute_percentage(progress: &Progress) -> f64 {
    let total_bytes = progress.source_bytes.load(Relaxed).max(1);
    100.0 * progress.source_bytes_done.load(Relaxed).min(total_bytes) as f64 / total_bytes as f64
}

fn format_counts(progress: &Progress, elapsed: Duration) -> String {
    let members = format_count(progress.members.load(Relaxed), "member");
    let written_bytes = progress.bytes_written.load(Relaxed);
    if written_bytes == 0 {
        return members;
    }
    let bytes_per_second = (written_bytes as f64 / elapsed.as_secs_f64()) as u64;
    format!("{members}, {} written, {}/s", ByteSize(written_bytes), ByteSize(bytes_per_second))
}

fn draw_bar(progress: &Progress, message: String) {
    if PROGRESS_BAR.is_finished() {
        return;
    }
    if PROGRESS_BAR.is_hidden() {
        let style = ProgressStyle::with_template(BAR_TEMPLATE).expect("BAR_TEMPLATE is valid");
        PROGRESS_BAR.set_style(style.progress_chars("=> "));
        PROGRESS_BAR.set_draw_target(ProgressDrawTarget::stderr());
    }
    PROGRESS_BAR.set_length(progress.source_bytes.load(Relaxed));
    PROGRESS_BAR.set_position(progress.source_bytes_done.load(Relaxed));
    PROGRESS_BAR.set_message(message);
}

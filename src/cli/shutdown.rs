//! Stops a command within five seconds of SIGTERM, SIGINT or its time limit.
//!
//! The signal handlers and the timer run on a dedicated thread, because every thread of the main runtime may be blocked
//! on a full stdout or stderr. A command with no state to save does not use this module, and keeps the default
//! handlers.

use std::time::{Duration, Instant};

use s3unpack_core::{Error, ErrorKind, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::status::ExitStatus;
use super::stdio;

/// The time after a stop at which an unfinished command is cancelled, because it is blocked on a stalled service. The
/// engine needs up to 4.5 seconds to finish its requests and save a checkpoint.
const STOP_TIMEOUT: Duration = Duration::from_millis(4600);

#[derive(Clone)]
pub(super) struct Shutdown {
    /// Cancelled by the first SIGTERM or SIGINT.
    pub stop: CancellationToken,
    /// When the time limit is reached.
    pub deadline: Option<Instant>,
    /// Cancelled [`STOP_TIMEOUT`] after `stop` or `deadline`.
    expired: CancellationToken,
}

impl Shutdown {
    /// Installs the signal handlers and starts the timer for `time_limit`.
    pub fn install(time_limit: Option<Duration>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let context = runtime.enter();
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = signal(SignalKind::interrupt())?;
        drop(context);
        let shutdown = Self {
            stop: CancellationToken::new(),
            deadline: time_limit.and_then(|limit| Instant::now().checked_add(limit)),
            expired: CancellationToken::new(),
        };
        let monitor = shutdown.clone();
        std::thread::spawn(move || {
            runtime.block_on(async { tokio::join!(monitor.handle_signals(terminate, interrupt), monitor.run_timer()) })
        });
        Ok(shutdown)
    }

    /// Runs `command`, or fails with [`ErrorKind::Stopped`] if it is unfinished [`STOP_TIMEOUT`] after a stop.
    pub async fn run_until_expired<T>(&self, command: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.expired.run_until_cancelled(command).await;
        result.unwrap_or_else(|| {
            let timeout_s = STOP_TIMEOUT.as_secs_f64();
            let message = format!("the job was stopped, and a request did not finish within the {timeout_s} s timeout");
            Err(Error::new(ErrorKind::Stopped, message))
        })
    }

    /// Cancels `self.stop` on the first SIGTERM or SIGINT. A later SIGINT exits the process immediately.
    async fn handle_signals(&self, mut terminate: Signal, mut interrupt: Signal) {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        stdio::begin_stop();
        stdio::print_diagnostic("stopping");
        self.stop.cancel();
        interrupt.recv().await;
        std::process::exit(ExitStatus::Stopped as i32);
    }

    async fn run_timer(&self) {
        match self.deadline {
            Some(deadline) => drop(self.stop.run_until_cancelled(sleep_until(deadline.into())).await),
            None => self.stop.cancelled().await,
        }
        stdio::begin_stop();
        sleep(STOP_TIMEOUT).await;
        self.expired.cancel();
    }
}

//! Runs a graceful shutdown, which completes within five seconds, on a job's stop signal or deadline.

use std::time::Duration;

use s3unpack_store::Cancellation;
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::job::Control;

/// The time that requests in flight are allowed to complete, so that the checkpoint includes their results.
const GRACE_PERIOD: Duration = Duration::from_millis(2500);
/// The timeout for the final checkpoint, after `GRACE_PERIOD`. If it elapses, the previous checkpoint remains valid.
const FINAL_SAVE_TIMEOUT: Duration = Duration::from_millis(2000);

pub(crate) struct ShutdownTimer {
    pub cancellation: Cancellation,
    /// Cancelled when `FINAL_SAVE_TIMEOUT` has elapsed.
    pub expired: CancellationToken,
    _timer_task: AbortOnDropHandle<()>,
}

impl ShutdownTimer {
    pub fn new(control: &Control) -> Self {
        let cancellation = Cancellation { stop: control.stop.child_token(), abandon: CancellationToken::new() };
        let expired = CancellationToken::new();
        let timer_task = tokio::spawn(run_shutdown_steps(control.deadline, cancellation.clone(), expired.clone()));
        Self { cancellation, expired, _timer_task: AbortOnDropHandle::new(timer_task) }
    }
}

async fn run_shutdown_steps(
    deadline: Option<std::time::Instant>,
    cancellation: Cancellation,
    expired: CancellationToken,
) {
    match deadline {
        Some(deadline) => drop(cancellation.stop.run_until_cancelled(sleep_until(deadline.into())).await),
        None => cancellation.stop.cancelled().await,
    }
    cancellation.stop.cancel();
    sleep(GRACE_PERIOD).await;
    cancellation.abandon.cancel();
    sleep(FINAL_SAVE_TIMEOUT).await;
    expired.cancel();
}

/// Stops the threads of a job whose future is dropped.
impl Drop for ShutdownTimer {
    fn drop(&mut self) {
        self.cancellation.cancel_now();
    }
}

//! Bounds the wait for a service after a job's stop signal or deadline.

use std::time::Duration;

use s3unpack_engine::Control;
use tokio::time::{sleep, sleep_until};

/// Completes `grace_period` after `control.stop` is cancelled or `control.deadline` passes.
pub(crate) async fn wait_after_stop(control: &Control, grace_period: Duration) {
    match control.deadline {
        Some(deadline) => drop(control.stop.run_until_cancelled(sleep_until(deadline.into())).await),
        None => control.stop.cancelled().await,
    }
    sleep(grace_period).await;
}

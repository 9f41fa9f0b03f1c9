//! Two-stage cancellation of a job's requests.

use s3unpack_core::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

/// Cancels a job's requests in two stages, so that in-flight requests can have a grace period.
#[derive(Clone, Default)]
pub struct Cancellation {
    /// Once cancelled, no new request starts.
    pub stop: CancellationToken,
    /// Once cancelled, the requests in flight are dropped.
    pub abandon: CancellationToken,
}

impl Cancellation {
    /// Creates the error that a cancelled operation returns.
    pub fn build_stopped_error() -> Error {
        Error::new(ErrorKind::Stopped, "the job was stopped")
    }

    /// Creates a cancellation that is also triggered when `self` is. Triggering the child does not affect its parent.
    pub fn create_child(&self) -> Self {
        Self { stop: self.stop.child_token(), abandon: self.abandon.child_token() }
    }

    /// Cancels both `stop` and `abandon`.
    pub fn cancel_now(&self) {
        self.stop.cancel();
        self.abandon.cancel();
    }

    /// Returns [`ErrorKind::Stopped`] if `stop` is cancelled.
    pub fn check(&self) -> Result<()> {
        if self.stop.is_cancelled() { Err(Self::build_stopped_error()) } else { Ok(()) }
    }

    /// Awaits `future`, or returns [`ErrorKind::Stopped`] if `stop` is cancelled first.
    pub async fn run_unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        self.stop.run_until_cancelled(future).await.ok_or_else(Self::build_stopped_error)
    }
}

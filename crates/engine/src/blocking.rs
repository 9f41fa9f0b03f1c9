//! Runs CPU-bound and blocking work outside the async worker threads.

use s3unpack_archive::pool::catch_panic;
use s3unpack_core::{Error, ErrorKind, Result};
use tokio::task::JoinError;

/// Runs `work` on a blocking thread. A panic becomes an [`ErrorKind::Internal`].
pub(crate) async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(|| catch_panic(work)).await.map_err(convert_join_error)?
}

/// Converts a task's panic to `Internal`, and its cancellation, which only a runtime shutdown causes, to `Stopped`.
pub(crate) fn convert_join_error(error: JoinError) -> Error {
    match error.is_panic() {
        true => Error::new(ErrorKind::Internal, format!("internal error: {error}")),
        false => Error::new(ErrorKind::Stopped, error),
    }
}

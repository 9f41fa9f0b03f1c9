//! Allows any task of a run to interrupt the run, and records the reason.
//!
//! The other tasks and threads then fail with `Stopped`, which carries no information. The run's owner gets the reason
//! from [`RunInterrupt::classify_outcome`].

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::Cancellation;

use crate::plan::RunOutcome;

pub(crate) struct RunInterrupt {
    pub cancellation: Cancellation,
    first_error: OnceLock<Error>,
    is_state_outdated: AtomicBool,
}

impl RunInterrupt {
    /// `cancellation` must not be shared with another run.
    pub fn new(cancellation: Cancellation) -> Self {
        Self { cancellation, first_error: OnceLock::new(), is_state_outdated: AtomicBool::new(false) }
    }

    /// Ends the run with `error`. Requests in flight may complete.
    pub fn fail_run(&self, error: Error) {
        if error.kind() != ErrorKind::Stopped {
            let _ = self.first_error.set(error);
        }
        self.cancellation.stop.cancel();
    }

    /// Cancels the run immediately, because another run has changed the source's state. Returns a `Stopped` error for
    /// the caller to propagate.
    pub fn mark_state_outdated(&self) -> Error {
        self.is_state_outdated.store(true, Relaxed);
        self.cancellation.cancel_now();
        Cancellation::build_stopped_error()
    }

    pub fn is_state_outdated(&self) -> bool {
        self.is_state_outdated.load(Relaxed)
    }

    /// Returns how the run ended, given the `result` of its main task.
    pub fn classify_outcome(&self, result: Result<()>) -> RunOutcome {
        match (result, self.first_error.get()) {
            _ if self.is_state_outdated() => RunOutcome::StateOutdated,
            (Err(error), _) if error.kind() != ErrorKind::Stopped => RunOutcome::Failed(error),
            (_, Some(error)) => RunOutcome::Failed(error.clone()),
            (Err(_), None) => RunOutcome::Stopped,
            (Ok(()), None) => RunOutcome::Completed,
        }
    }
}

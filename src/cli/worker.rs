//! `s3unpack worker`.

use clap::Args;
use s3unpack_core::{ErrorKind, Result};

use super::console::{Console, ConsoleOptions};
use super::shutdown::Shutdown;
use super::status::ExitStatus;
use crate::engine::Engine;
use crate::options::Options;
use crate::worker::{WorkerOptions, run_worker};

const AFTER_HELP: &str = "\
Example:
  s3unpack worker --queue https://sqs.us-east-1.amazonaws.com/123456789012/drops --source-prefix in/ s3://lake/raw/

SIGTERM saves checkpoints and releases the messages in progress. The exit status is then 75, or 0 if there were none.";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub(super) struct WorkerArgs {
    #[command(flatten)]
    worker: WorkerOptions,
    /// Print each member, each archive and the final summary as JSON Lines
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    options: Options,
}

impl WorkerArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let engine = Engine::new(self.options)?;
        let shutdown = Shutdown::install(None)?;
        let mut console =
            Console::new(ConsoleOptions { is_json: self.json, logs_archives: true, ..Default::default() });
        console.control.stop = shutdown.stop.clone();
        let result = shutdown.run_until_expired(run_worker(engine, self.worker, &console.control)).await;
        let mut totals = console.take_totals();
        totals.stopped = match result {
            Err(error) if error.kind() == ErrorKind::Stopped => true,
            has_unfinished_message => has_unfinished_message?,
        };
        console.print_write_summary(&totals)?;
        // A failed archive is not a failure of the worker: its message is still in the queue.
        Ok(if totals.stopped { ExitStatus::Stopped } else { ExitStatus::Success })
    }
}

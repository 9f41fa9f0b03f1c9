//! The `expand` job. Each source is processed in these steps:
//!
//! 1. `attempt` opens the source and its `prior_state`, and follows `plan_archive`.
//! 2. `row_import` loads the rows of earlier runs, so resuming, repairing and replacing all use the same walk, which
//!    skips finished members.
//! 3. `run` walks the archive and writes its members.
//! 4. Following `plan_commit`, `commit` publishes the result, or `cleanup` pauses or rolls back.
//! 5. `archive` repeats the attempt after a concurrent state change, sends the notification, and deletes the
//!    source.

mod admission;
mod adoption;
mod archive;
mod attempt;
mod cleanup;
mod commit;
mod execution;
mod job;
mod manifest_writer;
mod prefix;
mod prior_state;
mod retry_hints;
mod row_import;
mod shards;

pub(crate) use job::expand_job;

//! One run: one attempt to expand one version of one source.
//!
//! [`JobContext`], [`RunContext`] and [`ArchiveRun`] are immutable. Each piece of mutable state has one owner with a
//! private lock: the member log, the upload registry, the checkpointer, the source guard and the key queue.

mod archive_run;
mod checkpointer;
mod context;
mod conversion;
mod hard_links;
mod interrupt;
mod job_context;
mod key_queue;
mod member_results;
mod member_task;
mod output_check;
mod passes;
mod routing;
mod source_guard;
mod uploads;
mod visitor;
mod write_policy;

pub(crate) use archive_run::{ArchiveRun, OpenedSource, OutputProbe};
pub(crate) use checkpointer::{CheckpointCloseAction, CleanupRecord};
pub(crate) use context::{RunContext, RunSetup};
pub(crate) use job_context::{JobContext, JobLocations, get_relative_key};
pub(crate) use output_check::{MAX_CONCURRENT_REQUESTS, OutputRange, add_unlisted_outputs, fetch_etags, resolve_rows};
pub(crate) use passes::run_passes;
pub(crate) use source_guard::SourceStatus;

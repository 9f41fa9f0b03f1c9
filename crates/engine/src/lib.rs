//! The engine of s3unpack: plans, reads, writes and commits the expansion of archives.
//!
//! An [`Engine`] owns the memory budget and the stores. Each [`Job`] runs with its own [`JobConfig`], whose
//! [`Sink`](sink::Sink) decides which objects a member becomes.
//!
//! Decisions are pure functions in `plan` and `ownership`. Only `delete` deletes an output or a source, and it
//! requires a value that only `plan` can construct.

#![warn(missing_docs)]

mod blocking;
mod config;
mod delete;
pub mod descriptors;
mod engine;
mod error;
mod expand;
mod filter;
mod inspect;
mod job;
mod memory;
mod naming;
mod options;
mod output;
mod ownership;
mod plan;
mod provenance;
mod report;
mod resources;
mod run;
mod shutdown;
pub mod sink;
mod source;
mod state;

pub use config::JobConfig;
pub use engine::Engine;
pub use error::EngineError;
pub use inspect::Inspector;
pub use job::{ArchiveListener, Control, Job, Progress, Shard, SourcePrefix, Trigger};
pub use naming::MAX_KEY_LEN;
pub use options::{ReadOptions, WriteOptions, omit_default_options};
pub use report::{ArchiveReport, ArchiveStatus, Event, MemberReport, Outcome, Report, SkipReason, Totals};
pub use s3unpack_archive::walker::Member;
pub use state::STATE_DIRECTORY;

//! Expands archives in S3 back into S3: streamed, with no disk, in fixed memory, at any size.
//!
//! Create one [`Engine`] from [`Options`], and run [`Job`]s on it. A [`Control`] observes and stops a job, and its
//! [`Report`] counts the outputs at DEST. A [`Location`] is an `s3://` key or prefix, a local path or, for a source, a
//! URL.
//!
//! ```
//! use s3unpack::{Control, Engine, Job, Location, Options};
//!
//! # #[tokio::main]
//! # async fn main() -> s3unpack::Result<()> {
//! # let output_directory = tempfile::tempdir()?;
//! let mut options = Options::default();
//! options.read.include = vec!["orders/*.csv".into()];
//! let engine = Engine::new(options)?;
//!
//! let job = Job::new("examples/orders.zip".parse()?, Location::Local(output_directory.path().into()));
//! let report = engine.expand(&job, &Control::default()).await?;
//! assert!(report.is_success());
//! assert_eq!(report.totals.written, 3);
//! # Ok(())
//! # }
//! ```
//!
//! - [`Engine::with_sdk_config`] uses the application's own AWS configuration.
//! - [`Engine::with_job_options`] runs jobs with other options on the same memory budget and clients.
//! - [`Engine::inspect`] passes members to an [`Inspector`] and writes nothing.

#![warn(missing_docs)]

#[doc(hidden)]
pub mod cli;
mod engine;
mod environment;
mod error;
mod events;
mod failures;
#[doc(hidden)]
pub mod lambda;
mod notification;
pub mod options;
mod queue;
mod redact;
mod stop;
mod text;
mod worker;

/// The attribute that an implementation of [`ArchiveListener`] needs.
pub use async_trait::async_trait;
pub use aws_config::SdkConfig;
pub use engine::Engine;
pub use options::Options;
pub use s3unpack_archive::codec::{Reservation, Resources};
pub use s3unpack_archive::format::{MemberKind, SpecialFileKind};
pub use s3unpack_core::{Error, ErrorKind, Result};
pub use s3unpack_engine::{
    ArchiveListener, ArchiveReport, ArchiveStatus, Control, Event, Inspector, Job, Member, MemberReport, Outcome,
    Progress, Report, Shard, SkipReason, SourcePrefix, Totals, Trigger,
};
pub use s3unpack_store::Location;
pub use tokio_util::sync::CancellationToken;

//! The options of an [`Engine`](crate::Engine). Each field is also an option of the CLI, the worker and the Lambda.

use clap::Args;
pub use encoding_rs::Encoding;
pub use s3unpack_core::Secret;
pub use s3unpack_engine::{ReadOptions, WriteOptions};
pub use s3unpack_store::{ChecksumAlgorithm, StoreOptions};
pub use s3unpack_tables::{ConvertOptions, DecimalMark, FirstRow, InputFormat, OutputFormat, TableOptions};

/// The configuration of an engine. The default equals that of the CLI with no options.
#[derive(Args, Clone, Debug, Default)]
pub struct Options {
    /// How sources are selected and decoded.
    #[command(flatten)]
    pub read: ReadOptions,
    /// The memory budget.
    #[command(flatten)]
    pub resources: ResourceOptions,
    /// How outputs are named and written.
    #[command(flatten)]
    pub write: WriteOptions,
    /// The format that members are converted to.
    #[command(flatten)]
    pub convert: ConvertOptions,
    /// The credentials, endpoints and object attributes for S3, and the headers for URL sources.
    #[command(flatten)]
    pub store: StoreOptions,
}

/// The resources that all jobs of an engine share.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Reading")]
pub struct ResourceOptions {
    /// The memory budget [default: 192MiB per core, within the container's limit]
    #[arg(long, value_name = "SIZE", value_parser = s3unpack_core::parse_size)]
    pub memory: Option<u64>,
}

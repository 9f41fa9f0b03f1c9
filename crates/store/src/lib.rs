//! Object stores: S3 and compatible services, local directories and HTTP servers.
//!
//! A [`Connector`] creates the [`Backend`] for a [`Location`]. A backend makes one attempt at one request, and a
//! [`Store`] adds the retries, timeouts and concurrency limits that all backends share.

#![warn(missing_docs)]

pub mod aws;
mod backend;
mod cancellation;
mod connector;
mod error;
mod error_chain;
mod http;
mod local;
mod location;
mod object;
mod options;
mod range;
mod retry;
mod s3;
mod store;
mod throttle;
mod upload_limiter;

pub use aws_config::SdkConfig;
pub use backend::*;
pub use cancellation::Cancellation;
pub use connector::Connector;
pub use error::StoreError;
pub use error_chain::format_error_chain;
pub use location::Location;
pub use object::{ObjectReader, ObjectRef};
pub use options::{ChecksumAlgorithm, LocationRole, StoreOptions};
pub use store::{ReadResponse, Store};
pub use upload_limiter::{UploadLimiter, UploadPermit};

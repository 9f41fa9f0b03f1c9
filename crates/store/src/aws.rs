//! The components that all AWS clients share: configuration, timeouts, connections and error classification.
//!
//! Create every client from [`Connector::build_service_config`](crate::Connector::build_service_config), because the
//! SDK's default configuration waits for a response indefinitely.

mod config;
mod dns;
mod errors;
mod secrets;
mod timeouts;
mod transport;

pub(crate) use config::{ConfigFactory, IdentityOptions, get_s3_endpoint};
pub use errors::{ServiceError, classify_sdk_error, get_error_code};
pub(crate) use errors::{classify_connection_error, classify_dispatch_error};
pub(crate) use secrets::read_secret;
pub(crate) use timeouts::apply_catalog_retry_policy;
pub use timeouts::{build_timeout_config, build_unlimited_retry_partition};

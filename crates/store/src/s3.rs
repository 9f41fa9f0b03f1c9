//! A bucket in Amazon S3 or in an S3-compatible store.

mod backend;
mod cached_signer;
mod capabilities;
mod client;
mod dispatch;
mod encoding;
mod errors;
mod path_locks;
mod precheck;
mod reads;
mod request;
mod settings;
mod writes;

pub(crate) use backend::S3Backend;
pub(crate) use capabilities::EndpointCapabilities;
pub(crate) use client::ConnectionConfig;
pub(crate) use settings::RequestSettings;

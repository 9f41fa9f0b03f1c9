//! An in-memory S3 that enforces part sizes, key and metadata limits, CRC-32 checksums and conditional writes.
//!
//! [`MockServer`] serves a [`SimulatedS3`] on 127.0.0.1, with injected faults and a modelled network.
//! [`SimulatedS3::execute_request`] serves a client in the same process.
//!
//! Every bucket exists. There is no TLS, versioning or signature verification, and an ETag is not an MD5 digest.

mod api;
mod blob;
mod connection;
mod control;
mod faults;
mod listing;
mod matcher;
mod message;
mod network;
mod operation;
mod server;
mod simulator;
mod store;
mod xml;

pub use faults::FaultHandle;
pub use matcher::RequestMatcher;
pub use message::{FieldMap, Request, Response};
pub use network::NetworkConfig;
pub use operation::Operation;
pub use server::MockServer;
pub use simulator::{Fault, LoggedRequest, SimulatedS3};
pub use store::{OpenUpload, StoredObject};

//! Runs a SQL script on Amazon Athena or on the embedded engine, and returns its result as one CSV file.
//!
//! No part of a result is visible, at its output location or to the caller, until the result is complete.

pub mod athena;
mod csv;
#[cfg(feature = "query")]
pub mod embedded;
mod output;
mod script;

pub use output::{QueryResult, QuerySummary};
pub use script::Script;

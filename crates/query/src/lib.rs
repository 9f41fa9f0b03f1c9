//! The SQL features of s3unpack.
//!
//! | Module | Feature | Responsibility |
//! |-|-|-|
//! | `dataset` | `tables` | Finds and reads the files of one table, including members of archives |
//! | `ddl` | `tables` | Generates Athena and Snowflake DDL for the files under a prefix |
//! | `query` | `athena` | Runs SQL on Athena or, with the `query` feature, on DataFusion |

#![warn(missing_docs)]

#[cfg(feature = "tables")]
pub mod dataset;
#[cfg(feature = "tables")]
pub mod ddl;
mod error;
#[cfg(feature = "athena")]
pub mod query;

pub use error::QueryError;

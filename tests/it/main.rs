//! Integration tests, with one module per topic. Most run the real binary against an S3 simulator on 127.0.0.1.

mod cli;
mod expand;
mod guarantees;
mod inspect;
mod keys;
mod model;
mod sequences;
mod stores;
pub mod support;

#[cfg(feature = "athena")]
mod athena;
mod convert;
#[cfg(feature = "tables")]
mod ddl;
mod deploy;
mod lambda;
mod library;
#[cfg(feature = "query")]
mod query;
#[cfg(feature = "tables")]
mod tables;
#[cfg(feature = "query")]
mod walkthroughs;
mod worker;

//! The files of one table: the objects at a location, and the members of the archives among them.
//!
//! `ddl` and `query` both find and read files through this module, so both select the same files for a table.

mod discovery;
mod file;
pub(crate) mod parquet;
mod selection;
mod union;
mod visitor;

pub(crate) use discovery::Dataset;
#[cfg(feature = "query")]
pub(crate) use discovery::MAX_CONCURRENT_READS;
pub(crate) use file::{DataFile, FileFormat};
pub(crate) use selection::DatasetObject;
pub use selection::FileSelection;
pub(crate) use union::UnionSchema;

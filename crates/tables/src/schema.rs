//! Infers the names and types of columns.
//!
//! A column's type is the narrowest one that represents all of its values exactly. `--schema` and the columns of an
//! existing Glue table override it.

pub(crate) mod column;
pub(crate) mod datetime;
pub mod hive;
pub(crate) mod inferred;
mod merge;
pub(crate) mod names;
pub(crate) mod number;
pub(crate) mod planner;
pub(crate) mod stats;

pub use inferred::InferredSchema;
pub use merge::{MergePolicy, merge_fields, merge_types};
pub use names::UniqueNames;
pub use planner::validate_schema_options;

//! Parses CSV and JSON into typed Arrow arrays.
//!
//! A column's type depends on all of its values, and no value is changed to match that type. Reading starts with the
//! types inferred from a sample. If a later value does not match its type, the remaining input is used only for schema
//! inference, and the caller reads the stream again with the widened schema.

mod csv;
mod csv_hints;
mod json;
pub(crate) mod parsed;
mod parser;
mod scalar;
mod table;
pub(crate) mod tracker;

pub use csv::CsvLayout;
pub use table::{ReadOutcome, TableReader};

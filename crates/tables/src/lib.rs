//! The engine sink that converts members: compression, split files, JSON Lines, Parquet and Glue tables.
//!
//! | Module | Responsibility |
//! |-|-|
//! | `record` | Detects a text file's dialect and splits it into blocks of complete records |
//! | `convert` | Selects a member's conversion, and implements every conversion except Parquet |
//! | `schema` | Infers column types and names |
//! | `reader` | Parses blocks of CSV and JSON into Arrow arrays |
//! | `parquet_output` | Encodes those arrays as Parquet |
//! | `glue` | Maps a member to a Glue table and registers its columns |
//!
//! The last four require the `tables` feature. No conversion changes a value or the number of rows: input that cannot
//! be converted exactly is a [`TableError`].

#![warn(missing_docs)]

mod convert;
mod error;
#[cfg(feature = "tables")]
mod glue;
mod memory;
mod options;
#[cfg(feature = "tables")]
mod parquet_output;
#[cfg(feature = "tables")]
pub mod reader;
mod record;
#[cfg(feature = "tables")]
pub mod schema;
mod sink;
mod workers;

pub use error::TableError;
pub use options::{ConvertOptions, DecimalMark, FirstRow, InputFormat, OutputFormat, TableOptions};
pub use record::csv::CsvDialect;
pub use sink::ConversionSink;

//! Converts CSV and JSON members to Parquet files, and adds them to Glue tables.

pub(crate) mod conversion;
mod file;
mod row_group;
mod writer;

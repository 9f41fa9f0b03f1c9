//! Tests of the `tables` feature: type inference, `--to parquet` and `--table`.

mod glue;
mod glue_errors;
mod glue_proxy;
mod helpers;
mod parquet_output;
mod reader;

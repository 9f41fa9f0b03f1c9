//! Splits CSV, JSON and line-oriented text into blocks of complete records, which can be processed in parallel.

pub(crate) mod block;
pub(crate) mod csv;
mod detect;
mod encoding;
pub(crate) mod framing;
pub(crate) mod json;
mod scanner;
pub(crate) mod splitter;

//! Conversions that do not need column types: compression, split files and JSON Lines.

mod compress;
pub(crate) mod plan;
pub(crate) mod text;

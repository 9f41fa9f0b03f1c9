//! Tests of the `athena` feature.

mod cli;
mod lambda;
mod mock;

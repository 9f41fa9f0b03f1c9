//! Archive builders, and a harness that runs the real walker in memory.

// Each test binary uses only some of these items.
#![allow(dead_code)]

pub mod assertions;
pub mod data;
pub mod harness;
pub mod sevenz_builder;
pub mod tar_builder;
pub mod zip_builder;

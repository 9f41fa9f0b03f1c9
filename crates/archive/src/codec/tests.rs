//! Tests of the decoders through their public interface. Independent libraries encode the inputs.

mod bzip2_streams;
mod encoders;
mod errors;
mod limits;
mod parallel;
mod resume;
mod streams;
mod support;

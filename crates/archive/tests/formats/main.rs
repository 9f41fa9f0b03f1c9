//! Tests each row of `docs/formats.md` through the walker, on archives that the tests or real archivers write.

#[path = "../support/mod.rs"]
mod support;

mod archivers;
mod corruption;
mod errors;
mod sevenz;
mod streams;
mod tars;
mod walker;
mod zips;

//! Tests of the guarantees in `docs/guarantees.md`, with a module for each, and of recovery from S3's failure modes.

mod atomicity;
mod combinations;
mod common;
mod conflicts;
mod faults;
mod interruptions;
mod limits;
mod manifests;
mod recordings;
mod released_checkpoints;
mod released_outputs;
mod reruns;
mod resume;
mod stored_formats;
mod versions;

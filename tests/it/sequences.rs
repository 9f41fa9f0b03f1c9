//! Deterministic sequences of runs and events that could lose, duplicate or delete data. `model` tests random ones.

mod continuations;
mod deletions;
mod events;
mod failures;
mod harness;
mod identities;
mod ordering;

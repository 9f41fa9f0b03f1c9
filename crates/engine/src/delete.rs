//! The only module that deletes an output or a source.
//!
//! Every function requires a [`CompletedWalk`](crate::plan::CompletedWalk) or a
//! [`RollbackPolicy`](crate::plan::RollbackPolicy), which only `plan` can construct. Each deletion is conditional on
//! the ETag of an object whose provenance was read immediately before.

mod objects;
mod rollback;
mod source;
mod stale;

pub(crate) use rollback::{is_rollback_candidate, roll_back_outputs};
pub(crate) use source::SourceDeletion;
pub(crate) use stale::{delete_superseded_members, resolve_stale_outputs};

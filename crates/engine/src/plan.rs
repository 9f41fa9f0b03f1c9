//! The engine's decisions, as pure functions of planning inputs that the caller has already fetched.
//!
//! [`plan_archive`] selects a run's action before any member is read, and [`plan_commit`] selects its final action. The
//! values that authorize a deletion, [`CompletedWalk`] and [`RollbackPolicy`], can be constructed only in this module.

mod archive;
mod commit;
mod deletion;

pub(crate) use archive::{
    ArchivePlan, ArchivePlanInput, CheckpointSummary, CompletionRecord, OutputCheck, RowSource, plan_archive,
};
pub(crate) use commit::{
    CommitPlan, CommitPlanInput, CompletedWalk, RollbackPolicy, RunOutcome, plan_checkpoint_discard, plan_commit,
};
pub(crate) use deletion::{
    StaleOutputStatus, find_member_blocking_deletion, is_output_confirmed, may_roll_back_object,
    should_delete_stale_output,
};

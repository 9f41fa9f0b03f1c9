//! Selects the final action of a run, and constructs the values that authorize deletions.

use s3unpack_core::{Error, ErrorKind};

use crate::provenance::RunIdentity;

/// The outcome of a run's read and write phase.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RunOutcome {
    /// Every member has a final result, from a walk or from a manifest of this version. Some may have failed.
    Completed,
    /// The job was stopped.
    Stopped,
    /// Another run has acquired the lease or changed the source's state, or this run needs state that it has not
    /// loaded.
    StateOutdated,
    /// An error ended the run.
    Failed(Error),
}

/// The inputs of [`plan_commit`].
#[derive(Clone, Debug)]
pub(crate) struct CommitPlanInput {
    pub outcome: RunOutcome,
    pub first_member_error: Option<Error>,
    /// The container's only checksum is at its end, and has not been verified.
    pub is_container_unverified: bool,
    /// `--keep-partial` is set.
    pub keeps_partial: bool,
}

/// Proof that every selected member of the current version has been stored without an error.
#[derive(Debug, PartialEq)]
pub(crate) struct CompletedWalk(());

/// Authorizes the deletion of one version's unverified outputs. The default value deletes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RollbackPolicy {
    deletes_rejected_outputs: bool,
    deletes_unverified_outputs: bool,
    is_source_corrupt: bool,
}

impl RollbackPolicy {
    /// Returns whether the outputs of members that failed are deleted.
    pub fn deletes_rejected_outputs(self) -> bool {
        self.deletes_rejected_outputs
    }

    /// Returns whether outputs are deleted whose covering checksum has not been verified.
    pub fn deletes_unverified_outputs(self) -> bool {
        self.deletes_unverified_outputs
    }

    /// Returns whether the container's own checksum failed, so that no earlier run can have verified its members.
    pub fn is_source_corrupt(self) -> bool {
        self.is_source_corrupt
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum CommitPlan {
    /// Resolve stale outputs, write the manifest and delete the checkpoint.
    Publish(CompletedWalk),
    /// Save a checkpoint from which the next run continues.
    Pause,
    /// Pause, then retry with exclusive use of the memory budget. The error is reported if the run was already
    /// exclusive.
    RetryExclusively(Error),
    /// Stop writing, reload the state and plan again.
    Restart,
    /// Abort the uploads, delete the outputs that the [`RollbackPolicy`] selects, and report the error.
    RollBack(RollbackPolicy, Error),
}

pub(crate) fn plan_commit(input: CommitPlanInput) -> CommitPlan {
    let error = match (input.outcome, input.first_member_error) {
        (RunOutcome::Completed, None) => return CommitPlan::Publish(CompletedWalk(())),
        (RunOutcome::Stopped, _) => return CommitPlan::Pause,
        (RunOutcome::StateOutdated, _) => return CommitPlan::Restart,
        (RunOutcome::Failed(error), _) if error.kind() == ErrorKind::MemoryContention => {
            return CommitPlan::RetryExclusively(error);
        }
        (RunOutcome::Completed, Some(error)) | (RunOutcome::Failed(error), _) => error,
    };
    if input.keeps_partial {
        return CommitPlan::RollBack(RollbackPolicy::default(), error);
    }
    let is_corrupt = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::TrailingData);
    // After any other error, a retry can still verify the outputs that exist.
    let is_unverifiable =
        is_corrupt || matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Limit | ErrorKind::SourceChanged);
    let rollback = RollbackPolicy {
        deletes_rejected_outputs: true,
        deletes_unverified_outputs: is_unverifiable,
        is_source_corrupt: is_corrupt && input.is_container_unverified,
    };
    CommitPlan::RollBack(rollback, error)
}

/// Plans the rollback for a `checkpoint` that no run will continue. `records` are the manifest and the shard report.
///
/// If a run is killed after writing its manifest, its checkpoint still marks the outputs as unverified, so a matching
/// record disables the rollback.
pub(crate) fn plan_checkpoint_discard(
    checkpoint: &RunIdentity,
    mut records: impl Iterator<Item = RunIdentity>,
) -> RollbackPolicy {
    if records.any(|record| record.matches(checkpoint)) {
        return RollbackPolicy::default();
    }
    RollbackPolicy { deletes_rejected_outputs: true, deletes_unverified_outputs: true, is_source_corrupt: false }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provenance::Fingerprint;

    fn build_error(kind: ErrorKind) -> Error {
        Error::new(kind, "cause")
    }

    fn build_plan_input(outcome: RunOutcome) -> CommitPlanInput {
        CommitPlanInput { outcome, first_member_error: None, is_container_unverified: true, keeps_partial: false }
    }

    #[test]
    fn only_a_completed_run_without_member_errors_publishes() {
        let conflict = build_error(ErrorKind::Conflict);
        let contention = build_error(ErrorKind::MemoryContention);
        let rejected_only = RollbackPolicy { deletes_rejected_outputs: true, ..RollbackPolicy::default() };
        let cases = [
            (RunOutcome::Completed, None, CommitPlan::Publish(CompletedWalk(()))),
            (RunOutcome::Completed, Some(conflict.clone()), CommitPlan::RollBack(rejected_only, conflict.clone())),
            (RunOutcome::Stopped, Some(conflict), CommitPlan::Pause),
            (RunOutcome::StateOutdated, None, CommitPlan::Restart),
            (RunOutcome::Failed(contention.clone()), None, CommitPlan::RetryExclusively(contention)),
        ];
        for (outcome, first_member_error, expected) in cases {
            assert_eq!(plan_commit(CommitPlanInput { first_member_error, ..build_plan_input(outcome) }), expected);
        }
    }

    #[test]
    fn unverified_outputs_are_deleted_only_if_no_retry_can_verify_them() {
        use ErrorKind::*;
        let cases = [
            (Corrupt, true, true),
            (TrailingData, true, true),
            (Limit, true, false),
            (Unsupported, true, false),
            (SourceChanged, true, false),
            (Transient, false, false),
            (Denied, false, false),
            (Internal, false, false),
        ];
        for (kind, deletes_unverified_outputs, is_source_corrupt) in cases {
            let expected =
                RollbackPolicy { deletes_rejected_outputs: true, deletes_unverified_outputs, is_source_corrupt };
            let plan = plan_commit(build_plan_input(RunOutcome::Failed(build_error(kind))));
            assert_eq!(plan, CommitPlan::RollBack(expected, build_error(kind)));
        }
    }

    #[test]
    fn keep_partial_deletes_nothing() {
        let error = build_error(ErrorKind::Corrupt);
        let input = CommitPlanInput { keeps_partial: true, ..build_plan_input(RunOutcome::Failed(error.clone())) };
        assert_eq!(plan_commit(input), CommitPlan::RollBack(RollbackPolicy::default(), error));
    }

    #[test]
    fn discarded_checkpoint_with_a_matching_manifest_deletes_nothing() {
        let identity = RunIdentity::default();
        let other_identity = RunIdentity { filters: Fingerprint(1), ..identity };
        assert_eq!(plan_checkpoint_discard(&identity, [identity].into_iter()), RollbackPolicy::default());
        assert!(plan_checkpoint_discard(&identity, [other_identity].into_iter()).deletes_unverified_outputs());
    }
}

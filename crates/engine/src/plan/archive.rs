//! Selects the action for one source object, given the state that earlier runs stored.
//!
//! A source counts as expanded only if it has a manifest, or an output with `is_entire_source`. No planning input is
//! derived from a file name.

use crate::provenance::{Provenance, RunIdentity};

/// The inputs of [`plan_archive`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ArchivePlanInput {
    /// The source version and options of this run.
    pub identity: RunIdentity,
    pub manifest: Option<RunIdentity>,
    /// The identity of the report of this run's shard.
    pub shard_report: Option<RunIdentity>,
    pub checkpoint: Option<CheckpointSummary>,
    /// The provenance of the object at the key that the source would have as a single stream.
    pub single_output: Option<Provenance>,
    /// The check that the job's trigger requires of recorded outputs.
    pub output_check: OutputCheck,
    /// `--prune` or `--delete-source` is set, and both need the recorded rows.
    pub has_deletion_option: bool,
    /// The job writes a manifest even for a single stream.
    pub requires_manifest: bool,
}

/// The properties of a checkpoint that [`plan_archive`] uses.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CheckpointSummary {
    pub identity: RunIdentity,
    /// A live run holds the lease.
    pub is_leased: bool,
    /// The run was paused or killed, rather than failed, so the walk can continue from its position.
    pub has_position: bool,
    /// The run may have open uploads, unverified outputs or unlisted outputs.
    pub needs_cleanup: bool,
    /// A rollback has started, so the rows may list objects that were deleted.
    pub may_list_deleted_outputs: bool,
}

/// Which recorded outputs are written again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OutputCheck {
    /// No output is checked, because a loader may have consumed the missing outputs.
    #[default]
    Skip,
    /// Outputs whose ETag differs from the recorded ETag, as after a write by an outdated run.
    Overwritten,
    /// Outputs that are missing, or whose ETag differs from the recorded ETag.
    MissingOrOverwritten,
}

/// The object that records that a source is already expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompletionRecord {
    Manifest,
    SingleOutput,
}

/// The state object that lists the finished members of this version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowSource {
    Manifest,
    ShardReport,
    /// The checkpoint of a failed run. Unlike a manifest or a shard report, it does not list every member.
    FailedCheckpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArchivePlan {
    /// Nothing remains to be read, written or deleted.
    Done(CompletionRecord),
    /// Wait until another run releases the lease, then plan again.
    Wait,
    /// Clean up the checkpoint of another source version or of other options, then plan again.
    DiscardCheckpoint,
    /// Continue from the checkpoint's position.
    Resume(OutputCheck),
    /// Load the recorded rows, and walk the archive only for members that are unfinished or fail the check.
    Repair(RowSource, OutputCheck),
    /// Walk the archive from its start. Outputs that earlier runs list are stale.
    Start,
}

pub(crate) fn plan_archive(input: &ArchivePlanInput) -> ArchivePlan {
    let is_current = |identity: &RunIdentity| identity.matches(&input.identity);
    let has_current_manifest = input.manifest.as_ref().is_some_and(is_current);
    let has_current_report = input.shard_report.as_ref().is_some_and(is_current);

    if let Some(checkpoint) = &input.checkpoint {
        if checkpoint.is_leased {
            return ArchivePlan::Wait;
        }
        if is_current(&checkpoint.identity) {
            let output_check = match checkpoint.may_list_deleted_outputs {
                true => OutputCheck::MissingOrOverwritten,
                false => input.output_check,
            };
            // If a current manifest exists, the checkpoint belongs to a repair, which only a job that restores missing
            // outputs resumes.
            let is_superseded = has_current_manifest && input.output_check != OutputCheck::MissingOrOverwritten;
            if checkpoint.has_position && !is_superseded {
                return ArchivePlan::Resume(output_check);
            }
            if !has_current_manifest && !has_current_report {
                return ArchivePlan::Repair(RowSource::FailedCheckpoint, output_check);
            }
        } else if checkpoint.needs_cleanup {
            return ArchivePlan::DiscardCheckpoint;
        }
    }

    let has_follow_up_work = input.checkpoint.is_some() || input.has_deletion_option;
    if has_current_manifest {
        // The manifest's PUT may have been delayed until the checkpoint's run had replaced some of its outputs.
        let may_be_overwritten = input.checkpoint.is_some_and(|checkpoint| !is_current(&checkpoint.identity));
        return match input.output_check {
            OutputCheck::Skip if may_be_overwritten => {
                ArchivePlan::Repair(RowSource::Manifest, OutputCheck::Overwritten)
            }
            OutputCheck::Skip if !has_follow_up_work => ArchivePlan::Done(CompletionRecord::Manifest),
            output_check => ArchivePlan::Repair(RowSource::Manifest, output_check),
        };
    }
    if has_current_report {
        return ArchivePlan::Repair(RowSource::ShardReport, input.output_check);
    }
    let has_current_output = input
        .single_output
        .is_some_and(|output| output.is_entire_source && output.origin.matches(&input.identity.origin));
    if has_current_output && input.manifest.is_none() && !input.requires_manifest && !has_follow_up_work {
        return ArchivePlan::Done(CompletionRecord::SingleOutput);
    }
    ArchivePlan::Start
}

#[cfg(test)]
mod tests {
    use ArchivePlan::*;
    use OutputCheck::*;

    use super::*;
    use crate::provenance::{Fingerprint, Origin};

    #[test]
    fn plan_archive_returns_the_expected_plan_for_each_prior_state() {
        let current = RunIdentity::default();
        let old_version = RunIdentity { origin: Origin { version: Fingerprint(1), ..current.origin }, ..current };
        let other_filters = RunIdentity { filters: Fingerprint(1), ..current };
        let event = ArchivePlanInput::default();
        let request = ArchivePlanInput { output_check: MissingOrOverwritten, ..event };
        let finished_event = ArchivePlanInput { manifest: Some(current), ..event };
        let finished_request = ArchivePlanInput { manifest: Some(current), ..request };
        let failed = CheckpointSummary::default();
        let paused = CheckpointSummary { has_position: true, needs_cleanup: true, ..failed };
        let with_checkpoint = |input, checkpoint| ArchivePlanInput { checkpoint: Some(checkpoint), ..input };
        let stream_output = Provenance { is_entire_source: true, ..Provenance::default() };
        let finished_stream = ArchivePlanInput { single_output: Some(stream_output), ..request };

        let cases = [
            ("no state", request, Start),
            ("manifest, event", finished_event, Done(CompletionRecord::Manifest)),
            ("manifest, request", finished_request, Repair(RowSource::Manifest, MissingOrOverwritten)),
            (
                "manifest, event that deletes",
                ArchivePlanInput { has_deletion_option: true, ..finished_event },
                Repair(RowSource::Manifest, Skip),
            ),
            (
                "manifest, after an outdated run overwrote outputs",
                ArchivePlanInput { output_check: Overwritten, ..finished_event },
                Repair(RowSource::Manifest, Overwritten),
            ),
            ("manifest of another version", ArchivePlanInput { manifest: Some(old_version), ..event }, Start),
            ("manifest with other filters", ArchivePlanInput { manifest: Some(other_filters), ..event }, Start),
            (
                "shard report",
                ArchivePlanInput { shard_report: Some(current), ..event },
                Repair(RowSource::ShardReport, Skip),
            ),
            ("live lease", with_checkpoint(finished_event, CheckpointSummary { is_leased: true, ..paused }), Wait),
            ("paused, event", with_checkpoint(event, paused), Resume(Skip)),
            ("paused, request", with_checkpoint(request, paused), Resume(MissingOrOverwritten)),
            (
                "killed during a rollback",
                with_checkpoint(event, CheckpointSummary { may_list_deleted_outputs: true, ..paused }),
                Resume(MissingOrOverwritten),
            ),
            ("paused repair, event", with_checkpoint(finished_event, paused), Repair(RowSource::Manifest, Skip)),
            ("paused repair, request", with_checkpoint(finished_request, paused), Resume(MissingOrOverwritten)),
            ("failed, event", with_checkpoint(event, failed), Repair(RowSource::FailedCheckpoint, Skip)),
            (
                "paused run of another version",
                with_checkpoint(event, CheckpointSummary { identity: old_version, ..paused }),
                DiscardCheckpoint,
            ),
            (
                "failed run of another version",
                with_checkpoint(event, CheckpointSummary { identity: old_version, ..failed }),
                Start,
            ),
            (
                "manifest beside a failed run of another version",
                with_checkpoint(finished_event, CheckpointSummary { identity: old_version, ..failed }),
                Repair(RowSource::Manifest, Overwritten),
            ),
            ("stream output", finished_stream, Done(CompletionRecord::SingleOutput)),
            (
                "tar member at the stream's key",
                ArchivePlanInput { single_output: Some(Provenance::default()), ..request },
                Start,
            ),
            ("stream output, deleting", ArchivePlanInput { has_deletion_option: true, ..finished_stream }, Start),
            (
                "stream output, manifest required",
                ArchivePlanInput { requires_manifest: true, ..finished_stream },
                Start,
            ),
            ("stream output, old manifest", ArchivePlanInput { manifest: Some(old_version), ..finished_stream }, Start),
        ];
        for (name, input, expected) in cases {
            assert_eq!(plan_archive(&input), expected, "{name}");
        }
    }
}

//! Decides whether an output may be deleted, and whether an output permits `--delete-source`.

use s3unpack_archive::format::is_metadata_only_kind;
use s3unpack_store::ObjectInfo;

use crate::provenance::{Fingerprint, Origin, Provenance};
use crate::report::Outcome;
use crate::state::{EMPTY_TABLE_KIND, ManifestRow, RowDetail};

/// The inputs of [`should_delete_stale_output`] for an earlier run's output that the current version does not write.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StaleOutputStatus {
    /// `--prune` is set.
    pub prunes: bool,
    /// The current filters select the output's member.
    pub is_member_selected: bool,
    /// The current version contains the member, but the current options produce no output for it.
    pub is_member_omitted: bool,
    /// The member now has other outputs in the same split group, so the stale output duplicates their records.
    pub is_superseded: bool,
    /// A current key refers to the same file, as on a case-insensitive file system.
    pub is_current_file: bool,
}

pub(crate) fn should_delete_stale_output(input: StaleOutputStatus) -> bool {
    let is_member_absent = input.is_member_selected && !input.is_member_omitted;
    !input.is_current_file && (input.is_superseded || (input.prunes && is_member_absent))
}

/// Returns whether a rollback of `origin` may delete an object with this `provenance`.
///
/// `job_ids` lists the jobs whose outputs are unverified. An object from any other job was verified by that job.
/// `job_ids` is `None` if the data is proven corrupt, because then no job can have verified the object.
pub(crate) fn may_roll_back_object(provenance: &Provenance, origin: &Origin, job_ids: Option<&[Fingerprint]>) -> bool {
    let is_unverified = job_ids.is_none_or(|job_ids| provenance.is_provisional && job_ids.contains(&provenance.job_id));
    provenance.origin.matches(origin) && is_unverified
}

/// Returns why the source must be kept if `row` is a member that has data and no output.
pub(crate) fn find_member_blocking_deletion(row: &ManifestRow<'_>) -> Option<String> {
    match (row.outcome, &row.detail) {
        // The row of a zip's duplicate entry has an empty `key`, because its data equals that of the member that was
        // written.
        (Outcome::Duplicate, _) if !row.key.is_empty() => {
            Some(format!("member {} is repeated, and only its last occurrence has an output", row.member))
        }
        (Outcome::Skipped, Some(RowDetail::Kind(kind))) if !is_metadata_only_kind(kind) && kind != EMPTY_TABLE_KIND => {
            Some(format!("member {} ({kind}) has no output", row.member))
        }
        _ => None,
    }
}

/// Returns whether `object` has the content that `row` records, and only a run of this source can delete it.
pub(crate) fn is_output_confirmed(row: &ManifestRow<'_>, object: &ObjectInfo, origin: &Origin) -> bool {
    if object.size != Some(row.size) || object.crc32.is_some_and(|crc32| crc32 != row.crc32) {
        return false;
    }
    match Provenance::from_object(object) {
        // A repair changes the ETag of a local file or of an SSE-KMS object, so a matching `rank` is also accepted.
        Some(provenance) => {
            provenance.origin.matches(origin) && (object.etag == row.etag || provenance.rank == row.rank())
        }
        None => object.etag == row.etag,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stale_output_is_deleted_only_if_its_member_is_absent_or_rewritten() {
        let absent = StaleOutputStatus { prunes: true, is_member_selected: true, ..StaleOutputStatus::default() };
        let cases = [
            (absent, true),
            (StaleOutputStatus { prunes: false, ..absent }, false),
            (StaleOutputStatus { is_member_selected: false, ..absent }, false),
            (StaleOutputStatus { is_member_omitted: true, ..absent }, false),
            (StaleOutputStatus { is_current_file: true, ..absent }, false),
            (StaleOutputStatus { prunes: false, is_superseded: true, ..absent }, true),
            (StaleOutputStatus { is_superseded: true, is_current_file: true, ..absent }, false),
        ];
        for (input, expected) in cases {
            assert_eq!(should_delete_stale_output(input), expected, "{input:?}");
        }
    }

    #[test]
    fn rollback_keeps_objects_that_another_run_verified() {
        let origin = Origin::default();
        let provisional = Provenance { is_provisional: true, job_id: Fingerprint(1), ..Provenance::default() };
        let other_source = Provenance { origin: Origin { source: Fingerprint(2), ..origin }, ..provisional };
        let job_ids = Some(&[Fingerprint(1)][..]);
        assert!(may_roll_back_object(&provisional, &origin, job_ids));
        assert!(!may_roll_back_object(&Provenance { job_id: Fingerprint(2), ..provisional }, &origin, job_ids));
        assert!(!may_roll_back_object(&Provenance { is_provisional: false, ..provisional }, &origin, job_ids));
        assert!(may_roll_back_object(&Provenance::default(), &origin, None));
        assert!(!may_roll_back_object(&other_source, &origin, None));
    }

    #[test]
    fn output_of_another_source_is_not_confirmed() {
        let origin = Origin::default();
        let row = ManifestRow { size: 3, etag: "e".into(), ..ManifestRow::new(0, "a", Outcome::Unchanged) };
        let unstamped = ObjectInfo { size: Some(3), etag: "e".into(), ..ObjectInfo::default() };
        let stamp = |origin| {
            let metadata = Provenance { origin, ..Provenance::default() }.to_metadata();
            ObjectInfo { metadata: metadata.map(|(name, value)| (name.into(), value)).into(), ..unstamped.clone() }
        };
        let cases = [
            (unstamped.clone(), true),
            (ObjectInfo { etag: "other".into(), ..unstamped.clone() }, false),
            (stamp(origin), true),
            (ObjectInfo { etag: "repaired".into(), ..stamp(origin) }, true),
            (ObjectInfo { size: Some(4), ..stamp(origin) }, false),
            (ObjectInfo { crc32: Some(1), ..stamp(origin) }, false),
            (stamp(Origin { source: Fingerprint(2), ..origin }), false),
        ];
        for (object, expected) in cases {
            assert_eq!(is_output_confirmed(&row, &object, &origin), expected, "{object:?}");
        }
    }

    #[test]
    fn skipped_member_with_data_blocks_source_deletion() {
        let skip = |kind: &str| ManifestRow::new(0, "a", Outcome::Skipped).with_detail(RowDetail::Kind(kind.into()));
        assert_eq!(find_member_blocking_deletion(&skip("symlink")), None);
        assert!(find_member_blocking_deletion(&skip("extended metadata")).is_some());
    }
}

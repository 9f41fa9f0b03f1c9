//! Combines the results of a member and of its outputs into one [`MemberOutcome`]. It does no I/O.

use std::collections::HashMap;

use s3unpack_core::{Error, ErrorKind, Result};

use crate::output::{PublishedObject, WriteOutcome};
use crate::report::Outcome;
use crate::state::{Deferral, ManifestRow, MemberOutcome, RowDetail};

/// The results for one member of the outermost archive, and for the members of the archives inside it.
#[derive(Default)]
pub(super) struct MemberResults {
    rows: Vec<ManifestRow<'static>>,
    output_count: u64,
    has_abandoned_output: bool,
    /// Set if a later pass must read the member again.
    pub deferral: Option<Deferral>,
    /// The path prefixes of inner archives that failed, with the kinds of their errors.
    failed_archives: HashMap<String, ErrorKind>,
}

impl MemberResults {
    pub fn add_row(&mut self, row: ManifestRow<'static>) {
        self.rows.push(row);
    }

    /// Records that the outputs of the members under `member_prefix` came from an inner archive that failed.
    pub fn add_failed_archive(&mut self, member_prefix: &str, error: &Error) {
        self.failed_archives.insert(member_prefix.into(), error.kind());
    }

    /// Adds the `result` of the output that `row` describes. `earlier_deferral` is the member's deferral from an
    /// earlier pass.
    pub fn add_output(&mut self, row: ManifestRow<'static>, result: Result<WriteOutcome>, earlier_deferral: &Deferral) {
        self.output_count += 1;
        match result {
            Ok(WriteOutcome::Published(PublishedObject { outcome, size, crc32, etag })) => {
                self.rows.push(ManifestRow { outcome, size, crc32, etag: etag.into(), ..row });
            }
            Ok(WriteOutcome::Deferred) => {
                self.deferral.get_or_insert_with(|| earlier_deferral.clone());
            }
            Ok(WriteOutcome::Abandoned) => self.has_abandoned_output = true,
            Err(error) => self.rows.push(row.with_error(error)),
        }
    }

    /// `member_row` identifies the member. `is_read` is false if the run ended before the member was read.
    pub fn into_outcome(
        mut self,
        member_row: ManifestRow<'static>,
        pass: u32,
        is_read: bool,
        is_run_ending: bool,
    ) -> MemberOutcome {
        let has_failed = self.rows.iter().any(|row| row.outcome == Outcome::Failed);
        // A member that fails, or whose conversion is deferred, intentionally abandons its open output.
        let is_abandonment_expected = !is_run_ending && (has_failed || self.deferral.is_some());
        if !is_read || (self.has_abandoned_output && !is_abandonment_expected) {
            return MemberOutcome::Interrupted(mark_unverified(self.rows));
        }
        match self.deferral.take() {
            Some(deferral) if !has_failed => {
                let is_verified = deferral.is_verified || self.output_count > 0;
                let mut rows = mark_unverified(self.rows);
                rows.push(member_row.with_detail(RowDetail::Deferred(Deferral { pass, is_verified, ..deferral })));
                MemberOutcome::Deferred(rows)
            }
            _ if self.rows.is_empty() => {
                MemberOutcome::Finished(vec![ManifestRow { outcome: Outcome::Excluded, ..member_row }])
            }
            _ if has_failed => MemberOutcome::Finished(self.reject_outputs_of_failed_members()),
            _ => MemberOutcome::Finished(self.rows),
        }
    }

    /// Marks the stored outputs of failed members for rollback, and sorts them after the rows that contain the original
    /// errors.
    fn reject_outputs_of_failed_members(mut self) -> Vec<ManifestRow<'static>> {
        let failed_members: HashMap<String, ErrorKind> =
            self.rows.iter().filter_map(|row| Some((row.member.to_string(), row.error()?.kind()))).collect();
        let find_error_kind = |path: &str| {
            let mut prefixes = path.match_indices('/').map(|(slash_index, _)| &path[..=slash_index]);
            failed_members.get(path).or_else(|| prefixes.find_map(|prefix| self.failed_archives.get(prefix))).copied()
        };
        for row in self.rows.iter_mut().filter(|row| row.is_present()) {
            if let Some(kind) = find_error_kind(&row.member) {
                let error = Error::new(kind, format!("output {} belongs to a member that failed", row.key));
                row.outcome = Outcome::Failed;
                row.detail = Some(RowDetail::Error(error));
            }
        }
        self.rows.sort_by_key(ManifestRow::is_rejected_output);
        self.rows
    }
}

/// Converts the `rows` that have an object into unverified stale rows, and drops the other rows.
fn mark_unverified(rows: Vec<ManifestRow<'static>>) -> Vec<ManifestRow<'static>> {
    rows.into_iter().filter_map(ManifestRow::into_stale).map(|row| ManifestRow { is_unverified: true, ..row }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_outputs(output_results: Vec<Result<WriteOutcome>>, is_read: bool) -> MemberOutcome {
        let create_row = || ManifestRow::new(0, "a.csv", Outcome::Planned);
        let mut results = MemberResults::default();
        for result in output_results {
            results.add_output(ManifestRow { key: "key".into(), ..create_row() }, result, &Deferral::default());
        }
        results.into_outcome(create_row(), 1, is_read, false)
    }

    fn publish_object() -> Result<WriteOutcome> {
        Ok(WriteOutcome::Published(PublishedObject { outcome: Outcome::Created, size: 1, crc32: 2, etag: "e".into() }))
    }

    #[test]
    fn failed_output_rejects_the_other_outputs_of_its_member() {
        let outcome = resolve_outputs(vec![publish_object(), Err(Error::new(ErrorKind::Conflict, "cause"))], true);
        let MemberOutcome::Finished(rows) = outcome else { panic!("{outcome:?}") };
        assert_eq!(rows.iter().map(ManifestRow::is_rejected_output).collect::<Vec<_>>(), [false, true]);
    }

    #[test]
    fn deferred_output_defers_the_member_and_marks_its_other_outputs_unverified() {
        let outcome = resolve_outputs(vec![publish_object(), Ok(WriteOutcome::Deferred)], true);
        let MemberOutcome::Deferred(rows) = outcome else { panic!("{outcome:?}") };
        assert!(rows[0].is_unverified);
        assert_eq!(
            rows[1].detail,
            Some(RowDetail::Deferred(Deferral { pass: 1, is_verified: true, ..Deferral::default() }))
        );
    }

    #[test]
    fn unread_member_or_abandoned_output_is_interrupted() {
        let outcome = resolve_outputs(vec![publish_object()], false);
        assert!(matches!(outcome, MemberOutcome::Interrupted(rows) if rows.len() == 1));
        assert!(matches!(resolve_outputs(vec![Ok(WriteOutcome::Abandoned)], true), MemberOutcome::Interrupted(_)));
    }
}

//! The append-only list of a run's rows, with the indexes that are derived from it.
//!
//! Pushing the same rows in the same order rebuilds every index, so a checkpoint stores only rows.

use std::collections::{BTreeMap, HashMap};

use s3unpack_archive::packed::PackedList;
use s3unpack_core::Error;

use super::format_v1::{Deferral, ManifestRow, RowDetail};
use crate::provenance::{Fingerprint, OutputRank};
use crate::report::Outcome;

/// The memory for an entry of `unfinished_members` or `unverified_outputs`.
const MAP_ENTRY_SIZE: u64 = 160;
/// The memory for each row while the rows are sorted and compared at the end of a run.
const COMMIT_BYTES_PER_ROW: u64 = 5;

/// Why a member that was visited is not finished.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum UnfinishedMember {
    Deferred(Deferral),
    /// The member is a hard link, and the row at `row_position` contains its target path.
    HardLink {
        row_position: usize,
        /// Set if a pass has read the target for this link, and has deferred the result.
        deferral: Option<Deferral>,
    },
}

/// A row's in-memory encoding. The key is first, so that sorting decodes no other field. A member path that is a suffix
/// of the key is stored as its length.
type PackedRow<'a> =
    (&'a str, Result<usize, &'a str>, Outcome, u64, u32, &'a str, u64, u64, Option<u64>, bool, Option<RowDetail>);

#[derive(Default)]
pub(crate) struct RowTable {
    rows: PackedList,
    /// A sparse bit set of member indexes, in words of 64 bits.
    finished_members: HashMap<u64, u64>,
    unfinished_members: BTreeMap<u64, UnfinishedMember>,
    /// The positions of the rows of outputs whose member was interrupted or deferred.
    unverified_outputs: HashMap<OutputRank, usize>,
    conversion_state_bytes: u64,
    finished_output_bytes: u64,
    first_error: Option<Error>,
    has_earlier_outputs: bool,
}

impl RowTable {
    pub(super) fn push(&mut self, row: &ManifestRow<'_>) {
        let position = self.rows.len();
        let member = if row.key.ends_with(&*row.member) { Ok(row.member.len()) } else { Err(&*row.member) };
        let split_group = row.split_group.map(|group| group.0);
        let ManifestRow { key, outcome, size, crc32, etag, member_index, output_index, is_unverified, detail, .. } =
            row;
        let packed =
            (key, member, outcome, size, crc32, etag, member_index, output_index, split_group, is_unverified, detail);
        self.rows.push(&packed);

        match &row.detail {
            _ if row.is_earlier_output() => {
                self.has_earlier_outputs = true;
                if row.is_unverified {
                    self.unverified_outputs.insert(row.rank(), position);
                }
            }
            Some(RowDetail::Deferred(deferral)) => {
                self.conversion_state_bytes += deferral.conversion_states.len() as u64;
                let reason = match self.unfinished_members.get(&row.member_index) {
                    Some(&UnfinishedMember::HardLink { row_position, .. }) => {
                        UnfinishedMember::HardLink { row_position, deferral: Some(deferral.clone()) }
                    }
                    _ => UnfinishedMember::Deferred(deferral.clone()),
                };
                self.mark_unfinished(row, reason);
            }
            Some(RowDetail::HardLink { .. }) => {
                let deferral = self.find_deferral(row.member_index).cloned();
                self.mark_unfinished(row, UnfinishedMember::HardLink { row_position: position, deferral });
            }
            _ => {
                let (word_index, bit) = locate_bit(row.member_index);
                *self.finished_members.entry(word_index).or_default() |= bit;
                self.unfinished_members.remove(&row.member_index);
                self.finished_output_bytes =
                    self.finished_output_bytes.saturating_add(if row.is_present() { row.size } else { 0 });
            }
        }
        if self.first_error.is_none() {
            self.first_error = row.error().map(|error| error.clone().with_context(&row.member));
        }
    }

    fn mark_unfinished(&mut self, row: &ManifestRow<'_>, reason: UnfinishedMember) {
        let (word_index, bit) = locate_bit(row.member_index);
        *self.finished_members.entry(word_index).or_default() &= !bit;
        self.unfinished_members.insert(row.member_index, reason);
        // `row.size` of an unfinished row is the size of the member's outputs that will be written again.
        self.finished_output_bytes = self.finished_output_bytes.saturating_sub(row.size);
    }

    /// Removes the members that are unfinished only because an output is missing. Returns whether there were any.
    pub(super) fn remove_members_with_missing_outputs(&mut self) -> bool {
        let count_before = self.unfinished_members.len();
        self.unfinished_members
            .retain(|_, reason| !matches!(reason, UnfinishedMember::Deferred(Deferral { pass: 0, .. })));
        self.unfinished_members.len() < count_before
    }

    pub(super) fn compute_memory_size(&self) -> u64 {
        let map_entry_count = (self.unfinished_members.len() + self.unverified_outputs.len()) as u64;
        self.rows.memory_size()
            + self.rows.len() as u64 * COMMIT_BYTES_PER_ROW
            + map_entry_count * MAP_ENTRY_SIZE
            + self.conversion_state_bytes
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn get_row(&self, position: usize) -> ManifestRow<'_> {
        let packed: PackedRow<'_> = self.rows.get(position);
        let (key, member, outcome, size, crc32, etag, member_index, output_index, split_group, is_unverified, detail) =
            packed;
        let member = member.map_or_else(|member| member, |len| &key[key.len() - len..]);
        ManifestRow {
            key: key.into(),
            member: member.into(),
            outcome,
            size,
            crc32,
            etag: etag.into(),
            member_index,
            output_index,
            split_group: split_group.map(Fingerprint),
            is_unverified,
            detail,
        }
    }

    pub(super) fn get_key_bytes(&self, position: usize) -> &[u8] {
        self.rows.get(position)
    }

    pub fn iter(&self) -> impl Iterator<Item = ManifestRow<'_>> {
        (0..self.len()).map(|position| self.get_row(position))
    }

    pub fn is_finished(&self, member_index: u64) -> bool {
        let (word_index, bit) = locate_bit(member_index);
        self.finished_members.get(&word_index).is_some_and(|word| (word & bit) != 0)
    }

    pub fn unfinished_members(&self) -> &BTreeMap<u64, UnfinishedMember> {
        &self.unfinished_members
    }

    pub fn find_deferral(&self, member_index: u64) -> Option<&Deferral> {
        match self.unfinished_members.get(&member_index)? {
            UnfinishedMember::Deferred(deferral) => Some(deferral),
            UnfinishedMember::HardLink { deferral, .. } => deferral.as_ref(),
        }
    }

    /// Returns the row of an output that was stored before its member was interrupted or deferred.
    pub fn find_unverified_output(&self, rank: OutputRank) -> Option<ManifestRow<'_>> {
        self.unverified_outputs.get(&rank).map(|position| self.get_row(*position))
    }

    /// Returns the total size of the outputs of finished members.
    pub fn sum_finished_output_bytes(&self) -> u64 {
        self.finished_output_bytes
    }

    /// Returns the error of the first member that failed, prefixed with its path.
    pub fn first_error(&self) -> Option<&Error> {
        self.first_error.as_ref()
    }

    pub fn has_earlier_outputs(&self) -> bool {
        self.has_earlier_outputs
    }
}

fn locate_bit(member_index: u64) -> (u64, u64) {
    (member_index / 64, 1 << (member_index % 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn member_is_finished_until_a_later_row_defers_it() {
        let mut rows = RowTable::default();
        rows.push(&ManifestRow::new(70, "a", Outcome::Created));
        rows.push(&ManifestRow::new(3, "b", Outcome::Stale));
        assert!(rows.is_finished(70));
        assert!(!rows.is_finished(3));

        rows.push(&ManifestRow::new(70, "a", Outcome::Planned).with_detail(RowDetail::Deferred(Deferral::default())));
        assert!(!rows.is_finished(70));
        assert_eq!(rows.unfinished_members().len(), 1);
    }
}

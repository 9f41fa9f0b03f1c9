//! The final rows of a run, in key order.
//!
//! A log may contain several rows for one key: from an earlier run, from repeated member names, and from repeated
//! passes. The key's object belongs to the last member that stored it, or else to an earlier run.

use std::cmp::Reverse;

use super::format_v1::ManifestRow;
use super::row_table::RowTable;
use crate::report::Outcome;

/// The maximum row count of a batch, chosen so that 16 concurrent listings of 900 keys can check the batch.
const MAX_BATCH_ROWS: usize = 16 * 900;
const MAX_BATCH_BYTES: usize = 5 << 20;

/// How a row is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowResolution {
    AsRecorded,
    /// A later member with the same name was written to the key.
    Duplicate,
    /// The stale object was deleted.
    Pruned,
    /// The row is not listed.
    Omitted,
}

pub(crate) struct ResolvedRows {
    positions: Vec<u32>,
    resolutions: Vec<RowResolution>,
}

impl ResolvedRows {
    pub fn new(rows: &RowTable) -> Self {
        let get_key = |position: u32| rows.get_key_bytes(position as usize);
        let mut positions: Vec<u32> = (0..rows.len() as u32).collect();
        positions.sort_unstable_by_key(|position| (get_key(*position), *position));
        let mut resolutions = Vec::with_capacity(positions.len());
        let has_same_key = |left: &u32, right: &u32| !get_key(*left).is_empty() && get_key(*left) == get_key(*right);
        for key_positions in positions.chunk_by_mut(has_same_key) {
            resolve_key(rows, key_positions, &mut resolutions);
        }
        Self { positions, resolutions }
    }

    /// Changes how the row at `index` is listed.
    pub fn set_resolution(&mut self, index: usize, resolution: RowResolution) {
        self.resolutions[index] = resolution;
    }

    pub fn iter<'a>(&'a self, rows: &'a RowTable) -> impl Iterator<Item = ManifestRow<'a>> {
        (0..self.positions.len()).filter_map(|index| self.get_row(rows, index))
    }

    /// Returns each listed row with its position in `rows`.
    pub fn iter_with_positions<'a>(&'a self, rows: &'a RowTable) -> impl Iterator<Item = (usize, ManifestRow<'a>)> {
        (0..self.positions.len()).filter_map(|index| Some((self.positions[index] as usize, self.get_row(rows, index)?)))
    }

    /// Copies the next rows that `is_selected` accepts, with their indexes, and advances `next_index`. The batch has
    /// a bounded size, and is empty only at the end.
    pub fn copy_batch(
        &self,
        rows: &RowTable,
        next_index: &mut usize,
        is_selected: impl Fn(&ManifestRow<'_>) -> bool,
    ) -> Vec<(usize, ManifestRow<'static>)> {
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        while *next_index < self.positions.len() && batch.len() < MAX_BATCH_ROWS && batch_bytes < MAX_BATCH_BYTES {
            if let Some(row) = self.get_row(rows, *next_index).filter(&is_selected) {
                batch_bytes += row.estimate_size();
                batch.push((*next_index, row.into_owned()));
            }
            *next_index += 1;
        }
        batch
    }

    fn get_row<'a>(&self, rows: &'a RowTable, index: usize) -> Option<ManifestRow<'a>> {
        let get_recorded_row = || rows.get_row(self.positions[index] as usize);
        match self.resolutions[index] {
            RowResolution::AsRecorded => Some(get_recorded_row()),
            RowResolution::Duplicate => {
                Some(ManifestRow { outcome: Outcome::Duplicate, etag: "".into(), ..get_recorded_row() })
            }
            RowResolution::Pruned => Some(ManifestRow { outcome: Outcome::Pruned, ..get_recorded_row() }),
            RowResolution::Omitted => None,
        }
    }
}

/// Sorts the `positions` of one key's rows into archive order, and appends a resolution for each.
fn resolve_key(rows: &RowTable, positions: &mut [u32], resolutions: &mut Vec<RowResolution>) {
    // The outputs of earlier runs come last. Among rows of one output, the newest comes first.
    positions.sort_unstable_by_key(|position| {
        let row = rows.get_row(*position as usize);
        let rank = (!row.is_earlier_output()).then(|| row.rank());
        (rank.is_none(), rank, Reverse(*position))
    });
    let mut previous_rank = None;
    let mut object_index = None;
    for position in positions {
        let row = rows.get_row(*position as usize);
        let is_listed = if row.is_earlier_output() {
            object_index.is_none()
        } else {
            !row.is_unfinished()
                && row.outcome != Outcome::Excluded
                && previous_rank.replace(row.rank()) != Some(row.rank())
        };
        if is_listed
            && (row.is_current_output() || row.is_earlier_output())
            && let Some(overwritten_index) = object_index.replace(resolutions.len())
        {
            resolutions[overwritten_index] = RowResolution::Duplicate;
        }
        resolutions.push(if is_listed { RowResolution::AsRecorded } else { RowResolution::Omitted });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_member_in_archive_order_is_written_to_a_shared_key() {
        use Outcome::*;
        let mut rows = RowTable::default();
        let recorded = [
            (7, "a", Stale),
            (7, "old", Stale),
            (8, "old", Stale),
            (5, "a", Created),
            (1, "a", Unchanged),
            (5, "a", Replaced),
            (6, "", Excluded),
        ];
        for (member_index, key, outcome) in recorded {
            rows.push(&ManifestRow {
                key: key.into(),
                etag: "e".into(),
                ..ManifestRow::new(member_index, key, outcome)
            });
        }
        let resolved = ResolvedRows::new(&rows);
        let actual: Vec<_> =
            resolved.iter(&rows).map(|row| (row.member_index, row.key.to_string(), row.outcome)).collect();
        assert_eq!(actual, [(1, "a".into(), Duplicate), (5, "a".into(), Replaced), (8, "old".into(), Stale)]);
    }
}

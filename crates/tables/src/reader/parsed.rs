//! The input and output of parsing one block, common to CSV and JSON.

use arrow::array::ArrayRef;

use crate::schema::column::PlannedColumn;
use crate::schema::inferred::InferredSchema;

/// Selects the arrays and statistics that are computed for a block.
#[derive(Clone, Copy)]
pub(crate) struct ColumnSelection<'a> {
    /// The columns to build arrays for.
    pub columns: &'a [PlannedColumn],
    /// Whether statistics are also collected for the other columns.
    pub observes_all_columns: bool,
}

impl<'a> ColumnSelection<'a> {
    /// Collects statistics for every column and builds no arrays.
    pub const STATS_ONLY: Self = Self::with_all_stats(&[]);

    /// Builds arrays for `columns`, and collects statistics for every column.
    pub const fn with_all_stats(columns: &'a [PlannedColumn]) -> Self {
        Self { columns, observes_all_columns: true }
    }
}

pub(crate) struct ParsedBlock {
    pub row_count: usize,
    /// The schema of this block's values.
    pub schema: InferredSchema,
    /// The arrays of the selected columns, or `None` if a value does not match its inferred type.
    pub arrays: Option<Vec<ArrayRef>>,
}

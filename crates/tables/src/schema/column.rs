//! A planned output column: the source key that it is read from, and the field that it is written as.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema, SchemaRef};

use crate::error::TableError;
use crate::memory::table::MAX_COLUMN_COUNT;

/// The origin of a column's type, which determines how a type mismatch is handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TypeOrigin {
    /// The type is inferred from the values. A value that does not match widens the type.
    Inferred,
    /// The type is declared in `--schema`. A value may lose leading zeros or be rounded to a double. Any other mismatch
    /// is an error.
    Declared,
    /// The type is that of an existing Glue table's column. A value that cannot be represented exactly is an error.
    ExistingTable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PlannedColumn {
    /// The column's name in the input.
    pub key: String,
    pub field: Field,
    pub origin: TypeOrigin,
    /// The fields of a struct, or the one item column of a list.
    pub children: Vec<PlannedColumn>,
}

/// Returns the number of Parquet leaf columns in `columns`.
pub(crate) fn count_leaf_columns(columns: &[PlannedColumn]) -> usize {
    columns.iter().map(|column| count_leaf_columns(&column.children).max(1)).sum()
}

pub(crate) fn build_arrow_schema(columns: &[PlannedColumn]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|column| column.field.clone()).collect::<Fields>()))
}

pub(crate) fn check_column_count(column_count: usize) -> Result<(), TableError> {
    if column_count > MAX_COLUMN_COUNT {
        return Err(TableError::TooManyColumns { column_count, max_count: MAX_COLUMN_COUNT });
    }
    Ok(())
}

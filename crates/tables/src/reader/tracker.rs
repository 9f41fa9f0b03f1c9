//! Accumulates the schema of a stream, and detects when the planned columns no longer match that schema.

use s3unpack_core::Result;

use crate::error::TableError;
use crate::reader::parsed::ParsedBlock;
use crate::schema::column::PlannedColumn;
use crate::schema::inferred::InferredSchema;
use crate::schema::planner::ColumnPlanner;

pub(crate) struct SchemaTracker {
    pub planner: ColumnPlanner,
    /// The columns planned from the initial schema.
    pub columns: Vec<PlannedColumn>,
    /// The initial schema, merged with that of every block so far.
    pub schema: InferredSchema,
    /// Whether the columns planned from `schema` have ever differed from `columns`.
    pub is_widened: bool,
}

impl SchemaTracker {
    pub fn new(planner: ColumnPlanner, initial_schema: &InferredSchema) -> Result<Self> {
        let columns = planner.plan_columns(initial_schema)?;
        Ok(Self { planner, columns, schema: initial_schema.clone(), is_widened: false })
    }

    /// Merges the schema of `block` and updates `is_widened`.
    pub fn merge_block(&mut self, block: &ParsedBlock) -> Result<()> {
        let previous_schema = self.schema.clone();
        self.schema.merge(&block.schema);
        if self.schema != previous_schema {
            self.is_widened |= self.planner.plan_columns(&self.schema)? != self.columns;
        }
        if !self.is_widened && block.arrays.is_none() {
            let invariant = "a value does not match its column's type, but the inferred type did not widen";
            return Err(TableError::BrokenInvariant { invariant }.into());
        }
        Ok(())
    }
}

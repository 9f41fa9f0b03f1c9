//! Computes one schema for several Parquet or Avro files.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use s3unpack_core::Result;
use s3unpack_tables::schema::{MergePolicy, merge_fields};

/// The columns of the files added so far, matched by name, in types that can represent all of their values.
#[derive(Default)]
pub(crate) struct UnionSchema {
    fields: Fields,
}

impl UnionSchema {
    /// Merges the columns of one file. A column of type `Null` is compatible with any type.
    pub fn add_file(&mut self, file_name: &str, fields: &Fields) -> Result<()> {
        self.fields =
            merge_fields(&self.fields, fields, MergePolicy::Widen).map_err(|error| error.with_context(file_name))?;
        Ok(())
    }

    /// Returns the schema. A column that is `Null` in every file becomes text.
    pub fn to_arrow_schema(&self) -> SchemaRef {
        let resolve_null_type = |field: &Arc<Field>| match field.data_type() {
            DataType::Null => Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            _ => Arc::clone(field),
        };
        Arc::new(Schema::new(self.fields.iter().map(resolve_null_type).collect::<Fields>()))
    }
}

//! One `--from` table, and the schema that is currently known for it.
//!
//! The schema of a CSV or JSON table only widens, so the number of times that a script is repeated is bounded.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use s3unpack_core::{Error, Result};
use s3unpack_tables::schema::InferredSchema;

use crate::dataset::{DataFile, Dataset, FileFormat, UnionSchema};
use crate::query::embedded::binary_file::read_binary_fields;
use crate::query::embedded::parquet::ParquetTable;

/// The total object size above which an additional schema inference pass is slow enough to emit a warning.
const MIN_SIZE_FOR_RESCAN_WARNING: u64 = 32 << 20;

pub(super) struct SourceTable {
    pub name: String,
    pub dataset: Arc<Dataset>,
    pub file_column: Option<String>,
    pub schema: SourceSchema,
}

pub(super) enum SourceSchema {
    /// CSV or JSON.
    Text(Mutex<InferenceState>),
    /// Avro, or Parquet that cannot be read with range requests.
    Binary(SchemaRef),
    Parquet(Arc<ParquetTable>),
}

#[derive(Default)]
pub(super) struct InferenceState {
    /// The schema that the next run uses.
    pub schema: InferredSchema,
    /// Whether `schema` was inferred from every value.
    is_complete: bool,
    /// The schema that the current run's scans inferred after a value did not match `schema`.
    widened_schema: InferredSchema,
}

impl SourceTable {
    /// Reads the sample of the first CSV or JSON file, or the schema of every Parquet or Avro file.
    pub async fn open(name: &str, dataset: Dataset, file_column: Option<String>) -> Result<Self> {
        let dataset = Arc::new(dataset);
        let schema = if let Some(objects) = dataset.get_parquet_objects() {
            SourceSchema::Parquet(Arc::new(ParquetTable::open(&objects, file_column.as_deref()).await?))
        } else if let Some(schema) = read_sample_schema(&dataset).await? {
            SourceSchema::Text(Mutex::new(InferenceState { schema, ..InferenceState::default() }))
        } else {
            SourceSchema::Binary(read_binary_schema(&dataset).await?)
        };
        Ok(Self { name: name.into(), dataset, file_column, schema })
    }

    /// Records the `schema` that a scan inferred after a type mismatch. It takes effect in
    /// [`Self::apply_widened_schema`].
    pub fn record_widened_schema(&self, schema: &InferredSchema) {
        if let SourceSchema::Text(state) = &self.schema {
            state.lock().widened_schema.merge(schema);
        }
    }

    /// Merges the schemas that scans have recorded. Returns whether the table's schema changed.
    pub fn apply_widened_schema(&self) -> bool {
        let SourceSchema::Text(state) = &self.schema else { return false };
        let mut state = state.lock();
        let previous_schema = state.schema.clone();
        let widened_schema = std::mem::take(&mut state.widened_schema);
        state.schema.merge(&widened_schema);
        state.schema != previous_schema
    }

    /// Infers the schema from every value, unless `is_complete` is set. Returns whether the columns changed. `cause` is
    /// the query error that triggered the inference, and is included in the warning.
    pub async fn infer_full_schema(&self, cause: Option<&Error>) -> Result<bool> {
        let SourceSchema::Text(state) = &self.schema else { return Ok(false) };
        if state.lock().is_complete {
            return Ok(false);
        }
        let total_size: u64 = self.dataset.objects.iter().filter_map(|object| Some(object.reader.as_ref()?.size)).sum();
        if let Some(error) = cause.filter(|_| total_size > MIN_SIZE_FOR_RESCAN_WARNING) {
            self.dataset.emit_warning(&format!(
                "inferring types from all rows, because the sampled types may have caused this error: {error}"
            ));
        }
        let object_schemas = self.dataset.visit_all_objects(merge_file_schema).await?;
        let mut state = state.lock();
        let previous_columns = state.schema.to_arrow_schema(&self.dataset.options)?;
        for schema in &object_schemas {
            state.schema.merge(schema);
        }
        state.is_complete = true;
        Ok(state.schema.to_arrow_schema(&self.dataset.options)? != previous_columns)
    }
}

/// Reads all of `file`, and merges its schema into `schema`.
pub(super) fn merge_file_schema(
    schema: &mut InferredSchema,
    dataset: &Dataset,
    file: DataFile<'_>,
) -> Result<ControlFlow<()>> {
    if let FileFormat::Text(format) = file.format {
        schema.merge(&dataset.open_text_file(file, format)?.infer_schema()?);
    }
    Ok(ControlFlow::Continue(()))
}

/// Returns the schema of the first records of the first file, or `None` if that file is Parquet or Avro.
async fn read_sample_schema(dataset: &Arc<Dataset>) -> Result<Option<InferredSchema>> {
    // The outer `Option` stays `None` if an archive has no file of the table.
    let read_first_file = |first_schema: &mut Option<Option<InferredSchema>>, dataset: &Dataset, file: DataFile<'_>| {
        *first_schema = Some(match file.format {
            FileFormat::Text(format) => Some(dataset.open_text_file(file, format)?.sample_schema().clone()),
            FileFormat::Parquet | FileFormat::Avro => None,
        });
        Ok(ControlFlow::Break(()))
    };
    for object in &dataset.objects {
        if let Some(first_schema) = dataset.visit_object(object, None, read_first_file).await? {
            return Ok(first_schema);
        }
    }
    Err(dataset.create_no_files_error())
}

async fn read_binary_schema(dataset: &Arc<Dataset>) -> Result<SchemaRef> {
    let collect_fields = |file_schemas: &mut Vec<_>, _: &Dataset, file: DataFile<'_>| {
        file_schemas.push((file.name.to_owned(), read_binary_fields(file)?));
        Ok(ControlFlow::Continue(()))
    };
    let mut union_schema = UnionSchema::default();
    for (file_name, fields) in dataset.visit_all_objects(collect_fields).await?.iter().flatten() {
        union_schema.add_file(file_name, fields)?;
    }
    Ok(union_schema.to_arrow_schema())
}

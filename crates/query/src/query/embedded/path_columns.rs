//! The text columns that are derived from a file's path: its `key=value` directories, and `--file-column`.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use datafusion::scalar::ScalarValue;
use percent_encoding::percent_decode_str;

use crate::dataset::DatasetObject;
use crate::error::QueryError;

/// Hive's directory name for a null partition value.
const NULL_PARTITION_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Debug)]
pub(super) struct PathColumns {
    partition_keys: Vec<String>,
    file_column: Option<String>,
}

impl PathColumns {
    /// Collects the partition keys of `objects`. A column of `file_schema` shadows a partition key with the same name.
    pub fn new<'a>(
        objects: impl Iterator<Item = &'a DatasetObject>,
        file_schema: &Schema,
        file_column: Option<&str>,
    ) -> Result<Self, QueryError> {
        let is_in_files = |name: &str| file_schema.fields().iter().any(|field| field.name().eq_ignore_ascii_case(name));
        if let Some(name) = file_column.filter(|name| is_in_files(name)) {
            return Err(QueryError::FileColumnConflict { name: name.into() });
        }
        let mut distinct_keys = HashSet::new();
        let mut partition_keys = Vec::new();
        for (key, _) in objects.flat_map(DatasetObject::parse_partition_segments).flatten() {
            if distinct_keys.insert(key) && !is_in_files(key) && file_column != Some(key) {
                partition_keys.push(key.to_owned());
            }
        }
        Ok(Self { partition_keys, file_column: file_column.map(String::from) })
    }

    pub fn to_fields(&self) -> impl Iterator<Item = FieldRef> {
        self.partition_keys.iter().chain(&self.file_column).map(|name| Arc::new(Field::new(name, DataType::Utf8, true)))
    }

    /// Returns the value of each column for the file `file_name` in `object`.
    pub fn get_values(&self, object: &DatasetObject, file_name: &str) -> Vec<ScalarValue> {
        let get_partition_value = |key: &String| {
            let (_, value) = object.parse_partition_segments().flatten().find(|(segment_key, _)| segment_key == key)?;
            (value != NULL_PARTITION_VALUE).then(|| percent_decode_str(value).decode_utf8_lossy().into_owned())
        };
        let file_value = self.file_column.iter().map(|_| Some(file_name.to_owned()));
        self.partition_keys.iter().map(get_partition_value).chain(file_value).map(ScalarValue::Utf8).collect()
    }
}

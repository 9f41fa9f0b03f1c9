//! Plans the output columns from an inferred schema, `--schema` and the columns of an existing Glue table.
//!
//! A declared type takes precedence over an inferred one. The type of an existing table column never changes.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use s3unpack_core::Result;

use crate::error::TableError;
use crate::options::TableOptions;
use crate::schema::column::{PlannedColumn, TypeOrigin, build_arrow_schema, check_column_count, count_leaf_columns};
use crate::schema::datetime::DateFormats;
use crate::schema::hive;
use crate::schema::inferred::InferredSchema;
use crate::schema::names::{self, PATH_SEPARATOR, UniqueNames, matches_declared_name};
use crate::schema::stats::{LIST, OBJECT};

/// Returns a usage error if `--schema` or `--date-format` is invalid.
pub fn validate_schema_options(options: &TableOptions) -> Result<()> {
    DateFormats::new(&options.date_format)?;
    ColumnPlanner::new(options, None)?;
    Ok(())
}

impl InferredSchema {
    /// Returns the Arrow schema of a table with these values.
    pub fn to_arrow_schema(&self, options: &TableOptions) -> Result<SchemaRef> {
        Ok(build_arrow_schema(&ColumnPlanner::new(options, None)?.plan_columns(self)?))
    }

    /// Returns, for each column of [`Self::to_arrow_schema`], the path of keys from a record's root to its value.
    pub fn to_key_paths(&self, options: &TableOptions) -> Result<Vec<Vec<String>>> {
        let columns = ColumnPlanner::new(options, None)?.plan_columns(self)?;
        Ok(columns.iter().map(|column| names::split_key_path(&column.key)).collect())
    }
}

/// One entry of `--schema`.
struct DeclaredColumn {
    name: String,
    data_type: DataType,
}

impl DeclaredColumn {
    fn parse(entry: &str) -> Option<Self> {
        let (name, type_name) = entry.rsplit_once(':')?;
        let data_type = hive::parse_type(type_name).filter(|data_type| !data_type.is_nested())?;
        Some(Self { name: name.trim().to_owned(), data_type })
    }
}

pub(crate) struct ColumnPlanner {
    declared_columns: Vec<DeclaredColumn>,
    /// The columns of the target Glue table, which are empty if it does not exist yet. If set, column names follow
    /// Athena's rules.
    table_fields: Option<Fields>,
}

impl ColumnPlanner {
    pub fn new(options: &TableOptions, table_fields: Option<Fields>) -> Result<Self> {
        let declared_columns = (options.schema.iter())
            .flat_map(|schema| hive::split_at_top_level_commas(schema))
            .map(|entry| {
                DeclaredColumn::parse(entry).ok_or_else(|| TableError::InvalidSchemaEntry { entry: entry.into() })
            })
            .collect::<Result<_, _>>()?;
        Ok(Self { declared_columns, table_fields })
    }

    /// Returns the names in `--schema` that match no column of `schema`.
    pub fn find_unmatched_names<'a>(&'a self, schema: &'a InferredSchema) -> impl Iterator<Item = &'a str> {
        let declared_names = self.declared_columns.iter().map(|column| column.name.as_str());
        declared_names.filter(|name| !schema.fields.iter().any(|(key, _)| matches_declared_name(name, key)))
    }

    /// Returns whether `--schema` declares the column with `key` as a string.
    pub fn is_declared_as_text(&self, key: &str) -> bool {
        (self.declared_columns.iter())
            .any(|column| column.data_type == DataType::Utf8 && matches_declared_name(&column.name, key))
    }

    pub fn plan_columns(&self, schema: &InferredSchema) -> Result<Vec<PlannedColumn>> {
        // Two kinds of column are dropped if they have no values: a flattened object that is null in some records, and
        // an unnamed CSV column, such as the one after a trailing delimiter.
        let parent_keys: HashSet<_> = (schema.fields.iter())
            .flat_map(|(key, _)| key.match_indices(PATH_SEPARATOR).map(|(offset, _)| &key[..offset]))
            .collect();
        let is_placeholder = |key: &str| key.starts_with(PATH_SEPARATOR) || parent_keys.contains(key);
        let fields = schema.fields.iter().filter(|(key, field)| field.stats.kind_flags != 0 || !is_placeholder(key));
        let columns = self.plan_fields(fields.collect(), self.table_fields.as_ref(), &self.declared_columns);
        check_column_count(count_leaf_columns(&columns))?;
        if let Some(table_fields) = &self.table_fields {
            reject_ambiguous_names(&columns, table_fields)?;
            reject_declared_type_conflicts(&columns, table_fields)?;
        }
        Ok(columns)
    }

    /// Plans the columns of the table, or the fields of one struct.
    fn plan_fields(
        &self,
        fields: Vec<&(String, InferredSchema)>,
        existing_fields: Option<&Fields>,
        declared_columns: &[DeclaredColumn],
    ) -> Vec<PlannedColumn> {
        let keys: Vec<_> = fields.iter().map(|(key, _)| key.as_str()).collect();
        let preferred_names = match self.table_fields {
            Some(_) => names::assign_glue_names(&keys, existing_fields),
            None => keys.into_iter().map(names::to_default_name).collect(),
        };
        let mut unique_names = UniqueNames::default();
        let mut columns = Vec::with_capacity(fields.len());
        for ((key, schema), name) in fields.into_iter().zip(preferred_names) {
            let name = if name.is_empty() { format!("column_{}", columns.len() + 1) } else { name };
            let name = unique_names.allocate_name(&name);
            let declared_type = (declared_columns.iter())
                .find(|column| matches_declared_name(&column.name, key))
                .map(|column| (&column.data_type, TypeOrigin::Declared));
            let existing_type = existing_fields
                .and_then(|fields| fields.find(&name))
                .map(|(_, field)| (field.data_type(), TypeOrigin::ExistingTable));
            columns.push(self.plan_column(key, name, schema, declared_type.or(existing_type)));
        }
        columns
    }

    /// Plans one column. `fixed_type` overrides the type that `schema` implies.
    fn plan_column(
        &self,
        key: &str,
        name: String,
        schema: &InferredSchema,
        fixed_type: Option<(&DataType, TypeOrigin)>,
    ) -> PlannedColumn {
        let origin = fixed_type.map_or(TypeOrigin::Inferred, |(_, origin)| origin);
        let plan_struct = |existing_fields: Option<&Fields>| {
            let mut children = self.plan_fields(schema.fields.iter().collect(), existing_fields, &[]);
            // Parquet cannot store a struct without fields, so keep the table's first field.
            if children.is_empty()
                && let Some(first) = existing_fields.and_then(|fields| fields.first())
            {
                let fixed_type = Some((first.data_type(), origin));
                children.push(self.plan_column(first.name(), first.name().clone(), &Default::default(), fixed_type));
            }
            (DataType::Struct(children.iter().map(|child| child.field.clone()).collect()), children)
        };
        let plan_list = |existing_item_type: Option<&DataType>| {
            let item_schema = schema.items.as_deref().cloned().unwrap_or_default();
            let fixed_type = existing_item_type.map(|data_type| (data_type, origin));
            let item = self.plan_column(key, "element".into(), &item_schema, fixed_type);
            (DataType::List(Arc::new(item.field.clone())), vec![item])
        };
        let scalar_type = schema.stats.infer_scalar_type();
        let (data_type, children) = match fixed_type.map(|(data_type, _)| data_type) {
            Some(DataType::Struct(fields)) => plan_struct(Some(fields)),
            Some(DataType::List(item)) => plan_list(Some(item.data_type())),
            // Glue's `timestamp` type does not specify a time zone, so use the type inferred from the values.
            Some(DataType::Timestamp(..)) if matches!(scalar_type, DataType::Timestamp(..)) => {
                (scalar_type, Vec::new())
            }
            Some(data_type) => (data_type.clone(), Vec::new()),
            None if schema.stats.kind_flags == OBJECT && !schema.fields.is_empty() => plan_struct(None),
            None if schema.stats.kind_flags == LIST => plan_list(None),
            None => (scalar_type, Vec::new()),
        };
        PlannedColumn { key: key.to_owned(), field: Field::new(name, data_type, true), origin, children }
    }
}

/// Rejects a new column with a hashed name if the table has a column with its normalized name, because that column may
/// contain earlier values of the same key.
fn reject_ambiguous_names(columns: &[PlannedColumn], existing_fields: &Fields) -> Result<(), TableError> {
    for column in columns {
        let name = column.field.name();
        if let Some((_, existing_field)) = existing_fields.find(name) {
            let mut innermost_column = column;
            while let DataType::List(_) = innermost_column.field.data_type() {
                innermost_column = &innermost_column.children[0];
            }
            reject_ambiguous_names(&innermost_column.children, &get_struct_fields(existing_field.data_type()))?;
            continue;
        }
        let normalized_name = names::to_normalized_name(&column.key);
        let is_hashed = *name == names::to_hashed_name(&column.key, &normalized_name);
        if is_hashed && existing_fields.find(&normalized_name).is_some() {
            let column = names::to_default_name(&column.key);
            return Err(TableError::AmbiguousColumnName {
                column,
                hashed_name: name.clone(),
                table_column: normalized_name,
            });
        }
    }
    Ok(())
}

/// Returns the fields of a struct, which may be inside lists, and no fields for any other type.
fn get_struct_fields(data_type: &DataType) -> Fields {
    match data_type {
        DataType::List(item) => get_struct_fields(item.data_type()),
        DataType::Struct(fields) => fields.clone(),
        _ => Fields::empty(),
    }
}

fn reject_declared_type_conflicts(columns: &[PlannedColumn], table_fields: &Fields) -> Result<(), TableError> {
    for column in columns.iter().filter(|column| column.origin == TypeOrigin::Declared) {
        let Some((_, table_field)) = table_fields.find(column.field.name()) else { continue };
        let declared_type = hive::format_unquoted_type(column.field.data_type());
        let table_type = hive::format_unquoted_type(table_field.data_type());
        if declared_type != table_type {
            return Err(TableError::SchemaConflict { column: column.field.name().clone(), declared_type, table_type });
        }
    }
    Ok(())
}

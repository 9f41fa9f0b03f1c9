//! Converts between Glue columns and Arrow fields.

use arrow::datatypes::{DataType, Field};
use aws_sdk_glue::types::Column;

use crate::schema::hive::{format_unquoted_type, parse_type};
use crate::schema::{MergePolicy, merge_types};

/// A Glue type that text cannot be converted to becomes `Null`, so that any value in that column is rejected.
pub(super) fn to_arrow_field(column: &Column) -> Field {
    Field::new(column.name().to_lowercase(), column.r#type().and_then(parse_type).unwrap_or(DataType::Null), true)
}

pub(super) fn to_glue_column(name: &str, data_type: &DataType) -> Column {
    Column::builder().name(name).r#type(format_unquoted_type(data_type)).build().expect("the name is set")
}

/// Returns `existing_columns` with `fields` merged in, or `None` if a type conflicts. Existing columns keep their
/// comments, and keep their original type string unless a field is added to a struct.
pub(super) fn merge_columns(existing_columns: &[Column], fields: &[&Field]) -> Option<Vec<Column>> {
    let mut columns = existing_columns.to_vec();
    for field in fields {
        let Some(index) = existing_columns.iter().position(|column| column.name().to_lowercase() == *field.name())
        else {
            columns.push(to_glue_column(field.name(), field.data_type()));
            continue;
        };
        let existing_field = to_arrow_field(&existing_columns[index]);
        let merged_type = merge_types(existing_field.data_type(), field.data_type(), MergePolicy::Strict).ok()?;
        if merged_type != *existing_field.data_type() {
            columns[index].r#type = Some(format_unquoted_type(&merged_type));
        }
    }
    Some(columns)
}

//! Generates an external table in Hive DDL and, if the table must store typed values as text, a view in Trino SQL that
//! casts them.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field};
use s3unpack_tables::reader::CsvLayout;
use s3unpack_tables::schema::{UniqueNames, hive};

use crate::ddl::description::{DatasetDescription, DescribedColumn, StorageFormat, TypeMismatch};
use crate::ddl::quoting::{format_list, is_unsafe_character, quote_literal, quote_with};
use crate::ddl::target::TargetTable;
use crate::error::QueryError;

const MAX_NAME_LEN: usize = 255;
const JSON_STORAGE_CLAUSE: &str = "ROW FORMAT SERDE 'org.openx.data.jsonserde.JsonSerDe'\nSTORED AS TEXTFILE";

struct AthenaColumn<'a> {
    name: String,
    /// The type in the external table.
    table_type: DataType,
    /// The inferred type of the values, which is the target of the view's cast.
    value_type: &'a DataType,
}

pub(super) fn generate_ddl(target: &TargetTable, description: &DatasetDescription) -> Result<String, QueryError> {
    check_file_paths(description)?;
    check_storage_format(description)?;
    let (columns, storage_clause) = match &description.format {
        StorageFormat::Parquet { .. } => {
            (map_columns_by_name(&description.columns, DataType::clone)?, "STORED AS PARQUET".into())
        }
        StorageFormat::Json { .. } => {
            (map_columns_by_name(&description.columns, replace_times_with_text)?, JSON_STORAGE_CLAUSE.into())
        }
        StorageFormat::Csv { layout, .. } => {
            (map_columns_by_position(layout, description), format_csv_storage_clause(layout))
        }
    };
    let table_name = target.format_name("", quote_hive_name);
    let definitions = columns.iter().map(format_column_definition).collect::<Result<Vec<_>, _>>()?;
    let mut sql = format!("CREATE EXTERNAL TABLE IF NOT EXISTS {table_name} (\n{}\n)\n", format_list(definitions));
    let partition_keys = &description.partition_keys;
    if !partition_keys.is_empty() {
        let definitions = partition_keys.iter().map(|key| format!("{} string", quote_hive_name(key)));
        sql += &format!("PARTITIONED BY (\n{}\n)\n", format_list(definitions));
    }
    sql += &format!("{storage_clause}\nLOCATION {}", quote_literal(&target.url));
    if let StorageFormat::Csv { layout, .. } = &description.format {
        sql += &format!("\nTBLPROPERTIES ('skip.header.line.count' = '{}')", layout.header_line_count);
    }
    sql += ";\n";
    if !partition_keys.is_empty() {
        sql += &format!("\n-- Run this again when there are new partitions.\nMSCK REPAIR TABLE {table_name};\n");
    }
    Ok(sql + &generate_typed_view(target, description, &columns).unwrap_or_default())
}

fn quote_hive_name(name: &str) -> String {
    quote_with(&name.to_lowercase(), "`")
}

fn quote_trino_name(name: &str) -> String {
    quote_with(&name.to_lowercase(), "\"")
}

fn format_column_definition(column: &AthenaColumn) -> Result<String, QueryError> {
    let type_name = hive::format_type(&column.table_type, &quote_hive_name).ok_or_else(|| {
        QueryError::AthenaTypeNotSupported { column: column.name.clone(), data_type: column.table_type.to_string() }
    })?;
    Ok(format!("{} {type_name}", quote_hive_name(&column.name)))
}

/// Athena reads every file under a table's location, except those with a path segment that starts with `_` or `.`.
/// Fails unless the files that Athena would read are exactly the files of the dataset.
fn check_file_paths(description: &DatasetDescription) -> Result<(), QueryError> {
    let is_skipped = |path: &str| path.split('/').any(|segment| segment.starts_with(['_', '.']));
    if let Some(path) = description.dataset.excluded_paths.iter().find(|path| !is_skipped(path)) {
        return Err(QueryError::UnrelatedFile { reader: "Athena", path: path.clone() });
    }
    match description.dataset.objects.iter().find(|object| is_skipped(&object.path)) {
        Some(object) => Err(QueryError::HiddenFile { path: object.path.clone() }),
        None => Ok(()),
    }
}

fn check_storage_format(description: &DatasetDescription) -> Result<(), QueryError> {
    match &description.format {
        StorageFormat::Parquet { type_mismatch: Some(mismatch) } => {
            let TypeMismatch { file, column, expected_type, actual_type } = mismatch.clone();
            Err(QueryError::ParquetTypeMismatch { file, column, expected_type, actual_type })
        }
        StorageFormat::Json { non_json_lines_file: Some(file), .. } => {
            Err(QueryError::NotJsonLines { file: file.clone() })
        }
        StorageFormat::Json { .. } if description.dataset.options.records.is_some() => {
            let path = description.dataset.options.records.clone().unwrap_or_default();
            Err(QueryError::RecordsPathNotSupported { path })
        }
        StorageFormat::Csv { file_with_quoted_line_break: Some(file), .. } => {
            Err(QueryError::QuotedLineBreak { file: file.clone() })
        }
        _ => Ok(()),
    }
}

/// Athena matches Parquet and JSON columns by name, so an invalid name cannot be replaced and is an error.
fn map_columns_by_name(
    columns: &[DescribedColumn],
    to_table_type: fn(&DataType) -> DataType,
) -> Result<Vec<AthenaColumn<'_>>, QueryError> {
    let fields: Vec<_> =
        columns.iter().map(|column| Field::new(column.key_path.concat(), column.data_type.clone(), true)).collect();
    if let Some((name, reason)) = find_invalid_name(fields.iter()) {
        return Err(QueryError::InvalidAthenaName { name: name.into(), reason });
    }
    let athena_columns = columns.iter().map(|column| AthenaColumn {
        name: column.name.clone(),
        table_type: to_table_type(&column.data_type),
        value_type: &column.data_type,
    });
    Ok(athena_columns.collect())
}

/// Returns a name, at any depth, that Hive's type syntax cannot express or that differs from another only in case,
/// and the reason that it is invalid.
fn find_invalid_name<'a>(mut fields: impl Iterator<Item = &'a Field>) -> Option<(&'a str, String)> {
    let mut name_by_lowercase = HashMap::new();
    let is_invalid = |character: &char| is_unsafe_character(*character) || ",:;<>".contains(*character);
    fields.find_map(|field| {
        let name = field.name().as_str();
        let reason = if name.is_empty() {
            "is empty".to_owned()
        } else if name.len() > MAX_NAME_LEN {
            format!("has {} bytes, expected at most {MAX_NAME_LEN}", name.len())
        } else if let Some(character) = name.chars().find(is_invalid) {
            format!("contains {character:?}")
        } else if let Some(other_name) = name_by_lowercase.insert(name.to_lowercase(), name) {
            format!("differs from {other_name:?} only in letter case")
        } else {
            return find_invalid_nested_name(field.data_type());
        };
        Some((name, reason))
    })
}

fn find_invalid_nested_name(data_type: &DataType) -> Option<(&str, String)> {
    match data_type {
        DataType::Struct(fields) => find_invalid_name(fields.iter().map(AsRef::as_ref)),
        DataType::List(item) | DataType::Map(item, _) => find_invalid_nested_name(item.data_type()),
        _ => None,
    }
}

/// The JSON SerDe accepts few date and timestamp formats, so the table declares those values as text.
fn replace_times_with_text(data_type: &DataType) -> DataType {
    let replace_in_field = |field: &Field| field.clone().with_data_type(replace_times_with_text(field.data_type()));
    match data_type {
        DataType::Date32 | DataType::Timestamp(..) => DataType::Utf8,
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| replace_in_field(field)).collect()),
        DataType::List(item) => DataType::List(replace_in_field(item).into()),
        _ => data_type.clone(),
    }
}

/// OpenCSVSerde is the only SerDe that supports quoting, and it fails on an empty numeric field. Every column is
/// therefore declared as text.
fn map_columns_by_position<'a>(layout: &CsvLayout, description: &'a DatasetDescription) -> Vec<AthenaColumn<'a>> {
    let mut unique_names = UniqueNames::default();
    for key in &description.partition_keys {
        unique_names.allocate_name(key);
    }
    let to_athena_column = |(index, key_path): (usize, &Vec<String>)| {
        let column = description.columns.iter().find(|column| column.key_path == *key_path);
        let identifier = column.map(|column| hive::to_identifier(&column.name)).filter(|name| !name.is_empty());
        AthenaColumn {
            name: unique_names.allocate_name(&identifier.unwrap_or_else(|| format!("column_{}", index + 1))),
            table_type: DataType::Utf8,
            value_type: column.map_or(&DataType::Utf8, |column| &column.data_type),
        }
    };
    layout.key_paths.iter().enumerate().map(to_athena_column).collect()
}

fn format_csv_storage_clause(layout: &CsvLayout) -> String {
    // The SerDe requires a quote and an escape character, so a control character is specified for each that the files
    // do not use. Its default escape character would remove every backslash.
    let properties = [
        format!("'separatorChar' = {}", quote_literal(&char::from(layout.dialect.delimiter).to_string())),
        format!("'quoteChar' = {}", if layout.dialect.has_quoting { "'\"'" } else { r"'\002'" }),
        r"'escapeChar' = '\001'".into(),
    ];
    let serde_clause = "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.OpenCSVSerde'";
    format!("{serde_clause}\nWITH SERDEPROPERTIES (\n{}\n)\nSTORED AS TEXTFILE", format_list(properties))
}

/// Returns a view that casts the typed columns that the table declares as text, or `None` if there are none. A value
/// that cannot be cast fails the query.
fn generate_typed_view(
    target: &TargetTable,
    description: &DatasetDescription,
    columns: &[AthenaColumn],
) -> Option<String> {
    let null_values = &description.dataset.options.null_value;
    let casts: Vec<_> = columns.iter().map(|column| format_cast(column, null_values)).collect();
    if casts.iter().all(Option::is_none) {
        return None;
    }
    let expressions = (columns.iter().zip(casts))
        .map(|(column, cast)| cast.unwrap_or_else(|| quote_trino_name(&column.name)))
        .chain(description.partition_keys.iter().map(|key| quote_trino_name(key)));
    let view_name = target.format_name("_typed", quote_trino_name);
    let table_name = target.format_name("", quote_trino_name);
    Some(format!("\nCREATE OR REPLACE VIEW {view_name} AS\nSELECT\n{}\nFROM {table_name};\n", format_list(expressions)))
}

/// Returns the select item that casts `column` to its value type, or `None` if it needs no cast.
fn format_cast(column: &AthenaColumn, null_values: &[String]) -> Option<String> {
    let type_name = hive::format_type(column.value_type, &quote_trino_name)?;
    if column.table_type != DataType::Utf8 || type_name == "string" {
        return None;
    }
    let column_name = quote_trino_name(&column.name);
    let text = null_values.iter().fold(format!("NULLIF(trim({column_name}), '')"), |text, null_value| {
        format!("NULLIF({text}, {})", quote_with(null_value, "'"))
    });
    let value = match column.value_type {
        DataType::Timestamp(_, Some(_)) => {
            format!("from_iso8601_timestamp(replace({text}, ' ', 'T')) AT TIME ZONE 'UTC'")
        }
        DataType::Timestamp(..) => format!("replace({text}, 'T', ' ')"),
        _ => text,
    };
    Some(format!("CAST({value} AS {type_name}) AS {column_name}"))
}

//! Generates a Snowflake stage, file format, table and auto-ingest pipe. For JSON it adds a view with flattened, typed
//! columns.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use s3unpack_archive::format;
use s3unpack_core::split_extension;
use s3unpack_tables::schema::UniqueNames;

use crate::ddl::description::{DatasetDescription, DescribedColumn, StorageFormat, WAREHOUSE_COMPRESSION_SUFFIXES};
use crate::ddl::quoting::{format_list, is_unsafe_character, quote_literal, quote_with};
use crate::ddl::target::TargetTable;
use crate::error::QueryError;

/// Snowflake's limit of 255 characters per name, minus space for a suffix that makes the name unique.
const MAX_NAME_CHAR_COUNT: usize = 245;
/// The `VARIANT` column in which the table stores each JSON record.
const RECORD_COLUMN: &str = "\"RECORD\"";

/// A column of the table or the view, and the expression that computes it.
struct SnowflakeColumn {
    quoted_name: String,
    type_name: String,
    expression: String,
}

impl SnowflakeColumn {
    fn new(name: &str, data_type: &DataType, expression: String, unique_names: &mut UniqueNames) -> Self {
        let name: String = name.replace(is_unsafe_character, "_").chars().take(MAX_NAME_CHAR_COUNT).collect();
        let quoted_name = quote_with(&unique_names.allocate_name(&name), "\"");
        Self { quoted_name, type_name: format_type(data_type), expression }
    }
}

pub(super) fn generate_ddl(
    target: &TargetTable,
    description: &DatasetDescription,
    integration: &str,
) -> Result<String, QueryError> {
    let mut unique_names = UniqueNames::default();
    let mut data_columns = Vec::new();
    for column in &description.columns {
        let expression = format_data_expression(column, description);
        data_columns.push(SnowflakeColumn::new(&column.name, &column.data_type, expression, &mut unique_names));
    }
    let mut path_columns = Vec::new();
    for key in &description.partition_keys {
        let expression = format!("SPLIT_PART(SPLIT_PART('/' || METADATA$FILENAME, '/{key}=', 2), '/', 1)");
        path_columns.push(SnowflakeColumn::new(key, &DataType::Utf8, expression, &mut unique_names));
    }
    path_columns.push(SnowflakeColumn::new("_FILE", &DataType::Utf8, "METADATA$FILENAME".into(), &mut unique_names));

    if !matches!(description.format, StorageFormat::Json { .. }) {
        let table_columns: Vec<_> = data_columns.iter().chain(&path_columns).collect();
        return generate_load_statements(target, description, integration, &table_columns);
    }
    let record_column =
        SnowflakeColumn { quoted_name: RECORD_COLUMN.into(), type_name: "VARIANT".into(), expression: "$1".into() };
    let table_columns: Vec<_> = std::iter::once(&record_column).chain(&path_columns).collect();
    let load_statements = generate_load_statements(target, description, integration, &table_columns)?;
    Ok(load_statements + &generate_flat_view(target, description, &data_columns, &path_columns))
}

fn generate_load_statements(
    target: &TargetTable,
    description: &DatasetDescription,
    integration: &str,
    columns: &[&SnowflakeColumn],
) -> Result<String, QueryError> {
    let [table, stage, file_format, pipe] =
        ["", "_stage", "_format", "_pipe"].map(|suffix| target.format_name(suffix, quote_object_name));
    Ok(format!(
        "CREATE STAGE IF NOT EXISTS {stage}\n  URL = {url}\n  STORAGE_INTEGRATION = {integration};\n\n\
         CREATE FILE FORMAT IF NOT EXISTS {file_format}\n  {format_options};\n\n\
         CREATE TABLE IF NOT EXISTS {table} (\n{definitions}\n);\n\n\
         -- Send the bucket's ObjectCreated events to the queue that SHOW PIPES lists as notification_channel.\n\
         -- The pattern matches the data files in every directory except _s3unpack/.\n\
         CREATE PIPE IF NOT EXISTS {pipe} AUTO_INGEST = TRUE AS\n\
         COPY INTO {table}\nFROM (SELECT\n{expressions}\nFROM @{stage})\n\
         PATTERN = {pattern}\nFILE_FORMAT = (FORMAT_NAME = {format_name});\n\n\
         -- Loads the files of the last 7 days. For older files, run the COPY INTO above once instead.\n\
         ALTER PIPE {pipe} REFRESH;\n",
        url = quote_literal(&target.url),
        integration = quote_object_name(integration),
        format_options = build_file_format_options(description).join("\n  "),
        definitions = format_list(columns.iter().map(|column| format!("{} {}", column.quoted_name, column.type_name))),
        expressions = format_list(columns.iter().map(|column| column.expression.clone())),
        pattern = quote_literal(&build_path_pattern(description)?),
        format_name = quote_literal(&file_format),
    ))
}

fn generate_flat_view(
    target: &TargetTable,
    description: &DatasetDescription,
    data_columns: &[SnowflakeColumn],
    path_columns: &[SnowflakeColumn],
) -> String {
    let select_items = (data_columns.iter())
        .map(|column| format!("{} AS {}", column.expression, column.quoted_name))
        .chain(path_columns.iter().map(|column| column.quoted_name.clone()));
    let flatten_clause = match &description.dataset.options.records {
        Some(path) => {
            format!(", LATERAL FLATTEN(INPUT => {}) AS item", format_path_access(RECORD_COLUMN, path.split('.')))
        }
        None => String::new(),
    };
    let view = target.format_name("_flat", quote_object_name);
    let table = target.format_name("", quote_object_name);
    format!(
        "\nCREATE OR REPLACE VIEW {view} AS\nSELECT\n{}\nFROM {table}{flatten_clause};\n",
        format_list(select_items)
    )
}

/// A simple name is converted to uppercase, so that later queries can refer to it without quotes.
fn quote_object_name(name: &str) -> String {
    let is_simple = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    quote_with(&if is_simple { name.to_ascii_uppercase() } else { name.into() }, "\"")
}

/// Returns the expression that extracts `column` from a staged row or, for JSON, from a row of the table.
fn format_data_expression(column: &DescribedColumn, description: &DatasetDescription) -> String {
    let record = match &description.format {
        StorageFormat::Csv { layout, .. } => {
            let field_index = layout.key_paths.iter().take_while(|key_path| **key_path != column.key_path).count();
            return format!("${}", field_index + 1);
        }
        StorageFormat::Parquet { .. } => "$1",
        StorageFormat::Json { .. } if description.dataset.options.records.is_some() => "item.value",
        StorageFormat::Json { .. } => RECORD_COLUMN,
    };
    let value = format_path_access(record, column.key_path.iter().map(String::as_str));
    format!("{value}::{}", format_type(&column.data_type))
}

fn format_path_access<'a>(record: &str, keys: impl Iterator<Item = &'a str>) -> String {
    keys.fold(record.into(), |expression, key| format!("{expression}[{}]", quote_literal(key)))
}

fn format_type(data_type: &DataType) -> String {
    use DataType::*;
    let type_name = match data_type {
        Boolean => "BOOLEAN",
        _ if data_type.is_integer() => "BIGINT",
        _ if data_type.is_floating() => "DOUBLE",
        Decimal32(precision, scale) | Decimal64(precision, scale) | Decimal128(precision, scale) => {
            return format!("NUMBER({precision}, {scale})");
        }
        Utf8 => "VARCHAR",
        Binary | FixedSizeBinary(_) => "BINARY",
        Date32 | Date64 => "DATE",
        Time32(_) | Time64(_) => "TIME",
        Timestamp(_, None) => "TIMESTAMP_NTZ",
        Timestamp(_, Some(_)) => "TIMESTAMP_TZ",
        _ => "VARIANT",
    };
    type_name.into()
}

fn build_file_format_options(description: &DatasetDescription) -> Vec<String> {
    let format_flag = |name: &str, is_enabled: bool| format!("{name} = {}", if is_enabled { "TRUE" } else { "FALSE" });
    match &description.format {
        StorageFormat::Parquet { .. } => {
            vec!["TYPE = PARQUET".into(), format_flag("USE_LOGICAL_TYPE", true), format_flag("BINARY_AS_TEXT", false)]
        }
        StorageFormat::Json { has_arrays, .. } => {
            vec!["TYPE = JSON".into(), format_flag("STRIP_OUTER_ARRAY", *has_arrays)]
        }
        StorageFormat::Csv { layout, .. } => {
            let dialect = layout.dialect;
            let null_values = description.dataset.options.null_value.iter();
            let null_literals: String = null_values.map(|value| format!(", {}", quote_literal(value))).collect();
            vec![
                "TYPE = CSV".into(),
                format!("FIELD_DELIMITER = {}", quote_literal(&char::from(dialect.delimiter).to_string())),
                format!("FIELD_OPTIONALLY_ENCLOSED_BY = {}", if dialect.has_quoting { "'\"'" } else { "NONE" }),
                // By default a backslash escapes the next character, and `\N` is null.
                "ESCAPE_UNENCLOSED_FIELD = NONE".into(),
                format!("NULL_IF = (''{null_literals})"),
                format!("SKIP_HEADER = {}", layout.header_line_count),
                format_flag("SKIP_BLANK_LINES", true),
                format_flag("TRIM_SPACE", dialect.skips_initial_space),
            ]
        }
    }
}

/// Returns the regular expression for paths that have one of the table's suffixes, compressed or not, and are neither
/// hidden nor s3unpack's state. Fails if it would also match a file that is not part of the table.
fn build_path_pattern(description: &DatasetDescription) -> Result<String, QueryError> {
    let mut suffixes = BTreeSet::new();
    for object in &description.dataset.objects {
        let suffix = get_format_suffix(&object.path);
        if suffix.is_empty() || !suffix.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(QueryError::MissingSuffix { path: object.path.clone() });
        }
        suffixes.insert(suffix);
    }
    let is_hidden = |path: &str| path.rsplit('/').next().is_some_and(|name| name.starts_with('.'));
    let mut excluded_paths = description.dataset.excluded_paths.iter();
    if let Some(path) = excluded_paths.find(|path| suffixes.contains(&get_format_suffix(path)) && !is_hidden(path)) {
        return Err(QueryError::UnrelatedFile { reader: "the Snowflake pipe", path: path.clone() });
    }
    Ok(format!(
        "({directory}/)*[^./][^/]*[.]({suffixes})([.]({compression_suffixes}))?",
        directory = build_segment_pattern_excluding("_s3unpack"),
        suffixes = Vec::from_iter(suffixes).join("|"),
        compression_suffixes = WAREHOUSE_COMPRESSION_SUFFIXES.join("|"),
    ))
}

/// Returns `csv` for both `a.csv` and `a.csv.gz`.
fn get_format_suffix(path: &str) -> String {
    split_extension(&format::get_stream_name(path)).1.trim_start_matches('.').to_owned()
}

/// Returns a regular expression for any path segment except `name`. Snowflake documents POSIX syntax, which has no
/// negative lookahead, so the expression lists each position at which a segment can differ from `name`.
fn build_segment_pattern_excluding(name: &str) -> String {
    (name.chars().rev()).fold("[^/]+".into(), |suffix_pattern, character| {
        format!("([^{character}/][^/]*|{character}{suffix_pattern})?")
    })
}

//! Determines the format, columns and partition keys of the files under a prefix, and rejects files that neither Athena
//! nor Snowflake can read.

use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use futures_util::TryStreamExt;
use s3unpack_archive::format;
use s3unpack_core::{Result, split_extension};
use s3unpack_tables::reader::CsvLayout;
use s3unpack_tables::schema::{InferredSchema, hive};

use crate::dataset::parquet::{ParquetObject, get_effective_fields, get_stored_fields, read_footers};
use crate::dataset::{Dataset, DatasetObject, FileFormat, UnionSchema};
use crate::ddl::text_file::summarize_text_file;
use crate::error::QueryError;

/// The compression suffixes that both Athena and Snowflake decompress.
pub(super) const WAREHOUSE_COMPRESSION_SUFFIXES: [&str; 3] = ["gz", "bz2", "zst"];

pub(super) struct DatasetDescription {
    pub dataset: Arc<Dataset>,
    pub format: StorageFormat,
    pub columns: Vec<DescribedColumn>,
    /// The keys of the leading `key=value` directories that all files share, outermost first.
    pub partition_keys: Vec<String>,
}

/// The format of the files. An optional field identifies the first file that Snowflake can read but Athena cannot.
pub(super) enum StorageFormat {
    Csv { layout: CsvLayout, file_with_quoted_line_break: Option<String> },
    Json { has_arrays: bool, non_json_lines_file: Option<String> },
    Parquet { type_mismatch: Option<TypeMismatch> },
}

/// A Parquet column whose type in one file differs from the table's.
#[derive(Clone)]
pub(super) struct TypeMismatch {
    pub file: String,
    pub column: String,
    pub expected_type: String,
    pub actual_type: String,
}

pub(super) struct DescribedColumn {
    pub name: String,
    pub data_type: DataType,
    /// The path of keys from a record's root to the column's value.
    pub key_path: Vec<String>,
}

impl DatasetDescription {
    pub async fn from_dataset(mut dataset: Dataset) -> Result<Self> {
        if let Some(object) = dataset.objects.iter().find(|object| object.is_named) {
            return Err(QueryError::ExpectedPrefix { location: object.location.to_string() }.into());
        }
        for object in std::mem::take(&mut dataset.objects) {
            if let Some(format) = dataset.get_object_format(&object) {
                check_warehouse_support(&object, format)?;
                dataset.objects.push(object);
            } else {
                dataset.emit_warning(&format!("skipped {}, an archive that has not been expanded", object.path));
                dataset.excluded_paths.push(object.path);
            }
        }
        if dataset.objects.is_empty() {
            return Err(dataset.create_no_files_error());
        }
        for object in &dataset.objects {
            if let Some(format) = dataset.get_object_format(object) {
                dataset.check_file_format(format, &object.path)?;
            }
        }
        let dataset = Arc::new(dataset);
        let (format, columns) = match dataset.get_parquet_objects() {
            Some(objects) => describe_parquet_files(&objects).await?,
            None => describe_text_files(&dataset).await?,
        };
        if columns.is_empty() {
            return Err(QueryError::NoColumns { selection: dataset.selection.to_string() }.into());
        }
        let partition_keys = find_partition_keys(&dataset.objects, &columns);
        Ok(Self { dataset, format, columns, partition_keys })
    }
}

fn check_warehouse_support(object: &DatasetObject, file_format: FileFormat) -> Result<(), QueryError> {
    let suffix = split_extension(&object.path).1.trim_start_matches('.');
    match file_format {
        FileFormat::Avro => Err(QueryError::AvroNotSupported { file: object.location.to_string() }),
        _ if !format::has_archive_suffix(&object.path) => Ok(()),
        FileFormat::Text(_) if WAREHOUSE_COMPRESSION_SUFFIXES.contains(&suffix) => Ok(()),
        _ => Err(QueryError::CompressionNotSupported {
            file: object.location.to_string(),
            suffix: suffix.into(),
            expected: if file_format == FileFormat::Parquet { ".parquet" } else { ".gz, .bz2 or .zst" },
        }),
    }
}

async fn describe_parquet_files(objects: &[ParquetObject<'_>]) -> Result<(StorageFormat, Vec<DescribedColumn>)> {
    let mut footers = read_footers(objects);
    let mut union_schema = UnionSchema::default();
    // The first file of each run of files with the same schema.
    let mut file_schemas: Vec<(String, Fields)> = Vec::new();
    while let Some((file_name, footer)) = footers.try_next().await? {
        union_schema.add_file(&file_name, &get_effective_fields(&footer)?)?;
        let fields = get_stored_fields(&footer)?;
        if file_schemas.last().is_none_or(|(_, previous_fields)| *previous_fields != fields) {
            file_schemas.push((file_name, fields));
        }
    }
    let schema = union_schema.to_arrow_schema();
    let type_mismatch =
        file_schemas.iter().find_map(|(file_name, fields)| find_type_mismatch(file_name, fields, schema.fields()));
    let columns = schema.fields().iter().map(|field| DescribedColumn {
        name: field.name().clone(),
        data_type: field.data_type().clone(),
        key_path: vec![field.name().clone()],
    });
    Ok((StorageFormat::Parquet { type_mismatch }, columns.collect()))
}

/// Returns a column of a file that Athena cannot read as the table's type. Athena accepts missing columns, narrower
/// integers and any timestamp unit.
fn find_type_mismatch(file_name: &str, file_fields: &Fields, table_fields: &Fields) -> Option<TypeMismatch> {
    file_fields.iter().find_map(|field| {
        let (_, table_field) = table_fields.find(field.name())?;
        (!is_readable_as(field.data_type(), table_field.data_type())).then(|| TypeMismatch {
            file: file_name.into(),
            column: field.name().clone(),
            expected_type: table_field.data_type().to_string(),
            actual_type: field.data_type().to_string(),
        })
    })
}

fn is_readable_as(file_type: &DataType, table_type: &DataType) -> bool {
    match (file_type, table_type) {
        (DataType::Struct(file_fields), DataType::Struct(table_fields)) => file_fields.iter().all(|field| {
            (table_fields.find(field.name()))
                .is_none_or(|(_, table_field)| is_readable_as(field.data_type(), table_field.data_type()))
        }),
        (DataType::List(file_item), DataType::List(table_item)) => {
            is_readable_as(file_item.data_type(), table_item.data_type())
        }
        (DataType::Timestamp(..), DataType::Timestamp(..)) | (DataType::Null, _) => true,
        _ => file_type == table_type || (file_type.is_integer() && table_type.is_integer()),
    }
}

async fn describe_text_files(dataset: &Arc<Dataset>) -> Result<(StorageFormat, Vec<DescribedColumn>)> {
    let files: Vec<_> = dataset.visit_all_objects(summarize_text_file).await?.into_iter().flatten().collect();
    let mut schema = InferredSchema::default();
    for file in &files {
        schema.merge(&file.schema);
    }
    if let Some([first_key, second_key]) = schema.find_nested_case_collision() {
        return Err(QueryError::NestedKeyCollision { first_key, second_key }.into());
    }
    let arrow_schema = schema.to_arrow_schema(&dataset.options)?;
    let columns = (arrow_schema.fields().iter().zip(schema.to_key_paths(&dataset.options)?))
        .map(|(field, key_path)| DescribedColumn {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            key_path,
        })
        .collect();
    let multi_line_file = files.iter().find(|file| !file.has_one_record_per_line).map(|file| file.name.clone());
    let mut csv_layouts = (files.iter())
        .filter_map(|file| Some((&file.name, file.csv_layout.as_ref()?)))
        .filter(|(_, layout)| !layout.key_paths.is_empty());
    let Some((first_file, layout)) = csv_layouts.next() else {
        let has_arrays = files.iter().any(|file| file.is_json_array);
        return Ok((StorageFormat::Json { has_arrays, non_json_lines_file: multi_line_file }, columns));
    };
    if let Some((file, other_layout)) = csv_layouts.find(|(_, other_layout)| *other_layout != layout) {
        let (difference, [expected, actual]) = describe_layout_difference([layout, other_layout]);
        let (file, first_file) = (file.clone(), first_file.clone());
        return Err(QueryError::CsvLayoutMismatch { file, first_file, difference, expected, actual }.into());
    }
    if layout.dialect.newline != b'\n' {
        return Err(QueryError::CrLineEndings { file: first_file.clone() }.into());
    }
    Ok((StorageFormat::Csv { layout: layout.clone(), file_with_quoted_line_break: multi_line_file }, columns))
}

/// Returns the first property in which two unequal `layouts` differ, and its value in each.
fn describe_layout_difference(layouts: [&CsvLayout; 2]) -> (&'static str, [String; 2]) {
    let [left, right] = layouts;
    let format_byte = |byte: u8| format!("{:?}", char::from(byte));
    if left.key_paths != right.key_paths {
        ("different columns", layouts.map(|layout| format!("{:?}", layout.key_paths.concat())))
    } else if left.dialect.delimiter != right.dialect.delimiter {
        ("a different CSV delimiter", layouts.map(|layout| format_byte(layout.dialect.delimiter)))
    } else if left.dialect.newline != right.dialect.newline {
        ("a different line terminator", layouts.map(|layout| format_byte(layout.dialect.newline)))
    } else if left.header_line_count != right.header_line_count {
        ("a different header line count", layouts.map(|layout| layout.header_line_count.to_string()))
    } else {
        // `has_quoting` depends only on `--no-quotes`, so the remaining property is `skips_initial_space`.
        let format_padding = |is_padded: bool| String::from(if is_padded { "leading spaces" } else { "none" });
        ("different field padding", layouts.map(|layout| format_padding(layout.dialect.skips_initial_space)))
    }
}

/// Returns the leading partition keys that all `objects` share, up to the first that is not a lowercase identifier, is
/// repeated, or is the name of a column.
fn find_partition_keys(objects: &[DatasetObject], columns: &[DescribedColumn]) -> Vec<String> {
    let get_leading_keys = |object: &DatasetObject| -> Vec<String> {
        object.parse_partition_segments().map_while(|segment| segment.map(|(key, _)| key.to_owned())).collect()
    };
    let mut common_keys = objects.first().map(get_leading_keys).unwrap_or_default();
    for object in objects {
        let key_pairs = common_keys.iter().zip(get_leading_keys(object));
        common_keys.truncate(key_pairs.take_while(|(common_key, key)| *common_key == key).count());
    }
    let is_usable = |(index, key): &(usize, &String)| {
        key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
            && !common_keys[..*index].contains(key)
            && !columns.iter().any(|column| hive::to_identifier(&column.name) == **key)
    };
    common_keys.truncate(common_keys.iter().enumerate().take_while(is_usable).count());
    common_keys
}

//! Reads the schemas of Parquet objects from their footers, with range requests.

use arrow::datatypes::{DataType, Fields};
use futures_util::{Stream, StreamExt, stream};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use s3unpack_archive::format;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::ObjectReader;

use crate::dataset::discovery::{Dataset, MAX_CONCURRENT_READS};
use crate::dataset::file::FileFormat;
use crate::dataset::selection::DatasetObject;
use crate::error::QueryError;

/// The length of the first suffix read. Most footers are shorter, so they need only one request.
pub(crate) const FOOTER_PREFETCH_LEN: u64 = 64 << 10;

/// An uncompressed Parquet object that supports range requests.
pub(crate) struct ParquetObject<'a> {
    pub object: &'a DatasetObject,
    pub reader: &'a ObjectReader,
}

impl Dataset {
    /// Returns every object as a [`ParquetObject`], or `None` if any object is not uncompressed Parquet with range
    /// support.
    pub fn get_parquet_objects(&self) -> Option<Vec<ParquetObject<'_>>> {
        let is_uncompressed_parquet = |object: &DatasetObject| {
            self.get_object_format(object) == Some(FileFormat::Parquet) && !format::has_archive_suffix(&object.path)
        };
        (self.objects.iter())
            .map(|object| {
                let reader = object.reader.as_ref().filter(|_| is_uncompressed_parquet(object))?;
                Some(ParquetObject { object, reader })
            })
            .collect()
    }
}

/// Yields the location and footer of each object, in order.
pub(crate) fn read_footers(
    objects: &[ParquetObject<'_>],
) -> impl Stream<Item = Result<(String, ParquetMetaData)>> + use<> {
    let readers: Vec<_> = objects
        .iter()
        .map(|ParquetObject { object, reader }| (object.location.to_string(), (*reader).clone()))
        .collect();
    let requests = stream::iter(readers).map(|(file_name, reader)| async move {
        let footer = read_footer(&reader).await.map_err(|error| error.with_context(&file_name))?;
        Ok((file_name, footer))
    });
    requests.buffered(MAX_CONCURRENT_READS)
}

async fn read_footer(reader: &ObjectReader) -> Result<ParquetMetaData> {
    let object_size = reader.size;
    let mut suffix = reader.read(object_size.saturating_sub(FOOTER_PREFETCH_LEN)..object_size).await?;
    let footer_len = (suffix.last_chunk())
        .and_then(|last_bytes| FooterTail::try_new(last_bytes).ok())
        .map(|footer_tail| footer_tail.metadata_length() + FOOTER_SIZE)
        .ok_or(QueryError::MissingParquetFooter { file_size: object_size })?;
    if footer_len as u64 > object_size {
        return Err(QueryError::ParquetFooterTooLong { footer_len, file_size: object_size }.into());
    }
    if footer_len > suffix.len() {
        suffix = reader.read(object_size - footer_len as u64..object_size).await?;
    }
    ParquetMetaDataReader::decode_metadata(&suffix[suffix.len() - footer_len..suffix.len() - FOOTER_SIZE])
        .map_err(|error| Error::from_source(ErrorKind::Corrupt, error))
}

/// Returns a file's columns in their Parquet types. Arrow metadata is ignored, as other readers ignore it.
pub(crate) fn get_stored_fields(footer: &ParquetMetaData) -> Result<Fields> {
    let schema = parquet_to_arrow_schema(footer.file_metadata().schema_descr(), None);
    Ok(schema.map_err(|error| Error::from_source(ErrorKind::Corrupt, error))?.fields)
}

/// Like [`get_stored_fields`], but a text column with only nulls has type `Null`. Writers default to `Utf8` for an
/// all-null column, and that default must not override the column's type in other files.
pub(crate) fn get_effective_fields(footer: &ParquetMetaData) -> Result<Fields> {
    let schema_descriptor = footer.file_metadata().schema_descr();
    let has_only_nulls = |leaf_index: usize| {
        let get_null_count = |row_group: &RowGroupMetaData| row_group.column(leaf_index).statistics()?.null_count_opt();
        footer.row_groups().iter().all(|row_group| get_null_count(row_group) == Some(row_group.num_rows() as u64))
    };
    let mut fields = get_stored_fields(footer)?.to_vec();
    for leaf_index in (0..schema_descriptor.num_columns()).filter(|leaf_index| has_only_nulls(*leaf_index)) {
        if let Some(field) = fields.get_mut(schema_descriptor.get_column_root_idx(leaf_index))
            && *field.data_type() == DataType::Utf8
        {
            *field = field.as_ref().clone().with_data_type(DataType::Null).into();
        }
    }
    Ok(fields.into())
}

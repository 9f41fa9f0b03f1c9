//! The table provider for Parquet objects. DataFusion selects the row groups and columns, and their bytes are fetched
//! through s3unpack's stores.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::object_store::{OBJECT_STORE_COALESCE_DEFAULT, coalesce_ranges};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use s3unpack_core::Result;
use s3unpack_store::ObjectReader;

use crate::dataset::UnionSchema;
use crate::dataset::parquet::{FOOTER_PREFETCH_LEN, ParquetObject, get_effective_fields, read_footers};
use crate::query::embedded::path_columns::PathColumns;

#[derive(Debug)]
pub(super) struct ParquetTable {
    schema: TableSchema,
    files: Vec<PartitionedFile>,
    row_count: usize,
}

impl ParquetTable {
    /// Reads the footer of every object, because any file may add or widen a column.
    pub async fn open(objects: &[ParquetObject<'_>], file_column: Option<&str>) -> Result<Self> {
        let mut footers = read_footers(objects);
        let mut union_schema = UnionSchema::default();
        let mut row_count = 0_usize;
        while let Some((file_name, footer)) = footers.try_next().await? {
            let fields = get_effective_fields(&footer).map_err(|error| error.with_context(&file_name))?;
            union_schema.add_file(&file_name, &fields)?;
            row_count = row_count.saturating_add(footer.file_metadata().num_rows() as usize);
        }
        let file_schema = union_schema.to_arrow_schema();
        let path_columns = PathColumns::new(objects.iter().map(|file| file.object), &file_schema, file_column)?;
        let files = objects.iter().map(|&ParquetObject { object, reader }| {
            PartitionedFile::new(&*object.path, reader.size)
                .with_partition_values(path_columns.get_values(object, &object.location.to_string()))
                .with_extension(ParquetRangeReader(reader.clone()))
        });
        let schema =
            TableSchema::builder(file_schema).with_table_partition_cols(path_columns.to_fields().collect::<Vec<_>>());
        Ok(Self { schema: schema.build(), files: files.collect(), row_count })
    }
}

#[async_trait]
impl TableProvider for ParquetTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.schema.table_schema())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// The filters are ignored here, because the physical optimizer pushes them down to the source.
    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let source =
            ParquetSource::new(self.schema.clone()).with_parquet_file_reader_factory(Arc::new(RangeReaderFactory));
        // The URL must refer to a registered object store, but `RangeReaderFactory` never uses that store.
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
            .with_file_group(FileGroup::new(self.files.clone()))
            .with_statistics(Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(self.row_count)))
            .with_projection_indices(projection.map(<[usize]>::to_vec))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

/// Returns the [`ParquetRangeReader`] that is attached to each file as an extension.
#[derive(Debug)]
struct RangeReaderFactory;

impl ParquetFileReaderFactory for RangeReaderFactory {
    fn create_reader(
        &self,
        _: usize,
        file: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> datafusion::error::Result<Box<dyn AsyncFileReader + Send>> {
        let reader =
            file.extension::<ParquetRangeReader>().expect("ParquetTable::open attaches a reader to every file");
        Ok(Box::new(reader.clone()))
    }
}

#[derive(Clone)]
struct ParquetRangeReader(ObjectReader);

impl fmt::Debug for ParquetRangeReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ParquetRangeReader")
    }
}

impl ParquetRangeReader {
    fn read_range(&self, range: Range<u64>) -> impl Future<Output = Result<Bytes, ParquetError>> {
        self.0.read(range).map_err(|error| ParquetError::External(Box::new(error)))
    }
}

impl AsyncFileReader for ParquetRangeReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        self.read_range(range).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        let reader = &*self;
        async move { coalesce_ranges(&ranges, |range| reader.read_range(range), OBJECT_STORE_COALESCE_DEFAULT).await }
            .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let mut metadata_reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(FOOTER_PREFETCH_LEN as usize));
        if let Some(options) = options {
            metadata_reader = metadata_reader
                .with_column_index_policy(options.column_index_policy())
                .with_offset_index_policy(options.offset_index_policy());
        }
        let object_size = self.0.size;
        metadata_reader.load_and_finish(self, object_size).map_ok(Arc::new).boxed()
    }
}

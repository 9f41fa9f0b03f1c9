//! The table provider for files that must be read sequentially: CSV, JSON, Avro, and Parquet inside archives.
//!
//! Rows are delivered in the order of the files. Small objects are prefetched concurrently into bounded buffers.
//!
//! Parsing reserves its memory from the engine's budget only if the statement has a single scan. A scan retains its
//! reservations while it waits for DataFusion to consume its rows, and DataFusion may be waiting for another scan. Two
//! scans that shared the budget could therefore deadlock, or fail with `MemoryContention` after delivering rows.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Fields, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::{RecordBatchReceiverStreamBuilder, RecordBatchStreamAdapter};
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, stream};
use s3unpack_archive::codec::UnlimitedResources;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_tables::reader::ReadOutcome;
use s3unpack_tables::schema::InferredSchema;
use tokio::sync::{RwLock, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::dataset::{DataFile, Dataset, DatasetObject, FileFormat, MAX_CONCURRENT_READS};
use crate::error::QueryError;
use crate::query::embedded::binary_file::read_binary_rows;
use crate::query::embedded::error::to_datafusion_error;
use crate::query::embedded::path_columns::PathColumns;
use crate::query::embedded::source::{SourceTable, merge_file_schema};

/// The maximum total size of one prefetched object's batches. An object that exceeds it is read again, in order.
const MAX_PREFETCH_BYTES: usize = 4 << 20;

type BatchSender = mpsc::Sender<datafusion::error::Result<RecordBatch>>;

#[derive(Clone)]
pub(super) struct SequentialTable {
    source: Arc<SourceTable>,
    /// The columns of the files, followed by the path columns.
    schema: SchemaRef,
    file_column_count: usize,
    /// Empty unless the files are CSV or JSON.
    inferred_schema: Arc<InferredSchema>,
    path_columns: Arc<PathColumns>,
    /// The number of scans of any `SequentialTable` in the plan of the current statement.
    scan_count: Arc<AtomicUsize>,
}

impl SequentialTable {
    pub fn new(
        source: Arc<SourceTable>,
        file_schema: &Schema,
        inferred_schema: InferredSchema,
        scan_count: Arc<AtomicUsize>,
    ) -> Result<Self> {
        let path_columns = PathColumns::new(source.dataset.objects.iter(), file_schema, source.file_column.as_deref())?;
        let fields: Fields = file_schema.fields().iter().cloned().chain(path_columns.to_fields()).collect();
        Ok(Self {
            source,
            schema: Arc::new(Schema::new(fields)),
            file_column_count: file_schema.fields().len(),
            inferred_schema: Arc::new(inferred_schema),
            path_columns: Arc::new(path_columns),
            scan_count,
        })
    }
}

impl fmt::Debug for SequentialTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.name.fmt(f)
    }
}

#[async_trait]
impl TableProvider for SequentialTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.scan_count.fetch_add(1, Ordering::Relaxed);
        let projection = projection.map_or_else(|| (0..self.schema.fields().len()).collect(), <[usize]>::to_vec);
        let schema = Arc::new(self.schema.project(&projection)?);
        let scan = TableScan { table: self.clone(), projection, schema: Arc::clone(&schema) };
        Ok(Arc::new(StreamingTableExec::try_new(schema, vec![Arc::new(scan)], None, [], false, limit)?))
    }
}

#[derive(Clone, Debug)]
struct TableScan {
    table: SequentialTable,
    projection: Vec<usize>,
    /// The projected schema.
    schema: SchemaRef,
}

impl PartitionStream for TableScan {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Reading starts at the first poll, so that the second table of a join reserves no memory while it waits.
    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let scan = Arc::new(self.clone());
        let start_scan = async move {
            let mut builder = RecordBatchReceiverStreamBuilder::new(Arc::clone(&scan.schema), 2);
            let sender = builder.tx();
            builder.spawn(async move { scan.send_all_batches(sender).await.map_err(to_datafusion_error) });
            builder.build()
        };
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream::once(start_scan).flatten()))
    }
}

impl TableScan {
    /// Sends the rows of every object to `sender`. After a type mismatch, it only infers the schema of the remaining
    /// files, so that one retry of the script suffices. It then records the widened schema and returns `SchemaWidened`.
    async fn send_all_batches(self: Arc<Self>, sender: BatchSender) -> Result<()> {
        let source = &self.table.source;
        let mut widened_schema: Option<InferredSchema> = None;
        // Prefetches acquire this lock in shared mode. An in-order read acquires it exclusively, because that read
        // cannot be retried after `MemoryContention` with a prefetch.
        let memory_lock = Arc::new(RwLock::new(()));
        let object_groups: Vec<_> = source.dataset.group_objects().collect();
        for objects in object_groups {
            let mut prefetched_objects = self.prefetch_objects(objects, &memory_lock);
            for object in objects {
                let object_scan = match prefetched_objects.next().await.flatten() {
                    Some(object_scan) => object_scan,
                    None => {
                        let _exclusive_guard = memory_lock.write().await;
                        self.read_object(object, Some(sender.clone()), widened_schema.clone()).await?
                    }
                };
                if widened_schema.is_none() {
                    for batch in object_scan.buffered_batches {
                        sender.send(Ok(batch)).await.map_err(|_| QueryError::Interrupted)?;
                    }
                }
                if let Some(schema) = object_scan.widened_schema {
                    widened_schema.get_or_insert_default().merge(&schema);
                }
            }
        }
        let Some(schema) = widened_schema else { return Ok(()) };
        source.record_widened_schema(&schema);
        let change =
            self.describe_schema_change(&schema).unwrap_or_else(|| "a value is outside the sampled types".into());
        Err(QueryError::SchemaWidened { table: source.name.clone(), change }.into())
    }

    /// Describes the first column that `widened_schema` adds to the table or changes, with its types.
    fn describe_schema_change(&self, widened_schema: &InferredSchema) -> Option<String> {
        let mut merged_schema = InferredSchema::clone(&self.table.inferred_schema);
        merged_schema.merge(widened_schema);
        let arrow_schema = merged_schema.to_arrow_schema(&self.table.source.dataset.options).ok()?;
        arrow_schema.fields().iter().find_map(|field| {
            let (name, actual_type) = (field.name(), field.data_type());
            let Some((_, expected_field)) = self.table.schema.fields().find(name) else {
                return Some(format!("column {name:?} of type {actual_type} is new"));
            };
            let expected_type = expected_field.data_type();
            (actual_type != expected_type)
                .then(|| format!("column {name:?} is {actual_type}, expected {expected_type}"))
        })
    }

    /// Yields the buffered rows of each of `objects`, or `None` for an object that must be read in order. A failed
    /// prefetch also yields `None`, and the in-order read reports the error.
    fn prefetch_objects(
        self: &Arc<Self>,
        objects: &[DatasetObject],
        memory_lock: &Arc<RwLock<()>>,
    ) -> BoxStream<'static, Option<ObjectScan>> {
        if objects.len() == 1 {
            return stream::empty().boxed();
        }
        let scan = Arc::clone(self);
        let memory_lock = Arc::clone(memory_lock);
        let tasks = stream::iter(objects.to_vec()).map(move |object| {
            let scan = Arc::clone(&scan);
            let memory_lock = Arc::clone(&memory_lock);
            let task = tokio::spawn(async move {
                let _shared_guard = memory_lock.read().await;
                scan.read_object(&object, None, None).await.ok()
            });
            AbortOnDropHandle::new(task).map(|join_result| join_result.ok().flatten())
        });
        tasks.buffered(MAX_CONCURRENT_READS).boxed()
    }

    async fn read_object(
        self: &Arc<Self>,
        object: &DatasetObject,
        sender: Option<BatchSender>,
        widened_schema: Option<InferredSchema>,
    ) -> Result<ObjectScan> {
        let object_scan = ObjectScan {
            scan: Arc::clone(self),
            object: object.clone(),
            sender,
            buffered_batches: Vec::new(),
            buffered_bytes: 0,
            widened_schema,
        };
        self.table.source.dataset.visit_object(object, object_scan, ObjectScan::read_file).await
    }
}

/// The state of reading the files of one object.
struct ObjectScan {
    scan: Arc<TableScan>,
    object: DatasetObject,
    /// `None` for a prefetch, which buffers its batches.
    sender: Option<BatchSender>,
    buffered_batches: Vec<RecordBatch>,
    buffered_bytes: usize,
    /// Set after the first type mismatch. Later files are only merged into this schema, and emit no rows.
    widened_schema: Option<InferredSchema>,
}

impl ObjectScan {
    fn read_file(&mut self, dataset: &Dataset, file: DataFile<'_>) -> Result<ControlFlow<()>> {
        let unlimited_resources = UnlimitedResources { thread_count: file.resources.thread_count() };
        let is_only_scan = self.scan.table.scan_count.load(Ordering::Relaxed) == 1;
        let resources = if is_only_scan { file.resources } else { &unlimited_resources };
        let file = DataFile { input: &mut *file.input, resources, ..file };
        if let Some(schema) = &mut self.widened_schema {
            return merge_file_schema(schema, dataset, file);
        }
        let scan = Arc::clone(&self.scan);
        let TableScan { table, projection, schema } = &*scan;
        let file_projection: Vec<_> =
            projection.iter().copied().filter(|index| *index < table.file_column_count).collect();
        let path_values = table.path_columns.get_values(&self.object, file.name);
        let mut emit_arrays = |file_arrays: Vec<ArrayRef>, row_count: usize| {
            let mut file_arrays = file_arrays.into_iter();
            let arrays = projection.iter().filter_map(|index| match index.checked_sub(table.file_column_count) {
                Some(path_index) => path_values[path_index].to_array_of_size(row_count).ok(),
                None => file_arrays.next(),
            });
            let options = RecordBatchOptions::new().with_row_count(Some(row_count));
            let batch = RecordBatch::try_new_with_options(Arc::clone(schema), arrays.collect(), &options);
            self.emit_batch(batch.map_err(|error| Error::from_source(ErrorKind::Corrupt, error))?)
        };
        let FileFormat::Text(format) = file.format else {
            let fields = file_projection.iter().map(|index| Arc::clone(&table.schema.fields()[*index])).collect();
            return read_binary_rows(file, &fields, &mut emit_arrays).map(ControlFlow::Continue);
        };
        let reader = dataset.open_text_file(file, format)?;
        // JSON keys `t` and `T` may have different meanings, so they cannot be merged. As separate columns, each key
        // would silently be null in the rows that use the other key.
        if let Some([key, other_key]) = table.inferred_schema.find_case_mismatch(reader.sample_schema()) {
            return Err(QueryError::KeyCaseMismatch { key, other_key }.into());
        }
        let mut consume_batch = |batch: RecordBatch| emit_arrays(batch.columns().to_vec(), batch.num_rows());
        let outcome = reader.read_batches(&table.inferred_schema, Some(&file_projection), &mut consume_batch)?;
        if let ReadOutcome::Widened(schema) = outcome {
            self.widened_schema = Some(schema);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Fails if the query no longer needs rows, or if a prefetch exceeds `MAX_PREFETCH_BYTES`.
    fn emit_batch(&mut self, batch: RecordBatch) -> Result<()> {
        if let Some(sender) = &self.sender {
            return sender.blocking_send(Ok(batch)).map_err(|_| QueryError::Interrupted.into());
        }
        self.buffered_bytes += batch.get_array_memory_size();
        self.buffered_batches.push(batch);
        if self.buffered_bytes > MAX_PREFETCH_BYTES { Err(QueryError::Interrupted.into()) } else { Ok(()) }
    }
}

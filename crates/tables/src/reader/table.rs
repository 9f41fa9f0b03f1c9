//! Reads one CSV or JSON stream as record batches, parsing its blocks in parallel.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{RecordBatch, RecordBatchOptions};
use s3unpack_archive::codec::Resources;
use s3unpack_core::Result;

use crate::error::TableError;
use crate::memory::table::{PARSE_FACTOR, PARSER_THREAD_MEMORY, TABLE_BLOCK_LEN, estimate_max_table_memory};
use crate::memory::{BLOCK_LEN, PendingMemory};
use crate::options::{InputFormat, TableOptions};
use crate::reader::csv::{CsvLayout, CsvParser};
use crate::reader::csv_hints::analyze_number_formats;
use crate::reader::parsed::{ColumnSelection, ParsedBlock};
use crate::reader::parser::{BlockParser, RecordSyntax};
use crate::reader::scalar::ValueFormat;
use crate::reader::tracker::SchemaTracker;
use crate::record::framing::Framing;
use crate::record::splitter::RecordSplitter;
use crate::schema::column::{PlannedColumn, build_arrow_schema, count_leaf_columns};
use crate::schema::datetime::DateFormats;
use crate::schema::inferred::InferredSchema;
use crate::schema::names::format_dotted_key;
use crate::schema::number::NumberFormat;
use crate::schema::planner::ColumnPlanner;
use crate::workers::WorkerReservation;

/// Whether the values of a stream match the schema that it was read with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadOutcome {
    /// Every row was delivered.
    Complete,
    /// Delivery stopped at a type mismatch. The field is the schema inferred from the entire stream.
    Widened(InferredSchema),
}

/// A CSV or JSON stream whose header and first records have been parsed.
pub struct TableReader<'a> {
    pub(crate) splitter: RecordSplitter<'a>,
    pub(crate) parser: BlockParser<'a>,
    sample_schema: InferredSchema,
    first_record_line: u64,
    warnings: Vec<String>,
}

impl<'a> TableReader<'a> {
    /// Reads the header and the first MiB of `input`, and infers a schema from them.
    pub fn open(
        input: &'a mut dyn Read,
        format: InputFormat,
        options: &'a TableOptions,
        resources: &'a dyn Resources,
    ) -> Result<Self> {
        if !format.has_columns() {
            return Err(TableError::FormatHasNoColumns.into());
        }
        let mut splitter = RecordSplitter::from_records(input, format, options, resources)?;
        splitter.pending_memory = estimate_max_table_memory(resources.thread_count());
        let mut date_formats = DateFormats::new(&options.date_format)?;
        date_formats.is_iso_only = options.standard_formats_only;
        let mut value_format = ValueFormat { number_format: NumberFormat::STANDARD, date_formats };
        let mut sample = splitter.copy_sample()?;
        let _sample_reservation = splitter.reserve_memory((sample.bytes.len().min(BLOCK_LEN) * PARSE_FACTOR) as u64)?;
        let mut warnings = Vec::new();
        let syntax = match splitter.framing {
            Framing::Csv(dialect) => {
                let parser = CsvParser::new(dialect, &splitter.header, &sample, options)?;
                warnings = analyze_number_formats(&parser, &mut splitter.copy_sample()?, &mut value_format, options)?;
                RecordSyntax::Csv(parser)
            }
            framing => RecordSyntax::Json { is_array: framing == Framing::JsonArray },
        };
        let parser = BlockParser { options, syntax, value_format };
        let parsed_sample = parser.parse_block(&mut sample, ColumnSelection::STATS_ONLY)?;
        warnings.extend(collect_schema_warnings(&parsed_sample, options)?);
        Ok(Self {
            splitter,
            parser,
            sample_schema: parsed_sample.schema,
            first_record_line: sample.first_line,
            warnings,
        })
    }

    /// Returns the schema of the first records.
    pub fn sample_schema(&self) -> &InferredSchema {
        &self.sample_schema
    }

    /// Returns the warnings about the sample. Most name an option that would allow more specific column types.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns the layout of a CSV stream, or `None` for JSON.
    pub fn get_csv_layout(&self) -> Option<CsvLayout> {
        match &self.parser.syntax {
            RecordSyntax::Csv(parser) => Some(parser.to_layout(self.first_record_line - 1)),
            RecordSyntax::Json { .. } => None,
        }
    }

    /// Reads the entire stream and returns its schema.
    pub fn infer_schema(mut self) -> Result<InferredSchema> {
        let mut tracker = SchemaTracker::new(ColumnPlanner::new(self.parser.options, None)?, &self.sample_schema)?;
        self.reserve_workers(&[], 0)?.map_ordered(
            || self.splitter.next_block(),
            |mut block| self.parser.parse_block(&mut block, ColumnSelection::STATS_ONLY),
            |parsed_block| tracker.merge_block(&parsed_block),
        )?;
        Ok(tracker.schema)
    }

    /// Passes the rows to `consume_batch` in order, with the columns of `schema` whose indexes are in `projection`, or
    /// with all of them.
    ///
    /// A column that the stream lacks is null. Only the projected columns are checked against their types.
    pub fn read_batches(
        mut self,
        schema: &InferredSchema,
        projection: Option<&[usize]>,
        consume_batch: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<ReadOutcome> {
        let mut tracker = SchemaTracker::new(ColumnPlanner::new(self.parser.options, None)?, schema)?;
        let columns = match projection {
            Some(projection) => projection.iter().map(|index| tracker.columns[*index].clone()).collect(),
            None => tracker.columns.clone(),
        };
        let arrow_schema = build_arrow_schema(&columns);
        let workers = self.reserve_workers(&columns, 0)?;
        // `SELECT *` must also discover the columns that were dropped because the sample had no values for them.
        let selection =
            ColumnSelection { columns: &columns, observes_all_columns: columns.len() == tracker.columns.len() };
        let is_widened = AtomicBool::new(false);
        let parse_block = |mut block| {
            let selection = if is_widened.load(Ordering::Relaxed) { ColumnSelection::STATS_ONLY } else { selection };
            self.parser.parse_block(&mut block, selection)
        };
        let deliver_block = |parsed_block: ParsedBlock| {
            tracker.merge_block(&parsed_block)?;
            is_widened.store(tracker.is_widened, Ordering::Relaxed);
            let ParsedBlock { row_count, arrays, .. } = parsed_block;
            let Some(arrays) = arrays.filter(|_| !tracker.is_widened && row_count > 0) else { return Ok(()) };
            let batch_options = RecordBatchOptions::new().with_row_count(Some(row_count));
            let batch = RecordBatch::try_new_with_options(arrow_schema.clone(), arrays, &batch_options);
            consume_batch(batch.map_err(TableError::from_encoder_error)?)
        };
        workers.map_ordered(|| self.splitter.next_block(), parse_block, deliver_block)?;
        Ok(if tracker.is_widened { ReadOutcome::Widened(tracker.schema) } else { ReadOutcome::Complete })
    }

    /// Sets the block length for `columns`, and reserves the memory for parsing plus `extra_bytes`.
    pub(crate) fn reserve_workers(
        &mut self,
        columns: &[PlannedColumn],
        extra_bytes: usize,
    ) -> Result<WorkerReservation> {
        // A JSON record occupies a slot in every array, even if it lacks the key. For JSON, the block length is
        // therefore divided by `ceil(leaf_count / 32)`, up to a divisor of 64.
        let block_divisor = match self.parser.syntax {
            RecordSyntax::Csv(_) => 1,
            RecordSyntax::Json { .. } => count_leaf_columns(columns).div_ceil(32).clamp(1, 64),
        };
        self.splitter.block_len = TABLE_BLOCK_LEN / block_divisor;
        let resources = self.splitter.resources;
        let remaining_len = self.splitter.remaining_len();
        let base_bytes = remaining_len.unwrap_or(TABLE_BLOCK_LEN) * PARSE_FACTOR + extra_bytes;
        let max_thread_count = if remaining_len.is_some() { 0 } else { resources.thread_count() };
        let workers =
            WorkerReservation::new(resources, base_bytes as u64, PARSER_THREAD_MEMORY as u64, max_thread_count)?;
        self.splitter.pending_memory = PendingMemory { fixed_bytes: workers.missing_bytes(), ..Default::default() };
        Ok(workers)
    }
}

fn collect_schema_warnings(sample: &ParsedBlock, options: &TableOptions) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    if let [(key, InferredSchema { items: Some(_), .. })] = &sample.schema.fields[..]
        && sample.row_count == 1
        && options.records.is_none()
    {
        let path = format_dotted_key(key);
        warnings.push(format!(
            "the file has a single record that contains an array: for one row per item, pass --records {path:?}"
        ));
    }
    if let Some([first, second]) = sample.schema.find_case_collision() {
        warnings
            .push(format!("the keys {first:?} and {second:?} differ only in letter case, and are separate columns"));
    }
    let planner = ColumnPlanner::new(options, None)?;
    for name in planner.find_unmatched_names(&sample.schema) {
        warnings.push(format!("--schema declares {name:?}, but the file has no such column"));
    }
    Ok(warnings)
}

//! Configures DataFusion, and runs a script once with the current schemas of its tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::Result;
use s3unpack_tables::schema::InferredSchema;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::error::QueryError;
use crate::query::embedded::arithmetic::ExactArithmetic;
use crate::query::embedded::error::{from_datafusion_error, to_datafusion_error};
use crate::query::embedded::parser::CaseInsensitiveParser;
use crate::query::embedded::render::{encode_batch, encode_header};
use crate::query::embedded::scan::SequentialTable;
use crate::query::embedded::source::{SourceSchema, SourceTable};
use crate::query::output::{CsvStream, convert_join_error};
use crate::query::script::{Script, Statement};

/// Below this memory per partition, concurrent sorts cannot reserve enough to spill.
const MIN_MEMORY_PER_PARTITION: u64 = 128 << 20;

pub(super) struct QuerySession {
    context: SessionContext,
    parser: CaseInsensitiveParser,
    /// Incremented by the table providers while a statement is planned.
    scan_count: Arc<AtomicUsize>,
    memory_budget: u64,
}

impl QuerySession {
    /// Creates a session whose operators may use `memory_budget` bytes, and registers `tables` in it.
    pub fn new(memory_budget: u64, tables: &[Arc<SourceTable>]) -> Result<Self> {
        let convert_error = |error| from_datafusion_error(error, memory_budget);
        let context = create_context(memory_budget).map_err(convert_error)?;
        let mut parser = CaseInsensitiveParser::default();
        let scan_count = Arc::default();
        for table in tables {
            let provider = create_table_provider(table, &scan_count)?;
            parser.add_table_names(&table.name, &provider.schema());
            context.register_table(TableReference::bare(&*table.name), provider).map_err(convert_error)?;
        }
        Ok(Self { context, parser, scan_count, memory_budget })
    }

    /// Runs `script` in a task, which is aborted when the returned stream is dropped. The stream ends only after the
    /// last statement, so it also reports a failure of a statement after the result.
    pub fn spawn_script(mut self, script: Script) -> CsvStream {
        let (sender, mut receiver) = mpsc::channel(2);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            for (index, statement) in script.statements.iter().enumerate() {
                let result_sender = (script.find_result_index() == Some(index)).then_some(&sender);
                let result = self.execute_statement(statement, result_sender).await;
                result.map_err(|error| {
                    script.add_statement_context(index, from_datafusion_error(error, self.memory_budget))
                })?;
            }
            Ok(Bytes::new())
        }));
        let task_result = async { task.await.map_err(convert_join_error)? };
        stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(stream::once(task_result)).boxed()
    }

    /// Runs `statement` to completion, and sends its rows as CSV to `result_sender` if that is `Some`.
    async fn execute_statement(
        &mut self,
        statement: &Statement,
        result_sender: Option<&mpsc::Sender<Bytes>>,
    ) -> Result<(), DataFusionError> {
        self.scan_count.store(0, Ordering::Relaxed);
        let plan = self.context.state().statement_to_plan(self.parser.parse_statement(statement)?).await?;
        // These statements would bypass s3unpack's stores, and repeat their side effects if the script runs again.
        if plan.exists(|node| Ok(matches!(node, LogicalPlan::Copy(_))))? {
            return Err(to_datafusion_error(QueryError::FileStatementNotSupported { statement: "COPY" }));
        }
        if plan.exists(|node| Ok(matches!(node, LogicalPlan::Ddl(DdlStatement::CreateExternalTable(_)))))? {
            let statement = "CREATE EXTERNAL TABLE";
            return Err(to_datafusion_error(QueryError::FileStatementNotSupported { statement }));
        }
        let (mut state, plan) = self.context.execute_logical_plan(plan).await?.into_parts();
        // With one partition, a query that only filters and projects keeps the row order of its files.
        let reorders_rows = |node: &LogicalPlan| {
            use LogicalPlan::*;
            Ok(matches!(node, Aggregate(_) | Distinct(_) | Join(_) | Sort(_)))
        };
        if !plan.exists(reorders_rows)? {
            state.config_mut().options_mut().execution.target_partitions = 1;
        }
        let physical_plan = state.create_physical_plan(&plan).await?;
        let mut batches = datafusion::physical_plan::execute_stream(physical_plan, state.task_ctx())?;
        let Some(sender) = result_sender else {
            while batches.try_next().await?.is_some() {}
            return Ok(());
        };
        let send_chunk =
            async |chunk| sender.send(chunk).await.map_err(|_| to_datafusion_error(QueryError::Interrupted));
        send_chunk(encode_header(&batches.schema())).await?;
        while let Some(batch) = batches.try_next().await? {
            send_chunk(encode_batch(&batch)?).await?;
        }
        Ok(())
    }
}

fn create_context(memory_budget: u64) -> Result<SessionContext, DataFusionError> {
    let config = SessionConfig::new().with_information_schema(true);
    let partition_count = ((memory_budget / MIN_MEMORY_PER_PARTITION) as usize).clamp(1, config.target_partitions());
    let mut config = config.with_target_partitions(partition_count);
    let parser_options = &mut config.options_mut().sql_parser;
    // `CaseInsensitiveParser` resolves the letter case of identifiers.
    parser_options.enable_ident_normalization = false;
    parser_options.parse_float_as_decimal = true;
    parser_options.default_null_ordering = "nulls_last".into();
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(FairSpillPool::new(memory_budget as usize)))
        .with_max_temp_directory_size(u64::MAX)
        .build_arc()?;
    let mut state = SessionStateBuilder::new().with_config(config).with_runtime_env(runtime).with_default_features();
    state.expr_planners().get_or_insert_default().insert(0, Arc::new(ExactArithmetic));
    let mut context = SessionContext::new_with_state(state.build());
    context.register_function_rewrite(Arc::new(ExactArithmetic))?;
    Ok(context)
}

fn create_table_provider(table: &Arc<SourceTable>, scan_count: &Arc<AtomicUsize>) -> Result<Arc<dyn TableProvider>> {
    let (file_schema, inferred_schema) = match &table.schema {
        SourceSchema::Parquet(provider) => return Ok(Arc::clone(provider) as _),
        SourceSchema::Binary(file_schema) => (Arc::clone(file_schema), InferredSchema::default()),
        SourceSchema::Text(state) => {
            let inferred_schema = state.lock().schema.clone();
            (inferred_schema.to_arrow_schema(&table.dataset.options)?, inferred_schema)
        }
    };
    Ok(Arc::new(SequentialTable::new(Arc::clone(table), &file_schema, inferred_schema, Arc::clone(scan_count))?))
}

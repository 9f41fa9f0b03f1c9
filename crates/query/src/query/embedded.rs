//! Runs a script in this process with DataFusion, reading the files from their original location.
//!
//! The types of CSV and JSON columns are inferred from a sample, so that most queries read their data once. If a later
//! value does not match its column's type, or the query fails with an error that a wrong type could cause, the script
//! runs again with the types inferred from all values.

mod arithmetic;
mod binary_file;
mod error;
mod parquet;
mod parser;
mod path_columns;
mod render;
mod scan;
mod session;
mod source;

use std::str::FromStr;
use std::sync::Arc;

use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Control, Engine, JobConfig};
use s3unpack_store::Location;
use s3unpack_tables::TableOptions;

use self::error::from_datafusion_error;
use self::parser::CaseInsensitiveParser;
use self::session::QuerySession;
use self::source::SourceTable;
use crate::dataset::{Dataset, FileSelection};
use crate::error::QueryError;
use crate::query::output::{QueryResult, QuerySummary, validate_output, write_result};
use crate::query::script::Script;

/// The stack size that the runtime's threads need to plan the longest accepted chain of operators. A typical query uses
/// only a few pages of the stack.
pub const STACK_SIZE: usize = 128 << 20;

/// The options of `query --engine embedded`.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Embedded engine"))]
pub struct EmbeddedOptions {
    /// Define a table from a file, a prefix or archive members, such as crimes='s3://b/2006.zip!*.csv' (repeatable)
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME=LOCATION[!GLOB]"))]
    pub from: Vec<NamedTable>,
    /// Add a column with this name to each table, containing the file that each row was read from
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME"))]
    pub file_column: Option<String>,
}

/// One value of `--from`.
#[derive(Clone, Debug)]
pub struct NamedTable {
    /// The table's name in the SQL.
    pub name: String,
    /// The table's files.
    pub files: FileSelection,
}

impl FromStr for NamedTable {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // In `data/day=1/a.csv`, the `=` is part of a path.
        let (name, files) = (text.split_once('='))
            .filter(|(name, _)| !name.is_empty() && !name.contains('/'))
            .ok_or_else(|| QueryError::InvalidTableArgument { argument: text.into() })?;
        Ok(Self { name: name.into(), files: files.parse()? })
    }
}

/// Runs `script` on the tables in `options`. Its result is written to `output` after every statement has succeeded.
///
/// Reading uses the engine's memory budget, and so does parsing unless a statement scans several tables. Sorts, joins
/// and aggregates have a separate budget of the same size, beyond which they spill to temporary files.
pub async fn run_script(
    engine: &Engine,
    job_config: &JobConfig,
    options: &EmbeddedOptions,
    table_options: &TableOptions,
    script: &Script,
    output: Option<&Location>,
    control: &Control,
) -> Result<QueryResult> {
    validate_output(script, output)?;
    // Report syntax errors before any file is read.
    for (index, statement) in script.statements.iter().enumerate() {
        let result = CaseInsensitiveParser::default().parse_statement(statement);
        result.map_err(|error| {
            script.add_statement_context(index, from_datafusion_error(error, engine.memory_budget()))
        })?;
    }
    let has_metadata_query = script.statements.iter().any(|statement| statement.is_metadata_query());
    let open_tables = async {
        let mut tables: Vec<Arc<SourceTable>> = Vec::new();
        for NamedTable { name, files } in &options.from {
            if tables.iter().any(|table| table.name.eq_ignore_ascii_case(name)) {
                return Err(Error::from(QueryError::DuplicateTableName { name: name.clone() }));
            }
            let dataset = Dataset::discover(engine, job_config, files, table_options, control).await?;
            let table = SourceTable::open(name, dataset, options.file_column.clone()).await?;
            if has_metadata_query {
                table.infer_full_schema(None).await?;
            }
            tables.push(Arc::new(table));
        }
        Ok(tables)
    };
    let tables = control.stop.run_until_cancelled(open_tables).await.ok_or(QueryError::Interrupted)??;
    loop {
        let chunks = QuerySession::new(engine.memory_budget(), &tables)?.spawn_script(script.clone());
        match write_result(engine, chunks, output, QuerySummary::default(), &control.stop).await {
            Ok(QueryResult { summary, csv }) => {
                return Ok(QueryResult { summary, csv: csv.filter(|_| script.find_result_index().is_some()) });
            }
            Err(error) if error.kind() == ErrorKind::Query && update_schemas(&tables, &error).await? => {}
            Err(error) => return Err(error),
        }
    }
}

/// Widens the schemas of `tables` after a run failed with `error`. Returns whether any schema changed, in which case a
/// retry of the script may succeed.
async fn update_schemas(tables: &[Arc<SourceTable>], error: &Error) -> Result<bool> {
    let mut has_changed = false;
    for table in tables {
        has_changed |= table.apply_widened_schema();
    }
    for table in tables {
        has_changed = has_changed || table.infer_full_schema(Some(error)).await?;
    }
    Ok(has_changed)
}

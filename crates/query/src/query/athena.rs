//! Runs the statements of a script on Amazon Athena, one at a time.

mod error;
mod executor;
mod options;
mod result;

use aws_sdk_athena::Client;
use s3unpack_core::Result;
use s3unpack_engine::Engine;
use s3unpack_store::{Location, aws};
use tokio_util::sync::CancellationToken;

use self::executor::StatementExecutor;
pub use self::options::{AthenaOptions, ResultEncryption};
use crate::query::output::{QueryResult, QuerySummary, validate_output, write_result};
use crate::query::script::Script;

/// Runs `script` on Athena. Its result is written to `output` after every statement has succeeded.
///
/// `stop` cancels the running query. Dropping the future does not cancel the query, and a rerun with the same
/// [`AthenaOptions::token`] attaches to it.
pub async fn run_script(
    engine: &Engine,
    options: &AthenaOptions,
    script: &Script,
    output: Option<&Location>,
    stop: &CancellationToken,
) -> Result<QueryResult> {
    options.validate(output)?;
    validate_output(script, output)?;
    let config = aws_sdk_athena::config::Builder::from(&engine.connector().build_catalog_config(None).await)
        .retry_partition(aws::build_unlimited_retry_partition());
    let client = Client::from_conf(config.build());
    let mut executor = StatementExecutor { client, options, stop, summary: QuerySummary::default() };
    let mut result_execution = None;
    for (index, statement) in script.statements.iter().enumerate() {
        let execution = executor
            .execute_statement(statement, index)
            .await
            .map_err(|error| script.add_statement_context(index, error))?;
        if script.find_result_index() == Some(index) {
            result_execution = Some((statement, execution));
        }
    }
    let StatementExecutor { client, summary, .. } = executor;
    let Some((statement, execution)) = result_execution else { return Ok(QueryResult { summary, csv: None }) };
    let chunks = result::stream_result(engine, client, statement, &execution).await?;
    write_result(engine, chunks, output, summary, stop).await
}
